"""Print profile's error on allocations of known size, and how much it slows a function.

python -m benchmarks.profile_accuracy [--small]

Run it again with TF_ENABLE_ONEDNN_OPTS=0 and =1, which give TensorFlow different allocators.
"""

import statistics
import time

import numpy as np
import tensorflow as tf

from benchmarks import contests
from loopgrad._tools.profiling.profile import profile
from loopgrad._tools.tables import Table, format_seconds


def array(count):
    return np.ones(int(count), np.float32).size


def tensor(count):
    return tf.reduce_sum(tf.fill([count], 1.0))


def pieces(count):
    """64 tensors that are alive together, as a loop's stored steps are."""
    stored = tf.TensorArray(tf.float32, 64)
    for i in tf.range(64):
        stored = stored.write(i, tf.fill([count // 64], tf.cast(i, tf.float32)))
    return stored.read(0)[0]


def accuracy(sizes, repeats):
    functions = {
        "NumPy": array,
        "eager": tensor,
        "graph": tf.function(tensor),
        "64 pieces": tf.function(pieces),
    }
    for fn in functions.values():
        fn(tf.constant(64))  # Tracing takes memory of its own, which is not of known size.
    rows = []
    for name, fn in functions.items():
        runs = [(size, i > 0) for size in sizes for i in range(1 + repeats)]
        errors = [
            (later, profile(fn, tf.constant(size // 4)).peak_host_bytes / size - 1) for size, later in runs
        ]
        worst = (max((e for later, e in errors if later == wanted), key=abs) for wanted in (False, True))
        rows.append((name, *(f"{error:+.1%}" for error in worst)))
    return Table(("Allocation", "Worst error of a first call", "Of a later call"), rows, "<>>")


def slowdown(repeats):
    matrix = tf.random.stateless_normal([512, 512], [0, 0]) / 512**0.5

    @tf.function
    def products():
        x = matrix
        for _ in tf.range(100):
            x = tf.tanh(x @ matrix)
        return x

    def small_ops():
        x = matrix[0]
        for _ in range(10_000):
            x = tf.sin(x)

    functions = {
        "matrix products in a graph": products,
        "small eager ops": small_ops,
        "pure Python": lambda: sum(i * i for i in range(5_000_000)),
        "filling 256 MB once": lambda: tensor(64_000_000),
    }
    rows = []
    for name, fn in functions.items():
        plain, profiled = [], []
        for _ in range(repeats):  # Interleaved, so that a drift in the machine's speed affects both.
            fn()
            started = time.perf_counter()
            fn()
            plain.append(time.perf_counter() - started)
            profiled.append(profile(fn).seconds)
        alone, watched = statistics.median(plain), statistics.median(profiled)
        rows.append((name, format_seconds(alone), format_seconds(watched), f"{watched / alone - 1:+.1%}"))
    return Table(("Function", "Alone", "Profiled", "Slowdown"), rows, "<>>>")


if __name__ == "__main__":
    options = contests.parser("profile_accuracy", __doc__).parse_args()
    sizes = [megabytes * 10**6 for megabytes in ([32] if options.small else [32, 128, 512, 2000])]
    with tf.device("CPU:0"):
        tables = {"profile_errors": accuracy(sizes, 2), "profile_slowdown": slowdown(5)}
    contests.show(tables, "profile_accuracy", options)
