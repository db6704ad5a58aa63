"""Writes a softmax or a cross-entropy as a maximum and a sum, which can be taken in slices of the classes."""

from collections.abc import Callable

import tensorflow as tf

from loopgrad._base.tensors import Values, at_least_single
from loopgrad._convert.traced_ops import TracedOps
from loopgrad._ir.program import Gradient


def in_steps(traced: TracedOps, large: set[str]) -> Values:
    """Give a replacement for each result of such an op whose logits are among the `large` values."""
    replaced: Values = {}
    for node in traced.program.nodes:
        is_plain = node.type in _WRITERS and node.gradient is Gradient.BUILT_IN and node.inputs[0] in large
        # TensorFlow's own mixed derivatives by the logits and the labels are not those of the formula.
        if is_plain and traced.varying.isdisjoint(node.inputs[1:]):
            logits, *labels = (replaced.get(name, traced.tensors[name]) for name in node.inputs)
            wide = tf.cast(logits, at_least_single(logits.dtype))
            shifted = wide - tf.stop_gradient(tf.reduce_max(wide, -1, keepdims=True))
            exponentials = tf.exp(shifted)
            total = tf.reduce_sum(exponentials, -1, keepdims=True)
            results = _WRITERS[node.type](shifted, tf.math.log(total), exponentials / total, *labels)
            for name, result in zip(node.outputs, results):
                replaced[name] = tf.cast(result, logits.dtype)
                replaced[name].set_shape(traced.tensors[name].shape)
    return replaced


def _sparse(shifted: tf.Tensor, log: tf.Tensor, softmax: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    classes = tf.range(tf.shape(shifted, labels.dtype)[1])
    # The gather raises for a label that is out of range, as the op does.
    is_label, zero = tf.equal(tf.gather(classes, labels)[:, None], classes), tf.zeros([], shifted.dtype)
    picked = tf.reduce_sum(tf.where(is_label, shifted, zero), 1)
    return [log[:, 0] - picked, softmax - tf.cast(is_label, shifted.dtype)]


def _dense(shifted: tf.Tensor, log: tf.Tensor, softmax: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """The op's gradient is the softmax less the labels, even where those do not add up to 1."""
    labels = tf.cast(labels, shifted.dtype)
    loss, missing = tf.reduce_sum(labels * (log - shifted), 1), 1 - tf.reduce_sum(labels, 1)
    return [loss + missing * (log - tf.stop_gradient(log))[:, 0], softmax - labels]


_WRITERS: dict[str, Callable[..., list[tf.Tensor]]] = {
    "LogSoftmax": lambda shifted, log, _: [shifted - log],
    "Softmax": lambda _, __, softmax: [softmax],
    "SoftmaxCrossEntropyWithLogits": _dense,
    "SparseSoftmaxCrossEntropyWithLogits": _sparse,
}
