"""XLA's fast matrix library on a CPU takes no transposed first factor, as a weight's gradient has.

Where the second factor is narrow, the other library takes twice as long. So A'B is written as (B'A)'.
"""

import functools

import tensorflow as tf

from loopgrad._ir.program import Node, Program
from loopgrad._lowering.expansions import Expanded, expand
from loopgrad._lowering.pins import computed_once
from loopgrad._planning.target import Target

_FLAGS = {"MatMul": ("transpose_a", "transpose_b"), "BatchMatMulV2": ("adj_x", "adj_y")}


def turned(program: Program, target: Target) -> Program:
    def is_candidate(node: Node) -> bool:
        return node.type in _FLAGS and [node.flag(name) for name in _FLAGS[node.type]] == [True, False]

    return expand(program, lambda node: functools.partial(_turned, target) if is_candidate(node) else None)


def _turned(target: Target, _: Node, left: tf.Tensor, right: tf.Tensor) -> Expanded:
    if left.dtype != tf.float32 or not (left.shape.is_fully_defined() and right.shape.is_fully_defined()):
        return None
    width, least = right.shape[-1], min(left.shape[-2:])
    if not 0 < width <= target.narrow_factor or least < target.turned_product_side:
        return None
    # Without the pins, XLA would fold both transposes back into the product.
    product = computed_once(tf.linalg.matrix_transpose(right)) @ left
    return [tf.linalg.matrix_transpose(computed_once(product))]
