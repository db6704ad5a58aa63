"""The engine for dependent steps. It stores some carries, and recomputes the rest from them."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from loopgrad import _thresholds
from loopgrad._loops.collectors import Extent, Stack
from loopgrad._loops.machine import GO, NOTE, POSITION, TOTALS, ForwardMachine
from loopgrad._loops.memory import SAVED, Entry
from loopgrad._loops.options import Options
from loopgrad._loops.reversal import Reversal
from loopgrad._loops.tally import LENGTH, Tally, result_shapes
from loopgrad._ops import kernel as kernels
from loopgrad._ops.bind import bind, may_be_differentiated
from loopgrad._planning.machine import Schedule
from loopgrad._planning.segments import TwoLevel
from loopgrad._tensors import Count, Values
from loopgrad._tracing import costs, replay
from loopgrad._tracing.step import Mode, Step, close_state, logs_of, open_state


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
    # Whether a compiled backward pass should work in the forward pass's checkpoints, and not in a copy.
    in_place: bool = False

    @property
    def stops(self) -> bool:
        return GO in self.step.output_specs

    def __call__(self, inputs: Values) -> Values:
        inputs = self.step.complete(inputs)
        return self.bind(inputs, self.kernel(inputs, may_be_differentiated(inputs))(inputs))

    def bind(self, inputs: Values, outputs: Values) -> Values:
        kept = [s for s in outputs if s.startswith((SAVED, NOTE)) or s == LENGTH or s in self.carries]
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
        return Reversal.of(self, frozenset(cotangents), wanted)(inputs, kept, cotangents)

    def varying(self, slots: frozenset[str]) -> frozenset[str]:
        """`slots`, and the carries that come to depend on them."""
        while not (more := self.step.reached(slots).intersection(self.carries)) <= slots:
            slots |= more
        return slots

    def run_kernel(
        self,
        key: Any,
        emit: Any,
        inputs: Values,
        steps: list[Step],
        extra: set[Any],
        collectors: Any,
        in_place: bool = False,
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
            leader=self.options.leader,
            name=self.options.name,
        )
        # Besides the checkpoints there are the carry being advanced and its cotangent.
        stored = ((self.schedule.stored or 0) + 2) * self.carry_bytes
        if isinstance(self.schedule, TwoLevel):
            unread = sum(costs.size(self.step.specs[slot]) for slot in self.unread(steps[0]))
            stored += self.schedule.length * (self.product_bytes * self.schedule.with_products - unread)
        programs = [step.program for step in steps]
        self.options.ledger.append(
            Entry(kernel, programs, collectors, self.length, len(steps) > 1, stored, in_place)
        )
        return kernel

    def kernel(self, inputs: Values, checkpointed: bool = True) -> kernels.Kernel:
        emit = functools.partial(self._forward, checkpointed=checkpointed)
        collectors = tuple(map(Stack, self.stacked))
        return self.run_kernel(
            ("forward", checkpointed, self.step.order == 0),
            emit,
            inputs,
            [self.step],
            set(self.carries),
            collectors,
        )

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

    def unread(self, pulled: Step) -> set[str]:
        """The stored carries that the step's gradient does not look at, such as those that are only added."""
        specs = self.checkpoint_specs()
        fixed = (
            s
            for s in self.carries
            if s in specs and s not in self.growing and specs[s].shape.is_fully_defined()
        )
        return set(fixed) - pulled.inputs

    @functools.cached_property
    def shifts(self) -> bool:
        """Whether the step keeps each large carry for one more step under another name, as leapfrog does."""
        program, specs = self.step.program, self.step.specs
        sources = {slot: program.origins.get(name) for slot, name in zip(self.step.outputs, program.outputs)}
        least = _thresholds.current().paired_carry_bytes
        large = {slot for slot in self.carries if costs.size(specs[slot]) >= least}
        kept = {program.labels[source] for slot in large if (source := sources[slot]) is not None}
        return bool(kept) and not self.stops and kept == {slot for slot in large if sources[slot] is None}

    def checkpoint_specs(self) -> dict[str, tf.TensorSpec]:
        stored = [slot for slot in self.carries if slot not in self.unstored]
        counters = [*self.growing, *map(replay.cursor_slot, self.step.logs)]
        specs = {slot: self.step.specs[slot] for slot in (*stored, *self.step.writes)}
        return specs | dict.fromkeys(counters, tf.TensorSpec([], tf.int32))

    def _forward(self, inputs: Values, mode: Mode, checkpointed: bool) -> Values:
        length: Count = inputs[LENGTH] if self.length is None else self.length
        state = open_state(
            [self.step], inputs, mode, checked=self.step.order == 0 or self.step.has_own_checks
        )
        collectors = [Stack(slot) for slot in self.stacked]
        shapes = result_shapes(self.step, collectors, inputs, self.sliced, None, state, mode)
        invariants = {slot: self.step.specs[slot].shape for slot in (*self.carries, *self.step.writes)}
        tally = Tally(collectors, self.step, shapes, inputs, Extent(length, length, xla=mode.xla), invariants)
        machine = ForwardMachine(self, self.step, inputs, length, tally, mode)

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
        outputs |= {NOTE + name: note for name, note in notes.items()}
        return outputs | {LENGTH: point[POSITION]} if self.stops else outputs
