"""Finds tensors that a body left behind in Python objects, where they would stand for one step only."""

import collections
import functools
import itertools
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._cache import Cache
from loopgrad._errors import UnsupportedError
from loopgrad._tracing import reader, stateful

# The search starts at the body and goes outwards. These bound its cost on every eager call.
_MOST_OBJECTS, _MOST_ITEMS = 3000, 64
# A cache holds the traces of what the body calls.
_ATOMS = (str, bytes, int, float, complex, type, types.ModuleType, type(None), Cache)


def _references(holder: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(holder, types.FunctionType):
        if stateful.is_user_file(holder.__code__.co_filename):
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
        yield from (
            ("", value)
            for value in itertools.islice(
                reversed(list(holder.values()) if type(holder) is not dict else holder.values()), _MOST_ITEMS
            )
        )
    elif isinstance(holder, list | tuple | collections.deque):
        yield from (("", value) for value in itertools.islice(reversed(holder), _MOST_ITEMS))
    elif not type(holder).__module__.startswith(("tensorflow.", "keras.src.backend", "_pytest")):
        yield from list(getattr(holder, "__dict__", {}).items())


def refuse(body: Any, graph: tf.Graph) -> None:
    """Raise if something that `body` can reach holds a tensor of its `graph`."""
    queue, seen = collections.deque([("body", body)]), {id(body)}
    returned = []
    while queue and len(seen) < _MOST_OBJECTS:
        place, holder = queue.popleft()
        for name, value in _references(holder):
            if isinstance(value, _ATOMS) or id(value) in seen:
                continue
            seen.add(id(value))
            if tf.is_symbolic_tensor(value) and _is_within(value.graph, graph):
                if place != "_losses" or value.op not in reader.ancestors(
                    [t.op for t in graph.outputs], set()
                ):
                    raise _refusal(name or place, holder, value)
                returned.append((holder, value))
            queue.append((name or place, value))
    # A layer's loss that the body has made part of its result is counted there.
    for losses, loss in returned:
        losses[:] = [other for other in losses if other is not loss]


def _is_within(inner: tf.Graph, graph: tf.Graph) -> bool:
    while inner is not graph and _tensorflow.is_function_graph(inner):
        inner = inner.outer_graph
    return inner is graph


def _refusal(place: str, holder: Any, tensor: tf.Tensor) -> UnsupportedError:
    way_out = "Return it from the body instead."
    # Keras would trip over these dead tensors at the next call, when the user has fixed the cause.
    if place == "_losses":
        place, way_out = "a layer's add_loss", "Return the loss from the body, and add it after the loop."
        holder.clear()
    elif place.endswith("dropout_mask"):
        way_out = "Use loopgrad.keras.RNN, or make the cell's masks before the loop with get_dropout_mask."
        for name in ("_dropout_mask", "_recurrent_dropout_mask"):
            if hasattr(holder, name):
                setattr(holder, name, None)
    return UnsupportedError(
        f"The tensor made at {stateful.source_line(tensor.op)} escapes from the body into {place}. "
        f"The body is traced, so outside it the tensor has no value. {way_out}"
    )
