"""Cuts the scores, `[batch, heads, queries, keys]`, into equal blocks, and numbers those that count."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from loopgrad._base import philox
from loopgrad._base.tensors import Count, dimension, epsilon, larger, smaller


@dataclass(frozen=True)
class Band:
    """The keys that a query may see, by their distance from its own position. None is no bound."""

    before: int | None
    after: int | None

    def holds(self, queries: tf.Tensor, keys: tf.Tensor) -> list[tf.Tensor]:
        bounds = (queries - keys, self.before), (keys - queries, self.after)
        return [distance <= most for distance, most in bounds if most is not None]


class Axis(NamedTuple):
    length: Count
    # That of a block, and the number of blocks.
    size: Count
    blocks: Count

    @classmethod
    def cut(cls, length: Count, most: Count) -> "Axis":
        """Into the fewest blocks of up to `most` entries, so that they overlap little."""
        if isinstance(most, int) and most == 1:
            return cls(length, 1, larger(length, 1))
        blocks = larger(-(-length // most), 1)
        return cls(length, larger(-(-length // blocks), 1), blocks)

    @property
    def divides(self) -> bool:
        if isinstance(self.size, int) and isinstance(self.length, int):
            return self.length % self.size == 0
        return isinstance(self.size, int) and self.size == 1


class Grid:
    """Its sizes follow from shapes alone, so XLA knows them wherever it knows those.

    A block has up to `side` queries and keys. Where that leaves room, it has several heads and examples.
    """

    def __init__(self, query: tf.Tensor, value: tf.Tensor, side: int, band: Band) -> None:
        queries, keys = (Axis.cut(dimension(tensor, 1), side) for tensor in (query, value))
        width = larger(dimension(query, 3) + dimension(value, 3), 1)
        each = queries.size * keys.size + (queries.size + keys.size) * width
        room = larger((side * side + 2 * side * smaller(width, side)) // each, 1)
        heads = Axis.cut(dimension(query, 2), room)
        self.axes = Axis.cut(dimension(query, 0), larger(room // heads.size, 1)), heads, queries, keys
        self.band = band

    @functools.cached_property
    def _runs(self) -> tuple[Any, Any]:
        """For each block of queries, the last block of keys in the band, and the number of blocks so far."""
        *_, queries, keys = self.axes
        is_known = isinstance(queries.length, int) and isinstance(keys.length, int)
        lib: Any = np if is_known else tf
        starts = (np.arange if is_known else tf.range)(queries.blocks) * queries.size
        first, last = 0 * starts, 0 * starts + keys.blocks - 1
        if self.band.after is not None:
            last = lib.minimum((starts + queries.size - 1 + self.band.after) // keys.size, last)
        if self.band.before is not None:
            first = lib.minimum(lib.maximum(starts - self.band.before, 0) // keys.size, last)
        return last, lib.cumsum(last - first + 1)

    @property
    def _per_head(self) -> Count:
        ends = self._runs[1]
        return ends[-1] if tf.is_tensor(ends) else int(ends[-1])

    @property
    def count(self) -> Count:
        """The number of blocks that the band touches."""
        shortest = functools.reduce(smaller, (axis.length for axis in self.axes), 1)
        return self.axes[0].blocks * self.axes[1].blocks * self._per_head * shortest

    def block(self, index: tf.Tensor) -> "Block":
        last, ends = (tf.cast(vector, tf.int32) for vector in self._runs)
        group, within = index // self._per_head, index % self._per_head
        row = tf.reduce_sum(tf.cast(ends <= within, tf.int32))
        column = tf.gather(last - ends, row) + within + 1
        numbers = group // self.axes[1].blocks, group % self.axes[1].blocks, row, column
        return Block(self, [number * axis.size for number, axis in zip(numbers, self.axes)])


class Block:
    """The last block along an axis is moved back to fit. What it shares with another does not count."""

    def __init__(self, grid: Grid, firsts: list[tf.Tensor]) -> None:
        self.axes, self.band, self.firsts = grid.axes, grid.band, firsts
        self.starts = [tf.minimum(first, axis.length - axis.size) for first, axis in zip(firsts, self.axes)]
        self.shape = [axis.size for axis in self.axes]

    def _positions(self, axis: int, rank: int, place: int) -> tf.Tensor:
        size = self.shape[axis]
        shape = [size if i == place else 1 for i in range(rank)]
        return tf.reshape(self.starts[axis] + tf.range(size), shape)

    def first_entries(self) -> tf.Tensor:
        """Number the first score of each of its rows, among all the scores in order."""
        number = tf.zeros([], tf.int64)
        for i, axis in enumerate(self.axes):
            position = self._positions(i, 4, i) if i < 3 else self.starts[i]
            number = number * tf.cast(axis.length, tf.int64) + tf.cast(position, tf.int64)
        return number

    def conditions(self) -> list[tf.Tensor]:
        """They broadcast to its scores, and all hold for those that count."""
        positions = [self._positions(axis, 4, axis) for axis in range(4)]
        own = [positions[i] >= self.firsts[i] for i, axis in enumerate(self.axes) if not axis.divides]
        return own + self.band.holds(positions[2], positions[3])

    def _coordinates(self, axis: int, group: Count) -> tf.Tensor:
        parts = self._positions(0, 3, 0), self._positions(axis, 3, 2), self._positions(1, 3, 1) // group
        return tf.stack([tf.broadcast_to(part, [*self.shape[:2], self.shape[axis]]) for part in parts], -1)

    @functools.cached_property
    def queries(self) -> tf.Tensor:
        """For `tf.gather_nd`, which takes `[batch, length, heads, ...]` to `[batch, heads, length, ...]`."""
        return self._coordinates(2, 1)

    def keys(self, heads: Count) -> tf.Tensor:
        """The same for the keys or the values, which have this many heads."""
        return self._coordinates(3, self.axes[1].length // larger(heads, 1))

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        """Its part of a tensor that broadcasts to the scores."""
        lengths = [dimension(tensor, axis) for axis in range(4)]
        sizes = [1 if tensor.shape[i] == 1 else smaller(self.shape[i], lengths[i]) for i in range(4)]
        starts = [smaller(start, length - size) for start, length, size in zip(self.starts, lengths, sizes)]
        return tf.slice(tensor, starts, sizes)


def state_of(seed: tf.Tensor) -> tf.Tensor:
    """Turn the seed of a stateless op into Philox's key and the two halves of its counter."""
    return tf.bitcast(tf.concat(tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed), 0), tf.int64)


