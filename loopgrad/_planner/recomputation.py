"""Chooses what a graph with no loop keeps for its gradient, and what it makes again."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator

import numpy as np

from loopgrad._schedules.recomputing.dropping import Dropping
from loopgrad._schedules.recomputing.run import Run

# With no limit, a gradient is left alone if it holds less than this, or if no plan saves that share of it.
RECOMPUTED_BYTES, LEAST_SAVING = 2**25, 0.25
# Of the plans whose peaks lie within this factor of the least, the fastest is taken.
_AS_SMALL = 1.05
# The search for that shortens the stretches by this factor, and then halves its step so many times.
_STEP, _REFINEMENTS = 1.6, 2
# How many bounds on the memory are tried under a limit.
# A long graph gets so few that their ops stay under the last count.
_FEWEST_BOUNDS, _MOST_BOUNDS, _MOST_OPS = 8, 32, 150_000
# Where checkpoints are recomputed from others, one in so many stays.
_THINNINGS = 8, 4, 2


def unlimited(run: Run) -> Run:
    """Pick the schedule that holds least, of those that recompute at most one forward pass's worth."""
    plain, budget = Dropping(run), run.forward_seconds
    cheap = plain.cheap()
    bases = [plain, cheap] if cheap.run.waiting_bytes < (1 - LEAST_SAVING) * run.waiting_bytes else [plain]
    found = (run, cheap.run, *(each for base in bases for each in _searched(base, budget)))
    plans = [each for each in found if each.extra_seconds <= budget]
    least = min(each.peak for each in plans)
    return _fastest(each for each in plans if each.peak <= _AS_SMALL * least)


def from_results(run: Run, levels: Iterable[Collection[int]] = ()) -> Run:
    """Pick a schedule whose checkpoints are among the results already, since these `levels` were dropped."""
    plain = same = Dropping(run)
    for dropped in levels:
        same = Dropping(same.bare(dropped))
    return min((base.bare() for base in dict.fromkeys([plain, plain.cheap(), same])), key=lambda x: x.peak)


def _searched(base: Dropping, budget: float) -> list[Run]:
    """Shorten the stretches for as long as that helps, and then look on both sides of the best length."""
    run, plans = base.run, dict[float, Run]()

    def peak(room: float) -> float:
        if room not in plans:
            plans[room] = base.cut(run.peak - run.waiting_bytes + room, tapers=True)
        return plans[room].peak if plans[room].extra_seconds <= budget else math.inf

    room, step = min(0.9 * run.waiting_bytes, _STEP**3 * _balanced(run)), _STEP
    while room > run.typical_bytes and peak(room / step) < peak(room):
        room /= step
    for _ in range(_REFINEMENTS if plans else 0):
        step **= 0.5
        room = min(room * step, room, room / step, key=peak)
    return list(plans.values())


def _balanced(run: Run) -> float:
    """Give the bytes of a stretch that would be best for a chain of equal ops."""
    return (run.waiting_bytes * run.typical_bytes) ** 0.5


def within(run: Run, limit: int, seconds_per_moved_byte: float | None = None, in_xla: bool = False) -> Run:
    """Pick the fastest schedule that fits `limit`, or else the one that holds least.

    The candidates do not depend on the limit, so a lower one never gives a higher peak.
    """
    least = run
    # XLA holds no less where checkpoints are made again, and often more.
    for plans in itertools.islice(_candidates(run, seconds_per_moved_byte), 2 if in_xla else None):
        if fitting := [each for each in plans if each.peak <= limit]:
            return _fastest(fitting)
        least = min([least, *plans], key=lambda each: each.peak)
    return least


def _fastest(plans: Iterable[Run]) -> Run:
    return min(plans, key=lambda each: (each.extra_seconds, each.peak))


def _candidates(run: Run, seconds_per_moved_byte: float | None) -> Iterator[list[Run]]:
    """Yield groups of schedules, each slower than the one before."""
    yield [run]
    yield list(_once(run))
    bases = list(dict.fromkeys([plain := Dropping(run), plain.cheap()]))
    if seconds_per_moved_byte is not None:
        cut = (each for base in bases for each in (base.run, *_cut(base, tapers=False)))
        yield [Dropping(each).offloaded(seconds_per_moved_byte) for each in cut]
    levels = list(itertools.product(bases, _THINNINGS))
    while levels:
        thinned = (
            (base, base.cut(_mean_cut(base) * factor, tapers=False), factor) for base, factor in levels
        )
        levels = [(Dropping(new), n) for old, new, n in thinned if new.waiting_bytes < old.run.waiting_bytes]
        yield [
            each for base, _ in levels for each in (base.run, *_cut(base, not run.is_held, _FEWEST_BOUNDS))
        ]


def _once(run: Run) -> Iterator[Run]:
    """Yield the schedules in which no costly op runs more than twice."""
    plain = Dropping(run)
    cheap = [plain.cheap(share / 4) for share in (1, 2, 3, 4)]
    yield from (run, *(each.run for each in cheap))
    for base in dict.fromkeys([plain, cheap[-1]]):
        yield from _cut(base, tapers=True)
        yield from _cut(base, tapers=False) if run.is_held else ()


def _distinct(runs: list[Run]) -> list[Run]:
    return list({(len(each.ops), each.peak): each for each in runs}.values())


def _mean_cut(base: Dropping) -> float:
    """Estimate the bytes that cross a cut."""
    stretches = base.cut(4 * base.run.typical_bytes, tapers=False).stretches[len(base.run.stretches) :]
    return max(float(np.median([each.kept for each in stretches] or 0)), base.run.typical_bytes)


def _cut(base: Dropping, tapers: bool, count: int = _MOST_BOUNDS) -> Iterator[Run]:
    """Yield schedules with ever shorter stretches."""
    run = base.run
    if not run.waiting_bytes:
        return
    count = min(max(_MOST_OPS // len(run.ops), _FEWEST_BOUNDS), count)
    rest = max(run.peak - run.waiting_bytes, 0) * tapers
    rooms = np.geomspace(0.9 * run.waiting_bytes, min(_balanced(run), run.waiting_bytes / 2) / 2, count)
    yield from _distinct([base.cut(rest + room, tapers) for room in rooms.tolist()])
