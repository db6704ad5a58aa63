"""Memory against time, one panel a workload."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.contenders import CONTENDERS, DEFAULT, Contender
from benchmarks.records import RESOLUTION_BYTES, Record
from benchmarks.tables import Results

# A colour a library, from Okabe and Ito's palette for colour-blind readers.
_COLOURS = {
    "loopgrad": "#D55E00",
    "tensorflow": "#555555",
    "jax": "#0072B2",
    "equinox": "#009E73",
    "torch": "#CC79A7",
}
_MARKERS = "osD^vP"


def _library(contender: Contender) -> str:
    return contender.method if contender.method in _COLOURS else contender.framework


def _panel(axes: Axes, workload: str, records: dict[str, Record]) -> None:
    for name, record in records.items():
        contender = CONTENDERS[name]
        kin = [other for other in CONTENDERS.values() if _library(other) == _library(contender)]
        style = {"marker": _MARKERS[kin.index(contender)], "s": 50, "zorder": 2}
        if name == DEFAULT:
            style = {"marker": "*", "s": 280, "zorder": 3}
        megabytes = max(record.working_bytes, RESOLUTION_BYTES) / 1e6
        colour = _COLOURS[_library(contender)]
        axes.scatter(
            record.seconds, megabytes, c=colour, edgecolors="white", lw=0.6, label=contender.label, **style
        )
    axes.set(title=workload, xscale="log", yscale="log", xlabel="Seconds a call", ylabel="Working memory, MB")
    axes.margins(0.1)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e6e6e6", zorder=0)
    axes.spines[["top", "right"]].set_visible(False)


def plot(results: Results, workloads: Sequence[str], path: Path) -> None:
    rows = math.ceil(len(workloads) / 2)
    figure = Figure(figsize=(10.5, 1.2 + 2.9 * rows), layout="constrained")
    figure.suptitle("Memory against time: lower left is better")
    handles = {}
    for number, workload in enumerate(workloads, 1):
        axes = figure.add_subplot(rows, 2, number)
        _panel(axes, workload, results.of(workload))
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels())}
    labels = [contender.label for contender in CONTENDERS.values() if contender.label in handles]
    figure.legend([handles[label] for label in labels], labels, loc="outside right center", frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
