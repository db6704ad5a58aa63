"""In a graph, a row of a tensor shares that tensor's buffer. A loop that kept the row would keep it all."""

import dataclasses

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._lowering.expansions import as_it_is
from loopgrad._planning.target import Target

_VIEWS = ("StridedSlice", "Slice", "Unpack", "Split", "SplitV")


def copied(program: Program, _: Target) -> Program:
    """The program with a copy of each such part that it returns, or writes to a list."""
    written = (node.inputs[2] for node in program.nodes if node.type == "TensorListSetItem")
    parts = {_origin(program, name) for name in (*program.outputs, *written) if name}

    def rewrite(node: Node) -> list[Node]:
        if node.type not in _VIEWS or node.expansion or parts.isdisjoint(node.outputs):
            return [node]
        return [dataclasses.replace(node, expansion=_copies)]

    return program.rewritten(rewrite)


def _origin(program: Program, name: str) -> str:
    while (node := program.producers.get(name)) is not None and ops.has(node, ops.ALIASES):
        name = node.inputs[0]
    return name


def _copies(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    # A gather always copies. DeepCopy does too, but is stateful.
    return [tf.gather(part[None], 0) if part.dtype in ops.PLAIN else part for part in as_it_is(node, *inputs)]
