"""What is particular to tf_keras: its `Recompute`, and the seeds that its layers count in Python."""

import contextlib
import importlib
import threading
from typing import Any
from unittest import mock

import tensorflow as tf
import tf_keras

from loopgrad._base.errors import LoopgradTypeError
from loopgrad._convert import shares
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
        # By the second, Keras decides where `training` and masks go, and names the arguments that it saves.
        self.supports_masking, self._call_spec = layer.supports_masking, layer._call_spec

    def build(self, input_shape: Any = None) -> None:
        """Leave it to the layer to build itself when it is called. This has only the first input's shape."""
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(self, *args: Any, **kwargs: Any) -> Any:
        return _effects.recomputed(self.layer, self.layer, args, kwargs)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return self.layer.compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return self.layer.compute_mask(inputs, mask) if self.layer.supports_masking else None


def _same_seeds() -> contextlib.AbstractContextManager[Any]:
    """Keep a trial trace from using up seeds. A `Dropout` takes the next each time it is traced."""
    generator = importlib.import_module("tf_keras.src.backend").RandomGenerator
    thread, plain = threading.get_ident(), generator.make_legacy_seed
    return mock.patch.object(
        generator,
        "make_legacy_seed",
        lambda self: self._seed if threading.get_ident() == thread else plain(self),
    )


shares.trial_scopes.append(_same_seeds)
