"""Bounds the steps of one of TensorFlow's own loops, where its condition has the usual form."""

from collections.abc import Callable
from typing import Any

import numpy as np

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program


def most_steps(cond: Program, body: Program, initial: Callable[[int], Any]) -> int | None:
    """Find the least bound on a counter. `initial` gives a loop variable's first value, if that is known."""

    def number(value: Any) -> int | None:
        return (
            int(value)
            if value is not None and np.ndim(value) == 0 and np.asarray(value).dtype.kind == "i"
            else None
        )

    def constant(name: str, program: Program) -> int | None:
        if (i := program.origins.get(name)) is None:
            return number(program.constant(name))
        return number(initial(i)) if body.origins.get(body.outputs[i]) == i else None

    bounds, tests = [], [cond.maker(cond.outputs[0], ops.VIEWS)]
    for test in filter(None, tests):
        if test.type == "LogicalAnd":
            tests += [cond.maker(name, ops.VIEWS) for name in test.inputs]
        elif test.type in ("Less", "LessEqual") and (i := cond.origins.get(test.inputs[0])) is not None:
            update = body.maker(body.outputs[i], ops.VIEWS)
            if update and update.type == "AddV2" and body.origins.get(update.inputs[0]) == i:
                start, stop, stride = (
                    number(initial(i)),
                    constant(test.inputs[1], cond),
                    constant(update.inputs[1], body),
                )
                if start is not None and stop is not None and stride and stride > 0:
                    bounds.append(len(range(start, stop + (test.type == "LessEqual"), stride)))
    return min(bounds, default=None)


def most_steps_of(loop: Node, program: Program) -> int | None:
    return most_steps(
        loop.bodies[0], loop.bodies[1], lambda position: program.constant(loop.inputs[position])
    )
