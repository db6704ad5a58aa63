"""Keeps a cotangent or a tangent that is absent in some steps from acting as a zero.

All the steps of a loop run one program, so it has to take zeros where a derivative is absent: in the last
step for a carry that nothing uses, and in the first for a carry that starts as a constant. Zero times an
infinite slope is NaN. So whatever is computed from such zeros passes a gate, which gives zeros again, before
it meets anything that is present.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.tensors import is_differentiable, is_inexact
from loopgrad._base.tf_private import tf_gradients, tf_graphs
from loopgrad._ir import ops
from loopgrad._ir.program import Gradient
from loopgrad._tracing import reader

# Builds the truth value that says whether a derivative is present in this step. None stands for always.
Flag = Callable[[], tf.Tensor] | None


@dataclass(frozen=True)
class Presence:
    """The slots that have a derivative in each step of a pass. From `repeats_from` on, the steps repeat."""

    steps: tuple[frozenset[str], ...]
    repeats_from: int

    @classmethod
    def of(cls, first: frozenset[str], following: Callable[[frozenset[str]], frozenset[str]]) -> "Presence":
        numbers: dict[frozenset[str], int] = {}
        while first not in numbers:
            numbers[first] = len(numbers)
            first = following(first)
        return cls(tuple(numbers), numbers[first])

    def at(self, number: int) -> frozenset[str]:
        """Give the slots of the step that has this number."""
        start = self.repeats_from
        return self.steps[number if number < start else start + (number - start) % (len(self.steps) - start)]

    def flags(self, slots: Iterable[str], number: Callable[[], tf.Tensor]) -> list[Flag]:
        """Make a flag for each slot. `number` builds the number of the step that is running."""
        start, period = self.repeats_from, len(self.steps) - self.repeats_from

        def build(present: tuple[int, ...]) -> tf.Tensor:
            now = number()
            now = tf.minimum(now, start) if period == 1 else tf.minimum(now, start + (now - start) % period)
            return tf.reduce_any(tf.equal(now, tf.constant(present, now.dtype)))

        @functools.cache
        def flag(present: tuple[int, ...]) -> Flag:
            return None if len(present) == len(self.steps) else functools.cache(lambda: build(present))

        return [flag(tuple(k for k, step in enumerate(self.steps) if slot in step)) for slot in slots]


class _Value(NamedTuple):
    # It is present if any of these says so.
    flags: frozenset[Flag]
    # Whether it is sure to be zero where it is absent.
    is_zero: bool


_ALWAYS = _Value(frozenset([None]), True)


def _gate(is_open: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    gated = tf.raw_ops.SelectV2(condition=is_open, t=tensor, e=tf.zeros([], tensor.dtype))
    tf_gradients.set_gradient_rule(gated.op, _GATE_RULE)
    return gated


_GATE_RULE = reader.GradientRule(
    lambda op, cotangent: [None, _gate(op.inputs[0], tf.convert_to_tensor(cotangent)), None],
    Gradient.BUILT_IN,
)


def is_gate(op: tf.Operation) -> bool:
    """Tell whether `op` is a gate. The cotangent that it hands on is absent whenever it is closed."""
    return tf_gradients.gradient_rule(op) is _GATE_RULE


def gated(
    made: Sequence[tf.Operation], flags: Mapping[str, Flag], gradients: Sequence[Any], has_custom: bool
) -> list[Any]:
    """Put gates among the ops that one call of `tf.gradients` has `made`, and on the gradients that it gave.

    `flags` has the names of all its cotangents.
    """
    values = {name: _Value(frozenset([flag]), True) for name, flag in flags.items()}

    def zeroed(tensor: Any) -> Any:
        if isinstance(tensor, tf.IndexedSlices):
            return tf.IndexedSlices(zeroed(tensor.values), tensor.indices, tensor.dense_shape)
        value = _ALWAYS if tensor is None else values.get(tensor.name, _ALWAYS)
        if value.is_zero or not is_inexact(tensor.dtype):
            return tensor
        flags = [flag() for flag in order if flag in value.flags]
        return _gate(functools.reduce(tf.logical_or, flags), tensor)

    # A set has no fixed order, and equal bodies must give equal programs.
    order = [flag for flag in dict.fromkeys(flags.values()) if flag]
    for op in made:
        taken = {i: values[t.name] for i, t in enumerate(op.inputs) if t.name in values}
        if not taken or ops.has(op, ops.MEASURES | ops.ZERO):
            continue
        union = frozenset[Flag]().union(*(value.flags for value in taken.values()))
        others = [t for i, t in enumerate(op.inputs) if i not in taken and is_differentiable(t.dtype)]
        is_additive = ops.has(op, ops.ADDITIVE)
        # A custom gradient may ignore its cotangent, and so give a term that has no flag.
        is_nested = ops.facts_of(op.type).kind is ops.Kind.NESTED
        if None in union or (is_additive and not all(map(_is_zero, others))) or (is_nested and has_custom):
            union = _ALWAYS.flags
        is_last_chance = is_gate(op) or any(tensor.dtype == tf.variant for tensor in op.outputs)
        is_zero = is_additive
        for i, value in taken.items():
            if not value.is_zero and (is_last_chance or value.flags != union):
                tf_graphs.replace_input(op, i, zeroed(op.inputs[i]))
            else:
                is_zero &= value.is_zero
        if is_gate(op):
            order.append(functools.partial(lambda is_open: is_open, op.inputs[0]))
            union = frozenset(order[-1:])
        values |= {tensor.name: _Value(union, is_zero or None in union) for tensor in op.outputs}
    return [zeroed(gradient) for gradient in gradients]


def _is_zero(tensor: tf.Tensor) -> bool:
    op = tensor.op
    if op.type == "Fill":
        return _is_zero(op.inputs[1])
    is_constant = op.type == "Const" and is_inexact(tensor.dtype)
    return ops.has(op, ops.ZERO) or (is_constant and not tf.make_ndarray(op.get_attr("value")).any())
