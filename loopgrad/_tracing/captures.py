"""What a body closes over, as explicit inputs."""

import contextlib
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Values, after, is_inexact
from loopgrad._base.tf_private import tf_settings, tf_tapes, tf_values
from loopgrad._ir import ops
from loopgrad._ir.step import later_slot

# The dtypes and ranks in which single entries of a variable can be written.
_SCATTERED, _SCATTERED_RANKS = ops.INEXACT | ops.INDEX | ops.BOOL, range(1, 8)


class Captures:
    """The tensors and variables of one call, each under a slot that all its traces share."""

    def __init__(self) -> None:
        self._slots: dict[int, str] = {}
        self.externals: Values = {}
        self.variables: dict[str, Any] = {}
        self._value_specs: dict[str, tf.TensorSpec] = {}
        # Ops outside the body that something in it was told to wait for.
        self.controls: dict[int, Any] = {}

    def slot(self, external: tf.Tensor, value_spec: tf.TensorSpec | None = None) -> str:
        """The slot of a closed-over tensor. For a variable's handle, `value_spec` describes its value."""
        slot = self._slots.setdefault(id(external), f"k{len(self._slots)}")
        self.externals[slot] = external
        if value_spec is not None:
            self._value_specs[slot] = value_spec
        return slot

    def later(self, slot: str) -> str:
        """Give a variable a second slot, which is read when the gradient is taken."""
        for table in self.externals, self.variables, self._value_specs:
            table.update({later_slot(slot): table[slot]} if slot in table else {})
        return later_slot(slot)

    def adopt(self, variables: Iterable[Any]) -> None:
        """Learn which variables own the handles, so that tapes can be told when they are read."""
        for variable in variables:
            for part in getattr(variable, "values", [variable]):
                if id(part.handle) in self._slots:
                    self.variables[self._slots[id(part.handle)]] = variable

    @property
    def is_symbolic(self) -> bool:
        """Whether any of them belongs to a graph."""
        return bool(self.controls) or any(map(tf.is_symbolic_tensor, self.externals.values()))

    def is_variable(self, slot: str) -> bool:
        return slot in self._value_specs

    def name(self, slot: str) -> str:
        """A variable's, for errors."""
        return getattr(self.variables.get(slot), "name", "a variable")

    def waiting(self) -> contextlib.AbstractContextManager[Any]:
        """The scope for whatever does the body's work."""
        controls = list(self.controls.values())
        return tf.control_dependencies(controls) if controls else contextlib.nullcontext()

    def read(self, slot: str) -> tf.Tensor:
        """The slot's value now. A variable is read once a call, so both passes see the same value."""
        external = self.externals[slot]
        if not self.is_variable(slot):
            return external
        if slot in self.variables:
            tf_values.variable_accessed(self.variables[slot])
        with self.waiting():
            value = tf.raw_ops.ReadVariableOp(resource=external, dtype=self._value_specs[slot].dtype)
        value.set_shape(self._value_specs[slot].shape)
        return value

    def read_all(self) -> Values:
        return {slot: self.read(slot) for slot in self.externals}

    def commit(
        self, variables: Values, increased: Values, edited: Values, outputs: Values, is_nested: bool
    ) -> Values:
        """Write the `variables`, and return the `outputs`, which wait for that.

        What other threads have written meanwhile must not be lost. So `increased` has the first values of
        those that were only added to, which get the difference. `edited` has those that were written in
        parts, which get the entries that changed. XLA takes no list of those, so a nested loop leaves it to
        the enclosing one, and writes in a way that counts as a part.
        """

        def write(slot: str, value: tf.Tensor) -> tf.Operation | None:
            if slot in increased:
                return _add_difference(self.externals[slot], increased[slot], value)
            if slot in edited and value.shape.rank in _SCATTERED_RANKS and value.dtype in _SCATTERED:
                if is_nested:
                    whole = {"begin": [0], "end": [0], "strides": [1], "ellipsis_mask": 1}
                    return tf.raw_ops.ResourceStridedSliceAssign(
                        ref=self.externals[slot], value=value, **whole
                    )
                return _write_changes(self.externals[slot], edited[slot], value)
            return tf.raw_ops.AssignVariableOp(resource=self.externals[slot], value=value)

        writes = [write(slot, value) for slot, value in variables.items()]
        # A function orders its own effects. A tf.compat.v1 graph runs only what its results need.
        return outputs if tf.inside_function() else after(writes, outputs)


def _write_changes(handle: tf.Tensor, old: tf.Tensor, new: tf.Tensor) -> tf.Operation | None:
    with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        if is_inexact(new.dtype):  # By their bits, which tell -0.0 from 0.0, and not NaN from itself.
            changed = tf.reduce_any(tf.not_equal(tf.bitcast(old, tf.uint8), tf.bitcast(new, tf.uint8)), -1)
        else:
            changed = tf.not_equal(old, new)
        places = tf.where(changed)
        updates = tf.gather_nd(new, places)
        return tf.raw_ops.ResourceScatterNdUpdate(ref=handle, indices=places, updates=updates)


def _add_difference(handle: tf.Tensor, old: tf.Tensor, new: tf.Tensor) -> tf.Operation | None:
    """What rounding leaves over is added too, so that a variable which nobody else writes ends at `new`."""
    with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        if not is_inexact(new.dtype):
            return tf.raw_ops.AssignAddVariableOp(resource=handle, value=new - old)
        # Equal infinities differ by NaN, and a difference may overflow.
        zero = tf.zeros([], new.dtype)
        most = tf.where(tf.math.is_finite(tf.abs(new - old)), new - old, zero - old)
        most = tf.where(tf.equal(new, old), zero, most)
        rest = tf.where(tf.equal(new, old + most), zero, new - (old + most))
        write = tf.raw_ops.AssignAddVariableOp(resource=handle, value=most)
        return tf.raw_ops.AssignAddVariableOp(resource=handle, value=after([write], rest))
