"""Computes the shape of a tensor from those of its operands, so that the tensor need not exist."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tensors import Values
from loopgrad._convert.traced_ops import TracedOps
from loopgrad._ir import ops
from loopgrad._ir.axes import axes_of
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.sampling import KEEP_SHAPES

# Takes the node's inputs, their shapes and the position of a result, and gives that result's shape.
Rule = Callable[[list[tf.Tensor], list[tf.Tensor], int], tf.Tensor]
# These give lengths if those of their inputs are lengths.
_OF_LENGTHS = {
    **dict.fromkeys(("BroadcastArgs", "Identity", "Mul", "Pack"), slice(None)),
    **dict.fromkeys(("GatherV2", "Prod", "Reshape", "StridedSlice", "Unpack"), slice(1)),
    "ConcatV2": slice(-1),
}


def measured(traced: TracedOps, avoided: Collection[str]) -> Values:
    """Replace each result of an op that measures one of these values. That holds for any lengths."""
    program, tensors = traced.program, traced.tensors
    measures = [n for n in program.nodes if n.type in ops.SHAPES]
    measures = [node for node in measures if any(name in avoided for name in node.inputs)]
    needed, rules = {name for node in measures for name in node.inputs}, dict[Node, Rule]()
    lengths = _are_lengths(program)
    for node in reversed(program.nodes):
        wanted = (
            x
            for x in node.outputs
            if x in needed and x in avoided and not tensors[x].shape.is_fully_defined()
        )
        if not any(wanted):
            continue
        if node.type == "Reshape" and node.inputs[1] in lengths:
            rules[node] = lambda inputs, _, __: tf.cast(inputs[1], tf.int32)
        elif rule := _rule(node, traced):
            rules[node] = rule
            needed.update(node.inputs)
    shapes: Values = {}

    def shape(name: str) -> tf.Tensor:
        if name not in shapes:
            shapes[name] = tf.shape(tensors[name], tf.int32)
        return shapes[name]

    replaced: Values = {}
    # Numbers of entries, as int64.
    counts: Values = {}
    for node in program.nodes:
        if node in rules:
            given = [replaced.get(name, tensors[name]) for name in node.inputs], list(map(shape, node.inputs))
            shapes |= {name: rules[node](*given, i) for i, name in enumerate(node.outputs)}
        elif node in measures:
            for name, result, spec in zip(node.inputs, node.outputs, node.specs):
                if node.type == "Size":
                    counts[result] = tf.reduce_prod(tf.cast(shape(name), tf.int64))
                    # This raises if the count does not fit the dtype, as the op does.
                    length = tf.where(counts[result] <= spec.dtype.max, [1], [0])
                    found = tf.reshape(tf.cast(counts[result], spec.dtype), length, "size_needs_int64")[0]
                else:
                    found = tf.size(shape(name)) if node.type == "Rank" else tf.cast(shape(name), spec.dtype)
                replaced[result] = tf.identity(found)
                replaced[result].set_shape(spec.shape)
        elif node.type == "Cast" and node.specs[0].dtype.is_floating:
            count, op = node.inputs[0], tensors[node.inputs[0]].op
            is_guess = traced.sample.is_folded(count) and count not in traced.sample.certain
            if is_guess and op.type == "Prod" and tensors[count].dtype == tf.int32:
                counts[count] = _wide_product(op, replaced)
            if count in counts:
                replaced[node.outputs[0]] = tf.cast(counts[count], node.specs[0].dtype)
    return replaced


def _wide_product(op: tf.Operation, replaced: Values) -> tf.Tensor:
    """The gradient of a mean counts the entries in an int32. In slices there may be more than that holds."""
    factors, axes = (replaced.get(tensor.name, tensor) for tensor in op.inputs)
    return tf.reduce_prod(tf.cast(factors, tf.int64), axes, op.get_attr("keep_dims"))


def _broadcast(shapes: list[tf.Tensor]) -> tf.Tensor:
    distinct = {id(shape): shape for shape in shapes if shape.shape != [0]}
    return functools.reduce(tf.broadcast_dynamic_shape, list(distinct.values()) or shapes[:1])


def _are_lengths(program: Program) -> set[str]:
    """Find the integers that are only put together from lengths, and so cannot be -1."""
    found = set[str]()
    for node in program.nodes:
        if node.type == "Const" and node.specs[0].dtype in ops.INDEX:
            is_length = bool(np.all(np.asarray(program.constant(node.outputs[0])) >= 0))
        else:
            given = node.inputs[_OF_LENGTHS[node.type]] if node.type in _OF_LENGTHS else [""]
            is_length = node.type in ops.SHAPES or found.issuperset(given)
        found.update(node.outputs if is_length else ())
    return found


def _reshaped(inputs: list[tf.Tensor], shapes: list[tf.Tensor], _: int) -> tf.Tensor:
    old, new = tf.cast(shapes[0], tf.int64), tf.cast(inputs[1], tf.int64)
    # If the new shape has a 0, TensorFlow leaves the zeros out of both products.
    least = tf.cast(tf.reduce_prod(tf.abs(new)) < 1, tf.int64)
    missing = tf.reduce_prod(tf.maximum(old, least)) // tf.reduce_prod(tf.maximum(tf.abs(new), 1))
    return tf.cast(tf.where(new < 0, missing, new), tf.int32)


def _sliced(inputs: list[tf.Tensor], shapes: list[tf.Tensor], _: int) -> tf.Tensor:
    begin, size = (tf.cast(tensor, tf.int32) for tensor in inputs[1:])
    return tf.where(size < 0, shapes[0] - begin, size)


def _kept(inputs: list[tf.Tensor], shapes: list[tf.Tensor], _: int) -> tf.Tensor:
    """Find the shape of a reduction that keeps its axes, whichever those are."""
    rank, axes = tf.size(shapes[0]), tf.cast(tf.reshape(inputs[1], [-1]), tf.int32)
    return tf.dynamic_stitch([tf.range(rank), axes % tf.maximum(rank, 1)], [shapes[0], tf.ones_like(axes)])


def _rule(node: Node, traced: TracedOps) -> Rule | None:
    if node.kind is not ops.Kind.PURE and node.type != "RandomUniform":
        return None
    if ops.has(node, ops.ELEMENTWISE) or node.type == "SoftmaxCrossEntropyWithLogits":
        is_loss = node.type == "SoftmaxCrossEntropyWithLogits"
        return lambda _, shapes, i: _broadcast(shapes)[:1] if is_loss and not i else _broadcast(shapes)
    if node.type in KEEP_SHAPES | {"BiasAdd"}:
        is_loss = node.type == "SparseSoftmaxCrossEntropyWithLogits"
        return lambda _, shapes, i: shapes[int(node.type == "Select" or (is_loss and not i))]
    if ops.has(node, ops.REDUCES) and node.flag("keep_dims"):
        return _kept
    if node.type == "Slice":
        return _sliced
    if node.type in ("Reshape", "Tile"):
        return (
            _reshaped if node.type == "Reshape" else lambda x, shapes, _: shapes[0] * tf.cast(x[1], tf.int32)
        )
    operand = {"RandomUniform": 0, "StatelessRandomUniformV2": 0, "ScatterNd": 2}.get(node.type)
    sampled = traced.sample.program
    own = sampled.producers[node.outputs[0]]
    is_exact = node.name not in traced.sample.inexact and own.type == node.type
    is_exact &= traced.sample.of_guessed_rank.isdisjoint(node.inputs)
    axes = axes_of(own, sampled) if is_exact else None
    if (operand := axes.shape if axes and axes.shape is not None else operand) is not None:
        return lambda inputs, _, __: tf.cast(inputs[operand], tf.int32)
    if is_exact and node.type in ("MatrixDiagV3", "UnsortedSegmentSum", "OneHot"):
        return functools.partial(_with_new_axis, node)
    # The signature rests on the values of axes, which must not be guesses.
    constants = (name for name in node.inputs if traced.sample.is_folded(name))
    if axes is None or (ops.has(node, ops.REDUCES) and not traced.sample.certain.issuperset(constants)):
        return None
    # An axis with no label has a known length, or has been added or reduced.
    is_new = ops.has(node, ops.REDUCES | ops.RESHAPES) or node.type == "StridedSlice"
    results: list[list[Any]] = []
    for labels, spec, guess in zip(axes.outputs, node.specs, own.specs):
        known = spec.shape.with_rank(len(labels)).as_list()
        known = [1 if x is None and n == 1 and is_new else k for x, k, n in zip(labels, known, guess.shape)]
        if any(label is None and length is None for label, length in zip(labels, known)):
            return None
        results.append(list(zip(labels, known)))

    def length(shapes: list[tf.Tensor], label: object) -> tf.Tensor:
        return _broadcast([s[x.index(label) :][:1] for s, x in zip(shapes, axes.inputs) if label in x])[0]

    # The graph optimizer of TensorFlow 2.22 breaks a concatenation of constants and others in a conditional.
    return lambda _, shapes, i: tf.convert_to_tensor(
        [length(shapes, label) if known is None else known for label, known in results[i]], tf.int32
    )


def _with_new_axis(node: Node, inputs: list[tf.Tensor], shapes: list[tf.Tensor], _: int) -> tf.Tensor:
    if node.type == "MatrixDiagV3":  # It is square.
        return tf.concat([shapes[0], shapes[0][-1:]], 0)
    if node.type == "OneHot":
        axis = node.attrs["axis"].i if node.attrs["axis"].i >= 0 else tf.size(shapes[0])
        return tf.concat([shapes[0][:axis], [inputs[1]], shapes[0][axis:]], 0)
    return tf.concat([[tf.cast(inputs[2], tf.int32)], shapes[0][tf.size(shapes[1]) :]], 0)
