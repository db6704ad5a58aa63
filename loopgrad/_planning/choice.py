"""Which schedule a loop gets."""

import bisect
import dataclasses
import functools
import math

from loopgrad._errors import LoopgradValueError
from loopgrad._planning.binomial import Binomial, plain_steps
from loopgrad._planning.machine import Schedule
from loopgrad._planning.online import Online
from loopgrad._planning.segments import KeepAll, TwoLevel

# For a length that is unknown while tracing. No step of up to 2,144 then runs more than twice before it
# is differentiated, and none of up to 47,904 more than three times.
DEFAULT_CHECKPOINTS = 64
# Recomputation is refused as ruinous when it passes both of these.
_RUINOUS_RUNS, _RUINOUS_REPEATS = 10**8, 100
_LONGEST = 2**31


@dataclasses.dataclass(frozen=True)
class Length:
    """What is known of a loop's length while tracing."""

    # The length, or a bound on it.
    most: int | None
    # Whether it is known only when the loop ends.
    online: bool = False

    @property
    def exact(self) -> int | None:
        return None if self.online else self.most


def capped(length: Length, checkpoints: int) -> Schedule:
    """The fewest body runs with this many stored carries."""
    if length.most is not None and length.most <= checkpoints:
        return KeepAll(max(length.most, 1))
    return (Online if length.online else Binomial)(checkpoints)


def two_level(steps: int, carry_bytes: int = 1, product_bytes: int = 0) -> TwoLevel:
    """The segments that need the least memory: n/k carries, and k carries with their products."""
    length = min(max(round(math.sqrt(steps * carry_bytes / (carry_bytes + product_bytes))), 1), steps)
    return TwoLevel(-(-steps // length), length, product_bytes > 0)


def schedule_for(checkpoints: int | str, length: Length, carry_bytes: int, product_bytes: int) -> Schedule:
    """The schedule to use where memory sets no limit.

    `product_bytes` is the size of a step's matrix products if they dominate its time, and else 0.
    """
    if checkpoints == "all":
        return KeepAll(None if length.most is None else max(length.most, 1))
    if isinstance(checkpoints, int):
        return require_affordable(capped(length, checkpoints), length)
    if length.exact is None:
        return capped(length, min(DEFAULT_CHECKPOINTS, 2 * math.isqrt(length.most or _LONGEST) + 2))
    if length.exact <= 4:
        return KeepAll(max(length.exact, 1))
    return two_level(length.exact, max(carry_bytes, 1), product_bytes)


def _is_ruinous(steps: int, checkpoints: int) -> bool:
    return plain_steps(steps + 1, checkpoints) > max(_RUINOUS_RUNS, _RUINOUS_REPEATS * steps)


@functools.cache
def most_steps(schedule: Schedule) -> int | None:
    """The longest loop whose recomputation is not ruinous, or None if there is no such limit."""
    if not isinstance(schedule, Binomial) or not _is_ruinous(_LONGEST, schedule.stored):
        return None
    stored = schedule.stored
    return bisect.bisect_left(range(_LONGEST), True, key=lambda steps: _is_ruinous(steps, stored)) - 1


def least_checkpoints(length: Length) -> int:
    steps = length.exact or 0
    return next(count for count in range(1, _LONGEST) if not _is_ruinous(steps, count))


def require_affordable(schedule: Schedule, length: Length) -> Schedule:
    if isinstance(schedule, Binomial) and length.exact and schedule.stored < least_checkpoints(length):
        raise LoopgradValueError(
            f"checkpoints={schedule.stored} would make the gradient of {length.exact:,} steps run the body "
            f"{plain_steps(length.exact + 1, schedule.stored):,} times. Use at least "
            f'{least_checkpoints(length)}, or "auto".'
        )
    return schedule
