"""Writes a `SPLIT` node as a loop over slices."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.tensors import Count, run_along
from loopgrad._ir.program import Cut, Node, Program, Split


def emit(
    node: Node, split: Split, inputs: Sequence[tf.Tensor], emit_body: Callable[..., list[Any]]
) -> list[tf.Tensor]:
    count, rest = divmod(split.units, split.size)
    reduced = [i for i, how in enumerate(split.joins) if isinstance(how, str)]

    def run(body: Program, start: Count, size: int, totals: list[tf.Tensor]) -> list[tf.Tensor]:
        widths = (cut.length // split.units if cut else 0 for cut in split.cuts)
        cuts = zip(inputs, split.cuts, widths)
        given = [run_along(t, cut.axis, start * n, size * n) if cut else t for t, cut, n in cuts]
        results = emit_body(body, given + [totals[i] for i in reduced])
        return [_added(totals[0], results[0], split, start, size)] if split.adds else results

    def turn(number: tf.Tensor, totals: list[tf.Tensor]) -> tuple[Any, ...]:
        results = run(node.bodies[0], number * split.size, split.size, totals)
        return number + 1, [
            tensor_lists.put(total, number, tf.reshape(part, [-1])) if total.dtype == tf.variant else part
            for total, part in zip(totals, results)
        ]

    parts = [node.bodies[0].value_specs[name].shape for name in node.bodies[0].outputs]
    totals = [
        getattr(tf.raw_ops, how)(input=tf.zeros([0, *spec.shape], spec.dtype), axis=0)
        if isinstance(how, str)
        else tensor_lists.reserve(count, spec.dtype, [part.num_elements()])
        for how, spec, part in zip(split.joins, node.specs, parts)
    ]
    first = 0, [inputs[-1]] if split.adds else totals
    _, totals = tf.while_loop(lambda number, _: number < count, turn, first, parallel_iterations=1)
    last = run(node.bodies[1], count * split.size, rest, totals) if rest else totals
    return [
        last[i]
        if isinstance(how, str) or split.adds
        else _joined(totals[i], [count, *parts[i]], how.axis, last[i : i + bool(rest)], node.specs[i].dtype)
        for i, how in enumerate(split.joins)
    ]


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
    items: tf.Tensor, shape: list[int], axis: int, last: list[tf.Tensor], dtype: tf.DType
) -> tf.Tensor:
    """Put the slices of a list, which stack to `shape`, side by side along `axis`."""
    stacked = tf.reshape(tensor_lists.stack(items, dtype), shape)
    moved = tf.transpose(stacked, [*range(1, axis + 1), 0, *range(axis + 1, len(shape))])
    return tf.concat([tf.reshape(moved, [*shape[1 : axis + 1], -1, *shape[axis + 2 :]]), *last], axis)
