"""What `explain` says of loops that are not loopgrad's: what they store, or that they were unrolled."""

import ast
import collections
import itertools
import linecache
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.tensors import is_differentiable, without
from loopgrad._base.tf_private import tf_gradients, tf_graphs
from loopgrad._convert.recomputing.gradients import BUDGET
from loopgrad._ir import ops, sizes
from loopgrad._tracing import reader

# For what made a loop, the call to write in its place.
INSTEAD = {
    "Keras RNN": "loopgrad.keras.RNN",
    "tf.map_fn": "loopgrad.map_loop, or reduce_loop if the results are reduced",
    **dict.fromkeys(("tf.scan", "tf.foldl", "tf.foldr"), "loopgrad.scan"),
    "tf.while_loop": "loopgrad.while_loop, or reduce_loop if the steps are independent",
    "gradient of a loop": "the loopgrad call for the loop that it differentiates",
}


def _read_by_gradient(body: tf.Graph) -> list[tf.Tensor]:
    # Once the loop has been differentiated, it also carries the lists that its gradient reads.
    outputs = ((i, output) for i, output in enumerate(body.outputs) if is_differentiable(output.dtype))
    carries = [i for i, output in outputs if unaliased(output).op.type != "TensorListPushBack"]
    try:
        scratch, gradients = tf_gradients.gradient_of_body(body, carries)
    except LookupError:  # The loop has no gradient.
        return []
    needed = reader.ancestors([gradient.op for gradient in gradients], set())
    read = {tensor.name for op in needed if not ops.has(op, ops.MEASURES) for tensor in op.inputs}
    captured = (old for old, new in scratch.captures if new.name in read and tf.is_symbolic_tensor(old))
    return [tensor for tensor in captured if tensor.graph is body]


def stored(op: tf.Operation) -> list[tf.Tensor]:
    """The tensors that each step keeps for the gradient, largest first."""
    _, body = tf_graphs.subgraphs(op)
    if tf_graphs.is_gradient_loop(op):
        kept = [push.inputs[1] for push in body.get_operations() if push.type == "TensorListPushBack"]
    else:
        kept = _read_by_gradient(body)
    sources = {source.name: source for source in map(unaliased, kept)}
    # A loop variable is the tensor that the step before returned, and need not count twice.
    twice = {new.name for new, out in zip(body.inputs, body.outputs) if unaliased(out).name in sources}
    made = (t for t in without(sources, twice).values() if t.op.type not in ("Const", "ReadVariableOp"))
    found = [tensor for tensor in made if tensor.dtype not in (tf.variant, tf.resource)]
    return sorted(found, key=sizes.size, reverse=True)


def unaliased(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor whose buffer this one shares."""
    while ops.has(tensor.op, ops.ALIASES):
        tensor = tensor.op.inputs[0]
    return tensor


_MANY_OPS = 1000
# Finding an op's line is slow, so only a sample is looked at. A prime stride meets all the ops of a body.
_STRIDE = 13
# Outside a loop, a call stack makes only a few ops.
_REPEATS = 50


def _is_in_own_loop(frame: Any) -> bool:
    """Tell whether a line stands in a loop that the user can change. With no source, it is taken to."""
    if source.is_installed(frame.filename) or frame.filename == "<string>":
        return False
    try:
        nodes: Any = ast.walk(ast.parse(text := "".join(linecache.getlines(frame.filename))))
    except SyntaxError:
        return True
    loops = (node for node in nodes if isinstance(node, (ast.For, ast.While, ast.ListComp, ast.GeneratorExp)))
    return not text or any(node.lineno <= frame.lineno <= (node.end_lineno or 0) for node in loops)


def unrolled(graph: tf.Graph) -> Iterator[str]:
    """Describe the Python loops that tracing has unrolled, found by the lines that made very many ops."""
    operations = graph.get_operations()
    if len(operations) >= _MANY_OPS and not BUDGET.of(graph):
        sample = operations[::_STRIDE]
        stacks = [tuple((frame.filename, frame.lineno) for frame in op.traceback or ()) for op in sample]
        stack, count = collections.Counter(stacks).most_common(1)[0]
        # The frames before the first of a trace are those that have called the function.
        made = sample[stacks.index(stack)].traceback or ()
        traced = itertools.dropwhile(lambda frame: frame.name != "func_graph_from_py_func", made)
        frames = reversed([frame for frame in traced if source.is_user_file(frame.filename)])
        line = next((f"{each.filename}:{each.lineno}" for each in frames if _is_in_own_loop(each)), None)
        if count * _STRIDE >= _REPEATS and line:
            yield (
                f"A Python loop around {line} seems to have been unrolled: its function has "
                f"{len(operations):,} ops. loopgrad.convert recomputes it as it is. It traces faster as "
                "`for i in tf.range(n)`, with a tf.TensorArray in place of a list."
            )
    for op in filter(reader.is_transparent, operations):
        for inner in tf_graphs.subgraphs(op):
            yield from unrolled(inner)
