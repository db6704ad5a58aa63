"""Tests the conditions under which TensorFlow's own kernels raise, which XLA does not.

Each rule takes the node and its inputs, and gives scalars that are all true unless the kernel would raise.
None needs a rank or a shape to be known.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.cache import FrozenDict
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import element
from loopgrad._ir import reads
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Scratch

Conditions = list[tf.Tensor]

_DIVISIONS = frozenset({"Div", "FloorDiv", "FloorMod", "Mod", "TruncateDiv", "TruncateMod"})
# Stands in for an unknown rank. An axis beyond half of it is then one that is counted from the end.
_ANY_RANK = 512


def added(program: Program) -> Program:
    """Put one of loopgrad's own assertions before each op that may fail."""

    scratch = Scratch(program)

    def rewrite(node: Node) -> list[Node]:
        if not may_fail(node, program):
            return [node]
        holds = scratch.beside(node, f"{node.name} holds", tf.TensorSpec([], tf.bool), _holds)
        return [*holds, own_check(node, holds[-1].name), node]

    return program.rewritten(rewrite)


def own_check(node: Node, condition: str) -> Node:
    """Make an assertion on behalf of `node`. Compiled code only notes whether it holds."""
    return Node(f"{node.name} {Mark.CHECK.value}", "Assert", Kind.ONCE, FrozenDict(), (condition,), (), ())


