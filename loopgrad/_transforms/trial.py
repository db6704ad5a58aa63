"""Lets a trial run, which only finds shapes, index a tensor that is empty because the loop has no steps."""

import dataclasses
import functools

import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._base.tensors import nonempty
from loopgrad._ir import ops, reads
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Scratch


def padded(program: Program, _: Target) -> Program:
    """Give each tensor that an op takes single entries of at least one along those axes."""
    scratch = Scratch(program)

    def rewrite(node: Node) -> list[Node]:
        parts = reads.parts_of(node, program) if ops.has(node, ops.INDEXES) else None
        axes = (
            [1]
            if node.type == "SparseSoftmaxCrossEntropyWithLogits"
            else [p.axis for p in parts or () if p.single]
        )
        if not axes:
            return [node]
        name, spec = f"{node.name} nonempty", tf.TensorSpec(None, node.specs[0].dtype)
        nodes = scratch.beside(
            node, name, spec, lambda _, whole, *__: [functools.reduce(nonempty, axes, whole)]
        )
        return [*nodes, dataclasses.replace(node, inputs=(name, *node.inputs[1:]))]

    return program.rewritten(rewrite)
