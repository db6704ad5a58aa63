"""`fixed_point`, against many unrolled iterations and against known answers."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import MAIN_MODES, MODES, Plain, agrees, assert_close, gradient, graph_gradient, normal, tangent

import loopgrad

X, W = normal(4, 3), 0.2 * normal(3, 3)


def layer(lib, x, w, **options):
    return lib.fixed_point(lambda z: tf.tanh(z @ w + x), tf.zeros_like(x), **options)


@pytest.mark.slow
def test_third_order_and_forward_mode():
    agrees(layer, X, W, order=3, tolerance=1e-8)
    expected = tangent(lambda w: layer(Plain, X, w), W)
    assert_close(tangent(lambda w: layer(loopgrad, X, w), W), expected)
    assert_close(tf.function(lambda w: tangent(lambda w: layer(loopgrad, X, w), w))(W), expected)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_a_nest_with_complex_and_integer_leaves(mode):
    def program(lib, x, w):
        def body(z):
            turned = 0.3j * tf.math.conj(z["c"]) + tf.complex(z["r"][0], x[1])
            return {"r": (tf.sin(0.3 * tf.math.real(z["c"]) + w[0]),), "c": turned, "k": tf.argmax(z["r"][0])}

        start = {"r": (x[0],), "c": tf.zeros([3], tf.complex128), "k": tf.constant(0, tf.int64)}
        return lib.fixed_point(body, start)

    agrees(program, X, W, mode=mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_keras_layers(mode):
    dense = keras.layers.Dense(3, "tanh", dtype="float64")
    dense.build([4, 3])

    def program(lib, x):
        return lib.fixed_point(lambda z: 0.3 * dense(z) + x, x)

    agrees(program, X, mode=mode, variables=[weight.value for weight in dense.weights])


@pytest.mark.slow
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_in_a_scan_and_around_one(mode):
    def program(lib, x, w):
        def smoothed(z):
            return lib.scan(lambda h, row: (0.3 * tf.sin(h + row), None), z, w)[0]

        return lib.scan(lambda h, row: (lib.fixed_point(lambda z: smoothed(z) * h + row, h), h), x[0], x)

    agrees(program, X, W, mode=mode)


@pytest.mark.slow
def test_the_first_iterate_gets_no_gradient():
    assert gradient(lambda z: loopgrad.fixed_point(tf.cos, z), X) is None


@pytest.mark.slow
@pytest.mark.parametrize("mode", MAIN_MODES)
@pytest.mark.parametrize("size", [3, 40])
def test_a_solution_that_repels(mode, size):
    a, b = 3 * normal(size, size), normal(size, 1)

    def direct(a, b):
        return tf.linalg.solve(tf.eye(size, dtype=a.dtype) - a, b)

    def implicit(a, b):
        return loopgrad.fixed_point(lambda z: a @ z + b, direct(a, b))

    assert_close(MODES[mode](implicit, (a, b), (), 1), MODES["eager"](direct, (a, b), (), 1), 1e-7)


def transport(lib, cost):
    def body(potentials):
        f = -tf.reduce_logsumexp(potentials[1] - cost, 1, keepdims=True) - np.log(4)
        return f, -tf.reduce_logsumexp(f - cost, 0, keepdims=True) - np.log(3)

    f, g = lib.fixed_point(body, (0 * cost[:, :1], 0 * cost[:1]))
    return tf.exp(f + g - cost)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_sinkhorn_leaves_a_direction_free(mode):
    agrees(transport, X / 2, mode=mode, order=2, tolerance=1e-8)
    single = MODES[mode](lambda x: transport(loopgrad, x), (tf.cast(X / 2, tf.float32),), (), 1)
    assert_close(single, MODES["eager"](lambda x: transport(Plain, x), (X / 2,), (), 1), 1e-4)


@pytest.mark.slow
def test_a_loss_that_sees_the_free_direction_is_an_error():
    def loss(w):
        return tf.reduce_sum(loopgrad.fixed_point(lambda z: z + w - tf.stop_gradient(w), X))

    with pytest.raises(loopgrad.ConvergenceError, match="The gradient of fixed_point"):
        gradient(loss, X)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0, 1e-30, 1e25])
def test_the_size_of_the_cotangent_does_not_matter(scale):
    x, w = tf.cast(X, tf.float32), tf.cast(W, tf.float32)
    found = gradient(lambda w: scale * tf.reduce_sum(layer(loopgrad, x, w)), w)
    expected = gradient(lambda w: tf.reduce_sum(layer(Plain, X, w)), W)
    np.testing.assert_allclose(found, scale * expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_each_iteration_sees_the_same_draws(mode):
    def noisy(x):
        return loopgrad.fixed_point(lambda z: tf.nn.dropout(z, 0.5) / 4 + x, x)

    x = 1 + tf.abs(normal(50))
    value, (found,) = MODES[mode](noisy, (x,), (), 1)
    _, (cotangent,) = MODES["eager"](lambda y: y, (value,), (), 1)
    assert set(np.round(value / x, 9)) == {1, 2}
    assert_close(found, cotangent * value / x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda z: z + 1, "after 20 iterations the residual is 1 "),
        (lambda z: tf.sqrt(z - 5), "after 1 .* nan"),
    ],
)
def test_no_convergence_is_an_error(body, words):
    def call():
        return loopgrad.fixed_point(body, 1.0, maximum_iterations=20, name="solver")

    with pytest.raises(loopgrad.ConvergenceError, match=f"solver has not converged: {words}"):
        call()
    with pytest.raises(tf.errors.InvalidArgumentError, match="solver has not converged"):
        tf.function(call)()
    assert np.isnan(tf.function(call, jit_compile=True)())


def test_tolerances():
    def halved(**options):
        return float(loopgrad.fixed_point(lambda z: z / 2 + 1, tf.constant(0.0, tf.float64), **options))

    assert 1e-4 < 2 - halved(rtol=0, atol=0.1) <= 0.1 and 1e-5 < 2 - halved(rtol=0.01, atol=0) <= 0.02
    assert halved() == pytest.approx(2, 1e-11)
    assert abs(loopgrad.fixed_point(lambda z: z / 2, 1.0)) < 1e-6


@pytest.mark.parametrize(
    ("body", "init", "options", "words"),
    [
        (tf.cos, X, {"rtol": -1}, "rtol"),
        (tf.cos, X, {"atol": "small"}, "atol"),
        (tf.cos, X, {"maximum_iterations": 0}, "maximum_iterations"),
        (tf.cos, (), {}, "init"),
        (lambda z: z + X, X[0], {}, "shape"),
        (lambda z, x: z, X, {}, r"body\(z\)"),
    ],
)
def test_bad_arguments(body, init, options, words):
    with pytest.raises(loopgrad.LoopgradError, match=words):
        loopgrad.fixed_point(body, init, **options)


def test_a_body_that_writes_a_variable_is_refused():
    calls = tf.Variable(0.0, name="calls")
    with pytest.raises(loopgrad.LoopgradError, match="writes calls"):
        loopgrad.fixed_point(lambda z: z / 2 + 0 * calls.assign_add(1), 1.0)
    assert calls == 0


@pytest.mark.slow
def test_explain():
    (loop,) = loopgrad.explain(lambda x, w: layer(loopgrad, x, w, name="layer"), X, W).loops
    assert loop.name == "layer" and loop.predicted_bytes < 10**5
    assert "none of them stored" in loop.notes[0] and "GMRES" in loop.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_entries_of_very_different_scales(mode):
    def leaves(p):
        a, b = loopgrad.fixed_point(lambda z: (0.9 * z[0] + 1e3 * p[0], 0.5 * z[1] + 1e-3 * p[1]), (0.0, 0.0))
        return tf.stack([a / 1e3, b * 1e3])

    found = MODES[mode](leaves, (tf.ones([2]),), (), 1)
    assert_close(found, MODES["eager"](lambda p: p * [10, 2], (tf.ones([2]),), (), 1), 1e-3)


def clouds(dtype):
    sources, targets = (np.random.default_rng(seed).uniform(size=(n, 2)) for seed, n in enumerate([12, 10]))
    return tf.constant(np.sum((sources[:, None] - targets) ** 2, -1), dtype)


def unrolled(body, z):
    return tf.while_loop(lambda i, _: i < 3000, lambda i, z: (i + 1, body(z)), (0, z))[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "blur", "tolerance"), [(tf.float32, 0.01, 2e-3), (tf.float64, 0.005, 1e-7)]
)
def test_sinkhorn_in_its_scaling_form(dtype, blur, tolerance):
    def loss(solve, cost):
        kernel = tf.exp(-cost / blur)

        def scaled(z):
            u = 1 / 12 / tf.reduce_sum(kernel * z[1], 1, keepdims=True)
            return u, 1 / 10 / tf.reduce_sum(kernel * u, 0, keepdims=True)

        u, v = solve(scaled, (tf.ones_like(cost[:, :1]), tf.ones_like(cost[:1])))
        return tf.reduce_sum(u * kernel * v * cost)

    solve = functools.partial(loopgrad.fixed_point, maximum_iterations=5000)
    expected = graph_gradient(functools.partial(loss, unrolled), clouds(tf.float64))
    found = gradient(functools.partial(loss, solve), clouds(dtype))
    assert np.abs(found.numpy() - expected).max() < tolerance * np.abs(expected).max()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_a_loss_that_is_stationary_in_the_solution(dtype):
    def dual(solve, cost):
        def across(g):
            return -tf.reduce_logsumexp(g - 5 * cost, 1, keepdims=True) + np.log(10)

        g = solve(lambda g: -tf.reduce_logsumexp(across(g) - 5 * cost, 0) + np.log(12), 0 * cost[0])
        return tf.reduce_mean(across(g)) + tf.reduce_mean(g)

    expected = graph_gradient(functools.partial(dual, unrolled), clouds(tf.float64))
    assert_close(gradient(functools.partial(dual, loopgrad.fixed_point), clouds(dtype)), expected, 1e-5)


@pytest.mark.quick_cases("<lambda>2")
@pytest.mark.parametrize("body", [lambda z: z * z + 1, lambda z: 2 * z, lambda z: 2 * z - 9, tf.exp])
def test_an_overflow_is_no_solution(body):
    with pytest.raises(loopgrad.ConvergenceError):
        loopgrad.fixed_point(body, 2.0)


@pytest.mark.slow
def test_masks_in_log_space_and_no_entries():
    assert_close(
        loopgrad.fixed_point(lambda z: z / 2 + [1, -np.inf], tf.zeros([2])), tf.constant([2, -np.inf]), 1e-4
    )
    assert gradient(lambda x: loopgrad.fixed_point(lambda z: z / 2 + x, x), X[:0]).shape == [0, 3]


@pytest.mark.slow
def test_a_second_derivative_in_a_plain_loop_reaches_a_leaf_that_only_the_first_reads():
    def program(lib, x, w):
        return lib.fixed_point(lambda z: (tf.sin(z[1] @ w + x), 0.3 * tf.cos(z[0])), (x, x))[0]

    agrees(program, X, W, mode="in while", order=2)


def _relaxing(z):
    return z - [0.5, 1e-3] * (z - [3.0, 1004.0])


ENTRIES = {
    "beside a huge entry": (lambda z: [0.1, -1e9] + 0.9 * tf.tanh(z), [0.0, 0.0], [0.551436, -1e9]),
    "slowly": (lambda z: z - 1e-3 * (z - 1004), 1000.0, 1004),
    "slowly beside a quick entry": (_relaxing, [0.0, 1000.0], [3, 1004]),
    "far below its start": (lambda z: (z + 1e-20 / z) / 2, 1.0, 1e-10),
    "swinging beside a huge entry": (lambda z: [1.9, 1e9] - [0.9, 0.0] * z, [0.0, 0.0], [1, 1e9]),
}


@pytest.mark.quick_cases("slowly beside a quick entry")
@pytest.mark.parametrize("name", ENTRIES)
def test_each_entry_is_within_the_tolerance(name):
    body, init, expected = ENTRIES[name]
    found = loopgrad.fixed_point(body, tf.constant(init), maximum_iterations=20_000, jit_compile=False)
    # Float32 cannot take a step of a thousandth of less than 0.03.
    np.testing.assert_allclose(found, expected, rtol=4e-5)


@pytest.mark.quick_cases("drifts")
@pytest.mark.parametrize("small", [lambda z: 1 - z, lambda z: z + 1e-3], ids=["swings", "drifts"])
def test_a_small_entry_that_never_settles_is_an_error(small):
    with pytest.raises(loopgrad.ConvergenceError):
        loopgrad.fixed_point(lambda z: tf.stack([small(z[0]), 1e9]), tf.zeros([2]), jit_compile=False)


@pytest.mark.slow
@pytest.mark.parametrize(("weight", "rate"), [(1e-7, 0.9), (1e-20, 0.9), (1e-6, 0.99)])
def test_a_small_entry_of_the_gradient_is_accurate(weight, rate):
    def loss(p):
        z = loopgrad.fixed_point(
            lambda z: (0.5 * z[0] + p[0], rate * z[1] + p[1]), (0.0, 0.0), maximum_iterations=5000
        )
        return z[0] + weight * z[1]

    np.testing.assert_allclose(gradient(loss, tf.ones([2])), [2, weight / (1 - rate)], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("take", [gradient, graph_gradient])
def test_a_solution_that_depends_on_the_first_iterate_is_an_error(take):
    def normalised(z):
        z /= tf.reduce_sum(z, 1, keepdims=True)
        return z / tf.reduce_sum(z, 0, keepdims=True)

    with pytest.raises((loopgrad.ConvergenceError, tf.errors.InvalidArgumentError), match="depends on init"):
        take(lambda a: loopgrad.fixed_point(normalised, tf.exp(a))[0, 0], W)


@pytest.mark.slow
def test_a_leaf_that_the_body_hands_back_gets_its_gradient():
    def solution(a):
        return loopgrad.fixed_point(lambda z: (z[0] / 2 + z[1], z[1]), (0 * a, a))[0]

    assert_close(gradient(solution, X), np.full(X.shape, 2))


@pytest.mark.quick_cases("float32-0.1")
@pytest.mark.parametrize("coupling", [0.1, 0.4])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_gradient_that_decays_along_a_chain(dtype, coupling):
    def first(sources):
        def body(z):
            padded = tf.pad(z, [[1, 1]])
            return coupling * (padded[2:] + padded[:-2]) + sources

        return loopgrad.fixed_point(body, tf.zeros_like(sources), jit_compile=False)[0]

    expected = np.linalg.inv(np.eye(60) - coupling * (np.eye(60, k=1) + np.eye(60, k=-1)))[0]
    np.testing.assert_allclose(gradient(first, tf.ones([60], dtype)), expected, rtol=1e-3, atol=1e-25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("small", "weight"), [(lambda z: 0.998 * tf.roll(z, 1, 0), 1e-14), (lambda z: z, 1e-6)]
)
def test_a_small_part_of_the_gradient_that_is_not_solved_is_an_error(small, weight):
    def loss(b):
        def body(z):
            return 0.5 * z[0] + b[0], small(z[1]) + b

        first, second = loopgrad.fixed_point(
            body, (0.0, tf.zeros([3000])), maximum_iterations=200, jit_compile=False
        )
        return first + weight * second[0]

    with pytest.raises(loopgrad.ConvergenceError, match="The gradient"):
        gradient(loss, tf.zeros([3000]))


@pytest.mark.slow
def test_scalings_that_span_many_orders_of_magnitude():
    points = np.random.default_rng(9).uniform(size=(22, 2))
    cost = tf.constant(np.sum((points[:12, None] - points[12:]) ** 2, -1) / 0.003)

    def scaling(cost):
        kernel = tf.exp(-cost)

        def body(z):
            u = 1 / 12 / tf.reduce_sum(kernel * z[1], 1, keepdims=True)
            return u, 1 / 10 / tf.reduce_sum(kernel * u, 0, keepdims=True)

        start = tf.ones_like(cost[:, :1]), tf.ones_like(cost[:1])
        u, v = loopgrad.fixed_point(body, start, maximum_iterations=5000, jit_compile=False)
        return u * kernel * v * cost

    def in_logarithms(cost):
        def across(g):
            return -tf.reduce_logsumexp(g - cost, 1, keepdims=True) - np.log(12)

        g = unrolled(lambda g: -tf.reduce_logsumexp(across(g) - cost, 0) - np.log(10), 0 * cost[0])
        return tf.exp(across(g) + g - cost) * cost

    assert_close(gradient(scaling, cost), graph_gradient(in_logarithms, cost), 1e-7)


def test_making_sure_of_the_error_may_take_more_than_maximum_iterations():
    root = loopgrad.fixed_point(
        lambda z: (z + 2 / z) / 2, 1.0, rtol=1e-3, maximum_iterations=4, jit_compile=False
    )
    assert root.numpy() == pytest.approx(2**0.5, 1e-6)
