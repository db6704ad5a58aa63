"""The engine for independent steps. It stores nothing per step.

Its backward function is another sweep, of the step's vector-Jacobian product, so every order of
derivative comes from the same code. Steps run first to last in all of them, which replays written state.
"""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._loops.collectors import Audit, Collector, Extent, Stack
from loopgrad._loops.columns import Blocks
from loopgrad._loops.gradients import Columns, for_gradients, gradients_from
from loopgrad._loops.memory import Entry
from loopgrad._loops.options import Options
from loopgrad._loops.tally import LENGTH, Tally, Totals, result_shapes, slices
from loopgrad._ops import kernel as kernels
from loopgrad._ops.bind import bind
from loopgrad._tensors import Count, Values, is_differentiable
from loopgrad._tracing import costs
from loopgrad._tracing.derivatives import Part, cotangent_slot, pull_back
from loopgrad._tracing.replay import VALID
from loopgrad._tracing.step import Mode, Step, close_state, logs_of, open_state

_REPLICA = "replica"


@dataclasses.dataclass(frozen=True)
class Sweep:
    # The step for one slice or a whole chunk, and the one for a short last chunk if there may be one.
    whole: Step
    short: Step | None
    collectors: tuple[Collector, ...]
    sliced: frozenset[str]
    length: int | None
    chunk: int | None
    options: Options
    strategy: Any = None
    # Further outputs of the steps, which are collected and checked.
    audits: tuple[Audit, ...] = ()
    # Whether this is the run whose state counts, and not only a derivative of it.
    has_forward: bool = True

    @property
    def steps(self) -> list[Step]:
        return [step for step in (self.whole, self.short) if step is not None]

    def complete(self, inputs: Values) -> Values:
        return functools.reduce(lambda values, step: step.complete(values), self.steps, inputs)

    def __call__(self, inputs: Values) -> Values:
        inputs = self.complete(inputs)
        return self.bind(inputs, self.compute(inputs))

    def has_derivative(self, collector: Collector) -> bool:
        return is_differentiable(self.whole.output_specs[collector.slot].dtype)

    def bind(self, inputs: Values, outputs: Values, backward: Any = None) -> Values:
        return bind(
            inputs,
            outputs,
            [collector.slot for collector in self.collectors],
            backward or self.backward,
            kept=[*logs_of(outputs), *(name for collector in self.collectors for name in collector.needed)],
            gradient=self.whole.gradient,
        )

    def backward(self, inputs: Values, kept: Values, cotangents: Values, wanted: frozenset[str]) -> Values:
        pulled = self.pulled(frozenset(cotangents), wanted)
        if not pulled.collectors:
            return {}
        return gradients_from(pulled.collectors, pulled(self.pulled_inputs(inputs, kept, cotangents)))

    def pulled_inputs(self, inputs: Values, kept: Values, cotangents: Values) -> Values:
        given = {cotangent_slot(self.whole, slot): cotangent for slot, cotangent in cotangents.items()}
        return inputs | kept | given

    def pulled(self, seeded: frozenset[str], wanted: frozenset[str], with_forward: bool = False) -> "Sweep":
        """The sweep that collects the gradients of `wanted`, from the cotangents of the `seeded` outputs."""
        seeds = [collector for collector in self.collectors if collector.slot in seeded]
        audits = (*self.audits, *(audit for seed in seeds for audit in seed.audits))

        def derive(**options: Any) -> list[tuple[Step, tuple[Part, ...]]]:
            options |= {"with_forward": with_forward, "kept": [audit.slot for audit in audits]}
            return [
                pull_back(s, [c for c in seeds if c.slot in s.outputs], wanted, **options) for s in self.steps
            ]

        derived = derive(patched=wanted - self.sliced)
        if derived[0][1] != derived[-1][1]:
            # The body treats the short chunk differently. Whole gradients are the form that both have.
            derived = derive(zeros={part.source for _, parts in derived for part in parts})
        gradients = for_gradients(tuple(dict.fromkeys(derived[0][1] + derived[-1][1])), self.sliced)
        stacked = {cotangent_slot(self.whole, seed.slot) for seed in seeds if isinstance(seed, Stack)}
        return dataclasses.replace(
            self,
            whole=derived[0][0],
            short=self.short and derived[-1][0],
            collectors=self.collectors + gradients if with_forward else gradients,
            sliced=self.sliced | stacked,
            audits=audits,
            has_forward=with_forward,
        )

    def kernel(self, inputs: Values) -> kernels.Kernel:
        used = {LENGTH, _REPLICA}.union(
            *(step.inputs for step in self.steps), (c.like for c in self.collectors)
        )
        replicas = self.strategy.num_replicas_in_sync if self.strategy else 1
        steps = None if self.length is None else -(-self.length // (self.chunk or 1))
        kernel = kernels.kernel(
            (
                "sweep",
                self.collectors,
                self.audits,
                self.has_forward,
                self.sliced,
                self.length,
                self.chunk,
                replicas,
            ),
            self._emit,
            {slot: tensor for slot, tensor in inputs.items() if slot in used},
            self.steps,
            jit_compile=self.options.jit_compile,
            runs=None if self.options.memory_limit else steps,
            obstacle="the count is a tensor, and XLA needs its value" if self._sized_late else None,
            leader=self.options.leader,
            name=self.options.name,
        )
        programs = [step.program for step in self.steps]
        self.options.ledger.append(Entry(kernel, programs, self.collectors, steps, self.whole.order > 0))
        return kernel

    @property
    def _sized_late(self) -> bool:
        stacks = any(isinstance(collector, Stack) for collector in self.collectors)
        return self.length is None and (stacks or self.chunk is not None)

    def compute(self, inputs: Values) -> Values:
        outputs = self._collected(inputs)
        with _tensorflow.stop_recording(), _tensorflow.without_op_callbacks():
            for audit in self.audits:
                outputs = audit.settled(
                    inputs, outputs, can_raise=not self.options.ledger[-1].kernel.enclosed
                )
        return outputs

    def _collected(self, inputs: Values) -> Values:
        if self.strategy is None:
            return self.kernel(inputs)(inputs)

        def share() -> Values:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            mine = inputs | {_REPLICA: tf.cast(replica, tf.int32)}
            return self.kernel(mine)(mine)

        with _tensorflow.stop_recording(), _tensorflow.without_op_callbacks():
            results = self.strategy.run(tf.autograph.experimental.do_not_convert(share))
            combined = [c.across_replicas(results, self.strategy) for c in (*self.collectors, *self.audits)]
        return {name: tensor for part in combined for name, tensor in part.items()}

    def _emit(self, inputs: Values, mode: Mode) -> Values:
        length: Count = inputs[LENGTH] if self.length is None else self.length
        stride = self.chunk or 1
        chunks, rest = length // stride, length % stride
        first, count, last = 0, chunks, _at_most_one(rest)
        blocks = self._blocks(inputs, mode)
        extent = Extent(length, chunks + last, self.chunk, mode.xla, blocks.width if blocks else None)
        if _REPLICA in inputs:
            first, count, last = _share(inputs[_REPLICA], self.strategy.num_replicas_in_sync, chunks, last)
        # Under XLA, a chunk that never runs must still have a shape.
        short_size = rest if isinstance(rest, int) else tf.maximum(rest, 1)

        state = open_state(self.steps, inputs, mode, checked=self.has_forward or self.whole.has_own_checks)
        trial_size = short_size if self.short is not None else self.chunk
        collectors = (*self.collectors, *self.audits)
        shapes = result_shapes(self.steps[-1], collectors, inputs, self.sliced, trial_size, state, mode)
        invariants = {slot: step.specs[slot].shape for step in self.steps for slot in step.writes}
        tally = Tally(collectors, self.steps[-1], shapes, inputs, extent, invariants)

        def run(
            step: Step,
            offset: Any,
            size: Count | None,
            columns: Values,
            i: Any,
            totals: Totals,
            state: Values,
        ) -> Any:
            index = (offset + i) * stride
            values = slices(inputs, self.sliced & step.inputs, index, size)
            outputs, state = step.run(values, state, mode, given={key: c[i] for key, c in columns.items()})
            return tally.add(totals, outputs, index), state

        def run_block(blocks: Blocks, number: tf.Tensor, totals: Totals, state: Values) -> Any:
            start = number * blocks.width
            step = functools.partial(run, self.whole, start, None, blocks.load(inputs, start))
            totals, state = tally.repeat(blocks.width, step, totals, state)
            unloaded = {
                c.slot: c.unload(totals[c.slot], number) for c in self.collectors if isinstance(c, Columns)
            }
            return number + 1, totals | unloaded, state

        totals = tally.start
        if blocks:
            _, totals, state = tally.loop(
                lambda number, *_: number < length // blocks.width,
                functools.partial(run_block, blocks),
                (0, totals, state),
            )
        elif self.length != 0:
            totals, state = tally.repeat(
                count, functools.partial(run, self.whole, first, self.chunk, {}), totals, state
            )
        if self.short is not None:
            totals, state = tally.repeat(
                last, functools.partial(run, self.short, chunks, short_size, {}), totals, state
            )
        results = tally.finish(totals)
        return results | close_state({s: t for s, t in state.items() if self.has_forward or s == VALID})

    def _blocks(self, inputs: Values, mode: Mode) -> Blocks | None:
        if not (mode.xla and self.length) or self.chunk or self.strategy or costs.on_gpu():
            return None
        fixed = {slot: tensor for slot, tensor in inputs.items() if slot not in self.sliced}
        return Blocks.of(self.whole, self.collectors, fixed, self.length)


def _at_most_one(count: Count) -> Count:
    return min(count, 1) if isinstance(count, int) else tf.minimum(count, 1)


def _share(replica: tf.Tensor, replicas: int, chunks: Count, last: Count) -> tuple[Count, Count, Count]:
    """A replica's first whole chunk, their number, and whether it has the short one."""
    each, extra = chunks // replicas, chunks % replicas
    first = replica * each + tf.minimum(replica, extra)
    return first, each + tf.cast(replica < extra, tf.int32), last * tf.cast(replica == replicas - 1, tf.int32)
