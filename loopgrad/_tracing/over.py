"""The `over` argument: a count, or a nest of tensors sliced together."""

import numbers
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.tensors import Count, Values, after, as_tensor, check, leaves_with_names
from loopgrad._base.tf_private import tf_values, tf_xla
from loopgrad._ir.step import INDEX, LENGTH, SIZE
from loopgrad._schedules.schedule import MOST_STEPS


@dataclass
class Over:
    length: Count
    # The nest, and its leaves by slot. A count has neither.
    structure: Any = None
    tensors: Values = field(default_factory=dict)

    @property
    def static_length(self) -> int | None:
        return self.length if isinstance(self.length, int) else None

    @property
    def inputs(self) -> Values:
        return self.tensors if isinstance(self.length, int) else self.tensors | {LENGTH: self.length}

    def specs(self, leading: list[int | None]) -> dict[str, tf.TensorSpec]:
        """A step's inputs, given the shape that replaces axis 0: `[]`, or that of a chunk."""
        outer = tf.TensorShape(leading)
        specs = {s: tf.TensorSpec(outer.concatenate(t.shape[1:]), t.dtype) for s, t in self.tensors.items()}
        scalar = tf.TensorSpec([], tf.int32)
        return specs | {INDEX: scalar} | ({SIZE: scalar} if leading == [None] else {})

    def argument(self, values: Values, size: Count | None = None) -> Any:
        """What the body is given."""
        if self.tensors:
            return tf.nest.pack_sequence_as(self.structure, [values[slot] for slot in self.tensors])
        return values[INDEX] if size is None else values[INDEX] + tf.range(size)


def parse_over(over: Any) -> Over:
    if isinstance(over, tf.data.Dataset | tf.data.Iterator | range):
        way_out = "Pass its length as a count." if isinstance(over, range) else "Batch it into tensors first."
        raise LoopgradTypeError(f"over is a {type(over).__name__}, which cannot be sliced. {way_out}")
    if not tf.nest.is_nested(over):
        if isinstance(over, numbers.Number | np.generic):
            return Over(parse_count("over", over))
        if (tensor := _sliceable("over", over)).shape.rank == 0:
            return Over(parse_count("over", tensor))
        return Over(_common_length({"over": tensor}), None, {"x0": tensor})
    leaves = {name: _sliceable(name, leaf) for name, leaf in leaves_with_names(over, "over")}
    if not leaves:
        raise LoopgradValueError(
            f"over is {over!r}, which holds no tensor. Pass a count, or tensors to slice."
        )
    return Over(_common_length(leaves), over, {f"x{i}": tensor for i, tensor in enumerate(leaves.values())})


def parse_count(name: str, count: Any) -> Count:
    """A number of steps, as a Python integer wherever its value is settled."""
    is_tensor = tf.is_tensor(count)
    is_integer = count.dtype.is_integer if is_tensor else isinstance(count, numbers.Integral)
    if isinstance(count, bool) or not is_integer:
        raise LoopgradTypeError(
            f"{name} is {count!r}, but a count must be an integer. Convert it with int or tf.cast."
        )
    known = tf_values.static_value(count) if is_tensor else count
    if known is None:
        wide = tf.cast(count, tf.int64)
        message = f"{name} must be a count from 0 to {MOST_STEPS}:"
        valid = check((wide >= 0) & (wide <= MOST_STEPS), message, count)
        return after([valid], tf.maximum(tf.cast(count, tf.int32), 0))
    if known < 0:
        raise LoopgradValueError(f"{name} is {known}, but a count cannot be negative. Use 0 for no steps.")
    if known > MOST_STEPS:
        raise LoopgradValueError(
            f"{name} is {known}, but steps are counted in int32, up to {MOST_STEPS}. Nest two shorter loops."
        )
    return int(known)


def _sliceable(name: str, leaf: Any) -> tf.Tensor:
    ways_out = {tf.RaggedTensor: "Pad it with to_tensor()", tf.SparseTensor: "Use tf.sparse.to_dense"}
    for kind, way_out in ways_out.items():
        if isinstance(leaf, kind):
            raise LoopgradTypeError(
                f"{name} is a {kind.__name__}, which loopgrad does not slice. {way_out}, or pass a count and "
                "index it in the body."
            )
    return as_tensor(name, leaf)


def _common_length(leaves: Values) -> Count:
    for name, tensor in leaves.items():
        if tensor.shape.rank == 0:
            raise LoopgradValueError(
                f"{name} is a scalar, with no axis 0 to slice. Close over it instead. If over is a list of "
                "numbers, make it one tensor with tf.constant."
            )
    known = [(name, t.shape[0]) for name, t in leaves.items() if t.shape.rank and t.shape[0] is not None]
    for name, length in known:
        if length != known[0][1]:
            raise LoopgradValueError(
                f"{known[0][0]} has length {known[0][1]} but {name} has length {length}. The leaves of over "
                "are sliced together along axis 0: give them one length, and close over what is not sliced."
            )
    lengths = [tf.shape(tensor)[0] for tensor in leaves.values()] if len(known) < len(leaves) else []
    if len(lengths) <= 1:
        return lengths[0] if lengths else parse_count("The length of over", known[0][1])
    if tf_xla.in_xla_context():
        # XLA drops assertions, but will not stack unequal shapes.
        return tf.shape(tf.stack([tf.zeros([length, 0]) for length in lengths]))[1]
    equal = tf.reduce_all(tf.equal(lengths, lengths[0]))
    message = f"The leaves of over must have one length, but {', '.join(leaves)} have"
    return after([check(equal, message, tf.stack(lengths))], lengths[0])


def bound_on_steps(maximum_iterations: Any) -> Any:
    """Bound the steps. `MOST_STEPS` stands for no bound, and a loop that gets that far raises."""
    if maximum_iterations is None:
        return MOST_STEPS
    bound = as_tensor("maximum_iterations", maximum_iterations)
    if bound.shape.rank or not bound.dtype.is_integer:
        raise LoopgradValueError(f"maximum_iterations must be one integer, but is {maximum_iterations!r}.")
    # As for tf.while_loop, a negative bound means no steps.
    known = tf_values.static_value(bound)
    if known is None:
        return tf.cast(tf.clip_by_value(tf.cast(bound, tf.int64), 0, MOST_STEPS), tf.int32)
    return min(max(int(known), 0), MOST_STEPS)
