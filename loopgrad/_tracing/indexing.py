"""Which entries of a tensor a slice or a gather reads."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._tensors import Count, dimension

INDEXERS = frozenset({"StridedSlice", "Slice", "GatherV2", "ResourceGather", "GatherNd", "ResourceGatherNd"})


@dataclasses.dataclass
class Cut:
    """What a strided slice takes along one axis: one entry (`single`), or a range."""

    axis: int
    position: int  # In the op's begin, end and strides.
    result_axis: int
    single: bool
    from_start: bool
    to_end: bool


def cuts(attrs: Mapping[str, Any], rank: int, length: int) -> list[Cut]:
    """Decode the masks of a strided slice with `length` entries in its index."""

    def flag(mask: str, position: int) -> bool:
        return bool(attrs[f"{mask}_mask"].i >> position & 1)

    named = sum(not flag("ellipsis", i) and not flag("new_axis", i) for i in range(length))
    found, axis, result_axis = [], 0, 0
    for i in range(length):
        if flag("ellipsis", i):
            axis, result_axis = axis + rank - named, result_axis + rank - named
        elif flag("new_axis", i):
            result_axis += 1
        else:
            found.append(Cut(axis, i, result_axis, flag("shrink_axis", i), flag("begin", i), flag("end", i)))
            axis, result_axis = axis + 1, result_axis + (not found[-1].single)
    return found


def element(vector: tf.Tensor, position: int) -> tf.Tensor:
    """One entry of an index vector, straight from the op that packed it if there is one."""
    if (known := tf.get_static_value(vector)) is not None:
        return tf.constant(known[position])
    return vector.op.inputs[position] if vector.op.type == "Pack" else vector[position]


def lookups(
    op_type: str, attrs: Mapping[str, Any], inputs: Sequence[Any]
) -> list[tuple[int, tf.Tensor, bool]]:
    """The indices at which the op fails if they are out of range: (axis, indices, may be negative).

    `inputs[0]` is the tensor that is indexed, a variable's value in place of its handle.
    """
    rank = inputs[0].shape.rank if op_type in INDEXERS or "CrossEntropy" in op_type else None
    if rank is None:
        return []
    if op_type == "StridedSlice" and inputs[1].shape[0] is not None:
        found = cuts(attrs, rank, inputs[1].shape[0])
        return [(cut.axis, element(inputs[1], cut.position), True) for cut in found if cut.single]
    if op_type == "ResourceGather":
        return [(attrs["batch_dims"].i, inputs[1], False)]
    if op_type == "GatherV2" and (axis := tf.get_static_value(inputs[2])) is not None:
        return [(int(axis) % rank, inputs[1], False)]
    if op_type.endswith("GatherNd") and inputs[1].shape[-1] is not None:
        return [(axis, inputs[1][..., axis], False) for axis in range(inputs[1].shape[-1])]
    if op_type == "SparseSoftmaxCrossEntropyWithLogits":
        return [(1, inputs[1], False)]
    return []


def ignores_bad_indices(attrs: Mapping[str, Any]) -> bool:
    return "bad_indices_policy" in attrs and attrs["bad_indices_policy"].s == b"IGNORE"


def run_along(tensor: tf.Tensor, axis: int, start: Count, length: Count) -> tf.Tensor:
    """`length` entries of one axis from `start` on."""
    axes = range(tensor.shape.rank)
    sizes = [length if i == axis else dimension(tensor, i) for i in axes]
    return tf.slice(tensor, [start if i == axis else 0 for i in axes], sizes)


def nonempty(tensor: tf.Tensor, axis: int) -> tf.Tensor:
    """`tensor`, with one entry of zeros along `axis` if it has none."""
    length: Count = dimension(tensor, axis)
    if isinstance(length, int) and length > 0:
        return tensor
    missing = tf.one_hot(axis, tf.rank(tensor), dtype=tf.int32) * tf.maximum(1 - length, 0)
    padded = tf.pad(tensor, tf.stack([tf.zeros_like(missing), missing], 1), constant_values=_zero(tensor))
    if tensor.shape.rank is not None:
        padded.set_shape([None if i == axis else size for i, size in enumerate(tensor.shape)])
    return padded


def _zero(tensor: tf.Tensor) -> tf.Tensor:
    return tf.zeros([], tensor.dtype)
