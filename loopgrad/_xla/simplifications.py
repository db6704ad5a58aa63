"""Single ops that XLA translates wastefully."""

import tensorflow as tf

from loopgrad._base.tensors import dimension, larger
from loopgrad._base.tf_private import tf_values
from loopgrad._ir import ops, reads
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, Rule, rewritten

# Up to this many multiplications, a call to the matrix library costs more than the product.
_SMALL_PRODUCT = 2**12


def simplified(program: Program) -> Program:
    rules: dict[str, Rule] = {
        "Roll": _roll,
        "StridedSliceGrad": _row_gradient,
        "MatMul": _small_product,
        "SparseSoftmaxCrossEntropyWithLogits": _sparse_cross_entropy,
    }
    return rewritten(program, lambda node: rules.get(node.type))


def _roll(node: Node, value: tf.Tensor, shifts: tf.Tensor, axes: tf.Tensor) -> Rewritten:
    """XLA would write two copies of the tensor side by side. Padded slices fuse into what reads them."""
    shifts, axes = tf_values.static_value(shifts), tf_values.static_value(axes)
    if shifts is None or axes is None or not (value.shape.rank and value.dtype.is_floating):
        return None
    if not all(-value.shape.rank <= axis < value.shape.rank for axis in axes.reshape(-1)):
        return None
    for shift, axis in zip(shifts.reshape(-1), axes.reshape(-1) % value.shape.rank):
        length = dimension(value, int(axis))
        moved, others = int(shift) % larger(length, 1), [[0, 0]] * value.shape.rank
        parts = zip(tf.split(value, [length - moved, moved], int(axis)), ([moved, 0], [0, length - moved]))
        head, tail = (tf.pad(part, [*others[:axis], pad, *others[axis + 1 :]]) for part, pad in parts)
        # Adding the two would lose the sign of a zero, and padding with -0.0 takes twice as long.
        wrapped = tf.reshape(tf.range(length) < moved, [-1] + [1] * (value.shape.rank - 1 - axis))
        value = tf.where(wrapped, tail, head)
    return [value]


def _row_gradient(node: Node, *inputs: tf.Tensor) -> Rewritten:
    """Write the gradient of `x[3]` as a selection. After a padding, a sum would not be vectorized."""
    shape, begin, cotangent = node.specs[0].shape, tf.get_static_value(inputs[1]), inputs[-1]
    if begin is None or len(begin) != 1 or not reads.takes_one_row(node.attrs) or not shape.num_elements():
        return None
    is_row = tf.equal(tf.reshape(tf.range(shape[0]), [-1] + [1] * (shape.rank - 1)), int(begin[0]) % shape[0])
    return [tf.where(is_row, cotangent[None], tf.zeros([], cotangent.dtype))]


def _small_product(node: Node, left: tf.Tensor, right: tf.Tensor) -> Rewritten:
    """A call to the matrix library costs more than a small product, and splits its loop into kernels."""
    entries = left.shape.num_elements(), node.specs[0].shape[1:].num_elements()
    if not all(entries) or entries[0] * entries[1] > _SMALL_PRODUCT or left.dtype not in ops.FULL:
        return None
    left = tf.transpose(left) if node.flag("transpose_a") else left
    right = tf.transpose(right) if node.flag("transpose_b") else right
    return [tf.reduce_sum(left[:, :, None] * right, 1)]


def _sparse_cross_entropy(node: Node, logits: tf.Tensor, labels: tf.Tensor) -> Rewritten:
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
    is_label = tf.cast(tf.equal(labels[:, None], classes), logits.dtype)
    return [loss, exponentials * (1 / total[:, None]) - is_label]
