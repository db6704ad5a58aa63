"""Splits a step that will run many times, with only some of its inputs changing."""

import dataclasses
from collections.abc import Collection

from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops
from loopgrad._ir.pruning import pruned
from loopgrad._ir.step import Step


def split(step: Step, changing: Collection[str]) -> tuple[Step, Step]:
    """A step to run once, and one that takes its outputs besides the inputs. Neither writes a variable.

    Integers and what follows from constants stay in the second, where XLA may need their values.
    """
    program = step.program
    moving = {name for name, slot in zip(program.inputs, program.labels) if slot in changing}
    computed = set(program.inputs) - moving
    for node in program.nodes:
        if not moving.isdisjoint(node.inputs):
            moving.update(filter(None, node.outputs))
        elif not (computed.isdisjoint(node.inputs) and node.kind is ops.Kind.PURE):
            computed.update(filter(None, node.outputs))
    taken = (
        name for node in program.nodes if not moving.isdisjoint(node.inputs) for name in node.inputs if name
    )
    names = tuple(
        name
        for name in dict.fromkeys(taken)
        if name in computed and name not in program.origins and is_inexact(program.value_specs[name].dtype)
    )
    slots = tuple(f"hoisted{i}" for i in range(len(names)))
    once = pruned(dataclasses.replace(program, outputs=names), range(len(names)), drop_effects=True)
    rest = dataclasses.replace(
        program.rewritten(
            lambda n: [dataclasses.replace(n, outputs=tuple("" if o in names else o for o in n.outputs))]
        ),
        inputs=program.inputs + names,
        labels=program.labels + slots,
        specs=program.specs + tuple(program.value_specs[name] for name in names),
    )
    return (
        dataclasses.replace(step, program=once, outputs=slots),
        dataclasses.replace(step, program=pruned(rest, range(len(rest.outputs)))),
    )
