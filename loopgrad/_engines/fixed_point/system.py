"""Solves u = c + A u for the cotangent u of a solution z, whatever the scales of their entries.

A large entry of z tends to have a tiny one of u, which the gradient multiplies back up. So GMRES first runs
as it is, and then again with those entries weighted, for as long as they are not accurate.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.tensors import epsilon
from loopgrad._emitting.loops import repeated
from loopgrad._engines.fixed_point import gmres
from loopgrad._engines.fixed_point.criteria import Criteria, default_rtol

_MOST_ROUNDS = 6
# How far weighting may worsen a residual before that counts.
_SLACK = 10


class Round(NamedTuple):
    number: tf.Tensor
    solution: tf.Tensor
    residual: tf.Tensor
    # For the next round.
    weights: tf.Tensor
    # The weighted residual, relative to the constant.
    error: tf.Tensor
    is_accurate: tf.Tensor
    is_stalled: tf.Tensor
    count: tf.Tensor  # type: ignore[assignment]
    verdict: Any


def _weights(sizes: tf.Tensor, solution: tf.Tensor) -> tf.Tensor:
    """At least 1, and more for the entries of z that are larger than those where u is."""
    wide, u = tf.cast(sizes, tf.float64), tf.cast(solution, tf.float64)
    usual = tf.cast(tf.math.divide_no_nan(gmres.norm(wide * u), gmres.norm(u)), sizes.dtype)
    return tf.clip_by_value(tf.math.divide_no_nan(sizes, usual), 1, 1e30)


@dataclasses.dataclass(frozen=True)
class System:
    # `mapped(c, u, verdict)` gives c + A u, and hands on the verdict of its checks.
    mapped: Callable[[tf.Tensor, tf.Tensor, Any], tuple[tf.Tensor, Any]]
    constant: tf.Tensor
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

    def _improved(self, old: Round, sizes: tf.Tensor) -> Round:
        weights, size = old.weights, gmres.norm(old.weights * self.constant)

        def weighted(constant: tf.Tensor) -> gmres.Map:
            def apply(vector: tf.Tensor, verdict: Any) -> tuple[tf.Tensor, Any]:
                mapped, verdict = self.mapped(constant, vector / weights, verdict)
                return mapped * weights, verdict

            return apply

        residual = old.residual * weights
        end = gmres.solved(
            weighted(tf.zeros_like(self.constant)),
            weighted(self.constant),
            gmres.Progress(
                old.solution * weights,
                residual,
                gmres.norm(residual),
                old.count,
                tf.constant(False),
                old.verdict,
            ),
            lambda solution: self._goal(size, solution),
            self.basis_size,
            self.criteria.maximum_iterations,
            epsilon(self.dtype),
        )
        solution, residual = end.solution / weights, end.residual / weights
        has_ended = (end.norm <= self._goal(size, end.solution)) & tf.math.is_finite(end.norm)
        weights = _weights(sizes, solution)
        norm, size = gmres.norm(weights * residual), gmres.norm(weights * self.constant)
        is_accurate = has_ended & (norm <= _SLACK * self._goal(size, weights * solution))
        error = tf.math.divide_no_nan(norm, size)
        return Round(
            old.number + 1,
            solution,
            residual,
            weights,
            error,
            is_accurate,
            end.is_stalled,
            end.count,
            end.verdict,
        )

    def solved(self, sizes: tf.Tensor, verdict: Any) -> Round:
        """`sizes` are the magnitudes of the entries of z."""

        def proceeds(old: Round) -> tf.Tensor:
            has_room = (old.number < _MOST_ROUNDS) & (old.count < self.criteria.maximum_iterations)
            return tf.reduce_all([has_room, ~old.is_accurate, ~tf.math.is_nan(old.error), *old.verdict])

        zero, no, constant = tf.constant(0), tf.constant(False), self.constant
        error, ones = tf.ones([], constant.dtype), tf.ones_like(constant)
        start = (Round(zero, tf.zeros_like(constant), constant, ones, error, no, no, zero, verdict),)
        return repeated(proceeds, lambda old: (self._improved(old, sizes),), start, gmres.shapes(start))[0]

    def is_within_rounding(self, end: Round, scale: tf.Tensor) -> tf.Tensor:
        """Rounding leaves a singular system a little inconsistent. The real constant is `scale` times this.

        For a loss that is stationary in z, the constant is little more than the rounding of numbers near 1.
        """
        rounding = epsilon(self.dtype)
        is_noise = (end.error < 0.5) & (gmres.norm(end.residual) * scale <= 16 * rounding)
        return end.is_stalled & ((end.error <= 20 * default_rtol(self.dtype)) | is_noise) & (rounding < 1e-6)
