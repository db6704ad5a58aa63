"""What both engines do inside a kernel: slice the inputs, run loops, and gather the outputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad import _thresholds
from loopgrad._loops.collectors import Collector, Extent, Stack, Sum
from loopgrad._tensors import Count, Values, after, check, leaves_with_paths, shape_of, spec_of
from loopgrad._tracing import indexing
from loopgrad._tracing.step import INDEX, Mode, Step

# The slots of a length, and of the short chunk's size, that are not known while tracing.
LENGTH, SIZE = "length", "size"
# Among the totals, the shapes that results have had.
_SHAPES = " shapes"
_MOST_AXES, _NO_SHAPE = 32, -2
Totals = dict[str, Values]


def slices(inputs: Values, sliced: Collection[str], index: tf.Tensor, size: Count | None = None) -> Values:
    """`inputs` as one step sees them: slice `index`, or the chunk of `size` slices that starts there."""

    def cut(tensor: tf.Tensor) -> tf.Tensor:
        if size is None:
            return tensor[index]
        if not tensor.shape.is_fully_defined():
            # XLA would reject a slice longer than the tensor, even in a loop that never runs.
            return tf.gather(tensor, index + tf.range(size))
        return indexing.run_along(tensor, 0, index, size)

    values = inputs | {slot: cut(inputs[slot]) for slot in sliced if slot in inputs} | {INDEX: index}
    return values if size is None else values | {SIZE: tf.convert_to_tensor(size)}


def result_shapes(
    step: Step,
    collectors: Sequence[Collector],
    inputs: Values,
    sliced: Collection[str],
    size: Count | None,
    state: Values,
    mode: Mode,
) -> dict[str, Any]:
    """The shape of one step's result for each collector.

    What the trace does not say is found by a trial run, of which XLA keeps nothing but the shapes. It
    has no effects, so a step whose results come from a stored op can have none, and gives None.
    """
    shapes: dict[str, Any] = {}
    for collector in collectors:
        if collector.like is not None:
            whole = shape_of(inputs[collector.like])
            shapes[collector.slot] = whole[1:] if isinstance(collector, Stack) and size is None else whole
        elif (shape := step.output_specs[collector.slot].shape).is_fully_defined():
            shapes[collector.slot] = shape.as_list()
    unknown = [collector.slot for collector in collectors if collector.slot not in shapes]
    if not unknown:
        return shapes
    trial = step.quiet(unknown)
    if trial.logs:
        return shapes | dict.fromkeys(unknown)
    padded = inputs | {slot: indexing.nonempty(inputs[slot], 0) for slot in sliced if slot in inputs}
    state = {slot: state[slot] for slot in trial.writes}
    outputs, _ = trial.run(slices(padded, sliced, tf.constant(0), size), state, mode, blank=True)
    return shapes | {slot: shape_of(outputs[slot]) for slot in unknown}


def _alike(earlier: tf.Tensor, result: tf.Tensor, has_chunk_axis: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """The shape of `result`, and `result` once that is found to be `earlier` or the first."""
    shape = tf.shape(result)[int(has_chunk_axis) :]
    padded = tf.pad(shape, [[0, _MOST_AXES - tf.size(shape)]], constant_values=-1)
    padded.set_shape([_MOST_AXES])
    message = (
        "The body's results must have one shape in all the steps. Pad them to a common shape, or carry them "
        "in a TensorArray with infer_shape=False. One result's shape is"
    )
    same = check(tf.reduce_all(tf.equal(padded, earlier) | tf.equal(earlier, _NO_SHAPE)), message, shape)
    # The graph optimizer would infer the shape from what the result is added to, and fold the check away.
    agreed = tf.maximum(after([same], padded), earlier)
    whole = tf.concat([tf.shape(result)[: int(has_chunk_axis)], agreed[: tf.size(shape)]], 0)
    alike = tf.broadcast_to(result, whole)
    alike.set_shape(result.shape)
    return agreed, alike


class Tally:
    """The collectors of one loop, and loops that keep their sums from drifting."""

    def __init__(
        self,
        collectors: Sequence[Collector],
        step: Step,
        shapes: Mapping[str, Any],
        inputs: Values,
        extent: Extent,
        invariants: Mapping[str, tf.TensorShape] | None = None,
    ) -> None:
        self.collectors, self.extent = collectors, extent
        self.specs = {
            c.slot: spec_of(inputs[c.like]) if c.like else step.output_specs[c.slot] for c in collectors
        }
        self.start: Totals = {
            c.slot: {c.slot: tf.zeros_like(inputs[c.like or ""])}
            if self.specs[c.slot].dtype == tf.variant
            else c.start(shapes[c.slot], self.specs[c.slot].dtype, extent)
            for c in collectors
        }
        # The shapes that loop variables may take, by their key in the innermost dict.
        self.invariants = dict(invariants or {})
        for slot, state in self.start.items():
            if shapes[slot] is None:
                self.invariants |= {
                    name: tf.TensorShape(None) for name, t in state.items() if t.dtype != tf.variant
                }
        # The results whose shape may differ from step to step. XLA would refuse that by itself.
        self.unsettled = [
            c
            for c in collectors
            if not (
                extent.xla
                or c.like
                or self.specs[c.slot].shape[c.has_chunk_axis(extent) :].is_fully_defined()
            )
        ]
        if self.unsettled:
            self.start[_SHAPES] = {c.slot + _SHAPES: tf.fill([_MOST_AXES], _NO_SHAPE) for c in self.unsettled}
        self.blocked = any(isinstance(c, Sum) and c.total in self.start[c.slot] for c in collectors)

    def add(self, totals: Totals, outputs: Values, index: tf.Tensor) -> Totals:
        for collector in self.unsettled:
            name, result = collector.slot + _SHAPES, outputs[collector.slot]
            shape, result = _alike(totals[_SHAPES][name], result, collector.has_chunk_axis(self.extent))
            totals = totals | {_SHAPES: totals[_SHAPES] | {name: shape}}
            outputs = outputs | {collector.slot: result}
        return totals | {
            c.slot: c.add(totals[c.slot], outputs, index, self.extent)
            for c in self.collectors
            if c.slot in outputs
        }

    def finish(self, totals: Totals) -> Values:
        results: Values = {}
        for collector in self.collectors:
            spec = self.specs[collector.slot]
            if spec.dtype == tf.variant:
                results |= totals[collector.slot]
                continue
            results |= collector.finish(totals[collector.slot], spec.dtype, self.extent)
            if isinstance(collector, Stack) and collector.like:
                results[collector.slot].set_shape(spec.shape)
            elif isinstance(collector, Stack) and spec.shape.rank is not None:
                length = self.extent.length if isinstance(self.extent.length, int) else None
                results[collector.slot].set_shape([length, *spec.shape[self.extent.chunk is not None :]])
        return results

    def loop(self, condition: Callable[..., Any], body: Callable[..., Any], state: tuple[Any, ...]) -> Any:
        """`tf.while_loop`, one step at a time, where the shapes of the loop variables need no stating."""
        state = tf.nest.map_structure(tf.convert_to_tensor, tuple(state))
        shapes = [self.invariants.get(path[-1], tensor.shape) for path, tensor in leaves_with_paths(state)]

        def step(*state: Any) -> Any:
            result = tf.nest.map_structure(tf.convert_to_tensor, tuple(body(*state)))
            for tensor, shape in zip(tf.nest.flatten(result), shapes):
                if tensor.dtype != tf.variant:
                    tensor.set_shape(shape)
            return result

        return tuple(
            tf.while_loop(
                condition, step, state, tf.nest.pack_sequence_as(state, shapes), parallel_iterations=1
            )
        )

    def repeat(
        self, count: Count, body: Callable[..., Any], totals: Totals, *state: Any, most: int | None = None
    ) -> tuple[Any, ...]:
        """`totals, *state = body(i, totals, *state)` for i up to `count`, which `most` may bound."""
        if isinstance(count, int) and count <= 1:
            return tuple(body(tf.constant(0), totals, *state)) if count else (totals, *state)

        def run(start: Any, stop: Any, *state: Any) -> tuple[Any, ...]:
            return self.loop(
                lambda i, *_: i < stop, lambda i, *rest: (i + 1, *body(i, *rest)), (start, *state)
            )

        def block(start: Any, stop: Any, *state: Any) -> tuple[Any, ...]:
            stop, totals, *rest = run(start, stop, *state)
            return stop, totals | {c.slot: c.flush(totals[c.slot]) for c in self.collectors}, *rest

        size = _thresholds.current().sum_block
        if not self.blocked or (count if isinstance(count, int) else most or size + 1) <= size:
            return block(0, count, totals, *state)[1:]
        return self.loop(
            lambda start, *_: start < count,
            lambda start, *state: block(start, start + tf.minimum(size, count - start), *state),
            (0, totals, *state),
        )[1:]
