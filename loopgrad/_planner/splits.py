"""Chooses which tensors of a program to compute in slices, along which axes, and how large a slice is."""

import collections
import functools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._ir import ops, sizes
from loopgrad._ir.axes import Axes
from loopgrad._ir.program import Cut, Node, Program
from loopgrad._ir.symbols import Symbols
from loopgrad._planner import costs
from loopgrad._transforms import regions, split, unknown_lengths
from loopgrad._transforms.regions import Flow, Pass, Region
from loopgrad._xla.meaning import pieces

# Tensors are split if together they hold this much, and so many times what is held once they are split.
SPLIT_BYTES, SPLIT_GAIN = 2**25, 3
# A tensor under this size is never counted among the large ones.
SLICED_BYTES = 2**18
# The most bytes in a slice. The cache of a CPU makes it less.
_SLICE_BYTES = 2**28
# The loops may take this many times the work of the ops that they replace. If they save all but a sixteenth
# they may take the second factor, and if one tensor has a gigabyte too, the third.
_WORK, _WORK_FOR_MUCH, _WORK_FOR_HUGE = 1.5, 3.2, 32
_MUCH, _HUGE_BYTES = 16, 2**30
# How many bounds are tried for the size from which a tensor counts as large, and how deep loops nest.
_MOST_BOUNDS, _MOST_DEPTH = 5, 3
# A sum over more slices than this is kept in double precision.
_SUMMED_SLICES = 64
# XLA would take long over a slice of more ops.
_MOST_COMPILED_OPS = 2000


class Loop(NamedTuple):
    """One loop over slices."""

    nodes: list[Node]
    # Where lengths are unknown, the nodes to run if even one unit is more than a slice.
    nested: list[Node] | None
    results: list[str]
    # The values of the program that it computes.
    values: frozenset[str]
    count: int | None
    slice_bytes: int
    # The sinks that pick entries of a value which this loop must round as the others do.
    selections: list[Node]
    # Why XLA should not compile it.
    objection: str | None


class Splitting(NamedTuple):
    """Large values that never exist whole, and the loops that see to that."""

    large: set[str]
    largest: str
    # What they would hold at once, and what the loops do.
    whole_bytes: int
    held_bytes: int
    # The work of the loops, as a multiple of that of the ops which they replace.
    work: float
    loops: list[Loop]
    replaced: set[Node]


