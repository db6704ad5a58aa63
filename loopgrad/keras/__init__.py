"""Keras models and layers that store little for their gradients. No Keras is imported until it is used."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.imports import after_import
from loopgrad.keras import _leftovers
from loopgrad.keras._convert import convert

if TYPE_CHECKING:
    from loopgrad.keras._attention import MultiHeadAttention
    from loopgrad.keras._cross_entropy import LinearCrossEntropy
    from loopgrad.keras._recompute import Recompute
    from loopgrad.keras._rnn import RNN

__all__ = ["RNN", "LinearCrossEntropy", "MultiHeadAttention", "Recompute", "convert"]
_MODULES = {
    "RNN": "_rnn",
    "LinearCrossEntropy": "_cross_entropy",
    "MultiHeadAttention": "_attention",
    "Recompute": "_recompute",
}


def _register() -> None:
    """Import the layers of Keras 3, so that it can load the files that name them."""
    for name, module in _MODULES.items():
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name == "Recompute" and "tf_keras" in sys.modules:
        return importlib.import_module(f"{__name__}._legacy").Recompute
    try:
        importlib.import_module("keras")
    except ImportError as error:  # Keras is set to a backend that is not installed.
        raise UnsupportedError(
            f"loopgrad.keras.{name} needs Keras, which cannot be imported: {error}. "
            "Set KERAS_BACKEND=tensorflow before importing TensorFlow or Keras."
        ) from error
    return globals()[name]


_leftovers.register()
after_import("keras", _register)
after_import("tf_keras", lambda: importlib.import_module(f"{__name__}._legacy"))
