"""Every differentiable public function, in every execution mode, to second order."""

import pytest
import tensorflow as tf
from harness import MODES, REDUCERS, agrees, normal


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
    return lib.while_loop(lambda i, h: i < 6, lambda i, h: (i + 1, tf.sin(h @ w) + x), (0, x), checkpoints=3)


def recompute(lib, x, w):
    return lib.recompute(lambda rows, scale: tf.tanh(rows @ w) * scale)(x, scale=2.0)


PROGRAMS = [reduce_loop, scalar_sum, map_loop, scan, while_loop, recompute]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_two_derivatives(program, mode):
    agrees(program, normal(7, 2), normal(2, 2), mode=mode, order=2)
