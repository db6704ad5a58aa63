"""Checks, calls and wraps the functions that users pass."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad._base.errors import LoopgradTypeError
from loopgrad._base.tf_private import tf_settings


def require_function(name: str, value: Any) -> None:
    if not callable(value):
        raise LoopgradTypeError(f"{name} must be a function, but is {value!r}. Pass it without calling it.")


def require_backward(backward: Any) -> None:
    require_function("backward", backward)
    try:
        signature_of(backward).bind(None, None, None)
    except TypeError:
        raise LoopgradTypeError(
            f"backward takes {signature_of(backward)}, but is called as backward(inputs, outputs, "
            "output_grads). Give it those three parameters."
        ) from None


def call_body(body: Callable[..., Any], usage: str, *args: Any) -> Any:
    """Call a loop's `body` under AutoGraph. `usage` shows how the loop calls it."""
    try:
        return tf_settings.users_code(body)(*args)
    except TypeError:
        # Only now, since a decorator may take other arguments than its signature says.
        try:
            signature_of(body).bind(*args)
        except TypeError:
            raise LoopgradTypeError(
                f"{usage.partition('(')[0]} takes {signature_of(body)}, but is called as {usage}, with "
                f"{len(args)} argument{'s' * (len(args) != 1)}. Give it a parameter for each, and close over "
                "anything else."
            ) from None
        raise


def like(fn: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper` under the name and signature of `fn`, out of AutoGraph's way."""
    wrapper = functools.update_wrapper(tf_settings.own_code(wrapper), fn, updated=())
    # A tf.function that is given the wrapper as an argument would replace it with what it wraps.
    del wrapper.__wrapped__
    wrapper.__signature__ = signature_of(fn)  # type: ignore[attr-defined]
    return wrapper


def signature_of(fn: Callable[..., Any]) -> inspect.Signature:
    if not isinstance(fn, np.ufunc):
        with contextlib.suppress(ValueError):  # Some built-ins have none.
            return inspect.signature(fn)
    return inspect.signature(lambda *args, **kwargs: None)
