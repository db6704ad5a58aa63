"""Tells tracing what Keras's layers leave in Python objects when they are called in a body."""

import os

import tensorflow as tf

from loopgrad._base import source
from loopgrad._tracing import attachments, escapes


def register() -> None:
    source.library_folders += [os.path.join("keras", "src"), "tf_keras"]
    escapes.opaque_modules.append("keras.src.backend")
    escapes.handlers.append(_handle)
    attachments.attribute_names += ["_keras_mask", "_keras_logits"]
    attachments.list_names.append("_losses")
    # In a graph, Keras's cross-entropies take the logits from these ops, and so need not clip.
    attachments.sought_ops |= {
        "Softmax": lambda logits: tf.raw_ops.Softmax(logits=logits),
        "Sigmoid": lambda logits: tf.raw_ops.Sigmoid(x=logits),
    }


def _handle(escape: escapes.Escape) -> bool:
    """Dead tensors are removed in any case. Keras would trip over them when the user has fixed the cause."""
    if escape.name == "_losses" and escape.is_in_result():
        # A layer's loss that the body has made part of its result is counted there.
        escape.holder[:] = [loss for loss in escape.holder if loss is not escape.tensor]
        return True
    if escape.name == "_losses":
        escape.holder.clear()
        raise escape.refusal(
            "a layer's add_loss", "Return the loss from the body, and add it after the loop."
        )
    if escape.name == "_call_result":  # A metric of tf_keras remembers its last value, and never reads it.
        setattr(escape.holder, escape.name, None)
        return True
    if escape.name.endswith("dropout_mask"):
        for name in ("_dropout_mask", "_recurrent_dropout_mask"):
            if hasattr(escape.holder, name):
                setattr(escape.holder, name, None)
        raise escape.refusal(
            way_out="Use loopgrad.keras.RNN, or make the cell's masks before the loop with get_dropout_mask."
        )
    return False
