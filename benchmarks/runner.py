"""Choose the cases of a run, measure each, and check its results against the baseline's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import BASELINE, CONTENDERS, DEFAULT, INVERSE
from benchmarks.records import Record
from benchmarks.worker import measure_in_subprocess
from benchmarks.workloads import WORKLOADS, Arrays

# On the norm of the difference. The baseline itself rounds, over up to 65,536 float32 steps.
TOLERANCES = {"float32": 2e-3, "float64": 1e-9}


class Case(NamedTuple):
    workload: str
    size: str
    contender: str

    @property
    def baseline(self) -> "Case":
        return Case(WORKLOADS[self.workload].variant_of or self.workload, self.size, BASELINE)


def cases(size: str, workloads: Sequence[str] = (), contenders: Sequence[str] = ()) -> list[Case]:
    """The chosen cases, each after its baseline; at "x10", which no baseline fits, without it.

    By default every contender runs, except on the variants and at "x10", which only loopgrad takes.
    """
    chosen = []
    for name in workloads or WORKLOADS:
        workload = WORKLOADS[name]
        if size == "x10" and workload.variant_of and not workloads:
            continue
        for contender in contenders or (
            [DEFAULT, INVERSE] if size == "x10" or workload.variant_of else CONTENDERS
        ):
            if CONTENDERS[contender].enters(workload):
                case = Case(name, size, contender)
                chosen += [case] if size == "x10" else [case.baseline, case]
    return list(dict.fromkeys(chosen))


def fails_the_run(record: Record) -> bool:
    """A peer's failure is a result. loopgrad's is not, nor is that of the baseline that checks it."""
    essential = record.contender == BASELINE or CONTENDERS[record.contender].is_loopgrad
    return essential and record.status == "failed"


def check(record: Record, results: Arrays, expected: Arrays | None) -> Record:
    """The record with its error against the baseline's results, failed if its own are not sound."""
    for name, result in results.items():
        if not (np.isfinite(result).all() and result.any()):
            return replace(record, status="failed", reason=f"the {name} is zero or not finite")
    if expected is None:
        return record
    errors = []
    for name, reference in expected.items():
        reference = WORKLOADS[record.workload].align(reference)
        if name not in results or results[name].shape != reference.shape:
            return replace(record, status="failed", reason=f"the {name} is missing or has the wrong shape")
        errors.append(float(np.linalg.norm(results[name] - reference) / np.linalg.norm(reference)))
        if errors[-1] > TOLERANCES[reference.dtype.name]:
            reason = f"the {name} differs from the baseline's by {errors[-1]:.2g}"
            return replace(record, status="failed", reason=reason, error=errors[-1])
    return replace(record, error=max(errors))


class Runner:
    """Measures cases one at a time, and keeps their records and the baselines' results."""

    def __init__(
        self,
        repeats: int = 3,
        measure: Callable[[Record, int], tuple[Record, Arrays]] = measure_in_subprocess,
    ) -> None:
        self.records: dict[Case, Record] = {}
        self._expected: dict[Case, Arrays] = {}
        self._repeats = repeats
        self._measure = measure

    def run(self, case: Case) -> Record:
        if case not in self.records:
            if case != case.baseline and case.size != "x10":
                self.run(case.baseline)
            self.records[case] = self._record(case)
        return self.records[case]

    def _record(self, case: Case) -> Record:
        workload, contender = WORKLOADS[case.workload], CONTENDERS[case.contender]
        record = Record(*case, options=contender.options)
        if package := contender.missing_package():
            return replace(
                record, status="skipped", reason=f"{package} is missing; install the `peers` extra"
            )
        if workload.order > 1 and contender.no_second_order:
            return replace(record, status="unsupported", reason=contender.no_second_order)
        record, results = self._measure(record, self._repeats)
        if record.status == "ok":
            record = check(record, results, self._expected.get(case.baseline))
        if record.status == "ok" and case == case.baseline:
            self._expected[case] = results
        return record
