"""A step that is written into a kernel takes along all that its ops need."""

import threading

import numpy as np
import pytest
import tensorflow as tf
from harness import LOOPS, Plain, agrees, assert_close, gradient, graph_gradient, normal
from tensorflow.python.framework import function as old_functions
from tensorflow.python.ops import functional_ops
from tensorflow.python.ops.linalg.sparse import sparse_csr_matrix_ops as csr

import loopgrad


def _ctc(logits):
    return tf.nn.ctc_loss([[1, 2], [3, 0]], logits, [2, 1], [5, 4], blank_index=0)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_ctc_with_dense_labels(mode):
    def program(lib, logits):
        mapped = lib.map_loop(_ctc, logits)
        scanned = lib.scan(lambda h, x: (h + tf.reduce_mean(_ctc(x * h)) / 9, None), 1.0, logits)[0]
        return mapped, scanned, lib.recompute(_ctc)(logits[0])

    agrees(program, normal(2, 5, 2, 4, dtype=np.float32), mode=mode, tolerance=1e-4)


def test_old_style_functions_and_their_gradients():
    @old_functions.Defun(tf.float64)
    def square(x):
        return x * x

    @old_functions.Defun(tf.int32, tf.int32)
    def add(i, total):
        return total + i

    def body(x):
        (count,) = functional_ops.For(0, 4, 1, [tf.constant(0)], add)
        return tf.reshape(square(x) * tf.cast(count, x.dtype), [])

    assert_close(gradient(lambda x: loopgrad.map_loop(body, x), normal(3)), 12 * normal(3))


def test_an_old_style_function_with_effects_is_refused():
    @old_functions.Defun(tf.float32)
    def draw(x):
        return x * tf.random.uniform([])

    with pytest.raises(loopgrad.LoopgradError, match="cannot be replayed"):
        loopgrad.map_loop(lambda x: draw(x), tf.ones([2]))


@pytest.mark.parametrize("run", [gradient, graph_gradient])
@pytest.mark.parametrize("role", ["closed over", "carried", "argument"])
def test_a_sparse_matrix(role, run):
    dense = tf.constant([[1.0, 0.0], [3.0, 4.0]])

    def product(matrix, h):
        return csr.sparse_matrix_mat_mul(matrix, h)

    def twice(h):
        matrix = csr.CSRSparseMatrix(dense)._matrix
        if role == "closed over":
            return loopgrad.scan(lambda h, _: (product(matrix, h), None), h, 2)[0]
        if role == "carried":
            return loopgrad.scan(lambda c, _: ((c[0], product(*c)), None), (matrix, h), 2)[0][1]
        return loopgrad.recompute(lambda matrix, h: product(matrix, product(matrix, h)))(matrix, h)

    assert_close(run(twice, tf.eye(2)), gradient(lambda h: dense @ dense @ h, tf.eye(2)))


@pytest.mark.parametrize("loop", [*LOOPS, "recompute"])
def test_a_body_waits_for_an_op_outside_the_loop(loop):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        level = tf.Variable(1.0)
        change = tf.raw_ops.AssignVariableOp(resource=level.handle, value=5.0)

        def step(x):
            with tf.control_dependencies([change]):
                return x * level.read_value()

        xs = tf.ones([2])
        ys = loopgrad.recompute(step)(xs) if loop == "recompute" else LOOPS[loop](loopgrad, step, xs)
        session.run(level.initializer)
        assert session.run(ys).tolist() == [5, 5]


def test_an_op_waits_for_a_group_of_assertions():
    def body(i):
        with tf.control_dependencies([tf.group(tf.debugging.assert_less(i, 2, "too far"))]):
            return tf.gather(tf.range(2), i)

    assert loopgrad.map_loop(body, 2).numpy().tolist() == [0, 1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="too far"):
        loopgrad.map_loop(body, 3)


