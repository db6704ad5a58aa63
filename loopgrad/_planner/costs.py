"""The cost model: rough times of a program on a target, and the working memory of a loop."""

import contextlib
import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._base.tensors import are_known, is_inexact
from loopgrad._engines.accumulators.basic import Extent
from loopgrad._engines.loop import Built
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._schedules.schedule import MOST_STEPS
from loopgrad._xla.cpu.convolutions import is_plain_convolution
from loopgrad._xla.cpu.products import LIBRARY_REDUCTION
from loopgrad._xla.cpu.splitting import MOST_LANES
from loopgrad._xla.cpu.stencils import is_stencil
from loopgrad._xla.meaning import pieces
from loopgrad._xla.passes import Mode

# A segment saves its products, draws and factorisations if they take this share of a step's time, and of
# them those that take this many times as long to make again as to write.
_SAVED_SHARE, _SAVED_RATIO = 1 / 3, 2
# For each result pixel and tap of a convolution XLA is this much slower, however few the channels. A graph
# takes longer to start one. With more pairs of channels, the products dominate and a graph is faster.
_SECONDS_PER_TAP, _SECONDS_TO_START_CONVOLUTION, _MOST_CHANNEL_PAIRS = 8e-9, 6e-5, 128 * 128
# What a graph spends on the call of a compiled function.
_SECONDS_PER_PIECE = 1e-4
# The gradient of a convolution takes as many images at a time as have this many bytes of patches.
_PATCH_BYTES = 30 * 2**20


def _work_seconds(node: Node, program: Program, target: Target) -> float:
    """Estimate the time that a product, a draw or a factorisation takes, besides writing its results."""
    entries = sum(sizes.entries(spec) for spec in node.specs if spec.dtype in ops.PLAIN)
    if ops.has(node, ops.RANDOM) and is_inexact(node.specs[0].dtype):
        return target.seconds_per_draw * entries
    if ops.has(node, ops.FACTORISES):
        return target.seconds_per_factorisation + target.seconds_per_draw * entries
    return target.seconds_per_flop * sizes.flops(node, program)


def costly_values(program: Program, target: Target) -> frozenset[str]:
    """Pick by their hashes the values that a segment should save, if making them dominates a step's time."""
    seconds = {node: _work_seconds(node, program, target) for node in program.nodes}
    # A product with a short inner axis is made again faster than it is written and read.
    dominates = sum(seconds.values()) >= graph_seconds(program, target) * _SAVED_SHARE
    nodes = (n for n in seconds if dominates and n.kind in (Kind.PURE, Kind.DRAW) and are_known(n.specs))
    costly = (n for n in nodes if seconds[n] > _SAVED_RATIO * target.seconds_per_byte * sizes.total(n.specs))
    return frozenset(program.hashes[name] for node in costly for name in node.outputs)


def graph_seconds(program: Program, target: Target) -> float:
    """Estimate the time of one run, op by op."""
    seconds = 0.0
    for node in program.nodes:
        inner = [graph_seconds(body, target) for body in node.bodies]
        steps = ops.has(node, ops.LOOP) and (sizes.most_steps_of(node, program) or sizes.ASSUMED_STEPS)
        seconds += node_seconds(node, program, target)
        seconds += steps * sum(inner) if steps else max(inner, default=0)
    return seconds


@functools.lru_cache(64)
def gain_of_pieces(program: Program, target: Target) -> float:
    """Estimate the seconds that a run saves if all that can be compiled of it is.

    The gradient of a branch or a loop takes all its tensors, so that no op of those is fused with another.
    """
    gain = 0.0
    for is_compiled, nodes in pieces.stages(program):
        gain += sum(_op_seconds(node, target) for node in nodes) - _SECONDS_PER_PIECE if is_compiled else 0
        calls = (node for node in nodes if ops.has(node, ops.CALL) and not node.is_compiled_call)
        gain += sum(gain_of_pieces(node.bodies[0], target) for node in calls)
    return gain


def node_seconds(node: Node, program: Program, target: Target) -> float:
    """Estimate the time of one op in a graph, without the ops that it holds."""
    return _work_seconds(node, program, target) + _op_seconds(node, target)


