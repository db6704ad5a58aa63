"""Tells whether Keras, and a layer, run only the code that loopgrad knows and may trace or replace."""

import inspect
import os
from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._convert.hooks import unhooked
from loopgrad.keras._patches import unpatched

_FOLDERS = tuple(os.path.dirname(module.__file__) + os.sep for module in (keras, tf))
# Keras wraps these methods on every object. They do not run in the call of a built layer.
_WRAPPED = {"build", "quantize"}


def is_library_function(function: Any) -> bool:
    """Tell a function or method of Keras or TensorFlow from the user's, whatever name it has been given."""
    function = getattr(function, "__func__", function)
    return inspect.isfunction(function) and function.__code__.co_filename.startswith(_FOLDERS)


def runs_stock_methods(layer: Any, names: Iterable[str], parent: type) -> bool:
    """Check that neither a subclass nor an assignment has replaced any of these methods of `parent`."""

    def is_stock(name: str) -> bool:
        method, inherited = unpatched(layer, name), unhooked(getattr(parent, name))
        is_bound = inspect.ismethod(method) and method.__self__ is layer
        is_inherited = is_bound and unhooked(getattr(method, "__func__", None)) is inherited
        is_known = is_inherited and is_library_function(inherited)
        return is_known or (is_inherited and inherited.__module__.startswith("loopgrad."))

    return all(is_stock(name) for name in names if hasattr(parent, name))


def is_stock(layer: Any) -> bool:
    """Check that a layer and its sublayers are Keras's own, with none of the user's code put in."""
    return isinstance(layer, keras.Layer) and all(map(_is_stock_itself, layer._flatten_layers()))


def _is_stock_itself(layer: Any) -> bool:
    kind = type(layer)
    if not kind.__module__.startswith("keras.src."):
        return False
    own = (base for base in kind.__mro__ if not issubclass(keras.Layer, base))
    methods = {name for base in own for name, value in vars(base).items() if inspect.isfunction(value)}
    methods |= {name for name in vars(layer) if inspect.isfunction(getattr(kind, name, None))}
    activations = [value for name, value in vars(layer).items() if name.endswith("activation")]
    is_known = (x is None or isinstance(x, keras.Layer) or is_library_function(x) for x in activations)
    return runs_stock_methods(layer, methods - _WRAPPED, kind) and all(is_known)


# The first is the last for Python 3.10.
_TESTED_VERSIONS = "3.12 to 3.16"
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
                    f"has moved ({owner}.{name}). It is tested with Keras {_TESTED_VERSIONS}: install "
                    "one of those, or a newer loopgrad."
                )
