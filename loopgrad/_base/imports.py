"""Runs a function when a package has been imported. It imports nothing of loopgrad's or TensorFlow's."""

import importlib.util
import sys
from collections.abc import Callable, Collection
from typing import Any


def after_import(name: str, then: Callable[[], object], within: Collection[str] = ()) -> None:
    """Call `then` once the package `name` is imported, and none of those `within` is halfway through."""
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, _Watcher(name, then, {name, *within}))


class _Watcher:
    def __init__(self, name: str, then: Callable[[], object], watched: set[str]) -> None:
        self.name, self.then, self.watched = name, then, watched
        self.sought, self.running = set[str](), 0

    def find_spec(self, name: str, *_: Any) -> Any:
        if name not in self.watched - self.sought:
            return None
        self.sought.add(name)
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.sought.remove(name)
        if spec and spec.loader:
            spec.loader.exec_module = lambda module, run=spec.loader.exec_module: self._run(run, module)
        return spec

    def _run(self, run: Callable[[Any], None], module: Any) -> None:
        self.running += 1
        try:
            run(module)
        finally:
            self.running -= 1
        if not self.running and self.name in sys.modules and self in sys.meta_path:
            sys.meta_path.remove(self)
            self.then()
