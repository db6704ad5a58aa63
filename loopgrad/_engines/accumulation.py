"""Runs loops inside a kernel, and hands the steps' outputs to accumulators."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import Count, Values, after, among, check, leaves_with_paths, spec_of
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects
from loopgrad._emitting.loops import Turn, counted, has_steps, paired, repeated, unchanged
from loopgrad._engines.accumulators.basic import SUM_RUN, Accumulator, Extent, Stack, Sum
from loopgrad._ir.step import Step
from loopgrad._transforms import sums
from loopgrad._transforms.sums import sum_slot

_MOST_AXES, _NO_SHAPE = 32, -2
# Each accumulator's state, by its slot.
Totals = dict[str, Values]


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


class Accumulation:
    """The accumulators of one loop, and loops that keep their sums from drifting."""

    def __init__(
        self,
        accumulators: Sequence[Accumulator],
        specs: Mapping[str, tf.TensorSpec],
        shapes: Mapping[str, Any],
        inputs: Values,
        extent: Extent,
        emitter: Emitter,
        invariants: Mapping[str, tf.TensorShape] | None = None,
    ) -> None:
        self.accumulators, self.inputs, self.extent, self.emitter = accumulators, inputs, extent, emitter
        self.in_flight, self._adding = emitter.steps_in_flight, functools.cache(sums.adding)
        self.specs = {a.slot: spec_of(inputs[a.source]) if a.source else specs[a.slot] for a in accumulators}
        self.start: Totals = {}
        for a, spec in zip(accumulators, self.specs.values()):
            first = tf.zeros_like(inputs[a.source]) if spec.dtype == tf.variant else inputs.get(a.first)
            begun = {a.slot: first} if first is not None else a.start(shapes[a.slot], spec.dtype, extent)
            self.start[a.slot] = begun
        # The shapes that loop variables may take, by their key in the innermost dict.
        self.invariants = dict(invariants or {})
        for slot, state in self.start.items():
            if shapes[slot] is None:
                self.invariants |= {s: tf.TensorShape(None) for s in state if state[s].dtype != tf.variant}
        # The results whose shape may differ from step to step. XLA would refuse that by itself.
        results = (a for a in accumulators if not a.source)
        own = ((a, self.specs[a.slot].shape[a.has_chunk_axis(extent) :]) for a in results)
        self.unsettled = [a for a, shape in own if not (extent.xla or shape.is_fully_defined())]
        self.start |= {f"{a.slot} shape": {"shape": tf.fill([_MOST_AXES], _NO_SHAPE)} for a in self.unsettled}
        self.blocked = any(a.needs_flush(self.start[a.slot]) for a in accumulators)

    def run(
        self, step: Step, values: Values, effects: Effects, totals: Totals, index: tf.Tensor
    ) -> tuple[Totals, Effects, Values]:
        """Write a step and add its outputs. A compiled one adds to sums of matrices itself."""
        slots = [a.slot for a in self.accumulators if type(a) is Sum and self.emitter.xla]
        shapes = {s: x.shape for s, x in among(step.output_specs, slots).items() if x.shape.rank == 2}
        matrices = {
            s: totals[s][s] for s, x in shapes.items() if x == totals[s][s].shape and x.num_elements()
        }
        if matrices:
            step = self._adding(step, FrozenDict({s: spec_of(t) for s, t in matrices.items()}))
        values = values | {sum_slot(slot): total for slot, total in matrices.items()}
        outputs, effects = self.emitter.run(step, values, effects)
        return self.add(totals, outputs, index), effects, outputs

    def add(self, totals: Totals, outputs: Values, index: tf.Tensor) -> Totals:
        for accumulator in (a for a in self.unsettled if a.slot in outputs):
            name, result = f"{accumulator.slot} shape", outputs[accumulator.slot]
            shape, result = _alike(totals[name]["shape"], result, accumulator.has_chunk_axis(self.extent))
            totals = totals | {name: {"shape": shape}}
            outputs = outputs | {accumulator.slot: result}
        given = (a for a in self.accumulators if a.slot in outputs)
        return totals | {a.slot: a.add(totals[a.slot], outputs, index, self.extent) for a in given}

    def starts(self, totals: Totals) -> Values:
        """Give the inputs from which a further run of steps continues these totals."""
        return {a.first: totals[a.slot][a.slot] for a in self.accumulators if a.first}

    def finish(self, totals: Totals, length: Count | None = None) -> Values:
        """`length` is for a loop that has learnt it only now."""
        extent = self.extent if length is None else replace(self.extent, length=length)
        results: Values = {}
        for accumulator in self.accumulators:
            spec = self.specs[accumulator.slot]
            if spec.dtype == tf.variant:
                results |= totals[accumulator.slot]
                continue
            results |= accumulator.finish(totals[accumulator.slot], spec.dtype, extent)
            if accumulator.stacks and accumulator.source:
                results[accumulator.slot].set_shape(spec.shape)
            elif isinstance(accumulator, Stack) and spec.shape.rank is not None:
                results[accumulator.slot].set_shape(accumulator.shape(spec, extent))
        return results

    def loop(self, condition: Turn, body: Turn, state: tuple[Any, ...], in_flight: int = 1) -> Any:
        """`tf.while_loop`, where the shapes of the loop variables need no stating."""
        state = tf.nest.map_structure(tf.convert_to_tensor, tuple(state))
        shapes = [self.invariants.get(path[-1], tensor.shape) for path, tensor in leaves_with_paths(state)]

        def step(*state: Any) -> Any:
            result = tf.nest.map_structure(tf.convert_to_tensor, tuple(body(*state)))
            for tensor, shape in zip(tf.nest.flatten(result), shapes):
                if tensor.dtype != tf.variant:
                    tensor.set_shape(shape)
            return result

        return repeated(condition, step, state, tf.nest.pack_sequence_as(state, shapes), in_flight)

    def steps(
        self,
        loop: Turn,
        has: Turn,
        step: Turn,
        state: Any,
        has_loop: bool,
        then: Turn = unchanged,
        count: Count | None = None,
    ) -> Any:
        """Repeat `state = then(*step(*state))` in a `loop`. `has(n, *state)` must ask `has_steps`.

        `count` is the number of steps, if the caller knows it.
        """

        def turn(*old: Any) -> Any:
            return then(*step(*old))

        if run := self.extent.counted_run:
            if isinstance(count, int):
                return counted(loop, count, turn, state)
            if not has_loop:
                state = loop(functools.partial(has, run), lambda *old: counted(loop, run, turn, old), state)
        if self.extent.paired_sizes is not None and not has_loop:
            state = loop(functools.partial(has, 2), paired(step, then, self.extent.paired_sizes), state)
            if self.extent.is_even and SUM_RUN % 2 == 0:
                return state
        return loop(functools.partial(has, 1), turn, state, self.in_flight)

    def loop_over_varying_inputs(self, condition: Turn, body: Turn, state: tuple[Any, ...]) -> Any:
        """As `loop`, with `inputs` as loop variables meanwhile.

        TensorFlow compiles a function again for each value of an argument that a slice's position depends on.
        It does not follow a loop variable back to an argument.
        """
        outer = self.inputs

        def step(given: tuple[tf.Tensor, ...], *state: Any) -> tuple[Any, ...]:
            self.inputs = dict(zip(outer, given))
            # XLA has no such op for a list, whose entries are no positions anyway.
            same = (x if x.dtype == tf.variant else tf.raw_ops.Snapshot(input=x) for x in given)
            return tuple(same), *body(*state)

        result = self.loop(lambda _, *state: condition(*state), step, (tuple(outer.values()), *state))
        self.inputs = outer
        return result[1:]

    def repeat(
        self, count: Count, body: Turn, totals: Totals, *state: Any, most: Any = None, has_loop: bool = False
    ) -> Any:
        """`totals, *state = body(i, totals, *state)` for i up to `count`, which `most` may bound."""
        if isinstance(count, int) and count <= 1:
            return tuple(body(tf.constant(0), totals, *state)) if count else (totals, *state)

        def step(i: tf.Tensor, *state: Any) -> tuple[Any, ...]:
            return i + 1, *body(i, *state)

        def block(steps: Count, start: Count, *state: Any) -> tuple[Any, ...]:
            stop = steps if isinstance(start, int) else start + steps

            def has(n: int, i: tf.Tensor, *_: Any) -> tf.Tensor:
                return has_steps(n, i, stop)

            end, totals, *rest = self.steps(self.loop, has, step, (start, *state), has_loop, count=steps)
            return end, totals | {a.slot: a.flush(totals[a.slot]) for a in self.accumulators}, *rest

        if not self.blocked or (count if isinstance(count, int) else most or SUM_RUN + 1) <= SUM_RUN:
            return block(count, 0, totals, *state)[1:]
        if self.extent.counted_run and isinstance(count, int):
            whole, rest = divmod(count, SUM_RUN)
            state = counted(self.loop, whole, functools.partial(block, SUM_RUN), (0, totals, *state))
            return (block(rest, *state) if rest else state)[1:]
        return self.loop(
            lambda start, *_: start < count,
            lambda start, *state: block(tf.minimum(SUM_RUN, count - start), start, *state),
            (0, totals, *state),
        )[1:]
