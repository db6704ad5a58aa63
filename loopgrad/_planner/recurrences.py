"""Makes the choices for a loop of dependent steps: its schedule, what a segment holds, and how it is compiled."""

import dataclasses
import functools
import math
import warnings
from typing import cast

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LoopgradWarning, UnsupportedError
from loopgrad._base.tensors import Values
from loopgrad._base.tf_private import tf_tapes
from loopgrad._base.units import format_bytes
from loopgrad._engines.loop import Options
from loopgrad._engines.recurrence.op import RecurrenceOp
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._engines.stores import Pool
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node
from loopgrad._planner import choosing, costs, limits, schedules
from loopgrad._planner.call_sites import CallSite
from loopgrad._planner.schedules import Length, StepCost
from loopgrad._runtime.bind import watched
from loopgrad._runtime.offloading.conditions import refuse_where_impossible, usable
from loopgrad._schedules.blocked import Blocked
from loopgrad._schedules.reversible import Reversible
from loopgrad._schedules.schedule import MOST_STEPS, Offload, Schedule
from loopgrad._schedules.segments import KeepAll, TwoLevel
from loopgrad._schedules.tapered import Tapered
from loopgrad._tracing.trace import TracedStep
from loopgrad._xla.cpu.stencils import is_stencil

# With this many checkpoints, no step of two million runs more than twice before it is differentiated. A loop
# of unknown length never gets more, and reserves them only if they take no more than these bytes.
_MOST_ONLINE_CHECKPOINTS, _RESERVED_BYTES = 2048, 2**26
# This many compiled steps of up to so many ops, with a carry of this size, are taken in pairs.
_PAIRED_STEPS, _PAIRED_OPS, _PAIRED_CARRY_BYTES = 64, 200, 2**15
# From this size of all the checkpoints on, sparing a copy of them is worth a second compiled function.
_IN_PLACE_BYTES = 2**17
# Segments are tapered if equal ones would store this much, and tapered ones less than this share of that.
_TAPERED_BYTES, _TAPERED_SHARE = 2**21, 0.9
# A memory_limit warns if it forces more body runs a step than this. An unknown length is taken to be the second.
_SLOW_REPEATS, _ASSUMED_SLOW_LENGTH = 10, 1000


