"""Finds the sample weights of `fit` and `evaluate`, which Keras gives to no loss that a layer adds."""

import inspect
from typing import Any

import keras
import tensorflow as tf

from loopgrad._base.errors import LoopgradValueError
from loopgrad._base.tensors import at_least_single
from loopgrad._base.tf_private import tf_settings
from loopgrad.keras._stock import runs_stock_methods


def _arguments(*methods: Any) -> dict[str, Any] | None:
    """Find the variables of the first of these methods that is running with weights that no loss takes."""
    frame = next(filter(None, (tf_settings.frame_of(inspect.unwrap(method)) for method in methods)), None)
    if frame is None or frame.f_locals["sample_weight"] is None:
        return None
    model = frame.f_locals["self"]
    has_loss = model.loss or not runs_stock_methods(model, ["compute_loss"], keras.Model)
    return None if has_loss else frame.f_locals


def of_step(hidden: tf.Tensor) -> tf.Tensor | None:
    """Return the weights of the batch that Keras is running, for the tokens of `hidden`."""
    if (arguments := _arguments(keras.Model.train_step, keras.Model.test_step)) is None:
        return None
    if tf.nest.is_nested(arguments["sample_weight"]):
        raise LoopgradValueError(
            "sample_weight is a nest, and a LinearCrossEntropy cannot tell which part is its own. "
            "Pass one array, or make each head's weights an input of the model."
        )
    weights = tf.cast(arguments["sample_weight"], at_least_single(hidden.dtype))
    # As in Keras's losses, a weight for each sequence counts for all its tokens.
    return weights[..., None] if weights.shape.rank == hidden.shape.rank - 2 else weights


def refuse_dropped() -> None:
    """Raise if Keras is about to run a model without the weights that it was given."""
    arguments = _arguments(keras.Model.evaluate, keras.Model.fit)
    if arguments is not None and arguments["y"] is None:
        raise LoopgradValueError(
            "Keras drops sample_weight where there is no y, so LinearCrossEntropy would not get it. Pass the "
            "labels as y too, as in fit([tokens, labels], labels, sample_weight=weights)."
        )
