"""What is known about each op. One that is missing gets the careful answer: not compiled, not rewritten, not
linear, and refused if it is stateful.

A test compares every op that may be compiled, in every dtype, with TensorFlow's own CPU kernel.
"""

import enum
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf


class Kind(enum.Enum):
    """What becomes of an op when a step runs again in the backward pass."""

    PURE = "runs again as it is"
    NESTED = "holds other ops"
    READ = "reads a variable's value"
    WRITE = "changes a variable's value"
    DRAW = "draws again from the same seed"
    STORED = "runs once, and its results are kept"
    KEPT = "runs once, and its result is a row of a stack"
    ONCE = "runs once, and has no result to keep"
    REFUSED = "cannot be replayed"


# Traits, which `|` combines.
CALL = frozenset({"calls a function"})
BRANCH = frozenset({"runs one of several functions"})
LOOP = frozenset({"runs a condition and a body"})
ELEMENTWISE = frozenset({"makes each entry from that entry of the broadcast inputs alone"})
REDUCES = frozenset({"reduces the axes that its second input names"})
EXTREME = frozenset({"takes maxima or minima, which its gradient compares with its input"})
RESHAPES = frozenset({"changes only the shape"})
ALIASES = frozenset({"returns its first input's buffer"})
MEASURES = frozenset({"looks only at a shape or a length"})
ZERO = frozenset({"gives zeros, or an empty container"})
ADDITIVE = frozenset({"gives sums of entries of its inexact inputs, and passes a gradient to them"})
MULTILINEAR = frozenset({"is linear in any one input, while the others are constant"})
PRODUCT = frozenset({"is a matrix product or a convolution"})
INDEXES = frozenset({"reads the part of its first input that its second names"})
INCREMENTS = frozenset({"adds to a variable, so that the order of such writes does not matter"})
WRITES_LIST = frozenset({"returns the list that is its first input, changed and unread"})
PASSES_THROUGH = frozenset({"returns its first input, which is all that is left of it on a second run"})
FACTORISES = frozenset({"factorises a matrix, or solves with one"})
RANDOM = frozenset({"draws random numbers"})


@dataclass(frozen=True)
class Facts:
    # The dtypes in which XLA, with loopgrad's checks and repairs, means what TensorFlow's kernel does.
    dtypes: frozenset[tf.DType] | None
    traits: frozenset[str] = frozenset()
    kind: Kind | None = None
    # The dtypes of inputs in which a change by rounding can make the result or the gradient jump.
    jumps: frozenset[tf.DType] = frozenset()
    # The one input in which it is linear, if no trait says more.
    linear_in: int | None = None
    # Which axes can be computed in slices, in the notation of `_AXES`.
    axes: str | None = None


# loopgrad's own ops. RECALL stands for a stored op on a second run, and reads the first run's results back.
RECALL = "Recall"
# Passes write these. The first four hold other ops: a loop over slices, a run of ops to compile, a draw to
# compile by itself, and the call of a kernel that has been lowered already.
SPLIT, PIECE, ISOLATED, KERNEL = "Slices", "Piece", "Isolated", "Kernel"
# XLA fuses nothing across a barrier, and merges no arithmetic across a fence.
BARRIER, FENCE = "FusionBarrier", "Fence"
# The first gives a draw's seed, and the second notes that a print would have run.
SEED, PRINTED = "Seed", "Printed"
# An op that gives the count at which a seeded draw starts, and the op that draws from there.
POSITION, DRAW_AT = "Position", "DrawAt"
# A tensor that `keep` was given, and what reads it from its stack on a second run.
KEEP, KEPT = "Keep", "Kept"
# An op whose entries depend on their positions, in a form that is told where its slice lies.
WINDOW = "Window"
# Stands for offloaded checkpoints, which last as long as its memory. So it must be handed on, never copied.
TOKEN = tf.TensorSpec([1], tf.int32)

# ANY is for an op that only hands on or measures whatever it is given.
ANY, NONE = None, frozenset[tf.DType]()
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

