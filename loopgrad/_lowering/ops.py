"""Single ops that are written another way for XLA, because its own translation is wrong or wasteful.

Each takes the node and its inputs, and gives the results, or None to leave the op as it is.
"""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow, _thresholds
from loopgrad._lowering import convolutions, extremes, kinds, lanes
from loopgrad._tensors import is_inexact
from loopgrad._tracing import costs, indexing
from loopgrad._tracing.program import Node

Results = list[tf.Tensor] | None


def _index(attrs: Mapping[str, Any], rank: int, *vectors: tf.Tensor) -> tuple[list[Any], list[Any]] | None:
    """A strided slice as two Python indices: its moving entries, then the rest. None if it needs no split."""
    length = vectors[0].shape[0]
    if length is None or tf.get_static_value(vectors[0]) is not None:
        return None
    moving: list[Any] = [slice(None)] * rank
    rest: dict[int, Any] = {i: ... if attrs["ellipsis_mask"].i >> i & 1 else None for i in range(length)}
    for cut in indexing.cuts(attrs, rank, length):
        parts = [indexing.element(vector, cut.position) for vector in vectors]
        start, stop, stride = (
            part if (known := tf.get_static_value(part)) is None else int(known) for part in parts
        )
        start, stop = None if cut.from_start and not cut.single else start, None if cut.to_end else stop
        entry = start if cut.single else slice(start, stop, stride)
        if not any(map(tf.is_tensor, [start] if cut.single else [start, stop, stride])):
            rest[cut.position] = entry
            continue
        moving[cut.axis], rest[cut.position] = entry, slice(None)
        if cut.single:
            del rest[cut.position]
    return moving, list(rest.values())


def _strided_slice(node: Node, whole: tf.Tensor, *vectors: tf.Tensor) -> Results:
    """Given one index that moves, XLA silently gets the strides and negative bounds of the others wrong."""
    if whole.shape.rank is None or (index := _index(node.attrs, whole.shape.rank, *vectors)) is None:
        return None
    part = whole[tuple(index[0])]
    return [part[tuple(index[1])] if index[1] else part]


def _strided_slice_gradient(node: Node, shape: tf.Tensor, *inputs: tf.Tensor) -> Results:
    *vectors, cotangent = inputs
    if not is_inexact(cotangent.dtype):
        return None
    whole = tf.zeros(shape, cotangent.dtype)
    part = _strided_slice(node, whole, *vectors)
    return part and tf.gradients(part, whole, cotangent)


def _roll(node: Node, value: tf.Tensor, shifts: tf.Tensor, axes: tf.Tensor) -> Results:
    """XLA would write two copies of the tensor side by side. Padded slices fuse into what reads them."""
    shifts, axes = _tensorflow.static_value(shifts), _tensorflow.static_value(axes)
    if shifts is None or axes is None or not (value.shape.num_elements() and value.dtype.is_floating):
        return None
    if not all(-value.shape.rank <= axis < value.shape.rank for axis in axes.reshape(-1)):
        return None
    for shift, axis in zip(shifts.reshape(-1), axes.reshape(-1) % value.shape.rank):
        length = value.shape[axis]
        moved, others = int(shift) % length, [[0, 0]] * value.shape.rank
        parts = zip(tf.split(value, [length - moved, moved], int(axis)), ([moved, 0], [0, length - moved]))
        # Adding -0.0 changes nothing, not even the sign of a zero. `tf.pad` would take it for 0.
        zero = tf.constant(-0.0, value.dtype)
        head, tail = (
            tf.raw_ops.PadV2(
                input=part, paddings=[*others[:axis], pad, *others[axis + 1 :]], constant_values=zero
            )
            for part, pad in parts
        )
        value = head + tail
    return [value]


def _small_product(node: Node, left: tf.Tensor, right: tf.Tensor) -> Results:
    """A call to the matrix library costs more than a small product, and splits its loop into kernels."""
    entries = left.shape.num_elements(), node.specs[0].shape[1:].num_elements()
    if (
        not all(entries)
        or entries[0] * entries[1] > _thresholds.current().small_product
        or left.dtype not in (tf.float32, tf.float64)
    ):
        return None
    left = tf.transpose(left) if node.flag("transpose_a") else left
    right = tf.transpose(right) if node.flag("transpose_b") else right
    return [tf.reduce_sum(left[:, :, None] * right, 1)]


def _sparse_cross_entropy(node: Node, logits: tf.Tensor, labels: tf.Tensor) -> Results:
    """XLA would pick each label's logit by a product with a one-hot matrix, and hold five such matrices."""
    if logits.dtype not in (tf.float32, tf.float64):
        return None
    classes = tf.range(tf.shape(logits, labels.dtype)[1])
    picked = tf.gather(logits, labels, batch_dims=1)
    # This changes no value. It has the logit picked first, so that the exponentials can overwrite the logits.
    greatest = tf.maximum(tf.reduce_max(logits, 1), picked)
    exponentials = tf.exp(logits - greatest[:, None])
    total = tf.reduce_sum(exponentials, 1)
    valid = (labels >= 0) & (labels < tf.size(classes, labels.dtype))
    total = tf.where(valid, total, tf.constant(float("nan"), total.dtype))
    loss = tf.math.log(total) - (picked - greatest)
    return [
        loss,
        exponentials * (1 / total[:, None]) - tf.cast(tf.equal(labels[:, None], classes), logits.dtype),
    ]


def _sum(node: Node, tensor: tf.Tensor, axes: tf.Tensor) -> Results:
    total = None if costs.on_gpu() else lanes.summed(tensor, axes, node.flag("keep_dims"))
    return None if total is None else [total]


_RULES: dict[str, Callable[..., Results]] = {
    "StridedSlice": _strided_slice,
    "StridedSliceGrad": _strided_slice_gradient,
    "Roll": _roll,
    "Sum": _sum,
    kinds.PIN: extremes.pin,
    "Conv2DBackpropInput": convolutions.image_gradient,
    "Conv2DBackpropFilter": convolutions.kernel_gradient,
    "MatMul": _small_product,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
}


def for_xla(node: Node, inputs: list[Any]) -> Results:
    return _RULES[node.type](node, *inputs) if node.type in _RULES else None
