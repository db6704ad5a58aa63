"""Makes the choices for dependent steps: their schedule, what a segment holds, and how they are compiled."""

import functools
import math
from dataclasses import replace
from typing import Any, cast

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import UnsupportedError, warn
from loopgrad._base.tensors import Values, among, are_known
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
from loopgrad._schedules.binomial import Binomial
from loopgrad._schedules.reversible import Reversible
from loopgrad._schedules.schedule import MOST_STEPS, Offload, Schedule
from loopgrad._schedules.segments import Blocked, KeepAll, Tapered, TwoLevel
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
# A segment that takes a graph this long is worth waking another core for.
_AHEAD_SECONDS = 1e-3
# On a GPU, a loop whose count is not a constant takes its steps in runs of this many.
_COUNTED_RUN = 16
# A memory_limit warns if it forces more body runs a step than this. The second stands for an unknown length.
_SLOW_REPEATS, _ASSUMED_SLOW_LENGTH = 10, 1000


class Planner:
    """Plans one call. `traced` has the body, and then any inverse."""

    def __init__(
        self, recurrence: Recurrence, traced: tuple[TracedStep, ...], inputs: Values, options: Options
    ) -> None:
        self.traced, self.inputs, self.options, self.target = traced, inputs, options, options.target
        saved = costs.costly_values(recurrence.plain.program, self.target)
        self.recurrence = recurrence = replace(recurrence, saved=saved)
        self.length = Length(None if recurrence.length == MOST_STEPS else recurrence.length, recurrence.stops)
        self.common = choosing.common(step := recurrence.step, self.length.exact, options)
        self.everything = inputs | traced[0].captures.read_all() if tf_tapes.tape_is_active() else {}
        self.product_bytes = sizes.total(recurrence.saved_specs.values())
        rows = [step.specs[s] for s in recurrence.sliced] + [step.result_specs[s] for s in recurrence.stacks]
        is_known, carry_bytes = are_known(among(step.specs, step.inputs).values()), recurrence.carry_bytes
        seconds = costs.graph_seconds(step.program, self.target)
        self.cost = StepCost(is_known, carry_bytes, self.product_bytes, sizes.total(rows), seconds)
        # The pool of each tapered schedule, and the schedule in equal segments that it came from.
        self._tapers: dict[Schedule, tuple[Pool, Schedule]] = {}

    def planned(self, checkpoints: int | str, xla: bool) -> RecurrenceOp:
        """Give the loop with its choices. `xla` says that it is certain to be compiled."""
        options, length, limit = self.options, self.length, limits.limit_of(self.options)
        if isinstance(checkpoints, int) and length.exact is None:
            checkpoints = min(checkpoints, _MOST_ONLINE_CHECKPOINTS)
        if options.offload:
            refuse_where_impossible(options.offload)
        plain = schedules.unlimited("auto" if options.offload else checkpoints, length, self.cost)
        wants_blocks = not options.offload and self._wants_blocks(checkpoints)
        other: Any = self._offloaded if options.offload else wants_blocks and self._in_blocks
        preferred = (other and other(checkpoints)) or plain
        if preferred.stored is None and (xla or options.memory_limit is not None):
            raise UnsupportedError(
                f'checkpoints="all" with {"XLA" if xla else "memory_limit"} needs a bound on the length. '
                'Give a Python integer for the count or maximum_iterations, or use checkpoints="auto".'
            )
        schedule, candidates = self._counted(preferred) or self._tapered(preferred), [preferred]
        if preferred.stored is not None and limit and limits.has_limit(site := self._site(schedule)):
            if type(preferred) is TwoLevel and length.exact and not preferred.offload:
                lean = schedules.two_level(length.exact)
                fits = length.exact * self.cost.carry_bytes <= self.target.working_bytes
                keeps_all = fits and not preferred.with_products
                others = self._tapered(preferred), self._counted(lean), self._tapered(lean), lean
                candidates = [*[KeepAll(length.exact)] * keeps_all, schedule, *filter(None, others)]

            def decide() -> tuple[Schedule, int]:
                needs = functools.cache(lambda schedule: self._site(schedule).working_bytes)
                if checkpoints != "auto":
                    return preferred, needs(preferred)
                with_count = other or (lambda _: None)
                return schedules.within(limit, needs, candidates, length, self.cost.carry_bytes, with_count)

            schedule, needed = limits.decided(site, (checkpoints, self._may_overwrite(True)), decide)
            plan = "the fewest checkpoints" if checkpoints == "auto" else f"checkpoints={checkpoints!r}"
            limits.enforce(options, needed, f"with {plan}")
            if checkpoints == "auto" and options.memory_limit:
                self._warn_if_slow(schedule)
        op = self._op(schedule)
        # With no tape in sight it may never write. If it does, the first checkpoint finds out.
        usable(schedule.offload, (op.offloaded_bytes or 0) if watched(self.everything) else 0)
        return op

    def with_inverse(self, checkpoints: int | str) -> RecurrenceOp:
        """Give the loop that runs backwards. Its higher derivatives have ordinary checkpoints."""
        asked = checkpoints if isinstance(checkpoints, int) else 0
        anchors = min(asked, max((self.length.most or MOST_STEPS) - 1, 0))
        schedule = Reversible.with_anchors(anchors, self.length.online)
        is_precise = choosing.needs_precise_products([each.step for each in self.traced], self.target)
        self.common = replace(self.common, precise_products=is_precise or None)
        if self.options.memory_limit is not None and limits.has_limit(site := self._site(schedule)):
            needed = limits.decided(site, checkpoints, lambda: site.working_bytes)
            limits.enforce(self.options, needed, "with its inverse")
        return self._op(schedule)

    def _op(self, schedule: Schedule) -> RecurrenceOp:
        """Make the remaining choices for a schedule."""
        recurrence, carry_bytes = self.recurrence, self.cost.carry_bytes
        pool, equal = self._tapers.get(schedule, (None, schedule))
        is_large = schedule.overwrites and (schedule.snapshots or 0) * carry_bytes >= _IN_PLACE_BYTES
        is_long = schedule.in_blocks or (recurrence.length or _PAIRED_STEPS) >= _PAIRED_STEPS
        if recurrence.inverse:
            equal = schedules.unlimited("auto", self.length, self.cost._replace(product_bytes=0))
        choices = replace(
            self.common,
            schedule=schedule,
            tangent_schedule=equal,
            saved=recurrence.saved if schedule.with_products else frozenset(),
            pool=pool,
            in_place=is_large and self._may_overwrite(limits.limit_of(self.options) is not None),
            paired_bytes=_PAIRED_CARRY_BYTES if is_long and self._copies_carries else None,
            runs_ahead=self._runs_ahead(schedule) or None,
            counted_run=self._counted_run(schedule),
        )
        recurrence = replace(recurrence, pool=pool, paired_bytes=choices.paired_bytes)
        recurrence = replace(recurrence, runs_ahead=bool(choices.runs_ahead), counted_run=choices.counted_run)
        return RecurrenceOp(self.traced, self.options, choices, recurrence)

    def _counted(self, equal: Schedule) -> Schedule | None:
        """Give two levels loops of constant counts, if they run on a GPU."""
        steps, is_plain = self.length.exact, type(equal) is TwoLevel and not equal.offload
        return (
            schedules.counted(cast(TwoLevel, equal), steps)
            if self.target.on_gpu and is_plain and steps
            else None
        )

    def _counted_run(self, schedule: Schedule) -> int | None:
        """Choose how many steps a GPU takes before its host waits. A binomial schedule has few long runs."""
        if not self.target.on_gpu or isinstance(schedule, Binomial):
            return None
        return schedule.segment if schedule.in_blocks else _COUNTED_RUN

    def _runs_ahead(self, schedule: Schedule) -> bool:
        """Tell whether a core is likely to be idle, and a second segment takes little memory."""
        plain, target = self.recurrence.plain, self.target
        is_plain = type(schedule) in (TwoLevel, Blocked) and not (schedule.offload or context.now().in_body)
        if not is_plain or target.on_gpu or target.cores < 2 or limits.limit_of(self.options) is not None:
            return False
        shapes = [spec.shape for spec in self.recurrence.checkpoint_specs.values()]
        # One unknown length is most likely that of a batch. Several may be the sides of a huge grid.
        is_bounded = all(shape.rank is not None and list(shape).count(None) < 2 for shape in shapes)
        each = sum(sizes.entries(x, sizes.ASSUMED_LENGTH) * x.dtype.size for x in self._held(schedule))
        is_small = schedule.segment * each + sizes.peak(plain.program).at() <= target.working_bytes
        nodes = list(plain.program.walk())
        # XLA shares out the other ops among the cores, but hardly a small product.
        has_idle_core = not schedule.in_blocks or any(ops.has(node, ops.PRODUCT) for node in nodes)
        is_flat = not (
            plain.minds_order or self.common.guarded or any(ops.has(node, ops.LOOP) for node in nodes)
        )
        is_long = schedule.segment * self.cost.seconds >= _AHEAD_SECONDS
        return is_bounded and is_small and has_idle_core and is_flat and is_long

    def _held(self, schedule: Schedule) -> list[tf.TensorSpec]:
        saved = self.recurrence.saved_specs.values() if schedule.with_products else ()
        return [*self.recurrence.checkpoint_specs.values(), *saved]

    def _site(self, schedule: Schedule) -> CallSite:
        return limits.site_of(self._op(schedule), self.inputs)

    def _wants_blocks(self, checkpoints: int | str) -> bool:
        """Tell whether the loop is better off in compiled blocks than as it is."""
        recurrence, options, length = self.recurrence, self.options, self.length
        most = length.most or math.inf
        if isinstance(checkpoints, int):
            is_large = min(checkpoints, most) * self.cost.carry_bytes > _RESERVED_BYTES
            is_generous = checkpoints > schedules.DEFAULT_CHECKPOINTS and is_large and length.exact is None
        else:
            is_large = most * self.cost.carry_bytes > schedules.BLOCK_BYTES
            is_generous = checkpoints == "all" and length.online and is_large
        # Each block copies the arrays that it is given whole.
        is_light = sizes.total(recurrence.dense.values()) <= choosing.BLOCKED_CLOSURE_BYTES
        is_long = most >= choosing.BLOCKED_EAGER_STEPS
        is_one_of_many = choosing.had_another_length(self.traced[0].step, length.exact)
        is_long_call = (
            checkpoints == "auto" and is_light and (is_one_of_many or (is_long and tf.executing_eagerly()))
        )
        has_rows = recurrence.sliced or recurrence.stacks
        is_open = not self.cost.is_known or (length.exact is None and has_rows)
        is_cheaper = options.memory_limit is None and (is_generous or is_long_call)
        is_guarded = self.common.guarded and checkpoints == "auto"
        if not (is_open or recurrence.step.prints or is_guarded or is_cheaper):
            return False
        is_possible = choosing.may_choose_at_run_time(options) and recurrence.length != 0
        trial = is_possible and self._in_blocks("auto")
        return bool(trial and choosing.compiles(self._op(trial), self.inputs))

    def _in_blocks(self, checkpoints: int | str) -> Schedule | None:
        """Choose blocks, unless they are too short to repay the whole gradient that each makes of a table."""
        program = self.recurrence.step.program
        found = schedules.in_blocks(checkpoints, self.length, self.cost)
        tables = {node.inputs[0] for node in program.nodes if ops.has(node, ops.INDEXES)}
        table_seconds = 3 * self.target.seconds_per_byte * sizes.total(program.specs_of(tables))
        return found if found and found.period * self.cost.seconds > table_seconds else None

    def _offloaded(self, checkpoints: int | str) -> Schedule:
        """Choose the schedule that offloads. Compiled steps run in blocks, since XLA cannot offload."""
        offload = cast(Offload, self.options.offload)
        schedule = schedules.offloaded(checkpoints, self.length, self.cost, offload, self.target)
        inner = replace(schedule, snapshots=1, offload=None)
        blocked = Blocked.of(KeepAll(None, offload=schedule.offload), inner)
        compiles = self.recurrence.length != 0 and choosing.compiles(self._op(blocked), self.inputs)
        return blocked if compiles else schedule

    def _tapered(self, equal: Schedule) -> Schedule:
        """Let the segments of two levels grow into the room of the used checkpoints, if that saves enough."""
        recurrence = self.recurrence
        is_plain = type(equal) is TwoLevel and not equal.offload
        if not (is_plain and recurrence.length and self._may_overwrite(True)):
            return equal
        unread, saved = self._only_added(), list(recurrence.checkpoint_specs.values())
        held = [spec for slot, spec in recurrence.checkpoint_specs.items() if slot not in unread]
        held += recurrence.saved_specs.values() if equal.with_products else ()
        each = sizes.total(held)
        otherwise = (equal.snapshots or 0) * self.cost.carry_bytes + equal.segment * each
        is_dense = all(spec.shape.num_elements() and spec.dtype in ops.PLAIN for spec in saved + held)
        if not (held and saved and otherwise >= _TAPERED_BYTES and is_dense):
            return equal
        schedule = Tapered.of(recurrence.length, self.cost.carry_bytes, each, equal.with_products)

        def pooled(row: tf.TensorSpec) -> tuple[int, Pool]:
            """Give the bytes in all, with a pool of such rows."""
            pool = Pool(row, 0, 0, 0)
            counts = [sum(map(pool.rows_of, specs)) for specs in (saved, held)]
            apart = [sizes.total(s for s in specs if not pool.rows_of(s)) for specs in (saved, held)]
            rows = schedule.room(*counts)
            others = len(schedule.lengths) * apart[0] + schedule.segment * apart[1]
            return rows * sizes.size(row) + others, Pool(row, rows, *counts)

        needed, pool = min(map(pooled, saved), key=lambda pair: pair[0])
        self._tapers[schedule] = pool, equal
        is_smaller = needed < _TAPERED_SHARE * otherwise and pool.rows * sizes.entries(pool.row) < 2**31
        return schedule if is_smaller and choosing.compiles(self._op(schedule), self.everything) else equal

    def _only_added(self) -> frozenset[str]:
        """Forecast the carries that the gradient will not read, since they are only added or scaled."""
        program, carries = self.recurrence.step.program, self.recurrence.carries
        varying = self.traced[0].varying(watched(self.everything), carries)
        moving = program.after(program.named(varying), ops.MEASURES)

        def reads_operands(node: Node) -> bool:
            is_scaled = ops.has(node, ops.MULTILINEAR) and sum(name in moving for name in node.inputs) == 1
            return not (is_scaled or ops.has(node, ops.ADDITIVE | ops.WRITES_LIST | ops.MEASURES))

        operands = (name for node in filter(reads_operands, program.nodes) for name in node.inputs)
        read = program.before(operands, ops.MEASURES)
        return frozenset(s for s in varying.intersection(carries) if read.isdisjoint(program.named([s])))

    @functools.cached_property
    def _copies_carries(self) -> bool:
        """Tell whether copying the large carries would take much of a compiled step, as for a stencil."""

        def is_large(spec: tf.TensorSpec) -> bool:
            is_small = spec.shape.is_fully_defined() and sizes.size(spec) < _PAIRED_CARRY_BYTES
            return spec.dtype.is_floating and not is_small

        step, nodes = self.recurrence.step, list(self.recurrence.step.program.walk_with_owners())
        large = [slot for slot in self.recurrence.carries if is_large(step.specs[slot])]
        heavy = ops.LOOP | ops.FACTORISES | ops.RANDOM | ops.PRODUCT
        is_heavy = (ops.has(node, heavy) and not is_stencil(node, owner) for node, owner in nodes)
        if not large or self.target.on_gpu or len(nodes) > _PAIRED_OPS or any(is_heavy):
            return False
        made = (node for node, _ in nodes if node.inputs and node.specs and is_large(node.specs[0]))
        moves = (not ops.has(node, ops.ELEMENTWISE | ops.RESHAPES) for node in made)
        return any(moves) or any(map(step.source_of, large))

    def _may_overwrite(self, is_counted_on: bool) -> bool:
        """Tell whether the backward pass will be the last to need the checkpoints.

        A graph makes a copy by itself if it has to. There the answer must be sure only if it is counted on.
        """
        if context.now().in_body or not watched(self.everything):
            return False
        tensors = list(self.everything.values())
        is_single = not (tf_tapes.may_differentiate_twice(tensors) or any(map(tf_tapes.has_tangent, tensors)))
        if tf.executing_eagerly():
            return is_single
        is_sure = is_single and tf_tapes.has_tape_within_function()
        return tf.inside_function() and (is_sure or not is_counted_on)

    def _warn_if_slow(self, schedule: Schedule) -> None:
        options, length = self.options, self.length
        steps = length.exact or min(length.most or _ASSUMED_SLOW_LENGTH, _ASSUMED_SLOW_LENGTH)
        if steps + (runs := schedules.expected_runs(schedule, steps)) > _SLOW_REPEATS * steps:
            fix = "" if options.offload else ', or pass offload="host" or a directory'
            warn(
                f"memory_limit={format_bytes(options.memory_limit)} leaves {options.name} room for "
                f"{schedule.stored} checkpoint{'s' * (schedule.stored != 1)}. The gradient of {steps:,} "
                f"steps then runs the body {runs:,} times, {runs / (2 * steps):,.0f} times as often as "
                f"with no limit. Raise the limit, make the carry smaller{fix}."
            )
