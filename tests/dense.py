"""Programs with no loop whose intermediate tensors are far larger than their inputs, at tiny sizes."""

import keras
import numpy as np
import tensorflow as tf
from harness import normal

N = 6
CLASSES = 9
LABELS = np.random.default_rng(0).integers(0, CLASSES, (2, 3))
PROGRAMS = {}


def program(*shapes):
    """Register a function of float64 tensors of these shapes. None stands for a length that may vary."""

    def register(fn):
        PROGRAMS[fn.__name__] = fn, shapes
        return fn

    return register


def arguments(name, length=N):
    return [normal(*(n or length for n in shape), seed=i) for i, shape in enumerate(PROGRAMS[name][1])]


def distances(x, y):
    return tf.reduce_sum(tf.square(x[:, None] - y), -1)


points = program([None, 2], [None, 2])


@points
def energy(x, y):
    r2 = tf.reduce_sum((x[:, None] - y) ** 2, -1) + 0.01
    return tf.reduce_sum(tf.exp(-r2) * tf.math.rsqrt(r2))


@points
def means(x, y):
    kernel = tf.exp(-distances(x, y))
    return tf.reduce_mean(kernel), tf.reduce_mean(kernel, 0), tf.reduce_mean(kernel, 1, keepdims=True)


@points
def chamfer(x, y):
    d = distances(x, y)
    return tf.reduce_mean(tf.reduce_min(d, 0)) + tf.reduce_mean(tf.reduce_min(d, 1))


@points
def tied_maximum(x, y):
    """Every row has a twin in another slice."""
    return tf.reduce_max(tf.matmul(tf.concat([x, x], 0), y, transpose_b=True))


@points
def logsumexps(x, y):
    scores = tf.matmul(x, y, transpose_b=True)
    return [tf.reduce_logsumexp(scores, axis) for axis in (0, 1, None)]


@points
def kernel_product(x, y):
    squares = tf.reduce_sum(x * x, 1)[:, None] + tf.reduce_sum(y * y, 1)
    kernel = tf.exp(tf.matmul(x, y, transpose_b=True) - squares / 2)
    return tf.matmul(kernel, kernel @ y, transpose_a=True)


@points
def with_its_transpose(x, y):
    s = tf.sin(tf.matmul(x, y, transpose_b=True))
    return tf.reduce_sum(s * tf.transpose(s), 1)


@points
def divided_along_the_other_axis(x, y):
    s = tf.exp(-distances(x, y))
    return tf.reduce_sum(tf.square(s / tf.reduce_sum(s, 1)), 1)


@points
def batch_statistics(x, y):
    mean, variance = tf.nn.moments(s := distances(x, y), [0])
    return tf.reduce_sum(tf.sin((s - mean) * tf.math.rsqrt(variance + 1)), 1)


@points
def diagonals(x, y):
    d = distances(x, y)
    count = tf.shape(x)[0]
    inverse = tf.math.rsqrt(d + tf.eye(count, dtype=x.dtype))
    own = tf.linalg.diag_part(inverse)
    return tf.reduce_sum(tf.linalg.band_part(tf.linalg.set_diag(inverse, x[:, 0]), 1, 0), 1), own


@points
def contrastive(x, y):
    logits, labels = tf.matmul(x, y, transpose_b=True), tf.range(tf.shape(x)[0])
    losses = (
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels, each)
        for each in (logits, tf.transpose(logits))
    )
    return tf.reduce_mean(sum(losses))


@points
def neighbours(x, y):
    return tf.math.top_k(-distances(x, y), 1).values, tf.argmin(distances(x, y), 1)


@points
def nested_functions(x, y):
    return tf.reduce_sum(tf.function(lambda d: tf.nn.silu(tf.tanh(d)))(tf.function(distances)(x, y)))


@points
def clipped_gradient(x, y):
    @tf.custom_gradient
    def clipped(d):
        return tf.sin(d), lambda cotangent: tf.clip_by_value(cotangent, -0.3, 0.3) * tf.cos(d) * y[0, 0]

    return tf.reduce_sum(tf.square(clipped(distances(x, y))), 1), tf.reduce_sum(distances(y, x), 1)


heads = program([2, None, 2, 2], [2, None, 2, 2], [2, None, 2, 2])


