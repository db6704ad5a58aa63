"""Runs the time steps of Keras's own recurrent layers as a `scan`, in an eager call of a converted model.

The user's Python has to run at each step of such a call, so a layer that holds any of it stays as it is.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.target import Target
from loopgrad._base.tf_private import tf_tapes
from loopgrad._convert import cudnn
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.plain_loops import CONVERTED_BYTES
from loopgrad._ir import sizes
from loopgrad.keras._patches import patch
from loopgrad.keras._rnn import Steps
from loopgrad.keras._stock import is_stock

_ADVICE = "Wrap the whole training step in loopgrad.convert."
# About how many tensors of the size of its states a cell stores for the gradient of a step.
_STORED_STATES = 8


@dataclass
class _Call:
    """One eager call of a converted model."""

    conversion: Conversion
    # The loops that share a memory limit equally, and those that have run so far.
    shares: int
    loops: int = 0

    def report(self, message: str) -> None:
        """Say what goes unsaved, if the user has asked to be sure of the saving."""
        if self.conversion.strict or self.conversion.memory_limit is not None:
            self.conversion.warn(f"{message} {_ADVICE}", f"{message} {_ADVICE}")


def run(model: Any, call: Callable[[], Any], conversion: Conversion, has_attention: bool) -> Any:
    """Run `call`, the model's own Python, with the loops of its recurrent layers converted."""
    if not tf_tapes.tape_is_active():
        return call()
    layers = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN)]
    for layer in layers:
        if "inner_loop" not in vars(layer) and type(layer).__module__.startswith("keras."):
            patch(layer, "inner_loop", _inner_loop)
    current = _Call(conversion, len(layers))
    if not (layers or has_attention):
        current.report(f"An eager call of '{model.name}' has no recurrent or attention layer to convert.")
    for layer in layers:
        if not (_is_convertible(layer) or type(layer).__module__.startswith("loopgrad.")):
            current.report(f"An eager call leaves '{layer.name}' as it is, since it runs code of your own.")
    with context.changed(keras_call=current):
        return call()


def _is_convertible(layer: Any) -> bool:
    # A regularizer of the cell's would give the layer a loss for each step.
    cells = layer.cell._flatten_layers() if is_stock(layer) else None
    return cells is not None and not any(cell.activity_regularizer for cell in cells)


def _inner_loop(
    layer: Any, _: Callable[..., Any], sequences: Any, initial_state: Any, mask: Any, training: Any = False
) -> Any:
    current, kind = context.now().keras_call, Target.current().on_gpu and cudnn.kind_of(layer)
    is_possible = tf.executing_eagerly() and isinstance(sequences, tf.Tensor) and _is_convertible(layer)
    is_wanted = current and is_possible and not layer.unroll
    is_wanted = is_wanted and _stored_bytes(sequences, initial_state) >= CONVERTED_BYTES
    if is_wanted and kind:
        needed = cudnn.stored_bytes(kind, sequences, layer.units)
        is_wanted = cudnn.is_too_large(needed, current.conversion, current.shares)
        if is_wanted and layer.use_cudnn is True:
            current.conversion.warn(cudnn.insisted_on(layer))
    if not is_wanted or getattr(layer, "use_cudnn", False) is True:
        # While a function is converted, the class has another method than it had when the layer was patched.
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)
    conversion, current.loops = current.conversion, current.loops + 1
    if conversion.memory_limit is not None and current.loops > current.shares:
        current.report(f"memory_limit counts one call of '{layer.name}' in an eager call, which makes more.")
    options = {
        "checkpoints": conversion.checkpoints,
        "memory_limit": conversion.memory_limit and conversion.memory_limit // current.shares,
        "offload": conversion.offload and (conversion.offload.directory or "host"),
        "jit_compile": conversion.jit_compile,
    }
    results = Steps(layer, initial_state, training, options).run(sequences, mask)
    return cudnn.as_from_cudnn(layer, mask, results) if kind else results


def _stored_bytes(sequences: tf.Tensor, states: Any) -> int:
    """Estimate what Keras's own loop would store for its gradient."""
    each = sum(sizes.size(tf.convert_to_tensor(state)) for state in tf.nest.flatten(states))
    return _STORED_STATES * sequences.shape[1] * each
