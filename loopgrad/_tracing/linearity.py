"""Tells whether a step's gradient is linear in its cotangent.

A true gradient always is, but a custom one need not be: gradient clipping is the usual example. The
forward-pass gradient and the second derivative of a scan both rest on linearity.
"""

import enum
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._tracing.derivatives import cotangent_slot
from loopgrad._tracing.program import Gradient, Node, Program
from loopgrad._tracing.stateful import BRANCHES, LOOPS
from loopgrad._tracing.step import Step


class Degree(enum.Flag):
    """The kinds of term in a value, as a function of the cotangent."""

    ZERO = 0
    CONSTANT = 1
    LINEAR = 2
    OTHER = 4


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_MEASURES = frozenset({"Shape", "ShapeN", "Size", "Rank", "TensorListLength", "TensorListElementShape"})
_ZEROS = frozenset({"ZerosLike", "EmptyTensorList", "TensorListReserve", "OptionalNone", "FakeParam"})
# Each result is a sum of entries of the inexact inputs. StopGradient is not here, since a derivative with
# respect to the cotangent would miss its term.
_ADDITIVE = _names("""
    Add AddV2 AddN Sub Neg Identity Snapshot PreventGradient EnsureShape Cast
    CheckNumerics Reshape Squeeze ExpandDims Transpose ConjugateTranspose Conj Real Imag Complex Sum
    Mean Cumsum Tile BroadcastTo Fill Pad PadV2 MirrorPad MirrorPadGrad Pack Unpack ConcatV2 Split
    SplitV Slice StridedSlice StridedSliceGrad GatherV2 GatherNd ScatterNd TensorScatterAdd
    TensorScatterUpdate UnsortedSegmentSum ReverseV2 Roll Select SelectV2 BiasAdd BiasAddGrad
    AvgPoolGrad MatrixDiagV3 MatrixDiagPartV3 MatrixSetDiagV3 MatrixBandPart FFT IFFT FFT2D IFFT2D RFFT
    IRFFT OptionalFromValue OptionalGetValue XlaDynamicUpdateSlice
""")
# Linear in any one input, while the others are constant.
_PRODUCTS = _names("""
    Mul MulNoNan MatMul BatchMatMulV2 BatchMatMulV3 Einsum Conv2D Conv2DBackpropInput
    Conv2DBackpropFilter Conv3DBackpropInputV2 Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropInput
    DepthwiseConv2dNativeBackpropFilter
""")
# Linear in the input at this position alone.
_LINEAR_IN = {
    **dict.fromkeys(("RealDiv", "Div", "DivNoNan", "Xdivy", "FusedBatchNormGradV3"), 0),
    **dict.fromkeys((f"{name}Grad" for name in ("Relu", "Relu6", "LeakyRelu", "Elu", "Selu", "Softplus")), 0),
    **dict.fromkeys((f"{name}Grad" for name in ("Tanh", "Sigmoid", "Sqrt", "Rsqrt", "Reciprocal")), 1),
    "MaxPoolGrad": 2,
}


def is_linear(step: Step, pulled: Step) -> bool:
    """Whether `pulled`, the vector-Jacobian product of `step`, is sure to be linear in its cotangents."""
    if not step.program.has(Gradient.CUSTOM):
        return True
    cotangents = {cotangent_slot(step, slot) for slot in step.outputs}
    degrees = [Degree.LINEAR if slot in cotangents else Degree.CONSTANT for slot in pulled.specs]
    results = zip(pulled.outputs, _degrees(pulled.program, degrees))
    return all(degree in Degree.LINEAR for slot, degree in results if not slot.endswith("@"))


def _degrees(program: Program, inputs: Sequence[Degree]) -> list[Degree]:
    degrees = {"": Degree.ZERO, **dict(zip(program.inputs, inputs))}
    for node in program.nodes:
        found = [degrees[name] for name in node.inputs]
        if node.bodies:
            results = _nested(node, found)
        elif node.type in ("IdentityN", "XlaOptimizationBarrier"):
            results = found
        else:
            results = [_degree(node, found, program)] * len(node.outputs)
        degrees |= {name: degree for name, degree in zip(node.outputs, results) if name}
    return [degrees[name] for name in program.outputs]


def _moves(degree: Degree) -> bool:
    return degree not in Degree.CONSTANT


def _union(degrees: Sequence[Degree]) -> Degree:
    union = Degree.ZERO
    for degree in degrees:
        union |= degree
    return union


def _nested(node: Node, inputs: list[Degree]) -> list[Degree]:
    if node.type in LOOPS:
        while (grown := [a | b for a, b in zip(inputs, _degrees(node.bodies[1], inputs))]) != inputs:
            inputs = grown
        selector, results = _degrees(node.bodies[0], inputs)[0], inputs
    else:
        selector, inputs = (inputs[0], inputs[1:]) if node.type in BRANCHES else (Degree.ZERO, inputs)
        results = [_union(found) for found in zip(*(_degrees(body, inputs) for body in node.bodies))]
    return [Degree.OTHER] * len(node.outputs) if _moves(selector) else results


def _degree(node: Node, inputs: list[Degree], program: Program) -> Degree:
    if node.type in _ZEROS or (node.type == "Const" and _is_zero(node)):
        return Degree.ZERO
    if node.type in _MEASURES:
        return Degree.CONSTANT
    dtypes = [program.value_specs[name].dtype for name in node.inputs]
    exact = [dtype.is_integer or dtype.is_bool for dtype in dtypes]
    moving = [position for position, degree in enumerate(inputs) if _moves(degree)]
    if any(exact[position] for position in moving):
        return Degree.OTHER
    if (node.type in _ADDITIVE or node.type.startswith("TensorList")) and not all(exact):
        return _union([degree for degree, is_exact in zip(inputs, exact) if not is_exact])
    if not moving:
        return Degree.CONSTANT
    if len(moving) == 1 and (node.type in _PRODUCTS or _LINEAR_IN.get(node.type) == moving[0]):
        return inputs[moving[0]]
    return Degree.OTHER


def _is_zero(node: Node) -> bool:
    dtype = node.specs[0].dtype
    return (dtype.is_floating or dtype.is_complex) and not tf.make_ndarray(node.attrs["value"].tensor).any()
