"""What a layer leaves in Python objects when it is called: losses, masks and stateless updates.

Inside a traced body these are tensors that mean nothing outside it, so the body has to return them.
Keras has no public way to take a loss back or to read a tensor's mask, hence the private names.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state

# The attributes in which Keras notes what has happened. They have no say in a call.
_RECORDS = {
    "_called",
    "_losses",
    "_loss_ids",
    "_losses_override",
    "_parent_path",
    "_inbound_nodes",
    "_outbound_nodes",
}


@dataclasses.dataclass
class Effects:
    # From `add_loss` and activity regularizers.
    losses: list[tf.Tensor] = dataclasses.field(default_factory=list)
    # What a `keras.StatelessScope` records in place of assignments, by the variable's id.
    updates: dict[int, tf.Tensor] = dataclasses.field(default_factory=dict)


def _stateless_scope() -> Any:
    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope


def is_stateless() -> bool:
    return _stateless_scope() is not None


def settings(layer: Any) -> list[Any]:
    """What a call may depend on besides its arguments: the sublayers, their attributes, and `training`."""
    context = getattr(global_state.get_global_attribute("current_call_ctx"), "__dict__", {})
    found = [value for name, value in context.items() if name != "entry_layer"]
    for part in layer._flatten_layers():
        found += [part, *(variable.trainable for variable in part._trainable_variables)]
        for name, value in vars(part).items():
            if name not in _RECORDS and value is not None:
                value = list(itertools.chain(*value.items())) if isinstance(value, dict) else value
                found += [name, *value] if isinstance(value, list | tuple) else [name, value]
    return found


def _loss_lists(layer: Any) -> list[list[tf.Tensor]]:
    if (scope := _stateless_scope()) is not None:
        return [scope.losses]
    return [part._losses for part in layer._flatten_layers()]


@contextlib.contextmanager
def withheld(layer: Any) -> Iterator[Effects]:
    """Take back what `layer` and its sublayers record in the block. The result is filled in at its end."""
    effects, scope = Effects(), _stateless_scope()
    lengths = {id(losses): len(losses) for losses in _loss_lists(layer)}
    values = {} if scope is None else dict(scope.state_mapping)
    try:
        yield effects
    finally:
        for losses in _loss_lists(layer):
            start = lengths.get(id(losses), 0)
            if len(losses) > start:
                effects.losses += losses[start:]
                losses[start:] = []
        if scope is not None:
            effects.updates = {k: v for k, v in scope.state_mapping.items() if v is not values.get(k)}
            scope.state_mapping = values


def apply_updates(updates: dict[int, tf.Tensor]) -> None:
    if updates:
        _stateless_scope().state_mapping.update(updates)


def masks_of(values: Any) -> list[tf.Tensor | None]:
    """The mask of each leaf of a nest."""
    return [getattr(leaf, "_keras_mask", None) for leaf in tf.nest.flatten(values)]


def attach_masks(values: Any, masks: list[tf.Tensor | None]) -> None:
    for leaf, mask in zip(tf.nest.flatten(values), masks):
        if mask is not None:
            leaf._keras_mask = mask
