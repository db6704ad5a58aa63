"""Lets a compiled sweep over columns (`x[:, i]`) read and write memory a block of columns at a time.

A column has one entry in each of many cache lines. A transposed block of them stays in cache, and uses the
lines whole. Transposing the whole tensor would take as much memory again.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Values, run_along
from loopgrad._engines.accumulators.basic import Accumulator
from loopgrad._ir import sizes, slices
from loopgrad._ir.program import Node, Program
from loopgrad._ir.slots import INDEX
from loopgrad._ir.step import Step
from loopgrad._planning.budget import dividing
from loopgrad._planning.target import Target


@dataclasses.dataclass(frozen=True)
class Blocks:
    width: int
    # The input and the axis of each column that the step reads, by the hash of its value.
    reads: FrozenDict[str, tuple[str, int]]

    @classmethod
    def of(
        cls, step: Step, accumulators: Sequence[Accumulator], fixed: Values, length: int, target: Target
    ) -> "Blocks | None":
        """The blocks for a step that gets these tensors whole, if it has large ones to take columns of."""

        def fits(slot: str, axis: int) -> bool:
            tensor = fixed.get(slot)
            if tensor is None or slot in step.writes or not tensor.shape.is_fully_defined():
                return False
            return tensor.shape[axis] >= length and sizes.size(tensor) >= target.cached_bytes

        def is_scattered(slot: str, axis: int) -> bool:
            return (
                fixed[slot].shape[axis + 1 :].num_elements() * fixed[slot].dtype.size
                < target.cache_line_bytes
            )

        found = {
            step.program.hashes[n.outputs[0]]: c
            for n in step.program.nodes
            if (c := _column(n, step.program))
        }
        reads = {key: column for key, column in found.items() if fits(*column) and is_scattered(*column)}
        writes = [(a.source, a.column_axis) for a in accumulators if a.column_axis is not None]
        if not (reads or writes) or not all(fits(*column) for column in writes):
            return None
        common = math.gcd(length, *(fixed[slot].shape[axis] for slot, axis in writes))
        most = min(target.widest_column_block, length // target.fewest_column_blocks)
        width = dividing(common, most) or dividing(common, most // 2) or 0
        return cls(width, FrozenDict(reads)) if width >= target.narrowest_column_block else None

    def load(self, inputs: Values, start: tf.Tensor) -> Values:
        """For each read, the columns from `start` on as rows."""

        def block(tensor: tf.Tensor, axis: int) -> tf.Tensor:
            others = [other for other in range(tensor.shape.rank) if other != axis]
            return tf.transpose(run_along(tensor, axis, start, self.width), [axis, *others])

        return {key: block(inputs[slot], axis) for key, (slot, axis) in self.reads.items()}


def _column(node: Node, program: Program) -> tuple[str, int] | None:
    """The input and the later axis of which `node` takes the entry at the step's index, and nothing less."""

    def slot_of(name: str) -> str | None:
        maker = program.producers.get(name)
        name = maker.inputs[0] if maker is not None and maker.type == "ReadVariableOp" else name
        return program.labels[program.origins[name]] if name in program.origins else None

    if node.type not in ("StridedSlice", "GatherV2") or (slot := slot_of(node.inputs[0])) is None:
        return None
    shape = program.value_specs[node.inputs[0]].shape
    if not shape.is_fully_defined():
        return None
    axis: Any
    if node.type == "GatherV2":
        index, axis = node.inputs[1], program.constant(node.inputs[2])
    else:
        begin, strides = program.producers.get(node.inputs[1]), program.constant(node.inputs[3])
        if begin is None or begin.type != "Pack" or strides is None or (strides != 1).any():
            return None
        cuts = [
            c
            for c in slices.cuts(node.attrs, shape.rank, len(strides))
            if c.single or not (c.from_start and c.to_end)
        ]
        if len(cuts) != 1 or not cuts[0].single:
            return None
        index, axis = begin.inputs[cuts[0].position], cuts[0].axis
    if axis is None or slot_of(index) != INDEX:
        return None
    axis = int(axis) % shape.rank
    return (slot, axis) if axis and node.specs[0].shape == shape[:axis] + shape[axis + 1 :] else None
