"""What an eager call costs, whether memory stays level over many, and what `recompute` saves.

python -m benchmarks.calls
"""

import time
from collections.abc import Callable
from typing import Any

import psutil
import tensorflow as tf

import loopgrad
from loopgrad._runtime.kernel import kernels


def _gradient(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def gradient(x: tf.Tensor, *rest: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(function(x, *rest))
        return tape.gradient(loss, x)

    return gradient


def _best_seconds(function: Callable[..., Any], *args: Any) -> float:
    def once() -> float:
        start = time.perf_counter()
        function(*args)
        return time.perf_counter() - start

    return min(once() for _ in range(8))


def eager_overhead() -> None:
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

    for function, shape in ((energy, [2048, 3]), (lstm, [256, 16, 8])):
        x, gradient = tf.random.normal(shape), _gradient(function)
        eager, graph = (_best_seconds(version, x) for version in (gradient, tf.function(gradient)))
        print(
            f"{function.__name__}: an eager call adds {(eager - graph) * 1e3:.0f} ms to {graph * 1e3:.0f} ms"
        )


def soak(calls: int = 1000) -> None:
    """Each call has a fresh lambda over a fresh 4 MB tensor and a new Python number."""

    def loss(x: tf.Tensor, scale: float) -> tf.Tensor:
        return loopgrad.reduce_loop(lambda i: tf.reduce_sum(tf.sin(x[i] * scale)), 1000, jit_compile=True)

    for call in range(1, calls + 1):
        _gradient(loss)(tf.random.normal([1000, 1000]), 1 + call / calls)
        if call == 10 or call % (calls // 4) == 0:
            resident = psutil.Process().memory_info().rss / 1e6
            print(f"soak: after {call} calls, {resident:.0f} MB resident and {kernels.builds} kernels built")


def recompute_saving() -> None:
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
    modes = {"eager": lambda f: f, "graph": tf.function, "XLA": tf.function(jit_compile=True)}
    for mode, wrap in modes.items():
        peaks = []
        for function in (wrap(chain(block)), wrap(chain(loopgrad.recompute(block)))):
            function(x)
            peaks.append(loopgrad.profile(function, x).peak_host_bytes / 1e6)
        print(
            f"recompute, {mode}: {peaks[0]:.0f} MB plain, {peaks[1]:.0f} MB, {peaks[0] / peaks[1]:.1f} "
            "times less"
        )


if __name__ == "__main__":
    eager_overhead()
    recompute_saving()
    soak()