_TABLE = {
    # Functions, control flow and shapes
    "Assert": Facts(ANY, kind=Kind.ONCE),
    "BroadcastArgs BroadcastGradientArgs ConcatOffset": Facts(frozenset({tf.int32})),
    "Case If StatelessCase StatelessIf": Facts(ANY, BRANCH, kind=Kind.NESTED),
    "Const IdentityN NoOp OptionalHasValue": Facts(ANY),
    "DisableCopyOnRead VarIsInitializedOp": Facts(ANY, kind=Kind.READ),
    "FakeParam OptionalNone": Facts(ANY, ZERO),
    "Identity": Facts(ANY, ELEMENTWISE | ALIASES | ADDITIVE),
    "OptionalFromValue OptionalGetValue": Facts(ANY, ADDITIVE),
    "PartitionedCall StatefulPartitionedCall": Facts(ANY, CALL, kind=Kind.NESTED),
    "PreventGradient": Facts(ANY, ALIASES | ADDITIVE),
    "Rank Shape ShapeN Size": Facts(ANY, MEASURES),
    "StatelessWhile While": Facts(ANY, LOOP, kind=Kind.NESTED),
    "StopGradient": Facts(ANY, ELEMENTWISE | ALIASES),
    "VariableShape": Facts(ANY, MEASURES, kind=Kind.READ),
    # Moving entries
    "BatchToSpaceND SpaceToBatchND": Facts(REAL | INDEX),
    "Bitcast": Facts(ORDERED, jumps=REAL),
    "BroadcastTo ConcatV2 Fill Pack Pad PadV2 ReverseV2 Roll Select Snapshot Split": Facts(PLAIN, ADDITIVE),
    "SplitV Tile Transpose Unpack": Facts(PLAIN, ADDITIVE),
    "Cast": Facts(PLAIN | {tf.int16, tf.int8, tf.uint16}, ELEMENTWISE | ADDITIVE),
    "ConjugateTranspose": Facts(COMPLEX, ADDITIVE),
    "DepthToSpace OneHot ReverseSequence SpaceToDepth": Facts(INEXACT | INDEX | BOOL),
    "DynamicStitch": Facts(INEXACT | INDEX),
    "EnsureShape": Facts(PLAIN, ALIASES | ADDITIVE),
    "ExpandDims Reshape Squeeze": Facts(PLAIN, RESHAPES | ALIASES | ADDITIVE),
    "GatherNd GatherV2 Slice StridedSlice": Facts(PLAIN, ADDITIVE | INDEXES),
    "InvertPermutation ListDiff": Facts(INDEX),
    "MatrixBandPart MatrixDiagPartV3 MatrixDiagV3 MatrixSetDiagV3": Facts(INEXACT | INDEX | BOOL, ADDITIVE),
    "MirrorPad": Facts(INEXACT | INDEX | BOOL, ADDITIVE),
    "OnesLike": Facts(PLAIN, ELEMENTWISE),
    "TensorStridedSliceUpdate": Facts(PLAIN),
    "Range": Facts(FULL | INDEX),
    "SelectV2": Facts(PLAIN, ELEMENTWISE | ADDITIVE),
    "StridedSliceGrad": Facts(INEXACT, ADDITIVE),
    "ZerosLike": Facts(PLAIN | LIST, ELEMENTWISE | ZERO),
    "XlaDynamicUpdateSlice": Facts(NONE, ADDITIVE),
    # Arithmetic
    "Abs": Facts(REAL | INDEX, ELEMENTWISE, jumps=REAL),
    "Add Neg": Facts(INEXACT | INDEX, ELEMENTWISE | ADDITIVE),
    "AddN": Facts(NUMBER | LIST, ELEMENTWISE | ADDITIVE),
    "AddV2 Sub": Facts(NUMBER, ELEMENTWISE | ADDITIVE),
    "All Any": Facts(BOOL, REDUCES),
    "Angle": Facts(COMPLEX, jumps=COMPLEX),
    "Atan2 Ceil Floor IsFinite IsInf IsNan Round Xlog1py Xlogy": Facts(REAL, ELEMENTWISE, jumps=REAL),
    "BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift": Facts(INTEGER),
    "Complex": Facts(FULL, ELEMENTWISE | ADDITIVE),
    "ComplexAbs": Facts(COMPLEX, ELEMENTWISE, jumps=COMPLEX),
    "Conj Imag Real": Facts(COMPLEX, ELEMENTWISE | ADDITIVE),
    "Div": Facts(NUMBER, ELEMENTWISE, linear_in=0),
    "DivNoNan Xdivy": Facts(INEXACT, ELEMENTWISE, jumps=INEXACT, linear_in=0),
    "Equal NotEqual": Facts(PLAIN, ELEMENTWISE, jumps=INEXACT),
    # For floats XLA multiplies by a constant's reciprocal, so that 49.0 // 49 is 0.
    "FloorDiv": Facts(INTEGER, ELEMENTWISE),
    "FloorMod Greater GreaterEqual Less LessEqual Maximum Minimum": Facts(ORDERED, ELEMENTWISE, jumps=REAL),
    "Inv Reciprocal": Facts(INEXACT, ELEMENTWISE),
    "LogicalAnd LogicalNot LogicalOr": Facts(BOOL, ELEMENTWISE),
    "Mod TruncateMod": Facts(FULL | INDEX, jumps=REAL),
    "Mul": Facts(NUMBER, ELEMENTWISE | MULTILINEAR),
    "MulNoNan": Facts(INEXACT, ELEMENTWISE | MULTILINEAR, jumps=INEXACT),
    "Pow": Facts(REAL | INDEX, ELEMENTWISE),
    "RealDiv": Facts(INEXACT, ELEMENTWISE, linear_in=0),
    "ReciprocalGrad": Facts(INEXACT, ELEMENTWISE, linear_in=1),
    "Rint": Facts(FULL, ELEMENTWISE, jumps=REAL),
    "Sign": Facts(INEXACT | INDEX, ELEMENTWISE, jumps=INEXACT),
    "Square": Facts(NUMBER, ELEMENTWISE),
    "SquaredDifference": Facts(INEXACT | INDEX, ELEMENTWISE),
    "TruncateDiv": Facts(INDEX),
    # Elementary functions and activations
    "Acos Acosh Digamma Lgamma": Facts(FULL, ELEMENTWISE),
    "Asin Asinh Atan Atanh Erf Erfc Expm1 Log Log1p Rsqrt Sigmoid": Facts(REAL, ELEMENTWISE),
    "Softplus Softsign SoftsignGrad Tan": Facts(REAL, ELEMENTWISE),
    "BesselI0e BesselI1e": Facts(FULL),
    "Elu LeakyRelu Selu": Facts(REAL, ELEMENTWISE, jumps=REAL),
    "EluGrad LeakyReluGrad SeluGrad": Facts(REAL, ELEMENTWISE, jumps=REAL, linear_in=0),
    "Cos Cosh Exp Sin Sinh Tanh": Facts(INEXACT, ELEMENTWISE),
    "LogSoftmax Softmax SoftmaxCrossEntropyWithLogits SparseSoftmaxCrossEntropyWithLogits": Facts(REAL),
    "Relu Relu6": Facts(REAL | INDEX, ELEMENTWISE, jumps=REAL),
    "Relu6Grad ReluGrad": Facts(REAL | INDEX, ELEMENTWISE, jumps=REAL, linear_in=0),
    "RsqrtGrad SigmoidGrad": Facts(REAL, ELEMENTWISE, linear_in=1),
    "SoftplusGrad": Facts(REAL, ELEMENTWISE, linear_in=0),
    "Sqrt": Facts(INEXACT, ELEMENTWISE, jumps=COMPLEX),
    "SqrtGrad TanhGrad": Facts(INEXACT, ELEMENTWISE, linear_in=1),
    # Reductions
    "ArgMax ArgMin": Facts(REAL | INDEX | BOOL, jumps=REAL),
    "Cumprod": Facts(REAL | INDEX),
    "Cumsum": Facts(REAL | INDEX, ADDITIVE),
    "L2Loss": Facts(REAL),
    "LowerBound UpperBound": Facts(FULL | INDEX, jumps=REAL),
    "Max Min": Facts(ORDERED, REDUCES | EXTREME, jumps=REAL),
    "Mean": Facts(INEXACT, REDUCES | ADDITIVE),
    "Prod": Facts(NUMBER, REDUCES),
    "Sum": Facts(NUMBER, REDUCES | ADDITIVE),
    "TopKV2": Facts(INDEX),
    # Products, pools and transforms
    "AvgPool Cross": Facts(REAL),
    "AvgPool3D AvgPool3DGrad": Facts(frozenset({tf.float32})),
    "AvgPoolGrad": Facts(REAL, ADDITIVE),
    "BatchMatMul": Facts(INEXACT | INDEX),
    "BatchMatMulV2 Einsum MatMul": Facts(INEXACT | INDEX, MULTILINEAR | PRODUCT),
    "BatchMatMulV3": Facts(FULL | COMPLEX | INDEX, MULTILINEAR | PRODUCT),
    "BiasAdd BiasAddGrad": Facts(INEXACT | INDEX, ADDITIVE),
    "Conv2D": Facts(HALF | {tf.float32}, MULTILINEAR | PRODUCT),
    "Conv2DBackpropFilter Conv2DBackpropInput": Facts(HALF | {tf.float32}, MULTILINEAR),
    "FFT FFT2D IFFT IFFT2D IRFFT RFFT": Facts(COMPLEX, ADDITIVE),
    "FFT3D IFFT3D IRFFT2D IRFFT3D RFFT2D RFFT3D": Facts(COMPLEX),
    "FusedBatchNormGradV3": Facts(HALF | {tf.float32}, linear_in=0),
    "FusedBatchNormV3": Facts(HALF | {tf.float32}),
    "MaxPool MaxPoolGradGrad": Facts(REAL, jumps=REAL),
    "MaxPoolGrad": Facts(REAL, jumps=REAL, linear_in=2),
    "MirrorPadGrad": Facts(INEXACT, ADDITIVE),
    "Conv3D": Facts(NONE, PRODUCT),
    "Conv3DBackpropFilterV2 Conv3DBackpropInputV2": Facts(NONE, MULTILINEAR),
    "DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput": Facts(NONE, MULTILINEAR),
    "Cholesky": Facts(FULL, FACTORISES),
    "Eig LogMatrixDeterminant Lu MatrixDeterminant MatrixInverse": Facts(NONE, FACTORISES),
    "MatrixSolve TridiagonalSolve": Facts(NONE, FACTORISES, linear_in=1),
    "MatrixTriangularSolve": Facts(FULL, FACTORISES, linear_in=1),
    "MatrixSquareRoot Qr SelfAdjointEigV2 Svd": Facts(NONE, FACTORISES),
    # Scatters
    "ScatterNd TensorScatterAdd UnsortedSegmentSum": Facts(INEXACT | INDEX, ADDITIVE),
    "TensorScatterMax TensorScatterMin": Facts(REAL | INDEX, jumps=REAL),
    "TensorScatterSub UnsortedSegmentProd": Facts(INEXACT | INDEX),
    "TensorScatterUpdate": Facts(INEXACT | INDEX | BOOL, ADDITIVE),
    "UnsortedSegmentMax UnsortedSegmentMin": Facts(INDEX, EXTREME),
    "SegmentMax SegmentMin": Facts(NONE, EXTREME),
    # Variables
    "AssignAddVariableOp AssignSubVariableOp": Facts(NUMBER, INCREMENTS, kind=Kind.WRITE),
    "AssignVariableOp": Facts(PLAIN, kind=Kind.WRITE),
    "ReadVariableOp": Facts(PLAIN, kind=Kind.READ),
    "ResourceGather ResourceGatherNd": Facts(PLAIN, INDEXES, kind=Kind.READ),
    "ResourceScatterAdd ResourceScatterNdAdd": Facts(INEXACT | INDEX, INCREMENTS, kind=Kind.WRITE),
    "ResourceScatterNdSub ResourceScatterSub": Facts(INEXACT | INDEX, INCREMENTS, kind=Kind.WRITE),
    "ResourceScatterDiv ResourceScatterMul": Facts(REAL | INDEX, kind=Kind.WRITE),
    "ResourceScatterMax ResourceScatterMin": Facts(REAL | INDEX, kind=Kind.WRITE, jumps=REAL),
    "ResourceScatterNdMax ResourceScatterNdMin": Facts(REAL | INDEX, kind=Kind.WRITE, jumps=REAL),
    "ResourceScatterNdUpdate ResourceScatterUpdate": Facts(INEXACT | INDEX | BOOL, kind=Kind.WRITE),
    "ResourceStridedSliceAssign": Facts(INEXACT | INDEX | BOOL, kind=Kind.WRITE),
    "RngReadAndSkip RngSkip": Facts(ANY, kind=Kind.WRITE),
    # Lists
    "EmptyTensorList": Facts(PLAIN | LIST, ZERO),
    "TensorListConcat TensorListConcatLists TensorListConcatV2": Facts(NONE, ADDITIVE),
    "TensorListPushBackBatch TensorListScatter TensorListScatterV2 TensorListSplit": Facts(NONE, ADDITIVE),
    "TensorListElementShape TensorListLength": Facts(ANY, MEASURES),
    "TensorListFromTensor TensorListGather TensorListGetItem TensorListStack": Facts(PLAIN, ADDITIVE),
    "TensorListPopBack": Facts(PLAIN | LIST, ADDITIVE),
    "TensorListPushBack": Facts(PLAIN | LIST, ADDITIVE | WRITES_LIST),
    "TensorListReserve": Facts(PLAIN, ZERO),
    "TensorListResize TensorListScatterIntoExistingList": Facts(NONE, ADDITIVE | WRITES_LIST),
    "TensorListSetItem": Facts(PLAIN, ADDITIVE | WRITES_LIST),
    # Random numbers
    "Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoisson": Facts(NONE, RANDOM, kind=Kind.DRAW),
    "RandomPoissonV2 RandomShuffle SampleDistortedBoundingBox": Facts(NONE, RANDOM, kind=Kind.DRAW),
    "SampleDistortedBoundingBoxV2 TruncatedNormal": Facts(NONE, RANDOM, kind=Kind.DRAW),
    "RandomStandardNormal RandomUniform": Facts(FULL, RANDOM, kind=Kind.DRAW),
    "RandomUniformInt": Facts(INDEX, RANDOM, kind=Kind.DRAW),
    "StatefulRandomBinomial StatefulStandardNormal": Facts(NONE, RANDOM, kind=Kind.WRITE),
    "StatefulStandardNormalV2 StatefulTruncatedNormal StatefulUniform": Facts(NONE, RANDOM, kind=Kind.WRITE),
    "StatefulUniformFullInt StatefulUniformInt": Facts(NONE, RANDOM, kind=Kind.WRITE),
    "StatelessMultinomial StatelessParameterizedTruncatedNormal StatelessRandomBinomial": Facts(NONE, RANDOM),
    "StatelessRandomGammaV2 StatelessRandomGammaV3 StatelessRandomGetKeyCounterAlg": Facts(NONE, RANDOM),
    "StatelessRandomNormal StatelessRandomPoisson StatelessRandomUniform": Facts(NONE, RANDOM),
    "StatelessRandomUniformFullInt StatelessRandomUniformInt": Facts(NONE, RANDOM),
    "StatelessSampleDistortedBoundingBox StatelessShuffle StatelessTruncatedNormal": Facts(NONE, RANDOM),
    "StatelessTruncatedNormalV2": Facts(NONE, RANDOM),
    "StatelessRandomGetAlg": Facts(NONE, RANDOM, kind=Kind.PURE),
    "StatelessRandomGetKeyCounter": Facts(ANY, RANDOM),
    "StatelessRandomNormalV2 StatelessRandomUniformV2": Facts(FULL, RANDOM),
    "StatelessRandomUniformFullIntV2": Facts(INDEX | {tf.uint32, tf.uint64}, RANDOM),
    "StatelessRandomUniformIntV2": Facts(INDEX, RANDOM),
    # Effects
    "AllCandidateSampler FixedUnigramCandidateSampler UniformCandidateSampler": Facts(NONE, kind=Kind.STORED),
    "LearnedUnigramCandidateSampler LogUniformCandidateSampler": Facts(NONE, kind=Kind.STORED),
    "ThreadUnsafeUnigramCandidateSampler NonDeterministicInts PyFunc Timestamp": Facts(
        NONE, kind=Kind.STORED
    ),
    # Random, although the registry calls them stateless.
    "FractionalAvgPool FractionalMaxPool": Facts(NONE, kind=Kind.STORED),
    # A table may change between the two passes, and its handle does not tell whether it can.
    "LookupTableExportV2 LookupTableFindV2 LookupTableSizeV2": Facts(NONE, kind=Kind.STORED),
    "CheckNumerics": Facts(NONE, ADDITIVE | PASSES_THROUGH, kind=Kind.ONCE),
    "CheckNumericsV2 DebugIdentityV2 DebugIdentityV3 Print": Facts(NONE, PASSES_THROUGH, kind=Kind.ONCE),
    # Marked stateful only so that the optimizer leaves them alone.
    "DeepCopy DeviceIndex Empty GuaranteeConst": Facts(NONE, kind=Kind.PURE),
    "FlushSummaryWriter LookupTableImportV2 LookupTableInsertV2": Facts(NONE, kind=Kind.ONCE),
    "LookupTableRemoveV2 PrintV2 WriteAudioSummary WriteFile": Facts(NONE, kind=Kind.ONCE),
    "WriteHistogramSummary WriteImageSummary WriteRawProtoSummary": Facts(NONE, kind=Kind.ONCE),
    "WriteScalarSummary WriteSummary": Facts(NONE, kind=Kind.ONCE),
    f"{KEEP} {KEPT}": Facts(PLAIN),
    f"{BARRIER} {FENCE}": Facts(NONE, ELEMENTWISE),
}
# As in einsum, a letter or `...` in a result is mapped, and any other is summed. A term stands for all the
# operands of a list. `_` is an axis that is needed whole, and `*` stands for any number of those. `#` is an
# operand that has an entry for each axis of the result. `!` is one that names axes, and `@` is all the axes
# with those whole. `=` is all the axes with those whole that the op cuts or pads. `axes.py` has a function
# for the ops whose axes depend on other attributes.
_AXES = {
    "BiasAdd": "...c,c->...c",
    "BiasAddGrad": "...c->c",
    "BroadcastTo": "...,#->...",
    "ConcatV2 Cumprod Cumsum ReverseV2": "@,!->@",
    "AvgPool AvgPool3D MaxPool MaxPoolGrad MaxPoolGradGrad Select": "b*->b*",
    "AvgPool3DGrad AvgPoolGrad": "#,b*->b*",
    "Conv2D Conv3D DepthwiseConv2dNative": "b*,*->b*",
    "Conv2DBackpropFilter Conv3DBackpropFilterV2 DepthwiseConv2dNativeBackpropFilter": "b*,*,b*->*",
    "Conv2DBackpropInput Conv3DBackpropInputV2 DepthwiseConv2dNativeBackpropInput": "#,*,b*->b*",
    "Fill": "#,*->...",
    "L2Loss": "...->",
    "LogSoftmax Softmax": "..._->..._",
    "MirrorPad MirrorPadGrad Pad": "=,*->=",
    "PadV2": "=,*,*->=",
    "Angle ApproximateEqual BesselI0 BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1": "...->...",
    "BesselK0 BesselK0e BesselK1 BesselK1e BitwiseAnd BitwiseOr BitwiseXor ClipByValue Erfinv": "...->...",
    "Igamma Igammac Invert LeftShift Mod Ndtri Polygamma PreventGradient RightShift Snapshot": "...->...",
    "FFT IFFT": "..._->..._",
    "Cholesky FFT2D IFFT2D MatrixInverse MatrixSolve MatrixTriangularSolve": "...__->...__",
    "Roll SplitV": "@,*,!->@",
    "Slice": "=,*,#->=",
    "SoftmaxCrossEntropyWithLogits": "b_,b_->b,b_",
    "SparseSoftmaxCrossEntropyWithLogits": "b_,b->b,b_",
    "Split": "!,@->@",
    "TopKV2": "..._,*->..._",
    "InTopKV2": "a_,a,*->a",
}
FACTS = {name: facts for names, facts in _TABLE.items() for name in names.split()}
for _name, _axes in ((name, axes) for names, axes in _AXES.items() for name in names.split()):
    FACTS[_name] = replace(FACTS.get(_name, Facts(NONE)), axes=_axes)
