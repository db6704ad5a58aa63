"""In a compiled loop each op rounds, overflows and underflows by itself, as TensorFlow's kernels do."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import Plain, agrees, assert_close, gradient, normal

import loopgrad

# Each takes a tensor, and a second operand if it has one. These round correctly, so they must agree exactly.
EXACT = {
    "x+y": lambda x, y: x + y,
    "y-x": lambda x, y: y - x,
    "x*y": lambda x, y: x * y,
    "x/y": lambda x, y: x / y,
    "y/x": lambda x, y: y / x,
}
UNARY = {
    "square": lambda x, _: tf.square(x),
    "x*x": lambda x, _: x * x,
    "reciprocal": lambda x, _: tf.math.reciprocal(x),
    "sqrt": lambda x, _: tf.sqrt(x),
    "rsqrt": lambda x, _: tf.math.rsqrt(x),
    "exp": lambda x, _: tf.exp(x),
    "log": lambda x, _: tf.math.log(x),
    "x**3": lambda x, _: x**3.0,
    "x**-2": lambda x, _: x**-2.0,
    "sigmoid": lambda x, _: tf.sigmoid(x),
}
SIZE = 256


def wide(rng, dtype, *shape):
    """Mostly from 1e-30 to 1e30, or as near the limits in float64. Some are where `exp` overflows."""
    reach = 30 if dtype == np.float32 else 240
    sizes = np.where(rng.random(shape) < 0.7, 10 ** rng.uniform(-reach, reach, shape), 0)
    sizes += (sizes == 0) * rng.uniform(0, 2.7 * reach, shape)
    return (sizes * rng.choice([-1, 1, 1], shape)).astype(dtype)


def expressions(dtype):
    """Yield names, functions of two vectors and a scalar, and whether they must agree exactly."""
    large = 1e25 if dtype == np.float32 else 1e200
    kinds = {"vector": lambda y, s: y, "scalar": lambda y, s: s, "constant": lambda y, s: 49 * large}
    steps = {
        f"{name} {kind}": (lambda x, y, s, op=op, take=take: op(x, take(y, s)), True)
        for (name, op), (kind, take) in itertools.product(EXACT.items(), kinds.items())
    }
    steps |= {name: (lambda x, y, s, op=op: op(x, None), False) for name, op in UNARY.items()}
    for (a, (first, is_exact)), (b, (second, is_also)) in itertools.product(steps.items(), repeat=2):
        if is_exact or not b.startswith(("x+y", "y-x")):  # A difference magnifies any rounding.
            yield (
                f"{a}, then {b}",
                lambda x, y, s, f=first, g=second: g(f(x, y, s), y, s),
                is_exact and is_also,
            )
    for (a, (each, is_exact)), b in itertools.product(steps.items(), ["x*y", "x/y", "y-x"]):
        if is_exact or b != "y-x":
            yield f"{b} of two {a}", lambda x, y, s, f=each, g=EXACT[b]: g(f(x, y, s), f(y, x, s)), is_exact


def differs(got, want, is_exact, is_logarithm):
    least = 1e-6 if is_logarithm else np.finfo(want.dtype).tiny
    with np.errstate(all="ignore"):
        # A large exponent magnifies the rounding of what it is given.
        close = np.abs(got - want) <= (0 if is_exact else 2e-3 * np.abs(want)) + least
    return ~(np.where(np.isfinite(want), close, got == want) | (np.isnan(got) & np.isnan(want)))


@pytest.mark.quick_cases("float32-11")
@pytest.mark.parametrize(("dtype", "stride"), [(np.float32, 11), (np.float32, 1), (np.float64, 1)])
def test_each_pair_of_ops(dtype, stride):
    cases, rng = list(expressions(dtype))[::stride], np.random.default_rng(0)
    x, y, s = (tf.constant(wide(rng, dtype, 2, len(cases), *shape)) for shape in ([SIZE], [SIZE], []))

    def body(rows):
        # Each has inputs of its own, since XLA leaves alone much that is used twice.
        operands = zip(*map(tf.unstack, rows))
        return [function(*given) for (_, function, _), given in zip(cases, operands)]

    found = loopgrad.map_loop(tf.autograph.experimental.do_not_convert(body), (x, y, s), jit_compile=True)
    wrong = []
    for (name, _, is_exact), got, want in zip(cases, found, Plain.map_loop(body, (x, y, s))):
        if (places := differs(got.numpy(), want.numpy(), is_exact, name.endswith("log"))).any():
            wrong.append(f"{name}: {got[places][:3]}, not {want[places][:3]}")
    assert not wrong, "\n".join(wrong)


def compiled(fn, *args):
    """Call `fn` in a function, once it is certain that "auto" compiles its loop."""
    assert [loop.compiled for loop in loopgrad.explain(fn, *args).loops] == [True]
    return tf.function(fn)(*args)


@pytest.mark.parametrize("factor", [2, 4])
def test_a_doubling_overflows_by_itself(factor):
    def body(row):
        x, y = row
        return [factor * x - y, x * factor * y, factor * (x * y) - y, factor * (x + 1) - y, factor * x / y]

    x = tf.constant([[3e38, 1e38, 1 / 3, -0.0, 1e-37]] * 2)
    y = tf.constant([[3e38, 0.25, 0.7, 0.0, 1e-3]] * 2)
    found = compiled(lambda *over: loopgrad.map_loop(body, over), x, y)
    np.testing.assert_array_equal(found, Plain.map_loop(body, (x, y)))


def test_a_difference_of_equal_products_is_zero():
    a = normal(3, 64, dtype=np.float32)
    roots = compiled(
        lambda a, b: loopgrad.map_loop(lambda r: tf.sqrt(r[0] * r[0] - r[1] * r[1]), (a, b)), a, a + 0
    )
    assert not np.any(roots)


@pytest.mark.quick_cases("xdivy")
@pytest.mark.parametrize("divide", [tf.math.divide_no_nan, tf.math.xdivy, tf.divide])
def test_a_division_by_one_number(divide):
    x, divisors = tf.constant([[np.nan, 0, 49, np.inf]] * 4), tf.constant([0, 49, np.inf, np.nan])
    found = compiled(lambda *over: loopgrad.map_loop(lambda pair: divide(*pair), over), x, divisors)
    np.testing.assert_array_equal(found, divide(x, divisors[:, None]))


def test_a_hidden_markov_model_that_normalises_by_tiny_sums():
    def likelihood(lib, emissions):
        def step(chances, row):
            joint = tf.roll(chances, 1, 0) * tf.exp(row - 50)
            return joint / tf.reduce_sum(joint), tf.math.log(tf.reduce_sum(joint))

        return tf.reduce_sum(lib.scan(step, tf.constant([0.2, 0.3, 0.5]), emissions)[1])

    x = normal(6, 3, dtype=np.float32)
    found = compiled(lambda x: gradient(lambda x: likelihood(loopgrad, x), x), x)
    assert_close(found, gradient(lambda x: likelihood(Plain, x), x), 1e-4)


def test_a_logsumexp_of_huge_products():
    def slope(w, xs):
        return gradient(lambda w: loopgrad.reduce_loop(lambda x: -w * x * x, xs, reduction="logsumexp"), w)

    assert_close(compiled(slope, tf.constant(0.7), tf.constant([10000.3, 2e4, 3e4])), -(10000.3**2), 1e-6)


@pytest.mark.parametrize("product", ["stencil", "small product"])
def test_the_maximum_of_a_product_that_is_written_entry_by_entry(product):
    def program(lib, images, kernel):
        def body(image):
            if product == "stencil":
                return tf.reduce_max(
                    tf.nn.conv2d(image[None, :, :, None], kernel[:, :, None, None], 1, "SAME")
                )
            return tf.reduce_max(image[:, :2] @ kernel)

        return lib.map_loop(body, images)

    agrees(
        program,
        *(normal(*s, dtype=np.float32) for s in ([30, 9, 9], [2, 1])),
        mode="function",
        tolerance=1e-4,
    )


@pytest.mark.quick_cases("max")
@pytest.mark.parametrize("extreme", ["max", "pool"])
def test_a_kept_extreme_is_not_compared_with_what_is_made_again(extreme):
    def program(lib, xs, a, b):
        def body(x):
            y = tf.exp(x * a) * b - x * x
            if extreme == "max":
                return lib.keep(tf.reduce_max(y))
            return lib.keep(tf.nn.max_pool2d(tf.reshape(y, [1, 4, 4, 1]), 2, 2, "VALID"))

        return lib.map_loop(body, xs)

    arguments = (normal(*shape, seed=i, dtype=np.float32) for i, shape in enumerate([[20, 16], [16], [16]]))
    with forced(AS_IF_LARGE):
        agrees(program, *arguments, mode="function", tolerance=1e-4)
