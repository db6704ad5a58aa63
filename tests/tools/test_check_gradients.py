"""check_gradients passes right gradients, fails wrong ones, and says when it cannot tell."""

import collections
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from loopgrad._base.errors import GradientCheckError, LoopgradError
from loopgrad._tools.checking.check import check_gradients


def values(shape=(5,), dtype=tf.float64, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=shape) + (1j * rng.normal(size=shape) if dtype.is_complex else 0)
    return tf.cast(x, dtype)


def scale_gradient(x, factor):
    """The identity, with its gradient multiplied by `factor`."""
    return tf.custom_gradient(lambda x: (tf.identity(x), lambda g: g * factor))(x)


def verdicts(report):
    return {(check.name, check.order): check.verdict for check in report.checks}


@pytest.mark.parametrize(
    ("dtype", "error"),
    [
        (tf.float64, 1e-5),
        (tf.complex128, 1e-5),
        (tf.float32, 0.02),
        (tf.complex64, 0.02),
        (tf.float16, 0.2),
        (tf.bfloat16, 1.0),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_tolerance_suits_the_dtype(dtype, error, seed):
    x = values((4, 3), dtype, seed)
    assert verdicts(check_gradients(lambda x: tf.sin(x) * x, x)) == {("x", 1): "ok"}
    # Half precision cannot always tell a wrong gradient from a kink, but must not pass it.
    with pytest.raises(LoopgradError if dtype.size == 2 else GradientCheckError, match="gradient for `x`"):
        check_gradients(lambda x: scale_gradient(tf.sin(x) * x, 1 + error), x)


def test_error_names_the_argument_and_both_values():
    with pytest.raises(AssertionError) as caught:
        check_gradients(lambda a, b: a + scale_gradient(b, 2.0), values(), values())
    words = str(caught.value).split("\n")[0].split()
    assert words[4] == "`b`"
    assert float(words[6]) == pytest.approx(2 * float(words[words.index("give") + 1][:-1]))
    assert isinstance(caught.value, LoopgradError)


def test_report_shows_the_numbers_and_the_integers():
    def take(table, ids, axis):
        return tf.gather(table, ids, axis=axis)

    report = check_gradients(take, values((6, 2)), np.array([3, 3, 1], np.int32), 0)
    (check,) = report.checks
    assert check.gradient == pytest.approx(check.finite_difference) and check.gradient
    for shown in (str(report), report._repr_html_()):
        assert f"{check.gradient:.8g}" in shown and f"{check.finite_difference:.8g}" in shown
        assert "`ids` is int32, so it has no gradient" in shown
        assert "`axis` is a Python int, so it has no gradient" in shown


@pytest.mark.parametrize(
    "fn",
    [
        tf.abs,
        tf.math.conj,
        tf.signal.fft,
        lambda z: tf.complex(tf.math.imag(z), tf.math.real(z) ** 2),
    ],
)
def test_complex_functions_need_not_be_holomorphic(fn):
    assert set(verdicts(check_gradients(fn, values((4,), tf.complex128), order=2)).values()) == {"ok"}


def test_missing_conjugate_fails():
    square = tf.custom_gradient(lambda z: (z * z, lambda g: 2 * z * g))
    with pytest.raises(GradientCheckError):
        check_gradients(square, values(dtype=tf.complex128))


def test_gradient_that_is_right_only_for_ones_fails():
    reverse = tf.custom_gradient(lambda x: (x[::-1], lambda g: g))
    with pytest.raises(GradientCheckError):
        check_gradients(reverse, values())


def test_one_wrong_element_in_ten_thousand_fails():
    factor = np.ones(10_000)
    factor[1234] = 1.1
    with pytest.raises(GradientCheckError):
        check_gradients(lambda x: scale_gradient(x, factor), values((10_000,)))


def test_nests_are_named_by_path():
    Pair = collections.namedtuple("Pair", "left right")

    def fn(state, rate):
        y = state["w"][0] * state["p"].left + state["p"].right * rate
        return {"y": y, "again": y, "count": tf.size(y), "none": None}

    state = {"w": [values()], "p": Pair(values(seed=1), np.ones(5)), "tag": "text"}
    report = check_gradients(fn, state, 0.5)
    assert [c.name for c in report.checks] == ["state['p'].left", "state['p'].right", "state['w'][0]", "rate"]
    assert report.notes == ["`state['tag']` is a str, which is passed through unchecked."]


def test_tensor_given_twice_is_two_inputs():
    swapped = tf.custom_gradient(lambda a, b: (a - b, lambda g: (-g, g)))
    x = values()
    assert len(check_gradients(tf.subtract, x, x).checks) == 2
    with pytest.raises(GradientCheckError):
        check_gradients(swapped, x, x)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(
    "fn",
    [
        tf.stop_gradient,
        lambda x: np.sin(x.numpy()),
        lambda x: 100 + tf.stop_gradient(x),
        lambda x: 1e-12 * tf.stop_gradient(x),
        lambda x: tf.stop_gradient(tf.exp(-((300 * (x - 1.001)) ** 2))),  # Flat at both ends of a long step.
    ],
)
def test_false_none_fails(fn, dtype):
    with pytest.raises(GradientCheckError, match="`x` is None"):
        check_gradients(lambda x: fn(x), tf.ones([3], dtype))


def test_false_zero_and_nan_fail():
    with pytest.raises(GradientCheckError, match=r"`x` is -?0 "):
        check_gradients(lambda x: scale_gradient(x, 0.0), values(dtype=tf.float32))
    with pytest.raises(GradientCheckError, match="`x` is nan"):
        check_gradients(lambda x: scale_gradient(x, [1.0, np.nan]), tf.constant([-1.0, 4.0]))


def test_gradient_of_the_wrong_shape_fails():
    add = tf.custom_gradient(lambda x, b: (x + b, lambda g: (g, g)))
    with pytest.raises(GradientCheckError, match=r"`b` has shape \(2, 3\)"):
        check_gradients(lambda x, b: add(x, b), values((2, 3)), values((3,)))


def test_true_none_passes():
    report = check_gradients(lambda x, unused: x * x, values(), values())
    assert (report.checks[1].gradient, report.checks[1].verdict) == (None, "ok")


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (tf.math.log, [1e-6, 3e-6]),
        (tf.exp, [1e-9, -1e-9]),
        (tf.sin, [1000.0, 1001.0]),
        (tf.square, [1e8, 3e8]),
        (tf.sin, [0.0, 0.0]),
        (tf.nn.relu, [1e-3, -1e-3, 2.0]),
        (tf.reduce_logsumexp, [-np.inf, 1.0, 2.0]),
        (lambda x: tf.debugging.check_numerics(tf.sqrt(x), "sqrt"), [1e-3, 1.0]),
    ],
)
def test_awkward_scales(fn, x, dtype):
    x = tf.constant(x, dtype)
    assert check_gradients(fn, x).checks[0].verdict == "ok"
    with pytest.raises(GradientCheckError):
        check_gradients(lambda x: scale_gradient(fn(x), 1.5), x)


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_true_zeros_pass(dtype):
    for fn, x in [
        (lambda x: tf.reduce_sum(tf.nn.softmax(x)), values(dtype=dtype)),
        (lambda x: x**3, tf.zeros([3], dtype)),
        (tf.sin, tf.zeros([0, 3], dtype)),
    ]:
        assert check_gradients(fn, x).checks[0].verdict in ("ok", "zero within noise")


