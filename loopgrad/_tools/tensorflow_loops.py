"""What the gradient of one of TensorFlow's own loops stores."""

import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._base.tensors import is_differentiable
from loopgrad._ir import ops, sizes
from loopgrad._tracing import reader

# The function or file that made a loop, what to call it, and what to use instead.
_ORIGINS = (
    ("rnn", "Keras RNN", "loopgrad.keras.RNN"),
    ("map_fn", "tf.map_fn", "loopgrad.map_loop, or reduce_loop if the results are reduced"),
    ("scan", "tf.scan", "loopgrad.scan"),
    ("foldl", "tf.foldl", "loopgrad.scan"),
    ("foldr", "tf.foldr", "loopgrad.scan"),
)


def kind(op: tf.Operation) -> tuple[str, str]:
    """What made this While op, and the loopgrad call that replaces it."""
    if tf_private.is_gradient_loop(op):
        return "gradient of a loop", "the loopgrad call for the loop that it differentiates"
    scopes = op.name.lower().split("/")[:-1]
    in_keras_rnn = any("keras" in frame.filename and "rnn" in frame.filename for frame in op.traceback or ())
    last = scopes[-1].rstrip("_0123456789") if scopes else ""
    marks = {"rnn"} if in_keras_rnn else {"map_fn" if last == "map" else last}
    default = ("tf.while_loop", "loopgrad.while_loop, or reduce_loop if the steps are independent")
    return next(((name, instead) for mark, name, instead in _ORIGINS if mark in marks), default)


def steps(op: tf.Operation) -> int | None:
    """The least bound that the condition puts on a counter, if it has the usual form."""
    cond, body = tf_private.subgraphs(op)

    def position(tensor: tf.Tensor, graph: tf.Graph) -> int | None:
        return next((i for i, other in enumerate(graph.inputs) if other is _source(tensor)), None)

    def constant(tensor: tf.Tensor, graph: tf.Graph) -> int | None:
        if (i := position(tensor, graph)) is not None:
            return _scalar(op.inputs[i]) if position(body.outputs[i], body) == i else None
        return _scalar(tensor)

    bounds, tests = [], [_source(cond.outputs[0]).op]
    for test in tests:
        if test.type == "LogicalAnd":
            tests += [_source(tensor).op for tensor in test.inputs]
        elif test.type in ("Less", "LessEqual") and (i := position(test.inputs[0], cond)) is not None:
            update = _source(body.outputs[i]).op
            if update.type == "AddV2" and position(update.inputs[0], body) == i:
                start, stop, stride = (
                    _scalar(op.inputs[i]),
                    constant(test.inputs[1], cond),
                    constant(update.inputs[1], body),
                )
                if start is not None and stop is not None and stride and stride > 0:
                    bounds.append(len(range(start, stop + (test.type == "LessEqual"), stride)))
    return min(bounds, default=None)


def _scalar(tensor: tf.Tensor) -> int | None:
    value = tf_private.static_value(tensor) if tensor.dtype.is_integer and tensor.shape == [] else None
    return None if value is None else int(value)


def _source(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor whose buffer this one shares."""
    while ops.has(tensor.op, ops.ALIASES):
        tensor = tensor.op.inputs[0]
    return tensor


def _read_by_gradient(body: tf.Graph) -> list[tf.Tensor]:
    # Once the loop has been differentiated, it also carries the lists that its gradient reads.
    carries = [
        i
        for i, output in enumerate(body.outputs)
        if is_differentiable(output.dtype) and _source(output).op.type != "TensorListPushBack"
    ]
    try:
        scratch, gradients = tf_private.gradient_of_body(body, carries)
    except LookupError:  # The loop has no gradient.
        return []
    needed = reader.ancestors([gradient.op for gradient in gradients], set())
    read = {tensor.name for op in needed if not ops.has(op, ops.MEASURES) for tensor in op.inputs}
    return [
        old
        for old, new in scratch.captures
        if new.name in read and tf.is_symbolic_tensor(old) and old.graph is body
    ]


def stored(op: tf.Operation) -> list[tf.Tensor]:
    """The tensors that each step keeps for the gradient, largest first."""
    _, body = tf_private.subgraphs(op)
    if tf_private.is_gradient_loop(op):
        kept = [push.inputs[1] for push in body.get_operations() if push.type == "TensorListPushBack"]
    else:
        kept = _read_by_gradient(body)
    sources = {source.name: source for source in map(_source, kept)}
    # A loop variable is the tensor that the step before returned, and need not count twice.
    twice = {new.name for new, out in zip(body.inputs, body.outputs) if _source(out).name in sources}
    found = [
        tensor
        for name, tensor in sources.items()
        if name not in twice
        and tensor.op.type not in ("Const", "ReadVariableOp")
        and tensor.dtype not in (tf.variant, tf.resource)
    ]
    return sorted(found, key=sizes.size, reverse=True)
