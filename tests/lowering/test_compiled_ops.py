"""Every op that "auto" compiles means what TensorFlow's own kernel does, and common bodies stay compiled."""

import os

import keras
import numpy as np
import op_walk
import pytest
import tensorflow as tf
from harness import agrees, assert_close, normal, taped
from op_cases import CASES

import loopgrad
from loopgrad._ir import ops
from loopgrad._xla.meaning import obstacles

# Their terms cancel, so the rounding is that of the largest result, or of 1.
CANCELLING = (
    *("Sum", "Mean", "Cumsum", "LogSoftmax", "CrossEntropy", "MatMul", "Einsum", "BiasAddGrad", "Cross"),
    *("Conv2D", "AvgPool", "MaxPoolGrad", "BatchNorm", "FFT", "MirrorPadGrad", "Scatter"),
    *("Elu", "Selu", "Lgamma", "Digamma", "TanhGrad", "SigmoidGrad", "Cholesky", "Solve"),
)
# Given a number that is not finite, these may make NaN of more entries than some builds' kernels do.
SPREADING = {"Conv2D", "Conv2DBackpropInput", "FusedBatchNormV3", "SeluGrad", "Softmax"}
# They only move numbers, and so must keep even the sign of a zero.
MOVING = {"Roll", "PadV2", "GatherV2", "GatherNd", "StridedSlice", "StridedSliceGrad", "SelectV2"}
DIVIDING = {"Div", "DivNoNan", "Inv", "RealDiv", "Reciprocal", "SqrtGrad", "Xdivy"}
COMPILED = {name: facts for name, facts in ops.FACTS.items() if facts.dtypes != ops.NONE}
DTYPES = sorted(set().union(*(facts.dtypes or () for facts in COMPILED.values())) - {tf.variant}, key=str)


def differs(name, got, want, all_finite):
    sizes = np.abs(want.numpy().astype(complex))
    floor = 2 * max([1, *sizes[sizes < 1e30]]) if any(word in name for word in CANCELLING) else 0
    wrong = op_walk.mismatches(got, want, floor, signs=name in MOVING)
    if want.dtype == tf.bfloat16:
        # oneDNN has its own kernels on some processors, and they disagree with the others on these.
        wrong &= all_finite or name not in ("MaxPool", "Conv2DBackpropFilter")
        wrong &= name != "Softmax" or ~(sizes < 1e-3)
    if name in SPREADING:
        wrong &= all_finite | ~np.isnan(got.numpy().astype(float))
    # Some releases' kernels give NaN for the erf of a huge number, and for a complex number over infinity.
    if name == "Erf" and want.dtype == tf.float64:
        wrong &= ~(np.isnan(sizes) & (np.abs(got) == 1))
    if name in DIVIDING and want.dtype.is_complex:
        wrong &= ~(np.isnan(sizes) & (np.abs(got) == 0))
    return wrong.any()


def walk(names, dtype):
    """The cases and inputs in which the replayed op and the kernel differ."""
    scenarios = op_walk.scenarios(dtype)
    sets = list(scenarios.values())
    variable = tf.Variable(sets[0]["m"])
    cases = [(name, k, case) for name in names for k, case in enumerate(CASES[name])]
    programs = op_walk.programs([case for _, _, case in cases], sets[0], variable)
    allowed = [
        (case, program)
        for case, program in zip(cases, programs)
        if not any(obstacles.obstacle(node, owner) for node, owner in program.walk_with_owners())
    ]
    met = {name for (name, _, _), program in allowed if name in {node.type for node in program.walk()}}
    assert set(names) - met <= {"NoOp", "DisableCopyOnRead"}  # These have no result, and are pruned.

    found, indices = [], [list(sets[0]).index(name) for name in ("i", "ids", "pairs")]
    run = op_walk.replayed([program for _, program in allowed], sets[0])
    for scenario, inputs in scenarios.items():
        all_finite = not scenario.startswith(("edges", "some", "much"))
        for ((name, k, case), program), (results, valid) in zip(allowed, run(inputs)):
            if scenario.startswith("indices") and not any(map(program.uses, indices)):
                continue
            expected = op_walk.on_kernels(case, inputs, variable)
            if bool(valid) == (expected is None):
                found.append(f"{name} {k}, {scenario}: only {'the kernel' if valid else 'the check'} fails")
            elif any(differs(name, got, want, all_finite) for got, want in zip(results, expected or ())):
                found.append(f"{name} {k}, {scenario}")
    return found


