"""Times cases that come as a pair, plain and with loopgrad, in one process."""

import argparse
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import tensorflow as tf

import loopgrad
from loopgrad._tools.tables import Table

Call = Callable[[], Any]
# Takes `tf` or `loopgrad`, and whether to be small.
Case = Callable[[Any, bool], Call]


def gradient_of(loss: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, known: bool = True) -> Call:
    spec = tf.TensorSpec(x.shape if known else [None, *x.shape[1:]], x.dtype)

    @tf.function(autograph=False, input_signature=[spec])
    def gradient(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = loss(x)
        return tf.convert_to_tensor(tape.gradient(value, x))

    return partial(gradient, x)


def normal(*shape: int) -> tf.Tensor:
    return tf.random.stateless_normal(shape, [0, len(shape)])


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(cases: Mapping[str, Case], small: bool = False, repeats: int = 5) -> Table:
    """All the calls take turns, so that a busy moment of the machine falls on each alike."""
    calls = {(name, lib): case(lib, small) for name, case in cases.items() for lib in (loopgrad, tf)}
    first = {key: seconds(call) for key, call in calls.items()}
    profiles = {key: loopgrad.profile(call) for key, call in calls.items()}
    rounds = [{key: seconds(call) for key, call in calls.items()} for _ in range(repeats)]
    rows, speed_ups, savings = [], [], []
    for name in cases:
        keys = (name, tf), (name, loopgrad)
        plain, ours = (statistics.median(times[key] for times in rounds) for key in keys)
        expected, found = (profiles[key].result for key in keys)
        peaks = [max(profiles[key].peak_host_bytes, 1) / 1e6 for key in keys]
        speed_ups.append(plain / ours)
        savings.append(peaks[0] / peaks[1])
        error = float(tf.norm(found - expected) / tf.norm(expected))
        figures = f"{plain:.3f}", f"{ours:.3f}", f"{speed_ups[-1]:.2f}x", *(f"{peak:.1f}" for peak in peaks)
        rows.append((name, *figures, ", ".join(f"{first[key]:.1f}" for key in keys), f"{error:.0e}"))
    columns = (
        "Loop",
        "Plain, s",
        "loopgrad, s",
        "Speed-up",
        "Plain, MB",
        "loopgrad, MB",
        "First calls, s",
        "Error",
    )
    speed_up, saving = map(statistics.geometric_mean, (speed_ups, savings))
    return Table(
        columns,
        rows,
        "<>>>>>>>",
        notes=[f"Geometric means: {speed_up:.2f}x the speed, {saving:.0f}x less memory."],
    )


def main(cases: Mapping[str, Case], module: str, description: str) -> bool:
    """Returns whether the cases were small."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("names", nargs="*", help="run only the loops whose names have one of these words")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    chosen = {
        name: case for name, case in cases.items() if not args.names or any(w in name for w in args.names)
    }
    print(measure(chosen, args.small).text())
    return args.small
