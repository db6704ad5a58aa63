"""Steps in while TensorFlow traces a loop, and converts it unless it has to stay."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LimitError, LoopgradError, LoopgradValueError
from loopgrad._base.target import Target
from loopgrad._base.tf_private import tf_functions, tf_settings
from loopgrad._convert import active, adoption, plain_loops
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.plain_loops import PlainLoop
from loopgrad._convert.recomputing import budgets, nested_bytes
from loopgrad._convert.split_plans import Scope
from loopgrad._engines.loop import Options
from loopgrad._ir import sizes
from loopgrad._planner import limits
from loopgrad._planner.call_sites import LEFT, Left
from loopgrad._planner.carried import is_compiled
from loopgrad._planner.schedules import DEFAULT_CHECKPOINTS
from loopgrad._runtime.offloading.conditions import usable

# A loop within another offloads only if it would otherwise store this much.
_OFFLOADED_INNER_BYTES = 2**24


@dataclass
class _Call:
    """One call of `tf.while_loop`."""

    conversion: Conversion
    graph: tf.Graph
    arguments: dict[str, Any]
    # Whether another loop that may be converted encloses it.
    is_nested: bool
    left: Left | None = None
    is_built: bool = False

    def options(self, name: str = "") -> Options:
        limit = None if self.is_nested else self.conversion.memory_limit
        if limit and self.conversion.is_unshared:
            limit = max((limit - self.taken_bytes) // 2, 1)
        return Options(name, self.conversion.jit_compile, limit, Target.current(), gives_zeros=True)

    @functools.cached_property
    def taken_bytes(self) -> int:
        """What the earlier loops of the graph hold."""
        return sum(budgets.loop_bytes(self.graph))


class _AbandonedError(Exception):
    """Converting failed after it had changed the loop's graphs."""


def trace_loop(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (conversion := active.for_loop()) is None or context.now().is_plain:
        return original(*args, **kwargs)
    bound, outer = inspect.signature(original).bind(*args, **kwargs), context.now().plain_loop
    bound.apply_defaults()
    graph = tf.compat.v1.get_default_graph()
    call = _Call(conversion, graph, bound.arguments, is_nested=outer is not None, left=active.exemption())
    if conversion.splits and not call.left:
        body, scope = bound.arguments["body"], Scope(is_differentiated=True, is_step=True, is_nested=True)
        bound.arguments["body"] = lambda *state: conversion.rewritten(functools.partial(body, *state), scope)
        args, kwargs = bound.args, bound.kwargs
    with context.changed(plain_loop=call):
        with limits.enclosing(call.options()), contextlib.suppress(_AbandonedError):
            return original(*args, **kwargs)
        call.is_built, v1 = False, tf.compat.v1
        with v1.variable_scope(v1.get_variable_scope(), reuse=v1.AUTO_REUSE, auxiliary_name_scope=False):
            return original(*args, **kwargs)


def build_loop(
    original: Callable[..., Any], inputs: list[tf.Tensor], cond: tf.Graph, body: tf.Graph, **options: Any
) -> Any:
    if nested_bytes.HELD.of(body) or nested_bytes.has_plan(body):  # Its plan is for one step at a time.
        options["parallel_iterations"] = 1
    call = context.now().plain_loop
    # The gradient of a loop comes here too.
    if call is None or call.is_built or tf.compat.v1.get_default_graph() is not call.graph:
        return original(inputs, cond, body, **options)
    call.is_built, given = True, call.arguments
    variables = tf_functions.flat_loop_variables(given["loop_vars"])
    plain = PlainLoop(inputs, cond, body, variables, given["maximum_iterations"], given["back_prop"])
    if call.left is active.UNLESS_NEEDED and plain_loops.cannot_be_vectorized(plain):
        call.left = None
    with tf_settings.promotion(False):
        if (left := call.left or plain_loops.why_left(plain, is_compiled(call.options()))) is None:
            return _adopted(call, plain)
    call.conversion.report(LEFT.put(body, left._replace(line=plain.line)))
    return original(inputs, cond, body, **options)


@context.changed(is_rewriting=True)
def _adopted(call: _Call, plain: PlainLoop) -> list[tf.Tensor]:
    try:
        options = call.options(plain_loops.maker(plain.inputs[0].op))
        carry_bytes = sum(sizes.size(plain.inputs[i]) for i in plain.positions)
        if not call.is_nested or carry_bytes * DEFAULT_CHECKPOINTS >= _OFFLOADED_INNER_BYTES:
            options = replace(options, offload=usable(call.conversion.offload))
        results, is_limited = adoption.adopted(plain, options, call.conversion.checkpoints)
    except LoopgradValueError as error:  # The user's own options cannot be met.
        if isinstance(error, LimitError) and call.conversion.is_unshared:
            needed = call.taken_bytes + 2 * error.needed
            raise limits.exceeded(
                call.conversion.memory_limit or 0, f"the loop at {plain.line}", needed
            ) from error
        raise
    except Exception as error:
        reason = str(error) if isinstance(error, LoopgradError) else f"{type(error).__name__}: {error}"
        call.left = Left(reason, is_loss=True)
        raise _AbandonedError from error
    if not (is_limited or tf_settings.is_exporting()):
        message = (
            f"memory_limit cannot bound the loop at {plain.line}, whose shapes are unknown while tracing. "
            "Give all the batches one size, as with drop_remainder=True, or set checkpoints instead."
        )
        call.conversion.warn(message)
    return results
