"""TensorArrays that a body carries or closes over. An eager one is a Python list, which it cannot index."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.errors import LoopgradTypeError, UnsupportedError
from loopgrad._base.tensors import is_inexact
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes, tf_values
from loopgrad._ir import ops
from loopgrad._ir.program import Gradient
from loopgrad._ir.reads import written_into
from loopgrad._tracing import escapes, reader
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
        is_plain = self.element_shape.is_fully_defined() and self.array.dtype in ops.PLAIN
        if self.array.dynamic_size or not is_plain:
            return None
        size = tf_values.static_value(self.array.size())
        return tf.TensorSpec([int(size), *self.element_shape], self.array.dtype) if size else None

    def is_uniform(self, shapes_stay: bool) -> bool:
        """Tell whether its rows have one shape, given whether the other carries keep theirs."""
        return self.element_shape.is_fully_defined() or (shapes_stay and tf_values.infers_shape(self.array))

    def specs(self) -> list[tf.TensorSpec]:
        return [self.spec]

    def pack(self, tensors: Sequence[tf.Tensor]) -> tf.TensorArray:
        (flow,), shape, dtype = tensors, self.element_shape, self.array.dtype
        if not tf.executing_eagerly():
            flow = flow if flow.dtype == tf.variant else tensor_lists.unstack(flow, shape)
            return tf_values.array_with_flow(self.array, flow, shape)
        if flow.dtype != tf.variant:
            elements = tf.unstack(flow)
        elif (size := int(tensor_lists.length(flow))) and shape.is_fully_defined():
            elements = tf.unstack(tensor_lists.stack(flow, dtype, shape))
        else:
            elements = [tensor_lists.get(flow, i, dtype) for i in range(size)]
        return tf_values.eager_array(self.array, elements, shape)

    def unpack(self, array: tf.TensorArray) -> list[tf.Tensor]:
        elements, shape = tf_values.eager_elements(array), self.element_shape
        flow = array.flow if elements is None else listed(elements, shape, array.dtype)
        if self.spec.dtype == tf.variant:
            return [flow]
        is_new = tf.is_symbolic_tensor(flow) and flow.op.type == "TensorListReserve"
        if is_new and not array.element_shape.is_fully_defined():
            return [tf.zeros(self.spec.shape, array.dtype)]  # XLA cannot stack a list that was never written.
        return [tf.ensure_shape(tensor_lists.stack(flow, array.dtype, shape), self.spec.shape)]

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


def listed(elements: Sequence[tf.Tensor | None], element_shape: Any, dtype: tf.DType) -> tf.Tensor:
    """A list of these, as one op. TensorFlow has no forward mode for the ops that write to a list."""
    written = {index: element for index, element in enumerate(elements) if element is not None}

    def build(*items: tf.Tensor) -> tf.Tensor:
        flow = tensor_lists.reserve(len(elements), dtype, element_shape)
        for index, item in zip(written, items):
            flow = tensor_lists.put(flow, index, item)
        return flow

    def split(cotangent: tf.Tensor) -> list[tf.Tensor]:
        return [tensor_lists.get(cotangent, i, item.dtype, tf.shape(item)) for i, item in written.items()]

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
    known = shape if shape.is_fully_defined() else None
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


def _is_overridden(op: tf.Operation) -> bool:
    return reader.gradient_of(op) is not Gradient.BUILT_IN


def _rows(items: tf.Tensor, reads: list[tf.Operation]) -> tf.Tensor | None:
    """The list as one tensor, if its rows are sure to have one shape."""
    row = reads[0].outputs[0]
    if tf.is_symbolic_tensor(items) and items.op.type == "TensorListFromTensor":
        source = items.op.inputs[0]
        if _is_overridden(items.op):
            return None
        # A tape may have been told to overlook the list.
        tapes = {(tf_tapes.is_watched(t), tf_tapes.may_differentiate_twice([t])) for t in (source, items)}
        return source if len(tapes) == 1 else None
    data = tf_values.handle_data(items)
    shape = tf.TensorShape(data and data.shape_and_type[0].shape)
    if not (shape.is_fully_defined() and all(read.outputs[0].shape == shape for read in reads)):
        return None
    return tensor_lists.stack(items, row.dtype, shape)


def gather_instead(graph: tf.Graph, is_nested: bool) -> None:
    """Have the finished `graph` of a body read a closed-over list's rows from one dense tensor.

    XLA can take that, and a step's gradient is then one row, and not a whole list.
    """
    for items, inner in list(graph.captures):
        if items.dtype != tf.variant or tf_tapes.has_tangent(items):
            continue
        # What an enclosing loop closes over in turn would be stacked at each of its steps.
        if is_nested and (not tf.is_symbolic_tensor(items) or items.op.type == "Placeholder"):
            continue
        reads = [op for op in inner.consumers() if op.type == "TensorListGetItem"]
        is_only_read = reads and len(reads) == len(inner.consumers())
        if not is_only_read or reads[0].outputs[0].dtype not in {*ops.PLAIN, tf.string}:
            continue
        if any(map(_is_overridden, reads)) or (rows := _rows(items, reads)) is None:
            continue
        with graph.as_default(), tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
            for read in reads:
                with tf.control_dependencies(read.control_inputs):
                    new = tf.gather(graph.capture(rows), read.inputs[1])
                new.set_shape(read.outputs[0].shape)
                tf_graphs.reroute(read.outputs[0], new)
