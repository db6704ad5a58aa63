"""A `BARRIER` node makes XLA's CPU code compute a value once, and not again within whatever uses it."""

import dataclasses
from collections.abc import Collection, Iterator

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program, plain_node


def inserted(program: Program, names: Collection[str]) -> Program:
    """Put a barrier behind each of these values."""

    def rewrite(node: Node) -> Iterator[Node]:
        # Even a product may be computed twice, once another pass has written it entry by entry.
        is_computed_once = node.type in (ops.BARRIER, "Const")
        loose = {
            name: spec
            for name, spec in zip(node.outputs, node.specs)
            if name in names and spec.dtype.is_floating and not is_computed_once
        }
        outputs = tuple(f"{name} loose" if name in loose else name for name in node.outputs)
        yield dataclasses.replace(node, outputs=outputs) if loose else node
        yield from (plain_node(name, ops.BARRIER, [f"{name} loose"], spec) for name, spec in loose.items())

    return program.rewritten(rewrite)
