"""No call gets what was built for another."""

import numpy as np
import pytest
import tensorflow as tf
from harness import LOOPS, assert_close, gradient, normal

import loopgrad
from loopgrad._base import cache, context
from loopgrad._runtime.kernel import kernels
from loopgrad._tracing import constants

SCALAR = [tf.TensorSpec([])]


@pytest.fixture(autouse=True)
def verifying():
    with context.changed(verifies_caches=True):
        yield


def _index(t):
    return tf.cast(t, tf.int32)


PICKS = {
    "slice": lambda x, t: x[_index(t)],
    "gather": lambda x, t: tf.gather(x, _index(t)),
    "roll": lambda x, t: tf.roll(x, -_index(t), 0)[0],
    "in a function": lambda x, t: tf.function(lambda x: x[_index(t)])(x),
    "in a branch": lambda x, t: tf.cond(x[0] > 0, lambda: x[_index(t)], lambda: x[2]),
}


@pytest.mark.quick_cases("in a function-float")
@pytest.mark.parametrize("kind", [tf.constant, float])
@pytest.mark.parametrize("pick", PICKS)
def test_a_float_that_becomes_an_index(pick, kind):
    for position in (0, 1, 2, 0):
        t = kind(float(position))
        found = gradient(lambda x, t=t: loopgrad.reduce_loop(lambda i: PICKS[pick](x, t), 2), tf.ones([3]))
        assert_close(tf.convert_to_tensor(found), 2 * np.eye(3)[position])


@pytest.mark.quick_cases("reduce_loop")
@pytest.mark.parametrize("loop", LOOPS)
def test_a_small_tensor_that_a_branch_closes_over(loop):
    for seed in range(2):
        factor = normal(seed=seed)

        def step(x, factor=factor):
            return tf.cond(x < 100, lambda: factor * x, lambda: x)

        assert_close(gradient(lambda xs: LOOPS[loop](loopgrad, step, xs), normal(3)), np.full(3, factor))


def test_hiding_a_small_float_spares_deriving_and_compiling_again():
    def slope(factor):
        return gradient(lambda x: loopgrad.map_loop(lambda x: factor * x * x, x), tf.ones([5]))

    slope(tf.constant(1.0))
    builds = kernels.builds
    assert_close(slope(tf.constant(3.0)), np.full(5, 6))
    assert kernels.builds == builds


@pytest.mark.parametrize("wrap", ["recompute", "defun"])
def test_keyword_names_tell_calls_apart(wrap):
    def fn(x, **keywords):
        return x * keywords.get("a", 1.0) + keywords.get("b", 0.0)

    backward = [lambda inputs, y, dy: (dy, None)] if wrap == "defun" else []
    wrapped = getattr(loopgrad, wrap)(fn, *backward, input_signature=SCALAR)
    assert [wrapped(1.0, a=3.0), wrapped(1.0, b=3.0), wrapped(1.0, a=3.0)] == [3, 4, 3]


def test_the_sign_of_a_zero_tells_calls_apart():
    quotient = loopgrad.recompute(lambda x, zero: x / zero, input_signature=SCALAR)
    assert [quotient(1.0, 0.0), quotient(1.0, -0.0)] == [np.inf, -np.inf]


def test_the_shape_of_an_unused_input_tells_calls_apart():
    for size in (2, 3):

        def slope(x, size=size):
            ys = loopgrad.map_loop(lambda pair: pair[0] ** 3, (x, tf.ones([3, size])), chunk_size=2)
            return tf.reduce_sum(ys)

        assert_close(gradient(slope, tf.ones([3])), np.full(3, 3))


def test_verifying_finds_a_key_that_leaves_something_out(monkeypatch):
    monkeypatch.setattr(constants, "data", lambda inputs: [])

    def slope(t):
        return gradient(lambda x: loopgrad.reduce_loop(lambda i: x[_index(t)], 2), tf.ones([7]))

    slope(tf.constant(0.0))
    with pytest.raises(cache.StaleEntryError):
        slope(tf.constant(1.0))
