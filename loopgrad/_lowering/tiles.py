"""Runs a region of ops as a loop over tiles of its rows. `regions.py` finds where that is right."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._tracing import indexing
from loopgrad._tracing.program import Node, Program


def row_axis(shape: Sequence[int]) -> int:
    """A tensor's rows lie along its first axis that is longer than 1."""
    return next((axis for axis, size in enumerate(shape) if size != 1), len(shape))


def dividing(length: int, size: int) -> int | None:
    """The largest divisor of `length` that is at most `size`, and more than half of it."""
    return next((near for near in range(size, size // 2, -1) if length % near == 0), None)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Tiled(Node):
    """Stands for a region. Its bodies are the region for a whole tile, and for a short last one if any."""

    rows: int
    tile: int
    # For each input, whether a tile takes only its own rows.
    cut: tuple[bool, ...]
    # For each output, whether the tiles' parts are added up, and not put side by side.
    added: tuple[bool, ...]

    def emit(
        self, inputs: Sequence[tf.Tensor], replay: Callable[[Program, list[Any]], list[Any]]
    ) -> list[tf.Tensor]:
        def run(body: Program, start: Any, rows: int) -> list[tf.Tensor]:
            return replay(
                body,
                [
                    indexing.run_along(t, row_axis(t.shape), start, rows) if cut else t
                    for t, cut in zip(inputs, self.cut)
                ],
            )

        def turn(i: tf.Tensor, totals: list[tf.Tensor]) -> tuple[Any, ...]:
            parts = run(self.bodies[0], i * self.tile, self.tile)
            return i + 1, [
                total + part
                if added
                else tf.raw_ops.TensorListSetItem(input_handle=total, index=i, item=tf.reshape(part, [-1]))
                for total, part, added in zip(totals, parts, self.added)
            ]

        count, rest = divmod(self.rows, self.tile)
        totals = [
            tf.zeros(spec.shape, spec.dtype)
            if added
            else _list(count, spec.shape.num_elements() // self.rows * self.tile, spec.dtype)
            for spec, added in zip(self.specs, self.added)
        ]
        _, totals = tf.while_loop(lambda i, _: i < count, turn, (0, totals), parallel_iterations=1)
        last = run(self.bodies[1], count * self.tile, rest) if rest else []
        return [
            tf.add_n([total, *last[i : i + 1]]) if added else _joined(total, last[i : i + 1], spec)
            for i, (total, spec, added) in enumerate(zip(totals, self.specs, self.added))
        ]


def _list(count: int, entries: int, dtype: tf.DType) -> tf.Tensor:
    return tf.raw_ops.TensorListReserve(element_shape=[entries], num_elements=count, element_dtype=dtype)


def _joined(items: tf.Tensor, last: list[tf.Tensor], spec: tf.TensorSpec) -> tf.Tensor:
    stacked = tf.raw_ops.TensorListStack(input_handle=items, element_shape=-1, element_dtype=spec.dtype)
    return tf.reshape(tf.concat([tf.reshape(part, [-1]) for part in (stacked, *last)], 0), spec.shape)
