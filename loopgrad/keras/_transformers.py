"""What `keras.convert` does to a model that has attention.

Without the scores, half of what a transformer stores is in its norms and in its queries, keys and values.
Those are cheap to make again.
"""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from loopgrad._base.tf_private import tf_settings
from loopgrad._convert.leaving import CONVERTED_BYTES
from loopgrad._ir import sizes
from loopgrad._planner import call_sites
from loopgrad.keras._attention import spare_scores
from loopgrad.keras._recompute import recomputed
from loopgrad.keras._stock import Patch

_NORMS = [getattr(keras.layers, name, None) for name in ("LayerNormalization", "RMSNormalization")]
_ATTENTION = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention


def slim(model: Any, jit_compile: bool | str) -> bool:
    """Change the layers that the model has by now. Returns whether any builds its scores no more."""
    layers = model._flatten_layers()
    if not any(isinstance(layer, _ATTENTION) for layer in layers):
        return False
    spared = [layer for layer in layers if isinstance(layer, _ATTENTION) and spare_scores(layer, jit_compile)]
    for layer in (*spared, *(layer for layer in layers if type(layer) in _NORMS)):
        if "call" not in vars(layer):
            Patch(layer, "call", _call)
    return bool(spared)


def _call(layer: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors = [leaf for leaf in tf.nest.flatten((args, kwargs)) if isinstance(leaf, tf.Tensor)]
    if all(tensor.shape.is_fully_defined() for tensor in tensors):
        pays = max(map(sizes.size, tensors), default=0) >= CONVERTED_BYTES
    else:
        # Within `recompute`, a loop of unknown shapes is not compiled.
        pays = not isinstance(layer, _ATTENTION)
    # An op of loopgrad's loses its gradient when it is vectorized, as by `TimeDistributed`.
    is_possible = not (tf.executing_eagerly() or tf_settings.is_vectorizing())
    if pays and is_possible and call_sites.expects_gradient() and not kwargs.get("return_attention_scores"):
        return recomputed(layer, plain, args, kwargs)
    return plain(*args, **kwargs)
