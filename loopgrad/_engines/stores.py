"""Where checkpoints are held."""

import abc
import functools
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import Count, Values, shape_of
from loopgrad._base.units import format_bytes
from loopgrad._ir import sizes
from loopgrad._runtime.offloading import tokens
from loopgrad._schedules.executor import Checkpoints
from loopgrad._schedules.schedule import Offload

# A longer list grows as it is filled.
_LONGEST_RESERVED_LIST = 2**20
# Each row of an entry in the pool is an op of its own.
_POOL, _MOST_ROWS = "pool", 8


@dataclass(frozen=True)
class Store(abc.ABC):
    """Numbered checkpoints. Its content is a nest of tensors, which the schedule's loops carry."""

    # What one checkpoint holds, and the most that there will be, if that is known.
    specs: FrozenDict[str, tf.TensorSpec]
    size: int | None

    @abc.abstractmethod
    def reserve(self, like: Values) -> Checkpoints:
        """Empty content. `like` has the shapes that the specs leave open."""

    @abc.abstractmethod
    def save(self, content: Checkpoints, index: Count, entries: Values) -> Checkpoints: ...

    @abc.abstractmethod
    def load(self, content: Checkpoints, index: Count) -> Values: ...

    @abc.abstractmethod
    def export(self, content: Checkpoints) -> Values:
        """The content as results of the forward kernel."""

    @abc.abstractmethod
    def adopt(self, exported: Values) -> Checkpoints:
        """The content again, in the backward kernel. The forward kernel alone may have been compiled."""


class Pool(NamedTuple):
    """A list of rows that the checkpoints fill from its start, and the states of a segment from its end."""

    row: tf.TensorSpec
    rows: int
    # The rows of a checkpoint, and those of a step in a segment.
    saved: int
    held: int

    def rows_of(self, spec: tf.TensorSpec) -> int:
        """Count the rows that an entry takes, or give 0 if it needs a list of its own."""
        count, rest = divmod(sizes.entries(spec), sizes.entries(self.row))
        return count if spec.dtype == self.row.dtype and not rest and count <= _MOST_ROWS else 0

    def __str__(self) -> str:
        return f"{self.rows} rows of {format_bytes(sizes.size(self.row))}"


@dataclass(frozen=True)
class ListStore(Store):
    """A list for each slot, or a pool that slots share. In a graph a list holds references, of any shapes.

    XLA makes one buffer of each list, which can leave compiled code only as a dense tensor.
    """

    is_dense: bool
    pool: Pool | None = None
    # Whether it holds a segment, and so fills the pool from the end.
    is_segment: bool = False

    @functools.cached_property
    def _places(self) -> dict[str, range]:
        """Give each pooled slot its rows within a checkpoint. What finds no room has its own list."""
        places, used = {}, 0
        for slot, spec in self.specs.items():
            if self.pool and 0 < (count := self.pool.rows_of(spec)) <= self._stride - used:
                places[slot], used = range(used, used + count), used + count
        return places

    @property
    def _stride(self) -> int:
        return 0 if self.pool is None else self.pool.held if self.is_segment else self.pool.saved

    @property
    def _lists(self) -> dict[str, tuple[tf.TensorSpec, int | None]]:
        """Give the spec of the items and the length of each list that it reserves."""
        own = {slot: (spec, self.size) for slot, spec in self.specs.items() if slot not in self._places}
        return own | ({_POOL: self.pool[:2]} if self.pool and not self.is_segment else {})

    def _key(self, slot: str) -> str:
        return slot if slot == _POOL else f"{slot} {'held' if self.is_segment else 'saved'}"

    def _items(self, slot: str, index: Count) -> tuple[str, tf.TensorSpec, list[Count]]:
        """Find the list that has an entry, the spec of that list's items, and the indices of the entry's."""
        if not (self.pool and slot in self._places):
            return self._key(slot), self.specs[slot], [index]
        start = self.pool.rows - (index + 1) * self._stride if self.is_segment else index * self._stride
        return _POOL, self.pool.row, [start + row for row in self._places[slot]]

    @property
    def _grows(self) -> bool:
        return not self.is_dense and (self.size is None or self.size > _LONGEST_RESERVED_LIST)

    def reserve(self, like: Values) -> Checkpoints:
        def reserved(slot: str, spec: tf.TensorSpec, length: int | None) -> tf.Tensor:
            shape = (shape_of(like[slot]) if slot in like else spec.shape) if self.is_dense else None
            return tensor_lists.reserve(0 if self._grows else length, spec.dtype, shape)

        return {self._key(slot): reserved(slot, *each) for slot, each in self._lists.items()}

    def save(self, content: Checkpoints, index: Count, entries: Values) -> Checkpoints:
        content = dict(content)
        for slot, spec in self.specs.items():
            key, row, indices = self._items(slot, index)
            entry = entries[slot]
            items = [entry] if row == spec else tf.unstack(tf.reshape(entry, [-1, *row.shape]))
            for at, item in zip(indices, items):
                content[key] = tensor_lists.put(content[key], at, item, self._grows)
        return content

    def load(self, content: Checkpoints, index: Count) -> Values:
        entries = {}
        for slot, spec in self.specs.items():
            key, row, indices = self._items(slot, index)
            items = [tensor_lists.get(content[key], at, spec.dtype) for at in indices]
            entries[slot] = items[0] if row == spec else tf.reshape(tf.stack(items), spec.shape)
            entries[slot].set_shape(spec.shape)
        return entries

    def export(self, content: Checkpoints) -> Values:
        exported = {}
        for slot, (spec, length) in self._lists.items():
            items = exported[slot] = content[self._key(slot)]
            if self.is_dense:
                exported[slot] = tensor_lists.stack(items, spec.dtype)
                exported[slot].set_shape(tf.TensorShape([length]).concatenate(spec.shape))
            elif spec.dtype == tf.string:
                # Under a tape, a function makes zeros like each list that it keeps. Strings have none.
                exported[slot] = tf.io.serialize_tensor(items)
        return exported

    def adopt(self, exported: Values) -> Checkpoints:
        def as_list(tensor: tf.Tensor) -> tf.Tensor:
            if tensor.dtype == tf.string:
                return tf.ensure_shape(tf.io.parse_tensor(tensor, tf.variant), [])
            is_list = tensor.dtype == tf.variant
            return tensor if is_list else tensor_lists.unstack(tensor)

        return {self._key(slot): as_list(exported[slot]) for slot in self._lists}


@dataclass(frozen=True)
class OffloadStore(Store):
    """On the host or in files. Its content is their token, and `expected` their number if that is known."""

    offload: Offload
    expected: Count

    def reserve(self, like: Values) -> Checkpoints:
        return tokens.none()

    def save(self, content: Checkpoints, index: Count, entries: Values) -> Checkpoints:
        return tokens.put(content, self.offload, self.expected, [entries[slot] for slot in self.specs])

    def load(self, content: Checkpoints, index: Count) -> Values:
        if not self.specs:
            return {}
        entries = dict(zip(self.specs, tokens.get(content, index, [s.dtype for s in self.specs.values()])))
        for slot, spec in self.specs.items():
            entries[slot].set_shape(spec.shape)
        return entries

    def export(self, content: Checkpoints) -> Values:
        return {"token": tokens.settled(content)}

    def adopt(self, exported: Values) -> Checkpoints:
        return exported["token"]
