"""Small helpers on tensors that the packages share."""

import contextlib
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeAlias

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.errors import LoopgradTypeError
from loopgrad._base.notes import Mark
from loopgrad._base.tf_private import tf_values

# Tensors by slot name. Every step, kernel and op in loopgrad takes and returns one of these.
Values = dict[str, tf.Tensor]
# For fields that may be left out. Nothing changes a dict of values that it was given.
NO_VALUES: Values = {}
# A number of steps: known while tracing, or not.
Count: TypeAlias = int | tf.Tensor


def is_inexact(dtype: tf.DType) -> bool:
    return dtype.is_floating or dtype.is_complex


def is_differentiable(dtype: tf.DType) -> bool:
    return is_inexact(dtype) or dtype == tf.variant


def spec_of(tensor: tf.Tensor) -> tf.TensorSpec:
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def with_length(length: int | None, like: tf.Tensor | tf.TensorSpec) -> tf.TensorSpec:
    """The spec of `like`, with another length along axis 0."""
    return tf.TensorSpec(tf.TensorShape([length]).concatenate(like.shape[1:]), like.dtype)


def dimension(tensor: tf.Tensor, axis: int) -> Count:
    """The length of an axis, as a Python integer if it is known."""
    known = None if tensor.shape.rank is None else tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def shape_of(tensor: tf.Tensor) -> Any:
    """A shape argument for TensorFlow ops that keeps all that is known statically."""
    if tensor.shape.rank is None:
        return tf.shape(tensor)
    return [dimension(tensor, axis) for axis in range(tensor.shape.rank)]


def smaller(first: Count, second: Count) -> Count:
    if tf.is_tensor(first):
        return tf.minimum(first, second)
    return tf.minimum(second, first) if tf.is_tensor(second) else min(first, second)


def larger(first: Count, least: int) -> Count:
    return tf.maximum(first, least) if tf.is_tensor(first) else max(first, least)


def prepend(size: Count, shape: Any) -> Any:
    return [size, *shape] if isinstance(shape, list) else tf.concat([[size], shape], 0)


def check(condition: tf.Tensor, *message: Any) -> tf.Operation | None:
    """Assert at run time. XLA drops assertions, so this only acts outside compiled code."""
    if tf.executing_eagerly():
        return tf.debugging.Assert(condition, list(message))
    return assertion(condition, *message, name=Mark.CHECK.value)


def assertion(condition: tf.Tensor, *message: Any, name: str | None = None) -> tf.Operation:
    """Write an `Assert` op whose error is its message and a few of the user's lines."""
    with source.short_tracebacks():
        return tf.raw_ops.Assert(condition=condition, data=list(message), name=name)


def after(dependencies: list[Any], values: Any) -> Any:
    """A nest of tensors, available only once `dependencies` have run."""
    if tf.executing_eagerly() or not dependencies:
        return values
    with tf.control_dependencies(dependencies):
        return tf.nest.map_structure(tf.identity, values)


def as_tensor(name: str, value: Any) -> tf.Tensor:
    """`value` as a dense tensor. A variable is read."""
    if not isinstance(value, tf.RaggedTensor | tf.SparseTensor | tf.TensorArray):
        with contextlib.suppress(TypeError, ValueError):
            return tf.convert_to_tensor(value)
    raise LoopgradTypeError(
        f"{name} is a {type(value).__name__}, which is not a dense tensor. Use a tensor, a variable or a "
        "NumPy array of numbers."
    )


def leaves_with_paths(nest: Any) -> list[tuple[tuple[Any, ...], Any]]:
    return list(zip(tf_values.leaf_paths(nest), tf.nest.flatten(nest)))


def leaves_with_names(nest: Any, root: str) -> list[tuple[str, Any]]:
    """Each leaf with its place as users would write it: `init['h'][0]`."""

    def name(path: tuple[Any, ...]) -> str:
        text, node = root, nest
        for key in path:
            is_field = isinstance(key, str) and not isinstance(node, Mapping)
            text += f".{key}" if is_field else f"[{key!r}]"
            node = getattr(node, key, None) if is_field else node and node[key]
        return text

    return [(name(path), leaf) for path, leaf in leaves_with_paths(nest)]


def element(vector: tf.Tensor, position: int) -> tf.Tensor:
    """One entry of an index vector, straight from the op that packed it if there is one."""
    if (known := tf.get_static_value(vector)) is not None:
        return tf.constant(known[position])
    return vector.op.inputs[position] if vector.op.type == "Pack" else vector[position]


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
    paddings = tf.stack([tf.zeros_like(missing), missing], 1)
    padded = tf.pad(tensor, paddings, constant_values=tf.zeros([], tensor.dtype))
    if tensor.shape.rank is not None:
        padded.set_shape([None if i == axis else size for i, size in enumerate(tensor.shape)])
    return padded


def at_least_single(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


def largest(tensor: tf.Tensor) -> tf.Tensor:
    """Its greatest magnitude as a float64. That is infinity if an entry is NaN, which XLA passes over."""
    sizes = tf.abs(tf.cast(tensor, at_least_single(tensor.dtype) if is_inexact(tensor.dtype) else tf.float64))
    sizes = tf.where(tf.math.is_nan(sizes), tf.constant(float("inf"), sizes.dtype), sizes)
    return tf.cast(tf.maximum(tf.reduce_max(sizes), 0), tf.float64)


def epsilon(dtype: tf.DType) -> float:
    """The gap between 1 and the next number."""
    return 2.0 ** -{tf.float64: 52, tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}[dtype.real_dtype]


def are_known(specs: Iterable[tf.TensorSpec | tf.Tensor]) -> bool:
    """Tell whether all their shapes are known while tracing."""
    return all(spec.shape.is_fully_defined() for spec in specs)


def among(values: Mapping[str, Any], slots: Container[str]) -> dict[str, Any]:
    return {slot: value for slot, value in values.items() if slot in slots}


def without(values: Mapping[str, Any], slots: Container[str]) -> dict[str, Any]:
    return {slot: value for slot, value in values.items() if slot not in slots}


def or_zeros(cotangents: Values, slot: str, outputs: Values) -> tf.Tensor:
    """Give an output's cotangent, for code that has to be given one."""
    return cotangents[slot] if slot in cotangents else tf.zeros_like(outputs[slot])


def map_tensors(change: Callable[[Any], Any], nest: Any) -> Any:
    """Change each leaf of a nest, and each part of a composite tensor in it other than a variable."""

    def within(leaf: Any) -> Any:
        is_composite = isinstance(leaf, tf_values.CompositeTensor) and not isinstance(leaf, tf.Variable)
        return tf.nest.map_structure(change, leaf, expand_composites=True) if is_composite else change(leaf)

    return tf.nest.map_structure(within, nest)
