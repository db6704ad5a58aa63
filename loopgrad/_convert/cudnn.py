"""Chooses between cuDNN and a loop for Keras's `LSTM` and `GRU` on a GPU. It imports neither Keras.

cuDNN is fast, but stores every step. It stays unless the user counts on the saving.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.notes import Note
from loopgrad._base.target import Target
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.recomputing.budgets import NEGLIGIBLE

# cuDNN does not say what it stores. For each unit and step this counts the gates and their gradients, the
# state and the output.
_STORED_VALUES = {"lstm": 10, "gru": 8}
_BACKEND = "keras.src.backend.tensorflow.rnn"
# On a graph: what its layers that keep cuDNN store so far.
_KEPT_BYTES = Note[int]()
# On a graph: the lines of the layers of tf_keras whose loops cuDNN will replace.
REGISTERED = Note[list[str]]()


def stored_bytes(kind: str, sequences: tf.Tensor, units: int | None) -> int | None:
    """Estimate what cuDNN holds for the gradient of a layer, if the shapes are known."""
    rows = sequences.shape[:2].num_elements()
    return (
        None if rows is None or units is None else _STORED_VALUES[kind] * rows * units * sequences.dtype.size
    )


def is_too_large(needed: int | None, conversion: Conversion, shares: int = 1) -> bool:
    """Tell whether cuDNN has to give way. An estimate may take only the uncounted part of a limit."""
    if conversion.strict:
        return True
    if conversion.given_limit is None:
        return False
    return needed is None or needed * shares > NEGLIGIBLE * conversion.given_limit


def _stays(needed: int | None, conversion: Conversion) -> bool:
    """Tell whether a layer in the current graph keeps cuDNN, beside the earlier ones that do."""
    graph = tf.compat.v1.get_default_graph()
    total = needed and needed + (_KEPT_BYTES.of(graph) or 0)
    if is_too_large(total, conversion):
        return False
    _KEPT_BYTES.put(graph, total or 0)
    return True


def kind_of(layer: Any) -> str | None:
    """Give "lstm" or "gru" for a layer of Keras 3 that would take cuDNN."""
    layers, backend = sys.modules["keras"].layers, sys.modules[_BACKEND]
    if not isinstance(layer, layers.LSTM | layers.GRU) or not layer.use_cudnn or layer.recurrent_dropout:
        return None
    cell, kind = layer.cell, "lstm" if isinstance(layer, layers.LSTM) else "gru"
    traits = cell.activation, cell.recurrent_activation, layer.unroll, cell.bias is not None
    return kind if backend.cudnn_ok(*traits, cell.reset_after if kind == "gru" else None) else None


def insisted_on(layer: Any) -> str:
    return f"'{layer.name}' has use_cudnn=True, and cuDNN stores all its steps. Set use_cudnn to \"auto\"."


def as_from_cudnn(layer: Any, mask: Any, results: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Make a loop's results cuDNN's. That gives zeros for masked steps, and the state as the last output."""
    _, outputs, states = results
    if (mask := tf.nest.flatten(mask)[0]) is not None and layer.return_sequences:
        shown = tf.cast(tf.reverse(mask, [1]) if layer.go_backwards else mask, tf.bool)
        outputs = tf.where(shown[..., None], outputs, tf.zeros([], outputs.dtype))
    return tf.nest.flatten(states)[0], outputs, states


def _inner_loop(
    find: Callable[[], Conversion | None],
    original: Callable[..., Any],
    layer: Any,
    sequences: tf.Tensor,
    initial_state: Any,
    mask: Any,
    training: Any = False,
) -> Any:
    conversion = None if tf.executing_eagerly() else find()
    kind = conversion and kind_of(layer)
    if conversion and kind and not _stays(stored_bytes(kind, sequences, layer.units), conversion):
        if layer.use_cudnn is not True:
            loop = sys.modules["keras"].layers.RNN.inner_loop
            return as_from_cudnn(layer, mask, loop(layer, sequences, initial_state, mask, training))
        conversion.warn(insisted_on(layer))
    return original(layer, sequences, initial_state, mask, training)


def _register(
    find: Callable[[], Conversion | None], original: Callable[..., Any], function: Any, **given: Any
) -> Any:
    """tf_keras traces the loop, and registers a function that the graph optimizer swaps in on a GPU."""
    if not Target.current().on_gpu:
        return original(function, **given)
    kind, conversion = "lstm" if "init_c" in given else "gru", find()
    if conversion and not _stays(stored_bytes(kind, given["inputs"], given["init_h"].shape[-1]), conversion):
        is_masked = given["mask"] is not None or given["sequence_lengths"] is not None
        if not is_masked or given["zero_output_for_mask"] == given["return_sequences"]:
            return None
        conversion.warn(
            f"A masked {kind.upper()} of tf_keras keeps cuDNN, which stores all its steps, since the loop "
            "gives other outputs for masked steps. Give the layer zero_output_for_mask="
            f"{given['return_sequences']}, and the two agree."
        )
    graph = tf.compat.v1.get_default_graph()
    REGISTERED.put(graph, [*(REGISTERED.of(graph) or ()), source.line_of(graph.get_operations()[-1])])
    return original(function, **given)


def replacements(find: Callable[[], Conversion | None]) -> dict[tuple[Any, str], Callable[..., Any]]:
    """Give the hooks for the Keras packages that are in use. `find` gives the conversion for a loop."""
    hooks: dict[tuple[Any, str], Callable[..., Any]] = {}
    if _BACKEND in sys.modules and (layers := getattr(sys.modules["keras"], "layers", None)):
        hooks |= {(kind, "inner_loop"): _inner_loop for kind in (layers.LSTM, layers.GRU)}
    if utilities := sys.modules.get("tf_keras.src.layers.rnn.gru_lstm_utils"):
        hooks[utilities, "function_register"] = _register
    return {place: functools.partial(hook, find) for place, hook in hooks.items()}
