"""Checkpointing for a loop whose length is known only when it ends.

The checkpoints cut the steps so far into segments. Segment j will be reversed with s - j snapshots, so it can
hold beta(s - j, r) steps with no step taken more than r times (Stumm and Walther, "New algorithms for
optimal online checkpointing", 2010). When the last segment is full, a checkpoint makes way whose two
segments fit that capacity together. If none does, r rises by one.

Of those that fit, the one with the shortest segment after it goes. That keeps the checkpoints spread out,
where dropping the latest (Wang, Moin and Iaccarino, 2009) bunches them at the end each time that r rises.
"""

from dataclasses import dataclass

from loopgrad._schedules.binomial import Binomial, put
from loopgrad._schedules.executor import Checkpoints, Executor, Int, LoopVars, State, to_end
from loopgrad._schedules.schedule import Forward, Layout

_NEVER = 2**31 - 1


@dataclass(frozen=True)
class Online(Binomial):
    """Only the forward pass differs. The stack that it leaves is reversed binomially."""

    def __str__(self) -> str:
        return f"online, {self.snapshots} checkpoints"

    def body_runs(self, steps: int) -> int | None:
        return None

    def forward(self, executor: Executor, state: State, steps: Int) -> Forward:
        size, entries = self.snapshots, executor.range(self.snapshots)
        last, next_entries = size - 1, executor.minimum(entries + 1, size - 1)

        def prices(positions: Int, capacities: Int) -> Int:
            """For each segment, the length of the next if the two may merge."""
            lengths = executor.wide(executor.take(positions, next_entries) - positions)
            lengths = executor.where(entries < last, lengths, executor.take(capacities, last))
            following = executor.take(lengths, next_entries)
            fits = (lengths + following <= capacities) & (entries < last)
            return executor.where(fits, following, executor.wide(_NEVER))

        def push(state: State, saved: Checkpoints, layout: Layout, capacities: Int, evicted: Int) -> LoopVars:
            # The evicted entry moves to the top. Until the stack is full, it is beyond the end.
            later = executor.where(entries < last, entries + 1, evicted)
            sources = executor.where(entries < evicted, entries, later)
            order, positions = (executor.take(layout[name], sources) for name in ("order", "positions"))
            top = executor.minimum(layout["count"], last)
            saved = executor.save(saved, executor.take(order, top), state)
            positions = put(executor, positions, size, top, executor.position(state))
            layout = {"order": order, "positions": positions, "count": top + 1}
            if size == 1:
                return executor.advance(state, _NEVER), saved, layout, capacities, evicted

            def widen(capacities: Int, _: Int) -> LoopVars:
                # beta(s, r + 1) = 1 + beta(1, r) + ... + beta(s, r)
                capacities = executor.sums_to_end(capacities) + 1
                return capacities, prices(positions, capacities)

            capacities, price = executor.loop(
                lambda _, price: (top >= last) & (executor.take(price, executor.argmin(price)) >= _NEVER),
                widen,
                (capacities, prices(positions, capacities)),
            )
            state = executor.advance(state, executor.narrow(executor.take(capacities, last)))
            evicted = executor.where(top >= last, executor.argmin(price) + 1, size)
            return state, saved, layout, capacities, evicted

        empty = {"order": entries, "positions": entries * 0, "count": 0}
        start = state, executor.reserve(state), empty, executor.wide(entries * 0 + 1), size
        state, saved, layout, _, _ = to_end(executor, push, *start)
        return state, saved, layout
