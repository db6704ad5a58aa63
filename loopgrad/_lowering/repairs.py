"""Ops whose meaning XLA changes, written so that it keeps the meaning."""

from typing import Any

import tensorflow as tf

from loopgrad._tracing.program import Node


def repaired(node: Node, inputs: list[Any]) -> list[tf.Tensor] | None:
    """The op's results, or None to leave it as it is. A variable's value stands for its handle."""
    return None
