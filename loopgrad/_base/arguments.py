"""Checks the arguments of public functions, and calls and wraps the functions among them."""

import contextlib
import functools
import inspect
import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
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


def require_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise LoopgradTypeError(f"{name} must be True or False, but is {value!r}.")


def checked_count(name: str, value: Any, words: tuple[Any, ...] = (), least: int = 1) -> Any:
    """Give `value` as an int that is at least `least`, or as one of `words`."""
    if (value is None or isinstance(value, str)) and value in words:
        return value
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and value >= least:
        return int(value)
    error = LoopgradValueError if is_integer or (words and isinstance(value, str)) else LoopgradTypeError
    allowed = " or ".join([f"{'0 or ' * (not least)}a positive Python integer", *map(repr, words)])
    raise error(f"{name} must be {allowed}, but is {value!r}.")


def checked_number(name: str, value: Any, allowed: str, holds: Callable[[float], bool]) -> float:
    """Give `value` as a float for which `holds` is true. `allowed` says that in words."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise LoopgradTypeError(f"{name} must be a Python number, but is {value!r}.")
    if not (math.isfinite(value) and holds(float(value))):
        raise LoopgradValueError(f"{name} must be {allowed}, but is {value!r}.")
    return float(value)


def checked_tolerance(name: str, value: Any) -> float | None:
    return None if value is None else checked_number(name, value, "finite and not negative", lambda x: x >= 0)


def positional_names(signature: inspect.Signature, count: int) -> list[str]:
    names: list[str] = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{parameter.name}[{i}]" for i in range(count - len(names))]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(parameter.name)
    return names
