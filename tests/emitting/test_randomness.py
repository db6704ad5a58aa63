"""Draws are fresh at each step and call, repeatable under a seed, and the same in the backward pass."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import LOOPS, LOOPS_AND_MODES, Plain, assert_close

import loopgrad

SIZE = 2000
RUNNERS = {"eager": lambda fn: fn, "function": tf.function, "xla": tf.function(jit_compile=True)}


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    yield
    tf.random.set_seed(None)


def with_gradient(fn):
    def run(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = fn(xs)
        return ys, tf.convert_to_tensor(tape.gradient(ys, xs))

    return run


def replayed(draw, shape, loop="map_loop", mode="eager", **options):
    """What two calls of a loop draw, once it is checked that each gradient saw the same."""
    run = RUNNERS[mode](with_gradient(lambda xs: LOOPS[loop](loopgrad, lambda x: x * draw(), xs, **options)))
    calls = []
    for _ in range(2):
        ys, gradient = run(tf.ones(shape))
        np.testing.assert_array_equal(gradient, ys)
        calls.append(ys.numpy())
    return np.stack(calls)


def assert_independent(draws):
    """No two vectors along the last axis are correlated, in place or shifted."""
    vectors = np.reshape(draws, [-1, draws.shape[-1]])
    shifted = np.concatenate([np.roll(vectors, shift, 1) for shift in (0, 1, 2, 4)])
    correlations = np.corrcoef(shifted)[: len(vectors)] - np.eye(len(vectors), len(shifted))
    assert np.abs(correlations).max() < 5.5 / np.sqrt(vectors.shape[1])


def stack(draws):
    return tf.stack([tf.cast(tf.reshape(draw, [SIZE]), tf.float32) for draw in draws])


# Each draw, its mean and its standard deviation.
COMPILABLE = {
    "uniform": (lambda: tf.random.uniform([SIZE], 1, 3), 2, 0.577),
    "uniform float64": (lambda: tf.random.uniform([SIZE], dtype=tf.float64), 0.5, 0.289),
    "uniform float16": (lambda: tf.random.uniform([SIZE], dtype=tf.float16), 0.5, 0.289),
    "uniform seeded": (lambda: tf.random.uniform([SIZE], seed=3), 0.5, 0.289),
    "integers": (lambda: tf.random.uniform([SIZE], -5, 5, tf.int32), -0.5, 2.872),
    "integers int64": (lambda: tf.random.uniform([SIZE], 0, 10, tf.int64), 4.5, 2.872),
    "normal": (lambda: tf.random.normal([SIZE], 1, 2), 1, 2),
    "normal float64": (lambda: tf.random.normal([SIZE], dtype=tf.float64), 0, 1),
    "truncated": (lambda: tf.random.truncated_normal([SIZE]), 0, 0.880),
    "categorical": (lambda: tf.random.categorical(tf.math.log([[0.2, 0.8]]), SIZE), 0.8, 0.4),
    "shuffle": (lambda: tf.random.shuffle(tf.range(SIZE) % 2), 0.5, 0.5),
    "dropout": (lambda: tf.nn.dropout(tf.ones([SIZE]), 0.5), 1, 1),
}
OTHERS = {
    "gamma": (lambda: tf.random.gamma([SIZE], [1.0, 9.0])[:, 1], 9, 3),
    "poisson": (lambda: tf.random.poisson([SIZE], [1.0, 9.0], tf.int32)[:, 1], 9, 3),
    "parameterized": (
        lambda: tf.raw_ops.ParameterizedTruncatedNormal(
            shape=[2, SIZE], means=[0.0, 5.0], stdevs=[1.0, 1.0], minvals=[-1.0, 5.0], maxvals=[1.0, 50.0]
        )[1],
        5.798,
        0.603,
    ),
}


def assert_distributed(draws, table):
    for position, (name, (_, mean, deviation)) in enumerate(table.items()):
        sample = draws[..., position, :].astype(np.float64)
        assert sample.mean() == pytest.approx(mean, abs=5 * deviation / np.sqrt(sample.size)), name
        assert sample.std() == pytest.approx(deviation, rel=0.05), name
    assert_independent(draws)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_each_stateful_op_keeps_its_distribution(mode):
    table = COMPILABLE if mode == "xla" else COMPILABLE | OTHERS
    draws = replayed(lambda: stack(draw() for draw, *_ in table.values()), [3, len(table), SIZE], mode=mode)
    assert_distributed(draws, table)


def test_random_crops_and_pools():
    image = tf.Variable(tf.reshape(tf.range(1600.0), [40, 40, 1]))

    def draw():
        begin, size, _ = tf.image.sample_distorted_bounding_box([40, 40, 1], [[[0.1, 0.1, 0.9, 0.9]]])
        pooled = tf.nn.fractional_max_pool(image[None], [1, 1.6, 1.6, 1])[0]
        parts = [begin, size, tf.image.random_crop(image, [2, 2, 1]), pooled[0, :, 0]]
        return tf.concat([tf.cast(tf.reshape(part, [-1]), tf.float32) for part in parts], 0)

    draws = replayed(draw, [3, 35]).reshape(6, 35)
    for part in np.split(draws, [6, 10], axis=1):
        assert len(np.unique(part, axis=0)) == 6


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "mode"), LOOPS_AND_MODES)
def test_dropout_in_every_loop(loop, mode):
    layer, generator, ones = keras.layers.Dropout(0.5), tf.random.Generator.from_seed(1), tf.ones([SIZE])

    def draw():
        return stack([tf.nn.dropout(ones, 0.5), layer(ones, training=True), generator.uniform([SIZE]) < 0.5])

    assert_independent(replayed(draw, [5, 3, SIZE], loop, mode))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["function", "xla"])
def test_draws_in_functions_control_flow_and_nested_loops(mode, tmp_path):
    if mode != "xla":  # XLA ignores the seed. Elsewhere it makes all the calls of one function draw alike.
        tf.random.set_seed(None)
    module = tf.Module()
    module.generator = tf.random.Generator.from_seed(1)
    module.noise = tf.function(lambda: tf.random.normal([SIZE]), input_signature=[])
    module.generated = tf.function(lambda: module.generator.normal([SIZE]), input_signature=[])
    concrete = module.noise.get_concrete_function()
    compiled = tf.function(lambda: tf.random.normal([SIZE]), jit_compile=True)
    tf.saved_model.save(module, str(tmp_path))
    loaded, yes = tf.saved_model.load(str(tmp_path)), tf.Variable(True)

    def draw():
        _, *turns = tf.while_loop(
            lambda i, *_: i < 2, lambda i, a, b: (i + 1, b, concrete()), (0, tf.zeros(SIZE), tf.zeros(SIZE))
        )
        return stack(
            [
                *(module.noise(), module.noise(), concrete(), compiled(), compiled()),
                *(loaded.noise(), loaded.noise(), loaded.generated(), *turns),
                tf.cond(yes, module.noise, lambda: tf.zeros([SIZE])),
                tf.switch_case(tf.cast(yes, tf.int32), [lambda: tf.zeros([SIZE]), loaded.noise]),
                *tf.unstack(loopgrad.map_loop(lambda _: concrete(), 2)),
                *tf.unstack(loopgrad.scan(lambda h, _: (h, concrete()), 0.0, 2)[1]),
                loopgrad.recompute(module.noise)(),
            ]
        )

    assert_independent(replayed(draw, [2, 17, SIZE], "map_loop", mode))


@pytest.mark.slow
def test_chunks_and_sibling_loops_draw_independently():
    def twice(xs):
        return tf.stack(
            [loopgrad.map_loop(lambda x: x * tf.random.normal(tf.shape(x)), x, chunk_size=2) for x in xs]
        )

    ys, gradient = tf.function(with_gradient(lambda xs: twice(tf.unstack(xs))))(tf.ones([2, 5, SIZE]))
    np.testing.assert_array_equal(gradient, ys)
    assert_independent(ys.numpy())


def test_neighbouring_steps_draw_uniform_and_unrelated_numbers():
    draws = loopgrad.map_loop(lambda _: tf.random.uniform([]), 20_000, jit_compile=True).numpy()
    counts = np.histogram2d(draws[::2], draws[1::2], bins=10, range=[[0, 1]] * 2)[0]
    # Chi-squared with 99 degrees of freedom leaves this range once in 10,000 times.
    assert 53 < np.sum((counts - 100) ** 2 / 100) < 164


@pytest.mark.parametrize(
    ("set_seed", "mode"), [(tf.random.set_seed, "eager"), (keras.utils.set_random_seed, "function")]
)
def test_a_global_seed_repeats_the_sequence_of_calls(set_seed, mode):
    run = RUNNERS[mode](lambda: loopgrad.map_loop(lambda _: tf.random.normal([4]), 2))

    def two_calls(seed):
        set_seed(seed)
        return np.stack([run(), run()])

    first = two_calls(1)
    assert len(np.unique(first)) == first.size
    np.testing.assert_array_equal(two_calls(1), first)
    if mode == "eager":  # A tf.function keeps the seed that it was traced with.
        assert not np.isin(two_calls(2), first).any()


def test_calls_differ_without_any_seed():
    tf.random.set_seed(None)
    assert_independent(replayed(lambda: tf.random.normal([SIZE]), [2, SIZE]))


def test_compiling_does_not_change_the_draws():
    def run(jit_compile):
        tf.random.set_seed(5)
        return loopgrad.map_loop(
            lambda _: [
                tf.random.uniform([5]),
                tf.random.normal([5]),
                tf.random.uniform([5], 0, 99, tf.int32),
            ],
            3,
            jit_compile=jit_compile,
        )

    assert_close(run(True), run(False), 1e-5)


def generator_draws(generator):
    return {
        "normal": generator.normal([5]),
        "normal float64": generator.normal([3], dtype=tf.float64),
        "uniform": generator.uniform([2, 3]),
        "uniform float64": generator.uniform([3], dtype=tf.float64),
        "integers": generator.uniform([5], 0, 1000, tf.int32),
        "full integers": generator.uniform_full_int([5], tf.int32),
    }


@pytest.mark.slow
def test_compiled_stateless_generator_and_keras_draws_equal_the_plain_loops():
    def run(lib):
        generator, seeds = tf.random.Generator.from_seed(7), keras.random.SeedGenerator(7)
        layers = [keras.layers.Dropout(0.5, seed=1), keras.layers.GaussianNoise(1.0, seed=2)]

        def body(i):
            return [
                generator_draws(generator),
                [layer(tf.ones([9]), training=True) for layer in layers],
                [keras.random.normal([3], seed=seeds), keras.random.uniform([3], seed=seeds)],
                [
                    draw([5], [i - 1, -3], dtype=dtype)
                    for draw in (tf.random.stateless_uniform, tf.random.stateless_normal)
                    for dtype in (tf.float32, tf.float64)
                ],
            ]

        return lib.map_loop(body, 3, jit_compile=True), generator.state.numpy(), seeds.state.numpy()

    assert_close(run(loopgrad), run(Plain), 1e-5)


def test_auto_keeps_the_draws_that_xla_would_change():
    def run(lib):
        generator = tf.random.Generator.from_seed(7)

        def body(i):
            return [
                generator.truncated_normal([3]),
                generator.make_seeds(2) % 1000,
                tf.random.stateless_categorical([[0.0] * 9], 4, [i, 1]),
                tf.random.stateless_uniform([3], [i, 1], dtype=tf.float16),
                tf.random.stateless_gamma([3], [i, 1], 2.0),
            ]

        return lambda: (lib.map_loop(body, 3), generator.state + 0)

    assert_close(tf.function(run(loopgrad))(), run(Plain)(), 1e-6)


def test_generator_binomial_skip_and_reset():
    generator, other = tf.random.Generator.from_seed(1), tf.random.Generator.from_seed(2)

    def draw():
        generator.skip(3)
        return stack([generator.binomial([SIZE], 10.0, 0.3), generator.truncated_normal([SIZE])])

    assert_distributed(replayed(draw, [3, 2, SIZE]), {"binomial": (0, 3, 1.449), "truncated": (0, 0, 0.88)})

    def restarted():
        other.reset_from_seed(9)
        return other.normal([4])

    assert_close(replayed(restarted, [2, 4]), np.tile(restarted(), [2, 2, 1]))


def test_a_generator_split_before_the_loop():
    generators = tf.random.Generator.from_seed(1).split(2)
    assert_independent(replayed(lambda: stack(g.normal([SIZE]) for g in generators), [3, 2, SIZE]))


def test_a_threefry_generator_under_xla():
    generator = tf.random.Generator.from_seed(1, alg="threefry")
    assert_independent(replayed(lambda: generator.normal([SIZE]), [3, SIZE], mode="xla"))


def test_the_gradient_through_a_gamma_draw():
    alphas = tf.fill([3, SIZE], 4.0)
    ys, gradient = with_gradient(lambda a: loopgrad.map_loop(lambda a: tf.random.gamma([], a), a))(alphas)
    assert_close(gradient, tf.raw_ops.RandomGammaGrad(alpha=alphas, sample=ys), 1e-5)


@pytest.mark.slow
def test_a_random_stopping_time():
    x, lengths = tf.constant(1.0), set()
    for _ in range(3):
        with tf.GradientTape() as tape:
            tape.watch(x)
            steps, y = loopgrad.while_loop(
                lambda i, y: tf.random.uniform([]) < 0.9,
                lambda i, y: (i + 1, y * tf.random.uniform([], 0.5, 1.5)),
                (0, x),
                checkpoints=2,
            )
        assert tape.gradient(y, x).numpy() == pytest.approx(y.numpy(), rel=1e-5)
        lengths.add(int(steps))
    assert len(lengths) > 1


def test_two_gradients_from_one_persistent_tape():
    layer, xs = keras.layers.Dropout(0.5), tf.ones([4, 64])
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(xs)
        ys = LOOPS["scan"](loopgrad, lambda x: tf.nn.dropout(layer(x, training=True), 0.5), xs)
    for _ in range(2):
        np.testing.assert_array_equal(tape.gradient(ys, xs), ys)
        layer(xs, training=True)


@pytest.mark.quick_cases("sum-function")
@pytest.mark.parametrize(("reduction", "mode"), [("sum", "eager"), ("sum", "function"), ("max", "function")])
def test_a_scalar_reduction_of_draws(reduction, mode):
    def loss(xs):
        return loopgrad.reduce_loop(lambda x: x * tf.random.uniform([]), xs, reduction=reduction)

    value, gradient = RUNNERS[mode](with_gradient(loss))(tf.ones([9]))
    assert np.count_nonzero(gradient) == (9 if reduction == "sum" else 1)
    assert np.sum(gradient) == pytest.approx(value.numpy(), rel=1e-5)


def test_dropout_in_a_v1_graph():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.set_random_seed(1)
        xs = tf.ones([3, SIZE])
        ys = LOOPS["scan"](loopgrad, lambda x: tf.nn.dropout(x, 0.5), xs)
        fetches = [ys, *tf.gradients(ys, xs)]
        calls = np.array([session.run(fetches) for _ in range(2)])
    np.testing.assert_array_equal(calls[:, 0], calls[:, 1])
    assert_independent(calls[:, 0])


def test_an_ops_own_seed_without_a_global_one_still_draws_afresh():
    tf.random.set_seed(None)
    assert_independent(replayed(lambda: tf.random.normal([SIZE], seed=3), [2, SIZE]))


def test_the_global_generators():
    tf.random.get_global_generator().reset_from_seed(1)

    def draw():
        return stack([tf.random.get_global_generator().normal([SIZE]), keras.random.normal([SIZE])])

    assert_independent(replayed(draw, [2, 2, SIZE]))


@pytest.mark.quick_cases("float32")
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64], ids=lambda dtype: dtype.name)
def test_large_draws_equal_the_kernels_across_a_carry_of_the_counter(dtype):
    def run(lib):
        def body(i):
            counter = tf.bitcast(tf.cast(tf.stack([-300 - i, 7]), tf.int64), tf.uint64)
            options = {"shape": [3, 1367], "key": [2**63 + 5], "counter": counter, "alg": 1, "dtype": dtype}
            options["key"] = tf.constant(options["key"], tf.uint64)
            return tf.raw_ops.StatelessRandomUniformV2(**options), tf.raw_ops.StatelessRandomNormalV2(
                **options
            )

        return lib.map_loop(body, 2, jit_compile=True)

    (uniform, drawn), expected = run(loopgrad), run(Plain)
    np.testing.assert_array_equal(uniform, expected[0])
    np.testing.assert_allclose(drawn, expected[1], atol=1e-5 if dtype == tf.float32 else 1e-13)
