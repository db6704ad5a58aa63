"""Chunks that are taken in parts, and segments that run side by side."""

import re

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import agrees, assert_close, normal, taped

import loopgrad
from loopgrad._base.cache import Cache
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._runtime import kernel

IN_PARTS = dict(
    AS_IF_LARGE, fewest_product_rows=2, parted_caches=100, cached_bytes=1, library_reduction=10**6
)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with tf.device("CPU"):
        yield


def by_chunks(lib, body, rows, stacked):
    """The body may mix the rows of a chunk, so the plain loop has to take the same chunks."""
    if lib is loopgrad:
        return (lib.map_loop if stacked else lib.reduce_loop)(body, rows, chunk_size=6, jit_compile=True)
    results = tf.concat([body(chunk) for chunk in tf.split(rows, 2)], 0)
    return results if stacked else tf.reduce_sum(results, 0)


def has_products_of(rows, function, *args):
    """Whether the value or its gradient multiplies a matrix by so many rows at once."""
    text = tf.function(taped(function), jit_compile=True).experimental_get_compiler_ir(*args)("hlo")
    return bool(re.search(rf"f64\[{rows},6\]\S* dot\(", text))


# Each takes the product of a chunk and a matrix. All sides are equal, so that a confusion raises no error.
ROW_BY_ROW = {
    "log-softmax": lambda t, w: tf.nn.log_softmax(tf.nn.bias_add(t, normal(6))) * t,
    "logsumexp": lambda t, w: t - tf.reduce_logsumexp(t, 1, keepdims=True) * normal(1, 6),
    "cross-entropy": lambda t, w: tf.nn.sparse_softmax_cross_entropy_with_logits(
        tf.cast(tf.reduce_sum(t, 1) > 0, tf.int32), t
    ),
    "second product": lambda t, w: tf.matmul(tf.tanh(t), w, transpose_b=True) - tf.reduce_mean(t, -1, True),
    "its shape": lambda t, w: tf.sin(t) / tf.cast(tf.shape(t)[0], t.dtype),
}
# These keep rows apart too, but the proof knows no slice, nor the argmax in a float64 softmax's gradient.
UNPROVED = {
    "a row as bias": lambda t, w: tf.nn.log_softmax(tf.nn.bias_add(t, w[0])) * tf.nn.softmax(t),
    "a new axis": lambda t, w: t - tf.reduce_logsumexp(t, 1)[:, None] * w[:1],
    "a column as labels": lambda t, w: tf.nn.sparse_softmax_cross_entropy_with_logits(
        tf.cast(t[:, 0] > 0, tf.int32), t
    ),
}
MIXING = {
    "mean of the rows": lambda t, w: t * tf.reduce_mean(t, 0),
    "sum of the rows": lambda t, w: t * tf.reduce_sum(t, -2),
    "row sums as a row": lambda t, w: t * tf.reduce_sum(t, 1),
    "whole matrix": lambda t, w: tf.sin(t * w),
    "whole column": lambda t, w: tf.reduce_sum(tf.sin(t), 1) * w[0],
    "gram": lambda t, w: tf.matmul(t, t, transpose_b=True),
    "sum of products": lambda t, w: tf.matmul(t, tf.sin(t), transpose_a=True),
    "as second factor": lambda t, w: w @ tf.sin(t),
    "broadcast as second factor": lambda t, w: t @ tf.broadcast_to(w[0], [6, 6]),
    "softmax of the rows": lambda t, w: tf.nn.softmax(tf.reduce_sum(t, 1)) * tf.reduce_max(t, 1),
    "rows as bias": lambda t, w: tf.nn.bias_add(t, tf.reduce_sum(t * t, 1)),
    "regrouped": lambda t, w: tf.reshape(tf.nn.softmax(tf.reshape(t, [3, 12])), [6, 6]),
}


@pytest.fixture
def part_sizes(monkeypatch):
    """The rows that a step takes at once, by the order of the derivative, as kernels are built."""
    sizes, emit = {}, Sweep.emit

    def noting(sweep, *rest):
        sizes[sweep.whole.order] = sweep.chunk
        return emit(sweep, *rest)

    monkeypatch.setattr(Sweep, "emit", noting)
    monkeypatch.setattr(kernel, "kernels", Cache(8, kernel.Kernel.content))
    return sizes


