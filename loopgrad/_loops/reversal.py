"""The backward pass of a recurrence, and its own derivatives."""

import dataclasses
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._errors import UnsupportedError
from loopgrad._loops.arrays import written_into
from loopgrad._loops.collectors import Collector, Extent
from loopgrad._loops.gradients import for_gradients, gradients_from
from loopgrad._loops.machine import GO, NOTE, BackwardMachine
from loopgrad._loops.memory import SAVED
from loopgrad._loops.tally import LENGTH, Tally, result_shapes
from loopgrad._ops import kernel as kernels
from loopgrad._ops.bind import bind, may_be_differentiated
from loopgrad._planning import choice
from loopgrad._planning.binomial import Binomial
from loopgrad._tensors import Count, Values, after, check
from loopgrad._tracing import linearity
from loopgrad._tracing.derivatives import (
    Given,
    cotangent_slot,
    gradient_slot,
    pull_back,
    push_forward,
    tangent_slot,
)
from loopgrad._tracing.replay import VALID
from loopgrad._tracing.step import Mode, Step, logs_of

if TYPE_CHECKING:
    from loopgrad._loops.recurrence import Recurrence


@dataclasses.dataclass(frozen=True)
class Reversal:
    """A recurrence's backward function, as a differentiable op."""

    loop: "Recurrence"
    pulled: Step
    # The outputs of the step whose cotangents `pulled` takes.
    seeds: frozenset[str]
    collectors: tuple[Collector, ...]
    # The carries whose initial values get a gradient.
    initial: frozenset[str]

    @classmethod
    def of(cls, loop: "Recurrence", seeded: frozenset[str], wanted: frozenset[str]) -> "Reversal":
        """The backward pass from the `seeded` outputs. Only carries between them and `wanted` take part."""
        varying = loop.varying(wanted)
        seeds = seeded & (varying | loop.step.reached(varying))
        patched = wanted - loop.sliced - set(loop.carries)
        while True:
            pulled, parts = pull_back(loop.step, [Given(s) for s in sorted(seeds)], varying, patched=patched)
            connected = frozenset(part.source for part in parts if part.source in loop.carries)
            if connected <= seeds:
                break
            seeds |= connected
        lists = {pulled.program.labels.index(slot) for slot in loop.unstored}
        if lists and pulled.trace.has_custom_gradient and written_into(pulled.program, lists) is None:
            raise UnsupportedError(
                "A custom gradient reads a TensorArray that the body only writes, and that is therefore not "
                "stored. Read the element in the body, and have the gradient close over that."
            )
        gradients = for_gradients(tuple(p for p in parts if p.source not in loop.carries), loop.sliced)
        # A carry that the step overwrites has a gradient only if there may be no step at all.
        initial = wanted & (connected if loop.length and not loop.stops else seeds.intersection(loop.carries))
        return cls(loop, pulled, seeds, gradients, initial)

    def __call__(self, inputs: Values, kept: Values, cotangents: Values) -> Values:
        if not self.collectors and not self.initial:
            return {}
        loop, step = self.loop, self.loop.step
        inputs = self.inputs(inputs, kept, cotangents)
        if loop.length is None or loop.stops:
            inputs[LENGTH] = self._affordable(inputs[LENGTH])
        # The checkpoints are no inputs of the op: its derivatives come from the loop's own inputs.
        everything = inputs | {
            slot: tensor for slot, tensor in kept.items() if slot.startswith((SAVED, NOTE))
        }
        donated = self._donated(kept)
        kernel = self.kernel(everything, bool(donated))
        outputs = kernel.in_place(everything, donated) if donated and kernel.compiled else kernel(everything)
        outputs = {
            gradient_slot(step, slot): gradient for slot, gradient in outputs.items() if slot in inputs
        }
        bound = bind(inputs, outputs, outputs, self.backward, gradient=step.gradient)
        return {slot: bound[name] for slot in inputs if (name := gradient_slot(step, slot)) in bound}

    def inputs(self, inputs: Values, kept: Values, cotangents: Values) -> Values:
        given = {
            cotangent_slot(self.loop.step, slot): cotangents[slot]
            if slot in cotangents
            else tf.zeros_like(kept[slot])
            for slot in self.seeds
        }
        length = {LENGTH: kept[LENGTH]} if LENGTH in kept else {}
        return self.pulled.complete(inputs | given | logs_of(kept) | length)

    def _donated(self, kept: Values) -> tuple[str, ...]:
        """The checkpoints that a compiled kernel may overwrite, to spare it a copy of them."""
        saved = tuple(slot for slot in kept if slot.startswith(SAVED))
        graph = tf.compat.v1.get_default_graph()
        # It takes a variable, which a function that may be vectorized or replayed cannot hold.
        local = self.loop.in_place and all(kept[slot].graph is graph for slot in saved)
        return (
            saved
            if local and isinstance(self.loop.schedule, Binomial) and not _tensorflow.is_vectorizing()
            else ()
        )

    def _affordable(self, length: tf.Tensor) -> tf.Tensor:
        most = choice.most_steps(self.loop.schedule)
        if most is None:
            return length
        message = (
            f"With so few checkpoints, more than {most} steps would take ruinously long. Raise checkpoints:"
        )
        return after([check(length <= most, message, length)], length)

    def kernel(self, inputs: Values, in_place: bool) -> kernels.Kernel:
        extra = {slot for slot in inputs if slot.startswith((SAVED, NOTE))} | self.loop.unstored
        extra |= {cotangent_slot(self.loop.step, slot) for slot in self.seeds}
        extra |= {collector.like or "" for collector in self.collectors}
        key = ("backward", self.seeds, self.initial)
        return self.loop.run_kernel(
            key, self._emit, inputs, [self.pulled, self.loop.plain], extra, self.collectors, in_place
        )

    def _emit(self, inputs: Values, mode: Mode) -> Values:
        loop, step = self.loop, self.loop.step
        length: Count = inputs[LENGTH] if loop.stops or loop.length is None else loop.length
        carried = {cotangent_slot(step, slot): slot for slot in loop.carries if slot in self.seeds}
        stacked = {cotangent_slot(step, slot) for slot in loop.stacked}
        invariants = {slot: spec.shape for slot, spec in loop.checkpoint_specs().items()}
        invariants |= {name: step.specs[slot].shape for name, slot in carried.items()}
        shapes = result_shapes(self.pulled, self.collectors, inputs, loop.sliced, None, {}, mode)
        tally = Tally(
            self.collectors, self.pulled, shapes, inputs, Extent(length, length, xla=mode.xla), invariants
        )
        with_cotangents = dataclasses.replace(loop, sliced=loop.sliced | stacked)
        machine = BackwardMachine(with_cotangents, self.pulled, inputs, length, tally, mode)
        notes = {slot.removeprefix(NOTE): note for slot, note in inputs.items() if slot.startswith(NOTE)}
        verdict = {VALID: tf.constant(True)} if mode.compiled and self.pulled.has_own_checks else {}
        adjoint = (tally.start, {name: inputs[name] for name in carried} | verdict)
        (totals, cotangents), store = loop.schedule.backward(machine, adjoint, machine.saved(), notes, length)
        gradients = gradients_from(self.collectors, tally.finish(totals))
        gradients |= {slot: cotangents[slot] for slot in verdict}
        if mode.compiled and isinstance(loop.schedule, Binomial):
            # XLA cannot write to an argument. As a result, the store can at least take an argument's place.
            gradients |= machine.stacked(store)
        return gradients | {slot: cotangents[name] for name, slot in carried.items() if slot in self.initial}

    def backward(self, inputs: Values, _: Values, weights: Values, wanted: frozenset[str]) -> Values:
        """With J the loop's Jacobian, this op is J'c, and <w, J'c> = <Jw, c>.

        Jw comes from the loop that carries tangents too. So the gradient for c is that loop's result, and
        the gradient for anything else is that loop's own backward pass from c.
        """
        loop, step = self.loop, self.loop.step
        if not linearity.is_linear(step, self.pulled):
            raise UnsupportedError(
                "The body has a custom gradient that may not be linear in its cotangent, as gradient "
                "clipping is not, or that puts tf.stop_gradient on it. So loopgrad cannot differentiate this "
                "loop's gradient. Do that outside the loop."
            )
        moved = {slot: weights[name] for slot in inputs if (name := gradient_slot(step, slot)) in weights}
        varying = loop.varying(frozenset(moved))
        carries = [slot for slot in loop.carries if slot in varying and slot in self.seeds]
        pushed, results = push_forward(
            step, self.seeds, varying.difference(loop.carries).union(carries), carries
        )
        stacked = [slot for slot in loop.stacked if slot in results]

        def tangents(slots: Any) -> tuple[str, ...]:
            return tuple(tangent_slot(step, slot) for slot in slots)

        tangent_loop = dataclasses.replace(
            loop,
            step=pushed.quiet([*loop.carries, *tangents(carries + stacked)]),
            carries=loop.carries + tangents(carries),
            stacked=tangents(stacked),
            sliced=loop.sliced.union(tangents(loop.sliced)),
            length=None if loop.stops else loop.length,
        )
        given = {cotangent_slot(step, slot): slot for slot in self.seeds}
        starts = {slot: tf.zeros_like(inputs[slot]) for slot in carries if slot not in moved} | moved
        primal = {slot: tensor for slot, tensor in inputs.items() if slot not in given and slot != GO}
        both = pushed.complete(primal | dict(zip(tangents(starts), starts.values())))
        wanted_primal = wanted.intersection(primal)
        checkpointed = bool(wanted_primal) or may_be_differentiated(both)
        outputs = tangent_loop.bind(both, tangent_loop.kernel(both, checkpointed)(both))
        pairs = {name: tangent_slot(step, slot) for name, slot in given.items() if slot in carries + stacked}
        gradients = {name: outputs[tangent] for name, tangent in pairs.items()}
        if wanted_primal and pairs:
            cotangents = {tangent: inputs[name] for name, tangent in pairs.items()}
            gradients |= tangent_loop.backward(both, outputs, cotangents, wanted_primal)
        return gradients
