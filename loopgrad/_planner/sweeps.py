"""Makes the choices for a loop of independent steps: its chunks, their parts, and its compiled blocks."""

import bisect
import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import tensorflow as tf

from loopgrad._base.errors import LoopgradError, UnsupportedError
from loopgrad._base.target import Target
from loopgrad._base.tensors import Values, are_known, is_differentiable, is_inexact
from loopgrad._engines.accumulators.basic import LARGE_SUM_RUN, SUM_RUN
from loopgrad._engines.loop import Choices, Options
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._engines.sweep.op import SweepOp
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Cut
from loopgrad._planner import choosing, costs, limits, schedules
from loopgrad._planner.call_sites import CallSite
from loopgrad._tracing.trace import TracedStep
from loopgrad._transforms import inlining
from loopgrad._xla.cpu import splitting

# The size at which a body is first traced, and which is used if its shapes are unknown; and the largest.
_TRIAL_CHUNK, _LARGEST_CHUNK = 32, 2**16
# A chunk with products, and a tensor of more than so many caches, is taken in parts. A product is no faster
# for having more rows than such a part has at least.
_PARTED_CACHES, _FEWEST_PRODUCT_ROWS = 8, 128
# A block takes no longer than this as a graph, so that Ctrl-C need not wait long. Whatever the body closes
# over, an eager call runs in blocks if a graph would keep it waiting for the second time.
_BLOCK_SECONDS, _UNINTERRUPTED_SECONDS = 0.25, 10
# With this many large reductions in a step, XLA on a CPU may retain some memory for each step until the
# compiled function ends. So such a sweep has blocks of this time as a graph.
_RETAINING_REDUCTIONS, _RETAINING_SECONDS = 2, 0.01
# A sweep that is tiled, and would take a graph this long, runs a block on each core, up to so many.
_SIDE_BY_SIDE_SECONDS, _MOST_SIDE_BY_SIDE, _BLOCKS_PER_CORE = 0.1, 16, 8
# Such blocks stack the terms of their running sums, so each term must be no larger than this.
_STACKED_TERM_BYTES = 4096


