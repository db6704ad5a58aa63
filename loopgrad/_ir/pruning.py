"""Drops what a program does not need."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import UnsupportedError
from loopgrad._ir import keeping, ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program


def pruned(program: Program, needed: Iterable[int], drop_effects: bool = False) -> Program:
    """Only what the outputs at `needed` and the effects take.

    Differentiating a conditional or a loop adds outputs to it for good, so this has to reach inside.
    """
    program = keeping.recalled_first(program, drop_effects)
    outputs = _only(program.outputs, set(needed))
    live, kept = set(outputs), []
    for node in reversed(program.nodes):
        done = drop_effects or node.effects_done
        wanted = {index for index, name in enumerate(node.outputs) if name and name in live}
        if wanted or (node.changes_state if done else node.has_effects or node.name in live):
            node = _pruned_nested(node, wanted, done) if node.bodies else _second_run(node) if done else node
            if node.type == "IdentityN":
                node = replace(node, inputs=_only(node.inputs, wanted))
            # What it waits for may stand for assertions, as a `tf.group` of them does.
            live.update(node.inputs, () if done or node.derived else node.controls)
            kept.append(node)
    return replace(program, nodes=tuple(reversed(kept)), outputs=outputs)


def _only(names: Sequence[str], kept: set[int]) -> tuple[str, ...]:
    return tuple(name if index in kept else "" for index, name in enumerate(names))


def _second_run(node: Node) -> Node:
    if ops.has(node, ops.PASSES_THROUGH):
        return replace(node, type="Identity", kind=Kind.PURE, attrs=FrozenDict(), inputs=node.inputs[:1])
    if node.kind is Kind.KEPT:
        return replace(node, type=ops.KEPT, kind=Kind.PURE)
    if node.kind is Kind.STORED and node.derived:
        raise UnsupportedError(
            f"A custom gradient in the body runs the stateful op {node.type}, so it cannot be differentiated "
            "again. Make the op stateless (tf.numpy_function takes stateful=False)."
        )
    if node.kind is Kind.STORED:
        return replace(node, type=ops.RECALL, attrs=FrozenDict(), inputs=())
    return node


def _pruned_nested(node: Node, wanted: set[int], done: bool) -> Node:
    def used_by(bodies: Sequence[Program]) -> set[int]:
        return {i for i in range(len(node.arguments)) if any(body.uses(i) for body in bodies)}

    if ops.has(node, ops.LOOP):
        cond = pruned(node.bodies[0], [0], done)
        used = wanted | used_by([cond])
        while not (more := used_by([body := pruned(node.bodies[1], used, done)])) <= used:
            used |= more
        bodies, wanted = (cond, body), used
    else:
        bodies = tuple(pruned(body, wanted, done) for body in node.bodies)  # type: ignore[assignment]
        used = used_by(bodies)
    selector = () if ops.has(node, ops.CALL | ops.LOOP) else node.inputs[:1]
    inputs = selector + _only(node.arguments, used)
    return replace(node, bodies=bodies, inputs=inputs, outputs=_only(node.outputs, wanted))


def without_unused(program: Program) -> Program:
    """Drop the ops that a pass for XLA has left unused. There, only values and effects order the ops."""
    roots = {node for node in program.nodes if node.has_effects}
    needed = program.before([*program.outputs, *(name for node in roots for name in node.inputs)])
    return program.rewritten(lambda node: [node] * (node in roots or not needed.isdisjoint(node.outputs)))
