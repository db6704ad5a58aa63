"""Run as a process of its own, since TensorFlow's global settings cannot all be taken back.

The argument names the setting.
"""

import functools
import sys
import threading

import conftest
import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import LOOPS, REDUCERS, Plain, assert_close, gradient, normal, taped

import loopgrad
from loopgrad._base.tf_private import tf_settings


def everything(lib, x, w):
    """Each engine and reduction, with bodies that make no infinity and need no promotion."""
    labels = np.array([0, 1, 1, 1, 0, 0, 1])

    def rows(chunk):
        return dict.fromkeys(REDUCERS, tf.sin(chunk @ w))

    def step(h, i):
        return tf.nn.relu(tf.linalg.matvec(w, h)) + x[i], tf.reduce_max(h)

    return (
        lib.reduce_loop(rows, x, reduction={name: name for name in REDUCERS}, chunk_size=3),
        lib.scan(step, x[0], 7, checkpoints=2),
        lib.while_loop(lambda i, h: i < 5, lambda i, h: (i + 1, tf.sin(h @ w)), (0, x), checkpoints=2)[1],
        tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x @ w))
        if lib is Plain
        else loopgrad.losses.linear_cross_entropy(x, w, labels, chunk_size=2),
    )


def the_same_gradients_after(switch):
    arguments, ours = (normal(7, 2), normal(2, 2)), functools.partial(everything, loopgrad)
    expected = taped(functools.partial(everything, Plain))(*arguments)
    switch()
    assert_close(taped(ours)(*arguments), expected)
    with forced(AS_IF_LARGE):
        assert_close(tf.function(taped(ours))(*arguments), expected)


def the_same_draws_in_both_passes(loops=("map_loop", "recompute"), **options):
    def dropped(x):
        return tf.nn.dropout(x, 0.5) * tf.random.normal(x.shape)

    def with_gradient(loop, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = (
                LOOPS[loop](loopgrad, dropped, x, **options)
                if loop in LOOPS
                else loopgrad.recompute(dropped)(x)
            )
        return y, tape.gradient(y, x)

    for loop in loops:
        for run in (with_gradient, tf.function(with_gradient)):
            y, slope = run(loop, tf.ones([3, 256]))
            assert_close(slope, y, 1e-5)
            assert 0.3 < np.mean(np.equal(y, 0)) < 0.7


def numpy_promotion(mode):
    switch = tf.experimental.numpy.experimental_enable_numpy_behavior
    the_same_gradients_after(lambda: switch(dtype_conversion_mode=mode))
    the_same_draws_in_both_passes()
    two, ones = tf.constant(2, tf.int8), tf.ones([2], tf.float64)

    @tf.custom_gradient
    def doubled(x):
        return x * two, lambda upstream: upstream * two

    # The user's own code still promotes: in a body, in a gradient function, and in another thread.
    assert_close(gradient(lambda x: loopgrad.map_loop(doubled, x), ones), np.full(2, 2.0))
    products = []
    with tf_settings.promotion(False):
        thread = threading.Thread(target=lambda: products.append(ones * two))
        thread.start()
        thread.join()
    assert_close(products, [np.full(2, 2.0)])
    square = loopgrad.defun(tf.square, lambda inputs, y, dy: 2 * dy * inputs[0])
    with tf.GradientTape() as tape:
        tape.watch(weak := tf.constant(2.0))
        y = square(weak)
    assert tape.gradient(y, weak) == 4
    # A weakly typed carry, which the body makes strong.
    assert (
        loopgrad.scan(lambda total, x: (total + x, None), tf.constant(0.0), tf.ones([3], tf.float32))[0] == 3
    )


def numeric_checks():
    the_same_gradients_after(tf.debugging.enable_check_numerics)
    the_same_draws_in_both_passes()
    with pytest.raises(tf.errors.InvalidArgumentError, match='op "Log"'):
        loopgrad.map_loop(tf.math.log, tf.constant([1.0, -1.0]))


def determinism():
    tf.random.set_seed(1)
    the_same_gradients_after(tf.config.experimental.enable_op_determinism)
    the_same_draws_in_both_passes()


def auto_clustering():
    the_same_draws_in_both_passes([*LOOPS, "recompute"], jit_compile=False)
    the_same_draws_in_both_passes(["scan"])


SETTINGS = {
    "legacy promotion": lambda: numpy_promotion("legacy"),
    "safe promotion": lambda: numpy_promotion("safe"),
    "numeric checks": numeric_checks,
    "determinism": determinism,
    "auto-clustering": auto_clustering,
}

if __name__ == "__main__":
    conftest.pytest_collection_finish()
    SETTINGS[sys.argv[1]]()
