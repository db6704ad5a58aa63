"""Single ops that XLA translates wastefully."""

import functools

import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._ir.program import Node, Program
from loopgrad._lowering.expansions import Expanded, Rule, expand
from loopgrad._planning.target import Target


def simplified(program: Program, target: Target) -> Program:
    rules: dict[str, Rule] = {
        "Roll": _roll,
        "MatMul": functools.partial(_small_product, target),
        "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    }
    return expand(program, lambda node: rules.get(node.type))


def _roll(node: Node, value: tf.Tensor, shifts: tf.Tensor, axes: tf.Tensor) -> Expanded:
    """XLA would write two copies of the tensor side by side. Padded slices fuse into what reads them."""
    shifts, axes = tf_private.static_value(shifts), tf_private.static_value(axes)
    if shifts is None or axes is None or not (value.shape.num_elements() and value.dtype.is_floating):
        return None
    if not all(-value.shape.rank <= axis < value.shape.rank for axis in axes.reshape(-1)):
        return None
    for shift, axis in zip(shifts.reshape(-1), axes.reshape(-1) % value.shape.rank):
        length = value.shape[axis]
        moved, others = int(shift) % length, [[0, 0]] * value.shape.rank
        parts = zip(tf.split(value, [length - moved, moved], int(axis)), ([moved, 0], [0, length - moved]))
        head, tail = (tf.pad(part, [*others[:axis], pad, *others[axis + 1 :]]) for part, pad in parts)
        # Adding the two would lose the sign of a zero, and padding with -0.0 takes twice as long.
        wrapped = tf.reshape(tf.range(length) < moved, [-1] + [1] * (value.shape.rank - 1 - axis))
        value = tf.where(wrapped, tail, head)
    return [value]


def _small_product(target: Target, node: Node, left: tf.Tensor, right: tf.Tensor) -> Expanded:
    """A call to the matrix library costs more than a small product, and splits its loop into kernels."""
    entries = left.shape.num_elements(), node.specs[0].shape[1:].num_elements()
    if (
        not all(entries)
        or entries[0] * entries[1] > target.small_product
        or left.dtype not in (tf.float32, tf.float64)
    ):
        return None
    left = tf.transpose(left) if node.flag("transpose_a") else left
    right = tf.transpose(right) if node.flag("transpose_b") else right
    return [tf.reduce_sum(left[:, :, None] * right, 1)]


def _sparse_cross_entropy(node: Node, logits: tf.Tensor, labels: tf.Tensor) -> Expanded:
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
