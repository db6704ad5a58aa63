"""Makes the ops on the lists behind TensorArrays. A `shape` is an element's, or None if it is unknown."""

from typing import Any

import tensorflow as tf


def _vector(shape: Any) -> Any:
    if isinstance(shape, tf.TensorShape) and shape.rank is not None:
        return tf.constant([-1 if length is None else length for length in shape], tf.int32)
    return -1 if shape is None or isinstance(shape, tf.TensorShape) else tf.cast(shape, tf.int32)


def reserve(count: Any, dtype: tf.DType, shape: Any) -> tf.Tensor:
    return tf.raw_ops.TensorListReserve(element_shape=_vector(shape), num_elements=count, element_dtype=dtype)


def get(items: tf.Tensor, index: Any, dtype: tf.DType, shape: Any = None) -> tf.Tensor:
    options = {"element_shape": _vector(shape), "element_dtype": dtype}
    return tf.raw_ops.TensorListGetItem(input_handle=items, index=index, **options)


def put(items: tf.Tensor, index: Any, item: tf.Tensor, grows: bool = False) -> tf.Tensor:
    options = {"index": index, "item": item, "resize_if_index_out_of_bounds": grows}
    return tf.raw_ops.TensorListSetItem(input_handle=items, **options)


def stack(items: tf.Tensor, dtype: tf.DType, shape: Any = None, count: int = -1) -> tf.Tensor:
    options = {"element_shape": _vector(shape), "element_dtype": dtype, "num_elements": count}
    return tf.raw_ops.TensorListStack(input_handle=items, **options)


def unstack(rows: tf.Tensor, shape: Any = None) -> tf.Tensor:
    return tf.raw_ops.TensorListFromTensor(tensor=rows, element_shape=_vector(shape))


def length(items: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.TensorListLength(input_handle=items)


def reserve_like(items: tf.Tensor, count: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Make an empty list whose elements have the shape of those of `items`."""
    return reserve(count, dtype, tf.raw_ops.TensorListElementShape(input_handle=items, shape_type=tf.int32))


def empty(dtype: tf.DType) -> tf.Tensor:
    """Make a list of scalars that grows as they are pushed."""
    shape = _vector(tf.TensorShape([]))
    return tf.raw_ops.EmptyTensorList(element_shape=shape, max_num_elements=-1, element_dtype=dtype)
