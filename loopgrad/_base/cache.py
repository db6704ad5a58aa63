"""A bounded cache for gradient programs and compiled functions, and the parts of its keys."""

import collections
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Generic, TypeVar

from loopgrad._base import context
from loopgrad._base.tf_private import tf_settings

T = TypeVar("T")


class StaleEntryError(AssertionError):
    """A key leaves out something that its entry depends on."""


class Cache(Generic[T]):
    """Keeps the most recently used entries. Two threads may build one entry; both get the first.

    TensorFlow's global settings are part of every key.

    Args:
      size: The most entries to keep.
      content: What must be equal in two entries that were built for one key.
    """

    def __init__(self, size: int, content: Callable[[T], object]) -> None:
        self._size, self._content = size, content
        self._entries: collections.OrderedDict[Hashable, T] = collections.OrderedDict()
        self._lock = threading.Lock()
        self.builds = 0

    def get(self, key: Hashable, build: Callable[[], T], keep: Callable[[T], bool] = lambda _: True) -> T:
        """The entry for `key`. One that has to be built is stored if `keep` says so."""
        key = key, tf_settings.switches()
        with self._lock:
            if (value := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
        # Outside the lock: building traces, and tracing may come back here for a nested loop.
        if value is not None:
            old, new = map(self._content, (value, build())) if context.now().verifies_caches else (None, None)
            if old != new:
                raise StaleEntryError(f"The entry for {key} is {old}, but would now be {new}.")
            return value
        value = build()
        with self._lock:
            self.builds += 1
            if keep(value):
                value = self._entries.setdefault(key, value)
            while len(self._entries) > self._size:
                self._entries.popitem(last=False)
        return value

    def __len__(self) -> int:
        return len(self._entries)


def by_value_or_identity(leaf: object) -> object:
    """A part of a key. The entry has to keep `leaf` alive."""
    # As text, since 0.0 and -0.0 are equal.
    return (type(leaf), repr(leaf)) if isinstance(leaf, str | int | float | None) else id(leaf)


K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(Mapping[K, V]):
    """It cannot be changed, and so can be part of a cache key."""

    def __init__(self, items: Mapping[K, V] | Iterable[tuple[K, V]] = ()) -> None:
        self._items = dict(items)

    def __getitem__(self, key: K) -> V:
        return self._items[key]

    def __iter__(self) -> Iterator[K]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))
