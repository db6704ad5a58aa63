"""Computes, while tracing, the indices of a body that depend only on constants, and the shapes that follow.

A ragged tensor or a boolean mask has such indices. Their number would otherwise be known only at run time.
"""

import contextlib
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes, tf_values
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._tracing import reader

# A larger tensor is not written into a graph.
_MOST_ENTRIES = 2**22
_MEASURES: dict[str, Any] = {"Shape": list, "ShapeN": list, "Size": np.prod, "Rank": len}


def fold(graph: tf.Graph) -> None:
    """Put constants in place of such indices in a body's graph, if any has an unknown shape."""
    operations, values = graph.get_operations(), _Values()
    open_ = (op for op in operations if _is_computable(op) and not _has_shapes(op))
    if not any(op.type not in _MEASURES and values.of(op.outputs[0]) is not None for op in open_):
        return
    values = _Values()
    with graph.as_default(), tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        for op in (op for op in operations if op.inputs and op.outputs):
            if values.of(op.outputs[0]) is not None:
                for tensor in op.outputs:
                    tensor.set_shape((constant := tf.constant(values.of(tensor), tensor.dtype)).shape)
                    tf_graphs.reroute(tensor, constant)
            elif _is_plain(op) and not _has_shapes(op):
                _infer_shapes(op, values)


def _has_shapes(op: tf.Operation) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in op.outputs)


def _is_plain(op: tf.Operation) -> bool:
    is_pure = ops.kind_of(op.type, op.op_def.is_stateful) is Kind.PURE and op.type in reader.RAW_OPS
    is_opaque = "PyFunc" in op.type or "Placeholder" in op.type or tf_graphs.function_names(op.node_def.attr)
    return is_pure and not is_opaque and all(t.dtype in ops.PLAIN for t in (*op.inputs, *op.outputs))


def _is_index(tensor: tf.Tensor) -> bool:
    return tensor.dtype in ops.INDEX | ops.BOOL


def _is_computable(op: tf.Operation) -> bool:
    """Floats are left alone, since they have gradients, and devices round them differently."""
    tensors = op.outputs if op.type in _MEASURES else (*op.inputs, *op.outputs)
    return bool(op.outputs) and all(map(_is_index, tensors)) and _is_plain(op) and not ops.has(op, ops.RANDOM)


class _Values:
    """Finds the values of tensors that are the same in every run, also in the graphs around a body."""

    def __init__(self) -> None:
        self._found: dict[tf.Operation, list[np.ndarray] | None] = {}

    def of(self, tensor: tf.Tensor) -> np.ndarray | None:
        if not tf.is_symbolic_tensor(tensor):
            return np.asarray(tensor) if _is_index(tensor) else None
        stack = [tensor.op]
        while stack:
            op = stack[-1]
            needed = op.inputs if _is_computable(op) and op.type not in _MEASURES else ()
            if op not in self._found and (missing := [t.op for t in needed if t.op not in self._found]):
                stack += missing
            elif stack.pop() not in self._found:
                self._found[op] = self._computed(op)
        return (found := self._found[tensor.op]) and found[tensor.value_index]  # type: ignore[return-value]

    def _computed(self, op: tf.Operation) -> list[np.ndarray] | None:
        if op.type == "Placeholder":
            outer = (self.of(x) for x, inner in getattr(op.graph, "captures", ()) if inner.op is op)
            return [value for value in outer if value is not None] or None
        # An op that waits for an assertion may be what makes it run.
        if not _is_computable(op) or op.control_inputs:
            return None
        if op.type == "Const":
            return [tf.make_ndarray(op.get_attr("value"))]
        if op.type in _MEASURES:
            is_known = all(tensor.shape.is_fully_defined() for tensor in op.inputs)
            pairs = zip(op.inputs, op.outputs) if is_known else ()
            return [np.array(_MEASURES[op.type](x.shape), y.dtype.as_numpy_dtype) for x, y in pairs] or None
        given = [x for x in map(self.of, op.inputs) if x is not None and x.size <= _MOST_ENTRIES]
        if len(given) < len(op.inputs):
            return None
        with contextlib.suppress(tf.errors.OpError):  # Then the loop raises, if it takes a step.
            results = tf_values.run_eagerly(op, given)
            return results if all(result.size <= _MOST_ENTRIES for result in results) else None
        return None


def _infer_shapes(op: tf.Operation, values: _Values) -> None:
    """Have TensorFlow work out the shapes of an op's results again."""
    given = [(tensor, values.of(tensor) if (tensor.shape.rank or 0) <= 2 else None) for tensor in op.inputs]
    with tf.Graph().as_default() as scratch, contextlib.suppress(ValueError):
        inputs = [
            tf.compat.v1.placeholder(tensor.dtype, tensor.shape) if value is None else tf.constant(value)
            for tensor, value in given
        ]
        attrs = {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}
        for tensor, twin in zip(op.outputs, scratch.create_op(op.type, inputs, attrs=attrs).outputs):
            tensor.set_shape(twin.shape)
