"""Sums of a large tensor with a short last axis, such as all the differences of points in space.

XLA's CPU code is vectorized along the last axis, so it crawls over one of length 3. Computing the tensor
as one lane for each entry of that axis makes the next axis the innermost.
"""

import functools
import operator

import tensorflow as tf

from loopgrad._base.tensors import shape_of
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node, Program
from loopgrad._lowering import short_sums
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
        or sizes.entries(tensor, target.assumed_length) < max(target.lane_entries, 1)
        or not 1 < (shape[-1] or 0) <= target.most_lanes
        or tensor.dtype not in (tf.float32, tf.float64)
    ):
        return None
    try:
        lanes = _Splitter(tensor, target).lanes(tensor, target.deepest_lane)
    except _CannotSplitError:
        return None
    last, reduced = shape.rank - 1, {int(axis) % shape.rank for axis in known.reshape(-1)}

    def sums(lane: tf.Tensor) -> tf.Tensor:
        others = sorted(reduced - {last})
        total = short_sums.of_rows(lane, others, keep_dims, target)
        return tf.reduce_sum(lane, others, keep_dims) if total is None else total

    if last not in reduced:
        return [tf.stack([sums(lane) for lane in lanes], -1)]
    total = sums(functools.reduce(operator.add, lanes))
    return [total[..., None] if keep_dims else total]


class _Splitter:
    def __init__(self, whole: tf.Tensor, target: Target) -> None:
        self.whole, self.count, self.assumed_length = whole, whole.shape[-1], target.assumed_length
        self.found: dict[str, list[tf.Tensor]] = {}

    def lanes(self, tensor: tf.Tensor, depth: int) -> list[tf.Tensor]:
        """Those of a tensor that broadcasts to the whole."""
        if tensor.shape.rank is None or depth < 0:
            raise _CannotSplitError
        if tensor.name not in self.found:
            self.found[tensor.name] = self._split(tensor, depth)
        return self.found[tensor.name]

    def _split(self, tensor: tf.Tensor, depth: int) -> list[tf.Tensor]:
        op, shape = tensor.op, tensor.shape
        if shape.rank == 0 or shape[-1] == 1:
            return [tf.squeeze(tensor, -1) if shape.rank else tensor] * self.count
        if shape[-1] is None:  # As in the gradient of a sum over unknown lengths.
            return tf.unstack(tf.broadcast_to(tensor, [*shape_of(tensor)[:-1], self.count]), self.count, -1)
        if sizes.entries(tensor, self.assumed_length) < sizes.entries(self.whole, self.assumed_length):
            return tf.unstack(tensor, axis=-1)
        if ops.has(op, ops.ELEMENTWISE):
            operands = [self.lanes(operand, depth - 1) for operand in op.inputs]
            attrs = {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}
            graph = tf.compat.v1.get_default_graph()
            return [graph.create_op(op.type, list(lane), attrs=attrs).outputs[0] for lane in zip(*operands)]
        if (
            op.inputs
            and op.inputs[0].shape.rank is not None
            and sizes.is_broadcast(op.type, op.inputs[0].shape, shape)
        ):
            return [
                tf.broadcast_to(lane, shape_of(tensor)[:-1]) for lane in self.lanes(op.inputs[0], depth - 1)
            ]
        raise _CannotSplitError
