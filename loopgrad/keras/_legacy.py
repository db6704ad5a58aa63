"""`loopgrad.keras.Recompute` for tf_keras."""

from typing import Any

import tensorflow as tf
import tf_keras

from loopgrad._base.errors import LoopgradTypeError
from loopgrad.keras import _effects


@tf_keras.saving.register_keras_serializable(package="loopgrad")
class Recompute(tf_keras.layers.Wrapper):
    """Make a layer of tf_keras keep only its inputs for the gradient, and run again in the backward pass."""

    def __init__(self, layer: Any, **kwargs: Any) -> None:
        if not isinstance(layer, tf_keras.layers.Layer):
            raise LoopgradTypeError(
                f"layer must be a Keras layer, but is {layer!r}. For a function, use loopgrad.recompute."
            )
        # Casting is left to the layer, whose dtype policy may be another.
        super().__init__(layer, **{"autocast": False, **kwargs})
        self.supports_masking = layer.supports_masking

    def build(self, input_shape: Any = None) -> None:
        """Leave it to the layer to build itself when it is called. This has only the first input's shape."""
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(self, *args: Any, **kwargs: Any) -> Any:
        for name, is_taken in (
            ("training", self.layer._expects_training_arg),
            ("mask", self.layer._expects_mask_arg),
        ):
            if not is_taken or kwargs.get(name) is None:
                kwargs.pop(name, None)
        return _effects.recomputed(self.layer, self.layer, args, kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self.layer.compute_mask(inputs, mask) if self.layer.supports_masking else None
