"""Which inputs a gradient can reach, read from the graph that `tf.gradients` walks.

The forward program cannot tell. A custom gradient may give a cotangent to an input that the result depends on
only through an integer or a truth value, or not at all.
"""

from collections.abc import Iterable, Mapping, Sequence

import tensorflow as tf

from loopgrad._base.tensors import is_differentiable
from loopgrad._ir.program import Gradient
from loopgrad._tracing import reader


def sources(inputs: Mapping[str, tf.Tensor], outputs: Iterable[tf.Tensor]) -> dict[str, frozenset[str]]:
    """For each tensor on the way to `outputs`, by name, the inputs to which its cotangent may go."""
    found: dict[str, frozenset[str]] = {}
    for slot, tensor in inputs.items():
        if _carries_gradient(tensor):
            found[tensor.name] = found.get(tensor.name, frozenset()) | {slot}
    for op in reader.ancestors([output.op for output in outputs], set()):
        if op.type == "StopGradient" and reader.gradient_of(op) is Gradient.BUILT_IN:
            continue
        if slots := frozenset[str]().union(*(found.get(tensor.name, ()) for tensor in op.inputs)):
            for tensor in filter(_carries_gradient, op.outputs):
                found[tensor.name] = slots.union(found.get(tensor.name, ()))
    return found


def between(inputs: Sequence[tf.Tensor], outputs: Sequence[tf.Tensor]) -> set[str]:
    """The names of the tensors that vary with `inputs`, on the way to `outputs`."""
    return set(sources({tensor.name: tensor for tensor in inputs}, outputs))


def _carries_gradient(tensor: tf.Tensor) -> bool:
    return is_differentiable(tensor.dtype) or tensor.dtype == tf.resource
