"""Binomial checkpointing: the fewest body runs for a given number of stored carries.

Griewank and Walther, "Algorithm 799: Revolve" (2000). With s places, and no step taken more than r
times, at most beta(s, r) = C(s + r, s) steps can be reversed.
"""

import dataclasses
import math

from loopgrad._planning.machine import Adjoint, Int, Machine, Point, Reverser, State, Store


def plain_steps(steps: int, places: int) -> int:
    """p(n, s) = r n - C(s + r, s + 1): the undifferentiated steps that reversing n steps takes."""
    if places == 1:
        return steps * (steps - 1) // 2
    repeats = 0
    while math.comb(places + repeats, places) < steps:
        repeats += 1
    return repeats * steps - math.comb(places + repeats, places + 1)


def stride(machine: Machine, steps: Int, places: Int) -> Int:
    """How far from a checkpoint the next belongs, to reverse `steps` with `places` that include its own.

    With r the least such that beta(s, r) >= n, the longest optimal first part is
    min(beta(s, r - 1), n - beta(s - 1, r - 1)), and beta(s - 1, r - 1) = beta(s, r - 1) - beta(s, r - 2).
    """
    n, s = machine.wide(steps), machine.wide(places)
    _, before, last, _ = machine.loop(
        # With one place the search would take n turns, and the answer is known.
        lambda r, before, last, reach: (reach < n) & (s > 1),
        lambda r, before, last, reach: (r + 1, last, reach, reach * (s + r + 1) // (r + 1)),
        (machine.wide(1), machine.wide(0), machine.wide(1), s + 1),
    )
    return machine.narrow(machine.where(s > 1, machine.minimum(last, n - last + before), n - 1))


def put(machine: Machine, vector: Int, size: int, index: Int, value: Int) -> Int:
    return machine.where((machine.range(size) <= index) & (machine.range(size) >= index), value, vector)


@dataclasses.dataclass(frozen=True)
class Binomial:
    """For a length that is known when the loop starts.

    The checkpoints form a stack. Entry i is before step `positions[i]`, and lies in place `order[i]`.
    """

    stored: int

    def __str__(self) -> str:
        return f"binomial, {self.stored} checkpoints"

    def body_runs(self, steps: int) -> int | None:
        return plain_steps(steps + 1, self.stored)

    def forward(self, machine: Machine, point: Point, steps: Int) -> tuple[Point, Store, dict[str, Int]]:
        # This is the first descent of reversing n + 1 steps, of which the last does nothing.
        def descend(point: Point, store: Store, positions: Int, count: Int) -> State:
            position = machine.position(point)
            store = machine.save(store, count, point)
            point = machine.advance(point, stride(machine, steps + 1 - position, self.stored - count))
            return point, store, put(machine, positions, self.stored, count, position), count + 1

        order = machine.range(self.stored)
        point, store, positions, count = machine.loop(
            lambda point, *_: machine.unfinished(point),
            descend,
            (point, machine.store(self.stored, point), order * 0, 0),
        )
        return point, store, {"positions": positions, "order": order, "count": count}

    def backward(
        self, machine: Reverser, adjoint: Adjoint, store: Store, notes: dict[str, Int], steps: Int
    ) -> tuple[Adjoint, Store]:
        def reverse(step: Int, adjoint: Adjoint, store: Store, positions: Int, top: Int) -> State:
            def next_stride(point: Point, top: Int) -> Int:
                return stride(machine, step + 1 - machine.position(point), self.stored - top)

            def descend(point: Point, ahead: Int, store: Store, positions: Int, top: Int) -> State:
                point, top = machine.advance(point, ahead), top + 1
                store = machine.save(store, machine.take(notes["order"], top), point)
                positions = put(machine, positions, self.stored, top, machine.position(point))
                return point, next_stride(point, top), store, positions, top

            point = machine.load(store, machine.take(notes["order"], top), machine.take(positions, top))
            point, _, store, positions, top = machine.loop(
                lambda point, ahead, *_: machine.position(point) + ahead < step,
                descend,
                (point, next_stride(point, top), store, positions, top),
            )
            # The state before `step` itself is used at once, so it needs no place.
            left = step - machine.position(point)
            adjoint = machine.pull(adjoint, machine.advance(point, left))
            return adjoint, store, positions, machine.where(left > 0, top, top - 1)

        adjoint, store, *_ = machine.count_down(
            steps, reverse, adjoint, store, notes["positions"], notes["count"] - 1
        )
        return adjoint, store
