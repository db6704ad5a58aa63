"""Lets ops be sliced whose entries depend on their positions: masks, diagonals, picks, scatters and draws.

Each becomes a `WINDOW`. That takes the origin of its slice, the shape of its result, the shape of the whole
tensor, and then the op's own operands. Once the slices are laid out, it is written with TensorFlow's ops.
"""

import string
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import shape_of
from loopgrad._ir import ops, reads, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program, constant_node
from loopgrad._transforms.rewriting import rewritten

# A pick or a scatter becomes a window if it touches at most one entry in so many.
_SPARSER = 2
_DRAW, _PHILOX, _AUTO_SELECT = "StatelessRandomUniformV2", 1, 3


def window(node: Node, program: Program, may_draw: bool) -> list[Node] | None:
    """Give the nodes that stand for this one, if it has a form as a window."""
    if node.type not in (*_WRITERS, _DRAW) or not sizes.is_countable(
        program.specs_of((*node.inputs, *node.outputs))
    ):
        return None
    if (found := _form(node, program, may_draw)) is None:
        return None
    (equation, operands), reads_window = found, node.type.startswith(("Gather", "MatrixDiagPart"))
    whole = np.array(list(program.shapes(node.inputs)[0] if reads_window else node.specs[0].shape), np.int64)
    values = {"origin": 0 * whole, "result": np.array(list(node.specs[0].shape), np.int64), "whole": whole}
    constants = [constant_node(f"{node.name} {name}", value) for name, value in values.items()]
    attr = tf.compat.v1.AttrValue
    attrs = {"op": attr(s=node.type.encode()), "equation": attr(s=f"*,#,*{equation}".encode())}
    attrs |= {
        "last cut": attr(i=0),
        "reads": attr(b=reads_window),
        "T": attr(type=node.specs[0].dtype.as_datatype_enum),
    }
    inputs = *(constant.name for constant in constants), *operands
    return [
        *constants,
        replace(node, type=ops.WINDOW, kind=Kind.PURE, attrs=FrozenDict(attrs), inputs=inputs),
    ]


def _form(node: Node, program: Program, may_draw: bool) -> tuple[str, tuple[str, ...]] | None:
    """Give the signature of the window after its first three inputs, and the operands that it takes."""
    given, result, inputs = program.shapes(node.inputs), node.specs[0].shape, node.inputs
    if node.type == "MatrixBandPart":
        bounds = [program.constant(name) for name in inputs[1:]]
        fits = all(bound is not None and bound <= min(result[-2:]) for bound in bounds)
        return (",...,*,*->...", inputs) if fits else None
    if node.type.startswith("Matrix"):
        sides = (given[0] if "Part" in node.type else result)[-2:]
        if sides[0] != sides[1] or np.any(program.constant(inputs[1 + ("Set" in node.type)]) != 0):
            return None
        if node.type == "MatrixDiagV3":
            return (",...m,*->...mn", (inputs[0], inputs[4])) if given[0][-1] == sides[0] else None
        if "Set" in node.type:
            return ",...mn,...m->...mn", inputs[:2]
        return (",...mn->...m", inputs[:1]) if node.specs[0].dtype in ops.INEXACT else None
    if node.type == "OneHot":
        is_last = node.attrs["axis"].i in (-1, given[0].rank)
        return (",...,*,*->...n", (inputs[0], *inputs[2:])) if is_last else None
    if node.type == "Cumsum":
        ones = program.maker(inputs[0])
        is_ones = ones and (
            ones.type == "OnesLike" or (ones.type == "Fill" and program.constant(ones.inputs[1]) == 1)
        )
        is_plain = (
            not (node.flag("exclusive") or node.flag("reverse"))
            and node.specs[0].dtype in ops.INDEX | ops.FULL
        )
        return (
            (",*->...", inputs[1:])
            if is_ones and is_plain and program.constant(inputs[1]) is not None
            else None
        )
    if node.type == _DRAW:
        is_philox = program.constant(inputs[3]) in (_PHILOX, _AUTO_SELECT)
        return (",*,*->...", inputs[1:3]) if may_draw and is_philox and result.rank else None
    is_gather, is_nd = node.type.startswith("Gather"), node.type.endswith("Nd")
    data, index = (1, 0) if node.type == "ScatterNd" else (0, 1)
    whole, few = (given[0], result) if is_gather else (result, given[data])
    if node.type == "GatherV2" and (node.attrs["batch_dims"].i or program.constant(inputs[2]) != 0):
        return None
    depth = given[index][-1] if is_nd else 1
    is_sparse = whole.num_elements() >= _SPARSER * few.num_elements() and node.specs[0].dtype in ops.INEXACT
    if not (is_sparse and depth) or reads.ignores_bad_indices(node.attrs):
        return None
    axes = string.ascii_letters[: whole.rank]
    terms = (axes, f"*{axes[depth:]}") if is_gather else (f"*{axes[depth:]}", axes)
    return ",{},*->{}".format(*terms), (inputs[data], inputs[index])


