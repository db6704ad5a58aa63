"""Puts a method of loopgrad's on one layer, of Keras 3 or of tf_keras. It imports neither."""

import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from loopgrad._base.arguments import signature_of
from loopgrad._base.tf_private import tf_settings

_REPLACED = "_loopgrad_replaced"


def is_layer_of(package: str, value: Any) -> bool:
    """Tell whether `value` is a layer of "keras" or of "tf_keras"."""
    module = sys.modules.get(package)
    return module is not None and isinstance(value, module.layers.Layer)


class _Replaced:
    """The methods that a layer had before. A deep copy copies them, and Keras does not look into this."""

    def __init__(self) -> None:
        self.methods: dict[str, Callable[..., Any]] = {}


def is_patched(layer: Any, name: str) -> bool:
    return hasattr(getattr(layer, name), _REPLACED)


def unpatched(layer: Any, name: str) -> Callable[..., Any]:
    """Give a method of a layer as it was before `patch`."""
    return vars(layer)[_REPLACED].methods[name] if is_patched(layer, name) else getattr(layer, name)


def patch(layer: Any, name: str, function: Callable[..., Any]) -> None:
    """Have a method of one layer call `function(layer, plain, ...)`, with the method as it was."""
    original, function = unpatched(layer, name), tf_settings.without_autograph(function)
    vars(layer).setdefault(_REPLACED, _Replaced()).methods[name] = original

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Where AutoGraph would have converted the layer's method it converts this one, and so that one too.
        def plain(*given: Any, **named: Any) -> Any:
            return vars(self)[_REPLACED].methods[name](*given, **named)

        return function(self, plain, *args, **kwargs)

    # Keras reads the signature of `call` to decide where `training` and masks go.
    signature = signature_of(original)
    kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, *(x.kind for x in signature.parameters.values()))
    first = inspect.Parameter("self", min(kinds))
    vars(method)["__signature__"] = signature.replace(parameters=[first, *signature.parameters.values()])
    method.__name__, vars(method)[_REPLACED] = name, True
    vars(layer)[name] = types.MethodType(method, layer)  # Past Keras's tracking of attributes.
