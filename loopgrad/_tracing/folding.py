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

# A larger tensor is not computed.
_MOST_ENTRIES = 2**20
_MEASURES: dict[str, Any] = {"Shape": list, "ShapeN": list, "Size": np.prod, "Rank": len}
_OPAQUE = "Enter", "Merge", "Placeholder", "PyFunc", "Switch"
_OF_ASSERTIONS = {"Assert", "Const", "Identity", "NoOp", "Placeholder"}


def fold(graph: tf.Graph) -> None:
    """Put constants in place of such indices in a body's graph, if any has an unknown shape."""
    operations, known = [op for op in graph.get_operations() if op.inputs and op.outputs], _Known()
    open_ = (op for op in operations if _is_computable(op) and not _has_shapes(op))
    if not any(op.type not in _MEASURES and known.value(op.outputs[0]) is not None for op in open_):
        return
    known = _Known()
    try:
        folded = {op for op in operations if known.learn(op)}
    except ValueError:  # An op is sure to fail. It does so only if the loop takes a step.
        return
    # So it is for the ops of a branch, which is taken only for other shapes.
    changed = (t for op in operations for t in op.outputs if op in folded or known.shape(t) != t.shape)
    if any(_holds_ops(user) for tensor in changed for user in tensor.consumers()):
        return
    with graph.as_default(), tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        for tensor in (tensor for op in operations for tensor in op.outputs):
            tensor.set_shape(known.shape(tensor))
            if tensor.op in folded and not folded.issuperset(tensor.consumers()):
                tf_graphs.reroute(tensor, tf.constant(known.value(tensor), tensor.dtype))


def _holds_ops(op: tf.Operation) -> bool:
    graphs = tf_graphs.subgraphs(op) if ops.facts_of(op.type).kind is Kind.NESTED else ()
    return any(inner.type not in _OF_ASSERTIONS for graph in graphs for inner in graph.get_operations())


def _has_shapes(op: tf.Operation) -> bool:
    return all(tensor.shape.is_fully_defined() for tensor in op.outputs)


def _is_plain(op: tf.Operation) -> bool:
    is_pure = ops.kind_of(op.type, op.op_def.is_stateful) is Kind.PURE and op.type in reader.RAW_OPS
    is_opaque = op.type.startswith(_OPAQUE) or tf_graphs.function_names(op.node_def.attr)
    return is_pure and not is_opaque and all(t.dtype in ops.PLAIN for t in (*op.inputs, *op.outputs))


def _is_index(tensor: tf.Tensor) -> bool:
    return tensor.dtype in ops.INDEX | ops.BOOL


def _is_computable(op: tf.Operation) -> bool:
    """Floats are left alone, since they have gradients, and devices round them differently."""
    tensors = op.outputs if op.type in _MEASURES else (*op.inputs, *op.outputs)
    return bool(op.outputs) and all(map(_is_index, tensors)) and _is_plain(op) and not ops.has(op, ops.RANDOM)


class _Known:
    """The values that are the same in every run, also in the graphs around a body, and the shapes."""

    def __init__(self) -> None:
        self._values: dict[tf.Operation, list[np.ndarray] | None] = {}
        self._shapes: dict[tf.Operation, list[tf.TensorShape]] = {}

    def learn(self, op: tf.Operation) -> bool:
        """Work out the values of an op's results, or else their shapes. Tell whether it is the values."""
        if self.value(op.outputs[0]) is not None:
            self._shapes[op] = [tf.TensorShape(value.shape) for value in self._values[op] or ()]
        elif _is_plain(op):
            self._shapes[op] = self._inferred(op)
        return self._values[op] is not None

    def shape(self, tensor: tf.Tensor) -> tf.TensorShape:
        return self._shapes[tensor.op][tensor.value_index] if tensor.op in self._shapes else tensor.shape

    def value(self, tensor: tf.Tensor) -> np.ndarray | None:
        if not tf.is_symbolic_tensor(tensor):
            return np.asarray(tensor) if _is_index(tensor) else None
        stack = [tensor.op]
        while stack:
            op = stack[-1]
            needed = op.inputs if _is_computable(op) and op.type not in _MEASURES else ()
            if op not in self._values and (missing := [t.op for t in needed if t.op not in self._values]):
                stack += missing
            elif stack.pop() not in self._values:
                self._values[op] = self._computed(op)
        return found[tensor.value_index] if (found := self._values[tensor.op]) else None

    def _computed(self, op: tf.Operation) -> list[np.ndarray] | None:
        if op.type == "Placeholder":
            outer = (self.value(x) for x, inner in getattr(op.graph, "captures", ()) if inner.op is op)
            return [value for value in outer if value is not None] or None
        # An op that waits for an assertion may be what makes it run.
        if not _is_computable(op) or op.control_inputs:
            return None
        if op.type == "Const":
            return [tf.make_ndarray(op.get_attr("value"))]
        if op.type in _MEASURES:
            shapes = list(map(self.shape, op.inputs))
            pairs = zip(shapes, op.outputs) if all(shape.is_fully_defined() for shape in shapes) else ()
            return [np.array(_MEASURES[op.type](x), y.dtype.as_numpy_dtype) for x, y in pairs] or None
        given = [x for x in map(self.value, op.inputs) if x is not None and x.size <= _MOST_ENTRIES]
        if len(given) < len(op.inputs):
            return None
        with contextlib.suppress(tf.errors.OpError, ValueError):  # Then the loop raises, if it takes a step.
            if max(shape.num_elements() or 0 for shape in self._inferred(op)) <= _MOST_ENTRIES:
                return tf_values.run_eagerly(op, given)
        return None

    def _inferred(self, op: tf.Operation) -> list[tf.TensorShape]:
        """Have TensorFlow work out the shapes of an op's results again."""
        if _has_shapes(op) and all(self.shape(tensor) == tensor.shape for tensor in op.inputs):
            return [tensor.shape for tensor in op.outputs]
        given = [(tensor, self.value(tensor)) for tensor in op.inputs]
        with tf.Graph().as_default() as scratch:
            inputs = [
                tf.compat.v1.placeholder(tensor.dtype, self.shape(tensor)) if x is None else tf.constant(x)
                for tensor, x in given
            ]
            attrs = {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}
            twins = scratch.create_op(op.type, inputs, attrs=attrs).outputs
        return [tensor.shape.merge_with(twin.shape) for tensor, twin in zip(op.outputs, twins)]
