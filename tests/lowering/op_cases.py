"""For each op that "auto" compiles, functions that use it. Each takes an `Inputs` of run-time tensors."""

import collections

import numpy as np
import tensorflow as tf

raw = tf.raw_ops
CASES = collections.defaultdict(list)


def add(names, *cases):
    """Each case takes the inputs, and the raw op with its inputs as positional arguments."""
    for name in names.split():
        CASES[name] += [lambda v, case=case, name=name: case(v, _positional(name)) for case in cases]


def _positional(name):
    op = getattr(raw, name)
    names = list(op.__signature__.parameters) if hasattr(op, "__signature__") else op.__code__.co_varnames
    return lambda *args, **attrs: op(**dict(zip(names, args)), **attrs)


def constant(value, like):
    return tf.constant(np.array(value).astype(like.dtype.as_numpy_dtype))


def slope(fn, x, cotangent):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = fn(x)
    return tape.gradient(y, x, like(cotangent, y))


def like(source, y):
    return tf.reshape(source[: y.shape.num_elements()], y.shape)


# Elementwise.
add(
    """
    Abs Acos Acosh Asin Asinh Atan Atanh BesselI0e BesselI1e Ceil Conj Cos Cosh Digamma Elu Erf Erfc
    Exp Expm1 Floor Identity Inv Invert IsFinite IsInf IsNan LeakyRelu Lgamma Log Log1p LogicalNot Neg
    OnesLike PreventGradient Rank Reciprocal Relu Relu6 Rint Round Rsqrt Selu Shape Sigmoid Sign Sin Sinh Size
    Snapshot Softplus Softsign Sqrt Square StopGradient Tan Tanh ZerosLike
    """,
    lambda v, op: op(v.x),
)
add(
    """
    Add AddV2 Atan2 BitwiseAnd BitwiseOr BitwiseXor Div DivNoNan EluGrad Equal FloorDiv FloorMod Greater
    GreaterEqual LeakyReluGrad LeftShift Less LessEqual LogicalAnd LogicalOr Maximum Minimum Mod Mul MulNoNan
    NotEqual Pow RealDiv  Relu6Grad ReluGrad RightShift SeluGrad
    SoftplusGrad SoftsignGrad SquaredDifference Sub TruncateDiv TruncateMod Xdivy Xlog1py Xlogy
    """,
    lambda v, op: op(v.x, v.y),
)
add("Angle ComplexAbs Imag Real", lambda v, op: op(v.x, Tout=v.x.dtype.real_dtype))
add("ReciprocalGrad RsqrtGrad SigmoidGrad SqrtGrad TanhGrad", lambda v, op: op(v.tame_x, v.tame_y))
add("Complex", lambda v, op: tf.complex(v.x, v.y))
add("LeakyRelu", lambda v, op: op(v.x, alpha=0.0), lambda v, op: op(v.x, alpha=-2.0))
add("AddN IdentityN ShapeN", lambda v, op: op([v.x, v.y]))
add("Select SelectV2", lambda v, op: op(v.mask, v.x, v.y))
# XLA has other code for some constants.
add("Maximum Minimum Mul", lambda v, op: [op(v.x, constant(0, v.x)), op(constant(1, v.x), v.x)])
add("FloorDiv FloorMod RealDiv", lambda v, op: op(v.x, constant(3, v.x)))
add("Pow", *(lambda v, op, p=p: op(v.x, constant(p, v.x)) for p in (0, 2, 3, 0.5, -0.5, -1)))
add(
    "Mul",
    lambda v, op: op(v.x, tf.cast(v.mask, v.x.dtype)),
    lambda v, op: op(v.m, tf.cast(v.mask[:4], v.x.dtype)),
)
add("Bitcast", lambda v, op: op(v.x, tf.uint8))
for target in (
    tf.bool,
    tf.uint8,
    tf.int32,
    tf.int64,
    tf.uint64,
    tf.float16,
    tf.bfloat16,
    tf.float32,
    tf.float64,
):
    add("Cast", lambda v, op, target=target: op(v.x, target))
add("Cast", lambda v, op: op(v.x, tf.complex64))

