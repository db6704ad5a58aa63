"""Lets a trial run, which only finds shapes, index a tensor that is empty because the loop has no steps."""

import functools
from dataclasses import replace

import tensorflow as tf

from loopgrad._base.tensors import nonempty
from loopgrad._ir import ops, reads
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Scratch


def padded(program: Program) -> Program:
    """Give each tensor that an op takes single entries of at least one along those axes."""
    scratch = Scratch(program)

    def rewrite(node: Node) -> list[Node]:
        parts = reads.parts_of(node, program) if ops.has(node, ops.INDEXES) else None
        is_loss = node.type == "SparseSoftmaxCrossEntropyWithLogits"
        axes = [1] if is_loss else [part.axis for part in parts or () if part.single]
        if not axes:
            return [node]
        name, spec = f"{node.name} nonempty", tf.TensorSpec(None, node.specs[0].dtype)
        nodes = scratch.beside(node, name, spec, lambda _, x, *__: [functools.reduce(nonempty, axes, x)])
        return [*nodes, replace(node, inputs=(name, *node.inputs[1:]))]

    return program.rewritten(rewrite)
