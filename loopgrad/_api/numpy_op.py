"""`numpy_op`."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._api import contract
from loopgrad._base import arguments
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad._base.tensors import Values, is_inexact, leaves_with_names, or_zeros, spec_of
from loopgrad._base.tf_private import tf_graphs, tf_tapes, tf_values, tf_xla
from loopgrad._runtime.bind import bind
from loopgrad._runtime.plan import Results
from loopgrad._tracing import calls

_INSTEAD = "Write it with TensorFlow ops and loopgrad.defun instead."


def numpy_op(
    forward: Callable[..., Any], backward: Callable[[Any, Any, Any], Any], *, output_signature: Any = None
) -> Callable[..., Any]:
    """Make a differentiable op of two pure NumPy functions.

    Examples:
      >>> sine = loopgrad.numpy_op(lambda x: np.sin(x), lambda inputs, y, dy: dy * np.cos(inputs[0]))
      >>> x = tf.Variable(0.0)
      >>> with tf.GradientTape() as tape:
      ...     y = sine(x)
      >>> float(tape.gradient(y, x))
      1.0

    Args:
      forward: Gets an array for each tensor among its arguments, and returns a nest of arrays.
      backward: As for `defun`, on arrays.
      output_signature: A nest of `tf.TensorSpec`, or a function from the arguments' specs to one. It
        defaults to the first argument's spec, and is checked at run time.
    """
    arguments.require_function("forward", forward)
    arguments.require_backward(backward)

    def op(*args: Any, **kwargs: Any) -> Any:
        if tf_xla.in_xla_context():
            raise UnsupportedError(
                f'XLA cannot compile a numpy_op. Leave jit_compile at "auto" or off. Or: {_INSTEAD}'
            )
        tf_graphs.refuse_export([f"A numpy_op runs Python, which a SavedModel cannot hold. {_INSTEAD}"])
        call = calls.Call(forward, args, kwargs, None, hand_written=True)
        inputs = call.arguments.tensors
        return _NumpyOp(call.without_tensors(), backward, _signature(call, output_signature))(inputs)

    return arguments.like(forward, op)


def _signature(call: calls.Call, declared: Any) -> Any:
    specs = call.arguments.pack(call.specs)
    signature = specs[0] if declared is None and specs else declared
    signature = call.invoke(signature, specs) if callable(signature) else signature
    if not all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(signature)):
        found = "The first argument is no tensor" if declared is None else f"output_signature is {signature}"
        raise LoopgradTypeError(
            f"{found}. Describe the result with output_signature, a nest of tf.TensorSpec."
        )
    return signature


def _run(function: Callable[[Values], Values], inputs: Values, specs: dict[str, tf.TensorSpec]) -> Values:
    """Call a function of arrays. In a graph, a result that it leaves out has to be zeros."""
    with tf_tapes.stop_recording():
        if tf.executing_eagerly():
            # Copies, so that code which works in place cannot change a tensor.
            arrays = function({slot: np.array(tensor) for slot, tensor in inputs.items()})
            return {slot: tf.constant(arrays[slot]) for slot in specs if slot in arrays}
        slots = list(inputs)

        def flat(*values: Any) -> list[Any]:
            given = dict(zip(slots, map(np.array, values)))
            arrays = function(given)
            return [arrays[slot] if slot in arrays else np.zeros_like(given[slot]) for slot in specs]

        dtypes = [spec.dtype for spec in specs.values()]
        results = tf.numpy_function(flat, list(inputs.values()), dtypes, stateful=False)
        for result, spec in zip(results := tf.nest.flatten(results), specs.values()):
            result.set_shape(spec.shape)
        return dict(zip(specs, results))


def _array(value: Any, dtype: tf.DType) -> np.ndarray:
    is_plain = type(value) in (bool, int, float, complex)
    # A copy: the user may use their buffer again, and tf.numpy_function would share it.
    return np.array(value, dtype.as_numpy_dtype if is_plain else None)


def _refuse(*_: Any) -> Values:
    raise UnsupportedError(f"A numpy_op has no second derivative, and no forward mode. {_INSTEAD}")


class _NumpyOp:
    def __init__(self, call: calls.Call, backward: Callable[..., Any], signature: Any) -> None:
        self.call, self.user_backward, self.signature = call, backward, signature
        self.specs = {f"y{i}": spec for i, spec in enumerate(tf.nest.flatten(signature))}
        self.cotangent_slots = {slot: f"d{slot}" for slot in self.specs}

    def __call__(self, inputs: Values) -> Any:
        outputs = _run(self._forward_arrays, inputs, self.specs)
        results = bind(inputs, Results(outputs), self.specs, self._backward, kept=self.specs)
        return self._packed(results.outputs)

    def _packed(self, values: Values, slots: Iterable[str] = ()) -> Any:
        return tf.nest.pack_sequence_as(self.signature, [values.get(slot) for slot in slots or self.specs])

    def _forward_arrays(self, arrays: Values) -> Values:
        result = self.call.invoke(self.call.fn, self.call.arguments.pack(arrays))
        try:
            leaves = tf_values.flatten_up_to(self.signature, result, check_types=False)
        except (TypeError, ValueError):
            raise LoopgradTypeError(
                f"forward's result lacks the structure of {self.signature}. Describe it with "
                "output_signature."
            ) from None
        outputs = {}
        for slot, (name, spec), leaf in zip(self.specs, leaves_with_names(self.signature, "result"), leaves):
            array = outputs[slot] = _array(leaf, spec.dtype)
            if tf.as_dtype(array.dtype) != spec.dtype or not spec.shape.is_compatible_with(array.shape):
                error = LoopgradValueError if tf.as_dtype(array.dtype) == spec.dtype else LoopgradTypeError
                raise error(
                    f"forward's {name} has dtype {array.dtype} and shape {array.shape}, where "
                    f"{spec.dtype.name} "
                    f"and {spec.shape} were expected. Convert it, or describe it with output_signature."
                )
        return outputs

    def _backward_arrays(self, arrays: Values) -> Values:
        cotangents = self._packed(arrays, self.cotangent_slots.values())
        returned = self.user_backward(self.call.arguments.pack(arrays), self._packed(arrays), cotangents)
        return contract.gradients(self.call, returned, arrays, _array)

    def _backward(self, inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
        slots = (slot for slot, output in kept.outputs.items() if is_inexact(output.dtype))
        given = {self.cotangent_slots[slot]: or_zeros(cotangents, slot, kept.outputs) for slot in slots}
        values = inputs | kept.outputs | given
        gradients = _run(self._backward_arrays, values, {s: spec_of(inputs[s]) for s in sorted(wanted)})
        return bind(values, Results(gradients), gradients, _refuse).outputs
