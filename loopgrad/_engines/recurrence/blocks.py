"""Runs a recurrence in compiled blocks. The outer graph follows the schedule, with a block for each step."""

from dataclasses import dataclass, replace
from typing import cast

import tensorflow as tf

from loopgrad._base.tensors import NO_VALUES, Count, Values, among, dimension
from loopgrad._base.tf_private import tf_settings
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects
from loopgrad._engines.accumulation import Accumulation, Totals
from loopgrad._engines.accumulators.basic import Stack, Sum
from loopgrad._engines.blocks import InBlocks, block
from loopgrad._engines.loop import Loop
from loopgrad._engines.recurrence.engines import BackwardPass, ForwardPass
from loopgrad._engines.recurrence.executor import Adjoint, BackwardGraphExecutor, GraphExecutor, State
from loopgrad._engines.recurrence.halves import halves
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._engines.slicing import step_inputs
from loopgrad._ir import sizes
from loopgrad._ir.step import CONDITION, LENGTH, USE_XLA
from loopgrad._runtime.kernel import checked, kernel_for
from loopgrad._runtime.plan import Operands, Plan, Results
from loopgrad._schedules.executor import Executor
from loopgrad._schedules.schedule import IN_TRANSIT, Schedule
from loopgrad._xla.passes import Mode


def run_forward(loop: Loop, whole: ForwardPass, inputs: Values) -> Results:
    recurrence, schedule = whole.recurrence, whole.schedule
    plan = loop.kernel(*block(whole, schedule.period, inputs), held_bytes=_held_bytes(whole, 2)).plan
    specs, length = recurrence.step.result_specs, None if recurrence.stops else recurrence.length
    shapes = {slot: tf.TensorShape([length]).concatenate(specs[slot].shape) for slot in recurrence.stacks}
    shapes |= {slot: specs[slot].shape for slot in recurrence.summed}
    outer = ForwardInBlocks(plan, schedule.period, schedule.for_any_length(), plan, whole.checkpointed)
    return checked(outer.run(loop, recurrence.length, Operands(inputs), shapes))


def run_backward(
    loop: Loop, whole: BackwardPass, operands: Operands, in_place: bool, copied_bytes: int
) -> Results:
    recurrence, schedule, inputs = whole.recurrence, whole.schedule, operands.values
    (engine, given), filling = block(whole, schedule.period, inputs), None
    if loop.plan(engine, given).decision.mode == Mode.COMPILED and not tf_settings.is_vectorizing():
        # The blocks share the room for their states. Otherwise malloc would keep one for each thread.
        held = engine.recurrence.segment_plan(engine.pulled, engine.schedule, True)
        rows = tf.TensorShape([schedule.segment + held.saves_ahead])
        room = {s: tf.TensorSpec(rows.concatenate(spec.shape), spec.dtype) for s, spec in held.specs.items()}
        given = given._replace(checkpoints=room)
        first, second = halves(engine)
        if recurrence.runs_ahead and room and kernel_for(loop.plan(first, given)).mode == Mode.COMPILED:
            engine, filling = second, loop.plan(first, given)
    # A block returns its cotangents and gradients beside those so far.
    sources = tuple(dict.fromkeys(accumulator.source for accumulator in whole.accumulators))
    specs = recurrence.step.specs | whole.pulled.specs
    returned = sum(sizes.size(specs[slot]) for slot in sources if slot not in recurrence.sliced)
    held_bytes = _held_bytes(whole, 3) + returned + copied_bytes
    held_bytes += sizes.total(given.checkpoints.values()) if filling else 0
    plan = advancing = loop.kernel(engine, given, held_bytes=held_bytes).plan
    if schedule.overwrites:  # To advance from a checkpoint, a block carries only what one holds.
        carries = tuple(slot for slot in recurrence.carries if slot not in recurrence.unstored)
        plain = replace(recurrence, step=recurrence.plain, stacked=(), sums=())
        plain = replace(plain, carries=carries, unstored=frozenset())
        advancing = loop.plan(*block(ForwardPass(plain, schedule), schedule.period, inputs))
    between = schedule.for_any_length()
    outer = BackwardInBlocks(plan, schedule.period, between, advancing, whole.initial, sources, filling)
    shapes = {slot: tensor.shape for slot, tensor in inputs.items()}
    return outer.run(loop, recurrence.length, operands, shapes, in_place, 2 if filling else 1)


