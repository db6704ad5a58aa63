"""An op's signature names exactly the axes along which it may be split, and a split changes no result."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from harness import assert_close, normal

from loopgrad._emitting import nodes
from loopgrad._emitting.frame import Effects, Frame
from loopgrad._ir.pruning import pruned
from loopgrad._tracing.reader import Reader
from loopgrad._transforms import inlining, split

# All the sides are equal, so that a confusion of axes raises no error.
CUBE, SQUARE, IMAGE, KERNEL = (5, 5, 5), (5, 5), (5, 5, 5, 5), (2, 2, 5, 5)
PICKS = np.array(
    [[4, 0, 0, 2, 1], [1, 1, 3, 0, 4], [2, 4, 3, 3, 0], [0, 2, 1, 4, 4], [3, 3, 2, 1, 0]], np.int32
)
STEPS = {"strides": [1, 1, 1, 1], "padding": "SAME"}
POOL = {"ksize": [1, 2, 2, 1], **STEPS}
raw = tf.raw_ops


def slice_gradient(index):
    def gradient(cotangent):
        whole = tf.zeros(CUBE, cotangent.dtype)
        return tf.gradients(whole[index], whole, cotangent)[0]

    return gradient


# Each has a function, its operands' shapes, and the axes of the first operand that can be cut.
CASES = {
    "broadcast": (lambda x, y: x * y[:, None], [CUBE, SQUARE], [0, 1, 2]),
    "a tensor and its transpose": (lambda x: x * tf.transpose(x, [1, 0, 2]), [CUBE], [2]),
    "sum": (lambda x: tf.reduce_sum(x, -2), [CUBE], [0, 1, 2]),
    "sum, used again": (lambda x: x - tf.reduce_sum(x, 1, keepdims=True), [CUBE], [0, 2]),
    "sum of sums": (lambda x, y: tf.reduce_sum(x, 0) - tf.reduce_sum(x * y, 0), [SQUARE] * 2, [0, 1]),
    "sum plus a constant": (lambda x: tf.reduce_sum(x, 0) + 1, [SQUARE], [1]),
    "max": (lambda x: tf.reduce_max(x, [0, 2], keepdims=True), [CUBE], [0, 1, 2]),
    "all": (lambda x: tf.reduce_all(x > -1, 1), [SQUARE], [0, 1]),
    "mean": (lambda x: tf.reduce_mean(x, 1), [CUBE], [0, 2]),
    "argmax": (lambda x: tf.argmax(x, 1), [CUBE], [0, 2]),
    "l2": (tf.nn.l2_loss, [SQUARE], [0, 1]),
    "product": (lambda x, y: x @ y, [SQUARE] * 2, [0, 1]),
    "second factor": (lambda x, y: tf.matmul(y, x, True, True), [SQUARE] * 2, [0, 1]),
    "square": (lambda x: x @ x, [SQUARE], []),
    "batched product": (lambda x, y: tf.matmul(x, y, adjoint_a=True), [CUBE, (1, 5, 5)], [0, 1, 2]),
    "einsum": (lambda x, y: tf.einsum("bqd,bkd->kbq", x, y), [CUBE] * 2, [0, 1, 2]),
    "einsum with dots": (lambda x, y: tf.einsum("...i,ij->j...", x, y), [CUBE, SQUARE], [0, 1, 2]),
    "diagonal": (lambda x: tf.einsum("iij->ji", x), [CUBE], [2]),
    "merged axes": (lambda x: tf.reshape(x, [-1, 5]), [CUBE], [0, 2]),
    "parted axis": (lambda x: tf.reshape(x, [5, 5, 1, 5]), [(5, 25)], [0, 1]),
    "regrouped": (lambda x: tf.reshape(x, [2, 5, 3]), [(6, 5)], [0]),
    "new axis": (lambda x: tf.squeeze(tf.sin(tf.expand_dims(x, 1))), [SQUARE], [0, 1]),
    "transpose": (lambda x: tf.transpose(x, [2, 0, 1]), [CUBE], [0, 1, 2]),
    "tile": (lambda x: tf.tile(x[:, None], [1, 3, 2]), [SQUARE], [0]),
    "broadcast_to": (
        lambda x, y: x + tf.broadcast_to(y, CUBE) + tf.fill(CUBE, y[0, 0]),
        [CUBE, (5, 1)],
        [0, 1, 2],
    ),
    "strided slice": (lambda x: x[None, :, 2, None], [CUBE], [0, 2]),
    "ellipsis": (lambda x: x[::-1, ..., None, 1], [CUBE], [1]),
    "slice": (lambda x: tf.slice(x, [0, 1, 0], [5, 3, -1]), [CUBE], [0, 2]),
    "gradient of a slice": (slice_gradient(np.s_[:, 2, None]), [(5, 1, 5)], [0, 2]),
    "gradient of a range": (slice_gradient(np.s_[..., ::-1]), [CUBE], [0, 1]),
    "pad": (lambda x: tf.pad(x, [[0, 0], [1, 0]], "REFLECT"), [SQUARE], [0]),
    "concat": (lambda x, y: tf.concat([y, x, y], -2), [CUBE] * 2, [0, 2]),
    "split": (lambda x: tf.split(x, [2, 3], 1)[1] * tf.split(x, 5, 1)[2], [CUBE], [0, 2]),
    "stack": (lambda x: tf.stack(tf.unstack(x, axis=1)[::2], -1), [CUBE], [0, 2]),
    "cumsum and roll": (lambda x: tf.roll(tf.cumsum(x, 0), 1, -1), [CUBE], [1]),
    "softmax": (lambda x: tf.nn.softmax(x) + tf.nn.log_softmax(x), [CUBE], [0, 1]),
    "cross-entropy": (
        lambda x: raw.SparseSoftmaxCrossEntropyWithLogits(features=x, labels=PICKS[0])[1],
        [SQUARE],
        [0],
    ),
    "bias": (lambda x, y: raw.BiasAddGrad(out_backprop=tf.nn.bias_add(x, y)), [CUBE, (5,)], [0, 1, 2]),
    "gather": (lambda x: tf.gather(x, PICKS, axis=1), [CUBE], [0, 2]),
    "gather by batch": (lambda x: tf.gather(x, PICKS, axis=2, batch_dims=1), [CUBE], [0, 1]),
    "batch counted from the end": (
        lambda x: tf.gather(x[..., None] * tf.ones(5, x.dtype), PICKS, axis=2, batch_dims=-1),
        [CUBE],
        [0, 1],
    ),
    "indices": (lambda x, y: tf.gather(y, tf.argmax(x, 2), axis=1), [CUBE] * 2, [0, 1]),
    "gather_nd": (lambda x: tf.gather_nd(x, PICKS[:, :2]), [CUBE], [2]),
    "one_hot": (lambda x: tf.one_hot(tf.argmax(x, 2), 5, axis=1), [CUBE], [0, 1]),
    "segment sum": (lambda x: tf.math.unsorted_segment_sum(x, PICKS, 5), [CUBE], [0, 1, 2]),
    "scatter": (lambda x: tf.scatter_nd(PICKS[:, :1], x, SQUARE), [SQUARE], [0]),
    "convolution": (lambda x, y: raw.Conv2D(input=x, filter=y, **STEPS), [IMAGE, KERNEL], [0]),
    "kernel": (lambda x, y: raw.Conv2D(input=y, filter=x, **STEPS), [KERNEL, IMAGE], []),
    "image gradient": (
        lambda x, y: raw.Conv2DBackpropInput(input_sizes=IMAGE, filter=y, out_backprop=x, **STEPS),
        [IMAGE, KERNEL],
        [0],
    ),
    "kernel gradient": (
        lambda x, y: raw.Conv2DBackpropFilter(input=x, filter_sizes=KERNEL, out_backprop=y, **STEPS),
        [IMAGE] * 2,
        [0],
    ),
    "pools": (
        lambda x: raw.AvgPoolGrad(orig_input_shape=IMAGE, grad=raw.MaxPool(input=x, **POOL), **POOL),
        [IMAGE],
        [0],
    ),
    "two sizes for four axes": (
        lambda x, y: raw.Conv2DBackpropInput(input_sizes=[5, 5], filter=y, out_backprop=x, **STEPS),
        [IMAGE, KERNEL],
        [],
    ),
    "pool over examples": (
        lambda x: raw.MaxPool(input=x, ksize=[2, 1, 1, 1], strides=[1] * 4, padding="SAME"),
        [IMAGE],
        [],
    ),
    "old bias": (lambda x, y: raw.BiasAddV1(value=x, bias=y), [CUBE, (5,)], []),
    "a batch of inverses": (tf.linalg.inv, [CUBE], [0]),
    "an op with no signature": (tf.linalg.det, [CUBE], []),
}


def run(program, arguments):
    return tf.function(lambda *given: nodes.emit(program, given, Frame({}, Effects({}, {}, {}), {}, False)))(
        *arguments
    )


@pytest.mark.parametrize("name", CASES)
def test_an_op_is_split_along_the_axes_that_it_maps_or_reduces(name):
    function, shapes, expected = CASES[name]
    arguments = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    graph = (
        tf.function(lambda *given: function(*given), autograph=False).get_concrete_function(*arguments).graph
    )
    program = pruned(inlining.flattened(Reader().whole(graph)), [0])
    # The last op only returns the result.
    program = dataclasses.replace(program, nodes=program.nodes[:-1], outputs=program.nodes[-1].inputs)
    constants = [node for node in program.nodes if node.type == "Const"]
    members, found = [node for node in program.nodes if node not in constants], []
    for axis in range(len(shapes[0])):
        if proof := split.slicing(program, members, {program.inputs[0]: axis}):
            found.append(axis)
            for new in (
                split.looped(proof, program.outputs, split.Looping(2)),
                split.unrolled(proof, program.outputs[0]),
            ):
                sliced = dataclasses.replace(program, nodes=(*constants, *new))
                assert_close(run(sliced, arguments), run(program, arguments))
    assert found == expected


@pytest.mark.parametrize(("shapes", "splits"), [([[None, 4], [None]], True), ([[4, None], [4]], False)])
def test_only_a_known_length_is_cut(shapes, splits):
    specs = [tf.TensorSpec(shape, tf.float64) for shape in shapes]
    program = Reader().whole(tf.function(lambda x, y: x * y).get_concrete_function(*specs).graph)
    proof = split.slicing(program, program.nodes, {program.inputs[0]: 1})
    assert bool(proof) == splits
    for length in (1, 4) if proof else ():
        arguments = normal(3, 4), normal(length)
        sliced = dataclasses.replace(program, nodes=tuple(split.unrolled(proof, program.outputs[0])))
        assert_close(run(sliced, arguments), [arguments[0] * arguments[1]])
