"""What the forward function of a `defun` closes over, and so gets no gradient from its backward function.

Asking for such a gradient is a mistake, and raises. But TensorFlow builds the gradient of a function, a
conditional or a loop for all its inputs, before anyone asks. There it is found by differentiating `forward`.
"""

import contextlib

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LoopgradError, UnsupportedError
from loopgrad._base.tensors import Values, is_differentiable
from loopgrad._base.tf_private import tf_gradients, tf_settings, tf_tapes
from loopgrad._runtime.apply import pulled_back
from loopgrad._tracing.trace import TracedStep


class Closure:
    """For one call."""

    def __init__(self, traced: TracedStep) -> None:
        self.traced, step = traced, traced.step
        self.slots = {s for s in step.specs if s in traced.captures.externals and traced.reached([s])}
        # Whether `forward` has turned out to have no gradient of its own.
        self.opaque = any(node.type.startswith("PyFunc") for node in step.program.walk())

    def guarded(self, inputs: Values) -> Values:
        """`inputs`, with the closed-over values behind an op that raises when their gradient is asked for."""
        slots = (slot for slot in self.slots if is_differentiable(inputs[slot].dtype))
        return inputs | {slot: self._guarded(inputs[slot], slot) for slot in slots}

    def gradients(self, inputs: Values, cotangents: Values, wanted: frozenset[str]) -> Values:
        """What the guards are given. Where they let nothing pass, it only has to set them off."""
        slots = wanted & self.slots
        if slots and context.now().walking_graph and not self.opaque:
            with contextlib.suppress(LoopgradError):
                return pulled_back(self.traced, inputs, cotangents, slots, "defun")
            self.opaque = True
        return {slot: _undefined(inputs[slot]) for slot in slots}

    def _guarded(self, value: tf.Tensor, slot: str) -> tf.Tensor:
        captures = self.traced.captures
        external, variable = captures.externals[slot], captures.variables.get(slot)
        what = f"the variable {variable.name}" if variable is not None else f"a tensor of shape {value.shape}"
        message = (
            f"forward closes over {what}, for which backward gives no gradient. Pass it as an argument, "
            "or close over tf.stop_gradient of it."
        )
        is_watched = tf_tapes.is_watched(value)

        def is_asked_for() -> bool:
            # A tape watches every variable, and goes back to all that it watches, asked for or not.
            return any(source is external for source in tf_tapes.asked_for() or ())

        def rule(op: tf.Operation, gradient: tf.Tensor) -> list[tf.Tensor]:
            # The body of a loop is differentiated only for what the tape watches.
            is_taped = op.graph is tf.compat.v1.get_default_graph() and tf_tapes.asked_for() is not None
            if self.opaque or (is_watched or is_taped if variable is None else is_asked_for()):
                raise UnsupportedError(message)
            return [gradient]

        def for_tape(_: tf.Tensor) -> list[None]:
            if variable is None or tf_tapes.asked_for() is None or is_asked_for():
                raise UnsupportedError(message)
            return [None]

        with tf_tapes.stop_recording():
            guarded = tf.raw_ops.Identity(input=value)
        if not tf.executing_eagerly():
            tf_gradients.set_gradient_rule(guarded.op, rule)
        tf_tapes.record_operation("LoopgradClosure", [guarded], [value], for_tape)
        return guarded


def _undefined(like: tf.Tensor) -> tf.Tensor:
    with tf_settings.without_op_callbacks():
        zeros = tf.zeros_like(like)
        return zeros if like.dtype == tf.variant else zeros + tf.constant(float("nan"), like.dtype)