def _held_bytes(whole: ForwardPass | BackwardPass, more: int) -> int:
    count = IN_TRANSIT if whole.schedule.offload else whole.schedule.snapshots or 0
    return (count + more) * whole.recurrence.carry_bytes


def _room(slot: str, number: int) -> str:
    """Name a loop variable that has the room for a block's values of `slot`. Blocks take them in turn."""
    return f"{slot} room {number}"


class _Driver(GraphExecutor):
    """An executor whose steps are blocks. In a loop that stops, the carry LENGTH counts the real steps."""

    count_down, _guards_held = BackwardGraphExecutor.count_down, ()

    def __init__(self, engine: "_InBlocks", accumulation: Accumulation) -> None:
        self.engine, self.steps = engine, accumulation.inputs[LENGTH]
        super().__init__(engine.recurrence, engine.schedule, engine.count(self.steps), accumulation)

    def _as_carried(self, carries: Values) -> Values:
        return carries

    def _call(
        self, plan: Plan, state: State, values: Values, room: Values = NO_VALUES
    ) -> tuple[Results, Effects]:
        start, effects = state.position * self.engine.rows, state.effects
        is_valid = tf.cast(effects.while_valid(tf.constant(True)), tf.int32)
        count = tf.minimum(self.steps - start, self.engine.rows) * is_valid
        first, stride = (self.steps - 1 - start, -1) if self.recurrence.reverse else (start, 1)
        values = state.carries | values
        return self.engine.call(plan, self.inputs, first, count, values, effects, stride, room)

    def _step(self, state: State) -> State:
        start = state.position * self.engine.rows
        values = self.accumulation.starts(state.totals) if state.totals else {}
        if CONDITION in state.carries:
            values[CONDITION] = state.carries[CONDITION] & ((state.position > 0) | self.inputs[CONDITION])
        results, effects = self._call(self.engine.advancing, state, values)
        carries = {s: results.outputs[s] for s in state.carries}
        carries |= {LENGTH: carries[LENGTH] + start} if LENGTH in carries else {}
        totals = state.totals and self.accumulation.add(state.totals, results.outputs, start)
        return State(state.position + 1, carries, effects, totals)

    def reverse_step(self, adjoint: Adjoint, state: State) -> Adjoint:
        engine = cast(BackwardInBlocks, self.engine)
        slots, last = engine.block.signature.checkpoints, engine.rooms - 1
        room = {slot: adjoint.workspace[_room(slot, 0)] for slot in slots}
        room = self._call(engine.filling, state, {}, room)[0].checkpoints if engine.filling else room
        results, _ = self._call(engine.block, state, adjoint.cotangents, room)
        workspace = {_room(slot, 0): adjoint.workspace[_room(slot, last)] for slot in slots}
        workspace |= {_room(slot, last): tensor for slot, tensor in results.checkpoints.items()}
        gradients, step = results.outputs, self.recurrence.step
        earlier = {step.cotangent_slot(s): gradients[s] for s in self.recurrence.carries if s in gradients}
        totals = self.accumulation.add(adjoint.totals, gradients, state.position * self.engine.rows)
        return Adjoint(totals, earlier, (), workspace)


@dataclass(frozen=True)
class _InBlocks(InBlocks):
    schedule: Schedule
    # The plan of a block that advances the carries.
    advancing: Plan

    @property
    def recurrence(self) -> Recurrence:
        return replace(self.inner.recurrence, block=None)

    @property
    def inputs(self) -> frozenset[str]:
        return super().inputs | self.advancing.engine.inputs

    def _invariants(self) -> dict[str, tf.TensorShape]:
        specs = self.recurrence.carry_specs | dict(self.recurrence.checkpoint_specs)
        specs |= {_room(slot, i): x for slot, x in self.block.signature.checkpoints.items() for i in (0, 1)}
        return {slot: spec.shape for slot, spec in specs.items()}

    def _finished(self, accumulation: Accumulation, totals: Totals, length: Count | None = None) -> Values:
        """Give the gathered results. The blocks of a reversed loop stack theirs in the order of the steps."""
        results = accumulation.finish(totals, length)
        stacks = [a.slot for a in accumulation.accumulators if a.stacks and self.recurrence.reverse]
        return results | {slot: tf.reverse(results[slot], [0]) for slot in stacks}


