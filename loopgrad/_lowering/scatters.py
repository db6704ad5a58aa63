"""Computes a large tensor once before a few of its entries are changed, as a wave's source changes them.

XLA's CPU code would compute the old entries apart from the rest, and write out all that the two share.
"""

from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Program
from loopgrad._lowering import pins
from loopgrad._planning.target import Target


def pinned(program: Program, target: Target) -> Program:
    changed = (node.inputs[0] for node in program.nodes if node.type.startswith("TensorScatter"))
    computed = {
        name
        for name in changed
        if name in program.producers
        and name not in program.origins
        and ops.has(program.producers[name], ops.ELEMENTWISE)
        and sizes.size(program.value_specs[name]) >= target.paired_carry_bytes
    }
    return pins.behind_pins(program, computed) if computed else program
