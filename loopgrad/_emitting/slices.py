"""Writes a `SPLIT` node as a loop over slices."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from loopgrad._base.tensors import Count, run_along
from loopgrad._ir.program import Cut, Node, Program, Split


def emit(
    node: Node, split: Split, inputs: Sequence[tf.Tensor], emit_body: Callable[..., list[Any]]
) -> list[tf.Tensor]:
    count, rest = divmod(split.units, split.size)
    reduced = [i for i, how in enumerate(split.joins) if isinstance(how, str)]

    def run(body: Program, start: Count, size: int, totals: list[tf.Tensor]) -> list[tf.Tensor]:
        given = [
            tensor
            if cut is None
            else run_along(tensor, cut.axis, *(n * (cut.length // split.units) for n in (start, size)))
            for tensor, cut in zip(inputs, split.cuts)
        ]
        results = emit_body(body, given + [totals[i] for i in reduced])
        return [_added(totals[0], results[0], split, start, size)] if split.adds else results

    def turn(number: tf.Tensor, totals: list[tf.Tensor]) -> tuple[Any, ...]:
        results = run(node.bodies[0], number * split.size, split.size, totals)
        return number + 1, [
            tf.raw_ops.TensorListSetItem(input_handle=total, index=number, item=tf.reshape(part, [-1]))
            if total.dtype == tf.variant
            else part
            for total, part in zip(totals, results)
        ]

    parts = [node.bodies[0].value_specs[name].shape for name in node.bodies[0].outputs]
    totals = [
        getattr(tf.raw_ops, how)(input=tf.zeros([0, *spec.shape], spec.dtype), axis=0)
        if isinstance(how, str)
        else tf.raw_ops.TensorListReserve(
            element_shape=[part.num_elements()], num_elements=count, element_dtype=spec.dtype
        )
        for how, spec, part in zip(split.joins, node.specs, parts)
    ]
    _, totals = tf.while_loop(
        lambda number, _: number < count,
        turn,
        (0, [inputs[-1]] if split.adds else totals),
        parallel_iterations=1,
    )
    last = run(node.bodies[1], count * split.size, rest, totals) if rest else totals
    return [
        last[i]
        if isinstance(how, str) or split.adds
        else _joined(totals[i], [count, *parts[i]], how.axis, last[i : i + bool(rest)], node.specs[i].dtype)
        for i, how in enumerate(split.joins)
    ]


def _added(total: tf.Tensor, part: tf.Tensor, split: Split, start: Count, size: int) -> tf.Tensor:
    """Add a slice in place. A scatter updates whole rows, so a later axis is folded into rows of one slice."""
    cut = cast(Cut, split.joins[0])
    before, width = total.shape[: cut.axis].num_elements(), size if cut.axis else 1
    rows = tf.range(before)[:, None] * (split.units // width) + start // width + tf.range(size // width)
    folded = tf.reshape(total, [before * split.units // width, -1])
    added = tf.tensor_scatter_nd_add(
        folded, tf.reshape(rows, [-1, 1]), tf.reshape(part, [-1, folded.shape[1]])
    )
    return tf.reshape(added, total.shape)


def _joined(
    items: tf.Tensor, shape: list[int], axis: int, last: list[tf.Tensor], dtype: tf.DType
) -> tf.Tensor:
    """Put the slices of a list, which stack to `shape`, side by side along `axis`."""
    stacked = tf.reshape(
        tf.raw_ops.TensorListStack(input_handle=items, element_shape=-1, element_dtype=dtype), shape
    )
    moved = tf.transpose(stacked, [*range(1, axis + 1), 0, *range(axis + 1, len(shape))])
    return tf.concat([tf.reshape(moved, [*shape[1 : axis + 1], -1, *shape[axis + 2 :]]), *last], axis)
