"""The choices that every kind of loop needs, and all those of a fixed point and of attention."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LoopgradValueError
from loopgrad._base.notes import Note
from loopgrad._base.target import Target
from loopgrad._base.tensors import Values, are_known, is_inexact
from loopgrad._base.tf_private import tf_functions, tf_settings, tf_xla
from loopgrad._emitting import streams
from loopgrad._engines.loop import Choices, Loop, Options
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.step import USE_XLA, Step
from loopgrad._planner import call_sites, costs, limits
from loopgrad._transforms import precise_products
from loopgrad._xla.meaning import guards
from loopgrad._xla.passes import Mode

# An eager call that a graph finishes sooner than this is dominated by tracing the body.
_SECONDS_WORTH_COMPILING = 0.01
# A body is compiled in pieces if that is likely to save this share of its time.
_GAIN_OF_PIECES = 0.25
# In a graph, a step that holds no more than this starts while the one before it is still running.
# Independent steps gain more from that, and may hold as much as stays in the last cache.
_OVERLAPPED_STEP_BYTES = 2**19
# Below this many entries, adding a whole gradient is cheaper than scattering into it.
_LEAST_PATCHED = 4096
# An eager loop of this many steps runs in blocks, and so is not compiled again for another length. Each block
# makes a gradient for all that the body closes over, so that must be no larger than this.
BLOCKED_EAGER_STEPS, BLOCKED_CLOSURE_BYTES = 256, 2**22
# So many of a function's earlier traces are searched for a loop's other lengths.
_TRACES_READ = 4
_LENGTHS = Note[dict[Step, set[int | None]]]()
# A fixed point's gradient first tries a Krylov basis that fills the first size, and then the second.
_SMALLEST_BASIS, _LARGEST_BASIS, _BASIS_BYTES, _LARGEST_BASIS_BYTES = 6, 256, 2**19, 2**30
# The most queries, and keys, in a block of attention scores. The least is for a memory_limit.
_CPU_SIDE, _GPU_SIDE, _LEAST_SIDE = 512, 4096, 16


def is_too_short(step: Step, runs: int | None, target: Target) -> bool:
    seconds = math.inf if runs is None else runs * costs.graph_seconds(step.program, target)
    return tf.executing_eagerly() and seconds < _SECONDS_WORTH_COMPILING


def common(step: Step, runs: int | None, options: Options, is_sweep: bool = False) -> Choices:
    """Choose whether to compile a step that `runs` so often, and how a graph runs it."""
    program, target = step.program, options.target
    # Convolutions take about twice the share of a gradient that they take of the step.
    slow = (costs.slow_op(program, target, weight) for weight in (1, 2))
    objections = [name and f"XLA is slower at this {name} on a CPU" for name in slow]
    if not options.memory_limit and is_too_short(step, runs, target):
        objections = ["the loop is too short to repay compiling", None]
    forward, backward = objections if options.jit_compile == "auto" else (None, None)
    is_unlimited = limits.limit_of(options) is None
    in_flight = 1 + _overlaps(step, target, is_sweep and is_unlimited)
    # What passes between pieces is not counted, and so they cannot keep a limit.
    is_free = may_choose_at_run_time(options) and is_unlimited
    gain = costs.gain_of_pieces(program, target) if is_free else -math.inf
    is_long = (runs or sizes.ASSUMED_STEPS) * gain > _SECONDS_WORTH_COMPILING
    in_pieces = is_long and gain > _GAIN_OF_PIECES * costs.graph_seconds(program, target)
    guarded = is_free and not options.offload and guards.is_needed(program)
    return Choices(target, forward, backward, in_pieces or None, guarded or None, in_flight, _LEAST_PATCHED)


def _overlaps(step: Step, target: Target, may_be_large: bool) -> bool:
    """Tell whether a graph should start a second step, to fill the cores that the first leaves idle."""
    program = step.program
    has_spare_core = target.cores > 1 and not (target.on_gpu or context.now().in_body)
    may_be_large &= has_spare_core and not (step.minds_order or program.has_custom_gradient)
    room = target.working_bytes if may_be_large else _OVERLAPPED_STEP_BYTES
    # Stored ops must keep their order.
    stores = any(node.kind is Kind.STORED or node.type == ops.POSITION for node in program.walk())
    is_flat = not (stores or any(ops.has(node, ops.LOOP) for node in program.walk()))
    return is_flat and are_known(program.specs) and sizes.peak_bytes(program) <= room


def may_choose_at_run_time(options: Options) -> bool:
    """Tell whether a loop may choose between a compiled kernel and a graph while it runs.

    It may not where its ops will be read again: by XLA, by an enclosing loop, or from a SavedModel.
    """
    is_read_again = tf_xla.in_xla_context() or context.now().in_body or tf_settings.is_exporting()
    is_v1 = not tf.compat.v1.executing_eagerly_outside_functions()
    return options.jit_compile == "auto" and not (is_read_again or is_v1)


def had_another_length(step: Step, steps: int | None) -> bool:
    """Tell whether the function that is being traced had a loop of this step, but of another length, before.

    More lengths are then likely to come, and compiled blocks serve them all.
    """
    graphs = [] if steps is None or tf.executing_eagerly() else tf_functions.earlier_traces()[-_TRACES_READ:]
    earlier = (_lengths_in(graph).get(step.trimmed(())) for graph in graphs)
    return any(lengths and steps not in lengths for lengths in earlier)


def _lengths_in(graph: tf.Graph) -> dict[Step, set[int | None]]:
    """Collect the lengths of the loops in a finished graph, by their steps."""
    if (lengths := _LENGTHS.of(graph)) is None:
        lengths = _LENGTHS.put(graph, {})
        for loop in (found.site.loop for found in call_sites.find(graph.get_operations()) if found.site):
            lengths.setdefault(loop.traced[0].step.trimmed(()), set()).add(loop.engine.most_steps)
    return lengths


def compiles(loop: Loop, inputs: Values) -> bool:
    """Tell whether XLA will be tried on the loop, or on its blocks."""
    step = loop.traced[0].step
    # The rest of the inputs only need to be described.
    described = step.specs | dict.fromkeys(step.keys, tf.TensorSpec([], tf.int64))
    described |= dict.fromkeys(step.streams, streams.KEY_SPEC) | inputs
    plan = loop.first_plan(described | ({USE_XLA: tf.TensorSpec([], tf.bool)} if loop.can_decline else {}))
    return Mode.XLA in plan.decision.mode


def for_fixed_point(step: Step, carries: Iterable[str], options: Options) -> Choices:
    specs = [step.specs[slot] for slot in carries if is_inexact(step.specs[slot].dtype)]
    entries = sum(sizes.entries(spec) * (1 + spec.dtype.is_complex) for spec in specs)

    def within(room: int, least: int) -> int:
        return max(min(max(room // max(sizes.total(specs), 1), least), _LARGEST_BASIS, entries), 1)

    bases = within(_BASIS_BYTES, _SMALLEST_BASIS), within(_LARGEST_BASIS_BYTES, 4 * _SMALLEST_BASIS)
    bases = bases if are_known(specs) else (2 * _SMALLEST_BASIS, _LARGEST_BASIS)
    is_precise = needs_precise_products([step], options.target)
    return replace(common(step, None, options), basis_sizes=bases, precise_products=is_precise or None)


def needs_precise_products(steps: Iterable[Step], target: Target) -> bool:
    """Tell whether steps that have to settle, or to undo each other, have products that would be rounded."""
    nodes = (found for step in steps for found in step.program.walk_with_owners())
    return target.rounds_products and any(precise_products.is_rounded(*found) for found in nodes)


def attention_side(widths: Sequence[int | None], entry_bytes: int, options: Options) -> int:
    """Choose the side of a block of scores. A query and a value have these `widths`."""
    limit, side = options.memory_limit, _GPU_SIDE if options.target.on_gpu else _CPU_SIDE
    if limit is not None and None in widths:
        raise LoopgradValueError("memory_limit needs to know the head sizes. Fix them with tf.ensure_shape.")

    def needs(side: int) -> int:
        """Count eight tensors like the scores and their operands, as a graph's gradient holds."""
        return 8 * entry_bytes * (side * side + 2 * side * sum(filter(None, widths)))

    while limit is not None and needs(side) > limit and side > _LEAST_SIDE:
        side //= 2
    limits.enforce(options, needs(side), "even with the smallest blocks")
    return side
