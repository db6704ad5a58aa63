"""`loopgrad.keras.convert`."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from loopgrad._api.convert import checked_conversion
from loopgrad._base.errors import LoopgradTypeError
from loopgrad._base.tensors import are_known
from loopgrad._base.tf_private import tf_settings
from loopgrad._convert.interception import Conversion
from loopgrad._convert.plain_loops import CONVERTED_BYTES
from loopgrad._convert.running import run_converted
from loopgrad._ir import sizes
from loopgrad._planner import call_sites
from loopgrad.keras import _eager_loops, _effects
from loopgrad.keras._attention import spare_scores
from loopgrad.keras._recompute import recomputed
from loopgrad.keras._stock import Patch, require_tensorflow

Model = TypeVar("Model")


def convert(
    model: Model,
    *,
    checkpoints: int | str = "auto",
    memory_limit: int | str | None = None,
    offload: str | os.PathLike[str] | None = None,
    jit_compile: bool | str = "auto",
    strict: bool = False,
) -> Model:
    """Have every loop in the model's calls store little for its gradient, in `fit` and in a custom step.

    Its `MultiHeadAttention` and `GroupQueryAttention` layers also stop building their scores. If it has
    such layers, they and its norms are also recomputed. An eager call stays eager: it converts only
    Keras's own recurrent and attention layers.

    Examples:
      >>> import keras
      >>> model = loopgrad.keras.convert(keras.Sequential([keras.Input([None, 3]), keras.layers.LSTM(8)]))
      >>> model(tf.ones([2, 100, 3])).shape
      TensorShape([2, 8])

    It returns the model or layer that it was given. Weights, config and saved files stay Keras's own, so a
    model that has been loaded or cloned is not converted. The options are those of `loopgrad.convert`.
    """
    require_tensorflow("convert")
    if not isinstance(model, keras.Layer):
        raise LoopgradTypeError(
            f"model must be a Keras model or layer, but is {model!r}. For a function, use loopgrad.convert."
        )
    conversion = checked_conversion(checkpoints, memory_limit, offload, jit_compile, strict)
    Patch(model, "call", functools.partial(_call, conversion))
    if offload is not None:
        model.supports_jit = False
    # Keras keeps what it has traced.
    for name in {"train_function", "test_function", "predict_function"}.intersection(vars(model)):
        setattr(model, name, None)
    return model


def _call(conversion: Conversion, model: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    has_attention = slim(model, conversion.jit_compile)  # It may have built more layers.
    call = functools.partial(plain, *args, **kwargs)
    if tf.executing_eagerly():
        return _eager_loops.run(model, call, conversion, has_attention)
    if not _may_be_differentiated(conversion):
        return call()

    def rehearse() -> None:
        with _effects.withheld(model):
            call()

    return run_converted(call, conversion, rehearse)


def _may_be_differentiated(conversion: Conversion) -> bool:
    """Judge a call in a graph. With no tape in sight, only a user who counts on the saving gets it."""
    # There Keras only finds out shapes.
    if getattr(tf.compat.v1.get_default_graph(), "name", "") == "scratch_graph":
        return False
    if call_sites.expects_gradient():
        return True
    steps = keras.Model.predict_step, keras.Model.test_step, keras.Model.export
    is_inference = tf_settings.is_exporting() or any(map(tf_settings.frame_of, steps))
    return not is_inference and (conversion.strict or conversion.memory_limit is not None)


_NORMS = [getattr(keras.layers, name, None) for name in ("LayerNormalization", "RMSNormalization")]
_ATTENTION = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention


def slim(model: Any, jit_compile: bool | str) -> bool:
    """Change the layers that a model with attention has by now. Tell whether any now builds no scores.

    Half of what is then left is in the norms, queries, keys and values, which are cheap to make again.
    """
    layers = model._flatten_layers()
    if not any(isinstance(layer, _ATTENTION) for layer in layers):
        return False
    spared = [layer for layer in layers if isinstance(layer, _ATTENTION) and spare_scores(layer, jit_compile)]
    for layer in (*spared, *(layer for layer in layers if type(layer) in _NORMS)):
        if "call" not in vars(layer):
            Patch(layer, "call", _recomputed_call)
    return bool(spared)


def _recomputed_call(layer: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    tensors = [leaf for leaf in tf.nest.flatten((args, kwargs)) if isinstance(leaf, tf.Tensor)]
    if are_known(tensors):
        pays = max(map(sizes.size, tensors), default=0) >= CONVERTED_BYTES
    else:
        # Within `recompute`, a loop of unknown shapes is not compiled.
        pays = not isinstance(layer, _ATTENTION)
    # An op of loopgrad's loses its gradient when it is vectorized, as by `TimeDistributed`.
    is_possible = not (tf.executing_eagerly() or tf_settings.is_vectorizing())
    if pays and is_possible and call_sites.expects_gradient() and not kwargs.get("return_attention_scores"):
        return recomputed(layer, plain, args, kwargs)
    return plain(*args, **kwargs)
