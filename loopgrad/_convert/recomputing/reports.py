"""What `explain` says of a gradient that is recomputed."""

import collections
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.notes import Mark, Note
from loopgrad._base.units import format_bytes
from loopgrad._convert.recomputing import nested_bytes
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._schedules.recomputing.run import Repeat, Role, Run
from loopgrad._tracing import reader

_LARGEST_SHOWN = 3
_TOO_FEW = "making them again would hold as much"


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
    notes = holders(joint, run, (x for x in run.waiting if _is_fixed(run, x)))
    moved = sum(run.sizes[op.inputs[0]] for op in run.ops if op.role is Role.PUT)
    peaks = (known(each.uncounted(results).peak) for each in (joint.run, run))
    return Recomputation(
        next(peaks), next(peaks), run.extra_seconds / (run.forward_seconds or 1), stretches, moved, (*notes,)
    )


def _is_fixed(run: Run, buffer: int) -> bool:
    return run.ops[run.births[buffer]].repeat is Repeat.NEVER or buffer in run.pinned


def holders(joint: JointOps, run: Run, buffers: Iterable[int]) -> list[str]:
    """Name the lines that make most of these bytes, and say why they are kept."""
    found, shapes = collections.Counter[tuple[str, str]](), dict[tuple[str, str], tf.TensorShape]()
    for buffer in filter(lambda x: run.sizes[x] >= joint.run.large_bytes, buffers):
        op = joint.operations[run.ops[run.births[buffer]].number]
        reason = _reason(joint.pinned.get(buffer, op)) if _is_fixed(run, buffer) else _TOO_FEW
        reason = "a loop over slices makes them" if nested_bytes.HELD.of(op) else reason
        found[source.line_of(op), reason] += run.sizes[buffer]
        shapes.setdefault((source.line_of(op), reason), joint.tensors[buffer].shape)
    return [
        (f"{format_bytes(size)} in tensors" if joint.is_known else "Tensors")
        + f" such as {shapes[line, reason]} from {line} are kept, because {reason}."
        for (line, reason), size in found.most_common(_LARGEST_SHOWN)
    ]


def _reason(op: tf.Operation) -> str:
    if Mark.KEEP.is_on(op):
        return "loopgrad.keep marks them"
    return (
        "they have a custom gradient"
        if reader.gradient_of(op).is_custom
        else f"their {op.type} op runs only once"
    )