# Shapes and moves. `m` and `n` are 6 by 4.
add("Const", lambda v, op: constant([1, 0], v.x))
add("NoOp", lambda v, op: (op(), v.m)[1])
add(
    "BroadcastArgs BroadcastGradientArgs",
    lambda v, op: [tf.reduce_sum(r) for r in tf.nest.flatten(op([3, 1], [2, 1, 4]))],
)
add("ConcatOffset", lambda v, op: op(0, [[2, 3], [4, 3]]))
add("BroadcastTo", lambda v, op: op(v.m, [2, 6, 4]))
add("ConcatV2", lambda v, op: op([v.m, v.n], -1))
add("EnsureShape", lambda v, op: op(v.m, [6, 4]))
add("ExpandDims", lambda v, op: op(v.m, 1))
add("Fill", lambda v, op: op([2, 3], v.scalar))
add("Pack", lambda v, op: op([v.m, v.n], axis=1))
add("Unpack", lambda v, op: op(v.m, 4, axis=1))
add("Pad", lambda v, op: op(v.m, [[1, 0], [2, 1]]))
add("PadV2", lambda v, op: op(v.m, [[1, 0], [2, 1]], v.scalar))
add("MirrorPad MirrorPadGrad", lambda v, op: [op(v.m, [[1, 2], [1, 0]], m) for m in ("REFLECT", "SYMMETRIC")])
add("Reshape", lambda v, op: op(v.m, [-1, 3]))
add("Squeeze", lambda v, op: op(v.m[None]))
add("ReverseV2", lambda v, op: op(v.m, [-1]))
add("ReverseSequence", lambda v, op: op(v.n[:5], v.ids, 1))
add("Roll", lambda v, op: op(v.m, [1, -9, 2], [0, 1, 0]), lambda v, op: op(v.m, v.i, 0))
add("Split", lambda v, op: op(1, v.m, 2))
add("SplitV", lambda v, op: op(v.m, [1, -1], 0, 2))
add("Tile", lambda v, op: op(v.m, [2, 1]))
add("Transpose ConjugateTranspose", lambda v, op: op(v.m, [1, 0]))
add(
    "InvertPermutation",
    lambda v, op: op(tf.cast(v.ids % 5, v.x.dtype)),
    lambda v, op: op(tf.cast(tf.roll(tf.range(4), v.i, 0), v.x.dtype)),
)
add("ListDiff", lambda v, op: tf.reshape(op(constant([3, 0, 1], v.x), constant([0], v.x)).out, [2]))
add("DynamicStitch", lambda v, op: op([[0, 1, 2, 3, 4, 5], [7, 6, 1, 8, 3, 9]], [v.m, v.n]))
add("Range", lambda v, op: op(*(constant(c, v.x) for c in (1, 40, 3.3))))
add("MatrixBandPart", lambda v, op: op(v.m, 1, -1), lambda v, op: op(v.m, v.i, 0))
add("MatrixDiagV3", lambda v, op: tf.linalg.diag(v.m, k=1))
add("MatrixDiagPartV3", lambda v, op: tf.linalg.diag_part(v.m, k=(-1, 1)))
add("MatrixSetDiagV3", lambda v, op: tf.linalg.set_diag(v.m, v.row))
add("SpaceToBatchND", lambda v, op: op(v.image, [2, 2], [[1, 1], [0, 0]]))
add("BatchToSpaceND", lambda v, op: op(v.image, [2, 1], [[1, 1], [0, 0]]))
add("SpaceToDepth", lambda v, op: op(v.image, 2))
add("DepthToSpace", lambda v, op: op(tf.reshape(v.m, [1, 2, 3, 4]), 2))

# Indices. `i` is one, `ids` are five, and `pairs` are five of two.
add("StridedSlice", lambda v, op: v.m[::-2, None, 1:], lambda v, op: v.m[v.i, ::-2])
add("StridedSliceGrad", lambda v, op: op([6, 4], [v.i], [v.i + 1], [1], v.row, shrink_axis_mask=1))
add("StridedSliceGrad", lambda v, op: op([12, 4], [11], [0], [-2], v.m))
add("TensorStridedSliceUpdate", lambda v, op: op(v.m, [4], [2], [-1], v.n[:2]))
add("Slice", lambda v, op: op(v.m, [v.i, 1], [2, 3]), lambda v, op: op(v.m, [1, 1], [-1, 2]))
add("GatherV2", lambda v, op: op(v.m, v.ids, -1), lambda v, op: op(v.m[:5], v.pairs, 1, batch_dims=1))
add("GatherNd", lambda v, op: op(v.m, v.pairs), lambda v, op: op(v.m, v.pairs, bad_indices_policy="IGNORE"))
add("OneHot", lambda v, op: op(v.ids, 4, v.scalar, v.row[1]))
for policy in ({}, {"bad_indices_policy": "IGNORE"}):
    add("ScatterNd", lambda v, op, p=policy: op(v.pairs, v.x[:5], tf.constant([6, 4], tf.int64), **p))
    add(
        "TensorScatterAdd TensorScatterSub TensorScatterUpdate TensorScatterMax TensorScatterMin",
        lambda v, op, p=policy: op(v.m, v.ids[:, None], v.n[:5], **p),
    )
