"""`loopgrad.keras.convert`. It imports no Keras but that of the model."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import tensorflow as tf

from loopgrad._api.convert import checked_conversion
from loopgrad._base import context
from loopgrad._base.errors import LoopgradTypeError
from loopgrad._base.tf_private import tf_settings, tf_tapes
from loopgrad._convert import active, enclosing, running
from loopgrad._convert.conversion import Conversion
from loopgrad._planner import call_sites
from loopgrad.keras import _effects
from loopgrad.keras._patches import is_layer_of, is_patched, patch

Model = TypeVar("Model")


def convert(
    model: Model,
    *,
    checkpoints: int | str = "auto",
    memory_limit: int | str | None = None,
    offload: str | os.PathLike[str] | None = None,
    jit_compile: bool | str = "auto",
    strict: bool = False,
) -> Model:
    """Convert the training step of a model, as `loopgrad.convert` would a function.

    That is all of the step of `fit` and `train_on_batch`, and any `tf.function` of yours that calls the model
    under a tape. An eager call stays eager: it converts only Keras 3's own recurrent and attention layers.

    Examples:
      >>> import keras
      >>> model = loopgrad.keras.convert(keras.Sequential([keras.Input([None, 3]), keras.layers.LSTM(8)]))
      >>> model(tf.ones([2, 100, 3])).shape
      TensorShape([2, 8])

    It takes a model or a layer of Keras 3 or of tf_keras, before or after `compile`, and returns it. Weights,
    config and saved files stay Keras's own, so a model that has been loaded or cloned is not converted. The
    options are those of `loopgrad.convert`.
    """
    if not is_layer_of("tf_keras", model):
        if not is_layer_of("keras", model):
            raise LoopgradTypeError(
                f"model must be a Keras model or layer, but is {model!r}. "
                "For a function, use loopgrad.convert."
            )
        from loopgrad.keras._stock import require_tensorflow

        require_tensorflow("convert")
    conversion = checked_conversion(checkpoints, memory_limit, offload, jit_compile, strict)
    enclosing.follow()
    patch(model, "call", functools.partial(_call, conversion))
    if hasattr(model, "train_step"):
        patch(model, "train_step", functools.partial(_train_step, conversion))
    if is_layer_of("keras", model) and hasattr(model, "make_train_function"):
        from loopgrad.keras._small_batches import make_train_function

        patch(model, "make_train_function", functools.partial(make_train_function, conversion))
    if offload is not None and hasattr(model, "supports_jit"):
        model.supports_jit = False  # type: ignore[attr-defined]
    # Keras picks XLA where there is a GPU, and XLA cannot offload.
    if offload is not None and hasattr(model, "train_step") and getattr(model, "jit_compile", False):
        model.jit_compile = False  # type: ignore[attr-defined]
    # Keras keeps what it has traced.
    for name in {"train_function", "test_function", "predict_function"}.intersection(vars(model)):
        setattr(model, name, None)
    return model


def convert_eager_fits(memory_limit: int | None) -> None:
    """From now on, convert each model of Keras 3 that is about to train with `run_eagerly`."""
    keras = sys.modules["keras"]
    if keras.backend.backend() != "tensorflow":
        return
    plain = keras.Model.make_train_function

    def make_train_function(model: Any, *args: Any, **kwargs: Any) -> Any:
        if model.run_eagerly and not is_patched(model, "call"):
            convert(model, memory_limit=memory_limit)
        return plain(model, *args, **kwargs)

    keras.Model.make_train_function = make_train_function


def _train_step(
    conversion: Conversion, model: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    call = functools.partial(plain, *args, **kwargs)
    if tf.executing_eagerly() or tf_settings.is_vectorizing():
        return call()
    step = replace(conversion, splits=True, needs_tape=True)
    if conversion.memory_limit and tf.distribute.has_strategy():
        # A step that waits for other replicas cannot be traced apart. The model's call shares the limit.
        enclosing.request(_for_replicas(step))
        return running.run_converted(call, replace(step, memory_limit=None))
    batches = context.now().keras_batches
    with context.changed(keras_step=model, keras_batches=None):
        if batches and batches.is_small:
            return running.run_converted(call, replace(step, splits=False))
        whole, run = running.shared_by_step(call, step)
        enclosing.request(whole)
        results = run()
    if batches:
        batches.measure(tf.compat.v1.get_default_graph())
    return results


def _for_replicas(conversion: Conversion) -> Conversion:
    """Give the conversion for a graph that runs all the replicas, each of which has the limit."""
    is_replica = tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context()
    count = len(tf.distribute.get_strategy().extended.worker_devices) if is_replica else 1
    return replace(conversion, memory_limit=conversion.memory_limit and conversion.memory_limit * count)


def _call(conversion: Conversion, model: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = functools.partial(plain, *args, **kwargs)
    if tf.executing_eagerly():
        return _eager_call(conversion, model, call)
    if not _may_be_differentiated(conversion, model):
        with _without_scores(model, conversion):
            return call()
    if context.now().keras_step is model and tf_tapes.tape_is_active():
        return running.reported(call, conversion)

    def rehearse() -> None:
        with _effects.withheld(model):
            call()

    if tf_settings.is_vectorizing() or not (active.for_splitting() or enclosing.may_request()):
        with _without_scores(model, conversion):
            return running.run_converted(call, conversion, rehearse)
    enclosing.request(_for_replicas(conversion))
    return running.run_converted(call, replace(conversion, splits=True), rehearse)


def _without_scores(model: Any, conversion: Conversion) -> contextlib.AbstractContextManager[bool]:
    """Change the model's attention layers for a call that will not be split."""
    if not is_layer_of("keras", model):
        return contextlib.nullcontext(False)
    from loopgrad.keras._attention import without_scores

    return without_scores(model, conversion.jit_compile)


def _eager_call(conversion: Conversion, model: Any, call: Callable[[], Any]) -> Any:
    if is_layer_of("keras", model):
        from loopgrad.keras import _eager_loops

        with _without_scores(model, conversion) as has_attention:
            return _eager_loops.run(model, call, conversion, has_attention)
    if tf_tapes.tape_is_active() and (conversion.strict or conversion.memory_limit):
        conversion.warn("An eager call of a tf_keras model saves nothing. Make the step a tf.function.")
    return call()


def _may_be_differentiated(conversion: Conversion, model: Any) -> bool:
    """Judge a call in a graph. With no tape in sight, only a user who counts on the saving gets it."""
    # There Keras only finds out shapes.
    if getattr(tf.compat.v1.get_default_graph(), "name", "").endswith(("scratch_graph", "build_graph")):
        return False
    if call_sites.expects_gradient():
        return True
    stock = sys.modules["keras" if is_layer_of("keras", model) else "tf_keras"].Model
    steps = map(inspect.unwrap, (stock.predict_step, stock.test_step, stock.export))
    is_inference = tf_settings.is_exporting() or any(map(tf_settings.frame_of, steps))
    return not is_inference and (conversion.strict or conversion.memory_limit is not None)
