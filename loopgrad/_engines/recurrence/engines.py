"""The engines for dependent steps. One stores some carries, and the other recomputes the rest from them."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import tensorflow as tf

from loopgrad._base.tensors import Count, Values, among, dimension, without
from loopgrad._emitting.emitter import Emitter
from loopgrad._engines.accumulation import Accumulation
from loopgrad._engines.accumulators.basic import Accumulator, Extent
from loopgrad._engines.accumulators.gradients import gradients_from
from loopgrad._engines.loop import LoopEngine
from loopgrad._engines.recurrence.executor import Adjoint, BackwardGraphExecutor, GraphExecutor, State
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._engines.slicing import result_shapes
from loopgrad._ir import sizes
from loopgrad._ir.step import CONDITION, FIRST, LENGTH, Step
from loopgrad._runtime.plan import Operands, Results
from loopgrad._schedules.schedule import Schedule
from loopgrad._schedules.segments import Blocked, KeepAll
from loopgrad._xla.passes import Mode


@dataclass(frozen=True)
class _Pass(LoopEngine):
    recurrence: Recurrence
    schedule: Schedule

    most_steps = property(lambda self: self.recurrence.length)
    per_step = property(lambda self: self.recurrence.per_step)
    has_twin = property(lambda self: self.recurrence.block is not None)
    may_print = property(lambda self: self.recurrence.block is not None and not self.is_backward)

    @property
    def obstacle(self) -> str | None:
        recurrence = self.recurrence
        is_open = recurrence.inverse and recurrence.length is None and not recurrence.sliced
        if self.schedule.offload:
            return "it offloads, and cannot run in compiled blocks"
        if self.schedule.stored is None:
            return "XLA needs a bound on the checkpoints"
        if recurrence.stacks and (is_open or (recurrence.stops and not recurrence.block)):
            return "XLA needs the length of what is stacked"
        return "a carry's shape may change" if recurrence.changes_shape else None

    @property
    def stored_bytes(self) -> int:
        recurrence, schedule = self.recurrence, self.schedule
        # Besides the checkpoints there are the carry being advanced and its cotangent, and any two trails.
        stored = ((schedule.stored or 0) + 2 + 2 * bool(recurrence.inverse)) * recurrence.carry_bytes
        unread = sum(sizes.size(recurrence.step.specs[slot]) for slot in recurrence.unread(self.steps[0]))
        products = sizes.total(recurrence.saved_specs.values()) * schedule.with_products
        segment = schedule.segment * (products - unread * (schedule.period == schedule.segment))
        second = segment + schedule.segment * recurrence.carry_bytes if recurrence.runs_ahead else 0
        return stored + segment + second

    def carried_specs(self, inputs: Values) -> Values:
        """Give the specs with which carries enter a block. They may be looser than at the loop's start."""
        return among(self.recurrence.carry_specs, (*inputs, *self.recurrence.carries))

    def _extent(self, rows: Count, emitter: Emitter, grows: bool = False) -> Extent:
        recurrence = self.recurrence
        has_count = emitter.xla and (self.is_backward or not recurrence.stops)
        is_even = self.schedule.is_even(None if recurrence.stops else recurrence.length)
        paired = recurrence.paired_sizes if has_count else None
        extent = Extent(rows, rows, xla=emitter.xla, grows=grows, paired_sizes=paired, is_even=is_even)
        counted_run = recurrence.counted_run if has_count else None
        return replace(extent, counted_run=counted_run, on_gpu=emitter.target.on_gpu)


@dataclass(frozen=True)
class ForwardPass(_Pass):
    # False where nobody can ask for a gradient.
    checkpointed: bool = True
    executor_type: ClassVar[Any] = GraphExecutor

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.recurrence.step,)

    @property
    def inputs(self) -> frozenset[str]:
        starts = (each.first for each in self.recurrence.sums)
        return super().inputs | {LENGTH, FIRST, CONDITION, *self.recurrence.carries, *starts}

    gatherers = property(lambda self: self.recurrence.accumulators)

    def for_block(self, rows: int) -> "ForwardPass":
        return ForwardPass(self.recurrence.for_block(rows), KeepAll(1), checkpointed=False)

    def first_state(self, state: State) -> State:
        return state

    def layout_of(self, state: State) -> Values:
        """What else the backward pass needs of the last state."""
        return {}

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        recurrence, step = self.recurrence, self.recurrence.step
        inputs = recurrence.with_lists(operands.values)
        length: Count = inputs[LENGTH] if recurrence.length is None else recurrence.length
        effects = emitter.first_effects(self.steps, inputs, checked=step.order == 0 or step.has_own_checks)
        shapes = result_shapes(step, recurrence.accumulators, inputs, recurrence.slices, None, emitter)
        invariants = {slot: step.specs[slot].shape for slot in (*recurrence.carries, *step.writes)}
        rows, grows = recurrence.block or length, recurrence.stops and not recurrence.block
        extent = self._extent(rows, emitter, grows)
        gatherers, specs = recurrence.accumulators, step.result_specs
        accumulation = Accumulation(gatherers, specs, shapes, inputs, extent, emitter, invariants)
        executor = self.executor_type(recurrence, self.schedule, length, accumulation)
        carries = {slot: inputs[slot] for slot in recurrence.carries + (CONDITION,) * recurrence.stops}
        state, kept = self.first_state(State(tf.constant(0), carries, effects, accumulation.start)), {}
        if recurrence.length != 0 and self.checkpointed:
            state, saved, layout = self.schedule.forward(executor, state, length)
            kept = {"checkpoints": executor.store.export(saved), "layout": layout | self.layout_of(state)}
        elif recurrence.length != 0:
            state = executor.advance(state, length)
        outputs = recurrence.without_lists(state.carries)
        outputs |= accumulation.finish(state.totals, state.position if grows else None)
        outputs |= {LENGTH: state.position} if recurrence.stops else {}
        return Results.of(outputs, state.effects, **kept)


