"""Tells for each axis of an op's operands and results whether it is mapped, reduced or needed whole."""

import re
import string
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._ir import ops, reads
from loopgrad._ir.program import Node, Program

# Axes that have one label are cut together. None is for an axis that is needed whole, or is broadcast.
Labels = tuple[Hashable, ...]
_LETTERS = string.ascii_letters


class Axes(NamedTuple):
    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    # The key in `ops.MONOIDS` by which it reduces the labels that a result lacks.
    reduction: str
    # The position of the input that has an entry for each axis of the result, if there is one.
    shape: int | None


def axes_of(node: Node, program: Program) -> Axes | None:
    """Give the op's signature, or None if it has to run whole."""
    if not (all(node.inputs) and node.specs):
        return None
    shapes, results = program.shapes(node.inputs), [spec.shape for spec in node.specs]
    if any(shape.rank is None for shape in shapes + results) or not (equation := _equation(node, program)):
        return None
    left, right = (side.split(",") for side in equation.split("->"))
    terms = [left[0]] * (len(shapes) - len(left)) + left + [right[0]] * (len(results) - len(right)) + right
    rank = results[0].rank
    if "!" in terms and (named := _named_axes(node, program, terms.index("!"), rank)) is None:
        return None
    resized = {i for i, (a, b) in enumerate(zip(shapes[0], results[0])) if a is None or a != b}
    whole = named if "!" in terms else resized
    rest = "".join("_" if axis in (whole or ()) else _LETTERS[axis] for axis in range(rank))
    labels = [_labels(rest if x in ("@", "=") else x, s.rank) for x, s in zip(terms, shapes + results)]
    repeated = {label for each in labels for label in each if each.count(label) > 1}
    long = {label for each, shape in zip(labels, shapes + results) for label, n in zip(each, shape) if n != 1}
    sides = (zip(each, shape) for each, shape in zip(labels, shapes + results))
    labels = [tuple(None if x in repeated or (n == 1 and x in long) else x for x, n in s) for s in sides]
    reduction = node.type if node.type in ops.MONOIDS else "Sum"
    position = terms.index("#") if "#" in terms else None
    if position is not None and shapes[position] != [rank]:
        return None
    return Axes(tuple(labels[: len(shapes)]), tuple(labels[len(shapes) :]), reduction, position)


def _labels(term: str, rank: int) -> Labels:
    """Read one term. The axes of `...` are numbered from their end, as they broadcast."""
    before, filler, after = re.split(r"(\.\.\.|[*#!]|$)", term, maxsplit=1)
    count = rank - len(before) - len(after)
    labels = [*before, *(range(-count, 0) if filler == "..." else "_" * count), *after]
    return tuple(None if label == "_" else label for label in labels[:rank])


def _named_axes(node: Node, program: Program, position: int, rank: int) -> set[int] | None:
    named = program.constant(node.inputs[position])
    return None if named is None else {int(axis) % max(rank, 1) for axis in named.reshape(-1)}


def _equation(node: Node, program: Program) -> str | None:
    if node.type in ("BiasAdd", "BiasAddGrad") and node.attrs["data_format"].s != b"NHWC":
        return None
    if "ksize" in node.attrs and any(node.attrs[name].list.i[0] != 1 for name in ("ksize", "strides")):
        return None
    if ops.has(node, ops.ELEMENTWISE):
        return "...->..."
    family = _reduction if ops.has(node, ops.REDUCES) else _reshape if ops.has(node, ops.RESHAPES) else None
    rule = _RULES.get(node.type, family)
    return rule(node, program, *program.shapes(node.inputs)) if rule else ops.facts_of(node.type).axes


def _reduction(node: Node, program: Program, shape: tf.TensorShape, _: tf.TensorShape) -> str | None:
    if (named := _named_axes(node, program, 1, shape.rank)) is None:
        return None
    letters = list(enumerate(_LETTERS[: shape.rank]))
    given = "".join("_" if i in named and node.type not in ops.MONOIDS else letter for i, letter in letters)
    return f"{given},*->" + "".join("_" * node.flag("keep_dims") if i in named else x for i, x in letters)


def _reshape(node: Node, program: Program, shape: tf.TensorShape, *others: tf.TensorShape) -> str:
    """Match the axes that start at the same entry. Slices of the longer one are so many times longer."""
    result = node.specs[0].shape
    old, new = ([i for i, length in enumerate(each) if length != 1] for each in (shape, result))

    def is_aligned(i: int, j: int) -> bool:
        if node.type != "Reshape" and len(old) == len(new):
            return old.index(i) == new.index(j)
        starts = shape[:i].num_elements(), result[:j].num_elements()
        ends = shape[i + 1 :].num_elements(), result[j + 1 :].num_elements()
        same_start, same_end = (first is not None and first == second for first, second in (starts, ends))
        is_known = bool(shape[i] and result[j])
        return (same_start and (same_end or is_known)) or (same_end and is_known and shape[i] == result[j])

    pairs = {j: i for i in old for j in new if is_aligned(i, j)}
    given = "".join(_LETTERS[i] if i in pairs.values() else "_" for i in range(shape.rank))
    operand = "" if not others else ",#" if node.type == "Reshape" else ",*"
    made = "".join(_LETTERS[pairs[j]] if j in pairs else "_" for j in range(result.rank))
    return f"{given}{operand}->{made}"


