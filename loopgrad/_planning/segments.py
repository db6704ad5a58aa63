"""Schedules with evenly spaced checkpoints, which need no bookkeeping."""

import dataclasses

from loopgrad._planning.machine import Adjoint, Int, Machine, Point, Reverser, State, Store


def _checkpoint_every(machine: Machine, point: Point, length: int, size: int | None) -> tuple[Point, Store]:
    def segment(place: Int, point: Point, store: Store) -> State:
        store = machine.save(store, place, point)
        return place + 1, machine.advance(point, length), store

    state = (0, point, machine.store(size, point))
    _, point, store = machine.loop(lambda _, point, __: machine.unfinished(point), segment, state)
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
        def reverse(segment: Int, count: Int, adjoint: Adjoint, inner: Store) -> State:
            def pull(i: Int, adjoint: Adjoint) -> State:
                return (machine.pull(adjoint, machine.load(inner, i, start + i)),)

            start = segment * self.length
            inner = machine.advance_saving(inner, machine.load(store, segment, start), count)
            return (
                segment - 1,
                self.length,
                *machine.count_down(count, pull, adjoint, most=self.length),
                inner,
            )

        last = (steps - 1) // self.length
        inner = machine.segment_store(self.length, machine.load(store, 0, 0), self.with_products)
        state = (last, steps - last * self.length, adjoint, inner)
        return machine.loop(lambda segment, *_: segment >= 0, reverse, state)[2], store
