"""Chooses the axis along which a loop takes its slices, and their size."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

from loopgrad._base.target import Target
from loopgrad._ir import sizes
from loopgrad._ir.program import Cut, Node, Program
from loopgrad._ir.symbols import Symbols
from loopgrad._planner import costs
from loopgrad._transforms import split
from loopgrad._transforms.regions import Flow, Pass, Region

# The most bytes in a slice. The cache of a CPU makes it less.
_SLICE_BYTES = 2**28
# The largest tensor of a slice has so many times the bytes that all the slices read or add to. An entry of a
# matrix product takes longer to make than others, and so repays that sooner.
_SHARED_TIMES_WITH_PRODUCTS, _SHARED_TIMES = 1, 4
# On a CPU, a product of so many rows repays reading its other operand, however wide that is.
_ENOUGH_ROWS = 128
# So many small slices run at once in a graph on a CPU.
_IN_FLIGHT = 2
# Starting on a run of adjacent entries costs as much as so many of them.
_ENTRIES_PER_RUN = 32
# A sum over more slices than the first is kept in double precision if that costs little, and over more than
# the second in any case.
_SUMMED_SLICES, _MOST_SUMMED_SLICES = 64, 4096
# XLA would take long over a slice of more ops.
_MOST_COMPILED_OPS = 2000


@dataclass(eq=False)
class Option:
    """One way to run the next loop of a region."""

    region: Region
    ops: Pass
    target: Target
    memory_limit: int | None

    @functools.cached_property
    def proof(self) -> split.Slicing:
        return self.region.proof(self.ops)

    @functools.cached_property
    def given(self) -> list[str]:
        """The values that the loop could give."""
        return [name for node in self.ops.giving for name in node.outputs if name not in self.region.large]

    @functools.cached_property
    def unit_program(self) -> Program:
        """The program for a slice of one unit."""
        return split.slice_program(self.proof, self.given, 1)

    @functools.cached_property
    def _cuts(self) -> dict[str, Cut]:
        return {name: how for name, how in self.proof.joins.items() if isinstance(how, Cut)}

    @functools.cached_property
    def _largest(self) -> str:
        return max(
            self._cuts or self.proof.joins, key=lambda x: sizes.size(self.proof.program.value_specs[x])
        )

    @property
    def axis(self) -> int:
        """The axis along which it cuts its largest tensor."""
        return self._cuts[self._largest].axis if self._cuts else 0

    @functools.cached_property
    def largest_bytes(self) -> int:
        """What the largest tensor has for each unit."""
        return sizes.size(self.proof.program.value_specs[self._largest]) // self.proof.units or 1

    @functools.cached_property
    def unit_bytes(self) -> int:
        """What a slice holds at once for each unit."""
        held = Flow(self.proof.program, (), {}).held_bytes(self.proof.nodes, self._cuts)
        return max(held // self.proof.units, self.largest_bytes) + self.repeated_bytes

    @functools.cached_property
    def repeated_bytes(self) -> int:
        """The largest tensor that each slice computes whole."""
        repeated = (x for node in self.proof.nodes for x in node.outputs if x not in self.proof.joins)
        return max(map(sizes.size, self.proof.program.specs_of(repeated)), default=0)

    @functools.cached_property
    def shared_bytes(self) -> int:
        """What each slice reads whole, or adds to."""
        whole = [name for name, cut in self.proof.arguments.values() if cut is None]
        return sizes.total(self.proof.program.specs_of([*whole, *(self.proof.joins.keys() - self._cuts)]))

    @functools.cached_property
    def _has_products(self) -> bool:
        return any(sizes.flops(node, self.proof.program) for node in self.proof.nodes)

    @functools.cached_property
    def least(self) -> int:
        """The fewest units that repay the shared bytes, as far as the limit allows."""
        allowed = min(_SLICE_BYTES, (self.memory_limit or math.inf) / 2) // self.unit_bytes
        times = _SHARED_TIMES_WITH_PRODUCTS if self._has_products else _SHARED_TIMES
        if self._has_products and not self.target.on_gpu:
            allowed = min(allowed, _ENOUGH_ROWS)
        return int(max(min(times * self.shared_bytes // self.largest_bytes, allowed), 1))

    @functools.cached_property
    def room(self) -> int:
        """What a slice may hold. A matrix product of only a few rows would be slow.

        With small slices, a GPU spends its time on starting kernels. XLA fuses most of one with no product.
        """
        fused = self.target.working_bytes // 2 if self.target.on_gpu else 2 * self.target.cached_bytes
        room = self.target.working_bytes // 4 if self._has_products else fused
        return int(min(room, _SLICE_BYTES, (self.memory_limit or math.inf) / 4))

    @functools.cached_property
    def size(self) -> int:
        """The units in a slice. There are at least two slices."""
        size = min(max(self.room // self.unit_bytes, self.least), -(-self.proof.units // 2))
        return sizes.dividing(self.proof.units, size) or size

    @property
    def in_flight(self) -> int:
        """How many slices run at once. One that fits its room is too small to keep two cores busy."""
        has_room = self.size * self.unit_bytes <= self.room and 8 * self.room <= (
            self.memory_limit or math.inf
        )
        return min(self.target.cores, _IN_FLIGHT) if has_room and not self.target.on_gpu else 1

    @property
    def is_unit_too_large(self) -> bool:
        return self.size == 1 and self.unit_bytes > 2 * max(self.room, self.shared_bytes)

    def fits(self, held_bytes: int) -> bool:
        """Tell whether a slice that holds so much is near its room, or no larger than the loop's operands."""
        operands = {*(name for name, _ in self.proof.arguments.values()), *self.given}
        total = sizes.total(self.proof.program.specs_of(operands))
        return held_bytes <= max(4 * self.room, 4 * self.shared_bytes, total)

    def seconds(self, cost: Callable[[Node], float]) -> float:
        """Estimate the time of this loop and of those that have to follow."""
        own = {node for node, _ in self.ops.parts}
        times = 1.0 if self.ops.giving.keys() >= set(self.region.pending) else 2
        later = sum(cost(node) for node in self.region.nodes if node not in own)
        traffic = self.shared_bytes * self.proof.units / self.size * self.target.seconds_per_byte
        adjacent = self.proof.spec(self._largest, self._cuts.get(self._largest), self.size).shape[self.axis :]
        times *= 1 + _ENTRIES_PER_RUN / adjacent.num_elements()
        return times * sum(cost(node) for node, _ in self.ops.parts) + later + traffic

    def size_symbol(self, symbols: Symbols, units: int) -> int:
        """Make a symbol for the size of a slice of so many units in all, which a run works out."""
        symbol, factor = symbols.new(), self.proof.units // units
        room = self.room * self.largest_bytes // self.unit_bytes
        symbols.slices[symbol] = self.largest_bytes * factor, room, max(self.least // factor, 1)
        return symbol

    def widens(self, count: int | None) -> bool:
        """Tell whether to keep the sums over so many slices in double precision."""
        totals = sizes.total(self.proof.program.specs_of(x for x in self.given if x not in self._cuts))
        is_cheap = 8 * totals <= max(self.room, 2**10) or (count or 0) > _MOST_SUMMED_SLICES
        return is_cheap and (count or math.inf) > _SUMMED_SLICES


def objection(body: Program, is_symbolic: bool, target: Target) -> str | None:
    """Say why XLA should not compile a loop over slices that has this body, if there is a reason."""
    if sum(1 for _ in body.walk()) > _MOST_COMPILED_OPS:
        return "a slice has too many ops to repay compiling"
    if is_symbolic and any(sizes.flops(*each) for each in body.walk_with_owners()) and not target.on_gpu:
        return "its products are as fast in a graph, which need not be compiled again for each length"
    slow = costs.slow_op(body, target, 2)
    return slow and f"XLA is slower at this {slow} on a CPU"
