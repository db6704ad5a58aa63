"""Deep networks and Python loops, as they are and under `convert`, beside other ways to recompute.

python -m benchmarks.deep [--small] [NAME ...]
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.contests import Prepared

# Wraps a function of tensors that is one block, or a run of steps.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
# The loss, its arguments, and the variables. Without variables, the gradient is that of the arguments.
Problem = tuple[Callable[..., tf.Tensor], list[tf.Tensor], list[Any]]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _runs(steps: int) -> list[range]:
    """Part the steps into runs of the length that suits a checkpoint by hand."""
    length = round(steps**0.5)
    return [range(start, min(start + length, steps)) for start in range(0, steps, length)]


def resnet(wrap: Wrap | None, batch: int, side: int) -> Problem:
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(include_top=False, weights=None, input_shape=(side, side, 3))
    ends = [model.input, *(x.output for x in model.layers if x.name.endswith(("pool1_pool", "_out")))]
    blocks = [keras.Model(*pair) for pair in itertools.pairwise(ends)] if wrap else [model]

    def loss(x: tf.Tensor) -> tf.Tensor:
        for block in blocks:
            x = (wrap or (lambda call: call))(lambda x, block=block: block(x, training=True))(x)
        return tf.reduce_mean(x**2)

    return loss, [tf.constant(_normal(batch, side, side, 3))], model.trainable_variables


def _wave_steps(xp: Any, steps: range, velocity: Any, previous: Any, u: Any) -> tuple[Any, Any, Any]:
    rows = []
    for t in steps:
        laplacian = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u
        previous, u = u, 2 * u - previous + velocity * laplacian + 1e-4 * float(np.sin(0.1 * t))
        rows.append(u[4])
    return previous, u, xp.stack(rows)


def _wave(xp: Any, wrap: Wrap | None, steps: int, velocity: Any, u: Any) -> Any:
    previous, squared, loss = u, velocity**2, 0.0
    for run in _runs(steps) if wrap else [range(steps)]:
        previous, u, rows = (wrap or (lambda call: call))(lambda *x, run=run: _wave_steps(xp, run, *x))(
            squared, previous, u
        )
        loss += (xp.reduce_sum if xp is tf else xp.sum)(rows**2)
    return loss


def _wave_inputs(side: int) -> list[np.ndarray]:
    return [0.4 + 0.01 * _normal(side, side), _normal(side, side)[::-1].copy()]


def python_wave(wrap: Wrap | None, steps: int, side: int) -> Problem:
    velocity, u = map(tf.constant, _wave_inputs(side))
    return lambda velocity: _wave(tf, wrap, steps, velocity, u), [velocity], []


def _decoder_steps(xp: Any, steps: range, h: Any, keys: Any, query: Any, score: Any, cell: Any) -> Any:
    total, softmax, loss = *((tf.reduce_sum, tf.nn.softmax) if xp is tf else (xp.sum, xp.softmax)), 0.0
    for _ in steps:
        weights = softmax(total(xp.tanh(keys + (h @ query)[:, None]) * score, -1), -1)
        h = xp.tanh(xp.concat([h, total(weights[..., None] * keys, 1)], -1) @ cell)
        loss += total(h**2)
    return h, loss


def _decoder(xp: Any, wrap: Wrap | None, steps: int, keys: Any, *weights: Any) -> Any:
    h, loss = xp.zeros_like(keys[:, 0]), 0.0
    for run in _runs(steps) if wrap else [range(steps)]:
        h, part = (wrap or (lambda call: call))(lambda *x, run=run: _decoder_steps(xp, run, *x))(
            h, keys, *weights
        )
        loss += part
    return loss


def _decoder_inputs(length: int, width: int) -> list[np.ndarray]:
    weights = _normal(width, width), _normal(width), _normal(2 * width, width) / 2
    return [_normal(16, length, width), *(each / np.float32(width**0.5) for each in weights)]


def python_decoder(wrap: Wrap | None, steps: int, length: int, width: int) -> Problem:
    return partial(_decoder, tf, wrap, steps), list(map(tf.constant, _decoder_inputs(length, width))), []


PROBLEMS = {problem.__name__: problem for problem in (resnet, python_wave, python_decoder)}


def in_tensorflow(
    name: str, decorate: Callable[..., Any], wrap: Wrap | None = None, xla: bool = False, **sizes: int
) -> Prepared:
    """The tape is in a `tf.function`, around the call of the loss."""
    function, inputs, variables = PROBLEMS[name](wrap, **sizes)
    loss = decorate(lambda *inputs: function(*inputs))

    @tf.function(autograph=False, jit_compile=xla)
    def gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(() if variables else inputs)
            value = loss(*inputs)
        return [value, *tape.gradient(value, variables or inputs)]

    return Prepared(partial(gradients, *inputs))
