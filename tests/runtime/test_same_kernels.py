"""The backward pass recomputes what the forward pass computed: the same signs, branches, ties and draws."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import LOOPS, agrees, assert_close, gradient, graph_gradient, normal

import loopgrad
from loopgrad._engines.accumulators.monoids import Extreme
from loopgrad._runtime import compiling


def compiled_kernels(fn, *args):
    function = tf.function(lambda *args: gradient(fn, *args)).get_concrete_function(*args)
    calls = (op for op in function.graph.get_operations() if "Call" in op.type)
    return [op.node_def.attr["_XlaMustCompile"].b for op in calls]


@pytest.mark.quick_cases("600")
@pytest.mark.parametrize("count", [6, 600, 6000])
def test_an_eigenvectors_gradient_keeps_its_sign(count):
    def loss(matrices):
        vectors = loopgrad.map_loop(lambda a: tf.linalg.eigh(a)[1], matrices)
        return tf.reduce_sum(vectors[:, 0, 0] * vectors[:, 1, 0])

    matrices = tf.tile(tf.constant([[[2.0, 1.0], [1.0, 3.0]]]), [count, 1, 1])
    np.testing.assert_allclose(gradient(loss, matrices)[0, 0, 0], -0.08944, rtol=1e-3)


@pytest.fixture(scope="module")
def on_the_edge():
    """Arguments, and bounds that one kernel's `exp` of them passes and the other's does not."""
    x = normal(4, 64, dtype=np.float32)
    results = tf.exp(x), tf.function(tf.exp, jit_compile=True)(x)
    if np.array_equal(*results):
        pytest.skip("XLA and TensorFlow's kernel round alike here")
    return x, tf.minimum(*results)


def assert_one_branch_in_both_passes(loop, on_the_edge, slope=tf.identity):
    def step(pair):
        x, bound = tf.unstack(pair)
        # So each result is its own derivative by `scale`.
        return tf.stack([tf.where(tf.exp(x) > bound, 2 * slope(scale), slope(scale))] * 2)

    scale = tf.ones([64])
    with tf.GradientTape() as tape:
        tape.watch(scale)
        ys = LOOPS[loop](loopgrad, step, tf.stack(on_the_edge, 1))
    assert_close(tape.gradient(ys, scale), tf.reduce_sum(ys, [0, 1]), 1e-6)


@pytest.mark.quick_cases("reduce_loop")
@pytest.mark.parametrize("loop", LOOPS)
def test_a_gradient_that_could_be_compiled_follows_a_forward_graph(loop, on_the_edge, monkeypatch):
    monkeypatch.setattr(compiling, "_against_compiling", lambda steps, *_: None if steps[0].order else "no")
    assert_one_branch_in_both_passes(loop, on_the_edge)


@pytest.mark.quick_cases("reduce_loop")
@pytest.mark.parametrize("loop", LOOPS)
def test_a_gradient_that_cannot_be_compiled_follows_a_compiled_forward_pass(loop, on_the_edge):
    @tf.custom_gradient
    def through_numpy(x):
        def backward(upstream):
            return tf.reshape(tf.numpy_function(np.copy, [upstream], x.dtype, stateful=False), x.shape)

        return x, backward

    with forced("compiling"):
        assert_one_branch_in_both_passes(loop, on_the_edge, through_numpy)


def _branching(lib, h, w, **options):
    def step(h, i):
        def inner():
            return tf.switch_case(i % 3, [lambda: tf.sin(h * w), lambda: tf.reduce_sum(h * h) * w, lambda: h])

        return tf.cond(i > 0, lambda: tf.tanh(inner() * h), lambda: h), None

    return lib.scan(step, h, 5, **options)[0]


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_the_gradient_of_a_cond_is_compiled(jit_compile):
    def program(lib, h, w):
        return _branching(lib, h, w, jit_compile=jit_compile)

    agrees(program, normal(3), normal(3, seed=1), mode="function", order=2)
    assert compiled_kernels(lambda h, w: program(loopgrad, h, w), normal(3), normal(3)) == [True, True]
    # The same body, whose derivatives are cached by now.
    agrees(program, normal(3), normal(3, seed=1), mode="xla")


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("jit_compile", ["auto", True])
def test_a_cond_in_a_plain_loop_in_the_body(jit_compile):
    def program(lib, xs):
        def turn(i, h):
            return i + 1, tf.cond(h > 0, lambda: tf.sin(h) ** 2, lambda: tf.exp(h) ** 2)

        def body(x):
            return tf.while_loop(lambda i, _: i < 2, turn, (0, x), maximum_iterations=2)[1]

        return lib.map_loop(body, xs, jit_compile=jit_compile)

    agrees(program, normal(4), mode="function")


@pytest.mark.slow
@pytest.mark.parametrize("run", [gradient, graph_gradient])
@pytest.mark.parametrize("inner", ["map_loop", "recompute"])
def test_what_is_nested_in_a_compiled_loop_repeats_its_draws(inner, run):
    def dropped(x):
        return tf.nn.dropout(x, 0.5)

    def body(x):
        return loopgrad.map_loop(dropped, x) if inner == "map_loop" else loopgrad.recompute(dropped)(x)

    def weighted(x):
        y = loopgrad.map_loop(body, x, jit_compile=True)
        # Its gradient is 0 only if the backward pass drops what the forward pass dropped.
        return tf.reduce_sum(y) - tf.reduce_sum(tf.stop_gradient(y) * x)

    assert not np.any(run(weighted, tf.ones([2, 2, 32])))


@pytest.mark.quick_cases("False-4")
@pytest.mark.parametrize("chunk_size", [None, 4])
@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_near_tie_is_no_tie(jit_compile, chunk_size):
    below = np.nextafter(np.float32(1), np.float32(0))
    x = tf.constant([1, below, 1, 0, below, 1, 1], tf.float32)

    def greatest(x):
        return loopgrad.reduce_loop(
            tf.identity, x, reduction="max", chunk_size=chunk_size, jit_compile=jit_compile
        )

    assert_close(gradient(greatest, x), np.array([1, 0, 1, 0, 0, 1, 1]) / 4)


def _greatest_of_a_drifting_body(x):
    """The second run of the body is an ulp above the first."""

    def drift(value):
        runs.append(value)
        return np.float32(2**-24 if len(runs) > x.shape[0] else 0)

    def body(value):
        return value + tf.reshape(tf.numpy_function(drift, [value], tf.float32, stateful=False), [])

    runs = []
    return loopgrad.reduce_loop(body, x, reduction="max")


def test_a_near_tie_that_is_recomputed_as_a_tie():
    below = 1 - 2**-24
    two = gradient(_greatest_of_a_drifting_body, tf.constant([1, below, 1]))
    assert_close(two, np.array([0.5, 0, 0.5]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="picked other winners"):
        gradient(_greatest_of_a_drifting_body, tf.constant([1, below, 1, 1]))


def test_other_winners_give_nan_where_nothing_can_raise():
    (audit,) = Extreme("y").audits
    inputs, outputs = {audit.expected: tf.constant([1, 2])}, {"gradient": tf.ones([2])}
    for found, expected in ([1, 2], 1), ([1, 3], np.nan):
        settled = audit.settled(inputs, outputs | {audit.slot: tf.constant(found)}, can_raise=False)
        np.testing.assert_array_equal(settled["gradient"], [expected] * 2)
