"""Has the gradient of a converted function make again what it would otherwise keep.

If the function takes the gradient itself, its graph is rewired when its trace ends. Otherwise TensorFlow
derives a backward function as it always does, and that is rewired before the two are joined.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.errors import LoopgradValueError
from loopgrad._base.notes import Note
from loopgrad._base.target import Target
from loopgrad._base.tensors import is_inexact
from loopgrad._base.tf_private import tf_gradients, tf_graphs, tf_tapes
from loopgrad._base.units import format_bytes
from loopgrad._convert import joint_ops, rewriting_scope
from loopgrad._convert.joint_ops import JointOps
from loopgrad._convert.rewiring import Rewiring
from loopgrad._convert.traced_ops import has_effects
from loopgrad._ir import ops, sizes
from loopgrad._planner import call_sites, recomputation
from loopgrad._schedules.recomputing import ordering
from loopgrad._schedules.recomputing.run import Run
from loopgrad._schedules.schedule import Offload
from loopgrad._tracing import reader

# A sum becomes a running one if its addends hold this much, or this share of what waits for the gradient.
_SUMMED_BYTES, _SUMMED_SHARE = 2**22, 1 / 16
# What an unknown length is taken to be at first sight, and how much less then counts as worth recomputing.
_UNKNOWN_LENGTH, _IF_UNKNOWN = 2**10, 4


class Budget(NamedTuple):
    """What the gradient of a graph may hold, and where it runs."""

    limit: int | None
    offload: Offload | None
    target: Target
    in_xla: bool
    # Whether the graph is only a part of the function that the limit is for.
    is_nested: bool
    # Warns once, or raises under `strict=True`.
    warn: Callable[[str], None]


class Done(NamedTuple):
    """What has become of a gradient."""

    joint: JointOps
    run: Run


# On a graph: the ops that its own gradients have made, its budget, and its last plan.
_DERIVED, BUDGET, DONE = Note[set[tf.Operation]](), Note[Budget](), Note[Done]()


def noting_gradient(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Take a gradient, and note the ops that this adds to the current graph."""
    graph = tf.compat.v1.get_default_graph()
    if tf.executing_eagerly() or not tf_graphs.is_function_graph(graph):
        return original(*args, **kwargs)
    start = len(graph.get_operations())
    gradients = original(*args, **kwargs)
    (_DERIVED.of(graph) or _DERIVED.put(graph, set())).update(graph.get_operations()[start:])
    return gradients


def _is_derived(op: tf.Operation) -> bool:
    return any(each in (_DERIVED.of(each.graph) or ()) for each in (op, source.COPY_OF.of(op) or op))


def recompute(outputs: list[tf.Tensor], own: int, budget: Budget) -> list[tf.Tensor]:
    """Rewire the gradients in the current graph, and those that will be taken of it. Give its `outputs`.

    The user's code has made the first `own` ops. Loops over slices have come later.
    """
    graph = tf.compat.v1.get_default_graph()
    BUDGET.put(graph, budget)
    tf_gradients.follow_backward_functions(_rewire_backward)
    operations = graph.get_operations()
    backward = set(filter(_is_derived, operations[:own]))
    waiting = (tensor for op in backward for tensor in op.inputs if tensor.op not in backward)
    if not backward or not _may_hold(waiting, budget):
        return outputs
    order, late = _in_order(graph, outputs), set(operations[own:])
    for op, following in zip(order[-2::-1], order[::-1]):
        backward.update([op] if op in late and following in backward else ())
    joint = JointOps(order, backward, outputs, {}, budget.target)
    return _rewired(joint, outputs, outputs, budget, is_split=False)