add(
    "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin",
    lambda v, op: op(v.m[:5], v.ids, 6),
)

# Reductions and products.
add(
    "Sum Mean Prod Max Min All Any",
    lambda v, op: [op(v.m, 0), op(v.m, -1, keep_dims=True)],
    lambda v, op: op(v.m[:0], 0),
)
add("Max Min ArgMax ArgMin", lambda v, op: op(tf.reshape(v.x, [4, -1]), 1))
add("ArgMax ArgMin", lambda v, op: [op(v.m, 0), op(v.m, 1, output_type=tf.int32), op(v.row, 0)])
add("Cumsum Cumprod", lambda v, op: [op(v.m, 0), op(v.m, 1, True, True)])
add("L2Loss Softmax LogSoftmax", lambda v, op: op(v.m))
add("TopKV2", lambda v, op: [op(v.m, 2), op(v.m, 4)])
add("SoftmaxCrossEntropyWithLogits", lambda v, op: op(v.m, v.n))
add("SparseSoftmaxCrossEntropyWithLogits", lambda v, op: op(v.m[:5], v.ids))
add(
    "MatMul", lambda v, op: op(v.m, v.n, transpose_b=True), lambda v, op: op(*[tf.reshape(v.x, [24, 24])] * 2)
)
add("BatchMatMul BatchMatMulV2", lambda v, op: op(v.m[None], v.n[None], adj_x=True))
add("BatchMatMulV3", lambda v, op: op(v.m[None], v.n, v.m.dtype, adj_y=True))
add(
    "Einsum", lambda v, op: [op([v.m, v.n], "ab,cb->ca"), op([v.m[:4]], "aa->a"), op([v.m, v.n], "ab,cd->ac")]
)
add("BiasAdd", lambda v, op: op(v.m, v.row))
add("BiasAddGrad", lambda v, op: op(v.m))
add("Cross", lambda v, op: op(v.m[:, :3], v.n[:, :3]))
add("LowerBound UpperBound", lambda v, op: [op(v.m, v.n), op(v.x[None, :77], v.y[None], tf.int64)])


def definite(v):
    """Matrices that are far from singular, unless an entry is large. The last ones are seldom definite."""
    entries = tf.reshape(v.tame_x[:125], [5, 5, 5])
    return tf.sin(entries) / 2 + tf.eye(5, dtype=v.x.dtype) * constant([[[4]]] * 4 + [[[-1]]], v.x)


add("Cholesky", lambda v, op: [tf.linalg.band_part(op(x), -1, 0) for x in (definite(v), v.m[:1, :1])])
for flags in (True, False), (False, False), (True, True), (False, True):
    add("MatrixTriangularSolve", lambda v, op, flags=flags: op(definite(v)[:4], tf.sin(v.m[:5]), *flags))
add("FFT IFFT FFT2D IFFT2D", lambda v, op: op(v.m))
add("FFT3D IFFT3D", lambda v, op: op(v.image))
for rank, suffix in enumerate(("", "2D", "3D"), 1):
    size = [2, 3, 4][-rank:]
    add(f"RFFT{suffix}", lambda v, op, n=size: op(tf.math.real(tf.reshape(v.m, [2, 3, 4])), n, v.m.dtype))
    add(f"IRFFT{suffix}", lambda v, op, n=size: op(tf.reshape(v.m, [2, 3, 4]), n, v.m.dtype.real_dtype))

