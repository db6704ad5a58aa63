"""A recurrence as a differentiable op, and its backward pass as another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import cast

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import Values, after, among, are_known, check, is_inexact, or_zeros
from loopgrad._base.tf_private import tf_settings, tf_tapes
from loopgrad._engines.accumulators.basic import RunningSum
from loopgrad._engines.accumulators.gradients import for_gradients, worth_patching
from loopgrad._engines.blocks import block
from loopgrad._engines.loop import Built, Loop, Summary
from loopgrad._engines.recurrence import blocks, on_demand
from loopgrad._engines.recurrence.engines import BackwardPass, ForwardPass
from loopgrad._engines.recurrence.inversion import InvertingPass, TrailingForwardPass
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._ir import linearity
from loopgrad._ir.reads import written_into
from loopgrad._ir.step import CONDITION, LENGTH, ORIGIN, USE_XLA, Step, rows_slot
from loopgrad._runtime.bind import bind, may_be_differentiated
from loopgrad._runtime.offloading.conditions import refuse_where_impossible
from loopgrad._runtime.plan import Operands, Plan, Results
from loopgrad._schedules.schedule import MOST_STEPS, Schedule, most_affordable_steps
from loopgrad._tracing.absence import Presence
from loopgrad._tracing.derivatives import Given, pull_back, push_forward
from loopgrad._xla.passes import Mode


@dataclass(eq=False)
class RecurrenceOp(Loop):
    recurrence: Recurrence

    @property
    def schedule(self) -> Schedule:
        return cast(Schedule, self.choices.schedule)

    @property
    def engine(self) -> ForwardPass:
        kind = TrailingForwardPass if self.recurrence.inverse else ForwardPass
        return kind(self.recurrence, self.schedule)

    def first_plan(self, inputs: Values) -> Plan:
        if self.schedule.in_blocks:
            return self.plan(*block(self.engine, self.schedule.period, inputs))
        return super().first_plan(inputs)

    @property
    def can_decline(self) -> bool:
        # A graph and a compiled kernel hold checkpoints in different ways. A block holds none.
        return self.schedule.in_blocks or bool(self.recurrence.inverse)

    def stream_keys(self, inputs: Values) -> Values:
        recurrence = self.recurrence
        steps = inputs[LENGTH] if recurrence.length is None else recurrence.length
        return {} if recurrence.stops else self.traced[0].stream_keys(steps, recurrence.reverse)

    def summary(self, history: Sequence[Built]) -> Summary:
        length, stops = self.recurrence.length, self.recurrence.stops
        bound = f", at most {length:,} steps" if stops and length not in (None, MOST_STEPS) else ""
        steps = None if stops else length
        runs = steps and self.schedule.body_runs(steps)
        return Summary(f"{self.schedule}{bound}", steps, runs, self.offloaded_bytes)

    @property
    def offloaded_bytes(self) -> int | None:
        recurrence = self.recurrence
        if not self.schedule.offload:
            return 0
        is_known = are_known(recurrence.checkpoint_specs.values())
        if recurrence.length is None or recurrence.stops or not is_known:
            return None
        return -(-recurrence.length // self.schedule.period) * recurrence.carry_bytes

    def __call__(self, inputs: Values, is_differentiated: bool = False) -> Results:
        is_differentiated = is_differentiated or may_be_differentiated(inputs)
        recurrence, operands = self.recurrence, Operands(inputs)
        if recurrence.step.kept and not is_differentiated:
            recurrence = replace(recurrence, step=recurrence.step.without_keeping())
        if self.schedule.offload:
            refuse_where_impossible(self.schedule.offload)
        engine = replace(self.engine, recurrence=recurrence, checkpointed=is_differentiated)
        backward = self.with_zeros(self.backward, recurrence.carries)
        if self.schedule.in_blocks:
            results = blocks.run_forward(self, engine, inputs)
        else:
            results, backward = on_demand.run_forward(self.kernel(engine, operands), inputs, backward)
        slots = recurrence.carries + recurrence.stacked + recurrence.summed
        kept = [*recurrence.carries, *recurrence.step.kept, *[LENGTH] * recurrence.stops]
        return bind(inputs, results, slots, backward, kept=kept, gradient=recurrence.step.gradient)

    def backward(self, inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
        if self.schedule.offload and tf_settings.is_vectorizing():
            tf_tapes.collect_after_jacobian()
        if self.recurrence.length == 0:
            return {slot: cotangents[slot] for slot in self.recurrence.carries if slot in cotangents}
        return _Reversal(self, frozenset(cotangents), wanted)(inputs, kept, cotangents)

    def varying(self, slots: frozenset[str]) -> frozenset[str]:
        return self.traced[0].varying(slots, self.recurrence.carries)


def _all_vectorized(cotangents: Values) -> Values:
    """Make each cotangent depend on all, by adding an empty sum.

    `tape.jacobian` crashes on a loop variable that it vectorizes, if its next value is one that it does not.
    """
    dense = {slot: tensor for slot, tensor in cotangents.items() if is_inexact(tensor.dtype)}
    sums = (tf.reduce_sum(tf.reshape(tensor, [-1])[:0]) for tensor in dense.values())
    zero = sum(tf.cast(tf.math.real(each), tf.float32) for each in sums)
    return cotangents | {slot: t + tf.cast(zero, t.dtype) for slot, t in dense.items() if len(dense) > 1}


class _Reversal:
    """The backward pass from the `seeded` outputs. Only carries between them and `wanted` take part."""

    def __init__(self, op: RecurrenceOp, seeded: frozenset[str], wanted: frozenset[str]) -> None:
        traced, recurrence, varying = op.traced[0], op.recurrence, op.varying(wanted)
        carries = frozenset(recurrence.carries)
        seeds = seeded & (varying | traced.reached(varying))
        whole = varying - recurrence.sliced - carries
        patched = worth_patching(recurrence.step, wanted & whole, op.choices.least_patched)

        def sources(slots: Iterable[str]) -> frozenset[str]:
            return frozenset[str]().union(*(traced.sources[slot] for slot in slots))

        def earlier(present: frozenset[str]) -> frozenset[str]:
            return seeds & (seeded - carries | sources(present) & carries)

        while True:
            presence = Presence.of(seeded & seeds, earlier)
            given = [Given(slot) for slot in sorted(seeds)]
            pulled, parts = pull_back(
                traced, given, varying, patched=patched, sparse=whole, presence=presence
            )
            if (connected := carries.intersection(part.source for part in parts)) <= seeds:
                break
            seeds |= connected
        lists = {pulled.step.program.labels.index(slot) for slot in recurrence.unstored}
        is_read = lists and pulled.step.from_custom_gradient and recurrence.step.order == 0
        if is_read and written_into(pulled.step.program, lists) is None:
            raise UnsupportedError(
                "A custom gradient reads a TensorArray that the body only writes, and that is therefore not "
                "stored. Read the element in the body, and have the gradient close over that."
            )
        # A carry that the step overwrites has a gradient only if there may be no step at all.
        initial = wanted & (connected if recurrence.length and not recurrence.stops else seeds & carries)
        if recurrence.length and not recurrence.stops:
            # In so few steps, an input may never reach the result.
            initial &= sources(presence.at(recurrence.length - 1))
            reached = sources(slot for step in presence.steps[: recurrence.length] for slot in step)
            parts = tuple(part for part in parts if part.source in {*reached, *map(rows_slot, reached)})
        gradients = for_gradients(tuple(p for p in parts if p.source not in carries), recurrence.sliced)
        # The gradient of a loop with tangents may read kept values that its step has no use for.
        recalled = pulled.step.recalled.keys() - recurrence.slices
        runs_ahead = recurrence.runs_ahead and not pulled.step.minds_order
        recurrence = replace(recurrence, sliced=recurrence.sliced | recalled, runs_ahead=runs_ahead)
        self.op, self.pulled, self.step, self.seeded = op, pulled, recurrence.step, seeded
        kind = InvertingPass if recurrence.inverse else BackwardPass
        self.engine = kind(recurrence, op.schedule, pulled.step, seeds, gradients, initial)

    def __call__(self, inputs: Values, kept: Results, cotangents: Values) -> Values:
        engine, step = self.engine, self.step
        if not engine.accumulators and not engine.initial:
            return {}
        given = {step.cotangent_slot(slot): or_zeros(cotangents, slot, kept.outputs) for slot in engine.seeds}
        given = _all_vectorized(given) if tf_settings.is_vectorizing() else given
        inputs = self.pulled.complete(inputs | given | kept.logs | among(kept.outputs, step.kept))
        if engine.recurrence.stops or engine.recurrence.length is None:
            inputs[LENGTH] = self._affordable((kept.outputs if engine.recurrence.stops else inputs)[LENGTH])
        inputs |= self._origin(self.pulled.step, step.cotangent_slot(ORIGIN), inputs, is_backward=True)
        found = engine.checked(self._computed(engine.operands(inputs, kept)))
        outputs = {step.gradient_slot(slot): gradient for slot, gradient in found.items()}
        bound = bind(inputs, Results(outputs), outputs, self.backward, gradient=step.gradient).outputs
        return {slot: bound[step.gradient_slot(slot)] for slot in found}

    def _origin(self, step: Step, slot: str, inputs: Values, is_backward: bool) -> Values:
        """Give the index of the step at which a pass starts, if `step` takes it as `slot`."""
        if slot not in step.specs:
            return {}
        recurrence = self.op.recurrence
        length = inputs[LENGTH] if recurrence.stops or recurrence.length is None else recurrence.length
        return {slot: tf.convert_to_tensor(length - 1 if is_backward != recurrence.reverse else 0)}

    def _computed(self, operands: Operands) -> Results:
        op, schedule = self.op, self.op.schedule
        in_place = schedule.overwrites and self._may_overwrite(operands.checkpoints)
        is_copied = schedule.overwrites and not in_place
        copied = (schedule.snapshots or 0) * op.recurrence.carry_bytes * is_copied
        if schedule.in_blocks:
            return blocks.run_backward(op, self.engine, operands, in_place, copied)
        # The copy that a compiled kernel makes is among its results, where it is counted anyway.
        is_compiled = op.plan(self.engine, operands).decision.mode == Mode.COMPILED
        return op.kernel(self.engine, operands, in_place, 0 if is_compiled else copied)(operands, in_place)

    def _may_overwrite(self, checkpoints: Values) -> bool:
        """Whether nothing else is known to need them, so that the kernel can be spared a copy."""
        if not (checkpoints and self.op.choices.in_place) or self.pulled.step.has_assertions:
            return False
        graph = tf.compat.v1.get_default_graph()
        is_here = (tf.is_symbolic_tensor(t) and t.graph is graph for t in checkpoints.values())
        return (tf.executing_eagerly() or all(is_here)) and not tf_settings.is_vectorizing()

    def _affordable(self, length: tf.Tensor) -> tf.Tensor:
        most = most_affordable_steps(self.op.schedule)
        if most is None:
            return length
        message = f"With so few checkpoints, over {most} steps would take ruinously long. Raise checkpoints:"
        return after([check(length <= most, message, length)], length)

    def backward(self, inputs: Values, _: Results, weights: Values, wanted: frozenset[str]) -> Values:
        """With J the loop's Jacobian, this op is J'c, and <w, J'c> = <Jw, c>.

        Jw comes from the loop that carries tangents too. So the gradient for c is that loop's result, and
        the gradient for anything else is that loop's own backward pass from c.
        """
        step, seeds = self.step, self.engine.seeds
        if not linearity.is_linear(step, self.pulled.step):
            raise UnsupportedError(
                "The body has a custom gradient that may not be linear in its cotangent, as gradient "
                "clipping is not, or that puts tf.stop_gradient on it. So loopgrad cannot differentiate this "
                "loop's gradient. Do that outside the loop."
            )
        moved = {slot: weights[name] for slot in inputs if (name := step.gradient_slot(slot)) in weights}
        tangent_op, carries, gathered = self._with_tangents(frozenset(moved))
        given = {step.cotangent_slot(slot): slot for slot in seeds}
        starts = {slot: tf.zeros_like(inputs[slot]) for slot in carries if slot not in moved} | moved
        primal = {slot: tensor for slot, tensor in inputs.items() if slot not in given and slot != CONDITION}
        if self.op.recurrence.inverse:
            primal.pop(USE_XLA, None)  # That answer was for other kernels.
        both = tangent_op.complete(primal | {step.tangent_slot(slot): t for slot, t in starts.items()})
        both |= self._origin(tangent_op.recurrence.step, step.tangent_slot(ORIGIN), inputs, False)
        wanted_primal = wanted.intersection(primal)
        results = tangent_op(both, is_differentiated=bool(wanted_primal))
        seeded = self.seeded.intersection(carries + gathered)
        pairs = {name: step.tangent_slot(slot) for name, slot in given.items() if slot in seeded}
        gradients = {name: results.outputs[tangent] for name, tangent in pairs.items()}
        if wanted_primal and pairs:
            cotangents = {tangent: inputs[name] for name, tangent in pairs.items()}
            gradients |= tangent_op.backward(both, results, cotangents, wanted_primal)
        return gradients

    def _with_tangents(self, moved: frozenset[str]) -> tuple[RecurrenceOp, list[str], list[str]]:
        """The loop that also takes tangents of these inputs, and the carries and outputs that get one."""

        def tangents(slots: Iterable[str]) -> tuple[str, ...]:
            return tuple(self.step.tangent_slot(slot) for slot in slots)

        op, recurrence, seeds = self.op, self.op.recurrence, self.engine.seeds
        varying = op.varying(moved)
        carries = [slot for slot in recurrence.carries if slot in varying and slot in seeds]
        varied = varying.difference(recurrence.carries).union(carries)
        fixed, reaches = varied.difference(carries), op.traced[0].reached
        presence = Presence.of(moved & varied, lambda now: fixed | reaches(now).intersection(carries))
        pushed, reached = push_forward(op.traced[0], seeds, varied, carries, presence)
        stacked = [slot for slot in recurrence.stacked if slot in reached]
        summed = [slot for slot in recurrence.summed if slot in reached]
        pushed = pushed.without_effects([*recurrence.carries, *tangents(carries + stacked + summed)])
        # The tangent of a list that is only written is no more read than the list.
        dense = {self.step.tangent_slot(s): spec for s, spec in recurrence.dense.items() if s in carries}
        recurrence = replace(
            recurrence,
            unstored=recurrence.unstored.union(
                tangents(recurrence.unstored.intersection(recurrence.dense, carries))
            ),
            dense=FrozenDict({**recurrence.dense, **dense}),
            step=pushed.step,
            inverse=None,
            pool=None,
            carries=recurrence.carries + tangents(carries),
            stacked=tangents(stacked),
            sums=tuple(map(RunningSum, tangents(summed))),
            sliced=recurrence.sliced.union(tangents(recurrence.sliced)),
            length=None if recurrence.stops else recurrence.length,
        )
        in_place, schedule = op.choices.in_place and not tf.executing_eagerly(), op.choices.tangent_schedule
        choices = replace(op.choices, schedule=schedule, in_place=in_place)
        op = replace(op, traced=(pushed,), recurrence=recurrence, choices=choices)
        return op, carries, stacked + summed
