"""Computes some ops of a program in slices along one axis, where their signatures prove that to be exact."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import at_least_single
from loopgrad._ir import ops, sizes
from loopgrad._ir.axes import Axes, axes_of
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Cut, Node, Program, Split, cast_node, constant_node, plain_node
from loopgrad._transforms.inlining import renamed

# These give the sum of their results for the slices, if each of their inputs does.
_KEEPS_SUMS = ("Identity", "AddN", "AddV2", "Sub", "Neg", "Reshape", "Transpose")
_SUMS = ("Sum", "Mean")
_SUMMED = ops.FULL | ops.COMPLEX | ops.INDEX
# A smaller sum over two loops is taken in two stages, which rounds less.
_LARGE_TOTAL_BYTES = 2**20
_WIDER = {tf.float32: tf.float64, tf.complex64: tf.complex128}


@dataclass(frozen=True)
class Slicing:
    """A proof that `nodes` can be computed in slices."""

    program: Program
    nodes: Sequence[Node]
    # For each node that works on slices, how its inputs are cut, and which of them has its result's shape.
    operands: Mapping[Node, tuple[Sequence[Cut | None], int | None]]
    # For the values that the nodes make or are given in slices, how those are joined or reduced.
    joins: Mapping[str, Cut | str]
    # If it is not 0, the number of units divides it.
    most_units: int = 0

    @functools.cached_property
    def units(self) -> int:
        """Count the most slices. The cuts may differ in length, since a reshape may merge axes."""
        cuts = [*self.joins.values(), *(cut for cuts, _ in self.operands.values() for cut in cuts)]
        return math.gcd(self.most_units, *(cut.length for cut in cuts if isinstance(cut, Cut)))

    @functools.cached_property
    def arguments(self) -> dict[str, tuple[str, Cut | None]]:
        """Give the values that the nodes take from outside, by their names in a body, with their cuts."""
        made = {name for node in self.nodes for name in node.outputs}
        taken = (pair for node in self.nodes for pair in self._taken(node) if pair[0] not in made)
        return {self._name(*pair): pair for pair in taken}

    @property
    def place(self) -> tuple[str, str]:
        """Name the inputs in which a loop's body gets the first unit of its slice, and the size."""
        return f"{self.nodes[-1].name} start", f"{self.nodes[-1].name} size"

    def _taken(self, node: Node) -> list[tuple[str, Cut | None]]:
        return list(itertools.zip_longest(node.inputs, self.operands.get(node, [()])[0]))

    def _name(self, name: str, cut: Cut | None) -> str:
        return name if cut is None or name in self.joins else f"{name} along {cut.axis}"

    def spec(self, name: str, cut: Cut | str | None, size: int) -> tf.TensorSpec:
        """Give the spec of a slice of `size` units of a value."""
        spec = self.program.value_specs[name]
        if not isinstance(cut, Cut):
            return tf.TensorSpec(spec.shape, at_least_single(spec.dtype)) if cut in _SUMS else spec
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
        if node.type == ops.WINDOW and (along := self._window(node)):
            nodes += self._moved(node, *along)
            last = tf.compat.v1.AttrValue(i=max(node.attrs["last cut"].i, along[0].axis))
            inputs[0], node = (
                nodes[-1].name,
                replace(node, attrs=FrozenDict({**node.attrs, "last cut": last})),
            )
        node = replace(node, type="Sum" if cut == "Mean" else node.type, inputs=tuple(inputs))
        if specs[0].dtype != node.specs[0].dtype:
            return nodes + self._in_single_precision(node, specs, size)
        return [*nodes, replace(node, specs=specs)]

    def _window(self, node: Node) -> tuple[Cut, int] | None:
        """Find how the tensor is cut whose positions a `WINDOW` needs, and give its rank too."""
        reads = node.flag("reads")
        cut = self.operands[node][0][3] if reads else self.joins[node.outputs[0]]
        return (cut, self.program.shapes(node.inputs)[0][0]) if isinstance(cut, Cut) else None

    def _moved(self, node: Node, cut: Cut, rank: int) -> list[Node]:
        """Move the origin of a `WINDOW` to the slice."""
        name, spec = f"{node.name} origin in {self.place[0]}", tf.TensorSpec([rank], tf.int64)
        unit = constant_node(
            f"{name} unit", np.eye(rank, dtype=np.int64)[cut.axis] * (cut.length // self.units)
        )
        start = cast_node(f"{name} start", self.place[0], tf.TensorSpec([], tf.int64))
        offset = plain_node(f"{name} offset", "Mul", [unit.name, start.name], spec)
        return [unit, start, offset, plain_node(name, "AddV2", [node.inputs[0], offset.name], spec)]

    def _in_single_precision(self, node: Node, specs: tuple[tf.TensorSpec, ...], size: int) -> list[Node]:
        """A sum in half precision would be rounded, and might overflow, once for each slice."""
        original = next(each for each in self.nodes if each.name == node.name)
        nodes, inputs = [], list(node.inputs)
        for i, (name, cut) in enumerate(self._taken(original)):
            if (spec := self.spec(name, cut, size)).dtype in ops.HALF:
                nodes.append(cast_node(f"{node.name} wide {i}", inputs[i], tf.TensorSpec(spec.shape)))
                inputs[i] = nodes[-1].name
        attrs = FrozenDict({**node.attrs, "T": tf.compat.v1.AttrValue(type=tf.float32.as_datatype_enum)})
        return [*nodes, replace(node, attrs=attrs, inputs=tuple(inputs), specs=specs)]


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
            if (cuts := cuts_of(node, program, *chosen[node])) is None:
                return None
            operands[node] = cuts, chosen[node][0].shape
        if partial or node in chosen:
            reduction = "Sum" if partial else chosen[node][0].reduction
            joins |= {name: reduction for name in node.outputs if name and name not in axis}
    is_exact = all(how != "Sum" or program.value_specs[name].dtype in _SUMMED for name, how in joins.items())
    return Slicing(program, nodes, operands, joins) if is_exact and "Mean" not in joins.values() else None


def can_reduce(node: Node, reduction: str) -> bool:
    """Tell whether `looped` can combine the node's results for the slices."""
    dtype = node.specs[0].dtype
    if reduction not in _SUMS:
        return True
    return (dtype in ops.HALF and "T" in node.attrs) or dtype in _SUMMED - (
        ops.INDEX if reduction == "Mean" else ops.NONE
    )


def cuts_of(node: Node, program: Program, axes: Axes, label: Hashable) -> list[Cut | None] | None:
    """Cut the node's inputs. An unknown length may be 1, so only an op that broadcasts may have one."""
    cuts: list[Cut | None] = []
    for shape, labels in zip(program.shapes(node.inputs), axes.inputs):
        length = shape[labels.index(label)] if label in labels else 0
        if length is None and not ops.has(node, ops.ELEMENTWISE):
            return None
        length = node.specs[0].shape[axes.outputs[0].index(label)] if length is None else length
        cuts.append(Cut(labels.index(label), length) if label in labels else None)
    return cuts


class Looping(NamedTuple):
    """How to loop over slices."""

    size: int
    # Whether `size` only stands for a number that a run will tell.
    is_symbol: bool = False
    # Whether sums are kept in double precision.
    widens: bool = False
    # Rewrites the program for one slice.
    inner: Callable[[Program], Program] = lambda part: part
    in_flight: int = 1


def slice_program(proof: Slicing, results: Sequence[str], size: int) -> Program:
    """Write a loop's program for one slice. It has its own copy of small constants, for later passes."""
    specs = proof.program.value_specs
    whole = (name for name, cut in proof.arguments.values() if cut is None)
    whole = (name for name in whole if specs[name].dtype.is_integer or specs[name].shape == [])
    axes = {name: constant_node(name, x) for name in whole if (x := proof.program.constant(name)) is not None}
    part = proof.body(results, size).taking(proof.place, proof.place, [tf.TensorSpec([], tf.int32)] * 2)
    inputs = tuple(f"{name} unused" if name in axes else name for name in part.inputs)
    return replace(part, inputs=inputs, nodes=(*axes.values(), *part.nodes))


def looped(proof: Slicing, results: Sequence[str], how: Looping, onto: str | None = None) -> list[Node]:
    """Make the nodes that compute `results` in a loop over slices. It adds a sole result to `onto`."""
    specs, joins = proof.program.value_specs, [proof.joins[name] for name in results]
    totals = {name: proof.spec(name, join, 1) for name, join in zip(results, joins) if isinstance(join, str)}
    for name, spec in totals.items() if how.widens else ():
        wide = _WIDER.get(spec.dtype, spec.dtype) if proof.joins[name] in _SUMS else spec.dtype
        totals[name] = tf.TensorSpec(spec.shape, wide)

    def body(size: int) -> Program:
        part = how.inner(slice_program(proof, results, size))
        so_far, joined = [f"{name} so far in {proof.place[0]}" for name in totals], {}
        for (name, spec), total in zip(totals.items(), so_far):
            op_type = ops.MONOIDS[str(proof.joins[name])]
            if going_on := _going_on(part, name, op_type, total, spec):
                part = going_on
                continue
            casts = [cast_node(f"{total} term", name, spec)] * (part.value_specs[name].dtype != spec.dtype)
            join = plain_node(f"{total} joined", op_type, [total, casts[0].name if casts else name], spec)
            part, joined[name] = replace(part, nodes=(*part.nodes, *casts, join)), join.name
        given = (
            [*part.inputs[:-2], *so_far, *proof.place],
            [*part.specs[:-2], *totals.values(), *part.specs[-2:]],
        )
        return Program.of(part.nodes, *given, (joined.get(name, name) for name in results))

    names, cuts = zip(*proof.arguments.values())
    bodies = tuple(body(each) for each in (how.size, 0 if how.is_symbol else proof.units % how.size) if each)
    node = proof.program.holder(ops.SPLIT, (*names, onto) if onto else names, results, bodies)
    ends = {name: nodes for name, spec in totals.items() if (nodes := _finished(proof, name, spec))}
    outputs = tuple(_total_name(proof, name) if name in ends else name for name in results)
    sums = tuple("Sum" if join == "Mean" else join for join in joins)
    plan = Split(proof.units, how.size, cuts, sums, onto is not None, how.in_flight)
    made = tuple(totals.get(name, specs[name]) for name in results)
    return [
        replace(node, kind=Kind.PURE, split=plan, outputs=outputs, specs=made),
        *itertools.chain(*ends.values()),
    ]


def _going_on(part: Program, name: str, op_type: str, total: str, spec: tf.TensorSpec) -> Program | None:
    """Have the inner loop that reduces a large result start from `total`. That spares a copy of it."""
    loop, is_read = part.producers[name], any(name in node.inputs for node in part.nodes)
    if not loop.split or is_read or part.value_specs[name] != spec or sizes.size(spec) < _LARGE_TOTAL_BYTES:
        return None
    split, position, count = loop.split, loop.outputs.index(name), len(loop.inputs)
    if ops.MONOIDS.get(str(split.joins[position])) != op_type:
        return None

    def taking(body: Program) -> Program:
        inputs, specs = list(body.inputs), list(body.specs)
        inputs[count:count], specs[count:count] = [f"{total} unused"], [spec]
        return Program.of(body.nodes, inputs, specs, body.outputs)

    split = replace(split, cuts=(*split.cuts, None), starts=(*split.starts, (position, count)))
    new = replace(loop, inputs=(*loop.inputs, total), bodies=tuple(map(taking, loop.bodies)), split=split)
    return part.rewritten(lambda node: [new if node is loop else node])


def _total_name(proof: Slicing, name: str) -> str:
    return f"{name} total in {proof.place[0]}"


def _finished(proof: Slicing, name: str, total: tf.TensorSpec) -> list[Node]:
    """Turn a sum over the slices into the result, if that is a mean or has another dtype."""
    spec, sum_name = proof.program.value_specs[name], _total_name(proof, name)
    if proof.joins[name] != "Mean":
        return [cast_node(name, sum_name, spec)] * (total != spec)
    entries = proof.program.shapes(proof.program.producers[name].inputs)[0].num_elements()
    count = constant_node(f"{sum_name} count", np.array(entries // spec.shape.num_elements(), np.int64))
    divisor = cast_node(f"{sum_name} divisor", count.name, tf.TensorSpec([], total.dtype))
    mean = plain_node(f"{sum_name} divided", "RealDiv", [sum_name, divisor.name], total)
    return [count, divisor, mean, cast_node(name, mean.name, spec)]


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
