"""Checks what a hand-written backward function returns, in the forward function's own words."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.tensors import Values, after, are_known, check, is_inexact, leaves_with_names
from loopgrad._base.tf_private import tf_values
from loopgrad._tracing.calls import Call, Leaf


def gradients(call: Call, returned: Any, inputs: Values, convert: Callable[[Any, tf.DType], Any]) -> Values:
    """The gradients in `returned` by slot. `convert` makes a tensor or an array of each."""
    slots = call.arguments.slots_by_leaf()
    found = {}
    for name, argument, gradient in zip(call.names, slots, _one_each(call, returned, slots)):
        if gradient is None:
            continue
        if not _alike(argument, gradient):
            outline = tf.nest.map_structure(lambda _: "...", argument)
            raise LoopgradTypeError(
                f"backward's gradient for {name} must have that argument's structure, {outline!r}, or be "
                f"None, but is {tf.nest.map_structure(lambda _: '...', gradient)!r}."
            )
        leaves = tf_values.flatten_up_to(argument, gradient, check_types=False)
        for (place, leaf), given in zip(leaves_with_names(argument, name), leaves):
            for slot, part in zip(leaf.slots, _parts(place, leaf, given)):
                if slot and part is not None and is_inexact(dtype := call.specs[slot].dtype):
                    found[slot] = _fitting(place, convert(part, dtype), inputs[slot], dtype)
    return found


def _parts(name: str, leaf: Leaf, gradient: Any) -> list[Any]:
    if leaf.composite is None or gradient is None:
        return [gradient]
    parts = tf.nest.flatten(gradient, expand_composites=True)
    if not isinstance(gradient, leaf.composite.value_type) or len(parts) != len(leaf.slots):
        raise LoopgradTypeError(
            f"backward's gradient for {name} must have that argument's type, {leaf.composite}, or be None, "
            f"but is a {type(gradient).__name__}."
        )
    return parts


def _alike(argument: Any, gradient: Any) -> bool:
    try:
        tf.nest.assert_same_structure(argument, gradient, check_types=False)
    except (TypeError, ValueError):
        return False
    return True


def _one_each(call: Call, returned: Any, arguments: tuple[Any, ...]) -> Any:
    is_sequence = isinstance(returned, tuple | list)
    if call.given == 1 and (not is_sequence or _alike(arguments[0], returned)):
        return [returned]
    count = len(returned) if is_sequence else 1
    # Arguments that were left at their defaults need no entry.
    if not call.given <= count <= len(arguments) or not is_sequence:
        raise LoopgradValueError(
            f"backward returned {count} gradient{'s' * (count != 1)}, but forward has {len(arguments)} "
            f"argument{'s' * (len(arguments) != 1)}: {', '.join(call.names)}. Return one for each, in that "
            "order, with None for those that have no gradient."
        )
    return returned


def _fitting(name: str, gradient: Any, value: Any, dtype: tf.DType) -> Any:
    if tf.as_dtype(gradient.dtype) != dtype:
        raise LoopgradTypeError(
            f"backward's gradient for {name} has dtype {tf.as_dtype(gradient.dtype).name}, but {name} has "
            f"{dtype.name}. Cast the gradient."
        )
    if not tf.TensorShape(gradient.shape).is_compatible_with(value.shape):
        raise LoopgradValueError(
            f"backward's gradient for {name} has shape {gradient.shape}, but {name} has {value.shape}. "
            "If forward broadcasts it, sum the gradient over the broadcast axes."
        )
    if not tf.is_symbolic_tensor(gradient) or are_known([gradient, value]):
        return gradient
    shapes = tf.shape(gradient), tf.shape(value)
    message = f"backward's gradient for {name}, and {name}, have shapes"
    same = check(tf.reduce_all(tf.equal(*shapes)), message, *shapes)
    return tf.ensure_shape(after([same], gradient), value.shape)
