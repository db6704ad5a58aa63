"""What a schedule runs on. The loop engine is one machine, and the tests' simulator is another.

A schedule is written once against this interface, with no Python branch on its integers, so the same
code runs on Python integers and, inside a graph, on tensors.
"""

from collections.abc import Callable
from typing import Any, Protocol

# An integer, a truth value or a vector of integers: Python's and NumPy's, or TensorFlow's.
Int = Any
# Opaque to schedules: the loop's state before a step, a numbered set of places that hold such states,
# and the gradients so far.
Point = Any
Store = Any
Adjoint = Any
State = tuple[Any, ...]


class Machine(Protocol):
    def loop(self, condition: Callable[..., Int], body: Callable[..., State], state: State) -> State:
        """`while condition(*state): state = body(*state)`."""

    def where(self, condition: Int, chosen: Int, other: Int) -> Int: ...

    def minimum(self, first: Int, second: Int) -> Int: ...

    def range(self, size: int) -> Int: ...

    def take(self, vector: Int, index: Int) -> Int: ...

    def argmin(self, vector: Int) -> Int:
        """The first place of the least entry."""

    def sums_to_end(self, vector: Int) -> Int:
        """Each entry plus all later ones."""

    def wide(self, value: Int) -> Int:
        """As a 64-bit integer. All others have 32 bits."""

    def narrow(self, value: Int) -> Int: ...

    def position(self, point: Point) -> Int:
        """How many steps lie before `point`."""

    def unfinished(self, point: Point) -> Int:
        """Whether the loop takes another step from `point`."""

    def advance(self, point: Point, count: Int) -> Point:
        """Take `count` steps, or fewer if the loop ends."""

    def store(self, size: int | None, point: Point) -> Store:
        """Room for `size` points like this one, or for any number."""

    def save(self, store: Store, place: Int, point: Point) -> Store: ...

    def load(self, store: Store, place: Int, position: Int) -> Point: ...


class Reverser(Machine, Protocol):
    """A machine for the backward pass."""

    def count_down(
        self, count: Int, body: Callable[..., State], adjoint: Adjoint, *state: Any, most: int | None = None
    ) -> State:
        """`adjoint, *state = body(i, adjoint, *state)` for i from `count - 1` to 0; count <= `most`."""

    def segment_store(self, size: int, point: Point, with_products: bool) -> Store:
        """Room for what `pull` needs of `size` points, and perhaps for their steps' matrix products."""

    def advance_saving(self, store: Store, point: Point, count: Int) -> Store:
        """Take `count` steps, and save the point before each in a segment's store, from place 0 on."""

    def pull(self, adjoint: Adjoint, point: Point) -> Adjoint:
        """Differentiate the step that starts at `point`."""


class Schedule(Protocol):
    """Hashable. `steps` is the loop's length; `forward` of an online schedule does not use it."""

    def __hash__(self) -> int: ...

    @property
    def stored(self) -> int | None:
        """The most carries that it holds at one time, if that is known."""

    def body_runs(self, steps: int) -> int | None:
        """How often the backward pass runs the body, differentiated or not."""

    def forward(self, machine: Machine, point: Point, steps: Int) -> tuple[Point, Store, dict[str, Int]]:
        """Run the loop. Returns its last point, the checkpoints, and notes on where they are."""

    def backward(
        self, machine: Reverser, adjoint: Adjoint, store: Store, notes: dict[str, Int], steps: Int
    ) -> tuple[Adjoint, Store]:
        """Differentiate every step, last to first. Returns the store too, which it may have overwritten."""
