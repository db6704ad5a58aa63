"""Ops whose meaning XLA changes, written so that it keeps the meaning."""

import functools
import math
import platform
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._base.tensors import is_inexact
from loopgrad._ir import reads
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, Rule, as_it_is, rewritten
from loopgrad._xla.meaning import extremes, pools

_SELU_SCALE, _SELU_SCALE_ALPHA = 1.0507009873554805, 1.7580993408473768


def repaired(program: Program, target: Target) -> Program:
    exempt = extremes.in_logsumexp(program)

    def rule_for(node: Node) -> Rule | None:
        if node in exempt:
            return None
        if node.type in _NOT_IN_HALF:
            return _in_single_precision if node.specs[0].dtype == tf.float16 else None
        if node.type in _FOR_FLOATS and program.value_specs[node.inputs[0]].dtype.is_floating:
            return _FOR_FLOATS[node.type]
        return functools.partial(_cast, target) if node.type == "Cast" else _FOR_ALL.get(node.type)

    return rewritten(program, rule_for)


def _like(value: float, tensor: tf.Tensor) -> tf.Tensor:
    return tf.constant(np.array(value, tensor.dtype.as_numpy_dtype))


def _is_nan(x: tf.Tensor) -> tf.Tensor:
    """XLA's front end takes twenty times as long for the op `IsNan`."""
    return tf.not_equal(x, x)


