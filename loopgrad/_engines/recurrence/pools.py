"""A store whose checkpoints fill a buffer from one end, and a segment's states from the other."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Iterator

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Count, Values, run_along
from loopgrad._engines.recurrence.stores import Store
from loopgrad._planning.schedule import Checkpoints
from loopgrad._planning.tapered import Tapered
from loopgrad._planning.target import Target


@dataclasses.dataclass(frozen=True)
class Pool:
    """A matrix for the entries of one dtype. Each entry takes whole rows."""

    dtype: tf.DType
    width: int
    rows: int = 0

    def rows_of(self, specs: Iterable[tf.TensorSpec]) -> int:
        return sum(-(-spec.shape.num_elements() // self.width) for spec in specs if spec.dtype == self.dtype)

    @property
    def bytes(self) -> int:
        return self.rows * self.width * self.dtype.size


def pools_for(
    schedule: Tapered,
    saved: Collection[tf.TensorSpec],
    held: Collection[tf.TensorSpec],
    target: Target,
    earlier: Iterable[Pool] = (),
) -> tuple[Pool, ...]:
    """For checkpoints and segments of these specs. The `earlier` pools keep their widths, and may grow."""
    pools = {pool.dtype: pool for pool in earlier}
    for dtype in dict.fromkeys(spec.dtype for spec in (*saved, *held)):
        entries = [spec.shape.num_elements() for spec in (*saved, *held) if spec.dtype == dtype]
        width = max(math.gcd(*entries), min(target.pooled_row, max(entries)))
        pool = pools.get(dtype, Pool(dtype, width))
        rows = max(schedule.room(pool.rows_of(saved), pool.rows_of(held)), pool.rows)
        pools[dtype] = dataclasses.replace(pool, rows=rows)
    return tuple(pools.values())


@dataclasses.dataclass(frozen=True)
class PoolStore(Store):
    pools: tuple[Pool, ...]
    xla: bool
    from_end: bool = False

    def _places(self, index: Count) -> Iterator[tuple[str, Pool, Count, int]]:
        """Each slot with its pool, its first row and its number of rows."""
        for pool in self.pools:
            stride = pool.rows_of(self.specs.values())
            start = pool.rows - (index + 1) * stride if self.from_end else index * stride
            for slot, spec in self.specs.items():
                if rows := pool.rows_of([spec]):
                    yield slot, pool, start, rows
                    start = start + rows

    def reserve(self, like: Values) -> Checkpoints:
        return {_slot(pool): tf.zeros([pool.rows, pool.width], pool.dtype) for pool in self.pools}

    def save(self, content: Checkpoints, index: Count, entries: Values) -> Checkpoints:
        content = dict(content)
        for slot, pool, start, rows in self._places(index):
            flat = tf.reshape(entries[slot], [-1])
            missing = rows * pool.width - self.specs[slot].shape.num_elements()
            block = tf.reshape(tf.pad(flat, [[0, missing]]) if missing else flat, [rows, pool.width])
            content[_slot(pool)] = self._written(content[_slot(pool)], start, block)
        return content

    def _written(self, matrix: tf.Tensor, start: Count, block: tf.Tensor) -> tf.Tensor:
        if not (self.xla and block.shape[0] == 1):
            return tf.tensor_scatter_nd_update(matrix, tf.range(block.shape[0])[:, None] + start, block)
        # To XLA a list is its matrix, and setting an item is faster than a scatter.
        width = tf.constant([block.shape[1]])
        items = tf.raw_ops.TensorListFromTensor(tensor=matrix, element_shape=width)
        items = tf.raw_ops.TensorListSetItem(input_handle=items, index=start, item=block[0])
        return tf.raw_ops.TensorListStack(
            input_handle=items, element_shape=width, element_dtype=block.dtype, num_elements=matrix.shape[0]
        )

    def load(self, content: Checkpoints, index: Count) -> Values:
        entries = {}
        for slot, pool, start, rows in self._places(index):
            matrix, shape = content[_slot(pool)], self.specs[slot].shape
            # In a graph a slice would hold on to the pool, and the next write would have to copy it.
            block = (
                run_along(matrix, 0, start, rows) if self.xla else tf.gather(matrix, tf.range(rows) + start)
            )
            entries[slot] = tf.reshape(tf.reshape(block, [-1])[: shape.num_elements()], shape)
        return entries

    def export(self, content: Checkpoints) -> Values:
        return content

    def adopt(self, exported: Values) -> Checkpoints:
        """If the segments hold more than was expected, the pools grow."""
        content = {}
        for pool in self.pools:
            given = exported.get(_slot(pool), tf.zeros([0, pool.width], pool.dtype))
            missing = pool.rows - given.shape[0]
            content[_slot(pool)] = tf.pad(given, [[0, missing], [0, 0]]) if missing else given
        return content

    def for_segments(
        self, specs: Values, schedule: Tapered, target: Target
    ) -> tuple["PoolStore", "PoolStore"]:
        """This store with room for segments of these specs, and the store of those."""
        pools = pools_for(schedule, self.specs.values(), specs.values(), target, self.pools)
        grown = dataclasses.replace(self, pools=pools)
        return grown, dataclasses.replace(
            grown, specs=FrozenDict(specs), size=schedule.segment, from_end=True
        )


def _slot(pool: Pool) -> str:
    return f"pool of {pool.dtype.name}"
