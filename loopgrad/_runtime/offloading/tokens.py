"""Ops that hand checkpoints to Python and take them back.

Putting one away gives a token: a small tensor that stands for it and for all the earlier ones. So the ops
are pure functions, which a graph may prune, merge or run again. The checkpoints last as long as the token's
memory does, and TensorFlow frees that once nothing can ask for the gradient.
"""

import contextlib
import itertools
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Count, spec_of
from loopgrad._base.tf_private import tf_functions, tf_graphs
from loopgrad._base.tf_private.tf_functions import PythonKernel
from loopgrad._ir import sizes
from loopgrad._ir.ops import TOKEN
from loopgrad._runtime.offloading import files
from loopgrad._runtime.offloading.files import File
from loopgrad._runtime.plan import HOST
from loopgrad._schedules.schedule import Offload

T = TypeVar("T")

_logger = logging.getLogger("loopgrad")
_numbers = itertools.count(1)


class _Place:
    """Where the checkpoints of one call go. Its thread moves one at a time, while the loop computes."""

    def __init__(self, directory: str, expected: int, needed: int) -> None:
        self.expected, self.folder = expected, files.new_folder(directory, needed) if directory else None
        if self.folder:  # It would remove itself too, but with a ResourceWarning.
            weakref.finalize(self, self.folder.cleanup)
        self._mover = ThreadPoolExecutor(1, "loopgrad-offload")
        # The checkpoint that is being read ahead, by its number.
        self.ahead: dict[int, Future[list[tf.Tensor]]] = {}

    def start(self, move: Callable[..., T], *args: Any) -> Future[T]:
        """Begin a move. Once the main thread has ended, Python's executors take none, so it is made here."""
        try:
            return self._mover.submit(move, *args)
        except RuntimeError:
            done = Future[T]()
            with self.emptied_on_error():
                done.set_result(move(*args))
            return done

    def note(self, doing: str, index: int) -> None:
        total = f" of {self.expected}" if self.expected else ""
        where = self.folder.name if self.folder else "host memory"
        _logger.info("%s checkpoint %d%s in %s", doing, index + 1, total, where)

    @contextlib.contextmanager
    def emptied_on_error(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            if self.folder:
                self.folder.cleanup()
            raise


@dataclass(eq=False)
class _Checkpoint:
    number: int
    place: _Place
    previous: "_Checkpoint | None"
    index: int
    content: Future[File] | list[tf.Tensor]
    # All those before it, once they are asked for.
    earlier: "list[_Checkpoint]" = field(default_factory=list)

    def wait(self) -> None:
        if isinstance(self.content, Future):
            with self.place.emptied_on_error():
                self.content.result()

    def at(self, index: int) -> "_Checkpoint":
        if len(self.earlier) < self.index:
            chain = [self]
            while chain[-1].previous:
                chain.append(chain[-1].previous)
            self.earlier = chain[:0:-1]
        return self if index == self.index else self.earlier[index]

    def start_reading(self) -> Future[list[tf.Tensor]]:
        assert isinstance(self.content, Future)
        return self.place.start(self.content.result().read)


class _Token(np.ndarray):
    checkpoint: _Checkpoint


_alive = weakref.WeakValueDictionary[int, _Checkpoint]()


def _checkpoint(token: tf.Tensor) -> _Checkpoint:
    if (found := _alive.get(int(token[0]))) is None:
        raise ValueError(
            "The offloaded checkpoints of a loop are gone, because its ops were vectorized or its gradient "
            "runs in another process. Leave out offload there."
        )
    return found


def _put(token: tf.Tensor, directory: tf.Tensor, expected: tf.Tensor, *tensors: tf.Tensor) -> list[tf.Tensor]:
    previous = _checkpoint(token) if token[0] else None
    if previous:
        previous.wait()
        place, index = previous.place, previous.index + 1
    else:
        size = sizes.total(tensor for tensor in tensors if tensor.dtype not in (tf.string, tf.variant))
        place, index = _Place(os.fsdecode(directory.numpy()), int(expected), int(expected) * size), 0
    number = next(_numbers)
    place.note("Storing", index)
    content = place.folder and place.start(_written, place, f"{index}-{number}", tensors)
    memory = files.aligned_bytes(4).view(np.int32).view(_Token)
    memory[0] = number
    memory.checkpoint = _alive[number] = _Checkpoint(number, place, previous, index, content or list(tensors))
    return [files.shared(memory)]


def _written(place: _Place, name: str, tensors: Sequence[tf.Tensor]) -> File:
    assert place.folder
    return File.written(os.path.join(place.folder.name, name), tensors)


def _wait(token: tf.Tensor) -> list[tf.Tensor]:
    if token[0]:
        _checkpoint(token).wait()
    return [token]


def _get(token: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
    wanted = _checkpoint(token).at(int(index))
    place = wanted.place
    place.note("Loading", wanted.index)
    if isinstance(wanted.content, list):
        return wanted.content
    with place.emptied_on_error():
        tensors = (place.ahead.pop(wanted.number, None) or wanted.start_reading()).result()
        if wanted.previous:
            place.ahead = {wanted.previous.number: wanted.previous.start_reading()}
    return tensors


_PUT, _WAIT, _GET = PythonKernel(_put), PythonKernel(_wait), PythonKernel(_get)


def _called(kernel: PythonKernel, inputs: list[tf.Tensor], dtypes: list[tf.DType]) -> list[tf.Tensor]:
    def offload(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.device(HOST):
            return kernel.op(inputs, dtypes)

    # XLA's error gives the name, if it is handed a function that was traced before.
    offload.__name__ = Mark.KERNEL.value + "offload_which_cannot_run_under_jit_compile"
    concrete = tf_functions.traced(offload, *map(spec_of, inputs), opaque=True)
    with tf.device(HOST):
        return tf_graphs.call_without_effects(concrete, inputs)


def _token(results: list[tf.Tensor]) -> tf.Tensor:
    results[0].set_shape(TOKEN.shape)
    return results[0]


def none() -> tf.Tensor:
    """Make the token for no checkpoints."""
    return tf.zeros(TOKEN.shape, TOKEN.dtype)


def put(token: tf.Tensor, offload: Offload, expected: Count, tensors: list[tf.Tensor]) -> tf.Tensor:
    """Add a checkpoint. `expected` is how many there will be, or 0 if that is unknown."""
    given = [token, tf.constant(os.fsencode(offload.directory or "")), tf.convert_to_tensor(expected)]
    return _token(_called(_PUT, given + tensors, [TOKEN.dtype]))


def settled(token: tf.Tensor) -> tf.Tensor:
    """Hand the token on once all its checkpoints have been written."""
    return _token(_called(_WAIT, [token], [TOKEN.dtype]))


def get(token: tf.Tensor, index: Count, dtypes: list[tf.DType]) -> list[tf.Tensor]:
    """A checkpoint's tensors. The one before it is read meanwhile."""
    return _called(_GET, [token, tf.convert_to_tensor(index)], dtypes)
