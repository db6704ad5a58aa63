"""An eager TensorArray is a Python list, which a traced body cannot index."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import is_inexact
from loopgrad._base.tf_private import tf_tapes, tf_values
from loopgrad._ir import ops
from loopgrad._tracing import escapes


def listed(elements: Sequence[tf.Tensor | None], element_shape: Any, dtype: tf.DType) -> tf.Tensor:
    """A list of these, as one op. TensorFlow has no forward mode for the ops that write to a list."""
    written = {index: element for index, element in enumerate(elements) if element is not None}

    def build(*items: tf.Tensor) -> tf.Tensor:
        flow = tf.raw_ops.TensorListReserve(
            element_shape=element_shape, num_elements=len(elements), element_dtype=dtype
        )
        for index, item in zip(written, items):
            flow = tf.raw_ops.TensorListSetItem(input_handle=flow, index=index, item=item)
        return flow

    def split(cotangent: tf.Tensor) -> list[tf.Tensor]:
        return [
            tf.raw_ops.TensorListGetItem(
                input_handle=cotangent, index=i, element_shape=tf.shape(item), element_dtype=item.dtype
            )
            for i, item in written.items()
        ]

    def linear(*items: tf.Tensor) -> list[tf.Tensor]:
        with tf_tapes.stop_recording():
            flow = build(*items)
        tf_tapes.record_operation("LoopgradList", [flow], list(items), split, linear)
        return [flow]

    items = written.values()
    return linear(*items)[0] if tf.executing_eagerly() and is_inexact(dtype) else build(*items)


@contextlib.contextmanager
def readable(body: Any) -> Iterator[None]:
    """Meanwhile, the eager arrays that `body` can reach also take a symbolic index."""
    arrays = [array for array, _, _ in escapes.reachable(body) if isinstance(array, tf.TensorArray)]
    arrays = [array for array in arrays if tf_values.eager_elements(array) is not None]
    for array in arrays:
        vars(array).update(_readers(array))
    try:
        yield
    finally:
        for array, name in itertools.product(arrays, ("read", "gather")):
            vars(array).pop(name, None)


def _readers(array: tf.TensorArray) -> dict[str, Callable[..., tf.Tensor]]:
    elements = tf_values.eager_elements(array) or []
    written = [element.shape for element in elements if element is not None]
    shape = written[0] if len(set(written)) == 1 else array.element_shape
    # Outside the body, where a tape sees it. XLA can take a dense tensor.
    is_dense = len(written) == len(elements) and len(set(written)) == 1 and array.dtype in ops.PLAIN
    known = tf.constant(shape.as_list(), tf.int32) if shape.is_fully_defined() else -1
    rows = tf.stack(elements) if is_dense else listed(elements, known, array.dtype)

    def reader(name: str) -> Callable[..., tf.Tensor]:
        def read(*args: Any, **kwargs: Any) -> tf.Tensor:
            if not tf.executing_eagerly() and tf_values.has_cleared_elements(array):
                raise UnsupportedError(
                    "The body reads a TensorArray of which an element has been read and cleared already. "
                    "Make it with clear_after_read=False."
                )
            if is_dense and not tf.executing_eagerly():
                return _gathered(rows, *args, **kwargs)
            # Another thread may use the array eagerly.
            own = array if tf.executing_eagerly() else tf_values.array_with_flow(array, rows, shape)
            return getattr(tf.TensorArray, name)(own, *args, **kwargs)

        return read

    return {name: reader(name) for name in ("read", "gather")}


def _gathered(rows: tf.Tensor, index: Any = None, name: str | None = None, indices: Any = None) -> tf.Tensor:
    """It takes the arguments of `read`, and those of `gather`."""
    return tf.gather(rows, indices if index is None else index, name=name)