def _product(node: Node, *_: Any) -> str:
    left = "km" if node.flag("transpose_a") or node.flag("adj_x") else "mk"
    right = "nk" if node.flag("transpose_b") or node.flag("adj_y") else "kn"
    return f"...{left},...{right}->...mn"


def _transpose(node: Node, program: Program, shape: tf.TensorShape, _: tf.TensorShape) -> str | None:
    order = program.constant(node.inputs[1])
    letters = _LETTERS[: shape.rank]
    return None if order is None else f"{letters},*->" + "".join(letters[i] for i in order)


def _tile(node: Node, _: Program, shape: tf.TensorShape, __: tf.TensorShape) -> str:
    pairs = zip(_LETTERS, shape, node.specs[0].shape)
    letters = "".join(letter if old is not None and old in (1, new) else "_" for letter, old, new in pairs)
    return f"{letters},#->{letters}"


def _stack(node: Node, _: Program, *shapes: tf.TensorShape) -> str:
    """Serve the ops that add an axis, and the one that takes it away."""
    rank = shapes[0].rank - (node.type == "Unpack")
    letters, axis = _LETTERS[:rank], node.attrs["axis"].i % (rank + 1)
    stacked = f"{letters[:axis]}_{letters[axis:]}"
    others = ",*,*,*" if node.type == "OneHot" else ""
    return f"{stacked}->{letters}" if node.type == "Unpack" else f"{letters}{others}->{stacked}"


def _strided_slice(node: Node, program: Program, *shapes: tf.TensorShape) -> str | None:
    is_gradient, attrs = node.type.endswith("Grad"), node.attrs
    whole, part = (node.specs[0].shape, shapes[-1]) if is_gradient else (shapes[0], node.specs[0].shape)
    found = reads.parts("StridedSlice", attrs, [whole, shapes[1]], lambda i: program.constant(node.inputs[i]))
    if found is None:
        return None
    cut = {each.axis: "" if each.single else "_" for each in found}
    given = "".join("_" if axis in cut else _LETTERS[axis] for axis in range(whole.rank))
    taken = iter("".join(cut.get(axis, _LETTERS[axis]) for axis in range(whole.rank)))
    new = reads.new_axes(attrs, part.rank, shapes[1][0])
    result = "".join("_" if axis in new else next(taken) for axis in range(part.rank))
    return f"#,*,*,*,{result}->{given}" if is_gradient else f"{given},*,*,*->{result}"


def _gather(
    node: Node, program: Program, whole: tf.TensorShape, index: tf.TensorShape, *axis: Any
) -> str | None:
    if (found := reads.parts_of(node, program)) is None:
        return None
    own, picks = _LETTERS[: whole.rank], _LETTERS[whole.rank :][: index.rank]
    if node.type.endswith("Nd"):
        return f"{'_' * len(found)}{own[len(found) :]},{picks[:-1]}_->{picks[:-1]}{own[len(found) :]}"
    batch, at = node.attrs["batch_dims"].i, found[0].axis
    batch += index.rank * (batch < 0)
    before, after, picked = own[:at], own[at + 1 :], picks[batch:]
    return f"{before}_{after},{own[:batch]}{picked}{',*' * len(axis)}->{before}{picked}{after}"


def _segment_sum(_: Node, __: Program, data: tf.TensorShape, ids: tf.TensorShape, ___: Any) -> str:
    return f"{_LETTERS[: data.rank]},{_LETTERS[: ids.rank]},*->_{_LETTERS[ids.rank : data.rank]}"


def _scatter(_: Node, __: Program, index: tf.TensorShape, *___: Any) -> str:
    return f"{_LETTERS[: index.rank - 1]}_,{_LETTERS[: index.rank - 1]}*,*->*"


_FAMILIES: dict[str, Callable[..., str | None]] = {
    "ArgMax ArgMin": _reduction,
    "BatchMatMul BatchMatMulV2 BatchMatMulV3 MatMul": _product,
    "Bitcast": lambda node, _, x: "...->..." if x.rank == node.specs[0].shape.rank else None,
    "ConjugateTranspose Transpose": _transpose,
    f"Einsum {ops.WINDOW}": lambda node, *_: node.attrs["equation"].s.decode(),
    "GatherNd GatherV2 ResourceGather ResourceGatherNd": _gather,
    "OneHot Pack Unpack": _stack,
    "ScatterNd": _scatter,
    "StridedSlice StridedSliceGrad": _strided_slice,
    "Tile": _tile,
    "UnsortedSegmentSum": _segment_sum,
}
_RULES = {name: rule for names, rule in _FAMILIES.items() for name in names.split()}
