"""Two levels in one pool: the earlier a segment, the fewer checkpoints remain, and the longer it may be.

That takes 1/√2 of the memory of equal segments, for the same body runs.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator

from loopgrad._schedules.schedule import (
    Adjoint,
    BackwardExecutor,
    Checkpoints,
    Executor,
    Int,
    Layout,
    LoopVars,
    State,
)
from loopgrad._schedules.segments import TwoLevel


@dataclasses.dataclass(frozen=True)
class Tapered(TwoLevel):
    """`segment` is the first and longest. Each is saved over its own checkpoint and the later ones."""

    lengths: tuple[int, ...] = dataclasses.field(kw_only=True)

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

    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        def segment(number: Int, state: State, saved: Checkpoints) -> LoopVars:
            saved = executor.save(saved, number, state)
            return number + 1, executor.advance(state, executor.take(self.lengths, number)), saved

        start = (0, state, executor.reserve(state))
        _, state, saved = executor.loop(lambda _, state, __: executor.unfinished(state), segment, start)
        return state, saved, {}

    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        starts = (0, *itertools.accumulate(self.lengths))

        def reverse(number: Int, adjoint: Adjoint, saved: Checkpoints) -> LoopVars:
            def reverse_step(i: Int, adjoint: Adjoint) -> LoopVars:
                return (executor.reverse_step(adjoint, executor.load_segment(saved, i, start + i)),)

            start, count = executor.take(starts, number), executor.take(self.lengths, number)
            saved = executor.advance_saving(saved, executor.load(saved, number, start), count)
            return number - 1, *executor.count_down(count, reverse_step, adjoint, most=self.segment), saved

        initial = (len(self.lengths) - 1, adjoint, saved)
        _, adjoint, saved = executor.loop(lambda number, *_: number >= 0, reverse, initial)
        return adjoint, saved
