"""An op that XLA cannot take does not keep the rest of a body from it."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from forcing import IN_PIECES, forced
from harness import Plain, assert_close, normal, taped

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


def flag(x):
    return tf.cast(x[0, 0] > x[1, 1], tf.int32)


OBSTACLES = {
    "sort": lambda x: tf.nn.relu(tf.sort(x)) + tf.math.top_k(x, 1).values,
    "logsumexp": tf.math.cumulative_logsumexp,
    "tridiagonal": solved,
    "branch": lambda x: tf.cond(x[0, 0] > 0, lambda: tf.exp(tf.sort(x)), lambda: x),
    "variable": written,
    "draw": lambda x: tf.sort(x) * tf.random.normal([4], dtype=x.dtype, seed=1),
    "moving slice": lambda x: x + tf.reduce_sum(tf.sin(tf.slice(tf.sort(x), [flag(x), 0], [3, 4]))),
    "moving axis": lambda x: tf.reverse(tf.sort(x), [flag(x)]),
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

    assert [is_compiled for is_compiled, _ in stages_of(interleaved, X)] == [True, False, True]


def test_only_a_body_with_enough_to_gain_is_compiled_in_pieces():
    def step(x):
        return tf.exp(tf.cos(x) * x - x * x) + tf.math.erfinv(x[0])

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


def stages_of(fn, *args):
    return pieces.stages(Reader().whole(tf.function(fn).get_concrete_function(*args).graph))


def test_an_op_whose_axis_varies_is_in_no_piece():
    found = stages_of(lambda x: tf.sin(tf.reverse(tf.cos(x), [flag(x)])), X)
    assert [is_compiled for is_compiled, nodes in found if "ReverseV2" in {n.type for n in nodes}] == [False]


def test_pieces_do_not_hold_all_the_terms_of_a_sum_at_once():
    def terms(x):
        return sum(tf.math.top_k(tf.sin(x[:, None] + k * x)).values for k in range(16))

    found = stages_of(terms, tf.TensorSpec([512], tf.float64))
    assert max(sum(node.type == "Sin" for node in nodes) for _, nodes in found) <= 4


@pytest.mark.slow
def test_a_kept_tensor_is_read_in_a_piece():
    def fn(lib, x):
        def step(h, _):
            return tf.sin(loopgrad.keep(tf.sort(h * x))) * h, None

        return lib.scan(step, x, 5)[0]

    with forced(IN_PIECES):
        assert_close(*(tf.function(taped(lambda x, lib=lib: fn(lib, x)))(X) for lib in (loopgrad, Plain)))


@pytest.mark.slow
def test_an_empty_mask_does_not_raise_in_a_branch_that_is_not_taken():
    def fn(lib, x):
        def step(h, _):
            chosen = tf.boolean_mask(h, np.zeros(6, bool))
            return tf.cond(tf.size(chosen) > 0, lambda: h * chosen[0], lambda: tf.sin(h)), None

        return lib.scan(step, x, 3)[0]

    assert_close(tf.function(lambda x: fn(loopgrad, x))(X), tf.sin(tf.sin(tf.sin(X))))


@pytest.mark.slow
def test_a_complex_solve_that_is_forced_to_compile_conjugates():
    def fn(lib, x, **options):
        matrix = tf.complex(x[:4] + 4 * tf.eye(4, dtype=x.dtype), x[2:])
        solve = functools.partial(tf.linalg.triangular_solve, matrix, adjoint=True)
        return tf.math.imag(lib.scan(lambda h, _: (solve(h), None), matrix, 2, **options)[0])

    assert_close(taped(lambda x: fn(loopgrad, x, jit_compile=True))(X), taped(lambda x: fn(Plain, x))(X))


@pytest.mark.slow
def test_a_solve_raises_for_the_wrong_number_of_rows():
    def fn(sides):
        return tf.foldl(lambda h, _: tf.linalg.triangular_solve(X[:2, :2], h), tf.zeros([3]), sides)

    with forced("converting"), pytest.raises(tf.errors.InvalidArgumentError):
        loopgrad.convert(fn).get_concrete_function(tf.TensorSpec([None, 4], tf.float64))(X[:1])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64], ids=lambda dtype: dtype.name)
def test_a_solve_with_a_huge_diagonal_underflows_as_the_kernel_does(dtype):
    def fn(matrix):
        return tf.foldl(
            lambda _, __: tf.linalg.triangular_solve(matrix, matrix[:, :1]), tf.zeros([2]), matrix[:, :1]
        )

    matrix = tf.constant([[dtype.max / 2, 0], [1, 1]], dtype)
    with forced("converting", "compiling"):
        assert "it compiles" in notes(loopgrad.convert(fn), matrix)
        assert_close(loopgrad.convert(fn)(matrix), tf.function(fn)(matrix))
