"""Measure several functions side by side."""

import reprlib
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from loopgrad._base.arguments import checked_count, require_function
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.units import format_bytes
from loopgrad._tools.profiling import devices
from loopgrad._tools.profiling.profile import FORMAT_VERSION, Profile, draw_timelines, profile, refuse_tracing
from loopgrad._tools.tables import Report, Table, format_seconds


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Report):
    """What `compare` measured. `comparison[name]` is that function's `Profile`.

    Attributes:
      profiles: Each function's `Profile`, in the order given. Its `seconds` is the median timed call.
    """

    profiles: dict[str, Profile]

    def __getitem__(self, name: str) -> Profile:
        return self.profiles[name]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the results, as JSON types."""
        profiles = {name: entry.to_dict() for name, entry in self.profiles.items()}
        return {"format_version": FORMAT_VERSION, "profiles": profiles}

    def plot(self, ax: Any = None) -> Any:
        """Draw the timelines on the matplotlib axes `ax`, or on new ones, and return the axes."""
        return draw_timelines(self.profiles, ax)

    def _tables(self) -> list[Table]:
        first_name, first = next(iter(self.profiles.items()))
        places = list(first.peak_device_bytes)
        rows = []
        users: dict[tuple[str, str], list[str]] = {}
        for name, entry in self.profiles.items():
            row = [name, format_seconds(entry.seconds), _ratio(entry.seconds, first.seconds)]
            row += [format_bytes(entry.peak_host_bytes), _ratio(entry.peak_host_bytes, first.peak_host_bytes)]
            rows.append(row + [format_bytes(entry.peak_device_bytes.get(place)) for place in places])
            for place, method in entry.methods.items():
                users.setdefault((place, method), []).append(name)
        notes = [f"Ratios are to {first_name!r}."]
        for (place, method), names in users.items():
            whose = "" if len(names) == len(rows) else f" of {', '.join(map(repr, names))}"
            notes.append(f"{place} peak{whose}: {method}.")
        columns = ["function", "time", "ratio", "host peak", "ratio", *(f"{place} peak" for place in places)]
        return [Table(columns, rows, align="<".ljust(len(columns), ">"), notes=notes)]


def _ratio(value: float, reference: float) -> str:
    if reference <= 0:
        return "-"
    return f"{value / reference:.3g}x" if value < 100 * reference else f"{value / reference:.0f}x"


def compare(fns: Mapping[str, Callable[..., Any]], *args: Any, repeats: int = 3) -> Comparison:
    """Measure the time and peak memory of each function, with tracing and compiling left out.

    Each is called with `args`: once to warm up, once under `profile` for its memory, and `repeats`
    times with nothing watching for its time.

    Args:
      fns: The functions, by name. The table gives ratios to the first.
      *args: Arguments for every function.
      repeats: How many calls to time. With 0, the time is that of the profiled call.
    """
    if not isinstance(fns, Mapping):
        raise LoopgradTypeError(
            f'`fns` must map names to functions, got {reprlib.repr(fns)}. Write compare({{"name": fn, ...}}).'
        )
    if not fns:
        raise LoopgradValueError('`fns` is empty. Write compare({"name": fn, ...}).')
    for name, fn in fns.items():
        if not isinstance(name, str):
            raise LoopgradTypeError(f"The names in `fns` must be strings, got {name!r}. Use str({name!r}).")
        require_function(f"fns[{name!r}]", fn)
    repeats = checked_count("repeats", repeats, least=0)
    refuse_tracing("compare")
    profiles = {}
    for name, fn in fns.items():
        fn(*args)
        # `profile` collects garbage and releases idle pages first, so nothing is inherited from the
        # warm-up or from the function before. Getting them back costs time, hence the separate timing.
        entry = profile(fn, *args)
        times = [_time(fn, args) for _ in range(repeats)]
        profiles[name] = replace(entry, seconds=statistics.median(times or [entry.seconds]))
    return Comparison(profiles)


def _time(fn: Callable[..., Any], args: tuple[Any, ...]) -> float:
    started = time.perf_counter()
    fn(*args)
    devices.wait()
    return time.perf_counter() - started
