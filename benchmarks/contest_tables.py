"""The tables of the contests, from their figures. The first contender of each is its baseline."""

from collections.abc import Iterator, Mapping
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks.records import RESOLUTION_BYTES
from benchmarks.tables import megabytes, number, times
from loopgrad._tools.tables import Table

# The fields of `Figures`, by contest and contender.
Saved = Mapping[str, Mapping[str, Mapping[str, Any]]]


class Figures(NamedTuple):
    first_seconds: float
    seconds: float
    first_bytes: int
    working_bytes: int
    # Relative to the baseline's results, if it solves the same problem.
    error: float | None
    note: str


def gains(plain: Figures, found: Figures) -> tuple[float, float]:
    """Give how many times less memory a contender takes, and how many times faster it is."""
    saving = max(plain.working_bytes, RESOLUTION_BYTES) / max(found.working_bytes, RESOLUTION_BYTES)
    return saving, plain.seconds / found.seconds


def contenders(saved: Saved, name: str) -> dict[str, Figures]:
    return {label: Figures(**fields) for label, fields in saved[name].items()}


def whole(saved: Saved) -> Table:
    """Give each contender a row."""

    def rows(name: str) -> Iterator[tuple[str, ...]]:
        plain, *_ = (found := contenders(saved, name)).values()
        for label, each in found.items():
            is_compared = each is not plain and each.error is not None
            ratios = (*map(times, gains(plain, each)), f"{each.error:.0e}") if is_compared else ("",) * 3
            own = number(each.seconds), megabytes(each.working_bytes), f"{each.first_seconds:.1f}"
            yield name * (each is plain), label + f" ({each.note})" * bool(each.note), *own, *ratios

    columns = "Workload", "Contender", "Seconds", "MB", "First call, s", "Less memory", "Speed", "Error"
    return Table(columns, [row for name in saved for row in rows(name)], "<<>>>>>>")


def pairs(saved: Saved, with_first_bytes: bool = False) -> Table:
    """Give each contest of two contenders a row."""

    def first(each: Figures) -> str:
        return f"{each.first_seconds:.1f}" + f" / {megabytes(each.first_bytes)}" * with_first_bytes

    rows, ratios = [], []
    for name in saved:
        both = list(contenders(saved, name).values())
        ratios.append(gains(*both))
        calls = (f"{number(each.seconds)} / {megabytes(each.working_bytes)}" for each in both)
        rows.append((name, *calls, *map(times, ratios[-1]), ", ".join(map(first, both))))
    rows.append(("Geometric mean", "", "", *(times(geometric_mean(each)) for each in zip(*ratios)), ""))
    columns = "Workload", "Plain, s / MB", "With loopgrad, s / MB", "Less memory", "Speed"
    return Table((*columns, f"First calls, s{' / MB' * with_first_bytes}"), rows, "<>>>>>")


def limits(saved: Saved) -> Table:
    """Give each limit a row. A contender's note is the limit that it was given."""
    (plain, *limited) = contenders(saved, "resnet").values()
    rows = [(each.note, megabytes(each.working_bytes), times(gains(plain, each)[1])) for each in limited]
    return Table(("`memory_limit`, MB", "Measured, MB", "Speed"), rows, ">>>")