class Planner:
    """Plans one call. `traced` has the body, and then any inverse."""

    def __init__(
        self, recurrence: Recurrence, traced: tuple[TracedStep, ...], inputs: Values, options: Options
    ) -> None:
        self.traced, self.inputs, self.options, self.target = traced, inputs, options, options.target
        self.recurrence = recurrence = dataclasses.replace(
            recurrence, saved=costs.costly_values(recurrence.plain.program, self.target)
        )
        self.length = Length(None if recurrence.length == MOST_STEPS else recurrence.length, recurrence.stops)
        self.common = choosing.common(step := recurrence.step, self.length.exact, options)
        self.everything = inputs | traced[0].captures.read_all() if tf_tapes.tape_is_active() else {}
        self.product_bytes = sum(map(sizes.size, recurrence.saved_specs.values()))
        rows = [step.specs[slot] for slot in recurrence.sliced] + [
            step.result_specs[slot] for slot in recurrence.stacks
        ]
        self.cost = StepCost(
            all(step.specs[slot].shape.is_fully_defined() for slot in step.inputs if slot in step.specs),
            recurrence.carry_bytes,
            recurrence.carry_bytes + self.product_bytes + sum(map(sizes.size, rows)),
            self.product_bytes > 0,
            costs.graph_seconds(step.program, self.target),
        )
        # The pool of each tapered schedule, and the schedule in equal segments that it came from.
        self._tapers: dict[Schedule, tuple[Pool, Schedule]] = {}

    def planned(self, checkpoints: int | str, xla: bool) -> RecurrenceOp:
        """Give the loop with its choices. `xla` says that it is certain to be compiled."""
        options, length, limit = self.options, self.length, limits.limit_of(self.options)
        if isinstance(checkpoints, int) and length.exact is None:
            checkpoints = min(checkpoints, _MOST_ONLINE_CHECKPOINTS)
        if options.offload:
            refuse_where_impossible(options.offload)
        plain = schedules.unlimited(
            "auto" if options.offload else checkpoints, length, self.cost.carry_bytes, self.product_bytes
        )
        other = (
            self._offloaded
            if options.offload
            else self._in_blocks
            if self._wants_blocks(checkpoints)
            else lambda _: None
        )
        preferred = other(checkpoints) or plain
        if preferred.stored is None and (xla or options.memory_limit is not None):
            raise UnsupportedError(
                f'checkpoints="all" with {"XLA" if xla else "memory_limit"} needs a bound on the length. '
                'Give a Python integer for the count or maximum_iterations, or use checkpoints="auto".'
            )
        schedule, candidates = self._tapered(preferred), [preferred]
        if preferred.stored is not None and limit and limits.has_limit(site := self._site(schedule)):
            if type(preferred) is TwoLevel and length.exact and not preferred.offload:
                lean = schedules.two_level(length.exact)
                keeps_all = (
                    not preferred.with_products
                    and length.exact * self.cost.carry_bytes <= self.target.working_bytes
                )
                candidates = [*[KeepAll(length.exact)] * keeps_all, schedule, self._tapered(lean), lean]

            def decide() -> tuple[Schedule, int]:
                needs = functools.cache(lambda schedule: self._site(schedule).working_bytes)
                if checkpoints != "auto":
                    return preferred, needs(preferred)
                return schedules.within(
                    limit,
                    needs,
                    candidates,
                    length,
                    self.cost.carry_bytes,
                    lambda count: other(count) or schedules.capped(length, count),
                )

            schedule, needed = limits.decided(site, (checkpoints, self._may_overwrite(True)), decide)
            limits.enforce(
                options,
                needed,
                "with the fewest checkpoints"
                if checkpoints == "auto"
                else f"with checkpoints={checkpoints!r}",
            )
            if checkpoints == "auto" and options.memory_limit:
                self._warn_if_slow(schedule)
        op = self._op(schedule)
        # With no tape in sight it may never write. If it does, the first checkpoint finds out.
        usable(schedule.offload, (op.offloaded_bytes or 0) if watched(self.everything) else 0)
        return op

    def with_inverse(self, checkpoints: int | str) -> RecurrenceOp:
        """Give the loop that runs backwards. Its higher derivatives have ordinary checkpoints."""
        anchors = min(
            checkpoints if isinstance(checkpoints, int) else 0, max((self.length.most or MOST_STEPS) - 1, 0)
        )
        schedule = Reversible.with_anchors(anchors, self.length.online)
        if self.options.memory_limit is not None and limits.has_limit(site := self._site(schedule)):
            limits.enforce(
                self.options,
                limits.decided(site, checkpoints, lambda: site.working_bytes),
                "with its inverse",
            )
        return self._op(schedule)

    def _op(self, schedule: Schedule) -> RecurrenceOp:
        """Make the remaining choices for a schedule."""
        recurrence, carry_bytes = self.recurrence, self.cost.carry_bytes
        pool, equal = self._tapers.get(schedule, (None, schedule))
        is_large = schedule.overwrites and (schedule.snapshots or 0) * carry_bytes >= _IN_PLACE_BYTES
        is_long = schedule.in_blocks or (recurrence.length or _PAIRED_STEPS) >= _PAIRED_STEPS
        choices = dataclasses.replace(
            self.common,
            schedule=schedule,
            tangent_schedule=schedules.unlimited("auto", self.length, carry_bytes, 0)
            if recurrence.inverse
            else equal,
            saved=recurrence.saved if schedule.with_products else frozenset(),
            pool=pool,
            in_place=is_large and self._may_overwrite(limits.limit_of(self.options) is not None),
            paired_bytes=_PAIRED_CARRY_BYTES if is_long and self._copies_carries else None,
        )
        recurrence = dataclasses.replace(recurrence, pool=pool, paired_bytes=choices.paired_bytes)
        return RecurrenceOp(self.traced, self.options, choices, recurrence)

    def _site(self, schedule: Schedule) -> CallSite:
        return limits.site_of(self._op(schedule), self.inputs)

    def _wants_blocks(self, checkpoints: int | str) -> bool:
        """Tell whether the loop is better off in compiled blocks than as it is."""
        recurrence, options, length, most = (
            self.recurrence,
            self.options,
            self.length,
            self.length.most or math.inf,
        )
        if isinstance(checkpoints, int):
            is_large = min(checkpoints, most) * self.cost.carry_bytes > _RESERVED_BYTES
            is_generous = checkpoints > schedules.DEFAULT_CHECKPOINTS and is_large and length.exact is None
        else:
            is_generous = (
                checkpoints == "all"
                and length.online
                and most * self.cost.carry_bytes > schedules.BLOCK_BYTES
            )
        # Each block copies the arrays that it is given whole.
        is_light = sum(map(sizes.size, recurrence.dense.values())) <= choosing.BLOCKED_CLOSURE_BYTES
        is_long_call = (
            checkpoints == "auto"
            and most >= choosing.BLOCKED_EAGER_STEPS
            and tf.executing_eagerly()
            and is_light
        )
        is_open = not self.cost.is_known or (
            length.exact is None and (recurrence.sliced or recurrence.stacks)
        )
        if not (
            is_open
            or recurrence.step.prints
            or (options.memory_limit is None and (is_generous or is_long_call))
        ):
            return False
        trial = (
            choosing.may_choose_at_run_time(options) and recurrence.length != 0 and self._in_blocks("auto")
        )
        return bool(trial and choosing.compiles(self._op(trial), self.inputs))

    def _in_blocks(self, checkpoints: int | str) -> Schedule | None:
        """Choose blocks, unless they are too short to repay the whole gradient that each makes of a table."""
        found, program = (
            schedules.in_blocks(checkpoints, self.length, self.cost),
            self.recurrence.step.program,
        )
        tables = {node.inputs[0] for node in program.nodes if ops.has(node, ops.INDEXES)}
        table_seconds = (
            3 * self.target.seconds_per_byte * sum(sizes.size(program.value_specs[name]) for name in tables)
        )
        return found if found and found.period * self.cost.seconds > table_seconds else None

    def _offloaded(self, checkpoints: int | str) -> Schedule:
        """Choose the schedule that offloads. It runs in blocks if the steps compile, since XLA cannot offload."""
        schedule = schedules.offloaded(
            checkpoints, self.length, self.cost, cast(Offload, self.options.offload), self.target
        )
        inner = dataclasses.replace(schedule, snapshots=1, offload=None)
        blocked = Blocked.of(KeepAll(None, offload=schedule.offload), inner)
        return (
            blocked
            if self.recurrence.length != 0 and choosing.compiles(self._op(blocked), self.inputs)
            else schedule
        )

    def _tapered(self, equal: Schedule) -> Schedule:
        """Let the segments of two levels grow into the room of the used checkpoints, if that saves enough."""
        recurrence = self.recurrence
        if (
            type(equal) is not TwoLevel
            or equal.offload
            or not recurrence.length
            or not self._may_overwrite(True)
        ):
            return equal
        unread, saved = self._only_added(), list(recurrence.checkpoint_specs.values())
        held = [spec for slot, spec in recurrence.checkpoint_specs.items() if slot not in unread]
        held += recurrence.saved_specs.values() if equal.with_products else ()
        each = sum(map(sizes.size, held))
        otherwise = (equal.snapshots or 0) * self.cost.carry_bytes + equal.segment * each
        if not (
            held
            and saved
            and otherwise >= _TAPERED_BYTES
            and all(spec.shape.num_elements() and spec.dtype in ops.PLAIN for spec in saved + held)
        ):
            return equal
        schedule = Tapered.of(recurrence.length, self.cost.carry_bytes, each, equal.with_products)

        def pooled(row: tf.TensorSpec) -> tuple[int, Pool]:
            """Give the bytes in all, with a pool of such rows."""
            pool = Pool(row, 0, 0, 0)
            counts = [sum(map(pool.rows_of, specs)) for specs in (saved, held)]
            apart = [
                sum(sizes.size(spec) for spec in specs if not pool.rows_of(spec)) for specs in (saved, held)
            ]
            rows = schedule.room(*counts)
            return rows * sizes.size(row) + len(schedule.lengths) * apart[0] + schedule.segment * apart[
                1
            ], Pool(row, rows, *counts)

        needed, pool = min(map(pooled, saved), key=lambda pair: pair[0])
        self._tapers[schedule] = pool, equal
        is_smaller = needed < _TAPERED_SHARE * otherwise and pool.rows * sizes.entries(pool.row) < 2**31
        return schedule if is_smaller and choosing.compiles(self._op(schedule), self.everything) else equal

    def _only_added(self) -> frozenset[str]:
        """Forecast the carries that the gradient will not read: those that are at most scaled by a constant."""
        program, carries = self.recurrence.step.program, self.recurrence.carries
        varying = self.traced[0].varying(watched(self.everything), carries)
        moving = program.after(program.named(varying), ops.MEASURES)

        def reads_operands(node: Node) -> bool:
            is_scaled = ops.has(node, ops.MULTILINEAR) and sum(name in moving for name in node.inputs) == 1
            return not (is_scaled or ops.has(node, ops.ADDITIVE | ops.WRITES_LIST | ops.MEASURES))

        read = program.before(
            (name for node in filter(reads_operands, program.nodes) for name in node.inputs), ops.MEASURES
        )
        return frozenset(
            slot for slot in varying.intersection(carries) if read.isdisjoint(program.named([slot]))
        )

    @functools.cached_property
    def _copies_carries(self) -> bool:
        """Whether copying the large carries would take much of a compiled step's time, as it does for a stencil."""

        def is_large(spec: tf.TensorSpec) -> bool:
            return spec.dtype.is_floating and (
                not spec.shape.is_fully_defined() or sizes.size(spec) >= _PAIRED_CARRY_BYTES
            )

        step, nodes = self.recurrence.step, list(self.recurrence.step.program.walk_with_owners())
        large = [slot for slot in self.recurrence.carries if is_large(step.specs[slot])]
        is_heavy = (
            ops.has(n, ops.LOOP | ops.FACTORISES | ops.RANDOM | ops.PRODUCT) and not is_stencil(n, owner)
            for n, owner in nodes
        )
        if not large or self.target.on_gpu or len(nodes) > _PAIRED_OPS or any(is_heavy):
            return False
        moves = (
            is_large(n.specs[0]) and not ops.has(n, ops.ELEMENTWISE | ops.RESHAPES)
            for n, _ in nodes
            if n.inputs and n.specs
        )
        return any(moves) or any(map(step.source_of, large))

    def _may_overwrite(self, is_counted_on: bool) -> bool:
        """Tell whether the backward pass will be the last to need the checkpoints.

        A graph makes a copy by itself if it has to, so there the answer need be sure only if it is counted on.
        """
        if context.now().in_body or not watched(self.everything):
            return False
        tensors = list(self.everything.values())
        is_single = not (tf_tapes.may_differentiate_twice(tensors) or any(map(tf_tapes.has_tangent, tensors)))
        if tf.executing_eagerly():
            return is_single
        return tf.inside_function() and (
            not is_counted_on or (is_single and tf_tapes.has_tape_within_function())
        )

    def _warn_if_slow(self, schedule: Schedule) -> None:
        options, steps = (
            self.options,
            self.length.exact or min(self.length.most or _ASSUMED_SLOW_LENGTH, _ASSUMED_SLOW_LENGTH),
        )
        if steps + (runs := schedules.expected_runs(schedule, steps)) > _SLOW_REPEATS * steps:
            warnings.warn(
                f"memory_limit={format_bytes(options.memory_limit)} leaves {options.name} room for {schedule.stored} "
                f"checkpoint{'s' * (schedule.stored != 1)}. The gradient of {steps:,} steps then runs the body "
                f"{runs:,} times, {runs / (2 * steps):,.0f} times as often as with no limit. Raise the limit, "
                f"""make the carry smaller{"" if options.offload else ', or pass offload="host" or a directory'}.""",
                LoopgradWarning,
                stacklevel=1,
            )