def _holds(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    return [functools.reduce(tf.logical_and, _RULES[node.type](node, *inputs) or [tf.constant(True)])]


def may_fail(node: Node, program: Program) -> bool:
    """Whether the op may have conditions. It errs towards True."""
    if not _has_rule(node):
        return False
    if node.type.startswith("StridedSlice") and not node.attrs["shrink_axis_mask"].i:
        return False
    if node.type not in _DIVISIONS | {"Pow", "Slice", "StridedSlice", "StridedSliceGrad"}:
        return True
    if (known := program.constant(node.inputs[1])) is None:
        return True
    if node.type in _DIVISIONS | {"Pow"}:
        return bool(np.any(known < 0 if node.type == "Pow" else known == 0))
    is_gradient = node.type == "StridedSliceGrad"
    whole, part = program.shapes([node.inputs[-1 if is_gradient else 0]])[0], node.specs[0].shape
    if not (whole.is_fully_defined() and part.is_fully_defined()):
        return True
    if node.type == "Slice":
        return bool(np.any(known < 0) or np.any(known + np.array(part, int) > np.array(whole, int)))
    # Tracing has compared a constant index with a known shape. A gradient function takes those of its op.
    return is_gradient and not node.derived


def _has_rule(node: Node) -> bool:
    if node.type in _DIVISIONS or node.type == "Pow":
        return node.specs[0].dtype.is_integer
    return node.type in _RULES and not reads.ignores_bad_indices(node.attrs)


def _wide(value: Any) -> Any:
    """As int64: a NumPy array if it is known, so that what follows from it is too."""
    known = tf.get_static_value(value) if tf.is_tensor(value) else value
    return tf.cast(value, tf.int64) if known is None else np.asarray(known, np.int64)


def _shape(tensor: tf.Tensor) -> Any:
    return _wide(tensor.shape.as_list() if tensor.shape.is_fully_defined() else tf.shape(tensor))


def _length(tensor: tf.Tensor, axis: Any) -> Any:
    known = None if tensor.shape.rank is None or tf.is_tensor(axis) else tensor.shape[int(axis)]
    return _wide(tf.shape(tensor)[axis if tf.is_tensor(axis) else int(axis)] if known is None else known)


def _ordered(*pairs: tuple[Any, Any]) -> Conditions:
    """That in each pair, no entry of the first is greater than that of the second."""
    found = []
    for low, high in ((_wide(low), _wide(high)) for low, high in pairs):
        if tf.is_tensor(low) or tf.is_tensor(high) or np.any(low > high):
            found.append(tf.less_equal(tf.convert_to_tensor(low), tf.convert_to_tensor(high)))
    return [tf.reduce_all(functools.reduce(tf.logical_and, found))] if found else []


def _less_one(value: Any) -> Any:
    return _wide(value) - np.int64(1)


def _within(indices: tf.Tensor, length: Any) -> Conditions:
    return _ordered((0, indices), (indices, _less_one(length)))


def _is_empty(node: Node) -> bool:
    """A kernel whose result is empty returns before it looks at any value."""
    return node.specs[0].shape.num_elements() == 0


def _gather(node: Node, whole: tf.Tensor, indices: tf.Tensor, axis: tf.Tensor | None = None) -> Conditions:
    along = node.attrs["batch_dims"].i if axis is None else _wide(axis)
    return [] if _is_empty(node) else _within(indices, _length(whole, along))


def _coordinates(indices: tf.Tensor, shape: Any) -> Conditions:
    depth = _length(indices, -1)
    lengths = tf.convert_to_tensor(shape)[:depth] if tf.is_tensor(depth) else shape[: int(depth)]
    return _within(indices, lengths)


def _picks(node: Node, shape: Any, begin: tf.Tensor) -> Conditions:
    """A strided slice cuts its ranges to size, and raises only for a single entry."""
    rank, singles, found = shape.shape[0], node.attrs["shrink_axis_mask"].i, []
    length = begin.shape[0] or max(singles, node.attrs["ellipsis_mask"].i).bit_length()
    for cut in reads.cuts(node.attrs, _ANY_RANK if rank is None else rank, length):
        if cut.single:
            size = shape[cut.axis - _ANY_RANK if cut.axis > _ANY_RANK // 2 else cut.axis]
            index = element(begin, cut.position)
            found += _ordered((-size, index), (index, _less_one(size)))
    return found


def _strided_slice(node: Node, whole: tf.Tensor, begin: tf.Tensor, *_: tf.Tensor) -> Conditions:
    return _picks(node, _shape(whole), begin) if node.attrs["shrink_axis_mask"].i else []


def _slice(_: Node, whole: tf.Tensor, begin: tf.Tensor, size: tf.Tensor) -> Conditions:
    size, none = _wide(size), np.int64(0)
    taken = tf.maximum(size, none) if tf.is_tensor(size) else np.maximum(size, none)
    room = _shape(whole)
    return _ordered((0, begin), (begin, tf.subtract(room, taken) if tf.is_tensor(taken) else room - taken))


def _nonzero(divisor: tf.Tensor) -> Conditions:
    if (known := tf.get_static_value(divisor)) is not None and np.all(known != 0):
        return []
    return [tf.reduce_all(tf.not_equal(divisor, tf.zeros([], divisor.dtype)))]


def _rows(node: Node, value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> Conditions:
    divisors = _nonzero(updates) if node.type == "ResourceScatterDiv" else []
    return _within(indices, _length(value, 0)) + divisors


def _item(_: Node, items: tf.Tensor, index: tf.Tensor, *__: tf.Tensor) -> Conditions:
    return _within(index, tensor_lists.length(items))


def _permutation(_: Node, order: tf.Tensor) -> Conditions:
    if (known := tf.get_static_value(order)) is not None and sorted(known) == list(range(len(known))):
        return []
    ones = tf.ones_like(order)
    return [tf.reduce_all(tf.equal(tf.math.unsorted_segment_sum(ones, order, tf.size(order)), ones))]


def _named(prefixes: str, ends: str, rule: Callable[..., Conditions]) -> dict[str, Callable[..., Conditions]]:
    return {prefix + end: rule for prefix in prefixes.split() for end in ends.split()}


_RULES: dict[str, Callable[..., Conditions]] = {
    **dict.fromkeys(_DIVISIONS, lambda node, _, divisor: [] if _is_empty(node) else _nonzero(divisor)),
    "Pow": lambda node, _, power: [] if _is_empty(node) or power.dtype.is_unsigned else _ordered((0, power)),
    "GatherV2": _gather,
    "ResourceGather": _gather,
    **dict.fromkeys(
        ("GatherNd", "ResourceGatherNd"), lambda _, whole, indices: _coordinates(indices, _shape(whole))
    ),
    **_named(
        "TensorScatter ResourceScatterNd",
        "Update Add Sub Min Max",
        lambda _, whole, indices, __: _coordinates(indices, _shape(whole)),
    ),
    "ScatterNd": lambda _, indices, __, shape: _coordinates(indices, _wide(shape)),
    **_named("ResourceScatter", "Update Add Sub Min Max Mul Div", _rows),
    # A negative id drops its row.
    **_named("UnsortedSegment", "Sum Prod Min Max", lambda _, __, ids, n: _ordered((ids, _less_one(n)))),
    **dict.fromkeys(
        ("StridedSlice", "TensorStridedSliceUpdate", "ResourceStridedSliceAssign"), _strided_slice
    ),
    "StridedSliceGrad": lambda node, shape, begin, *_: _picks(node, _wide(shape), begin),
    "Slice": _slice,
    **_named("TensorList", "GetItem SetItem Gather", _item),
    "SparseSoftmaxCrossEntropyWithLogits": lambda _, logits, labels: _within(labels, _length(logits, 1)),
    "InvertPermutation": _permutation,
    "ReverseSequence": lambda node, x, lengths: _ordered(
        (0, lengths), (lengths, _length(x, node.attrs["seq_dim"].i))
    ),
    "MatrixBandPart": lambda _, x, lower, upper: _ordered((lower, _length(x, -2)), (upper, _length(x, -1))),
    **dict.fromkeys(
        ("RandomUniformInt", "StatelessRandomUniformIntV2"),
        lambda node, *inputs: [] if _is_empty(node) else _ordered((inputs[-2], _less_one(inputs[-1]))),
    ),
}
