"""`loopgrad.keras.Recompute`."""

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from loopgrad._base.errors import LoopgradTypeError
from loopgrad.keras import _effects
from loopgrad.keras._patches import is_layer_of
from loopgrad.keras._stock import require_tensorflow


@keras.saving.register_keras_serializable(package="loopgrad")
class Recompute(keras.layers.Wrapper):
    """Make `layer` keep only its inputs for the gradient, and run again in the backward pass.

    It is called as `layer` is. Dropout draws the same masks in both passes, and batch statistics and
    the layer's losses count once.

    Examples:
      >>> import keras
      >>> block = keras.Sequential([keras.layers.Dense(64, activation="gelu"), keras.layers.Dense(3)])
      >>> loopgrad.keras.Recompute(block)(tf.ones([2, 3])).shape
      TensorShape([2, 3])

    Args:
      layer: Any layer or model, built or not. For one of tf_keras, the result is a layer of tf_keras.
      **kwargs: As for `keras.Layer`.
    """

    def __new__(cls, layer: Any = None, *args: Any, **kwargs: Any) -> Any:
        if cls is Recompute and is_layer_of("tf_keras", layer):
            from loopgrad.keras import _legacy

            return _legacy.Recompute(layer, **kwargs)
        return super().__new__(cls, layer, *args, **kwargs)

    def __init__(self, layer: Any, **kwargs: Any) -> None:
        require_tensorflow("Recompute")
        if not isinstance(layer, keras.Layer):
            raise LoopgradTypeError(
                f"layer must be a keras.Layer, but is {layer!r}. For a function, use loopgrad.recompute."
            )
        # Keras reads the signature of `call` to decide where `training` and masks go.
        call: Any = functools.partial(self.call)
        call.__signature__ = inspect.signature(layer.call)
        self.call = call  # type: ignore[method-assign]
        super().__init__(layer, **kwargs)
        self.built = layer.built
        # Casting is left to the layer, whose dtype policy may be another.
        self.autocast = False

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The layer builds itself when it is called. `build` would give it only the first input's shape.
        self.built = True
        return super().__call__(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _effects.recomputed(self.layer, self.layer, args, kwargs)

    def compute_output_spec(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(*args, **kwargs)

    def compute_output_shape(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer.compute_output_shape(*args, **kwargs)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return self.layer.compute_mask(inputs, previous_mask) if self.layer.supports_masking else None
