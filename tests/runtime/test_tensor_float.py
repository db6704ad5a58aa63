"""`fixed_point` and inverses on a stand-in for a device that rounds the operands of products."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import Plain, normal, reachable_ops, taped

import loopgrad
from loopgrad._planner import choosing
from loopgrad._transforms import precise_products

PRODUCTS = "MatMul", "BatchMatMulV2", "Einsum", "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"


def truncated(x):
    if x.dtype != tf.float32:
        return x
    return tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), -(2**13)), tf.float32)


@pytest.fixture(autouse=True)
def rounding(monkeypatch, request):
    """Cut the operands of every product in a kernel to 11 bits."""
    create = tf.Graph._create_op_internal

    def rounded(graph, op_type, inputs, *args, **kwargs):
        outer = graph
        while outer is not None and not getattr(outer, "name", "").startswith("loopgrad_kernel"):
            outer = getattr(outer, "outer_graph", None)
        if outer is not None and op_type in PRODUCTS:
            inputs = list(map(truncated, inputs))
        return create(graph, op_type, inputs, *args, **kwargs)

    monkeypatch.setattr(tf.Graph, "_create_op_internal", rounded)
    # With a target of its own, a test shares its kernels with no other.
    with forced("compiling", device="GPU", rounds_products=True, cached_bytes=hash(request.node) % 2**20):
        yield


LAYERS = {
    "product": lambda z, w: z @ w,
    "einsum": lambda z, w: tf.einsum("bi,ij->bj", z, w),
    "convolution": lambda z, w: tf.nn.conv2d(z[None, None], w[None, None], 1, "SAME")[0, 0],
}


def equilibrium(lib, layer, w, x, **options):
    return lib.fixed_point(lambda z: tf.tanh(layer(z, w / 40) + x), tf.zeros_like(x), **options)


def coupling(lib, layer, w, x, **options):
    def step(pair, sign=1.0):
        return pair[1], pair[0] + sign * tf.tanh(layer(pair[1], w / 11))

    body, inverse = (lambda pair, _: (step(pair), None)), (lambda pair, _: step(pair[::-1], -1.0)[::-1])
    return lib.scan(body, (x, -x / 2), 50, inverse=inverse, **options)[0][0]


def errors(program, layer, **options):
    arguments = normal(128, 128, dtype=np.float32), normal(64, 128, dtype=np.float32)
    found = taped(lambda *x: program(loopgrad, layer, *x, **options))(*arguments)
    expected = taped(lambda *x: program(Plain, layer, *x))(*(tf.cast(x, tf.float64) for x in arguments))
    pairs = zip(*map(tf.nest.flatten, (found, expected)), strict=True)
    return [np.linalg.norm(got.numpy() - want.numpy()) / np.linalg.norm(want) for got, want in pairs]


@pytest.mark.quick_cases("equilibrium-product-False", "coupling-product-auto")
@pytest.mark.parametrize("jit_compile", ["auto", False])
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("program", [equilibrium, coupling])
def test_the_results_keep_their_digits(program, layer, jit_compile):
    value, *gradients = errors(program, LAYERS[layer], jit_compile=jit_compile)
    # The last product of a fixed point's gradient is rounded once, as any other is.
    assert value < 5e-5 and max(gradients) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("program", [equilibrium, coupling])
def test_rounded_products_would_fail(program, monkeypatch):
    monkeypatch.setattr(choosing, "needs_precise_products", lambda *_: False)
    with pytest.raises(loopgrad.LoopgradError, match=r"not converged|does not undo"):
        errors(program, LAYERS["product"])


@pytest.mark.parametrize("dtype", [tf.float32, tf.complex64])
def test_the_leading_part_is_near_and_loses_nothing_in_a_product(dtype):
    largest = np.finfo(np.float32).max
    ordinary = normal(99, dtype=np.float32) * np.logspace(-30, 30, 99, dtype=np.float32)
    x = tf.concat([ordinary, [0, largest, -largest, np.inf, -np.inf, np.nan]], 0)
    part = tf.math.real(precise_products.leading_part(tf.complex(x, -x) if dtype.is_complex else x))
    np.testing.assert_allclose(part, x, rtol=2**-11)
    np.testing.assert_array_equal(truncated(part[:99]), part[:99])


def test_an_infinite_operand_gives_an_infinite_product():
    x, w = tf.constant([[np.inf, 1.1]]), tf.constant([[1.0, -1.0], [0.5, 0.5]])
    found = loopgrad.fixed_point(lambda z: z / 2 + tf.tanh(x @ w), tf.zeros([1, 2]), jit_compile=False)
    np.testing.assert_allclose(found, [[2, -2]], rtol=1e-5)


def test_the_products_of_a_nested_loop_are_taken_in_parts(monkeypatch):
    monkeypatch.undo()

    def layer(z, w):
        return loopgrad.map_loop(lambda rows: rows @ w, z, chunk_size=32)

    function = tf.function(lambda w, x: equilibrium(loopgrad, layer, w, x))
    types = reachable_ops(function.get_concrete_function(tf.ones([64, 64]), tf.ones([64, 64])))
    assert types.count("BitwiseAnd") and types.count("MatMul") % 3 == 0
