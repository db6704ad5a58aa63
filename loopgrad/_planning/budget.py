"""Searches for the fastest plan within a number of bytes. The caller says what a plan needs."""

import bisect
from collections.abc import Callable

from loopgrad._planning import choice
from loopgrad._planning.binomial import Binomial
from loopgrad._planning.schedule import Schedule
from loopgrad._planning.segments import KeepAll
from loopgrad._planning.target import Target


def dividing(length: int, size: int) -> int | None:
    """The largest divisor of `length` that is at most `size`, and more than half of it."""
    return next((near for near in range(size, size // 2, -1) if length % near == 0), None)


def fastest_chunk(step_bytes: Callable[[int], int], length: int | None, target: Target) -> int:
    """The largest chunk that stays in cache, or that nearly matches what a step holds at any size."""
    most = min(length or target.largest_chunk, target.largest_chunk)
    sizes = [2**power for power in range(most.bit_length()) if 2**power < most] + [most]
    fixed = step_bytes(1)
    room = fixed + max(
        target.gpu_working_bytes if target.on_gpu else target.cpu_working_bytes, fixed * 3 // 4
    )
    size = sizes[bisect.bisect_right(sizes, room, lo=1, key=step_bytes) - 1]
    # A size that divides the length spares tracing and compiling a short chunk.
    return next((near for near in range(size, size * 3 // 4, -1) if length and length % near == 0), size)


def chunk_within(limit: int, needs: Callable[[int], int], size: int) -> tuple[int, int]:
    """The largest chunk up to `size` that fits, roughly, and its need. 1 if none does."""
    while (needed := needs(size)) > limit and size > 1:
        size = 1 << max(size * limit // needed, 1).bit_length() - 1
    return size, needed


def schedule_within(
    limit: int,
    needs: Callable[[Schedule], int],
    preferred: Schedule,
    length: choice.Length,
    carry_bytes: int,
    capped: Callable[[int], Schedule],
    target: Target,
) -> tuple[Schedule, int]:
    """The fastest schedule that fits, and its need. The smallest if none does.

    `capped(count)` is the schedule that stores so many carries.
    """
    candidates = [preferred]
    if preferred.segment and length.exact and not (preferred.in_segments or preferred.offload):
        if preferred.with_products:
            candidates.append(choice.two_level(length.exact))
        elif length.exact * carry_bytes <= target.cpu_working_bytes:
            candidates.insert(0, KeepAll(length.exact))
    for schedule in candidates:
        if (schedule.stored or 0) * carry_bytes <= limit and (needed := needs(schedule)) <= limit:
            return schedule, needed
    least, carry_bytes = (
        2 if preferred.offload else choice.least_checkpoints(length, target),
        max(carry_bytes, 1),
    )
    count = max(min(limit // carry_bytes, preferred.stored or least), least)
    # The need is about linear in the count, with a slope that depends on how the loop runs.
    slope, last = 2 * carry_bytes, None
    while (needed := needs(schedule := capped(count))) > limit and count > least:
        if last is not None:
            slope = max((last[1] - needed) // (last[0] - count), carry_bytes)
        last, count = (count, needed), max(count - -(-(needed - limit) // slope), least)
    return schedule, needed


def equal_share(limit: int, needs: list[int]) -> int:
    """The most that each may have, so that all fit if none takes more than it needs."""
    for served, need in enumerate(sorted(needs)):
        if need > (share := limit // (len(needs) - served)) or served == len(needs) - 1:
            return share
        limit -= need
    return limit


def slow_length(schedule: Schedule, length: choice.Length, target: Target) -> int | None:
    """The loop's length, or a modest one that it may have, if the schedule then runs the body too often."""
    steps = length.exact or min(length.most or target.assumed_slow_length, target.assumed_slow_length)
    return steps if steps + expected_runs(schedule, steps) > target.slow_repeats * steps else None


def expected_runs(schedule: Schedule, steps: int) -> int:
    """An online schedule is taken to do as well as the binomial one."""
    runs = schedule.body_runs(steps)
    if runs is None:
        period = schedule.period or 1
        runs = Binomial(schedule.snapshots or 1).body_runs(-(-steps // period)) or 0
        return runs * period + steps * schedule.in_segments
    return runs
