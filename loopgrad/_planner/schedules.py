"""Chooses a checkpoint schedule, in integers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loopgrad._base.errors import LoopgradValueError
from loopgrad._base.target import Target
from loopgrad._schedules.binomial import Binomial
from loopgrad._schedules.online import Online
from loopgrad._schedules.schedule import IN_TRANSIT, Offload, Schedule
from loopgrad._schedules.segments import Blocked, Counted, KeepAll, Periodic, TwoLevel, best_period

_LONGEST = 2**31
# For a length that is unknown while tracing. No step of up to 2,144 then runs more than twice before it is
# differentiated, and none of up to 47,904 more than three times.
DEFAULT_CHECKPOINTS = 64
# A loop of up to this many steps keeps every carry. By default, one that offloads has such segments.
_KEPT_STEPS, _OFFLOADED_SEGMENT = 4, 16
# Where the length is unknown, a compiled block has this many steps. Small steps make longer blocks, of this
# many bytes, so that calling one costs little beside its work.
BLOCK_STEPS, BLOCK_BYTES, LONGEST_BLOCK = 32, 2**20, 4096


@dataclass(frozen=True)
class Length:
    """What is known of a loop's length while tracing."""

    # The length, or a bound on it.
    most: int | None
    # Whether it is known only when the loop ends.
    online: bool = False

    @property
    def exact(self) -> int | None:
        return None if self.online else self.most


class StepCost(NamedTuple):
    """What is known of one step. Unless its shapes are known, the figures are for lengths of 1."""

    is_known: bool
    carry_bytes: int
    # Those of the values that a segment would save of it, and those of its slices and results.
    product_bytes: int
    row_bytes: int
    seconds: float


def capped(length: Length, checkpoints: int) -> Schedule:
    """Choose the schedule with the fewest body runs for this many stored carries."""
    if length.most is not None and length.most <= checkpoints:
        return KeepAll(max(length.most, 1))
    return (Online if length.online else Binomial)(checkpoints)


