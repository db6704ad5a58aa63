"""Moves rows between the list of a TensorArray and one dense tensor.

It avoids TensorListGather, which is also a scatter's gradient: vectorized, that op mixes up two axes.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.tensors import Count, dimension, larger, prepend, smaller, with_length
from loopgrad._base.tf_private import tf_gradients, tf_settings, tf_tapes, tf_values, tf_xla
from loopgrad._ir import sizes
from loopgrad._planner.counting import is_known_as
from loopgrad._runtime.apply import apply
from loopgrad._tracing.calls import Call

# The unwritten rows of a larger list are not filled with zeros.
_LARGEST_FILLED = 2**26


def _with_forward_mode(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """TensorFlow has none for the ops on lists. loopgrad's own ops have one for anything."""

    def call(*args: Any) -> tf.Tensor:
        is_moving = any(tf.is_tensor(arg) and tf_tapes.has_tangent(arg) for arg in args)
        if not is_moving:
            return function(*args)
        inner = Call(tf_settings.own_code(function), args, {}, None, hand_written=False)
        traced, result = inner.trace("lists")
        return inner.returned(result, apply(traced, inner.arguments.tensors, "lists"))

    return call


def _source(tensor: tf.Tensor) -> tf.Operation | None:
    """The op that made a list, if that is known."""
    while tf.is_symbolic_tensor(tensor) and tensor.op.type == "Identity":
        if tf_gradients.gradient_rule(tensor.op):
            break
        tensor = tensor.op.inputs[0]
    return tensor.op if tf.is_symbolic_tensor(tensor) else None


def unstacked_from(items: tf.Tensor) -> tf.Tensor | None:
    op = _source(items)
    return op.inputs[0] if op and op.type == "TensorListFromTensor" and op.inputs[0].shape.rank else None


def reserved(items: tf.Tensor) -> tf.Operation | None:
    """The op that made a list to which nothing has been written, if it is one."""
    op = _source(items)
    return op if op is not None and op.type == "TensorListReserve" else None


def has_known_rows(items: tf.Tensor) -> bool:
    """Whether XLA is sure to know the shape of its rows, or it has none yet."""
    op = _source(items)
    return op is not None and op.type in ("TensorListFromTensor", "TensorListReserve", "TensorListSetItem")


def length_of(items: tf.Tensor) -> tf.Tensor:
    op = reserved(items)
    return tensor_lists.length(items) if op is None else op.inputs[1]


@_with_forward_mode
def as_tensor(items: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    """All the rows, with zeros for those that have not been written."""
    if reserved(items) is not None:
        return tf.zeros(spec.shape, spec.dtype)
    return tensor_lists.stack(items, spec.dtype, spec.shape[1:], spec.shape[0])


@_with_forward_mode
def as_list(rows: tf.Tensor) -> tf.Tensor:
    return tensor_lists.unstack(rows, tf.shape(rows)[1:])


@_with_forward_mode
def written(items: tf.Tensor, first: Count, rows: tf.Tensor) -> tf.Tensor:
    """The list with these rows from `first` on. It has to be new, or have rows of their shape."""
    op, count, shape = reserved(items), dimension(rows, 0), tf.shape(rows)[1:]
    if op is None:
        old = tensor_lists.stack(items, rows.dtype, shape)
        return as_list(_spliced(old, first, rows))
    size = tf_values.static_value(op.inputs[1])
    is_sparse = size is not None and size * sizes.size(with_length(1, rows)) > _LARGEST_FILLED
    if is_known_as(first, 0) and is_known_as(count, size):
        return tensor_lists.unstack(rows, op.inputs[0])
    if is_known_as(first, 0) and is_sparse and not tf_xla.in_xla_context():
        items = tensor_lists.unstack(rows, op.inputs[0])
        return tf.raw_ops.TensorListResize(input_handle=items, size=larger(count, int(size)))
    after = op.inputs[1] - first - count
    before = tf.where(count > 0, first, smaller(first, op.inputs[1]))
    whole = tf.concat([_zeros(before, rows), rows, _zeros(larger(after, 0), rows)], 0)
    return tensor_lists.unstack(whole, op.inputs[0])


def _zeros(count: Count, like: tf.Tensor) -> tf.Tensor:
    return tf.zeros(prepend(count, tf.shape(like)[1:]), like.dtype)


def _spliced(old: tf.Tensor, first: Count, rows: tf.Tensor) -> tf.Tensor:
    count = dimension(rows, 0)
    gap = larger(first - tf.shape(old)[0], 0) * smaller(count, 1)
    return tf.concat([old[:first], _zeros(gap, rows), rows, old[first + count :]], 0)


@_with_forward_mode
def gathered(items: tf.Tensor, first: int, count: Count, shape: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    whole = tensor_lists.stack(items, dtype, shape)
    return whole[first : first + count]
