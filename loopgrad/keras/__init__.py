"""Keras models and layers that store little for their gradients."""

from typing import Any

from loopgrad._base.errors import UnsupportedError
from loopgrad.keras import _leftovers

_leftovers.register()

__all__ = ["RNN", "LinearCrossEntropy", "MultiHeadAttention", "Recompute", "convert"]

try:
    import keras as _keras  # noqa: F401
except ImportError as error:
    # Keras is set to a backend that is not installed. The rest of loopgrad does not need it.
    _reason = str(error)

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        raise UnsupportedError(
            f"loopgrad.keras.{name} needs Keras, which cannot be imported: {_reason}. "
            "Set KERAS_BACKEND=tensorflow before importing TensorFlow or Keras."
        )

else:
    from loopgrad.keras._attention import MultiHeadAttention
    from loopgrad.keras._convert import convert
    from loopgrad.keras._cross_entropy import LinearCrossEntropy
    from loopgrad.keras._recompute import Recompute
    from loopgrad.keras._rnn import RNN
