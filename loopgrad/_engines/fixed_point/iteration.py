"""The engine that repeats a step until its carries have settled."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.tensors import Values, is_inexact, largest, leaves_with_paths
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects
from loopgrad._emitting.loops import repeated
from loopgrad._engines.fixed_point import settling
from loopgrad._engines.fixed_point.settling import CONVERGED, COUNT, RESIDUAL, Criteria
from loopgrad._engines.loop import LoopEngine
from loopgrad._ir import sizes
from loopgrad._ir.step import Step
from loopgrad._runtime import failures
from loopgrad._runtime.plan import Operands, Results


@dataclass(frozen=True)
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


class _Iterate(NamedTuple):
    count: tf.Tensor  # type: ignore[assignment]
    carries: Values
    before: Values
    # For each inexact leaf, the sum of each entry's moves in this round, and the leaf's greatest size so far.
    path: Values
    greatest: Values
    # The greatest move of the last step, and whether each leaf's was small beside that leaf.
    residual: tf.Tensor
    is_close: tf.Tensor
    # The last residual that was well above those before it, and how many such there have been.
    record: tf.Tensor
    records: tf.Tensor
    checks_passed: Any


class _Round(NamedTuple):
    number: tf.Tensor
    last: _Iterate
    histories: dict[str, settling.History]
    worst: tf.Tensor
    # The first step's residual if that step was within the tolerance, and otherwise NaN.
    first_residual: tf.Tensor
    is_settled: tf.Tensor
    most_iterations: tf.Tensor


def _is_repelled(iterate: _Iterate, first_residual: tf.Tensor) -> tf.Tensor:
    """Tell whether the first iterate was a solution, from which the steps have moved away ever faster."""
    return (iterate.records > 3) & (iterate.record >= 100 * first_residual)


@dataclass(frozen=True)
class Iteration(Solver):
    """Its first round lasts until the moves are small. Each later one is an eighth of the steps so far."""

    stored_bytes = property(lambda self: 7 * self.carry_bytes)

    def _advanced(self, old: _Iterate, new: Values, adds_up: tf.Tensor) -> _Iterate:
        """Note a step's results. Unless it `adds_up`, the path is that step's alone."""
        close, residuals, path, greatest = [tf.constant(True)], [tf.zeros([], tf.float64)], {}, {}
        for slot, before in old.carries.items():
            if not is_inexact(before.dtype):
                residuals.append(tf.cast(~tf.reduce_all(tf.equal(new[slot], before)), tf.float64))
                close.append(residuals[-1] <= 0)
                continue
            move, size = settling.distance(before, new[slot]), largest(settling.magnitude(new[slot]))
            path[slot] = tf.where(adds_up, old.path[slot] + move, move)
            greatest[slot] = tf.maximum(old.greatest[slot], size)
            residuals.append(largest(move))
            close.append(residuals[-1] <= self.criteria.allowance(before.dtype, size, greatest[slot]))
        residual = functools.reduce(tf.maximum, residuals)
        is_record = residual > 1.5 * old.record
        has_blown_up = self._has_blown_up(old.carries, new, residual, old.count)
        shown = tf.where(has_blown_up, tf.constant(math.nan, tf.float64), residual)
        records = tf.where(is_record, residual, old.record), old.records + tf.cast(is_record, tf.int32)
        figures = path, greatest, shown, functools.reduce(tf.logical_and, close), *records
        return _Iterate(old.count + 1, new, old.carries, *figures, old.checks_passed)

    def _judge(self, old: _Round, last: _Iterate, nudged: Values) -> _Round:
        """Judge the round that has led from `old` to `last`. `nudged` is its last step, run once more."""
        is_first = tf.equal(old.number, 0)
        steps = tf.where(is_first, 1, last.count - old.last.count)
        given = old.histories, old.last.carries, last.carries, nudged, last.path, last.greatest
        findings = {
            s: settling.judge_round(self.criteria, steps, *(x[s] for x in given)) for s in old.histories
        }

        def in_all(name: str) -> tf.Tensor:
            return tf.reduce_all([last.is_close, *(getattr(found, name) for found in findings.values())])

        worst = functools.reduce(tf.maximum, [f.worst for f in findings.values()], tf.zeros_like(old.worst))
        has_stalled, is_over = worst >= 0.8 * old.worst, last.count >= old.most_iterations
        is_settled = in_all("is_accurate") | (has_stalled & in_all("is_rounding"))
        is_settled = (last.residual <= 0) | (~is_first & (is_settled | (is_over & in_all("has_vanished"))))
        was_solved = tf.equal(last.count, 1) & in_all("is_slow")
        first_residual = tf.where(was_solved, last.residual, old.first_residual)
        histories = {slot: found.history for slot, found in findings.items()}
        most = tf.maximum(old.most_iterations, self.criteria.most_iterations(last.is_close))
        return _Round(old.number + 1, last, histories, worst, first_residual, is_settled, most)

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

    def _first(self, carries: Values, checks_passed: Any) -> _Round:
        zero, no, nan = tf.zeros([], tf.float64), tf.constant(False), tf.constant(float("nan"), tf.float64)
        histories = {s: settling.History.empty(t) for s, t in carries.items() if is_inexact(t.dtype)}
        path, greatest = {s: history.pace for s, history in histories.items()}, dict.fromkeys(histories, zero)
        none = tf.constant(0)
        iterate = _Iterate(none, carries, carries, path, greatest, zero, no, zero, none, checks_passed)
        return _Round(none, iterate, histories, zero, nan, no, self.criteria.most_iterations(no))

    def _repeated(self, proceeds: Any, step: Any, state: Any) -> Any:
        """Loop over one nest, in which whatever stands under a carry's slot has that carry's shape."""

        def shape(path: tuple[Any, ...], tensor: tf.Tensor) -> tf.TensorShape:
            slots = [key for key in path if key in self.carries and "greatest" not in path]
            return self.step.specs[slots[0]].shape if slots else tensor.shape

        def shaped(old: Any) -> tuple[Any]:
            return (tf.nest.map_structure(tf.ensure_shape, step(old), shapes),)

        shapes = tf.nest.pack_sequence_as(state, [shape(*leaf) for leaf in leaves_with_paths(state)])
        return repeated(proceeds, shaped, (state,), (shapes,))[0]

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        inputs, step = operands.values, self.step

        def run(carries: Values, checks_passed: Any, step: Step = step) -> tuple[Values, Effects]:
            fresh = emitter.first_effects(self.steps, inputs, False)._replace(checks_passed=checks_passed)
            outputs, effects = emitter.run(step, inputs | carries, fresh)
            return {slot: outputs[slot] for slot in self.carries}, effects

        def is_open(iterate: _Iterate, old: _Round) -> tf.Tensor:
            has_room = (iterate.count < old.most_iterations) & ~tf.math.is_nan(iterate.residual)
            is_repelled = _is_repelled(iterate, old.first_residual)
            return tf.reduce_all([has_room, ~is_repelled, *iterate.checks_passed])

        def take_round(old: _Round) -> _Round:
            start, is_later = old.last.count, old.number > 0

            def proceeds(now: _Iterate) -> tf.Tensor:
                is_due = (now.count - start < tf.maximum(start // 8, 4)) & (now.residual > 0)
                return is_open(now, old) & tf.where(is_later, is_due, ~now.is_close)

            def turn(now: _Iterate) -> _Iterate:
                new, effects = run(now.carries, now.checks_passed)
                adds_up = is_later & (now.count > start)
                return self._advanced(now._replace(checks_passed=effects.checks_passed), new, adds_up)

            last = self._repeated(proceeds, turn, old.last)
            nudged = last.before | {s: settling.nudged(last.before[s], old.number) for s in old.histories}
            again = step if step.logs else step.without_effects()
            return self._judge(old, last, run(nudged, last.checks_passed, again)[0])

        initial = {slot: inputs[slot] for slot in self.carries}
        first = self._first(initial, emitter.first_effects([], inputs, True).checks_passed)
        end = self._repeated(lambda old: is_open(old.last, old) & ~old.is_settled, take_round, first)
        is_repelled, checks_passed = _is_repelled(end.last, end.first_residual), end.last.checks_passed
        carries = {slot: tf.where(is_repelled, initial[slot], t) for slot, t in end.last.carries.items()}
        settled = end.is_settled | is_repelled
        figures = {CONVERGED: settled, RESIDUAL: end.last.residual, COUNT: end.last.count}
        outputs = failures.nan_unless(settled, carries) | figures
        # The gradient reads what the stored ops give at the solution.
        if step.logs:
            return Results.of(outputs, run(carries, checks_passed)[1])
        return Results(outputs, checks_passed=checks_passed)
