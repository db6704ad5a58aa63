"""The machine that checkpoint schedules run on inside a graph."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from loopgrad import _thresholds
from loopgrad._loops.memory import SAVED
from loopgrad._loops.tally import Tally, slices
from loopgrad._tensors import Count, Values, shape_of
from loopgrad._tracing import costs
from loopgrad._tracing.derivatives import cotangent_slot, gradient_slot
from loopgrad._tracing.replay import VALID
from loopgrad._tracing.step import Mode, Step

if TYPE_CHECKING:
    from loopgrad._loops.recurrence import Recurrence

# A point is a dict of the carries and the step's state, with these besides. The forward pass's also
# holds the totals and whether the loop goes on.
POSITION, TOTALS, GO = "position", "totals", "go"
# Starts the slots of a schedule's notes, on their way from one pass to the other.
NOTE = "note "
_PRODUCT = "product "
Point = dict[str, Any]


class GraphMachine:
    """The integer arithmetic, the stores, and the steps that both passes take."""

    where, minimum, range, take = map(staticmethod, (tf.where, tf.minimum, tf.range, tf.gather))

    def __init__(
        self, loop: "Recurrence", step: Step, inputs: Values, length: Count, tally: Tally, mode: Mode
    ) -> None:
        self.recurrence, self.step, self.inputs, self.length = loop, step, inputs, length
        self.tally, self.mode = tally, mode
        # The dtypes and shapes of what a checkpoint holds.
        self.specs = loop.checkpoint_specs()
        self.growing = False
        # The shape of each of a store's lists, were it stacked.
        self._shapes: dict[str, tf.TensorShape] = {}

    def loop(self, condition: Callable[..., Any], body: Callable[..., Any], state: tuple[Any, ...]) -> Any:
        return self.tally.loop(condition, body, state)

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

    def position(self, point: Point) -> tf.Tensor:
        return point[POSITION]

    def unfinished(self, point: Point) -> tf.Tensor:
        return self._before(self.length, point)

    def _before(self, stop: Count, point: Point) -> tf.Tensor:
        if GO not in point:
            return point[POSITION] < stop
        # After a failed check, such as that of an index which XLA has clamped, the condition may never fail.
        return (point[POSITION] < stop) & point[GO] & point.get(VALID, True)

    def advance(self, point: Point, count: Count) -> Point:
        if isinstance(count, int) and count == 1:
            return self._step(point)[0]
        stop = point[POSITION] + tf.minimum(count, self.length - point[POSITION])
        return self._steps(stop, lambda point: self._step(point)[:1], point)[0]

    def _steps(self, stop: tf.Tensor, step: Callable[..., Any], point: Point, *rest: Any) -> tuple[Any, ...]:
        """`point, *rest = step(point, *rest)`, up to the position `stop` or the loop's end."""
        state = (point, *rest)
        if self.mode.xla and self.recurrence.shifts:
            # XLA copies a carry that moves to another's place. After two steps, each is back in its own.
            state = self.loop(
                lambda point, *_: self._before(stop - 1, point), lambda *s: step(*step(*s)), state
            )
        return self.loop(lambda point, *_: self._before(stop, point), step, state)

    def _index(self, point: Point) -> tf.Tensor:
        return self.length - 1 - point[POSITION] if self.recurrence.reverse else point[POSITION]

    def _arguments(self, step: Step, point: Point) -> tuple[Values, Values]:
        """The inputs and the state of the step from `point`."""
        values = slices(self.inputs, self.recurrence.sliced & step.inputs, self._index(point))
        carries = {slot: point[slot] for slot in self.recurrence.carries if slot in point}
        fixed = (POSITION, TOTALS, GO, *carries)
        return values | carries, {
            s: t for s, t in point.items() if s not in fixed and not s.startswith(_PRODUCT)
        }

    def _step(self, point: Point) -> tuple[Point, dict[str, Any]]:
        """The next point, and all the values computed on the way."""
        evaluated, state = self.step.evaluate(*self._arguments(self.step, point), self.mode)
        outputs = self.step.results(evaluated)
        after = (
            state
            | {slot: outputs[slot] for slot in point if slot in outputs}
            | {POSITION: point[POSITION] + 1}
        )
        if TOTALS in point:
            after[TOTALS] = self.tally.add(point[TOTALS], outputs, self._index(point))
        return after, evaluated

    def checkpoint(self, point: Point) -> Values:
        """The part of a point that the backward pass needs."""
        return {slot: point[slot] for slot in self.specs if slot in point}

    def store(self, size: int | None, point: Point) -> Values:
        entries = {SAVED + slot: tensor for slot, tensor in self.checkpoint(point).items()}
        self._shapes |= {name: tf.TensorShape([size]).concatenate(t.shape) for name, t in entries.items()}
        return {name: self._list(size, shape_of(t), t.dtype) for name, t in entries.items()}

    def stacked(self, store: Values) -> Values:
        """The store as dense tensors."""
        stacked = {}
        for name, items in store.items():
            dtype = self.specs[name.removeprefix(SAVED)].dtype
            stacked[name] = tf.raw_ops.TensorListStack(
                input_handle=items, element_shape=-1, element_dtype=dtype
            )
            stacked[name].set_shape(self._shapes[name])
        return stacked

    def _list(self, size: int | None, shape: Any, dtype: tf.DType) -> tf.Tensor:
        # Outside XLA a list holds references, of any shapes. A very long one grows as it is filled.
        shape = tf.cast(shape, tf.int32) if self.mode.xla else -1
        self.growing = not self.mode.xla and (
            size is None or size > _thresholds.current().longest_reserved_list
        )
        room = 0 if self.growing else size
        return tf.raw_ops.TensorListReserve(element_shape=shape, num_elements=room, element_dtype=dtype)

    def save(self, store: Values, place: tf.Tensor, point: Point) -> Values:
        entries = self.checkpoint(point)
        return {
            name: tf.raw_ops.TensorListSetItem(
                input_handle=items,
                index=place,
                item=entries[name.removeprefix(SAVED)],
                resize_if_index_out_of_bounds=self.growing,
            )
            for name, items in store.items()
        }

    def load(self, store: Values, place: Count, position: Count) -> Point:
        point = {POSITION: tf.convert_to_tensor(position)}
        for name, items in store.items():
            spec = self.specs[slot := name.removeprefix(SAVED)]
            point[slot] = tf.raw_ops.TensorListGetItem(
                input_handle=items, index=place, element_shape=-1, element_dtype=spec.dtype
            )
            point[slot].set_shape(spec.shape)
        return point


