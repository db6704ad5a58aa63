"""Copies ops into the current graph, with their gradients."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.notes import Note
from loopgrad._base.tensors import Values, is_differentiable
from loopgrad._base.tf_private import tf_gradients, tf_graphs, tf_values
from loopgrad._ir import ops
from loopgrad._ir.program import Gradient
from loopgrad._tracing import reader

# The copies of tensors, by the `ref` of each original.
Copies = dict[Any, tf.Tensor]
# The attributes of a function that ask for nothing of the op that calls it.
_IDLE_ATTRS = {"_construction_context", "_input_shapes", "backward_function_name", "forward_function_name"}


# How the name of the gradient of a function starts.
_BACKWARD = "__backward_"


class _CopiedRule(reader.GradientRule):
    """A custom gradient that closes over the copies of the tensors that it was made for."""


def can_be_copied(op: tf.Operation) -> bool:
    """Tell whether an op is free of loopgrad's own gradients and notes, which refer to its graph."""
    rule = tf_gradients.gradient_rule(op)
    is_own = isinstance(rule, reader.GradientRule) and not isinstance(rule, _CopiedRule)
    return not is_own and Note.all_on(op) <= {source.COPY_OF, tf_graphs.GIVEN_SEED}


def copy(op: tf.Operation, inputs: Sequence[tf.Tensor], copies: Copies) -> tf.Operation:
    """Copy one op, and add its results to `copies`."""
    graph, origin = tf.compat.v1.get_default_graph(), reader.gradient_of(op)
    stale = "_class", "_gradient_op_type"
    attrs = {name: attr for name, attr in op.node_def.attr.items() if name not in stale}

    function: Any = origin is not Gradient.BUILT_IN and tf_gradients.gradient_function(op)

    def rule(new: tf.Operation | None, *cotangents: Any) -> Any:
        with tf_graphs.capturing_instead(copies):
            found = function(new, *cotangents) if function else [None] * len(op.inputs)
        return tf.nest.map_structure(
            lambda t: copies.get(t.ref(), t) if isinstance(t, tf.Tensor) else t, found
        )

    with contextlib.ExitStack() as scope:
        if origin is not Gradient.BUILT_IN and op.type in reader.RAW_OPS:
            scope.enter_context(tf_gradients.exported_gradient(op.type, _CopiedRule(rule, origin), "Copied"))
        scope.enter_context(tf.device(op.device) if op.device else contextlib.nullcontext())
        tf_graphs.copy_functions(op, graph)
        new = tf_graphs.create_op(graph, op.type, inputs, attrs=attrs, name=op.name.rpartition("/")[2])
    source.COPY_OF.put(new, source.COPY_OF.of(op) or op)
    for old, tensor in zip(op.outputs, new.outputs):
        tensor.set_shape(old.shape)
        if old.dtype in (tf.variant, tf.resource):
            tf_values.copy_handle_data(old, tensor)
        copies[old.ref()] = tensor
    return new


class Definition(NamedTuple):
    """Some pure ops of a graph as they were before it was rewired. Tensors go by their names."""

    # The ops in order, each with its inputs.
    operations: list[tuple[tf.Operation, tuple[str, ...]]]
    constants: dict[str, np.ndarray]
    # The tensors that it takes, as the ops and their custom gradients knew them.
    inputs: Values

    def copied(self, inputs: Values) -> Values:
        """Write the ops for these inputs, and give all their results."""
        values = inputs | {name: tf.constant(value) for name, value in self.constants.items()}
        copies = {old.ref(): inputs[name] for name, old in self.inputs.items()}
        for op, names in self.operations:
            new = copy(op, [values[name] for name in names], copies)
            values |= {old.name: tensor for old, tensor in zip(op.outputs, new.outputs)}
        return values


def can_be_inlined(function: Any) -> bool:
    """Tell whether the ops of a function mean the same, with the same gradients, in its caller's graph."""
    return _IDLE_ATTRS.issuperset(function.cached_definition.attr) and has_plain_ops(function.graph)


def has_plain_ops(graph: tf.Graph) -> bool:
    """Tell whether all the ops of a function can be copied."""

    def is_plain(op: tf.Operation) -> bool:
        if ops.has(op, ops.CALL):
            return reader.is_transparent(op) and can_be_inlined(tf_graphs.called_function(op))
        # An assertion stands in a conditional.
        is_passive = ops.has(op, ops.BRANCH) and not any(is_differentiable(t.dtype) for t in op.outputs)
        return (
            can_be_copied(op)
            and op.type in reader.RAW_OPS
            and (is_passive or not tf_graphs.function_names(op.node_def.attr))
        )

    return not graph.saving_errors and all(map(is_plain, graph.get_operations()))


def inlined(function: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Write the ops of a function in place of a call.

    The gradient of a call gives zeros to any result that is unused, and so does that of an `IdentityN`.
    """
    graph = function.graph
    outputs = graph.outputs[: len(function.cached_definition.signature.output_arg)]
    copies = {old.ref(): new for old, new in zip(graph.inputs, arguments)}
    stops, awaited = {t.op for t in graph.inputs}, dict[tf.Operation, list[tf.Operation]]()
    # A custom gradient may close over a tensor that the results do not need.
    for op in reader.ancestors(graph.get_operations(), stops):
        inputs = [copies[tensor.ref()] for tensor in op.inputs]
        controls = [new for old in op.control_inputs for new in awaited.get(old, ())]
        if ops.has(op, ops.CALL):
            # The caller puts effects in order by itself.
            results = inlined(tf_graphs.called_function(op), inputs)
            copies |= {old.ref(): new for old, new in zip(op.outputs, results)}
        else:
            with tf.control_dependencies(controls):
                awaited[op] = [copy(op, inputs, copies)]
    results = [tf.identity(copies[t.ref()]) if t.op in stops else copies[t.ref()] for t in outputs]
    own = results[: own_results(graph)]
    joined = [i for i, tensor in enumerate(own) if is_differentiable(tensor.dtype)]
    for i, tensor in zip(joined, tf.identity_n([results[i] for i in joined])) if len(joined) > 1 else ():
        results[i] = tensor
    return results


def own_results(graph: tf.Graph) -> int:
    """Count the results of a user's function, without those that TensorFlow has added for its gradient."""
    results = tf.nest.flatten(graph.structured_outputs, expand_composites=True)
    return 0 if graph.name.startswith(_BACKWARD) else sum(result is not None for result in results)
