"""Measures first calls, each in a fresh process, and how the time of tracing grows with a loop's body.

python -m benchmarks.first_calls [--small] [NAME ...]
"""

import argparse
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import tensorflow as tf

import loopgrad
from benchmarks import libraries, unchanged
from benchmarks.pairs import gradient_of, seconds
from loopgrad._tools.tables import Table

CASES = libraries.CASES | unchanged.CASES
# The carried tensors and the ops of a body.
BODIES = (75, 225), (150, 450), (300, 900), (2, 1250), (2, 2500), (2, 5000)


def first_call(name: str, is_converted: bool, small: bool) -> tuple[float, float]:
    """Give the seconds, and the MB by which the process grows at most."""
    profile = loopgrad.profile(CASES[name](loopgrad if is_converted else tf, small))
    return profile.seconds, profile.peak_host_bytes / 1e6


def tracing_seconds(carries: int, ops: int) -> float:
    def loss(x: tf.Tensor) -> tf.Tensor:
        def body(i: tf.Tensor, *hs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            for _ in range(max(ops // (3 * carries), 1)):
                hs = tuple(tf.sin(h) * x + other for h, other in zip(hs, (*hs[1:], hs[0])))
            return i + 1, *hs

        first = (x * (k + 1) for k in range(carries))
        return tf.add_n(tf.while_loop(lambda i, *_: i < 200, body, (0, *first))[1:])

    gradient: Any = gradient_of(loopgrad.convert(loss), tf.ones([4096]))
    return seconds(gradient.func.get_concrete_function)


def _in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def first_calls(names: list[str], small: bool) -> Table:
    rows, ratios = [], []
    for name in names:
        plain, ours = (_in_fresh_process(first_call, name, each, small) for each in (False, True))
        ratios.append(ours[0] / plain[0])
        times = f"{plain[0]:.1f}", f"{ours[0]:.1f}", f"{ratios[-1]:.1f}x"
        rows.append((name, *times, f"{plain[1]:,.0f}", f"{ours[1]:,.0f}"))
    columns = "Loop", "Plain, s", "loopgrad, s", "Ratio", "Plain, MB", "loopgrad, MB"
    return Table(
        columns, rows, "<>>>>>", notes=[f"Geometric mean: {statistics.geometric_mean(ratios):.1f}x."]
    )


def growth(small: bool) -> Table:
    bodies = [(2, 6)] if small else BODIES
    found = [(*body, _in_fresh_process(tracing_seconds, *body)) for body in bodies]
    rows = [
        (str(carries), str(ops), f"{time:.1f}", f"{1e3 * time / ops:.1f}") for carries, ops, time in found
    ]
    return Table(("Carries", "Ops", "Tracing, s", "For each op, ms"), rows, ">>>>")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_calls", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"measure only some of: growth, {', '.join(CASES)}")
    parser.add_argument("--small", action="store_true")
    args = parser.parse_args()
    if names := [name for name in CASES if name in (args.names or CASES)]:
        print(first_calls(names, args.small).text(), flush=True)
    if not args.names or "growth" in args.names:
        print(growth(args.small).text())


if __name__ == "__main__":
    main()
