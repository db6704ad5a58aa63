"""The checks that Keras runs on TensorFlow, and has the private names that the layers use."""

import keras

from loopgrad._base.errors import UnsupportedError

_PRIVATE_NAMES = {
    "Layer": ("_flatten_layers", "_set_mask_metadata"),
    "RNN": ("_maybe_config_dropout_masks", "inner_loop"),
    "MultiHeadAttention": ("_compute_attention", "_compute_attention_mask"),
}


def require_tensorflow(layer_name: str) -> None:
    backend = keras.backend.backend()
    if backend != "tensorflow":
        raise UnsupportedError(
            f"loopgrad.keras.{layer_name} needs Keras's TensorFlow backend, but Keras is using {backend!r}. "
            "Set KERAS_BACKEND=tensorflow before importing TensorFlow or Keras."
        )
    for owner, names in _PRIVATE_NAMES.items():
        for name in names:
            if not hasattr(getattr(keras.layers, owner), name):
                raise UnsupportedError(
                    f"loopgrad.keras.{layer_name} relies on a private name that Keras {keras.__version__} "
                    f"has moved ({owner}.{name}). Install Keras 3.16, with which it is tested, or a newer "
                    "loopgrad."
                )
