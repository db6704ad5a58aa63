"""Every benchmark, through pytest-benchmark: `pytest benchmarks/suite.py -v`."""

import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from benchmarks.runner import Case, Runner, fails_the_run


class ReplayClock:
    """A timer that shows pytest-benchmark the calls as the worker process timed them."""

    def __init__(self) -> None:
        self._now = 0.0

    def read(self) -> float:
        return self._now

    def advance(self, seconds: float) -> None:
        self._now += seconds


CLOCK = ReplayClock()


@pytest.mark.benchmark(timer=CLOCK.read)
def test_call(benchmark: BenchmarkFixture, runner: Runner, case: Case) -> None:
    record = runner.run(case)
    if fails_the_run(record):
        pytest.fail(str(record.reason), pytrace=False)
    if record.status != "ok":
        (pytest.xfail if record.status == "failed" else pytest.skip)(f"{record.status}: {record.reason}")
    benchmark.group = f"{case.workload} ({case.size})"
    benchmark.extra_info.update(record.to_dict(), working_bytes=record.working_bytes)
    times = iter(record.later_seconds)
    benchmark.pedantic(lambda: CLOCK.advance(next(times)), rounds=len(record.later_seconds))
