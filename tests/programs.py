"""A small program for each differentiable public function."""

import forcing
import numpy as np
import tensorflow as tf
from forcing import forced
from harness import REDUCERS, Plain, normal


def reduce_loop(lib, x, w):
    def body(rows):
        y = tf.sin(rows @ w)
        return dict.fromkeys(REDUCERS, y)

    return lib.reduce_loop(body, x, reduction={name: name for name in REDUCERS}, chunk_size=3)


def scalar_sum(lib, x, w):
    return lib.reduce_loop(lambda row: tf.reduce_sum(tf.tanh(row[None] @ w)) ** 2, x)


def map_loop(lib, x, w):
    return lib.map_loop(lambda i: tf.cos(x[i] * w[0]), tf.shape(x)[0])


def scan(lib, x, w):
    def body(h, row):
        h = tf.tanh(tf.linalg.matvec(w, h) + row)
        return h, h * row

    return lib.scan(body, x[0], x, checkpoints=2)


def while_loop(lib, x, w):
    # A condition from which no length is read.
    return lib.while_loop(
        lambda i, h: i * i < 36, lambda i, h: (i + 1, tf.sin(h @ w) + x), (0, x), checkpoints=3
    )


def convert(lib, x, w):
    def looped(x):
        total, h = x[0, 0], x[0]
        for i in tf.range(tf.shape(x)[0]):
            h = tf.sin(h * w[0] + x[i])
            total += h[1]
        return total, h

    if lib is Plain:
        return looped(x)
    # The loops are too small to matter.
    with forced(forcing.settings, "converting"):
        return lib.convert(looped, strict=True)(x)


def keep(lib, x, w):
    return lib.scan(lambda h, row: (tf.sin(lib.keep(tf.exp(h * w[0])) + row), None), x[0], x)[0]


def inverse(lib, x, w):
    def push(q, row):
        return tf.sin(tf.linalg.matvec(w, q) + row)

    def body(carry, row):
        return (carry[1], carry[0] + push(carry[1], row)), carry[0] * row

    return lib.scan(body, (x[0], x[1]), x, inverse=lambda c, row: (c[1] - push(c[0], row), c[0]))


def fixed_point(lib, x, w):
    return lib.fixed_point(lambda z: tf.sin(0.2 * z @ w + x), x)


def attention(lib, x, w):
    query, key, value = (tensor[None, :, None] for tensor in (x, x @ w, tf.sin(x)))
    return lib.attention(query, key, value, is_causal=True)


def recompute(lib, x, w):
    return lib.recompute(lambda rows, scale: tf.tanh(rows @ w) * scale)(x, scale=2.0)


def defun(lib, x, w):
    def backward(inputs, y, dy):
        dz = dy * (1 - y**2)
        return dz @ tf.transpose(inputs[1]), tf.transpose(inputs[0]) @ dz

    def forward(x, w):
        return tf.tanh(x @ w)

    return (forward if lib is Plain else lib.defun(forward, backward))(x, w)


def override_gradients(lib, x, w):
    z = x @ w
    if lib is Plain:
        return tf.sin(tf.stop_gradient(tf.round(z) - z) + z)
    return lib.override_gradients(lambda z: tf.sin(tf.round(z)), {"Round": lambda op, grad: grad})(z)


def numpy_op(lib, x, w):
    if lib is Plain:
        return tf.sin(x @ w)
    return lib.numpy_op(lambda z: np.sin(z), lambda inputs, y, dy: dy * np.cos(inputs[0]))(x @ w)


PROGRAMS = [
    reduce_loop,
    scalar_sum,
    map_loop,
    scan,
    while_loop,
    convert,
    keep,
    inverse,
    fixed_point,
    attention,
    recompute,
    defun,
    override_gradients,
]
ARGUMENTS = normal(7, 2), normal(2, 2)
