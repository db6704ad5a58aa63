"""Runs a loop as a graph that calls one compiled kernel for each block of steps, whatever the loop's length.

Between two calls, the graph can raise, print, grow a list, offload a checkpoint or be cancelled.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base import tensors
from loopgrad._base.tensors import NO_VALUES, Count, Values, spec_of
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects
from loopgrad._engines.accumulation import Accumulation
from loopgrad._engines.accumulators.basic import Accumulator, Extent
from loopgrad._engines.loop import Loop
from loopgrad._engines.slicing import known_shapes
from loopgrad._ir.step import FIRST, LENGTH, USE_XLA, Step
from loopgrad._runtime.compiling import Request
from loopgrad._runtime.kernel import kernel_for
from loopgrad._runtime.plan import Engine, Operands, Plan, Results


def block(engine: Any, rows: int, inputs: Values) -> tuple[Any, Operands]:
    """Make the engine for up to `rows` slices from the input FIRST on, and the specs of what it is given."""
    engine, scalar = engine.for_block(rows), tf.TensorSpec([], tf.int32)
    blocks = {slot: tensors.with_length(rows, inputs[slot]) for slot in engine.per_step if slot in inputs}
    return engine, Operands(inputs | blocks | engine.carried_specs(inputs) | {FIRST: scalar, LENGTH: scalar})


@dataclass(frozen=True)
class InBlocks(Engine):
    """The outer graph. It has no length of its own, so that it too is traced once for all lengths."""

    block: Plan
    rows: int

    @property
    def inner(self) -> Any:
        return self.block.engine

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.inner.steps

    @property
    def inputs(self) -> frozenset[str]:
        return self.inner.inputs | {USE_XLA}

    @property
    def any_length(self) -> frozenset[str]:
        return self.inner.per_step

    def count(self, length: Count) -> Count:
        """Count the blocks. The first is called even for no steps, since it gives the results' shapes."""
        return tensors.larger((length - 1) // self.rows + 1, 1)

    def first_effects(self, inputs: Values, emitter: Emitter) -> Effects:
        return emitter.first_effects(self.steps, inputs, False)._replace(checks_passed=(tf.constant(True),))

    def padded(self, inputs: Values) -> Values:
        sliced = sorted(self.any_length.intersection(inputs))
        return inputs | {slot: tensors.nonempty(inputs[slot], 0) for slot in sliced}

    def gathering(
        self,
        accumulators: Sequence[Accumulator],
        inputs: Values,
        length: Count,
        emitter: Emitter,
        invariants: Any = None,
        grows: bool = False,
    ) -> Accumulation:
        """Make what gathers the results of the blocks."""
        specs = tf.nest.map_structure(spec_of, kernel_for(self.block).function.structured_outputs.outputs)
        sources = {a.slot: tensors.shape_of(inputs[a.source]) for a in accumulators if a.source}
        shapes = known_shapes(specs) | sources
        extent = Extent(length, self.count(length), chunk=self.rows, grows=grows)
        return Accumulation(accumulators, specs, shapes, self.padded(inputs), extent, emitter, invariants)

    def call(
        self,
        plan: Plan,
        inputs: Values,
        first: tf.Tensor,
        steps: tf.Tensor,
        state: Values,
        effects: Effects,
        stride: int = 1,
        room: Values = NO_VALUES,
    ) -> tuple[Results, Effects]:
        """Take `steps` from the slice `first` on, `stride` slices apart. `state` has the carries."""
        kernel = kernel_for(plan)

        def operands(skipped: Count, count: Count, state: Values) -> Operands:
            """Rows beyond a tensor's end repeat its last, and are never used."""
            start = first + skipped * stride
            indices = start + tf.range(self.rows) * (1 if stride > 0 else -1)
            sliced = sorted(self.any_length.intersection(plan.signature.values))
            rows = {s: tf.clip_by_value(indices, 0, tf.shape(inputs[s])[0] - 1) for s in sliced}
            blocks = {slot: tf.gather(inputs[slot], rows[slot]) for slot in sliced}
            return Operands(inputs | blocks | state | {FIRST: start, LENGTH: count * abs(stride)}, room)

        # A forward pass raises only at its end. Without effects, a graph can prune its unused checkpoints.
        state = state | effects.variables
        run = kernel.unchecked if effects.checks_passed else kernel
        results = run(operands(0, steps, state), bool(room))
        if results.checks_passed:
            effects = effects._replace(checks_passed=(effects.while_valid(results.checks_passed[0]),))

        def print_again() -> tf.Tensor:
            """Run the block again: compiled up to its first print, and as a graph up to its last."""
            (prints,) = results.prints
            before = kernel(operands(0, prints.first, state))
            there = tensors.among(before.outputs, state) | before.variables
            again = kernel.as_graph(operands(prints.first, prints.last + 1 - prints.first, there))
            return tensors.after(tf.nest.flatten(again), tf.constant(True))

        if results.prints:
            is_due = (results.prints[0].last >= 0) & results.checks_passed[0]
            results = tensors.after([tf.cond(is_due, print_again, lambda: tf.constant(False))], results)
        return results, effects._replace(variables=effects.variables | results.variables)

    def run(
        self,
        loop: Loop,
        length: int | None,
        operands: Operands,
        shapes: Mapping[str, tf.TensorShape],
        in_place: bool = False,
        in_flight: int = 1,
    ) -> Results:
        """Call the outer graph, and give its outputs the `shapes` that it cannot know."""
        if LENGTH not in operands.values:
            operands = operands._replace(values=operands.values | {LENGTH: tf.constant(length)})
        plan = Plan.of(self, operands, loop.choices.target, Request(), loop.options.name)
        plan = replace(plan, steps_in_flight=in_flight)
        results = kernel_for(plan).unchecked(operands, in_place)
        for slot in () if tf.executing_eagerly() else shapes.keys() & results.outputs.keys():
            results.outputs[slot].set_shape(shapes[slot])
        return results
