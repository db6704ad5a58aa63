"""Plain TensorFlow code that has no loop, as it is and under `convert` with default options, in the same run.

python -m benchmarks.dense [--small] [NAME ...]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import pairs
from benchmarks.frameworks import SOFTENING
from benchmarks.pairs import Call, Case


def inputs_of(name: str, small: bool, longer: float = 1) -> list[np.ndarray]:
    """Make a workload's arguments. All that are floats get a gradient."""
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    if name == "dense_energy":
        return [normal(int(longer * (50 if small else 5000)), 3)]
    if name == "dense_attention":
        return [normal(int(longer * (32 if small else 3072)), 4, 64) for _ in range(3)]
    tokens, classes = (int(longer * size) for size in ((8, 100) if small else (512, 32768)))
    return [
        normal(8, tokens, 64),
        normal(64, classes) / 8,
        random.integers(0, classes, (8, tokens), np.int32),
    ]


def dense_energy(p: tf.Tensor) -> tf.Tensor:
    r2 = tf.reduce_sum((p[:, None] - p) ** 2, -1) + SOFTENING
    return tf.reduce_sum(tf.exp(-r2) * tf.math.rsqrt(r2))


def dense_attention(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    positions = tf.range(tf.shape(q)[0])
    scores = tf.einsum("qhd,khd->hqk", q, k) / 8
    weights = tf.nn.softmax(tf.where(positions[:, None] >= positions, scores, -1e9))
    return tf.reduce_sum(tf.einsum("hqk,khd->qhd", weights, v) ** 2)


def dense_head(features: tf.Tensor, kernel: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, features @ kernel))


def case(loss: Callable[..., tf.Tensor], lib: Any, small: bool, longer: float = 1) -> Call:
    """The tape is in a `tf.function`, around the call of the loss."""
    traced = loopgrad.convert(loss) if lib is loopgrad else tf.function(loss)

    @tf.function(autograph=False)
    def gradient(*inputs: tf.Tensor) -> list[tf.Tensor]:
        sources = [tensor for tensor in inputs if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = traced(*inputs)
        return [value, *tape.gradient(value, sources)]

    return partial(gradient, *map(tf.constant, inputs_of(loss.__name__, small, longer)))


LOSSES = dense_energy, dense_attention, dense_head
CASES: dict[str, Case] = {loss.__name__: partial(case, loss) for loss in LOSSES}

if __name__ == "__main__":
    small = pairs.main(CASES, "dense", __doc__)
