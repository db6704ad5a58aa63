"""The ways to gather one output over all the steps, and what each asks of the backward pass."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import tensorflow as tf

from loopgrad._base import tensor_lists, tensors
from loopgrad._base.tensors import Count, Values
from loopgrad._ir import sizes
from loopgrad._runtime.failures import nan_unless
from loopgrad._tracing.derivatives import Given
from loopgrad._transforms.sums import sum_slot

WIDER = {tf.float16: tf.float32, tf.bfloat16: tf.float32, tf.float32: tf.float64, tf.complex64: tf.complex128}


# Longer sums are added up in runs of this length, and the runs in double precision. Large sums wait longer,
# since that takes twice their memory again. 1,024 float32 terms are off by 1e-5 at worst.
SUM_RUN, LARGE_SUM_RUN, _LARGE_SUM_BYTES = 128, 1024, 2**20


@dataclass(frozen=True)
class Extent:
    """How many slices a loop covers and in how many steps; `chunk` at a time, or without a chunk axis."""

    length: Count
    steps: Count
    chunk: int | None = None
    xla: bool = False
    # Whether `steps` is only a bound, and perhaps a very loose one.
    grows: bool = False
    # In a block, the index of the first slice.
    first: Count | None = None
    # If steps are taken in pairs, the sizes of the tensors that have a barrier between the two.
    paired_sizes: range | None = None
    # Whether every run of steps is known to have an even length.
    is_even: bool = False
    # If its loops have counts that XLA can see, the steps in each where their number is not a constant.
    counted_run: int | None = None
    on_gpu: bool = False


@dataclass(frozen=True)
class Accumulator(Given):
    """Gathers the step's output `slot`. Its running state is a dict of tensors, keyed by op output."""

    # For a gradient, the input that it belongs to.
    source: str = ""
    # The input that it starts from, if it does not start empty.
    first: str = field(default="", kw_only=True)

    # Whether its result is just the sum of the steps' results, or just those results in order.
    sums: ClassVar[bool] = False
    stacks: ClassVar[bool] = False

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        """The state before the first step. `shape` is that of a step's result, or None if unknown."""
        raise NotImplementedError

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        raise NotImplementedError

    def needs_flush(self, state: Values) -> bool:
        return False

    def flush(self, state: Values) -> Values:
        """Called after each `SUM_RUN` steps."""
        return state

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return state

    def as_gradient(self, result: tf.Tensor) -> tf.Tensor:
        """The finished result in the form of its source."""
        return result

    def across_replicas(self, results: Values, strategy: tf.distribute.Strategy) -> Values:
        """Combine the finished results of replicas that had different steps."""
        return {self.slot: strategy.reduce("sum", results[self.slot], axis=None)}

    def of_blocks(self) -> "Accumulator":
        """What gathers the finished results of runs of steps."""
        return (Stack if self.stacks else Sum)(self.slot)

    def scratch_bytes(self, result: tf.Tensor, extent: Extent) -> int:
        """What collecting `result` in a graph takes besides `result` itself."""
        return sizes.size(result) * (3 if drifts(result, extent) else 0) + self.rearranged_bytes(result)

    def rearranged_bytes(self, result: tf.Tensor) -> int:
        """What `as_gradient` takes."""
        return 0

    @property
    def needed(self) -> tuple[str, ...]:
        """The op outputs that the backward pass takes as well."""
        return ()

    @property
    def audits(self) -> tuple["Audit", ...]:
        """The outputs that `cotangent` adds to the backward step."""
        return ()

    def has_chunk_axis(self, extent: Extent) -> bool:
        """Whether axis 0 of a step's result may be shorter in the last step."""
        return False


def drifts(total: tf.Tensor, extent: Extent) -> bool:
    if total.dtype not in WIDER:
        return False
    entries = total.shape.num_elements()
    large = entries is not None and entries * total.dtype.size > _LARGE_SUM_BYTES
    return not isinstance(extent.steps, int) or extent.steps > (LARGE_SUM_RUN if large else SUM_RUN)


@dataclass(frozen=True)
class Sum(Accumulator):
    sums = True

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        block = tf.zeros([] if shape is None else shape, tensors.at_least_single(dtype))
        total = {self.total: tf.cast(block, WIDER[block.dtype])} if drifts(block, extent) else {}
        return {self.slot: block, **total} | ({self.begun: tf.constant(False)} if shape is None else {})

    @property
    def begun(self) -> str:
        """Whether a sum of unknown shape has had a term. It starts as a scalar."""
        return f"{self.slot} begun"

    @property
    def total(self) -> str:
        return f"{self.slot} total"

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        block, term = state[self.slot], outputs[self.slot]
        if sum_slot(self.slot) in outputs:
            return state | {self.slot: outputs[sum_slot(self.slot)]}
        term = tf.cast(term, block.dtype)
        if self.begun in state:
            block = tf.cond(state[self.begun], lambda: block, lambda: tf.zeros_like(term))
            state = state | {self.begun: tf.constant(True)}
        # Unlike +, add_n refuses results whose shape changes.
        is_fixed = tensors.are_known([block, term]) and term.dtype != tf.variant
        return state | {self.slot: block + term if is_fixed else tf.add_n([block, term])}

    def needs_flush(self, state: Values) -> bool:
        return self.total in state

    def flush(self, state: Values) -> Values:
        if self.total not in state:
            return state
        block, total = state[self.slot], state[self.total]
        return state | {self.slot: tf.zeros_like(block), self.total: total + tf.cast(block, total.dtype)}

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return {self.slot: tf.cast(self.flush(state).get(self.total, state[self.slot]), dtype)}


