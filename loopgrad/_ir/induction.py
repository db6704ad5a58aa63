"""Proves what the carries of a `while_loop` are for: counting, adding up, or holding a row for each step."""

import collections
import functools
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from loopgrad._ir import ops, reads, shapes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Gradient, Node
from loopgrad._ir.step import CONDITION, INDEX, LENGTH, Step

_COMPARISONS = {"Less": 1, "LessEqual": 1, "Greater": -1, "GreaterEqual": -1}


class Position(NamedTuple):
    """A counter as it enters the step, plus a constant."""

    counter: str
    offset: int


class Bound(NamedTuple):
    """The loop takes no further step once `position` has reached the value of `limit`, or passed it."""

    position: Position
    # Its one output depends on nothing that the loop changes.
    limit: Step
    strict: bool


class Access(NamedTuple):
    """The read or the write of one row, which moves on by one in each step."""

    # The input that has the rows, and the name of the row's value.
    slot: str
    row: str
    # None for a write at the end of a list.
    position: Position | None


class Induction:
    """The questions about one step, whose outputs named in `carries` are the next step's inputs.

    The user has declared that the rows of each `uniform` list have one shape.
    """

    def __init__(self, step: Step, carries: Collection[str], uniform: Collection[str]) -> None:
        self._uniform = uniform
        self.step, self.program, self.moving = step, step.program, {*carries, *step.writes}
        self._slots, self._origin = dict(zip(self.program.inputs, self.program.labels)), self.program.source
        self._outputs = {s: self._origin(name) for s, name in zip(step.outputs, self.program.outputs) if name}
        users = (n for n in self.program.nodes if n.bodies or all(self._origin(o) == o for o in n.outputs))
        operands = (name for node in users for name in node.inputs)
        self._uses = collections.Counter([*map(self._origin, operands), *self._outputs.values()])
        found = {slot: self._position(self._outputs[slot]) for slot in carries}
        # What a step adds to each counter.
        self.strides = {s: new.offset for s, new in found.items() if new and new.counter == s and new.offset}

    def _maker(self, name: str, *types: str) -> Node | None:
        node = self.program.maker(name)
        return node if node and node.type in types and node.gradient is Gradient.BUILT_IN else None

    def _position(self, name: str) -> Position | None:
        spec = self.program.value_specs[name]
        if spec.dtype not in ops.INDEX or spec.shape.rank != 0:
            return None
        if (slot := self._slots.get(self._origin(name))) is not None:
            return Position(slot, 0)
        node = self._maker(name, "AddV2", "Add", "Sub")
        orders = (node.inputs, node.inputs[::-1])[: 1 + (node.type != "Sub")] if node else ()
        for moving, fixed in orders:
            if (known := self.program.constant(fixed)) is not None and (before := self._position(moving)):
                sign = -1 if node and node.type == "Sub" else 1
                return before._replace(offset=before.offset + sign * int(known))
        return None

    def _invariant(self, name: str) -> Step | None:
        """The step that computes only this value, if that is the same in all the steps."""
        needed = self.program.before([name])
        nodes = [node for node in self.program.nodes if not needed.isdisjoint(node.outputs)]
        if any(node.kind not in (Kind.PURE, Kind.READ) or node.type.startswith("PyFunc") for node in nodes):
            return None
        if needed & self.program.named(self.moving):
            return None
        # What the body computes for a carry must not be computed, and perhaps fail, if the body never runs.
        if any(self._outputs.get(slot) in needed for slot in self.moving):
            return None
        program = replace(self.program, nodes=tuple(nodes), outputs=(name,))
        return replace(self.step, program=program, outputs=(LENGTH,)).trimmed(())

    @functools.cached_property
    def _terms(self) -> list[str]:
        """The truth values that must all hold for the loop to go on."""
        terms = [self._outputs[CONDITION]]
        for term in terms:
            if (node := self._maker(term, "LogicalAnd")) is not None:
                terms += node.inputs
        return [term for term in terms if self._maker(term, "LogicalAnd") is None]

    def bounds(self) -> tuple[list[Bound], bool]:
        """The bounds on counters that the condition implies, and whether it says nothing else."""
        bounds, is_all = [], True
        for term in self._terms:
            if (bound := self._bound(term)) is not None:
                bounds.append(bound)
            else:
                known = self.program.constant(self._origin(term))
                is_all &= known is not None and bool(known.all())
        return bounds, is_all

    def polled(self) -> list[str]:
        """List the variables that a part of the condition tests although no step can change its answer."""
        steps = filter(None, map(self._invariant, self._terms))
        limits = {slot for bound in self.bounds()[0] for slot in bound.limit.inputs}
        return sorted(slot for step in steps for slot in step.inputs & step.handles - limits)

    def _bound(self, name: str) -> Bound | None:
        if (node := self._maker(name, *_COMPARISONS)) is None or node.specs[0].shape.rank != 0:
            return None
        direction, strict = _COMPARISONS[node.type], not node.type.endswith("Equal")
        for sign, (counted, limit) in ((direction, node.inputs), (-direction, node.inputs[::-1])):
            position = self._position(counted)
            approaches = position and sign * self.strides.get(position.counter, 0) > 0
            if position and approaches and (step := self._invariant(limit)):
                return Bound(position, step, strict)
        return None

    def _access(self, whole: str, row: str, index: str) -> Access | None:
        slot, position = self._slots.get(self._origin(whole)), self._position(index)
        is_next_row = position is not None and self.strides.get(position.counter) == 1
        return Access(slot, row, position) if slot is not None and position and is_next_row else None

    def reads(self) -> list[Access]:
        """Those of tensors and lists that the loop leaves alone."""
        found = []
        for node in self.program.nodes:
            if node.gradient is Gradient.BUILT_IN and (index := reads.row_index(node, self.program)):
                found.append(self._access(node.inputs[0], node.outputs[0], index))
        return [access for access in found if access and access.slot not in self.moving]

    def _setter(self, slot: str, other_uses: int = 0) -> Node | None:
        """The one write to a carried list, if all its rows have one shape."""
        node = self._maker(self._outputs[slot], "TensorListSetItem")
        if node is None or self._slots.get(self._origin(node.inputs[0])) != slot:
            return None
        uses = [self._uses[self._origin(name)] for name in (node.inputs[0], *node.outputs)]
        spec = self.program.value_specs[node.inputs[2]]
        is_uniform = slot in self._uniform and spec.shape.rank is not None
        is_steady = is_uniform and node.inputs[2] not in self._unsteady
        is_plain = spec.dtype in ops.PLAIN and (spec.shape.is_fully_defined() or is_steady)
        return node if is_plain and uses == [1 + other_uses, 1] else None

    @functools.cached_property
    def _unsteady(self) -> set[str]:
        return shapes.unsteady(self.step, {*self.moving, INDEX})

    def write(self, slot: str) -> Access | None:
        """That to a carried list, at a counter or at its end, if nothing else is done with the list."""
        if (node := self._setter(slot)) is not None:
            return self._access(*(node.inputs[i] for i in (0, 2, 1)))
        if (node := self._setter(slot, other_uses=1)) is None or not self.grows(slot):
            return None
        end = self._maker(node.inputs[1], "TensorListLength")
        is_end = end is not None and self._origin(end.inputs[0]) == self._origin(node.inputs[0])
        is_sole_use = self._uses[self._origin(node.inputs[1])] == 1
        return Access(slot, node.inputs[2], None) if is_end and is_sole_use else None

    def overwrite(self, slot: str) -> tuple[str, int] | None:
        """The row of numbers that each step writes to one and the same index of a list, and that index."""
        node = self._setter(slot)
        if node is None or (index := self.program.constant(node.inputs[1])) is None:
            return None
        row = node.inputs[2]
        return (row, int(index)) if self.program.value_specs[row].dtype in ops.NUMBER else None

    def grows(self, slot: str) -> bool:
        """Whether a write beyond the list's end lengthens it."""
        node = self._maker(self._outputs[slot], "TensorListSetItem")
        return node is not None and node.flag("resize_if_index_out_of_bounds")

    def terms(self, slot: str) -> tuple[tuple[str, int], ...] | None:
        """The values that a step adds to a carry, with their signs, if it does nothing else with it."""
        spec = self.step.specs[slot]

        def added(name: str) -> tuple[tuple[str, int], ...] | None:
            if self._uses[self._origin(name)] != 1:
                return None
            if self._slots.get(self._origin(name)) == slot:
                return ()
            node = self._maker(name, "AddV2", "Add", "AddN", "Sub")
            if node is None or any(self.program.value_specs[operand] != spec for operand in node.inputs):
                return None
            sign = -1 if node.type == "Sub" else 1
            for i, operand in enumerate(node.inputs[:1] if sign < 0 else node.inputs):
                if (earlier := added(operand)) is not None:
                    return *earlier, *((other, sign) for j, other in enumerate(node.inputs) if j != i)
            return None

        # In half precision, the terms by themselves may well overflow where the total does not.
        is_plain = spec.shape.is_fully_defined() and spec.dtype in ops.FULL | ops.COMPLEX | ops.INDEX
        return added(self._outputs[slot]) if is_plain else None
