"""Steps in while TensorFlow traces or calls a function, to inline it or to rewrite it by itself."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LoopgradError
from loopgrad._base.notes import Mark, Note
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_settings, tf_tapes, tf_xla
from loopgrad._convert import active, copying, splitting
from loopgrad._convert.recomputing import budgets, gradients, nested_bytes
from loopgrad._convert.split_plans import Scope
from loopgrad._planner import call_sites, recomputation
from loopgrad._planner.call_sites import LEFT

# On a graph: whether the call that is being made there is to be inlined.
_IS_INLINING = Note[bool]()
# On a function's graph, the bytes that it makes. On its caller's, the bytes that all its calls have made.
_MADE, _CALLED = Note[int](), Note[int]()
# Wraps the Python function of each graph that is traced under no conversion, if anything does.
followers = list[Callable[[Callable[..., Any]], Callable[..., Any]]]()


def trace_key(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    key, more = original(*args, **kwargs), None if tf.executing_eagerly() else _reason_to_trace_apart()
    more = (more, drawing) if (drawing := context.now().drawing) else more
    return key if more is None else tf_functions.extended_trace_key(key, more)


def _reason_to_trace_apart() -> Hashable:
    """Give what a `tf.function` that is being called must not share a trace across, if anything.

    Where the user has not asked for a conversion here, it is traced again only if an earlier trace will not
    do. Its Python might give other seeds then.
    """
    conversion = active.current()
    if conversion and not conversion.is_unshared:
        return conversion, active.exemption()
    if followers and tf_settings.is_vectorizing():
        graphs = tf_functions.earlier_traces()
        has_loops = any(x.site for graph in graphs for x in call_sites.find(graph.get_operations()))
        return "vectorized" if has_loops or any(map(nested_bytes.has_plan, graphs)) else None
    if conversion and not active.exemption():
        found = (
            x for graph in tf_functions.earlier_traces() for x in call_sites.find(graph.get_operations())
        )
        loops = (tf_graphs.subgraphs(each.op)[1] for each in found if each.is_plain_loop)
        return conversion if not all(map(LEFT.of, loops)) else None
    return None


def _may_inline() -> bool:
    """In a body, the seeded ops of a function would pass for the body's own."""
    is_enclosed = tf_graphs.in_control_flow() or context.now().plain_loop or context.now().in_body
    return not is_enclosed


def trace_function(
    original: Callable[..., Any], name: str | None, python_func: Any, *args: Any, **kwargs: Any
) -> Any:
    """Rewrite a `tf.function` that cannot be inlined in its caller, or a branch that takes a gradient."""
    is_function, is_branch = "create_placeholders" in kwargs, "op_return_value" in kwargs
    is_own = Mark.KERNEL.value in (name or "") or context.now().in_body or context.now().is_rewriting
    if is_own or not (is_function or is_branch or tf_graphs.is_loop_body(kwargs.get("func_graph"))):
        return original(name, python_func, *args, **kwargs)
    conversion, may_inline, is_step = active.for_splitting(), _may_inline(), bool(context.now().plain_loop)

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
    elif not (conversion or is_step) and followers and not active.exemption():
        chosen = followers[0](python_func)
    return original(name, chosen, *args, **kwargs)


def _is_worth_inlining(function: tf.Graph, caller: tf.Graph) -> bool:
    """Tell whether a function has a part in huge tensors, or its caller has called much by now."""
    made = _MADE.of(function) or _MADE.put(function, budgets.made_bytes(function))
    called = _CALLED.put(caller, (_CALLED.of(caller) or 0) + made)
    return called >= recomputation.RECOMPUTED_BYTES // 16 or splitting.is_worth_inlining(function)


def plan_call(original: Callable[..., Any], function: Any, arguments: Any, order: int, is_eager: bool) -> Any:
    """Have a function that may hold much inlined, so that it is split and recomputed with its caller."""
    graph = tf.compat.v1.get_default_graph()
    is_wanted = (
        not is_eager
        and active.for_splitting()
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


def build_call(original: Callable[..., Any], function: Any, arguments: list[tf.Tensor], *rest: Any) -> Any:
    graph = tf.compat.v1.get_default_graph()
    if not _IS_INLINING.of(graph):
        return original(function, arguments, *rest)
    _IS_INLINING.put(graph, False)
    return copying.inlined(function, arguments)
