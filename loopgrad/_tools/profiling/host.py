"""Measure the process's resident memory over a stretch of time."""

import sys
import threading
import time
from pathlib import Path

import psutil

EXACT = "resident memory, the operating system's high-water mark"
SAMPLED = "resident memory, sampled every 2 ms (may miss shorter spikes)"

_MOST_POINTS = 2000


def _reset_mark() -> bool:
    """Lower the high-water mark to the present level. Only Linux can, and not in every sandbox."""
    if sys.platform != "linux":
        return False
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return False
    return True


def _read_mark() -> int:
    """The most resident memory that the process has had, in bytes; 0 if the system does not say."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    elif sys.platform == "linux":
        # Not getrusage, whose figure includes that of the process which started this one.
        lines = Path("/proc/self/status").read_bytes().splitlines()
        return next((int(line.split()[1]) * 1024 for line in lines if line.startswith(b"VmHWM:")), 0)
    else:
        import resource

        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


class HostMeter:
    """A context manager that measures resident memory, relative to the level on entry.

    Attributes:
      peak: The highest level, in bytes. Set on exit.
      method: How `peak` was found. Set on exit.
      timeline: (seconds, bytes) samples.
    """

    def __init__(self) -> None:
        self.peak = 0
        self.method = SAMPLED
        self.timeline: list[tuple[float, int]] = [(0.0, 0)]
        self._process = psutil.Process()
        self._done = threading.Event()
        self._sampler = threading.Thread(target=self._watch, name="loopgrad-profile", daemon=True)
        self._stride = 1  # Samples to a point of the timeline.
        self._count = 0

    def __enter__(self) -> "HostMeter":
        self._was_reset = _reset_mark()
        self._mark = _read_mark()
        self._level = self._process.memory_info().rss
        self._started = time.perf_counter()
        self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        self._sampler.join()
        self.timeline.append(self._sample())
        self.peak = max(level for _, level in self.timeline)
        mark = _read_mark()
        # A mark that could not be reset speaks of this stretch only if it has moved.
        if mark > self._mark or (self._was_reset and mark):
            self.peak, self.method = max(self.peak, mark - self._level), EXACT

    def _sample(self) -> tuple[float, int]:
        return time.perf_counter() - self._started, self._process.memory_info().rss - self._level

    def _watch(self) -> None:
        # Each sample takes the interpreter lock from the function, so be sparing where only the
        # timeline depends on them.
        while not self._done.wait(0.01 if self._was_reset else 0.002):
            self._record(self._sample())

    def _record(self, point: tuple[float, int]) -> None:
        """Add a sample. A long run keeps the highest of each few, so that the timeline stays small."""
        points = self.timeline
        if self._count % self._stride:
            points[-1] = max(points[-1], point, key=lambda p: p[1])
        elif len(points) <= _MOST_POINTS:
            points.append(point)
        else:
            points[1:] = [max(pair, key=lambda p: p[1]) for pair in zip(points[1::2], points[2::2])] + [point]
            self._stride *= 2
            self._count = 0
        self._count += 1
