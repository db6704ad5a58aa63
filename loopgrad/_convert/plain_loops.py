"""One of TensorFlow's own loops, and what can be read off its graphs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.tf_private import tf_values
from loopgrad._ir import loops
from loopgrad._tracing import reader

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
    """Bound the steps of a loop that has these inputs and graphs."""
    test, step = (reader.Reader(refuses=False).whole(graph) for graph in (cond, body))
    return loops.most_steps(
        test, step, lambda i: tf_values.static_value(inputs[i]) if inputs[i].shape == [] else None
    )
