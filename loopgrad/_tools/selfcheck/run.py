"""Runs the cases on each device, and prints what a bug report needs."""

import importlib.metadata
import platform
import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._base.units import format_bytes
from loopgrad._tools.profiling.profile import profile
from loopgrad._tools.selfcheck.cases import Case, Function
from loopgrad._tools.tables import Table

# The greatest relative error in norm: in float32, and if products are rounded to TensorFloat-32.
TOLERANCE, _ROUNDED_TOLERANCE = 1e-3, 2e-2
_COLUMNS = "function", "result", "error", "plain memory", "loopgrad memory", "plain ms", "loopgrad ms"


class _Run(NamedTuple):
    # The value, and its gradients.
    arrays: list[np.ndarray]
    peak_bytes: int
    seconds: float


def _run(function: Function) -> _Run:
    rng = np.random.default_rng(0)
    x, w = (tf.constant(rng.standard_normal(shape, np.float32)) for shape in ([64, 32, 64], [64, 64]))

    @tf.function(autograph=False)
    def differentiated(x: tf.Tensor, w: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            y = function(x, w / 25)
        return [y, *tape.gradient(y, [x, w], tf.random.stateless_normal(tf.shape(y), [0, 0]))]

    concrete = differentiated.get_concrete_function(x, w)

    def call() -> list[np.ndarray]:
        return [tf.convert_to_tensor(tensor).numpy() for tensor in concrete(x, w)]

    call()
    start, arrays = time.perf_counter(), call()
    seconds, found = time.perf_counter() - start, profile(call)
    return _Run(arrays, sum(found.peak_device_bytes.values()) or found.peak_host_bytes, seconds)


def _table(cases: Mapping[str, Case], tolerance: float) -> Table:
    rows, notes = [], []
    for name, case in cases.items():
        try:
            plain, ours = _run(case(False)), _run(case(True))
        except Exception as error:
            rows.append((name, "RAISED", *[""] * 5))
            notes.append(f"{name}: {type(error).__name__}: {error}")
            continue
        worst = np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(ours.arrays, plain.arrays)])
        memory = (format_bytes(run.peak_bytes) for run in (plain, ours))
        times = (f"{1000 * run.seconds:.1f}" for run in (plain, ours))
        rows.append((name, "ok" if worst <= tolerance else "WRONG", f"{worst:.0e}", *memory, *times))
    return Table(_COLUMNS, rows, "<<>>>>>", notes=notes)


def check(cases: Mapping[str, Case], version: str) -> bool:
    """Run the cases on each device, and tell whether all agreed."""
    packages = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("keras", "numpy"))
    print(f"loopgrad {version}, tensorflow {tf.__version__}, {packages}")
    print(f"Python {platform.python_version()} on {platform.platform()}")
    models = list(map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU")))
    print(f"GPUs: {models or 'none'}")
    agrees, was_enabled = True, tf.config.experimental.tensor_float_32_execution_enabled()
    for device in tf.config.list_logical_devices():
        with tf.device(device.name):
            for is_enabled in False, True:
                tf.config.experimental.enable_tensor_float_32_execution(is_enabled)
                if is_enabled and not Target.current().rounds_products:
                    continue
                print(f"\n{device.name}{', with TensorFloat-32' * is_enabled}", flush=True)
                table = _table(cases, _ROUNDED_TOLERANCE if is_enabled else TOLERANCE)
                print(table.text())
                agrees &= all(row[1] == "ok" for row in table.rows)
    tf.config.experimental.enable_tensor_float_32_execution(was_enabled)
    return agrees
