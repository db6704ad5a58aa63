"""Schedules with evenly spaced checkpoints, which need no bookkeeping."""

import dataclasses

from loopgrad._planning.machine import Adjoint, Int, Machine, Point, Reverser, State, Store


def _checkpoint_every(machine: Machine, point: Point, length: int, size: int | None) -> tuple[Point, Store]:
    def segment(point: Point, store: Store) -> State:
        store = machine.save(store, machine.position(point) // length, point)
        return machine.advance(point, length), store

    point, store = machine.loop(
        lambda point, _: machine.unfinished(point), segment, (point, machine.store(size, point))
    )
    return point, store


@dataclasses.dataclass(frozen=True)
class KeepAll:
    """One carry a step. `stored` is the loop's length or a bound on it, if there is one."""

    stored: int | None

    def __str__(self) -> str:
        return "every carry kept"

    def body_runs(self, steps: int) -> int:
        return steps

    def forward(self, machine: Machine, point: Point, steps: Int) -> tuple[Point, Store, dict[str, Int]]:
        return *_checkpoint_every(machine, point, 1, self.stored), {}

    def backward(
        self, machine: Reverser, adjoint: Adjoint, store: Store, notes: dict[str, Int], steps: Int
    ) -> tuple[Adjoint, Store]:
        return machine.count_down(
            steps, lambda step, adjoint: (machine.pull(adjoint, machine.load(store, step, step)),), adjoint
        )[0], store


@dataclasses.dataclass(frozen=True)
class TwoLevel:
    """A checkpoint before each segment, and the carries of the segment being reversed.

    `with_products` keeps that segment's matrix products too, so that differentiating a step does not
    compute them a third time (Gruslys et al., "Memory-efficient backpropagation through time", 2016).
    """

    segments: int
    length: int
    with_products: bool = False

    def __str__(self) -> str:
        kept = ", products kept" if self.with_products else ""
        return f"two levels, {self.segments} segments of {self.length}{kept}"

    @property
    def stored(self) -> int:
        return self.segments + self.length

    def body_runs(self, steps: int) -> int:
        return 2 * steps

    def forward(self, machine: Machine, point: Point, steps: Int) -> tuple[Point, Store, dict[str, Int]]:
        return *_checkpoint_every(machine, point, self.length, self.segments), {}

    def backward(
        self, machine: Reverser, adjoint: Adjoint, store: Store, notes: dict[str, Int], steps: Int
    ) -> tuple[Adjoint, Store]:
        def reverse(segment: Int, adjoint: Adjoint, inner: Store) -> State:
            start = segment * self.length
            count = machine.minimum(self.length, steps - start)
            inner = machine.advance_saving(inner, machine.load(store, segment, start), count)
            (adjoint,) = machine.count_down(
                count, lambda i, adjoint: (machine.pull(adjoint, machine.load(inner, i, start + i)),), adjoint
            )
            return adjoint, inner

        inner = machine.segment_store(self.length, machine.load(store, 0, 0), self.with_products)
        return machine.count_down((steps + self.length - 1) // self.length, reverse, adjoint, inner)[0], store
