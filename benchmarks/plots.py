"""Memory against time, one panel a workload."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks import contest_tables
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
# Those that a plot shows, each with its label. The tables have all the others.
_SHOWN = {
    "while": "tf.while_loop",
    "while-xla": "with XLA",
    "jax-checkpoint": "jax.checkpoint",
    "equinox-64": "Equinox",
    "torch": "PyTorch",
    DEFAULT: "loopgrad",
}


def _library(contender: Contender) -> str:
    return contender.method if contender.method in _COLOURS else contender.framework


def _panel(axes: Axes, workload: str, records: dict[str, Record]) -> None:
    for name in _SHOWN.keys() & records.keys():
        point = records[name].seconds, max(records[name].working_bytes, RESOLUTION_BYTES) / 1e6
        colour, is_ours = _COLOURS[_library(CONTENDERS[name])], name == DEFAULT
        axes.scatter(*point, c=colour, marker="*" if is_ours else "o", s=260 if is_ours else 45, zorder=2)
        height = 10 if name in ("while", DEFAULT) else -16
        axes.annotate(
            _SHOWN[name], point, (0, height), textcoords="offset points", ha="center", c=colour, size=9
        )
    axes.set(title=workload, xscale="log", yscale="log", xlabel="Seconds a call", ylabel="Working memory, MB")
    axes.margins(0.2)
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(color="#e6e6e6", zorder=0)
    axes.spines[["top", "right"]].set_visible(False)


def plot(results: Results, workloads: Sequence[str], path: Path) -> None:
    rows = math.ceil(len(workloads) / 2)
    figure = Figure(figsize=(9, 0.6 + 2.9 * rows), layout="constrained")
    figure.suptitle("Memory against time: lower left is better")
    for number, workload in enumerate(workloads, 1):
        _panel(figure.add_subplot(rows, 2, number), workload, results.of(workload))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def plot_limits(saved: contest_tables.Saved, path: Path) -> None:
    """Draw the measured memory of ResNet50's gradient against its time, as the limit falls."""
    plain, *_ = found = list(contest_tables.contenders(saved, "resnet").values())
    points = [(each.working_bytes / 1e6, each.seconds / plain.seconds) for each in found]
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(title="ResNet50 under each memory_limit")
    axes.plot(*zip(*points), "o-")
    for each, point in zip(found, points):
        label = f"{each.note} MB" if each.note else "as it is"
        axes.annotate(label, point, (0, 8), textcoords="offset points", ha="center")
    axes.set(xlabel="Measured working memory, MB", ylabel="Time, relative to the plain gradient")
    axes.set(xlim=(0, 1.1 * points[0][0]), ylim=(0, 1.2 * max(ratio for _, ratio in points)))
    figure.savefig(path, dpi=110)
