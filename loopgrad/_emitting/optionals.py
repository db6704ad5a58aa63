"""Optionals as plain tensors, since XLA has none.

The gradient of a conditional gets a branch's intermediate tensors in optionals. Here one is a dict that has
an entry for what each branch may put in it. The branch that runs fills the other entries with zeros.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._ir.program import Node

# By the dtype and shape of the content, which may be an optional in turn.
Contents = dict[str, Any]


class HeldOptionalError(UnsupportedError):
    """An optional goes where a dict of tensors cannot."""

    @classmethod
    def of(cls, op_type: str) -> "HeldOptionalError":
        return cls(
            f"XLA cannot give an optional to a {op_type} op, as the gradient of a tf.cond inside a "
            'tf.while_loop does. Leave jit_compile at "auto".'
        )


def is_optional(value: Any) -> bool:
    return isinstance(value, dict)


def emit(node: Node, inputs: list[Any]) -> Sequence[Any] | None:
    """The results of an op that makes or takes such a dict, or None for any other op."""
    if node.type == "OptionalNone":
        return [{}]
    if node.type == "OptionalFromValue":
        return [{_key(i, value): value for i, value in enumerate(inputs)}]
    if not any(map(is_optional, inputs)):
        return None
    if node.type == "OptionalGetValue":
        return [_content(inputs[0], i, spec) for i, spec in enumerate(node.specs)]
    if node.type == "ZerosLike":
        return [tf.nest.map_structure(tf.zeros_like, inputs[0])]
    if node.type == "AddN" and all(map(is_optional, inputs)):
        terms = [filled(term, inputs) for term in inputs]
        return [tf.nest.map_structure(lambda *parts: tf.add_n(parts), *terms)]
    raise HeldOptionalError.of(node.type)


def _key(position: int, value: Any) -> str:
    if is_optional(value):
        return f"{position} optional"
    if value.dtype == tf.variant or not value.shape.is_fully_defined():
        raise HeldOptionalError.of("OptionalFromValue")
    return f"{position} {(value.dtype.name, value.shape.as_list())}"


def _content(optional: Contents, position: int, spec: tf.TensorSpec) -> Any:
    """What nothing put there is read only by a branch that does not run, or stands for a zero gradient."""
    if spec.dtype == tf.variant:
        return optional.get(_key(position, {}), {})
    key = _key(position, spec)
    return optional[key] if key in optional else tf.zeros(spec.shape, spec.dtype)


def filled(value: Any, alternatives: Sequence[Any]) -> Any:
    """`value`, with zeros for the entries that only the `alternatives` have."""
    if not any(map(is_optional, alternatives)):
        return tf.zeros(alternatives[0].shape, alternatives[0].dtype) if value is None else value
    if not all(map(is_optional, alternatives)):
        raise HeldOptionalError.of("conditional")
    keys = functools.reduce(set.union, map(set, alternatives))
    others = {key: [other[key] for other in alternatives if key in other] for key in sorted(keys)}
    return {key: filled((value or {}).get(key), found) for key, found in others.items()}
