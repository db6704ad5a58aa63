"""Has a body read the rows of a closed-over TensorArray from one dense tensor.

XLA can take that, and a step's gradient is then one row, and not a whole list.
"""

import tensorflow as tf

from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes, tf_values
from loopgrad._ir import ops
from loopgrad._ir.program import Gradient
from loopgrad._tracing import reader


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
    known = tf.constant(shape.as_list(), tf.int32)
    return tf.raw_ops.TensorListStack(input_handle=items, element_shape=known, element_dtype=row.dtype)


def gather_instead(graph: tf.Graph, is_nested: bool) -> None:
    """Rewire the finished `graph` of a body. It is called where the loop is."""
    for items, inner in list(graph.captures):
        if items.dtype != tf.variant or tf_tapes.has_tangent(items):
            continue
        # What an enclosing loop closes over in turn would be stacked at each of its steps.
        if is_nested and (not tf.is_symbolic_tensor(items) or items.op.type == "Placeholder"):
            continue
        reads = [op for op in inner.consumers() if op.type == "TensorListGetItem"]
        if (
            not reads
            or len(reads) < len(inner.consumers())
            or reads[0].outputs[0].dtype not in {*ops.PLAIN, tf.string}
        ):
            continue
        if any(map(_is_overridden, reads)) or (rows := _rows(items, reads)) is None:
            continue
        with graph.as_default(), tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
            for read in reads:
                with tf.control_dependencies(read.control_inputs):
                    new = tf.gather(graph.capture(rows), read.inputs[1])
                new.set_shape(read.outputs[0].shape)
                tf_graphs.reroute(read.outputs[0], new)