@pytest.mark.quick_cases("float32", "int32")
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
def test_every_op_in_every_dtype(dtype):
    assert "optimization_level" not in os.environ.get("XLA_FLAGS", ""), "This is not the code that users get."
    names = [name for name in CASES if dtype in (COMPILED[name].dtypes or {tf.float32})]
    assert "\n".join(walk(names, dtype)) == ""


def _called(x):
    return tf.function(tf.tanh)(x) + tf.function(lambda x: x * weights)(x)


def _looped(x):
    return tf.while_loop(lambda _: True, lambda h: [tf.sin(h) * x], [x], maximum_iterations=2)[0]


def _mapped(x):
    return tf.map_fn(tf.tanh, _looped(x))


def _acting(x):
    """Control flow that changes a variable has op types of its own."""

    def count():
        return tf.cast(counter.assign_add(1), x.dtype)

    total = tf.cond(x[0, 0] > 0, count, count) + tf.switch_case(
        tf.cast(x[0, 1] > 0, tf.int32), [count, count]
    )
    return x * tf.while_loop(lambda n: n < 1, lambda n: [n + count()], [tf.stop_gradient(total * 0)])[0]


def _drawn(x):
    seed = tf.random.uniform([2], 0, 99, tf.int32)
    whole = (
        tf.random.stateless_uniform([4], seed, 0, 9, tf.int64) + generator.uniform_full_int([4], tf.int64) % 5
    )
    tf.raw_ops.RngSkip(resource=generator.state.handle, algorithm=1, delta=3)
    noise = tf.random.normal([4]) + tf.random.uniform([4]) + tf.random.stateless_normal([4], seed)
    return x * (noise + tf.random.stateless_uniform([4], seed) + tf.cast(whole, x.dtype))


def _nested(x):
    h = loopgrad.scan(lambda h, i: (tf.tanh(h + x[i]), None), x[0], 4, checkpoints=2, jit_compile=False)[0]
    return h + loopgrad.reduce_loop(lambda i: tf.gather(x, i) * h, 3, reduction="max")


def _layers(x):
    ids = tf.argmax(x, 1)
    x = layers["norm"](layers["dense"](x) + layers["embedding"](ids))
    return layers["dropout"](layers["batch norm"](x, training=True), training=True)


def _losses(x):
    labels, chances = tf.argmax(x, 1), tf.nn.softmax(x)
    return (
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels, x)
        + tf.nn.softmax_cross_entropy_with_logits(chances, x)
        + tf.nn.sigmoid_cross_entropy_with_logits(chances[0], x[0])
        + keras.losses.sparse_categorical_crossentropy(labels, chances)
        + keras.losses.huber(x, chances)
        + tf.reduce_logsumexp(x, 1) * tf.norm(x) * tf.reduce_prod(x, 0)
    )


def _windows(x):
    image = tf.nn.relu(tf.nn.conv2d(x[None, :, :, None], x[:2, :2, None, None], 1, "SAME"))
    return tf.nn.max_pool2d(image**2, 2, 2, "SAME") + tf.nn.avg_pool2d(image, 2, 2, "VALID")


def _fields(x):
    spectrum = tf.signal.rfft2d(tf.roll(x, 1, 0) - tf.pad(x, [[1, 0], [0, 0]], "REFLECT")[:-1])
    waves = tf.signal.ifft(tf.exp(tf.complex(0.0, x)))
    return tf.einsum("ab,cb->ac", tf.signal.irfft2d(spectrum * spectrum), tf.abs(waves))


def _indexed(x):
    ids = tf.argmin(x, 1, tf.int32)
    rows = tf.tensor_scatter_nd_add(tf.gather(x, ids), ids[:, None], x**2) + tf.gather(x, ids, axis=1)
    return tf.math.unsorted_segment_sum(rows, ids, 4) * x[ids[0]] * tf.gather(x, ids, batch_dims=1)