class ForwardMachine(GraphMachine):
    def checkpoint(self, point: Point) -> Values:
        sizes = {s: tf.raw_ops.TensorListLength(input_handle=point[s]) for s in self.recurrence.growing}
        return super().checkpoint(point | sizes)


class BackwardMachine(GraphMachine):
    """Its adjoint is (totals, the carries' cotangents and the verdict of the gradient's checks).

    A TensorArray that is only written is not in its points, since no gradient needs the elements. The
    initial array stands in for it, or, if it grows, an empty one of the length that a point holds.
    """

    def __init__(
        self, loop: "Recurrence", pulled: Step, inputs: Values, length: Count, tally: Tally, mode: Mode
    ) -> None:
        super().__init__(loop, loop.plain, inputs, length, tally, mode)
        self.pulled = pulled

    def saved(self) -> Values:
        """The forward pass's store."""
        found = {name: tensor for name, tensor in self.inputs.items() if name.startswith(SAVED)}
        self._shapes |= {name: tensor.shape for name, tensor in found.items()}
        return {
            name: t if t.dtype == tf.variant else tf.raw_ops.TensorListFromTensor(tensor=t, element_shape=-1)
            for name, t in found.items()
        }

    def _arguments(self, step: Step, point: Point) -> tuple[Values, Values]:
        values, state = super()._arguments(step, point)
        for slot, dtype in self.recurrence.growing.items():
            shape = tf.raw_ops.TensorListElementShape(input_handle=self.inputs[slot], shape_type=tf.int32)
            values[slot] = tf.raw_ops.TensorListReserve(
                element_shape=shape, num_elements=point[slot], element_dtype=dtype
            )
        return values, state

    def _step(self, point: Point) -> tuple[Point, dict[str, Any]]:
        after, evaluated = super()._step(point)
        sizes = {s: tf.raw_ops.TensorListLength(input_handle=after[s]) for s in self.recurrence.growing}
        return after | sizes, evaluated

    def segment_store(self, size: int, point: Point, with_products: bool) -> Values:
        unread = self.recurrence.unread(self.pulled)
        store = self.store(size, {slot: tensor for slot, tensor in point.items() if slot not in unread})
        for key, name in self._products.items() if with_products else ():
            spec = self.specs[key] = self.step.program.value_specs[name]
            store[SAVED + key] = self._list(size, spec.shape.as_list(), spec.dtype)
        return store

    @functools.cached_property
    def _products(self) -> dict[str, str]:
        """The matrix products of the plain step that differentiating it would compute again."""
        program, again = self.step.program, set(self.pulled.program.hashes.values())
        names = (node.outputs[0] for node in costs.kept_products(program))
        return {_PRODUCT + program.hashes[name]: name for name in names if program.hashes[name] in again}

    def advance_saving(self, store: Values, point: Point, count: Count) -> Values:
        start = point[POSITION]

        def step(point: Point, store: Values) -> tuple[Point, Values]:
            after, evaluated = self._step(point)
            products = {key: evaluated[name] for key, name in self._products.items()}
            return after, self.save(store, point[POSITION] - start, point | products)

        return self._steps(start + count, step, point, store)[1]

    def count_down(
        self, count: Count, body: Callable[..., Any], adjoint: Any, *state: Any, most: int | None = None
    ) -> tuple[Any, ...]:
        def turn(i: tf.Tensor, totals: Any, cotangents: Values, *state: Any) -> tuple[Any, ...]:
            adjoint, *rest = body(count - 1 - i, (totals, cotangents), *state)
            return *adjoint, *rest

        totals, cotangents, *rest = self.tally.repeat(count, turn, *adjoint, *state, most=most)
        return (totals, cotangents), *rest

    def pull(self, adjoint: tuple[Any, Values], point: Point) -> tuple[Any, Values]:
        totals, cotangents = adjoint
        values, state = self._arguments(self.pulled, point)
        given = {s.removeprefix(_PRODUCT): t for s, t in point.items() if s.startswith(_PRODUCT)}
        verdict = {VALID: cotangents[VALID]} if VALID in cotangents else {}
        outputs, state = self.pulled.run(values | cotangents, state | verdict, self.mode, given=given)
        earlier = {slot: state[slot] for slot in verdict}
        for slot in self.recurrence.carries:
            if (name := cotangent_slot(self.step, slot)) in cotangents:
                gradient = outputs.get(gradient_slot(self.step, slot))
                earlier[name] = (
                    tf.zeros_like(values.get(slot, cotangents[name])) if gradient is None else gradient
                )
        return self.tally.add(totals, outputs, self._index(point)), earlier