def planned(trace: Callable[[Any], SweepOp], inputs: Values, chunk_size: Any, options: Options) -> SweepOp:
    """Give the sweep with its choices. `trace(size)` makes it, and is last called for the chosen size."""

    @functools.lru_cache(maxsize=1)
    def traced(size: int | None) -> SweepOp:
        with limits.enclosing(options):
            return trace(size)

    def site(size: int | None) -> CallSite:
        return limits.site_of(replace(_chosen(traced(size), inputs), strategy=None), inputs)

    if chunk_size != "auto":
        if options.memory_limit is not None and limits.has_limit(fixed := site(chunk_size)):
            needed = limits.decided(fixed, chunk_size, lambda: fixed.working_bytes)
            plan = f'with chunk_size={chunk_size} (a smaller one, or "auto", may fit)'
            limits.enforce(options, needed, plan)
        return _chosen(traced(chunk_size), inputs)
    trial = site(_TRIAL_CHUNK)
    _refuse_batch_statistics(trial.loop.traced[0])
    limit, length = limits.has_limit(trial) and limits.limit_of(options), traced(_TRIAL_CHUNK).sweep.length

    def decide() -> tuple[int, int]:
        if trial.unknown_shape is not None:
            return _TRIAL_CHUNK, 0
        size, needed = _fastest_chunk(lambda size: _step_bytes(site(size)), length, options.target), 0
        while limit and (needed := site(size).working_bytes) > limit and size > 1:
            size = schedules.power_of_two(size * limit // needed)
        if limit and needed > limit and length:
            # More steps than these are added up in double precision, which may outweigh a smaller chunk.
            larger = (n for n in (-(-length // LARGE_SUM_RUN), -(-length // SUM_RUN)) if n > 1)
            needed, size = min([(needed, size), *((site(n).working_bytes, n) for n in larger)])
        return size, needed

    size, needed = limits.decided(trial, chunk_size, decide)
    limits.enforce(options, needed, "even with the best chunk_size")
    return _chosen(traced(size), inputs)


def _fastest_chunk(step_bytes: Callable[[int], int], length: int | None, target: Target) -> int:
    """Find the largest chunk that stays in cache, or that nearly matches what a step holds at any size."""
    most = min(length or _LARGEST_CHUNK, _LARGEST_CHUNK)
    sizes = [2**power for power in range(most.bit_length()) if 2**power < most] + [most]
    fixed = step_bytes(1)
    room = fixed + max(target.working_bytes, fixed * 3 // 4)
    size = sizes[bisect.bisect_right(sizes, room, lo=1, key=step_bytes) - 1]
    # A size that divides the length spares tracing and compiling a short chunk.
    return next((near for near in range(size, size * 3 // 4, -1) if length and length % near == 0), size)


def _step_bytes(site: CallSite) -> int:
    """Estimate what one chunk and its gradient hold at a time, with no compiler's help."""
    op = cast(SweepOp, site.loop)
    steps, specs = [op.sweep.whole], op.sweep.whole.output_specs
    seeded = frozenset(a.slot for a in op.sweep.accumulators if is_differentiable(specs[a.slot].dtype))
    with contextlib.suppress(LoopgradError):
        steps.append(op.gradient_op(seeded, site.wanted).sweep.whole)
    return max(sizes.peak_bytes(step.program) for step in steps)


def _refuse_batch_statistics(traced: TracedStep) -> None:
    for slot in traced.step.writes:
        if is_inexact(traced.step.specs[slot].dtype):
            name = traced.captures.name(slot)
            raise UnsupportedError(
                f'chunk_size="auto" would change the result: the body writes {name}, as batch statistics are '
                "written, once for each chunk. Pass an integer chunk_size."
            )


def _chosen(op: SweepOp, inputs: Values) -> SweepOp:
    """Make all the choices for a sweep that has its chunk size."""

    def obeying(choices: Choices) -> SweepOp:
        sweep = replace(op.sweep, part=choices.part, stacks_terms=(choices.blocks_in_flight or 1) > 1)
        return replace(op, sweep=sweep, choices=choices, history=[])

    choices = choosing.common(op.sweep.whole, op.sweep.most_steps, op.options, is_sweep=True)
    choices = replace(choices, chunk=op.sweep.chunk, part=_part(op.sweep, choices.target))
    blocked = _in_blocks(op, choices)
    return obeying(blocked if blocked and choosing.compiles(obeying(blocked), inputs) else choices)


def _part(sweep: Sweep, target: Target) -> int | None:
    """Choose how many slices of a large chunk with products compiled code takes at a time."""
    chunk, room, program = sweep.chunk or 1, _PARTED_CACHES * target.cached_bytes, sweep.whole.program
    has_products = any(ops.has(node, ops.PRODUCT) for node in program.walk())
    if chunk < 2 * _FEWEST_PRODUCT_ROWS or target.on_gpu or not has_products:
        return None
    if (proof := sweep.slicing()) is None:
        return None
    # What does not depend on the rows would be computed again for each part.
    computing = (n for n in proof.nodes if n.inputs and n.kind is Kind.PURE and n.type not in ops.VIEWS)
    repeated = (node for node in computing if proof.joins.keys().isdisjoint(node.outputs))
    if any(sizes.size(spec) > room // 2 for node in repeated for spec in node.specs):
        return None
    row_bytes = max(sizes.size(proof.spec(n, x, 1)) for n, x in proof.joins.items() if isinstance(x, Cut))
    dividing = [size for size in range(_FEWEST_PRODUCT_ROWS, chunk + 1) if chunk % size == 0]
    size = max((size for size in dividing if size * row_bytes <= room), default=dividing[0])
    return size if size < chunk else None


def _in_blocks(op: SweepOp, choices: Choices) -> Choices | None:
    """Add compiled blocks to the choices, if the sweep is better off so."""
    sweep, options, target = op.sweep, op.options, op.options.target
    step, steps, is_eager = sweep.whole, sweep.most_steps, tf.executing_eagerly()
    closures = [spec for slot, spec in step.specs.items() if slot in step.inputs - sweep.sliced]
    # An unknown shape of what the body closes over is most likely the length, so little would be gained.
    is_possible = choosing.may_choose_at_run_time(options) and are_known(closures) and not op.strategy
    stores = any(each.kept or each.logs for each in sweep.steps)
    if not is_possible or steps == 0 or stores or choosing.is_too_short(step, steps, target):
        return None
    seconds, closure_bytes = max(costs.graph_seconds(step.program, target), 1e-9), sizes.total(closures)
    total, is_small = (steps or 0) * seconds, closure_bytes <= choosing.BLOCKED_CLOSURE_BYTES
    stacks = [step.output_specs[each.slot] for each in sweep.accumulators if each.stacks]
    is_light = is_small and not options.memory_limit
    is_long = (steps or 0) >= choosing.BLOCKED_EAGER_STEPS or total > 4 * _BLOCK_SECONDS
    # A limit has to hold even if a single reduction retains its memory.
    retains = costs.large_reductions(step.program) >= (1 if options.memory_limit else _RETAINING_REDUCTIONS)
    retains &= is_small and not target.on_gpu and (steps is None or total > 8 * _RETAINING_SECONDS)
    spreads = is_light and total > _SIDE_BY_SIDE_SECONDS and _spreads(sweep, target)
    has_open_length = steps is None and (sweep.sliced or stacks or sweep.chunk)
    has_open_length = has_open_length or (is_light and choosing.had_another_length(step, steps))
    keeps_waiting = is_eager and ((is_long and is_light) or total > _UNINTERRUPTED_SECONDS)
    if not (retains or spreads or has_open_length or step.prints or keeps_waiting):
        return None
    # Each block makes and adds up a gradient of what the body closes over, and has to outweigh that.
    rows = [*stacks, *(step.specs[slot] for slot in sweep.sliced & step.inputs)]
    room = max(schedules.BLOCK_BYTES, 0 if is_small else closure_bytes)
    is_known = are_known(rows)
    count = max(room // max(sizes.total(rows), 1), 2) if is_known else schedules.BLOCK_STEPS
    longest = max(_BLOCK_SECONDS, 100 * target.seconds_per_byte * closure_bytes)
    count = schedules.power_of_two(min(count, schedules.LONGEST_BLOCK, int(longest / seconds)))
    count = min(count, max(int(_RETAINING_SECONDS / seconds), 1)) if retains else count
    count = min(count, max(steps // (_BLOCKS_PER_CORE * target.cores), 1)) if spreads else count
    if spreads:
        in_flight = min(target.cores, _MOST_SIDE_BY_SIDE)
        choices = replace(choices, target=replace(target, cores=1), blocks_in_flight=in_flight)
    is_compiled = bool(options.memory_limit) or not is_eager
    return replace(choices, block=(sweep.chunk or 1) * count, compiles_short_chunk=is_compiled)


def _spreads(sweep: Sweep, target: Target) -> bool:
    """Tell whether a core for each block beats sharing out each op, as it does if all is done in tiles."""
    step = sweep.whole
    terms = (step.output_specs[each.slot] for each in sweep.accumulators if each.first)
    has_large_terms = not all(0 < sizes.size(term) <= _STACKED_TERM_BYTES for term in terms)
    if (
        target.on_gpu
        or target.cores < 2
        or has_large_terms
        or step.writes
        or step.prints
        or step.has_assertions
    ):
        return False
    rest = splitting.in_tiles(inlining.flattened(step.program), target).nodes
    is_small = (sizes.size(spec) < 2 * target.cached_bytes for node in rest for spec in node.specs)
    return any(node.split for node in rest) and (all(is_small) or not _SIDE_BY_SIDE_SECONDS)
