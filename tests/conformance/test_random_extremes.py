"""Random programs for what those of tests/fuzz cannot show, whose values are moderate and shapes fixed."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, IN_PIECES, forced
from harness import MODES, Plain, assert_close, normal, taped

import loopgrad

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))]


@pytest.fixture(params=SEEDS)
def rng(request):
    rng = random.Random(f"{request.function.__name__} {request.param}")
    with forced(AS_IF_LARGE if rng.random() < 0.6 else dict(IN_PIECES, converted_bytes=0)):
        yield rng
    tf.random.set_seed(None)


def run(rng, program, *args, order=1):
    """Give the results of `program` with loopgrad in some mode, and with plain eager loops."""
    mode = MODES[rng.choice(["eager", "function", "tape outside", "unknown shapes"])]
    expected = taped(functools.partial(program, Plain), order=order)(*args)
    return mode(functools.partial(program, loopgrad), args, (), order), expected


SCALING = [lambda h, x: h * x / (h + x), lambda h, x: x / h * h, lambda h, x: tf.sqrt(h) * tf.sqrt(x)]


def test_wide_magnitudes(rng):
    xs = tf.constant([[10 ** rng.uniform(-30, 30) for _ in range(3)] for _ in range(5)], tf.float64)
    steps, sign = rng.choices(SCALING, k=2), rng.choice([1, -1])

    def program(lib, xs):
        def body(i, h, total):
            return i + 1, steps[0](steps[1](h, xs[i]), xs[i]), total + sign * xs[i] - xs[0]

        return lib.while_loop(lambda i, *_: i < 5, body, (0, xs[0], xs[0]))[1:]

    (values, (slopes,)), (plain_values, (plain_slopes,)) = run(rng, program, xs)
    np.testing.assert_allclose(values, plain_values, rtol=1e-12)
    # A slope that cancels is only as accurate as its terms, of which the loss over the input is one.
    floor = 1e-9 * (1 + plain_values[0] / xs + tf.reduce_max(xs, 0) / xs)
    assert np.all(np.abs(slopes - plain_slopes) <= 1e-9 * np.abs(plain_slopes) + floor)


def test_unused_results_and_constant_starts(rng):
    """The root of zero has an infinite slope. It is taken in the last step, and of the constant starts."""
    count, length, reverse = rng.choice([2, 3]), rng.choice([3, 4, 5]), rng.random() < 0.3
    sources, shown = rng.choices(range(count), k=count), rng.randrange(count)
    xs = tf.constant(sorted(range(length), reverse=not reverse), tf.float64)

    def program(lib, w):
        def body(hs, x):
            return [w + tf.sqrt(hs[k]) + tf.sqrt(w * x) for k in sources], hs[shown]

        return lib.scan(body, [tf.constant(0, w.dtype)] * count, xs, reverse=reverse)[1]

    found, expected = run(rng, program, tf.constant(0.5, tf.float64), order=rng.choice([1, 2]))
    assert np.isfinite(expected[-1]).all()
    assert_close(found, expected)


RESIZING = [
    lambda h, x: tf.concat([h, x[:1]], 0),
    lambda h, x: tf.concat([h[1:], h[:1] * x[0]], 0),
    lambda h, x: h[::2] + tf.reduce_sum(x),
    lambda h, x: x * x,
    lambda h, x: tf.boolean_mask(h, h >= tf.reduce_mean(h) - 1e-6),
]


def test_unknown_and_changing_shapes(rng):
    steps, checkpoints = rng.choices(RESIZING, k=2), rng.choice(["auto", 1, 2, "all"])

    def program(lib, start, xs):
        def body(h, x):
            return tf.sin(steps[0](steps[1](h, x), x)), tf.reduce_sum(h * h)

        return lib.scan(body, start, xs, checkpoints=checkpoints)

    assert_close(*run(rng, program, normal(rng.randint(1, 4)), normal(rng.randint(1, 6), 3)))


DRAWS = [tf.random.normal, tf.random.uniform, tf.random.truncated_normal]


@pytest.mark.slow
def test_seeded_draws(rng):
    seed, depth = rng.choice([None, 0, 5]), rng.choice([1, 1, 2])
    own = [rng.choice([1, 2] if seed is None else [None, None, 1]) for _ in range(3)]
    draws = [functools.partial(rng.choice(DRAWS), [3], dtype=tf.float64, seed=each) for each in own]
    folds = [functools.partial(rng.choice([tf.foldl, tf.foldr]), parallel_iterations=1) for _ in range(2)]

    def step(depth, h, x):
        h = folds[1](functools.partial(step, 1), tf.stack([x, h]), h) if depth > 1 else h
        return tf.sin(h * draws[0]() + x) + draws[1]()

    def calls(wrap):
        tf.random.set_seed(seed)
        function = wrap(taped(lambda xs: draws[2]() * folds[0](functools.partial(step, depth), xs, xs[0])))
        return [function(normal(4, 3)) for _ in range(3)]

    assert_close(calls(functools.partial(loopgrad.convert, strict=True)), calls(tf.function))


LAYERS = [
    lambda h: keras.layers.SimpleRNN(3, return_sequences=True, dropout=0.3, seed=1)(h),
    lambda h: keras.layers.GRU(3, return_sequences=True, go_backwards=True)(h),
    lambda h: keras.layers.Bidirectional(keras.layers.LSTM(2, return_sequences=True))(h),
    lambda h: keras.layers.MultiHeadAttention(2, 2, dropout=0.3, seed=2)(h, h),
    lambda h: keras.layers.LayerNormalization()(h),
    lambda h: keras.layers.Dense(3, "softmax", activity_regularizer="l2")(h),
]


@pytest.mark.slow
def test_eager_keras_calls(rng):
    layers, training = rng.choices(LAYERS, k=3), rng.random() < 0.7

    def results(convert):
        keras.utils.set_random_seed(0)
        hidden = [keras.Input([None, 3])]
        for layer in layers:
            hidden.append(layer(hidden[-1]))
        model = convert(keras.Model(hidden[0], [hidden[1], hidden[-1]]))
        found = []
        for length in 4, 5:
            with tf.GradientTape() as tape:
                features, output = model(normal(2, length, 3, dtype=np.float32), training=training)
                loss = tf.reduce_sum(tf.sin(output)) + sum(model.losses)
            found.append([loss, *tape.gradient(loss, [features, *model.trainable_weights])])
        return found

    assert_close(results(loopgrad.keras.convert), results(lambda model: model), 1e-3)
