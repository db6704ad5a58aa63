"""Measures how far the carries that an inverse gives are from the real ones, with nothing stored a step.

The forward pass adds every carry, times a weight that looks random, to a trail of the carry's own shape.
The backward pass takes away what the inverse gives. An error at any step stays in the trail.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from loopgrad._base.tensors import Values, at_least_single, epsilon, is_inexact, largest

# Relative to a leaf's size. The gradient's own relative error is about the drift.
_TOLERANCES = {tf.float64: 1e-8, tf.float32: 1e-3, tf.float16: 3e-2, tf.bfloat16: 1e-1}
# By how much the three values that measure an entry may all fall short of its amplitude.
_CHANCE = 10

# A trail's entry for a carry that is always 1. It is the sum of the weights.
UNIT = "unit"


def tolerance(dtype: tf.DType) -> float:
    return _TOLERANCES.get(dtype.real_dtype, 0)


def _wide(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, at_least_single(tensor.dtype) if is_inexact(tensor.dtype) else tf.int64)


def _finite(tensor: tf.Tensor) -> tf.Tensor:
    """A carry may hold masks in log space, which are infinite or nearly so."""
    if not tensor.dtype.is_floating:
        return _wide(tensor)
    wide = _wide(tensor)
    return tf.where(tf.abs(wide) < float(wide.dtype.max) / 2**20, wide, tf.zeros([], wide.dtype))


def empty(carries: Values) -> Values:
    trail = {slot: tf.zeros_like(_wide(tensor)) for slot, tensor in carries.items()}
    return trail and trail | {UNIT: tf.zeros([], tf.float64)}


def extended(trail: Values, carries: Values, position: tf.Tensor, sign: int) -> Values:
    mixed = (tf.cast(position, tf.int64) + 1) * 48271 % 2147483647
    mixed = (mixed * mixed // 64 + mixed) % 2147483647 * 69621 % 2147483647
    # From 1 to 2 of either sign, in 1,024ths.
    weight = (1024 + mixed // 2 % 1024) * (mixed % 2 * 2 - 1) * sign

    def term(tensor: tf.Tensor) -> tf.Tensor:
        return tensor * (tf.cast(weight, tensor.dtype) / 1024 if is_inexact(tensor.dtype) else weight)

    carries = carries | {UNIT: tf.ones([], tf.float64)}
    return {slot: total + term(_finite(carries[slot])) for slot, total in trail.items()}


def _measured(entries: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> tf.Tensor:
    """The largest of the `entries` of these tensors.

    XLA would hold those of all the measures at once. So each is in a loop, of which it cannot tell that it
    takes one step.
    """
    first = tf.reduce_sum(tf.cast(tf.abs(_wide(tf.reshape(tensors[0], [-1])[:1])), tf.float32)) - 1
    count = 1 + tf.cast((first < 0) & (first > 0), tf.int32)

    def step(one: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        wide = map(_wide, tensors)
        tied = (t if t.dtype.is_complex else t * tf.cast(one, t.dtype) for t in wide)
        return one + 1, largest(entries(*tied))

    return tf.while_loop(lambda one, _: one <= count, step, (1, tf.zeros([], tf.float64)))[1]


def distance(found: tf.Tensor, expected: tf.Tensor) -> tf.Tensor:
    """The greatest difference of two entries. It is 0 where both have the same infinity, or both NaN."""

    def differences(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        is_same = tf.equal(a, b) | (tf.not_equal(a, a) & tf.not_equal(b, b))
        return tf.where(is_same, tf.zeros_like(a), a - b)

    return _measured(differences, found, expected)


def size(tensor: tf.Tensor) -> tf.Tensor:
    return _measured(_finite, tensor)


def greatest(tensor: tf.Tensor) -> tf.Tensor:
    """Unlike `size`, it counts what is not finite."""
    return _measured(tf.identity, tensor)


def scale(
    trail: Values, slot: str, first: tf.Tensor, last: tf.Tensor, met: tf.Tensor, root: tf.Tensor
) -> tf.Tensor:
    """What a leaf's drift is measured against: its size, or how far it moves if that is less.

    `met` is a size that it has had. `root` is that of the number of steps: a trail's terms have random
    signs, so it grows by that.
    """
    whole = tf.maximum(tf.maximum(size(trail[slot]) / (2 * root), size(last)), met)
    weight = tf.cast(trail[UNIT], trail[slot].dtype)
    moves = _measured(lambda total, start: total - weight * _finite(start), trail[slot], first) / (2 * root)
    rounding = 8 * epsilon(first.dtype) * root * whole
    return tf.minimum(whole, tf.maximum(moves, distance(first, last)) + rounding / tolerance(first.dtype))


def relative(error: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    return tf.where(error > 0, error / scale, error)


def of_small_entries(
    remainder: tf.Tensor, root: tf.Tensor, own: Sequence[tf.Tensor], beside: Sequence[tf.Tensor]
) -> tf.Tensor:
    """Find the greatest drift of an entry relative to itself, where rounding elsewhere cannot explain it.

    `own` has the leaf's trail, and its first and last values. A quiet entry picks up the rounding of loud
    ones, so it may drift ten times as far as the entries that are accurate. If the step treats each position
    by itself, only the same position of other leaves can do that, and `beside` has the same for those.
    """
    most = tolerance(own[1].dtype)

    def sizes(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        found = [tf.cast(tf.abs(_finite(tensor)), tf.float64) for tensor in tensors]
        return functools.reduce(tf.maximum, [t if i % 3 else t / (2 * root) for i, t in enumerate(found)])

    def accurate(remainder: tf.Tensor, *own: tf.Tensor) -> tf.Tensor:
        error = sizes([remainder])
        return tf.where(error <= most * sizes(own), error, tf.zeros_like(error))

    borrowed = 10 * _measured(accurate, remainder, *own) / most

    def drifts(remainder: tf.Tensor, *tensors: tf.Tensor) -> tf.Tensor:
        floor = tf.minimum(borrowed, _CHANCE * sizes(tensors)) if beside else borrowed
        scale = tf.maximum(sizes(tensors[:3]), floor)
        return tf.math.divide_no_nan(sizes([remainder]), scale)

    return _measured(drifts, remainder, *own, *beside)
