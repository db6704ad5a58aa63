"""Keeps XLA's own draws compiled.

`tape.jacobian` and `tf.vectorized_map` rewrite a compiled function into a plain one. A compiled call inside
it stays as it is, and so keeps XLA's numbers.
"""

import dataclasses

from loopgrad._ir.program import Node, Program
from loopgrad._lowering import portable_draws
from loopgrad._planning.target import Target


def isolated(program: Program, _: Target) -> Program:
    def rewrite(node: Node) -> list[Node]:
        is_xlas = portable_draws.differs_under_xla(node) and not node.expansion
        return [dataclasses.replace(node, isolated=True) if is_xlas else node]

    return program.rewritten(rewrite)
