"""Says what has become of the large tensors of a graph, for `explain` and for warnings."""

from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.notes import Note
from loopgrad._base.tensors import among, are_known, spec_of
from loopgrad._convert import copying
from loopgrad._convert.slice_calls import SliceCall
from loopgrad._convert.traced_ops import TracedOps
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Gradient
from loopgrad._planner import splits
from loopgrad._planner.splits import Planner, Splitting
from loopgrad._tracing import reader
from loopgrad._xla.passes import Mode


class Done(NamedTuple):
    """What has become of some large tensors, for `explain`."""

    # The largest of them, and where it is made.
    spec: tf.TensorSpec
    line: str
    # What they would hold, if that is known.
    whole_bytes: int | None
    # If they are split: what is held then, the slices of each loop, and whether XLA runs those.
    held_bytes: int | None = None
    counts: tuple[int | None, ...] = ()
    is_compiled: bool = False
    # If they stay whole, why.
    reason: str | None = None


# On a graph.
DONE = Note[list[Done]]()


def note(done: list[Done]) -> None:
    """Leave these in the current graph."""
    graph = tf.compat.v1.get_default_graph()
    DONE.put(graph, [*(DONE.of(graph) or []), *done])


def of_split(traced: TracedOps, splitting: Splitting, calls: list[SliceCall]) -> Done:
    tensor = traced.tensors[splitting.largest]
    is_known = all(loop.slices for loop in splitting.loops)
    whole, held = (splitting.whole_bytes, splitting.held_bytes) if is_known else (None, None)
    is_compiled = all(Mode.XLA in kernel.mode for call in calls for kernel in call.kernels)
    counts = tuple(loop.slices for loop in splitting.loops)
    return Done(spec_of(tensor), source.line_of(tensor.op), whole, held, counts, is_compiled)


def of_left(traced: TracedOps, planner: Planner) -> list[Done]:
    """Describe the tensors that stay whole although they are far larger than what goes in and comes out."""
    program, specs = traced.program, traced.sample.program.value_specs
    border = max((sizes.size(specs[name]) for name in (*program.inputs, *program.outputs)), default=0)
    operations, found = {op.name: op for op in traced.operations}, dict[tuple[str, str], Done]()
    for name, (node, why) in among(planner.left, traced.tensors).items():
        tensor, size = traced.tensors[name], sizes.size(specs[name])
        is_known = are_known([tensor])
        if (
            traced.sample.is_folded(name)
            or size < splits.SPLIT_GAIN * border
            or size < splits.SPLIT_BYTES // 4
            or tensor.op.type == "ReadVariableOp"
            or (node and node.kind is ops.Kind.WRITE)
        ):
            continue
        op = node and operations.get(node.name)
        # loopgrad's own loops are explained apart.
        if node is None or (
            op and reader.gradient_of(op) is not Gradient.TRUSTED and copying.can_be_copied(op)
        ):
            line = source.line_of(tensor.op)
            reason = f"The {op.type} op at {source.line_of(op)} {why}." if op else f"{why}."
            found.setdefault(
                (line, reason), Done(spec_of(tensor), line, size if is_known else None, reason=reason)
            )
    return list(found.values())
