"""A loop as a shorter loop over segments, each of which is one call of a compiled kernel.

That kernel serves every length. Between two calls, a graph can raise, print, grow a list or be cancelled.
"""

import dataclasses

from loopgrad._planning.schedule import (
    Adjoint,
    BackwardExecutor,
    Checkpoints,
    Executor,
    Int,
    Layout,
    Schedule,
    State,
)
from loopgrad._planning.target import Target


@dataclasses.dataclass(frozen=True)
class Segmented(Schedule):
    """`outer` takes each segment for one step. Differentiating one runs it again, keeping its carries."""

    outer: Schedule
    segment: int = 1
    with_products: bool = False
    in_segments = True

    @classmethod
    def of(cls, outer: Schedule, segment: int, with_products: bool) -> "Segmented":
        return cls(outer.snapshots, outer=outer, segment=segment, with_products=with_products)

    def __str__(self) -> str:
        kept = " with products kept" if self.with_products else ""
        return f"compiled segments of {self.segment}{kept}; between them {self.outer}"

    @property
    def overwrites(self) -> bool:  # type: ignore[override]
        return self.outer.overwrites

    def for_any_length(self) -> Schedule:
        return Segmented.of(self.outer.for_any_length(), self.segment, self.with_products)

    def is_ruinous(self, steps: int, target: Target) -> bool:
        return self.outer.is_ruinous(-(-steps // self.segment), target)

    def body_runs(self, steps: int) -> int | None:
        segments = -(-steps // self.segment)
        runs = self.outer.body_runs(segments)
        return runs and 2 * steps + (runs - segments) * self.segment

    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        return self.outer.forward(executor, state, steps)

    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        return self.outer.backward(executor, adjoint, saved, layout, steps)
