"""Rough times of a program on a target."""

import math
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._planning.target import Target


def _work_seconds(node: Node, program: Program, target: Target) -> float:
    """The time that a product, a draw or a factorisation takes, besides writing its results."""
    entries = sum(sizes.entries(spec) for spec in node.specs if spec.dtype in ops.PLAIN)
    if ops.has(node, ops.RANDOM) and is_inexact(node.specs[0].dtype):
        return target.seconds_per_draw * entries
    if ops.has(node, ops.FACTORISES):
        return target.seconds_per_factorisation + target.seconds_per_draw * entries
    return target.seconds_per_flop * sizes.flops(node, program)


def kept_products(program: Program, target: Target) -> list[str]:
    """The results to keep from a step's second run for its gradient, if making them dominates its time."""
    seconds = {node: _work_seconds(node, program, target) for node in program.nodes}
    if sum(seconds.values()) < graph_seconds(program, target) * target.kept_products_share:
        return []
    # A product with a short inner axis is made again faster than it is written and read.
    return [
        name
        for node in program.nodes
        if node.kind in (Kind.PURE, Kind.DRAW)
        and all(spec.shape.is_fully_defined() for spec in node.specs)
        and seconds[node]
        > target.kept_product_ratio * target.seconds_per_byte * sum(map(sizes.size, node.specs))
        for name in node.outputs
    ]


def graph_seconds(program: Program, target: Target) -> float:
    """The time of one run, op by op."""
    seconds = sum(_work_seconds(node, program, target) for node in program.nodes)
    for node in program.nodes:
        inner = sum(graph_seconds(body, target) for body in node.bodies) * (
            target.assumed_inner_steps if ops.has(node, ops.LOOP) else 1
        )
        seconds += op_seconds(node, target) + inner
    return seconds


def steps_in_flight(programs: Sequence[Program], target: Target) -> int:
    """How many steps a graph runs at a time. A second fills the cores that small ops leave idle."""
    is_known = all(spec.shape.is_fully_defined() for each in programs for spec in each.specs)
    has_loop = any(ops.has(node, ops.LOOP) for each in programs for node in each.walk())
    is_small = max(map(sizes.peak_bytes, programs)) <= target.overlapped_step_bytes
    return 2 if is_known and is_small and not has_loop else 1


def op_seconds(node: Node, target: Target) -> float:
    """What a graph spends on starting an op and writing its results. XLA spares most of it."""
    if node.type in ("Const", "Identity"):
        return 0
    return target.seconds_per_op + target.seconds_per_byte * sum(map(sizes.size, node.specs))


def slow_op(program: Program, target: Target) -> str | None:
    """The type of a convolution that makes XLA slower than a graph, if the program has one."""
    losses = [(_seconds_lost(node, owner, target), node.type) for node, owner in program.walk_with_owners()]
    return max(losses)[1] if sum(seconds for seconds, _ in losses) > 0 else None


def _seconds_lost(node: Node, program: Program, target: Target) -> float:
    """About how much longer the op takes under XLA. It is negative for all but convolutions."""
    if not node.type.startswith("Conv2D"):
        return math.inf if "Conv" in node.type and "Convert" not in node.type else -op_seconds(node, target)
    if is_stencil(node, program, target):
        return -op_seconds(node, target)
    image, kernel, result = _convolved(node, program)
    # The fast kernel has no double precision.
    is_fast = is_plain_convolution(node, image.shape, kernel.shape) and image.dtype != tf.float64
    if not is_fast or kernel.shape[2:].num_elements() > target.most_channel_pairs:
        return math.inf
    taps = (result.shape[:3].num_elements() or 0) * kernel.shape[:2].num_elements()
    return target.seconds_per_tap * taps - target.seconds_to_start_convolution - op_seconds(node, target)


def is_stencil(node: Node, program: Program, target: Target) -> bool:
    """Whether it is a convolution of one channel into one, or a gradient of that, with few taps."""
    if node.type not in ("Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"):
        return False
    image, kernel, result = _convolved(node, program)
    return (
        is_plain_convolution(node, image.shape, kernel.shape)
        and bool(result.shape.num_elements())
        and image.dtype in ops.FULL
        and kernel.shape[2:] == [1, 1]
        and kernel.shape.num_elements() <= target.stencil_entries
        and set(node.attrs["strides"].list.i) == {1}
    )


def _convolved(node: Node, program: Program) -> tuple[tf.TensorSpec, tf.TensorSpec, tf.TensorSpec]:
    """The image, the kernel and the result of a convolution, or of the one whose gradient `node` is."""
    given = [program.value_specs[name] for name in node.inputs]
    image = node.specs[0] if node.type.endswith("Input") else given[0]
    kernel = node.specs[0] if node.type.endswith("Filter") else given[1]
    return image, kernel, node.specs[0] if node.type == "Conv2D" else given[2]


def is_plain_convolution(node: Node, image: tf.TensorShape, kernel: tf.TensorShape) -> bool:
    """Whether it is ungrouped, with channels last, and not both strided and dilated."""
    known = image.num_elements() and kernel.num_elements()
    steps = zip(node.attrs["strides"].list.i, node.attrs["dilations"].list.i)
    channels_last = node.attrs["data_format"].s == b"NHWC"
    return bool(known) and channels_last and image[3] == kernel[2] and all(1 in pair for pair in steps)


def large_reductions(program: Program, target: Target) -> int:
    """How many of its ops XLA hands to its reduction library on a CPU."""

    def is_large(node: Node) -> bool:
        operand, result = program.value_specs[node.inputs[0]], node.specs[0]
        is_in_lanes = sizes.entries(operand) <= target.most_lanes * sizes.entries(result)
        return (
            operand.dtype.is_floating
            and sizes.entries(operand) >= target.library_reduction
            and not is_in_lanes
        )

    return sum(ops.has(node, ops.REDUCES) and is_large(node) for node in program.nodes)
