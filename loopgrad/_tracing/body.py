"""Calls the user's body under `tf.function`, and makes a step of its graph."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LoopgradValueError, UnsupportedError
from loopgrad._base.tensors import Values
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_tapes, tf_xla
from loopgrad._ir.keeping import Keeping
from loopgrad._ir.step import INDEX
from loopgrad._tracing import arrays, escapes, folding, reader, sharing
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.reader import View
from loopgrad._tracing.trace import Trace, TracedStep, warn_of_not_keeping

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
        "The body is traced, so it can only read an eager TensorArray that it closes over, and only one that "
        "its closure or attributes lead to. Pass the array in loop_vars, or close over its stack().",
    ),
    (
        "'retval_[^']*' (is|must|has)|branch must also have a return statement|(?s:retval_.*None values)",
        LoopgradValueError,
        "The body has a `return` under an `if` on a tensor. There every branch must return tensors of one "
        "structure and dtype, and none may return None. Assign to the results in the branches, and return "
        "them once at the end.",
    ),
)


def _concrete(function: Callable[..., Any], specs: list[tf.TensorSpec], xla: bool) -> Any:
    traced = functools.partial(tf_functions.traced, function, *specs, xla=xla)
    # An accumulator around the loop follows the body's ops too, although nothing uses those tangents. It
    # fails on conditionals and TensorArrays, and spoils nested functions and loops. Finding it is slow.
    try:
        concrete = traced()
        if not tf_tapes.sees_tangents(concrete.graph):
            return concrete
        accumulators = tf_tapes.active_accumulators()
    except Exception:
        if not (accumulators := tf_tapes.tape_is_active() and tf_tapes.active_accumulators()):
            raise
    with tf_tapes.paused(accumulators):
        return traced()


@contextlib.contextmanager
def _unstoppable(tapes: Sequence[tf.GradientTape]) -> Iterator[None]:
    """Refuse `stop_recording` on these tapes meanwhile. It would leave no mark in the body's graph."""

    def refuse() -> None:
        raise UnsupportedError(
            "The body calls stop_recording on a tape from outside it. The body is traced, so that would stop "
            "nothing. Put tf.stop_gradient on the results of that block instead."
        )

    for tape in tapes:
        tape.stop_recording = refuse
    try:
        yield
    finally:
        for tape in tapes:
            vars(tape).pop("stop_recording", None)


def trace_step(
    function: Callable[[Values], Values],
    specs: Mapping[str, tf.TensorSpec],
    captures: Captures,
    body: Any,
    xla: bool = False,
    keeping: Keeping = Keeping.ANY,
    as_outputs: Callable[[escapes.Escape], Values | None] = lambda _: None,
) -> TracedStep:
    """Trace `function`, which calls the user's `body`. With `xla`, it is known that XLA will run it.

    A tensor that the body leaves in a Python object is refused, unless `as_outputs` gives it a slot.
    """
    # TensorFlow's function objects are freed late, so this one must not hold the user's closure.
    pending = [function]
    slots: list[str] = []

    def flat(*tensors: tf.Tensor) -> list[tf.Tensor]:
        outputs = pending[0](dict(zip(specs, tensors)))
        slots[:] = outputs
        return list(outputs.values())

    @context.changed(in_body=True)
    def trace() -> Any:
        return _concrete(flat, list(specs.values()), xla)

    try:
        try:
            concrete = trace()
        except NotImplementedError:
            with arrays.readable(body):
                concrete = trace()
        reached = list(escapes.reachable(body))
        if tapes := [value for value, _, _ in reached if tf_tapes.is_recording_tape(value)]:
            with _unstoppable(tapes), arrays.readable(body):
                concrete = trace()
            reached = list(escapes.reachable(body))
    except (ValueError, TypeError, NotImplementedError) as error:
        for symptom, kind, cause in _CAUSES:
            if re.search(symptom, str(error)):
                raise kind(cause) from error
        raise
    finally:
        pending.clear()
    graph = concrete.graph
    concrete.set_external_captures([])
    outputs = dict(zip(slots, graph.outputs))
    for escape in escapes.found_in(reached, graph):
        if (taken := as_outputs(escape)) is None:
            escapes.refuse(escape)
        outputs |= taken or {}
    return step_of(graph, dict(zip(specs, graph.inputs)), outputs, captures, xla, keeping)


def step_of(
    graph: tf.Graph,
    inputs: Values,
    outputs: Values,
    captures: Captures,
    xla: bool,
    keeping: Keeping = Keeping.ANY,
) -> TracedStep:
    """The step between these tensors of a body's graph, which is loopgrad's to change from now on."""
    tf_graphs.refuse_export(graph.saving_errors)
    if INDEX in inputs:  # It is a loop.
        is_nested = context.now().in_body or tf_graphs.in_control_flow()
        arrays.gather_instead(graph, is_nested)
        # An eager call may close over other indices each time, and would be compiled for each.
        if tf.inside_function():
            folding.fold(graph)
    stateful = [op for op in graph.get_operations() if reader.may_have_effects(op)]
    xla = xla or tf_xla.in_xla_context()
    view = View(inputs, outputs, stateful, set(stateful), keeping & Keeping.IN_STACKS if xla else keeping)
    trace = Trace(graph, view, captures, xla)
    if keeping and any(reader.is_keep(node) for node in trace.body.step.program.walk()):
        warn_of_not_keeping("under XLA on an unknown shape, or within a further tf.while_loop")
    sharing.refuse_callbacks(trace.body.step, captures)
    sharing.refuse_second_handles(trace.body.step, captures, context.now().in_body)
    return TracedStep(trace.body.step, trace.body.sources, trace, lambda: view)
