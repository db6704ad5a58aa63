"""Print profile's error on allocations of known size, and how much it slows a function.

    python benchmarks/profile_accuracy.py [--sizes 32 128 512 2000] [--repeats 9]

Run it again with TF_ENABLE_ONEDNN_OPTS=0 and =1, which give TensorFlow different allocators.
"""

import argparse
import platform
import statistics
import time

import numpy as np
import tensorflow as tf

from loopgrad._base.units import format_bytes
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
    rows, methods = [], set()
    for size in sizes:
        for name, fn in functions.items():
            found = [profile(fn, tf.constant(size // 4)) for _ in range(1 + repeats)]
            first, *later = [entry.peak_host_bytes / size - 1 for entry in found]
            rows.append((format_bytes(size), name, f"{first:+.1%}", f"{max(later, key=abs):+.1%}"))
            methods.update(entry.methods["host"] for entry in found)
    columns = ("size", "allocation", "first call", "worst later call")
    return Table(columns, rows, "><>>", "Error of peak_host_bytes", [f"Method: {m}" for m in sorted(methods)])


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
    return Table(("function", "alone", "profiled", "slowdown"), rows, "<>>>", f"Median of {repeats} calls")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 128, 512, 2000], help="in MB")
    parser.add_argument("--later", type=int, default=3, help="calls after the first, for each size")
    parser.add_argument("--repeats", type=int, default=9, help="timed calls; 0 skips the timing")
    options = parser.parse_args()
    print(f"TensorFlow {tf.__version__}, {platform.system()} {platform.machine()}\n")
    with tf.device("CPU:0"):
        print(accuracy([size * 10**6 for size in options.sizes], max(1, options.later)).text())
        if options.repeats > 0:
            print("\n" + slowdown(options.repeats).text())


if __name__ == "__main__":
    main()
