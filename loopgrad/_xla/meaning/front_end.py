"""Foresees whether XLA's front end will take a program. Trying it takes about a millisecond for each op."""

import tensorflow as tf

from loopgrad._base.tensors import are_known
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._transforms import inlining

_ON_ANY_INTEGERS = {"LowerBound", "Pack", "ReadVariableOp", "StatelessRandomGetKeyCounter", "UpperBound"}
_ON_INTEGER_DATA = {"BroadcastTo", "OneHot", "StridedSlice", "Tile", "Transpose"}
# Only their last operand has to be a constant.
_ON_INDICES = {"GatherV2", "ScatterNd", "UnsortedSegmentSum"}
# XLA takes these ops whatever their attributes are, as it does those with the traits.
_COMMON_TRAITS = ops.ELEMENTWISE | ops.REDUCES | ops.RESHAPES | ops.ALIASES
_COMMON = {
    *(*_ON_INDICES, *_ON_INTEGER_DATA, *ops.SHAPES),
    *(
        "Assert",
        "BatchMatMulV2",
        "BiasAdd",
        "BiasAddGrad",
        "BroadcastGradientArgs",
        "Cholesky",
        "ConcatOffset",
    ),
    *("ConcatV2", "Const", "Fill", "InvertPermutation", "LogSoftmax", "MatMul", "MatrixBandPart"),
    *("MatrixDiagPartV3", "MatrixDiagV3", "MatrixSetDiagV3", "MatrixTriangularSolve", "NoOp", "Pack", "Pad"),
    *("Range", "ReadVariableOp", "ReverseV2", "Roll", "Slice", "Snapshot", "Softmax", "Split", "SplitV"),
    *("StridedSliceGrad", "Unpack"),
}


def needs_trial(program: Program) -> bool:
    """Tell whether XLA may reject a program that has no obstacle, or may pad one of its tensors."""
    program = inlining.flattened(program)
    static = static_values(program)

    def is_taken(node: Node) -> bool:
        if node.type not in _COMMON and not ops.has(node, _COMMON_TRAITS):
            return False
        if any(spec.dtype not in ops.PLAIN and spec.dtype != tf.resource for spec in node.specs):
            return False
        names = [name for name in (*node.inputs, *node.outputs) if name and name not in static]
        specs = [spec for spec in program.specs_of(names) if spec.dtype != tf.resource]
        return sizes.is_countable(specs) and static.issuperset(shape_operands(node, program))

    return not all(map(is_taken, program.nodes))


def static_values(program: Program) -> set[str]:
    """Find the values that follow from constants and known shapes."""
    found = set[str]()
    for node in (node for node in program.nodes if node.kind is Kind.PURE and node.type != ops.KEPT):
        is_measured = ops.has(node, ops.MEASURES) and are_known(program.specs_of(node.inputs))
        found.update(node.outputs if is_measured or found.issuperset(node.inputs) else ())
    return found


def shape_operands(node: Node, program: Program) -> list[str]:
    """List what may be axes, shapes, bounds or paddings. XLA needs their values while it compiles."""
    if ops.has(node, ops.ELEMENTWISE) or node.type in _ON_ANY_INTEGERS:
        return []
    if node.type == "Range":
        return list(node.inputs)
    has_data = ops.has(node, ops.RESHAPES | ops.REDUCES) or node.type in _ON_INTEGER_DATA
    names = node.inputs[-1 if node.type in _ON_INDICES else has_data :]
    return [name for name in names if name and program.value_specs[name].dtype in ops.INDEX]
