"""The memory and the arithmetic that a program takes, from its ops and shapes."""

import math
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program


def entries(spec: tf.TensorSpec | tf.Tensor, unknown_length: int = 1) -> int:
    return (
        math.prod(unknown_length if length is None else length for length in spec.shape)
        if spec.shape.rank
        else 1
    )


def size(spec: tf.TensorSpec) -> int:
    """The bytes of a tensor, with 1 for each unknown length."""
    return entries(spec) * (8 if spec.dtype in (tf.variant, tf.string, tf.resource) else spec.dtype.size)


def peak_bytes(program: Program) -> int:
    """The most that one run holds at a time, op by op, besides its inputs."""
    owners = {name: "" for name in program.inputs}
    for node in program.nodes:
        shares = ops.has(node, ops.ALIASES) or node.type in ("Const", "ReadVariableOp", "IdentityN")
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
        reused = live[dying[0]] if dying and not ops.has(node, ops.PRODUCT) and not node.bodies else 0
        live |= made
        inner = max((peak_bytes(body) for body in node.bodies), default=0)
        peak = max(peak, sum(live.values()) + inner - reused)
        live = {name: held for name, held in live.items() if last_use[name] > i}
    return peak


def flops(node: Node, program: Program) -> float:
    """The arithmetic in a matrix product or a convolution."""
    if not ops.has(node, ops.PRODUCT) or len(node.inputs) != 2:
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


def row_axis(shape: Sequence[int]) -> int:
    """A tensor's rows lie along its first axis that is longer than 1."""
    return next((axis for axis, length in enumerate(shape) if length != 1), len(shape))


def is_broadcast(op_type: str, before: list[int], after: list[int]) -> bool:
    """Whether an op that takes the shape `before` to `after` only repeats axes of length 1."""
    tiles = op_type == "Tile" and all(old is not None and old in (1, new) for old, new in zip(before, after))
    return tiles or op_type == "BroadcastTo"
