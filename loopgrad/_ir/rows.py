"""Proves that a program treats the rows of some inputs one by one, and writes it for fewer rows."""

import dataclasses
import enum
from collections.abc import Collection, Sequence

import numpy as np
import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import with_length
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program, constant_node


class Role(enum.Enum):
    WHOLE = "is the same for any rows"
    ROWS = "has a row along axis 0 for each, which depends on no other"
    ADDED = "is a sum over the rows"


# For ops that are not elementwise: the roles of the inputs, and that of the results. Axis 0 is their batch.
_BATCHED = {
    "Softmax": ([Role.ROWS], Role.ROWS),
    "LogSoftmax": ([Role.ROWS], Role.ROWS),
    "BiasAdd": ([Role.ROWS, Role.WHOLE], Role.ROWS),
    "BiasAddGrad": ([Role.ROWS], Role.ADDED),
    "SoftmaxCrossEntropyWithLogits": ([Role.ROWS, Role.ROWS], Role.ROWS),
    "SparseSoftmaxCrossEntropyWithLogits": ([Role.ROWS, Role.ROWS], Role.ROWS),
}
_KEEPS_SUMS = ("Identity", "AddN", "AddV2", "Sub", "Neg")
_BROADCASTS = ("Tile", "BroadcastTo")


def roles(program: Program, cut: Collection[str], rows: int) -> dict[str, Role] | None:
    """That of each value, if the inputs with the labels `cut` have so many rows. None if one has no role."""
    specs = program.value_specs
    if not all(spec.shape.num_elements() is not None for name, spec in specs.items() if name):
        return None
    found = {n: Role.ROWS if label in cut else Role.WHOLE for n, label in zip(program.inputs, program.labels)}
    for node in program.nodes:
        if node.type == "IdentityN":
            found |= {
                name: found[source] for source, name in zip(node.inputs, node.outputs) if source and name
            }
            continue
        if node.kind not in (Kind.PURE, Kind.READ) or not all(node.inputs):
            return None
        role = _role(node, [found[name] for name in node.inputs], program, rows)
        # A sum in half precision would be rounded once for each part.
        if role is None or (role is Role.ADDED and node.specs[0].dtype not in ops.FULL | ops.INDEX):
            return None
        found |= {name: role for name in node.outputs if name}
    has_rows = (specs[name].shape[:1] == [rows] for name, role in found.items() if role is Role.ROWS)
    return found if all(has_rows) else None


def _role(node: Node, given: Sequence[Role], program: Program, rows: int) -> Role | None:
    shapes = [program.value_specs[name].shape for name in node.inputs]
    if Role.ADDED in given:
        return Role.ADDED if node.type in _KEEPS_SUMS and set(given) == {Role.ADDED} else None
    if node.type in _BROADCASTS or ops.has(node, ops.ELEMENTWISE):
        result = node.specs[0].shape

        def spreads(role: Role, shape: tf.TensorShape) -> bool:
            if role is Role.ROWS:
                return shape.rank == result.rank
            return shape.rank < result.rank or shape[:1] == [1]

        if node.type in _BROADCASTS and sizes.is_broadcast(node.type, shapes[0], result):
            if result[:1] == [rows] and spreads(given[0], shapes[0]) and given[1] is Role.WHOLE:
                return Role.ROWS
        elif node.type not in _BROADCASTS and Role.ROWS in given:
            return Role.ROWS if all(map(spreads, given, shapes)) else None
    if Role.ROWS not in given or node.type == "Shape":
        return Role.WHOLE
    if ops.has(node, ops.RESHAPES):
        return Role.ROWS if Role.ROWS not in given[1:] else None
    if ops.has(node, ops.REDUCES) and (axes := program.constant(node.inputs[1])) is not None:
        crosses_rows = 0 in np.reshape(axes, -1) % max(shapes[0].rank, 1)
        return Role.ROWS if not crosses_rows else Role.ADDED if node.type == "Sum" else None
    if node.type == "MatMul" and node.flag("transpose_a"):
        return Role.ADDED if given == [Role.ROWS, Role.ROWS] and not node.flag("transpose_b") else None
    if node.type == "MatMul":
        return Role.ROWS if given == [Role.ROWS, Role.WHOLE] else None
    wanted, role = _BATCHED.get(node.type, ([], None))
    return role if given == wanted and shapes[0].rank > 1 else None


def resized(program: Program, found: dict[str, Role], rows: int) -> Program:
    """The program with these roles, for another number of rows. A shape that it reads stays the old one."""

    def spec(name: str, old: tf.TensorSpec) -> tf.TensorSpec:
        return with_length(rows, old) if found.get(name) is Role.ROWS else old

    def rewrite(node: Node) -> list[Node]:
        if node.type == "Shape" and found[node.inputs[0]] is Role.ROWS:
            shape = program.value_specs[node.inputs[0]].shape.as_list()
            return [constant_node(node.outputs[0], np.array(shape, node.specs[0].dtype.as_numpy_dtype))]
        if node.type == "IdentityN":
            return [dataclasses.replace(node, specs=tuple(map(spec, node.outputs, node.specs)))]
        if not any(found.get(name) is Role.ROWS for name in node.outputs):
            return [node]
        node = dataclasses.replace(node, specs=tuple(with_length(rows, each) for each in node.specs))
        if not (node.type in _BROADCASTS or ops.has(node, ops.RESHAPES)):
            return [node]
        shape = constant_node(f"{node.name} shape", np.array(node.specs[0].shape.as_list(), np.int32))
        kind = "BroadcastTo" if node.type in _BROADCASTS else "Reshape"
        inputs = node.inputs[0], shape.name
        return [shape, dataclasses.replace(node, type=kind, attrs=FrozenDict(), inputs=inputs)]

    return dataclasses.replace(
        program.rewritten(rewrite), specs=tuple(map(spec, program.inputs, program.specs))
    )