@pytest.mark.quick_cases("reduce_loop")
@pytest.mark.parametrize("loop", LOOPS)
def test_an_index_out_of_range_in_a_compiled_custom_gradient_raises(loop):
    @tf.custom_gradient
    def faulty(x):
        return x, lambda upstream: upstream * tf.gather(tf.ones([2]), tf.cast(x, tf.int32))

    def results(xs):
        return LOOPS[loop](loopgrad, faulty, xs)

    assert_close(graph_gradient(results, tf.constant([0.0, 1.0])), np.ones(2))
    with pytest.raises(tf.errors.InvalidArgumentError):
        graph_gradient(results, tf.constant([0.0, 2.0]))


@pytest.mark.slow
def test_the_second_derivative_of_a_concat_under_xla():
    def program(lib, h, w):
        return lib.scan(lambda h, _: (tf.tanh(tf.concat([h, h * h], 1) @ w), None), h, 3)[0]

    agrees(program, normal(2, 2), normal(4, 2), mode="xla", order=2)


@pytest.mark.quick_cases("<lambda>-function-None")
@pytest.mark.parametrize("global_seed", [None, 7])
@pytest.mark.parametrize("place", ["body", "function"])
@pytest.mark.parametrize("draw", [tf.random.shuffle, lambda x, seed: tf.random.uniform([9], seed=seed)])
def test_ops_with_one_seed_draw_alike(draw, place, global_seed):
    def drawn(seed):
        def fn():
            return draw(tf.range(9), seed=seed)

        return fn() if place == "body" else tf.function(fn)()

    tf.random.set_seed(global_seed)
    try:
        first, second, other, *unseeded = loopgrad.map_loop(
            lambda _: list(map(drawn, [3, 3, 4, None, None])), 4
        )
    finally:
        tf.random.set_seed(None)
    assert np.array_equal(first, second)
    assert not any(np.array_equal(*pair) for pair in [(first, other), (first[0], first[1])])
    # Under a global seed, TensorFlow gives the first op of every function the same seeds.
    assert np.array_equal(*unseeded) == (place == "function" and global_seed is not None)


@pytest.mark.slow
@pytest.mark.parametrize("global_seed", [None, 7])
@pytest.mark.parametrize("nested", [False, True])
def test_two_calls_share_only_the_draws_that_have_one_seed(nested, global_seed):
    def drawn(seed):
        return loopgrad.map_loop(lambda _: [tf.random.uniform([9], seed=s) for s in (30, seed, None)], 2)

    def both(_=None):
        return drawn(40), drawn(50)

    tf.random.set_seed(global_seed)
    try:
        first, second = loopgrad.map_loop(both, 2) if nested else tf.function(both)()
    finally:
        tf.random.set_seed(None)
    # Under a global seed, TensorFlow numbers the ops of each loop's body alike.
    assert list(map(np.array_equal, first, second)) == [True, False, global_seed is not None]


@pytest.mark.parametrize("dtype", [tf.int32, tf.float32])
def test_threads_lose_no_increment(dtype):
    counter, meeting = tf.Variable(0, dtype=dtype), threading.Barrier(2, timeout=60)

    def meet():
        meeting.wait()
        return np.int32(1)

    def body(_):
        # Both loops have read the counter before either writes it.
        counter.assign_add(tf.cast(tf.reshape(tf.numpy_function(meet, [], tf.int32), []), dtype))
        return 0.0

    threads = [threading.Thread(target=loopgrad.reduce_loop, args=(body, 3)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert counter == 6


@pytest.mark.parametrize(
    ("start", "terms"),
    [(1e8, [-1e8, 1e-3]), (np.inf, [1, 1]), (-3e38, [3e38, 3e38]), (1, [np.inf, 1]), (0.1, [0.7, 1e-7])],
)
def test_increments_end_where_the_plain_loops_do(start, terms):
    def final(lib):
        total = tf.Variable(start, dtype=tf.float32)
        lib.map_loop(lambda term: total.assign_add(term) * 0, tf.constant(terms, tf.float32))
        return total.numpy()

    assert final(loopgrad) == final(Plain)
