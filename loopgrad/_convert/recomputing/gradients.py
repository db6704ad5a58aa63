"""Has the gradient of a converted function make again what it would otherwise keep.

If the function takes the gradient itself, its graph is rewired when its trace ends. Otherwise TensorFlow
derives a backward function as it always does, and that is rewired before the two are joined.
"""

import collections
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.errors import LimitError, LoopgradError
from loopgrad._base.notes import Note
from loopgrad._base.tensors import is_differentiable
from loopgrad._base.tf_private import tf_gradients, tf_graphs, tf_tapes
from loopgrad._convert import copying, rewriting_scope
from loopgrad._convert.recomputing import budgets, nested_bytes, reports
from loopgrad._convert.recomputing.budgets import Budget
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._convert.recomputing.reports import FORWARD, WITHIN, Recomputation
from loopgrad._convert.recomputing.rewiring import Rewiring
from loopgrad._convert.traced_ops import has_effects
from loopgrad._ir import ops
from loopgrad._ir.program import Gradient
from loopgrad._tracing import reader

# On a graph: the ops that its own gradients have made, and its budget.
_DERIVED, BUDGET = Note[set[tf.Operation]](), Note[Budget]()
# On a branch: whether it takes the gradient of ops outside it.
_IS_BACKWARD = Note[bool]()


