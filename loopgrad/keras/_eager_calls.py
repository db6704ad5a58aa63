"""An eager call of a model has no graph loops, so a converted model's is traced.

It still has to notice what an eager call would: a layer that has been added, frozen or given another rate.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from loopgrad._api.converting.interception import Conversion
from loopgrad._api.converting.leaving import Left
from loopgrad._base import tf_private
from loopgrad._base.cache import Cache, by_value_or_identity
from loopgrad._base.errors import LoopgradError, LoopgradWarning
from loopgrad._engines import call_sites
from loopgrad.keras import _effects


class _Trace(NamedTuple):
    # None where the model is better called as it is.
    function: Any
    # While these live, no other object has their identity.
    settings: list[Any]
    # Why it cannot be traced, if so.
    obstacle: str = ""


class EagerCalls:
    """`convert(call)` runs a call of `plain` in the current graph, converted."""

    def __init__(
        self, model: Any, plain: Callable[..., Any], convert: Callable[..., Any], conversion: Conversion
    ) -> None:
        self.model, self.plain, self.convert, self.conversion = model, plain, convert, conversion
        self.traces: Cache[_Trace] = Cache(8, lambda trace: trace.obstacle)

    def __call__(self, args: Any, kwargs: Any) -> Any:
        arguments, settings = (args, kwargs, _effects.masks_of((args, kwargs))), _effects.settings(self.model)
        # A model that was built on `keras.Input`s has said which lengths may change.
        relaxes = bool(getattr(self.model, "inputs", None)) and self.conversion.memory_limit is None
        shapes = [] if relaxes else [getattr(leaf, "shape", None) for leaf in tf.nest.flatten(arguments)]
        build = functools.partial(self._traced, arguments, settings, relaxes)
        # A trace holds the values that a stateless scope gives the variables.
        key = str(shapes), *map(by_value_or_identity, settings)
        trace = build() if _effects.is_stateless() else self.traces.get(key, build)
        if trace.function is None:
            outputs = self.plain(*args, **kwargs)  # If the arguments are at fault, this says so.
            reason = f"The model works only eagerly. {trace.obstacle}"
            self.conversion.report(Left(reason, is_loss=bool(trace.obstacle), line=f"'{self.model.name}'"))
            return outputs
        outputs, masks, losses, updates = trace.function(*arguments)
        _effects.attach_masks(outputs, masks)
        _effects.apply_updates(updates)
        keras.Layer.add_loss(self.model, losses)  # A functional model's own method refuses.
        return outputs

    def _traced(self, arguments: Any, settings: list[Any], relaxes: bool) -> _Trace:
        def call(args: Any, kwargs: Any, masks: Any) -> Any:
            _effects.attach_masks((args, kwargs), masks)
            with _effects.withheld(self.model) as effects:
                outputs = self.convert(functools.partial(tf_private.users_code(self.plain), *args, **kwargs))
            return outputs, _effects.masks_of(outputs), effects.losses, effects.updates

        function = tf.function(call, autograph=False, reduce_retracing=relaxes)
        try:
            graph = function.get_concrete_function(*arguments).graph
        except (LoopgradError, LoopgradWarning):
            raise
        except Exception as error:
            cause = str(error).split("Arguments received by")[0].strip().splitlines() or [""]
            return _Trace(None, settings, f"{type(error).__name__}: {cause[-1].strip()}")
        if not any(found.site for found in call_sites.find(graph.get_operations())):
            return _Trace(None, settings)
        if any(map(tf.is_symbolic_tensor, _effects.settings(self.model))):
            return _Trace(None, settings, "A layer keeps a tensor of its call in an attribute.")
        return _Trace(function, settings)
