"""What one measurement holds, and the JSON files of the results."""

import json
import platform
import statistics
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

import psutil

RESULTS = Path(__file__).parent / "results"

# Resident memory is too coarse to tell smaller figures apart, so ratios take them as this.
RESOLUTION_BYTES = 1_000_000

_LIBRARIES = ("loopgrad", "tensorflow", "numpy", "jax", "equinox", "torch")


@dataclass
class Record:
    workload: str
    size: str
    contender: str
    status: Literal["ok", "skipped", "unsupported", "failed"] = "ok"
    reason: str | None = None  # why the status is not "ok"
    options: dict[str, Any] = field(default_factory=dict)
    gpu: str | None = None
    first_seconds: float = 0.0
    later_seconds: list[float] = field(default_factory=list)
    peak_host_bytes: int = 0
    peak_device_bytes: int = 0
    result_bytes: int = 0
    error: float | None = None  # relative to the baseline's results; None where there are none

    @property
    def seconds(self) -> float:
        return statistics.median(self.later_seconds)

    @property
    def peak_bytes(self) -> int:
        """The peak above the resting level, on the device that did the work."""
        return self.peak_device_bytes if self.gpu else self.peak_host_bytes

    @property
    def working_bytes(self) -> int:
        return max(self.peak_bytes - self.result_bytes, 0)

    def to_dict(self) -> dict[str, Any]:
        """The fields that are set, with floats cut to four digits."""
        fields = {name: value for name, value in asdict(self).items() if value not in (None, {}, [])}
        return json.loads(json.dumps(fields), parse_float=lambda text: float(f"{float(text):.4g}"))


def ratio(first: Record, second: Record, quantity: str) -> float:
    """`first`'s figure over `second`'s, for an attribute such as "seconds" or "working_bytes"."""
    floor = RESOLUTION_BYTES if quantity.endswith("_bytes") else 0
    return max(getattr(first, quantity), floor) / max(getattr(second, quantity), floor)


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return models[0] if models else platform.processor() or platform.machine()


def describe_machine() -> dict[str, Any]:
    """The hardware and the library versions, and nothing that identifies the host."""
    process = psutil.Process()
    versions = {name: d.version for name in _LIBRARIES for d in metadata.distributions(name=name)}
    return {
        "cpu": _cpu_model(),
        "cores": len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "versions": {"python": platform.python_version()} | versions,
    }


def save(records: list[Record], path: Path) -> None:
    lines = ",\n".join(json.dumps(record.to_dict(), separators=(",", ":")) for record in records)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine":{json.dumps(describe_machine())},\n"records":[\n{lines}\n]}}\n')


def load(path: Path) -> tuple[dict[str, Any], list[Record]]:
    saved = json.loads(path.read_text())
    return saved["machine"], [Record(**fields) for fields in saved["records"]]


def save_figures(module: str, figures: dict[str, Any], folder: Path = RESULTS) -> None:
    """Put these entries among those that a benchmark has saved before."""
    path = folder / f"{module}.json"
    entries = (load_figures(module, folder) if path.exists() else {}) | figures
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text(f"{{\n{lines}\n}}\n")


def load_figures(module: str, folder: Path = RESULTS) -> dict[str, Any]:
    return json.loads((folder / f"{module}.json").read_text())
