"""`recompute`, and `keep`, which exempts a tensor from it."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

from loopgrad._base import arguments
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import map_tensors
from loopgrad._base.tf_private import tf_settings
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
    arguments.require_function("fn", fn)
    tracer = calls.Tracer(fn, input_signature, "recompute", hand_written=False)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        call, traced, result = tracer(args, kwargs)
        return call.returned(result, apply(traced, call.arguments.tensors, "recompute"))

    return arguments.like(fn, recomputed)


Nest = TypeVar("Nest")


@tf_settings.own_code
def keep(tensors: Nest) -> Nest:
    """Have a loop's body, or a function under `recompute`, store these tensors and not compute them again.

    Examples:
      >>> def step(x, a):
      ...     return tf.tanh(loopgrad.keep(tf.linalg.solve(a, x))), None
      >>> report = loopgrad.explain(lambda a: loopgrad.scan(step, tf.ones([4, 1]), a), tf.ones([100, 4, 4]))
      >>> report.loops[0].kept_bytes
      1600

    Use what it returns, which is the same nest. Gradients flow through it. Elsewhere it does nothing.
    """

    def marked(leaf: Any) -> Any:
        is_computed = tf.is_symbolic_tensor(leaf) and leaf.op.type != "Const"
        if not is_computed or leaf.dtype in (tf.variant, tf.resource):
            return leaf
        return tf.raw_ops.Identity(input=leaf, name=Mark.KEEP.value)

    return tensors if tf.executing_eagerly() else map_tensors(marked, tensors)
