"""Keeps the digits of float32 products on a GPU that rounds their operands to TensorFloat-32.

That format has 11 significant bits, so a product is off by about 1e-3, and jumps by as much when an operand
moves by 1e-7. An iteration then never settles, and an inverse does not undo its step. TensorFlow has only one
switch for a whole process. So each operand is split into the part that the format holds and the rest, and
three products take the place of one.
"""

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, as_it_is, rewritten

_ROUNDED = tf.float32, tf.complex64
# The bits of a float32 that TensorFloat-32 lacks.
_LOST_BITS = 13


def is_rounded(node: Node, program: Program) -> bool:
    """Tell whether an op is a product or a convolution whose two operands such a GPU would round."""
    is_product = ops.has(node, ops.PRODUCT) or node.type.startswith(ops.CONVOLUTIONS)
    return is_product and sum(spec.dtype in _ROUNDED for spec in program.specs_of(node.inputs)) == 2


def in_three_parts(program: Program) -> Program:
    return rewritten(program, lambda node: _summed if is_rounded(node, program) else None)


def leading_part(x: tf.Tensor) -> tf.Tensor:
    """Round to the nearest number that TensorFloat-32 holds."""
    if x.dtype.is_complex:
        return tf.complex(leading_part(tf.math.real(x)), leading_part(tf.math.imag(x)))
    half, kept = (tf.constant(bits, tf.uint32) for bits in (2 ** (_LOST_BITS - 1), 2**32 - 2**_LOST_BITS))
    nearest = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.uint32) + half, kept), x.dtype)
    return tf.where(tf.abs(x) < 2.0**127, nearest, x)


def _summed(node: Node, *inputs: tf.Tensor) -> Rewritten:
    """The product of the two rests is below the rounding of float32, and is left out."""
    first, second = (i for i, tensor in enumerate(inputs) if tensor.dtype in _ROUNDED)

    def product(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
        operands = dict(enumerate(inputs)) | {first: left, second: right}
        return as_it_is(node, *operands.values())[0]

    left, right = leading_part(inputs[first]), leading_part(inputs[second])
    main = product(left, right)
    total = main + (product(inputs[first] - left, right) + product(left, inputs[second] - right))
    # The rest of an infinity is NaN.
    return [tf.where(tf.equal(total, total), total, main)]
