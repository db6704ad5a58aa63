"""Read TensorFlow's allocator statistics."""

import os

import tensorflow as tf

METHOD = "TensorFlow's allocator statistics"


def wait() -> None:
    """Return when the devices have finished the work that they were given."""
    if tf.executing_eagerly():  # A session's `run` has waited already.
        tf.test.experimental.sync_devices()


def reported() -> list[str]:
    """The devices that get a figure of their own: accelerators, and the CPU when it is asked for."""
    with_cpu = os.environ.get("TF_CPU_ALLOCATOR_USE_BFC", "").lower() in ("1", "true")
    devices = tf.config.list_logical_devices()
    names = (device.name for device in devices if with_cpu or device.device_type != "CPU")
    return [name.removeprefix("/device:") for name in names if name.startswith("/device:")]


def peak(device: str) -> int | None:
    """The most bytes in use since the last reset, or `None` if the allocator keeps no count."""
    try:
        return int(tf.config.experimental.get_memory_info(device)["peak"])
    except (ValueError, tf.errors.OpError):
        return None


class DeviceMeter:
    """Measures how far each device's allocator rises above its level at construction."""

    def __init__(self, devices: list[str]) -> None:
        self._start = {}
        for device in devices:
            if peak(device) is not None:
                tf.config.experimental.reset_memory_stats(device)
                self._start[device] = int(tf.config.experimental.get_memory_info(device)["current"])

    def peaks(self) -> dict[str, int]:
        return {device: max(0, (peak(device) or 0) - start) for device, start in self._start.items()}
