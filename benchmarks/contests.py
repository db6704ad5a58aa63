"""Runs several contenders on one problem, each in a fresh process, and compares them with the first."""

import argparse
import dataclasses
import importlib.util
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contest_tables, records
from benchmarks.gradients import Case, seconds
from benchmarks.processes import in_fresh_process
from loopgrad._tools.tables import Table

# A quick call is timed up to so many times as often, until that has taken this long.
_MOST_TIMES, _TIMED_SECONDS = 5, 2


class Prepared(NamedTuple):
    call: Callable[[], Any]
    # From the last call's result to the arrays that the contenders must agree on.
    arrays: Callable[[Any], Sequence[Any]] = tf.nest.flatten
    # What the framework says that a call holds. Resident memory misses pages that its threads have kept.
    least_bytes: int = 0
    note: str = ""


@dataclasses.dataclass(frozen=True)
class Contender:
    # Takes the problem's sizes.
    prepare: Callable[..., Prepared]
    # The package without which it is skipped.
    needs: str = "tensorflow"
    # False if it solves a somewhat different problem, or one of another size.
    is_compared: bool = True


@dataclasses.dataclass(frozen=True)
class Contest:
    contenders: Mapping[str, Contender]
    full: Mapping[str, int]
    small: Mapping[str, int]


def _of_case(case: Case, is_ours: bool, small: int) -> Prepared:
    return Prepared(case(loopgrad if is_ours else tf, bool(small)))


def pair(case: Case, ours: str = "Converted", peers: Mapping[str, Contender] | None = None) -> Contest:
    """Make the contest of a program that is written once for `tf` and for `loopgrad`."""
    labels = {"As it is": False, ours: True}
    contenders = {label: Contender(partial(_of_case, case, is_ours)) for label, is_ours in labels.items()}
    return Contest({**contenders, **(peers or {})}, {"small": False}, {"small": True})


class Measurement(NamedTuple):
    first_seconds: float
    # The most by which the process grows during the first call.
    first_bytes: int
    seconds: float
    # The peak less the results.
    working_bytes: int
    arrays: list[np.ndarray]
    note: str


def measure(prepare: Callable[..., Prepared], sizes: Mapping[str, int], repeats: int) -> Measurement:
    call, arrays, least_bytes, note = prepare(**sizes)
    first = loopgrad.profile(lambda: call() is None)
    later = [seconds(call) for _ in range(repeats)]
    # Memory has a call of its own, because watching it slows a warm call.
    profile = loopgrad.profile(call)
    peak = max(sum(profile.peak_device_bytes.values()) or profile.peak_host_bytes, least_bytes)
    results = sum(np.asarray(leaf).nbytes for leaf in tf.nest.flatten(profile.result))
    found = [np.asarray(array) for array in arrays(profile.result)]
    # Only now, since a call may train, and the contenders are compared after the same number of steps.
    while sum(later) < _TIMED_SECONDS and len(later) < _MOST_TIMES * repeats:
        later.append(seconds(call))
    figures = first.seconds, first.peak_host_bytes, statistics.median(later), max(peak - results, 0)
    return Measurement(*figures, found, note)


def error(found: Measurement, expected: Measurement) -> float:
    """The relative difference in norm, over all the arrays."""
    a, b = (np.concatenate([np.ravel(array) for array in each.arrays]) for each in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def run(contest: Contest, small: bool, repeats: int) -> dict[str, Any]:
    """Give the figures of each contender that is installed, as JSON types."""
    figures, baseline = {}, None
    for label, contender in contest.contenders.items():
        if not importlib.util.find_spec(contender.needs):
            print(f"{label} is skipped, since {contender.needs} is not installed.")
            continue
        found = in_fresh_process(
            measure, contender.prepare, contest.small if small else contest.full, repeats
        )
        baseline = baseline or found
        difference = float(f"{error(found, baseline):.1e}") if contender.is_compared else None
        times = round(found.first_seconds, 2), float(f"{found.seconds:.4g}")
        figures[label] = contest_tables.Figures(
            *times, found.first_bytes, found.working_bytes, difference, found.note
        )._asdict()
    return figures


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """Make the parser for the options that all the benchmarks have."""
    made = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    either = made.add_mutually_exclusive_group()
    either.add_argument("--small", action="store_true", help="tiny sizes, whose figures mean nothing")
    either.add_argument("--save", action="store_true", help="keep the figures for benchmarks.report")
    return made


def main(contests: Mapping[str, Contest], module: str, description: str | None) -> None:
    arguments = parser(module, description)
    arguments.add_argument("names", nargs="*", help=f"run only some of: {', '.join(contests)}")
    arguments.add_argument("--repeats", type=int, default=3, help="timed calls, of which the median counts")
    options = arguments.parse_args()
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Too coarse for the errors to mean anything.
    for name in options.names or contests:
        figures = {name: run(contests[name], options.small, options.repeats)}
        print(f"\n{contest_tables.whole(figures).text()}", flush=True)
        if options.save:
            records.save_figures(module, figures)


def show(tables: Mapping[str, Table], module: str, options: argparse.Namespace) -> None:
    """Print the tables of a benchmark that is no contest, and save them if that was asked for."""
    print("\n\n".join(table.text() for table in tables.values()), flush=True)
    if options.save:
        records.save_figures(module, {name: [x.columns, *x.rows] for name, x in tables.items()})
