"""Gradients that stand in for TensorFlow's within a body, where those are missing, wrong or not linear."""

import math
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.tf_private import tf_gradients, tf_xla
from loopgrad._ir.program import Gradient
from loopgrad._tracing.reader import GradientRule


def attach(operations: Iterable[tf.Operation]) -> None:
    """Give these ops such a gradient, unless they have the user's."""
    for op in operations:
        if op.type in _RULES and tf_gradients.gradient_rule(op) is None:
            tf_gradients.set_gradient_rule(op, GradientRule(_RULES[op.type], Gradient.BUILT_IN))


def _update_slice_gradient(op: tf.Operation, cotangent: tf.Tensor) -> list[tf.Tensor | None]:
    """Under XLA, TensorFlow writes the gradient of a slice with an op that has none of its own."""
    _, update, start = op.inputs
    rest = tf_xla.update_slice(cotangent, tf.zeros_like(update), start)
    part = tf.slice(cotangent, start, tf.shape(update, start.dtype))
    part.set_shape(update.shape)
    return [rest, part, None]


def _list_gather_gradient(op: tf.Operation, cotangent: tf.Tensor) -> list[tf.Tensor | None]:
    """Add up the cotangents of an index that is repeated. TensorFlow's own gradient keeps only the last."""
    items, indices, _ = op.inputs
    rows = tf.convert_to_tensor(cotangent)
    empty = tensor_lists.reserve_like(items, tensor_lists.length(items), rows.dtype)
    distinct, places = tf.unique(indices)
    totals = tf.math.unsorted_segment_sum(rows, places, tf.size(distinct))
    found = tf.raw_ops.TensorListScatterIntoExistingList(input_handle=empty, tensor=totals, indices=distinct)
    return [found, None, None]


def _running_logsumexp_gradient(op: tf.Operation, cotangent: tf.Tensor) -> list[tf.Tensor | None]:
    """TensorFlow's takes the logarithm of the cotangent, and so has no derivative where that is 0."""
    options = {"axis": op.inputs[1], "exclusive": op.get_attr("exclusive")}
    weights = tf.convert_to_tensor(cotangent)
    return [_running_sum(weights, -op.outputs[0], op.inputs[0], not op.get_attr("reverse"), options), None]


def _running_sum(weights: tf.Tensor, inner: tf.Tensor, outer: tf.Tensor, reverse: bool, options: Any) -> Any:
    """Compute `exp(outer) * cumsum(weights * exp(inner))` without overflow, and give it its derivatives."""

    # A leading -inf makes `inner` infinite. That is kept from the sum, whose guard it would fail.
    is_infinite = tf.equal(inner, math.inf)
    is_reached = tf.cumsum(tf.cast(is_infinite, tf.int32), reverse=reverse, **options) > 0

    def of_positive(signed: tf.Tensor) -> tf.Tensor:
        logarithms = tf.where(signed > 0, tf.math.log(signed), tf.constant(signed.dtype.min, signed.dtype))
        terms = tf.where(is_infinite, tf.zeros_like(inner), logarithms + inner)
        running = tf.math.cumulative_logsumexp(terms, reverse=reverse, **options)
        return tf.exp(tf.where(is_reached, tf.constant(math.inf, signed.dtype), running) + outer)

    def gradient(op: tf.Operation, cotangent: tf.Tensor, *_: Any) -> list[tf.Tensor | None]:
        cotangent = tf.convert_to_tensor(cotangent)
        pulled = _running_sum(cotangent, outer, inner, not reverse, options)
        return [None, pulled, weights * pulled, cotangent * op.outputs[0]]

    total = tf.identity_n(
        [tf.stop_gradient(of_positive(weights) - of_positive(-weights)), weights, inner, outer]
    )[0]
    tf_gradients.set_gradient_rule(total.op, GradientRule(gradient, Gradient.TRUSTED))
    return total


_RULES = {
    "CumulativeLogsumexp": _running_logsumexp_gradient,
    "TensorListGather": _list_gather_gradient,
    "XlaDynamicUpdateSlice": _update_slice_gradient,
}
