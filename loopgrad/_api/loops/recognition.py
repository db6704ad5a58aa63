"""Turns a `while_loop` into the `scan` that it is proved to be, and that scan's results back into its own."""

import dataclasses
import functools
from typing import Any

import tensorflow as tf

from loopgrad._api.loops import lists
from loopgrad._base import tf_private
from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Count, Values, after, check, dimension, larger, smaller
from loopgrad._emitting.emitter import Emitter
from loopgrad._ir import ops
from loopgrad._ir.induction import Access, Induction
from loopgrad._ir.pruning import pruned
from loopgrad._ir.slots import CONDITION, INDEX, LENGTH
from loopgrad._ir.step import Step
from loopgrad._lowering.mode import Mode
from loopgrad._planning.schedule import MOST_STEPS
from loopgrad._planning.target import Target
from loopgrad._runtime.apply import compute
from loopgrad._tracing.trace import TracedStep, View

# No arithmetic on counters in this range overflows int64.
_WIDEST = 2**61
_OUT_OF_RANGE = "In the body of a while_loop, the index into a tensor or a TensorArray runs out of range."


@dataclasses.dataclass
class Scan:
    """What the engines need to know of a loop."""

    traced: TracedStep
    inputs: Values
    # The number of steps, or a bound on it if the step has the output CONDITION.
    length: Count
    carries: tuple[str, ...]
    sliced: frozenset[str] = frozenset()
    stacked: tuple[str, ...] = ()
    summed: tuple[str, ...] = ()
    # The carries that only count, each with its stride.
    counters: FrozenDict[str, int] = dataclasses.field(default_factory=FrozenDict)


def _number(value: Count) -> Count:
    """A Python integer if it is known, and else an int64 tensor."""
    known = tf_private.static_value(value) if tf.is_tensor(value) else value
    return tf.cast(value, tf.int64) if known is None else int(known)


def _narrow(count: Count) -> Count:
    return tf.cast(count, tf.int32) if tf.is_tensor(count) else count