# Each takes a 4 by 4 float32 matrix.
BODIES = {
    "calls": _called,
    "branches": lambda x: (
        tf.cond(x[0, 0] > 0, lambda: tf.tanh(x), lambda: tf.sin(x))
        + tf.switch_case(tf.cast(x[0, 1], tf.int32), [lambda: tf.exp(x), lambda: tf.cos(x)])
    ),
    "loops": _looped,
    "effects": _acting,
    "draws": _drawn,
    "nested": _nested,
    "layers": _layers,
    "cells": lambda x: layers["gru"](layers["lstm"](x, [x, x])[0], [x])[0],
    "attention": lambda x: layers["attention"](x[None], x[None], use_causal_mask=True),
    "losses": _losses,
    "windows": _windows,
    "fields": _fields,
    "indices": _indexed,
}
weights, counter = tf.Variable(normal(4, dtype=np.float32)), tf.Variable(0, dtype=tf.int64)
generator = tf.random.Generator.from_seed(0, "philox")
layers = {}


@pytest.fixture(scope="module")
def built_layers():
    layers.update(
        {
            "dense": keras.layers.Dense(4, "gelu"),
            "embedding": keras.layers.Embedding(4, 4),
            "norm": keras.layers.LayerNormalization(),
            "batch norm": keras.layers.BatchNormalization(),
            "dropout": keras.layers.Dropout(0.5),
            "lstm": keras.layers.LSTMCell(4),
            "gru": keras.layers.GRUCell(4),
            "attention": keras.layers.MultiHeadAttention(2, 2),
        }
    )
    for name in ("layers", "cells", "attention"):
        BODIES[name](tf.ones([4, 4]))


@pytest.mark.slow
@pytest.mark.usefixtures("built_layers")
@pytest.mark.parametrize("name", BODIES)
def test_a_common_body_and_its_gradients_stay_compiled(name):
    function = taped(lambda xs: loopgrad.map_loop(BODIES[name], xs), order=2)
    loop = loopgrad.explain(function, tf.TensorSpec([3, 4, 4])).loops[0]
    assert "not known" not in str(loop.notes)
    assert loop.compiled, loop.notes


@pytest.mark.slow
def test_a_body_with_tf_map_fn_is_compiled_and_its_gradient_runs_as_a_graph():
    """TensorFlow's gradient reads the length of a list from a stack, and XLA needs a constant there."""
    function = taped(lambda xs: loopgrad.map_loop(_mapped, xs), order=2)
    notes = str(loopgrad.explain(function, tf.TensorSpec([3, 4, 4])).loops[0].notes)
    assert "XLA: it compiles" in notes and "TensorListReserve must be a compile-time constant" in notes
    assert "not known" not in notes
    agrees(lambda lib, xs: lib.map_loop(_mapped, xs), normal(3, 4, 4), mode="function")


# The ops that need a whole loop around them, by the body that has them.
IN_BODIES = {
    "calls": "PartitionedCall StatefulPartitionedCall",
    "branches": "StatelessIf StatelessCase OptionalFromValue OptionalGetValue OptionalNone",
    "loops": "StatelessWhile",
    "effects": "If Case While",
    "draws": """RandomUniform RandomStandardNormal RandomUniformInt StatelessRandomGetKeyCounter
        RngReadAndSkip RngSkip StatelessRandomUniformV2 StatelessRandomNormalV2
        StatelessRandomUniformIntV2 StatelessRandomUniformFullIntV2""",
    "nested": "Assert",
}


@pytest.mark.quick_cases("loops")
@pytest.mark.parametrize("name", IN_BODIES)
def test_control_flow_and_draws(name, monkeypatch):
    met, obstacle = set(), obstacles.obstacle
    monkeypatch.setattr(
        obstacles, "obstacle", lambda node, owner: met.add(node.type) or obstacle(node, owner)
    )

    def run(jit_compile):
        tf.random.set_seed(0)
        generator.reset_from_seed(0)
        counter.assign(0)
        function = taped(lambda xs: loopgrad.map_loop(BODIES[name], xs, jit_compile=jit_compile))
        return tf.function(function, autograph=False)(normal(3, 4, 4, dtype=np.float32) * 2)

    assert_close(run("auto"), run(False), 1e-4)
    assert set(IN_BODIES[name].split()) <= met


def test_no_op_of_the_table_goes_untested():
    # Stand-ins for a branch's unused values, which hold no number.
    empty = {"FakeParam", "OptionalHasValue"}
    # These two are loopgrad's own, and are never written. test_keep.py compiles them.
    assert set(COMPILED) - empty - {"Keep", "Kept"} == {*CASES, *" ".join(IN_BODIES.values()).split()}
