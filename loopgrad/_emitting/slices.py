"""Writes a `SPLIT` node as a loop over slices."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.tensors import Count, dimension, run_along
from loopgrad._emitting.frame import Emit, Frame
from loopgrad._ir.program import Cut, Node, Program, Split


def emit(node: Node, split: Split, inputs: Sequence[tf.Tensor], frame: Frame, emit_body: Emit) -> list[Any]:
    units, size, shapes = split.units, split.size, [list(spec.shape) for spec in node.specs]
    if not units:
        units, given_size, *vectors = inputs[len(split.cuts) :]
        shapes = [[v[i] if n is None else n for i, n in enumerate(s)] for s, v in zip(shapes, vectors)]
        size = size or given_size
    if not (split.units or frame.xla):
        return _uneven(
            node, split, inputs, (units, size, shapes), lambda body, given: emit_body(body, given, frame)
        )
    # Where it cannot be told whether anything is left over, the last slice is always apart.
    rest: Any = 0 if split.size == 1 else units % size if split.units else (units - 1) % size + 1
    count, has_rest = (units - rest) // size, tf.is_tensor(rest) or rest > 0

    def run(body: Program, start: Count, size: Count, totals: list[tf.Tensor], frame: Frame) -> list[Any]:
        results = emit_body(body, _arguments(split, inputs, totals, units, start, size), frame)
        return [_added(totals[0], results[0], split, start, size)] if split.adds else results

    def turn(number: tf.Tensor, totals: list[tf.Tensor], passed: tuple[tf.Tensor, ...]) -> tuple[Any, ...]:
        inner = frame.fork(effects=frame.effects._replace(checks_passed=passed))
        results = run(node.bodies[0], number * size, size, totals, inner)
        totals = [
            tensor_lists.put(total, number, tf.reshape(part, [-1]))
            if total.dtype == tf.variant
            else tf.ensure_shape(part, total.shape)
            for total, part in zip(totals, results)
        ]
        return number + 1, totals, inner.effects.checks_passed

    def part_shape(shape: list[Any], how: Cut | str) -> list[Any]:
        return [
            n // units * size if isinstance(how, Cut) and i == how.axis else n for i, n in enumerate(shape)
        ]

    parts = list(map(part_shape, shapes, split.joins))
    totals = _started(split, inputs, [_nothing(*each, count) for each in zip(split.joins, node.specs, parts)])
    # XLA's front end loses a loop that hands on a constant untouched.
    checks = any(inner.is_own_check for inner in node.bodies[0].walk())
    first = 0, [inputs[-1]] if split.adds else totals, frame.effects.checks_passed * checks
    _, totals, passed = tf.while_loop(
        lambda i, *_: i < count, turn, first, parallel_iterations=split.in_flight
    )
    frame.update(checks_passed=tuple(passed) or frame.effects.checks_passed)
    last = run(node.bodies[-1], count * size, rest, totals, frame) if has_rest else totals
    return [
        last[i]
        if isinstance(how, str) or split.adds
        else _joined(totals[i], [count, *parts[i]], how.axis, last[i : i + has_rest], node.specs[i].dtype)
        for i, how in enumerate(split.joins)
    ]


def _arguments(
    split: Split,
    inputs: Sequence[tf.Tensor],
    totals: list[tf.Tensor],
    units: Count,
    start: Count,
    size: Count,
) -> list[tf.Tensor]:
    """Make what a body takes for one slice."""

    def part(tensor: tf.Tensor, cut: Cut) -> tf.Tensor:
        width = (cut.length or dimension(tensor, cut.axis)) // units
        return run_along(tensor, cut.axis, start * width, size * width)

    given = [part(tensor, cut) if cut else tensor for tensor, cut in zip(inputs, split.cuts)]
    reduced = (total for total, how in zip(totals, split.joins) if isinstance(how, str))
    return [*given, *reduced, *map(tf.convert_to_tensor, (start, size))]


def _uneven(
    node: Node,
    split: Split,
    inputs: Sequence[tf.Tensor],
    lengths: tuple[Any, ...],
    emit_body: Callable[..., Any],
) -> list[tf.Tensor]:
    """Write the body only once, with a short last turn. XLA would need one shape in all the turns."""
    units, size, shapes = lengths
    count = (units - 1) // size + 1

    def first_axis(tensor: tf.Tensor, cut: Cut) -> tf.Tensor:
        order = list(range(tensor.shape.rank))
        order[0], order[cut.axis] = cut.axis, 0
        return tf.transpose(tensor, order) if cut.axis else tensor

    def turn(number: tf.Tensor, totals: list[tf.Tensor]) -> tuple[Any, ...]:
        own = 1 if split.size == 1 else tf.minimum(size, units - number * size)
        results = emit_body(node.bodies[0], _arguments(split, inputs, totals, units, number * size, own))
        return number + 1, [
            tf.ensure_shape(part, total.shape)
            if isinstance(how, str)
            else tensor_lists.put(total, number, tf.reshape(first_axis(part, how), [-1]))
            for total, part, how in zip(totals, results, split.joins)
        ]

    def joined(items: tf.Tensor, cut: Any, spec: tf.TensorSpec, shape: list[Any]) -> tf.Tensor:
        shape = [*shape]
        shape[0], shape[cut.axis] = shape[cut.axis], shape[0]
        flat = tf.raw_ops.TensorListConcat(input_handle=items, element_dtype=spec.dtype)[0]
        return first_axis(tf.reshape(flat, shape), cut)

    totals = [
        _nothing(how, spec, shape, count)
        if isinstance(how, str)
        else tensor_lists.reserve(count, spec.dtype, None)
        for how, spec, shape in zip(split.joins, node.specs, shapes)
    ]
    totals = _started(split, inputs, totals)
    _, totals = tf.while_loop(lambda i, _: i < count, turn, (0, totals), parallel_iterations=split.in_flight)
    return [
        each[0] if isinstance(each[1], str) else joined(*each)
        for each in zip(totals, split.joins, node.specs, shapes)
    ]


def _nothing(how: Cut | str, spec: tf.TensorSpec, part: list[Any], count: Count) -> tf.Tensor:
    """Make what a result starts as: the reduction of no slices, or a list with room for them all."""
    if isinstance(how, str):
        return tf.fill(part, getattr(tf.raw_ops, how)(input=tf.zeros([0], spec.dtype), axis=0))
    return tensor_lists.reserve(count, spec.dtype, [math.prod(part)])


def _started(split: Split, inputs: Sequence[tf.Tensor], totals: list[tf.Tensor]) -> list[tf.Tensor]:
    starts = dict(split.starts)
    return [inputs[starts[i]] if i in starts else total for i, total in enumerate(totals)]


def _added(total: tf.Tensor, part: tf.Tensor, split: Split, start: Count, size: int) -> tf.Tensor:
    """Add a slice in place. A scatter updates whole rows, so a later axis is folded into rows."""
    cut = cast(Cut, split.joins[0])
    before, width = total.shape[: cut.axis].num_elements(), size if cut.axis else 1
    rows = tf.range(before)[:, None] * (split.units // width) + start // width + tf.range(size // width)
    folded = tf.reshape(total, [before * split.units // width, -1])
    updates = tf.reshape(part, [-1, folded.shape[1]])
    added = tf.tensor_scatter_nd_add(folded, tf.reshape(rows, [-1, 1]), updates)
    return tf.reshape(added, total.shape)


def _joined(
    items: tf.Tensor, shape: list[Any], axis: int, last: list[tf.Tensor], dtype: tf.DType
) -> tf.Tensor:
    """Put the slices of a list, which stack to `shape`, side by side along `axis`."""
    stacked = tf.reshape(tensor_lists.stack(items, dtype, [math.prod(shape[1:])]), shape)
    moved = tf.transpose(stacked, [*range(1, axis + 1), 0, *range(axis + 1, len(shape))])
    joined = [*shape[1 : axis + 1], shape[0] * shape[axis + 1], *shape[axis + 2 :]]
    return tf.concat([tf.reshape(moved, joined), *last], axis)
