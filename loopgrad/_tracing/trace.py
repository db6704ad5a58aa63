"""Traces a body once, and keeps its graph open so that derivatives can be added to it.

Derivatives are taken in the body's own graph, before anything is made pure. There, custom gradients
find the tensors that they close over, and a gradient uses the very draws and reads of the forward ops.
"""

import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._cache import Cache
from loopgrad._errors import UnsupportedError
from loopgrad._tensors import Values, is_inexact
from loopgrad._tracing import escapes, reader
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.program import Gradient, Program
from loopgrad._tracing.step import Step, derivative_cache

in_body = contextvars.ContextVar("in_body", default=False)
# For each body seen eagerly, the hashes of its data constants; None for one that has changed.
_constants: Cache[list[str | None]] = Cache(256, len)
_LARGEST_SHAPE_CONSTANT = 128
# TensorFlow's errors about tracing, which would puzzle someone who never asked for any.
_CAUSES = {
    "only supports singleton tf.Variables": "The body creates a new variable or layer each time that it is "
    "called. Create it before the loop, and close over it.",
    "on an eager-mode TensorArray": "The body is traced, so it cannot close over an eager TensorArray. "
    "Pass the array in loop_vars, or close over its stack().",
}


@dataclasses.dataclass
class View:
    """A function within a trace's graph."""

    inputs: Values
    outputs: Values
    # The ops that matter without being needed, and those of them whose effects belong to this view.
    actors: list[tf.Operation]
    loud: set[tf.Operation]

    def add_input(self, slot: str, like: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
        if slot not in self.inputs:
            spec = like if isinstance(like, tf.TensorSpec) else reader.input_spec(like)
            self.inputs[slot] = tf.compat.v1.placeholder(spec.dtype, spec.shape)
        return self.inputs[slot]


class Trace:
    """A body's graph, and what it closes over."""

    def __init__(self, graph: tf.Graph, captures: Captures) -> None:
        self.graph, self.captures = graph, captures
        self.original = set(graph.get_operations())
        self.handles: set[str] = set()
        # Equal for bodies whose derivatives are sure to be equal. None if Python code has a say in them.
        self.identity: Hashable = None
        self.derivatives = derivative_cache(64)
        # For a `defun`, the trace of its backward function.
        self.backward: Cache[Step] = Cache(1, lambda step: step.key)
        self._reader = reader.Reader()
        weakref.finalize(self, _tensorflow.release_captures, graph)

    def read(self, view: View) -> Program:
        if self.graph.deferred_external_captures:
            raise UnsupportedError(
                "The body closes over a value that is only known at call time, as a parameter server's "
                "variables are. Read it before the loop and close over the tensor."
            )
        # A custom gradient may close over tensors that the forward ops never used.
        for external, internal in self.graph.captures:
            is_handle = internal.dtype == tf.resource
            slot = self.captures.slot(external, _tensorflow.variable_spec(internal) if is_handle else None)
            view.inputs[slot] = internal
            if is_handle:
                self.handles.add(slot)
        self.captures.adopt(self.graph.variables)
        return self._reader.read(
            view.inputs, list(view.outputs.values()), view.actors, view.loud, self.original
        )

    def extend(self, parent: View, build: Callable[[View], Any]) -> tuple[View, Any]:
        """A copy of `parent` after `build` has changed it. The new ops' effects belong to it."""
        view = View(dict(parent.inputs), dict(parent.outputs), list(parent.actors), set(parent.loud))
        known = len(self.graph.get_operations())

        def run() -> Any:
            with self.graph.as_default(), tf.name_scope(f"derivative{known}/"):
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
        return view, notes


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
        traced = tf.function(flat, autograph=False, jit_compile=xla or None)
        concrete = traced.get_concrete_function(*specs.values())
    except (ValueError, NotImplementedError) as error:
        for symptom, cause in _CAUSES.items():
            if symptom in str(error):
                raise UnsupportedError(cause) from error
        raise
    finally:
        in_body.reset(token)
        pending.clear()
    graph = concrete.graph
    concrete.set_external_captures([])
    escapes.refuse(body, graph)
    _tensorflow.refuse_export(graph.saving_errors)

    trace = Trace(graph, captures)
    actors = [op for op in graph.get_operations() if reader.may_act(op)]
    view = View(dict(zip(specs, graph.inputs)), dict(zip(slots, graph.outputs)), actors, set(actors))
    program = trace.read(view)
    if tf.executing_eagerly() and _lift_changing_constants(program, view, trace):
        program = trace.read(view)
    if not (program.has(Gradient.CUSTOM) or program.has(Gradient.LOOPGRAD)):
        # Gradient functions look at the values of small captured integers, such as axes.
        small = [t.op for t in view.inputs.values() if t.op.type == "Const" and not is_inexact(t.dtype)]
        values = tuple(op.get_attr("value").SerializeToString() for op in small)
        trace.identity = (
            program.digest,
            program.labels,
            tuple(slots),
            values,
            xla or _tensorflow.in_xla_context(),
        )
    return Step(program, tuple(slots), trace, lambda: view)


def _lift_changing_constants(program: Program, view: View, trace: Trace) -> bool:
    """Make inputs of the Python numbers and arrays that differ from an earlier call of the same body.

    Otherwise a lambda over an annealed temperature would be compiled again at every training step.
    """
    nodes = [
        node
        for node in program.nodes
        if node.type == "Const"
        and (is_inexact(node.specs[0].dtype) or node.specs[0].shape.num_elements() > _LARGEST_SHAPE_CONSTANT)
    ]
    hashes: list[str | None] = [program.hashes[node.name] for node in nodes]
    outline = program.summary(program.content(frozenset(node.name for node in nodes)))
    seen = _constants.get(outline, lambda: hashes)
    for position, node in enumerate(nodes):
        if seen[position] != hashes[position]:
            seen[position] = None
            value = tf.constant(tf.make_ndarray(node.attrs["value"].tensor), node.specs[0].dtype)
            view.inputs[trace.captures.slot(value)] = trace.graph.get_tensor_by_name(node.outputs[0])
    return None in seen
