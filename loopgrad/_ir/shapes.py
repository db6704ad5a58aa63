"""Finds the values whose shapes, although unknown while tracing, a loop's steps do not change."""

from collections.abc import Collection

import tensorflow as tf

from loopgrad._ir import ops, reads
from loopgrad._ir.program import Node, Program
from loopgrad._ir.step import Step

# The values of their integer inputs have no say in their shapes. Nor have those of elementwise ops.
_BY_SHAPES_ALONE = ("GatherNd", "ResourceGather", "SparseSoftmaxCrossEntropyWithLogits")
# Their shapes depend on data, or they may make a carry longer or shorter at each step.
_RESIZING = ("ListDiff", "MirrorPad", "Pad", "PadV2", "Range", "Slice", "SplitV")
# They scale lengths, or move them from one axis to another.
_RESCALING = ("AvgPool", "BatchToSpace", "Conv", "DepthToSpace", "IRFFT", "MaxPool", "RFFT", "SpaceTo")


def unsteady(step: Step, moving: Collection[str]) -> set[str]:
    """The values that may have another shape in each step. The `moving` inputs change from step to step."""
    program = step.program
    inputs, outputs = dict(zip(program.labels, program.inputs)), dict(zip(step.outputs, program.outputs))
    varying, found = {inputs[slot] for slot in moving if slot in inputs}, set[str]()
    while True:
        for node in program.nodes:
            if not found.isdisjoint(node.inputs) or _resizes(node, program, varying):
                found |= {name for name, s in zip(node.outputs, node.specs) if not s.shape.is_fully_defined()}
            measures = ops.has(node, ops.MEASURES) and not _takes_list(node, program)
            changing = found if measures else found | varying
            if node.kind not in (ops.Kind.PURE, ops.Kind.READ) or not changing.isdisjoint(node.inputs):
                varying.update(node.outputs)
        carried = {inputs[slot] for slot in moving if outputs.get(slot) in found}
        carried |= {inputs[slot] for slot in step.writes if not step.specs[slot].shape.is_fully_defined()}
        if carried <= found:
            return found
        found |= carried


def _takes_list(node: Node, program: Program) -> bool:
    """A list's rows may have any shapes, and it may grow."""
    return any(name and program.value_specs[name].dtype == tf.variant for name in node.inputs)


def _resizes(node: Node, program: Program, varying: set[str]) -> bool:
    """Whether the op may give another shape although its inputs keep theirs, or may add to a length."""
    if ops.has(node, ops.ELEMENTWISE) or node.type in _BY_SHAPES_ALONE:
        return False
    if node.type == "OneHot":
        return node.inputs[1] in varying
    is_unknown = ops.facts_of(node.type).dtypes == ops.NONE
    if _takes_list(node, program) or node.bodies or node.type in _RESIZING or is_unknown:
        return not ops.has(node, ops.FACTORISES | ops.PASSES_THROUGH)
    if node.type == "GatherV2":
        return node.inputs[2] in varying
    shape = program.value_specs[node.inputs[0]].shape if node.inputs else None
    if node.specs and not varying.isdisjoint(node.inputs) and _rescales(node, shape, program):
        return True
    if node.type == "StridedSlice":
        length = program.value_specs[node.inputs[1]].shape[0]
        if shape is None or shape.rank is None or length is None:
            return True
        ranges = [cut for cut in reads.cuts(node.attrs, shape.rank, length) if not cut.single]
        strides = program.constant(node.inputs[3])
        unknown = (cut for cut in ranges if node.specs[0].shape[cut.result_axis] is None)
        steps = [c.from_start and c.to_end and strides is not None and strides[c.position] for c in unknown]
        return strides is None or any(abs(step) != 1 for step in steps)
    if node.type == "ConcatV2":
        axis = program.constant(node.inputs[-1])
        return axis is None or node.specs[0].shape.rank is None or node.specs[0].shape[int(axis)] is None
    # A random op's other integers are its seed.
    sizing = node.inputs[:1] if ops.has(node, ops.RANDOM) else node.inputs
    return any(name in varying and program.value_specs[name].dtype.is_integer for name in sizing)


def _rescales(node: Node, shape: tf.TensorShape, program: Program) -> bool:
    """Tell whether the op may make one unknown length of another, as a level of an image pyramid does."""
    result = node.specs[0].shape
    if node.type.startswith(_RESCALING):
        strides = node.attrs.get("strides")
        keeps = strides is not None and set(strides.list.i) == {1} and node.attrs["padding"].s == b"SAME"
        is_batched = "FFT" in node.type or "Batch" not in node.type
        return not (keeps or result[is_batched:].is_fully_defined())
    if node.type == "Split":
        axis = program.constant(node.inputs[0])
        return axis is None or result.rank is None or result[int(axis)] is None
    if node.type == "Tile":
        multiples = program.constant(node.inputs[1])
        return multiples is None or any(n != 1 and size is None for n, size in zip(multiples, result))
    if node.type == "Transpose":
        order = program.constant(node.inputs[1])
        unknown = [] if order is None or shape.rank is None else [i for i in order if shape[int(i)] is None]
        return order is None or unknown != sorted(unknown)
    return False
