"""The schedule for steps that can be undone. Its checkpoints are anchors, at which rounding starts afresh."""

from dataclasses import dataclass
from typing import Protocol, cast

from loopgrad._schedules.binomial import put
from loopgrad._schedules.executor import Adjoint, Checkpoints, Executor, Int, LoopVars, State, to_end
from loopgrad._schedules.schedule import MOST_STEPS, Forward, Layout, Schedule


class InvertingExecutor(Executor, Protocol):
    def first(self, layout: Layout) -> State:
        """The loop's input, which is there anyway."""

    def last(self, layout: Layout, steps: Int) -> State:
        """The loop's output, likewise."""

    def retreat(self, adjoint: Adjoint, state: State) -> tuple[Adjoint, State]:
        """Undo the step before `state`."""

    def compare(self, adjoint: Adjoint, found: State, anchor: State) -> Adjoint:
        """Note how far undoing the steps has strayed, and differentiate the step that starts at `anchor`."""


@dataclass(frozen=True)
class Reversible(Schedule):
    """Its snapshots are the first state and the anchors. With no anchors it has none.

    If the length is known only at the end, the anchors' spacing doubles each time that they run out.
    """

    snapshots: int
    online: bool = False

    @classmethod
    def with_anchors(cls, anchors: int, online: bool) -> "Reversible":
        return cls(anchors and anchors + 1, online)

    def __str__(self) -> str:
        anchors = max(self.snapshots - 1, 0)
        return f"run backwards by its inverse, with {anchors or 'no'} anchor{'s' * (anchors != 1)}"

    def body_runs(self, steps: int) -> int:
        return steps

    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        if not (size := self.snapshots):
            return executor.advance(state, steps), executor.reserve(state), {}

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

        spacing = 1 if self.online else (steps - 1) // size + 1
        start = state, executor.reserve(state), executor.range(size) * 0 - 1, spacing
        state, saved, positions, _ = to_end(executor, segment, *start)
        return state, saved, {"positions": positions}

    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        inverting = cast(InvertingExecutor, executor)

        def undo(_: Int, adjoint: Adjoint, state: State) -> LoopVars:
            # In this order neither needs the other's result, and XLA holds far less between them.
            return inverting.retreat(executor.reverse_step(adjoint, state), state)

        def anchor_before(end: Int) -> State:
            if not self.snapshots:
                return inverting.first(layout)
            positions = layout["positions"]
            is_earlier = (positions >= 0) & (positions < end)
            index = executor.argmin(executor.where(is_earlier, end - positions, MOST_STEPS + 1))
            return executor.load(saved, index, executor.take(positions, index))

        def segment(adjoint: Adjoint, state: State) -> LoopVars:
            end = executor.position(state)
            anchor = anchor_before(end)
            count = end - executor.position(anchor) - 1
            adjoint, state = executor.count_down(count, undo, *inverting.retreat(adjoint, state))
            return inverting.compare(adjoint, state, anchor), anchor

        start = adjoint, inverting.last(layout, steps)
        return executor.loop(lambda _, state: executor.position(state) > 0, segment, start)[0], saved
