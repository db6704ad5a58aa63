"""The executors that checkpoint schedules direct inside a graph."""

import copy
import functools
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import NO_VALUES, Count, Values, among, nonempty, without
from loopgrad._emitting.frame import Effects
from loopgrad._emitting.loops import Turn, computed_together, has_steps, unchanged
from loopgrad._engines.accumulation import Accumulation, Totals
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._engines.slicing import step_inputs
from loopgrad._engines.stores import ListStore, OffloadStore, Store
from loopgrad._ir.step import CONDITION, FIRST, INDEX, Step, cursor_slot
from loopgrad._schedules.executor import Checkpoints
from loopgrad._schedules.schedule import Schedule


class State(NamedTuple):
    """A loop before a step."""

    position: tf.Tensor
    # In the forward pass of a loop that stops, CONDITION is among them.
    carries: Values
    effects: Effects
    # In the forward pass, the stacked results so far.
    totals: Totals = NO_VALUES
    # In a segment, the matrix products of the step that starts here.
    products: Values = NO_VALUES
    # In the forward pass of a loop that has an inverse, a weighted sum of the carries so far.
    trail: Values = NO_VALUES


class Adjoint(NamedTuple):
    totals: Totals
    cotangents: Values
    # That of the gradient's own checks.
    checks_passed: tuple[tf.Tensor, ...]
    # Between blocks, the room that they work in.
    workspace: Values = NO_VALUES
    # With an inverse, what is left of the trail, and the greatest errors and sizes at the anchors.
    trail: Values = NO_VALUES
    errors: Values = NO_VALUES


