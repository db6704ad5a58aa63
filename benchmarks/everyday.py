"""Loops as people write them, each with one everyday trait, against `tf.while_loop`.

python -m benchmarks.everyday [--small] [NAME ...]
"""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.frameworks import CUBIC, SOFTENING
from benchmarks.gradients import Call, gradient_of, normal


def wave(trait: str, lib: Any, small: bool) -> Call:
    steps, side = (12, 8) if small else (1024, 256)

    def loss(inputs: tf.Tensor) -> tf.Tensor:
        speed, field = tf.square(0.3 + 0.01 * inputs), 0.1 * tf.sin(inputs)
        if trait == "unknown shape":
            speed, field = (tf.compat.v1.placeholder_with_default(t, [None, None]) for t in (speed, field))

        def body(i: tf.Tensor, u: tf.Tensor, previous: tf.Tensor, *rows: tf.TensorArray) -> Any:
            if trait == "assertion":
                tf.debugging.assert_less(tf.reduce_max(tf.abs(u)), 1e6, "The field has blown up.")
            if trait == "print":
                tf.cond(i % 256 == 255, lambda: tf.print(i, output_stream="file:///dev/null"), tf.no_op)
            if trait == "conv2d":
                taps = tf.reshape([0.0, 1, 0, 1, -4, 1, 0, 1, 0], [3, 3, 1, 1])
                laplacian = tf.nn.conv2d(u[None, ..., None], taps, 1, "SAME")[0, ..., 0]
            else:
                laplacian = (
                    tf.roll(u, 1, 0) + tf.roll(u, -1, 0) + tf.roll(u, 1, 1) + tf.roll(u, -1, 1) - 4 * u
                )
            new = 2 * u - previous + speed * laplacian - CUBIC * u * u * u
            return i + 1, new, u, *(array.write(i, u[0]) for array in rows)

        rows = [tf.TensorArray(tf.float32, steps)] if trait == "array" else []
        _, u, _, *rows = lib.while_loop(lambda i, *_: i < steps, body, (0, field, field, *rows))
        return tf.add_n([tf.reduce_sum(tf.square(y)) for y in (u, *(array.stack() for array in rows))])

    return gradient_of(loss, normal(side, side))


def energy(lib: Any, small: bool) -> Call:
    def loss(points: tf.Tensor) -> tf.Tensor:
        def of_rows(rows: tf.Tensor) -> tf.Tensor:
            r2 = tf.reduce_sum(tf.square(rows[:, None] - points), -1) + SOFTENING
            return tf.reduce_sum(tf.exp(-r2) * tf.math.rsqrt(r2), -1)

        if lib is loopgrad:
            return loopgrad.reduce_loop(of_rows, points, chunk_size=128)

        def body(i: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return i + 128, total + tf.reduce_sum(of_rows(points[i : i + 128]))

        return tf.while_loop(lambda i, _: i < tf.shape(points)[0], body, (0, 0.0), parallel_iterations=1)[1]

    return gradient_of(loss, normal(200 if small else 8192, 3), known=False)


def paths(lib: Any, small: bool) -> Call:
    """A normal draw at each step. They are stateless, so that both loops have one gradient."""
    steps, count = (12, 8) if small else (512, 32768)

    def loss(volatility: tf.Tensor) -> tf.Tensor:
        def body(i: tf.Tensor, price: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return i + 1, price * (1 + 0.01 * volatility * tf.random.stateless_normal([count], [i, 0]))

        return tf.reduce_mean(
            tf.square(lib.while_loop(lambda i, _: i < steps, body, (0, tf.ones([count])))[1])
        )

    return gradient_of(loss, 1 + 0.1 * normal(count))


def kalman(lib: Any, small: bool) -> Call:
    """A Kalman filter's log-likelihood, with a Cholesky factorisation at each step."""
    steps, size = (12, 2) if small else (2048, 8)
    observations, eye = normal(steps, size, 1), tf.eye(size)

    def loss(noise: tf.Tensor) -> tf.Tensor:
        transition = 0.8 * eye + 0.05 * noise

        def body(i: tf.Tensor, mean: tf.Tensor, covariance: tf.Tensor, total: tf.Tensor) -> Any:
            mean = transition @ mean
            covariance = tf.matmul(transition @ covariance, transition, transpose_b=True) + eye
            factor, surprise = tf.linalg.cholesky(covariance + eye), observations[i] - mean
            gain = tf.transpose(tf.linalg.cholesky_solve(factor, covariance))
            cost = tf.reduce_sum(tf.square(tf.linalg.triangular_solve(factor, surprise))) / 2
            cost += tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))
            return i + 1, mean + gain @ surprise, covariance - gain @ covariance, total + cost

        return lib.while_loop(lambda i, *_: i < steps, body, (0, tf.zeros([size, 1]), eye, 0.0))[3]

    return gradient_of(loss, normal(size, size))


def padded_fit(lib: Any, small: bool) -> Call:
    """An epoch over batches that are padded to many different lengths, and masked."""
    batches, batch, longest, units = (3, 2, 12, 3) if small else (24, 32, 400, 128)
    rng, data = np.random.default_rng(0), []
    for length in rng.choice(np.arange(longest // 4, longest), batches, replace=False):
        present = np.arange(length) < rng.integers(length // 2, length + 1, (batch, 1))
        x = rng.normal(size=(batch, length, 16)) * present[..., None]
        data.append((x.astype(np.float32), x[:, 0, :1].astype(np.float32)))
    signature = tf.TensorSpec([None, None, 16]), tf.TensorSpec([None, 1])
    dataset = tf.data.Dataset.from_generator(lambda: data, output_signature=signature).cache()
    dataset = dataset.apply(tf.data.experimental.assert_cardinality(batches))
    keras.utils.set_random_seed(0)
    rnn = (loopgrad.keras if lib is loopgrad else keras.layers).RNN(keras.layers.LSTMCell(units))
    model = keras.Sequential([keras.Input([None, 16]), keras.layers.Masking(), rnn, keras.layers.Dense(1)])
    model.compile("sgd", "mse")

    def epoch() -> tf.Tensor:
        model.fit(dataset, shuffle=False, verbose=0)
        return tf.identity(model.weights[0])

    return epoch


_TRAITS = "clean", "assertion", "print", "array", "unknown shape", "conv2d"
_CASES = {f"wave, {trait}": partial(wave, trait) for trait in _TRAITS}
_CASES |= {"energy, unknown count": energy, "paths": paths, "kalman": kalman, "padded fit": padded_fit}
CONTESTS = {name: contests.pair(case, "loopgrad") for name, case in _CASES.items()}

if __name__ == "__main__":
    contests.main(CONTESTS, "everyday", __doc__)
