"""Runs several contenders on one problem, each in a fresh process, and compares them with the first."""

import argparse
import dataclasses
import importlib.util
import multiprocessing
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks.pairs import seconds
from loopgrad._tools.tables import Table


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


class Measurement(NamedTuple):
    first_seconds: float
    seconds: float
    # The peak less the results.
    working_bytes: int
    arrays: list[np.ndarray]
    note: str


def measure(prepare: Callable[..., Prepared], sizes: Mapping[str, int], repeats: int) -> Measurement:
    call, arrays, least_bytes, note = prepare(**sizes)
    first, *later = (seconds(call) for _ in range(1 + repeats))
    # Memory has a call of its own, because watching it slows the call.
    profile = loopgrad.profile(call)
    peak = max(sum(profile.peak_device_bytes.values()) or profile.peak_host_bytes, least_bytes)
    results = sum(np.asarray(leaf).nbytes for leaf in tf.nest.flatten(profile.result))
    found = [np.asarray(array) for array in arrays(profile.result)]
    return Measurement(first, statistics.median(later), peak - results, found, note)


def in_fresh_process(*args: Any) -> Measurement:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *args).result()


def error(found: Measurement, expected: Measurement) -> float:
    """The relative difference in norm, over all the arrays."""
    a, b = (np.concatenate([np.ravel(array) for array in each.arrays]) for each in (found, expected))
    return float(np.linalg.norm(a - b) / np.linalg.norm(b))


def report(contest: Contest, small: bool, repeats: int) -> Table:
    sizes, rows, baseline = contest.small if small else contest.full, [], None
    notes = [", ".join(f"{name} {size:,}" for name, size in sizes.items())]
    for label, contender in contest.contenders.items():
        if not importlib.util.find_spec(contender.needs):
            notes.append(f"{label}: skipped, since {contender.needs} is not installed.")
            continue
        found = in_fresh_process(contender.prepare, sizes, repeats)
        baseline = baseline or found
        saving = max(baseline.working_bytes, 1e6) / max(found.working_bytes, 1e6)
        row = label, f"{found.seconds:.3f}", f"{found.working_bytes / 1e6:,.1f}", f"{found.first_seconds:.1f}"
        if not contender.is_compared:
            rows.append((*row, "", "", ""))
        else:
            ratios = f"{found.seconds / baseline.seconds:.2f}x", f"{saving:.1f}x"
            rows.append((*row, *ratios, f"{error(found, baseline):.0e}"))
        notes += [f"{label}: {found.note}"] if found.note else []
    columns = "Contender", "Seconds", "Working MB", "First call, s", "Time", "Memory saving", "Error"
    return Table(columns, rows, "<>>>>>>", notes=notes)


def main(contests: Mapping[str, Contest], module: str, description: str | None) -> None:
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{module}", description=description)
    parser.add_argument("names", nargs="*", help=f"run only some of: {', '.join(contests)}")
    parser.add_argument("--repeats", type=int, default=5, help="timed calls, of which the median counts")
    parser.add_argument("--small", action="store_true", help="tiny sizes, whose figures mean nothing")
    options = parser.parse_args()
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # Too coarse for the errors to mean anything.
    for name in options.names or contests:
        print(f"\n{name}\n{report(contests[name], options.small, options.repeats).text()}", flush=True)
