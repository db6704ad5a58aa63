"""What a schedule may ask of the executor whose steps it directs."""

from collections.abc import Callable
from typing import Any, Protocol

# An integer, a truth value or a vector of integers: Python's and NumPy's, or TensorFlow's.
Int = Any
# Opaque to schedules: the loop's state before a step, numbered checkpoints of such states, and the gradients
# so far.
State = Any
Checkpoints = Any
Adjoint = Any
LoopVars = tuple[Any, ...]
Body = Callable[..., LoopVars]


class Executor(Protocol):
    def loop(self, condition: Callable[..., Int], body: Body, variables: LoopVars) -> LoopVars:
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

    def advance_exactly(self, state: State, count: Int) -> State:
        """Take `count` steps. The loop has as many left."""

    def reserve(self, state: State) -> Checkpoints:
        """Room for the schedule's snapshots of states like this one."""

    def save(self, saved: Checkpoints, index: Int, state: State) -> Checkpoints: ...

    def load(self, saved: Checkpoints, index: Int, position: Int) -> State: ...

    # The rest are for the backward pass.

    def count_down(
        self, count: Int, body: Body, adjoint: Adjoint, *rest: Any, most: Int = None, has_loop: bool = False
    ) -> LoopVars:
        """`adjoint, *rest = body(i, adjoint, *rest)` for i from `count - 1` to 0; count <= `most`.

        `has_loop` says that `body` takes steps in a loop of its own.
        """

    def loop_over_segments(self, condition: Callable[..., Int], body: Body, variables: LoopVars) -> LoopVars:
        """As `loop`, but a turn may begin before the last has ended."""

    def reserve_segment(self, state: State) -> Checkpoints:
        """Room for what `reverse_step` needs of the states of one segment."""

    def in_segment(self) -> "Executor":
        """The same executor, whose `save` and `load` use the room for a segment."""

    def load_segment(self, saved: Checkpoints, index: Int, position: Int) -> State: ...

    def advance_saving(self, saved: Checkpoints, state: State, count: Int) -> Checkpoints:
        """Take `count` steps, and save the state before each in a segment, from index 0 on."""

    def reverse_step(self, adjoint: Adjoint, state: State) -> Adjoint:
        """Differentiate the step that starts at `state`."""


def to_end(executor: Executor, body: Body, *variables: Any) -> LoopVars:
    """Repeat `body` until the state, which is its first variable, has reached the loop's end."""
    return executor.loop(lambda state, *_: executor.unfinished(state), body, variables)
