"""Judges, entry by entry, whether an iteration has come within its tolerance of the fixed point.

One move says little about the error: if each iteration gains a thousandth, the error is a thousand moves. So
the iterations are taken in rounds. How much an entry has slowed from one round to the next tells how far it
has yet to go. Entries that no longer slow down are accepted only if rounding explains their moves.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from loopgrad._base.tensors import at_least_single, epsilon, largest
from loopgrad._schedules.schedule import MOST_STEPS

# The outputs of both engines besides the solution.
CONVERGED, RESIDUAL, COUNT = "converged", "residual", "count"

# Well above what rounding moves an iterate by.
_RTOLS = {tf.float64: 1e-12, tf.float32: 5e-6, tf.float16: 4e-3, tf.bfloat16: 2e-2}
# How many times `maximum_iterations` it may take to make sure of each entry.
_REFINING = 5


def default_rtol(dtype: tf.DType) -> float:
    return _RTOLS[dtype.real_dtype]


@dataclass(frozen=True)
class Criteria:
    """A tolerance that is None goes by the dtype."""

    rtol: float | None
    atol: float | None
    maximum_iterations: int

    def most_iterations(self, is_close: tf.Tensor) -> tf.Tensor:
        """Bound the iterations. Once the largest entries are close, the error and the small ones get more."""
        most = self.maximum_iterations
        return tf.where(is_close, min(_REFINING * most, MOST_STEPS), most)

    def relative(self, dtype: tf.DType) -> float:
        """Give the relative tolerance for this dtype."""
        return default_rtol(dtype) if self.rtol is None else self.rtol

    def allowance(self, dtype: tf.DType, size: tf.Tensor | float, greatest: tf.Tensor) -> tf.Tensor:
        """Bound the move of a leaf that is nearly done. `greatest` is the largest size that it has had.

        By default, one that tends to zero may move by the rounding of what it was.
        """
        atol = epsilon(dtype) * tf.minimum(greatest, 1) if self.atol is None else self.atol
        return tf.convert_to_tensor(atol + self.relative(dtype) * size, tf.float64)


# How many times the default tolerance rounding may move an entry back and forth.
_WOBBLE = 64
# How many units in the last place it may move an entry in one direction at each step, for ever.
_CREEP = 4


def distance(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    """Measure how far apart the entries are. An infinity that stays is meant, as a mask in log space is."""
    wide = at_least_single(first.dtype)
    apart = tf.abs(tf.cast(first, wide) - tf.cast(second, wide))
    return tf.where(tf.equal(first, second), tf.zeros_like(apart), apart)


def magnitude(tensor: tf.Tensor) -> tf.Tensor:
    """Measure the entries. One that is not finite counts as 0."""
    sizes = tf.abs(tf.cast(tensor, at_least_single(tensor.dtype)))
    return tf.where(tf.math.is_finite(sizes), sizes, tf.zeros_like(sizes))


def scattered(like: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    """Pick about half of the entries, other ones for each `number`. For 0 it picks them all."""
    mixed = tf.cast(tf.range(tf.size(like)) + 1, tf.int64) * tf.cast(number, tf.int64) * 48271 % 2147483647
    return tf.reshape(tf.equal((mixed * mixed // 64 + mixed) % 2147483647 % 2, 0), tf.shape(like))


def nudged(tensor: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    """Shrink some of the entries by the default tolerance, to see how the body's results depend on them."""
    smaller = tensor * (1 - default_rtol(tensor.dtype))
    return tf.ensure_shape(tf.where(scattered(tensor, number), smaller, tensor), tensor.shape)


class History(NamedTuple):
    """What the rounds so far have shown of each entry of one leaf."""

    # Its mean move in the last round.
    pace: tf.Tensor
    # The most that nudging the iterate has moved it. For an entry near zero that is made of large terms, the
    # tolerance has to be relative to those terms.
    response: tf.Tensor

    @classmethod
    def empty(cls, like: tf.Tensor) -> "History":
        return cls(tf.zeros_like(magnitude(like)), tf.zeros_like(magnitude(like)))


class Finding(NamedTuple):
    """What a round has shown of one leaf."""

    history: History
    # Whether all the entries are within the tolerance; whether each is either that or moved by rounding
    # alone; and whether each is one of those or is lost in the rounding of what the leaf once was.
    is_accurate: tf.Tensor
    is_rounding: tf.Tensor
    has_vanished: tf.Tensor
    # Whether no entry's mean move was much over the tolerance.
    is_slow: tf.Tensor
    # The greatest mean move of an entry that is not within the tolerance, relative to the entry.
    worst: tf.Tensor


def judge_round(
    criteria: Criteria,
    steps: tf.Tensor,
    earlier: History,
    start: tf.Tensor,
    end: tf.Tensor,
    nudged_end: tf.Tensor,
    path: tf.Tensor,
    greatest: tf.Tensor,
) -> Finding:
    """Judge a round of `steps` iterations from `start` to `end`, whose moves add up to `path`."""
    dtype, size, default = end.dtype, magnitude(end), default_rtol(end.dtype)
    widest = default * tf.cast(largest(size), size.dtype)
    response = tf.maximum(earlier.response, tf.minimum(magnitude(distance(end, nudged_end)), widest))
    scale = tf.maximum(size, response / default)
    atol = float(np.finfo(size.dtype.as_numpy_dtype).tiny) if criteria.atol is None else criteria.atol
    allowance = atol + criteria.relative(dtype) * scale
    pace = path / tf.cast(tf.maximum(steps, 1), path.dtype)

    # The later rounds' paths form a geometric series.
    ratio = tf.math.divide_no_nan(pace, earlier.pace)
    is_slowing = (pace < earlier.pace) & (path * ratio <= allowance * (1 - ratio))
    is_accurate = (path <= 0) | (is_slowing & (path <= allowance))
    is_slow = pace <= tf.maximum(allowance, tf.minimum(_WOBBLE * default * scale, widest))
    wobbles = is_slow & (distance(start, end) <= 0.9 * path)
    is_rounding = is_accurate | wobbles | (pace <= _CREEP * epsilon(dtype) * scale)
    lost = tf.cast(criteria.allowance(dtype, 0.0, greatest), size.dtype)
    worst = largest(tf.where(is_accurate, tf.zeros_like(pace), tf.math.divide_no_nan(pace, scale)))
    holds = (is_accurate, is_rounding, is_rounding | (size + path <= lost), is_slow)
    accurate, rounding, vanished, slow = map(tf.reduce_all, holds)
    return Finding(History(magnitude(pace), response), accurate, rounding, vanished, slow, worst)
