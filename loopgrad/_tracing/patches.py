"""Gradients of slices and gathers as (indices, updates), so that a step costs only what it touches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from loopgrad._base.tensors import dimension, element
from loopgrad._ir import ops, reads
from loopgrad._ir.program import Gradient
from loopgrad._tracing import reader

_HANDS_ON = ("Identity", "PlaceholderWithDefault", "ReadVariableOp", "TensorListFromTensor")


@dataclass
class Access:
    """One op's read of part of a tensor."""

    result: tf.Tensor
    axes: tuple[int, ...]
    # The entries read along each of `axes`; None where the op has a matrix of coordinates as its index.
    entries: Callable[[], list[tf.Tensor]] | None
    # The tensors that pick a single entry of an axis.
    pickers: Sequence[tf.Tensor] = ()

    @property
    def is_sparse(self) -> bool:
        """Whether TensorFlow's own gradient of the op is an `IndexedSlices`."""
        op = self.result.op
        is_gather = op.type.endswith(("Gather", "GatherV2"))
        return self.axes == (0,) and (is_gather or (op.type.endswith("Nd") and op.inputs[1].shape.rank == 2))

    def patch(self, whole_shape: Sequence[tf.Tensor], gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Coordinates along `axes`, and for each the update to the other axes."""
        others = [axis for axis in range(len(whole_shape)) if axis not in self.axes]
        if self.entries is None:
            coordinates = tf.reshape(tf.cast(self.result.op.inputs[1], tf.int64), [-1, len(self.axes)])
        else:
            entries = [tf.cast(tf.reshape(found, [-1]), tf.int64) for found in self.entries()]
            grids = tf.meshgrid(*entries, indexing="ij") if len(entries) > 1 else entries
            coordinates = tf.stack([tf.reshape(grid, [-1]) for grid in grids], 1)
            sizes = dict(zip(self.axes, (dimension(found, 0) for found in entries)))
            gradient = tf.reshape(gradient, [sizes.get(i, size) for i, size in enumerate(whole_shape)])
            gradient = tf.transpose(gradient, [*self.axes, *others])
        shape = [dimension(coordinates, 0), *(whole_shape[i] for i in others)]
        return coordinates, tf.reshape(gradient, shape)


def accesses(whole: tf.Tensor, path: set[tf.Operation], outputs: Sequence[tf.Tensor]) -> list[Access]:
    """How the ops in `path` read moving parts of `whole`. Patches gain nothing if it has any other use."""
    shape = reader.input_spec(whole).shape
    if not shape.rank:
        return []
    found, aliases = [], [whole]
    for alias in aliases:
        if any(alias is output for output in outputs):
            return []
        for op in dict.fromkeys(alias.consumers()):
            if op not in path or ops.has(op, ops.MEASURES):
                continue
            if op.inputs[0] is not alias or reader.gradient_of(op) is not Gradient.BUILT_IN:
                return []
            if op.type in _HANDS_ON:
                aliases.append(op.outputs[0])
            elif (access := _access(op, shape)) is not None:
                found.append(access)
            else:
                return []
    return found


def _access(op: tf.Operation, shape: tf.TensorShape) -> Access | None:
    if len(op.inputs) < 2 or not op.outputs or tf.get_static_value(op.inputs[1]) is not None:
        return None
    result, index, attrs = op.outputs[0], op.inputs[1], op.node_def.attr
    shapes = [shape, *(tensor.shape for tensor in (*op.inputs[1:], result))]
    parts = reads.parts(op.type, attrs, shapes, lambda position: tf.get_static_value(op.inputs[position]))
    strides = tf.get_static_value(op.inputs[3]) if op.type == "StridedSlice" else np.ones(shape.rank, int)
    # A patch at an ignored index would be out of range.
    if not parts or strides is None or (strides <= 0).any() or reads.ignores_bad_indices(attrs):
        return None
    axes = tuple(part.axis for part in parts)
    if op.type.endswith("GatherNd"):
        return Access(result, axes, None)
    if not op.type.endswith("Slice"):
        is_batched = "batch_dims" in attrs and attrs["batch_dims"].i
        return None if is_batched else Access(result, axes, lambda: [index], [index])

    def entries(part: reads.Part) -> tf.Tensor:
        start = tf.cast(element(index, part.position), tf.int64)
        start = tf.where(start < 0, start + tf.cast(dimension(op.inputs[0], part.axis), tf.int64), start)
        if part.single:
            return start
        steps = tf.range(dimension(result, part.result_axis), dtype=tf.int64)
        return (0 if part.from_start else tf.maximum(start, 0)) + int(strides[part.position]) * steps

    pickers = [element(index, part.position) for part in parts if part.single]
    return Access(result, axes, lambda: [entries(part) for part in parts], pickers)
