"""The tensors that `keep` was given.

One that has a known shape and is made at most once a step goes into a stack, which XLA can compile. Any other
goes into a log, as the result of a stored op does.
"""

import enum
from collections.abc import Hashable
from dataclasses import replace

from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program


class Keeping(enum.Flag):
    """The ways that are open."""

    NONE = 0
    IN_STACKS = 1
    IN_LOGS = 2
    ANY = IN_STACKS | IN_LOGS


def placed(program: Program, ways: Keeping) -> Program:
    """The program with each `KEEP` node in the best of these ways, or else as an Identity."""
    if not any(node.type == ops.KEEP for node in program.walk()):
        return program

    def rewrite(node: Node) -> list[Node]:
        if node.bodies:
            inner = ways & Keeping.IN_LOGS if ops.has(node, ops.LOOP) else ways
            inner &= Keeping.IN_STACKS if node.is_compiled_call else inner
            return [replace(node, bodies=tuple(placed(body, inner) for body in node.bodies))]
        if node.type != ops.KEEP:
            return [node]
        may_stack = Keeping.IN_STACKS in ways or (node.seeds and not ways)
        if may_stack and node.specs[0].shape.is_fully_defined() and node.specs[0].dtype in ops.PLAIN:
            return [node]
        if Keeping.IN_LOGS in ways:
            return [replace(node, kind=Kind.STORED)]
        return [replace(node, type="Identity", kind=Kind.PURE, site=0)]

    return program.rewritten(rewrite)


def recalled_first(program: Program, all_done: bool) -> Program:
    """For a second run, the program in which every op takes a kept value from its `KEEP` node.

    A gradient reads the result of a solve itself, and not what `keep` returned, and so would solve again.
    But the gradient of a maximum compares it with its operand, so those two must come from the same run.
    """
    keeps = [node for node in program.nodes if node.type == ops.KEEP and (all_done or node.effects_done)]
    if not keeps:
        return program
    places = {node.outputs[0]: _made_at(program, node.inputs[0]) for node in keeps if node.inputs}
    by_source = {place: name for name, (place, maker) in places.items() if not _is_extreme(maker)}

    def taken(names: tuple[str, ...]) -> tuple[str, ...]:
        is_made = (name in program.producers and name not in program.origins for name in names)
        return tuple(by_source.get(_made_at(program, n)[0], n) if x else n for n, x in zip(names, is_made))

    first = [replace(node, inputs=(), controls=()) for node in keeps]
    rest = [replace(node, inputs=taken(node.inputs)) for node in program.nodes if node not in keeps]
    return replace(program, nodes=(*first, *rest), outputs=taken(program.outputs))


def _made_at(program: Program, name: str) -> tuple[Hashable, Node | None]:
    """Find where a value is computed, also within calls. All the names of one value give the same place."""
    name = program.source(name, ops.COPIES)
    if (node := program.producers.get(name)) is None or not ops.has(node, ops.CALL):
        return name, node
    place, inner = _made_at(node.bodies[0], node.bodies[0].outputs[node.outputs.index(name)])
    return (node.name, place), inner


def _is_extreme(node: Node | None) -> bool:
    scatters = "TensorScatterMax", "TensorScatterMin"
    return node is not None and (ops.has(node, ops.EXTREME) or node.type in scatters)