@dataclass(frozen=True)
class BackwardPass(_Pass):
    """Its outputs are gradients, under the slots of the inputs that they belong to.

    A block starts from its inputs. Its checkpoints, if it is given any, are only room to work in.
    """

    # The step's vector-Jacobian product, and the outputs whose cotangents it takes.
    pulled: Step
    seeds: frozenset[str]
    accumulators: tuple[Accumulator, ...]
    # The carries whose initial values get a gradient.
    initial: frozenset[str]
    executor_type: ClassVar[type[BackwardGraphExecutor]] = BackwardGraphExecutor

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.pulled, self.recurrence.plain

    @property
    def inputs(self) -> frozenset[str]:
        cotangents = (self.recurrence.step.cotangent_slot(slot) for slot in self.seeds)
        sources = (accumulator.source for accumulator in self.accumulators)
        first = self.recurrence.checkpoint_specs if self.recurrence.block else ()
        return super().inputs | {LENGTH, FIRST, *self.recurrence.unstored, *cotangents, *sources, *first}

    is_backward = True
    gatherers = property(lambda self: self.accumulators)

    def for_block(self, rows: int) -> "BackwardPass":
        """Make the engine that starts from one checkpoint, and hands on the cotangents of all the carries."""
        recurrence, inner = self.recurrence.for_block(rows), cast(Blocked, self.schedule).inner
        initial = self.seeds.intersection(recurrence.carries)
        pulled = self.pulled.trimmed(())
        return BackwardPass(recurrence, inner, pulled, self.seeds, self.accumulators, initial)

    def first_adjoint(self, adjoint: Adjoint, operands: Operands) -> Adjoint:
        return adjoint

    def operands(self, inputs: Values, forward: Results) -> Operands:
        """The checkpoints are no inputs of the op: its derivatives come from the loop's own inputs."""
        return Operands(inputs, forward.checkpoints, forward.layout)

    def finished(self, gradients: Values, adjoint: Adjoint, operands: Operands, length: Count) -> Values:
        """The kernel's outputs."""
        return gradients

    def checked(self, results: Results) -> Values:
        """The gradients among the results of its kernel."""
        return results.outputs

    def rows(self, inputs: Values, length: Count) -> Count:
        """Those of the stacked gradients. A loop that stops may leave some slices unread."""
        return next((dimension(inputs[a.source], 0) for a in self.accumulators if a.stacks), length)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        recurrence, step = self.recurrence, self.recurrence.step
        inputs = recurrence.with_lists(operands.values)
        length: Count = inputs[LENGTH] if recurrence.stops or recurrence.length is None else recurrence.length
        carried = {step.cotangent_slot(slot): slot for slot in recurrence.carries if slot in self.seeds}
        invariants = {s: x.shape for s, x in without(recurrence.checkpoint_specs, recurrence.dense).items()}
        invariants |= {name: step.specs[slot].shape for name, slot in carried.items()}
        shapes = result_shapes(self.pulled, self.accumulators, inputs, recurrence.slices, None, emitter)
        extent = self._extent(recurrence.block or self.rows(inputs, length), emitter)
        accumulation = Accumulation(self.accumulators, {}, shapes, inputs, extent, emitter, invariants)
        with_cotangents = replace(recurrence, sliced=recurrence.per_step)
        executor = self.executor_type(self.pulled, with_cotangents, self.schedule, length, accumulation)
        checks_passed = emitter.first_effects([], inputs, checked=self.pulled.has_own_checks).checks_passed
        adjoint = Adjoint(accumulation.start, among(inputs, carried), checks_passed)
        adjoint = self.first_adjoint(adjoint, operands)
        if recurrence.block:
            saved = executor.store.save(executor.store.reserve(operands.values), 0, operands.values)
            executor.workspace = operands.checkpoints if emitter.xla else {}
        else:
            saved = executor.store.adopt(operands.checkpoints)
            saved = saved | executor.segment_store.reserve({}) if recurrence.pool else saved
        adjoint, saved = self.schedule.backward(executor, adjoint, saved, operands.layout, length)
        gradients = gradients_from(self.accumulators, accumulation.finish(adjoint.totals))
        initial = {slot: adjoint.cotangents[name] for name, slot in carried.items() if slot in self.initial}
        gradients |= recurrence.without_lists(initial)
        gradients = self.finished(gradients, adjoint, operands, length)
        # XLA cannot write to an argument. As results, the checkpoints can at least take the arguments' place.
        checkpoints = operands.checkpoints if recurrence.block else {}
        if executor.workspace:
            checkpoints = executor.segment_store.export(saved)
        elif emitter.mode == Mode.COMPILED and self.schedule.overwrites:
            checkpoints = executor.store.export(saved)
        return Results(gradients, checkpoints=checkpoints, checks_passed=adjoint.checks_passed)
