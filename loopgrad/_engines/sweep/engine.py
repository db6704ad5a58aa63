"""The engine for independent steps. It stores nothing per step."""

from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import Count, Values, dimension, larger, smaller
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects
from loopgrad._engines.accumulation import Accumulation, Totals
from loopgrad._engines.accumulators import basic
from loopgrad._engines.accumulators.basic import Accumulator, Audit, Extent, RunningSum, Stack, Sum
from loopgrad._engines.loop import LoopEngine
from loopgrad._engines.slicing import known_shapes, result_shapes, step_inputs
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Cut
from loopgrad._ir.step import FIRST, INDEX, LENGTH, REPLICA, SIZE, Step
from loopgrad._runtime.plan import Operands, Results
from loopgrad._transforms import inlining, split
from loopgrad._transforms.split import Slicing
from loopgrad._xla.passes import Mode


@dataclass(frozen=True)
class Sweep(LoopEngine):
    # The step for one slice or a whole chunk, and the one for a short last chunk if there may be one.
    whole: Step
    short: Step | None
    accumulators: tuple[Accumulator, ...]
    sliced: frozenset[str]
    # None where the input LENGTH has it.
    length: int | None
    chunk: int | None
    # Further outputs of the steps, which are added up and checked.
    audits: tuple[Audit, ...] = ()
    # Whether this is the run whose effects count, and not only a derivative of it.
    has_forward: bool = True
    # How many replicas share the steps. Each has its number as the input REPLICA.
    replicas: int | None = None
    # The inputs that are the first values of counters, each with what a step adds to it.
    counters: FrozenDict[str, int] = field(default_factory=FrozenDict)
    # For one block of a loop, the most slices. They make whole chunks, from the input FIRST on.
    block: int | None = None
    # Whether a block stacks the terms of its running sums, so that the next need not wait for it.
    stacks_terms: bool = False
    # The slices that compiled code takes of a chunk at a time, if no result can tell.
    part: int | None = None

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.whole,) if self.short is None else (self.whole, self.short)

    @property
    def inputs(self) -> frozenset[str]:
        # Where the length is not known, XLA takes it from a shape.
        measured = self.sliced if self.length is None else frozenset()
        gathered = (slot for a in self.accumulators for slot in (a.source, a.first))
        return super().inputs | measured | {LENGTH, FIRST, REPLICA, *gathered}

    @property
    def kept(self) -> dict[str, tf.TensorSpec]:
        return {slot: spec for step in self.steps for slot, spec in step.kept.items()}

    most_steps = property(lambda self: None if self.length is None else -(-self.length // (self.chunk or 1)))
    is_backward = property(lambda self: self.whole.order > 0)
    gatherers = property(lambda self: self.accumulators)
    may_print = property(lambda self: bool(self.block) and self.has_forward)
    has_twin = property(lambda self: not self.replicas)
    per_step = property(lambda self: self.sliced)

    @property
    def obstacle(self) -> str | None:
        needs_length = self.chunk is not None or any(a.stacks for a in self.accumulators) or bool(self.kept)
        sized_late = self.length is None and needs_length and not (self.sliced or self.block)
        return "the count is a tensor, and XLA needs its value" if sized_late else None

    def for_block(self, rows: int) -> "Sweep":
        whole = self.whole.trimmed((*self.whole.writes, *(a.source for a in self.accumulators)))
        within = tuple(a for each in self.accumulators for a in self.in_and_between(each)[0])
        return replace(self, whole=whole, accumulators=within, short=None, length=None, block=rows)

    def carried_specs(self, inputs: Values) -> Values:
        return {}

    def in_and_between(self, each: Accumulator) -> tuple[list[Accumulator], Accumulator]:
        """Part an accumulator into those of a block, and the one that gathers the blocks' results."""
        if isinstance(each, RunningSum) and each.first and self.stacks_terms:
            between = basic.StackedTerms(each.slot, first=each.first, terms=each.terms)
            return [Stack(slot) for slot in (each.slot, *each.terms)], between
        return [each], each.of_blocks()

    def slicing(self) -> Slicing | None:
        """Prove that a chunk may be taken in parts: its rows are independent, and are summed or stacked."""
        knows_its_place = self.whole.inputs.intersection((INDEX, SIZE, *self.counters, *self.whole.recalled))
        program = inlining.flattened(self.whole.program)
        if knows_its_place or self.audits or any(n.kind not in (Kind.PURE, Kind.READ) for n in program.nodes):
            return None
        proof = split.slicing(program, program.nodes, dict.fromkeys(program.named(self.sliced), 0))
        if proof is None or proof.units != self.chunk:
            return None
        if any(cut and name not in proof.joins for name, cut in proof.arguments.values()):
            return None
        joins = {Sum: "Sum", Stack: Cut(0, proof.units)}
        wanted = {a.slot: joins.get(type(a), "") for a in self.accumulators}
        outputs = zip(self.whole.outputs, program.outputs)
        fits = all(proof.joins.get(name) == wanted.get(slot, "") for slot, name in outputs if name)
        return proof if fits else None

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        if self.part and emitter.xla and not (self.short or self.replicas) and (proof := self.slicing()):
            given = tuple(proof.spec(name, proof.joins.get(name), self.part) for name in proof.program.inputs)
            program = replace(proof.program, nodes=proof.body((), self.part).nodes, specs=given)
            whole = replace(self.whole, program=program)
            return replace(self, whole=whole, chunk=self.part, part=None).emit(operands, emitter)
        inputs = operands.values
        length: Count = inputs[LENGTH] if self.length is None else self.length
        sliced = sorted(self.sliced.intersection(inputs))
        if self.length is None and sliced and emitter.mode == Mode.COMPILED and not self.block:
            length = dimension(inputs[sliced[0]], 0)  # XLA knows shapes, and would compile again for a value.
        stride = self.chunk or 1
        chunks, rest = length // stride, length % stride
        first, count, last = 0, chunks, smaller(rest, 1)
        steps = self.block // stride if self.block else chunks + last
        extent = Extent(self.block or length, steps, self.chunk, emitter.xla, first=inputs.get(FIRST))
        if self.replicas:
            first, count, last = _share(inputs[REPLICA], self.replicas, chunks, last)
        if emitter.xla and emitter.target.on_gpu:
            extent = replace(extent, on_gpu=True, counted_run=count if isinstance(count, int) else None)
        # Under XLA, a chunk that never runs must still have a shape.
        short_size = larger(rest, 1)

        effects = emitter.first_effects(self.steps, inputs, self.has_forward or self.whole.has_own_checks)
        trial_size = short_size if self.short is not None else self.chunk
        accumulators = (*self.accumulators, *self.audits)
        shapes = result_shapes(self.steps[-1], accumulators, inputs, self.sliced, trial_size, emitter)
        invariants = {slot: step.specs[slot].shape for step in self.steps for slot in step.writes}
        accumulators += tuple(basic.Kept(slot, is_single=slot not in self.whole.kept) for slot in self.kept)
        specs = self.steps[-1].output_specs | self.kept
        shapes |= known_shapes(self.kept)
        accumulation = Accumulation(accumulators, specs, shapes, inputs, extent, emitter, invariants)

        def repeat(step: Step, count: Count, offset: Count, size: Count | None, *state: Any) -> Any:
            def run(i: tf.Tensor, totals: Totals, effects: Effects) -> tuple[Totals, Effects]:
                index = (offset + i) * stride
                values = step_inputs(accumulation.inputs, self.sliced & step.inputs, index, size)
                values |= {slot: basic.Kept.row(values[slot], offset + i) for slot in step.recalled}
                if FIRST in values:
                    index = values[INDEX] = index + values[FIRST]
                for slot in step.inputs.intersection(self.counters):
                    values[slot] += tf.cast(index, values[slot].dtype) * self.counters[slot]
                return accumulation.run(step, values, effects, totals, index)[:2]

            return accumulation.repeat(count, run, *state)

        totals = accumulation.start
        if self.block and emitter.xla:
            _, totals, effects = accumulation.loop_over_varying_inputs(
                lambda is_due, *_: is_due,
                lambda _, *state: (False, *repeat(self.whole, count, first, self.chunk, *state)),
                (True, totals, effects),
            )
        elif self.length != 0:
            totals, effects = repeat(self.whole, count, first, self.chunk, totals, effects)
        if self.short is not None:
            totals, effects = repeat(self.short, last, chunks, short_size, totals, effects)
        outputs = accumulation.finish(totals)
        # The next block of a derivative too has to find the variables as this one leaves them.
        if self.has_forward or self.block:
            return Results.of(outputs, effects)
        return Results(outputs, checks_passed=effects.checks_passed)


def _share(replica: tf.Tensor, replicas: int, chunks: Count, last: Count) -> tuple[Count, Count, Count]:
    """A replica's first whole chunk, their number, and whether it has the short one."""
    each, extra = chunks // replicas, chunks % replicas
    first = replica * each + tf.minimum(replica, extra)
    return first, each + tf.cast(replica < extra, tf.int32), last * tf.cast(replica == replicas - 1, tf.int32)
