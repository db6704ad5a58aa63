"""Rough prices of a program, from its ops and shapes."""

import math
import os

import tensorflow as tf

from loopgrad import _thresholds
from loopgrad._tracing.program import Node, Program
from loopgrad._tracing.stateful import LOOPS

PRODUCTS = frozenset({"MatMul", "BatchMatMulV2", "BatchMatMulV3", "Einsum", "Conv2D", "Conv3D"})
# These return their first input's buffer.
ALIASES = frozenset(
    {"Identity", "Reshape", "ExpandDims", "Squeeze", "StopGradient", "PreventGradient", "EnsureShape"}
)
# Orders of magnitude for one CPU core. Only decisions with a wide margin rest on them.
_SECONDS_PER_OP, _SECONDS_PER_BYTE, _SECONDS_PER_FLOP = 2e-6, 2e-10, 2e-11
_ASSUMED_TURNS = 100
_CACHE_BYTES = 2**19


def on_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def cached_bytes() -> int:
    """How large a tensor stays in the CPU cores' own caches, when they share the work on it."""
    if (given := _thresholds.current().cached_bytes) is not None:
        return given
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _CACHE_BYTES * (tf.config.threading.get_intra_op_parallelism_threads() or usable or 1)


def size(spec: tf.TensorSpec) -> int:
    """The bytes of a tensor, with 1 for each unknown length."""
    entries = math.prod(1 if length is None else length for length in spec.shape) if spec.shape.rank else 1
    return entries * (8 if spec.dtype in (tf.variant, tf.string, tf.resource) else spec.dtype.size)


def peak_bytes(program: Program) -> int:
    """The most that one run holds at a time, op by op, besides its inputs."""
    owners = {name: "" for name in program.inputs}
    for node in program.nodes:
        shares = node.type in ALIASES or node.type in ("Const", "ReadVariableOp", "IdentityN")
        for position, name in enumerate(node.outputs):
            source = node.inputs[position if node.type == "IdentityN" else 0] if node.inputs else ""
            owners[name] = owners.get(source, "") if shares else name
    last_use = {
        owners[name]: i
        for i, node in enumerate(program.nodes)
        for name in (*node.outputs, *node.inputs)
        if name
    }
    last_use |= {owners[name]: len(program.nodes) for name in program.outputs if name}
    live: dict[str, int] = {}
    peak = 0
    for i, node in enumerate(program.nodes):
        made = {
            name: size(spec) for name, spec in zip(node.outputs, node.specs) if name and owners[name] == name
        }
        # Most elementwise kernels write over an input that nothing else needs.
        dying = [name for name in live if last_use[name] == i and live[name] in made.values()]
        reused = live[dying[0]] if dying and node.type not in PRODUCTS and not node.bodies else 0
        live |= made
        inner = max((peak_bytes(body) for body in node.bodies), default=0)
        peak = max(peak, sum(live.values()) + inner - reused)
        live = {name: held for name, held in live.items() if last_use[name] > i}
    return peak


def flops(node: Node, program: Program) -> float:
    """The arithmetic in a matrix product or a convolution."""
    if node.type not in PRODUCTS or len(node.inputs) != 2:
        return 0
    left, right, result = (
        size(spec) / spec.dtype.size
        for spec in (*map(program.value_specs.__getitem__, node.inputs), node.specs[0])
    )
    shape = node.specs[0].shape
    if node.type.startswith("Conv"):
        return 2 * result * right / max((shape[-1] if shape.rank else 1) or 1, 1)
    # For [m, k] x [k, n], the three sizes multiply to (m k n)^2. A shared batch makes this an overestimate.
    return 2 * math.sqrt(left * right * result)


def product_seconds(program: Program) -> float:
    return _SECONDS_PER_FLOP * sum(flops(node, program) for node in program.nodes)


def kept_products(program: Program) -> list[Node]:
    """The matrix products to keep from a step's second run for its gradient, if they dominate its time."""
    thresholds = _thresholds.current()
    if product_seconds(program) < graph_seconds(program) * thresholds.kept_products_share:
        return []
    # One with a short inner axis is made again faster than it is written and read.
    return [
        node
        for node in program.nodes
        if node.type in PRODUCTS
        and node.specs[0].shape.is_fully_defined()
        and _SECONDS_PER_FLOP * flops(node, program)
        > thresholds.kept_product_ratio * _SECONDS_PER_BYTE * size(node.specs[0])
    ]


def graph_seconds(program: Program) -> float:
    """The time of one run, op by op."""
    seconds = product_seconds(program)
    for node in program.nodes:
        inner = sum(graph_seconds(body) for body in node.bodies) * (
            _ASSUMED_TURNS if node.type in LOOPS else 1
        )
        seconds += op_seconds(node) + inner
    return seconds


def op_seconds(node: Node) -> float:
    """What a graph spends on starting an op and writing its results. XLA spares most of it."""
    if node.type in ("Const", "Identity"):
        return 0
    return _SECONDS_PER_OP + _SECONDS_PER_BYTE * sum(map(size, node.specs))
