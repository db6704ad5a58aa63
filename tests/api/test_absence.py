"""What is absent is not zero: an unused carry's cotangent, a constant's tangent, rows not gathered."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import MAIN_MODES, Plain, agrees, assert_close, gradient, normal, tangent

import loopgrad

SQUARES = tf.constant([1, 4, 9, 16, 25, 0], tf.float64)
ZERO, HALF = (tf.constant(value, tf.float64) for value in (0, 0.5))
PATHS = {"graph": {"jit_compile": False}, "compiled": {"jit_compile": True}, "binomial": {"checkpoints": 2}}


def roots(lib, w, reverse=False, **options):
    xs = SQUARES[::-1] if reverse else SQUARES
    return lib.scan(lambda h, x: (h + (w * x) ** 0.5, h), ZERO, xs, reverse=reverse, **options)[1]


@pytest.mark.quick_cases("compiled-False")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_an_infinite_slope_towards_an_unused_carry(path, reverse):
    assert_close(gradient(lambda w: roots(loopgrad, w, reverse, **PATHS[path]), 2 * HALF), 17.5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "unknown shapes", "xla", "in loopgrad"])
def test_an_unused_carry_in_segments_and_to_second_order(mode):
    def program(lib, w, xs):
        return lib.scan(lambda h, x: (h + (w * x) ** 0.5, h), ZERO, xs)[1]

    with forced(AS_IF_LARGE):
        agrees(program, HALF, SQUARES, mode=mode, order=2)


def test_a_cotangent_that_is_present_in_every_other_step():
    def program(lib, w):
        def body(i, a, b):
            return i + 1, b, a + (w * tf.cast(i % 2, w.dtype)) ** 0.5

        return lib.while_loop(lambda i, *_: i * i < 30, body, (0, ZERO, ZERO))[2]

    agrees(program, HALF)


def growth(lib, w, **options):
    return lib.scan(lambda h, _: (h + w * (1 + h**0.5), None), ZERO, 6, **options)[0]


@pytest.mark.quick_cases("eager-False")
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_an_infinite_slope_at_a_constant_start(mode, reverse):
    agrees(lambda lib, w: growth(lib, w, reverse=reverse), HALF, mode=mode, order=2)


def test_a_constant_start_in_forward_mode_and_to_third_order():
    assert_close(tangent(lambda w: growth(loopgrad, w), HALF), gradient(lambda w: growth(Plain, w), HALF))
    agrees(growth, HALF, order=3)


def test_a_real_nan_stays():
    def last(w):
        return loopgrad.scan(lambda h, x: (h + (w * x) ** 0.5, h), ZERO, SQUARES)[0]

    assert np.isnan(gradient(last, HALF))


@pytest.mark.parametrize("steps", [1, 2, 3])
def test_an_input_that_needs_more_steps_to_reach_the_result(steps):
    def program(lib, a, b, c, w):
        return lib.scan(lambda h, _: ((tf.sin(h[1]), h[2], w * h[2]), None), (a, b, c), steps)[0][0]

    agrees(program, *tf.unstack(normal(4)))


def test_a_gradient_function_that_has_a_custom_gradient_is_not_taken_for_linear():
    @tf.custom_gradient
    def doubled_later(g):
        return g, lambda upstream: 2 * upstream

    @tf.custom_gradient
    def sine(x):
        return tf.sin(x), lambda g: doubled_later(g * tf.cos(x))

    def program(lib, x):
        return lib.scan(lambda h, _: (sine(h), None), x, 3)[0]

    agrees(program, HALF)
    with pytest.raises(loopgrad.LoopgradError, match="may not be linear"):
        agrees(program, HALF, order=2)


def _while(lib, row):
    return lib.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.sin(h) + row(i)), (0, ZERO))[1]


GATHERING = {
    "reduce_loop": lambda lib, row: lib.reduce_loop(row, 2),
    "scan": lambda lib, row: lib.scan(lambda h, i: (tf.sin(h) + row(i), None), ZERO, 2)[0],
    "while_loop": _while,
    "convert": lambda lib, row: (tf.function if lib is Plain else lib.convert)(lambda: _while(tf, row))(),
    "recompute": lambda lib, row: lib.recompute(lambda: row(0) * row(1))(),
    "nested": lambda lib, row: lib.reduce_loop(lambda i: lib.reduce_loop(lambda j: row(i * j), 2), 2),
}


@pytest.mark.quick_cases("scan-function")
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)], ids=MAIN_MODES)
@pytest.mark.parametrize("loop", GATHERING)
def test_an_optimizer_leaves_the_rows_that_were_not_gathered(loop, wrap):
    def slopes(lib, table):
        with tf.GradientTape() as tape:
            # The first row's gradient is zero, and yet it has one.
            loss = GATHERING[loop](lib, lambda i: tf.reduce_sum(tf.gather(table, i)) * tf.cast(i, tf.float64))
        return tape.gradient(loss, table)

    table = tf.Variable(normal(4, 2))
    with forced(AS_IF_LARGE):
        found = wrap(lambda: slopes(loopgrad, table))()
    assert isinstance(found, tf.IndexedSlices) and set(found.indices.numpy()) == {0, 1}
    assert_close(*map(tf.convert_to_tensor, (found, slopes(Plain, table))))


@pytest.mark.quick_cases("True-while_loop")
@pytest.mark.parametrize("loop", ["scan", "while_loop"])
@pytest.mark.parametrize("is_also_whole", [False, True])
def test_rows_of_a_small_tensor(loop, is_also_whole):
    def loss(lib, table):
        whole = (lambda: tf.reduce_sum(table)) if is_also_whole else (lambda: 0)
        return GATHERING[loop](lib, lambda i: tf.gather(table, i) + whole())

    found, expected = (gradient(lambda t, lib=lib: loss(lib, t), normal(4)) for lib in (loopgrad, Plain))
    assert is_also_whole != isinstance(found, tf.IndexedSlices)
    assert_close(*map(tf.convert_to_tensor, (found, expected)))


@pytest.mark.quick_cases("False")
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_linear_custom_gradient_beside_gathered_rows_or_an_inner_loop(is_nested):
    @tf.custom_gradient
    def straight(x):
        return tf.identity(x), lambda upstream: upstream

    def program(lib, w):
        def step(h, _):
            return straight(h * tf.gather(w, [0, 0])), None

        return lib.scan((lambda h, _: lib.scan(step, h, 2)) if is_nested else step, w, 2)[0]

    agrees(program, normal(2), order=2)


@pytest.mark.slow
@pytest.mark.parametrize("loop", ["reduce_loop", "scan"])
def test_rows_stay_sparse_in_a_saved_model(loop, tmp_path):
    def loss(lib):
        return GATHERING[loop](lib, lambda i: tf.reduce_sum(tf.gather(module.table, i) ** 2))

    def slopes(function, table):
        with tf.GradientTape() as tape:
            value = function()
        return tape.gradient(value, table)

    module = tf.Module()
    module.table, module.loss = (
        tf.Variable(normal(4, 2)),
        tf.function(lambda: loss(loopgrad), input_signature=[]),
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    found, expected = slopes(loaded.loss, loaded.table), slopes(lambda: loss(Plain), module.table)
    assert isinstance(found, tf.IndexedSlices) and set(found.indices.numpy()) == {0, 1}
    assert_close(*map(tf.convert_to_tensor, (found, expected)))
