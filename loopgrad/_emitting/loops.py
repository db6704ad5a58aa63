"""The `tf.while_loop` that kernels are made of."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._base.tf_private import tf_xla


def repeated(
    condition: Callable[..., Any], body: Callable[..., Any], state: Any, shapes: Any, parallel: int = 1
) -> tuple[Any, ...]:
    """The last state. A tensor that the body hands back untouched is the one that went in.

    If such a tensor is a constant, XLA's front end loses a loop that takes it from an earlier loop.
    """
    untouched: list[bool] = []

    def step(*old: Any) -> Any:
        new = body(*old)
        untouched[:] = [a is b for a, b in zip(tf.nest.flatten(old), tf.nest.flatten(new))]
        return new

    last = tuple(tf.while_loop(condition, step, state, shapes, parallel_iterations=parallel))
    leaves = zip(tf.nest.flatten(state), tf.nest.flatten(last), untouched)
    return tf.nest.pack_sequence_as(last, [old if same else _apart(new) for old, new, same in leaves])


def _apart(result: tf.Tensor) -> tf.Tensor:
    """For each result that an enclosing loop hands on directly, XLA's front end would read the body again."""
    return (
        tf.raw_ops.Snapshot(input=result) if result.dtype.is_floating and tf_xla.in_xla_context() else result
    )
