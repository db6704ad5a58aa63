"""A compiled block's backward pass as two kernels, so that two cores can each work on one block.

The first runs the steps again, and fills the block's room with their states. The second differentiates them.
"""

from dataclasses import dataclass, fields, replace
from typing import Any

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.tensors import Count, Values, among
from loopgrad._emitting.emitter import Emitter
from loopgrad._engines.accumulators.basic import Sum
from loopgrad._engines.recurrence.engines import BackwardPass
from loopgrad._engines.recurrence.executor import Adjoint, BackwardGraphExecutor, State
from loopgrad._ir.step import Step
from loopgrad._runtime.plan import Operands, Results
from loopgrad._schedules.executor import Checkpoints
from loopgrad._transforms import inlining, weights

# So many steps share one product for the gradient of a weight.
_GROUPED_STEPS = 8


def halves(block: BackwardPass) -> tuple[BackwardPass, BackwardPass]:
    """Make the engines that fill the room and that read it."""
    filling = replace(_as(_Filling, block), seeds=frozenset(), accumulators=(), initial=frozenset())
    return filling, _as(_Reading, block)


def _as(kind: type[BackwardPass], engine: BackwardPass) -> BackwardPass:
    return kind(**{field.name: getattr(engine, field.name) for field in fields(engine)})


class _FillingExecutor(BackwardGraphExecutor):
    def count_down(self, count: Count, body: Any, adjoint: Adjoint, *rest: Any, **options: Any) -> Any:
        return adjoint, *rest


class _ReadingExecutor(BackwardGraphExecutor):
    """It sets the pace, so it transposes each weight once, and makes its gradient for several steps at once.

    XLA would also wake other threads for a small product with a transposed factor, and then wait for them.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        sums = [each.slot for each in self.accumulation.accumulators if type(each) is Sum]
        fixed = self.inputs.keys() - {*self.recurrence.carries, *self.recurrence.slices}
        fixed -= {self.recurrence.step.cotangent_slot(slot) for slot in self.recurrence.carries}
        pulled = replace(self.pulled, program=inlining.flattened(self.pulled.program))
        self.pulled = weights.with_transposes(weights.with_factors(pulled, sums), fixed)
        self._factors = {s: pair for s in sums if (pair := weights.factor_slots(s))[0] in self.pulled.outputs}
        wanted = (slot for slot in sorted(fixed) if weights.transposed_slot(slot) in self.pulled.specs)
        self._transposes = {weights.transposed_slot(slot): tf.transpose(self.inputs[slot]) for slot in wanted}

    def advance_saving(self, saved: Checkpoints, state: State, count: Count) -> Checkpoints:
        return saved

    def _arguments(self, step: Step, state: State) -> Values:
        return super()._arguments(step, state) | self._transposes

    def count_down(self, count: Count, body: Any, adjoint: Adjoint, *rest: Any, **options: Any) -> Any:
        steps, specs = super().count_down, among(self.pulled.output_specs, sum(self._factors.values(), ()))

        def group(number: tf.Tensor, adjoint: Adjoint) -> tuple[Adjoint]:
            first = number * _GROUPED_STEPS
            # The rows that a short group leaves unwritten are zeros.
            lists = {
                slot: tensor_lists.reserve(_GROUPED_STEPS, x.dtype, x.shape) for slot, x in specs.items()
            }
            own, adjoint = tf.minimum(count - first, _GROUPED_STEPS), adjoint._replace(workspace=lists)
            (adjoint,) = steps(own, lambda i, adjoint: body(first + i, adjoint), adjoint, most=_GROUPED_STEPS)
            rows = {slot: _rows(adjoint.workspace[slot], spec) for slot, spec in specs.items()}
            terms = {s: tf.matmul(rows[a], rows[b], transpose_a=True) for s, (a, b) in self._factors.items()}
            totals = self.accumulation.add(adjoint.totals, terms, first)
            return (adjoint._replace(totals=totals, workspace={}),)

        if not specs:
            return steps(count, body, adjoint, **options)
        return steps((count - 1) // _GROUPED_STEPS + 1, group, adjoint, has_loop=True, **options)

    def reverse_step(self, adjoint: Adjoint, state: State) -> Adjoint:
        adjoint, outputs = self.reverse_step_and_outputs(adjoint, state)
        row, lists = state.position % _GROUPED_STEPS, adjoint.workspace
        return adjoint._replace(workspace={s: tensor_lists.put(lists[s], row, outputs[s]) for s in lists})


def _rows(items: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    stacked = tensor_lists.stack(items, spec.dtype, spec.shape)
    return tf.reshape(stacked, [-1, tf.shape(stacked)[-1]])


@dataclass(frozen=True)
class _Filling(BackwardPass):
    """It takes no cotangent, and so need not wait for the later blocks."""

    executor_type = _FillingExecutor

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.recurrence.plain,)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        return (
            super().emit(operands, emitter) if emitter.xla else Results({}, checkpoints=operands.checkpoints)
        )


@dataclass(frozen=True)
class _Reading(BackwardPass):
    """As a graph it does the work of both, since the states may then differ in shape."""

    executor_type = _ReadingExecutor

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        return BackwardPass.emit(self if emitter.xla else _as(BackwardPass, self), operands, emitter)
