"""Ops that XLA lacks or computes otherwise, written with simpler ops in the way that their kernels work."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tensors import shape_of
from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.batching import batched
from loopgrad._transforms.rewriting import Rewritten, Rule, rewritten

# Matrices of up to so many rows are factorised and solved with, row by row.
MOST_ROWS = 12


def written_out(program: Program) -> Program:
    # A quantum circuit has a sine and a cosine for each gate, and each form has dozens of ops to compile.
    program = batched(program, lambda node: _rule_for(node, program) is _trigonometric)
    return rewritten(program, lambda node: _rule_for(node, program))


def _rule_for(node: Node, program: Program) -> Rule | None:
    if node.type in ("Cos", "Cosh", "Sin", "Sinh"):
        return _trigonometric if node.specs[0].dtype.is_complex else None
    is_real = node.type in _RULES and tf.as_dtype(node.attrs["T"].type) in (
        ops.facts_of(node.type).dtypes or ()
    )
    return _RULES[node.type] if is_real and not unknown_form(node, program) else None


def unknown_form(node: Node, program: Program) -> str | None:
    """Say which use of an op has no form here, in words that follow "the ... op"."""
    shapes, is_search = program.shapes(node.inputs), node.type.endswith("Bound")
    if any(shape.rank is None for shape in shapes) or not shapes[0][-1]:
        return "on an unknown shape"
    # The kernel raises if these differ, where the form would broadcast.
    lengths = {shape[0] for shape in shapes} if is_search else {shapes[0][-1], *(x[-2] for x in shapes)}
    if None in lengths or len(lengths) > 1:
        return "on an unknown shape"
    return None if is_search or shapes[0][-1] <= MOST_ROWS else f"of more than {MOST_ROWS} rows"


def _trigonometric(node: Node, z: tf.Tensor) -> Rewritten:
    """Each part is a circular function of one part of `z`, times a hyperbolic function of the other."""
    angle, rate = (tf.math.real(z), tf.math.imag(z))[:: -1 if node.type.endswith("h") else 1]
    sin, cos, sign = tf.sin(angle), tf.cos(angle), tf.where(rate < 0, -tf.ones_like(rate), tf.ones_like(rate))
    even, odd = (sin, cos) if node.type.startswith("Sin") else (cos, -sin if node.type == "Cos" else sin)
    # A product may be finite where the hyperbolic function is not, so that is written with half the rate.
    # One exponential serves, since XLA's front end takes twenty times as long for it as for a product.
    growth = tf.math.expm1(sign * rate / 2)
    up, down = growth + 1, 1 / (growth + 1)
    with_cosh = even * up * (up / 2) + even * down * (down / 2)
    products = with_cosh, sign * odd * (growth + 1 / (1 + 1 / growth)) * ((up + down) / 2)
    parts = (tf.where(tf.equal(factor, 0), factor, part) for factor, part in zip((even, odd), products))
    return [tf.complex(*list(parts)[:: -1 if node.type == "Sinh" else 1])]


def _cholesky(_: Node, matrix: tf.Tensor) -> Rewritten:
    """Take a column at a time. The kernel reads only the lower triangle, and makes it NaN if it fails."""
    size, rest, columns, fails = matrix.shape[-1], matrix, [], tf.constant(False)
    for k in range(size):
        fails |= (pivot := rest[..., :1, :1]) <= 0
        below = rest[..., 1:, :1] / (root := tf.sqrt(pivot))
        columns.append(
            tf.pad(tf.concat([root, below], -2), [[0, 0]] * (matrix.shape.rank - 2) + [[k, 0], [0, 0]])
        )
        rest = rest[..., 1:, 1:] - below * tf.linalg.matrix_transpose(below)
    is_lower = tf.range(size)[:, None] >= tf.range(size)
    return [tf.where(fails & is_lower, tf.constant(math.nan, matrix.dtype), tf.concat(columns, -1))]


def _substituted(node: Node, matrix: tf.Tensor, sides: tf.Tensor) -> Rewritten:
    """Solve a triangular system a row at a time."""
    matrix = tf.linalg.matrix_transpose(matrix) if node.flag("adjoint") else matrix
    is_lower, rows = node.flag("lower") != node.flag("adjoint"), list[tf.Tensor]()
    own, others = (slice(1), slice(1, None)) if is_lower else (slice(-1, None), slice(-1))
    # The kernel multiplies by reciprocals, and that of a huge entry underflows.
    is_huge = tf.abs(matrix) > 1 / float(np.finfo(matrix.dtype.as_numpy_dtype).tiny)
    is_diagonal = tf.equal(tf.range(matrix.shape[-1])[:, None], tf.range(matrix.shape[-1]))
    matrix = tf.where(is_huge & is_diagonal, matrix * math.inf, matrix)
    for _ in range(matrix.shape[-1]):
        rows.append(sides[..., own, :] / matrix[..., own, own])
        matrix, sides = (
            matrix[..., others, others],
            sides[..., others, :] - matrix[..., others, own] * rows[-1],
        )
    return [tf.concat(rows if is_lower else rows[::-1], -2)]


def _bisected(node: Node, table: tf.Tensor, values: tf.Tensor) -> Rewritten:
    """Halve as the kernel does, which matters for a NaN or a table that is not sorted."""
    size: Any = table.shape[-1]
    first, count = tf.zeros(shape_of(values), tf.int32), tf.fill(shape_of(values), size)
    for _ in range(size.bit_length()):
        half = tf.bitwise.right_shift(count, 1)
        middle = tf.gather(table, tf.minimum(first + half, size - 1), batch_dims=1)
        is_right = (middle < values if node.type == "LowerBound" else ~(values < middle)) & (count > 0)
        first, count = tf.where(is_right, first + half + 1, first), tf.where(is_right, count - half - 1, half)
    return [tf.cast(first, node.specs[0].dtype)]


_RULES: dict[str, Rule] = {
    "Cholesky": _cholesky,
    "MatrixTriangularSolve": _substituted,
    **dict.fromkeys(("LowerBound", "UpperBound"), _bisected),
}