@dataclass(frozen=True)
class RunningSum(Sum):
    """A carry that is only added to. It takes each term in turn, and so rounds as the plain loop does."""

    # If a step adds several terms, their outputs. The output `slot` is their sum, and takes the cotangent.
    terms: tuple[str, ...] = ()

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        return super().start(shape, dtype, replace(extent, steps=1))

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        for term in self.terms or (self.slot,):
            state = super().add(state, {self.slot: outputs[term]}, index, extent)
        return state

    def of_blocks(self) -> Accumulator:
        return _Relay(self.slot, first=self.first) if self.first else self


@dataclass(frozen=True)
class _Relay(Accumulator):
    """Hands a running sum from each block to the next, which starts from it."""

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        return {self.slot: tf.ensure_shape(outputs[self.slot], state[self.slot].shape)}


@dataclass(frozen=True)
class StackedTerms(RunningSum):
    """Continues a running sum with the terms that a block has stacked, so that no block waits for it."""

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        total, terms = state[self.slot], tf.stack([outputs[term] for term in self.terms or (self.slot,)], 1)
        in_order = tf.concat([total[None], tf.reshape(terms, [-1, *total.shape])], 0)
        return {self.slot: tf.ensure_shape(tf.cumsum(in_order)[-1], total.shape)}


@dataclass(frozen=True)
class Audit(Sum):
    """A sum that shows whether a backward pass recomputed what the forward pass computed."""

    # The input that it must equal, and the error if it does not.
    expected: str = ""
    message: str = ""
    # By what share of that it may differ.
    tolerance: float = 0
    # The input by which the step multiplies the terms, if a second run can make up for a difference.
    factor: str = ""

    def misses(self, inputs: Values, outputs: Values, tolerance: float) -> tf.Tensor:
        """Tell whether the sum differs from the expected one by more than this share."""
        found, expected = outputs[self.slot], inputs[self.expected]
        if not tolerance:
            return tf.reduce_any(tf.not_equal(found, expected))
        return tf.reduce_any(tf.abs(found - expected) > tolerance * expected)

    def correction(self, inputs: Values, outputs: Values) -> tf.Tensor:
        """Compute the factor with which a second run would give the expected sum."""
        ratio = inputs[self.expected] / outputs[self.slot]
        return tf.where(tf.math.is_finite(ratio) & (ratio > 0), ratio, tf.ones_like(ratio))

    def settled(self, inputs: Values, outputs: Values, can_raise: bool) -> Values:
        """The other outputs. They raise if the audit fails, or else are NaN."""
        passed = ~self.misses(inputs, outputs, self.tolerance)
        rest = {slot: value for slot, value in outputs.items() if slot != self.slot}
        if can_raise:
            return tensors.after([tensors.check(passed, self.message)], rest)
        return nan_unless(passed, rest)


@dataclass(frozen=True)
class Stack(Accumulator):
    """Results in order along axis 0. Its cotangent is sliced in turn."""

    stacks = True

    def scratch_bytes(self, result: tf.Tensor, extent: Extent) -> int:
        return sizes.size(result)

    def shape(self, spec: tf.TensorSpec, extent: Extent) -> list[int | None]:
        """That of the stack, if a step's result has this spec."""
        length = extent.length if isinstance(extent.length, int) else None
        return [length, *spec.shape[extent.chunk is not None :]]

    def has_chunk_axis(self, extent: Extent) -> bool:
        return extent.chunk is not None

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        if shape is not None and extent.chunk is not None:
            shape = tensors.prepend(extent.chunk, shape[1:])
        return {self.slot: tensor_lists.reserve(0 if extent.grows else extent.steps, dtype, shape)}

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        item, chunk = outputs[self.slot], extent.chunk
        index = index if extent.first is None else index - extent.first
        if chunk is not None:
            index //= chunk
            if item.shape[:1] != [chunk]:  # The short chunk's results are padded, and cut off at the end.
                missing = chunk - tensors.dimension(item, 0)
                filler = tf.zeros(tensors.prepend(missing, tensors.shape_of(item)[1:]), item.dtype)
                item = tf.concat([item, filler], 0)
        return {self.slot: tensor_lists.put(state[self.slot], index, item, extent.grows)}

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        stacked = tensor_lists.stack(state[self.slot], dtype)
        if extent.chunk is not None:
            rows = (tf.shape(stacked)[0] if extent.grows else extent.steps) * extent.chunk
            stacked = tf.reshape(stacked, tensors.prepend(rows, tf.shape(stacked)[2:]))
            if tf.is_tensor(extent.length) or tf.is_tensor(rows) or extent.length != rows:
                stacked = stacked[: extent.length]
        return {self.slot: stacked}


@dataclass(frozen=True)
class Kept(Stack):
    """A row for each step of a sweep, chunked or not. What only the short chunk keeps has a single row."""

    is_single: bool = False

    def has_chunk_axis(self, extent: Extent) -> bool:
        return False

    def _by_steps(self, extent: Extent) -> Extent:
        return replace(extent, chunk=None, steps=1 if self.is_single else tensors.larger(extent.steps, 1))

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        return super().start(shape, dtype, self._by_steps(extent))

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        row = tf.constant(0) if self.is_single else index // (extent.chunk or 1)
        return super().add(state, outputs, row, self._by_steps(extent))

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return super().finish(state, dtype, self._by_steps(extent))

    def shape(self, spec: tf.TensorSpec, extent: Extent) -> list[int | None]:
        rows = self._by_steps(extent).steps
        return [rows if isinstance(rows, int) else None, *spec.shape]

    @staticmethod
    def row(rows: tf.Tensor, number: Count) -> tf.Tensor:
        """That of the step with this number."""
        return tf.gather(rows, tensors.smaller(number, tensors.dimension(rows, 0) - 1))