def two_level(steps: int, carry_bytes: int = 1, product_bytes: int = 0) -> TwoLevel:
    """Choose the segments that need the least memory: n/k carries, and k carries with their products."""
    length = min(max(round(math.sqrt(steps * carry_bytes / (carry_bytes + product_bytes))), 1), steps)
    length -= length % 2 * (length > 16)  # Steps may be taken in pairs.
    return TwoLevel(-(-steps // length), length, product_bytes > 0)


def counted(equal: TwoLevel, steps: int) -> Counted:
    """Give the segments constant counts. If a length near theirs divides the steps, no short one is left."""
    near = range(-(-2 * equal.segment // 3), 3 * equal.segment // 2 + 1)
    dividing = (length for length in near if steps % length == 0)
    length = min(dividing, key=lambda length: abs(length - equal.segment), default=equal.segment)
    return Counted(-(-steps // length), length, equal.with_products)


def unlimited(checkpoints: int | str, length: Length, step: StepCost) -> Schedule:
    """Choose the schedule where memory sets no limit."""
    if checkpoints == "all":
        return KeepAll(None if length.most is None else max(length.most, 1))
    if isinstance(checkpoints, int):
        schedule = capped(length, checkpoints)
        if length.exact and schedule.is_ruinous(length.exact):
            runs = schedule.body_runs(length.exact)
            raise LoopgradValueError(
                f"checkpoints={schedule.stored} would make the gradient of {length.exact:,} steps run "
                f'the body {runs:,} times. Use at least {_least(length)}, or "auto".'
            )
        return schedule
    if length.exact is None:
        return capped(length, min(DEFAULT_CHECKPOINTS, 2 * math.isqrt(length.most or _LONGEST) + 2))
    if length.exact <= _KEPT_STEPS:
        return KeepAll(max(length.exact, 1))
    return two_level(length.exact, max(step.carry_bytes, 1), step.product_bytes)


def power_of_two(most: int) -> int:
    """Round down to a power of two, so that few lengths of block are ever compiled."""
    return 1 << max(most, 1).bit_length() - 1


def _filling(step: StepCost) -> int:
    held_bytes = step.carry_bytes + step.product_bytes + step.row_bytes
    return min(BLOCK_BYTES // max(held_bytes, 1), LONGEST_BLOCK) * step.is_known


def in_blocks(checkpoints: int | str, length: Length, step: StepCost) -> Schedule | None:
    """Choose the schedule in compiled blocks, unless so few checkpoints leave no room for one."""
    steps = BLOCK_STEPS if length.exact is None else 2 ** round(math.log2(length.exact or 1) / 2)
    steps, count = max(steps, power_of_two(_filling(step))), DEFAULT_CHECKPOINTS
    with_products = step.product_bytes > 0
    if isinstance(checkpoints, int):
        steps = min(steps, power_of_two(checkpoints // 2))
        count, with_products = checkpoints - steps, False
        if checkpoints < 4:
            return None
    elif checkpoints == "all" or length.exact is not None:
        outer = KeepAll(length.exact and -(-length.exact // steps))
        return Blocked.of(outer, TwoLevel(1, steps, with_products))
    blocks = Length(length.most and -(-length.most // steps), length.online)
    return Blocked.of(capped(blocks, count), TwoLevel(1, steps, with_products))


def offloaded(
    checkpoints: int | str, length: Length, step: StepCost, offload: Offload, target: Target
) -> TwoLevel:
    """Choose the schedule that sends a checkpoint away before each segment."""
    if isinstance(checkpoints, int):
        slots = max(checkpoints - IN_TRANSIT, 1)
    else:
        slots = min(_OFFLOADED_SEGMENT, math.isqrt(length.most or _LONGEST) // 2)
        slots = power_of_two(max(slots, _filling(step), 2))
    per_byte = target.seconds_per_host_byte if offload.directory is None else target.seconds_per_file_byte
    transfer = target.seconds_per_transfer * step.is_known + 2 * per_byte * step.carry_bytes
    period = best_period(slots, 0 if checkpoints == "all" else transfer / max(step.seconds, 1e-9))
    period = min(period, max(length.most or _LONGEST, 1), max(slots, LONGEST_BLOCK))
    if period <= slots:
        with_products = step.product_bytes > 0 and not isinstance(checkpoints, int)
        return TwoLevel(None, period, with_products, offload=offload)
    return Periodic(None, slots, period=period, offload=offload)


def _least(length: Length) -> int:
    return next(count for count in range(1, _LONGEST) if not Binomial(count).is_ruinous(length.exact or 0))


def within(
    limit: int,
    needs: Callable[[Schedule], int],
    candidates: Sequence[Schedule],
    length: Length,
    carry_bytes: int,
    with_count: Callable[[int], Schedule | None],
) -> tuple[Schedule, int]:
    """Give the first candidate that fits, or else search `with_count` for the most checkpoints that do.

    It also gives the need. If nothing fits, that is the smallest schedule's.
    """
    for schedule in candidates:
        if (schedule.stored or 0) * carry_bytes <= limit and (needed := needs(schedule)) <= limit:
            return schedule, needed
    least, carry_bytes = 2 if schedule.offload else _least(length), max(carry_bytes, 1)
    count = max(min(limit // carry_bytes, schedule.stored or least), least)
    # The need is about linear in the count, with a slope that depends on how the loop runs.
    slope, last = 2 * carry_bytes, None
    while (needed := needs(schedule := with_count(count) or capped(length, count))) > limit and count > least:
        if last is not None:
            slope = max((last[1] - needed) // (last[0] - count), carry_bytes)
        last, count = (count, needed), max(count - -(-(needed - limit) // slope), least)
    return schedule, needed


def expected_runs(schedule: Schedule, steps: int) -> int:
    """Count the body runs. An online schedule is taken to do as well as the binomial one."""
    runs = schedule.body_runs(steps)
    if runs is None:
        period = schedule.period or 1
        runs = Binomial(schedule.snapshots or 1).body_runs(-(-steps // period)) or 0
        return runs * period + steps * schedule.in_blocks
    return runs
