"""Chooses which tensors of a program to compute in slices, and the loops that compute them."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import tensorflow as tf

from loopgrad._engines.loop import Options
from loopgrad._ir import ops, sizes
from loopgrad._ir.axes import Axes
from loopgrad._ir.program import Node, Program
from loopgrad._ir.symbols import Symbols
from loopgrad._planner import costs
from loopgrad._planner.slices import Option
from loopgrad._transforms import regions, split, unknown_lengths
from loopgrad._transforms.regions import Flow, Region
from loopgrad._xla.meaning import pieces

# Tensors are split if together they hold this much, and so many times what is held once they are split.
SPLIT_BYTES, SPLIT_GAIN = 2**25, 3
# In the step of a loop it takes so many times that. The loop's own tiles serve smaller ones faster.
_IN_STEPS = 4
# A tensor under this size is never counted among the large ones.
SLICED_BYTES = 2**18
# The loops may take this many times the work of the ops that they replace. If they save all but a sixteenth
# they may take the second factor, and if one tensor has a gigabyte too, the third.
_WORK, _WORK_FOR_MUCH, _WORK_FOR_HUGE = 1.5, 3.2, 32
_MUCH, _HUGE_BYTES, _MANY_LOOPS, _MANY_PEERS = 16, 2**30, 8, 12
# How many bounds are tried for the size from which a tensor counts as large, and how deep loops nest.
_MOST_BOUNDS, _MOST_DEPTH = 5, 3
# A good split is compared only with regions that have at most about so many times as many tensors.
_GROWTH = 6
# What an entry counts for if its tensor squares an unknown length, as a mask does.
_SQUARE_WEIGHT = 2**12


# Why a tensor stays whole if an op could take it in slices, but along no axis along which it can be made.
_CONFLICT = "needs it whole along each axis along which it could be made in slices"
_TOO_LITTLE = "Slices would save too little"
_TOO_OFTEN = "Its slices would have to be computed too many times"


@dataclass(frozen=True)
class Loop:
    """One loop over slices. Most are only considered, so its nodes are written when they are asked for."""

    write: Callable[[], tuple[list[Node], list[Node] | None]]
    results: list[str]
    # The values of the program that it computes.
    values: frozenset[str]
    slices: int | None
    # What one slice holds.
    slice_bytes: int
    # The sinks that pick entries of a value which this loop must round as the others do.
    selections: list[Node]

    @property
    def nodes(self) -> list[Node]:
        return self.write()[0]

    @property
    def nested(self) -> list[Node] | None:
        """Where lengths are unknown, the nodes to run if even one unit is more than a slice."""
        return self.write()[1]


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
    # Whether a slice is still far larger than it should be.
    is_coarse: bool
    # How many of the tensors that it takes or gives whole are made here, and square an unknown length.
    squares: int
    # The largest of those that are made here.
    border_bytes: int


class _RefusedError(Exception):
    """A region stays whole. The arguments are the op to blame, if any, and the reason."""


@dataclass(frozen=True)
class Planner:
    options: Options
    symbols: Symbols
    # The names of the ops that have to run whole.
    whole: Collection[str]
    # Whether a gradient may be taken of the program, which would hold all its tensors.
    is_differentiated: bool
    # Whether it is the step of a loop, where a tensor of unknown size is split only if it squares a length.
    is_step: bool
    # Whether XLA runs the caller.
    in_xla: bool
    # For the program of one slice: how deep it lies, its room, and whether any loop around it has symbols.
    depth: int = 0
    room: int = 0
    is_symbolic: bool = False
    # The large values that stay whole, each with the op to blame, if any, and the reason.
    left: dict[str, tuple[Node | None, str]] = field(default_factory=dict)
    # How the program of a slice at some depth is split in turn.
    _slices: dict[tuple[Program, int, bool], list[Splitting]] = field(default_factory=dict)
    _large: dict[str, bool] = field(default_factory=dict, init=False)

    def plan(self, program: Program) -> tuple[Program, list[Splitting]]:
        """Give the program with loops in place of the ops that are split, and those splits."""
        known: dict[Node, Axes | None] = {}
        flow, found, tried, refused = (
            Flow(program, self.whole, known, self._weight),
            [],
            set[str](),
            set[frozenset[str]](),
        )
        for seed in sorted(program.producers, key=flow.weights.__getitem__, reverse=True):
            if seed in tried or seed not in flow.program.producers or not self._is_large(flow, seed):
                continue
            if not flow.may_be_sliced(seed):
                self.left[seed] = flow.obstacle(seed), "needs it whole"
            elif best := self._best(seed, flow, tried, refused):
                found.append(best)
                kept = (node for node in flow.program.nodes if node not in best.replaced)
                nodes = regions.in_order([*kept, *(node for loop in best.loops for node in loop.nodes)])
                known |= dict.fromkeys(node for loop in best.loops for node in loop.nodes)
                flow = Flow(replace(program, nodes=nodes), self.whole, known, self._weight)
        return flow.program, found

    def _is_large(self, flow: Flow, name: str) -> bool:
        if name not in self._large:
            self._large[name] = is_large(flow.program.value_specs[name], self.symbols)
        return self._large[name]

    def _is_square(self, spec: tf.TensorSpec) -> bool:
        primes = self.symbols.factors(sizes.entries(spec))[1]
        return len(set(primes)) < len(primes)

    def _weight(self, spec: tf.TensorSpec) -> int:
        """Rank a tensor by its entries. One that squares an unknown length outgrows the rest."""
        return sizes.entries(spec) * (_SQUARE_WEIGHT if self._is_square(spec) else 1)

    def _best(self, seed: str, flow: Flow, tried: set[str], refused: set[frozenset[str]]) -> Splitting | None:
        """Count ever smaller tensors as large, and keep the split that saves most for its work."""
        best, least = None, flow.weights[seed]

        def may_join(least: int, name: str) -> bool:
            return flow.weights[name] >= least and self._is_large(flow, name) and flow.may_be_sliced(name)

        for number in range(_MOST_BOUNDS - 3 * bool(self.depth)):
            near, border = flow.connected(seed, functools.partial(may_join, least))
            large, dropped = flow.sliceable(near)
            large = flow.connected(seed, large.__contains__)[0] if seed in large else set()
            if best and _is_outgrown(best, large):
                break
            if large and frozenset(large) not in refused:
                try:
                    found = self._split(seed, flow, large)
                    best = found if best is None or _is_better(found, best) else best
                except _RefusedError as error:
                    refused.add(frozenset(large))
                    self.left.setdefault(seed, error.args)
                    # More tensors would need still more loops, as in a deep network with batch statistics.
                    if error.args[1] == _TOO_OFTEN and best is None:
                        tried.update(large)
                        break
            if not number:
                tried.update(large)
                self.left.update({seed: (dropped[seed], _CONFLICT)} if seed in dropped else {})
            if not (
                least := max((flow.weights[name] for name in border if may_join(0, name)), default=0) // 2
            ):
                break
        for name in best.large if best else ():
            self.left.pop(name, None)
        return best

    def _split(self, seed: str, flow: Flow, large: set[str], may_shrink: bool = True) -> Splitting:
        specs, nodes = flow.program.value_specs, flow.touching(large)
        made = sizes.total(
            specs[name] for name in large if flow.program.producers[name].type not in ops.VIEWS
        )
        whole = max(flow.held_bytes(nodes, large), made // 2 * self.is_differentiated)
        is_symbolic = bool(self.symbols.within(list(specs[seed].shape)))
        taken = {name for node in nodes for name in (*node.inputs, *node.outputs)} - large
        makers = (flow.program.producers.get(name) for name in taken)
        computed = [n for n in makers if n and n.inputs and n.type not in ops.VIEWS | {"ReadVariableOp"}]
        # A gradient holds what all the loops take, as it would the states of a simulation.
        waiting = sizes.total(node.specs[0] for node in computed) * self.is_differentiated
        widest = max((sizes.size(specs[name]) for name in taken), default=0)
        border = max(waiting // 2, widest)
        least = (
            0
            if is_symbolic
            else 2 * self.room
            if self.depth
            else least_bytes(self.options.memory_limit) * (_IN_STEPS if self.is_step else 1)
        )
        has_sink = any(not large.issuperset(node.outputs) for node in nodes)
        has_sink &= not (is_symbolic and self.is_step) or self._is_square(specs[seed])
        # Many tensors of one size are recomputed. That needs no choice at run time, and drops those too that
        # would pass between the loops, as the states of a simulation do.
        if 2 * sizes.size(specs[seed]) < SPLIT_GAIN * widest:
            given = (name for node in nodes for name in node.outputs if name not in large)
            passes_on = any(flow.weights[name] >= flow.weights[seed] for name in given)
            is_chained = passes_on and not (self.depth or self.is_step) and _has_many_peers(seed, flow, large)
            has_sink &= not (is_symbolic or is_chained)
        if not has_sink or whole < max(least, SPLIT_GAIN * border, 1):
            raise _RefusedError(None, _TOO_LITTLE)
        cost = functools.cache(lambda node: costs.node_seconds(node, flow.program, self.options.target))
        is_huge = sizes.size(specs[seed]) >= _HUGE_BYTES and not is_symbolic
        chosen, work = self._schedule(flow, large, cost, _WORK_FOR_HUGE if is_huge else _WORK_FOR_MUCH)
        region, times = chosen[0].region, collections.Counter(n for each in chosen for n, _ in each.ops.parts)
        if region.pending:
            # An iteration uses one matrix again and again. That is then kept, and the rest is split.
            most = {name for name in large if times[flow.program.producers[name]] >= max(len(chosen) // 2, 3)}
            shared = {
                x
                for x in most
                if any(2 * times[n] <= times[flow.program.producers[x]] for n in flow.users[x])
            }
            if may_shrink and shared and (rest := large - shared):
                return self._split(
                    max(sorted(rest), key=flow.weights.__getitem__), flow, rest, may_shrink=False
                )
            raise _RefusedError(None, _TOO_OFTEN)
        pinned = {name for name in region.compared if times[flow.program.producers[name]] > 1}
        if custom := next((node for node in times if times[node] > 1 and node.gradient.is_custom), None):
            raise _RefusedError(custom, "has a custom gradient, which would be given its cotangent in parts")
        if pinned and self.in_xla:
            raise _RefusedError(
                region.selections[0], "needs it computed twice alike, which XLA does not promise"
            )
        loops = list(self._loops(chosen, pinned, set(times)))
        held = max((x.slice_bytes + sizes.total(flow.program.specs_of(x.results)) for x in loops), default=0)
        if not loops or whole < (_MUCH if work > _WORK else SPLIT_GAIN) * held:
            raise _RefusedError(None, _TOO_LITTLE)
        is_coarse = not all(each.fits(self._slice_bytes(each)) for each in chosen)
        squares = sum(self._is_square(specs[name]) for name in taken if name in flow.program.producers)
        made_here = max(
            (sizes.size(specs[name]) for name in taken if name in flow.program.producers), default=0
        )
        return Splitting(large, seed, whole, held, work, loops, set(times), is_coarse, squares, made_here)

    def _schedule(
        self, flow: Flow, large: set[str], cost: Callable[[Node], float], most: float
    ) -> tuple[list[Option], float]:
        """Pick the loops one by one, until all the sinks have one or the work has grown `most` times."""
        # If the fastest axes do not agree on a value that must be cut alike everywhere, the first ones may.
        for key in (lambda x: (round(x.seconds(cost), 9), x.axis)), (lambda x: (0, x.axis)):
            region, chosen, work = Region(flow, large), list[Option](), 0.0
            replaced, reached = set(region.nodes), set[Node]()
            while region.pending and work <= most * sum(map(cost, replaced)):
                # Each of very many loops repeats the earlier ones, so the rest will not make up for them.
                if len(chosen) >= _MANY_LOOPS and work > most * sum(map(cost, reached)):
                    return chosen, math.inf
                options = (
                    Option(region, each, self.options.target, self.options.memory_limit)
                    for each in region.passes(cost)
                )
                ranked = sorted(options, key=key)
                fitting = (each for each in ranked if each.fits(self._slice_bytes(each)))
                if not (option := next(fitting, None) or min(ranked, key=self._slice_bytes, default=None)):
                    break
                region.take(option.ops)
                chosen.append(option)
                replaced.update(option.ops.giving)
                reached.update(node for node, _ in option.ops.parts)
                work += sum(cost(node) for node, _ in option.ops.parts)
            else:
                return chosen, work / (sum(map(cost, replaced)) or 1)
        raise _RefusedError(region.selections[0], "would be given other roundings of it along two axes")

    def _is_symbolic(self, option: Option) -> bool:
        is_possible = bool(self.symbols.primes)
        return self.is_symbolic or (
            is_possible and bool(unknown_lengths.primes_of(option.proof.program, self.symbols))
        )

    def _nested(self, option: Option) -> "Planner | None":
        """Make the planner for a slice of one unit, if that is too large."""
        if not option.is_unit_too_large or self.depth + 1 >= _MOST_DEPTH:
            return None
        inner = replace(
            self, depth=self.depth + 1, room=option.room, is_differentiated=False, is_step=False, left={}
        )
        return replace(inner, is_symbolic=self._is_symbolic(option))

    def _slice_bytes(self, option: Option) -> int:
        """Estimate what a slice holds. If it is split in turn, that is planned too."""
        held = option.size * option.unit_bytes
        if (inner := self._nested(option)) is None:
            return held
        # Equal layers have equal slices.
        if (key := (option.unit_program.by_position, inner.depth, inner.is_symbolic)) not in self._slices:
            self._slices[key] = inner.plan(option.unit_program)[1]
        found = self._slices[key]
        saved = sum(each.whole_bytes - each.held_bytes for each in found) + option.repeated_bytes * bool(
            found
        )
        return max(held - saved, *(each.held_bytes for each in found), 0)

    def _loops(self, chosen: list[Option], pinned: set[str], replaced: set[Node]) -> Iterator[Loop]:
        region, flow = chosen[0].region, chosen[0].region.flow
        needed = set(flow.program.outputs).union(
            flow.measures, *(each.proof.program.inputs for each in chosen)
        )
        # A value is rounded alike in several loops only if their slices have one size.
        units = math.gcd(*(each.proof.units for each in chosen)) if pinned else 0
        common = split.Looping(min(max(each.size * units // each.proof.units, 1) for each in chosen))
        if pinned and any(map(self._is_symbolic, chosen)):
            fullest = max(chosen, key=lambda each: each.unit_bytes * each.proof.units)
            common = split.Looping(fullest.size_symbol(self.symbols, units), is_symbol=True)
        for option in chosen:
            if not (
                results := [x for x in option.given if x in needed or not replaced.issuperset(flow.users[x])]
            ):
                continue
            proof, how, held = (
                replace(option.proof, most_units=units),
                split.Looping(option.size),
                self._slice_bytes(option),
            )
            parts = {regions.part_name(x, label): x for node, label in option.ops.parts for x in node.outputs}
            if pinned:
                names, within = (
                    {part for part, x in parts.items() if x in each} for each in (pinned, region.large)
                )
                how = common._replace(inner=functools.partial(self._isolated, names, within))
                held = (1 if how.is_symbol else how.size) * option.unit_bytes * option.proof.units // units
            elif self._is_symbolic(option):
                how = split.Looping(option.size_symbol(self.symbols, proof.units), is_symbol=True)
                held = min(held, option.least * option.unit_bytes)
            count = None if how.is_symbol else -(-proof.units // how.size)
            how = how._replace(widens=option.widens(count), in_flight=option.in_flight)
            write = functools.cache(functools.partial(self._nodes, option, proof, results, how, bool(pinned)))
            values = frozenset(region.large.intersection(parts.values()).union(option.given))
            yield Loop(write, results, values, count, held, region.selections * bool(pinned))

    def _nodes(
        self, option: Option, proof: split.Slicing, results: list[str], how: split.Looping, is_pinned: bool
    ) -> tuple[list[Node], list[Node] | None]:
        """Write a loop. If only a run can tell whether to split its slices in turn, write both ways."""
        if is_pinned or (inner := self._nested(option)) is None:
            return split.looped(proof, results, how), None
        nested = split.looped(proof, results, how._replace(size=1, inner=lambda part: inner.plan(part)[0]))
        return (
            (split.looped(proof, results, how), nested)
            if how.is_symbol and not self.depth
            else (nested, None)
        )

    def _isolated(self, names: set[str], within: set[str], part: Program) -> Program:
        nodes = (node for node in part.nodes if within.intersection(node.outputs))
        is_compiled = (
            bool(self.options.jit_compile)
            and not self.symbols.primes
            and all(pieces.compiles(n, part) for n in nodes)
        )
        return regions.isolated(part, names, within, is_compiled)


def least_bytes(limit: int | None) -> int:
    """Give the bytes from which tensors are split."""
    return min(SPLIT_BYTES, limit // 2) if limit else SPLIT_BYTES


def is_large(spec: tf.TensorSpec, symbols: Symbols) -> bool:
    """Tell whether a tensor may be worth slicing. An unknown length may be far above its symbol."""
    if not (spec.shape.rank and sizes.is_countable([spec])):
        return False
    is_open = spec.shape.rank > 1 and symbols.within(list(spec.shape))
    return sizes.size(spec) * (8 if is_open else 1) >= SLICED_BYTES


def _has_many_peers(seed: str, flow: Flow, large: set[str]) -> bool:
    """Tell whether many tensors of at least the size of `seed` would stay whole."""
    others = (x for x, weight in flow.weights.items() if weight >= flow.weights[seed] and x not in large)
    makers = filter(None, map(flow.program.producers.get, others))
    peers = (node for node in makers if node.inputs and node.type not in ops.VIEWS | {"ReadVariableOp"})
    return any(True for _ in itertools.islice(peers, _MANY_PEERS, None))


def _is_outgrown(best: Splitting, large: set[str]) -> bool:
    """Tell whether a region has spread over the rest of a deep network, from a split that leaves little."""
    is_settled = not (best.is_coarse or best.squares) and _MUCH * best.border_bytes <= best.whole_bytes
    return is_settled and len(large) > _GROWTH * (len(best.large) + _GROWTH)


def _is_better(new: Splitting, old: Splitting) -> bool:
    saved = (new.whole_bytes - new.held_bytes) - (old.whole_bytes - old.held_bytes)
    saved = max(saved, old.border_bytes + old.held_bytes - new.border_bytes - new.held_bytes)
    is_much_smaller = SPLIT_GAIN * new.held_bytes < old.held_bytes
    is_worth_work = new.work <= max(1.1 * old.work, _WORK * (saved > old.held_bytes)) or is_much_smaller
    is_smaller = new.squares < old.squares or (new.squares == old.squares and saved > old.held_bytes / 8)
    return is_smaller and is_worth_work
