"""Plain TensorFlow and Keras code, as it is and under `convert` with default options.

python -m benchmarks.unchanged [--small] [NAME ...]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.contests import Contender, Prepared
from benchmarks.frameworks import SOFTENING
from benchmarks.gradients import Call, gradient_of, normal

# Steps and the side of the grid, by whether it is small.
_SEISMIC_SIZES = {False: (1500, 192), True: (12, 16)}


def traced(lib: Any, loss: Callable[..., tf.Tensor]) -> Any:
    return loopgrad.convert(loss) if lib is loopgrad else tf.function(loss)


def keras_lstm(lib: Any, small: bool) -> Call:
    """With a padding mask. The batch size and the length are unknown while tracing."""
    batch, length, units = (2, 12, 3) if small else (32, 1000, 128)
    present = np.arange(length) < np.random.default_rng(0).integers(length // 2, length + 1, (batch, 1))
    keras.utils.set_random_seed(0)
    layer = keras.layers.LSTM(units)
    layer.build([None, None, 16])
    if lib is loopgrad:
        loopgrad.keras.convert(layer)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 16]), tf.TensorSpec([None, None], tf.bool)])
    def gradient(x: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(layer(x, mask=mask)))
        return tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(loss, layer.trainable_weights)], 0)

    return partial(gradient, normal(batch, length, 16), tf.constant(present))


def seismic(lib: Any, small: bool) -> Call:
    """Five-point leapfrog with a damping border, a source, a line of receivers and an assertion."""
    steps, side = _SEISMIC_SIZES[small]
    edge = np.minimum(np.arange(side), np.arange(side)[::-1]) / (side / 10)
    damping = tf.constant(1 - 0.05 * np.maximum(1 - np.minimum.outer(edge, edge), 0) ** 2, tf.float32)
    receivers = tf.constant([[side // 8, column] for column in range(4, side - 4, 2)])
    phase = np.square((np.arange(steps) - steps / 25) / (steps / 75))
    wavelet = tf.constant((1 - 2 * phase) * np.exp(-phase), tf.float32)

    def loss(velocity: tf.Tensor) -> tf.Tensor:
        u = previous = tf.zeros_like(velocity)
        traces = tf.TensorArray(tf.float32, steps)
        for t in tf.range(steps):
            laplacian = tf.roll(u, 1, 0) + tf.roll(u, -1, 0) + tf.roll(u, 1, 1) + tf.roll(u, -1, 1) - 4 * u
            new = damping * (2 * u - previous + velocity**2 * laplacian)
            u, previous = tf.tensor_scatter_nd_add(new, [[side // 8, side // 2]], [wavelet[t]]), u
            tf.debugging.assert_less(tf.reduce_max(tf.abs(u)), 1e6, "The field has blown up.")
            traces = traces.write(t, tf.gather_nd(u, receivers))
        return tf.reduce_sum(tf.square(traces.stack()))

    return gradient_of(traced(lib, loss), 0.4 + 0.01 * normal(side, side))


def in_deepwave(small: bool) -> Prepared:
    """The same grid, stencil and steps, in C. The border is a perfectly matched layer, which costs more."""
    import deepwave
    import torch

    steps, side = _SEISMIC_SIZES[small]
    border = side // 10
    inner, row = side - 2 * border, side // 8 - border
    # A little slower, so that Deepwave does not split the steps.
    speeds = 0.37 + 0.01 * np.random.default_rng(0).standard_normal((inner, inner), np.float32)
    velocity, frequency = torch.tensor(speeds, requires_grad=True), 75 / (np.pi * steps)
    options = {
        "source_amplitudes": deepwave.wavelets.ricker(frequency, steps, 1.0, steps / 25)[None, None],
        "source_locations": torch.tensor([[[row, inner // 2]]]),
        "receiver_locations": torch.tensor([[[row, column] for column in range(0, inner, 2)]]),
        "accuracy": 2,
        "pml_width": border,
        "pml_freq": frequency,
    }

    def gradient() -> Any:
        traces = deepwave.scalar(velocity, 1.0, 1.0, **options)[-1]
        return torch.autograd.grad(traces.square().sum(), velocity)

    return Prepared(gradient)


def summed(lib: Any, small: bool) -> Call:
    """A pairwise energy, added up over chunks of 128 rows."""
    count = 256 if small else 6144

    def loss(points: tf.Tensor) -> tf.Tensor:
        def body(i: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            rows = tf.gather(points, i * 128 + tf.range(128))
            r2 = tf.reduce_sum(tf.square(rows[:, None] - points), -1) + SOFTENING
            return i + 1, total + tf.reduce_sum(tf.exp(-r2) * tf.math.rsqrt(r2))

        return tf.while_loop(lambda i, _: i < count // 128, body, (0, 0.0))[1]

    return gradient_of(traced(lib, loss), normal(count, 3))


def mapped(lib: Any, small: bool) -> Call:
    """Each view renders Gaussian blobs. The rows of the argument are the centres, and then the views."""
    views, blobs, side = (3, 4, 5) if small else (100, 256, 48)
    line = np.linspace(-2, 2, side, dtype=np.float32)
    pixels = tf.constant(np.stack(np.meshgrid(line, line), -1).reshape(-1, 2))

    def loss(rows: tf.Tensor) -> tf.Tensor:
        centres = rows[:blobs]

        def render(view: tf.Tensor) -> tf.Tensor:
            projected = tf.matmul(centres, view, transpose_b=True)
            distances = tf.reduce_sum(tf.square(pixels[:, None] - projected), -1)
            return tf.reduce_sum(tf.exp(-4 * distances), -1)

        return tf.reduce_sum(tf.square(tf.map_fn(render, tf.reshape(rows[blobs:], [views, 2, 3]))))

    return gradient_of(traced(lib, loss), normal(blobs + 2 * views, 3))


CONTESTS = {case.__name__: contests.pair(case) for case in (keras_lstm, summed, mapped)}
CONTESTS["seismic"] = contests.pair(seismic, peers={"Deepwave": Contender(in_deepwave, "deepwave", False)})

if __name__ == "__main__":
    contests.main(CONTESTS, "unchanged", __doc__)
