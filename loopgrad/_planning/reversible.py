"""The schedule for steps that can be undone. Its checkpoints are anchors, at which rounding starts afresh."""

import dataclasses
from typing import Protocol, cast

from loopgrad._planning.binomial import put
from loopgrad._planning.schedule import (
    MOST_STEPS,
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


class InvertingExecutor(BackwardExecutor, Protocol):
    def retreat(self, adjoint: Adjoint, state: State) -> tuple[Adjoint, State]:
        """Undo the step before `state`."""

    def compare(self, adjoint: Adjoint, found: State, anchor: State) -> Adjoint:
        """Note how far undoing the steps has strayed, and differentiate the step that starts at `anchor`."""


@dataclasses.dataclass(frozen=True)
class Reversible(Schedule):
    """The first state, the anchors and the last state are its snapshots.

    If the length is known only at the end, the anchors' spacing doubles each time that they run out.
    """

    snapshots: int
    online: bool = False

    @classmethod
    def with_anchors(cls, anchors: int, online: bool) -> "Reversible":
        return cls(anchors + 2, online)

    def __str__(self) -> str:
        anchors = self.snapshots - 2
        return f"run backwards by its inverse, with {anchors or 'no'} anchor{'s' * (anchors != 1)}"

    def body_runs(self, steps: int) -> int:
        return steps

    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        size = self.snapshots - 1

        def prices(positions: Int, spacing: Int) -> Int:
            """0 for an empty slot, 1 for one whose anchor is off the grid, and 2 for any other."""
            return executor.where(positions < 0, 0, executor.where(positions % spacing > 0, 1, 2))

        def segment(state: State, saved: Checkpoints, positions: Int, spacing: Int) -> LoopVars:
            price, position = prices(positions, spacing), executor.position(state)
            is_full = executor.take(price, executor.argmin(price)) > 1
            spacing += executor.where(is_full, executor.minimum(spacing, MOST_STEPS - spacing), 0)
            index = executor.argmin(prices(positions, spacing))
            saved = executor.save(saved, index, state)
            state = executor.advance(state, spacing - position % spacing)
            return state, saved, put(executor, positions, size, index, position), spacing

        spacing = 1 if self.online and size > 1 else (steps - 1) // size + 1
        state, saved, positions, _ = executor.loop(
            lambda state, *_: executor.unfinished(state),
            segment,
            (state, executor.reserve(state), executor.range(size) * 0 - 1, spacing),
        )
        return state, executor.save(saved, size, state), {"positions": positions}

    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        inverting, positions = cast(InvertingExecutor, executor), layout["positions"]

        def undo(_: Int, adjoint: Adjoint, state: State) -> LoopVars:
            adjoint, state = inverting.retreat(adjoint, state)
            return executor.reverse_step(adjoint, state), state

        def segment(adjoint: Adjoint, last: Int, end: Int) -> LoopVars:
            index = executor.argmin(
                executor.where((positions >= 0) & (positions < end), end - positions, MOST_STEPS + 1)
            )
            start = executor.take(positions, index)
            adjoint, state = executor.count_down(
                end - start - 1, undo, adjoint, executor.load(saved, last, end)
            )
            return (
                inverting.compare(*inverting.retreat(adjoint, state), executor.load(saved, index, start)),
                index,
                start,
            )

        adjoint, *_ = executor.loop(lambda _, __, end: end > 0, segment, (adjoint, self.snapshots - 1, steps))
        return adjoint, saved
