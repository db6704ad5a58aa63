"""Finds loops over slices in which a set of large tensors never exists whole.

An op that takes such a tensor and gives a smaller one is a sink. A slice of a sink needs slices of its
inputs, along the axes that its signature says. Those need slices of theirs, back to tensors that exist whole.
Sinks that need the same slices share a loop. One that needs all of another's result waits for a later loop,
which computes its slices again.
"""

import collections
import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._ir import ops, sizes
from loopgrad._ir.axes import Axes, Labels, axes_of
from loopgrad._ir.program import Cut, Node, Program
from loopgrad._ir.pruning import without_unused
from loopgrad._transforms import split, windows

# An op, cut along the axes that have this label in its signature.
Part = tuple[Node, Hashable]
# The label of an op that each slice computes whole, and the axis of its result.
WHOLE, _NO_AXIS = "nothing", -1
_MOVING = ("BroadcastTo", "Fill", "StridedSlice", "Tile", "Transpose")
_COMPARISONS = ("Equal", "NotEqual", "Greater", "GreaterEqual", "Less", "LessEqual")


_NO_AXES = tf.TensorSpec([0], tf.int32), tf.TensorSpec([0], tf.int64)


class Flow:
    """The edges of a program whose shapes are known, and the signatures of its ops."""

    def __init__(
        self,
        program: Program,
        whole: Collection[str],
        known: dict[Node, Axes | None],
        weigh: Callable[[tf.TensorSpec], int] = sizes.entries,
    ) -> None:
        # `whole` names ops that must not be sliced. `known` has the signatures that have been worked out.
        self.program, self._whole, self._known = program, whole, known
        self.weights = {name: weigh(spec) for name, spec in program.value_specs.items()}
        self._labels: dict[Node, list[Hashable]] = {}
        self.position = {node: i for i, node in enumerate(program.nodes)}
        self.users: dict[str, list[Node]] = collections.defaultdict(list)
        self.by_name = {node.name: node for node in program.nodes}
        # The constants that were computed from the shape of each value.
        self.measures: dict[str, Node] = {}
        for node in program.nodes:
            for name in node.inputs:
                self.users[name].append(node)
            if node.type == "Const":
                makers = (self.by_name[name] for name in node.controls if name in self.by_name)
                self.measures |= {name: node for maker in makers for name in maker.outputs}

    def axes(self, node: Node) -> Axes | None:
        if node not in self._known:
            data = (name for name in node.inputs if self.program.value_specs[name] not in _NO_AXES)
            is_plain = node.kind is ops.Kind.PURE and not node.bodies and node.name not in self._whole
            is_plain = is_plain and sizes.is_countable(self.program.specs_of((*data, *node.outputs)))
            self._known[node] = axes_of(node, self.program) if is_plain else None
        return self._known[node]

    def obstacle(self, name: str) -> Node | None:
        """Find an op that makes or takes a value, and cannot do so in slices."""
        touching = self.program.producers[name], *self.users[name]
        return next((node for node in touching if not self.axes(node)), self.measures.get(name))

    def may_be_sliced(self, name: str) -> bool:
        return name in self.program.producers and name not in self._outputs and not self.obstacle(name)

    @functools.cached_property
    def _outputs(self) -> frozenset[str]:
        return frozenset(self.program.outputs)

    def connected(self, seed: str, is_large: Callable[[str], bool]) -> tuple[set[str], set[str]]:
        """Find the large values that ops link to `seed`, and the other values of those ops."""
        found, border, pending = {seed}, set[str](), [seed]
        for name in pending:
            for node in self.program.producers[name], *self.users[name]:
                for other in {*node.inputs, *node.outputs} - found:
                    (found if is_large(other) else border).add(other)
                    pending += [other] * (other in found)
        return found, border

    def touching(self, names: Iterable[str]) -> list[Node]:
        """List the ops that make or take these values, in order."""
        nodes = {node for name in names for node in (self.program.producers[name], *self.users[name])}
        return sorted(nodes, key=self.position.__getitem__)

    def labels(self, node: Node, inner: Collection[str], cut: Collection[tuple[str, int]]) -> list[Hashable]:
        """List the labels along which an op can run if it has its `inner` inputs only in these cuts."""
        if (axes := self.axes(node)) is None:
            return []
        taken = [(name, each) for name, each in zip(node.inputs, axes.inputs) if name in inner]

        def is_at_hand(name: str, labels: Labels, label: Hashable) -> bool:
            if label in labels:
                return (name, labels.index(label)) in cut
            return ops.has(node, ops.ELEMENTWISE) and (name, _NO_AXIS) in cut

        return [label for label in self._possible(node) if all(is_at_hand(*each, label) for each in taken)]

    def _possible(self, node: Node) -> list[Hashable]:
        if node not in self._labels:
            axes, shapes = _axes(self, node), self.program.shapes((*node.outputs, *node.inputs))
            pairs = (pair for side in zip((*axes.outputs, *axes.inputs), shapes) for pair in zip(*side))
            labels = dict.fromkeys(label for label, length in pairs if label is not None and length > 1)
            reduces = split.can_reduce(node, axes.reduction)
            self._labels[node] = [x for x in labels if reduces or all(x in each for each in axes.outputs)]
        return self._labels[node]

    def repeatable(
        self, node: Node, inner: Collection[str], cut: Collection[tuple[str, int]]
    ) -> set[tuple[str, int]]:
        """Find an op's result if each slice may compute it whole, as it may a mask that the heads share.

        Slices that are cut further then need only their part of it.
        """
        is_window = node.type == ops.WINDOW and not (node.flag("reads") or windows.is_draw(node))
        is_cheap = is_window or node.type in _MOVING or ops.has(node, ops.ELEMENTWISE | ops.RESHAPES)
        at_hand = (
            (x, _NO_AXIS) in cut if x in inner else self.weights[x] < self.weights[node.outputs[0]]
            for x in node.inputs
        )
        return {(node.outputs[0], _NO_AXIS)} if is_cheap and self.axes(node) and all(at_hand) else set()

    def cuts(self, node: Node, label: Hashable) -> Iterator[tuple[str, int]]:
        """Yield the results that the op gives in slices, each with its axis."""
        axes = self.axes(node)
        for name, labels in zip(node.outputs, axes.outputs if axes else ()):
            if label in labels:
                yield name, labels.index(label)

    def sliceable(self, large: set[str]) -> tuple[set[str], dict[str, Node]]:
        """Drop the values that some op needs whole. Give the rest, and that op for each that is dropped."""
        large, cut, dropped = set(large), set[tuple[str, int]](), {}
        for node in self.touching(large):
            while not (labels := self.labels(node, large, cut)) and (
                taken := large.intersection(node.inputs)
            ):
                dropped[name := min(sorted(taken), key=self.weights.__getitem__)] = node
                large.remove(name)
            cut.update(self.repeatable(node, large, cut), *(self.cuts(node, label) for label in labels))
            for name in large.intersection(node.outputs):
                if not any((name, axis) in cut for axis in range(self.program.value_specs[name].shape.rank)):
                    dropped[name] = node
                    large.remove(name)
        return large, dropped

    def held_bytes(self, nodes: Iterable[Node], names: Collection[str]) -> int:
        """Estimate the most bytes of these values that exist at once, if `nodes` run in order."""
        nodes, owner = list(nodes), dict[str, str]()
        for node in nodes:
            given = owner.get(node.inputs[0], "") if node.type in ops.VIEWS else None
            owner |= {name: name if given is None else given for name in node.outputs if name in names}
        last = {owner[x]: node for node in nodes for x in (*node.inputs, *node.outputs) if owner.get(x)}
        live = most = 0
        for node in nodes:
            live += sizes.total(self.program.specs_of(x for x in node.outputs if owner.get(x) == x))
            most = max(most, live)
            used = {owner[name] for name in (*node.inputs, *node.outputs) if owner.get(name)}
            live -= sizes.total(self.program.specs_of(name for name in used if last[name] is node))
        return most


