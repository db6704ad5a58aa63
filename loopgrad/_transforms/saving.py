"""Saves values in one run of a step, so that a later run takes them as inputs and does not compute them."""

from collections.abc import Collection, Iterable
from dataclasses import replace

from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._ir.step import Step


def saved(first: Step, later: Step, names: Iterable[str]) -> tuple[Step, Step]:
    """Have `first` also return these values, and `later` take their equals. Their hashes are their slots."""
    by_slot, program = {first.program.hashes[name]: name for name in names}, later.program
    returning = replace(first.program, outputs=(*first.program.outputs, *by_slot.values()))
    taken = tuple(name for name in program.producers if program.hashes[name] in by_slot)

    def without_taken(node: Node) -> list[Node]:
        outputs = tuple("" if name in taken else name for name in node.outputs)
        return [node if outputs == node.outputs else replace(node, outputs=outputs)]

    labels = [program.hashes[name] for name in taken]
    taking = program.rewritten(without_taken).taking(taken, labels, program.specs_of(taken))
    first = replace(first, program=returning, outputs=(*first.outputs, *by_slot))
    return first, replace(later, program=taking).pruned()


def hoisted(step: Step, changing: Collection[str]) -> tuple[Step, Step]:
    """Part a step that runs many times into one to run once, and the rest. Neither may write a variable.

    Integers and what follows from constants stay in the rest, where XLA may need their values.
    """
    program = step.program
    moving = program.after(program.named(changing))
    impure = (name for node in program.nodes if node.kind is not ops.Kind.PURE for name in node.outputs)
    fixed = program.after([*program.inputs, *impure]) - moving - program.origins.keys()
    taken = (name for node in program.nodes if not moving.isdisjoint(node.inputs) for name in node.inputs)
    names = [name for name in taken if name and name in fixed and is_inexact(program.value_specs[name].dtype)]
    once, rest = saved(step, step, names)
    return once.without_effects(once.outputs[len(step.outputs) :]), rest


def activated(name: str, plain: Program, pulled: Program) -> str:
    """Follow a value through the elementwise ops of `plain`, as long as `pulled` needs only their results."""
    found, spec = plain.hashes[name], plain.value_specs[name]
    users = [node for node in pulled.nodes if found in map(pulled.hashes.get, node.inputs)]
    if len(users) != 1 or found in map(pulled.hashes.get, pulled.outputs) or users[0].specs != (spec,):
        return name
    is_elementwise = ops.has(users[0], ops.ELEMENTWISE) or users[0].type == "BiasAdd"
    result = pulled.hashes.get(users[0].outputs[0])
    same = [other for other in plain.producers if plain.hashes[other] == result]
    return activated(same[0], plain, pulled) if is_elementwise and same else name
