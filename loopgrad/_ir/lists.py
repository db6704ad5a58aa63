"""Tells whether a program only writes to a list, as the `TensorArray` of a loop's results is used."""

from loopgrad._ir import ops
from loopgrad._ir.program import Program


def written_into(program: Program, positions: set[int]) -> set[int] | None:
    """The outputs that are the lists at these input positions after writes. None if an element is read."""
    lists = {program.inputs[position] for position in positions}
    for node in program.nodes:
        arguments = {i for i, name in enumerate(node.inputs) if name in lists}
        if not arguments or ops.has(node, ops.MEASURES | ops.ZERO):
            continue
        if not node.bodies:
            if arguments != {0} or not (ops.has(node, ops.WRITES_LIST) or node.type == "Identity"):
                return None
            lists.add(node.outputs[0])
            continue
        arguments = {i - ops.has(node, ops.BRANCH) for i in arguments}
        for body in node.bodies:
            found = written_into(body, arguments)
            if found is None or (ops.has(node, ops.LOOP) and not found <= arguments):
                return None
            lists |= {node.outputs[i] for i in found} - {""}
    return {i for i, name in enumerate(program.outputs) if name in lists}
