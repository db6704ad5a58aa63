"""Holds a loop to its `memory_limit`, or says why that cannot be done."""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

from loopgrad._base import context
from loopgrad._base.cache import Cache
from loopgrad._base.errors import LimitError, LoopgradValueError, warn
from loopgrad._base.tensors import Values
from loopgrad._base.units import format_bytes
from loopgrad._engines.loop import Loop, Options
from loopgrad._planner.call_sites import CallSite

# Trying plans is costly, and an eager training step would try the same ones every time.
_decisions: Cache[Any] = Cache(256, lambda decision: decision)


class UnknownShapeError(LoopgradValueError):
    """A limit cannot be checked."""


def enclosing(options: Options) -> contextlib.AbstractContextManager[None]:
    """Make the scope in which a loop's body is traced. Loops in it aim at half of this loop's limit."""
    return context.changed(memory_limit=limit_of(options))


def limit_of(options: Options) -> int | None:
    outer = context.now().memory_limit
    return options.memory_limit or (outer and outer // 2)


def site_of(loop: Loop, inputs: Values) -> CallSite:
    """Describe the loop as a call with these inputs would run it. No draw is made."""
    return CallSite(loop, loop.traced[0].captures.read_all() | inputs)


def decided(site: CallSite, question: Hashable, decide: Callable[[], Any]) -> Any:
    options = site.loop.options
    call = site.specs, site.wanted, site.order
    key = site.loop.engine, site.loop.choices, options, limit_of(options), call, question
    return _decisions.get(key, decide)


def exceeded(limit: int, name: str, needed: int, detail: str = "") -> LimitError:
    return LimitError(
        f"memory_limit is {format_bytes(limit)}, but {name} needs {format_bytes(needed)}{detail}. "
        f"The least limit that would do is {needed}."
    )


def enforce(options: Options, needed: int, plan: str) -> None:
    if options.memory_limit is not None and needed > options.memory_limit:
        raise exceeded(options.memory_limit, options.name, needed, f" {plan}")


def has_limit(site: CallSite) -> bool:
    """Tell whether there is a limit to plan for. Raise if the loop's own cannot be checked."""
    options, shape = site.loop.options, site.unknown_shape
    if options.memory_limit is not None and shape is not None:
        raise UnknownShapeError(
            f"memory_limit needs to know the shapes, but the body of {options.name} takes a tensor of the "
            f"unknown shape {shape}. Fix it with tf.ensure_shape, or set chunk_size or checkpoints instead."
        )
    if options.memory_limit is not None and site.kept_bytes is None:
        raise UnknownShapeError(
            f"memory_limit cannot count what {options.name} has to keep. That needs a bound on the "
            "length while tracing, and no call of loopgrad.keep within a further tf.while_loop. Set "
            "chunk_size or checkpoints instead."
        )
    if options.memory_limit is not None and (uncounted := site.uncounted):
        warn(f"{options.name} may pass its memory_limit, which cannot count {uncounted}.")
    return limit_of(options) is not None and shape is None


def equal_share(limit: int, needs: list[int]) -> int:
    """Find the most that each loop may have, so that all fit if none takes more than it needs."""
    for served, need in enumerate(sorted(needs)):
        if need > (share := limit // (len(needs) - served)) or served == len(needs) - 1:
            return share
        limit -= need
    return limit
