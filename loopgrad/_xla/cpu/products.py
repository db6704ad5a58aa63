"""Matrix products and sums for which XLA's CPU code calls a library that is slow on their shapes."""

import functools
import operator

import tensorflow as tf

from loopgrad._base.tensors import are_known
from loopgrad._ir import ops, sizes
from loopgrad._ir.axes import Axes, axes_of
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, Rule, behind_barrier, rewritten

# A'B is transposed if B has up to this many columns, and A at least this many rows and columns.
_NARROW_FACTOR, _TRANSPOSED_SIDE = 64, 256
# XLA hands a reduction of this many entries to its library. One over up to so many rows is written as sums.
LIBRARY_REDUCTION, _MOST_ADDED_ROWS = 2**12, 4
# A product of this much arithmetic is written as one of matrices.
_MATRIX_FLOPS = 2**22
_FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}


def as_matrices(program: Program) -> Program:
    """Write a large product as one of two matrices, if its other axes all have the length 1.

    A slice of one head or one example is such a product. The other passes then see a plain `MatMul`.
    """

    def rule_for(node: Node) -> Rule | None:
        is_product = node.type in ("BatchMatMulV2", "Einsum") and len(node.inputs) == 2
        if not (is_product and node.specs[0].dtype in ops.FULL and are_known(program.specs_of(node.inputs))):
            return None
        axes = axes_of(node, program) if sizes.flops(node, program) >= _MATRIX_FLOPS else None
        return axes and functools.partial(_of_matrices, axes)

    return rewritten(program, rule_for)


def _of_matrices(axes: Axes, node: Node, *factors: tf.Tensor) -> Rewritten:
    shapes = *(factor.shape for factor in factors), node.specs[0].shape
    sides = zip((*axes.inputs, *axes.outputs), shapes)
    left, right, result = ([(label, n) for label, n in zip(*side) if n != 1] for side in sides)
    inner = set(left) & set(right)
    if (
        {len(left), len(right), len(result)} != {2}
        or len(inner) != 1
        or set(result) != set(left) ^ set(right)
    ):
        return None
    if any(label is None for label, _ in (*left, *right)):
        return None
    pairs = [(tf.reshape(x, [n for _, n in each]), each) for x, each in zip(factors, (left, right))]
    (first, rows), (second, columns) = pairs if result[0] in left else pairs[::-1]
    return [tf.reshape(tf.matmul(first, second, rows[0] in inner, columns[1] in inner), shapes[2])]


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
