"""The ops whose treatment of axes is simple enough to split them along one."""

# The type of a node that hands its input on, and keeps XLA from computing it twice.
PIN = "Pin"
# Each entry of the result depends on that entry of the broadcast inputs alone.
ELEMENTWISE = frozenset(
    """
    Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh Cast Ceil Complex ComplexAbs Conj Cos Cosh
    Digamma Div DivNoNan Elu EluGrad Equal Erf Erfc Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual
    Identity Imag Inv IsFinite IsInf IsNan LeakyRelu LeakyReluGrad Less LessEqual Lgamma Log Log1p
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pin Pow Real RealDiv
    Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad Rint Round Rsqrt RsqrtGrad SelectV2 Selu
    SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad
    Square SquaredDifference StopGradient Sub Tan Tanh TanhGrad Xdivy Xlog1py Xlogy ZerosLike
    """.split()  # noqa: SIM905
)
REDUCTIONS = frozenset({"Sum", "Mean", "Max", "Min", "Prod", "All", "Any"})
RESHAPES = frozenset({"Reshape", "ExpandDims", "Squeeze"})


def is_broadcast(op_type: str, before: list[int], after: list[int]) -> bool:
    """Whether an op that takes the shape `before` to `after` only repeats axes of length 1."""
    tiles = op_type == "Tile" and all(old in (1, new) for old, new in zip(before, after))
    return tiles or op_type == "BroadcastTo"
