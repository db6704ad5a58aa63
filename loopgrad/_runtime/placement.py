"""Keeps off a GPU what cannot run there."""

import contextlib
from typing import Any

import tensorflow as tf

from loopgrad._ir.step import Step
from loopgrad._planning.target import Target

HOST = "/device:CPU:0"


def scope_for(step: Step) -> contextlib.AbstractContextManager[Any]:
    """A log is a list of strings, which TensorFlow cannot copy to a GPU."""
    return tf.device(HOST) if step.logs and Target.current().on_gpu else contextlib.nullcontext()
