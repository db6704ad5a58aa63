"""Plans a gradient for its budget, which it shares with its loops and its slices."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.notes import Note
from loopgrad._base.target import Target
from loopgrad._base.tensors import is_inexact
from loopgrad._base.tf_private import tf_graphs, tf_settings
from loopgrad._base.units import format_bytes
from loopgrad._convert.recomputing import nested_bytes, reports
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._convert.recomputing.reports import Recomputation
from loopgrad._ir import ops, sizes
from loopgrad._planner import call_sites, limits, recomputation
from loopgrad._schedules.recomputing import ordering
from loopgrad._schedules.recomputing.run import Run
from loopgrad._schedules.schedule import Offload
from loopgrad._tracing import reader

# A sum becomes a running one if its addends hold this much, or this share of what waits for the gradient.
_SUMMED_BYTES, _SUMMED_SHARE = 2**22, 1 / 16
# What an unknown length is taken to be. It may be far more, so a part of the usual bytes is worth a plan.
_UNKNOWN_LENGTH, _IF_UNKNOWN = 2**10, 4
# The loops need not leave anything to the other ops if those hold at most this share of the limit.
NEGLIGIBLE = 0.1
# With no `strict=True`, saving nothing is reported from so many bytes on.
_REPORTED_BYTES = 2**27
# XLA copies a result that passes a barrier. It makes a roll of a tensor twice as long, and holds those of the
# several steps that it fuses. So it takes as many more of these tensors, on a CPU with TensorFlow 2.22.
_RESULTS_IN_XLA, _ROLLS_IN_XLA = 2, 8
# Under a limit, a function within the converted one gets a plan for so many times fewer bytes.
_SOONER_IF_NESTED = 128
# A limit has room for one in so many parts more than the plan's peak, since some ops run side by side.
_PARTS = 20
# A vector of unknown length is guessed to have no more bytes than this.
_SMALL_GUESS = 2**16


# On a function's graph, under a limit: the tensors that its first gradient has dropped, level by level.
DROPPED = Note[list[list[tf.Tensor]]]()


class Budget(NamedTuple):
    """What the gradient of a graph may hold, and where it runs."""

    limit: int | None
    offload: Offload | None
    target: Target
    in_xla: bool
    # Whether the graph is only a part of the converted function. Its limit is then a share, as a loop's is.
    is_nested: bool
    is_strict: bool
    # Warns once, or raises under `strict=True`.
    warn: Callable[[str], None]


def computed(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    plain = (t for t in tensors if t.dtype in ops.PLAIN and t.op.inputs and t.op.type != "ReadVariableOp")
    return list({id(tensor): tensor for tensor in plain}.values())


def may_hold(tensors: Iterable[tf.Tensor]) -> bool:
    """Tell quickly whether these tensors may be worth recomputing."""
    tensors = list(tensors)
    weights = ((t, 1 if t.shape.is_fully_defined() else _IF_UNKNOWN) for t in computed(tensors))
    held = sum(sizes.entries(t, _UNKNOWN_LENGTH) * t.dtype.size * weight for t, weight in weights)
    branching = {tensor.op for tensor in tensors if ops.has(tensor.op, ops.BRANCH)}
    held += sum(max(map(made_bytes, tf_graphs.subgraphs(op))) for op in branching)
    return held >= recomputation.RECOMPUTED_BYTES or context.now().drawing is not None


def made_bytes(graph: tf.Graph) -> int:
    """Count the bytes that the ops of a function make, outside its loops."""
    operations = graph.get_operations()
    calls = (op for op in operations if ops.has(op, ops.CALL | ops.BRANCH) and reader.is_transparent(op))
    own = (t for op in operations if op.type not in ops.VIEWS for t in op.outputs)
    return sizes.total(computed(own)) + sum(max(map(made_bytes, tf_graphs.subgraphs(op))) for op in calls)


def loop_bytes(graph: tf.Graph) -> list[int]:
    """List the working memory of each loop in a function."""
    return [found.site.working_bytes for found in call_sites.find(graph.get_operations()) if found.site]


def room(limit: int, loops: int) -> int:
    """Give what the other ops may hold if the loops take so many bytes."""
    return max(limit - loops, int(NEGLIGIBLE * limit))


def _counted(run: Run, joint: JointOps, budget: Budget, own_results: Sequence[int], is_split: bool) -> Run:
    """Give a schedule the sizes that count against a limit."""
    if budget.in_xla:
        rolled = (op.outputs[0] for op in run.ops if joint.operations[op.number].type == "Roll")
        result, roll = (
            max((run.sizes[run.buffers[x]] for x in each), default=0) for each in (own_results, rolled)
        )
        more = _RESULTS_IN_XLA * result + _ROLLS_IN_XLA * roll
        run = replace(run, ops=[op._replace(scratch=op.scratch + more) for op in run.ops])
    return replace(run.uncounted([*own_results, *joint.guessed]), is_held=is_split)


def _with_reserve(peak: int) -> int:
    return peak - (-peak // _PARTS)


def planned(joint: JointOps, budget: Budget, own_results: Sequence[int], is_split: bool) -> Run | None:
    """Choose a schedule, or none if the gradient is better left as it is.

    If it `is_split` into two functions, their caller may hold all that passes between them.
    """
    plain, limit = joint.run, budget.limit
    if context.now().is_plain:
        return None
    if limit is None:
        return _unlimited(joint)
    # Its caller's gradient counts it, and could name no limit that would do if this plan depended on that.
    if budget.is_nested and is_split:
        return _unlimited(joint, _SOONER_IF_NESTED)
    if not joint.is_known:
        if found := _unlimited(joint):
            budget.warn(
                "memory_limit cannot bound a gradient whose shapes are unknown while tracing, so it is "
                "planned as if there were none. Give all the batches one size, as with drop_remainder=True."
            )
        return found
    for guess in sorted(joint.guessed, key=plain.sizes.__getitem__)[-1:]:
        if plain.sizes[guess] > max(NEGLIGIBLE * limit, _SMALL_GUESS):
            budget.warn(
                f"memory_limit cannot count the tensor at {source.line_of(joint.tensors[guess].op)}, whose "
                "shape is unknown while tracing. Give it a fixed shape."
            )
    loops = 0 if budget.is_nested else sum(loop_bytes(joint.forward))
    left = room(limit, loops) * _PARTS // (_PARTS + 1)
    if sum(plain.sizes) + max(op.scratch for op in plain.ops) <= left:
        return None
    run = _counted(_ordered(joint), joint, budget, own_results, is_split)
    found = recomputation.within(run, left, _seconds_per_moved_byte(budget), budget.in_xla)
    if found.peak > left:
        with_loops = f", of which its loops take {format_bytes(loops)}" * bool(loops)
        raise limits.exceeded(limit, "the gradient", _with_reserve(found.peak) + loops, with_loops)
    return found


def needs(joint: JointOps, budget: Budget, own_results: Sequence[int], is_split: bool) -> tuple[int, int]:
    """Give what a gradient holds without its loops, at least and as it would be planned with no limit.

    If the second fits the limit beside the loops, no lower figure is sought for the first.
    """
    run = _counted(_ordered(joint), joint, budget, own_results, is_split)
    ample = (recomputation.unlimited(run) if _is_worth_planning(joint) else run).peak
    enough = ample if _with_reserve(ample) + sum(loop_bytes(joint.forward)) <= (budget.limit or 0) else 0
    least = recomputation.within(run, enough, _seconds_per_moved_byte(budget), budget.in_xla).peak
    return _with_reserve(least), _with_reserve(ample)


def planned_again(joint: JointOps, budget: Budget, own_results: Sequence[int], first: Recomputation) -> Run:
    """Choose a schedule for a function that has its checkpoints among its results by now.

    For a second derivative, TensorFlow derives a function again and again, until that adds no results.
    """
    if first.offloaded_bytes:
        budget.warn(
            "memory_limit is passed, since only the first gradient that is derived of a function offloads. "
            "Two tapes or a persistent one derive another, and so does a call both eagerly and in a graph."
        )
    found = recomputation.from_results(_ordered(joint), map(joint.values_of, DROPPED.of(joint.forward) or ()))
    needed = found.uncounted([*own_results, *joint.guessed]).peak
    left = budget.limit and not budget.is_nested and room(budget.limit, sum(loop_bytes(joint.forward)))
    if left and needed > (1 + NEGLIGIBLE) * left and not first.offloaded_bytes:
        budget.warn(
            f"memory_limit cannot be kept by this gradient, which needs {format_bytes(needed)}. It is the "
            "second that is derived of the function, as under two tapes or a persistent one, or for calls "
            "both eagerly and in a graph. Convert the function once for each kind of call."
        )
    return found


def report_if_large(joint: JointOps, budget: Budget) -> None:
    """Say what a gradient holds that has no plan, unless it is small or something else has saved memory."""
    run, least = joint.run, recomputation.RECOMPUTED_BYTES if budget.is_strict else _REPORTED_BYTES
    if (
        budget.limit
        or (budget.is_nested and joint.captured)
        or not joint.is_known
        or run.waiting_bytes < max(least, run.peak // 2, 1)
    ):
        return
    graphs = joint.forward, tf.compat.v1.get_default_graph()
    if not (any(map(nested_bytes.has_plan, graphs)) or any(call_sites.find(joint.operations))):
        budget.warn(
            f"convert saves next to nothing of a gradient that holds {format_bytes(run.peak)}. "
            + " ".join(reports.holders(joint, run, run.waiting))
        )


def _is_worth_planning(joint: JointOps, weight: int = 1) -> bool:
    weight *= 1 if joint.is_known else _IF_UNKNOWN // 2
    return joint.run.waiting_bytes * weight >= recomputation.RECOMPUTED_BYTES


def _unlimited(joint: JointOps, weight: int = 1) -> Run | None:
    if not _is_worth_planning(joint, weight):
        return None
    found = recomputation.unlimited(_ordered(joint))
    return found if found.peak <= (1 - recomputation.LEAST_SAVING) * joint.run.peak else None


def _seconds_per_moved_byte(budget: Budget) -> float | None:
    """Estimate the cost of offloading, if that is allowed. A SavedModel cannot do it."""
    if budget.offload is None or tf_settings.is_exporting():
        return None
    target = budget.target
    return target.seconds_per_file_byte if budget.offload.directory else target.seconds_per_host_byte


def _ordered(joint: JointOps) -> Run:
    """Order the gradient. A sum that would hold much until its last addend has come becomes a running one."""
    run, sums = joint.run, set[int]()
    least = min(_SUMMED_BYTES, _SUMMED_SHARE * run.waiting_bytes)
    for op in run.ops:
        addition = joint.operations[op.number]
        if op.is_backward and addition.type == "AddN" and len(op.inputs) == len(addition.inputs) > 2:
            held = run.sizes[op.outputs[0]] * (len(op.inputs) - 2)
            sums.update([op.number] * (is_inexact(addition.outputs[0].dtype) and held >= least))
    return ordering.ordered(run, sums)
