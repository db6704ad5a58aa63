"""Finds which parts of a tensor the slices and gathers read, and whether a list is read at all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program


@dataclass(frozen=True)
class Part:
    """What an op takes along one axis: entries by their indices (`single`), or a range."""

    axis: int
    position: int  # In the op's begin, end and strides.
    result_axis: int
    single: bool
    from_start: bool = False
    to_end: bool = False


def cuts(attrs: Mapping[str, Any], rank: int, length: int) -> list[Part]:
    """Decode the masks of a strided slice with `length` entries in its index."""

    def flag(mask: str, position: int) -> bool:
        return bool(attrs[f"{mask}_mask"].i >> position & 1)

    named = sum(not flag("ellipsis", i) and not flag("new_axis", i) for i in range(length))
    found, axis, result_axis = [], 0, 0
    for i in range(length):
        if flag("ellipsis", i):
            axis, result_axis = axis + rank - named, result_axis + rank - named
        elif flag("new_axis", i):
            result_axis += 1
        else:
            found.append(Part(axis, i, result_axis, flag("shrink_axis", i), flag("begin", i), flag("end", i)))
            axis, result_axis = axis + 1, result_axis + (not found[-1].single)
    return found


def new_axes(attrs: Mapping[str, Any], result_rank: int, length: int) -> set[int]:
    """Find the axes that a strided slice adds. Those after an ellipsis are counted from the result's end."""
    kept = [i for i in range(length) if not attrs["shrink_axis_mask"].i >> i & 1]
    dots = attrs["ellipsis_mask"].i
    places = (k + (result_rank - len(kept)) * (0 < dots < 1 << i) for k, i in enumerate(kept))
    return {place for place, i in zip(places, kept) if attrs["new_axis_mask"].i >> i & 1}


def takes_one_row(attrs: Mapping[str, Any]) -> bool:
    """Whether a strided slice with one entry in its index is `x[i]`."""
    masks = {name: attr.i for name, attr in attrs.items() if name.endswith("_mask") and attr.i}
    return masks == {"shrink_axis_mask": 1}


def ignores_bad_indices(attrs: Mapping[str, Any]) -> bool:
    return "bad_indices_policy" in attrs and attrs["bad_indices_policy"].s == b"IGNORE"


def parts(
    op_type: str, attrs: Mapping[str, Any], shapes: Sequence[tf.TensorShape], constant: Callable[[int], Any]
) -> list[Part] | None:
    """List the axes of its first input that an op does not take whole, or give None if they are not known.

    `shapes` has those of the inputs and then the result's. `constant` gives an input's value by its position.
    """
    whole, rank = shapes[0], shapes[0].rank
    if op_type == "TensorListGetItem":
        return [Part(0, 0, 0, True)]
    if not (rank and ops.facts_of(op_type).traits & ops.INDEXES):
        return None
    if op_type == "StridedSlice":
        strides, length = constant(3), shapes[1].num_elements()
        found = [] if length is None else cuts(attrs, rank, length)
        units = [strides is not None and strides[p.position] == 1 for p in found]
        is_whole = [p.from_start and p.to_end and is_unit for p, is_unit in zip(found, units)]
        return None if length is None else [p for p, skip in zip(found, is_whole) if p.single or not skip]
    if op_type == "Slice":
        return [Part(i, i, i, False) for i, n in enumerate(whole) if n is None or n != shapes[-1][i]]
    if op_type.endswith("GatherNd"):
        depth = shapes[1][-1] if shapes[1].rank else None
        return None if depth is None else [Part(axis, axis, 0, True) for axis in range(depth)]
    axis = constant(2) if op_type == "GatherV2" else attrs["batch_dims"].i
    return None if axis is None else [Part(int(axis) % rank, 0, int(axis) % rank, True)]


def parts_of(node: Node, program: Program) -> list[Part] | None:
    if not (ops.has(node, ops.INDEXES) or node.type == "TensorListGetItem"):
        return None
    shapes = [*program.shapes(node.inputs), node.specs[0].shape]
    return parts(node.type, node.attrs, shapes, lambda position: program.constant(node.inputs[position]))


def row_index(node: Node, program: Program) -> str | None:
    """Find the index at which the op takes rows of a tensor or a list, if that is all that it does."""
    if node.type == "StridedSlice":
        begin = program.maker(node.inputs[1])
        is_row = begin and begin.type == "Pack" and len(begin.inputs) == 1 and takes_one_row(node.attrs)
        return begin.inputs[0] if begin and is_row else None
    is_gather = node.type == "GatherV2" and program.constant(node.inputs[2]) == 0
    return node.inputs[1] if is_gather or node.type == "TensorListGetItem" else None


def tables(program: Program) -> set[str]:
    """Find the inputs of which a program only takes parts of a known shape."""
    indexed, whole = set[str](), set(program.outputs)
    for node in (node for node in program.nodes if not ops.has(node, ops.MEASURES)):
        takes_part = ops.has(node, ops.INDEXES) and node.specs[0].shape.is_fully_defined()
        indexed.update(node.inputs[:takes_part])
        whole.update(node.inputs[takes_part:])
    return indexed.intersection(program.inputs) - whole


def written_into(program: Program, positions: set[int]) -> set[int] | None:
    """The outputs that are the lists at these input positions after writes. None if an element is read."""
    lists = {program.inputs[position] for position in positions}
    for node in program.nodes:
        arguments = {i for i, name in enumerate(node.inputs) if name in lists}
        if not arguments or ops.has(node, ops.MEASURES | ops.ZERO):
            continue
        if not node.bodies:
            if arguments != {0} or not (ops.has(node, ops.WRITES_LIST) or node.type == "Identity"):
                return None
            lists.add(node.outputs[0])
            continue
        arguments = {i - ops.has(node, ops.BRANCH) for i in arguments}
        for body in node.bodies:
            found = written_into(body, arguments)
            if found is None or (ops.has(node, ops.LOOP) and not found <= arguments):
                return None
            lists |= {node.outputs[i] for i in found} - {""}
    return {i for i, name in enumerate(program.outputs) if name in lists}
