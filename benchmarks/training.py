"""loopgrad's Keras RNN and chunked cross-entropy, beside what they replace.

python -m benchmarks.training [--small] [NAME ...]
"""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.contests import Contender, Contest, Prepared


def lstm(ours: bool, xla: bool, steps: int, batch: int, features: int, units: int) -> Prepared:
    keras.utils.set_random_seed(0)
    rnn = (loopgrad.keras.RNN if ours else keras.layers.RNN)(keras.layers.LSTMCell(units))
    model = keras.Sequential([keras.Input((steps, features), batch_size=batch), rnn, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=xla)
    rng = np.random.default_rng(0)
    x = tf.constant(rng.standard_normal((batch, steps, features), np.float32))
    y = tf.constant(rng.standard_normal((batch, 1), np.float32))
    # The step that `fit` runs, without the input pipeline, whose buffers are no part of the comparison.
    step = tf.function(model.train_step, jit_compile=xla)
    return Prepared(lambda: float(step((x, y))["loss"]), lambda _: model.get_weights())


def cross_entropy(
    ours: bool, xla: bool, tokens: int, width: int, vocabulary: int, **options: Any
) -> Prepared:
    rng = np.random.default_rng(0)
    hidden = tf.constant(rng.standard_normal((tokens, width), np.float32))
    kernel = tf.Variable(rng.standard_normal((width, vocabulary), np.float32) / width**0.5)
    labels = tf.constant(rng.integers(0, vocabulary, tokens))
    dense = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function(jit_compile=xla)
    def step(hidden: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            if ours:
                loss = loopgrad.losses.linear_cross_entropy(hidden, kernel, labels, **options)
            else:
                loss = dense(labels, hidden @ kernel)
        return [loss, *tape.gradient(loss, [hidden, kernel])]

    def call() -> list[tf.Tensor]:
        results = step(hidden, labels)
        float(results[0])  # Waits for the device.
        return results

    return Prepared(call)


CONTESTS = {
    "lstm": Contest(
        {
            "keras.layers.RNN": Contender(partial(lstm, False, False)),
            "keras.layers.RNN, XLA": Contender(partial(lstm, False, True)),
            "loopgrad.keras.RNN": Contender(partial(lstm, True, False)),
        },
        {"steps": 2000, "batch": 64, "features": 32, "units": 256},
        {"steps": 20, "batch": 4, "features": 3, "units": 8},
    ),
    "cross_entropy": Contest(
        {
            "The dense loss": Contender(partial(cross_entropy, False, False)),
            "The dense loss, XLA": Contender(partial(cross_entropy, False, True)),
            "linear_cross_entropy": Contender(partial(cross_entropy, True, False)),
            "With chunk_size=48": Contender(partial(cross_entropy, True, False, chunk_size=48)),
        },
        {"tokens": 8192, "width": 256, "vocabulary": 65536},
        {"tokens": 64, "width": 8, "vocabulary": 100},
    ),
}

if __name__ == "__main__":
    contests.main(CONTESTS, "training", __doc__)
