"""Sums of a large tensor with a short last axis, such as all the differences of points in space.

XLA's CPU code is vectorized along the last axis, so it crawls over one of length 3. Computing the tensor
as one lane for each entry of that axis makes the next axis the innermost.
"""

import functools
import operator

import tensorflow as tf

from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node, Program
from loopgrad._lowering.expansions import Expanded, expand
from loopgrad._planning.target import Target


class _CannotSplitError(Exception):
    pass


def split(program: Program, target: Target) -> Program:
    return expand(program, lambda node: functools.partial(_sum, target) if node.type == "Sum" else None)


def _sum(target: Target, node: Node, tensor: tf.Tensor, axes: tf.Tensor) -> Expanded:
    """The sum, if `tensor` comes from smaller ones by broadcasting and elementwise ops."""
    shape, known, keep_dims = tensor.shape, tf.get_static_value(axes), node.flag("keep_dims")
    if (
        known is None
        or not shape.rank
        or (shape.num_elements() or 0) < max(target.lane_entries, 1)
        or not 1 < shape[-1] <= target.most_lanes
        or tensor.dtype not in (tf.float32, tf.float64)
    ):
        return None
    try:
        lanes = _split(tensor, shape, {}, target.deepest_lane)
    except _CannotSplitError:
        return None
    last, reduced = shape.rank - 1, {int(axis) % shape.rank for axis in known.reshape(-1)}
    sums = functools.partial(tf.reduce_sum, axis=sorted(reduced - {last}), keepdims=keep_dims)
    if last not in reduced:
        return [tf.stack([sums(lane) for lane in lanes], -1)]
    total = sums(functools.reduce(operator.add, lanes))
    return [total[..., None] if keep_dims else total]


def _split(
    tensor: tf.Tensor, whole: tf.TensorShape, found: dict[str, list[tf.Tensor]], depth: int
) -> list[tf.Tensor]:
    """The lanes of a tensor that broadcasts to `whole`."""
    if tensor.name in found:
        return found[tensor.name]
    op, shape, count = tensor.op, tensor.shape, whole[-1]
    if not shape.is_fully_defined() or depth < 0:
        raise _CannotSplitError
    if shape.rank == 0 or shape[-1] == 1:
        lanes = [tf.reshape(tensor, shape[:-1]) if shape.rank else tensor] * count
    elif shape.num_elements() < whole.num_elements():
        lanes = tf.unstack(tensor, axis=-1)
    elif ops.has(op, ops.ELEMENTWISE):
        operands = [_split(operand, whole, found, depth - 1) for operand in op.inputs]
        attrs = {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}
        graph = tf.compat.v1.get_default_graph()
        lanes = [graph.create_op(op.type, list(lane), attrs=attrs).outputs[0] for lane in zip(*operands)]
    elif (
        op.inputs
        and op.inputs[0].shape.rank is not None
        and sizes.is_broadcast(op.type, op.inputs[0].shape, shape)
    ):
        lanes = [tf.broadcast_to(lane, shape[:-1]) for lane in _split(op.inputs[0], whole, found, depth - 1)]
    else:
        raise _CannotSplitError
    found[tensor.name] = lanes
    return lanes
