"""What a checkpoint schedule is, and the executor whose steps it directs.

A schedule has no Python branch on its integers. So the same code runs on tensors inside a graph, and on
Python integers in the tests' simulator.
"""

import abc
import bisect
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

# Steps are counted in int32, and a schedule counts one beyond the last.
MOST_STEPS = 2**31 - 2

# An integer, a truth value or a vector of integers: Python's and NumPy's, or TensorFlow's.
Int = Any
# Opaque to schedules: the loop's state before a step, numbered checkpoints of such states, and the gradients
# so far.
State = Any
Checkpoints = Any
Adjoint = Any
# What the forward pass tells the backward pass of where the checkpoints are.
Layout = dict[str, Int]
LoopVars = tuple[Any, ...]


# Besides a segment's carries, working memory holds one that is on its way out or in.
IN_TRANSIT = 1


@dataclasses.dataclass(frozen=True)
class Offload:
    # An absolute path, or None for the host's memory.
    directory: str | None

    def __str__(self) -> str:
        return "in host memory" if self.directory is None else f"in files under {self.directory}"


class Executor(Protocol):
    def loop(
        self, condition: Callable[..., Int], body: Callable[..., LoopVars], variables: LoopVars
    ) -> LoopVars:
        """`while condition(*variables): variables = body(*variables)`."""

    def where(self, condition: Int, chosen: Int, other: Int) -> Int: ...

    def minimum(self, first: Int, second: Int) -> Int: ...

    def range(self, size: int) -> Int: ...

    def take(self, vector: Int, index: Int) -> Int: ...

    def argmin(self, vector: Int) -> Int:
        """The first index of the least entry."""

    def sums_to_end(self, vector: Int) -> Int:
        """Each entry plus all later ones."""

    def wide(self, value: Int) -> Int:
        """As a 64-bit integer. All others have 32 bits."""

    def narrow(self, value: Int) -> Int: ...

    def position(self, state: State) -> Int:
        """How many steps lie before `state`."""

    def unfinished(self, state: State) -> Int:
        """Whether the loop takes another step from `state`."""

    def advance(self, state: State, count: Int) -> State:
        """Take `count` steps, or fewer if the loop ends."""

    def reserve(self, state: State) -> Checkpoints:
        """Room for the schedule's snapshots of states like this one."""

    def save(self, saved: Checkpoints, index: Int, state: State) -> Checkpoints: ...

    def load(self, saved: Checkpoints, index: Int, position: Int) -> State: ...


class BackwardExecutor(Executor, Protocol):
    """An executor for the backward pass."""

    def count_down(
        self,
        count: Int,
        body: Callable[..., LoopVars],
        adjoint: Adjoint,
        *rest: Any,
        most: int | None = None,
        has_loop: bool = False,
    ) -> LoopVars:
        """`adjoint, *rest = body(i, adjoint, *rest)` for i from `count - 1` to 0; count <= `most`.

        `has_loop` says that `body` takes steps in a loop of its own.
        """

    def reserve_segment(self, state: State) -> Checkpoints:
        """Room for what `reverse_step` needs of the states of one segment."""

    def in_segment(self) -> "BackwardExecutor":
        """The same executor, whose `save` and `load` use the room for a segment."""

    def load_segment(self, saved: Checkpoints, index: Int, position: Int) -> State: ...

    def advance_saving(self, saved: Checkpoints, state: State, count: Int) -> Checkpoints:
        """Take `count` steps, and save the state before each in a segment, from index 0 on."""

    def reverse_step(self, adjoint: Adjoint, state: State) -> Adjoint:
        """Differentiate the step that starts at `state`."""


@dataclasses.dataclass(frozen=True)
class Schedule(abc.ABC):
    """`steps` is the loop's length. The forward pass of an online schedule does not use it."""

    # The most checkpoints that the forward pass saves, if that is known.
    snapshots: int | None
    # Where they go, unless they stay in working memory. Such a schedule saves each once, in order.
    offload: Offload | None = dataclasses.field(default=None, kw_only=True)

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
    def forward(self, executor: Executor, state: State, steps: Int) -> tuple[State, Checkpoints, Layout]:
        """Run the loop, and return its last state."""

    @abc.abstractmethod
    def backward(
        self, executor: BackwardExecutor, adjoint: Adjoint, saved: Checkpoints, layout: Layout, steps: Int
    ) -> tuple[Adjoint, Checkpoints]:
        """Differentiate every step, last to first. Returns the checkpoints that it has written to last."""


@functools.cache
def most_affordable_steps(schedule: Schedule) -> int | None:
    """Find the longest loop whose recomputation is not ruinous, or give None if there is no such limit."""
    is_limited = schedule.is_ruinous(MOST_STEPS)
    return bisect.bisect_left(range(MOST_STEPS), True, key=schedule.is_ruinous) - 1 if is_limited else None
