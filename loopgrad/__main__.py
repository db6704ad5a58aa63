"""With no command, a demo: the forces in a cloud of points, by `tf.while_loop` and by `reduce_loop`."""

import argparse
import sys
from collections.abc import Callable

import tensorflow as tf

import loopgrad
from loopgrad._tools.selfcheck import cases
from loopgrad._tools.selfcheck.run import check

_CHUNK = 128


def _rows_energy(rows: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    r2 = tf.reduce_sum(tf.square(rows[:, None] - points), -1) + 0.01
    return tf.reduce_sum(tf.exp(-r2) * tf.math.rsqrt(r2), -1)


def _plain(points: tf.Tensor) -> tf.Tensor:
    def step(start: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return start + _CHUNK, total + tf.reduce_sum(_rows_energy(points[start : start + _CHUNK], points))

    return tf.while_loop(lambda start, _: start < points.shape[0], step, (0, 0.0), parallel_iterations=1)[1]


def _recomputed(points: tf.Tensor) -> tf.Tensor:
    return loopgrad.reduce_loop(lambda rows: _rows_energy(rows, points), points, chunk_size=_CHUNK)


def _gradient(energy: Callable[[tf.Tensor], tf.Tensor]) -> Callable[[tf.Tensor], tf.Tensor]:
    @tf.function(autograph=False)
    def gradient(points: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(points)
            total = energy(points)
        return tape.gradient(total, points)

    return gradient


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loopgrad", description=__doc__)
    parser.add_argument("--points", type=int, default=8192, help="the plain loop takes 20 bytes a pair")
    purpose = "compare each function with plain TensorFlow, on each device"
    parser.add_argument("command", nargs="?", choices=["check"], help=purpose)
    arguments = parser.parse_args()
    if arguments.points < 1:
        parser.error("--points must be positive")
    if arguments.command is None:
        _demonstrate(arguments.points)
        return
    from loopgrad.keras import _selfcheck  # The demo needs no Keras.

    if not check(cases.CASES | _selfcheck.CASES, loopgrad.__version__):
        sys.exit(1)


def _demonstrate(count: int) -> None:
    points = tf.random.stateless_normal([count, 3], seed=[0, 0])
    functions = {"tf.while_loop": _gradient(_plain), "loopgrad.reduce_loop": _gradient(_recomputed)}
    print(f"The gradient of a pairwise energy of {count:,} points\n")
    print(loopgrad.compare(functions, points))
    plain, recomputed = (function(points) for function in functions.values())
    difference, largest = (float(tf.reduce_max(tf.abs(part))) for part in (plain - recomputed, plain))
    print(f"\nLargest gradient difference: {difference:.2g} (the largest entry is {largest:.3g})")


if __name__ == "__main__":
    main()
