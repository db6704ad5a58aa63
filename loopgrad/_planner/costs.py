"""Rough times of a program on a target."""

import math

import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._base.tensors import is_inexact
from loopgrad._ir import loops, ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._xla.cpu.convolutions import is_plain_convolution
from loopgrad._xla.cpu.products import LIBRARY_REDUCTION
from loopgrad._xla.cpu.splitting import MOST_LANES
from loopgrad._xla.cpu.stencils import is_stencil

# A segment saves its products, draws and factorisations if they take this share of a step's time, and of
# them those that take this many times as long to make again as to write.
_SAVED_SHARE, _SAVED_RATIO = 1 / 3, 2
# For each result pixel and tap of a convolution XLA is this much slower, however few the channels. A graph
# takes longer to start one. With more pairs of channels, the products dominate and a graph is faster.
_SECONDS_PER_TAP, _SECONDS_TO_START_CONVOLUTION, _MOST_CHANNEL_PAIRS = 8e-9, 6e-5, 128 * 128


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
    return frozenset(
        program.hashes[name]
        for node in (
            program.nodes if sum(seconds.values()) >= graph_seconds(program, target) * _SAVED_SHARE else ()
        )
        if node.kind in (Kind.PURE, Kind.DRAW)
        and all(spec.shape.is_fully_defined() for spec in node.specs)
        and seconds[node] > _SAVED_RATIO * target.seconds_per_byte * sum(map(sizes.size, node.specs))
        for name in node.outputs
    )


def graph_seconds(program: Program, target: Target) -> float:
    """Estimate the time of one run, op by op."""
    seconds = 0.0
    for node in program.nodes:
        inner = [graph_seconds(body, target) for body in node.bodies]
        steps = ops.has(node, ops.LOOP) and (loops.most_steps_of(node, program) or sizes.ASSUMED_STEPS)
        seconds += _work_seconds(node, program, target) + _op_seconds(node, target)
        seconds += steps * sum(inner) if steps else max(inner, default=0)
    return seconds


def _op_seconds(node: Node, target: Target) -> float:
    """Estimate what a graph spends on starting an op and writing its results. XLA spares most of it."""
    if node.type in ("Const", "Identity"):
        return 0
    return target.seconds_per_op + target.seconds_per_byte * sum(map(sizes.size, node.specs))


def slow_op(program: Program, target: Target, weight: float = 1) -> str | None:
    """Find the type of a convolution that makes XLA slower than a graph on a CPU, if the program has one."""
    losses = [(_seconds_lost(node, owner, target), node.type) for node, owner in program.walk_with_owners()]
    return (
        max(losses)[1]
        if sum(max(seconds, weight * seconds) for seconds, _ in losses) > 0 and not target.on_gpu
        else None
    )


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