@dataclass(frozen=True)
class Planner:
    target: Target
    symbols: Symbols
    # The names of the ops that have to run whole.
    whole: Collection[str]
    # Whether a gradient may be taken of the program, which would hold all its tensors.
    is_differentiated: bool
    memory_limit: int | None
    # Whether XLA runs the caller, and whether it may be given the slices.
    in_xla: bool
    may_compile: bool
    # For the program of one slice: how deep it lies, its room, and whether any loop around it has symbols.
    depth: int = 0
    room: int = 0
    is_symbolic: bool = False
    # The large values that stay whole, each with the op to blame, if any, and the reason.
    left: dict[str, tuple[Node | None, str]] = field(default_factory=dict)

    def plan(self, program: Program) -> tuple[Program, list[Splitting]]:
        """Give the program with loops in place of the ops that are split, and those splits."""
        known: dict[Node, Axes | None] = {}
        flow, found, tried, refused = Flow(program, self.whole, known), [], set[str](), set[frozenset[str]]()
        for seed in sorted(program.producers, key=flow.entries.__getitem__, reverse=True):
            if seed in tried or seed not in flow.program.producers or not self._is_large(seed, flow):
                continue
            if not flow.may_be_sliced(seed):
                self.left[seed] = flow.obstacle(seed), "needs it whole"
            elif best := self._best(seed, flow, tried, refused):
                found.append(best)
                kept = (node for node in flow.program.nodes if node not in best.replaced)
                nodes = regions.in_order([*kept, *(node for loop in best.loops for node in loop.nodes)])
                flow = Flow(replace(program, nodes=nodes), self.whole, known)
        return flow.program, found

    def _has_symbols(self, specs: Collection[tf.TensorSpec]) -> bool:
        return bool(self.symbols.primes) and any(self.symbols.within(list(spec.shape)) for spec in specs)

    def _is_large(self, name: str, flow: Flow) -> bool:
        spec = flow.program.value_specs[name]
        if not (spec.shape.rank and sizes.is_countable([spec])):
            return False
        return sizes.size(spec) >= SLICED_BYTES or (spec.shape.rank > 1 and self._has_symbols([spec]))

    def _best(self, seed: str, flow: Flow, tried: set[str], refused: set[frozenset[str]]) -> Splitting | None:
        """Count ever smaller tensors as large, as long as that saves more memory and costs no more work."""
        best, least = None, flow.entries[seed]

        def may_join(name: str) -> bool:
            return self._is_large(name, flow) and flow.may_be_sliced(name)

        for number in range(_MOST_BOUNDS):
            near, border = flow.connected(
                seed, lambda n, least=least: flow.entries[n] >= least and may_join(n)
            )  # type: ignore[misc]
            large, dropped = flow.sliceable(near)
            if seed in large:
                large = flow.connected(seed, large.__contains__)[0]
                found = None if frozenset(large) in refused else self._split(seed, Region(flow, large))
                refused.update([frozenset(large)] * (found is None))
                best = found if found and (best is None or _is_better(found, best)) else best
            if not number:
                tried.update(large if seed in large else ())
                self.left.update({seed: (dropped[seed], "needs it whole")} if seed in dropped else {})
            if not (least := max((flow.entries[name] for name in border if may_join(name)), default=0) // 2):
                break
        for name in best.large if best else ():
            self.left.pop(name, None)
        return best

    def _split(self, seed: str, region: Region) -> Splitting | None:
        flow, large = region.flow, region.large
        specs = flow.program.value_specs
        whole = flow.held_bytes(region.nodes, large)
        if self.is_differentiated:
            whole = max(
                whole,
                sizes.total(specs[x] for x in large if flow.program.producers[x].type not in ops.VIEWS) // 2,
            )
        is_symbolic = self._has_symbols([specs[seed]])
        border = (specs[x] for node in region.nodes for x in (*node.inputs, *node.outputs) if x not in large)
        if not region.pending or not (is_symbolic or whole >= (2 * self.room if self.depth else SPLIT_BYTES)):
            return None
        if whole < SPLIT_GAIN * max(map(sizes.size, border), default=0):
            return None
        cost = functools.cache(lambda node: costs.node_seconds(node, flow.program, self.target))
        most = (
            _WORK_FOR_HUGE if sizes.size(specs[seed]) >= _HUGE_BYTES and not is_symbolic else _WORK_FOR_MUCH
        )
        chosen, work, replaced = list[_Choice](), 0.0, set(region.nodes)
        while region.pending:
            if (choice := self._choice(region, cost)) is None:
                self.left[seed] = region.selections[0], "would be given other roundings of it along two axes"
                return None
            region.take(choice.ops)
            chosen.append(choice)
            replaced.update(choice.ops.giving)
            work += sum(cost(node) for node, _ in choice.ops.parts)
            if work > most * sum(map(cost, replaced)):
                self.left[seed] = None, "Its slices would have to be computed too many times"
                return None
        times = collections.Counter(node for each in chosen for node, _ in each.ops.parts)
        pinned = {name for name in region.compared if times[flow.program.producers[name]] > 1}
        if custom := next((node for node in times if times[node] > 1 and node.gradient.is_custom), None):
            self.left[seed] = custom, "has a custom gradient, which would be given its cotangent in parts"
            return None
        if pinned and self.in_xla:
            self.left[seed] = (
                region.selections[0],
                "needs it computed twice alike, which XLA does not promise",
            )
            return None
        loops = list(self._loops(region, chosen, pinned, replaced))
        held = max(loop.slice_bytes + sizes.total(flow.program.specs_of(loop.results)) for loop in loops)
        work /= sum(map(cost, replaced)) or 1
        if whole < SPLIT_GAIN * held or (work > _WORK and whole < _MUCH * held):
            self.left[seed] = None, "Slices would save too little"
            return None
        return Splitting(large, seed, whole, held, work, loops, replaced)

    def _choice(self, region: Region, cost: Callable[[Node], float]) -> "_Choice | None":
        """Pick the axis of the next loop: the fastest of those whose slices are small enough."""
        choices = [self._measured(region, each) for each in region.passes(cost)]

        def seconds(choice: _Choice) -> float:
            own = {node for node, _ in choice.ops.parts}
            again = sum(cost(node) for node, _ in choice.ops.parts) * (
                not choice.ops.giving.keys() >= set(region.pending)
            )
            later = sum(cost(node) for node in region.nodes if node not in own) + again
            traffic = choice.shared_bytes * choice.proof.units / choice.size * self.target.seconds_per_byte
            return later + sum(cost(node) for node, _ in choice.ops.parts) + traffic

        choices.sort(key=seconds)
        fitting = (each for each in choices if self._slice_bytes(region, each) <= 4 * each.room)
        return next(fitting, None) or min(
            choices, key=lambda each: self._slice_bytes(region, each), default=None
        )

    def _measured(self, region: Region, chosen: Pass) -> "_Choice":
        proof = region.proof(chosen)
        specs = proof.program.value_specs
        cut = {name for name, how in proof.joins.items() if isinstance(how, Cut)}
        unit = max(Flow(proof.program, (), {}).held_bytes(proof.nodes, cut) // proof.units, 1)
        largest = max((sizes.size(specs[name]) for name in cut), default=0) // proof.units or 1
        # Each slice reads what is not cut, and adds to what is reduced. It has to be large enough to repay that.
        uncut = [
            *(name for name, how in proof.arguments.values() if how is None),
            *(proof.joins.keys() - cut),
        ]
        shared = sizes.total(proof.program.specs_of(uncut))
        has_products = any(sizes.flops(node, proof.program) for node in proof.nodes)
        room = (
            self.target.working_bytes // 2 if has_products or self.target.on_gpu else self.target.cached_bytes
        )
        room = min(room, _SLICE_BYTES, (self.memory_limit or math.inf) // 4)
        least = (
            min(shared // (2 * largest), (self.memory_limit or 2**62) // (2 * unit)) if room > 2**10 else 1
        )
        size = max(min(max(room // unit, least), -(-proof.units // 2)), 1)
        size = sizes.dividing(proof.units, int(size)) or int(size)
        return _Choice(
            chosen, proof, size, max(least, 1), unit, largest, shared, int(max(room, least * unit))
        )

    def _is_symbolic(self, proof: split.Slicing) -> bool:
        return self.is_symbolic or bool(
            self.symbols.primes and unknown_lengths.primes_of(proof.program, self.symbols)
        )

    def _nested(self, choice: "_Choice") -> "Planner | None":
        """Make the planner for a slice of one unit, if that may be too large."""
        if choice.size > 1 or choice.unit_bytes <= 2 * choice.room or self.depth + 1 >= _MOST_DEPTH:
            return None
        inner = replace(self, depth=self.depth + 1, room=choice.room, is_differentiated=False, left={})
        return replace(inner, is_symbolic=self._is_symbolic(choice.proof))

    def _slice_bytes(self, region: Region, choice: "_Choice") -> int:
        """Estimate what a slice holds. If that is split in turn, it is planned for that."""
        if choice.slice_bytes is None:
            choice.slice_bytes, inner = choice.size * choice.unit_bytes, self._nested(choice)
            if inner:
                results = [
                    name for node in choice.ops.giving for name in node.outputs if name not in region.large
                ]
                found = inner.plan(split.slice_program(choice.proof, results, 1))[1]
                saved = max((each.whole_bytes - each.held_bytes for each in found), default=0)
                choice.slice_bytes = max(choice.slice_bytes - saved, *(each.held_bytes for each in found), 0)
        return choice.slice_bytes

    def _loops(
        self, region: Region, chosen: list["_Choice"], pinned: set[str], replaced: set[Node]
    ) -> Iterator[Loop]:
        flow = region.flow
        needed = set(flow.program.outputs).union(
            flow.measures, *(each.proof.program.inputs for each in chosen)
        )
        # Values that are compared are rounded alike only in slices of one size.
        units = math.gcd(*(each.proof.units for each in chosen)) if pinned else 0
        size = min(max(each.size * units // each.proof.units, 1) for each in chosen)
        is_symbolic = any(self._is_symbolic(each.proof) for each in chosen)
        symbol = (
            self._size_symbol(max(chosen, key=lambda each: each.unit_bytes * each.proof.units), units)
            if pinned and is_symbolic
            else None
        )
        for choice in chosen:
            given = (name for node in choice.ops.giving for name in node.outputs if name not in region.large)
            results = [x for x in given if x in needed or not replaced.issuperset(flow.users[x])]
            if not results:
                continue
            proof = replace(choice.proof, most_units=units)
            if pinned:
                names = {
                    regions.part_name(x, label)
                    for node, label in choice.ops.parts
                    for x in node.outputs
                    if x in pinned
                }
                within = {
                    regions.part_name(x, label)
                    for node, label in choice.ops.parts
                    for x in node.outputs
                    if x in region.large
                }
                how = split.Looping(
                    symbol or size, is_symbolic, inner=functools.partial(self._isolated, names, within)
                )
                slice_bytes = size * choice.unit_bytes * choice.proof.units // units
            else:
                how = (
                    split.Looping(self._size_symbol(choice), True)
                    if self._is_symbolic(proof)
                    else split.Looping(choice.size)
                )
                slice_bytes = self._slice_bytes(region, choice)
            count = None if how.is_symbol else -(-proof.units // how.size)
            totals = sizes.total(
                proof.program.specs_of(x for x in results if isinstance(proof.joins[x], str))
            )
            is_cheap = 8 * totals <= choice.room or (count or 0) > _SUMMED_SLICES**2
            how = how._replace(widens=is_cheap and (count or math.inf) > _SUMMED_SLICES)
            nodes, nested, inner = None, None, None if pinned else self._nested(choice)
            if inner:
                single = how._replace(size=1, inner=lambda part, inner=inner: inner.plan(part)[0])  # type: ignore[misc]
                nested = split.looped(proof, results, single)
                nodes, nested = (None, nested) if how.is_symbol and not self.depth else (nested, None)
            nodes = nodes or split.looped(proof, results, how)
            if how.is_symbol and self._has_symbols([tf.TensorSpec([proof.units])]):
                slice_bytes = min(slice_bytes, choice.least * choice.unit_bytes)
            values = frozenset(
                name
                for node, _ in choice.ops.parts
                for name in node.outputs
                if name in region.large or node in choice.ops.giving
            )
            yield Loop(
                nodes,
                nested,
                results,
                values,
                count,
                slice_bytes,
                region.selections if pinned else [],
                self._objection(nodes[0]),
            )

    def _size_symbol(self, choice: "_Choice", units: int = 0) -> int:
        """Make a symbol for the size of a slice, which a run works out from the bytes of the largest tensor."""
        symbol, factor = self.symbols.new(), choice.proof.units // (units or choice.proof.units)
        room = min(choice.room, self.target.working_bytes) * choice.largest_bytes // choice.unit_bytes
        self.symbols.slices[symbol] = choice.largest_bytes * factor, room, max(choice.least // factor, 1)
        return symbol

    def _isolated(self, names: set[str], within: set[str], part: Program) -> Program:
        nodes = (node for node in part.nodes if within.intersection(node.outputs))
        is_compiled = (
            self.may_compile and not self.symbols.primes and all(pieces.compiles(n, part) for n in nodes)
        )
        return regions.isolated(part, names, within, is_compiled)

    def _objection(self, loop: Node) -> str | None:
        if sum(1 for _ in loop.bodies[0].walk()) > _MOST_COMPILED_OPS:
            return "a slice has too many ops to repay compiling"
        slow = costs.slow_op(loop.bodies[0], self.target, 2)
        return slow and f"XLA is slower at this {slow} on a CPU"


@dataclass
class _Choice:
    """A way to run one loop."""

    ops: Pass
    proof: split.Slicing
    # The units in a slice, and the fewest that would pay.
    size: int
    least: int
    # What a unit holds at once, its largest tensor, and what all the slices read or add to.
    unit_bytes: int
    largest_bytes: int
    shared_bytes: int
    # What a slice may hold, and what it does once that has been worked out.
    room: int
    slice_bytes: int | None = None


def _is_better(new: Splitting, old: Splitting) -> bool:
    saved = (new.whole_bytes - new.held_bytes) - (old.whole_bytes - old.held_bytes)
    return saved > old.held_bytes / 4 and new.work <= max(_WORK, 1.1 * old.work)
