"""A sweep as a differentiable op.

Its backward function is another sweep, of the step's vector-Jacobian product, so every order of derivative
comes from the same code. Steps run first to last in all of them, which replays written variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Values, epsilon
from loopgrad._base.tf_private import tf_settings, tf_tapes
from loopgrad._engines.accumulators.gradients import for_gradients, gradients_from, worth_patching
from loopgrad._engines.blocks import block
from loopgrad._engines.loop import Built, Loop, Summary
from loopgrad._engines.sweep import blocks
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._ir.step import LENGTH, REPLICA, rows_slot
from loopgrad._runtime.bind import Backward, bind
from loopgrad._runtime.kernel import checked
from loopgrad._runtime.plan import Operands, Plan, Results
from loopgrad._tracing.derivatives import Part, pull_back
from loopgrad._tracing.trace import TracedStep
from loopgrad._xla.passes import Mode


@dataclass(eq=False)
class SweepOp(Loop):
    sweep: Sweep
    strategy: tf.distribute.Strategy | None

    @property
    def engine(self) -> Sweep:
        return self.sweep

    def first_plan(self, inputs: Values) -> Plan:
        rows = self.choices.block
        return self.plan(*block(self.sweep, rows, inputs)) if rows else super().first_plan(inputs)

    @property
    def can_decline(self) -> bool:
        return not self.strategy

    def stream_keys(self, inputs: Values) -> Values:
        sweep = self.sweep
        steps = inputs[LENGTH] if sweep.length is None else sweep.length
        return {} if sweep.chunk else self.traced[0].stream_keys(steps)

    def __call__(self, inputs: Values) -> Results:
        return self.bind(inputs, self.compute(inputs), self.backward)

    def summary(self, history: Sequence[Built]) -> Summary:
        sweep, steps = self.sweep, self.sweep.most_steps
        backward = (built.engine for built in history if built.engine.is_backward)
        plan = "one slice a step" if sweep.chunk is None else f"chunks of {sweep.chunk:,}"
        plan += f", in compiled blocks of {self.choices.block:,} slices" if self.choices.block else ""
        if any(a.slot == sweep.accumulators[0].slot for engine in backward for a in engine.gatherers):
            return Summary(f"{plan}, gradient accumulated in the forward pass", steps, 0)
        return Summary(f"{plan}, each recomputed for the gradient", steps, steps)

    def bind(self, inputs: Values, results: Results, backward: Backward) -> Results:
        accumulators = self.sweep.accumulators
        slots, kept = [a.slot for a in accumulators], [name for a in accumulators for name in a.needed]
        kept += self.sweep.kept
        backward = self.with_zeros(backward)
        return bind(inputs, results, slots, backward, kept=kept, gradient=self.sweep.whole.gradient)

    def backward(self, inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
        pulled = self.gradient_op(frozenset(cotangents), wanted)
        if not pulled.sweep.accumulators:
            return {}
        results = pulled(pulled.complete(self.pulled_inputs(inputs, kept, cotangents)))
        return gradients_from(pulled.sweep.accumulators, results.outputs)

    def pulled_inputs(self, inputs: Values, kept: Results, cotangents: Values) -> Values:
        given = {self.sweep.whole.cotangent_slot(slot): cotangent for slot, cotangent in cotangents.items()}
        audits = (audit for each in self.sweep.accumulators for audit in each.audits if audit.factor)
        factors = {audit.factor: tf.ones_like(kept.outputs[audit.expected]) for audit in audits}
        return inputs | kept.outputs | kept.logs | given | factors

    def gradient_op(
        self, seeded: frozenset[str], wanted: frozenset[str], with_forward: bool = False
    ) -> "SweepOp":
        """The sweep that gives the gradients of `wanted`, from the cotangents of the `seeded` outputs."""
        sweep = self.sweep
        seeds = [accumulator for accumulator in sweep.accumulators if accumulator.slot in seeded]
        audits = (*sweep.audits, *(audit for seed in seeds for audit in seed.audits))

        def derive(**options: Any) -> list[tuple[TracedStep, tuple[Part, ...]]]:
            options |= {"with_forward": with_forward, "kept": [audit.slot for audit in audits]}
            own = ([seed for seed in seeds if seed.slot in traced.step.outputs] for traced in self.traced)
            return [pull_back(traced, given, wanted, **options) for traced, given in zip(self.traced, own)]

        whole = wanted - sweep.sliced
        derived = derive(patched=worth_patching(sweep.whole, whole, self.choices.least_patched), sparse=whole)
        if derived[0][1] != derived[-1][1]:
            # The body treats the short chunk differently. Whole gradients are the form that both have.
            sources = [{part.source for part in parts} for _, parts in derived]
            sparse = [slot for slot in wanted if all(rows_slot(slot) in each for each in sources)]
            derived = derive(zeros=wanted & (sources[0] | sources[-1]), sparse=sparse)
        gradients = for_gradients(tuple(dict.fromkeys(derived[0][1] + derived[-1][1])), sweep.sliced)
        traced = tuple(step for step, _ in derived)
        pulled = replace(
            sweep,
            whole=traced[0].step,
            short=sweep.short and traced[-1].step,
            accumulators=sweep.accumulators + gradients if with_forward else gradients,
            sliced=sweep.sliced | {sweep.whole.cotangent_slot(seed.slot) for seed in seeds if seed.stacks},
            audits=audits,
            has_forward=with_forward,
        )
        return SweepOp(traced, self.options, self.choices, pulled, self.strategy, history=self.history)

    def unchecked(self, inputs: Values) -> Results:
        """Compute the results on this device, before the checks and the audits are acted on."""
        if self.choices.block:
            return blocks.run(self, self.sweep, self.choices.block, inputs)
        return self.kernel(self.sweep, Operands(inputs)).unchecked(Operands(inputs))

    def compute(self, inputs: Values) -> Results:
        """The results, with no gradient."""
        with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
            strategy = self.strategy
            results = self._shared(inputs, strategy) if strategy else checked(self.unchecked(inputs))
            results = results if strategy else self._corrected(inputs, results)
            can_raise = self.history[-1].kernel.mode != Mode.XLA
            for audit in self.sweep.audits:
                results = results._replace(outputs=audit.settled(inputs, results.outputs, can_raise))
        return results

    def _corrected(self, inputs: Values, results: Results) -> Results:
        """Run the same kernel again if its recomputed values have rounded otherwise than the stored ones."""
        if not (audits := [audit for audit in self.sweep.audits if audit.factor]):
            return results
        outputs = results.outputs

        def again() -> Values:
            factors = {audit.factor: audit.correction(inputs, outputs) for audit in audits}
            return checked(self.unchecked(inputs | factors)).outputs

        misses = [audit.misses(inputs, outputs, 256 * epsilon(outputs[audit.slot].dtype)) for audit in audits]
        return results._replace(outputs=tf.cond(tf.reduce_any(misses), again, lambda: outputs))

    def _shared(self, inputs: Values, strategy: tf.distribute.Strategy) -> Results:
        sweep = replace(self.sweep, replicas=strategy.num_replicas_in_sync)

        def share() -> Values:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            operands = Operands(inputs | {REPLICA: tf.cast(replica, tf.int32)})
            return self.kernel(sweep, operands)(operands).outputs

        shares = strategy.run(tf.autograph.experimental.do_not_convert(share))
        combined = [a.across_replicas(shares, strategy) for a in (*sweep.accumulators, *sweep.audits)]
        return Results({name: tensor for part in combined for name, tensor in part.items()})
