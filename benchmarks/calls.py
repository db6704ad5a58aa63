"""What an eager call costs, whether memory stays level over many, and what `recompute` saves.

python -m benchmarks.calls
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import psutil
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.gradients import seconds
from loopgrad._runtime.kernel import kernels
from loopgrad._tools.tables import Table


def _gradient(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def gradient(x: tf.Tensor, *rest: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(function(x, *rest))
        return tape.gradient(loss, x)

    return gradient


def eager_overhead() -> Iterator[tuple[str, str]]:
    def energy(points: tf.Tensor) -> tf.Tensor:
        return loopgrad.reduce_loop(
            lambda rows: tf.reduce_sum(tf.exp(-tf.reduce_sum(tf.square(rows[:, None] - points), -1)), -1),
            points,
            chunk_size=128,
        )

    cell = tf.keras.layers.LSTMCell(64)

    def lstm(inputs: tf.Tensor) -> tf.Tensor:
        return loopgrad.scan(lambda state, x: (cell(x, state)[1], None), cell.get_initial_state(16), inputs)[
            0
        ][0]

    for name, function, shape in ("a pair energy", energy, [2048, 3]), ("an LSTM", lstm, [256, 16, 8]):
        x, gradient = tf.random.normal(shape), _gradient(function)
        versions = (partial(version, x) for version in (gradient, tf.function(gradient)))
        eager, graph = (1e3 * min(seconds(version) for _ in range(8)) for version in versions)
        yield f"An eager call of {name}", f"{eager - graph:.0f} ms more than the {graph:.0f} ms of a graph"


def soak(calls: int) -> Iterator[tuple[str, str]]:
    """Each call has a fresh lambda over a fresh 4 MB tensor and a new Python number."""

    def loss(x: tf.Tensor, scale: float) -> tf.Tensor:
        return loopgrad.reduce_loop(lambda i: tf.reduce_sum(tf.sin(x[i] * scale)), 1000, jit_compile=True)

    levels = []
    for call in range(1, calls + 1):
        _gradient(loss)(tf.random.normal([1000, 1000]), 1 + call / calls)
        levels.append((psutil.Process().memory_info().rss / 1e6, kernels.builds))
    grown, built = (last - tenth for last, tenth in zip(levels[-1], levels[9]))
    yield (
        f"Eager calls 11 to {calls}, each with new tensors",
        f"{grown:+.0f} MB resident, {built} new kernels",
    )


def recompute_saving() -> Iterator[tuple[str, str]]:
    """16 blocks of 8 elementwise ops on a 4 MB tensor."""

    def block(x: tf.Tensor) -> tf.Tensor:
        for op in (tf.sin, tf.tanh, tf.sin, tf.atan, tf.sin, tf.nn.softsign, tf.sin, tf.math.asinh):
            x = op(x)
        return x

    def chain(block: Callable[[tf.Tensor], tf.Tensor]) -> Callable[..., tf.Tensor]:
        def run(x: tf.Tensor) -> tf.Tensor:
            for _ in range(16):
                x = block(x)
            return x

        return _gradient(run)

    x = tf.random.normal([1000, 1000])
    modes = {"eagerly": lambda f: f, "as a graph": tf.function, "under XLA": tf.function(jit_compile=True)}
    for mode, wrap in modes.items():
        peaks = []
        for function in (wrap(chain(block)), wrap(chain(loopgrad.recompute(block)))):
            function(x)
            peaks.append(loopgrad.profile(function, x).peak_host_bytes / 1e6)
        yield f"16 blocks with `recompute`, {mode}", f"{peaks[1]:.0f} MB in place of {peaks[0]:.0f} MB"


if __name__ == "__main__":
    options = contests.parser("calls", __doc__).parse_args()
    rows = [*eager_overhead(), *recompute_saving(), *soak(12 if options.small else 300)]
    contests.show({"calls": Table(("Measurement", "Result"), rows)}, "calls", options)
