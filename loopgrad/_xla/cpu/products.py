"""Matrix products and sums for which XLA's CPU code calls a library that is slow on their shapes."""

import functools
import operator

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, behind_barrier, rewritten

# A'B is transposed if B has up to this many columns, and A at least this many rows and columns.
_NARROW_FACTOR, _TRANSPOSED_SIDE = 64, 256
# XLA hands a reduction of this many entries to its library. One over up to so many rows is written as sums.
LIBRARY_REDUCTION, _MOST_ADDED_ROWS = 2**12, 4
_FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}


def transposed(program: Program) -> Program:
    """Write A'B, as in a weight's gradient, as (B'A)' if B is narrow.

    XLA's fast library takes no transposed first factor, and its other one takes twice as long for these.
    """

    def is_candidate(node: Node) -> bool:
        return node.type in _FLAGS and [node.flag(name) for name in _FLAGS[node.type]] == [True, False]

    return rewritten(program, lambda node: _transposed if is_candidate(node) else None)


def _transposed(_: Node, left: tf.Tensor, right: tf.Tensor) -> Rewritten:
    if left.dtype != tf.float32 or not (left.shape.is_fully_defined() and right.shape.is_fully_defined()):
        return None
    if not 0 < right.shape[-1] <= _NARROW_FACTOR or min(left.shape[-2:]) < _TRANSPOSED_SIDE:
        return None
    # Without the barriers, XLA would fold both transposes back into the product.
    product = behind_barrier(tf.linalg.matrix_transpose(right)) @ left
    return [tf.linalg.matrix_transpose(behind_barrier(product))]


def short_sums(program: Program) -> Program:
    """Write a large sum over a few leading rows as additions, which fuse with what makes the rows."""

    def is_candidate(node: Node) -> bool:
        operand = program.value_specs[node.inputs[0]]
        return operand.dtype in ops.FULL and (operand.shape.num_elements() or 0) >= max(LIBRARY_REDUCTION, 1)

    return rewritten(program, lambda node: _added_rows if node.type == "Sum" and is_candidate(node) else None)


def _added_rows(node: Node, tensor: tf.Tensor, axes: tf.Tensor) -> Rewritten:
    known, shape = tf.get_static_value(axes), tensor.shape
    if known is None or not (known.size and shape.rank and node.specs[0].shape.is_fully_defined()):
        return None
    count = shape.num_elements() // node.specs[0].shape.num_elements()
    rest = shape[max(known.reshape(-1) % shape.rank) + 1 :]
    if not 1 < count <= _MOST_ADDED_ROWS or count * rest.num_elements() != shape.num_elements():
        return None
    rows = tf.unstack(tf.reshape(tensor, [count, *rest]))
    return [tf.reshape(functools.reduce(operator.add, rows), node.specs[0].shape)]
