"""What TensorFlow knows of a tensor, a nest, a variable's handle and a TensorArray."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tf_private import tf_graphs
from loopgrad._base.tf_private.names import private

nest = private("util.nest", "yield_flat_paths flatten_up_to")
tensor_util = private("framework.tensor_util", "try_evaluate_constant")
handle_data_util = private(
    "ops.handle_data_util", "get_resource_handle_data copy_handle_data set_handle_data"
)
resource_variable_ops = private("ops.resource_variable_ops", "VariableSpec variable_accessed")
eager = private("eager.context", "anonymous_name context")
execute = private("eager.execute", "quick_execute")
private("framework.ops", "EagerTensor._handle_data")
private(
    "ops.tensor_array_ops",
    "TensorArray._implementation TensorArray._infer_shape _EagerTensorArray._tensor_array "
    "_EagerTensorArray._previously_read_indices _GraphTensorArrayV2._dynamic_size _GraphTensorArrayV2._size "
    "_GraphTensorArrayV2._element_shape",
)
# The base class of ragged and sparse tensors and of extension types.
CompositeTensor = private("framework.composite_tensor", "CompositeTensor").CompositeTensor
# What `tf.constant(0.0)` gives under NumPy's promotion rules.
WeakTensor = private("framework.weak_tensor", "WeakTensor").WeakTensor

# Reading a variable through its handle does not tell tapes and enclosing functions about it.
variable_accessed = resource_variable_ops.variable_accessed

# tf.nest has no paths, which error messages need, and cannot stop at a shallower nest's leaves.
leaf_paths = nest.yield_flat_paths

flatten_up_to = nest.flatten_up_to

# What shape inference knows of a variant's content: a list's elements, a sparse matrix's shape.
copy_handle_data = handle_data_util.copy_handle_data

set_handle_data = handle_data_util.set_handle_data


def _content(handle: tf.Tensor) -> Any:
    """Look up what shape inference knows of what a variant or a resource holds, or None."""
    symbolic = tf.is_symbolic_tensor(handle)
    data = handle_data_util.get_resource_handle_data(handle) if symbolic else handle._handle_data
    return data if data is not None and data.is_set and data.shape_and_type else None


def handle_data(tensor: tf.Tensor) -> Any:
    """What is known of a variant's content, or None."""
    return _content(tensor) if tensor.dtype == tf.variant else None


def static_value(tensor: tf.Tensor) -> Any:
    """As `tf.get_static_value`, which does not see through `tf.shape(x)[0]` and arithmetic on it."""
    known = tf.get_static_value(tensor)
    return tensor_util.try_evaluate_constant(tensor) if known is None else known


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """The spec of the value behind a resource handle, or None if it holds no single tensor."""
    data = _content(handle)
    if data is None or len(data.shape_and_type) != 1:
        return None
    return tf.TensorSpec(tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype)


def variable_arguments() -> Iterator[tf.Tensor]:
    """Yield the handles of the variables that were passed to the functions being traced.

    Until its trace ends, a function has them as its first captures.
    """
    graph = tf.compat.v1.get_default_graph()
    while tf_graphs.is_function_graph(graph):
        specs = tf.nest.flatten(graph.structured_input_signature)
        count = len({spec.alias_id for spec in specs if isinstance(spec, resource_variable_ops.VariableSpec)})
        yield from [external for external, _ in graph.captures if external.dtype == tf.resource][:count]
        graph = graph.outer_graph


def anonymous_variable(value: tf.Tensor) -> tf.Tensor:
    """The handle of a variable that lasts for one run of the graph. `tf.Variable` would be lifted out."""
    handle = tf.raw_ops.VarHandleOp(dtype=value.dtype, shape=value.shape, shared_name=eager.anonymous_name())
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle


def array_with_flow(array: tf.TensorArray, flow: tf.Tensor, element_shape: tf.TensorShape) -> tf.TensorArray:
    """A graph TensorArray with the settings of `array` (which may be an eager one) over the list `flow`."""
    new = tf.TensorArray(array.dtype, flow=flow, infer_shape=infers_shape(array))
    new._implementation._dynamic_size = array.dynamic_size
    new._implementation._element_shape = [element_shape]
    if not array.dynamic_size:
        elements = eager_elements(array)
        size = array._implementation._size if elements is None else len(elements)
        new._implementation._size = None if size is None else tf.get_static_value(size)
    return new


def eager_array(
    array: tf.TensorArray, elements: list[tf.Tensor], element_shape: tf.TensorShape
) -> tf.TensorArray:
    """An eager TensorArray with the settings of `array`. Writing the elements one by one would be slow."""
    shapes = {"infer_shape": infers_shape(array), "element_shape": element_shape}
    new = tf.TensorArray(array.dtype, 0, array.dynamic_size, False, **shapes)
    new._implementation._tensor_array = elements
    return new


def infers_shape(array: tf.TensorArray) -> bool:
    """Whether all the elements must have one shape."""
    return array._infer_shape


def eager_elements(array: tf.TensorArray) -> list[tf.Tensor | None] | None:
    """The Python list behind an eager TensorArray (None where unwritten), or None for a graph one."""
    return getattr(array._implementation, "_tensor_array", None)


def has_cleared_elements(array: tf.TensorArray) -> bool:
    """Whether an eager TensorArray has let go of an element, on its being read."""
    own = array._implementation
    return any(own._tensor_array[index] is None for index in own._previously_read_indices)


def run_eagerly(op: tf.Operation, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Run an op of a graph on these values, on the host."""
    attrs = tuple(x for attr in op.op_def.attr for x in (attr.name, op.get_attr(attr.name)))
    with tf.init_scope(), tf.device("CPU:0"):
        tensors = [tf.constant(value, like.dtype) for value, like in zip(inputs, op.inputs)]
        results = execute.quick_execute(op.type.encode(), len(op.outputs), tensors, attrs, eager.context())
    return [np.asarray(result) for result in results]
