"""Runs a sweep in compiled blocks."""

import functools
from dataclasses import dataclass, replace

import tensorflow as tf

from loopgrad._base.tensors import Values, with_length, without
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects
from loopgrad._engines.accumulation import Totals
from loopgrad._engines.blocks import InBlocks, block
from loopgrad._engines.loop import Loop
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._ir.step import FIRST, LENGTH, USE_XLA
from loopgrad._runtime.kernel import kernel_for
from loopgrad._runtime.plan import Operands, Plan, Results


def run(loop: Loop, sweep: Sweep, rows: int, inputs: Values) -> Results:
    """Give the results, before their checks are acted on."""
    plan, rest = loop.kernel(*block(sweep, rows, inputs)).plan, None
    if sweep.short and sweep.length and loop.choices.compiles_short_chunk:
        count = sweep.length % (sweep.chunk or 1)
        rest = loop.plan(replace(sweep, length=count), block(sweep, count, inputs)[1])
    stacks = (each.slot for each in sweep.accumulators if each.stacks)
    specs = kernel_for(plan).function.structured_outputs.outputs
    shapes = {slot: with_length(sweep.length, specs[slot]).shape for slot in stacks}
    outer = SweepInBlocks(plan, rows, replace(sweep, length=None), rest)
    return outer.run(
        loop, sweep.length, Operands(inputs), shapes, in_flight=loop.choices.blocks_in_flight or 1
    )


@dataclass(frozen=True)
class SweepInBlocks(InBlocks):
    sweep: Sweep
    # The plan of a short last chunk. Without one that runs as a graph, and so serves every length.
    rest: Plan | None

    @property
    def inputs(self) -> frozenset[str]:
        return self.sweep.inputs | {USE_XLA}

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        sweep, inputs, stride = self.sweep, operands.values, self.sweep.chunk or 1
        length = inputs[LENGTH] // stride * stride
        between = [sweep.in_and_between(each)[1] for each in (*sweep.accumulators, *sweep.audits)]
        accumulation = self.gathering(between, inputs, length, emitter)

        def run_block(number: tf.Tensor, totals: Totals, effects: Effects) -> tuple[Totals, Effects]:
            first = number * self.rows
            steps = tf.minimum(length - first, self.rows) // stride
            if emitter.steps_in_flight == 1:  # After a failed check, the other blocks take no steps.
                steps *= tf.cast(effects.checks_passed[0], tf.int32)
            given, starts = accumulation.inputs, accumulation.starts(totals)
            results, effects = self.call(self.block, given, first, steps, starts, effects, stride)
            return accumulation.add(totals, results.outputs, first), effects

        effects = self.first_effects(inputs, emitter)
        totals, effects = accumulation.repeat(self.count(length), run_block, accumulation.start, effects)
        last, stacks = Results({}, effects.variables), list[str]()
        if sweep.short:
            rest = {slot: inputs[slot][length:] for slot in sorted(sweep.sliced.intersection(inputs))}
            rest |= {FIRST: length, LENGTH: inputs[LENGTH] - length}
            given = Operands(inputs | rest | effects.variables)
            as_graph = Emitter(emitter.mode, emitter.target)
            last = kernel_for(self.rest).unchecked(given) if self.rest else sweep.emit(given, as_graph)
            stacks = [each.slot for each in sweep.accumulators if each.stacks]
        outputs = accumulation.finish(accumulation.add(totals, without(last.outputs, stacks), length))
        outputs |= {slot: tf.concat([outputs[slot], last.outputs[slot]], 0) for slot in stacks}
        passed = functools.reduce(tf.logical_and, last.checks_passed, effects.checks_passed[0])
        return Results(outputs, last.variables if sweep.has_forward else {}, checks_passed=(passed,))
