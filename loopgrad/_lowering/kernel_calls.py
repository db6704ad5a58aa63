"""A nested loop's compiled kernel has been lowered already. Writing it again at each level would be slow."""

import dataclasses
from typing import Any

import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._planning.target import Target


def kept(program: Program, _: Target) -> Program:
    """The program with plain calls of such kernels. XLA drops what no result needs."""

    def rewrite(node: Node) -> list[Node]:
        if node.kernel is None or any(
            inner.kind not in (Kind.PURE, Kind.NESTED) for inner in node.bodies[0].walk()
        ):
            return [node]
        specs = node.bodies[0].specs
        if not all(spec.shape.is_fully_defined() and spec.dtype != tf.resource for spec in specs):
            return [node]

        def call(node: Node, *inputs: Any) -> list[tf.Tensor]:
            given = [tf.zeros(spec.shape, spec.dtype) if t is None else t for t, spec in zip(inputs, specs)]
            return tf_private.call_again(node.kernel, given)

        return [dataclasses.replace(node, bodies=(), expansion=call)]

    return program.rewritten(rewrite)
