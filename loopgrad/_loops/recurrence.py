"""The engine for dependent steps. It stores some carries, and recomputes the rest from them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from loopgrad._errors import UnsupportedError
from loopgrad._loops import collectors as collect
from loopgrad._loops.collectors import Collector, Extent, Stack
from loopgrad._loops.machine import GO, POSITION, TOTALS, BackwardMachine, ForwardMachine
from loopgrad._loops.memory import SAVED, Entry
from loopgrad._loops.options import Options
from loopgrad._loops.tally import LENGTH, Tally, result_shapes
from loopgrad._ops import kernel as kernels
from loopgrad._ops.bind import bind, may_be_differentiated
from loopgrad._planning import choice
from loopgrad._planning.machine import Schedule
from loopgrad._planning.segments import TwoLevel
from loopgrad._tensors import Count, Values, after, check
from loopgrad._tracing import costs, linearity, replay
from loopgrad._tracing.derivatives import (
    Given,
    cotangent_slot,
    gradient_slot,
    pull_back,
    push_forward,
    reached,
    tangent_slot,
)
from loopgrad._tracing.step import Mode, Step, close_state, logs_of, open_state

_NOTE = "note "


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A step whose outputs named in `carries` are the next step's inputs of the same names."""

    step: Step
    carries: tuple[str, ...]
    stacked: tuple[str, ...]
    sliced: frozenset[str]
    # None where the input LENGTH has it. If the step has the output GO, it is only a bound.
    length: int | None
    schedule: Schedule
    options: Options
    reverse: bool = False
    # Carries that are only written, and so stay out of checkpoints; and of those, the lists that grow.
    unstored: frozenset[str] = frozenset()
    growing: Mapping[str, tf.DType] = dataclasses.field(default_factory=dict)
    # Why "auto" must not compile it, if the caller knows of a reason.
    obstacle: str | None = None

    @property
    def stops(self) -> bool:
        return GO in self.step.output_specs

    def __call__(self, inputs: Values) -> Values:
        inputs = self.step.complete(inputs)
        return self.bind(inputs, self.kernel(inputs, may_be_differentiated(inputs))(inputs))

    def bind(self, inputs: Values, outputs: Values) -> Values:
        kept = [s for s in outputs if s.startswith((SAVED, _NOTE)) or s == LENGTH or s in self.carries]
        return bind(
            inputs,
            outputs,
            self.carries + self.stacked,
            self.backward,
            kept=[*kept, *logs_of(outputs)],
            gradient=self.step.gradient,
        )

    def backward(self, inputs: Values, kept: Values, cotangents: Values, wanted: frozenset[str]) -> Values:
        if self.length == 0:
            return {slot: cotangents[slot] for slot in self.carries if slot in cotangents}
        return self.reversal(frozenset(cotangents), wanted)(inputs, kept, cotangents)

    def varying(self, slots: frozenset[str]) -> frozenset[str]:
        """`slots`, and the carries that come to depend on them."""
        while not (more := reached(self.step, slots).intersection(self.carries)) <= slots:
            slots |= more
        return slots

    def reversal(self, seeded: frozenset[str], wanted: frozenset[str]) -> "Reversal":
        """The backward pass from the `seeded` outputs. Only carries between them and `wanted` take part."""
        varying = self.varying(wanted)
        seeds = seeded & (varying | reached(self.step, varying))
        patched = wanted - self.sliced - set(self.carries)
        while True:
            pulled, parts = pull_back(self.step, [Given(s) for s in sorted(seeds)], varying, patched=patched)
            connected = frozenset(part.source for part in parts if part.source in self.carries)
            if connected <= seeds:
                break
            seeds |= connected
        gradients = collect.for_gradients(
            tuple(p for p in parts if p.source not in self.carries), self.sliced
        )
        # A carry that the step overwrites has a gradient only if there may be no step at all.
        initial = wanted & (connected if self.length and not self.stops else seeds.intersection(self.carries))
        return Reversal(self, pulled, seeds, gradients, initial)

    def run_kernel(
        self, key: Any, emit: Any, inputs: Values, steps: list[Step], extra: set[Any], collectors: Any
    ) -> kernels.Kernel:
        used = {LENGTH, GO, *extra}.union(*(step.inputs for step in steps))
        shape = (self.carries, self.stacked, self.sliced, self.length, self.reverse, self.unstored)
        kernel = kernels.kernel(
            (key, shape, collectors, self.schedule, tuple(self.growing.items())),
            emit,
            {slot: tensor for slot, tensor in inputs.items() if slot in used},
            steps,
            jit_compile=self.options.jit_compile,
            runs=None if self.stops or self.options.memory_limit else self.length,
            obstacle=self.obstacle,
            name=self.options.name,
        )
        # Besides the checkpoints there are the carry being advanced and its cotangent.
        stored = ((self.schedule.stored or 0) + 2) * self.carry_bytes
        if isinstance(self.schedule, TwoLevel) and self.schedule.with_products:
            stored += self.schedule.length * self.product_bytes
        programs = [step.program for step in steps]
        self.options.ledger.append(Entry(kernel, programs, collectors, self.length, len(steps) > 1, stored))
        return kernel

    def kernel(self, inputs: Values, checkpointed: bool = True) -> kernels.Kernel:
        emit = functools.partial(self._forward, checkpointed=checkpointed)
        collectors = tuple(map(Stack, self.stacked))
        return self.run_kernel(("forward", checkpointed), emit, inputs, [self.step], set(self.carries), collectors)

    @property
    def steps(self) -> list[Step]:
        return [self.step]

    @functools.cached_property
    def plain(self) -> Step:
        """The step for recomputing carries."""
        return self.step.quiet(self.checkpoint_specs())

    @property
    def carry_bytes(self) -> int:
        return sum(map(costs.size, self.checkpoint_specs().values()))

    @property
    def product_bytes(self) -> int:
        return sum(costs.size(node.specs[0]) for node in costs.kept_products(self.plain.program))

    def checkpoint_specs(self) -> dict[str, tf.TensorSpec]:
        stored = [slot for slot in self.carries if slot not in self.unstored]
        counters = [*self.growing, *map(replay.cursor_slot, self.step.logs)]
        specs = {slot: self.step.specs[slot] for slot in (*stored, *self.step.writes)}
        return specs | dict.fromkeys(counters, tf.TensorSpec([], tf.int32))

    def _forward(self, inputs: Values, mode: Mode, checkpointed: bool) -> Values:
        length: Count = inputs[LENGTH] if self.length is None else self.length
        state = open_state([self.step], inputs, mode, checked=self.step.order == 0)
        collectors = [Stack(slot) for slot in self.stacked]
        shapes = result_shapes(self.step, collectors, inputs, self.sliced, None, state, mode)
        invariants = {slot: self.step.specs[slot].shape for slot in (*self.carries, *self.step.writes)}
        tally = Tally(collectors, self.step, shapes, inputs, Extent(length, length), invariants)
        machine = ForwardMachine(self, self.step, inputs, length, tally, mode)
        machine.specs = self.checkpoint_specs()

        point = state | {slot: inputs[slot] for slot in (*self.carries, GO) if slot in inputs}
        point |= {POSITION: tf.constant(0), TOTALS: tally.start}
        store: Values = {}
        notes: Values = {}
        if self.length != 0 and checkpointed:
            point, store, notes = self.schedule.forward(machine, point, length)
        elif self.length != 0:
            point = machine.advance(point, length)
        if mode.xla:  # A list cannot leave compiled code.
            store = machine.stacked(store)
        outputs = {slot: point[slot] for slot in self.carries} | tally.finish(point[TOTALS]) | store
        outputs |= close_state({slot: point[slot] for slot in state})
        outputs |= {_NOTE + name: note for name, note in notes.items()}
        return outputs | {LENGTH: point[POSITION]} if self.stops else outputs


