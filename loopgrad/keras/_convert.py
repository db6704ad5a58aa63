"""`loopgrad.keras.convert`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from loopgrad._api.converting.convert import checked_conversion, run_converted
from loopgrad._api.converting.interception import Conversion
from loopgrad._api.converting.leaving import Left
from loopgrad._api.functions import signature_of
from loopgrad._base import tf_private
from loopgrad._base.errors import LoopgradError, LoopgradTypeError, LoopgradWarning
from loopgrad.keras import _effects
from loopgrad.keras._backend import require_tensorflow

Model = TypeVar("Model")


def convert(
    model: Model,
    *,
    checkpoints: int | str = "auto",
    memory_limit: int | str | None = None,
    jit_compile: bool | str = "auto",
    strict: bool = False,
) -> Model:
    """Have every loop in the model's calls store little for its gradient, in `fit` and in a custom step.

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
    conversion = checked_conversion(checkpoints, memory_limit, jit_compile, strict)
    plain = model.call.plain if isinstance(model.call, _ConvertedCall) else model.call
    # Past Keras's tracking of attributes.
    vars(model)["call"] = _ConvertedCall(model, plain, conversion)
    # Keras keeps what it has traced.
    for name in {"train_function", "test_function", "predict_function"}.intersection(vars(model)):
        setattr(model, name, None)
    return model


class _ConvertedCall:
    def __init__(self, model: Any, plain: Callable[..., Any], conversion: Conversion) -> None:
        self.model, self.plain, self.conversion = model, plain, conversion
        self.__name__, self.__signature__ = "call", signature_of(plain)
        self.function, self.is_traceable = self._function(), True

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(self.plain, *args, **kwargs)
        if tf.executing_eagerly():
            return self._eagerly(args, kwargs) if self.is_traceable else call()
        # There Keras only finds out shapes.
        if getattr(tf.compat.v1.get_default_graph(), "name", "") == "scratch_graph":
            return call()
        return self._converted(call)

    def _converted(self, call: Callable[[], Any]) -> Any:
        def rehearse() -> None:
            with _effects.withheld(self.model):
                call()

        return run_converted(call, self.conversion, rehearse)

    def _function(self) -> Any:
        def traced(args: Any, kwargs: Any, masks: Any, _: object) -> Any:
            _effects.attach_masks((args, kwargs), masks)
            with _effects.withheld(self.model) as effects:
                outputs = self._converted(
                    functools.partial(tf_private.users_code(self.plain), *args, **kwargs)
                )
            return outputs, _effects.masks_of(outputs), effects.losses, effects.updates

        return tf.function(traced, autograph=False, reduce_retracing=True)

    def _eagerly(self, args: Any, kwargs: Any) -> Any:
        """An eager call has no graph loops, so it is traced."""
        # A trace holds which layers are frozen, and the values that a stateless scope gives the variables.
        function = self._function() if _effects.is_stateless() else self.function
        arguments = args, kwargs, _effects.masks_of((args, kwargs)), _effects.trainable_layers(self.model)
        try:
            function.get_concrete_function(*arguments)
        except (LoopgradError, LoopgradWarning):
            raise
        except Exception as error:
            outputs = self.plain(*args, **kwargs)  # If the arguments are at fault, this says so.
            reason = (
                f"The model works only eagerly. {type(error).__name__}: {str(error).strip().splitlines()[-1]}"
            )
            self.conversion.report(Left(reason, is_loss=True, line=f"'{self.model.name}'"))
            self.is_traceable = False
            return outputs
        outputs, masks, losses, updates = function(*arguments)
        _effects.attach_masks(outputs, masks)
        _effects.apply_updates(updates)
        self.model.add_loss(losses)
        return outputs
