"""A spare core runs a segment again while the one after it is being differentiated."""

import pytest
import tensorflow as tf
from forcing import forced
from harness import Plain, assert_close, normal, taped

import loopgrad

kernel = tf.Variable(normal(3, 3) / 2)


@pytest.fixture(autouse=True)
def short_segments():
    with forced("running ahead", "compiling", "blocks", block_steps=4):
        yield


def cell(lib, xs, w, **options):
    """It has a weight that is used once, one that is used twice, and matrices that change in each step."""

    def step(h, x):
        h = tf.tanh(h @ kernel + x @ w) + tf.sin(h @ w) / 4
        return h + h @ tf.matmul(x, h, transpose_a=True) / 9, h * x

    return lib.scan(step, tf.sin(xs[0]), xs, **options)


def runs_ahead(fn, *args):
    return "runs ahead: True" in str(loopgrad.explain(fn, *args).loops[0].notes)


def gradients(lib, **options):
    def run(xs, w):
        with tf.GradientTape() as tape:
            tape.watch([xs, w])
            loss = sum(tf.reduce_sum(tf.sin(y)) for y in cell(lib, xs, w, **options))
        return loss, tape.gradient(loss, [xs, w, kernel])

    return run


@pytest.mark.quick_cases("{}")
@pytest.mark.parametrize("options", [{}, {"reverse": True}, {"checkpoints": 6}], ids=str)
def test_blocks_of_any_length_and_batch(options):
    specs = [tf.TensorSpec([None, None, 3], tf.float64), tf.TensorSpec([3, 3], tf.float64)]
    assert runs_ahead(lambda *args: cell(loopgrad, *args, **options), *specs)
    function = tf.function(gradients(loopgrad, **options), input_signature=specs)
    for length in 1, 4, 7, 21:
        args = normal(length, 2, 3), normal(3, 3) / 2
        assert_close(function(*args), gradients(Plain, **options)(*args))


@pytest.mark.quick_cases("False-1")
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("jit_compile", [False, "auto"])
def test_a_graph_and_an_eager_call(jit_compile, order):
    args = normal(19, 2, 3), normal(3, 3) / 2
    assert runs_ahead(lambda *args: cell(loopgrad, *args, jit_compile=jit_compile), *args)
    found = taped(lambda *args: cell(loopgrad, *args, jit_compile=jit_compile), order=order)(*args)
    assert_close(found, taped(lambda *args: cell(Plain, *args), order=order)(*args))


def test_a_limit_or_one_core_leaves_no_room_for_it():
    args = tf.TensorSpec([19, 2, 3], tf.float64), tf.TensorSpec([3, 3], tf.float64)
    assert not runs_ahead(lambda *args: cell(loopgrad, *args, jit_compile=False, memory_limit="9MB"), *args)
    with forced("running ahead", cores=1):
        assert not runs_ahead(lambda *args: cell(loopgrad, *args, jit_compile=False), *args)
