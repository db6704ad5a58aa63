"""Runs equal elementwise ops on small tensors as one op on their stack."""

import collections
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from loopgrad._ir.program import Node, Program, plain_node

# Only so many ops, on tensors of up to so many entries, repay the stacking.
_FEWEST_BATCHED, _BATCHED_ENTRIES = 4, 64


def batched(program: Program, is_chosen: Callable[[Node], bool]) -> Program:
    """Batch the chosen ops, which have one operand, unless they depend on another, an effect or a loop.

    It is for XLA, where only values and effects order the ops.
    """
    chosen = [node for node in program.nodes if is_chosen(node)]
    if len(chosen) < _FEWEST_BATCHED or program.writes:
        return program
    # A loop may end only because a check before it has failed.
    fixed = (*chosen, *(node for node in program.nodes if node.has_effects or node.bodies))
    late = program.after(name for node in fixed for name in node.outputs)
    groups = collections.defaultdict[object, list[Node]](list)
    for node in chosen:
        if node.inputs[0] not in late and 0 < (node.specs[0].shape.num_elements() or 0) <= _BATCHED_ENTRIES:
            groups[node.type, node.specs, program.specs_of(node.inputs), node.device].append(node)
    batches = [group for group in groups.values() if len(group) >= _FEWEST_BATCHED]
    members = {node for group in batches for node in group}
    needed = program.before(node.inputs[0] for node in members)
    early = [node for node in program.nodes if not needed.isdisjoint(node.outputs)]
    placed = members.union(early)
    stacked = (node for group in batches for node in _as_one(group))
    return replace(program, nodes=(*early, *stacked, *(n for n in program.nodes if n not in placed)))


def _as_one(group: list[Node]) -> list[Node]:
    first, count = group[0], tf.compat.v1.AttrValue(i=len(group))
    spec = tf.TensorSpec([len(group), *first.specs[0].shape], first.specs[0].dtype)
    stack = plain_node(f"{first.name} operands", "Pack", [node.inputs[0] for node in group], spec, N=count)
    whole = replace(first, inputs=stack.outputs, outputs=(f"{first.name} batched",), specs=(spec,))
    parts = plain_node(f"{first.name} results", "Unpack", whole.outputs, spec, num=count)
    return [
        stack,
        whole,
        replace(parts, outputs=tuple(n.outputs[0] for n in group), specs=first.specs * len(group)),
    ]
