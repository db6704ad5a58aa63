"""`keep`."""

from typing import Any, TypeVar

import tensorflow as tf

from loopgrad._base.notes import Mark
from loopgrad._base.tf_private import tf_settings, tf_values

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
        if (
            not tf.is_symbolic_tensor(leaf)
            or leaf.dtype in (tf.variant, tf.resource)
            or leaf.op.type == "Const"
        ):
            return leaf
        return tf.raw_ops.Identity(input=leaf, name=Mark.KEEP.value)

    def within(leaf: Any) -> Any:
        is_composite = isinstance(leaf, tf_values.CompositeTensor) and not isinstance(leaf, tf.Variable)
        return tf.nest.map_structure(marked, leaf, expand_composites=True) if is_composite else marked(leaf)

    return tensors if tf.executing_eagerly() else tf.nest.map_structure(within, tensors)
