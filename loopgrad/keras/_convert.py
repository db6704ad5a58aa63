"""`loopgrad.keras.convert`."""

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from loopgrad._api.converting.convert import checked_conversion, run_converted
from loopgrad._api.converting.interception import Conversion
from loopgrad._api.functions import signature_of
from loopgrad._base.errors import LoopgradTypeError
from loopgrad.keras import _effects
from loopgrad.keras._backend import require_tensorflow
from loopgrad.keras._eager_calls import EagerCalls
from loopgrad.keras._transformers import slim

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
    such layers, they and its norms are also recomputed.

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
    plain = model.call.plain if isinstance(model.call, _ConvertedCall) else model.call
    # Past Keras's tracking of attributes.
    vars(model)["call"] = _ConvertedCall(model, plain, conversion)
    if offload is not None:
        model.supports_jit = False
    # Keras keeps what it has traced.
    for name in {"train_function", "test_function", "predict_function"}.intersection(vars(model)):
        setattr(model, name, None)
    return model


class _ConvertedCall:
    def __init__(self, model: Any, plain: Callable[..., Any], conversion: Conversion) -> None:
        self.model, self.plain, self.conversion = model, plain, conversion
        self.__name__, self.__signature__ = "call", signature_of(plain)
        self.eagerly = EagerCalls(model, plain, self._converted, conversion)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        slim(self.model, self.conversion.jit_compile)  # It may have built more layers.
        call = functools.partial(self.plain, *args, **kwargs)
        if tf.executing_eagerly():
            return self.eagerly(args, kwargs)
        # There Keras only finds out shapes.
        if getattr(tf.compat.v1.get_default_graph(), "name", "") == "scratch_graph":
            return call()
        return self._converted(call)

    def _converted(self, call: Callable[[], Any]) -> Any:
        def rehearse() -> None:
            with _effects.withheld(self.model):
                call()

        return run_converted(call, self.conversion, rehearse)