# The reductions whose result can be combined from those of slices, each with the op that combines two.
MONOIDS = {"Sum": "AddV2", "Max": "Maximum", "Min": "Minimum", "All": "LogicalAnd", "Any": "LogicalOr"}
# A mean is a sum that is divided at the end.
MONOIDS["Mean"] = MONOIDS["Sum"]
# The length of their results depends on the data.
COUNTING = {"DynamicPartition", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "Where"}
# They measure a plain tensor.
SHAPES = {"Rank", "Shape", "ShapeN", "Size"}
# How the types of convolutions and of their gradients start.
CONVOLUTIONS = "Conv2D", "Conv3D", "DepthwiseConv"
# For `Program.source`: the ops that hand on a value as it is, and those that hand on its buffer.
COPIES = frozenset({"Identity", "IdentityN", "StopGradient"})
VIEWS = COPIES.union(name for name, facts in FACTS.items() if facts.traits & ALIASES)
_UNKNOWN = Facts(NONE)


def facts_of(op_type: str) -> Facts:
    return FACTS.get(op_type, _UNKNOWN)


def has(op: Any, traits: frozenset[str]) -> bool:
    """Whether a node or a `tf.Operation` has any of these traits."""
    return bool(facts_of(op.type).traits & traits)


def kind_of(op_type: str, is_stateful: bool) -> Kind:
    return facts_of(op_type).kind or (Kind.REFUSED if is_stateful else Kind.PURE)
