"""`recompute`."""

from collections.abc import Callable
from typing import Any

from loopgrad._base import functions
from loopgrad._runtime.apply import apply
from loopgrad._tracing import calls


def recompute(fn: Callable[..., Any], *, input_signature: Any = None) -> Callable[..., Any]:
    """Make `fn` keep only its inputs for the gradient, and run again in the backward pass.

    The second run sees the same random draws and variable values, and has no effects.

    Examples:
      >>> block = loopgrad.recompute(lambda x: tf.nn.dropout(x, 0.5))
      >>> x = tf.ones([8])
      >>> with tf.GradientTape() as tape:
      ...     tape.watch(x)
      ...     y = block(x)
      >>> bool(tf.reduce_all(tape.gradient(y, x) == y))
      True

    Args:
      fn: Any function or layer. Its arguments and result may be nests of tensors and Python values.
      input_signature: As for `tf.function`. Without it, each call traces `fn`.
    """
    functions.require_function("fn", fn)
    tracer = calls.Tracer(fn, input_signature, "recompute", hand_written=False)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        call, traced, result = tracer(args, kwargs)
        return call.returned(result, apply(traced, call.arguments.tensors, "recompute"))

    return functions.like(fn, recomputed)
