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
from loopgrad._planning.segments import TwoLevel
from loopgrad._planning.target import Target


@dataclasses.dataclass(frozen=True)
class Segmented(Schedule):
    """`outer` takes each segment for one step. Differentiating one runs it again, as `inner` says."""

    outer: Schedule
    inner: TwoLevel
    in_segments = True

    @classmethod
    def of(cls, outer: Schedule, inner: TwoLevel) -> "Segmented":
        return cls(outer.snapshots, outer, inner, offload=outer.offload)

    def __str__(self) -> str:
        kept = " with products kept" if self.with_products else ""
        within = f", each binomial with {self.segment} checkpoints" if self.segment < self.period else ""
        return f"compiled segments of {self.period}{kept}{within}; between them {self.outer}"

    @property
    def segment(self) -> int:  # type: ignore[override]
        return self.inner.segment

    @property
    def period(self) -> int:
        return self.inner.period

    @property
    def with_products(self) -> bool:  # type: ignore[override]
        return self.inner.with_products

    @property
    def overwrites(self) -> bool:  # type: ignore[override]
        return self.outer.overwrites

    def for_any_length(self) -> Schedule:
        return Segmented.of(self.outer.for_any_length(), self.inner)

    def is_ruinous(self, steps: int, target: Target) -> bool:
        return self.outer.is_ruinous(-(-steps // self.period), target)

    def body_runs(self, steps: int) -> int | None:
        segments = -(-steps // self.period)
        runs = self.outer.body_runs(segments)
        return runs and self.inner.body_runs(steps) + (runs - segments) * self.period

    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        return self.outer.forward(executor, state, steps)

    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        return self.outer.backward(executor, adjoint, saved, layout, steps)
