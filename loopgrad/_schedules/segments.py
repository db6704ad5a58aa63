"""Schedules that cut the steps into segments, with a checkpoint before each."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from loopgrad._schedules.binomial import Binomial, plain_steps
from loopgrad._schedules.executor import Adjoint, Checkpoints, Executor, Int, LoopVars, State, to_end
from loopgrad._schedules.schedule import Forward, Layout, Schedule


def _with_checkpoints(executor: Executor, state: State, length: Callable[[Int], Int]) -> Forward:
    """Run the loop with a checkpoint before each segment. `length` gives a segment's from its number."""

    def segment(state: State, saved: Checkpoints, number: Int) -> LoopVars:
        saved = executor.save(saved, number, state)
        return executor.advance(state, length(number)), saved, number + 1

    state, saved, _ = to_end(executor, segment, state, executor.reserve(state), 0)
    return state, saved, {}


@dataclass(frozen=True)
class KeepAll(Schedule):
    """One carry a step. `snapshots` is the loop's length or a bound on it, if there is one."""

    def __str__(self) -> str:
        return "every carry kept"

    def for_any_length(self) -> Schedule:
        return replace(self, snapshots=None)

    def body_runs(self, steps: int) -> int:
        return steps

    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        return _with_checkpoints(executor, state, lambda _: 1)

    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        def reverse(step: Int, adjoint: Adjoint) -> LoopVars:
            return (executor.reverse_step(adjoint, executor.load(saved, step, step)),)

        return executor.count_down(steps, reverse, adjoint)[0], saved


@dataclass(frozen=True)
class TwoLevel(Schedule):
    """A checkpoint before each segment, and the carries of the segment being reversed.

    `with_products` keeps that segment's matrix products too, so that differentiating a step does not
    compute them a third time (Gruslys et al., "Memory-efficient backpropagation through time", 2016).
    """

    segment: int
    with_products: bool = False

    def __str__(self) -> str:
        kept = ", products kept" if self.with_products else ""
        return f"two levels, {self.snapshots or 'in'} segments of {self.segment}{kept}"

    def body_runs(self, steps: int) -> int:
        return 2 * steps

    def is_even(self, steps: int | None) -> bool:
        return steps is not None and steps % 2 == self.segment % 2 == 0 and self.period == self.segment

    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        return _with_checkpoints(executor, state, lambda number: self.span(executor, number)[1])

    def span(self, executor: Executor, number: Int) -> tuple[Int, Int]:
        """Give a segment's first step and its length. The loop's end may cut the last one short."""
        return number * self.period, self.period

    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        def reverse(number: Int, count: Int, adjoint: Adjoint, room: Checkpoints) -> LoopVars:
            state = executor.load(saved, number, start := number * self.period)
            return number - 1, self.period, *self.reversed(executor, adjoint, room, state, start, count)

        last, room = (steps - 1) // self.period, executor.reserve_segment(executor.load(saved, 0, 0))
        initial = (last, steps - last * self.period, adjoint, room)
        return executor.loop_over_segments(lambda number, *_: number >= 0, reverse, initial)[2:]

    def reversed(
        self, executor: Executor, adjoint: Adjoint, room: Checkpoints, state: State, at: Int, n: Int
    ) -> LoopVars:
        """Differentiate the `n` steps of the segment that starts from `state`, `at` that position."""

        def reverse(i: Int, adjoint: Adjoint) -> LoopVars:
            return (executor.reverse_step(adjoint, executor.load_segment(room, i, at + i)),)

        room = executor.advance_saving(room, state, n)
        return executor.count_down(n, reverse, adjoint, most=self.segment)[0], room


@dataclass(frozen=True)
class Counted(TwoLevel):
    """For a length that is a Python integer. Every loop has a constant count, so a short segment is apart."""

    def __str__(self) -> str:
        return f"{super().__str__()}, in loops of constant counts"

    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        def segment(number: Int, state: State, saved: Checkpoints, count: int = self.segment) -> LoopVars:
            saved = executor.save(saved, number, state)
            return number + 1, executor.advance_exactly(state, count), saved

        whole, rest = divmod(steps, self.segment)
        first = 0, state, executor.reserve(state)
        _, state, saved = executor.loop(lambda number, *_: number < whole, segment, first)
        if rest:
            _, state, saved = segment(whole, state, saved, rest)
        return state, saved, {}

    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        whole, rest = divmod(steps, self.segment)

        def reverse(done: Int, adjoint: Adjoint, room: Checkpoints, count: int = self.segment) -> LoopVars:
            number = whole - 1 - done
            state = executor.load(saved, number, start := number * self.segment)
            return done + 1, *self.reversed(executor, adjoint, room, state, start, count)

        room = executor.reserve_segment(executor.load(saved, 0, 0))
        first = reverse(-1, adjoint, room, rest) if rest else (0, adjoint, room)
        return executor.loop(lambda done, *_: done < whole, reverse, first)[1:]


