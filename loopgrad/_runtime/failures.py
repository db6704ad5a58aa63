"""Failures that show only in a kernel's results, and whose messages have figures in them."""

from typing import Any

import tensorflow as tf

from loopgrad._base.errors import LoopgradError
from loopgrad._base.tensors import Values, after, assertion, is_inexact
from loopgrad._base.tf_private import tf_settings, tf_tapes, tf_xla


def nan_unless(holds: tf.Tensor, values: Values) -> Values:
    """For a kernel. Where nothing can raise, NaN is all that tells of a failure."""
    inexact = {slot: tensor for slot, tensor in values.items() if is_inexact(tensor.dtype)}
    return values | {s: tf.where(holds, t, tf.constant(float("nan"), t.dtype)) for s, t in inexact.items()}


def required(holds: tf.Tensor, error: type[LoopgradError], message: list[Any], values: Values) -> Values:
    """`values`, once `holds` has been found true. `message` is text and scalar tensors in turn."""
    if tf_xla.in_xla_context():
        return values
    with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        if not tf.executing_eagerly():
            # As a user's assertion, which an enclosing compiled loop raises with its message.
            return after([assertion(holds, *message)], values)
        if not holds:
            raise error(" ".join(map(_text, message)))
    return values


def _text(part: str | tf.Tensor) -> str:
    if isinstance(part, str):
        return part
    return format(part.numpy(), "," if part.dtype.is_integer else ".3g")
