"""Attention as a differentiable op. Its gradient is that of a sweep over the blocks, which never runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from loopgrad._base.tensors import Values, at_least_single, shape_of, spec_of
from loopgrad._base.tf_private import tf_settings
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.loops import repeated
from loopgrad._engines.accumulators.basic import Sum
from loopgrad._engines.accumulators.gradients import Scatter, gradients_from
from loopgrad._engines.attention import steps
from loopgrad._engines.attention.steps import GREATEST, OUTPUT, PAIRING, QUERY, TOTAL, VALUE, Scoring
from loopgrad._engines.loop import Built, Choices, Loop, LoopEngine, Options, Summary
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._engines.sweep.op import SweepOp
from loopgrad._ir.keeping import Keeping
from loopgrad._ir.program import Gradient
from loopgrad._ir.step import INDEX, LENGTH, Step
from loopgrad._runtime.bind import bind
from loopgrad._runtime.plan import Operands, Results
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures


@dataclass(frozen=True)
class OnlineSoftmax(LoopEngine):
    step: Step
    # None where the input LENGTH has it.
    blocks: int | None

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.step,)

    @property
    def inputs(self) -> frozenset[str]:
        return super().inputs | {LENGTH}

    most_steps = property(lambda self: self.blocks)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        inputs, dtype = operands.values, self.step.specs[TOTAL].dtype
        count = inputs[LENGTH] if self.blocks is None else self.blocks
        rows = shape_of(inputs[QUERY])[:3]
        sums = {
            GREATEST: tf.fill(rows, tf.constant(dtype.min, dtype)),
            TOTAL: tf.zeros(rows, dtype),
            OUTPUT: tf.zeros([*rows, shape_of(inputs[VALUE])[3]], dtype),
        }

        def add(index: tf.Tensor, sums: Values) -> tuple[tf.Tensor, Values]:
            effects = emitter.first_effects(self.steps, inputs, False)
            return index + 1, emitter.run(self.step, inputs | sums | {INDEX: index}, effects)[0]

        shapes = tf.TensorShape([]), {slot: self.step.specs[slot].shape for slot in sums}
        _, sums = repeated(lambda index, _: index < count, add, (tf.constant(0), sums), shapes)
        return Results(sums | {OUTPUT: sums[OUTPUT] * steps.reciprocal(sums[TOTAL])[..., None]})


@dataclass(eq=False)
class AttentionOp(Loop):
    """Its steps are those of `Scoring`: `accumulated`, and then `paired`."""

    blocks: int | None
    description: str

    @classmethod
    def of(cls, scoring: Scoring, inputs: Values, options: Options) -> tuple["AttentionOp", Values]:
        """The op, and all its inputs."""
        grid, dtype = scoring.grid(inputs), at_least_single(inputs[QUERY].dtype)
        rows = tf.TensorSpec(inputs[QUERY].shape[:3], dtype)
        output = tf.TensorSpec([*rows.shape, inputs[VALUE].shape[3]], dtype)
        specs = {slot: spec_of(tensor) for slot, tensor in inputs.items()}
        specs |= {INDEX: tf.TensorSpec([], tf.int32), GREATEST: rows, TOTAL: rows}
        weights = {steps.OUTPUT_WEIGHT: output, steps.TOTAL_WEIGHT: rows}
        both = (scoring.accumulated, specs | {OUTPUT: output}), (scoring.paired, specs | weights)
        xla = options.jit_compile is True
        traced = tuple(trace_step(step, given, Captures(), None, xla, Keeping.NONE) for step, given in both)
        count, sizes = grid.count, (axis.size for axis in grid.axes)
        shape = " x ".join(str(size) if isinstance(size, int) else "?" for size in sizes)
        description = f"blocks of {shape} scores (examples, heads, queries, keys), each made again once"
        blocks = count if isinstance(count, int) else None
        op = cls(traced, options, Choices(options.target), blocks, description)
        return op, inputs if isinstance(count, int) else inputs | {LENGTH: count}

    @property
    def engine(self) -> OnlineSoftmax:
        return OnlineSoftmax(self.traced[0].step, self.blocks)

    def summary(self, history: Sequence[Built]) -> Summary:
        return Summary(self.description, self.blocks, self.blocks)

    def __call__(self, inputs: Values) -> Results:
        results = self.kernel(self.engine, Operands(inputs))(Operands(inputs))
        kept = OUTPUT, TOTAL, GREATEST
        return bind(inputs, results, (OUTPUT, TOTAL), self.backward, kept=kept, gradient=Gradient.TRUSTED)

    def backward(self, inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
        output, total, traced = kept.outputs[OUTPUT], kept.outputs[TOTAL], self.traced[1]
        of_output = cotangents[OUTPUT] if OUTPUT in cotangents else tf.zeros_like(output)
        of_total = -tf.reduce_sum(of_output * output, -1) * steps.reciprocal(total)
        given = {
            GREATEST: kept.outputs[GREATEST],
            TOTAL: total,
            steps.OUTPUT_WEIGHT: of_output,
            steps.TOTAL_WEIGHT: of_total + cotangents[TOTAL] if TOTAL in cotangents else of_total,
            traced.step.cotangent_slot(PAIRING): tf.ones([], total.dtype),
        }
        sweep = Sweep(traced.step, None, (Sum(PAIRING),), frozenset(), self.blocks, None)
        with tf_settings.without_op_callbacks():
            op = SweepOp((traced,), self.options, self.choices, sweep, None, history=self.history)
            pulled = op.gradient_op(frozenset([PAIRING]), wanted)
        # A row of the query, the key or the value has a term only for each block that it is in.
        accumulators = tuple(
            replace(each, is_short=True) if isinstance(each, Scatter) and each.source != steps.BIAS else each
            for each in pulled.sweep.accumulators
        )
        pulled.sweep = replace(pulled.sweep, accumulators=accumulators)
        return gradients_from(accumulators, pulled(inputs | given).outputs)
