"""Make the allocators give their idle pages back, so that the next call has to ask for its own.

A call that reuses pages kept from an earlier one does not raise resident memory, and would seem
to need none. Where an allocator has no call that releases them, we allocate its idle blocks, tell
the kernel to drop the pages of blocks that are now ours, and free them again.
"""

import ctypes
import functools
import mmap
import os
import sys
import threading
import time
from collections.abc import Callable

import numpy as np
import psutil
import tensorflow as tf

_MIB = 2**20
_MADV_DONTNEED = 4
_SMALLEST_POOLED = 2**18  # oneDNN's allocator sends anything smaller to malloc.


class _MallInfo(ctypes.Structure):
    _fields_ = (("_before", ctypes.c_size_t * 8), ("fordblks", ctypes.c_size_t), ("_after", ctypes.c_size_t))


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "malloc_trim"):
        return None
    libc.malloc.argtypes, libc.malloc.restype = [ctypes.c_size_t], ctypes.c_void_p
    libc.free.argtypes, libc.free.restype = [ctypes.c_void_p], None
    libc.malloc_trim.argtypes = [ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    libc.mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    if hasattr(libc, "mallinfo2"):  # glibc 2.33 and later.
        libc.mallinfo2.restype = _MallInfo
    return libc


def _whole_pages(address: int, size: int) -> tuple[int, int]:
    """The address and size of the pages that lie wholly inside a block."""
    skip = -address % mmap.PAGESIZE
    return address + skip, (size - skip) // mmap.PAGESIZE * mmap.PAGESIZE


def _is_resident(libc: ctypes.CDLL, address: int, size: int) -> bool:
    address, size = _whole_pages(address, size)
    pages = ctypes.create_string_buffer(size // mmap.PAGESIZE)
    return libc.mincore(address, size, pages) != 0 or 1 in pages.raw


def release_malloc() -> bool:
    """Release malloc's idle pages. Returns whether this platform allows it."""
    libc = _glibc()
    if libc is None:
        return False
    if tf.executing_eagerly():
        libc.malloc_trim(0)  # Also merges small idle blocks, which can uncover more of a heap's top.
        _visitor()()
    libc.malloc_trim(0)
    return True


@functools.cache
def _visitor() -> Callable[[], object]:
    """A graph that releases the heap of each thread on which TensorFlow runs ops.

    `malloc_trim` leaves up to 64 MiB at the top of every thread's heap but the main one's, and only
    that thread can allocate from it.
    """
    libc = _glibc()
    assert libc is not None
    visited: set[int] = set()

    def visit(index: np.ndarray) -> np.ndarray:
        if threading.get_ident() not in visited:
            visited.add(threading.get_ident())
            # Holes lower in the heap are handed out first, so ask for everything that is idle.
            idle = libc.mallinfo2().fordblks if hasattr(libc, "mallinfo2") else 512 * _MIB
            blocks = [libc.malloc(_MIB) for _ in range(idle // _MIB)]
            for block in filter(None, blocks):
                libc.madvise(*_whole_pages(block, _MIB), _MADV_DONTNEED)
                libc.free(block)
        time.sleep(0.005)  # Stay busy, so that the other visits go to other threads.
        return index

    threads = max(tf.config.threading.get_inter_op_parallelism_threads(), os.cpu_count() or 1)

    # Stateful visits would run one after another, and visits of constants would be folded away.
    @tf.function(autograph=False)
    def visits(indices: tf.Tensor) -> list[tf.Tensor]:
        with tf.device("CPU:0"):
            return [tf.numpy_function(visit, [i], tf.int32, stateful=False) for i in tf.unstack(indices)]

    indices = np.arange(3 * threads, dtype=np.int32)
    graph = visits.get_concrete_function(tf.TensorSpec(indices.shape, tf.int32))

    def run() -> None:
        visited.clear()
        graph(indices)

    return run


def release_pool(peak: int) -> bool:
    """Release the idle pages of TensorFlow's CPU pool. Returns whether that was possible.

    With oneDNN, or with TF_CPU_ALLOCATOR_USE_BFC, tensors come from a best-fit pool that never shrinks.

    Args:
      peak: The most that the pool has had in use since its pages were last released.
    """
    libc = _glibc()
    # Finding the pool's end can make it reserve a few times `peak` of address space, and it refuses
    # to reserve more than the machine's memory.
    if libc is None or not tf.executing_eagerly() or peak > psutil.virtual_memory().total // 8:
        return False
    process = psutil.Process()
    # A round size, which the pool does not pad, so that neighbouring blocks touch.
    size = _SMALLEST_POOLED * max(1, peak // 512 // _SMALLEST_POOLED)
    shape = tf.constant([size])
    blocks, runs = [], [[0, 0]]
    untouched, reserved = 0, process.memory_info().vms
    # Best fit hands out the free stretches smallest first. One that has `peak` untouched bytes in
    # a row had room for every request, so no larger one was used.
    while untouched < peak:
        try:
            with tf.device("CPU:0"):
                blocks.append(tf.raw_ops.Empty(shape=shape, dtype=tf.uint8, init=False))
        except tf.errors.ResourceExhaustedError:  # The pool is at its limit, so we hold all of it.
            break
        address = np.asarray(memoryview(blocks[-1])).ctypes.data
        if address != runs[-1][1]:
            before, reserved = reserved, process.memory_info().vms
            if reserved - before >= max(4 * _MIB, peak // 8):  # The pool grew, so we hold all of it.
                break
            runs.append([address, address])
            untouched = 0
        runs[-1][1] += size
        untouched = 0 if _is_resident(libc, address, size) else untouched + size
    for start, end in runs[1:]:
        libc.madvise(*_whole_pages(start, end - start), _MADV_DONTNEED)
    return True