def test_noise_is_not_taken_for_agreement():
    x = values(dtype=tf.float32)
    with pytest.raises(ValueError, match=r"too noisy.*`x`.*float64"):
        check_gradients(lambda x: 1e6 + scale_gradient(x, 1.5), x)
    with pytest.warns(RuntimeWarning, match="too noisy.*`x`"):
        check_gradients(lambda x, y: 1e6 + x + 1e6 * y, x, x)


def test_tolerances_can_be_set():
    def fn(x):
        return scale_gradient(x, 1.001)

    assert check_gradients(fn, values(), rtol=1e-2).checks[0].verdict == "ok"
    assert check_gradients(fn, values(), atol=0.1).checks[0].verdict == "ok"
    with pytest.raises(GradientCheckError):
        check_gradients(fn, values(), rtol=1e-5, atol=1e-6)
    with pytest.raises(GradientCheckError):
        check_gradients(tf.sin, values(dtype=tf.float32), rtol=1e-12, atol=0)


def test_higher_orders():
    report = check_gradients(lambda x: x * x * x * x, values(), order=3)
    assert [verdicts(report)["x", order] for order in (1, 2, 3)] == ["ok"] * 3


@pytest.mark.parametrize(
    ("backward", "blamed"),
    [
        (lambda x, g: g * tf.stop_gradient(tf.cos(x)), "x"),
        (lambda x, g: tf.stop_gradient(g) * tf.cos(x), "cotangent 0 of order 1"),
    ],
)
def test_gradient_that_is_wrong_only_at_second_order(backward, blamed):
    sin = tf.custom_gradient(lambda x: (tf.sin(x), lambda g: backward(x, g)))
    check_gradients(sin, values())
    with pytest.raises(GradientCheckError, match=f"order-2 gradient for `{blamed}`"):
        check_gradients(lambda x: sin(x), values(), order=2)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function, tf.function(jit_compile=True)])
def test_variables_as_arguments_and_closed_over(wrap):
    given = tf.Variable(values(), trainable=False)
    closed = tf.Variable(values(seed=1), name="closed")
    report = check_gradients(wrap(lambda v: tf.sin(v * closed)), given, order=2)
    assert [verdicts(report)[name, 2] for name in ("v", "variable closed")] == ["ok", "ok"]
    np.testing.assert_array_equal(given, values())
    np.testing.assert_array_equal(closed, values(seed=1))