# Windows. `image` is 2 by 6 by 6 by 2.
for padding, stride in (("SAME", 2), ("VALID", 1)):
    flat, deep = [1, stride, stride, 1], [1, 1, stride, stride, 1]

    def convolved(x, m, strides=flat, padding=padding):
        return tf.nn.conv2d(x, tf.reshape(m, [3, 2, 2, 2]), strides, padding)

    add("Conv2D", lambda v, op, f=convolved: f(v.image, v.m))
    add("Conv2DBackpropInput", lambda v, op, f=convolved: slope(lambda x: f(x, v.m), v.image, v.y))
    add("Conv2DBackpropFilter", lambda v, op, f=convolved: slope(lambda m: f(v.image, m), v.m, v.y))
    for name, fn in (
        ("AvgPool", lambda x, s=flat, p=padding: tf.nn.avg_pool2d(x, 3, s, p)),
        ("MaxPool", lambda x, s=flat, p=padding: tf.nn.max_pool2d(x, [3, 2], s, p)),
        ("AvgPool3D", lambda x, s=deep, p=padding: tf.nn.avg_pool3d(x[None], 2, s, p)),
    ):
        add(name, lambda v, op, f=fn: f(v.image))
        add(f"{name}Grad", lambda v, op, f=fn: slope(f, v.image, v.y))
    add(
        "MaxPoolGradGrad",
        lambda v, op, s=flat, p=padding: op(
            v.image, tf.nn.max_pool2d(v.image, [3, 2], s, p), like(v.y, v.image), [1, 3, 2, 1], s, p
        ),
    )
for training in (True, False):

    def normalized(x, v, training=training):
        scale, offset, mean, variance = tf.unstack(tf.cast(v.m[:4, :2], tf.float32))
        return tf.compat.v1.nn.fused_batch_norm(
            x, scale, offset, mean, variance * variance, is_training=training
        )

    add("FusedBatchNormV3", lambda v, op, f=normalized: f(v.image, v))
    add("FusedBatchNormGradV3", lambda v, op, f=normalized: slope(lambda x: f(x, v)[0], v.image, v.y))


# Variables. `variable` starts each case equal to `m`.
def written(*arguments, **attrs):
    def case(v, op):
        op(v.variable.handle, *(argument(v) for argument in arguments), **attrs)
        return v.variable.read_value()

    return case


add("ReadVariableOp", lambda v, op: v.variable.read_value())
add("VariableShape VarIsInitializedOp", lambda v, op: op(v.variable.handle))
add("DisableCopyOnRead", written())
add("ResourceGather", lambda v, op: v.variable.sparse_read(v.ids))
add("ResourceGatherNd", lambda v, op: v.variable.gather_nd(v.pairs))
add("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", written(lambda v: v.n))
add("ResourceStridedSliceAssign", written(lambda v: [4], lambda v: [2], lambda v: [-1], lambda v: v.n[:2]))
for kind in ("Update", "Add", "Sub", "Max", "Min", "Mul", "Div"):
    add(f"ResourceScatter{kind}", written(lambda v: v.ids, lambda v: v.n[:5]))
for kind in ("Update", "Add", "Sub", "Max", "Min"):
    add(f"ResourceScatterNd{kind}", written(lambda v: v.pairs, lambda v: v.x[:5]))
    add(
        f"ResourceScatterNd{kind}", written(lambda v: v.pairs, lambda v: v.x[:5], bad_indices_policy="IGNORE")
    )


# Lists.
def listed(v):
    return raw.TensorListFromTensor(tensor=v.m, element_shape=[4])


def stacked(items, v):
    found = raw.TensorListStack(input_handle=items, element_shape=[4], element_dtype=v.m.dtype)
    return tf.reshape(found, [6, 4])


def pushed_and_popped(v, _):
    items = raw.EmptyTensorList(element_shape=[4], max_num_elements=2, element_dtype=v.m.dtype)
    for row in (v.row, v.n[0]):
        items = raw.TensorListPushBack(input_handle=items, tensor=row)
    return raw.TensorListPopBack(input_handle=items, element_shape=[4], element_dtype=v.m.dtype).tensor


add("TensorListFromTensor TensorListStack", lambda v, op: stacked(listed(v), v))
add("TensorListReserve", lambda v, op: stacked(op([4], 6, v.m.dtype), v))
add("TensorListGetItem", lambda v, op: op(listed(v), v.i, [4], v.m.dtype))
add("TensorListGather", lambda v, op: op(listed(v), tf.cast(v.ids % 8, tf.int32), [4], v.m.dtype))
add("TensorListSetItem", lambda v, op: stacked(op(listed(v), v.i, v.row), v))
add("TensorListLength", lambda v, op: op(listed(v)))
add("TensorListElementShape", lambda v, op: op(listed(v), tf.int32))
add("EmptyTensorList TensorListPushBack TensorListPopBack", pushed_and_popped)
