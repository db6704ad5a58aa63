"""A loop as a shorter loop over blocks of steps, each of which is one call of a compiled kernel.

That kernel serves every length. Between two calls, a graph can raise, print, grow a list or be cancelled.
"""

import dataclasses

from loopgrad._schedules.schedule import (
    Adjoint,
    BackwardExecutor,
    Checkpoints,
    Executor,
    Int,
    Layout,
    Schedule,
    State,
)
from loopgrad._schedules.segments import TwoLevel


@dataclasses.dataclass(frozen=True)
class Blocked(Schedule):
    """`outer` takes each block for one step. Differentiating one runs it again, as `inner` says."""

    outer: Schedule
    inner: TwoLevel
    in_blocks = True

    @classmethod
    def of(cls, outer: Schedule, inner: TwoLevel) -> "Blocked":
        return cls(outer.snapshots, outer, inner, offload=outer.offload)

    def __str__(self) -> str:
        kept = " with products kept" if self.with_products else ""
        within = f", each binomial with {self.segment} checkpoints" if self.segment < self.period else ""
        return f"compiled blocks of {self.period}{kept}{within}; between them {self.outer}"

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
        return Blocked.of(self.outer.for_any_length(), self.inner)

    def is_ruinous(self, steps: int) -> bool:
        return self.outer.is_ruinous(-(-steps // self.period))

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
