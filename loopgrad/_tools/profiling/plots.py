"""Draw memory timelines. matplotlib is imported only when something is drawn."""

from collections.abc import Mapping
from typing import Any, Protocol

from loopgrad._base.errors import LoopgradError
from loopgrad._base.units import format_bytes


class Measured(Protocol):
    @property
    def timeline(self) -> list[tuple[float, int]]: ...

    @property
    def peak_host_bytes(self) -> int: ...


class MissingExtraError(LoopgradError, ImportError):
    """An optional dependency is not installed."""


def new_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise MissingExtraError("plot() needs matplotlib. Run: pip install matplotlib") from error
    return pyplot.subplots(figsize=(7, 3.8), layout="constrained")[1]


def draw_timelines(profiles: Mapping[str, Measured], ax: Any = None) -> Any:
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
