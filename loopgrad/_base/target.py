"""The facts of the machine that a loop runs on."""

import functools
import os
from dataclasses import dataclass

import tensorflow as tf

from loopgrad._base.tf_private import tf_settings


@dataclass(frozen=True)
class Target:
    """The times are orders of magnitude for a graph on one CPU core. Only wide margins rest on them."""

    # The type of the device, and the cores that TensorFlow may use.
    device: str = "CPU"
    cores: int = 1
    # How large a tensor stays in the cores' own caches.
    cached_bytes: int = 2**19
    # A CPU is fastest while its work stays in its last cache. A GPU needs far more to be kept busy.
    working_bytes: int = 2**24
    seconds_per_op: float = 2e-6
    seconds_per_byte: float = 2e-10
    seconds_per_flop: float = 2e-11
    seconds_per_draw: float = 5e-9
    seconds_per_factorisation: float = 1e-5
    # What it takes to start offloading a checkpoint, and to move a byte of it one way.
    seconds_per_transfer: float = 2e-4
    seconds_per_host_byte: float = 1e-10
    seconds_per_file_byte: float = 1e-9
    # Whether the operands of float32 products are rounded to TensorFloat-32.
    rounds_products: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.device == "GPU"

    @staticmethod
    def current() -> "Target":
        """Describe where a loop runs that is called now. Outside `tf.device`, TensorFlow prefers a GPU."""
        asked = tf.DeviceSpec.from_string(tf_settings.current_device()).device_type
        device = asked or ("GPU" if tf.config.get_visible_devices("GPU") else "CPU")
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores = tf.config.threading.get_intra_op_parallelism_threads() or usable or 1
        if device != "GPU":
            return Target(device, cores, cores * 2**19)
        is_rounding = tf.config.experimental.tensor_float_32_execution_enabled() and _has_tensor_float_32()
        return Target(device, cores, cores * 2**19, 2**29, rounds_products=is_rounding)


@functools.cache
def _has_tensor_float_32() -> bool:
    """Tell whether a GPU may have that format. NVIDIA's have had it since compute capability 8.0."""
    models = map(tf.config.experimental.get_device_details, tf.config.list_physical_devices("GPU"))
    return max((model.get("compute_capability", (8, 0)) for model in models), default=(8, 0)) >= (8, 0)
