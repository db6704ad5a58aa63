"""Checkpointing for a loop whose length is known only when it ends.

The checkpoints cut the steps so far into segments. Segment j will be reversed with s - j places, so it can
hold beta(s - j, r) steps with no step taken more than r times (Stumm and Walther, "New algorithms for
optimal online checkpointing", 2010). When the last segment is full, a checkpoint makes way whose two
segments fit that capacity together. If none does, r rises by one.

Of those that fit, the one with the shortest segment after it goes. That keeps the checkpoints spread out,
where dropping the latest (Wang, Moin and Iaccarino, 2009) bunches them at the end each time that r rises.
"""

import dataclasses

from loopgrad._planning.binomial import Binomial, put
from loopgrad._planning.machine import Int, Machine, Point, State, Store

_NEVER = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Online(Binomial):
    """Only the forward pass differs. The stack that it leaves is reversed binomially."""

    def __str__(self) -> str:
        return f"online, {self.stored} checkpoints"

    def body_runs(self, steps: int) -> int | None:
        return None

    def forward(self, machine: Machine, point: Point, steps: Int) -> tuple[Point, Store, dict[str, Int]]:
        size, entries = self.stored, machine.range(self.stored)
        last, next_entries = size - 1, machine.minimum(entries + 1, size - 1)

        def prices(positions: Int, capacities: Int) -> Int:
            """For each segment, the length of the next if the two may merge."""
            lengths = machine.wide(machine.take(positions, next_entries) - positions)
            lengths = machine.where(entries < last, lengths, machine.take(capacities, last))
            following = machine.take(lengths, next_entries)
            fits = (lengths + following <= capacities) & (entries < last)
            return machine.where(fits, following, machine.wide(_NEVER))

        def push(point: Point, store: Store, notes: dict[str, Int], capacities: Int, victim: Int) -> State:
            # The victim's place moves to the top. Until the stack is full, the victim is beyond its end.
            sources = machine.where(
                entries < victim, entries, machine.where(entries < last, entries + 1, victim)
            )
            order, positions = (machine.take(notes[name], sources) for name in ("order", "positions"))
            top = machine.minimum(notes["count"], last)
            store = machine.save(store, machine.take(order, top), point)
            positions = put(machine, positions, size, top, machine.position(point))
            notes = {"order": order, "positions": positions, "count": top + 1}
            if size == 1:
                return machine.advance(point, _NEVER), store, notes, capacities, victim

            def widen(capacities: Int, _: Int) -> State:
                # beta(s, r + 1) = 1 + beta(1, r) + ... + beta(s, r)
                capacities = machine.sums_to_end(capacities) + 1
                return capacities, prices(positions, capacities)

            capacities, price = machine.loop(
                lambda _, price: (top >= last) & (machine.take(price, machine.argmin(price)) >= _NEVER),
                widen,
                (capacities, prices(positions, capacities)),
            )
            point = machine.advance(point, machine.narrow(machine.take(capacities, last)))
            return (
                point,
                store,
                notes,
                capacities,
                machine.where(top >= last, machine.argmin(price) + 1, size),
            )

        empty = {"order": entries, "positions": entries * 0, "count": 0}
        point, store, notes, _, _ = machine.loop(
            lambda point, *_: machine.unfinished(point),
            push,
            (point, machine.store(size, point), empty, machine.wide(entries * 0 + 1), size),
        )
        return point, store, notes
