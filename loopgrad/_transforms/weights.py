"""Takes out of a step's gradient the work on its weight matrices that several steps can share."""

from collections.abc import Collection
from dataclasses import replace

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._ir import ops
from loopgrad._ir.program import Node
from loopgrad._ir.step import Step

# A product of longer factors gains nothing from being merged with others.
_FEW_ROWS = 128


def factor_slots(slot: str) -> tuple[str, str]:
    return f"{slot} left factor", f"{slot} right factor"


def transposed_slot(slot: str) -> str:
    return f"{slot} transposed"


def with_factors(step: Step, slots: Collection[str]) -> Step:
    """Have a step give A and B in place of each of these outputs that is a product A'B.

    The sum of such products over several steps is one product of the stacked factors.
    """
    program, factors = step.program, dict[str, str]()
    for slot, name in zip(step.outputs, program.outputs):
        node = program.maker(name) if slot in slots else None
        if node and _is_product(node, "transpose_a") and node.specs[0].shape.num_elements():
            is_short = (program.value_specs[node.inputs[0]].shape.with_rank(2)[0] or 0) <= _FEW_ROWS
            factors |= dict(zip(factor_slots(slot), node.inputs)) if is_short else {}
    rest = ("" if factor_slots(slot)[0] in factors else x for slot, x in zip(step.outputs, program.outputs))
    program = replace(program, outputs=(*rest, *factors.values()))
    return replace(step, program=program, outputs=(*step.outputs, *factors)).pruned()


def with_transposes(step: Step, fixed: Collection[str]) -> Step:
    """Have a step take the transpose of each `fixed` input W that it has in a product AW'."""
    program, taken = step.program, dict[str, tf.TensorSpec]()

    def rewrite(node: Node) -> list[Node]:
        if not _is_product(node, "transpose_b"):
            return [node]
        position = program.origins.get(program.source(node.inputs[1], ["ReadVariableOp"]))
        if position is None or (slot := program.labels[position]) not in fixed or slot in step.writes:
            return [node]
        spec = program.value_specs[node.inputs[1]]
        taken[transposed_slot(slot)] = tf.TensorSpec(spec.shape.with_rank(2)[::-1], spec.dtype)
        attrs = FrozenDict({**node.attrs, "transpose_b": tf.compat.v1.AttrValue(b=False)})
        return [replace(node, attrs=attrs, inputs=(node.inputs[0], transposed_slot(slot)))]

    return replace(step, program=program.rewritten(rewrite).taking(taken, taken, taken.values()))


def _is_product(node: Node, flag: str) -> bool:
    """Tell whether a node multiplies two real matrices, of which `flag` names the only transposed one."""
    flags = [name for name in ("transpose_a", "transpose_b") if node.flag(name)]
    return node.type == "MatMul" and flags == [flag] and node.specs[0].dtype in ops.FULL