def _rewire_backward(forward: tf.Graph, gradients: list[Any]) -> list[Any]:
    """Rewire the backward function of `forward`, which is the current graph. Give its `gradients`."""
    graph, budget = tf.compat.v1.get_default_graph(), BUDGET.of(forward)
    captured = (
        {inner.op: outer for outer, inner in graph.captures if getattr(outer, "graph", None) is forward}
        if budget
        else {}
    )
    if budget is None or not _may_hold(captured.values(), budget):
        return gradients

    are_watched = tf_tapes.watched_inputs(forward)

    def rewired() -> list[Any]:
        outputs = rewriting_scope.tensors_of(gradients)
        backward = _in_order(graph, outputs)
        taken = [captured[op] for op in backward if op in captured]
        order = [*_in_order(forward, [*forward.outputs, *taken]), *backward]
        joint = JointOps(order, set(backward), [*forward.outputs, *outputs], captured, budget.target)
        watched = zip(gradients, are_watched or [True] * len(gradients))
        wanted = rewriting_scope.tensors_of([gradient for gradient, is_watched in watched if is_watched])
        found = _rewired(joint, outputs, wanted, budget, is_split=True)
        used = {op for op in _in_order(graph, found)}
        tf_graphs.forget_captures(graph, [outer for inner, outer in captured.items() if inner not in used])
        return rewriting_scope.replaced(gradients, outputs, found)

    return rewriting_scope.attempt(
        rewired, gradients, f"The gradient of {forward.name} keeps all its tensors", budget.warn
    )


def _may_hold(tensors: Collection[tf.Tensor] | Any, budget: Budget) -> bool:
    """Tell quickly whether the tensors that wait for a gradient may be worth a plan."""
    computed = {id(t): t for t in tensors if t.op.inputs and t.op.type != "ReadVariableOp"}.values()
    held = sum(
        sizes.entries(t, _UNKNOWN_LENGTH) * t.dtype.size * (1 if t.shape.is_fully_defined() else _IF_UNKNOWN)
        for t in computed
        if t.dtype in ops.PLAIN
    )
    return held >= recomputation.RECOMPUTED_BYTES or budget.limit is not None


def _in_order(graph: tf.Graph, outputs: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """List the ops that effects or the `outputs` need, each behind its inputs."""
    operations = graph.get_operations()
    roots = [*filter(has_effects, operations), *(tensor.op for tensor in outputs)]
    needed = set(reader.ancestors(roots, set()))
    return reader.ancestors([op for op in operations if op in needed], set())


def _rewired(
    joint: JointOps, outputs: list[tf.Tensor], wanted: list[tf.Tensor], budget: Budget, is_split: bool
) -> list[tf.Tensor]:
    if not joint.run.turns or (run := _planned(joint, budget, is_split)) is None:
        return outputs
    rewiring = Rewiring(
        joint, run, [x for x in map(joint.value_of, wanted) if x is not None], budget.offload, budget.in_xla
    )
    rewiring.write()
    DONE.put(rewiring.forward, Done(joint, run))
    joint_ops.HELD.put(rewiring.backward, run.peak - run.waiting_bytes * is_split)
    values = map(joint.value_of, outputs)
    return [
        t if x is None or t.op in joint.captured else rewiring.tensors[x] for t, x in zip(outputs, values)
    ]


def _planned(joint: JointOps, budget: Budget, is_split: bool) -> Run | None:
    """Choose a schedule, or none if the gradient is better left as it is."""
    plain, limit = joint.run, budget.limit
    run = ordering.ordered(plain, _running_sums(joint))
    if limit is None or not joint.is_known or budget.is_nested:
        least = recomputation.RECOMPUTED_BYTES // (1 if joint.is_known else _IF_UNKNOWN)
        found = recomputation.unlimited(run) if plain.waiting_bytes >= least else None
        if found and found.peak > (1 - recomputation.LEAST_SAVING) * plain.peak:
            found = None
        return found
    loops = sum(found.site.working_bytes for found in call_sites.find(joint.operations) if found.site)
    run = replace(run.without_results(), is_held=is_split)
    found = recomputation.within(run, limit - loops, None)
    if found.peak + loops > limit:
        raise LoopgradValueError(
            f"memory_limit is {format_bytes(limit)}, but the gradient needs {format_bytes(found.peak + loops)}. The least limit that would do is {found.peak + loops}."
        )
    return found


def _running_sums(joint: JointOps) -> set[int]:
    """Find the sums of a gradient that would hold much until their last addend has come."""
    run, found = joint.run, set[int]()
    for op in run.ops:
        addition = joint.operations[op.number]
        if op.is_backward and addition.type == "AddN" and len(op.inputs) == len(addition.inputs) > 2:
            held = run.sizes[op.outputs[0]] * (len(op.inputs) - 2)
            if is_inexact(addition.outputs[0].dtype) and held >= min(
                _SUMMED_BYTES, _SUMMED_SHARE * run.waiting_bytes
            ):
                found.add(op.number)
    return found