def noting_gradient(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Take a gradient, and note the ops that this adds to the current graph."""
    graph = tf.compat.v1.get_default_graph()
    if tf.executing_eagerly() or not tf_graphs.is_function_graph(graph):
        return original(*args, **kwargs)
    start = len(graph.get_operations())
    gradients = original(*args, **kwargs)
    branches = _branches_to(next(filter(tf.is_symbolic_tensor, tf.nest.flatten(args[:2])), None), graph)
    for branch in branches:
        _IS_BACKWARD.put(branch, True)
    owner = branches[-1].outer_graph if branches else graph
    _DERIVED.put(owner, _DERIVED.of(owner) or set()).update(graph.get_operations()[start:])
    return gradients


def _branches_to(target: tf.Tensor | None, graph: tf.Graph) -> list[tf.Graph]:
    """List the branches and loop bodies that lie between a gradient and its target, from the inside out."""
    found = list[tf.Graph]()
    while target is not None and graph is not target.graph:
        if not tf_graphs.in_control_flow(graph):
            return []
        found.append(graph)
        graph = graph.outer_graph
    return found


def takes_gradient(graph: tf.Graph) -> bool:
    return bool(_DERIVED.of(graph))


def runs_gradient(graph: tf.Graph) -> bool:
    """Tell whether a function takes a gradient, itself or in a branch, a plain loop or a call."""
    holders = filter(reader.is_transparent, graph.get_operations())
    return takes_gradient(graph) or any(runs_gradient(x) for op in holders for x in tf_graphs.subgraphs(op))


def inner_bytes(graph: tf.Graph) -> list[int]:
    """List what the gradients hold that a function's branches, plain loops and calls take themselves."""

    def held(inner: tf.Graph) -> list[int]:
        return [nested_bytes.HELD.of(inner) or 0] if takes_gradient(inner) else inner_bytes(inner)

    holders = filter(reader.is_transparent, graph.get_operations())
    return [size for op in holders for size in max(map(held, tf_graphs.subgraphs(op)), key=sum) if size]


def waiting(graph: tf.Graph) -> list[tf.Tensor]:
    """List the tensors that wait for the gradients in a graph."""
    return budgets.computed(_taken_by(set(filter(_is_derived, graph.get_operations()))))


def _taken_by(backward: set[tf.Operation]) -> list[tf.Tensor]:
    return [tensor for op in backward for tensor in op.inputs if tensor.op not in backward]


def _is_derived(op: tf.Operation) -> bool:
    if ops.has(op, ops.BRANCH) and any(map(_IS_BACKWARD.of, tf_graphs.subgraphs(op))):
        return True
    return any(each in (_DERIVED.of(each.graph) or ()) for each in (op, source.COPY_OF.of(op) or op))


def recompute(outputs: list[tf.Tensor], own: int, budget: Budget, is_step: bool) -> list[tf.Tensor]:
    """Rewire the gradients in the current graph, and those that will be taken of it. Give its `outputs`.

    The user's code has made the first `own` ops. Loops over slices have come later. The gradient of a graph
    that `is_step` of a loop is left to that loop.
    """
    if not is_step:
        BUDGET.put(tf.compat.v1.get_default_graph(), budget)
        tf_gradients.follow_backward_functions(_rewire_backward)
    joint = _within(outputs, own, budget)
    return _rewired(joint, outputs, outputs, outputs, budget) if joint else outputs


def needs(outputs: list[tf.Tensor], own: int, budget: Budget, is_watched: bool) -> tuple[int, int] | None:
    """Give `budgets.needs` for the current graph, if it has a gradient whose shapes are known."""
    graph = tf.compat.v1.get_default_graph()
    if joint := _within(outputs, own, budget):
        results = outputs
    elif runs_gradient(graph) and not is_watched:
        return None
    elif (found := _with_scratch_gradient(graph, outputs, budget)) is not None:
        joint, results = found[0], [*outputs, *found[1]]
    if not (joint and joint.run.turns and joint.is_known):
        return None
    return budgets.needs(joint, budget, joint.values_of(results), is_split=results is not outputs)


def _within(outputs: list[tf.Tensor], own: int, budget: Budget) -> JointOps | None:
    """Read the current graph, if it takes a gradient that may be worth a plan."""
    graph = tf.compat.v1.get_default_graph()
    operations = graph.get_operations()
    backward = set(filter(_is_derived, operations[:own]))
    if not (backward and (budget.limit or budgets.may_hold(_taken_by(backward)))):
        return None
    order, late = _in_order(graph, outputs), set(operations[own:])
    for op, following in zip(order[-2::-1], order[::-1]):
        backward.update([op] if op in late and following in backward else ())
    return JointOps(order, backward, outputs, {}, budget.target)


def _rewire_backward(forward: tf.Graph, gradients: list[Any]) -> list[Any]:
    """Rewire the backward function of `forward`, which is the current graph. Give its `gradients`."""
    if (budget := BUDGET.of(forward)) is None:
        return gradients
    graph, captured = tf.compat.v1.get_default_graph(), _captured(forward)
    if not (budget.limit or budgets.may_hold(captured.values())):
        return gradients
    # The caller's graph prunes the gradients of the variables that its tape does not ask for.
    asked = set(map(id, tf_tapes.asked_for() or ()))
    variables = ((outer, inner) for outer, inner in forward.captures if outer.dtype == tf.resource)
    frozen = {id(inner) for outer, inner in variables if asked and id(outer) not in asked}
    wanted = rewriting_scope.tensors_of([g for g, x in zip(gradients, forward.inputs) if id(x) not in frozen])

    def rewired() -> list[Any]:
        outputs, closed_over = rewriting_scope.tensors_of(gradients), _closed_over(graph)
        joint, results = _joined(forward, forward.outputs, outputs, budget), [*_own(forward), *outputs]
        found = _rewired(joint, outputs, wanted, results, budget, FORWARD.of(forward))
        used = set(_in_order(graph, [*found, *closed_over]))
        tf_graphs.forget_captures(graph, [outer for inner, outer in captured.items() if inner not in used])
        return rewriting_scope.replaced(gradients, outputs, found)

    outcome = f"The gradient of {forward.name} keeps all its tensors"
    return rewriting_scope.attempt(rewired, gradients, outcome, budget.warn)


def _closed_over(backward: tf.Graph) -> list[tf.Tensor]:
    """List the tensors that a custom gradient in a backward function may need for a second derivative.

    They are those of the gradient function that has made it, which has a name scope of its own.
    """
    scopes = collections.defaultdict[str, list[tf.Operation]](list)
    for op in backward.get_operations():
        scopes[re.split(r"(?<=_grad)(_\d+)?/", op.name)[0]] += [op] * bool(op.inputs)
    is_custom = (
        any(reader.gradient_of(op) is not Gradient.BUILT_IN for op in each) for each in scopes.values()
    )
    return [t for each in itertools.compress(scopes.values(), is_custom) for op in each for t in op.outputs]


def _captured(forward: tf.Graph) -> dict[tf.Operation, tf.Tensor]:
    captures = tf.compat.v1.get_default_graph().captures
    return {inner.op: outer for outer, inner in captures if getattr(outer, "graph", None) is forward}


def _own(forward: tf.Graph) -> list[tf.Tensor]:
    return forward.outputs[: copying.own_results(forward)]


def _joined(
    forward: tf.Graph, outputs: list[tf.Tensor], gradients: list[tf.Tensor], budget: Budget
) -> JointOps:
    """Read a function and the current graph, which is its gradient."""
    backward, captured = _in_order(tf.compat.v1.get_default_graph(), gradients), _captured(forward)
    taken = [captured[op] for op in backward if op in captured]
    order = [*_in_order(forward, [*outputs, *taken]), *backward]
    return JointOps(order, set(backward), [*outputs, *gradients], captured, budget.target)


def _with_scratch_gradient(
    graph: tf.Graph, outputs: list[tf.Tensor], budget: Budget
) -> tuple[JointOps, list[tf.Tensor]] | None:
    """Read a function with a gradient of its `outputs` that never runs. Give the results of that too."""
    targets = [tensor for tensor in outputs if is_differentiable(tensor.dtype)]
    try:
        scratch, gradients = tf_gradients.scratch_gradient(graph, targets, graph.inputs)
    except LimitError:
        raise
    except (LookupError, LoopgradError):  # Whoever asks for this gradient will get the error then.
        return None
    with scratch.as_default():
        return (_joined(graph, outputs, gradients, budget), gradients) if gradients else None


def predicted(graph: tf.Graph) -> Recomputation | None:
    """Give the plan for a function's gradient. If none has been taken, plan for that of all its results."""
    budget, made = BUDGET.of(graph), (t for op in graph.get_operations() for t in op.outputs)
    done = WITHIN.of(graph) or FORWARD.of(graph)
    if done or runs_gradient(graph) or budget is None or not budgets.may_hold(made):
        return done
    if (found := _with_scratch_gradient(graph, _own(graph), budget)) is None:
        return None
    joint, values = found[0], found[0].values_of([*_own(graph), *found[1]])
    run = budgets.planned(joint, budget, values, is_split=True) if joint.run.turns else None
    return reports.described(joint, run, values) if run else None


def _in_order(graph: tf.Graph, outputs: Sequence[tf.Tensor]) -> list[tf.Operation]:
    """List the ops that effects or the `outputs` need, each behind its inputs."""
    operations = graph.get_operations()
    roots = [*filter(has_effects, operations), *(tensor.op for tensor in outputs)]
    needed = set(reader.ancestors(roots, set()))
    return reader.ancestors([op for op in operations if op in needed], set())


def _rewired(
    joint: JointOps,
    outputs: list[tf.Tensor],
    wanted: list[tf.Tensor],
    results: list[tf.Tensor],
    budget: Budget,
    first: Recomputation | None = None,
) -> list[tf.Tensor]:
    """Plan and rewire, or keep to the `first` plan. Give the current graph's `outputs` as they are then."""
    if not joint.run.turns:
        return outputs
    graph, values = tf.compat.v1.get_default_graph(), joint.values_of(results)
    is_split = graph is not joint.forward
    run = (
        budgets.planned_again(joint, budget, values, first)
        if first
        else budgets.planned(joint, budget, values, is_split)
    )
    working = (run or joint.run).uncounted(values)
    nested_bytes.HELD.put(graph, max(working.peak - working.waiting_bytes * is_split, 0))
    if drawing := context.now().drawing:
        drawing.schedules.append((joint, run or joint.run))
    elif run is None:
        budgets.report_if_large(joint, budget)
    if run is None:
        return outputs
    rewiring = Rewiring(joint, run, joint.values_of(wanted), budget.offload, budget.in_xla)
    rewiring.write(paces_forward=first is None)
    if not (note := FORWARD if is_split else WITHIN).of(joint.forward):
        note.put(joint.forward, reports.described(joint, run, values))
        levels = ([joint.tensors[x] for x in level if x < len(joint.tensors)] for level in run.levels)
        budgets.DROPPED.put(joint.forward, list(levels) if is_split and budget.limit else [])
    pairs = ((tensor, joint.value_of(tensor)) for tensor in outputs)
    return [old if x is None or old.op in joint.captured else rewiring.tensors[x] for old, x in pairs]
