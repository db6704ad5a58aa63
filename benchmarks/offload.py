"""A 3-D wave with large checkpoints: in memory, offloaded, and in memory within the same limit.

python -m benchmarks.offload [--small] [--large] [--directory DIRECTORY]
"""

import tempfile
import time
from typing import Any

import psutil
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.gradients import gradient_of, normal
from loopgrad._tools.tables import Table


def wave(side: int, steps: int, **options: Any) -> Any:
    def loss(inputs: tf.Tensor) -> tf.Tensor:
        speed, field = tf.square(0.3 + 0.01 * inputs), 0.1 * tf.sin(inputs)

        def step(carry: Any, _: tf.Tensor) -> Any:
            u, previous = carry
            laplacian = sum(tf.roll(u, shift, axis) for shift in (1, -1) for axis in range(3)) - 6 * u
            return (2 * u - previous + speed * laplacian, u), None

        return tf.reduce_sum(tf.square(loopgrad.scan(step, (field, field), steps, **options)[0][0]))

    return gradient_of(loss, normal(side, side, side))


def measure(directory: str, small: bool = False, large: bool = False) -> Table:
    """Each runs once, so its time and its peak include compiling.

    The offloaded loop is limited to a part of the default's memory, and the last to the peak of that one.
    """
    side, steps = (16, 900) if small else (176, 4096) if large else (128, 1024)
    rows, expected, limit = [], None, None
    for name in "default", "offloaded", "in memory":
        options = {"memory_limit": limit, "offload": directory if name == "offloaded" else None}
        call = wave(side, steps, **options)
        (loop,) = loopgrad.explain(call).loops
        before, start = psutil.Process().io_counters().read_bytes, time.perf_counter()
        profile = loopgrad.profile(call)
        seconds, read = time.perf_counter() - start, psutil.Process().io_counters().read_bytes - before
        limit = (
            profile.peak_host_bytes
            if limit
            else (loop.predicted_bytes or 0) // (2 if small else 8 if large else 4)
        )
        limit = max(limit, loop.predicted_bytes or 0) if name == "offloaded" else limit
        expected = profile.result if expected is None else expected
        error = float(tf.norm(profile.result - expected) / tf.norm(expected))
        sizes = loop.predicted_bytes, profile.peak_host_bytes, loop.offloaded_bytes, read
        megabytes = (f"{(size or 0) / 1e6:,.0f}" for size in sizes)
        rows.append((name, f"{seconds:.1f}", *megabytes, f"{loop.body_runs:,}", f"{error:.0e}"))
    sizes = "Predicted MB", "Peak MB", "Offloaded MB", "Read from disk, MB"
    return Table(("Plan", "Seconds", *sizes, "Backward body runs", "Error"), rows, "<>>>>>>>")


if __name__ == "__main__":
    parser = contests.parser("offload", __doc__)
    parser.add_argument(
        "--large", action="store_true", help="a larger grid and more steps, for 16 GB of files"
    )
    parser.add_argument("--directory", default=tempfile.gettempdir())
    options = parser.parse_args()
    contests.show({"offload": measure(options.directory, options.small, options.large)}, "offload", options)
