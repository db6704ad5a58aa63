"""Makes XLA's CPU code compute once a tensor that is compared with its own maximum or minimum.

The gradient of `reduce_max(x)` goes to where `x` equals the result. XLA may compute `x` again for that
comparison and round it differently. Then no entry wins, and the gradient is NaN.
"""

import dataclasses

import tensorflow as tf

from loopgrad._lowering.kinds import PIN
from loopgrad._tracing import costs
from loopgrad._tracing.program import Node, Program
from loopgrad._tracing.stateful import Kind

_EXTREMES = frozenset(f"{kind}{end}" for kind in ("", "Segment", "UnsortedSegment") for end in ("Max", "Min"))
# Their results are computed once in any case.
_SETTLED = frozenset({PIN, "Const", *costs.PRODUCTS})


def _reduced(program: Program) -> set[str]:
    """The values whose extremes the program takes, itself or in a function or branch."""
    found = {node.inputs[0] for node in program.nodes if node.type in _EXTREMES}
    for node in program.nodes:
        for body in node.bodies:
            found |= {node.arguments[body.origins[name]] for name in _reduced(body) if name in body.origins}
    return found


def pinned(program: Program) -> Program:
    """The program with each such tensor behind a `PIN` node. The comparison may be in another function."""
    handed = (node.inputs for node in program.nodes if node.type in ("Equal", "Identity") or node.bodies)
    names = _reduced(program) & set(program.outputs).union(*handed) - {""}
    if not names or costs.on_gpu():
        return program
    nodes = []
    for node in program.nodes:
        loose = {
            name: spec
            for name, spec in zip(node.outputs, node.specs)
            if name in names and spec.dtype.is_floating and node.type not in _SETTLED
        }
        outputs = tuple(f"{name} loose" if name in loose else name for name in node.outputs)
        nodes.append(dataclasses.replace(node, outputs=outputs) if loose else node)
        for name, spec in loose.items():
            nodes.append(Node(f"{name} pin", PIN, Kind.PURE, {}, (f"{name} loose",), (name,), (spec,)))
    return dataclasses.replace(program, nodes=tuple(nodes))


def pin(_: Node, tensor: tf.Tensor) -> list[tf.Tensor]:
    return [computed_once(tensor)]


def computed_once(tensor: tf.Tensor) -> tf.Tensor:
    """Hand `tensor` through a loop that takes no step, which XLA cannot tell and does not fuse across.

    An optimization barrier would not do: older releases remove it before they fuse.
    """

    def never(tensor: tf.Tensor) -> tf.Tensor:
        first = tf.reduce_sum(tf.reshape(tensor, [-1])[:1])
        return (first < 0) & (first > 0)

    return tf.while_loop(never, lambda tensor: [-tensor], [tensor], parallel_iterations=1)[0]
