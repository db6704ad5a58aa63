"""With a seed set, a loop draws the numbers of the plain loop in a `tf.function`, call after call."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import assert_close, normal, taped

import loopgrad

XS = normal(5, 3)
# Steps that overlap draw in any order, so the plain loop itself repeats only if it takes one at a time.
scan, foldl, foldr, map_fn, while_loop = (
    functools.partial(loop, parallel_iterations=1)
    for loop in (tf.scan, tf.foldl, tf.foldr, tf.map_fn, tf.while_loop)
)


@pytest.fixture(autouse=True)
def as_if_large():
    with forced(AS_IF_LARGE):
        yield
    tf.random.set_seed(None)


def calls(fn, arguments=(XS, XS), seed=3):
    """Values and gradients of calls in a row, and of one more once the seed has been set again."""
    tf.random.set_seed(seed)
    found = [fn(argument) for argument in arguments]
    tf.random.set_seed(seed)
    return [*found, fn(arguments[0])]


def noise():
    wide = tf.random.normal([3], dtype=tf.float64) + tf.random.uniform([3], seed=7, dtype=tf.float64)
    whole = tf.random.uniform([3], 0, 9, tf.int32)
    return wide + tf.cast(whole, tf.float64) + tf.cast(tf.nn.dropout(tf.ones([3]), 0.5), tf.float64)


def step(h, x):
    return tf.sin(h * noise() + x)


def scanned(xs, **options):
    return scan(step, xs, tf.zeros([3], xs.dtype), **options) * tf.random.normal([], dtype=xs.dtype)


def nested(xs):
    return map_fn(lambda x: foldl(step, XS[:2] * x, x) * noise(), xs)


def in_a_function(xs):
    called = tf.function(lambda: tf.random.truncated_normal([3], dtype=xs.dtype))
    return foldr(lambda h, x: tf.sin(h * called() + x) * noise(), xs)


@pytest.mark.quick_cases("scanned-3")
@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize("program", [scanned, nested, in_a_function])
def test_convert_draws_the_plain_numbers(program, seed):
    converted = loopgrad.convert(taped(program), strict=True)
    assert_close(calls(converted, seed=seed), calls(tf.function(taped(program)), seed=seed))


@pytest.mark.slow
def test_with_the_tape_outside_and_lengths_that_change():
    def run(wrap):
        function = wrap(tf.function(scanned, input_signature=[tf.TensorSpec([None, 3], XS.dtype)]))
        return calls(taped(function), [XS, XS[:2], XS[:0], XS])

    assert_close(run(lambda f: loopgrad.convert(f, strict=True)), run(lambda f: f))


def test_an_ops_own_seed_is_enough():
    def program(xs):
        return map_fn(lambda x: x * tf.random.normal([3], dtype=x.dtype, seed=5), xs)

    converted = loopgrad.convert(taped(program), strict=True)
    assert_close(calls(converted, seed=None), calls(tf.function(taped(program)), seed=None))


def counted_loop(loop, xs):
    return loop(lambda i, _: i < 5, lambda i, h: (i + 1, step(h, xs[i])), (0, xs[0]))[1]


def explicit_scan(xs, **options):
    ys = loopgrad.scan(lambda h, x: (step(h, x),) * 2, xs[0], xs, **options)[1]
    return ys[0]


EXPLICIT = {
    "map_loop": (
        lambda xs: loopgrad.map_loop(lambda x: x * noise(), xs),
        lambda xs: map_fn(lambda x: x * noise(), xs),
    ),
    "reverse scan": (
        lambda xs: explicit_scan(xs, reverse=True, checkpoints=2),
        lambda xs: foldr(step, xs, xs[0]),
    ),
    "while_loop": (lambda xs: counted_loop(loopgrad.while_loop, xs), lambda xs: counted_loop(while_loop, xs)),
}


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("name", EXPLICIT)
def test_the_loop_functions_draw_the_plain_numbers(name, wrap):
    ours, plain = EXPLICIT[name]
    assert_close(calls(wrap(taped(ours))), calls(tf.function(taped(plain))))


@pytest.mark.quick_cases("function")
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_recompute_draws_as_the_function_itself_does(wrap):
    def program(recompute):
        def drop(x):
            tf.random.normal([])  # It takes a seed, although nothing uses it.
            return tf.nn.dropout(x, 0.5)

        block = recompute(lambda x: recompute(drop)(x) + drop(x))
        return wrap(taped(lambda x: drop(block(x) + block(2 * x))))

    assert_close(calls(program(loopgrad.recompute)), calls(program(lambda f: f)))


def _stopping(xs):
    return while_loop(lambda h: tf.reduce_sum(h) < 40, lambda h: [h + tf.abs(noise())], [xs[0]])[0]


def _in_a_branch(xs):
    return foldl(lambda h, x: tf.cond(x[0] > 0, lambda: step(h, x), lambda: h), xs)


def _categorical(xs):
    return map_fn(lambda x: x * tf.cast(tf.random.categorical([x], 3)[0], x.dtype), xs)


def _in_a_gradient(xs):
    @tf.custom_gradient
    def noisy(x):
        return tf.identity(x), lambda upstream: upstream + tf.random.normal([3], dtype=x.dtype)

    return foldl(lambda h, x: tf.sin(noisy(h) + x), xs)


def _of_changing_size(xs):
    return map_fn(lambda x: tf.reduce_sum(tf.nn.dropout(tf.boolean_mask(x, x > -0.5), 0.5)), xs)


def _with_an_inner_loop_that_stops(xs):
    return map_fn(lambda x: x * _stopping([x]) * noise(), xs)


def _in_the_condition(xs):
    return while_loop(lambda h: tf.random.uniform([]) < 0.9, lambda h: [tf.sin(h) + xs[1]], [xs[0]])[0]


@pytest.mark.quick_cases("_categorical")
@pytest.mark.parametrize(
    "program", [_stopping, _in_a_branch, _categorical, _of_changing_size, _with_an_inner_loop_that_stops]
)
def test_draws_that_cannot_be_counted_ahead(program):
    assert_close(calls(loopgrad.convert(taped(program), strict=True)), calls(tf.function(taped(program))))


@pytest.mark.quick_cases("function")
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_a_while_loop_that_stops_draws_the_plain_numbers(wrap):
    def program(loop, xs):
        return loop(lambda h: tf.reduce_sum(h) < 90, lambda h: [h + tf.abs(noise() * xs[1])], [xs[0]])[0]

    ours = functools.partial(program, functools.partial(loopgrad.while_loop, checkpoints=2))
    assert_close(calls(wrap(taped(ours))), calls(tf.function(taped(functools.partial(program, while_loop)))))


@pytest.mark.quick_cases("function")
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
def test_recompute_draws_the_plain_numbers_for_unknown_shapes(wrap):
    def program(recompute):
        def drop(x):
            picked = tf.cast(tf.random.categorical(x, 1), x.dtype)
            return tf.reduce_sum(tf.nn.dropout(tf.boolean_mask(x, x > -0.5), 0.5)) * x * picked

        return wrap(taped(lambda x: drop(recompute(drop)(x) + recompute(drop)(2 * x))))

    assert_close(calls(program(loopgrad.recompute)), calls(program(lambda f: f)))


@pytest.mark.quick_cases("_in_the_condition")
@pytest.mark.parametrize("program", [_in_the_condition, _in_a_gradient])
def test_convert_leaves_a_loop_whose_draws_it_cannot_repeat(program):
    with pytest.warns(loopgrad.LoopgradWarning, match="would draw other numbers"):
        found = calls(loopgrad.convert(taped(program)))
    assert_close(found, calls(tf.function(taped(program))))


def test_a_custom_gradient_that_runs_its_seeded_loop_again():
    def factors():
        return map_fn(lambda x: x * tf.random.uniform([3], seed=1, dtype=x.dtype), XS)

    @loopgrad.convert
    def ratio(x):
        @tf.custom_gradient
        def scaled(x):
            return x * factors(), lambda upstream: upstream * factors()

        with tf.GradientTape() as tape:
            tape.watch(x)
            y = scaled(x)
        return tape.gradient(y, x) * x / y

    assert_close(calls(ratio), [np.ones([5, 3])] * 3)


@pytest.mark.slow
def test_sibling_loops_and_repeated_or_loaded_functions_draw_as_they_do_in_tensorflow(tmp_path):
    tf.random.set_seed(3)
    module = tf.Module()
    module.draw = tf.function(lambda: tf.random.normal([3], dtype=XS.dtype), input_signature=[])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))

    def program(loop, xs):
        def body(x):
            return x * tf.stack([module.draw(), module.draw(), loaded.draw(), noise()])

        return loop(body, xs), loop(body, xs)

    found, expected = (calls(tf.function(functools.partial(program, f))) for f in (loopgrad.map_loop, map_fn))
    assert_close(found, expected)


def _sometimes_noisy(x):
    return tf.cond(x[0] > -0.5, lambda: x * tf.random.normal([3], dtype=x.dtype), lambda: x + 0.0)


@pytest.mark.parametrize(
    "body", [_sometimes_noisy, lambda x: x * tf.cast(tf.random.categorical(tf.zeros([1, 99]), 3)[0], x.dtype)]
)
def test_stored_draws_keep_the_order_of_the_steps(body):
    xs = normal(20, 3)
    ours, plain = (tf.function(functools.partial(loop, body)) for loop in (loopgrad.map_loop, map_fn))
    for _ in range(10):
        assert_close(calls(ours, [xs]), calls(plain, [xs]))


def test_a_draw_in_a_branch_can_be_vectorized_or_compiled_later():
    tf.random.set_seed(3)
    with tf.GradientTape() as tape:
        tape.watch(XS)
        ys = loopgrad.map_loop(_sometimes_noisy, XS)
    assert_close(tf.einsum("ijkl,kl->ij", tape.jacobian(ys, XS), XS), ys)
    block, loop = (
        tf.function(f)
        for f in (loopgrad.recompute(_sometimes_noisy), lambda xs: loopgrad.map_loop(_sometimes_noisy, xs))
    )
    block(XS[0]), loop(XS)
    for later in (
        tf.function(lambda xs: tf.vectorized_map(block, xs)),
        tf.function(lambda xs: loop(xs), jit_compile=True),
    ):
        assert np.array_equal(np.all(later(XS) == XS, 1), XS[:, 0] <= -0.5)


@pytest.mark.parametrize("seeds", [(None, 0), (0, None), (1, None, None)])
def test_recompute_tells_a_small_seed_from_an_automatic_one(seeds):
    def program(wrap, xs):
        block = wrap(lambda xs: [xs * tf.random.normal([3], dtype=xs.dtype, seed=seed) for seed in seeds])
        return tf.random.normal([2]), block(xs), tf.random.normal([2])

    ours, plain = (
        tf.function(functools.partial(program, wrap)) for wrap in (loopgrad.recompute, lambda f: f)
    )
    for seed in 0, 3:
        assert_close(calls(ours, seed=seed), calls(plain, seed=seed))


def _with_own_gradient(fn):
    """A `defun` whose backward function needs no draw. The plain program gets the same rule."""
    return loopgrad.defun(fn, lambda inputs, y, dy: (dy * y,))


def _plain_own_gradient(fn):
    return tf.custom_gradient(lambda x: (y := fn(x), lambda dy: dy * y))


NESTED = {
    "recompute": (loopgrad.recompute, lambda fn: fn),
    "defun": (_with_own_gradient, _plain_own_gradient),
    "override": (lambda fn: loopgrad.override_gradients(fn, {"Neg": lambda _, g: -g}), lambda fn: fn),
}
UNCOUNTED = {
    "shuffle": lambda x, seed: tf.random.shuffle(tf.range(6, dtype=x.dtype), seed=seed),
    "unknown": lambda x, seed: tf.random.uniform([6 + tf.cast(x[0] > 9, tf.int32)], 0, 1, x.dtype, seed)[:6],
}


@pytest.mark.quick_cases("defun-shuffle-None")
@pytest.mark.parametrize("seed", [None, 3])
@pytest.mark.parametrize("draw", UNCOUNTED)
@pytest.mark.parametrize("inner", NESTED)
def test_nested_functions_make_the_plain_uncounted_draws(inner, draw, seed):
    def drawn(x):
        return -tf.sin(x * tf.reshape(UNCOUNTED[draw](x, seed), [6]))

    def two_calls(outer, inner):
        def middle(x):
            return drawn(inner(drawn)(drawn(x)))

        @tf.function
        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = drawn(outer(lambda x: drawn(outer(middle)(drawn(x))))(drawn(x)))
            return y, tape.gradient(y, x, normal(6, seed=1))

        tf.random.set_seed(7)
        try:
            return [run(normal(6)) for _ in range(2)]
        finally:
            tf.random.set_seed(None)

    ours, plain = NESTED[inner]
    assert_close(two_calls(loopgrad.recompute, ours), two_calls(lambda fn: fn, plain))
