"""Sums over a few long rows, such as those of a tile.

XLA's CPU code hands a large sum to a library, and writes out its operand for that. Added rows fuse instead.
"""

import functools
import math
import operator
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._lowering.expansions import Expanded, expand
from loopgrad._planning.target import Target


def unrolled(program: Program, target: Target) -> Program:
    return expand(program, lambda node: functools.partial(_sum, target) if node.type == "Sum" else None)


def _sum(target: Target, node: Node, tensor: tf.Tensor, axes: tf.Tensor) -> Expanded:
    if (known := tf.get_static_value(axes)) is None or not tensor.shape.rank:
        return None
    reduced = sorted({int(axis) % tensor.shape.rank for axis in known.reshape(-1)})
    total = of_rows(tensor, reduced, node.flag("keep_dims"), target)
    return None if total is None else [total]


def of_rows(tensor: tf.Tensor, axes: Sequence[int], keep_dims: bool, target: Target) -> tf.Tensor | None:
    """The sum over these axes, in rising order, if they are the leading ones and short."""
    shape = tensor.shape
    if (
        tensor.dtype not in ops.FULL
        or not axes
        or (shape.num_elements() or 0) < max(target.library_reduction, 1)
    ):
        return None
    count = math.prod(shape[axis] for axis in axes)
    if not 1 < count <= target.most_added_rows or count != math.prod(shape[: axes[-1] + 1]):
        return None
    result = [1 if i in axes else size for i, size in enumerate(shape) if keep_dims or i not in axes]
    rows = tf.unstack(tf.reshape(tensor, [count, *shape[axes[-1] + 1 :]]))
    return tf.reshape(functools.reduce(operator.add, rows), result)
