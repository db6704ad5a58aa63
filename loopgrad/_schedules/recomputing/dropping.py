"""Chooses the buffers that do not wait for a gradient: the cheap ones, or all but those at narrow cuts."""

import collections
import functools
import itertools
import math
from collections.abc import Collection, Iterator

import numpy as np

from loopgrad._schedules.recomputing import again
from loopgrad._schedules.recomputing.run import Repeat, Run, Stretch

# A buffer is not worth making again if the typical one is so many times as large.
_TINY = 1024
# A buffer is cheap if at most so many cheap ops make it, from others that wait, that are so many times
# smaller, or that have so many users.
_CHEAP_OPS, _SMALLER, _SHARED = 12, 4, 16


class Dropping:
    """Makes schedules that hold less than a given one."""

    def __init__(self, run: Run, before: "tuple[Run, set[int]] | None" = None) -> None:
        # If cheap buffers have been dropped from `run`, it is `before` without those.
        self.run, self.before = run, before
        # What the ops outside a gradient see is never a copy.
        self.pinned = {*run.pinned, *(run.buffers[value] for value in run.results)}
        turn = 0
        for i, op in enumerate(run.ops):
            turn = i if op.is_backward and not run.ops[i - 1].is_backward else turn
            if turn and not op.is_backward:
                self.pinned.update(run.buffers[x] for x in op.inputs if run.births[run.buffers[x]] < turn)

    @functools.cached_property
    def passes(self) -> list["_Forward"]:
        return [_Forward(self.run, *ends, self.pinned) for ends in itertools.pairwise([0, *self.run.turns])]

    def cheap(self, share: float = 1) -> "Dropping":
        """Drop what a few cheap ops make, from the start until that `share` of its bytes is gone."""
        dropped, stretches = self._joined([found for each in self.passes for found in each.cheap(share)])
        return (
            Dropping(again.without(self.run, dropped, stretches), (self.run, dropped)) if stretches else self
        )

    def cut(self, room: float, tapers: bool) -> Run:
        """Drop stretches whose buffers fit `room`. If it `tapers`, all else that is held counts too."""
        crossing = set[int]()
        found = [found for each in self.passes for found in each.stretches(room, tapers, crossing)]
        (dropped, stretches), run = self._joined(found), self.run
        if stretches and self.before and not crossing.isdisjoint(self.before[1]):
            # A checkpoint that was made again all the same would need the stretch before it too early.
            run = again.without(self.before[0], self._untied(self.before[1] - crossing), run.stretches)
        return again.without(run, dropped, stretches) if stretches else run

    def bare(self, among: Collection[int] | None = None) -> Run:
        """Drop all that can be made again, or all of these buffers. The results of the run stay."""
        made = {x for each in self.passes for buffers in each.made for x in buffers if x not in each.kept}
        return again.without(self.run, self._untied(made if among is None else made.intersection(among)))

    def offloaded(self, seconds_per_byte: float) -> Run:
        run = self.run
        large = {x for x in run.waiting if run.sizes[x] >= max(run.large_bytes, 1)}
        return again.offloaded(run, large - self.pinned, seconds_per_byte)

    def _joined(self, found: list[tuple[set[int], Stretch]]) -> tuple[set[int], list[Stretch]]:
        dropped = set[int]().union(*(buffers for buffers, _ in found))
        return self._untied(dropped), [stretch for _, stretch in found if stretch.dropped]

    def _untied(self, dropped: set[int]) -> set[int]:
        """Keep the operand of each maximum that is kept. That may be a maximum in turn."""
        dropped = set(dropped)
        for maximum, compared in sorted(self.run.ties.items(), reverse=True):
            if maximum not in dropped:
                dropped.discard(compared)
        return dropped


