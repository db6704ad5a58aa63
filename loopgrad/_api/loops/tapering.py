"""Whether a loop's segments grow into the room of the checkpoints that it is done with."""

import dataclasses

from loopgrad._base.tensors import Values
from loopgrad._engines.recurrence.op import RecurrenceOp
from loopgrad._ir import ops, sizes
from loopgrad._lowering.mode import Mode
from loopgrad._planning.tapered import Tapered
from loopgrad._runtime.bind import watched
from loopgrad._runtime.operands import Operands

# Below this share of the memory of equal segments, the pool is worth a second compiled function.
_SHARE = 0.9
_POOLED = ops.INEXACT | ops.INDEX | ops.BOOL


def tapered(op: RecurrenceOp, inputs: Values) -> RecurrenceOp:
    """For a loop in two levels, whose backward pass will be the last to need the checkpoints."""
    recurrence, equal, target = op.recurrence, op.schedule, op.launcher.options.target
    if equal.offload or not recurrence.length:
        return op
    unread = recurrence.only_added(op.varying(watched(inputs)))
    held, saved = recurrence.held_specs(unread, equal.with_products, target), recurrence.carry_bytes
    specs = (*recurrence.checkpoint_specs.values(), *held)
    if not held or not all(spec.shape.num_elements() and spec.dtype in _POOLED for spec in specs):
        return op
    each = sum(map(sizes.size, held))
    otherwise = (equal.snapshots or 0) * saved + equal.segment * each
    if otherwise < target.tapered_bytes:
        return op
    schedule = Tapered.of(recurrence.length, saved, each, equal.with_products, unread)
    pools = recurrence.pools(schedule, target)
    is_smaller = not target.tapered_bytes or sum(pool.bytes for pool in pools) < _SHARE * otherwise
    is_countable = all(pool.rows * pool.width < 2**31 for pool in pools)
    pooled = dataclasses.replace(op, schedule=schedule, tangent_schedule=equal)
    described = Operands(recurrence.step.specs | inputs)
    is_compiled = Mode.XLA in op.launcher.plan(pooled.engine, described).decision.mode
    return pooled if is_smaller and is_countable and is_compiled else op
