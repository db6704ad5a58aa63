"""What `scan` and `while_loop` share: tracing a body that has a carry."""

from collections.abc import Callable
from typing import Any

from loopgrad._base.errors import LoopgradError, UnsupportedError
from loopgrad._base.tensors import Values
from loopgrad._engines.loop import Options
from loopgrad._ir.slots import CONDITION
from loopgrad._planner import limits
from loopgrad._planner.carried import Carried, carries_of, is_compiled
from loopgrad._planner.recognition import Scan
from loopgrad._tracing.arrays import ArrayLeaf
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.carries import Carry
from loopgrad._tracing.over import Over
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
    if is_compiled(options):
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


def traced_loop(
    function: Callable[[Values], Values], body: Any, carry: Carry, over: Over, options: Options
) -> Carried:
    """`function` calls the body on the carry's tensors."""
    arrays = {carry.slots(leaf)[0]: leaf for leaf in carry.leaves if isinstance(leaf, ArrayLeaf)}
    with limits.enclosing(options):
        traced, slots = _traced(function, body, carry, over, options), list(carry.specs())
        carries, unstored = carries_of(traced, slots, arrays)
        if arrays and is_compiled(options):
            for leaf in arrays.values():
                leaf.make_dense()
            traced = _traced(function, body, carry, over, options)
    stacked = tuple(slot for slot in traced.step.outputs if slot not in slots and slot != CONDITION)
    scan = Scan(traced, carry.initial() | over.inputs, over.length, carries, frozenset(over.tensors), stacked)
    return Carried(scan, options, arrays, unstored, carry.changed_shapes())
