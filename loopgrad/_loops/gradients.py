"""The collectors of gradients: which one each gets, and those that add patches in place."""

import dataclasses
from typing import Any

import tensorflow as tf

from loopgrad._loops.collectors import WIDER, Collector, Extent, Stack, Sum, at_least_single, drifts
from loopgrad._tensors import Values, dimension
from loopgrad._tracing import costs
from loopgrad._tracing.derivatives import Part, cotangent_slot
from loopgrad._tracing.step import INDEX, Step
from loopgrad._tracing.trace import View


@dataclasses.dataclass(frozen=True)
class Scatter(Collector):
    """Adds patches into a gradient in place. The patched `axes` come first, so that rows are contiguous."""

    axes: tuple[int, ...] = ()
    disjoint: bool = False

    def order(self, rank: int) -> list[int]:
        return [*self.axes, *(axis for axis in range(rank) if axis not in self.axes)]

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        total = tf.zeros([shape[axis] for axis in self.order(len(shape))], at_least_single(dtype))
        # Emptying a block would cost the whole tensor, so a long sum is wide throughout.
        wide = drifts(total, extent) and not self.disjoint
        return {self.slot: tf.cast(total, WIDER[total.dtype]) if wide else total}

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        total = state[self.slot]
        updates = tf.cast(outputs[self.slot], total.dtype)
        places = outputs[self.slot + "@"]
        if not total.shape.is_fully_defined():  # The op refuses any index into a tensor with no entries.
            count = dimension(places, 0) * tf.minimum(tf.size(total), 1)
            places, updates = places[:count], updates[:count]
        return {self.slot: tf.tensor_scatter_nd_add(total, places, updates)}

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return {self.slot: tf.cast(state[self.slot], dtype)}

    def scratch_bytes(self, result: tf.Tensor, extent: Extent) -> int:
        return self.rearranged_bytes(result) if self.disjoint else super().scratch_bytes(result, extent)

    def rearranged_bytes(self, result: tf.Tensor) -> int:
        return 0 if self.axes == tuple(range(len(self.axes))) else costs.size(result)

    def restored(self, total: tf.Tensor) -> tf.Tensor:
        """The finished sum with its axes back in the input's order."""
        order = self.order(total.shape.rank)
        return (
            total if order == sorted(order) else tf.transpose(total, [order.index(a) for a in sorted(order)])
        )

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        spec = step.specs[self.like or ""]
        shape = [spec.shape[axis] for axis in self.order(spec.shape.rank)]
        whole = view.add_input(cotangent_slot(step, self.slot), tf.TensorSpec(shape, spec.dtype))
        return tf.gather_nd(whole, view.outputs[self.slot + "@"])


@dataclasses.dataclass(frozen=True)
class Columns(Scatter):
    """The gradient of a tensor of which each step reads its own entry of a later axis, as in `x[:, i]`.

    Its result has the input's order of axes. In blocks, it gathers a block's columns as rows, and then
    writes them where they belong. That treats the result as rows that are one block wide.
    """

    @property
    def block(self) -> str:
        return f"{self.slot} block"

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        if extent.block is None:
            return super().start(shape, dtype, extent)
        others = [shape[axis] for axis in self.order(len(shape))[1:]]
        return {self.slot: tf.zeros(shape, dtype), self.block: tf.zeros([extent.block, *others], dtype)}

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        if extent.block is None:
            return super().add(state, outputs, index, extent)
        rows = tf.tensor_scatter_nd_update(state[self.block], [[index % extent.block]], outputs[self.slot])
        return state | {self.block: rows}

    def unload(self, state: Values, number: tf.Tensor) -> Values:
        """Write the block of this number into the result."""
        total, rows, axis = state[self.slot], state[self.block], self.axes[0]
        before, blocks = total.shape[:axis].num_elements(), total.shape[axis] // rows.shape[0]
        pieces = tf.tensor_scatter_nd_update(
            tf.reshape(total, [before * blocks, -1]),
            tf.range(before)[:, None] * blocks + number,
            tf.reshape(super().restored(rows), [before, -1]),
        )
        return state | {self.slot: tf.reshape(pieces, total.shape)}

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        total = state[self.slot]
        return {self.slot: total if extent.block else super().restored(tf.cast(total, dtype))}

    def scratch_bytes(self, result: tf.Tensor, extent: Extent) -> int:
        return costs.size(result)

    def rearranged_bytes(self, result: tf.Tensor) -> int:
        return 0

    def restored(self, total: tf.Tensor) -> tf.Tensor:
        return total

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        whole = view.add_input(cotangent_slot(step, self.slot), step.specs[self.like or ""])
        return tf.gather(whole, view.inputs[INDEX], axis=self.axes[0])[None]


def for_gradients(parts: tuple[Part, ...], sliced: frozenset[str]) -> tuple[Collector, ...]:
    """A sliced input's gradient is stacked, and any other's is summed."""

    def collector(part: Part) -> Collector:
        if part.axes is not None:
            kind = Columns if part.disjoint and len(part.axes) == 1 and part.axes != (0,) else Scatter
            return kind(part.slot, part.source, part.axes, part.disjoint)
        return (Stack if part.source in sliced else Sum)(part.slot, part.source)

    return tuple(map(collector, parts))


def gradients_from(collectors: tuple[Collector, ...], outputs: Values) -> Values:
    """Each input's gradient, from the outputs of an op that has these collectors."""
    gradients: Values = {}
    for collector in collectors:
        part, source = outputs[collector.slot], collector.like or ""
        part = collector.restored(part) if isinstance(collector, Scatter) else part
        gradients[source] = gradients[source] + part if source in gradients else part
    return gradients
