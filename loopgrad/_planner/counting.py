"""Works out the length of a `while_loop` from its counters."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.target import Target
from loopgrad._base.tensors import Count, check, larger, smaller
from loopgrad._base.tf_private import tf_values
from loopgrad._emitting.emitter import Emitter
from loopgrad._ir import ops
from loopgrad._ir.induction import Bound, Induction
from loopgrad._ir.step import CONDITION, LENGTH, Step
from loopgrad._runtime.apply import compute
from loopgrad._schedules.schedule import MOST_STEPS
from loopgrad._tracing.trace import TracedStep
from loopgrad._xla.passes import Mode

# No arithmetic on counters in this range overflows int64.
_WIDEST = 2**61
TOO_LONG = f"A while_loop counts its steps in int32, and cannot take more than {MOST_STEPS}. Nest two loops."


Read = Callable[[str], tf.Tensor]


def number(value: Count) -> Count:
    """A Python integer if it is known, and else an int64 tensor."""
    known = tf_values.static_value(value) if tf.is_tensor(value) else value
    return tf.cast(value, tf.int64) if known is None else int(known)


def is_known_as(count: Count, value: int | None) -> bool:
    return not tf.is_tensor(count) and count == value


class Counting:
    """`read(slot)` gives an input of a loop that takes up to `most` steps. Under `xla`, nothing can raise."""

    def __init__(
        self, traced: TracedStep, induction: Induction, read: Read, most: Count, target: Target, xla: bool
    ) -> None:
        self._traced, self._strides, self._read = traced, induction.strides, read
        self._target, self._xla = target, xla
        self.starts = {slot: number(read(slot)) for slot in induction.strides}
        # What has to hold at run time.
        self.checks: list[Any] = []
        # A bound on the steps, and whether it is their number.
        self.length, self.is_counted = self._length(*induction.bounds(), number(most))

    def _length(self, bounds: list[Bound], is_counted: bool, most: Count) -> tuple[Count, bool]:
        """A step's condition is about the next."""
        length, needed = most, _WIDEST
        for (counter, offset), limit, strict in bounds:
            stride, end = self._strides[counter], larger(smaller(self._value(limit), _WIDEST), -_WIDEST)
            room = (end - self.starts[counter] - offset) * (1 if stride > 0 else -1) + (0 if strict else 1)
            needed = smaller(needed, 1 + larger(-(-room // abs(stride)), 0))
            length = smaller(most, needed)
        is_counted &= bool(bounds) or not is_known_as(most, MOST_STEPS)
        if is_counted:
            length *= number(self._read(CONDITION))
        if self._xla and tf.is_tensor(length) and not (is_counted and _follows_from_shapes(length)):
            return most, False
        for bound in bounds:
            holds = self._stays_in_range(bound, length)
            if holds is False or (tf.is_tensor(holds) and (self._xla or not is_counted)):
                return most, False
            if tf.is_tensor(holds):
                dtype = self._read(bound.position.counter).dtype
                message = f"The counter of a while_loop overflows {dtype.name}."
                self.checks.append(check(holds | tf.equal(length, 0), message))
        if is_counted and bounds:
            self._require_countable(length, needed)
        return length, is_counted

    def _require_countable(self, length: Count, needed: Count) -> None:
        """Raise if the loop would be cut short at `MOST_STEPS`."""
        if is_known_as(length, MOST_STEPS) and not tf.is_tensor(needed):
            if needed > MOST_STEPS:
                raise UnsupportedError(TOO_LONG)
        elif not self._xla and (tf.is_tensor(length) or length == MOST_STEPS):
            self.checks.append(check(tf.logical_or(length < MOST_STEPS, needed <= MOST_STEPS), TOO_LONG))

    def _stays_in_range(self, bound: Bound, length: Count) -> Any:
        """A counter that wraps around would never meet its bound."""
        counter, offset = bound.position
        start, stride, dtype = self.starts[counter], self._strides[counter], self._read(counter).dtype
        low, high = max(dtype.min, 1 - _WIDEST), min(dtype.max, _WIDEST - 1)
        # One that takes every value stops at the bound itself.
        steps = 0 if abs(stride) == 1 and bound.strict else larger(length - 1, 0)
        last = start + offset + stride * steps
        return abs(stride) < 2**29 and (low <= start) & (start <= high) & (low <= last) & (last <= high)

    def _value(self, step: Step) -> Count:
        if (known := step.program.constant(step.program.outputs[0])) is not None:
            return int(known)
        if (slot := step.source_of(LENGTH)) is not None:
            return number(self._read(slot))
        inputs = {slot: self._read(slot) for slot in step.inputs}
        if tf.executing_eagerly():
            return int(compute(replace(self._traced, step=step), inputs, "bound").outputs[LENGTH])
        # Written into this very graph, where its value may be known.
        emitter = Emitter(Mode.GRAPH, self._target)
        return number(emitter.run(step, inputs, emitter.first_effects([], inputs, False))[0][LENGTH])


def _follows_from_shapes(tensor: tf.Tensor) -> bool:
    """If so, XLA knows the value when it compiles."""
    pending, seen = [tensor.op], set()
    for op in pending:
        if op.type == "Placeholder" or ops.kind_of(op.type, op.op_def.is_stateful) is not ops.Kind.PURE:
            return False
        if op not in seen and not ops.has(op, ops.MEASURES):
            seen.add(op)
            pending += [operand.op for operand in op.inputs]
    return True
