"""The options that all four loops share, checked before any work."""

import numbers
import os
from typing import Any

from loopgrad._base import units
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.functions import require_function
from loopgrad._base.target import Target
from loopgrad._engines.loop import Options
from loopgrad._runtime.offloading.conditions import usable
from loopgrad._schedules.schedule import Offload


def shared_options(
    function: str, body: Any, name: Any, jit_compile: Any, memory_limit: Any, offload: Any = None
) -> Options:
    require_function("body", body)
    checked_jit_compile(jit_compile)
    if name is not None and not isinstance(name, str):
        raise LoopgradTypeError(f"name must be a string or None, but is {name!r}.")
    limit = None if memory_limit is None else units.parse(memory_limit)
    return Options(
        name or function, jit_compile, limit, Target.current(), offload=usable(parsed_offload(offload))
    )


def checked_jit_compile(jit_compile: Any) -> bool | str:
    if not (isinstance(jit_compile, bool) or (isinstance(jit_compile, str) and jit_compile == "auto")):
        raise LoopgradValueError(f'jit_compile must be True, False or "auto", but is {jit_compile!r}.')
    return jit_compile


def parsed_offload(offload: Any) -> Offload | None:
    if offload is None or (isinstance(offload, str) and offload == "host"):
        return Offload(None) if offload else None
    if not isinstance(offload, str | os.PathLike) or not os.fspath(offload):
        error = LoopgradValueError if isinstance(offload, str) else LoopgradTypeError
        raise error(f'offload must be None, "host" or a directory, but is {offload!r}.')
    return Offload(os.path.abspath(os.path.expanduser(os.fsdecode(offload))))


def positive_or_word(name: str, value: Any, words: tuple[Any, ...]) -> Any:
    """`value` as a positive int, or one of `words`."""
    if (value is None or isinstance(value, str)) and value in words:
        return value
    is_integer = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if is_integer and value > 0:
        return int(value)
    error = LoopgradValueError if is_integer or isinstance(value, str) else LoopgradTypeError
    allowed = " or ".join(["a positive Python integer", *map(repr, words)])
    raise error(f"{name} must be {allowed}, but is {value!r}.")
