"""An op that XLA cannot take does not keep the rest of a body from it."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import IN_PIECES, forced
from harness import assert_close, normal, taped

import loopgrad
from loopgrad._tracing.reader import Reader
from loopgrad._xla.meaning import pieces

X = normal(6, 4)
total = tf.Variable(X, trainable=False)


def solved(x):
    diagonals = tf.stack([x[:, 0], 9 + x[:, 1], x[:, 2]])
    return tf.linalg.tridiagonal_solve(diagonals, x)


def written(x):
    before = total * 2
    total.assign(tf.sort(x, 0))
    return before + total * x


OBSTACLES = {
    "sort": lambda x: tf.nn.relu(tf.sort(x)) + tf.math.top_k(x, 1).values,
    "logsumexp": tf.math.cumulative_logsumexp,
    "tridiagonal": solved,
    "branch": lambda x: tf.cond(x[0, 0] > 0, lambda: tf.exp(tf.sort(x)), lambda: x),
    "variable": written,
    "draw": lambda x: tf.sort(x) * tf.random.normal([4], dtype=x.dtype, seed=1),
    "assertion": lambda x: (tf.debugging.assert_less(tf.sort(x), 9 + x), x)[1],
}


def looped(step):
    return lambda x: tf.foldl(
        lambda h, _: tf.tanh(step(tf.sin(h) * x) + h), tf.zeros([5]), x, parallel_iterations=1
    )


def notes(function, *args):
    return str(loopgrad.explain(function, *args).loops[0].notes)


@pytest.mark.quick_cases("sort-1", "variable-1")
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", OBSTACLES)
def test_a_body_in_pieces_gives_the_plain_derivatives(name, order):
    def run(wrap):
        total.assign(X)
        tf.random.set_seed(0)
        return tf.function(taped(wrap(looped(OBSTACLES[name])), order=order))(X), total.read_value()

    with forced("converting", IN_PIECES):
        assert "The rest is compiled" in notes(loopgrad.convert(looped(OBSTACLES[name])), X)
        assert_close(run(loopgrad.convert), run(tf.function), 1e-11)
    tf.random.set_seed(None)


def test_ops_are_gathered_into_as_few_pieces_as_possible():
    def interleaved(x):
        return sum(tf.sin(tf.math.cumulative_logsumexp(x * k)) for k in (2, 3, 4))

    program = Reader().whole(tf.function(interleaved).get_concrete_function(X).graph)
    assert [is_compiled for is_compiled, _ in pieces.stages(program)] == [True, False, True]


def test_only_a_body_with_enough_to_gain_is_compiled_in_pieces():
    def step(x):
        return tf.exp(tf.cos(x) * x - x * x) + tf.sort(x[0])

    for side, is_compiled in (256, True), (8, False):
        function = loopgrad.convert(lambda x: tf.foldl(lambda h, _: step(h), tf.zeros([999]), x))
        assert ("The rest is compiled" in notes(function, tf.TensorSpec([side, side]))) == is_compiled


MASK = np.random.default_rng(0).random(300) < 0.5


@pytest.mark.quick_cases("ragged")
@pytest.mark.parametrize("name", ["mask", "ragged"])
def test_indices_that_depend_only_on_constants_are_compiled(name):
    mask, lengths = tf.constant(MASK), tf.constant(np.resize([1, 3, 2], 150))

    def step(h):
        if name == "mask":
            return h + tf.reduce_sum(tf.sin(tf.boolean_mask(h, mask))) / 99
        rows = tf.RaggedTensor.from_row_lengths(h, lengths, validate=False)
        return h + tf.repeat(tf.reduce_sum(tf.sin(rows), 1), lengths) / 9

    def fn(x):
        return tf.foldl(lambda h, _: step(h), tf.zeros([200]), x)

    assert "it compiles" in notes(loopgrad.convert(fn), normal(300))
    assert_close(*(taped(wrap(fn))(normal(300)) for wrap in (loopgrad.convert, tf.function)))


def test_a_mask_that_is_an_argument_is_read_in_every_call():
    def fn(x, mask):
        return tf.foldl(lambda h, _: h + tf.reduce_mean(tf.boolean_mask(h, mask)), tf.zeros([3]), x)

    with forced("converting"):
        converted = loopgrad.convert(fn)
        for mask in tf.constant(MASK), tf.constant(~MASK):
            assert_close(converted(normal(300), mask), fn(normal(300), mask))


@pytest.mark.slow
def test_an_array_written_at_a_computed_index_is_compiled_for_any_length():
    def fn(x):
        rows, h = tf.TensorArray(x.dtype, 64, element_shape=[100]), x[0]
        for i in tf.range(len(x)):
            h = tf.tanh(h + x[i])
            rows = rows.write(i * 3 % 64, h)
        return rows.stack()

    signature = [tf.TensorSpec([None, 100], tf.float64)]
    converted = loopgrad.convert(plain := tf.function(fn, input_signature=signature))
    assert loopgrad.explain(converted, *signature).loops[0].compiled
    assert_close(taped(converted)(normal(20, 100)), taped(plain)(normal(20, 100)))
