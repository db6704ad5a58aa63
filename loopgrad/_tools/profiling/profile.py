"""Measures the time and the peak memory of one call, and draws its memory over time."""

import gc
import os
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._base.arguments import require_function
from loopgrad._base.errors import LoopgradError, UnsupportedError
from loopgrad._base.units import format_bytes
from loopgrad._tools.profiling import allocators, devices
from loopgrad._tools.profiling.host import HostMeter
from loopgrad._tools.tables import Report, Table, format_seconds

FORMAT_VERSION = 1

_POOL_METHOD = "TensorFlow's CPU pool statistics (whole blocks, so may be high)"
_KEPT_PAGES = "; memory that malloc kept from earlier calls is not counted"

_running = threading.Lock()
# The CPU pool's peak since its idle pages were last released, which outlives a reset of its statistics.
_unreleased_peak = 0


@dataclass(frozen=True, repr=False, eq=False)
class Profile(Report):
    """What `profile` measured. All sizes are bytes above the level at the start of the call.

    Attributes:
      result: What the function returned.
      seconds: Wall time, including the wait for the devices.
      peak_host_bytes: The peak of the process's resident memory.
      peak_device_bytes: The peak on each device, such as "GPU:0". Empty without an accelerator.
      timeline: (seconds, bytes) samples of host memory. A short spike can fall between two.
      methods: How each figure was measured, for "host" and for each device.
    """

    result: Any
    seconds: float
    peak_host_bytes: int
    peak_device_bytes: dict[str, int]
    timeline: list[tuple[float, int]]
    methods: dict[str, str]

    def to_dict(self) -> dict[str, Any]:
        """Everything but `result`, as JSON types."""
        return {
            "format_version": FORMAT_VERSION,
            "seconds": self.seconds,
            "peak_host_bytes": self.peak_host_bytes,
            "peak_device_bytes": dict(self.peak_device_bytes),
            "timeline": [list(point) for point in self.timeline],
            "methods": dict(self.methods),
        }

    def plot(self, ax: Any = None) -> Any:
        """Draw the timeline on the matplotlib axes `ax`, or on new ones, and return the axes."""
        return draw_timelines({"host": self}, ax)

    def _tables(self) -> list[Table]:
        peaks = {"host": self.peak_host_bytes, **self.peak_device_bytes}
        rows = [("time", format_seconds(self.seconds), "wall clock")]
        rows += [(f"{place} peak", format_bytes(peak), self.methods[place]) for place, peak in peaks.items()]
        notes = [] if self.peak_device_bytes else ["No device reports its memory."]
        if "malloc" in os.environ.get("LD_PRELOAD", ""):
            notes.append("The preloaded allocator keeps pages from earlier calls, which are not counted.")
        return [Table(("measure", "value", "method"), rows, align="<>", notes=notes)]


def profile(fn: Callable[..., Any], *args: Any) -> Profile:
    """Call `fn(*args)` once, and measure its time and peak memory.

    The first call of a `tf.function` includes tracing and compiling; `compare` leaves those out.
    Memory is that of the whole process, so other threads' allocations count. The high-water marks
    of TensorFlow's allocators, and on Linux that of the process, are reset.

    Examples:
      >>> loopgrad.profile(lambda: tf.reduce_sum(tf.ones([25_000_000]))).peak_host_bytes > 90e6
      True
    """
    require_function("fn", fn)
    refuse_tracing("profile")
    if not _running.acquire(blocking=False):
        raise UnsupportedError(
            "profile() is already running, and a process has only one high-water mark. "
            "Profile one function at a time, and do not call profile() or compare() from `fn`."
        )
    try:
        return _measure(fn, args)
    finally:
        _running.release()


def _release_pool() -> bool:
    """Whether TensorFlow now keeps no idle pages for CPU tensors."""
    global _unreleased_peak
    _unreleased_peak = max(_unreleased_peak, devices.peak("CPU:0") or 0)
    if _unreleased_peak and allocators.release_pool(_unreleased_peak):
        _unreleased_peak = 0
    return not _unreleased_peak


def _measure(fn: Callable[..., Any], args: tuple[Any, ...]) -> Profile:
    reported = devices.reported()
    devices.wait()
    gc.collect()  # Garbage that died during the call would offset what the call allocates.
    pool_released = _release_pool()
    malloc_released = allocators.release_malloc()
    meter = devices.DeviceMeter([*reported, "CPU:0"])
    with HostMeter() as host:
        started = time.perf_counter()
        result = fn(*args)
        devices.wait()
        seconds = time.perf_counter() - started
    peaks = meter.peaks()

    peak, method = host.peak, host.method if malloc_released else host.method + _KEPT_PAGES
    # The pool's blocks are less than twice the size asked for. A larger gap than that means that
    # the call found pages which were resident already.
    pooled = peaks.get("CPU:0", 0)
    if pooled > (2 * peak + 2**20 if pool_released else peak):
        peak, method = pooled, _POOL_METHOD
    peaks = {device: peaks[device] for device in reported if device in peaks}
    methods = {"host": method, **dict.fromkeys(peaks, devices.METHOD)}
    return Profile(result, seconds, peak, peaks, host.timeline, methods)


def refuse_tracing(name: str) -> None:
    if tf.inside_function():
        raise UnsupportedError(
            f"{name}() was called inside a tf.function, where it would measure only tracing. "
            "Call it outside, and pass it the tf.function."
        )


class MissingExtraError(LoopgradError, ImportError):
    """An optional dependency is not installed."""


def new_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise MissingExtraError("plot() needs matplotlib. Run: pip install matplotlib") from error
    return pyplot.subplots(figsize=(7, 3.8), layout="constrained")[1]


def draw_timelines(profiles: Mapping[str, Profile], ax: Any = None) -> Any:
    """Draw each timeline, with a dashed line at its peak, which may fall between two samples."""
    ax = new_axes() if ax is None else ax
    for name, profile in profiles.items():
        seconds, levels = zip(*profile.timeline)
        label = f"{name}: peak {format_bytes(profile.peak_host_bytes)}"
        (line,) = ax.plot(seconds, [level / 1e6 for level in levels], label=label)
        ax.axhline(profile.peak_host_bytes / 1e6, color=line.get_color(), linestyle="--", linewidth=0.8)
    ax.set(xlabel="time (s)", ylabel="host memory above the start (MB)")
    ax.set_xlim(left=0)
    ax.legend()
    return ax