@dataclasses.dataclass(frozen=True)
class Reversal:
    """A recurrence's backward function, as a differentiable op."""

    loop: Recurrence
    pulled: Step
    # The outputs of the step whose cotangents `pulled` takes.
    seeds: frozenset[str]
    collectors: tuple[Collector, ...]
    # The carries whose initial values get a gradient.
    initial: frozenset[str]

    def __call__(self, inputs: Values, kept: Values, cotangents: Values) -> Values:
        if not self.collectors and not self.initial:
            return {}
        loop, step = self.loop, self.loop.step
        inputs = self.inputs(inputs, kept, cotangents)
        if loop.length is None or loop.stops:
            inputs[LENGTH] = self._affordable(inputs[LENGTH])
        # The checkpoints are no inputs of the op: its derivatives come from the loop's own inputs.
        everything = inputs | {
            slot: tensor for slot, tensor in kept.items() if slot.startswith((SAVED, _NOTE))
        }
        outputs = self.kernel(everything)(everything)
        outputs = {gradient_slot(step, slot): gradient for slot, gradient in outputs.items()}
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

    def _affordable(self, length: tf.Tensor) -> tf.Tensor:
        most = choice.most_steps(self.loop.schedule)
        if most is None:
            return length
        message = (
            f"With so few checkpoints, more than {most} steps would take ruinously long. Raise checkpoints:"
        )
        return after([check(length <= most, message, length)], length)

    def kernel(self, inputs: Values) -> kernels.Kernel:
        extra = {slot for slot in inputs if slot.startswith((SAVED, _NOTE))} | self.loop.unstored
        extra |= {cotangent_slot(self.loop.step, slot) for slot in self.seeds}
        extra |= {collector.like or "" for collector in self.collectors}
        key = ("backward", self.seeds, self.initial)
        return self.loop.run_kernel(key, self._emit, inputs, [self.pulled, self.loop.plain], extra, self.collectors)

    def _emit(self, inputs: Values, mode: Mode) -> Values:
        loop, step = self.loop, self.loop.step
        length: Count = inputs[LENGTH] if loop.stops or loop.length is None else loop.length
        carried = {cotangent_slot(step, slot): slot for slot in loop.carries if slot in self.seeds}
        stacked = {cotangent_slot(step, slot) for slot in loop.stacked}
        specs = loop.checkpoint_specs()
        invariants = {slot: spec.shape for slot, spec in specs.items()}
        invariants |= {name: step.specs[slot].shape for name, slot in carried.items()}
        shapes = result_shapes(self.pulled, self.collectors, inputs, loop.sliced, None, {}, mode)
        tally = Tally(self.collectors, self.pulled, shapes, inputs, Extent(length, length), invariants)
        with_cotangents = dataclasses.replace(loop, sliced=loop.sliced | stacked)
        machine = BackwardMachine(with_cotangents, loop.plain, inputs, length, tally, mode)
        machine.specs, machine.pulled = specs, self.pulled

        store = {
            slot: tensor
            if tensor.dtype == tf.variant
            else tf.raw_ops.TensorListFromTensor(tensor=tensor, element_shape=-1)
            for slot, tensor in inputs.items()
            if slot.startswith(SAVED)
        }
        notes = {slot.removeprefix(_NOTE): note for slot, note in inputs.items() if slot.startswith(_NOTE)}
        adjoint = (tally.start, {name: inputs[name] for name in carried})
        totals, cotangents = loop.schedule.backward(machine, adjoint, store, notes, length)
        gradients = collect.gradients_from(self.collectors, tally.finish(totals))
        return gradients | {slot: cotangents[name] for name, slot in carried.items() if slot in self.initial}

    def backward(self, inputs: Values, _: Values, weights: Values, wanted: frozenset[str]) -> Values:
        """With J the loop's Jacobian, this op is J'c, and <w, J'c> = <Jw, c>.

        Jw comes from the loop that carries tangents too. So the gradient for c is that loop's result, and
        the gradient for anything else is that loop's own backward pass from c.
        """
        loop, step = self.loop, self.loop.step
        if not linearity.is_linear(step, self.pulled):
            raise UnsupportedError(
                "The body has a custom gradient that may not be linear in its cotangent, as gradient clipping "
                "is not, so loopgrad cannot differentiate this loop's gradient. Clip outside the loop."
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