@dataclass
class Pass:
    """The ops of one loop."""

    parts: dict[Part, None] = field(default_factory=dict)
    # The ops that give their results other than large ones in this loop, each with its label.
    giving: dict[Node, Hashable] = field(default_factory=dict)
    # The axes of the values that must be cut alike in all loops.
    axes: dict[str, int] = field(default_factory=dict)


class Region:
    """Large values, and which of their sinks have been given a loop so far."""

    def __init__(self, flow: Flow, large: set[str]) -> None:
        self.flow, self.large, self.nodes = flow, large, flow.touching(large)
        self.pending = [node for node in self.nodes if not large.issuperset(node.outputs)]
        self._least = min(map(flow.weights.__getitem__, large))
        self._axes: dict[str, int] = {}
        # A maximum is compared with its operand, or subtracted from it. Another rounding would spoil that.
        compares = any(n.type in _COMPARISONS and n.attrs["T"].type in ops.REAL for n in self.nodes)
        picks = (n for n in self.pending if ops.has(n, ops.INDEXES) or n.flag("reads"))
        extremes = (n for n in self.nodes if ops.has(n, ops.EXTREME) or n.type == "TopKV2")
        self.selections = [*extremes, *(picks if compares else ())]
        self.compared = {self._source(x) for node in self.selections for x in large.intersection(node.inputs)}

    def _source(self, name: str) -> str:
        """Find the large value whose entries this one only moves or negates."""
        while (node := self.flow.program.producers[name]).type in ops.VIEWS | {"Neg", "Transpose"}:
            if node.inputs[0] not in self.large:
                break
            name = node.inputs[0]
        return name

    def passes(self, cost: Callable[[Node], float]) -> list[Pass]:
        """List the ways to run the first pending sink, each with all the others that can share its loop."""
        flow, large, pending = self.flow, self.large, set(self.pending)
        waiting, late, inner = set[str](), set[str](), set(large)
        cut, labels = set[tuple[str, int]](), {}
        first, last = (flow.position[node] for node in (self.nodes[0], self.pending[-1]))
        own = set(self.nodes)
        for node in flow.program.nodes[first : last + 1]:
            is_late = node in pending or not (
                waiting.isdisjoint(node.inputs) and late.isdisjoint(node.controls)
            )
            if is_late and not large.issuperset(node.outputs or [""]):
                waiting.update(set(node.outputs) - large)
                inner.update(node.outputs)
                late.add(node.name)
            # A large result is not computed for another's sake: it may never be needed.
            is_small = all(flow.weights[name] < self._least for name in node.outputs if name not in large)
            if node in own or (is_late and is_small):
                found = flow.labels(node, inner, cut)
                labels[node] = [
                    x for x in found if all(self._axes.get(n, i) == i for n, i in flow.cuts(node, x))
                ]
                made = (each for label in labels[node] for each in flow.cuts(node, label))
                cut.update(
                    (name, axis) for name, axis in made if is_small or name in large or name not in waiting
                )

            if large.issuperset(node.outputs or [""]) and self.compared.isdisjoint(node.outputs):
                cut |= flow.repeatable(node, inner, cut)

        def grown(label: Hashable) -> Pass | None:
            found, device = Pass(axes=dict(self._axes)), self.pending[0].device
            if not (cone := self._cone(found, (self.pending[0], label), inner, waiting)):
                return None
            self._add(found, cone[0], waiting)
            is_apart = self._has_large_result(self.pending[0])
            for node in self.pending[1:]:
                if (
                    node not in found.giving
                    and node.device == device
                    and self._has_large_result(node) == is_apart
                ):
                    cones = (self._cone(found, (node, each), inner, waiting) for each in labels[node])
                    shared = [parts for parts, shares in filter(None, cones) if shares]
                    self._add(
                        found,
                        min(shared, key=lambda parts: sum(cost(n) for n, _ in parts), default=[]),
                        waiting,
                    )
            return found

        return list(filter(None, map(grown, labels[self.pending[0]])))

    def _has_large_result(self, node: Node) -> bool:
        return any(self.flow.weights[name] >= self._least for name in node.outputs if name not in self.large)

    def _cone(
        self, known: Pass, sink: Part, inner: set[str], waiting: set[str]
    ) -> tuple[list[Part], bool] | None:
        """List the parts that a sink needs and the loop lacks, and tell whether it needs any that it has."""
        flow, parts, seen, shares = self.flow, [sink], {sink}, False
        giving, fixed = collections.ChainMap({}, known.giving), collections.ChainMap({}, known.axes)
        for node, label in parts:
            if not waiting.isdisjoint(node.outputs) and giving.setdefault(node, label) != label:
                return None
            if any(fixed.setdefault(n, i) != i for n, i in flow.cuts(node, label) if n in self.compared):
                return None
            for name, labels in zip(node.inputs, _axes(flow, node).inputs):
                if name in inner:
                    part = self._maker(name, labels.index(label) if label in labels else _NO_AXIS)
                    shares |= part in known.parts and name in self.large and part[1] != WHOLE
                    parts += [part] * (part not in known.parts and part not in seen)
                    seen.add(part)
        return parts, shares

    def _maker(self, name: str, axis: int) -> Part:
        node = self.flow.program.producers[name]
        return node, WHOLE if axis == _NO_AXIS else _axes(self.flow, node).outputs[node.outputs.index(name)][
            axis
        ]

    def _add(self, known: Pass, parts: list[Part], waiting: set[str]) -> None:
        known.parts |= dict.fromkeys(parts)
        known.giving |= {node: label for node, label in parts if not waiting.isdisjoint(node.outputs)}
        known.axes |= {n: i for part in parts for n, i in self.flow.cuts(*part) if n in self.compared}

    def take(self, chosen: Pass) -> None:
        """Note that this loop runs next."""
        self.pending, self._axes = [node for node in self.pending if node not in chosen.giving], chosen.axes

    def proof(self, chosen: Pass) -> split.Slicing:
        """Write the ops of a loop, under names that tell their cuts apart. Its results keep their names."""
        flow, program = self.flow, self.flow.program
        given = {name for node in chosen.giving for name in node.outputs} - self.large

        def taken(name: str, cut: Cut | None) -> str:
            return (
                part_name(name, self._maker(name, cut.axis if cut else _NO_AXIS)[1])
                if name in self.large
                else name
            )

        nodes, operands, joins = [], {}, dict[str, Cut | str]()
        for node, label in sorted(chosen.parts, key=lambda part: flow.position[part[0]]):
            axes = _axes(flow, node)
            cuts = split.cuts_of(node, program, axes, label) or []
            outputs = tuple(name if name in given else part_name(name, label) for name in node.outputs)
            inputs = tuple(map(taken, node.inputs, cuts))
            nodes.append(
                replace(node, name=part_name(node.name, label), inputs=inputs, outputs=outputs, controls=())
            )
            if label == WHOLE:
                continue
            operands[nodes[-1]] = cuts, axes.shape
            for name, labels, spec in zip(outputs, axes.outputs, node.specs):
                axis = labels.index(label) if label in labels else None
                joins[name] = axes.reduction if axis is None else Cut(axis, spec.shape[axis])
        made = {name for node in nodes for name in node.outputs}
        outside = list(dict.fromkeys(name for node in nodes for name in node.inputs if name not in made))
        constants = [n for name in outside if (n := program.producers.get(name)) and n.type == "Const"]
        return split.Slicing(
            Program.of([*constants, *nodes], outside, program.specs_of(outside), ()), nodes, operands, joins
        )


