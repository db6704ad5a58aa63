"""Makes XLA's CPU code compute a value once, and not again within whatever uses it."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import Cache
from loopgrad._base.tensors import spec_of

_functions: Cache[Any] = Cache(256, lambda function: function.structured_input_signature)


def computed_once(tensor: tf.Tensor) -> tf.Tensor:
    """Hand `tensor` through a loop that takes no step, which XLA cannot tell and does not fuse across.

    An optimization barrier would not do: older releases remove it before they fuse.
    """
    return computed_together([tensor])[0]


def computed_together(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Put one barrier behind them all. Whatever uses one of them then runs after all that they are made from."""
    specs = tuple(map(spec_of, tensors))
    return _functions.get(specs, lambda: _function(specs))(*tensors)


def never(tensor: tf.Tensor) -> tf.Tensor:
    """False, though XLA has to compute `tensor` to find out."""
    first = tf.reduce_sum(tf.reshape(tensor, [-1])[:1])
    return (first < 0) & (first > 0)


def _function(specs: Sequence[tf.TensorSpec]) -> Any:
    """Barriers of one shape share it, since XLA's front end is slow on a program with many loops."""

    def barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
        return tf.while_loop(
            lambda first, *_: never(first),
            lambda *each: [-t for t in each],
            list(tensors),
            parallel_iterations=1,
        )

    with tf.init_scope():
        function = tf.function(barrier, autograph=False, experimental_attributes={"_noinline": True})
        return function.get_concrete_function(*specs)
