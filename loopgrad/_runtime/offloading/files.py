"""Writes checkpoints to files, and notices any change to them. A file has the bare bytes of its tensors."""

import contextlib
import errno
import math
import os
import shutil
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import tensorflow as tf

from loopgrad._base.errors import LoopgradValueError
from loopgrad._base.tensors import is_inexact, spec_of
from loopgrad._base.units import format_bytes

# TensorFlow's kernels count on it.
_ALIGNMENT = 64


def new_folder(directory: str, needed: int) -> tempfile.TemporaryDirectory[str]:
    """One that only this user can read, and that goes with the object."""
    try:
        free = shutil.disk_usage(directory).free
        if needed <= free:
            return tempfile.TemporaryDirectory(prefix="loopgrad-", dir=directory, ignore_cleanup_errors=True)
    except OSError as error:
        raise LoopgradValueError(
            f'offload must be "host" or a directory that can be written, but for {directory} the system '
            f"says: {error.strerror}. Create it, or pass another."
        ) from None
    raise LoopgradValueError(
        f"The offloaded checkpoints need {format_bytes(needed)}, but {directory} has {format_bytes(free)} "
        "free. Pass another directory, or raise checkpoints or memory_limit, so that fewer go there."
    )


def aligned_bytes(count: int) -> np.ndarray:
    """Uninitialised memory, which a tensor can share."""
    memory = np.empty(count + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:count]


def shared(array: np.ndarray) -> tf.Tensor:
    """A tensor in the array's own memory. It keeps the array alive for exactly as long as it needs it."""
    return tf.experimental.dlpack.from_dlpack(array.__dlpack__())


def _is_plain(spec: tf.TensorSpec) -> bool:
    """Any other is serialized, which cannot pass 2 GB."""
    return (is_inexact(spec.dtype) or spec.dtype.is_integer or spec.dtype.is_bool) and 0 not in spec.shape


def _as_bytes(tensor: tf.Tensor) -> np.ndarray:
    if not _is_plain(tf.TensorSpec(tensor.shape, tensor.dtype)):
        return np.frombuffer(tf.io.serialize_tensor(tensor).numpy(), np.uint8)
    flat = tf.reshape(tensor, [-1])
    data = flat if flat.dtype.is_bool else tf.bitcast(flat, tf.uint8)
    return np.asarray(memoryview(data)).reshape(-1).view(np.uint8)


def _as_tensor(data: np.ndarray, spec: tf.TensorSpec) -> tf.Tensor:
    if not _is_plain(spec):
        return tf.io.parse_tensor(data.tobytes(), spec.dtype)
    entries = shared(data.reshape(math.prod(spec.shape), -1))
    entries = tf.cast(entries, tf.bool) if spec.dtype.is_bool else tf.bitcast(entries, spec.dtype)
    return tf.reshape(entries, tf.constant(spec.shape.as_list(), tf.int64))


@dataclass(frozen=True)
class _Part:
    spec: tf.TensorSpec
    size: int
    checksum: int


@dataclass(frozen=True)
class File:
    """A checkpoint that has been written. All that describes it stays in memory."""

    path: str
    parts: tuple[_Part, ...]

    @classmethod
    def written(cls, path: str, tensors: Sequence[tf.Tensor]) -> "File":
        parts = []
        with _opened(path, "xb") as file:
            for tensor in tensors:
                data = _as_bytes(tensor)
                file.write(data.data)
                parts.append(_Part(spec_of(tensor), data.size, zlib.crc32(data.data)))
        return cls(path, tuple(parts))

    def read(self) -> list[tf.Tensor]:
        tensors = []
        with _opened(self.path, "rb") as file:
            found, written = os.fstat(file.fileno()).st_size, sum(part.size for part in self.parts)
            if found != written:
                raise OSError(errno.EIO, f"It has {found:,} bytes, and {written:,} were written")
            for part in self.parts:
                data = aligned_bytes(part.size)
                if file.readinto(data.data) != part.size or zlib.crc32(data.data) != part.checksum:  # type: ignore[attr-defined]
                    raise OSError(errno.EIO, "It has been altered")
                tensors.append(_as_tensor(data, part.spec))
        return tensors


@contextlib.contextmanager
def _opened(path: str, mode: str) -> Iterator[BinaryIO]:
    try:
        with open(path, mode) as file, tf.device("CPU:0"):
            yield file  # type: ignore[misc]
    except OSError as error:
        doing, fix = ("read", "Leave the folder alone") if mode == "rb" else ("write", "Make room there")
        raise OSError(
            f"loopgrad cannot {doing} the checkpoint {path}: {error.strerror}. {fix} while the loop and its "
            "gradient run, or pass another directory as offload."
        ) from None
