"""The ways to gather one output over all the steps, and what each asks of the backward pass."""

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._tensors import Count, Values, dimension, prepend, shape_of
from loopgrad._tracing import costs
from loopgrad._tracing.derivatives import Given, Part, cotangent_slot
from loopgrad._tracing.step import INDEX, Step
from loopgrad._tracing.trace import View

# Sums longer than this are added up in blocks, and the blocks in double precision. Large sums wait
# longer, since that takes twice their memory again. 1,024 float32 terms are off by 1e-5 at worst.
BLOCK, _LARGE_BLOCK, _LARGE_BYTES = 128, 1024, 2**20
_WIDER = {
    tf.float16: tf.float32,
    tf.bfloat16: tf.float32,
    tf.float32: tf.float64,
    tf.complex64: tf.complex128,
}


def at_least_single(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


@dataclasses.dataclass(frozen=True)
class Extent:
    """How many slices a loop covers and in how many steps; `chunk` at a time, or without a chunk axis."""

    length: Count
    steps: Count
    chunk: int | None = None


@dataclasses.dataclass(frozen=True)
class Collector(Given):
    """Gathers the step's output `slot`. Its running state is a dict of tensors, keyed by op output."""

    # For a gradient, the input that has its shape.
    like: str | None = None

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        """The state before the first step. `shape` is that of a step's result, or None if unknown."""
        raise NotImplementedError

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        raise NotImplementedError

    def flush(self, state: Values) -> Values:
        """Called at the end of each block of steps."""
        return state

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return state

    def across_replicas(self, results: Values, strategy: tf.distribute.Strategy) -> Values:
        """Combine the finished results of replicas that had different steps."""
        return {self.slot: strategy.reduce("sum", results[self.slot], axis=None)}

    def scratch_bytes(self, result: tf.Tensor, extent: Extent) -> int:
        """What collecting `result` in a graph takes besides `result` itself."""
        return costs.size(result) * (3 if _drifts(result, extent) else 0) + self.rearranged_bytes(result)

    def rearranged_bytes(self, result: tf.Tensor) -> int:
        """What making a gradient of the finished `result` takes."""
        return 0

    @property
    def needed(self) -> tuple[str, ...]:
        """The op outputs that the backward pass takes as well."""
        return ()


def _drifts(total: tf.Tensor, extent: Extent) -> bool:
    if total.dtype not in _WIDER:
        return False
    entries = total.shape.num_elements()
    large = entries is not None and entries * total.dtype.size > _LARGE_BYTES
    return not isinstance(extent.steps, int) or extent.steps > (_LARGE_BLOCK if large else BLOCK)


@dataclasses.dataclass(frozen=True)
class Sum(Collector):
    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        block = tf.zeros([] if shape is None else shape, at_least_single(dtype))
        total = {self.total: tf.cast(block, _WIDER[block.dtype])} if _drifts(block, extent) else {}
        return {self.slot: block, **total}

    @property
    def total(self) -> str:
        return f"{self.slot} total"

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        block, term = state[self.slot], outputs[self.slot]
        added = tf.add_n([block, term]) if term.dtype == tf.variant else block + tf.cast(term, block.dtype)
        return state | {self.slot: added}

    def flush(self, state: Values) -> Values:
        if self.total not in state:
            return state
        block, total = state[self.slot], state[self.total]
        return {self.slot: tf.zeros_like(block), self.total: total + tf.cast(block, total.dtype)}

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return {self.slot: tf.cast(self.flush(state).get(self.total, state[self.slot]), dtype)}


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
        wide = _drifts(total, extent) and not self.disjoint
        return {self.slot: tf.cast(total, _WIDER[total.dtype]) if wide else total}

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        total = state[self.slot]
        updates = tf.cast(outputs[self.slot], total.dtype)
        return {self.slot: tf.tensor_scatter_nd_add(total, outputs[self.slot + "@"], updates)}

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
class Stack(Collector):
    """Results in order along axis 0. Its cotangent is sliced in turn."""

    def scratch_bytes(self, result: tf.Tensor, extent: Extent) -> int:
        return costs.size(result)

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        if shape is not None and extent.chunk is not None:
            shape = prepend(extent.chunk, shape[1:])
        element_shape = -1 if shape is None else tf.cast(shape, tf.int32)
        return {
            self.slot: tf.raw_ops.TensorListReserve(
                element_shape=element_shape, num_elements=extent.steps, element_dtype=dtype
            )
        }

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        item, chunk = outputs[self.slot], extent.chunk
        if chunk is not None:
            index //= chunk
            if item.shape[:1] != [chunk]:  # The short chunk's results are padded, and cut off at the end.
                filler = tf.zeros(prepend(chunk - dimension(item, 0), shape_of(item)[1:]), item.dtype)
                item = tf.concat([item, filler], 0)
        return {
            self.slot: tf.raw_ops.TensorListSetItem(input_handle=state[self.slot], index=index, item=item)
        }

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        stacked = tf.raw_ops.TensorListStack(
            input_handle=state[self.slot], element_shape=-1, element_dtype=dtype
        )
        if extent.chunk is not None:
            stacked = tf.reshape(stacked, prepend(extent.steps * extent.chunk, tf.shape(stacked)[2:]))
            if not isinstance(extent.length, int) or extent.length % extent.chunk:
                stacked = stacked[: extent.length]
        return {self.slot: stacked}


@dataclasses.dataclass(frozen=True)
class Monoid(Collector):
    """A reduction with a state of several tensors. Steps give it their results along a leading axis."""

    def names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def unit(self, shape: Any, dtype: tf.DType) -> list[tf.Tensor]:
        raise NotImplementedError

    def of_chunk(self, results: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        """The states of the single results, stacked."""
        raise NotImplementedError

    def reduce(self, *stacked: tf.Tensor) -> list[tf.Tensor]:
        """One state for the states along axis 0."""
        raise NotImplementedError

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        return dict(zip(self.names(), self.unit([] if shape is None else shape[1:], dtype)))

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        new = self.reduce(*self.of_chunk(outputs[self.slot], index))
        pairs = [
            tf.stack([tf.broadcast_to(state[name], shape_of(part)), tf.cast(part, state[name].dtype)])
            for name, part in zip(self.names(), new)
        ]
        return dict(zip(self.names(), self.reduce(*pairs)))

    def across_replicas(self, results: Values, strategy: tf.distribute.Strategy) -> Values:
        leading: Callable[[tf.Tensor], tf.Tensor] = lambda part: part[None]  # noqa: E731
        stacked = [strategy.gather(strategy.run(leading, (results[name],)), axis=0) for name in self.names()]
        return dict(zip(self.names(), self.reduce(*stacked)))

    def final(self, step: Step, view: View, name: str, dtype: tf.DType) -> tf.Tensor:
        """An input of the backward step, with the shape of the finished result."""
        return view.add_input(name, tf.TensorSpec(view.outputs[self.slot].shape[1:], dtype))


@dataclasses.dataclass(frozen=True)
class LogSumExp(Monoid):
    """The greatest result, held constant, and the sum of exp(result - greatest), as in TensorFlow's own.

    The logarithm is taken outside. Weights from the finished value would be ruined by its rounding.
    """

    def names(self) -> tuple[str, ...]:
        return f"{self.slot} greatest", self.slot

    @property
    def needed(self) -> tuple[str, ...]:
        return self.names()[:1]

    @staticmethod
    def shift(greatest: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.math.is_finite(greatest), greatest, tf.zeros_like(greatest))

    def unit(self, shape: Any, dtype: tf.DType) -> list[tf.Tensor]:
        return [tf.fill(shape, tf.constant(-float("inf"), dtype)), tf.zeros(shape, tf.float64)]

    def of_chunk(self, results: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        return [results, tf.ones_like(results)]

    def reduce(self, *stacked: tf.Tensor) -> list[tf.Tensor]:
        greatest, sums = stacked
        top = tf.reduce_max(greatest, 0)
        return [top, tf.reduce_sum(sums * tf.exp(tf.cast(greatest - self.shift(top), sums.dtype)), 0)]

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return {name: tf.cast(part, dtype) for name, part in state.items()}

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        results = view.outputs[self.slot]
        greatest = self.final(step, view, self.needed[0], results.dtype)
        cotangent = self.final(step, view, cotangent_slot(step, self.slot), results.dtype)
        return cotangent * tf.exp(results - self.shift(greatest))


@dataclasses.dataclass(frozen=True)
class Extreme(Monoid):
    """The maximum or minimum. Tied results share its cotangent equally, as in `tf.reduce_max`.

    A recomputed result may be rounded differently, so the backward pass does not test for equality. It
    knows the first and last winner by position, and those between by being beyond the runner-up.
    """

    maximum: bool = True

    def names(self) -> tuple[str, ...]:
        return self.slot, *(f"{self.slot} {name}" for name in ("runner-up", "ties", "first", "last"))

    @property
    def needed(self) -> tuple[str, ...]:
        return self.names()

    def _worst(self, dtype: tf.DType) -> tf.Tensor:
        lowest, highest = (-float("inf"), float("inf")) if dtype.is_floating else (dtype.min, dtype.max)
        return tf.constant(lowest if self.maximum else highest, dtype)

    @staticmethod
    def _positions(results: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        column = prepend(-1, tf.ones([tf.rank(results) - 1], tf.int32))
        return tf.broadcast_to(tf.reshape(index + tf.range(dimension(results, 0)), column), shape_of(results))

    def unit(self, shape: Any, dtype: tf.DType) -> list[tf.Tensor]:
        return [
            tf.fill(shape, value) for value in (self._worst(dtype), self._worst(dtype), 0, tf.int32.max, -1)
        ]

    def of_chunk(self, results: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        positions = self._positions(results, index)
        worst = tf.fill(shape_of(results), self._worst(results.dtype))
        return [results, worst, tf.ones_like(positions), positions, positions]

    def reduce(self, *stacked: tf.Tensor) -> list[tf.Tensor]:
        values, runners_up, ties, first, last = stacked
        best_of = tf.reduce_max if self.maximum else tf.reduce_min
        best = best_of(values, 0)
        wins = tf.equal(values, best)
        return [
            best,
            best_of(tf.where(wins, runners_up, values), 0),
            tf.reduce_sum(tf.where(wins, ties, 0), 0),
            tf.reduce_min(tf.where(wins, first, tf.int32.max), 0),
            tf.reduce_max(tf.where(wins, last, -1), 0),
        ]

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        results = view.outputs[self.slot]
        dtypes = (results.dtype, results.dtype, tf.int32, tf.int32, tf.int32)
        best, runner_up, ties, first, last = (
            self.final(step, view, name, dtype) for name, dtype in zip(self.names(), dtypes)
        )
        positions = self._positions(results, view.inputs[INDEX])
        halfway = best / 2 + runner_up / 2
        beyond = tf.equal(results, best) | (results > halfway if self.maximum else results < halfway)
        between = beyond & (positions > first) & (positions < last)
        wins = tf.cast(between | tf.equal(positions, first) | tf.equal(positions, last), results.dtype)
        cotangent = self.final(step, view, cotangent_slot(step, self.slot), results.dtype)
        return wins / tf.cast(ties, results.dtype) * cotangent


def for_gradients(parts: tuple[Part, ...], sliced: frozenset[str]) -> tuple[Collector, ...]:
    """A sliced input's gradient is stacked, and any other's is summed."""

    def collector(part: Part) -> Collector:
        if part.axes is not None:
            return Scatter(part.slot, part.source, part.axes, part.disjoint)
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
