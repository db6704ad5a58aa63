"""Finds the maxima that only keep a logsumexp from overflowing.

A NaN reaches such a sum by itself, so the maximum is spared the second reduction that would look for one.
"""

import collections

from loopgrad._base.notes import Mark
from loopgrad._ir.program import Node, Program

# What `tf.reduce_logsumexp` does to the maximum, in order. The selection replaces NaN by zero in any case.
_CHAIN = (("Select", "SelectV2"), ("StopGradient",), ("Sub",), ("Exp",), ("Sum",))
_HANDS_ON = ("Select", "SelectV2", "StopGradient", "Reshape", "Squeeze")
_SHIFTS = ("IsFinite", "Shape", "ZerosLike", "Sub", "Add", "AddV2")


def in_logsumexp(program: Program) -> set[Node]:
    users = collections.defaultdict(list)
    for node in program.nodes:
        for name in node.inputs:
            users[name].append(node)

    def only_shifts(name: str) -> bool:
        return name not in program.outputs and all(
            only_shifts(user.outputs[0]) if user.type in _HANDS_ON else user.type in _SHIFTS
            for user in users[name]
        )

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
