"""Solves u = c + A u for the cotangent u of a solution z, whatever the scales of their entries.

GMRES bounds the norm of the residual, which says nothing of the small entries of u. So it first runs as it
is, and then again with those entries weighted, for as long as they are not accurate. A large entry of z
tends to have a tiny one of u, which the gradient multiplies back up, so that is weighted from the start.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.tensors import epsilon
from loopgrad._emitting.loops import repeated
from loopgrad._engines.fixed_point import gmres, settling
from loopgrad._engines.fixed_point.settling import Criteria, default_rtol

# Each round weights entries that are this much smaller than those of the round before, down to 1e-30 of the
# largest. GMRES would not converge if an entry that it has yet to reach got a huge weight at once.
_DEEPER, _MOST_ROUNDS = 1e-3, 11
# If the rounds cannot go on after this many have been solved, what is left may be negligible.
_ENOUGH_ROUNDS = 4
# How far an entry's residual may exceed the tolerance, which holds for their norm.
_SLACK = 10
_PROBES = 4
_MOST_FAILURES = 6


class Round(NamedTuple):
    number: tf.Tensor
    # How many rounds have reached their goal.
    solved: tf.Tensor
    solution: tf.Tensor
    residual: tf.Tensor
    # For the next round.
    weights: tf.Tensor
    # The weighted residual, relative to the constant.
    error: tf.Tensor
    is_accurate: tf.Tensor
    # Whether the residuals that are too large are tiny beside even the least nonzero entry of the constant.
    is_negligible: tf.Tensor
    is_stalled: tf.Tensor
    count: tf.Tensor  # type: ignore[assignment]
    checks_passed: Any


def _size_weights(sizes: tf.Tensor, solution: tf.Tensor) -> tf.Tensor:
    """Weight the entries of z that are larger than those where u is. The others get 1."""
    wide, u = tf.cast(sizes, tf.float64), tf.cast(solution, tf.float64)
    usual = tf.cast(tf.math.divide_no_nan(gmres.norm(wide * u), gmres.norm(u)), sizes.dtype)
    return tf.clip_by_value(tf.math.divide_no_nan(sizes, usual), 1, float(sizes.dtype.max) ** 0.8)


@dataclass(frozen=True)
class System:
    # `mapped(c, u, checks_passed)` gives c + A u, and hands on whether its checks have passed.
    mapped: Callable[[tf.Tensor, tf.Tensor, Any], tuple[tf.Tensor, Any]]
    constant: tf.Tensor
    # The magnitudes of the entries of z.
    sizes: tf.Tensor
    # The narrowest that `mapped` computes in.
    dtype: tf.DType
    criteria: Criteria
    basis_size: int

    @property
    def _tolerance(self) -> float:
        return max(self.criteria.rtol or default_rtol(self.dtype), 2 * epsilon(self.dtype))

    def _goal(self, size: tf.Tensor, solution: tf.Tensor) -> tf.Tensor:
        """A large solution is limited by its rounding. A huge one comes from a singular system."""
        rounding = epsilon(self.dtype)
        floor = tf.minimum(4 * rounding * gmres.norm(solution), 3 * math.sqrt(rounding) * size)
        return tf.maximum(self._tolerance * size, floor)

    def _scales(self, solution: tf.Tensor, residual: tf.Tensor, checks_passed: Any) -> tf.Tensor:
        """Measure what each entry of u is made of: its constant, and what the other entries hand to it.

        With the signs s, A(su) - sAu leaves out what an entry hands to itself. That part would hide the error
        of an entry that settles slowly.
        """
        handed, zeros = solution - self.constant + residual, tf.zeros_like(solution)

        def probe(number: tf.Tensor, most: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            signs = tf.where(settling.scattered(solution, number), zeros + 1, zeros - 1)
            mapped, _ = self.mapped(zeros, signs * solution, checks_passed)
            return number + 1, tf.maximum(most, tf.abs(mapped - signs * handed))

        start = tf.constant(1), zeros
        others = repeated(lambda number, _: number <= _PROBES, probe, start, gmres.shapes(start))[1]
        rounding = min(4 * epsilon(self.dtype) / self._tolerance, 1) * tf.abs(solution)
        return tf.abs(self.constant) + others + rounding

    def _improved(self, old: Round) -> Round:
        weights, size = old.weights, gmres.norm(old.weights * self.constant)

        def weighted(constant: tf.Tensor) -> gmres.Map:
            def apply(vector: tf.Tensor, checks_passed: Any) -> tuple[tf.Tensor, Any]:
                mapped, checks_passed = self.mapped(constant, vector / weights, checks_passed)
                return mapped * weights, checks_passed

            return apply

        residual = old.residual * weights
        maps = weighted(tf.zeros_like(self.constant)), weighted(self.constant)
        figures = gmres.norm(residual), old.count, tf.constant(False), old.checks_passed
        start = gmres.Progress(old.solution * weights, residual, *figures)
        most, reach = self.criteria.most_iterations(old.solved > 0), functools.partial(self._goal, size)
        end = gmres.solved(*maps, start, reach, self.basis_size, most, epsilon(self.dtype))
        solution, residual = end.solution / weights, end.residual / weights
        has_ended = (end.norm <= self._goal(size, end.solution)) & tf.math.is_finite(end.norm)
        scales = self._scales(solution, residual, end.checks_passed)
        by_size, top = _size_weights(self.sizes, solution), tf.reduce_max(scales)
        goal = self._goal(gmres.norm(by_size * self.constant), by_size * solution)
        is_solved = has_ended & (gmres.norm(by_size * residual) <= _SLACK * goal)
        solved = old.solved + tf.cast(is_solved, tf.int32)

        def down_to(rounds: tf.Tensor | int) -> tf.Tensor:
            return tf.maximum(scales, top * _DEEPER ** tf.cast(rounds, top.dtype))

        allowed = _SLACK * self._tolerance * down_to(_MOST_ROUNDS - 1)
        excess = tf.where(tf.abs(residual) <= allowed, tf.zeros_like(residual), tf.abs(residual))
        sources = tf.where(tf.equal(self.constant, 0), tf.ones_like(residual), tf.abs(self.constant))
        is_negligible = tf.reduce_max(excess) <= _DEEPER * tf.reduce_min(sources)
        # A round that fails must not spoil what the earlier ones have solved.
        keeps_old = ~is_solved & (old.solved > 0)
        return Round(
            tf.where(keeps_old, _MOST_ROUNDS + _MOST_FAILURES, old.number + 1),
            solved,
            tf.where(keeps_old, old.solution, solution),
            tf.where(keeps_old, old.residual, residual),
            tf.maximum(tf.math.divide_no_nan(top, down_to(solved)), by_size),
            tf.math.divide_no_nan(end.norm, size),
            is_solved & tf.reduce_all(tf.abs(residual) <= allowed),
            tf.where(keeps_old, old.is_negligible, is_negligible),
            end.is_stalled,
            end.count,
            end.checks_passed,
        )

    def solved(self, checks_passed: Any) -> Round:
        def proceeds(old: Round) -> tf.Tensor:
            has_rounds = (old.solved < _MOST_ROUNDS) & (old.number - old.solved < _MOST_FAILURES)
            has_room = has_rounds & (old.count < self.criteria.most_iterations(old.solved > 0))
            return tf.reduce_all([has_room, ~old.is_accurate, ~tf.math.is_nan(old.error), *old.checks_passed])

        zero, no, constant = tf.constant(0), tf.constant(False), self.constant
        error, ones = tf.ones([], constant.dtype), tf.ones_like(constant)
        zeros = tf.zeros_like(constant)
        start = (Round(zero, zero, zeros, constant, ones, error, no, no, no, zero, checks_passed),)
        return repeated(proceeds, lambda old: (self._improved(old),), start, gmres.shapes(start))[0]

    def has_converged(self, end: Round, scale: tf.Tensor, is_last: bool) -> tf.Tensor:
        """Judge the last round. If no stronger solve can follow, what rounding allows has to do."""
        is_deep = (end.solved >= _ENOUGH_ROUNDS) | (end.is_stalled & (end.solved > 0) & is_last)
        is_done = end.is_accurate | (end.solved >= _MOST_ROUNDS) | (is_deep & end.is_negligible)
        return is_done | (self._is_within_rounding(end, scale) & is_last)

    def _is_within_rounding(self, end: Round, scale: tf.Tensor) -> tf.Tensor:
        """Rounding leaves a singular system a little inconsistent. The real constant is `scale` times this.

        For a loss that is stationary in z, the constant is little more than the rounding of numbers near 1.
        """
        rounding = epsilon(self.dtype)
        is_noise = (end.solved <= 0) & (end.error < 0.5) & (gmres.norm(end.residual) * scale <= 16 * rounding)
        return end.is_stalled & ((end.error <= 20 * default_rtol(self.dtype)) | is_noise) & (rounding < 1e-6)
