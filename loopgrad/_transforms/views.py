"""In a graph, a row of a tensor shares that tensor's buffer. A loop that kept the row would keep it all."""

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import as_it_is, rewritten

PARTS = ("StridedSlice", "Slice", "Unpack", "Split", "SplitV")


def copied(program: Program) -> Program:
    """Copy each such part that the program returns, or writes to a list."""
    written = (node.inputs[2] for node in program.nodes if node.type == "TensorListSetItem")
    parts = {program.source(name, ops.VIEWS) for name in (*program.outputs, *written) if name}

    return rewritten(program, lambda n: _copies if n.type in PARTS and parts & {*n.outputs} else None)


def _copies(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    return list(map(apart, as_it_is(node, *inputs)))


def apart(part: tf.Tensor) -> tf.Tensor:
    """Give a tensor a buffer of its own. A gather always copies. DeepCopy does too, but is stateful."""
    return (
        tf.raw_ops.GatherV2(params=tf.expand_dims(part, 0), indices=0, axis=0)
        if part.dtype in ops.PLAIN
        else part
    )
