"""Counts what an op holds that runs other graphs: a call, a conditional, or one of loopgrad's loops."""

import tensorflow as tf

from loopgrad._base.notes import Note
from loopgrad._base.tf_private import tf_graphs
from loopgrad._ir import ops, sizes
from loopgrad._planner import call_sites
from loopgrad._tracing import reader

# On a call, or on the graph that it runs: the bytes that it holds meanwhile.
HELD = Note[int]()
# On a call of slices: the shapes that were planned for its results. TensorFlow may know less of them.
LIKELY_SHAPES = Note[list[list[int | None]]]()
# A branch that has no plan is taken to hold so many of its largest tensors at once.
_LIVE_TENSORS = 2


def held_by(op: tf.Operation) -> int:
    """Give the bytes that an op holds only while it runs."""
    if ops.has(op, ops.BRANCH):
        return max(HELD.of(x) or _LIVE_TENSORS * _largest(x) + _held_in(x) for x in tf_graphs.subgraphs(op))
    if not ops.has(op, ops.CALL):
        return 0
    graph = tf_graphs.called_function(op).graph
    return HELD.of(op) or HELD.of(graph) or (_held_in(graph) if reader.is_transparent(op) else 0)


def _held_in(graph: tf.Graph) -> int:
    return max(map(held_by, graph.get_operations()), default=0)


def has_plan(graph: tf.Graph) -> bool:
    """Tell whether a function runs slices, or another function whose gradient has been planned."""
    graphs = list(call_sites.graphs_of(graph))
    return any(map(HELD.of, (*graphs[1:], *(op for each in graphs for op in each.get_operations()))))


def _largest(graph: tf.Graph) -> int:
    return max((_own_bytes(tensor) for op in graph.get_operations() for tensor in op.outputs), default=0)


def _own_bytes(tensor: tf.Tensor) -> int:
    is_made = tensor.op.inputs and tensor.op.type not in ("Identity", "OptionalGetValue", "ReadVariableOp")
    return (
        sizes.entries(tensor, sizes.ASSUMED_LENGTH) * tensor.dtype.size
        if is_made and tensor.dtype in ops.PLAIN
        else 0
    )


def wrapped_bytes(op: tf.Operation) -> list[int]:
    """Count what each result of a conditional wraps for the gradient, in the branch that wraps most."""
    nested = dict[tf.Operation, list[int]]()

    def size(tensor: tf.Tensor) -> int:
        maker = tensor.op
        if tensor.dtype != tf.variant:
            return _own_bytes(tensor)
        if ops.has(maker, ops.BRANCH):
            return (nested.get(maker) or nested.setdefault(maker, wrapped_bytes(maker)))[tensor.value_index]
        return sum(map(size, maker.inputs)) if maker.type in ("Identity", "OptionalFromValue") else 0

    branches = (graph.outputs for graph in tf_graphs.subgraphs(op))
    return max(([size(t) * (t.dtype == tf.variant) for t in outputs] for outputs in branches), key=sum)


def is_checkpoint(op: tf.Operation, position: int) -> bool:
    """Tell whether a result is one that a loop counts as its own working memory."""
    if not ops.has(op, ops.CALL):
        return False
    graph = tf_graphs.called_function(op).graph
    stored = getattr(getattr(graph, "structured_outputs", None), "checkpoints", None)
    if not stored:
        return False
    returned = tf.nest.flatten(graph.structured_outputs)
    return position < len(returned) and any(returned[position] is each for each in tf.nest.flatten(stored))
