"""Measure one contender on one workload: `measure` here, `measure_in_subprocess` in a fresh process."""

import os
import time
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor
from dataclasses import replace
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.processes import in_fresh_process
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
    """As `measure`. If that fails, the record says so."""
    try:
        return in_fresh_process(_configured, record, repeats)
    except BrokenExecutor:
        return replace(record, status="failed", reason="the process ended, perhaps out of memory"), {}
    except Exception as error:
        traceback.print_exc()
        # Only the type is recorded: messages quote local paths.
        return replace(record, status="failed", reason=f"raised {type(error).__name__}"), {}


def _configured(record: Record, repeats: int) -> tuple[Record, Arrays]:
    _configure(CONTENDERS[record.contender].framework)
    return measure(record, repeats)


def _configure(framework: str) -> None:
    """Process-wide settings that give every framework the same arithmetic."""
    import tensorflow as tf

    # A GPU's TensorFloat-32 is on in some frameworks and off in others, and too coarse to check.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    if framework == "torch":
        import torch

        torch.set_flush_denormal(True)  # as TensorFlow and XLA do

    tf.config.experimental.enable_tensor_float_32_execution(False)
    if framework != "tensorflow":
        tf.config.set_visible_devices([], "GPU")  # loaded only to measure, so it must not take the GPU
    if framework == "jax":
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
