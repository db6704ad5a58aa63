"""A graph as a list of ops on numbered values, and the memory that it takes to run them in that order."""

import enum
import functools
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Repeat(enum.IntEnum):
    """What it takes to run an op again."""

    NEVER = 0
    COSTLY = 1
    CHEAP = 2


class Role(enum.Enum):
    """What an entry of a schedule does for the op whose number it has."""

    ORIGINAL = "runs it"
    COPY = "runs it again"
    PARTIAL_SUM = "adds two of its addends"
    PUT = "offloads a result of it"
    GET = "takes that result back"


class Op(NamedTuple):
    number: int
    # The values that other ops make. Constants and the graph's inputs take no memory, and are left out.
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    seconds: float
    repeat: Repeat
    # Whether it is part of a gradient.
    is_backward: bool = False
    # The bytes that it holds only while it runs.
    scratch: int = 0
    # The numbers of the ops that it waits for, besides those that make its inputs.
    after: tuple[int, ...] = ()
    role: Role = Role.ORIGINAL
    # Whether it writes over an input of its result's size that nothing else needs.
    overwrites: bool = False


class Stretch(NamedTuple):
    """Consecutive ops, from the number `first` to `last`, that run again for the gradient."""

    first: int
    last: int
    # Of the bytes that waited for the gradient, those that are made again and those that wait now.
    dropped: int
    kept: int
    is_cheap: bool = False


@dataclass(frozen=True)
class Run:
    ops: list[Op]
    # For each value, the value whose buffer it has, and the bytes of that. A view has none of its own.
    buffers: list[int]
    sizes: list[int]
    # The values that outlast the run, and the buffers that must not be made again.
    results: Collection[int]
    pinned: Collection[int] = ()
    # For a maximum, the buffer that it is compared with. That may be made again only if the maximum is.
    ties: Mapping[int, int] = field(default_factory=dict)
    # Whether all that the backward pass takes from the forward pass lasts until its end, as in an eager call.
    is_held: bool = False
    stretches: tuple[Stretch, ...] = ()
    # The buffers that have been dropped, level by level. Each level has checkpoints of the one before.
    levels: tuple[frozenset[int], ...] = ()

    @functools.cached_property
    def turns(self) -> list[int]:
        """The positions at which a gradient starts."""
        phases = [False, *(op.is_backward for op in self.ops)]
        return [i for i, pair in enumerate(itertools.pairwise(phases)) if pair == (False, True)]

    @functools.cached_property
    def births(self) -> dict[int, int]:
        """For each value, the position of the op that makes it."""
        return {value: i for i, op in enumerate(self.ops) for value in op.outputs}

    @functools.cached_property
    def last_uses(self) -> dict[int, int]:
        """For each buffer, the position of the last op that needs it."""
        buffers = self.buffers
        last = {buffers[value]: i for i, op in enumerate(self.ops) for value in op.outputs + op.inputs}
        return last | {buffers[value]: len(self.ops) - 1 for value in self.results}

    @functools.cached_property
    def overwritten(self) -> dict[int, int]:
        """For the position of each op that writes over one of its inputs, the buffer of that."""
        found, results = dict[int, int](), {self.buffers[value] for value in self.results}
        for buffer, last in self.last_uses.items():
            op = self.ops[last]
            is_free = op.overwrites and self.births[buffer] < last and not self._is_held(buffer)
            if is_free and self.sizes[buffer] == self.sizes[op.outputs[0]] and buffer not in results:
                found.setdefault(last, buffer)
        return found

    def _is_held(self, buffer: int) -> bool:
        return self.is_held and any(self.births[buffer] < x <= self.last_uses[buffer] for x in self.turns[:1])

    @functools.cached_property
    def memory(self) -> list[int]:
        """The bytes that are held while each op runs."""
        changes = [0] * (len(self.ops) + 1)
        for buffer, last in self.last_uses.items():
            end = -1 if self._is_held(buffer) else last + (self.overwritten.get(last) != buffer)
            changes[self.births[buffer]] += self.sizes[buffer]
            changes[end] -= self.sizes[buffer]
        return [held + op.scratch for held, op in zip(itertools.accumulate(changes), self.ops)]

    @functools.cached_property
    def peak(self) -> int:
        return max(self.memory, default=0)

    @functools.cached_property
    def extra_seconds(self) -> float:
        """The time that goes on recomputing and on offloading."""
        return sum(op.seconds for op in self.ops if op.role not in (Role.ORIGINAL, Role.PARTIAL_SUM))

    @property
    def forward_seconds(self) -> float:
        return sum(op.seconds for op in self.ops if not op.is_backward)

    @functools.cached_property
    def waiting(self) -> list[int]:
        """The buffers that are made before a gradient starts, and needed after that."""
        found, results = list[int](), {self.buffers[value] for value in self.results}
        for start, turn in itertools.pairwise([0, *self.turns]):
            made = (x for op in self.ops[start:turn] for x in op.outputs if self.buffers[x] == x)
            found += [buffer for buffer in made if self.last_uses[buffer] >= turn and buffer not in results]
        return found

    @functools.cached_property
    def waiting_bytes(self) -> int:
        return sum(self.sizes[buffer] for buffer in self.waiting)

    @functools.cached_property
    def typical_bytes(self) -> int:
        """The size of the buffer in which a waiting byte lies, on average."""
        return sum(self.sizes[buffer] ** 2 for buffer in self.waiting) // (self.waiting_bytes or 1)

    @property
    def large_bytes(self) -> int:
        """The size from which a buffer matters."""
        return self.typical_bytes // 16

    def uncounted(self, values: Collection[int]) -> "Run":
        """Leave the bytes of these values out of the count."""
        free = {self.buffers[value] for value in values}
        return replace(self, sizes=[0 if i in free else size for i, size in enumerate(self.sizes)])