@dataclass(frozen=True)
class ForwardInBlocks(_InBlocks):
    checkpointed: bool

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        recurrence, inputs, stops = self.recurrence, operands.values, self.recurrence.stops
        use_xla = {USE_XLA: self._uses_xla(self.padded(inputs), emitter)} if USE_XLA in inputs else {}
        accumulators = [each.of_blocks() for each in recurrence.accumulators]
        given, shapes = inputs | use_xla, self._invariants()
        accumulation = self.gathering(accumulators, given, inputs[LENGTH], emitter, shapes, stops)
        driver, carries = _Driver(self, accumulation), {slot: inputs[slot] for slot in recurrence.carries}
        carries |= {CONDITION: tf.constant(True), LENGTH: tf.constant(0)} if stops else {}
        effects = self.first_effects(inputs, emitter)
        state, checkpoints = State(tf.constant(0), carries, effects, accumulation.start), NO_VALUES
        layout = NO_VALUES
        if self.checkpointed:
            state, saved, layout = self.schedule.forward(cast(Executor, driver), state, driver.length)
            checkpoints = driver.store.export(saved)
        else:
            state = driver.advance(state, driver.length)
        outputs = state.carries | self._finished(accumulation, state.totals, state.carries.get(LENGTH))
        return Results.of(outputs, state.effects, checkpoints=checkpoints, layout=layout | use_xla)

    def _uses_xla(self, inputs: Values, emitter: Emitter) -> tf.Tensor:
        """Tell whether the carries keep their shapes, as XLA needs. If the first step does, then all do."""
        recurrence, steps = self.recurrence, inputs[LENGTH]
        unknown = [s for s, spec in recurrence.checkpoint_specs.items() if not spec.shape.is_fully_defined()]

        def keeps_shapes() -> tf.Tensor:
            step = recurrence.step.without_keeping().without_effects(recurrence.checkpoint_specs)
            index = steps - 1 if recurrence.reverse else tf.constant(0)
            values = step_inputs(recurrence.with_lists(inputs), recurrence.slices & step.inputs, index)
            outputs, effects = emitter.run(step, values, emitter.first_effects([step], inputs, False))
            new = outputs | effects.variables
            alike = (tf.equal(tf.shape(new[slot]), tf.shape(inputs[slot])) for slot in unknown)
            return tf.reduce_all(list(map(tf.reduce_all, alike)))

        takes_a_step = inputs[USE_XLA] & (steps > 0) & inputs.get(CONDITION, True)
        return tf.cond(takes_a_step, keeps_shapes, lambda: tf.constant(False)) if unknown else takes_a_step


@dataclass(frozen=True)
class BackwardInBlocks(_InBlocks):
    # The inputs that get a gradient: the carries among them, and the others.
    initial: frozenset[str]
    sources: tuple[str, ...]
    # If the block only reads its room, the plan that fills it.
    filling: Plan | None

    rooms = property(lambda self: 2 if self.filling else 1)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        recurrence, layout = self.recurrence, dict(operands.layout)
        inputs = operands.values | ({USE_XLA: layout.pop(USE_XLA)} if USE_XLA in layout else {})
        accumulators = [(Stack if slot in recurrence.sliced else Sum)(slot, slot) for slot in self.sources]
        rows = next((dimension(inputs[a.source], 0) for a in accumulators if a.stacks), inputs[LENGTH])
        carried = among({recurrence.step.cotangent_slot(slot): slot for slot in recurrence.carries}, inputs)
        accumulation = self.gathering(accumulators, inputs, rows, emitter, self._invariants())
        # Compiled blocks keep their shapes. Any others need no room.
        scale, workspace = tf.cast(inputs.get(USE_XLA, True), tf.int32), Values()
        for slot, spec in self.block.signature.checkpoints.items():
            lengths = enumerate(spec.shape[1:])
            shape = [tf.shape(inputs[slot])[i] * scale if n is None else n for i, n in lengths]
            workspace |= {
                _room(slot, i): tf.zeros([spec.shape[0], *shape], spec.dtype) for i in range(self.rooms)
            }
        adjoint = Adjoint(accumulation.start, among(inputs, carried), (), workspace)
        driver = _Driver(self, accumulation)
        saved = driver.store.adopt(operands.checkpoints)
        adjoint, _ = self.schedule.backward(cast(Executor, driver), adjoint, saved, layout, driver.length)
        initial = {slot: adjoint.cotangents[name] for name, slot in carried.items() if slot in self.initial}
        return Results(self._finished(accumulation, adjoint.totals) | initial)
