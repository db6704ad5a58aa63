"""Settles what the user left as "auto": the chunk size and the checkpoints, within `memory_limit`."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from loopgrad import _thresholds
from loopgrad._cache import Cache
from loopgrad._errors import LoopgradError, LoopgradValueError, UnsupportedError
from loopgrad._loops.options import Options
from loopgrad._loops.over import MOST_STEPS, Over
from loopgrad._loops.records import Record
from loopgrad._loops.recurrence import Recurrence
from loopgrad._loops.sweep import Sweep
from loopgrad._ops.bind import watched
from loopgrad._planning import budget, choice
from loopgrad._planning.segments import KeepAll
from loopgrad._tables import format_bytes
from loopgrad._tensors import Values, is_inexact
from loopgrad._tracing import costs
from loopgrad._tracing.program import spec_key
from loopgrad._tracing.trace import in_body

# The limit of the loop whose body is being traced.
_enclosing: contextvars.ContextVar[int | None] = contextvars.ContextVar("enclosing", default=None)
# Trying plans is costly, and an eager training step would try the same ones every time.
_decisions: Cache[Any] = Cache(256, lambda decision: decision)


@contextlib.contextmanager
def enclosing(options: Options) -> Iterator[None]:
    """While a body is traced, the loops in it that have no limit of their own aim at half of this loop's."""
    token = _enclosing.set(_limit(options))
    try:
        yield
    finally:
        _enclosing.reset(token)


