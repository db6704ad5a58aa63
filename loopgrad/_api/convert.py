"""`convert`."""

import functools
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from loopgrad._api.options import checked_jit_compile, parsed_offload
from loopgrad._base import arguments, units
from loopgrad._base.arguments import checked_count, require_flags
from loopgrad._base.tf_private import tf_functions, tf_settings
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.running import run_function
from loopgrad._runtime.offloading.conditions import usable


@tf_settings.own_code
def convert(
    fn: Callable[..., Any] | None = None,
    *,
    checkpoints: int | str = "auto",
    memory_limit: int | str | None = None,
    offload: str | os.PathLike[str] | None = None,
    jit_compile: bool | str = "auto",
    strict: bool = False,
) -> Any:
    """Make `fn` a `tf.function` whose gradient holds little.

    Its loops store checkpoints, its huge tensors are computed in slices, and deep graphs are recomputed.

    Examples:
      >>> @loopgrad.convert
      ... def decayed(x):
      ...     for _ in tf.range(1000):
      ...         x = tf.sin(x)
      ...     return x
      >>> loopgrad.explain(decayed, tf.ones([1000])).loops[0].body_runs
      2000

    The tape may stand inside `fn` or outside it. It is also a decorator that takes the options.

    Args:
      fn: Any function, method or layer.
      checkpoints: For each loop, the most carries to store, "all" for one a step, or "auto".
      memory_limit: A bound on the working memory of the whole gradient.
      offload: "host" or a directory, to which the checkpoints go. Only those of one segment stay. Outside
        loops, it is used if the limit needs it.
      jit_compile: Whether to compile with XLA. "auto" does so where that keeps the meaning and pays.
      strict: Whether a loop that cannot be converted, or a huge tensor that stays whole, raises. Otherwise
        such a loop stays, with a `LoopgradWarning`.
    """
    conversion = checked_conversion(checkpoints, memory_limit, offload, jit_compile, strict)

    def decorate(fn: Callable[..., Any]) -> Any:
        arguments.require_function("fn", fn)
        own = replace(conversion, warned=set())

        def converted(*args: Any, **kwargs: Any) -> Any:
            return run_function(functools.partial(tf_settings.users_code(fn), *args, **kwargs), own)

        is_function = isinstance(fn, tf.types.experimental.PolymorphicFunction)
        signature = getattr(fn, "input_signature", None) if is_function else None
        # TensorFlow can vectorize its own loops, and differentiate the result. So there they are left.
        wrapper = arguments.like(fn, converted)
        return tf_functions.function_like(wrapper, input_signature=signature, autograph=False)

    return tf_settings.own_code(decorate) if fn is None else decorate(fn)


def checked_conversion(
    checkpoints: Any, memory_limit: Any, offload: Any, jit_compile: Any, strict: Any
) -> Conversion:
    require_flags(strict=strict)
    count = checked_count("checkpoints", checkpoints, ("auto", "all"))
    limit, place = units.parse(memory_limit), usable(parsed_offload(offload))
    return Conversion(count, limit, place, checked_jit_compile(jit_compile), strict, given_limit=limit)
