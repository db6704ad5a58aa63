"""Which schedule a loop gets."""

import bisect
import dataclasses
import functools
import math

from loopgrad._base.errors import LoopgradValueError
from loopgrad._planning.binomial import Binomial
from loopgrad._planning.online import Online
from loopgrad._planning.schedule import Schedule
from loopgrad._planning.segmented import Segmented
from loopgrad._planning.segments import KeepAll, TwoLevel
from loopgrad._planning.target import Target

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


def schedule_for(
    checkpoints: int | str, length: Length, carry_bytes: int, product_bytes: int, target: Target
) -> Schedule:
    """The schedule to use where memory sets no limit.

    `product_bytes` is the size of a step's matrix products if they dominate its time, and else 0.
    """
    if checkpoints == "all":
        return KeepAll(None if length.most is None else max(length.most, 1))
    if isinstance(checkpoints, int):
        return _affordable(capped(length, checkpoints), length, target)
    if length.exact is None:
        return capped(length, min(target.default_checkpoints, 2 * math.isqrt(length.most or _LONGEST) + 2))
    if length.exact <= target.kept_steps:
        return KeepAll(max(length.exact, 1))
    return two_level(length.exact, max(carry_bytes, 1), product_bytes)


def segmented(
    checkpoints: int | str, length: Length, step_bytes: int | None, with_products: bool, target: Target
) -> Schedule | None:
    """The schedule in compiled segments, unless so few checkpoints leave no room for one.

    A segment's length is a power of two, so that few are ever compiled. `step_bytes` is what it holds a step.
    """
    steps = target.segment_steps if length.exact is None else 2 ** round(math.log2(length.exact or 1) / 2)
    filling = (
        min(target.segment_bytes // max(step_bytes, 1), target.longest_segment)
        if step_bytes is not None
        else 0
    )
    steps = max(steps, 1 << max(filling, 1).bit_length() - 1)
    count = target.default_checkpoints
    if isinstance(checkpoints, int):
        steps = min(steps, 1 << max(checkpoints // 2, 1).bit_length() - 1)
        count, with_products = checkpoints - steps, False
        if checkpoints < 4:
            return None
    elif checkpoints == "all" or length.exact is not None:
        return Segmented.of(KeepAll(length.exact and -(-length.exact // steps)), steps, with_products)
    segments = Length(length.most and -(-length.most // steps), length.online)
    return Segmented.of(capped(segments, count), steps, with_products)


def independent_segment(
    step_bytes: int | None, closure_bytes: int, step_seconds: float, target: Target
) -> int:
    """The steps in a compiled segment of a sweep. `step_bytes` is what a step slices and stacks, if known.

    Each segment makes and adds up a gradient of what the body closes over, and has to outweigh that.
    """
    room = max(target.segment_bytes, closure_bytes if closure_bytes > target.segmented_closure_bytes else 0)
    filling = target.segment_steps if step_bytes is None else max(room // max(step_bytes, 1), 2)
    seconds = max(target.segment_seconds, 100 * target.seconds_per_byte * closure_bytes)
    steps = min(filling, target.longest_segment, int(seconds / max(step_seconds, 1e-9)))
    return 1 << max(steps, 1).bit_length() - 1


@functools.cache
def most_steps(schedule: Schedule, target: Target) -> int | None:
    """The longest loop whose recomputation is not ruinous, or None if there is no such limit."""
    if not schedule.is_ruinous(_LONGEST, target):
        return None
    return bisect.bisect_left(range(_LONGEST), True, key=lambda steps: schedule.is_ruinous(steps, target)) - 1


def least_checkpoints(length: Length, target: Target) -> int:
    steps = length.exact or 0
    return next(count for count in range(1, _LONGEST) if not Binomial(count).is_ruinous(steps, target))


def _affordable(schedule: Schedule, length: Length, target: Target) -> Schedule:
    if length.exact and schedule.is_ruinous(length.exact, target):
        raise LoopgradValueError(
            f"checkpoints={schedule.stored} would make the gradient of {length.exact:,} steps run the body "
            f"{schedule.body_runs(length.exact):,} times. Use at least "
            f'{least_checkpoints(length, target)}, or "auto".'
        )
    return schedule
