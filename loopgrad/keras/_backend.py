"""The check that Keras runs on TensorFlow."""

import keras

from loopgrad._errors import UnsupportedError


def require_tensorflow(layer_name: str) -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise UnsupportedError(
            f"loopgrad.keras.{layer_name} needs Keras's TensorFlow backend, but Keras is using {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing TensorFlow or Keras."
        )
