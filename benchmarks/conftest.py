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
def shared_runner() -> Runner:
    return Runner()


@pytest.fixture
def runner(shared_runner: Runner, pytestconfig: pytest.Config) -> Iterator[Runner]:
    """The suite's one runner. Its records are saved after each case, so that a killed run keeps them."""
    yield shared_runner
    records = list(shared_runner.records.values())
    if any(record.size == "smoke" for record in records):
        name = "smoke.json"
    else:
        name = "gpu.json" if any(record.gpu for record in records) else "cpu.json"
    if records:
        save(records, pytestconfig.getoption("--bench-output") or RESULTS / name)
