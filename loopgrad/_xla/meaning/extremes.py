"""Makes XLA compute once a tensor that is compared with its own maximum or minimum.

The gradient of `reduce_max(x)` goes to where `x` equals the result. XLA may compute `x` again for that
comparison and round it differently. Then no entry wins, and the gradient is NaN.
"""

import collections

from loopgrad._base.notes import Mark
from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import with_barriers


def _reduced(program: Program) -> set[str]:
    """The values whose extremes the program takes, itself or in a function or branch."""
    found = {node.inputs[0] for node in program.nodes if ops.has(node, ops.EXTREME)}
    for node in program.nodes:
        for body in node.bodies:
            found |= {node.arguments[body.origins[name]] for name in _reduced(body) if name in body.origins}
    return found


def behind_barriers(program: Program) -> Program:
    """Put each such tensor behind a barrier. The comparison may be in another function."""
    handed = (node.inputs for node in program.nodes if node.type in ("Equal", "Identity") or node.bodies)
    names = _reduced(program) & set(program.outputs).union(*handed) - {""}
    return with_barriers(program, names)


# What `tf.reduce_logsumexp` does to the maximum, in order. The selection replaces NaN by zero in any case.
_CHAIN = (("Select", "SelectV2"), ("StopGradient",), ("Sub",), ("Exp",), ("Sum",))
_HANDS_ON = ("Select", "SelectV2", "StopGradient", "Reshape", "Squeeze")
_SHIFTS = ("IsFinite", "Shape", "ZerosLike", "Sub", "Add", "AddV2")


def in_logsumexp(program: Program) -> set[Node]:
    """Find the maxima that only keep a logsumexp from overflowing. A NaN reaches that sum by itself."""
    users = collections.defaultdict(list)
    for node in program.nodes:
        for name in node.inputs:
            users[name].append(node)

    def only_shifts(name: str) -> bool:
        shifts = (
            only_shifts(n.outputs[0]) if n.type in _HANDS_ON else n.type in _SHIFTS for n in users[name]
        )
        return name not in program.outputs and all(shifts)

    def is_shift(node: Node) -> bool:
        if Mark.SHIFT.is_on(node):
            return True
        name = node.outputs[0]
        kinds = {user.type for user in users[name]} - {"Shape", "ZerosLike", *_CHAIN[0]}
        if kinds != {"IsFinite"} or not only_shifts(name):
            return False
        reached = [node]
        for types in _CHAIN:
            reached = [user for last in reached for user in users[last.outputs[0]] if user.type in types]
            reached = [user for user in reached if user.type != "Sub" or user.inputs[0] == node.inputs[0]]
        return bool(reached)

    return {node for node in program.nodes if node.type == "Max" and is_shift(node)}
