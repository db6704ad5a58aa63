"""Writes a `TILES` node as a loop over tiles of its rows."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import run_along
from loopgrad._ir.program import Node, Program, Tiling
from loopgrad._ir.sizes import row_axis


def emit(
    node: Node, tiling: Tiling, inputs: Sequence[tf.Tensor], emit_body: Callable[..., list[Any]]
) -> list[tf.Tensor]:
    def run(body: Program, start: Any, rows: int) -> list[tf.Tensor]:
        return emit_body(
            body,
            [
                run_along(t, row_axis(t.shape), start, rows) if cut else t
                for t, cut in zip(inputs, tiling.cut)
            ],
        )

    def turn(i: tf.Tensor, totals: list[Any]) -> tuple[Any, ...]:
        parts = run(node.bodies[0], i * tiling.tile, tiling.tile)
        return i + 1, [
            list(map(tf.add, total, _lanes(part, tiling)))
            if added
            else tf.raw_ops.TensorListSetItem(input_handle=total, index=i, item=tf.reshape(part, [-1]))
            for total, part, added in zip(totals, parts, tiling.added)
        ]

    count, rest = divmod(tiling.rows, tiling.tile)
    totals = [
        _lanes(tf.zeros(spec.shape, spec.dtype), tiling)
        if added
        else _list(count, spec.shape.num_elements() // tiling.rows * tiling.tile, spec.dtype)
        for spec, added in zip(node.specs, tiling.added)
    ]
    _, totals = tf.while_loop(lambda i, _: i < count, turn, (0, totals), parallel_iterations=1)
    last = run(node.bodies[1], count * tiling.tile, rest) if rest else []
    return [
        tf.add_n([tf.stack(total, -1) if total[1:] else total[0], *last[i : i + 1]])
        if added
        else _joined(total, last[i : i + 1], spec)
        for i, (total, spec, added) in enumerate(zip(totals, node.specs, tiling.added))
    ]


def _lanes(tensor: tf.Tensor, tiling: Tiling) -> list[tf.Tensor]:
    """A sum with a short last axis is kept as its lanes, which are interleaved only once."""
    is_short = tensor.shape.rank > 1 and 1 < tensor.shape[-1] <= tiling.most_lanes
    return tf.unstack(tensor, axis=-1) if is_short else [tensor]


def _list(count: int, entries: int, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.TensorListReserve(element_shape=[entries], num_elements=count, element_dtype=dtype)


def _joined(items: tf.Tensor, last: list[tf.Tensor], spec: tf.TensorSpec) -> tf.Tensor:
    stacked = tf.raw_ops.TensorListStack(input_handle=items, element_shape=-1, element_dtype=spec.dtype)
    return tf.reshape(tf.concat([tf.reshape(part, [-1]) for part in (stacked, *last)], 0), spec.shape)
