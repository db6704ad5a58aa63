"""Writes the ops of plain calls into their callers, so that a pass sees across them."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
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

    nodes = [
        dataclasses.replace(
            node,
            name=name(node.name),
            inputs=each(node.inputs),
            outputs=each(node.outputs),
            controls=each(node.controls),
        )
        for node in body.nodes
    ]
    return nodes, list(each(body.outputs))


def flattened(program: Program, _: object = None) -> Program:
    """Inline the plain calls, part each IdentityN, and make a constant of each shape that is known.

    It is for XLA, where only values and effects order the ops.
    """
    handle_data = dict(program.handle_data)

    def rewrite(node: Node) -> list[Node]:
        if node.type == "Shape" and (shape := program.shapes(node.inputs)[0]).is_fully_defined():
            return [
                constant_node(node.outputs[0], np.array(shape.as_list(), node.specs[0].dtype.as_numpy_dtype))
            ]
        if node.type == "IdentityN":
            nodes, results = list[Node](), list(node.inputs)
        elif ops.has(node, ops.CALL) and not (node.is_compiled_call or node.flag("_noinline")):
            body = flattened(node.bodies[0])
            nodes, results = renamed(body, node.inputs, f"{node.name}/".__add__)
            nodes = [dataclasses.replace(inner, device=inner.device or node.device) for inner in nodes]
            handle_data.update({f"{node.name}/{name}": data for name, data in body.handle_data.items()})
        else:
            return [node]
        outputs = zip(node.outputs, results, node.specs)
        return nodes + [
            plain_node(name, "Identity", [result], spec) for name, result, spec in outputs if name and result
        ]

    return dataclasses.replace(program.rewritten(rewrite), handle_data=FrozenDict(handle_data))


def with_kernel_calls(program: Program, _: object) -> Program:
    """Call the compiled kernels of nested loops as they are. Writing them again at each level would be slow."""

    def rewrite(node: Node) -> list[Node]:
        is_pure = node.kernel and all(
            inner.kind in (Kind.PURE, Kind.NESTED) for inner in node.bodies[0].walk()
        )
        if is_pure and all(
            spec.shape.is_fully_defined() and spec.dtype != tf.resource for spec in node.bodies[0].specs
        ):
            return [dataclasses.replace(node, type=ops.KERNEL, bodies=())]
        return [node]

    return program.rewritten(rewrite)
