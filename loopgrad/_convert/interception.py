"""Steps in while TensorFlow traces a loop or a function, for the graphs that ask for it and no others.

TensorFlow's functions are replaced while some thread converts, and two of them for good after
`follow_traces`. For other graphs they act as before.
"""

import collections
import contextlib
import functools
import inspect
import itertools
import threading
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.errors import LimitError, LoopgradError, LoopgradValueError
from loopgrad._base.notes import Mark, Note
from loopgrad._base.target import Target
from loopgrad._base.tf_private import tf_functions, tf_gradients, tf_graphs, tf_settings, tf_tapes, tf_xla
from loopgrad._convert import (
    adoption,
    copying,
    cudnn,
    plain_loops,
    splitting,
)
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.plain_loops import PlainLoop
from loopgrad._convert.recomputing import budgets, gradients, nested_bytes
from loopgrad._convert.split_plans import Scope
from loopgrad._engines.loop import Options
from loopgrad._ir import sizes
from loopgrad._planner import call_sites, limits, recomputation
from loopgrad._planner.call_sites import LEFT, Left
from loopgrad._planner.carried import is_compiled
from loopgrad._planner.schedules import DEFAULT_CHECKPOINTS
from loopgrad._runtime.offloading.conditions import usable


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


# A loop within another offloads only if it would otherwise store this much.
_OFFLOADED_INNER_BYTES = 2**24
# Such a loop is converted only if TensorFlow could not vectorize its gradient.
_UNLESS_NEEDED = Left("It is vectorized together with its gradient.")
_WALKERS = {"gradients", "hessians"}
_CONVERSIONS = Note[list[Conversion]]()
# On a graph: whether the call that is being made there is to be inlined.
_IS_INLINING = Note[bool]()
# On a function's graph, the bytes that it makes. On its caller's, the bytes that all its calls have made.
_MADE, _CALLED = Note[int](), Note[int]()
_lock, _originals, _users = threading.Lock(), dict[Any, Any](), collections.Counter[Any]()
# Wraps the Python function of each graph that is traced under no conversion, if anything does.
_followers = list[Callable[[Callable[..., Any]], Callable[..., Any]]]()