class Recognition:
    """Under `xla`, arrays have become dense tensors already, and nothing may rest on a run-time check."""

    def __init__(self, loop: Scan, target: Target, xla: bool) -> None:
        self.loop, self.target, self.xla = loop, target, xla
        step = loop.traced.step
        self.induction = induction = Induction(step, loop.carries)
        self.starts = {slot: _number(loop.inputs[slot]) for slot in induction.strides}
        self.checks: list[Any] = []
        self.length, self.is_counted = self._length()
        if self.is_counted:
            # What only the condition reads is read no more.
            needed = [i for i, slot in enumerate(step.outputs) if slot != CONDITION]
            induction = Induction(
                dataclasses.replace(step, program=pruned(step.program, needed)), loop.carries
            )
        # A custom gradient may read a carry that the body itself only writes.
        carries = [] if step.from_custom_gradient else [s for s in loop.carries if s not in induction.strides]
        self.sums = {slot: terms for slot in carries if (terms := induction.terms(slot))}
        # Rows that turn out to be missing raise after a loop that stops, when its variables have been
        # written.
        self.rows, has_rows = self.length, not xla and (self.is_counted or not step.writes)
        # The examples of a vectorized call may differ in their lengths.
        has_rows &= not tf_private.is_vectorizing() or (self.is_counted and not tf.is_tensor(self.length))
        self.reads = [read for read in induction.reads() if has_rows and self._fits(read)]
        writes = (induction.write(slot) for slot in carries if has_rows)
        self.writes = [write for write in writes if write and self._fits(write)]

    def _input(self, slot: str) -> tf.Tensor:
        return self.loop.inputs[slot] if slot in self.loop.inputs else self.loop.traced.captures.read(slot)

    def _value(self, step: Step) -> Count:
        if (known := step.program.constant(step.program.outputs[0])) is not None:
            return int(known)
        if (slot := step.source_of(LENGTH)) is not None:
            return _number(self._input(slot))
        inputs = {slot: self._input(slot) for slot in step.inputs}
        if tf.executing_eagerly():
            return int(
                compute(dataclasses.replace(self.loop.traced, step=step), inputs, "bound").outputs[LENGTH]
            )
        # Written into this very graph, where its value may be known.
        emitter = Emitter(Mode.GRAPH, self.target)
        return _number(emitter.run(step, inputs, emitter.first_effects([], inputs, False))[0][LENGTH])

    def _length(self) -> tuple[Count, bool]:
        """A bound on the steps, and whether it is their number. A step's condition is about the next."""
        (bounds, is_counted), most = self.induction.bounds(), _number(self.loop.length)
        length = most
        for (counter, offset), limit, strict in bounds:
            stride, end = (
                self.induction.strides[counter],
                larger(smaller(self._value(limit), _WIDEST), -_WIDEST),
            )
            room = (end - self.starts[counter] - offset) * (1 if stride > 0 else -1) + (0 if strict else 1)
            length = smaller(length, 1 + larger(-(-room // abs(stride)), 0))
        is_counted &= bool(bounds) or not _is(most, MOST_STEPS)
        if is_counted:
            length *= _number(self.loop.inputs[CONDITION])
        if self.xla and tf.is_tensor(length):
            return most, False
        # A counter that wraps around would never meet its bound.
        for (counter, offset), _, _ in bounds:
            start, stride, dtype = (
                self.starts[counter],
                self.induction.strides[counter],
                self._input(counter).dtype,
            )
            low, high = max(dtype.min, 1 - _WIDEST), min(dtype.max, _WIDEST - 1)
            last = start + offset + stride * larger(length - 1, 0)
            holds = abs(stride) < 2**29 and (low <= start) & (start <= high) & (low <= last) & (last <= high)
            if holds is False or (tf.is_tensor(holds) and (self.xla or not is_counted)):
                return most, False
            if tf.is_tensor(holds):
                self.checks.append(
                    check(holds | tf.equal(length, 0), f"The counter of a while_loop overflows {dtype.name}.")
                )
        return length, is_counted

    def _first(self, access: Access) -> Count:
        return self.starts[access.position.counter] + access.position.offset

    def _fits(self, access: Access) -> bool:
        """Whether its rows can be had as one tensor. If so, their number bounds `rows`."""
        whole, first = self._input(access.slot), self._first(access)
        spec = self.induction.program.value_specs[access.row]
        if tf.is_tensor(first) or first < 0 or spec.dtype not in ops.PLAIN:
            return False
        if whole.dtype != tf.variant:
            size = dimension(whole, 0) if whole.shape.rank else None
        elif (stacked := lists.unstacked_from(whole)) is not None and access.slot not in self.loop.carries:
            size = dimension(stacked, 0)
        elif access.slot in self.loop.carries and self._grows(access):
            return True
        else:
            size = lists.length_of(whole) if spec.shape.is_fully_defined() else None
        if size is None:
            return False
        rows = smaller(self.rows, larger(_number(size) - first, 0))
        if self.is_counted and not tf.is_tensor(rows) and rows < self.length:
            return False  # It will raise, in TensorFlow's own words.
        self.rows = rows
        return True

    def _grows(self, write: Access) -> bool:
        program = self.induction.program
        setters = (node for node in program.nodes if node.type == "TensorListSetItem")
        own = (n for n in setters if program.origins.get(n.inputs[0]) == program.labels.index(write.slot))
        return any(node.flag("resize_if_index_out_of_bounds") for node in own)

    def scan(self) -> Scan:
        loop, induction, starts = self.loop, self.induction, self.starts
        if self.is_counted and self.rows is not self.length and tf.is_tensor(self.rows):
            self.checks.append(check(tf.equal(self.rows, self.length), _OUT_OF_RANGE))
        rows = self.length if self.is_counted else self.rows
        written = {write.slot: write.row for write in self.writes}
        carries = [slot for slot in loop.carries if slot not in self.sums and slot not in written]
        # The usual counter is the step's own index, which the engines know most about.
        indices = (s for s, stride in induction.strides.items() if stride == 1 and _is(starts[s], 0))
        index = next((s for s in indices if self.is_counted and self._input(s).dtype == tf.int32), None)
        carries = [slot for slot in carries if slot != index]
        kept = carries if self.is_counted else [*carries, CONDITION]
        reads, sums = {f"row{i}": read.row for i, read in enumerate(self.reads)}, self.sums
        tensor = loop.traced.trace.graph.get_tensor_by_name

        def build(view: View) -> None:
            view.inputs |= {slot: tensor(name) for slot, name in reads.items()}
            if index is not None:
                view.inputs[INDEX] = view.inputs.pop(index)
            view.outputs = {slot: view.outputs[slot] for slot in kept}
            view.outputs |= {_gathered(slot): tensor(name) for slot, name in written.items()}
            for slot, terms in sums.items():
                signed = [tensor(name) if sign > 0 else -tensor(name) for name, sign in terms]
                view.outputs[_gathered(slot)] = functools.reduce(tf.add, signed)

        hashes = induction.program.hashes
        how = (
            "recognised",
            index,
            tuple(kept),
            tuple(written),
            tuple(sums),
            tuple(hashes[n] for n in reads.values()),
        )
        inputs = {
            slot: t
            for slot, t in loop.inputs.items()
            if slot != LENGTH and (slot in kept or slot != CONDITION)
        }
        loop.traced.captures.controls |= {id(op): op for op in self.checks if op is not None}
        with loop.traced.captures.waiting():
            length = tf.identity(_narrow(rows)) if tf.is_tensor(rows) else rows
            inputs |= {slot: self._rows(read, length) for slot, read in zip(reads, self.reads)}
        return Scan(
            traced=loop.traced.derive(how, build, orders=0)[0],
            inputs=inputs | ({LENGTH: length} if tf.is_tensor(length) else {}),
            length=length,
            carries=tuple(carries),
            sliced=frozenset(reads),
            stacked=tuple(map(_gathered, written)),
            summed=tuple(map(_gathered, sums)),
            counters=FrozenDict(
                {slot: induction.strides[slot] for slot in carries if slot in induction.strides}
            ),
        )

    def _rows(self, read: Access, count: Count) -> tf.Tensor:
        whole, first, spec = (
            self._input(read.slot),
            self._first(read),
            self.induction.program.value_specs[read.row],
        )
        if whole.dtype == tf.variant:
            # Not from the tensor that was unstacked, since a tape may have been told to overlook that.
            stacked = lists.unstacked_from(whole)
            shape = tf.constant(spec.shape.as_list(), tf.int32) if stacked is None else tf.shape(stacked)[1:]
            rows = lists.gathered(whole, first, count, shape, spec.dtype)
        else:
            rows = whole if not first and _is(count, whole.shape[0]) else whole[first : first + count]
        return tf.ensure_shape(
            rows, tf.TensorShape([None if tf.is_tensor(count) else count]).concatenate(spec.shape)
        )

    def final(self, outputs: Values) -> Values:
        """The loop variables, from the outputs of the scan."""
        inputs, steps = self.loop.inputs, self.length if self.is_counted else outputs[LENGTH]
        if not self.is_counted and self.rows is not self.length:
            is_cut_short = outputs[CONDITION] & tf.less(tf.cast(self.rows, tf.int64), self.length)
            outputs = after([check(~is_cut_short, _OUT_OF_RANGE)], outputs)
        final = inputs | outputs | {slot: inputs[slot] + outputs[_gathered(slot)] for slot in self.sums}
        for slot, stride in self.induction.strides.items():
            if slot not in outputs:
                final[slot] = inputs[slot] + tf.cast(steps, inputs[slot].dtype) * stride
        for write in self.writes:
            final[write.slot] = lists.written(
                inputs[write.slot], self._first(write), outputs[_gathered(write.slot)]
            )
        return final


def _is(count: Count, number: int | None) -> bool:
    return not tf.is_tensor(count) and count == number


def _gathered(slot: str) -> str:
    """The output that has a step's row or term for this carry."""
    return f"{slot} part"
