"""Makes XLA's CPU code compute once a tensor that is compared with its own maximum or minimum.

The gradient of `reduce_max(x)` goes to where `x` equals the result. XLA may compute `x` again for that
comparison and round it differently. Then no entry wins, and the gradient is NaN.
"""

import dataclasses
from collections.abc import Iterator

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._planning.target import Target


def _reduced(program: Program) -> set[str]:
    """The values whose extremes the program takes, itself or in a function or branch."""
    found = {node.inputs[0] for node in program.nodes if ops.has(node, ops.EXTREME)}
    for node in program.nodes:
        for body in node.bodies:
            found |= {node.arguments[body.origins[name]] for name in _reduced(body) if name in body.origins}
    return found


def pinned(program: Program, _: Target) -> Program:
    """The program with each such tensor behind a `PIN` node. The comparison may be in another function."""
    handed = (node.inputs for node in program.nodes if node.type in ("Equal", "Identity") or node.bodies)
    names = _reduced(program) & set(program.outputs).union(*handed) - {""}

    def rewrite(node: Node) -> Iterator[Node]:
        is_computed_once = node.type in (ops.PIN, "Const") or ops.has(node, ops.PRODUCT)
        loose = {
            name: spec
            for name, spec in zip(node.outputs, node.specs)
            if name in names and spec.dtype.is_floating and not is_computed_once
        }
        outputs = tuple(f"{name} loose" if name in loose else name for name in node.outputs)
        yield dataclasses.replace(node, outputs=outputs) if loose else node
        for name, spec in loose.items():
            pin = Node(f"{name} pin", ops.PIN, Kind.PURE, FrozenDict(), (f"{name} loose",), (name,), (spec,))
            yield dataclasses.replace(pin, expansion=lambda _, tensor: [computed_once(tensor)])

    return program.rewritten(rewrite)


def computed_once(tensor: tf.Tensor) -> tf.Tensor:
    """Hand `tensor` through a loop that takes no step, which XLA cannot tell and does not fuse across.

    An optimization barrier would not do: older releases remove it before they fuse.
    """

    def never(tensor: tf.Tensor) -> tf.Tensor:
        first = tf.reduce_sum(tf.reshape(tensor, [-1])[:1])
        return (first < 0) & (first > 0)

    return tf.while_loop(never, lambda tensor: [-tensor], [tensor], parallel_iterations=1)[0]
