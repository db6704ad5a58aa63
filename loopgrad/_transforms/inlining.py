"""Writes the ops of plain calls into their callers, so that a pass sees across them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import are_known
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program, constant_node, plain_node


def renamed(
    body: Program, arguments: Sequence[str], name: Callable[[str], str]
) -> tuple[list[Node], list[str]]:
    """Give the nodes and the outputs of `body` for these arguments, with other names for its own values."""
    given = {"": "", **dict(zip(body.inputs, arguments))}

    def each(names: Sequence[str]) -> tuple[str, ...]:
        return tuple(given[old] if old in given else name(old) for old in names)

    named = (replace(node, name=name(node.name), controls=each(node.controls)) for node in body.nodes)
    nodes = [replace(node, inputs=each(node.inputs), outputs=each(node.outputs)) for node in named]
    return nodes, list(each(body.outputs))


def flattened(program: Program) -> Program:
    """Inline the plain calls, part each IdentityN, and make a constant of each shape that is known.

    It is for XLA, where only values and effects order the ops.
    """
    handle_data = dict(program.handle_data)

    def rewrite(node: Node) -> list[Node]:
        if node.type == "Shape" and (shape := program.shapes(node.inputs)[0]).is_fully_defined():
            return [constant_node(node.outputs[0], np.array(list(shape), node.specs[0].dtype.as_numpy_dtype))]
        if node.type == "IdentityN":
            nodes, results = list[Node](), list(node.inputs)
        elif ops.has(node, ops.CALL) and not (node.is_compiled_call or node.flag("_noinline")):
            body = flattened(node.bodies[0])
            nodes, results = renamed(body, node.inputs, (prefix := f"{node.name} inlined/").__add__)
            nodes = [replace(inner, device=inner.device or node.device) for inner in nodes]
            handle_data.update({prefix + name: data for name, data in body.handle_data.items()})
        else:
            return [node]
        outputs = zip(node.outputs, results, node.specs)
        return nodes + [plain_node(name, "Identity", [x], spec) for name, x, spec in outputs if name and x]

    return replace(program.rewritten(rewrite), handle_data=FrozenDict(handle_data))


def with_kernel_calls(program: Program) -> Program:
    """Call the compiled kernels of nested loops as they are. Writing them at each level would be slow."""

    def rewrite(node: Node) -> list[Node]:
        is_pure = node.kernel and all(n.kind in (Kind.PURE, Kind.NESTED) for n in node.bodies[0].walk())
        if is_pure and all(are_known([spec]) and spec.dtype != tf.resource for spec in node.bodies[0].specs):
            return [replace(node, type=ops.KERNEL, bodies=())]
        return [node]

    return program.rewritten(rewrite)
