"""Makes XLA compute once a tensor that is compared with its own maximum or minimum.

The gradient of `reduce_max(x)` goes to where `x` equals the result. XLA may compute `x` again for that
comparison and round it differently. Then no entry wins, and the gradient is NaN.
"""

from loopgrad._base.target import Target
from loopgrad._ir import ops
from loopgrad._ir.program import Program
from loopgrad._xla import barriers


def _reduced(program: Program) -> set[str]:
    """The values whose extremes the program takes, itself or in a function or branch."""
    found = {node.inputs[0] for node in program.nodes if ops.has(node, ops.EXTREME)}
    for node in program.nodes:
        for body in node.bodies:
            found |= {node.arguments[body.origins[name]] for name in _reduced(body) if name in body.origins}
    return found


def behind_barriers(program: Program, _: Target) -> Program:
    """Put each such tensor behind a barrier. The comparison may be in another function."""
    handed = (node.inputs for node in program.nodes if node.type in ("Equal", "Identity") or node.bodies)
    names = _reduced(program) & set(program.outputs).union(*handed) - {""}
    return barriers.inserted(program, names)
