"""What a program sees besides its arguments, while it is emitted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.tensors import NO_VALUES, Values
from loopgrad._ir.program import Program


class Prints(NamedTuple):
    """The steps in which a compiled loop would have printed, counted from its first."""

    first: tf.Tensor
    last: tf.Tensor
    steps: tf.Tensor

    @classmethod
    def none(cls) -> "Prints":
        return cls(tf.constant(tf.int32.max), tf.constant(-1), tf.constant(0))

    def noted(self) -> "Prints":
        return Prints(tf.minimum(self.first, self.steps), self.steps, self.steps)


class Effects(NamedTuple):
    """What ops change, as plain tensors. One run of a step hands it to the next."""

    # The values of the variables that are written.
    variables: Values
    # The results of the stored ops, by their slots and the names of their dtypes, and how many each has had.
    logs: dict[tuple[str, str], tf.Tensor]
    cursors: Values
    # Whether every check of a compiled loop has held so far. It is empty where nothing is checked.
    checks_passed: tuple[tf.Tensor, ...] = ()
    # It is empty unless the loop is compiled and prints.
    prints: tuple[Prints, ...] = ()
    # Within a step, what `keep` has been given. It is zeros until then.
    kept: Values = NO_VALUES

    def while_valid(self, condition: tf.Tensor) -> tf.Tensor:
        """After a failed check, such as that of an index which XLA has clamped, a loop might never end."""
        return condition & self.checks_passed[0] if self.checks_passed else condition


@dataclass(frozen=True)
class Handle:
    """Stands for a resource, whose value (or real handle, if it is no variable) is in a slot."""

    slot: str


@dataclass
class Frame:
    inputs: Values
    effects: Effects
    # The random keys, by slot.
    keys: Values
    xla: bool

    def __getitem__(self, slot: str) -> tf.Tensor:
        return self.effects.variables[slot] if slot in self.effects.variables else self.inputs[slot]

    def fork(self, **changes: Any) -> "Frame":
        return replace(self, **changes)

    def update(self, **changes: Any) -> None:
        self.effects = self.effects._replace(**changes)


# Writes a program, given its arguments, and returns its outputs.
Emit = Callable[[Program, Sequence[Any], Frame], list[Any]]


def shaped(value: Any, spec: tf.TensorSpec) -> Any:
    """Give back what the body knew about a shape, through `set_shape` for one."""
    is_dense = isinstance(value, tf.Tensor) and value.dtype != tf.variant
    if is_dense and not value.shape.is_subtype_of(spec.shape):
        value = tf.identity(value)  # The same tensor may stand elsewhere, where the claim does not hold.
        if value.shape.is_compatible_with(spec.shape):
            value.set_shape(spec.shape)
    return value