def scratch_bytes(node: Node, program: Program, target: Target) -> int:
    """Estimate what the kernel of an op holds while it runs. On a CPU, a convolution lays out patches."""
    if target.on_gpu or not node.type.startswith("Conv2DBackprop"):
        return 0
    _, kernel, result = sizes.convolved(node, program)
    if not kernel.shape.is_fully_defined():
        return 0
    return min(sizes.size(result) * kernel.shape[:3].num_elements() // (kernel.shape[3] or 1), _PATCH_BYTES)


def _op_seconds(node: Node, target: Target) -> float:
    """Estimate what a graph spends on starting an op and writing its results. XLA spares most of it."""
    if node.type in ("Const", "Identity"):
        return 0
    return target.seconds_per_op + target.seconds_per_byte * sizes.total(node.specs)


def slow_op(program: Program, target: Target, weight: float = 1) -> str | None:
    """Find the type of a convolution that makes XLA slower than a graph on a CPU, if the program has one."""
    losses = [(_seconds_lost(node, owner, target), node.type) for node, owner in program.walk_with_owners()]
    is_slower = sum(max(seconds, weight * seconds) for seconds, _ in losses) > 0
    return max(losses)[1] if is_slower and not target.on_gpu else None


def _seconds_lost(node: Node, program: Program, target: Target) -> float:
    """Estimate how much longer the op takes under XLA. It is negative for all but convolutions."""
    if not node.type.startswith("Conv2D"):
        return math.inf if "Conv" in node.type and "Convert" not in node.type else -_op_seconds(node, target)
    if is_stencil(node, program):
        return -_op_seconds(node, target)
    image, kernel, result = sizes.convolved(node, program)
    # The fast kernel has no double precision.
    is_fast = is_plain_convolution(node, image.shape, kernel.shape) and image.dtype != tf.float64
    if not is_fast or kernel.shape[2:].num_elements() > _MOST_CHANNEL_PAIRS:
        return math.inf
    taps = (result.shape[:3].num_elements() or 0) * kernel.shape[:2].num_elements()
    return _SECONDS_PER_TAP * taps - _SECONDS_TO_START_CONVOLUTION - _op_seconds(node, target)


def large_reductions(program: Program) -> int:
    """Count the ops that XLA hands to its reduction library on a CPU."""

    def is_large(node: Node) -> bool:
        operand, result = program.value_specs[node.inputs[0]], node.specs[0]
        is_in_lanes = sizes.entries(operand) <= MOST_LANES * sizes.entries(result)
        return operand.dtype.is_floating and sizes.entries(operand) >= LIBRARY_REDUCTION and not is_in_lanes

    return sum(ops.has(node, ops.REDUCES) and is_large(node) for node in program.nodes)


def working_bytes(history: Sequence[Built], nested_bytes: int = 0) -> int:
    """Count all but inputs, outputs and their gradients. XLA says exactly what a compiled kernel needs."""
    # A forward kernel needs less than the backward one, so it is not compiled just to be measured.
    largest = [built for built in history if built.engine.is_backward] or history
    scratch = {id(built.kernel): _scratch_bytes(built, nested_bytes) for built in largest}.values()
    # A sweep's kernels of different orders need only its inputs, so a graph runs them side by side.
    together = max if any(built.engine.stored_bytes for built in history) else sum
    returned = (built.kernel.function.structured_outputs for built in history if not built.in_place)
    held = max(built.held_bytes for built in history)
    return held + sum(sizes.total(results.checkpoints.values()) for results in returned) + together(scratch)


def _scratch_bytes(built: Built, nested_bytes: int) -> int:
    kernel, engine = built.kernel, built.engine
    outputs = kernel.function.structured_outputs.outputs
    results = [(a, outputs.get(a.slot, outputs.get(a.source))) for a in engine.gatherers]
    if kernel.mode == Mode.COMPILED:
        with contextlib.suppress(ValueError, tf.errors.OpError):  # A shape may rest on an input's value.
            return kernel.scratch_bytes + sum(a.rearranged_bytes(t) for a, t in results if a.slot in outputs)
    extent = Extent(0, MOST_STEPS if engine.most_steps is None else engine.most_steps)
    programs = [step.program for step in kernel.plan.engine.steps]
    step = max(map(sizes.peak_bytes, programs)) * kernel.plan.steps_in_flight
    return step + nested_bytes + engine.stored_bytes + sum(a.scratch_bytes(t, extent) for a, t in results)
