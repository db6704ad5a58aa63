"""Schedules with evenly spaced checkpoints, which need no bookkeeping."""

import dataclasses

from loopgrad._planning.schedule import (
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
        return KeepAll(None)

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

    snapshots: int
    segment: int
    with_products: bool = False

    def __str__(self) -> str:
        kept = ", products kept" if self.with_products else ""
        return f"two levels, {self.snapshots} segments of {self.segment}{kept}"

    def body_runs(self, steps: int) -> int:
        return 2 * steps

    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        return *_checkpoint_every(executor, state, self.segment), {}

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
