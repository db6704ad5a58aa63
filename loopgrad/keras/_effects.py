"""What a layer leaves in Python objects when it is called: losses and stateless updates.

Inside a traced body these are tensors that mean nothing outside it, so the body has to return them.
Keras has no public way to take a loss back, hence the private names.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from loopgrad._api.recompute import recompute
from loopgrad._base.tf_private import tf_settings
from loopgrad.keras._patches import is_layer_of


@dataclass
class Effects:
    # From `add_loss` and activity regularizers, each with the layer that added it.
    losses: list[tuple[Any, tf.Tensor]] = field(default_factory=list)
    # What a `keras.StatelessScope` records in place of assignments, by the variable's id.
    updates: dict[int, tf.Tensor] = field(default_factory=dict)


def _stateless_scope() -> Any:
    import keras

    with keras.StatelessScope(initialize_variables=False) as scope:
        return scope.original_scope


@contextlib.contextmanager
def withheld(layer: Any) -> Iterator[Effects]:
    """Take back what `layer` and its sublayers record in the block. The result is filled in at its end."""
    is_legacy = is_layer_of("tf_keras", layer)
    effects, scope = Effects(), None if is_legacy else _stateless_scope()

    def holders() -> list[tuple[Any, list[tf.Tensor]]]:
        parts = ((x, x._eager_losses if is_legacy else x._losses) for x in layer._flatten_layers())
        return [(layer, scope.losses)] if scope else list(parts)

    def owner(holder: Any, loss: tf.Tensor) -> Any:
        parts = holder._flatten_layers() if scope else ()
        return next((part for part in parts if id(loss) in part._loss_ids), holder)

    lengths = {id(losses): len(losses) for _, losses in holders()}
    values = {} if scope is None else dict(scope.state_mapping)
    try:
        yield effects
    finally:
        for holder, losses in holders():
            start = lengths.get(id(losses), 0)
            if len(losses) > start:
                effects.losses += [(owner(holder, loss), loss) for loss in losses[start:]]
                losses[start:] = []
        if scope is not None:
            effects.updates = {k: v for k, v in scope.state_mapping.items() if v is not values.get(k)}
            scope.state_mapping = values


def apply_updates(updates: dict[int, tf.Tensor]) -> None:
    if updates:
        _stateless_scope().state_mapping.update(updates)


def recomputed(layer: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Run `call`, which runs `layer`, under `recompute`."""

    @tf_settings.without_autograph
    def body(args: Any, kwargs: Any) -> Any:
        with withheld(layer) as effects:
            outputs = call(*args, **kwargs)
        owners[:] = [owner for owner, _ in effects.losses]
        return outputs, [loss for _, loss in effects.losses], effects.updates

    owners: list[Any] = []
    outputs, losses, updates = recompute(body)(args, kwargs)
    apply_updates(updates)
    for owner, loss in zip(owners, losses, strict=True):
        if is_layer_of("tf_keras", owner):
            owner._eager_losses.append(loss)
        else:
            sys.modules["keras"].Layer.add_loss(owner, loss)  # A functional model's own method refuses.
    return outputs
