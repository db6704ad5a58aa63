"""Ops on variables, as functions of the variable's value.

Each takes the node, the value and the op's other inputs. A read returns its result. A write returns the
new value, followed by any results.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import after, check
from loopgrad._base.tf_private import tf_values, tf_xla
from loopgrad._emitting import draws
from loopgrad._ir import reads
from loopgrad._ir.program import Node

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


def _required(condition: tf.Tensor, message: str, value: tf.Tensor) -> tf.Tensor:
    """`value`, once `condition` has held. XLA would only warn that it drops the assertion."""
    return value if tf_xla.in_xla_context() else after([check(condition, message)], value)


def _shaped(node: Node, given: tf.Tensor, shape: tf.Tensor, or_scalar: bool = False) -> tf.Tensor:
    """`given`, which the op refuses unless it has this shape, where arithmetic would broadcast it."""
    message = f"{node.type} was given a tensor whose shape does not fit its variable."
    if or_scalar and given.shape.rank == 0:
        return given
    if given.shape.is_fully_defined() and (known := tf_values.static_value(shape)) is not None:
        if given.shape != known.tolist():
            raise ValueError(message)
        return given
    own = tf.shape(given, shape.dtype)
    # Each with its rank in front, and filled up to one length.
    pairs = (own, shape), (shape, own)
    one, other = (tf.concat([tf.shape(a, a.dtype), a, tf.zeros_like(b)], 0) for a, b in pairs)
    fits = tf.reduce_all(tf.equal(one, other))
    if or_scalar:
        fits |= tf.equal(tf.rank(given), 0)
    return _required(fits, message, given)


def _change(combine: Rule) -> Rule:
    return lambda node, value, change: [combine(value, _shaped(node, change, tf.shape(value)))]


def _rows(
    node: Node, value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Flat indices, and one row of `updates` (which may be a scalar) for each."""
    row = tf.shape(value)[1:]
    shape = tf.concat([tf.shape(indices), row], 0)
    updates = tf.broadcast_to(_shaped(node, updates, shape, or_scalar=True), shape)
    return tf.reshape(indices, [-1]), tf.reshape(updates, tf.concat([[tf.size(indices)], row], 0))


def _scatter_rows(scatter: Rule) -> Rule:
    def write(node: Node, value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
        indices, updates = _rows(node, value, indices, updates)
        return [scatter(tensor=value, indices=indices[:, None], updates=updates)]

    return write


def _scatter_nd(scatter: Rule) -> Rule:
    def write(node: Node, value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
        policy = {"bad_indices_policy": "IGNORE"} if reads.ignores_bad_indices(node.attrs) else {}
        return [scatter(tensor=value, indices=indices, updates=updates, **policy)]

    return write


def _scale_rows(scale: Rule) -> Rule:
    """Applies a row's updates in turn, one in each round, because their product may overflow."""

    def write(node: Node, value: tf.Tensor, indices: tf.Tensor, updates: tf.Tensor) -> list[tf.Tensor]:
        if node.type == "ResourceScatterDiv":
            nonzero = tf.reduce_all(tf.not_equal(updates, tf.zeros_like(updates)))
            updates = _required(nonzero, "The updates of scatter_div must not contain 0.", updates)
        indices, updates = _rows(node, value, indices, updates)
        count = tf.size(indices)
        positions = tf.range(count)

        def apply(pending: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            waiting = tf.where(pending, positions, count)
            due = tf.gather(tf.math.unsorted_segment_min(waiting, indices, tf.shape(value)[0]), indices)
            found = due < count
            scaled = scale(x=rows, y=tf.gather(updates, tf.where(found, due, positions)))
            scaled = tf.raw_ops.Select(condition=found, x=scaled, y=rows)
            # Under XLA an index out of range gets this far, and its turn never comes.
            left = pending & found & tf.not_equal(due, positions)
            return tf.ensure_shape(left, pending.shape), tf.ensure_shape(scaled, rows.shape)

        start = tf.ones_like(indices, tf.bool), tf.gather(value, indices)
        rows = tf.while_loop(lambda pending, _: tf.reduce_any(pending), apply, start)[1]
        return [tf.tensor_scatter_nd_update(value, indices[:, None], rows)]

    return write


def _assign_slice(node: Node, value: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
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


def _read_and_skip(node: Node, state: tf.Tensor, _: tf.Tensor, delta: tf.Tensor) -> list[tf.Tensor]:
    return [_skip(state, delta), tf.pad(state, [[0, _PHILOX_STATE_SIZE - state.shape[0]]])]


def _generator_draw(draw: Rule, takes_algorithm: bool = True) -> Rule:
    """An op that draws from a generator's state and advances it."""

    def write(node: Node, state: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        inputs = inputs[1:] if takes_algorithm else inputs
        seed = draws.seed(draws.fold(tf.reduce_sum(state[1:]), state[0], "counter"), 0)
        return [_skip(state, tf.reduce_prod(inputs[0]) + 1), *draw(node, seed, *inputs)]

    return write


_SCATTERS = {
    how: getattr(tf.raw_ops, f"TensorScatter{how}") for how in ("Update", "Add", "Sub", "Min", "Max")
}

WRITES: dict[str, Rule] = {
    "AssignVariableOp": lambda node, value, new: [new],
    "AssignAddVariableOp": _change(tf.add),
    "AssignSubVariableOp": _change(tf.subtract),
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
