"""With no command, a demo: the forces in a cloud of points, by `tf.while_loop` and by `reduce_loop`."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable

import tensorflow as tf

import loopgrad
from loopgrad._base import units
from loopgrad._tools.running import launcher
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
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("check", help="compare each function with plain TensorFlow, on each device")
    purpose = "run a script or a module, with every tf.function that takes a gradient converted"
    usage = "%(prog)s [--memory-limit BYTES] (script.py | -m module) [arguments]"
    run = commands.add_parser(
        "run", help=purpose, description=purpose, usage=usage, prog=f"{parser.prog} run"
    )
    run.add_argument("--memory-limit", metavar="BYTES", help="for each gradient, such as 500MB")
    run.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    run.add_argument("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    arguments = parser.parse_args()
    if arguments.points < 1:
        parser.error("--points must be positive")
    if arguments.command is None:
        _demonstrate(arguments.points)
    elif arguments.command == "run":
        _run(run, arguments)
    else:
        from loopgrad.keras import _selfcheck  # The demo needs no Keras.

        if not check(cases.CASES | _selfcheck.CASES, loopgrad.__version__):
            sys.exit(1)


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> None:
    """Go on in a new interpreter, which has not imported TensorFlow."""
    # argparse would drop a `--` that follows the script.
    program = arguments.script and sys.argv[sys.argv.index(arguments.script[0], sys.argv.index("run") + 1) :]
    if not program or not (arguments.is_module or os.path.exists(program[0])):
        parser.error(f"there is no file {program[0]}" if program else "give a script, or -m and a module")
    try:
        limit = units.parse(int(text) if (text := arguments.memory_limit) and text.isdigit() else text)
    except loopgrad.LoopgradError as error:
        parser.error(str(error))
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) - 1]
    program = [launcher.__file__, str(limit or 0), *["-m"] * arguments.is_module, *program]
    command = [sys.executable, *(options if sys.orig_argv[len(options) + 1] == "-m" else ()), *program]
    if os.name == "nt":  # There `exec` would not wait for the exit status.
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)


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
