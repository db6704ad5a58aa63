"""The engine that repeats a step until its carries stop moving."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Values, at_least_single, is_inexact, largest
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects
from loopgrad._emitting.loops import repeated
from loopgrad._engines.fixed_point.criteria import CONVERGED, COUNT, RESIDUAL, Criteria
from loopgrad._engines.loop import LoopEngine, Workload
from loopgrad._ir import sizes
from loopgrad._ir.step import Step
from loopgrad._planning.target import Target
from loopgrad._runtime import failures
from loopgrad._runtime.operands import Operands, Results


@dataclasses.dataclass(frozen=True)
class Solver(LoopEngine):
    """Finds carries that the step returns as they are. It has no index, so its draws never change."""

    step: Step
    carries: tuple[str, ...]
    criteria: Criteria

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.step,)

    @property
    def inputs(self) -> frozenset[str]:
        return super().inputs.union(self.carries)

    @property
    def carry_bytes(self) -> int:
        return sum(sizes.size(self.step.specs[slot]) for slot in self.carries)


@dataclasses.dataclass(frozen=True)
class Iteration(Solver):
    def workload(self, target: Target) -> Workload:
        return Workload((), None, False, None, stops=True, stored_bytes=2 * self.carry_bytes)

    def _moved(self, old: Values, new: Values, greatest: Values) -> tuple[tf.Tensor, tf.Tensor, Values]:
        """Whether the carries have settled, how far any entry has moved, and the greatest sizes so far."""
        settled, residuals, now = [tf.constant(True)], [tf.zeros([], tf.float64)], {}
        for slot in self.carries:
            dtype, is_same = old[slot].dtype, tf.equal(new[slot], old[slot])
            if not is_inexact(dtype):
                residuals.append(tf.cast(~tf.reduce_all(is_same), tf.float64))
                settled.append(residuals[-1] <= 0)
                continue
            # An infinity that stays is meant, as a mask in log space is.
            before, after = (
                tf.where(is_same & tf.math.is_inf(tf.abs(t)), tf.zeros_like(t), t)
                for t in (tf.cast(each[slot], at_least_single(dtype)) for each in (old, new))
            )
            size = largest(after)
            now[slot] = tf.maximum(greatest[slot], size)
            residuals.append(largest(after - before))
            is_close = residuals[-1] <= self.criteria.allowance(dtype, size, now[slot])
            settled.append(is_close & tf.math.is_finite(residuals[-1]))
        return functools.reduce(tf.logical_and, settled), functools.reduce(tf.maximum, residuals), now

    def _has_blown_up(self, old: Values, new: Values, residual: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Whether it has met NaN or has overflowed.

        An infinity is meant if it comes before the first values have passed through all the leaves, or if a
        moderate logarithm turns to -inf.
        """

        def is_bad(before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
            size = tf.abs(before)
            is_new = tf.math.is_inf(tf.abs(after)) & tf.math.is_finite(size) & (count >= len(old))
            is_masking = (tf.math.real(after) < 0) & (size < 1e4)
            return tf.reduce_any(tf.not_equal(after, after) | (is_new & ~is_masking))

        def look() -> tf.Tensor:
            return tf.reduce_any([False, *(is_bad(old[s], t) for s, t in new.items() if is_inexact(t.dtype))])

        return tf.cond(tf.math.is_finite(residual), lambda: tf.constant(False), look)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        inputs, step = operands.values, self.step

        def run(carries: Values, verdict: tuple[tf.Tensor, ...]) -> tuple[Values, Effects]:
            fresh = emitter.first_effects(self.steps, inputs, False)._replace(verdict=verdict)
            outputs, effects = emitter.run(step, inputs | carries, fresh)
            return {slot: outputs[slot] for slot in self.carries}, effects

        def proceeds(count: tf.Tensor, settled: tf.Tensor, residual: tf.Tensor, verdict: Any, *_: Any) -> Any:
            is_open = (count < self.criteria.maximum_iterations) & ~settled & ~tf.math.is_nan(residual)
            return tf.reduce_all([is_open, *verdict])

        def turn(count: tf.Tensor, _: Any, __: Any, verdict: Any, carries: Values, greatest: Values) -> Any:
            new, effects = run(carries, verdict)
            settled, residual, greatest = self._moved(carries, new, greatest)
            has_blown_up = self._has_blown_up(carries, new, residual, count)
            residual = tf.where(has_blown_up, tf.constant(float("nan"), tf.float64), residual)
            return count + 1, settled, residual, effects.verdict, new, greatest

        zero, verdict = tf.zeros([], tf.float64), emitter.first_effects([], inputs, True).verdict
        carries = {slot: inputs[slot] for slot in self.carries}
        greatest = {slot: zero for slot, tensor in carries.items() if is_inexact(tensor.dtype)}
        start = tf.constant(0), tf.constant(False), zero, verdict, carries, greatest
        shapes = list(tf.nest.map_structure(lambda tensor: tensor.shape, start))
        shapes[4] = {slot: step.specs[slot].shape for slot in carries}
        count, settled, residual, verdict, carries, _ = repeated(proceeds, turn, start, tuple(shapes))
        outputs = failures.spoilt_unless(settled, carries) | {
            CONVERGED: settled,
            RESIDUAL: residual,
            COUNT: count,
        }
        # The gradient reads what the stored ops give at the solution.
        return (
            Results.of(outputs, run(carries, verdict)[1]) if step.logs else Results(outputs, verdict=verdict)
        )
