"""Puts a method of loopgrad's on one layer, of Keras 3 or of tf_keras. It imports neither."""

import sys
from collections.abc import Callable
from typing import Any

from loopgrad._base.arguments import signature_of
from loopgrad._base.tf_private import tf_settings


def is_layer_of(package: str, value: Any) -> bool:
    """Tell whether `value` is a layer of "keras" or of "tf_keras"."""
    module = sys.modules.get(package)
    return module is not None and isinstance(value, module.layers.Layer)


class Patch:
    """A method that loopgrad has put on one layer. It calls `function(layer, plain, ...)`."""

    def __init__(self, layer: Any, name: str, function: Callable[..., Any]) -> None:
        method = getattr(layer, name)
        self.layer, self.function = layer, tf_settings.without_autograph(function)
        self.plain: Callable[..., Any] = method.plain if isinstance(method, Patch) else method
        # Keras reads the signature of `call` to decide where `training` and masks go.
        self.__name__, self.__signature__ = name, signature_of(self.plain)
        vars(layer)[name] = self  # Past Keras's tracking of attributes.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Where AutoGraph would have converted the layer's method it converts this one, and so that one too.
        def plain(*given: Any, **named: Any) -> Any:
            return self.plain(*given, **named)

        return self.function(self.layer, plain, *args, **kwargs)