def _limit(options: Options) -> int | None:
    outer = _enclosing.get()
    return options.memory_limit or (outer and outer // 2)


def _record(loop: Any, inputs: Values) -> Record:
    """The loop as a call with these inputs would run it, with no draw made."""
    captures = loop.steps[0].trace.captures
    return Record.of(loop, {slot: captures.read(slot) for slot in captures.externals} | inputs)


def _decided(record: Record, question: Any, decide: Callable[[], Any]) -> Any:
    specs = tuple((slot, spec_key(spec)) for slot, spec in record.specs.items())
    options = record.loop.options
    loop = (record.loop.steps[0].key, record.loop.length, options.jit_compile, _limit(options))
    return _decisions.get((loop, specs, record.wanted, record.order, question), decide)


def _enforce(options: Options, needed: int, plan: str) -> None:
    if options.memory_limit is not None and needed > options.memory_limit:
        raise LoopgradValueError(
            f"memory_limit is {format_bytes(options.memory_limit)}, but {options.name} needs "
            f"{format_bytes(needed)} {plan}. The least limit that would do is {needed}."
        )


def _has_limit(record: Record) -> bool:
    """Whether there is a limit to plan for. Raises if the loop's own cannot be checked."""
    options, shape = record.loop.options, record.unknown_shape
    if options.memory_limit is not None and shape is not None:
        raise LoopgradValueError(
            f"memory_limit needs to know the shapes, but the body of {options.name} takes a tensor of the "
            f"unknown shape {shape}. Fix it with tf.ensure_shape, or set chunk_size or checkpoints instead."
        )
    return _limit(options) is not None and shape is None


def planned_sweep(trace: Callable[[Any], Sweep], over: Over, chunk_size: Any, options: Options) -> Sweep:
    """`trace(size)` makes the sweep for a chunk size. The one returned is the last that it made."""

    @functools.lru_cache(maxsize=1)
    def traced(size: int | None) -> Sweep:
        with enclosing(options):
            return trace(size)

    def record(size: int | None) -> Record:
        return _record(dataclasses.replace(traced(size), strategy=None), over.inputs)

    if chunk_size != "auto":
        if options.memory_limit is not None and _has_limit(fixed := record(chunk_size)):
            needed = _decided(fixed, fixed.loop.collectors, lambda: fixed.working_bytes)
            _enforce(options, needed, f'with chunk_size={chunk_size} (a smaller one, or "auto", may fit)')
        return traced(chunk_size)

    trial = record(budget.TRIAL_CHUNK)
    _refuse_batch_statistics(trial.loop)
    limited = _has_limit(trial)

    def decide() -> tuple[int, int]:
        if trial.unknown_shape is not None:
            return budget.TRIAL_CHUNK, 0
        size = budget.fastest_chunk(
            lambda size: _step_bytes(record(size)), over.static_length, costs.on_gpu()
        )
        if not limited:
            return size, 0
        return budget.chunk_within(_limit(options) or 0, lambda size: record(size).working_bytes, size)

    size, needed = _decided(trial, ("auto", trial.loop.collectors), decide)
    _enforce(options, needed, "even with chunks of one slice")
    return traced(size)


def _step_bytes(record: Record) -> int:
    """What one chunk and its gradient hold at a time, with no compiler's help."""
    sweep = record.loop
    with contextlib.suppress(LoopgradError):
        sweep = sweep.pulled(
            frozenset(c.slot for c in sweep.collectors if sweep.has_derivative(c)), record.wanted
        )
    return max(costs.peak_bytes(step.program) for step in (sweep.whole, record.loop.whole))


def _refuse_batch_statistics(sweep: Sweep) -> None:
    for slot in sweep.whole.writes:
        if is_inexact(sweep.whole.specs[slot].dtype):
            name = getattr(sweep.whole.trace.captures.variables.get(slot), "name", "a variable")
            raise UnsupportedError(
                f'chunk_size="auto" would change the result: the body writes {name}, as batch statistics are '
                "written, once for each chunk. Pass an integer chunk_size."
            )


def _is_taped(loop: Recurrence, inputs: Values) -> bool:
    captures = loop.step.trace.captures
    return bool(watched(inputs | {slot: captures.read(slot) for slot in captures.externals}))


def planned_recurrence(loop: Recurrence, inputs: Values, checkpoints: int | str, xla: bool) -> Recurrence:
    """`loop` with its schedule. `xla` says that it is certain to be compiled."""
    length = choice.Length(None if loop.length == MOST_STEPS else loop.length, loop.stops)
    # Only the call of the gradient can tell for sure, so a limit does not count on it.
    taped_here = (
        tf.inside_function()
        and not in_body.get()
        and _limit(loop.options) is None
        and _is_taped(loop, inputs)
    )
    is_large = loop.carry_bytes >= _thresholds.current().in_place_carry_bytes
    loop = dataclasses.replace(loop, in_place=taped_here and is_large)
    preferred = choice.schedule_for(checkpoints, length, loop.carry_bytes, loop.product_bytes)
    if preferred == KeepAll(None):
        if xla or loop.options.memory_limit is not None:
            raise UnsupportedError(
                f'checkpoints="all" with {"XLA" if xla else "memory_limit"} needs a bound on the length. '
                'Give a Python integer for the count or maximum_iterations, or use checkpoints="auto".'
            )
        return dataclasses.replace(loop, schedule=preferred, obstacle="XLA needs a bound on the checkpoints")
    loop = dataclasses.replace(loop, schedule=preferred)
    if _limit(loop.options) is None or not _has_limit(record := _record(loop, inputs)):
        return loop

    def needs(schedule: Any) -> int:
        return dataclasses.replace(record, loop=dataclasses.replace(loop, schedule=schedule)).working_bytes

    def decide() -> tuple[Any, int]:
        if checkpoints != "auto":
            return preferred, needs(preferred)
        return budget.schedule_within(_limit(loop.options) or 0, needs, preferred, length, loop.carry_bytes)

    schedule, needed = _decided(record, (checkpoints, loop.carries, loop.reverse), decide)
    plan = "with the fewest checkpoints" if checkpoints == "auto" else f"with checkpoints={checkpoints!r}"
    _enforce(loop.options, needed, plan)
    return dataclasses.replace(loop, schedule=schedule)
