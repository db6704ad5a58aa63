"""Keeps XLA from merging one floating-point op with the next.

Its simplifier makes `x / (y * z)` of `x / y / z`, and its code generator rounds `a * b + c` only once. Each
such merger can move an overflow, an underflow or an exact cancellation. A fence between the two ops hides the
first from both. tests/lowering/test_arithmetic.py tries the pairs of ops, on TensorFlow 2.18 and 2.22.
"""

import functools
import math
import weakref
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._lowering.expansions import Expanded, as_it_is, expand
from loopgrad._planning.target import Target

# Ops that only move entries, and across which XLA may still merge two others.
_MOVING = {
    *("BroadcastTo", "Cast", "Conj", "EnsureShape", "ExpandDims", "Identity", "Neg", "PreventGradient"),
    *("Reshape", "ReverseV2", "Slice", "Snapshot", "Split", "SplitV", "Squeeze", "StopGradient"),
    *("StridedSlice", "Tile", "Transpose", "Unpack"),
}
_SUMS = {"Add", "AddN", "AddV2", "BiasAdd", "Sub"}
_QUOTIENTS = {"Div", "DivNoNan", "Inv", "RealDiv", "Reciprocal", "Xdivy"}
_PRODUCTS = {"Mul", "MulNoNan", "Square"}
# XLA writes each of these with a multiplication last.
_ENDS_IN_PRODUCT = _PRODUCTS | {"Mean", "Pow", "SigmoidGrad", "SquaredDifference", "TanhGrad"}
# It has rules for a product of two results of one of these.
_POWERS = {"Abs", "Exp", "Pow", "Rsqrt", "Sqrt"}
# No rule of a quotient, a power or a root looks into any of these.
_OPAQUE = _SUMS | {"Const", "GatherV2", "Placeholder", "SelectV2", "Sum"}


def fenced(program: Program, _: Target) -> Program:
    def is_fenced(node: Node) -> bool:
        # TensorFlow itself adds up the parts of a gradient in no fixed order.
        return node.type in _RULES and not (node.derived and node.type == "AddN")

    return expand(program, lambda node: _with_fences if is_fenced(node) else None)


def fence(x: tf.Tensor) -> tf.Tensor:
    """Return `x` through a selection, which XLA fuses with its neighbours but cannot see through."""
    return tf.where(tf.not_equal(x, x), tf.constant(np.array(math.nan, x.dtype.as_numpy_dtype)), x)


def _with_fences(node: Node, *operands: tf.Tensor) -> Expanded:
    if not is_inexact(operands[0].dtype):
        return None
    if node.type == "Mul" and (doubled := _by_doubling(*operands)) is not None:
        return [doubled]
    new = _RULES[node.type](*operands)
    return None if all(a is b for a, b in zip(new, operands)) else as_it_is(node, *new)


def _by_doubling(*factors: tf.Tensor) -> tf.Tensor | None:
    """Write a product with 2 or 4 as sums, which round and overflow alike, and need no fence after them."""
    for constant, x in (factors, factors[::-1]):
        value = tf.get_static_value(_captured(constant)) if constant.shape.rank == 0 else None
        if value in (2, 4) and x.dtype in ops.FULL and _maker(x).type not in _ENDS_IN_PRODUCT | _QUOTIENTS:
            twice = x + x
            return twice if value == 2 else twice + twice
    return None


def _maker(x: tf.Tensor) -> tf.Operation:
    """Find the op that computes the entries of `x`."""
    while x.op.type in _MOVING:
        x = x.op.inputs[x.op.type == "Split"]
    return x.op


def _captured(x: tf.Tensor) -> tf.Tensor:
    """Follow an input of a loop's body or of a function to the tensor of an enclosing graph that it takes."""
    captures = getattr(x.graph, "captures", ()) if x.op.type == "Placeholder" else ()
    return next(
        (_captured(outer) for outer, inner in captures if inner is x and tf.is_symbolic_tensor(outer)), x
    )


_constants: weakref.WeakKeyDictionary[tf.Graph, dict[str, bool]] = weakref.WeakKeyDictionary()


def _is_constant(x: tf.Tensor, depth: int = 16) -> bool:
    """Tell whether XLA knows the value. A constant of an enclosing graph may be moved into a loop."""
    known = _constants.setdefault(x.graph, {})
    if x.name not in known:
        op = x.op
        if op.type == "Placeholder":
            known[x.name] = (outer := _captured(x)) is not x and _is_constant(outer)
        elif op.type == "Const" or ops.has(op, ops.MEASURES | ops.ZERO) or op.type == "OnesLike":
            known[x.name] = True
        elif depth == 0:
            return False
        else:
            known[x.name] = bool(op.inputs) and all(_is_constant(each, depth - 1) for each in op.inputs)
    return known[x.name]


