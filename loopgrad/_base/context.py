"""What encloses the code that is running now, as far as loopgrad has to know. Each thread has its own."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True, eq=False)
class Drawing:
    """One trace for `Explanation.plot`."""

    # Whether `convert` is to change nothing.
    is_plain: bool
    # Each gradient adds its ops and their schedule.
    schedules: list[Any]


@dataclass(frozen=True)
class Context:
    # Whether NumPy's promotion rules count if they are set. They do for the user's code alone.
    promotes: bool = True
    # Whether the body of a loopgrad function is being traced.
    in_body: bool = False
    # Whether the graph is traced for its gradient although no tape may be active, as by `explain`.
    for_gradient: bool = False
    # While a body is differentiated, its graph and the names of the tensors that the wanted inputs reach.
    varying: tuple[Any, set[str]] | None = None
    # Whether it is `tf.gradients` that asks for a gradient. The graph must not change under its walk.
    walking_graph: bool = False
    # The memory limit of the loop whose body is being traced.
    memory_limit: int | None = None
    # The scopes of the enclosing calls of `override_gradients`.
    overrides: tuple[Any, ...] = ()
    # The call of `tf.while_loop` that `convert` follows.
    plain_loop: Any = None
    # Whether `convert` is writing ops of its own, which it must not convert in turn.
    is_rewriting: bool = False
    # The eager call of a converted Keras model.
    keras_call: Any = None
    # The converted Keras model whose training step is being traced.
    keras_step: Any = None
    # What has picked the function for its batch.
    keras_batches: Any = None
    # The attention layers that build no scores, each with its `jit_compile`.
    spared_layers: Mapping[Any, bool | str] = field(default_factory=dict)
    drawing: Drawing | None = None
    # For tests: whether each hit of a cache builds its entry again, and raises if the two differ.
    verifies_caches: bool = False

    @property
    def is_plain(self) -> bool:
        return self.drawing is not None and self.drawing.is_plain


_OUTERMOST = Context()
_current = contextvars.ContextVar("loopgrad", default=_OUTERMOST)
now = _current.get


@contextlib.contextmanager
def changed(**fields: Any) -> Iterator[None]:
    """Give these fields other values for the length of a block."""
    token = _current.set(replace(now(), **fields))
    try:
        yield
    finally:
        _current.reset(token)
