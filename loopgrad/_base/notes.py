"""What loopgrad notes on TensorFlow's ops and graphs, to read it again later."""

import enum
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Note(Generic[T]):
    """A key into an object's table of notes. The object holds the table, since notes may refer to it."""

    def of(self, owner: object) -> T | None:
        return getattr(owner, "loopgrad_notes", {}).get(self)

    @staticmethod
    def all_on(owner: object) -> set["Note[Any]"]:
        return set(getattr(owner, "loopgrad_notes", ()))

    def put(self, owner: Any, value: T) -> T:
        owner.loopgrad_notes = getattr(owner, "loopgrad_notes", {}) | {self: value}
        return value


class Mark(enum.Enum):
    """A note that has to survive when TensorFlow copies or saves a graph, and so starts a name."""

    # An assertion of loopgrad's own, which an enclosing compiled loop can carry out itself.
    CHECK = "loopgrad_check"
    # An Identity that `keep` makes, and one that stands between a function's result and its other uses.
    KEEP, CUT = "loopgrad_keep", "loopgrad_cut"
    # A maximum that only keeps exponentials from overflowing.
    SHIFT = "loopgrad_shift"
    # A random op that counts the runs of a draw, if its seeds are not the next that its graph hands out.
    COUNTER = "loopgrad_runs"
    # A function that loopgrad traces for an op of its own, and the one that says which shapes to compile for.
    KERNEL, SHAPES = "loopgrad_kernel_", "loopgrad_kernel_compiled_shapes"

    def is_on(self, named: Any) -> bool:
        """Tell whether an op, a node or a function has this mark. TensorFlow may add to both ends of it."""
        return self.value in named.name.rpartition("/")[2]
