"""The options that all four loops share, checked before any work."""

import os
from typing import Any

from loopgrad._base import units
from loopgrad._base.arguments import require_function
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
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
    limit = units.parse(memory_limit)
    place = usable(parsed_offload(offload))
    return Options(name or function, jit_compile, limit, Target.current(), offload=place)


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
