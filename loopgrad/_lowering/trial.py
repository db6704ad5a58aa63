"""Lets a trial run, which only finds shapes, index a tensor that is empty because the loop has no steps."""

import dataclasses
import functools
from collections.abc import Iterable

import tensorflow as tf

from loopgrad._base.tensors import nonempty
from loopgrad._ir import ops, slices
from loopgrad._ir.program import Node, Program
from loopgrad._lowering.expansions import before
from loopgrad._planning.target import Target


def padded(program: Program, _: Target) -> Program:
    def rewrite(node: Node) -> list[Node]:
        if not (ops.has(node, ops.INDEXES) or node.type == "SparseSoftmaxCrossEntropyWithLogits"):
            return [node]
        name, dtype = f"{node.name} nonempty", node.specs[0].dtype
        inputs = (name, *node.inputs[1:])
        return [
            before(node, name, tf.TensorSpec(None, dtype), _nonempty),
            dataclasses.replace(node, inputs=inputs),
        ]

    return program.rewritten(rewrite)


def _nonempty(node: Node, whole: tf.Tensor, *others: tf.Tensor) -> list[tf.Tensor]:
    return [
        functools.reduce(nonempty, () if whole.shape.rank is None else _axes(node, whole, *others), whole)
    ]


def _axes(node: Node, whole: tf.Tensor, index: tf.Tensor, *others: tf.Tensor) -> Iterable[int]:
    """Those along which the op fails unless there is an entry."""
    if node.type == "StridedSlice" and index.shape[0] is not None:
        return [cut.axis for cut in slices.cuts(node.attrs, whole.shape.rank, index.shape[0]) if cut.single]
    if node.type == "ResourceGather":
        return [node.attrs["batch_dims"].i]
    if node.type == "GatherV2" and (axis := tf.get_static_value(others[0])) is not None:
        return [int(axis) % whole.shape.rank]
    if node.type.endswith("GatherNd"):
        return range(index.shape[-1] or 0)
    return [1] if node.type == "SparseSoftmaxCrossEntropyWithLogits" else []
