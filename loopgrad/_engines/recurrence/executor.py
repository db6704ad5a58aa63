"""The executors that checkpoint schedules direct inside a graph."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import NO_VALUES, Count, Values, nonempty
from loopgrad._emitting.barriers import computed_together
from loopgrad._emitting.frame import Effects
from loopgrad._emitting.pairs import Turn, has_steps
from loopgrad._engines.accumulation import Accumulation, Totals
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._engines.slicing import step_inputs
from loopgrad._engines.stores import ListStore, OffloadStore, Store
from loopgrad._ir.slots import CONDITION, FIRST, INDEX, cursor_slot
from loopgrad._ir.step import Step, cotangent_slot, gradient_slot
from loopgrad._schedules.schedule import Checkpoints, Schedule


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
        self.emitter, self._outer_inputs, specs = (
            accumulation.emitter,
            accumulation.inputs,
            recurrence.checkpoint_specs,
        )
        self.store: Store
        if schedule.offload:
            count = length if schedule.in_blocks else (length - 1) // schedule.period + 1
            self.store = OffloadStore(specs, None, schedule.offload, 0 if recurrence.stops else count)
        else:
            # Anchors have one form, so that a graph can stand in for either compiled pass.
            is_dense = self.emitter.xla or bool(recurrence.inverse)
            self.store = ListStore(
                FrozenDict() if schedule.snapshots == 0 else specs,
                schedule.snapshots,
                is_dense,
                recurrence.pool,
            )

    @property
    def inputs(self) -> Values:
        return self.accumulation.inputs

    def loop(self, condition: Any, body: Any, variables: Any, of_steps: bool = False) -> Any:
        # A block is called with other slices each time, and has to be compiled only once.
        if self.recurrence.block and self.emitter.xla and self.inputs is self._outer_inputs:
            return self.accumulation.loop_over_varying_inputs(condition, body, variables)
        return self.accumulation.loop(condition, body, variables, of_steps)

    def argmin(self, vector: tf.Tensor) -> tf.Tensor:
        # tf.argmin does not say which of several it picks.
        return tf.reduce_min(
            tf.where(vector <= tf.reduce_min(vector), tf.range(vector.shape[0]), tf.int32.max)
        )

    def sums_to_end(self, vector: tf.Tensor) -> tf.Tensor:
        return tf.cumsum(vector, reverse=True)

    def wide(self, value: Any) -> tf.Tensor:
        return tf.cast(value, tf.int64)

    def narrow(self, value: Any) -> tf.Tensor:
        return tf.cast(value, tf.int32)

    def position(self, state: State) -> tf.Tensor:
        return state.position

    def unfinished(self, state: State) -> tf.Tensor:
        return self._before(self.length, state)

    def _before(self, stop: Count, state: State, steps: int = 1) -> tf.Tensor:
        has_room = has_steps(steps, state.position, stop)
        if CONDITION not in state.carries:
            return has_room
        return state.effects.while_valid(has_room & state.carries[CONDITION])

    def advance(self, state: State, count: Count) -> State:
        if isinstance(count, int) and count == 1:
            return self._step(state)
        stop = state.position + tf.minimum(count, self.length - state.position)
        return self._steps(stop, lambda state: (self._step(state),), state)[0]

    def _steps(
        self, stop: tf.Tensor, step: Callable[..., Any], *variables: Any, then: Turn = lambda *state: state
    ) -> tuple[Any, ...]:
        """`state, *rest = step(state, *rest)`, up to the position `stop` or the loop's end."""
        return self.accumulation.steps(
            self.loop,
            lambda count, state, *_: self._before(stop, state, count),
            step,
            variables,
            then=then,
        )

    def _index(self, state: State) -> tf.Tensor:
        """That of the step's slice."""
        is_reversed = self.recurrence.reverse and not self.recurrence.block
        return self.length - 1 - state.position if is_reversed else state.position

    def _arguments(self, step: Step, state: State) -> Values:
        values = step_inputs(self.inputs, self.recurrence.slices & step.inputs, self._index(state))
        if self.recurrence.block:
            values[INDEX] = self.inputs[FIRST] + (
                -state.position if self.recurrence.reverse else state.position
            )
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
        return {
            s: tf.raw_ops.TensorListLength(input_handle=state.carries[s]) for s in self.recurrence.growing
        }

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
        def among(slots: Iterable[str]) -> Values:
            return {slot: entries.pop(slot) for slot in slots if slot in entries}

        step = self.recurrence.step
        effects = Effects(variables=among(step.writes), logs={}, cursors=among(map(cursor_slot, step.logs)))
        carries = self._as_carried(among(self.recurrence.carries))
        return State(tf.convert_to_tensor(position), carries, effects, products=entries)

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
        self.segment_store = ListStore(
            FrozenDict(plan.specs), size, self.emitter.xla, recurrence.pool, is_segment=True
        )
        self._saves_ahead = plan.saves_ahead
        # Room for a segment that the caller lends.
        self.workspace: Values = {}

    def _arguments(self, step: Step, state: State) -> Values:
        values = super()._arguments(step, state)
        for slot, dtype in self.recurrence.growing.items():
            shape = tf.raw_ops.TensorListElementShape(input_handle=self.inputs[slot], shape_type=tf.int32)
            values[slot] = tf.raw_ops.TensorListReserve(
                element_shape=shape, num_elements=state.carries[slot], element_dtype=dtype
            )
        return values | state.products

    def _run(self, step: Step, state: State) -> tuple[State, Values]:
        following, outputs = super()._run(step, state)
        # `tape.jacobian` crashes on a loop variable that it vectorizes, and whose next value it need not.
        tied = {
            slot: tf.where(state.position >= 0, following.carries[slot], _broadcastable(state.carries[slot]))
            for slot in self.recurrence.memoryless.intersection(state.carries)
        }
        return following._replace(carries=following.carries | tied | super()._lengths(following)), outputs

    def _step(self, state: State) -> State:
        return self._run(self.recurrence.plain, state)[0]

    def _lengths(self, state: State) -> Values:
        return {}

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

        if not self._saves_ahead:
            return self._steps(start + count, step, state, saved)[1]
        state = self._read_whole(state) if self.recurrence.pool else state
        return self._steps(
            start + count,
            step,
            state,
            save(saved, state),
            then=lambda state, saved: (state, save(saved, state)),
        )[1]

    def _read_whole(self, state: State) -> State:
        """Make each carry wait for all. XLA would copy a pool that is written while it is read."""
        floats = {slot: tensor for slot, tensor in state.carries.items() if tensor.dtype.is_floating}
        return state._replace(
            carries=state.carries | dict(zip(floats, computed_together([*floats.values()])))
        )

    def count_down(
        self,
        count: Count,
        body: Callable[..., Any],
        adjoint: Adjoint,
        *rest: Any,
        most: int | None = None,
        has_loop: bool = False,
    ) -> tuple[Any, ...]:
        def turn(i: tf.Tensor, totals: Totals, adjoint: Adjoint, *rest: Any) -> tuple[Any, ...]:
            adjoint, *more = body(count - 1 - i, adjoint._replace(totals=totals), *rest)
            return adjoint.totals, adjoint._replace(totals={}), *more

        # The totals go first, where they are flushed.
        totals, adjoint = adjoint.totals, adjoint._replace(totals={})
        totals, adjoint, *more = self.accumulation.repeat(
            count, turn, totals, adjoint, *rest, most=most, has_loop=has_loop
        )
        return adjoint._replace(totals=totals), *more

    def reverse_step(self, adjoint: Adjoint, state: State) -> Adjoint:
        return self.reverse_step_and_outputs(adjoint, state)[0]

    def reverse_step_and_outputs(self, adjoint: Adjoint, state: State) -> tuple[Adjoint, Values]:
        step, values = self.recurrence.step, self._arguments(self.pulled, state)
        effects = state.effects._replace(checks_passed=adjoint.checks_passed)
        totals, effects, outputs = self.accumulation.run(
            self.pulled, values | adjoint.cotangents, effects, adjoint.totals, self._index(state)
        )
        earlier = {}
        for slot in self.recurrence.carries:
            if (name := cotangent_slot(step, slot)) in adjoint.cotangents:
                gradient = outputs.get(gradient_slot(step, slot))
                like = values.get(slot, adjoint.cotangents[name])
                earlier[name] = tf.zeros_like(like) if gradient is None else gradient
        return adjoint._replace(
            totals=totals, cotangents=earlier, checks_passed=effects.checks_passed
        ), outputs


def _broadcastable(old: tf.Tensor) -> tf.Tensor:
    """Return a carry, or one entry of it if its next value may have another shape."""
    return old if old.shape.is_fully_defined() else nonempty(tf.reshape(old, [-1]), 0)[0]
