"""Finds tensors that a body left behind in Python objects, where they would stand for one step only."""

import collections
import functools
import itertools
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.cache import Cache
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tf_private import tf_graphs
from loopgrad._tracing import reader

# The search starts at the body and goes outwards. These bound its cost on every eager call.
_MOST_OBJECTS, _MOST_ITEMS = 3000, 64
# A cache holds the traces of what the body calls.
_ATOMS = (str, bytes, int, float, complex, type, types.ModuleType, type(None), Cache)


class Escape(NamedTuple):
    tensor: tf.Tensor
    # The object that holds it, and the name of the attribute or variable through which it was reached.
    holder: Any
    name: str
    # The body's graph.
    graph: tf.Graph

    def is_in_result(self) -> bool:
        return self.tensor.op in reader.ancestors([tensor.op for tensor in self.graph.outputs], set())

    def refusal(self, into: str = "", way_out: str = "Return it from the body instead.") -> UnsupportedError:
        return UnsupportedError(
            f"The tensor made at {source.line_of(self.tensor.op)} escapes from the body into "
            f"{into or self.name}. The body is traced, so outside it the tensor has no value. {way_out}"
        )


# A package that builds on another library adds to these: the modules whose objects are not searched, and
# functions that may undo an escape and return True, or raise a more helpful refusal.
opaque_modules = ["tensorflow."]
handlers: list[Callable[[Escape], bool]] = []


def _references(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, types.FunctionType):
        if source.is_user_file(holder.__code__.co_filename):
            yield from ((name, holder.__globals__.get(name)) for name in holder.__code__.co_names)
        for name, cell in zip(holder.__code__.co_freevars, holder.__closure__ or ()):
            try:
                yield name, cell.cell_contents
            except ValueError:  # The enclosing function has not assigned it yet.
                continue
    elif isinstance(holder, types.MethodType):
        yield from (("self", holder.__self__), ("", holder.__func__))
    elif isinstance(holder, functools.partial):
        yield from (("", part) for part in (holder.func, holder.args, holder.keywords))
    elif isinstance(holder, dict):
        values = holder.values() if type(holder) is dict else list(holder.values())
        yield from (("", value) for value in itertools.islice(reversed(values), _MOST_ITEMS))
    elif isinstance(holder, list | tuple | collections.deque):
        yield from (("", value) for value in itertools.islice(reversed(holder), _MOST_ITEMS))
    elif not type(holder).__module__.startswith(tuple(opaque_modules)):
        yield from list(getattr(holder, "__dict__", {}).items())


def refuse(escape: Escape) -> None:
    """Raise, unless a handler can undo the escape."""
    if not any(handle(escape) for handle in handlers):
        raise escape.refusal()


def found_in(reached: Iterable[tuple[Any, Any, str]], graph: tf.Graph) -> Iterator[Escape]:
    """Yield the tensors of the body's `graph` among the objects that the body can reach."""
    for value, holder, name in reached:
        if tf.is_symbolic_tensor(value) and _is_within(value.graph, graph):
            yield Escape(value, holder, name, graph)


def reachable(
    body: Any, follows: Callable[[Any, str], bool] = lambda *_: True
) -> Iterator[tuple[Any, Any, str]]:
    """The objects that `body` can get at, each with its holder and the name that led to it."""
    queue, seen = collections.deque([("body", body)]), {id(body)}
    while queue and len(seen) < _MOST_OBJECTS:
        outer_name, holder = queue.popleft()
        for name, value in _references(holder):
            if not isinstance(value, _ATOMS) and id(value) not in seen and follows(holder, name):
                seen.add(id(value))
                yield value, holder, name or outer_name
                queue.append((name or outer_name, value))


def _is_within(inner: tf.Graph, graph: tf.Graph) -> bool:
    while inner is not graph and tf_graphs.is_function_graph(inner):
        inner = inner.outer_graph
    return inner is graph
