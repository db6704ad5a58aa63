"""Random graphs with skips, draws and writes, recomputed at tiny sizes, against a `tf.function`."""

import random
import re

import pytest
import tensorflow as tf
from forcing import forced
from harness import assert_close, normal, taped

import loopgrad

pytestmark = pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning", "ignore:memory_limit cannot")


@tf.custom_gradient
def _clipped(x):
    return tf.sin(x), lambda dy: tf.clip_by_value(dy * tf.cos(x), -0.5, 0.5)


@tf.function
def _called(x, y):
    return tf.sin(x) * y, tf.cos(y)


def _written(x, state):
    old = state.read_value()
    state.assign(tf.sin(old + tf.reduce_mean(x, 0)))
    return x * old + state


def _convolved(x, w):
    image = tf.pad(tf.cast(x, tf.float32)[None, :, :, None], [[0, 0], [1, 1], [1, 1], [0, 0]])
    result = tf.nn.conv2d(image, tf.cast(w[:3, :3, None, None], tf.float32), 1, "VALID")
    return tf.cast(tf.tanh(tf.nn.bias_add(result, tf.cast(w[0, :1], tf.float32)))[0, :, :, 0], tf.float64)


def _forces(x, w):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.sin(x @ w)
    return x + tape.gradient(energy, x) / 4


# Each takes the last value, an earlier one, a weight, and a variable that may be written.
LAYERS = [
    *[lambda x, y, w, state: tf.tanh(x @ w)] * 4,
    *[lambda x, y, w, state: tf.sin(x + y)] * 2,
    lambda x, y, w, state: tf.nn.silu(x) * tf.cos(y),
    lambda x, y, w, state: tf.nn.softmax(x, 0) + tf.nn.relu(y) / 2,
    lambda x, y, w, state: x - tf.reduce_max(x, 1, keepdims=True) / 2 + tf.reduce_logsumexp(y, 0) / 4,
    lambda x, y, w, state: (x - tf.reduce_mean(x, 0)) * tf.math.rsqrt(tf.math.reduce_variance(x, 0) + 1),
    lambda x, y, w, state: tf.concat(tf.split(x, 2, 1)[::-1], 1) + y[0],
    lambda x, y, w, state: tf.reshape(tf.sin(tf.reshape(x, [-1])), tf.shape(y)),
    lambda x, y, w, state: tf.where(x > 0.01, y, tf.stop_gradient(x)) + x / 2,
    lambda x, y, w, state: tf.add_n([x, y, tf.sin(x), x]) / 4,
    lambda x, y, w, state: tf.gather(
        x, tf.argsort(y[:, 0] + 1e-3 * tf.cast(tf.range(tf.shape(y)[0]), y.dtype))
    ),
    lambda x, y, w, state: x + tf.reduce_sum(tf.boolean_mask(y, y > 0.01)) / 16,
    lambda x, y, w, state: tf.nn.dropout(x, 0.2),
    lambda x, y, w, state: x + y * tf.random.normal(tf.shape(x), dtype=x.dtype) / 4,
    lambda x, y, w, state: _written(x, state),
    lambda x, y, w, state: _clipped(x),
    lambda x, y, w, state: loopgrad.keep(tf.cos(x)),
    lambda x, y, w, state: tf.add(*_called(x, y)) / 2,
    lambda x, y, w, state: _convolved(x, w),
    lambda x, y, w, state: _forces(x, w),
    lambda x, y, w, state: tf.cond(x[0, 0] > 0.01, lambda: tf.sin(x @ w), lambda: x * y),
    lambda x, y, w, state: tf.foldl(lambda h, row: tf.sin(h + row), w, x),
]


def program(seed, state):
    def fn(x, w):
        rng, values = random.Random(seed), [x]
        for _ in range(rng.randrange(8, 24)):
            values.append(rng.choice(LAYERS)(values[-1], rng.choice(values), w, state))
        return values[-1], tf.reduce_sum(rng.choice(values))

    return fn


_PLACES = "inside", "outside", "eager", "twice"


def results(seed, wrap):
    rng, state = random.Random(-seed), tf.Variable(normal(4), trainable=False)
    where, length = rng.choice(_PLACES), rng.choice([6, 6, None])
    fn, specs = program(seed, state), [tf.TensorSpec(shape, tf.float64) for shape in ([length, 4], [4, 4])]
    function = wrap(taped(fn)) if where in ("inside", "twice") else taped(wrap(fn))
    function = taped(function) if where == "twice" else function
    if where != "eager":
        function = tf.function(function, input_signature=specs, autograph=False)
    tf.random.set_seed(seed)
    try:
        return [function(normal(6, 4, seed=call), normal(4, 4, seed=9) / 2) for call in range(2)], state
    finally:
        tf.random.set_seed(None)


@pytest.mark.quick_cases("1")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_graph(seed):
    expected, limit = results(seed, tf.function), None
    with forced("recomputing", *["splitting"] * (seed % 10 == 9)):
        # The least limit gives the longest schedule. Each such schedule changes what a second gradient needs.
        is_twice = random.Random(-seed).choice(_PLACES) == "twice"
        for _ in range((3 if is_twice else 2) * (seed % 2 == 0)):
            try:
                results(seed, lambda fn, x=limit: loopgrad.convert(fn, memory_limit=x or 1))
            except loopgrad.LoopgradError as error:
                limit = int(re.findall(r"would do is (\d+)", str(error))[0])
        found = results(seed, lambda fn: loopgrad.convert(fn, memory_limit=limit))
    assert_close(found, expected, 1e-5)
