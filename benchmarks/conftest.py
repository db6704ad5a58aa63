"""Options and fixtures of the pytest-benchmark suite."""

from collections.abc import Iterator
from pathlib import Path

import pytest

from benchmarks.records import RESULTS, save
from benchmarks.runner import Runner, cases
from benchmarks.workloads import SIZES


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--bench-sizes", default="full,x10", help="any of smoke, full and x10")
    parser.addoption("--bench-output", type=Path, help="default: cpu.json or gpu.json in benchmarks/results")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "case" in metafunc.fixturenames:
        sizes = metafunc.config.getoption("--bench-sizes").split(",")
        if not set(sizes) <= set(SIZES):
            raise pytest.UsageError(f"--bench-sizes takes any of {', '.join(SIZES)}")
        metafunc.parametrize("case", [case for size in sizes for case in cases(size)], ids="-".join)


@pytest.fixture(scope="session")
def runner(pytestconfig: pytest.Config) -> Iterator[Runner]:
    """One runner for the whole suite. Its records are saved at the end, of an interrupted run too."""
    runner = Runner()
    yield runner
    records = list(runner.records.values())
    if any(record.size == "smoke" for record in records):
        name = "smoke.json"
    else:
        name = "gpu.json" if any(record.gpu for record in records) else "cpu.json"
    if records:
        save(records, pytestconfig.getoption("--bench-output") or RESULTS / name)
