"""Which ops keep their meaning under XLA."""

from loopgrad._tracing.program import Node, Program


def obstacle(node: Node, program: Program) -> str | None:
    """Why "auto" must not compile this op of `program`, if it must not."""
    return None
