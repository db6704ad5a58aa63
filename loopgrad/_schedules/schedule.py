"""What a checkpoint schedule is.

A schedule has no Python branch on its integers. So the same code runs on tensors inside a graph, and on
Python integers in the tests' simulator.
"""

import abc
import bisect
import functools
from dataclasses import dataclass, field

from loopgrad._schedules.executor import Adjoint, Checkpoints, Executor, Int, LoopVars, State

# Steps are counted in int32, and a schedule counts one beyond the last.
MOST_STEPS = 2**31 - 2

# What the forward pass tells the backward pass of where the checkpoints are.
Layout = dict[str, Int]
Forward = tuple[State, Checkpoints, Layout]
# Besides a segment's carries, working memory holds one that is on its way out or in.
IN_TRANSIT = 1


@dataclass(frozen=True)
class Offload:
    # An absolute path, or None for the host's memory.
    directory: str | None

    def __str__(self) -> str:
        return "in host memory" if self.directory is None else f"in files under {self.directory}"


@dataclass(frozen=True)
class Schedule(abc.ABC):
    """`steps` is the loop's length. The forward pass of an online schedule does not use it."""

    # The most checkpoints that the forward pass saves, if that is known.
    snapshots: int | None
    # Where they go, unless they stay in working memory. Such a schedule saves each once, in order.
    offload: Offload | None = field(default=None, kw_only=True)

    # How many more states the backward pass holds, and whether with their steps' matrix products.
    segment = 0
    with_products = False
    # Whether the backward pass saves over the forward pass's checkpoints.
    overwrites = False
    # Whether each of its steps stands for a compiled block of the loop's steps.
    in_blocks = False

    @property
    def stored(self) -> int | None:
        """The most carries that it holds in working memory at one time."""
        if self.offload:
            return self.segment + IN_TRANSIT
        return None if self.snapshots is None else self.snapshots + self.segment

    @property
    def period(self) -> int:
        """If it has segments, the steps in one."""
        return self.segment

    def is_even(self, steps: int | None) -> bool:
        """Whether it is certain to take steps only in runs of even lengths."""
        return False

    def for_any_length(self) -> "Schedule":
        """One that makes the same moves, and does not depend on a length that it does not need."""
        return self

    def is_ruinous(self, steps: int) -> bool:
        """Whether recomputing would take so long that it is refused."""
        return False

    @abc.abstractmethod
    def body_runs(self, steps: int) -> int | None:
        """How often the backward pass runs the body, differentiated or not."""

    @abc.abstractmethod
    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        """Run the loop, and return its last state."""

    @abc.abstractmethod
    def backward(
        self, executor: Executor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> LoopVars:
        """Differentiate every step, last to first. Returns the checkpoints that it has written to last."""


@functools.cache
def most_affordable_steps(schedule: Schedule) -> int | None:
    """Find the longest loop whose recomputation is not ruinous, or give None if there is no such limit."""
    is_limited = schedule.is_ruinous(MOST_STEPS)
    return bisect.bisect_left(range(MOST_STEPS), True, key=schedule.is_ruinous) - 1 if is_limited else None
