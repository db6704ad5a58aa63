"""Compare loopgrad's Keras RNN and chunked cross-entropy with what they replace, in memory and time.

Each contender runs in a fresh process. Keras and the dense loss run with and without XLA.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import numpy as np

# One step, and a function from its last result to the arrays that the contenders must agree on.
Prepared = tuple[Callable[[], Any], Callable[[Any], list[np.ndarray]]]


def lstm(ours: bool, xla: bool, steps: int, batch: int, features: int, units: int) -> Prepared:
    import keras
    import tensorflow as tf

    import loopgrad

    keras.utils.set_random_seed(0)
    rnn = (loopgrad.keras.RNN if ours else keras.layers.RNN)(keras.layers.LSTMCell(units))
    model = keras.Sequential([keras.Input((steps, features), batch_size=batch), rnn, keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.05), "mse", jit_compile=xla)
    rng = np.random.default_rng(0)
    x = tf.constant(rng.standard_normal((batch, steps, features), np.float32))
    y = tf.constant(rng.standard_normal((batch, 1), np.float32))
    # The step that `fit` runs, without the input pipeline, whose buffers are no part of the comparison.
    step = tf.function(model.train_step, jit_compile=xla)
    return lambda: float(step((x, y))["loss"]), lambda _: model.get_weights()


def cross_entropy(
    ours: bool, xla: bool, tokens: int, width: int, vocabulary: int, **options: Any
) -> Prepared:
    import keras
    import tensorflow as tf

    import loopgrad

    rng = np.random.default_rng(0)
    hidden = tf.constant(rng.standard_normal((tokens, width), np.float32))
    kernel = tf.Variable(rng.standard_normal((width, vocabulary), np.float32) / width**0.5)
    labels = tf.constant(rng.integers(0, vocabulary, tokens))
    dense = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function(jit_compile=xla)
    def step(hidden: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(hidden)
            if ours:
                loss = loopgrad.losses.linear_cross_entropy(hidden, kernel, labels, **options)
            else:
                loss = dense(labels, hidden @ kernel)
        return [loss, *tape.gradient(loss, [hidden, kernel])]

    def call() -> list[tf.Tensor]:
        results = step(hidden, labels)
        float(results[0])  # Waits for the device.
        return results

    return call, lambda results: [result.numpy() for result in results]


@dataclass(frozen=True)
class Workload:
    prepare: Callable[..., Prepared]
    baseline: str
    compared: str
    full: dict[str, int]
    smoke: dict[str, int]
    # Options for a second entry of loopgrad, which gives time for memory.
    small: dict[str, int] | None = None


WORKLOADS = {
    "lstm": Workload(
        lstm,
        "keras.layers.RNN",
        "weights after the steps",
        {"steps": 2000, "batch": 64, "features": 32, "units": 256},
        {"steps": 20, "batch": 4, "features": 3, "units": 8},
    ),
    "cross_entropy": Workload(
        cross_entropy,
        "dense",
        "loss and gradients",
        {"tokens": 8192, "width": 256, "vocabulary": 65536},
        {"tokens": 64, "width": 8, "vocabulary": 100},
        {"chunk_size": 48},
    ),
}


@dataclass(frozen=True)
class Measurement:
    peak_bytes: int
    # The peak less the step's results.
    working_bytes: int
    seconds: float
    arrays: list[np.ndarray]

    @property
    def figures(self) -> tuple[float, ...]:
        return self.peak_bytes, self.working_bytes, self.seconds


def measure(name: str, ours: bool, xla: bool, sizes: dict[str, int], repeats: int) -> Measurement:
    import tensorflow as tf

    import loopgrad

    call, arrays = WORKLOADS[name].prepare(ours, xla, **sizes)
    call()  # Traces and compiles.
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    # Memory has a call of its own, because watching it slows the call.
    profile = loopgrad.profile(call)
    peak = sum(profile.peak_device_bytes.values()) or profile.peak_host_bytes
    results = sum(np.asarray(leaf).nbytes for leaf in tf.nest.flatten(profile.result))
    return Measurement(peak, peak - results, statistics.median(seconds), arrays(profile.result))


def in_fresh_process(*args: Any) -> Measurement | None:
    """`measure(*args)`, or None if the process dies."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(measure, *args).result()
        except BrokenProcessPool:
            return None


def report(name: str, smoke: bool, repeats: int) -> bool:
    """Print one workload's table, and return whether every contender finished."""
    workload = WORKLOADS[name]
    sizes = workload.smoke if smoke else workload.full
    print(f"\n{name}: " + ", ".join(f"{size} {value:,}" for size, value in sizes.items()))
    print(f"Ratios are to loopgrad. The difference is the largest in the {workload.compared}.")
    titles = "peak MB", "working MB", "seconds", "peak", "working", "time", "difference"
    print(f"{'':24}" + "".join(title.rjust(12) for title in titles), flush=True)
    contenders = {
        "loopgrad": (True, False, sizes),
        workload.baseline: (False, False, sizes),
        f"{workload.baseline}, XLA": (False, True, sizes),
    }
    for option, value in (workload.small or {}).items():
        contenders[f"loopgrad, {option}={value}"] = (True, False, sizes | {option: value})
    found: dict[str, Measurement | None] = {}
    for label, arguments in contenders.items():
        result = found[label] = in_fresh_process(name, *arguments, repeats)
        cells = ["died, perhaps out of memory"]
        if result:
            cells = [*(f"{count / 1e6:.1f}" for count in result.figures[:2]), f"{result.seconds:.3f}"]
        if result and (reference := found["loopgrad"]) and result is not reference:
            difference = np.max([np.abs(a - b).max() for a, b in zip(result.arrays, reference.arrays)])
            cells += [f"{a / b:.2f}x" if b > 0 else "" for a, b in zip(result.figures, reference.figures)]
            cells += [f"{difference:.1e}"]
        print(f"{label:24}" + "".join(cell.rjust(12) for cell in cells), flush=True)
    return all(found.values())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, help="run only this one")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, of which the median counts")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, whose figures mean nothing")
    options = parser.parse_args(argv)
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Too coarse for the differences to mean anything.
    names = [options.workload] if options.workload else WORKLOADS
    finished = [report(name, options.smoke, options.repeats) for name in names]
    return 0 if all(finished) else 1


if __name__ == "__main__":
    sys.exit(main())
