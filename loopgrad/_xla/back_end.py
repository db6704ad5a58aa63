"""Finds out whether XLA can make machine code for a device at all. For a GPU it needs files of CUDA's."""

import functools

import tensorflow as tf

from loopgrad._base.errors import warn
from loopgrad._base.tf_private import tf_functions, tf_settings


def failure(device: str) -> str | None:
    """Tell why XLA cannot compile for a type of device, if it cannot. A v1 graph cannot find out."""
    with tf.init_scope(), tf_settings.without_op_callbacks():
        return _tried(device) if tf.executing_eagerly() else None


@functools.cache
def _tried(device: str) -> str | None:
    """Run a small compiled function, and warn if that fails."""
    try:
        with tf.device(device if tf.config.list_logical_devices(device) else "CPU"):
            _run_sample()
    except tf.errors.OpError as error:
        cause = error.message.rpartition("\n\n")[2].strip().partition("\n")[0][:200]
        warn(
            f'XLA cannot compile for the {device}, so jit_compile="auto" runs graphs there, which are '
            f"slower. It says: {cause}" + _GPU_FIX * (device == "GPU")
        )
        return f"it cannot compile for the {device} of this machine"
    return None


_GPU_FIX = (
    "\nIf libdevice or ptxas is missing, install tensorflow[and-cuda], or name CUDA's folder in "
    "XLA_FLAGS=--xla_gpu_cuda_data_dir=..."
)


def _run_sample() -> None:
    """Compute functions that a GPU takes from libdevice."""

    def sample(x: tf.Tensor) -> tf.Tensor:
        return tf.exp(tf.sin(x)) ** x

    tf_functions.traced(sample, tf.TensorSpec([2]), xla=True)(tf.ones([2])).numpy()
