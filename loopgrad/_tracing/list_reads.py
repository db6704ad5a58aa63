"""Has a body read the rows of a closed-over TensorArray from one dense tensor.

XLA can take that, and a step's gradient is then one row, and not a whole list.
"""

import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._ir import ops


def _element_shape(items: tf.Tensor, reads: list[tf.Operation]) -> tf.Tensor | None:
    """The shape that all the list's rows are sure to have, if there is one."""
    if tf.is_symbolic_tensor(items) and items.op.type == "TensorListFromTensor":
        return tf.shape(items.op.inputs[0])[1:]
    data = tf_private.handle_data(items)
    shape = tf.TensorShape(data and data.shape_and_type[0].shape)
    is_read_so = shape.is_fully_defined() and all(read.outputs[0].shape == shape for read in reads)
    return tf.constant(shape.as_list(), tf.int32) if is_read_so else None


def gather_instead(graph: tf.Graph) -> None:
    """Rewire the finished `graph` of a body. It is called where the loop is."""
    for items, inner in list(graph.captures):
        if items.dtype != tf.variant or tf_private.has_tangent(items):
            continue
        reads = [op for op in inner.consumers() if op.type == "TensorListGetItem"]
        if not reads or len(reads) < len(inner.consumers()) or reads[0].outputs[0].dtype not in ops.PLAIN:
            continue
        if (
            any(tf_private.gradient_rule(op) for op in reads)
            or (shape := _element_shape(items, reads)) is None
        ):
            continue
        row = reads[0].outputs[0]
        rows = tf.raw_ops.TensorListStack(input_handle=items, element_shape=shape, element_dtype=row.dtype)
        if tf.is_symbolic_tensor(items) and items.op.type == "TensorListFromTensor":
            rows.set_shape(items.op.inputs[0].shape)
        with graph.as_default(), tf_private.stop_recording(), tf_private.without_op_callbacks():
            for read in reads:
                with tf.control_dependencies(read.control_inputs):
                    new = tf.gather(graph.capture(rows), read.inputs[1])
                new.set_shape(read.outputs[0].shape)
                _reroute(read.outputs[0], new)


def _reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    for op in dict.fromkeys(old.consumers()):
        for position in [i for i, operand in enumerate(op.inputs) if operand is old]:
            tf_private.replace_input(op, position, new)
