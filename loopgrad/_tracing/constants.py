"""Constants of a body's graph that are inputs of its step, and what its derivatives may know of them.

TensorFlow writes a small eager tensor that a function closes over into its graph. Gradient functions can read
such a value, and fold it into the ops that they make. So it is either hidden from them, or part of the key
under which the derivative is cached.
"""

from collections.abc import Collection, Iterable, Iterator

import tensorflow as tf

from loopgrad._base.cache import Cache
from loopgrad._base.tensors import Values, is_inexact
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Program

# For each body seen eagerly, the hashes of its data constants; None for one that has changed.
_seen: Cache[list[str | None]] = Cache(256, len)
# TensorFlow makes a constant of an eager tensor with up to this many entries.
FEW_ENTRIES = 128


def _is_data(tensor: tf.Tensor | tf.TensorSpec) -> bool:
    """Other constants may be axes or shapes, which gradient functions need to know."""
    return is_inexact(tensor.dtype) or tensor.shape.num_elements() > FEW_ENTRIES


def changing(program: Program) -> Values:
    """The Python numbers and arrays that differ from an earlier call of the same body, by their names.

    They become inputs. Otherwise a lambda over an annealed temperature would be compiled at every call.
    """
    nodes = [node for node in program.nodes if node.type == "Const" and _is_data(node.specs[0])]
    hashes: list[str | None] = [program.hashes[node.name] for node in nodes]
    outline = program.summary(program.content(frozenset(node.name for node in nodes)))
    seen = _seen.get(outline, lambda: hashes)
    seen[:] = [new if new == old else None for new, old in zip(hashes, seen)]
    changed = (node for node, constant, own in zip(nodes, seen, hashes) if constant != own)
    return {n.outputs[0]: tf.constant(program.constant(n.outputs[0]), n.specs[0].dtype) for n in changed}


def data(inputs: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """The inputs to `hide`."""
    return [tensor for tensor in inputs if tensor.op.type == "Const" and _is_data(tensor)]


def hide(constant: tf.Tensor, body: Collection[tf.Operation]) -> tf.Operation:
    """Have the ops of the `body` take `constant` through an op that nothing folds."""
    uses = [(op, i) for op in constant.consumers() for i, t in enumerate(op.inputs) if t is constant]
    with constant.graph.as_default(), tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        hidden = tf.compat.v1.placeholder_with_default(constant, constant.shape)
    for op, position in uses:
        if op in body:
            tf_graphs.replace_input(op, position, hidden)
    return hidden.op


def visible(graph: tf.Graph, inputs: Iterable[tf.Tensor]) -> tuple[bytes, ...]:
    """The values of the inputs that stay visible: small integers, and all those of nested functions."""
    own = (tensor for tensor in inputs if tensor.op.type == "Const" and not _is_data(tensor))
    return tuple(tensor.op.get_attr("value").SerializeToString() for tensor in (*own, *_nested(graph)))


def _nested(graph: tf.Graph) -> Iterator[tf.Tensor]:
    for op in graph.get_operations():
        if ops.facts_of(op.type).kind is Kind.NESTED:
            for inner in tf_graphs.subgraphs(op):
                yield from (tensor for tensor in inner.inputs if tensor.op.type == "Const")
                yield from _nested(inner)