@dataclass(frozen=True)
class Periodic(TwoLevel):
    """Each segment has more steps than there is room for, and is reversed binomially.

    With the period of `best_period`, this is the periodic schedule for two tiers of storage (Aupy and
    Herrmann, "Periodicity in optimal hierarchical checkpointing schemes for adjoint computations", 2017).
    """

    period: int = field(default=0, kw_only=True)

    def __str__(self) -> str:
        return f"segments of {self.period}, each binomial with {self.segment} checkpoints"

    def body_runs(self, steps: int) -> int:
        whole, rest = divmod(steps, self.period)
        return steps + whole * plain_steps(self.period, self.segment) + plain_steps(rest, self.segment)

    def reversed(
        self, executor: Executor, adjoint: Adjoint, room: Checkpoints, state: State, at: Int, n: Int
    ) -> LoopVars:
        within, order = executor.in_segment(), executor.range(self.segment)
        stack = {"positions": order * 0 + at, "order": order, "count": 1, "first": at}
        return Binomial(self.segment).backward(within, adjoint, within.save(room, 0, state), stack, n)


def best_period(slots: int, transfer_steps: float) -> int:
    """With room for `slots` carries, if writing and reading one takes as long as `transfer_steps` steps.

    It is beta(s, t) for the least t with beta(s + 1, t) > `transfer_steps`. For t = 1 it is one step less,
    so that a segment fits whole, and need keep only what the gradient reads.
    """
    repeats = next(t for t in itertools.count(1) if math.comb(slots + 1 + t, t) > transfer_steps)
    return slots if repeats == 1 else math.comb(slots + repeats, repeats)


@dataclass(frozen=True)
class Tapered(TwoLevel):
    """Each segment is saved over its own checkpoint and the later ones, so an earlier one may be longer.

    That takes 1/√2 of the memory of equal segments, for the same body runs. `segment` is the longest.
    """

    lengths: tuple[int, ...] = field(kw_only=True)

    overwrites = True

    @classmethod
    def of(cls, steps: int, checkpoint_bytes: int, held_bytes: int, with_products: bool) -> "Tapered":
        """Make the schedule that takes the least room. `held_bytes` is what a segment holds of each step."""

        def lengths(room: int) -> Iterator[int]:
            """They are even, for steps that are taken in pairs, and leave room for one more state."""
            left, room = steps, room - held_bytes
            while left and (length := min(room // held_bytes // 2 * 2, left)) > 0:
                yield length
                left, room = left - length, room - checkpoint_bytes

        rooms = range((steps + 2) * held_bytes + 1)
        found = tuple(lengths(bisect.bisect_left(rooms, steps, key=lambda room: sum(lengths(room)))))
        return cls(len(found), found[0], with_products, lengths=found)

    def __str__(self) -> str:
        kept = ", products kept" if self.with_products else ""
        return f"two levels, {self.snapshots} segments of {self.segment} down to {self.lengths[-1]}{kept}"

    @property
    def stored(self) -> int:
        return self.room(1, 1)

    def is_even(self, steps: int | None) -> bool:
        return not any(length % 2 for length in self.lengths)

    def room(self, checkpoint: int, held: int) -> int:
        """The size of the pool, from those of a checkpoint and of what a segment holds of a step."""
        during = (number * checkpoint + (length + 1) * held for number, length in enumerate(self.lengths))
        return max(len(self.lengths) * checkpoint, *during)

    def span(self, executor: Executor, number: Int) -> tuple[Int, Int]:
        starts = (0, *itertools.accumulate(self.lengths))
        return executor.take(starts, number), executor.take(self.lengths, number)

    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        def reverse(number: Int, adjoint: Adjoint, saved: Checkpoints) -> LoopVars:
            start, count = self.span(executor, number)
            state = executor.load(saved, number, start)
            return number - 1, *self.reversed(executor, adjoint, saved, state, start, count)

        return executor.loop(lambda i, *_: i >= 0, reverse, (len(self.lengths) - 1, adjoint, saved))[1:]


@dataclass(frozen=True)
class Blocked(Schedule):
    """`outer` takes each block for one step. Differentiating one runs it again, as `inner` says."""

    outer: Schedule
    inner: TwoLevel
    in_blocks = True
    segment = property(lambda self: self.inner.segment)
    period = property(lambda self: self.inner.period)
    with_products = property(lambda self: self.inner.with_products)
    overwrites = property(lambda self: self.outer.overwrites)

    @classmethod
    def of(cls, outer: Schedule, inner: TwoLevel) -> "Blocked":
        return cls(outer.snapshots, outer, inner, offload=outer.offload)

    def __str__(self) -> str:
        kept = " with products kept" if self.with_products else ""
        within = f", each binomial with {self.segment} checkpoints" if self.segment < self.period else ""
        return f"compiled blocks of {self.period}{kept}{within}; between them {self.outer}"

    def for_any_length(self) -> Schedule:
        return Blocked.of(self.outer.for_any_length(), self.inner)

    def is_ruinous(self, steps: int) -> bool:
        return self.outer.is_ruinous(-(-steps // self.period))

    def body_runs(self, steps: int) -> int | None:
        segments = -(-steps // self.period)
        runs = self.outer.body_runs(segments)
        return runs and self.inner.body_runs(steps) + (runs - segments) * self.period

    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        return self.outer.forward(executor, state, steps)

    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        return self.outer.backward(executor, adjoint, saved, layout, steps)
