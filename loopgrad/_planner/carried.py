"""Traces a loop that has a carry, and runs it on the engine that suits it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import LoopgradError, UnsupportedError
from loopgrad._base.tensors import Values
from loopgrad._base.tf_private import tf_xla
from loopgrad._engines.accumulators.basic import Stack
from loopgrad._engines.loop import Choices, Options
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._engines.sweep.fusion import FusingSweepOp
from loopgrad._ir import sizes
from loopgrad._ir.step import CONDITION
from loopgrad._planner import calling, limits, lists, sweeps
from loopgrad._planner.inverses import TracedInverse
from loopgrad._planner.recognition import Recognition, Scan
from loopgrad._planner.recurrences import Planner
from loopgrad._schedules.schedule import MOST_STEPS
from loopgrad._tracing.arrays import ArrayLeaf, is_only_written
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.carries import Carry
from loopgrad._tracing.over import Over
from loopgrad._tracing.trace import TracedStep

# An array that is read and written is compiled, and so copied into each checkpoint, up to either size.
_MOST_STORED_ROWS, _STORED_ARRAY_BYTES = 16, 2**18
# One that is only written is compiled up to this size, even if the loop leaves most of its rows empty.
_UNSTORED_ARRAY_BYTES = 2**24


def is_compiled(options: Options) -> bool:
    """Whether XLA is certain to run a loop that is called now."""
    return options.jit_compile is True or tf_xla.in_xla_context()


def carries_of(
    traced: TracedStep, slots: Iterable[str], arrays: Mapping[str, ArrayLeaf]
) -> tuple[tuple[str, ...], dict[str, ArrayLeaf]]:
    """The loop variables that the body changes, and the arrays among them that it only writes."""
    carries = tuple(slot for slot in slots if traced.step.source_of(slot) != slot)
    return carries, {s: leaf for s, leaf in arrays.items() if s in carries and is_only_written(traced, s)}


@dataclass
class Carried:
    scan: Scan
    options: Options
    # The carries that are arrays, and those of them that stay out of the checkpoints.
    arrays: dict[str, ArrayLeaf]
    unstored: dict[str, ArrayLeaf]
    # By its name, the initial shape and the invariant of each carry whose shape may change.
    changed_shapes: dict[str, tuple[tf.TensorShape, tf.TensorShape]]
    # For `explain`.
    notes: tuple[str, ...] = ()
    inverse: TracedInverse | None = None

    def recognised(self, first_condition: tf.Tensor) -> Recognition:
        """For a step that has the output CONDITION."""
        scan = replace(self.scan, inputs=self.scan.inputs | {CONDITION: first_condition})
        uniform = [s for s, leaf in self.unstored.items() if leaf.is_uniform(not self.changed_shapes)]
        xla = is_compiled(self.options)
        return Recognition(scan, uniform, self.options.target, xla, self.inverse is not None)

    def dense_lists(self, scan: Scan) -> dict[str, tf.TensorSpec]:
        """The lists that the loop is to take as dense tensors, which XLA can."""
        is_certain, found = is_compiled(self.options), {}
        steps = 0 if tf.is_tensor(scan.length) or scan.length == MOST_STEPS else scan.length
        for slot, leaf in self.arrays.items():
            is_list = slot in scan.carries and scan.inputs[slot].dtype == tf.variant
            spec = leaf.dense_spec() if is_list and (is_certain or self.options.jit_compile) else None
            is_unstored = slot in self.unstored
            if spec and ((is_certain and is_unstored) or self._is_affordable(spec, is_unstored, steps)):
                found[slot] = spec
        return found

    def _is_affordable(self, spec: tf.TensorSpec, is_unstored: bool, steps: int) -> bool:
        """A list's unwritten rows take no memory, and its checkpoints share the written ones."""
        if is_unstored:
            return spec.shape[0] <= 2 * steps or sizes.size(spec) <= _UNSTORED_ARRAY_BYTES
        return spec.shape[0] <= _MOST_STORED_ROWS or sizes.size(spec) <= _STORED_ARRAY_BYTES

    def run(self, scan: Scan, checkpoints: int | str, reverse: bool = False) -> Values:
        """Run `self.scan`, or what that has been recognised as."""
        changed = self.changed_shapes.items()
        changes = [f"{x} changes shape from {a}; its derived invariant is {b}." for x, (a, b) in changed]
        is_counted = CONDITION not in scan.traced.step.output_specs
        is_unbounded = not is_counted or (tf.is_tensor(scan.length) and not scan.sliced)
        is_scan = scan is self.scan
        if is_unbounded and is_compiled(self.options):
            scan = replace(scan, traced=scan.traced.without_keeping("under XLA in a loop of unknown length"))
        if not self.inverse:
            scan = replace(scan, traced=scan.traced.with_plain_draws(is_counted))
        length, step = None if tf.is_tensor(scan.length) else scan.length, scan.traced.step
        is_independent = is_counted and set(scan.carries) <= set(scan.counters)
        # As a recurrence, it runs in blocks also where another dimension than the length is unknown.
        if not is_scan and is_independent and (length is not None or not (scan.sliced or scan.stacked)):
            accumulators = *map(Stack, scan.stacked), *scan.sums
            sweep = Sweep(step, None, accumulators, scan.sliced, length, None, counters=scan.counters)
            op = FusingSweepOp((scan.traced,), self.options, Choices(self.options.target), sweep, None)
            planned = sweeps.planned(lambda _: op, scan.inputs, None, self.options)
            return calling.run(planned, scan.inputs, self.notes)
        arrays = {slot: leaf.array for slot, leaf in self.unstored.items() if slot in scan.carries}
        recurrence = Recurrence(
            step=step,
            carries=scan.carries,
            stacked=scan.stacked,
            sums=scan.sums,
            sliced=scan.sliced,
            length=length,
            reverse=reverse,
            unstored=frozenset(arrays),
            growing=FrozenDict({slot: array.dtype for slot, array in arrays.items() if array.dynamic_size}),
            changes_shape=bool(changes),
            dense=FrozenDict(self.dense_lists(scan)),
        )
        inputs = scan.inputs | {s: lists.as_tensor(scan.inputs[s], x) for s, x in recurrence.dense.items()}
        if self.inverse and checkpoints != "all":
            inverse = self.inverse.of(recurrence)
            recurrence = replace(recurrence, inverse=inverse)
            traced = scan.traced, replace(self.inverse.traced, step=inverse.step)
            loop = Planner(recurrence, traced, inputs, self.options).with_inverse(checkpoints)
        else:
            planner = Planner(recurrence, (scan.traced,), inputs, self.options)
            loop = planner.planned(checkpoints, is_compiled(self.options))
        outputs = calling.run(loop, inputs, (*self.notes, *changes))
        return outputs | {slot: lists.as_list(outputs[slot]) for slot in recurrence.dense}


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
        carry.fix_shapes()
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
        carry.fix_shapes()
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
