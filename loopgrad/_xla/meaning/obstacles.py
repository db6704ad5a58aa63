"""Which ops keep their meaning under XLA."""

import math
from collections.abc import Callable

import tensorflow as tf

from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._xla.meaning import forms

# The first of these attributes that an op has is the dtype that it computes in.
_SUBJECTS = ("dtype", "T", "Tparams", "element_dtype", "Tcomplex", "Tout", "SrcT")
# XLA counts in the dtype of an index, and a narrow one wraps around.
_INDICES = ("Tindices", "TI", "Tidx", "Index", "output_type", "index_type")


def dtype_of(node: Node) -> tf.DType:
    """The dtype by which the table judges the op."""
    named = (tf.as_dtype(node.attrs[name].type) for name in _SUBJECTS if name in node.attrs)
    return next(named, None) or node.specs[0].dtype


def obstacle(node: Node, program: Program) -> str | None:
    """Why "auto" must not compile this op of `program`, if it must not."""
    if node.split:  # Its bodies are judged op by op.
        return None
    facts = ops.facts_of(node.type)
    use = "" if facts.dtypes == ops.NONE else _unknown_use(facts, node, program)
    return None if use is None else f"the {node.type} op{use} is not known to keep its meaning under XLA"


def _unknown_use(facts: ops.Facts, node: Node, program: Program) -> str | None:
    if facts.dtypes is not None and dtype_of(node) not in facts.dtypes:
        return f" in {dtype_of(node).name}"
    if node.type != "Range":
        for dtype in (tf.as_dtype(node.attrs[name].type) for name in _INDICES if name in node.attrs):
            if dtype not in ops.INDEX:
                return f" with {dtype.name} indices"
    limit = node.type in _LIMITS and _LIMITS[node.type](node, program)
    return f" {limit}" if limit else None


def is_smooth(node: Node, program: Program) -> bool:
    """Whether rounded inputs, or XLA in place of the kernel, change result and gradient by rounding alone."""
    if node.kind is Kind.NESTED:
        return True
    if obstacle(node, program) or ops.has(node, ops.RANDOM):
        return False
    if node.type == "Cast":
        return is_inexact(node.specs[0].dtype) or not is_inexact(dtype_of(node))
    jumps = ops.facts_of(node.type).jumps
    return not jumps or dtype_of(node) not in jumps


# The rewrite of a max-pool's gradient has ops for each entry of the window.
_MOST_TAPS = 64


def _cast(node: Node, program: Program) -> str | None:
    """What the kernel makes of a float beyond a narrow or unsigned type varies along the tensor."""
    source, target = program.value_specs[node.inputs[0]].dtype, node.specs[0].dtype
    if node.flag("Truncate"):
        return "that truncates"
    undefined = is_inexact(source) and target.is_integer and target not in (tf.int32, tf.int64)
    if undefined or target.is_quantized or (source.is_complex and not is_inexact(target)):
        return f"from {source.name} to {target.name}"
    return None


def _mean_of_nothing(node: Node, program: Program) -> str | None:
    given = program.value_specs[node.inputs[0]]
    return "of an empty tensor" if not given.dtype.is_floating and given.shape.num_elements() == 0 else None


def _growing_list(node: Node, program: Program) -> str | None:
    """To XLA a list always has the greatest length that it was made for."""
    if node.flag("resize_if_index_out_of_bounds"):
        return "on a TensorArray of dynamic size"
    name = node.inputs[0]
    while (maker := program.producers.get(name)) is not None:
        position = maker.outputs.index(name)
        if maker.type in ("EmptyTensorList", "TensorListPushBack", "TensorListPopBack") and position == 0:
            return "on a list that grows"
        if not ops.has(maker, ops.LOOP) and maker.type not in ("Identity", "TensorListSetItem"):
            break
        name = maker.inputs[position]
    return None


def _channels(node: Node, _: Program | None = None) -> str | None:
    return None if node.attrs["data_format"].s in (b"NHWC", b"NDHWC") else "with channels first"


def odd_window(node: Node, _: Program | None = None) -> str | None:
    sizes, strides = node.attrs["ksize"].list.i, node.attrs["strides"].list.i
    if reason := _channels(node):
        return reason
    if node.attrs["padding"].s == b"EXPLICIT":
        return "with explicit padding"
    if any(steps[axis] != 1 for steps in (sizes, strides) for axis in (0, -1)):
        return "across channels or examples"
    if node.type.startswith("MaxPool") and not node.specs[0].shape.is_fully_defined():
        return "on an unknown shape"
    large = node.type.startswith("MaxPoolGrad") and math.prod(sizes) > _MOST_TAPS
    return f"with a window of more than {_MOST_TAPS} entries" if large else None


# Uses of a known op in which XLA changes its meaning. Each gives words that follow "the ... op", or None.
_LIMITS: dict[str, Callable[[Node, Program], str | None]] = {
    "Cast": _cast,
    "Mean": _mean_of_nothing,
    **dict.fromkeys(("Cholesky", "LowerBound", "MatrixTriangularSolve", "UpperBound"), forms.unknown_form),
    **{f"Conv2D{end}": _channels for end in ("", "BackpropFilter", "BackpropInput")},
    **{f"AvgPool{end}": odd_window for end in ("", "Grad", "3D", "3DGrad")},
    **{f"MaxPool{end}": odd_window for end in ("", "Grad", "GradGrad")},
    **{f"TensorList{end}": _growing_list for end in ("GetItem", "SetItem", "Gather", "Stack", "Length")},
}
