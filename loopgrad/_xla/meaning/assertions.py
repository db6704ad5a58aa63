"""XLA can neither raise nor print. Compiled code notes that it would have, and a graph then does it."""

from dataclasses import replace

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._ir.pruning import pruned
from loopgrad._transforms.rewriting import Scratch
from loopgrad._xla.meaning import checks


def deferred(program: Program) -> Program:
    """The program with checks for its assertions, `PRINTED` for its prints, and none of their texts."""
    if not any(node.kind is Kind.ONCE for node in program.walk()):
        return program
    return pruned(_rewritten(program), [i for i, name in enumerate(program.outputs) if name])


def _rewritten(program: Program) -> Program:
    scratch = Scratch(program)

    def rewrite(node: Node) -> list[Node]:
        if node.type == "Assert":
            return [checks.own_check(node, node.inputs[0])]
        if node.type == "CheckNumerics":
            finite = scratch.beside(node, f"{node.name} finite", tf.TensorSpec([], tf.bool), _finite)
            handed_on = replace(node, type="Identity", kind=Kind.PURE, attrs=FrozenDict())
            return [*finite, checks.own_check(node, finite[-1].name), handed_on]
        if node.type == "PrintV2":
            return [replace(node, type=ops.PRINTED, inputs=())]
        # In a function that the user has compiled, they mean what they would in a plain loop.
        bodies = node.bodies if node.is_compiled_call else tuple(map(_rewritten, node.bodies))
        return [replace(node, bodies=bodies) if bodies else node]

    return program.rewritten(rewrite)


def _finite(_: Node, tensor: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_all(tf.math.is_finite(tensor))]


def always_prints(program: Program) -> bool:
    """Whether a print stands in no branch."""
    nodes = (node for node in program.nodes if not ops.has(node, ops.BRANCH))
    return any(node.type == "PrintV2" or any(map(always_prints, node.bodies)) for node in nodes)
