"""What `explain` says of a gradient that is recomputed."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.notes import Mark, Note
from loopgrad._base.units import format_bytes
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._schedules.recomputing.run import Repeat, Role, Run
from loopgrad._tracing import reader

_LARGEST_SHOWN = 3


@dataclass(frozen=True)
class Stretch:
    """Consecutive ops that run again for the gradient. A figure that depends on an unknown length is None.

    Attributes:
      source: The file and line of the first op.
      last_source: Those of the last one.
      dropped_bytes: What waits for the gradient no longer.
      kept_bytes: What waits in its place.
      only_cheap: Whether only the cheap ops among them run again, such as norms and activations.
    """

    source: str
    last_source: str
    dropped_bytes: int | None
    kept_bytes: int | None
    only_cheap: bool


@dataclass(frozen=True)
class Recomputation:
    """The plan for the gradient of one function.

    Attributes:
      plain_bytes: The working memory of the gradient as TensorFlow takes it, without that of its loops.
      predicted_bytes: The same under this plan.
      extra_passes: The estimated time of what runs again, as a multiple of that of the forward pass.
      stretches: What runs again.
      offloaded_bytes: What is moved out of working memory.
      notes: What has to wait in any case, and why.
    """

    plain_bytes: int | None
    predicted_bytes: int | None
    extra_passes: float
    stretches: Sequence[Stretch]
    offloaded_bytes: int
    notes: tuple[str, ...]


# On a graph: the plan for the gradients in it, and that for a gradient of it.
WITHIN, FORWARD = Note[Recomputation](), Note[Recomputation]()


def described(joint: JointOps, run: Run, results: Sequence[int]) -> Recomputation:
    def known(size: int) -> int | None:
        return size if joint.is_known else None

    def line(number: int) -> str:
        return source.line_of(joint.operations[number])

    stretches = [
        Stretch(line(each.first), line(each.last), known(each.dropped), known(each.kept), each.is_cheap)
        for each in run.stretches
    ]
    fixed: dict[tuple[str, str], int] = {}
    for buffer in (x for x in run.waiting if run.sizes[x] * 16 >= joint.run.typical_bytes):
        if (op := run.ops[run.births[buffer]]).repeat is Repeat.NEVER or buffer in run.pinned:
            key = _reason(joint.pinned.get(buffer, joint.operations[op.number])), line(op.number)
            fixed[key] = fixed.get(key, 0) + run.sizes[buffer]
    notes = [
        f"{format_bytes(known(fixed[reason, place]))} from {place} are kept, because {reason}."
        for reason, place in sorted(fixed, key=fixed.__getitem__, reverse=True)[:_LARGEST_SHOWN]
    ]
    moved = sum(run.sizes[op.inputs[0]] for op in run.ops if op.role is Role.PUT)
    peaks = (known(each.uncounted(results).peak) for each in (joint.run, run))
    return Recomputation(
        next(peaks), next(peaks), run.extra_seconds / run.forward_seconds, stretches, moved, (*notes,)
    )


def _reason(op: tf.Operation) -> str:
    if Mark.KEEP.is_on(op):
        return "loopgrad.keep marks them"
    return (
        "they have a custom gradient"
        if reader.gradient_of(op).is_custom
        else f"their {op.type} op runs only once"
    )
