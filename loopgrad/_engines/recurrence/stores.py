"""Where checkpoints are held."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Count, Values, shape_of
from loopgrad._emitting.emitter import Emitter
from loopgrad._planning.offload import Offload
from loopgrad._planning.schedule import Checkpoints
from loopgrad._runtime.offloading import receipts


@dataclasses.dataclass(frozen=True)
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


@dataclasses.dataclass(frozen=True)
class ListStore(Store):
    """A list for each slot. In a graph it holds references, of any shapes."""

    # Whether the lists start empty.
    grows: bool = False

    def _element_shape(self, slot: str, like: Values) -> Any:
        return -1

    def reserve(self, like: Values) -> Checkpoints:
        return tuple(
            tf.raw_ops.TensorListReserve(
                element_shape=self._element_shape(slot, like),
                num_elements=0 if self.grows else self.size,
                element_dtype=spec.dtype,
            )
            for slot, spec in self.specs.items()
        )

    def save(self, content: Checkpoints, index: Count, entries: Values) -> Checkpoints:
        return tuple(
            tf.raw_ops.TensorListSetItem(
                input_handle=items, index=index, item=entries[slot], resize_if_index_out_of_bounds=self.grows
            )
            for slot, items in zip(self.specs, content)
        )

    def load(self, content: Checkpoints, index: Count) -> Values:
        entries = {}
        for (slot, spec), items in zip(self.specs.items(), content):
            entries[slot] = tf.raw_ops.TensorListGetItem(
                input_handle=items, index=index, element_shape=-1, element_dtype=spec.dtype
            )
            entries[slot].set_shape(spec.shape)
        return entries

    def export(self, content: Checkpoints) -> Values:
        # Under a tape, a function makes zeros like each list that its gradient needs. Strings have none.
        return {
            slot: tf.io.serialize_tensor(items) if spec.dtype == tf.string else items
            for (slot, spec), items in zip(self.specs.items(), content)
        }

    def adopt(self, exported: Values) -> Checkpoints:
        def as_list(tensor: tf.Tensor) -> tf.Tensor:
            if tensor.dtype == tf.string:
                return tf.ensure_shape(tf.io.parse_tensor(tensor, tf.variant), [])
            is_list = tensor.dtype == tf.variant
            return tensor if is_list else tf.raw_ops.TensorListFromTensor(tensor=tensor, element_shape=-1)

        return tuple(as_list(exported[slot]) for slot in self.specs)


class BufferStore(ListStore):
    """XLA makes one buffer of each list, which can leave compiled code only as a dense tensor."""

    def _element_shape(self, slot: str, like: Values) -> Any:
        return tf.cast(shape_of(like[slot]) if slot in like else self.specs[slot].shape.as_list(), tf.int32)

    def export(self, content: Checkpoints) -> Values:
        buffers = {}
        for (slot, spec), items in zip(self.specs.items(), content):
            buffers[slot] = tf.raw_ops.TensorListStack(
                input_handle=items, element_shape=-1, element_dtype=spec.dtype
            )
            buffers[slot].set_shape(tf.TensorShape([self.size]).concatenate(spec.shape))
        return buffers


@dataclasses.dataclass(frozen=True)
class OffloadStore(Store):
    """On the host or in files. Its content is their receipt, and `expected` their number if that is known."""

    offload: Offload
    expected: Count

    def reserve(self, like: Values) -> Checkpoints:
        return receipts.none()

    def save(self, content: Checkpoints, index: Count, entries: Values) -> Checkpoints:
        return receipts.put(content, self.offload, self.expected, [entries[slot] for slot in self.specs])

    def load(self, content: Checkpoints, index: Count) -> Values:
        if not self.specs:
            return {}
        entries = dict(zip(self.specs, receipts.get(content, index, [s.dtype for s in self.specs.values()])))
        for slot, spec in self.specs.items():
            entries[slot].set_shape(spec.shape)
        return entries

    def export(self, content: Checkpoints) -> Values:
        return {"receipt": receipts.settled(content)}

    def adopt(self, exported: Values) -> Checkpoints:
        return exported["receipt"]


def store_for(specs: Mapping[str, tf.TensorSpec], size: int | None, emitter: Emitter) -> Store:
    if emitter.xla:
        return BufferStore(FrozenDict(specs), size)
    return ListStore(
        FrozenDict(specs), size, grows=size is None or size > emitter.target.longest_reserved_list
    )