def part_name(name: str, label: Hashable) -> str:
    return f"{name} by {label}"


def _axes(flow: Flow, node: Node) -> Axes:
    axes = flow.axes(node)
    assert axes
    return axes


def in_order(nodes: Iterable[Node]) -> tuple[Node, ...]:
    """Put each node behind those that it needs, and otherwise keep their order."""
    nodes = list(nodes)
    makers = {name: node for node in nodes for name in (node.name, *node.outputs)}
    order: dict[Node, None] = {}
    for root in nodes:
        stack = [root]
        while stack:
            needed = (makers.get(name) for name in (*stack[-1].inputs, *stack[-1].controls))
            if missing := [node for node in needed if node and node not in order]:
                stack += reversed(missing)
                assert len(stack) < 100 * len(nodes), "The nodes wait for each other."
            else:
                order[stack.pop()] = None
    return tuple(order)


def isolated(program: Program, names: Iterable[str], within: Collection[str], is_compiled: bool) -> Program:
    """Compute each of these values by a function of its own, from what is not `within` or is named before it.

    Equal functions give equal bits, whatever else their loops hold, and however those are optimized.
    """
    stops = set[str]()
    for name in (name for node in program.nodes for name in node.outputs if name in names):
        needed, nodes = {name}, list[Node]()
        for node in reversed(program.nodes):
            is_shape = node.type == "Const" or node.name.startswith(tuple(f"{n.name} " for n in nodes))
            is_inner = is_shape or any(
                x in within and x not in stops for x in needed.intersection(node.outputs)
            )
            if is_inner and not needed.isdisjoint(node.outputs):
                nodes.insert(0, node)
                needed.update(node.inputs)
        made = {x for node in nodes for x in node.outputs}
        inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in made))
        body = Program.of(nodes, inputs, program.specs_of(inputs), [name])
        call = program.holder(ops.PIECE if is_compiled else "PartitionedCall", inputs, [name], (body,))
        call = replace(call, attrs=FrozenDict({"_noinline": tf.compat.v1.AttrValue(b=True)}))
        maker = program.producers[name]
        rest = replace(maker, outputs=tuple(f"{x} unused" if x == name else x for x in maker.outputs))
        position = program.nodes.index(maker)
        program = replace(
            program, nodes=(*program.nodes[:position], rest, call, *program.nodes[position + 1 :])
        )
        stops.add(name)
    return without_unused(program)
