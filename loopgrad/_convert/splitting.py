"""Rewires a graph that is being traced, so that its huge tensors are computed in slices.

The ops that made them stay in the graph, where nothing needs them any more. They define each loop's gradient.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base import errors
from loopgrad._base.tensors import Values
from loopgrad._base.tf_private import tf_graphs
from loopgrad._convert import rewriting_scope, split_plans, split_reports
from loopgrad._convert.slice_calls import SliceCall, Worth
from loopgrad._convert.split_gradients import Fusion, Pullback
from loopgrad._convert.split_plans import Plan, Scope
from loopgrad._convert.split_reports import Done
from loopgrad._convert.traced_ops import is_pure
from loopgrad._engines.loop import Options
from loopgrad._ir import ops, sizes
from loopgrad._planner import splits
from loopgrad._planner.splits import Loop, Splitting

# So many tensors that hold little more than the least are too small for slices. They are recomputed.
_MOST_TENSORS = 16


def _may_hold(least: int, operations: Sequence[tf.Operation], given: Sequence[tf.Tensor] = ()) -> bool:
    """Tell quickly whether the large tensors that these ops make, or are given, may have so many bytes."""
    makers = (
        op for op in operations if op.inputs and op.type not in ops.VIEWS and op.type != "ReadVariableOp"
    )
    made = [tensor for op in makers for tensor in op.outputs if tensor.dtype in ops.PLAIN]
    made += [tensor for tensor in given if tensor.dtype in ops.PLAIN]
    if any(not t.shape.is_fully_defined() and t.shape.rank not in (0, 1) for t in made):
        return True
    large = [size for size in map(sizes.size, made) if size >= splits.SLICED_BYTES]
    return bool(large) and sum(large) >= least and max(large) >= least // _MOST_TENSORS


def is_worth_inlining(graph: tf.Graph) -> bool:
    """Tell whether a function may make or take a part of what its caller would split."""
    calls = (op for op in graph.get_operations() if ops.has(op, ops.CALL))
    nested = (inner for op in calls for inner in tf_graphs.subgraphs(op))
    return _may_hold(splits.SPLIT_BYTES // 16, graph.get_operations(), graph.inputs) or any(
        map(is_worth_inlining, nested)
    )


def may_split(start: int, limit: int | None) -> bool:
    """Tell quickly whether the ops of the current graph from position `start` on may be worth splitting."""
    return _may_hold(splits.least_bytes(limit), tf.compat.v1.get_default_graph().get_operations()[start:])


def split(
    start: int, outputs: list[tf.Tensor], options: Options, scope: Scope, warn: Callable[[str], None]
) -> tuple[list[tf.Tensor], list[Done]]:
    """Split those ops, and give the `outputs` as they are then."""
    outcome = f"The large tensors of {tf.compat.v1.get_default_graph().name} stay whole"
    rewrite = functools.partial(_split, start, outputs, options, scope)
    return rewriting_scope.attempt(rewrite, (outputs, list[Done]()), outcome, warn)


def _split_again(start: int, gradients: Any, options: Options) -> Any:
    """Split a gradient. Only what stays whole there is news."""
    if not may_split(start, options.memory_limit):
        return gradients
    outputs = rewriting_scope.tensors_of(gradients)
    found, done = split(start, outputs, options, Scope(is_differentiated=True), errors.warn)
    split_reports.note([each for each in done if each.reason])
    return rewriting_scope.replaced(gradients, outputs, found)


def _split(
    start: int, outputs: list[tf.Tensor], options: Options, scope: Scope
) -> tuple[list[tf.Tensor], list[Done]]:
    plan = split_plans.planned(start, outputs, options, scope)
    outputs, fusion = plan.traced.outputs, Fusion.of(plan, options, _split_again) if scope.may_fuse else None
    joint = fusion and split_plans.planned(start, [*outputs, *fusion.needed], options, scope)
    if fusion and joint and joint.splittings:
        everything, done = _rewire(joint, options)
        value = fusion.bound(everything[len(outputs) :])
        outputs = [value if old.name == fusion.value else new for old, new in zip(outputs, everything)]
    else:
        outputs, done = _rewire(plan, options)
    for draw in plan.draws:  # TensorFlow may run a random op although nothing needs it.
        tf_graphs.replace_input(draw, 0, tf.zeros_like(draw.inputs[0]))
    return outputs, done


def _rewire(plan: Plan, options: Options) -> tuple[list[tf.Tensor], list[Done]]:
    """Call the planned loops, and give their results to the ops that need them."""
    traced, current = plan.traced, dict(plan.traced.tensors)
    loops = {loop.nodes[0]: (loop, each) for each in plan.splittings for loop in each.loops}
    calls: dict[str, list[SliceCall]] = {each.largest: [] for each in plan.splittings}
    for loop, splitting in (loops[node] for node in plan.looped.nodes if node in loops):
        call = SliceCall(loop, plan.program, traced.sample, options)
        calls[splitting.largest].append(call)
        for name, tensor in _called(plan, call, splitting, current).items():
            tf_graphs.reroute(current[name], tensor)
            current[name] = tensor
    # What only waited for one of the old ops would make it run.
    later = {traced.tensors[name].op for name in traced.program.after(plan.large)}
    for op in traced.operations:
        kept = [other for other in op.control_inputs if not (other in later and is_pure(other))]
        if len(kept) < len(op.control_inputs):
            tf_graphs.set_controls(op, kept)
    done = [split_reports.of_split(traced, each, calls[each.largest]) for each in plan.splittings]
    return [current[tensor.name] for tensor in traced.outputs], done + plan.left


def _with_maxima(plan: Plan, loop: Loop) -> set[str]:
    """Find what a loop's gradient computes again besides the large tensors: their maxima, and what follows.

    That ends before a custom gradient, which would otherwise be given its cotangent in parts.
    """
    program, large = plan.traced.program, plan.large
    selected = program.after(name for node in loop.selections for name in node.outputs)
    custom = set[str]()
    for node in program.nodes if selected else ():
        if node.gradient.is_custom or not custom.isdisjoint(node.inputs):
            custom.update(name for name in node.outputs if name in selected or name in large)
    return {name for name in selected - custom if program.producers[name].kind is ops.Kind.PURE}


def _called(plan: Plan, call: SliceCall, splitting: Splitting, current: Values) -> Values:
    """Call a loop, and give it the gradient of the ops that it replaces."""
    traced, loop, program = plan.traced, call.loop, plan.traced.program
    definition = traced.definition(loop.results, loop.values | _with_maxima(plan, loop) | plan.large)
    largest = sizes.size(plan.program.value_specs[splitting.largest])
    worth = Worth(largest, splits.least_bytes(call.options.memory_limit) * largest // splitting.whole_bytes)
    inputs = {name: current[name] for name in (*definition.inputs, *call.arguments)}
    device = program.producers[loop.results[0]].device
    with tf.device(device) if device else contextlib.nullcontext():
        results = dict(zip(loop.results, call(definition, inputs, worth)))
        for name, result in results.items():
            result.set_shape(current[name].shape)
        return Pullback(definition, traced.varying, call.options, _split_again).bound(inputs, results)