def _has_constant(x: tf.Tensor, types: set[str]) -> bool:
    """Tell whether `x` varies, and comes from an op of these types that has a constant operand."""
    op = _maker(x)
    return op.type in types and not _is_constant(x) and any(map(_is_constant, op.inputs))


def _is_scaled(x: tf.Tensor) -> bool:
    return _has_constant(x, {"Mean", "Mul", "MulNoNan", *_QUOTIENTS})


def _where(is_needed: Callable[[tf.Tensor], bool], *operands: tf.Tensor) -> list[tf.Tensor]:
    return [fence(x) if is_needed(x) and not _is_constant(x) else x for x in operands]


def _terms(*terms: tf.Tensor) -> list[tf.Tensor]:
    """XLA would fuse a product into the sum, and add the constants of `(x + c) + d` first."""
    adds_constant = any(map(_is_constant, terms))
    return _where(
        lambda x: (
            _maker(x).type in _ENDS_IN_PRODUCT or _is_scaled(x) or (adds_constant and _has_constant(x, _SUMS))
        ),
        *terms,
    )


def _factors(*factors: tf.Tensor) -> list[tf.Tensor]:
    """XLA would multiply constants and scalars first, and make `exp(x + y)` of `exp(x) * exp(y)`."""
    makers = {_maker(x).type for x in factors}
    if len(makers) == 1 and makers <= _POWERS:
        return _where(lambda _: True, *factors)
    joins = any(_is_constant(x) or _is_broadcast(x, *factors) for x in factors) or all(
        map(_is_scaled, factors)
    )
    return _where(
        lambda x: joins and ((_is_scaled(x) and not _is_doubled(x)) or ops.has(_maker(x), ops.PRODUCT)),
        *factors,
    )


def _is_doubled(x: tf.Tensor) -> bool:
    """Tell whether `x` is twice a tensor, as in a square's gradient. Moving that factor rounds nothing."""
    op = _maker(x)
    return op.type == "Mul" and any(np.all(tf.get_static_value(_captured(each)) == 2) for each in op.inputs)


def _is_broadcast(x: tf.Tensor, *operands: tf.Tensor) -> bool:
    """Tell whether an op on these operands may repeat the entries of `x`."""
    if not x.shape.is_fully_defined() or any(x.shape != other.shape for other in operands):
        shape = functools.reduce(tf.broadcast_static_shape, (other.shape for other in operands))
        if not shape.is_fully_defined() or x.shape.num_elements() != shape.num_elements():
            return True
    while x.op.type in _MOVING - {"BroadcastTo", "Tile"}:
        x = x.op.inputs[x.op.type == "Split"]
    return x.op.type in ("BroadcastTo", "Fill", "Tile")


def _quotient(*operands: tf.Tensor, sees_zero: bool = False) -> list[tf.Tensor]:
    """XLA would make one division of two, and multiply by the reciprocal of what is constant or repeated."""
    is_inverted = _is_constant(operands[-1]) or _is_broadcast(operands[-1], *operands)
    *numerators, denominator = _root(*operands)
    if numerators and is_inverted and not _has_exact_reciprocal(operands[-1]):
        # Where the numerator is NaN, so is the quotient, unless the op has a result of its own for zero.
        is_nan = tf.not_equal(numerators[0], numerators[0])
        is_nan = is_nan & tf.not_equal(denominator, tf.zeros([], denominator.dtype)) if sees_zero else is_nan
        denominator = tf.where(is_nan, numerators[0], denominator)
    return [*numerators, denominator]


def _has_exact_reciprocal(constant: tf.Tensor) -> bool:
    value = tf.get_static_value(_captured(constant))
    if value is None or not constant.dtype.is_floating:
        return False
    fractions, exponents = np.frexp(np.abs(np.asarray(value, float)))
    return bool(
        np.all((fractions == 0.5) & (np.abs(exponents) < math.frexp(float(constant.dtype.max))[1] - 2))
    )


# XLA would make `abs(x)` of `sqrt(x * x)`, and one power of two.
_root = functools.partial(_where, lambda x: _maker(x).type not in _OPAQUE)

_RULES: dict[str, Callable[..., list[tf.Tensor]]] = {
    **dict.fromkeys((*_SUMS, "SquaredDifference"), _terms),
    **dict.fromkeys(_PRODUCTS, _factors),
    **dict.fromkeys(_QUOTIENTS, _quotient),
    "DivNoNan": functools.partial(_quotient, sees_zero=True),
    **dict.fromkeys(("Pow", "Rsqrt", "Sqrt"), _root),
}
