"""Derivatives of derivatives, Jacobians and forward mode. The conformance suite has order 2 in each mode."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from harness import Plain, agrees, assert_close, normal, reachable_ops, taped
from programs import ARGUMENTS, defun, map_loop, recompute, reduce_loop, scalar_sum, scan, while_loop

import loopgrad

LOOPS = [scalar_sum, map_loop, scan, while_loop, recompute]


def flat(program, lib):
    """The program as a function of `w` with one vector as its result."""

    def run(w, x=ARGUMENTS[0]):
        leaves = [y for y in tf.nest.flatten(program(lib, x, w)) if y.dtype.is_floating]
        return tf.concat([tf.reshape(y, [-1])[:3] for y in leaves], 0)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_three_derivatives_of_a_fourth_power(wrap):
    def derivatives(x):
        with tf.GradientTape() as third:
            third.watch(x)
            with tf.GradientTape() as second:
                second.watch(x)
                with tf.GradientTape() as first:
                    first.watch(x)
                    y, _ = loopgrad.scan(lambda y, _: (y * x, None), 1.0, 4, checkpoints=2)
                dy = first.gradient(y, x)
            d2y = second.gradient(dy, x)
        return dy, d2y, third.gradient(d2y, x)

    assert [float(d) for d in wrap(derivatives)(tf.constant(2.0))] == [32, 48, 48]


def test_third_order_of_a_sum():
    agrees(scalar_sum, *ARGUMENTS, order=3)


@pytest.mark.slow
def test_gaussian_hessian_stores_nothing_per_point():
    points = normal(1000) * 3 + 1
    sigma = np.std(points)

    @tf.function
    def hessian(theta):
        def body(x):
            return theta[1] + 0.5 * ((x - theta[0]) / tf.exp(theta[1])) ** 2

        return tf.hessians(loopgrad.reduce_loop(body, points, chunk_size=64), theta)[0]

    theta = tf.constant([np.mean(points), np.log(sigma)])
    np.testing.assert_allclose(hessian(theta), np.diag([1000 / sigma**2, 2000]), atol=1e-8)
    assert "TensorListPushBack" not in reachable_ops(hessian.get_concrete_function(theta))


@pytest.mark.quick_cases("recompute-eager")
@pytest.mark.parametrize("place", ["eager", "inside", "around"])
@pytest.mark.parametrize("program", [*LOOPS, reduce_loop, defun])
def test_forward_mode(program, place):
    def jvp(function, w):
        with tf.autodiff.ForwardAccumulator(w, normal(2, 2, seed=5)) as accumulator:
            y = function(w)
        return accumulator.jvp(y)

    function, w = flat(program, loopgrad), ARGUMENTS[1]
    if place == "inside":
        actual = tf.function(lambda w: jvp(function, w))(w)
    else:
        actual = jvp(tf.function(function) if place == "around" else function, w)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(w)
        y = flat(program, Plain)(w)
    jacobian = tape.jacobian(y, w, experimental_use_pfor=False)
    assert_close(actual, tf.tensordot(jacobian, normal(2, 2, seed=5), 2))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize("program", [scalar_sum, scan])
def test_forward_over_forward(program, wrap):
    def curvature(lib, w):
        with tf.autodiff.ForwardAccumulator(w, normal(2, 2, seed=5)) as outer:
            with tf.autodiff.ForwardAccumulator(w, normal(2, 2, seed=6)) as inner:
                # The gradient of a power has a comparison, which nested accumulators cannot follow.
                y = lib.reduce_loop(lambda _: w**3, 2) * tf.reduce_sum(flat(program, lib)(w))
            slope = inner.jvp(y)
        return outer.jvp(slope)

    assert_close(wrap(lambda w: curvature(loopgrad, w))(ARGUMENTS[1]), curvature(Plain, ARGUMENTS[1]))


@pytest.mark.slow
def test_reverse_over_forward():
    x = tf.constant(2.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with tf.autodiff.ForwardAccumulator(x, tf.constant(1.0)) as accumulator:
            y = loopgrad.scan(lambda y, _: (y * x, None), 1.0, 4)[0] + loopgrad.reduce_loop(lambda _: x**3, 2)
    slope = accumulator.jvp(y)
    assert (float(slope), float(tape.gradient(slope, x))) == (56, 72)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize("program", [scalar_sum, scan])
def test_forward_over_reverse(program, wrap):
    w, direction = tf.Variable(ARGUMENTS[1]), normal(2, 2, seed=5)

    def gradient(lib):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(flat(program, lib)(w) ** 2)
        return tape.gradient(loss, w)

    def product():
        with tf.autodiff.ForwardAccumulator(w, direction) as accumulator:
            found = gradient(loopgrad)
        return accumulator.jvp(found)

    with tf.GradientTape() as tape:
        expected = gradient(Plain)
    assert_close(wrap(product)(), tape.gradient(expected, w, direction))


@pytest.mark.quick_cases("scan-<lambda>-False")
@pytest.mark.parametrize(("wrap", "pfor"), [(lambda f: f, True), (lambda f: f, False), (tf.function, True)])
@pytest.mark.parametrize("program", LOOPS)
def test_jacobian(program, wrap, pfor):
    def jacobian(lib, w, pfor):
        with tf.GradientTape(persistent=not pfor) as tape:
            tape.watch(w)
            y = flat(program, lib)(w)
        return tape.jacobian(y, w, experimental_use_pfor=pfor)

    w = ARGUMENTS[1]
    assert_close(wrap(lambda w: jacobian(loopgrad, w, pfor))(w), jacobian(Plain, w, False))


@pytest.mark.quick_cases("False")
@pytest.mark.parametrize("pfor", [True, False])
def test_batch_jacobian(pfor):
    x, w = ARGUMENTS

    def jacobian(lib):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y, _ = lib.scan(lambda h, _: (tf.tanh(h @ w), None), x, 6)
        return tape.batch_jacobian(y, x, experimental_use_pfor=pfor)

    assert_close(jacobian(loopgrad), jacobian(Plain))


@pytest.mark.quick_cases("map_loop")
@pytest.mark.parametrize("program", LOOPS)
def test_per_example_gradients(program):
    examples, w = normal(3, 7, 2), ARGUMENTS[1]

    def gradient(lib, x):
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = tf.reduce_sum(flat(program, lib)(w, x) ** 2)
        return tape.gradient(loss, w)

    actual = tf.vectorized_map(lambda x: gradient(loopgrad, x), examples)
    assert_close(actual, tf.stack([gradient(Plain, x) for x in examples]))


@pytest.mark.quick_cases("random_normal-auto")
@pytest.mark.parametrize("jit_compile", ["auto", True])
@pytest.mark.parametrize("draw", [tf.random.normal, tf.random.truncated_normal])
def test_a_jacobian_sees_the_forward_draws(draw, jit_compile):
    @tf.function
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = loopgrad.map_loop(lambda v: v * draw([]), x, jit_compile=jit_compile)
        return y, tape.jacobian(y, x)

    y, jacobian = run(tf.ones([4]))
    np.testing.assert_allclose(jacobian, np.diag(y), atol=1e-5)


def test_a_jacobian_around_a_compiled_function_sees_its_draws():
    x = tf.ones([4])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(lambda x: loopgrad.map_loop(lambda v: v * tf.random.normal([]), x), jit_compile=True)(
            x
        )
    np.testing.assert_allclose(tape.jacobian(y, x), np.diag(y), atol=1e-5)


def test_a_tape_outside_vectorized_map_raises():
    x = normal(3, 4)
    with tf.GradientTape() as tape:
        tape.watch(x)
        with pytest.raises(LookupError, match="inside the vectorized function"):
            tape.gradient(tf.vectorized_map(lambda row: loopgrad.reduce_loop(tf.sin, row), x), x)


@pytest.mark.quick_cases("False")
@pytest.mark.parametrize("dependent", [False, True])
def test_draws_and_state_at_second_order(dependent):
    x, counter = tf.Variable(2.0), tf.Variable(0.0)

    def term():
        counter.assign_add(1.0)
        return x**3 * counter * tf.random.uniform([])

    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            if dependent:
                y, _ = loopgrad.scan(lambda total, _: (total + term(), None), 0.0, 9, checkpoints=2)
            else:
                y = loopgrad.reduce_loop(lambda _: term(), 9)
        slope = inner.gradient(y, x)
    np.testing.assert_allclose([slope, outer.gradient(slope, x)], [1.5 * y, 1.5 * y], rtol=1e-5)
    assert counter.numpy() == 9


@pytest.mark.slow
def test_second_order_through_slices_control_flow_and_custom_gradients():
    def program(lib, table, w):
        def body(h, i):
            h = tf.cond(i % 2 == 0, lambda: tf.nn.silu(h * w), lambda: tf.sin(h))
            return h + tf.stop_gradient(h) * tf.gather(table, i * 7 % 5)[:2], None

        total = lib.reduce_loop(lambda i: table[:, i] ** 3 * w[0], 3)
        return lib.scan(body, w, 7, checkpoints=3)[0], total

    agrees(program, normal(70, 70), normal(2), order=2)


def test_a_clipped_gradient_in_a_scan_has_no_second_derivative():
    @tf.custom_gradient
    def clipped(x):
        return x, lambda dy: tf.clip_by_value(dy, -0.1, 0.1)

    def program(lib, x):
        return lib.scan(lambda h, _: (clipped(h * x), None), x, 5)[0]

    agrees(program, normal(2))
    with pytest.raises(NotImplementedError, match="linear"):
        taped(lambda x: program(loopgrad, x), order=2)(normal(2))


@pytest.mark.quick_cases("False-2")
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_running_logsumexp_has_higher_derivatives(reverse, order):
    def program(logsumexp, lib, xs):
        return lib.scan(lambda h, x: (tf.sin(logsumexp(h * x)), None), xs[0], xs)[0]

    def by_sums(x):
        return tf.math.log(tf.cumsum(tf.exp(x), reverse=reverse))

    running = functools.partial(tf.math.cumulative_logsumexp, reverse=reverse)
    pairs = (running, loopgrad), (by_sums, Plain)
    assert_close(*(taped(functools.partial(program, *each), order=order)(normal(3, 4)) for each in pairs))


@pytest.mark.parametrize("has_inverse", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_jacobian_of_carries_that_swap(has_inverse):
    w, x = normal(2, 2), normal(1, 2)

    def step(pair, sign=1):
        return pair[1], pair[0] + sign * tf.tanh(pair[1] @ w)

    def jacobian(lib):
        inverse = (lambda pair, _: step(pair[::-1], -1)[::-1]) if has_inverse else None
        with tf.GradientTape() as tape:
            tape.watch(w)
            (y, _), _ = lib.scan(lambda pair, _: (step(pair), None), (x, -x / 2), 5, inverse=inverse)
        return tape.jacobian(y, w)

    assert_close(jacobian(loopgrad), jacobian(Plain))
