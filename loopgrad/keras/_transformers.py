"""What `keras.convert` does to a model that has attention.

Without the scores, half of what a transformer stores is in its norms and in its queries, keys and values.
Those are cheap to make again.
"""

import functools
from typing import Any

import keras
import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._ir import sizes
from loopgrad._planning.target import Target
from loopgrad.keras._attention import spare_scores
from loopgrad.keras._recompute import recomputed

_NORMS = [getattr(keras.layers, name, None) for name in ("LayerNormalization", "RMSNormalization")]
_ATTENTION = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention


def slim(model: Any, jit_compile: bool | str) -> None:
    """Change the layers that the model has by now."""
    layers = model._flatten_layers()
    if not any(isinstance(layer, _ATTENTION) for layer in layers):
        return
    for layer in layers:
        is_spared = isinstance(layer, _ATTENTION) and spare_scores(layer, jit_compile)
        if (is_spared or type(layer) in _NORMS) and "call" not in vars(layer):
            vars(layer)["call"] = functools.partial(_call, layer)


@tf_private.own_code
def _call(layer: Any, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(type(layer).call, layer)
    tensors = [leaf for leaf in tf.nest.flatten((args, kwargs)) if isinstance(leaf, tf.Tensor)]
    if all(tensor.shape.is_fully_defined() for tensor in tensors):
        pays = max(map(sizes.size, tensors), default=0) >= Target.current().converted_bytes
    else:
        # Within `recompute`, a loop of unknown shapes is not compiled.
        pays = not isinstance(layer, _ATTENTION)
    if tf.executing_eagerly() or not pays or kwargs.get("return_attention_scores"):
        return call(*args, **kwargs)
    return recomputed(layer, call, args, kwargs, layer)
