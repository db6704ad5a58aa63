"""What `scan` and `while_loop` share: tracing a body that has a carry, and running it."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._api.loops import sizing
from loopgrad._api.loops.arrays import ArrayLeaf, is_only_written
from loopgrad._api.loops.carries import Carry
from loopgrad._api.loops.over import Over
from loopgrad._api.loops.recognition import Scan
from loopgrad._base import tf_private
from loopgrad._base.errors import LoopgradError, UnsupportedError
from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Values
from loopgrad._engines import call_sites
from loopgrad._engines.accumulators.basic import Stack, Sum
from loopgrad._engines.loop import Launcher, Options
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._engines.sweep.fusion import FusingSweepOp
from loopgrad._ir.slots import CONDITION
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.trace import TracedStep


def _settled(
    function: Callable[[Values], Values], body: Any, carry: Carry, over: Over, forced: bool
) -> TracedStep:
    """Trace until the carry leaves the body with shapes that it may enter with."""
    while True:
        specs = carry.specs()
        traced = trace_step(function, specs | over.specs([]), Captures(), body, forced)
        if carry.specs() == specs:
            return traced


def _traced(
    function: Callable[[Values], Values], body: Any, carry: Carry, over: Over, options: Options
) -> TracedStep:
    forced = options.jit_compile is True
    if forced or tf_private.in_xla_context():
        carry.pin()
        traced = _settled(function, body, carry, over, forced)
        for name, (initial, invariant) in carry.changed_shapes().items():
            if not any(leaf.name == name and leaf.explicit for leaf in carry.leaves if leaf):
                raise UnsupportedError(
                    f"{name} starts with shape {initial} and needs the invariant {invariant}, but under XLA "
                    "shapes must stay fixed. Start it at its full shape, or do not force compiling."
                )
        return traced
    try:
        return _settled(function, body, carry, over, False)
    except (ValueError, TypeError) as error:
        # The body may need a static shape that it only lost track of.
        if isinstance(error, LoopgradError) or not carry.changed_shapes():
            raise
        carry.pin()
        return _settled(function, body, carry, over, False)


class Carried:
    """A body that has been traced. `function` calls it on the carry's tensors."""

    def __init__(
        self, function: Callable[[Values], Values], body: Any, carry: Carry, over: Over, options: Options
    ) -> None:
        self.carry, self.options = carry, options
        self.xla = options.jit_compile is True or tf_private.in_xla_context()
        self.arrays = {carry.slots(leaf)[0]: leaf for leaf in carry.leaves if isinstance(leaf, ArrayLeaf)}
        with sizing.enclosing(options):
            traced, slots = _traced(function, body, carry, over, options), list(carry.specs())
            # What the body hands back untouched is no carry, so it stays out of the checkpoints.
            carries = tuple(slot for slot in slots if traced.step.source_of(slot) != slot)
            self.unstored = [
                slot for slot in self.arrays if slot in carries and is_only_written(traced, slot)
            ]
            if self.arrays and self.xla:
                for leaf in self.arrays.values():
                    leaf.make_dense()
                traced = _traced(function, body, carry, over, options)
        stacked = tuple(slot for slot in traced.step.outputs if slot not in slots and slot != CONDITION)
        self.scan = Scan(
            traced, carry.initial() | over.inputs, over.length, carries, frozenset(over.tensors), stacked
        )

    def run(self, scan: Scan, checkpoints: int | str, reverse: bool = False) -> Values:
        """Run `self.scan`, or what that has been recognised as."""
        notes = [
            f"{name} changes shape from {initial}; its derived invariant is {invariant}."
            for name, (initial, invariant) in self.carry.changed_shapes().items()
        ]
        length, step = None if tf.is_tensor(scan.length) else scan.length, scan.traced.step
        unstored = [slot for slot in self.unstored if slot in scan.carries]
        recurrence = Recurrence(
            step=step,
            carries=scan.carries,
            stacked=scan.stacked,
            summed=scan.summed,
            sliced=scan.sliced,
            length=length,
            reverse=reverse,
            unstored=frozenset(unstored),
            growing=FrozenDict(
                {s: self.arrays[s].array.dtype for s in unstored if self.arrays[s].array.dynamic_size}
            ),
            changes_shape=bool(notes),
        )
        is_independent = (
            scan is not self.scan and not recurrence.stops and set(scan.carries) <= set(scan.counters)
        )
        # Only a recurrence runs in segments, which a length that is not known calls for.
        if is_independent and (length is not None or not (scan.sliced or scan.stacked)):
            accumulators = *map(Stack, scan.stacked), *map(Sum, scan.summed)
            sweep = Sweep(step, None, accumulators, scan.sliced, length, None, counters=scan.counters)
            op = FusingSweepOp((scan.traced,), Launcher(self.options), sweep, None)
            return call_sites.run(
                sizing.planned_sweep(lambda _: op, scan.inputs, None, self.options), scan.inputs
            )
        loop = sizing.planned_recurrence(
            recurrence, scan.traced, scan.inputs, checkpoints, self.options, self.xla
        )
        return call_sites.run(loop, scan.inputs, notes)
