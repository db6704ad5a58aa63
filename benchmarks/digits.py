"""Kernel logistic regression on scikit-learn's digits, densely and through `reduce_loop`.

Both learn the dual weights and one bandwidth for each pixel, from the same start, in float64. The digits
were written by 13 people for E. Alpaydin and C. Kaynak, and come from the UCI repository.

    python -m benchmarks.digits
"""

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

import loopgrad

Total = Callable[[Callable[..., tf.Tensor], tuple[tf.Tensor, tf.Tensor]], tf.Tensor]

MEANS: dict[str, Total] = {
    "dense": lambda body, data: tf.reduce_mean(body(data)),
    "reduce_loop": lambda body, data: loopgrad.reduce_loop(body, data, reduction="mean", chunk_size=16),
}


def fit(mean: Total, examples: int = 1000, updates: int = 40) -> dict[str, float]:
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    pixels, labels = tf.constant(pixels[order] / 16), tf.constant(labels[order])
    centres = pixels[:examples]
    weights, log_scales = tf.Variable(np.zeros([examples, 10])), tf.Variable(np.full([64], -2.0))

    def logits(rows: tf.Tensor) -> tf.Tensor:
        # A Laplacian kernel: no matrix product gives it, so the dense form holds every pair's differences.
        distances = tf.reduce_sum(tf.abs(rows[:, None] - centres) * tf.exp(log_scales), -1)
        return tf.exp(-distances) @ weights

    def losses(batch: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(batch[1], logits(batch[0]))

    optimizer = tf.keras.optimizers.Adam(0.05)

    @tf.function
    def update() -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = mean(losses, (centres, labels[:examples]))
        optimizer.apply_gradients(zip(tape.gradient(loss, [weights, log_scales]), [weights, log_scales]))
        return loss

    for _ in range(updates - 1):
        update()
    last = loopgrad.profile(update)
    guesses = np.argmax(loopgrad.map_loop(logits, pixels[examples:], chunk_size=64), 1)
    accuracy = float(np.mean(guesses == labels[examples:]))
    return {"loss": float(last.result), "held-out accuracy": accuracy, "peak MB": last.peak_host_bytes / 1e6}


if __name__ == "__main__":
    for name, mean in MEANS.items():
        print(f"{name:12}", *(f"{figure} {value:.10g}" for figure, value in fit(mean).items()), sep="   ")
