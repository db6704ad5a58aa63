"""TensorArrays as carries."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import LoopgradTypeError, UnsupportedError
from loopgrad._base.tf_private import tf_values
from loopgrad._ir import ops
from loopgrad._ir.lists import written_into
from loopgrad._tracing import eager_arrays
from loopgrad._tracing.reader import Reader
from loopgrad._tracing.trace import TracedStep


class ArrayLeaf:
    """Carried as its list, or, where XLA runs the loop, as the stacked tensor that XLA makes of a list."""

    def __init__(self, name: str, array: tf.TensorArray) -> None:
        if array.handle is not None:
            raise UnsupportedError(
                f"{name} is a TensorFlow 1 TensorArray. Call tf.compat.v1.enable_control_flow_v2() first."
            )
        self.name, self.array, self.element_shape = name, array, array.element_shape
        self.spec = tf.TensorSpec([], tf.variant)
        # An eager array does not note the shape of what `unstack` put in it.
        shapes = {element.shape for element in tf_values.eager_elements(array) or () if element is not None}
        if len(shapes) == 1 and tf_values.infers_shape(array):
            self.element_shape = shapes.pop()

    def make_dense(self) -> None:
        if self.array.dynamic_size:
            raise UnsupportedError(
                f"{self.name} has dynamic_size=True, but under XLA shapes must stay fixed. Give it a size, "
                "or do not force compiling."
            )
        if self.element_shape.is_fully_defined():
            size = tf.get_static_value(self.array.size())
            self.spec = tf.TensorSpec([size, *self.element_shape], self.array.dtype)

    def dense_spec(self) -> tf.TensorSpec | None:
        """That of its rows as one tensor, if they are sure to make one of a known shape."""
        if self.array.dynamic_size or not (
            self.element_shape.is_fully_defined() and self.array.dtype in ops.PLAIN
        ):
            return None
        size = tf_values.static_value(self.array.size())
        return tf.TensorSpec([int(size), *self.element_shape], self.array.dtype) if size else None

    def specs(self) -> list[tf.TensorSpec]:
        return [self.spec]

    def pack(self, tensors: Sequence[tf.Tensor]) -> tf.TensorArray:
        (flow,) = tensors
        if self.spec.dtype != tf.variant and tf.executing_eagerly():
            return tf_values.eager_array(self.array, tf.unstack(flow), self.element_shape)
        if self.spec.dtype != tf.variant:
            flow = tf.raw_ops.TensorListFromTensor(tensor=flow, element_shape=self._known_shape)
        if not tf.executing_eagerly():
            return tf_values.array_with_flow(self.array, flow, self.element_shape)
        size = int(tf.raw_ops.TensorListLength(input_handle=flow))
        if self.element_shape.is_fully_defined() and size:
            elements = tf.unstack(self._stacked(flow))
        else:
            options = {"input_handle": flow, "element_shape": -1, "element_dtype": self.array.dtype}
            elements = [tf.raw_ops.TensorListGetItem(index=i, **options) for i in range(size)]
        return tf_values.eager_array(self.array, elements, self.element_shape)

    @property
    def _known_shape(self) -> Any:
        if self.element_shape.rank is None:
            return -1
        return tf.constant([-1 if size is None else size for size in self.element_shape], tf.int32)

    def _stacked(self, flow: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.TensorListStack(
            input_handle=flow, element_shape=self._known_shape, element_dtype=self.array.dtype
        )

    def unpack(self, array: tf.TensorArray) -> list[tf.Tensor]:
        elements = tf_values.eager_elements(array)
        flow = (
            array.flow
            if elements is None
            else eager_arrays.listed(elements, self._known_shape, self.array.dtype)
        )
        if self.spec.dtype == tf.variant:
            return [flow]
        if (
            not array.element_shape.is_fully_defined()
            and tf.is_symbolic_tensor(flow)
            and flow.op.type == "TensorListReserve"
        ):
            return [tf.zeros(self.spec.shape, array.dtype)]  # XLA cannot stack a list that was never written.
        return [tf.ensure_shape(self._stacked(flow), self.spec.shape)]

    def accept(self, array: Any) -> list[tf.Tensor]:
        if not isinstance(array, tf.TensorArray) or array.dtype != self.array.dtype:
            raise LoopgradTypeError(
                f"{self.name} enters the body as a TensorArray of {self.array.dtype.name} and leaves it as "
                f"{array!r}. Return the array that its write method gives."
            )
        self.element_shape = array.element_shape
        return self.unpack(array)


def is_only_written(traced: TracedStep, slot: str) -> bool:
    """Whether neither the step nor its gradient reads an element of the list that it carries in `slot`."""
    step = traced.step
    # A custom gradient may use a read that no result needs.
    program = Reader().whole(traced.trace.graph) if step.gradient.is_custom else step.program
    return written_into(program, {step.program.labels.index(slot)}) == {step.outputs.index(slot)}
