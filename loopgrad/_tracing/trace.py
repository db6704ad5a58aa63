"""Traces a body once, and keeps its graph open so that derivatives can be added to it.

Derivatives are taken in the body's own graph, before anything is made pure. There, custom gradients
find the tensors that they close over, and a gradient uses the very draws and reads of the forward ops.
"""

import contextlib
import contextvars
import dataclasses
import re
import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._cache import Cache
from loopgrad._errors import LoopgradValueError, UnsupportedError
from loopgrad._tensors import Values
from loopgrad._tracing import connections, constants, escapes, reader
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.program import Gradient, Program
from loopgrad._tracing.step import Sources, Step, derivative_cache

in_body = contextvars.ContextVar("in_body", default=False)
# TensorFlow's errors about tracing, which would puzzle someone who never asked for any.
_CAUSES = (
    (
        "only supports singleton tf.Variables",
        UnsupportedError,
        "The body creates a new variable or layer each time that it is called. Create it before the loop, "
        "and close over it.",
    ),
    (
        "on an eager-mode TensorArray",
        UnsupportedError,
        "The body is traced, so it cannot close over an eager TensorArray. Pass the array in loop_vars, or "
        "close over its stack().",
    ),
    (
        "'retval_[^']*' (is|must|has)|branch must also have a return statement|(?s:retval_.*None values)",
        LoopgradValueError,
        "The body has a `return` under an `if` on a tensor. There every branch must return tensors of one "
        "structure and dtype, and none may return None. Assign to the results in the branches, and return "
        "them once at the end.",
    ),
)


