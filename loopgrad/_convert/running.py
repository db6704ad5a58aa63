"""Traces a whole function under a conversion."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.notes import Note
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes
from loopgrad._convert import shares
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.interception import converting
from loopgrad._convert.plain_loops import FIRST_VARIABLE, PlainLoop, why_left
from loopgrad._convert.split_plans import Scope
from loopgrad._planner import call_sites
from loopgrad._planner.call_sites import LEFT, Left

_FROZEN = Left(
    "It is in a concrete or loaded function, which cannot be traced again. Call the Python function that it "
    "came from.",
    is_loss=True,
)


# On a graph: whether it is that of a function from `convert`.
IS_REWRITTEN = Note[bool]()


def run_function(call: Callable[[], Any], conversion: Conversion) -> Any:
    """Trace `call()` as all of a function, with its loops converted and its huge tensors split."""
    # A tape in this graph has recorded the ops as they are.
    if tf.executing_eagerly() or tf_settings.is_vectorizing() or tf_tapes.has_tape_within_function():
        return run_converted(call, conversion)
    IS_REWRITTEN.put(tf.compat.v1.get_default_graph(), True)
    scope = Scope(call_sites.expects_gradient(), may_fuse=tf_tapes.tape_is_active())
    whole, run = shares.shared(functools.partial(_run, call), call, replace(conversion, splits=True), scope)
    return whole.rewritten(run, scope)


def run_converted(
    call: Callable[[], Any], conversion: Conversion, rehearse: Callable[[], Any] | None = None
) -> Any:
    """`call()` in the current graph. To share a limit, it or else `rehearse` is traced apart first."""
    if tf.executing_eagerly():  # As after tf.config.run_functions_eagerly.
        return call()
    return shares.shared(functools.partial(_run, call), rehearse or call, conversion, None)[1]()


def shared_by_step(call: Callable[[], Any], conversion: Conversion) -> tuple[Conversion, Callable[[], Any]]:
    """Give the conversion for a graph that runs little but `call`, and `call` with its loops converted."""
    return shares.shared(functools.partial(_run, call), call, conversion, Scope(is_differentiated=False))


def _run(call: Callable[[], Any], conversion: Conversion) -> Any:
    with converting(conversion):
        # There a loop may have been left since no tape was active.
        return call() if conversion.needs_tape or context.now().is_plain else reported(call, conversion)


def reported(call: Callable[[], Any], conversion: Conversion) -> Any:
    """Make a call, and report the loops that stay as they are in the functions that it calls."""
    graph = tf.compat.v1.get_default_graph()
    earlier = len(graph.get_operations())
    result = call()
    for found in call_sites.find(graph.get_operations()[earlier:]):
        if found.is_plain_loop and found.callers and not found.is_under_custom_gradient:
            _report_earlier(found, conversion)
    return result


def _report_earlier(found: call_sites.Found, conversion: Conversion) -> None:
    """For a loop in a function that may have been traced before this call."""
    op, (cond, body) = found.op, tf_graphs.subgraphs(found.op)
    if left := LEFT.of(body):
        conversion.report(left)
    elif not (found.is_vectorized or tf_graphs.is_gradient_loop(op)):
        plain = PlainLoop(op.inputs, cond, body, list(op.inputs[FIRST_VARIABLE:]), None, back_prop=True)
        left = why_left(plain) or _FROZEN
        # The function itself is shared with other callers.
        conversion.report(LEFT.put(found.callers[0], left._replace(line=source.line_of(found.callers[0]))))
