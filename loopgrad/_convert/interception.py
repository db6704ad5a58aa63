"""Steps in while TensorFlow traces a loop or a function, for the graphs that ask for it and no others.

TensorFlow's functions are replaced while some thread converts, and two of them for good after
`follow_traces`. For other graphs they act as before.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.tf_private import tf_functions, tf_gradients
from loopgrad._convert import active, cudnn, function_hooks, hooks, loop_hooks
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.recomputing import gradients

_REPLACEMENTS: dict[tuple[Any, str], Callable[..., Any]] = {
    tf_functions.TRACE_KEY: function_hooks.trace_key,
    tf_functions.FUNCTION_TRACER: function_hooks.trace_function,
    tf_functions.CALL_PLANNER: function_hooks.plan_call,
    tf_functions.CALL_BUILDER: function_hooks.build_call,
    tf_functions.LOOP_TRACER: loop_hooks.trace_loop,
    tf_functions.LOOP_BUILDER: loop_hooks.build_loop,
    tf_gradients.TAPE_WALKER: gradients.noting_gradient,
    tf_gradients.GRAPH_WALKER: gradients.noting_gradient,
}


@contextlib.contextmanager
def hooked() -> Iterator[None]:
    """Have the replacements in place. By themselves they only note which ops belong to a gradient."""
    replacements = _REPLACEMENTS | cudnn.replacements(active.for_layer)
    hooks.hold(replacements, 1)
    try:
        yield
    finally:
        hooks.hold(replacements, -1)


def follow_traces(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, trace `wrap(f)` for each function, branch or loop body `f` that is not converted."""
    if wrap not in function_hooks.followers:
        function_hooks.followers.append(wrap)
        places = tf_functions.FUNCTION_TRACER, tf_functions.TRACE_KEY
        hooks.hold({place: _REPLACEMENTS[place] for place in places}, 1)


@contextlib.contextmanager
def converting(conversion: Conversion) -> Iterator[None]:
    """Convert the loops that are traced in the current graph, or within it, by any thread."""
    # A strategy's replicas are threads that take turns on one graph.
    graph = tf.compat.v1.get_default_graph()
    stack = active.CONVERSIONS.put(graph, active.CONVERSIONS.of(graph) or [])
    stack.append(conversion)
    # tf.scan and its like set this for the whole thread, and do not put it back if their loop raises.
    scope = tf.compat.v1.get_variable_scope()
    caching_device = scope.caching_device
    try:
        with hooked(), context.changed(for_gradient=context.now().for_gradient or not conversion.needs_tape):
            yield
    finally:
        scope.set_caching_device(caching_device)
        stack.pop()