@dataclass(frozen=True)
class Dropout:
    """Drops in a block the weights that `tf.nn.experimental.stateless_dropout` drops of all the scores."""

    rate: float
    # That of the uniform numbers, which are random bits for the mantissa of a number from 1 to 2, less 1.
    dtype: tf.DType = tf.float32

    def __call__(self, weights: tf.Tensor, block: Block, state: tf.Tensor) -> tf.Tensor:
        return weights * tf.cast(self._stays(block, state), weights.dtype) * (1 / (1 - self.rate))

    def _stays(self, block: Block, state: tf.Tensor) -> tf.Tensor:
        each, width = 2 if self.dtype == tf.float64 else 4, block.shape[3]
        sizes = block.axes[3].length, width
        is_aligned = all(isinstance(size, int) and size % each == 0 for size in sizes)
        # Each row of the block is a run of the whole tensor's entries, and each counter serves a few.
        firsts, count = block.first_entries(), width // each + 2 * (not is_aligned)
        words = philox.words(state[0], state[1] + firsts // each + tf.range(count, dtype=tf.int64), state[2])
        if each == 2:
            words = [tf.bitwise.left_shift(upper, 32) | lower for upper, lower in (words[:2], words[2:])]
        steps = round(1 / epsilon(self.dtype))
        least = math.ceil(float(np.array(self.rate, self.dtype.as_numpy_dtype)) * steps)
        stays = tf.stack([word & steps - 1 >= least for word in words], -1)
        stays = tf.reshape(stays, [*block.shape[:3], count * each])

        def shifted(found: tf.Tensor, shift: int) -> tf.Tensor:
            return tf.where(tf.equal(firsts % each, shift), stays[..., shift : shift + width], found)

        return stays if is_aligned else functools.reduce(shifted, range(1, each), stays[..., :width])
