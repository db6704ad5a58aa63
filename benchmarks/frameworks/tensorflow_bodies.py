"""Each workload's loop in TensorFlow, written once for all TensorFlow contenders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from benchmarks.frameworks import CUBIC, EULER_STEP, RESIDUAL_STEP, SOFTENING

Tensors = tuple[tf.Tensor, ...]


@dataclass(frozen=True)
class Reduce:
    """The sum of `body(shared, x)`, which gives one result a slice if `chunk_size` is set.

    The tensors that every step reads are an argument because tf.recompute_grad gives closed-over
    tensors no gradient. The other contenders close over them.
    """

    body: Callable[[Tensors, Any], tf.Tensor]
    shared: Tensors
    over: Any
    chunk_size: int | None = None


@dataclass(frozen=True)
class Scan:
    """`carry = body(shared, carry, x)`. The loss is the sum of squares of the last `carry[0]`."""

    body: Callable[[Tensors, Tensors, Any], Tensors]
    shared: Tensors
    over: Any
    init: Tensors


def energy(points: tf.Tensor, columns: int, chunk_size: int) -> Reduce:
    def body(shared: Tensors, rows: tf.Tensor) -> tf.Tensor:
        r2 = tf.reduce_sum(tf.square(rows[:, None] - shared[0]), -1) + SOFTENING
        return tf.reduce_sum(tf.exp(-r2) * tf.math.rsqrt(r2), -1)

    return Reduce(body, (points[:columns],), points, chunk_size)


def xent(hidden: tf.Tensor, kernel: tf.Tensor, labels: tf.Tensor, chunk_size: int) -> Reduce:
    def body(shared: Tensors, tokens: Tensors) -> tf.Tensor:
        hidden, labels = tokens
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, hidden @ shared[0])

    return Reduce(body, (kernel,), (hidden, labels), chunk_size)


def lstm(kernel: tf.Tensor, bias: tf.Tensor, inputs: tf.Tensor, state: tf.Tensor) -> Scan:
    def body(shared: Tensors, carry: Tensors, x: tf.Tensor) -> Tensors:
        (kernel, bias), (h, c) = shared, carry
        i, f, g, o = tf.split(tf.concat([x, h], 1) @ kernel + bias, 4, 1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c

    return Scan(body, (kernel, bias), inputs, (state, state))


def wave(velocity: tf.Tensor, field: tf.Tensor, steps: int) -> Scan:
    def body(shared: Tensors, carry: Tensors, _: tf.Tensor) -> Tensors:
        u, previous = carry
        laplacian = tf.roll(u, 1, 0) + tf.roll(u, -1, 0) + tf.roll(u, 1, 1) + tf.roll(u, -1, 1) - 4 * u
        return 2 * u - previous + shared[0] * laplacian - CUBIC * u * u * u, u

    return Scan(body, (tf.square(velocity),), steps, (field, field))


def tiny(weights: tf.Tensor, state: tf.Tensor, steps: int) -> Scan:
    def body(shared: Tensors, carry: Tensors, _: tf.Tensor) -> Tensors:
        return (carry[0] + EULER_STEP * tf.tanh(carry[0] @ shared[0]),)

    return Scan(body, (weights,), steps, (state,))


def columns(x: tf.Tensor, y: tf.Tensor) -> Reduce:
    return Reduce(lambda shared, i: tf.exp(shared[0][:, i] + shared[1][:, i]), (x, y), x.shape[1])


def columns_over(x: tf.Tensor, y: tf.Tensor) -> Reduce:
    return Reduce(lambda _, rows: tf.exp(rows[0] + rows[1]), (), (x, y))


def conv(kernel: tf.Tensor, state: tf.Tensor, steps: int) -> Scan:
    def body(shared: Tensors, carry: Tensors, _: tf.Tensor) -> Tensors:
        return (carry[0] + RESIDUAL_STEP * tf.tanh(tf.nn.conv2d(carry[0], shared[0], 1, "SAME")),)

    return Scan(body, (kernel,), steps, (state,))


def likelihood(
    logits: tf.Tensor, means: tf.Tensor, log_scales: tf.Tensor, events: tf.Tensor, chunk_size: int
) -> Reduce:
    def body(shared: Tensors, events: tf.Tensor) -> tf.Tensor:
        offsets, means, inverse_scales = shared
        z = (events[:, None] - means) * inverse_scales
        return -tf.reduce_logsumexp(offsets - 0.5 * tf.square(z), -1)

    offsets = tf.nn.log_softmax(logits) - log_scales
    return Reduce(body, (offsets, means, tf.exp(-log_scales)), events, chunk_size)


BODIES: dict[str, Callable[..., Reduce | Scan]] = {
    body.__name__: body for body in (energy, xent, lstm, wave, tiny, columns, columns_over, conv, likelihood)
} | {"wave_hvp": wave}
