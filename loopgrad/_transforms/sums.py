"""Moves the additions of a loop's running sums into its step."""

from collections.abc import Mapping
from dataclasses import replace

import tensorflow as tf

from loopgrad._ir.program import Node, cast_node, plain_node
from loopgrad._ir.step import Step


def sum_slot(slot: str) -> str:
    return f"{slot} sum"


def adding(step: Step, totals: Mapping[str, tf.TensorSpec]) -> Step:
    """Have a step add these outputs to running sums itself, so that a pass can do it in place.

    Each sum comes and goes under its `sum_slot`.
    """
    program, slots, nodes = step.program, tuple(map(sum_slot, totals)), list[Node]()
    for (slot, spec), total in zip(totals.items(), slots):
        term = program.outputs[step.outputs.index(slot)]
        if step.output_specs[slot].dtype != spec.dtype:
            nodes.append(cast_node(f"{total} term", term, spec))
            term = nodes[-1].name
        node = plain_node(f"{total} after", "AddN", [total, term], spec, N=tf.compat.v1.AttrValue(i=2))
        nodes.append(replace(node, derived=True))
    outputs = *program.outputs, *(f"{total} after" for total in slots)
    program = replace(program, nodes=(*program.nodes, *nodes), outputs=outputs)
    program = program.taking(slots, slots, totals.values())
    return replace(step, program=program, outputs=step.outputs + slots)
