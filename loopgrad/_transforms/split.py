"""Computes some ops of a program in slices along one axis, where their signatures prove that to be exact."""

import collections
import functools
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._ir import ops
from loopgrad._ir.axes import Axes, axes_of
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Cut, Node, Program, Split, constant_node, plain_node
from loopgrad._transforms.inlining import renamed

# These give the sum of their results for the slices, if each of their inputs does.
_KEEPS_SUMS = ("Identity", "AddN", "AddV2", "Sub", "Neg", "Reshape", "Transpose")
# A sum in half precision would be rounded once for each slice.
_SUMMED = ops.FULL | ops.COMPLEX | ops.INDEX


@dataclass(frozen=True)
class Slicing:
    """A proof that `nodes` can be computed in slices."""

    program: Program
    nodes: Sequence[Node]
    # For each node that works on slices, how its inputs are cut, and which of them has its result's shape.
    operands: Mapping[Node, tuple[Sequence[Cut | None], int | None]]
    # For the values that the nodes make or are given in slices, how those are joined or reduced.
    joins: Mapping[str, Cut | str]

    @functools.cached_property
    def units(self) -> int:
        """Count the most slices. The cuts may differ in length, since a reshape may merge axes."""
        cuts = [*self.joins.values(), *(cut for cuts, _ in self.operands.values() for cut in cuts)]
        return math.gcd(*(cut.length for cut in cuts if isinstance(cut, Cut)))

    @functools.cached_property
    def arguments(self) -> dict[str, tuple[str, Cut | None]]:
        """Give the values that the nodes take from outside, by their names in a body, with their cuts."""
        made = {name for node in self.nodes for name in node.outputs}
        taken = (pair for node in self.nodes for pair in self._taken(node) if pair[0] not in made)
        return {self._name(*pair): pair for pair in taken}

    def _taken(self, node: Node) -> list[tuple[str, Cut | None]]:
        return list(itertools.zip_longest(node.inputs, self.operands.get(node, [()])[0]))

    def _name(self, name: str, cut: Cut | None) -> str:
        return name if cut is None or name in self.joins else f"{name} along {cut.axis}"

    def spec(self, name: str, cut: Cut | str | None, size: int) -> tf.TensorSpec:
        """Give the spec of a slice of `size` units of a value."""
        spec = self.program.value_specs[name]
        if not isinstance(cut, Cut):
            return spec
        shape = [cut.length // self.units * size if i == cut.axis else n for i, n in enumerate(spec.shape)]
        return tf.TensorSpec(shape, spec.dtype)

    def body(self, results: Sequence[str], size: int) -> Program:
        """Write the program for one slice of `size` units."""
        nodes = (new for node in self.nodes for new in self._resized(node, size))
        specs = tuple(self.spec(*argument, size) for argument in self.arguments.values())
        return Program.of(nodes, list(self.arguments), specs, results)

    def _resized(self, node: Node, size: int) -> list[Node]:
        if node not in self.operands:
            return [node]
        inputs, position = [self._name(*pair) for pair in self._taken(node)], self.operands[node][1]
        specs = tuple(self.spec(n, self.joins[n], size) if n else s for n, s in zip(node.outputs, node.specs))
        cut, name, nodes = self.joins.get(node.outputs[0]), f"{node.name} shape", []
        if node.type == "Squeeze" and specs[0].shape.is_fully_defined():  # It may not name its axes.
            shape = constant_node(name, np.array(specs[0].shape.as_list(), np.int32))
            reshape = replace(node, type="Reshape", attrs=FrozenDict(), inputs=(inputs[0], name), specs=specs)
            return [shape, reshape]
        # A Tile that is given a slice repeats it once.
        is_repeated = node.type == "Tile" and self.operands[node][0][0]
        if position is not None and isinstance(cut, Cut) and not is_repeated:
            # The node may have been split before, and then takes a shape from there.
            old, name = self.program.value_specs[node.inputs[position]], f"{name} of {node.inputs[position]}"
            is_cut = np.arange(specs[0].shape.rank) == cut.axis
            length = np.array(specs[0].shape[cut.axis], old.dtype.as_numpy_dtype)
            if (known := self.program.constant(node.inputs[position])) is not None:
                nodes = [constant_node(name, np.where(is_cut, length, known))]
            else:
                nodes = [constant_node(f"{name} axis", is_cut), constant_node(f"{name} length", length)]
                nodes += [plain_node(name, "SelectV2", [nodes[0].name, nodes[1].name, inputs[position]], old)]
            inputs[position] = name
        return [*nodes, replace(node, inputs=tuple(inputs), specs=specs)]


def slicing(program: Program, nodes: Sequence[Node], seeds: Mapping[str, int]) -> Slicing | None:
    """Spread the cuts of the `seeds`, which name an axis for some values, over `nodes`, or give None."""
    touching = collections.defaultdict(list)
    for node in nodes:
        for name in (*node.inputs, *node.outputs):
            touching[name].append(node)
    inside = {*seeds, *(name for node in nodes for name in node.outputs if name)}
    axis, pending, chosen = dict(seeds), list(seeds), dict[Node, tuple[Axes, Hashable]]()
    for name in pending:
        for node in touching[name]:
            if (axes := chosen[node][0] if node in chosen else axes_of(node, program)) is None:
                return None
            sides = list(zip((*node.inputs, *node.outputs), (*axes.inputs, *axes.outputs)))
            label, *others = {labels[axis[name]] for other, labels in sides if other == name}
            if others or label is None or chosen.setdefault(node, (axes, label))[1] != label:
                return None
            for other, labels in sides:
                if other in inside and label in labels:
                    pending += [other] * (other not in axis)
                    if axis.setdefault(other, labels.index(label)) != labels.index(label):
                        return None
    joins: dict[str, Cut | str] = {n: Cut(i, program.value_specs[n].shape[i]) for n, i in axis.items()}
    if not all(isinstance(cut, Cut) and cut.length for cut in joins.values()):
        return None
    operands = {}
    for node in nodes:
        partial = [joins[name] for name in node.inputs if isinstance(joins.get(name), str)]
        data = len(node.inputs) - (node.type in ("Reshape", "Transpose"))
        if partial and not (node.type in _KEEPS_SUMS and partial == ["Sum"] * data and node not in chosen):
            return None
        if node in chosen:
            if (cuts := _cuts(node, program, *chosen[node])) is None:
                return None
            operands[node] = cuts, chosen[node][0].shape
        if partial or node in chosen:
            reduction = "Sum" if partial else chosen[node][0].reduction
            joins |= {name: reduction for name in node.outputs if name and name not in axis}
    is_exact = all(how != "Sum" or program.value_specs[name].dtype in _SUMMED for name, how in joins.items())
    return Slicing(program, nodes, operands, joins) if is_exact else None


def _cuts(node: Node, program: Program, axes: Axes, label: Hashable) -> list[Cut | None] | None:
    """Cut the node's inputs. An unknown length may be 1, so only an op that broadcasts may have one."""
    cuts: list[Cut | None] = []
    for shape, labels in zip(program.shapes(node.inputs), axes.inputs):
        length = shape[labels.index(label)] if label in labels else 0
        if length is None and not ops.has(node, ops.ELEMENTWISE):
            return None
        length = node.specs[0].shape[axes.outputs[0].index(label)] if length is None else length
        cuts.append(Cut(labels.index(label), length) if label in labels else None)
    return cuts


def looped(proof: Slicing, results: Sequence[str], size: int, onto: str | None = None) -> Node:
    """Make the node that computes `results` in a loop over slices. It adds a sole result to `onto`."""
    specs, joins = proof.program.value_specs, tuple(proof.joins[name] for name in results)
    reduced = {name: how for name, how in zip(results, joins) if isinstance(how, str)}

    # A body has its own copy of each constant axis or shape, where later passes can see it.
    whole = (name for name, cut in proof.arguments.values() if cut is None and specs[name].dtype.is_integer)
    axes = {name: constant_node(name, x) for name in whole if (x := proof.program.constant(name)) is not None}

    def body(size: int) -> Program:
        part = proof.body([f"{name} joined" if name in reduced else name for name in results], size)
        totals = tuple(f"{name} so far" for name in reduced)
        combining = zip(reduced, totals, map(ops.MONOIDS.__getitem__, reduced.values()))
        joining = (plain_node(f"{n} joined", op, [total, n], specs[n]) for n, total, op in combining)
        part = part.taking(totals, totals, proof.program.specs_of(reduced))
        inputs = tuple(f"{name} unused" if name in axes else name for name in part.inputs)
        return replace(part, inputs=inputs, nodes=(*axes.values(), *part.nodes, *joining))

    names, cuts = zip(*proof.arguments.values())
    bodies = tuple(body(each) for each in (size, proof.units % size) if each)
    node = proof.program.holder(ops.SPLIT, (*names, onto) if onto else names, results, bodies)
    return replace(node, kind=Kind.PURE, split=Split(proof.units, size, cuts, joins, onto is not None))


def unrolled(proof: Slicing, result: str) -> list[Node]:
    """Write the nodes once for each unit, and join their results. Equal slices get equal names."""
    body, specs, nodes, parts = proof.body([result], 1), proof.program.value_specs, list[Node](), list[str]()

    def sliced(name: str, cut: Cut, unit: int) -> str:
        rank, width = specs[name].shape.rank, cut.length // proof.units
        own = f"{name} along {cut.axis} slice {unit}"
        along = np.eye(rank, dtype=np.int32)[cut.axis]
        if specs[name].shape[cut.axis] is None:  # This broadcasts it, or raises as the op would.
            nodes.append(constant_node(f"{own} all", np.ones(np.where(along, cut.length, 1), bool)))
            whole = proof.spec(name, cut, proof.units)
            nodes.append(plain_node(f"{own} whole", "SelectV2", [f"{own} all", name, name], whole))
        inputs = [name if specs[name].shape[cut.axis] else f"{own} whole", f"{own} begin", f"{own} size"]
        nodes.extend(map(constant_node, inputs[1:], (along * unit * width, along * (width + 1) - 1)))
        nodes.append(plain_node(own, "Slice", inputs, proof.spec(name, cut, 1)))
        return own

    how = proof.joins[result]
    for unit in range(proof.units):
        given = [name if cut is None else sliced(name, cut, unit) for name, cut in proof.arguments.values()]
        own, (part,) = renamed(body, given, f"slice {unit} of {proof.units}/".__add__)
        nodes, parts = nodes + own, [*parts, part]
    if isinstance(how, Cut):
        axis = constant_node(f"{result} axis", np.array(how.axis, np.int32))
        count = tf.compat.v1.AttrValue(i=len(parts))
        return [*nodes, axis, plain_node(result, "ConcatV2", [*parts, axis.name], specs[result], N=count)]
    for i in range(1, len(parts)):
        pair = parts[i - 1 : i + 1]
        nodes.append(plain_node(f"{result} of {i + 1}", ops.MONOIDS[how], pair, specs[result]))
        parts[i] = nodes[-1].name
    return [*nodes, plain_node(result, "Identity", parts[-1:], specs[result])]