class GraphExecutor:
    """The integer arithmetic, the store, and the steps that both passes take."""

    where, minimum, range, take = map(staticmethod, (tf.where, tf.minimum, tf.range, tf.gather))

    def __init__(
        self, recurrence: Recurrence, schedule: Schedule, length: Count, accumulation: Accumulation
    ) -> None:
        self.recurrence, self.length, self.accumulation = recurrence, length, accumulation
        self.emitter, self._outer_inputs = accumulation.emitter, accumulation.inputs
        specs: FrozenDict[str, Any] = FrozenDict() if schedule.snapshots == 0 else recurrence.checkpoint_specs
        self.store: Store
        if schedule.offload:
            count = length if schedule.in_blocks else (length - 1) // schedule.period + 1
            self.store = OffloadStore(specs, None, schedule.offload, 0 if recurrence.stops else count)
        else:
            # Anchors have one form, so that a graph can stand in for either compiled pass.
            is_dense = self.emitter.xla or bool(recurrence.inverse)
            self.store = ListStore(specs, schedule.snapshots, is_dense, recurrence.pool)

    @property
    def inputs(self) -> Values:
        return self.accumulation.inputs

    def loop(self, condition: Any, body: Any, variables: Any, in_flight: int = 1) -> Any:
        # A block is called with other slices each time, and has to be compiled only once.
        if self.recurrence.block and self.emitter.xla and self.inputs is self._outer_inputs:
            return self.accumulation.loop_over_varying_inputs(condition, body, variables)
        return self.accumulation.loop(condition, body, variables, in_flight)

    def argmin(self, vector: tf.Tensor) -> tf.Tensor:
        # tf.argmin does not say which of several it picks.
        is_least = vector <= tf.reduce_min(vector)
        return tf.reduce_min(tf.where(is_least, tf.range(vector.shape[0]), tf.int32.max))

    def sums_to_end(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.cumsum(vector, reverse=True)

    def wide(self, value: Any) -> tf.Tensor:
        return tf.cast(value, tf.int64)

    def narrow(self, value: Any) -> tf.Tensor:
        return tf.cast(value, tf.int32)

    def position(self, state: State) -> tf.Tensor:
        return state.position

    def unfinished(self, state: State) -> tf.Tensor:
        return self._before(self.length, 1, state)

    def _before(self, stop: Count, steps: int, state: State, *_: Any) -> tf.Tensor:
        has_room = has_steps(steps, state.position, stop)
        if CONDITION not in state.carries:
            return has_room
        return state.effects.while_valid(has_room & state.carries[CONDITION])

    def advance(self, state: State, count: Count) -> State:
        if isinstance(count, int) and count == 1:
            return self._step(state)
        is_all = count is self.length and tf.get_static_value(state.position) == 0
        return self.advance_exactly(
            state, count if is_all else tf.minimum(count, self.length - state.position)
        )

    def advance_exactly(self, state: State, count: Count) -> State:
        return self._steps(count, lambda state: (self._step(state),), state)[0]

    def _steps(self, count: Count, step: Turn, *variables: Any, then: Turn = unchanged) -> tuple[Any, ...]:
        """`state, *rest = step(state, *rest)`, `count` times or until the loop's condition fails."""
        has = functools.partial(self._before, variables[0].position + count)
        return self.accumulation.steps(self.loop, has, step, variables, False, then, count)

    def _index(self, state: State) -> tf.Tensor:
        """That of the step's slice."""
        is_reversed = self.recurrence.reverse and not self.recurrence.block
        return self.length - 1 - state.position if is_reversed else state.position

    def _arguments(self, step: Step, state: State) -> Values:
        values = step_inputs(self.inputs, self.recurrence.slices & step.inputs, self._index(state))
        if self.recurrence.block:
            first = self.inputs[FIRST]
            values[INDEX] = first - state.position if self.recurrence.reverse else first + state.position
        return values | state.carries

    def _run(self, step: Step, state: State) -> tuple[State, Values]:
        """The next state, and the step's outputs."""
        outputs, effects = self.emitter.run(step, self._arguments(step, state), state.effects)
        return State(state.position + 1, {slot: outputs[slot] for slot in state.carries}, effects), outputs

    def _step(self, state: State) -> State:
        following, outputs = self._run(self.recurrence.step, state)
        return following._replace(totals=self.accumulation.add(state.totals, outputs, self._index(state)))

    def _lengths(self, state: State) -> Values:
        """Those of the lists that grow."""
        return {s: tensor_lists.length(state.carries[s]) for s in self.recurrence.growing}

    def _entries(self, state: State) -> Values:
        """All that a store may want of a state."""
        effects = state.effects
        carries = {slot: t for slot, t in state.carries.items() if slot in self.recurrence.checkpoint_specs}
        carries = self.recurrence.without_lists(carries) | self._lengths(state)
        return carries | effects.variables | effects.cursors | state.products

    def reserve(self, state: State) -> Checkpoints:
        return self.store.reserve(self._entries(state))

    def save(self, saved: Checkpoints, index: Count, state: State) -> Checkpoints:
        return self.store.save(saved, index, self._entries(state))

    def load(self, saved: Checkpoints, index: Count, position: Count) -> State:
        return self._state(self.store.load(saved, index), position)

    def _state(self, entries: Values, position: Count) -> State:
        step = self.recurrence.step
        carries, variables = among(entries, self.recurrence.carries), among(entries, step.writes)
        effects = Effects(variables, {}, among(entries, set(map(cursor_slot, step.logs))))
        products = without(entries, carries | variables | effects.cursors)
        return State(tf.convert_to_tensor(position), self._as_carried(carries), effects, products=products)

    def _as_carried(self, carries: Values) -> Values:
        return self.recurrence.with_lists(carries)


class BackwardGraphExecutor(GraphExecutor):
    """A TensorArray that is only written is not in its states, since no gradient needs the elements.

    The initial array stands in for it. If it grows, a state has its length, and an empty array stands in.
    """

    def __init__(self, pulled: Step, recurrence: Recurrence, schedule: Schedule, *rest: Any) -> None:
        super().__init__(recurrence, schedule, *rest)
        plan = recurrence.segment_plan(pulled, schedule, self.emitter.xla)
        self.recording, self.pulled, self.products = plan.recording, plan.pulled, plan.products
        size = schedule.segment + plan.saves_ahead
        self.segment_store = ListStore(FrozenDict(plan.specs), size, self.emitter.xla, recurrence.pool, True)
        self._saves_ahead = plan.saves_ahead
        # Room for a segment that the caller lends.
        self.workspace: Values = {}
        # Whether the guards have held while the segment was run again.
        self._guards_held: tuple[tf.Tensor, ...] = ()

    def _arguments(self, step: Step, state: State) -> Values:
        values = super()._arguments(step, state)
        for slot, dtype in self.recurrence.growing.items():
            values[slot] = tensor_lists.reserve_like(self.inputs[slot], state.carries[slot], dtype)
        return values | state.products

    def _run(self, step: Step, state: State) -> tuple[State, Values]:
        following, outputs = super()._run(step, state)
        # `tape.jacobian` crashes on a loop variable that it vectorizes, and whose next value it need not.
        old = among(state.carries, self.recurrence.memoryless)
        tied = {s: tf.where(state.position >= 0, following.carries[s], _broadcastable(old[s])) for s in old}
        return following._replace(carries=following.carries | tied | super()._lengths(following)), outputs

    def _step(self, state: State) -> State:
        return self._run(self.recurrence.plain, state)[0]

    def _lengths(self, state: State) -> Values:
        return {}

    def loop_over_segments(self, condition: Any, body: Any, variables: Any) -> Any:
        # A list holds references, so the next segment does not disturb the one that is being read.
        overlaps = self.recurrence.runs_ahead and not self.emitter.xla
        return self.loop(condition, body, variables, 1 + overlaps)

    def reserve_segment(self, state: State) -> Checkpoints:
        if self.workspace:
            return self.segment_store.adopt(self.workspace)
        return self.segment_store.reserve(self._entries(state))

    def in_segment(self) -> "BackwardGraphExecutor":
        within = copy.copy(self)
        within.store = self.segment_store
        return within

    def load_segment(self, saved: Checkpoints, index: Count, position: Count) -> State:
        return self._state(self.segment_store.load(saved, index), position)

    def advance_saving(self, saved: Checkpoints, state: State, count: Count) -> Checkpoints:
        start = state.position

        def save(saved: Checkpoints, state: State) -> Checkpoints:
            return self.segment_store.save(saved, state.position - start, self._entries(state))

        def step(state: State, saved: Checkpoints) -> tuple[State, Checkpoints]:
            following, outputs = self._run(self.recording, state)
            products = {slot: outputs[slot] for slot in self.products}
            return following, saved if self._saves_ahead else save(saved, state._replace(products=products))

        if self.emitter.guarded:
            state = state._replace(effects=state.effects._replace(checks_passed=(tf.constant(True),)))
        if self._saves_ahead:
            state = self._read_whole(state) if self.recurrence.pool else state
            saved = save(saved, state)
        then = (lambda now, saved: (now, save(saved, now))) if self._saves_ahead else unchanged
        state, saved = self._steps(count, step, state, saved, then=then)
        self._guards_held = state.effects.checks_passed
        return saved

    def _read_whole(self, state: State) -> State:
        """Make each carry wait for all. XLA would copy a pool that is written while it is read."""
        floats = {slot: tensor for slot, tensor in state.carries.items() if tensor.dtype.is_floating}
        floats = dict(zip(floats, computed_together([*floats.values()], self.emitter.target.on_gpu)))
        return state._replace(carries=state.carries | floats)

    def count_down(self, count: Count, body: Turn, adjoint: Adjoint, *rest: Any, **options: Any) -> Any:
        def turn(i: tf.Tensor, totals: Totals, adjoint: Adjoint, *rest: Any) -> tuple[Any, ...]:
            adjoint, *more = body(count - 1 - i, adjoint._replace(totals=totals), *rest)
            return adjoint.totals, adjoint._replace(totals={}), *more

        if self._guards_held:
            adjoint = adjoint._replace(checks_passed=(adjoint.checks_passed[0] & self._guards_held[0],))
        # The totals go first, where they are flushed.
        totals, adjoint = adjoint.totals, adjoint._replace(totals={})
        totals, adjoint, *more = self.accumulation.repeat(count, turn, totals, adjoint, *rest, **options)
        return adjoint._replace(totals=totals), *more

    def reverse_step(self, adjoint: Adjoint, state: State) -> Adjoint:
        return self.reverse_step_and_outputs(adjoint, state)[0]

    def reverse_step_and_outputs(self, adjoint: Adjoint, state: State) -> tuple[Adjoint, Values]:
        step, values = self.recurrence.step, self._arguments(self.pulled, state)
        effects = state.effects._replace(checks_passed=adjoint.checks_passed)
        given, index = values | adjoint.cotangents, self._index(state)
        totals, effects, outputs = self.accumulation.run(self.pulled, given, effects, adjoint.totals, index)
        earlier = {}
        for slot in self.recurrence.carries:
            if (name := step.cotangent_slot(slot)) in adjoint.cotangents:
                gradient = outputs.get(step.gradient_slot(slot))
                like = values.get(slot, adjoint.cotangents[name])
                earlier[name] = tf.zeros_like(like) if gradient is None else gradient
        adjoint = adjoint._replace(totals=totals, cotangents=earlier, checks_passed=effects.checks_passed)
        return adjoint, outputs


def _broadcastable(old: tf.Tensor) -> tf.Tensor:
    """Return a carry, or one entry of it if its next value may have another shape."""
    return old if old.shape.is_fully_defined() else nonempty(tf.reshape(old, [-1]), 0)[0]
