"""Schedules with evenly spaced checkpoints."""

import dataclasses
import itertools
import math

from loopgrad._schedules.binomial import Binomial, plain_steps
from loopgrad._schedules.schedule import (
    Adjoint,
    BackwardExecutor,
    Checkpoints,
    Executor,
    Int,
    Layout,
    LoopVars,
    Schedule,
    State,
)


def _checkpoint_every(executor: Executor, state: State, length: int) -> tuple[State, Checkpoints]:
    def segment(index: Int, state: State, saved: Checkpoints) -> LoopVars:
        saved = executor.save(saved, index, state)
        return index + 1, executor.advance(state, length), saved

    start = (0, state, executor.reserve(state))
    _, state, saved = executor.loop(lambda _, state, __: executor.unfinished(state), segment, start)
    return state, saved


@dataclasses.dataclass(frozen=True)
class KeepAll(Schedule):
    """One carry a step. `snapshots` is the loop's length or a bound on it, if there is one."""

    def __str__(self) -> str:
        return "every carry kept"

    def for_any_length(self) -> Schedule:
        return dataclasses.replace(self, snapshots=None)

    def body_runs(self, steps: int) -> int:
        return steps

    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        return *_checkpoint_every(executor, state, 1), {}

    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        return executor.count_down(
            steps,
            lambda step, adjoint: (executor.reverse_step(adjoint, executor.load(saved, step, step)),),
            adjoint,
        )[0], saved


@dataclasses.dataclass(frozen=True)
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

    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        return *_checkpoint_every(executor, state, self.period), {}

    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        def reverse(segment: Int, count: Int, adjoint: Adjoint, inner: Checkpoints) -> LoopVars:
            def reverse_step(i: Int, adjoint: Adjoint) -> LoopVars:
                return (executor.reverse_step(adjoint, executor.load_segment(inner, i, start + i)),)

            start = segment * self.segment
            inner = executor.advance_saving(inner, executor.load(saved, segment, start), count)
            return (
                segment - 1,
                self.segment,
                *executor.count_down(count, reverse_step, adjoint, most=self.segment),
                inner,
            )

        last = (steps - 1) // self.segment
        inner = executor.reserve_segment(executor.load(saved, 0, 0))
        initial = (last, steps - last * self.segment, adjoint, inner)
        _, _, adjoint, inner = executor.loop(lambda segment, *_: segment >= 0, reverse, initial)
        return adjoint, inner


@dataclasses.dataclass(frozen=True)
class Periodic(TwoLevel):
    """Each segment has more steps than there is room for, and is reversed binomially.

    With the period of `best_period`, this is the periodic schedule for two tiers of storage (Aupy and
    Herrmann, "Periodicity in optimal hierarchical checkpointing schemes for adjoint computations", 2017).
    """

    period: int = dataclasses.field(default=0, kw_only=True)

    def __str__(self) -> str:
        return f"segments of {self.period}, each binomial with {self.segment} checkpoints"

    def body_runs(self, steps: int) -> int:
        whole, rest = divmod(steps, self.period)
        return steps + whole * plain_steps(self.period, self.segment) + plain_steps(rest, self.segment)

    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        within, order = executor.in_segment(), executor.range(self.segment)

        def reverse(number: Int, adjoint: Adjoint, inner: Checkpoints) -> LoopVars:
            start = number * self.period
            inner = within.save(inner, 0, executor.load(saved, number, start))
            stack = {"positions": order * 0 + start, "order": order, "count": 1}
            count = executor.minimum(steps - start, self.period)
            return number - 1, *Binomial(self.segment).reversed(within, adjoint, inner, stack, start, count)

        initial = ((steps - 1) // self.period, adjoint, executor.reserve_segment(executor.load(saved, 0, 0)))
        _, adjoint, inner = executor.loop(lambda number, *_: number >= 0, reverse, initial)
        return adjoint, inner


def best_period(slots: int, transfer_steps: float) -> int:
    """With room for `slots` carries, if writing and reading one takes as long as `transfer_steps` steps.

    It is beta(s, t) for the least t with beta(s + 1, t) > `transfer_steps`. For t = 1 it is one step less,
    so that a segment fits whole, and need keep only what the gradient reads.
    """
    repeats = next(t for t in itertools.count(1) if math.comb(slots + 1 + t, t) > transfer_steps)
    return slots if repeats == 1 else math.comb(slots + repeats, repeats)
