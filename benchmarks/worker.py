"""Measure one contender on one workload: `measure` here, `measure_in_subprocess` in a fresh process."""

import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.records import Record
from benchmarks.workloads import WORKLOADS, Arrays

# After a first call this long, the profiled call is the only other one, and gives the time too.
SLOW_SECONDS = 10


def _timed(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(record: Record, repeats: int) -> tuple[Record, Arrays]:
    """Fills in the record's figures, and returns the call's results with it."""
    from loopgrad import profile  # here, so that the parent process never loads TensorFlow

    prepared = CONTENDERS[record.contender].prepare(WORKLOADS[record.workload], record.size)
    first_seconds = _timed(prepared.call)
    later_seconds = [_timed(prepared.call) for _ in range(repeats if first_seconds < SLOW_SECONDS else 0)]
    # Memory has a call of its own, because watching it slows the call.
    measured = profile(prepared.call)
    later_seconds = later_seconds or [measured.seconds]
    results = {name: prepared.to_numpy(result) for name, result in measured.result.items()}
    if prepared.peak_device_bytes:
        device_bytes = prepared.peak_device_bytes()
    else:
        device_bytes = sum(peak for device, peak in measured.peak_device_bytes.items() if "GPU" in device)
    return replace(
        record,
        gpu=prepared.gpu,
        first_seconds=first_seconds,
        later_seconds=later_seconds,
        peak_host_bytes=int(max(measured.peak_host_bytes, prepared.least_host_bytes())),
        peak_device_bytes=int(device_bytes),
        result_bytes=sum(result.nbytes for result in results.values()),
    ), results


def measure_in_subprocess(record: Record, repeats: int) -> tuple[Record, Arrays]:
    """As `measure`. If the process fails, its output goes to stderr and the record says so."""
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps((record, repeats)))
        process = subprocess.run(
            [sys.executable, "-m", "benchmarks.worker", exchange],
            cwd=Path(__file__).parent.parent,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if process.returncode:
            reason = f"the process ended with status {process.returncode}, perhaps out of memory"
            record, results = replace(record, status="failed", reason=reason), {}
        else:
            record, results = pickle.loads(exchange.read_bytes())
    if record.status == "failed":
        print(process.stdout, file=sys.stderr)
    return record, results


def _import_tensorflow() -> Any:
    """Imports TensorFlow without the optional packages that it would spend seconds loading."""
    hidden = [name for name in ("jax", "matplotlib", "scipy", "sklearn") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))
    import tensorflow

    for name in hidden:
        del sys.modules[name]
    return tensorflow


def _configure(framework: str) -> None:
    """Process-wide settings that give every framework the same arithmetic."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    # A GPU's TensorFloat-32 is on in some frameworks and off in others, and too coarse to check.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if framework == "torch":
        import torch

        torch.set_flush_denormal(True)  # as TensorFlow and XLA do

    tf = _import_tensorflow()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if framework != "tensorflow":
        tf.config.set_visible_devices([], "GPU")  # loaded only to measure, so it must not take the GPU
    if framework == "jax":
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")


def _main(exchange: Path) -> None:
    record, repeats = pickle.loads(exchange.read_bytes())
    try:
        _configure(CONTENDERS[record.contender].framework)
        outcome = measure(record, repeats)
    except Exception as error:
        traceback.print_exc()
        # Only the type is recorded: messages quote local paths.
        outcome = replace(record, status="failed", reason=f"raised {type(error).__name__}"), {}
    exchange.write_bytes(pickle.dumps(outcome))
    sys.stdout.flush()
    os._exit(0)  # spares the frameworks' slow teardown


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
