"""Uses of a known op in which XLA changes its meaning. Each gives words that follow "the ... op", or None."""

import math
from collections.abc import Callable

import tensorflow as tf

from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program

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


LIMITS: dict[str, Callable[[Node, Program], str | None]] = {
    "Cast": _cast,
    "Mean": _mean_of_nothing,
    **{f"Conv2D{end}": _channels for end in ("", "BackpropFilter", "BackpropInput")},
    **{f"AvgPool{end}": odd_window for end in ("", "Grad", "3D", "3DGrad")},
    **{f"MaxPool{end}": odd_window for end in ("", "Grad", "GradGrad")},
    **{f"TensorList{end}": _growing_list for end in ("GetItem", "SetItem", "Gather", "Stack", "Length")},
}