@dataclasses.dataclass
class View:
    """A function within a trace's graph."""

    inputs: Values
    outputs: Values
    # The ops that matter without being needed, and those of them whose effects belong to this view.
    actors: list[tf.Operation]
    loud: set[tf.Operation]

    def sources(self) -> Sources:
        found = connections.sources(self.inputs, self.outputs.values())
        return {slot: found.get(tensor.name, frozenset()) for slot, tensor in self.outputs.items()}

    def add_input(self, slot: str, like: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
        if slot not in self.inputs:
            spec = like if isinstance(like, tf.TensorSpec) else reader.input_spec(like)
            self.inputs[slot] = tf.compat.v1.placeholder(spec.dtype, spec.shape)
        return self.inputs[slot]


class Trace:
    """A body's graph, and what it closes over."""

    def __init__(self, graph: tf.Graph, captures: Captures, xla: bool) -> None:
        # With `xla`, the body was traced for XLA, and so are its derivatives.
        self.graph, self.captures, self.xla = graph, captures, xla
        self.original = set(graph.get_operations())
        self.handles: set[str] = set()
        # Equal for bodies whose derivatives are sure to be equal. None if Python code has a say in them.
        self.identity: Hashable = None
        self.has_custom_gradient = False
        # The body's digest, before any of its constants became an input.
        self.digest = ""
        # The constants whose values are no part of the identity, until they are hidden from gradients.
        self.to_hide: list[tf.Tensor] = []
        self.derivatives = derivative_cache(64)
        # For a `defun`, the trace of its backward function.
        self.backward: Cache[Step] = Cache(1, lambda step: step.key)
        self._reader = reader.Reader()
        weakref.finalize(self, _tensorflow.release_captures, graph)

    def _add_captures(self, view: View) -> None:
        """A custom gradient may close over tensors that the forward ops never used."""
        if self.graph.deferred_external_captures:
            raise UnsupportedError(
                "The body closes over a value that is only known at call time, as a parameter server's "
                "variables are. Read it before the loop and close over the tensor."
            )
        for external, internal in self.graph.captures:
            is_handle = internal.dtype == tf.resource
            slot = self.captures.slot(external, _tensorflow.variable_spec(internal) if is_handle else None)
            view.inputs[slot] = internal
            if is_handle:
                self.handles.add(slot)
        self.captures.adopt(self.graph.variables)
        self.captures.controls |= {id(op): op for op in _tensorflow.outside_controls(self.graph)}

    def read(self, view: View) -> Program:
        self._add_captures(view)
        return self._reader.read(
            view.inputs, list(view.outputs.values()), view.actors, view.loud, self.original
        )

    def extend(self, parent: View, build: Callable[[View], Any]) -> tuple[View, Any]:
        """A copy of `parent` after `build` has changed it. The new ops' effects belong to it."""
        view = View(dict(parent.inputs), dict(parent.outputs), list(parent.actors), set(parent.loud))
        while self.to_hide:
            self._reader.hiders.add(constants.hide(self.to_hide.pop(), self.original))
        known = len(self.graph.get_operations())

        def run() -> Any:
            target = _tensorflow.xla_context() if self.xla else contextlib.nullcontext()
            with self.graph.as_default(), target, tf.name_scope(f"derivative{known}/"):
                notes = build(view)
                view.outputs = {slot: tf.identity(tensor) for slot, tensor in view.outputs.items()}
            return notes

        if any(map(_tensorflow.has_tangent, view.inputs.values())):
            # Forward accumulators would follow the new ops, and nested ones crash on some. They belong to
            # their thread. Stopping them here would stop a custom gradient's own tape too.
            with ThreadPoolExecutor(1) as pool:
                notes = pool.submit(contextvars.copy_context().run, run).result()
        else:
            notes = run()
        added = [op for op in self.graph.get_operations()[known:] if reader.may_act(op)]
        view.actors += added
        view.loud |= set(added)
        self._add_captures(view)
        return view, notes


def _concrete(function: Callable[..., Any], specs: list[tf.TensorSpec], xla: bool) -> Any:
    def traced() -> Any:
        return tf.function(function, autograph=False, jit_compile=xla or None).get_concrete_function(*specs)

    try:
        return traced()
    except Exception:
        # An accumulator around the loop follows the body's ops too, although nothing uses those tangents.
        # It fails on conditionals and TensorArrays.
        if not (accumulators := _tensorflow.tape_is_active() and _tensorflow.active_accumulators()):
            raise
    with _tensorflow.paused(accumulators):
        return traced()


def trace_step(
    function: Callable[[Values], Values],
    specs: Mapping[str, tf.TensorSpec],
    captures: Captures,
    body: Any,
    xla: bool = False,
) -> Step:
    """Trace `function`, which calls the user's `body`. With `xla`, it is known that XLA will run it."""
    # TensorFlow's function objects are freed late, so this one must not hold the user's closure.
    pending = [function]
    slots: list[str] = []

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs = pending[0](dict(zip(specs, tensors)))
        slots[:] = outputs
        return list(outputs.values())

    token = in_body.set(True)
    try:
        concrete = _concrete(flat, list(specs.values()), xla)
    except (ValueError, TypeError, NotImplementedError) as error:
        for symptom, kind, cause in _CAUSES:
            if re.search(symptom, str(error)):
                raise kind(cause) from error
        raise
    finally:
        in_body.reset(token)
        pending.clear()
    graph = concrete.graph
    concrete.set_external_captures([])
    escapes.refuse(body, graph)
    _tensorflow.refuse_export(graph.saving_errors)

    trace = Trace(graph, captures, xla or _tensorflow.in_xla_context())
    actors = [op for op in graph.get_operations() if reader.may_act(op)]
    view = View(dict(zip(specs, graph.inputs)), dict(zip(slots, graph.outputs)), actors, set(actors))
    program = trace.read(view)
    trace.digest = program.digest
    if tf.executing_eagerly() and (changing := constants.changing(program)):
        view.inputs |= {captures.slot(value): graph.get_tensor_by_name(n) for n, value in changing.items()}
        program = trace.read(view)
    sources, trace.has_custom_gradient = view.sources(), program.has(Gradient.CUSTOM)
    if not (trace.has_custom_gradient or program.has(Gradient.LOOPGRAD)):
        visible = constants.visible(graph, view.inputs.values())
        trace.identity = program.digest, tuple(sources.items()), visible, trace.xla
        trace.to_hide = constants.data(view.inputs.values())
    return Step(program, sources, trace, lambda: view)