def test_wrt_picks_positions_and_variables():
    w = tf.Variable(values(), name="w")

    def fn(a, b):
        return a * tf.stop_gradient(b) * w

    assert list(verdicts(check_gradients(fn, values(), values(), wrt=0))) == [("a", 1)]
    assert [c.name for c in check_gradients(fn, values(), values(), wrt=[w, -2]).checks] == [
        "a",
        "variable w",
    ]
    with pytest.raises(GradientCheckError, match="`b`"):
        check_gradients(fn, values(), values(), wrt=1)


@pytest.mark.quick_cases("1")
@pytest.mark.parametrize("seed", range(2))
def test_unbuilt_keras_model_in_float32(seed):
    def dense(units, **kwargs):
        return keras.layers.Dense(units, kernel_initializer=keras.initializers.HeNormal(seed), **kwargs)

    # The normalization cancels the first bias, whose gradient is then rounding noise.
    layers = [dense(8, name="first"), keras.layers.BatchNormalization(), keras.layers.ReLU(), dense(2)]
    model = keras.Sequential(layers, name="net")

    def loss(x):
        return tf.reduce_mean(model(x, training=True) ** 2)

    x = values((16, 4), tf.float32, seed)
    found = [check.verdict for check in check_gradients(loss, x).checks]
    assert sorted(found) == ["ok"] * 6 + ["zero within noise"]
    kernel = layers[0].kernel
    assert list(verdicts(check_gradients(loss, x, wrt=kernel))) == [(f"variable {kernel.path}", 1)]
    assert list(verdicts(check_gradients(lambda k: loss(x), kernel, wrt=0))) == [("k", 1)]


@pytest.mark.quick_cases("1")
@pytest.mark.parametrize("seed", range(5))
def test_thousands_of_kinks_in_float32(seed):
    x, a, b = (values(shape, tf.float32, seed) for shape in [(64, 32), (32, 128), (128, 10)])

    def loss(x, a, b):
        return tf.reduce_mean(tf.reduce_logsumexp(tf.nn.relu(x @ a / 6) @ b / 11, 1))

    assert check_gradients(loss, x, a, b).checks[2].verdict == "ok"
    with pytest.raises(GradientCheckError):
        check_gradients(lambda *args: scale_gradient(loss(*args), 1.1), x, a, b)


def test_variables_are_restored_when_fn_raises():
    w = tf.Variable(values())

    def fn():
        if np.any(w.numpy() != values().numpy()):
            raise KeyError("perturbed")
        return w * w

    with pytest.raises(KeyError):
        check_gradients(fn)
    np.testing.assert_array_equal(w, values())


def test_random_and_stateful_functions_are_refused():
    x, counter, w = values(), tf.Variable(0.0, trainable=False, dtype=tf.float64), tf.Variable(values())
    factors = iter([1.0, 1.0] + [1.0, 2.0, 3.0] * 1000)
    for fn in (
        lambda x: x * tf.random.uniform([5], dtype=x.dtype),
        lambda x: x * counter.assign_add(1.0),
        lambda x: x * next(factors),  # Repeats itself at first.
    ):
        with pytest.raises(ValueError, match="random or stateful"):
            check_gradients(fn, x)
    with pytest.raises(ValueError, match="writes to `w`"):
        check_gradients(lambda w: w.assign_add(x) * 1, w)
    np.testing.assert_array_equal(w, values())


def test_repeatable_and_leaves_global_seeds_alone():
    def draws(check):
        keras.utils.set_random_seed(7)
        check()
        return random.random(), np.random.rand(), float(tf.random.uniform([]))

    try:
        assert draws(lambda: check_gradients(tf.sin, values())) == draws(lambda: None)
    finally:
        tf.random.set_seed(None)
    assert check_gradients(tf.sin, values()) == check_gradients(tf.sin, values())


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((3.0,), {}, TypeError, "fn must be a function, but is 3.0"),
        ((tf.sin, 1.0), {"order": 0}, ValueError, "order.*but is 0"),
        ((tf.sin, 1.0), {"order": 1.5}, TypeError, "order.*but is 1.5"),
        ((tf.sin, 1.0), {"rtol": -1}, ValueError, "rtol.*but is -1"),
        ((tf.sin, 1.0), {"atol": "1"}, TypeError, "atol.*but is '1'"),
        ((tf.sin, 1.0), {"wrt": 1}, ValueError, "`wrt` names position 1"),
        ((tf.sin, 1.0), {"wrt": np.ones(2)}, TypeError, "make it an argument"),
        ((tf.abs, np.int32([1, 2])), {}, ValueError, "`x` is int32, so it has no gradient"),
        ((tf.argmax, np.ones(2)), {}, ValueError, "no real or complex tensor"),
        ((tf.math.log, -1.0), {}, ValueError, "NaN or infinity"),
        ((tf.sqrt, 0.0), {}, ValueError, "inside its domain"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message) as caught:
        check_gradients(*args, **options)
    assert isinstance(caught.value, LoopgradError)


def test_refused_while_tracing():
    with pytest.raises(NotImplementedError, match="Call it eagerly"):
        tf.function(lambda x: check_gradients(tf.sin, x), autograph=False)(1.0)
