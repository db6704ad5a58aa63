"""One of TensorFlow's own loops, and what can be read off its graphs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base import source, tf_private
from loopgrad._ir import ops

# By the name scope that each opens.
_MAKERS = {"map": "tf.map_fn", "scan": "tf.scan", "foldl": "tf.foldl", "foldr": "tf.foldr"}
# TensorFlow puts a counter of its own and `maximum_iterations` before the user's loop variables.
FIRST_VARIABLE = 2


@dataclasses.dataclass
class PlainLoop:
    """A `tf.while_loop` that has been traced, and whose op is about to be made."""

    # The loop variables and then the captures, in the order in which both graphs take them.
    inputs: Sequence[tf.Tensor]
    cond: tf.Graph
    body: tf.Graph
    # What the user passed. There is a variable for each tensor.
    variables: list[Any]
    maximum_iterations: Any
    back_prop: bool

    @property
    def positions(self) -> range:
        return range(FIRST_VARIABLE, FIRST_VARIABLE + len(self.variables))

    @property
    def line(self) -> str:
        return source.line_of(self.inputs[0].op)


def maker(op: tf.Operation) -> str:
    """What made a loop, from its op or its counter."""
    if any("keras" in frame.filename and "rnn" in frame.filename for frame in op.traceback or ()):
        return "Keras RNN"
    scopes = op.name.lower().removesuffix("/loop_counter").split("/")[:-1]
    return _MAKERS.get(scopes[-1].rstrip("_0123456789") if scopes else "", "tf.while_loop")


def steps(inputs: Sequence[tf.Tensor], cond: tf.Graph, body: tf.Graph) -> int | None:
    """The least bound that the condition puts on a counter, if it has the usual form."""

    def position(tensor: tf.Tensor, graph: tf.Graph) -> int | None:
        return next((i for i, other in enumerate(graph.inputs) if other is unaliased(tensor)), None)

    def constant(tensor: tf.Tensor, graph: tf.Graph) -> int | None:
        if (i := position(tensor, graph)) is not None:
            return _scalar(inputs[i]) if position(body.outputs[i], body) == i else None
        return _scalar(tensor)

    bounds, tests = [], [unaliased(cond.outputs[0]).op]
    for test in tests:
        if test.type == "LogicalAnd":
            tests += [unaliased(tensor).op for tensor in test.inputs]
        elif test.type in ("Less", "LessEqual") and (i := position(test.inputs[0], cond)) is not None:
            update = unaliased(body.outputs[i]).op
            if update.type == "AddV2" and position(update.inputs[0], body) == i:
                start, stop, stride = (
                    _scalar(inputs[i]),
                    constant(test.inputs[1], cond),
                    constant(update.inputs[1], body),
                )
                if start is not None and stop is not None and stride and stride > 0:
                    bounds.append(len(range(start, stop + (test.type == "LessEqual"), stride)))
    return min(bounds, default=None)


def _scalar(tensor: tf.Tensor) -> int | None:
    value = tf_private.static_value(tensor) if tensor.dtype.is_integer and tensor.shape == [] else None
    return None if value is None else int(value)


def unaliased(tensor: tf.Tensor) -> tf.Tensor:
    """The tensor whose buffer this one shares."""
    while ops.has(tensor.op, ops.ALIASES):
        tensor = tensor.op.inputs[0]
    return tensor