def _maximum(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """`tf.maximum` of floats, which is NaN if either is, under XLA too."""
    return tf.where((x < y) | _is_nan(y), y, x)


def _minimum(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return tf.where((y < x) | _is_nan(y), y, x)


def _relu(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x < _like(0, x), _like(0, x), x)


def _extreme(node: Node, x: tf.Tensor, axes: tf.Tensor) -> Rewritten:
    options = {"axis": axes, "keep_dims": node.flag("keep_dims")}
    found = getattr(tf.raw_ops, node.type)(input=x, **options)
    return [tf.where(tf.raw_ops.Any(input=_is_nan(x), **options), _like(math.nan, x), found)]


def _at_least_finite(x: tf.Tensor) -> tf.Tensor:
    """A kernel that starts from the least finite number passes over all that is not greater, NaN too."""
    least = _like(x.dtype.min, x)
    return tf.where(x > least, x, least)


def _position(node: Node, x: tf.Tensor, axis: tf.Tensor) -> Rewritten:
    return [tf.argmax(_at_least_finite(x if node.type == "ArgMax" else -x), axis, node.specs[0].dtype)]


def _indicator(mask: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """XLA turns a product with a cast mask into a selection, in which 0 times NaN is 0."""
    return tf.where(mask, tf.ones([], dtype), tf.zeros([], dtype))


def _cast(target: Target, node: Node, x: tf.Tensor) -> Rewritten:
    dtype = node.specs[0].dtype
    if x.dtype.is_bool and is_inexact(dtype):
        return [_indicator(x, dtype)]
    # XLA saturates, as other processors do. An x86 gives the least integer, which is no valid index.
    wraps = platform.machine().lower() in ("x86_64", "amd64") and not target.on_gpu
    if wraps and x.dtype.is_floating and dtype in (tf.int32, tf.int64):
        x = tf.cast(x, tf.float32) if x.dtype == tf.float16 else x
        found = tf.cast(x, dtype)
        return [tf.where(x < _like(-float(dtype.min), x), found, _like(dtype.min, found))]
    return None


def _gradient(formula: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]) -> Rule:
    """These kernels conjugate, and give 0 for a zero cotangent even where the slope is infinite."""

    def rule(_: Node, y: tf.Tensor, cotangent: tf.Tensor) -> Rewritten:
        zero = _like(0, y)
        return [tf.where(tf.equal(cotangent, zero), zero, formula(tf.math.conj(y), cotangent))]

    return rule


def _modulus(_: Node, z: tf.Tensor) -> Rewritten:
    """XLA passes over a NaN in one part."""
    found, total = tf.abs(z), tf.abs(tf.math.real(z)) + tf.abs(tf.math.imag(z))
    return [tf.where(_is_nan(total), total, found)]


def _logarithm(node: Node, *inputs: tf.Tensor) -> Rewritten:
    """XLA would make `b * log(abs(a))` of `log(a ** b)`, and `a` of `log(exp(a))`. A selection parts them."""
    *factors, x = inputs
    return as_it_is(node, *factors, tf.where(x >= _like(0, x), x, _like(math.nan, x)))


def _cross_entropy(_: Node, logits: tf.Tensor, labels: tf.Tensor) -> Rewritten:
    """XLA takes 0 times an infinite logit for 0."""
    loss, slopes = tf.raw_ops.SoftmaxCrossEntropyWithLogits(features=logits, labels=labels)
    undefined = tf.reduce_any(tf.equal(labels, _like(0, labels)) & tf.math.is_inf(logits), -1)
    return [tf.where(undefined, _like(math.nan, loss), loss), slopes]


def _in_single_precision(node: Node, *inputs: tf.Tensor) -> Rewritten:
    """In float16, XLA's sigmoid is 0 below 0.0002, and the constants that it gathers underflow."""
    return [tf.cast(_NOT_IN_HALF[node.type](*(tf.cast(x, tf.float32) for x in inputs)), tf.float16)]


def _shift(node: Node, x: tf.Tensor, count: tf.Tensor) -> Rewritten:
    """The kernels clamp the count."""
    return as_it_is(node, x, tf.clip_by_value(count, _like(0, x), _like(8 * x.dtype.size - 1, x)))


def _power(_: Node, x: tf.Tensor, power: tf.Tensor) -> Rewritten:
    """XLA looks at only six bits of an integer power."""
    if not x.dtype.is_integer or ((known := tf.get_static_value(power)) is not None and np.all(known < 64)):
        return None
    one = result = _like(1, x)
    for _bit in range(int(x.dtype.max).bit_length()):
        result = tf.where(tf.equal(power & one, one), result * x, result)
        x, power = x * x, tf.bitwise.right_shift(power, one)
    return [result]


def _comparison(node: Node, x: tf.Tensor, y: tf.Tensor) -> Rewritten:
    """XLA draws two wrong conclusions from a single comparison, and none from a pair.

    It takes a square or an absolute value to be at least 0, even if it is NaN. And it miscounts the steps of
    a loop that compares its counter with a constant, if the counter grows by more than 1.
    """
    low, high = (x, y) if node.type.startswith("Less") else (y, x)
    may_count = x.dtype.is_integer and x.shape.num_elements() in (1, None)
    if node.type.endswith("Equal"):
        return [(low < high) | tf.equal(x, y)] if may_count or x.dtype.is_floating else None
    return [(low <= high) & tf.not_equal(x, y)] if may_count else None


def _gather_or_zero(node: Node, whole: tf.Tensor, indices: tf.Tensor) -> Rewritten:
    if not reads.ignores_bad_indices(node.attrs):
        return None
    limits = tf.shape(whole, tf.int64)[: tf.shape(indices)[-1]]
    wide = tf.cast(indices, tf.int64)
    valid = tf.reduce_all((wide >= tf.zeros_like(limits)) & (wide < limits), -1)
    found = tf.gather_nd(whole, tf.where(valid[..., None], indices, _like(0, indices)))
    shape = tf.concat([tf.shape(valid), tf.ones([tf.rank(found) - tf.rank(valid)], tf.int32)], 0)
    return [tf.where(tf.reshape(valid, shape), found, tf.zeros([], found.dtype))]


_NOT_IN_HALF = {"Sigmoid": tf.sigmoid, "Mul": tf.multiply, "RealDiv": tf.realdiv}
_FOR_FLOATS: dict[str, Rule] = {
    "Maximum": lambda _, x, y: [_maximum(x, y)],
    "Minimum": lambda _, x, y: [_minimum(x, y)],
    "Max": _extreme,
    "Min": _extreme,
    "ArgMax": _position,
    "ArgMin": _position,
    "Relu": lambda _, x: [_relu(x)],
    "Relu6": lambda _, x: [_minimum(_relu(x), _like(6, x))],
    "ReluGrad": lambda _, g, x: [g * _indicator(x > _like(0, x), g.dtype)],
    "Relu6Grad": lambda _, g, x: [g * _indicator((x > _like(0, x)) & (x < _like(6, x)), g.dtype)],
    "EluGrad": lambda _, g, y: [tf.where(y < _like(0, y), (y + _like(1, y)) * g, g)],
    "SeluGrad": lambda _, g, y: [
        g * tf.where(y >= _like(0, y), _like(_SELU_SCALE, y), y + _like(_SELU_SCALE_ALPHA, y))
    ],
    "Log": _logarithm,
    "Xlogy": _logarithm,
    "SoftmaxCrossEntropyWithLogits": _cross_entropy,
    "MaxPool": lambda node, x: as_it_is(node, _at_least_finite(x)),
    "MaxPoolGrad": pools.gradient,
    "MaxPoolGradGrad": pools.tangent,
}

_FOR_ALL: dict[str, Rule] = {
    **dict.fromkeys(("Less", "LessEqual", "Greater", "GreaterEqual"), _comparison),
    "LeftShift": _shift,
    "RightShift": _shift,
    "Pow": _power,
    "GatherNd": _gather_or_zero,
    "ComplexAbs": _modulus,
    "SqrtGrad": _gradient(lambda y, g: _like(0.5, y) * g / y),
    "RsqrtGrad": _gradient(lambda y, g: _like(-0.5, y) * (g * y) * (y * y)),
    "ReciprocalGrad": _gradient(lambda y, g: -g * (y * y)),
}
