"""The workloads and the ways to loop over them, one module a framework.

Each module has `METHODS` and `prepare(workload_name, problem, method, **options) -> Prepared`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

SOFTENING = 0.01  # energy
CUBIC = 1e-3  # wave
EULER_STEP = 1e-4  # tiny
RESIDUAL_STEP = 0.01  # conv


@dataclass(frozen=True)
class Prepared:
    """A contender with its inputs on the device, not yet traced or compiled."""

    call: Callable[[], dict[str, Any]]  # returns `named(...)` once the device has finished
    gpu: str | None  # the model, or None on a CPU
    to_numpy: Callable[[Any], np.ndarray] = np.asarray
    # The peak of one call, where TensorFlow's allocator cannot see it.
    peak_device_bytes: Callable[[], int] | None = None
    # What the framework says that a call holds on the host. Resident memory misses pages that a thread of
    # its own kept from the call before.
    least_host_bytes: Callable[[], int] = int


def named(value: Any, gradient: dict[str, Any], product: dict[str, Any] | None = None) -> dict[str, Any]:
    """A call's results under names that are the same in every framework."""
    results = {"value": value} | {f"gradient of {name}": g for name, g in gradient.items()}
    return results | {f"Hessian product of {name}": p for name, p in (product or {}).items()}
