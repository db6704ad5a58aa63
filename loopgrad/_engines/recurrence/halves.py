"""A compiled block's backward pass as two kernels, so that two cores can each work on one block.

The first runs the steps again, and fills the block's room with their states. The second differentiates them.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

from loopgrad._base.tensors import Count
from loopgrad._emitting.emitter import Emitter
from loopgrad._engines.recurrence.engines import BackwardPass
from loopgrad._engines.recurrence.executor import Adjoint, BackwardGraphExecutor, State
from loopgrad._ir.step import Step
from loopgrad._runtime.plan import Operands, Results
from loopgrad._schedules.executor import Checkpoints


def halves(block: BackwardPass) -> tuple[BackwardPass, BackwardPass]:
    """Make the engines that fill the room and that read it."""
    own = {field.name: getattr(block, field.name) for field in fields(block)}
    return replace(_Filling(**own), seeds=frozenset(), accumulators=(), initial=frozenset()), _Reading(**own)


class _FillingExecutor(BackwardGraphExecutor):
    def count_down(self, count: Count, body: Any, adjoint: Adjoint, *rest: Any, **options: Any) -> Any:
        return adjoint, *rest


class _ReadingExecutor(BackwardGraphExecutor):
    def advance_saving(self, saved: Checkpoints, state: State, count: Count) -> Checkpoints:
        return saved if self.emitter.xla else super().advance_saving(saved, state, count)


@dataclass(frozen=True)
class _Filling(BackwardPass):
    """It takes no cotangent, and so need not wait for the later blocks."""

    executor_type = _FillingExecutor

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.recurrence.plain,)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        return super().emit(operands, emitter) if emitter.xla else Results({}, checkpoints=operands.checkpoints)


@dataclass(frozen=True)
class _Reading(BackwardPass):
    """As a graph it does the work of both, since the states may then differ in shape."""

    executor_type = _ReadingExecutor