def product_then(rest, stacked):
    return lambda lib, rows, w: by_chunks(lib, lambda r: rest(r @ w, w), rows, stacked)


@pytest.mark.quick_cases("row sums as a row")
@pytest.mark.parametrize("name", [*ROW_BY_ROW, *MIXING])
def test_a_chunk_is_taken_in_parts_only_if_no_result_can_tell(name, part_sizes):
    program = product_then((ROW_BY_ROW | MIXING)[name], stacked=len(name) % 2)
    arguments, size = (normal(12, 6), normal(6, 6)), 2 if name in ROW_BY_ROW else 6
    with forced(IN_PARTS):
        agrees(program, *arguments, mode="function")
        assert part_sizes == {0: size, 1: size}
        assert has_products_of(2, lambda *a: program(loopgrad, *a), *arguments) == (name in ROW_BY_ROW)


def test_a_softmax_and_its_gradient_are_taken_in_parts(part_sizes):
    program = product_then(lambda t, w: tf.nn.softmax(t) * t, stacked=True)
    arguments = normal(12, 6, dtype=np.float32), normal(6, 6, dtype=np.float32)
    with forced(IN_PARTS):
        agrees(program, *arguments, mode="function", tolerance=1e-4)
    assert part_sizes == {0: 3, 1: 3}


@pytest.mark.quick_cases("a column as labels")
@pytest.mark.parametrize("name", UNPROVED)
def test_a_chunk_that_escapes_the_proof_is_right(name):
    with forced(IN_PARTS):
        agrees(product_then(UNPROVED[name], stacked=True), normal(12, 6), normal(6, 6), mode="function")


def test_a_chunk_that_counts_its_slices_keeps_their_numbers():
    def program(lib, w):
        return lib.map_loop(
            lambda i: tf.sin(tf.cast(i, w.dtype)[:, None] @ w), 12, chunk_size=6, jit_compile=True
        )

    with forced(IN_PARTS):
        agrees(program, normal(1, 6), mode="function", order=2)


def test_a_chunk_finds_what_it_has_kept():
    def program(lib, rows, w):
        keep = loopgrad.keep if lib is loopgrad else tf.identity
        return by_chunks(lib, lambda r: tf.sin((r - keep(tf.reduce_mean(r, 0))) @ w), rows, stacked=True)

    with forced(IN_PARTS):
        agrees(lambda lib, w: program(lib, normal(12, 6), w), normal(6, 6), mode="function")


def energy(lib, points, reduction="sum"):
    def body(rows):
        return tf.reduce_sum(tf.exp(-tf.reduce_sum(tf.square(rows[:, None] - points), -1)), -1)

    return lib.reduce_loop(body, points, reduction=reduction, chunk_size=4)


def in_flight(function, *args):
    graph = tf.function(taped(function)).get_concrete_function(*args).graph.as_graph_def()
    nodes = (node for each in graph.library.function for node in each.node_def)
    return max(node.attr["parallel_iterations"].i for node in nodes if "While" in node.op)


SIDE_BY_SIDE = dict(AS_IF_LARGE, cores=3, cached_bytes=200)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "reduction"), [("eager", "sum"), ("function", "max"), ("tape outside", "mean")]
)
def test_segments_side_by_side(mode, reduction):
    with forced(SIDE_BY_SIDE):
        agrees(lambda *args: energy(*args, reduction), normal(30, 3), mode=mode)


@pytest.mark.slow
def test_segments_side_by_side_add_up_in_order():
    with forced(SIDE_BY_SIDE):
        points = normal(64, 3, dtype=np.float32)
        assert in_flight(lambda x: energy(loopgrad, x), points) == 3
        function = tf.function(taped(lambda x: energy(loopgrad, x)))
        for _ in range(20):
            assert_close(function(points), function(points), tolerance=0)


def test_segments_that_write_a_variable_run_one_at_a_time():
    def counted(points):
        def body(rows):
            calls.assign_add(1)
            return tf.reduce_sum(tf.sin(rows[:, None] * points), [1, 2])

        return loopgrad.reduce_loop(body, points, chunk_size=4)

    calls = tf.Variable(0, dtype=tf.int64)
    with forced(SIDE_BY_SIDE):
        assert in_flight(counted, normal(64, 3)) == 1