def written_out(program: Program) -> Program:
    """Write each window with TensorFlow's ops. A draw needs a loop, and is left to the emitter."""

    def within(node: Node) -> list[Node]:
        return [replace(node, bodies=tuple(map(written_out, node.bodies))) if node.bodies else node]

    def rule(node: Node, origin: tf.Tensor, shape: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
        lengths = [tf.cast(shape[i], tf.int32) if n is None else n for i, n in enumerate(node.specs[0].shape)]
        return [_WRITERS[node.attrs["op"].s.decode()](node.specs[0].dtype, origin, lengths, *rest)]

    program = program.rewritten(within)
    return rewritten(program, lambda node: rule if node.type == ops.WINDOW and not is_draw(node) else None)


def is_draw(node: Node) -> bool:
    return node.type == ops.WINDOW and node.attrs["op"].s.decode() == _DRAW


def _positions(origin: tf.Tensor, shape: list[Any], axis: int, dtype: tf.DType = tf.int32) -> tf.Tensor:
    """Number the entries along an axis as the whole tensor does, in a shape that broadcasts."""
    axis %= len(shape)
    numbers = tf.cast(origin[axis], dtype) + tf.cast(tf.range(shape[axis]), dtype)
    return tf.reshape(numbers, [shape[axis]] + [1] * (len(shape) - 1 - axis))


def _is_diagonal(origin: tf.Tensor, shape: list[Any]) -> tf.Tensor:
    return tf.equal(_positions(origin, shape, -2), _positions(origin, shape, -1))


def _band(dtype: tf.DType, origin: Any, shape: Any, _: Any, x: Any, lower: Any, upper: Any) -> tf.Tensor:
    rows, columns = _positions(origin, shape, -2), _positions(origin, shape, -1)
    lower, upper = tf.cast(lower, tf.int32), tf.cast(upper, tf.int32)
    inside = ((lower < 0) | (rows - lower <= columns)) & ((upper < 0) | (columns <= rows + upper))
    return tf.where(inside, x, tf.zeros([], dtype))


def _diagonal(_: tf.DType, origin: Any, shape: Any, __: Any, diagonal: Any, rest: Any) -> tf.Tensor:
    return tf.where(_is_diagonal(origin, shape), diagonal[..., None], rest)


def _diagonal_part(dtype: tf.DType, origin: Any, _: Any, __: Any, x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(_is_diagonal(origin, shape_of(x)), x, tf.zeros([], dtype)), -1)


def _counted(dtype: tf.DType, origin: Any, shape: Any, _: Any, axis: tf.Tensor) -> tf.Tensor:
    return tf.broadcast_to(
        tf.cast(_positions(origin, shape, int(tf.get_static_value(axis))) + 1, dtype), shape
    )


def _one_hot(_: tf.DType, origin: Any, shape: Any, __: Any, indices: Any, on: Any, off: Any) -> tf.Tensor:
    return tf.where(
        tf.equal(tf.cast(indices, tf.int64)[..., None], _positions(origin, shape, -1, tf.int64)), on, off
    )


def _located(indices: tf.Tensor, origin: Any, shape: Any, whole: Any) -> tuple[tf.Tensor, tf.Tensor]:
    """Give coordinates within the slice, and whether each is in it. Those beyond the whole stay invalid."""
    depth, indices = indices.shape[-1], tf.cast(indices, tf.int64)
    lengths = tf.cast(tf.stack(shape[:depth]), tf.int64)
    local = indices - origin[:depth]
    inside = tf.reduce_all((local >= 0) & (local < lengths), -1)
    valid = (indices >= 0) & (indices < whole[:depth])
    return tf.where(inside[..., None], local, tf.where(valid, tf.zeros_like(lengths), lengths)), inside


def _only(inside: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    new_axes = (..., *[None] * (values.shape.rank - inside.shape.rank))
    return tf.where(inside[new_axes], values, tf.zeros([], values.dtype))


def _picked(_: tf.DType, origin: Any, __: Any, whole: Any, x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    local, inside = _located(indices, origin, shape_of(x), whole)
    return _only(inside, tf.gather_nd(x, local))


def _scattered(_: tf.DType, origin: Any, shape: Any, whole: Any, updates: Any, indices: Any) -> tf.Tensor:
    local, inside = _located(indices, origin, shape, whole)
    lengths = [n if isinstance(n, int) else tf.cast(n, tf.int64) for n in shape]
    return tf.scatter_nd(local, _only(inside, updates), tf.convert_to_tensor(lengths, tf.int64))


def _segment_sums(dtype: tf.DType, origin: Any, shape: Any, whole: Any, data: Any, ids: Any) -> tf.Tensor:
    """A negative id drops its row."""
    return _scattered(dtype, origin, shape, whole, _only(ids >= 0, data), tf.maximum(ids, 0)[..., None])


def _of_rows(write: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda *inputs: write(*inputs[:-1], inputs[-1][..., None])


_WRITERS: dict[str, Callable[..., tf.Tensor]] = {
    "Cumsum": _counted,
    "GatherNd": _picked,
    "GatherV2": _of_rows(_picked),
    "MatrixBandPart": _band,
    "MatrixDiagPartV3": _diagonal_part,
    "MatrixDiagV3": _diagonal,
    "MatrixSetDiagV3": lambda dtype, origin, shape, _, x, new: _diagonal(dtype, origin, shape, _, new, x),
    "OneHot": _one_hot,
    "ScatterNd": _scattered,
    "UnsortedSegmentSum": _segment_sums,
}