def _hook(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    hook = tf_settings.without_autograph(functools.partial(replacement, original))
    vars(hook)["loopgrad_original"] = original
    return hook


def unhooked(function: Any) -> Any:
    """Give the function that a hook stands for, or any other as it is."""
    return getattr(function, "loopgrad_original", function)


def _hold(places: Mapping[Any, Callable[..., Any]], count: int) -> None:
    """Count the users of some replacements. The first puts each in its place, and the last takes it out."""
    with _lock:
        for place in places:
            if not _users[place]:
                _originals[place] = getattr(*place)
                setattr(place[0], place[1], _hook(places[place], _originals[place]))
            _users[place] += count
            if not _users[place]:
                setattr(place[0], place[1], _originals[place])


@contextlib.contextmanager
def hooked() -> Iterator[None]:
    """Have the replacements in place. By themselves they only note which ops belong to a gradient."""
    replacements = _REPLACEMENTS | cudnn.replacements(_for_layer)
    _hold(replacements, 1)
    try:
        yield
    finally:
        _hold(replacements, -1)


def follow_traces(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """From now on, trace `wrap(f)` for each function, branch or loop body `f` that is not converted."""
    if wrap not in _followers:
        _followers.append(wrap)
        _hold({tf_functions.FUNCTION_TRACER: _trace_function, tf_functions.TRACE_KEY: _trace_key}, 1)


@contextlib.contextmanager
def converting(conversion: Conversion) -> Iterator[None]:
    """Convert the loops that are traced in the current graph, or within it, by any thread."""
    # A strategy's replicas are threads that take turns on one graph.
    graph = tf.compat.v1.get_default_graph()
    stack = _CONVERSIONS.put(graph, _CONVERSIONS.of(graph) or [])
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


def nearest_conversion() -> Conversion | None:
    """Find the conversion of the nearest graph that has one. loopgrad's own loops are not converted."""
    graph = None if context.now().is_rewriting else tf.compat.v1.get_default_graph()
    while graph is not None and not getattr(graph, "name", "").startswith(Mark.KERNEL.value):
        if conversions := _CONVERSIONS.of(graph):
            return conversions[-1]
        graph = getattr(graph, "outer_graph", None)
    return None


def _current() -> Conversion | None:
    conversion = nearest_conversion()
    return conversion if conversion and (not conversion.needs_tape or tf_tapes.tape_is_active()) else None


def _for_loop() -> Conversion | None:
    """Give the conversion for a loop. In a whole script, a caller that names `gradients` counts as a tape.

    `tf.gradients` shows only afterwards which loops it needs, and a second trace could change seeded numbers.
    """
    if current := _current():
        return current
    if (conversion := nearest_conversion()) is None or not conversion.is_unshared:
        return None
    codes = (frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe()))
    callers = itertools.takewhile(lambda code: code is not tf_functions.traced.__code__, codes)
    is_named = (source.may_be_users(x.co_filename) and not _WALKERS.isdisjoint(x.co_names) for x in callers)
    return conversion if any(is_named) else None


def _for_layer() -> Conversion | None:
    """Give the conversion that would take the loop of a recurrent layer."""
    return None if _exemption() or context.now().is_plain else _for_loop()


def _exemption() -> Left | None:
    """Why no loop that is traced now is to be converted."""
    if tf_settings.is_under_custom_gradient():
        return Left("It is under a custom gradient.")
    if not tf_settings.is_vectorizing():
        return None
    is_taped = tf_tapes.tape_is_active() and tf_tapes.has_tape_within(tf_settings.VECTORIZER)
    return _UNLESS_NEEDED if is_taped else Left("It is vectorized, or serves to vectorize.")


def _trace_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    key, more = original(*args, **kwargs), None if tf.executing_eagerly() else _reason_to_trace_apart()
    more = (more, drawing) if (drawing := context.now().drawing) else more
    return key if more is None else tf_functions.extended_trace_key(key, more)


def _reason_to_trace_apart() -> Hashable:
    """Give what a `tf.function` that is being called must not share a trace across, if anything.

    Where the user has not asked for a conversion here, it is traced again only if an earlier trace will not
    do. Its Python might give other seeds then.
    """
    conversion = _current()
    if conversion and not conversion.is_unshared:
        return conversion, _exemption()
    if _followers and tf_settings.is_vectorizing():
        graphs = tf_functions.earlier_traces()
        has_loops = any(x.site for graph in graphs for x in call_sites.find(graph.get_operations()))
        return "vectorized" if has_loops or any(map(nested_bytes.has_plan, graphs)) else None
    if conversion and not _exemption():
        found = (
            x for graph in tf_functions.earlier_traces() for x in call_sites.find(graph.get_operations())
        )
        loops = (tf_graphs.subgraphs(each.op)[1] for each in found if each.is_plain_loop)
        return conversion if not all(map(LEFT.of, loops)) else None
    return None


def _trace_loop(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (conversion := _for_loop()) is None or context.now().is_plain:
        return original(*args, **kwargs)
    bound, outer = inspect.signature(original).bind(*args, **kwargs), context.now().plain_loop
    bound.apply_defaults()
    graph = tf.compat.v1.get_default_graph()
    call = _Call(conversion, graph, bound.arguments, is_nested=outer is not None, left=_exemption())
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


def _build_loop(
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
    if call.left is _UNLESS_NEEDED and plain_loops.cannot_be_vectorized(plain):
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


def splitting_conversion() -> Conversion | None:
    """Give the conversion that will split and recompute the ops being made, if there is one."""
    conversion = _current()
    return conversion if conversion and conversion.splits and not _exemption() else None


def _may_inline() -> bool:
    """In a body, the seeded ops of a function would pass for the body's own."""
    is_enclosed = tf_graphs.in_control_flow() or context.now().plain_loop or context.now().in_body
    return not is_enclosed


def _trace_function(
    original: Callable[..., Any], name: str | None, python_func: Any, *args: Any, **kwargs: Any
) -> Any:
    """Rewrite a `tf.function` that cannot be inlined in its caller, or a branch that takes a gradient."""
    is_function, is_branch = "create_placeholders" in kwargs, "op_return_value" in kwargs
    is_own = Mark.KERNEL.value in (name or "") or context.now().in_body or context.now().is_rewriting
    if is_own or not (is_function or is_branch or tf_graphs.is_loop_body(kwargs.get("func_graph"))):
        return original(name, python_func, *args, **kwargs)
    conversion, may_inline, is_step = splitting_conversion(), _may_inline(), bool(context.now().plain_loop)

    def is_apart(graph: tf.Graph) -> bool:
        return tf_xla.in_xla_context() or not (may_inline and copying.has_plain_ops(graph))

    def traced(*given: Any, **named: Any) -> Any:
        assert conversion
        is_wanted = is_apart if is_function else gradients.takes_gradient
        scope = Scope(is_function, is_step=is_step, is_wanted=is_wanted, is_nested=True)
        return conversion.rewritten(functools.partial(python_func, *given, **named), scope)

    chosen = python_func
    if conversion and (is_function or is_branch):
        chosen = functools.wraps(python_func)(traced)
    elif not (conversion or is_step) and _followers and not _exemption():
        chosen = _followers[0](python_func)
    return original(name, chosen, *args, **kwargs)


def _is_worth_inlining(function: tf.Graph, caller: tf.Graph) -> bool:
    """Tell whether a function has a part in huge tensors, or its caller has called much by now."""
    made = _MADE.of(function) or _MADE.put(function, budgets.made_bytes(function))
    called = _CALLED.put(caller, (_CALLED.of(caller) or 0) + made)
    return called >= recomputation.RECOMPUTED_BYTES // 16 or splitting.is_worth_inlining(function)


def _plan_call(
    original: Callable[..., Any], function: Any, arguments: Any, order: int, is_eager: bool
) -> Any:
    """Have a function that may hold much inlined, so that it is split and recomputed with its caller."""
    graph = tf.compat.v1.get_default_graph()
    is_wanted = (
        not is_eager
        and splitting_conversion()
        and _may_inline()
        and _is_worth_inlining(function.graph, graph)
    )
    if (
        is_wanted
        and copying.can_be_inlined(function.inference_fn)
        and not any(map(tf_tapes.has_tangent, arguments))
    ):
        # An eager tape gets its gradient as a function of its own. In a graph it would need the call's op.
        with contextlib.suppress(LookupError, LoopgradError):
            planned = original(function, arguments, order, True)
            _IS_INLINING.put(graph, True)
            return planned
    return original(function, arguments, order, is_eager)


def _build_call(original: Callable[..., Any], function: Any, arguments: list[tf.Tensor], *rest: Any) -> Any:
    graph = tf.compat.v1.get_default_graph()
    if not _IS_INLINING.of(graph):
        return original(function, arguments, *rest)
    _IS_INLINING.put(graph, False)
    return copying.inlined(function, arguments)


_REPLACEMENTS: dict[tuple[Any, str], Callable[..., Any]] = {
    tf_functions.TRACE_KEY: _trace_key,
    tf_functions.FUNCTION_TRACER: _trace_function,
    tf_functions.CALL_PLANNER: _plan_call,
    tf_functions.CALL_BUILDER: _build_call,
    tf_functions.LOOP_TRACER: _trace_loop,
    tf_functions.LOOP_BUILDER: _build_loop,
    tf_gradients.TAPE_WALKER: gradients.noting_gradient,
    tf_gradients.GRAPH_WALKER: gradients.noting_gradient,
}
