"""What is known about each op. One that is missing here gets the careful answer.

tests/test_compiled_ops.py compares every entry, in every dtype, with TensorFlow's own CPU kernel.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from loopgrad._lowering import limits
from loopgrad._tracing.program import Node, Program

HALF = frozenset({tf.float16, tf.bfloat16})
FULL = frozenset({tf.float32, tf.float64})
REAL = HALF | FULL
COMPLEX = frozenset({tf.complex64, tf.complex128})
INEXACT = REAL | COMPLEX
INDEX = frozenset({tf.int32, tf.int64})
INTEGER = INDEX | {tf.uint8, tf.uint32, tf.uint64}
ORDERED = REAL | INTEGER
NUMBER = INEXACT | INTEGER
BOOL = frozenset({tf.bool})
PLAIN = NUMBER | BOOL
LIST = frozenset({tf.variant})


@dataclasses.dataclass(frozen=True)
class Facts:
    """What is known about one type of op."""

    # The dtypes in which XLA, with loopgrad's checks and repairs, means what TensorFlow's kernel does.
    # None if the op only hands on or measures whatever it is given.
    dtypes: frozenset[tf.DType] | None
    # Names the uses of the op that XLA gets wrong even so.
    limit: Callable[[Node, Program], str | None] | None = None
    # The dtypes of inputs in which a change by rounding can make the result or the gradient jump.
    jumps: frozenset[tf.DType] = frozenset()
    draws: bool = False


def _each(names: str, facts: Facts) -> dict[str, Facts]:
    return dict.fromkeys(names.split(), facts)


_STRUCTURE = {
    **_each("PartitionedCall StatefulPartitionedCall If StatelessIf Case StatelessCase", Facts(None)),
    **_each("While StatelessWhile Const Identity IdentityN NoOp StopGradient PreventGradient", Facts(None)),
    **_each("OptionalFromValue OptionalGetValue OptionalHasValue OptionalNone FakeParam", Facts(None)),
    **_each("Shape ShapeN Size Rank VariableShape VarIsInitializedOp DisableCopyOnRead", Facts(None)),
    **_each("BroadcastArgs BroadcastGradientArgs ConcatOffset", Facts(frozenset({tf.int32}))),
    "Assert": Facts(None, limits.foreign_assertion),
}

_MOVES = {
    **_each(
        """
        BroadcastTo ConcatV2 EnsureShape ExpandDims Fill GatherNd GatherV2 OnesLike Pack Pad PadV2
        Reshape ReverseV2 Roll Select SelectV2 Slice Snapshot Split SplitV Squeeze
        StridedSlice TensorStridedSliceUpdate Tile Transpose Unpack
        """,
        Facts(PLAIN),
    ),
    **_each(
        """
        DepthToSpace MatrixBandPart MatrixDiagPartV3
        MatrixDiagV3 MatrixSetDiagV3 MirrorPad OneHot SpaceToDepth ReverseSequence
        """,
        Facts(INEXACT | INDEX | BOOL),
    ),
    "StridedSliceGrad": Facts(INEXACT),
    **_each("BatchToSpaceND SpaceToBatchND", Facts(REAL | INDEX)),
    "ConjugateTranspose": Facts(COMPLEX),
    "DynamicStitch": Facts(INEXACT | INDEX),
    **_each("InvertPermutation ListDiff", Facts(INDEX)),
    "ZerosLike": Facts(PLAIN | LIST),
    "Range": Facts(FULL | INDEX),
    "Cast": Facts(PLAIN | {tf.int8, tf.int16, tf.uint16}, limits.cast),
    "Bitcast": Facts(ORDERED, jumps=REAL),
}

_ARITHMETIC = {
    **_each("AddV2 Sub Mul Square", Facts(NUMBER)),
    "Add": Facts(INEXACT | INDEX),
    "AddN": Facts(NUMBER | LIST),
    "Neg": Facts(INEXACT | INDEX),
    "SquaredDifference": Facts(INEXACT | INDEX),
    **_each("RealDiv Reciprocal Inv ReciprocalGrad", Facts(INEXACT)),
    "Div": Facts(NUMBER),
    # XLA multiplies by a constant's reciprocal, so that 49.0 // 49 is 0.
    "FloorDiv": Facts(INTEGER),
    "TruncateDiv": Facts(INDEX),
    "FloorMod": Facts(ORDERED, jumps=REAL),
    **_each("Mod TruncateMod", Facts(FULL | INDEX, jumps=REAL)),
    "Pow": Facts(REAL | INDEX),
    **_each("DivNoNan MulNoNan Xdivy", Facts(INEXACT, jumps=INEXACT)),
    **_each("Xlogy Xlog1py", Facts(REAL, jumps=REAL)),
    "Abs": Facts(REAL | INDEX, jumps=REAL),
    "Sign": Facts(INEXACT | INDEX, jumps=INEXACT),
    **_each("Maximum Minimum", Facts(ORDERED, jumps=REAL)),
    **_each("Ceil Floor Round IsFinite IsInf IsNan Atan2", Facts(REAL, jumps=REAL)),
    "Rint": Facts(FULL, jumps=REAL),
    **_each("Equal NotEqual", Facts(PLAIN, jumps=INEXACT)),
    **_each("Greater GreaterEqual Less LessEqual", Facts(ORDERED, jumps=REAL)),
    **_each("LogicalAnd LogicalNot LogicalOr All Any", Facts(BOOL)),
    **_each("BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift", Facts(INTEGER)),
    "Complex": Facts(FULL),
    **_each("Conj Imag Real", Facts(COMPLEX)),
    **_each("Angle ComplexAbs", Facts(COMPLEX, jumps=COMPLEX)),
}

_FUNCTIONS = {
    **_each("Exp Tanh TanhGrad SqrtGrad", Facts(INEXACT)),
    "Sqrt": Facts(INEXACT, jumps=COMPLEX),
    **_each("Cos Cosh Expm1 Log Log1p Rsqrt RsqrtGrad Sigmoid SigmoidGrad Sin Sinh Tan", Facts(REAL)),
    **_each("Asin Asinh Atan Atanh Erf Erfc", Facts(REAL)),
    **_each("Acos Acosh BesselI0e BesselI1e Digamma Lgamma", Facts(FULL)),
    **_each("Softplus SoftplusGrad Softsign SoftsignGrad Softmax LogSoftmax", Facts(REAL)),
    **_each("SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits", Facts(REAL)),
    **_each("Elu EluGrad Selu SeluGrad LeakyRelu LeakyReluGrad", Facts(REAL, jumps=REAL)),
    **_each("Relu ReluGrad Relu6 Relu6Grad", Facts(REAL | INDEX, jumps=REAL)),
}

_REDUCTIONS = {
    **_each("Sum Prod", Facts(NUMBER)),
    "Mean": Facts(INEXACT, limits.mean_of_nothing),
    **_each("Cumsum Cumprod", Facts(REAL | INDEX)),
    "L2Loss": Facts(REAL),
    **_each("Max Min", Facts(ORDERED, jumps=REAL)),
    **_each("ArgMax ArgMin", Facts(REAL | INDEX | BOOL, jumps=REAL)),
    "TopKV2": Facts(INDEX),
}

_PRODUCTS = {
    **_each("MatMul BatchMatMul BatchMatMulV2 Einsum", Facts(INEXACT | INDEX)),
    "BatchMatMulV3": Facts(FULL | COMPLEX | INDEX),
    **_each("BiasAdd BiasAddGrad", Facts(INEXACT | INDEX)),
    "Cross": Facts(REAL),
    "MirrorPadGrad": Facts(INEXACT),
    **_each("Conv2D Conv2DBackpropFilter Conv2DBackpropInput", Facts(HALF | {tf.float32}, limits.channels)),
    **_each("FusedBatchNormV3 FusedBatchNormGradV3", Facts(HALF | {tf.float32})),
    **_each("AvgPool AvgPoolGrad", Facts(REAL, limits.odd_window)),
    **_each("AvgPool3D AvgPool3DGrad", Facts(frozenset({tf.float32}), limits.odd_window)),
    **_each("MaxPool MaxPoolGrad MaxPoolGradGrad", Facts(REAL, limits.odd_window, jumps=REAL)),
    **_each("FFT FFT2D FFT3D IFFT IFFT2D IFFT3D", Facts(COMPLEX)),
    **_each("RFFT RFFT2D RFFT3D IRFFT IRFFT2D IRFFT3D", Facts(COMPLEX)),
}

_SCATTERS = {
    **_each("ScatterNd TensorScatterAdd TensorScatterSub", Facts(INEXACT | INDEX)),
    **_each("UnsortedSegmentSum UnsortedSegmentProd", Facts(INEXACT | INDEX)),
    "TensorScatterUpdate": Facts(INEXACT | INDEX | BOOL),
    **_each("TensorScatterMax TensorScatterMin", Facts(REAL | INDEX, jumps=REAL)),
    **_each("UnsortedSegmentMax UnsortedSegmentMin", Facts(INDEX)),
}

_VARIABLES = {
    **_each("ReadVariableOp AssignVariableOp ResourceGather ResourceGatherNd", Facts(PLAIN)),
    **_each("AssignAddVariableOp AssignSubVariableOp", Facts(NUMBER)),
    **_each("ResourceScatterUpdate ResourceScatterNdUpdate", Facts(INEXACT | INDEX | BOOL)),
    "ResourceStridedSliceAssign": Facts(INEXACT | INDEX | BOOL),
    **_each("ResourceScatterAdd ResourceScatterSub", Facts(INEXACT | INDEX)),
    **_each("ResourceScatterNdAdd ResourceScatterNdSub", Facts(INEXACT | INDEX)),
    **_each("ResourceScatterMul ResourceScatterDiv", Facts(REAL | INDEX)),
    **_each("ResourceScatterMax ResourceScatterMin", Facts(REAL | INDEX, jumps=REAL)),
    **_each("ResourceScatterNdMax ResourceScatterNdMin", Facts(REAL | INDEX, jumps=REAL)),
    **_each("RngReadAndSkip RngSkip", Facts(None)),
}

_LISTS = {
    **_each("TensorListReserve TensorListFromTensor", Facts(PLAIN)),
    **_each("EmptyTensorList TensorListPushBack TensorListPopBack", Facts(PLAIN | LIST)),
    **_each("TensorListGetItem TensorListSetItem TensorListGather", Facts(PLAIN, limits.growing_list)),
    "TensorListStack": Facts(PLAIN, limits.growing_list),
    "TensorListLength": Facts(None, limits.growing_list),
    "TensorListElementShape": Facts(None),
}

_DRAWS = {
    **_each("RandomUniform RandomStandardNormal", Facts(FULL, draws=True)),
    **_each("StatelessRandomUniformV2 StatelessRandomNormalV2", Facts(FULL, draws=True)),
    **_each("RandomUniformInt StatelessRandomUniformIntV2", Facts(INDEX, draws=True)),
    "StatelessRandomUniformFullIntV2": Facts(INDEX | {tf.uint32, tf.uint64}, draws=True),
    "StatelessRandomGetKeyCounter": Facts(None, draws=True),
}

OPS: dict[str, Facts] = {
    **_STRUCTURE,
    **_MOVES,
    **_ARITHMETIC,
    **_FUNCTIONS,
    **_REDUCTIONS,
    **_PRODUCTS,
    **_SCATTERS,
    **_VARIABLES,
    **_LISTS,
    **_DRAWS,
}
