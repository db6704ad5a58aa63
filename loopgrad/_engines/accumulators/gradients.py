"""The accumulators of gradients: which one each gets, and those that add patches in place."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tensors import Values, at_least_single, dimension
from loopgrad._engines.accumulators.basic import WIDER, Accumulator, Extent, Stack, Sum, drifts
from loopgrad._ir import sizes
from loopgrad._ir.step import Step
from loopgrad._tracing.derivatives import Part
from loopgrad._tracing.reader import View


@dataclass(frozen=True)
class Scatter(Accumulator):
    """Adds patches into a gradient in place. The patched `axes` come first, so that rows are contiguous."""

    # As in `Part`.
    coordinates: str = ""
    axes: tuple[int, ...] = ()
    disjoint: bool = False
    # Whether each entry is known to get too few terms to drift, however many steps there are.
    is_short: bool = False

    def order(self, rank: int) -> list[int]:
        return [*self.axes, *(axis for axis in range(rank) if axis not in self.axes)]

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        total = tf.zeros([shape[axis] for axis in self.order(len(shape))], at_least_single(dtype))
        # Emptying a block would cost the whole tensor, so a long sum is wide throughout.
        wide = drifts(total, extent) and not (self.disjoint or self.is_short)
        return {self.slot: tf.cast(total, WIDER[total.dtype]) if wide else total}

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        total = state[self.slot]
        updates = tf.cast(outputs[self.slot], total.dtype)
        indices = outputs[self.coordinates]
        if not total.shape.is_fully_defined():  # The op refuses any index into a tensor with no entries.
            count = dimension(indices, 0) * tf.minimum(tf.size(total), 1)
            indices, updates = indices[:count], updates[:count]
        return {self.slot: tf.tensor_scatter_nd_add(total, indices, updates)}

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return {self.slot: tf.cast(state[self.slot], dtype)}

    def scratch_bytes(self, result: tf.Tensor, extent: Extent) -> int:
        is_narrow = self.disjoint or self.is_short
        return self.rearranged_bytes(result) if is_narrow else super().scratch_bytes(result, extent)

    def rearranged_bytes(self, result: tf.Tensor) -> int:
        return 0 if self.axes == tuple(range(len(self.axes))) else sizes.size(result)

    def as_gradient(self, result: tf.Tensor) -> tf.Tensor:
        order = self.order(result.shape.rank)
        return result if order == sorted(order) else tf.transpose(result, np.argsort(order))

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        spec = step.specs[self.source]
        shape = [spec.shape[axis] for axis in self.order(spec.shape.rank)]
        whole = view.add_input(step.cotangent_slot(self.slot), tf.TensorSpec(shape, spec.dtype))
        return tf.gather_nd(whole, view.outputs[self.coordinates])


def worth_patching(step: Step, slots: Iterable[str], least: int) -> frozenset[str]:
    """Pick the inputs that may have at least so many entries."""
    entries = {slot: step.specs[slot].shape.num_elements() for slot in slots if slot in step.specs}
    return frozenset(s for s, count in entries.items() if count is None or count >= least)


def for_gradients(parts: tuple[Part, ...], sliced: frozenset[str]) -> tuple[Accumulator, ...]:
    """A sliced input's gradient is stacked, and any other's is summed."""

    def accumulator(part: Part) -> Accumulator:
        if part.axes:
            return Scatter(part.slot, part.source, part.coordinates, part.axes, part.disjoint)
        return (Stack if part.source in sliced else Sum)(part.slot, part.source)

    return tuple(map(accumulator, parts))


def gradients_from(accumulators: tuple[Accumulator, ...], outputs: Values) -> Values:
    """Each input's gradient, from the outputs of an op that has these accumulators."""
    gradients: Values = {}
    for accumulator in accumulators:
        part, source = accumulator.as_gradient(outputs[accumulator.slot]), accumulator.source
        gradients[source] = gradients[source] + part if source in gradients else part
    return gradients