class _Forward:
    """The ops from position `start` up to the next gradient, which begins at `turn`."""

    def __init__(self, run: Run, start: int, turn: int, pinned: set[int]) -> None:
        self.run, self.start, self.turn, self.ops = run, start, turn, run.ops[start:turn]
        buffers = run.buffers
        # For each op, the buffers that it takes and those that it makes.
        self.taken = [{buffers[x] for x in op.inputs} for op in self.ops]
        self.made = [[x for x in op.outputs if buffers[x] == x] for op in self.ops]
        self.waiting = {x for made in self.made for x in made if run.last_uses[x] >= turn}
        self.users = collections.Counter(
            x for taken, made in zip(self.taken, self.made) if made for x in taken
        )
        self.kept = self._kept(pinned)

    def _kept(self, pinned: set[int]) -> set[int]:
        """Find the buffers that are never made again. The mask of a draw takes the draw's place."""
        run, kept, passing = self.run, set(pinned), set[int]()
        for op, taken, made in zip(self.ops, self.taken, self.made):
            size = sum(run.sizes[x] for x in made)
            is_narrower = any(x in passing and run.sizes[x] >= size for x in taken)
            if op.repeat is Repeat.NEVER or (is_narrower and run.ties.keys().isdisjoint(made)):
                kept.update(made)
                passing.update(x for x in made if self.users[x] == 1 and x not in self.waiting)
            elif size * _TINY < run.typical_bytes:
                kept.update(x for x in made if x not in run.ties)
        return kept

    def _bytes(self, buffers: set[int]) -> int:
        return sum(self.run.sizes[x] for x in buffers)

    def _ends(self, buffers: Collection[int]) -> tuple[int, int]:
        """Give the numbers of the first and the last op that make these."""
        positions = [self.run.births[x] for x in buffers] or [self.start]
        return self.run.ops[min(positions)].number, self.run.ops[max(positions)].number

    def cheap(self, share: float) -> Iterator[tuple[set[int], Stretch]]:
        sizes, lengths = self.run.sizes, dict[int, float]()
        for op, taken, made in zip(self.ops, self.taken, self.made):
            if op.repeat is Repeat.CHEAP and made and self.kept.isdisjoint(made):
                size = sum(sizes[x] for x in made)
                absent = (x for x in taken - self.waiting - lengths.keys() if self.users[x] < _SHARED)
                length = 1 + sum(lengths.get(x, 0) for x in taken)
                if length <= _CHEAP_OPS and all(sizes[x] * _SMALLER <= size for x in absent):
                    lengths |= dict.fromkeys(made, length)
        totals = list(itertools.accumulate(sizes[x] * (x in self.waiting) for x in lengths))
        if totals and totals[-1]:
            dropped = list(lengths)[: 1 + int(np.searchsorted(totals, share * totals[-1]))]
            gone = totals[len(dropped) - 1]
            yield (
                set(dropped),
                Stretch(*self._ends(dropped), gone, self._bytes(self.waiting) - gone, is_cheap=True),
            )

    @functools.cached_property
    def _last_needs(self) -> dict[int, int]:
        """For each buffer, the last of these ops that would need it in order to run again."""
        run, last = self.run, dict[int, int]()
        for i in reversed(range(len(self.ops))):
            if any(x not in self.kept and (x in last or x in self.waiting) for x in self.made[i]):
                for x in self.taken[i]:
                    last.setdefault(x, i)
                    if x in run.ties:
                        last.setdefault(run.ties[x], i)
        return last

    @functools.cached_property
    def _profile(self) -> tuple[list[int], list[int], list[int], list[int]]:
        """Give four counts of bytes for each op.

        They are what waits for the gradient and can be dropped, what waits in any case, what else is held
        when the gradient last uses the op's results, and the most that it takes to keep all the later ones.
        """
        run, count = self.run, len(self.ops)
        droppable, kept, others = [0] * count, [0] * count, [0] * count
        for i, made in enumerate(self.made):
            for x in made:
                if x in self.kept:
                    kept[i] += run.sizes[x] * (x in self.waiting or x in self._last_needs)
                else:
                    droppable[i] += run.sizes[x] * (x in self.waiting)
        held, previous, last_use = self._bytes(self.waiting), self.turn, run.last_uses.__getitem__
        for last, group in itertools.groupby(sorted(self.waiting, key=last_use), last_use):
            rest = max(run.memory[previous : last + 1]) - held
            for x in group:
                position = run.births[x] - self.start
                others[position], previous = max(others[position], rest), last + 1
                held -= 0 if run.is_held else run.sizes[x]
        totals = np.cumsum([0, *(a + b for a, b in zip(droppable, kept))], dtype=float)
        # The forward pass may have the peak, as where a loop over slices takes the loss and its gradient.
        passing = np.array(run.memory[self.start : self.turn]) - np.cumsum(
            [self._bytes(self.waiting.intersection(x)) for x in self.made]
        )
        most = np.maximum.accumulate((totals + [0, *np.maximum(others, passing)])[::-1])[::-1]
        return droppable, kept, others, (np.append(most[1:], totals[-1]) - totals).tolist()

    def stretches(self, room: float, tapers: bool, crossing: set[int]) -> Iterator[tuple[set[int], Stretch]]:
        """Cut from the start on, until the rest fits. Add the checkpoints to `crossing`."""
        start, held = 0, 0
        while not tapers or held + self._profile[3][start] > room:
            if (found := self._next_cut(start, held, room, tapers)) is None:
                return
            stop, kept = found
            made = {x for each in self.made[start:stop] for x in each} - self.kept
            dropped = {x for x in made if self._last_needs.get(x, 0) < stop}
            crossing |= made - dropped
            yield dropped, Stretch(*self._ends(dropped), self._bytes(dropped & self.waiting), kept)
            start, held = stop, held + kept

    def _next_cut(self, start: int, held: int, room: float, tapers: bool) -> tuple[int, int] | None:
        """Find where the fewest bytes cross for those that are dropped, and what the stretch then keeps."""
        (droppable, always, others, rests), sizes, last_needs = (
            self._profile,
            self.run.sizes,
            self._last_needs,
        )
        dropped = kept = crossing = need = 0
        best, least, ending = None, math.inf, collections.defaultdict[int, int](int)
        for i in range(start, len(self.ops)):
            dropped, kept = dropped + droppable[i], kept + always[i]
            need = max(need, held + kept + dropped + others[i]) if tapers else dropped
            if best and need > room:
                return best
            for x in self.made[i]:
                if x in last_needs and x not in self.kept:
                    crossing += sizes[x]
                    ending[last_needs[x]] += sizes[x]
            crossing -= ending.pop(i, 0)
            if dropped > crossing:
                if tapers and held + kept + crossing + rests[i + 1] <= room:
                    return i + 1, kept + crossing
                # Of equal cuts the later one is better, since its last op need not run again.
                if 3 * crossing <= 2 * dropped and crossing / dropped <= least:
                    best, least = (i + 1, kept + crossing), crossing / dropped
        return best if tapers else None
