"""The conditions under which TensorFlow's own kernels raise, which XLA does not test."""

from typing import Any

import tensorflow as tf

from loopgrad._tracing import indexing
from loopgrad._tracing.program import Node


def conditions(node: Node, inputs: list[Any]) -> list[tf.Tensor]:
    """Scalars that are all true unless the kernel would raise. A variable's value stands for its handle."""
    return indexing.in_range(node.type, node.attrs, inputs) if inputs else []
