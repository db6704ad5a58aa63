"""`defun`."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._api import contract
from loopgrad._base import arguments
from loopgrad._base.tensors import Values, is_inexact, or_zeros
from loopgrad._base.tf_private import tf_settings
from loopgrad._runtime.apply import apply, compute, with_plain_draws
from loopgrad._runtime.bind import bind
from loopgrad._runtime.closures import Closure
from loopgrad._runtime.plan import Results, commit
from loopgrad._tracing import calls
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.trace import TracedStep


def defun(
    forward: Callable[..., Any], backward: Callable[[Any, Any, Any], Any], *, input_signature: Any = None
) -> Callable[..., Any]:
    """Bind a function and its hand-written gradient into one op, which keeps only its arguments and result.

    Examples:
      >>> product = loopgrad.defun(lambda a, b: a * b, lambda inputs, y, dy: (dy * inputs[1], dy * inputs[0]))
      >>> x = tf.Variable(3.0)
      >>> with tf.GradientTape() as tape:
      ...     y = product(x, x)
      >>> float(tape.gradient(y, x))
      6.0

    Args:
      forward: Any TensorFlow function. Whatever needs a gradient must be an argument.
      backward: `backward(inputs, outputs, output_grads)` gets the tuple of arguments, and the result and
        its gradient. It returns one gradient for each argument, None where there is none.
      input_signature: As for `tf.function`. Without it, each call traces the two functions.
    """
    arguments.require_function("forward", forward)
    arguments.require_backward(backward)
    tracer = calls.Tracer(forward, input_signature, "defun", hand_written=True)

    def defined(*args: Any, **kwargs: Any) -> Any:
        call, traced, result = tracer(args, kwargs)
        traced, inputs = with_plain_draws(traced, call.arguments.tensors)
        closure, slots = Closure(traced), traced.step.outputs
        inputs = closure.guarded(traced.complete(inputs))
        pull = functools.partial(_pull, call.without_tensors(), traced, result, backward, closure)
        results = bind(inputs, compute(traced, inputs, "defun"), slots, pull, kept=slots)
        return call.returned(result, commit([traced], inputs, results))

    return arguments.like(forward, defined)


def _pull(
    call: calls.Call,
    traced: TracedStep,
    result: calls.Packed,
    backward: Callable[..., Any],
    closure: Closure,
    inputs: Values,
    kept: Results,
    cotangents: Values,
    wanted: frozenset[str],
) -> Values:
    step, outputs = traced.step, kept.outputs
    names = {slot: step.cotangent_slot(slot) for slot in outputs if is_inexact(outputs[slot].dtype)}

    def function(values: Values) -> Values:
        given = result.pack({slot: values[name] for slot, name in names.items()}, others=False)
        returned = tf_settings.users_code(backward)(call.arguments.pack(values), result.pack(values), given)
        found = contract.gradients(call, returned, values, lambda g, d: tf.convert_to_tensor(g, dtype_hint=d))
        return {step.gradient_slot(slot): gradient for slot, gradient in found.items()}

    specs = call.specs | step.output_specs | {name: step.output_specs[slot] for slot, name in names.items()}
    # The forward trace outlives the call only under an input_signature, and then so does this one.
    pulled = traced.trace.backward.get(None, lambda: trace_step(function, specs, traced.captures, backward))
    given = {name: or_zeros(cotangents, slot, outputs) for slot, name in names.items()}
    drawn = {*step.keys, *step.streams}
    values = {slot: tensor for slot, tensor in inputs.items() if slot not in drawn} | outputs | given
    found = apply(pulled, values, "defun_backward")
    gradients = {slot: found[name] for slot in wanted if (name := step.gradient_slot(slot)) in found}
    return gradients | closure.gradients(inputs | kept.logs, cotangents, wanted)
