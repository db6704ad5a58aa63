"""Restarted GMRES (Saad and Schultz, 1986) for u = c + A u, in ops that XLA compiles.

It needs no contraction. Where the system is singular and has solutions, it finds one of them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._emitting.loops import repeated

# Maps a vector, and hands on whether its checks have passed.
Map = Callable[[tf.Tensor, Any], tuple[tf.Tensor, Any]]


class Progress(NamedTuple):
    solution: tf.Tensor
    residual: tf.Tensor
    norm: tf.Tensor
    # How often A has been applied to a direction, and whether the last cycle gained next to nothing.
    count: tf.Tensor  # type: ignore[assignment]
    is_stalled: tf.Tensor
    checks_passed: Any


class _Cycle(NamedTuple):
    size: tf.Tensor
    is_over: tf.Tensor
    basis: tf.Tensor
    # The rotations that make the projected matrix triangular, and that triangle's inverse.
    rotations: tf.Tensor
    inverse: tf.Tensor
    checks_passed: Any


def shapes(state: Any) -> Any:
    return tf.nest.map_structure(lambda tensor: tensor.shape, state)


def norm(vector: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(tf.reduce_sum(vector * vector))


def solved(
    linear: Map,
    affine: Map,
    start: Progress,
    goal: Callable[[tf.Tensor], tf.Tensor],
    basis_size: int,
    most: tf.Tensor,
    epsilon: float,
) -> Progress:
    """`linear` gives A v, and `affine` c + A u. `goal(u)` is the norm of the residual that will do."""

    def proceeds(old: Progress) -> tf.Tensor:
        is_open = (old.norm > goal(old.solution)) & (old.count < most) & ~old.is_stalled
        return tf.reduce_all([is_open, *old.checks_passed])

    def restart(old: Progress) -> tuple[Progress]:
        steps = tf.minimum(basis_size, most - old.count)
        change, taken, checks_passed = _cycle(linear, old, goal(old.solution) / 2, basis_size, steps, epsilon)
        solution = old.solution + change
        mapped, checks_passed = affine(solution, checks_passed)
        residual = mapped - solution
        size = norm(residual)
        # NaN is handed on, so that the error names it.
        is_worse = size >= old.norm
        is_stalled = ~(size < 0.999 * old.norm)
        solution, residual, size = (tf.where(is_worse, *x) for x in zip(old, (solution, residual, size)))
        return (Progress(solution, residual, size, old.count + taken, is_stalled, checks_passed),)

    return repeated(proceeds, restart, (start,), shapes((start,)))[0]


def _cycle(
    linear: Map, start: Progress, goal: tf.Tensor, most: int, steps: tf.Tensor, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor, Any]:
    """Find the best change within `steps` directions. Also give their number, and whether checks passed."""
    dtype, places = start.residual.dtype, tf.range(most + 1)

    def extend(old: _Cycle) -> tuple[_Cycle]:
        j, direction = old.size, tf.gather(old.basis, old.size)
        here, below = (tf.cast(tf.equal(places, place), dtype) for place in (j, j + 1))
        mapped, checks_passed = linear(direction, old.checks_passed)
        new, column = direction - mapped, tf.zeros([most + 1], dtype)
        # A long basis stays orthogonal only if this is done twice.
        for _ in range(1 + (most > 16)):
            parts = tf.linalg.matvec(old.basis, new)
            new, column = new - tf.linalg.matvec(old.basis, parts, transpose_a=True), column + parts
        rest, noise = norm(new), 2 * epsilon * (1 + norm(column))
        column = tf.linalg.matvec(old.rotations, column)
        top = tf.reduce_sum(column * here)
        pivot = tf.sqrt(top * top + rest * rest)
        # A direction that the system maps to nothing is left out.
        is_free = pivot <= noise
        cosine = tf.where(is_free, tf.ones([], dtype), top / pivot)
        sine = tf.where(is_free, tf.zeros([], dtype), rest / pivot)
        upper, lower = tf.gather(old.rotations, j), below
        rotations = old.rotations + here[:, None] * ((cosine - 1) * upper + sine * lower)
        rotations += below[:, None] * ((cosine - 1) * lower - sine * upper)
        solving = (here - tf.linalg.matvec(old.inverse, column)) / pivot
        inverse = old.inverse + tf.where(is_free, tf.zeros_like(solving), solving)[:, None] * here
        basis = tf.tensor_scatter_nd_update(old.basis, [[j + 1]], tf.math.divide_no_nan(new, rest)[None])
        left = start.norm * tf.abs(sine * upper[0])
        return (_Cycle(j + 1, ~(left > goal) | (rest <= noise), basis, rotations, inverse, checks_passed),)

    basis = tf.pad((start.residual / start.norm)[None], [[0, most], [0, 0]])
    square = tf.eye(most + 1, dtype=dtype)
    zero, no = tf.constant(0), tf.constant(False)
    first = (_Cycle(zero, no, basis, square, tf.zeros_like(square), start.checks_passed),)
    (last,) = repeated(lambda old: (old.size < steps) & ~old.is_over, extend, first, shapes(first))
    weights = tf.linalg.matvec(last.inverse, last.rotations[:, 0]) * start.norm
    return tf.linalg.matvec(last.basis, weights, transpose_a=True), last.size, last.checks_passed