@heads
def einsum_attention(q, k, v):
    positions = tf.range(tf.shape(q)[1])
    bias = tf.cast(positions[:, None] - positions, q.dtype) * q[0, 0, :, :1, None]
    scores = tf.where(positions[:, None] >= positions, tf.einsum("bqhd,bkhd->bhqk", q, k) + bias, -1e9)
    return tf.einsum("bhqk,bkhd->bqhd", tf.nn.softmax(scores), v)


@heads
def matmul_attention(q, k, v):
    q, k, v = (tf.transpose(t, [0, 2, 1, 3]) for t in (q, k, v))
    count = tf.shape(q)[2]
    scores = tf.matmul(q, k, transpose_b=True) - 1e9 * (
        1 - tf.linalg.band_part(tf.ones([count, count], q.dtype), -1, 0)
    )
    weights = tf.exp(scores - tf.reduce_max(scores, -1, keepdims=True))
    return tf.reduce_sum(tf.square((weights / tf.reduce_sum(weights, -1, keepdims=True)) @ v))


@heads
def keras_attention(q, k, v):
    return keras.ops.dot_product_attention(q, k, v, is_causal=True)


@heads
def dropped_attention(q, k, v):
    weights = tf.nn.dropout(tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k)), 0.3)
    weights = tf.nn.experimental.stateless_dropout(weights, 0.2, [1, 2])
    return tf.reduce_sum(tf.square(tf.einsum("bhqk,bkhd->bqhd", weights, v)))


def head(loss):
    def fn(features, kernel):
        labels = tf.gather(LABELS, tf.range(tf.shape(features)[1]) % 3, axis=1)
        return tf.reduce_mean(loss(labels, tf.tensordot(features, kernel, 1) + kernel[0]))

    fn.__name__ = loss.__name__
    return program([2, None, 2], [2, CLASSES])(fn)


@head
def sparse_loss(labels, logits):
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)


@head
def one_hot_loss(labels, logits):
    return tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(labels, CLASSES, dtype=logits.dtype), logits)


@head
def gathered_loss(labels, logits):
    return tf.reduce_logsumexp(logits, -1) - tf.gather(logits, labels, batch_dims=2)


@head
def loss_by_coordinates(labels, logits):
    flat = tf.reshape(tf.nn.log_softmax(logits), [-1, CLASSES])
    return -tf.gather_nd(flat, tf.stack([tf.range(tf.size(labels, tf.int64)), tf.reshape(labels, [-1])], 1))


@head
def loss_along_an_axis(labels, logits):
    return -tf.math.log(keras.ops.take_along_axis(tf.nn.softmax(logits), labels[..., None], -1))


@head
def keras_loss(labels, logits):
    return keras.ops.sparse_categorical_crossentropy(labels, tf.nn.softmax(logits))


def network(x, first, second):
    return tf.tanh(tf.nn.silu(x @ first) @ second) @ tf.transpose(first[:1])


layers = program([None, 2], [2, 5], [5, 5])


@layers
def residual_of_an_equation(x, first, second):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            u = network(x, first, second)
        slope = inner.gradient(u, x)[:, 0]
    return tf.reduce_mean(tf.square(outer.gradient(slope, x)[:, 0] + u[:, 0] * slope))


@layers
def stopped_inner_tape(x, first, second):
    with tf.GradientTape() as tape:
        tape.watch(x)
        with tape.stop_recording():
            hidden = tf.sin(x @ first)
        u = tf.sin((x @ first) * hidden) @ second[:, :1]
    return tape.gradient(u, x)


@layers
def jacobian(x, first, second):
    with tf.GradientTape() as tape:
        tape.watch(x)
        u = tf.sin(x @ first) @ second[:, :1]
    return tf.reduce_sum(tf.square(tape.jacobian(u, x)))


@layers
def batch_jacobian(x, first, second):
    with tf.GradientTape() as tape:
        tape.watch(x)
        u = tf.sin(x @ first) @ second
    return tf.reduce_sum(tape.batch_jacobian(u, x), 1)


@layers
def clipped_examples(x, first, second):
    def gradient(row):
        with tf.GradientTape() as tape:
            tape.watch(second)
            loss = tf.reduce_sum(tf.square(tf.sin(row[None] @ first) @ second))
        return tf.clip_by_norm(tape.gradient(loss, second), 1.0)

    return tf.reduce_sum(tf.vectorized_map(gradient, x), 0)
