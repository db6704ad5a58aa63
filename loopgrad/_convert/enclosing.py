"""Converts a `tf.function` that nobody has decorated: one that calls a converted model, or every one.

Splitting and recomputing need a graph whose trace has ended, so this follows each trace from its start.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.notes import Note
from loopgrad._base.tf_private import tf_graphs, tf_tapes
from loopgrad._convert import active, interception, running
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.recomputing import gradients
from loopgrad._convert.split_plans import Scope
from loopgrad._planner import call_sites


@dataclass
class _Trace:
    # What lasts until the trace ends.
    scopes: contextlib.ExitStack
    conversion: Conversion | None = None


_TRACE = Note[_Trace | None]()
# The conversion for every function, with what is to be told of each graph that it has been applied to.
_everywhere = list[tuple[Conversion, Callable[[tf.Graph, Callable[..., Any]], None]]]()


def follow() -> None:
    """Let the traces that start from now on be converted on request."""
    interception.follow_traces(_followed)


def convert_everything(
    conversion: Conversion, report: Callable[[tf.Graph, Callable[..., Any]], None]
) -> None:
    """From now on, convert each function that takes a gradient, or that is traced under a tape."""
    _everywhere[:] = [(replace(conversion, splits=True, needs_tape=True, is_unshared=True), report)]
    follow()


def may_request() -> bool:
    """Tell whether the current graph can be rewritten when its trace ends.

    A branch or the body of a loop can be only if it takes the gradient itself.
    """
    is_followed = _TRACE.of(tf.compat.v1.get_default_graph()) is not None
    return is_followed and (not tf_graphs.in_control_flow() or tf_tapes.has_tape_within_function())


def request(conversion: Conversion) -> None:
    """Have the current graph split and recomputed when its trace ends. Of several limits the least holds."""
    if trace := _TRACE.of(tf.compat.v1.get_default_graph()):
        trace.scopes.enter_context(interception.hooked())
        asked = filter(None, (trace.conversion, conversion))
        trace.conversion = min(asked, key=lambda each: (each.memory_limit is None, each.memory_limit))


def _warn_of_missed_loops(graph: tf.Graph, conversion: Conversion) -> None:
    for found in filter(call_sites.is_left, call_sites.find(graph.get_operations())):
        if not call_sites.LEFT.of(tf_graphs.subgraphs(found.op)[1]):
            conversion.warn(
                f"The memory limit does not bound the loop at {source.line_of(found.op)}, which was traced "
                "before anything showed its gradient. Wrap its function in loopgrad.convert."
            )


def _followed(python_func: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(python_func)
    def traced(*args: Any, **kwargs: Any) -> Any:
        graph, call = tf.compat.v1.get_default_graph(), functools.partial(python_func, *args, **kwargs)
        start, is_function = len(graph.get_operations()), not tf_graphs.in_control_flow()
        general, report = _everywhere[0] if _everywhere else (None, None)
        with contextlib.ExitStack() as scopes:
            trace = _Trace(scopes)
            _TRACE.put(graph, trace)
            scopes.callback(_TRACE.put, graph, None)
            if general:
                scopes.enter_context(interception.converting(general))
            results, around = call(), active.nearest()
        is_watched = is_function and tf_tapes.tape_is_active()
        takes_gradient = gradients.takes_gradient(graph)
        conversion = trace.conversion or (
            around if around and around.splits and (takes_gradient or is_watched) else None
        )
        if conversion is None or running.IS_REWRITTEN.of(graph) or not (is_function or takes_gradient):
            return results
        results = conversion.rewrite(
            start, results, Scope(is_watched or not takes_gradient, may_fuse=is_watched)
        )
        if general and general.memory_limit:
            _warn_of_missed_loops(graph, general)
        if report:
            report(graph, python_func)
        return results

    return traced
