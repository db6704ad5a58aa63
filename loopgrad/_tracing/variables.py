"""Ops on variables, as functions of the variable's value.

Each takes the node, the value and the op's other inputs. A read returns its result. A write returns the
new value, followed by any results.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from loopgrad._tracing import draws

if TYPE_CHECKING:
    from loopgrad._tracing.program import Node

Rule = Callable[..., Any]
_PHILOX_STATE_SIZE = 3

READS: dict[str, Rule] = {
    "ReadVariableOp": lambda node, value: [value],
    "ResourceGather": lambda node, value, indices: [
        tf.gather(value, indices, axis=node.attrs["batch_dims"].i, batch_dims=node.attrs["batch_dims"].i)
    ],
    "ResourceGatherNd": lambda node, value, indices: [tf.gather_nd(value, indices)],
    "VariableShape": lambda node, value: [tf.shape(value, node.specs[0].dtype)],
    "VarIsInitializedOp": lambda node, value: [tf.constant(True)],
    "DisableCopyOnRead": lambda node, value: [],
}


def _rows(value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Flat indices, and one row of `updates` (which may be a scalar) for each."""
    row = tf.shape(value)[1:]
    updates = tf.broadcast_to(updates, tf.concat([tf.shape(indices), row], 0))
    return tf.reshape(indices, [-1]), tf.reshape(updates, tf.concat([[tf.size(indices)], row], 0))


def _scatter_rows(scatter: Rule) -> Rule:
    def write(node: "Node", value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
        indices, updates = _rows(value, indices, updates)
        return [scatter(value, indices[:, None], updates)]

    return write


def _scatter_nd(scatter: Rule) -> Rule:
    return lambda node, value, indices, updates: [scatter(value, indices, updates)]


def _scale_rows(scale: Rule) -> Rule:
    def write(node: "Node", value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
        indices, updates = _rows(value, indices, updates)
        return [scale(x=value, y=tf.math.unsorted_segment_prod(updates, indices, tf.shape(value)[0]))]

    return write


def _assign_slice(node: "Node", value: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
    masks = {name: attr.i for name, attr in node.attrs.items() if name.endswith("_mask")}
    arguments = dict(zip(("begin", "end", "strides", "value"), inputs))
    return [tf.raw_ops.TensorStridedSliceUpdate(input=value, **arguments, **masks)]


def _skip(state: tf.Tensor, delta: tf.Tensor) -> tf.Tensor:
    """A generator's state once it has reserved `delta` numbers, at 256 counts each as TensorFlow does."""
    words = tf.unstack(tf.bitcast(state, tf.uint64))
    low = words[0] + tf.cast(delta, tf.uint64) * tf.constant(256, tf.uint64)
    if len(words) == _PHILOX_STATE_SIZE:  # Its counter has two words; ThreeFry's has one.
        words[1] += tf.cast(low < words[0], tf.uint64)
    return tf.bitcast(tf.stack([low, *words[1:]]), state.dtype)


def _read_and_skip(node: "Node", state: tf.Tensor, _: tf.Tensor, delta: tf.Tensor) -> list[tf.Tensor]:
    return [_skip(state, delta), tf.pad(state, [[0, _PHILOX_STATE_SIZE - state.shape[0]]])]


def _generator_draw(draw: Rule, takes_algorithm: bool = True) -> Rule:
    """An op that draws from a generator's state and advances it."""

    def write(node: "Node", state: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        inputs = inputs[1:] if takes_algorithm else inputs
        seed = draws.seed(draws.fold(tf.reduce_sum(state[1:]), state[0], "counter"), 0)
        return [_skip(state, tf.reduce_prod(inputs[0]) + 1), *draw(node, seed, *inputs)]

    return write


_SCATTERS = {
    "Update": tf.tensor_scatter_nd_update,
    "Add": tf.tensor_scatter_nd_add,
    "Sub": tf.tensor_scatter_nd_sub,
    "Min": tf.tensor_scatter_nd_min,
    "Max": tf.tensor_scatter_nd_max,
}

WRITES: dict[str, Rule] = {
    "AssignVariableOp": lambda node, value, new: [new],
    "AssignAddVariableOp": lambda node, value, change: [value + change],
    "AssignSubVariableOp": lambda node, value, change: [value - change],
    **{f"ResourceScatter{name}": _scatter_rows(scatter) for name, scatter in _SCATTERS.items()},
    **{f"ResourceScatterNd{name}": _scatter_nd(scatter) for name, scatter in _SCATTERS.items()},
    "ResourceScatterMul": _scale_rows(tf.raw_ops.Mul),
    "ResourceScatterDiv": _scale_rows(tf.raw_ops.Div),
    "ResourceStridedSliceAssign": _assign_slice,
    "RngReadAndSkip": _read_and_skip,
    "RngSkip": lambda node, state, _, delta: [_skip(state, delta)],
    "StatefulStandardNormal": _generator_draw(draws.TWINS["RandomStandardNormal"], takes_algorithm=False),
    "StatefulStandardNormalV2": _generator_draw(draws.TWINS["RandomStandardNormal"]),
    "StatefulTruncatedNormal": _generator_draw(draws.TWINS["TruncatedNormal"]),
    "StatefulUniform": _generator_draw(draws.TWINS["RandomUniform"]),
    "StatefulUniformInt": _generator_draw(draws.TWINS["RandomUniformInt"]),
    "StatefulUniformFullInt": _generator_draw(draws.twin("StatelessRandomUniformFullInt", "shape")),
    "StatefulRandomBinomial": _generator_draw(
        draws.twin("StatelessRandomBinomial", "shape", "counts", "probs")
    ),
}
