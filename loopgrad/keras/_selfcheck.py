"""The cases of `python -m loopgrad check` that need Keras."""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from loopgrad.keras._attention import MultiHeadAttention
from loopgrad.keras._convert import convert
from loopgrad.keras._cross_entropy import LinearCrossEntropy
from loopgrad.keras._recompute import Recompute
from loopgrad.keras._rnn import RNN


def _applied(plain: Callable[[], Any], changed: Callable[[], Any], arguments: int, ours: bool) -> Any:
    keras.utils.set_random_seed(0)
    layer = (changed if ours else plain)()
    layer(*[tf.zeros([64, 32, 64])] * arguments)
    return lambda x, w: layer(*[x @ w] * arguments)


def _loss(ours: bool) -> Any:
    labels, initializer = tf.reshape(tf.range(2048), [64, 32]), keras.initializers.GlorotUniform(0)
    head = (LinearCrossEntropy if ours else keras.layers.Dense)(2048, kernel_initializer=initializer)
    head.build([64, 32, 64])
    if ours:
        return lambda x, w: head(x @ w, labels)
    return lambda x, w: keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, head(x @ w))


def _lstm() -> Any:
    return keras.layers.RNN(keras.layers.LSTMCell(64))


def _dense() -> Any:
    return keras.layers.Dense(256, "gelu")


CASES: dict[str, Callable[[bool], Any]] = {
    "keras.RNN": functools.partial(_applied, _lstm, lambda: RNN(keras.layers.LSTMCell(64)), 1),
    "keras.convert": functools.partial(_applied, _lstm, lambda: convert(_lstm()), 1),
    "keras.Recompute": functools.partial(_applied, _dense, lambda: Recompute(_dense()), 1),
    "keras.MultiHeadAttention": functools.partial(
        _applied, lambda: keras.layers.MultiHeadAttention(4, 16), lambda: MultiHeadAttention(4, 16), 2
    ),
    "keras.LinearCrossEntropy": _loss,
}
