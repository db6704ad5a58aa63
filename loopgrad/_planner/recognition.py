"""Turns a `while_loop` into the `scan` that it is proved to be, and that scan's results back into its own."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.target import Target
from loopgrad._base.tensors import Count, Values, after, check, dimension, larger, smaller
from loopgrad._base.tf_private import tf_settings
from loopgrad._engines.accumulators.basic import RunningSum
from loopgrad._ir import ops
from loopgrad._ir.induction import Access, Induction
from loopgrad._ir.program import Gradient
from loopgrad._ir.pruning import pruned
from loopgrad._ir.step import CONDITION, INDEX, LAST, LENGTH
from loopgrad._planner import lists
from loopgrad._planner.counting import TOO_LONG, Counting, is_known_as, number
from loopgrad._runtime.bind import bind
from loopgrad._runtime.plan import Results
from loopgrad._schedules.schedule import MOST_STEPS
from loopgrad._tracing.reader import View
from loopgrad._tracing.trace import TracedStep

_OUT_OF_RANGE = "In the body of a while_loop, the index into a tensor or a TensorArray runs out of range."


@dataclass
class Scan:
    """What the engines need to know of a loop."""

    traced: TracedStep
    inputs: Values
    # The number of steps, or a bound on it if the step has the output CONDITION.
    length: Count
    carries: tuple[str, ...]
    sliced: frozenset[str] = frozenset()
    stacked: tuple[str, ...] = ()
    sums: tuple[RunningSum, ...] = ()
    # The carries that only count, each with its stride.
    counters: FrozenDict[str, int] = field(default_factory=FrozenDict)


def _narrow(count: Count) -> Count:
    return tf.cast(count, tf.int32) if tf.is_tensor(count) else count


class Recognition:
    """Under `xla`, nothing may rest on a run-time check. An inverse takes counters and sums as carries."""

    def __init__(
        self, loop: Scan, uniform: Collection[str], target: Target, xla: bool, has_inverse: bool
    ) -> None:
        self.has_inverse = has_inverse
        self.loop, self.uniform, self.xla, step = loop, uniform, xla, loop.traced.step
        self.induction = induction = Induction(step, loop.carries, uniform)
        for slot in induction.polled():
            raise UnsupportedError(
                f"The condition waits for {loop.traced.captures.name(slot)}, which the body does not change. "
                "The loop reads a variable only once, and would miss another thread's write. If none is "
                "meant, read the variable before the loop."
            )
        counting = Counting(loop.traced, induction, self._input, loop.length, target, xla)
        self.starts, self.checks = counting.starts, counting.checks
        self.length, self.is_counted = counting.length, counting.is_counted
        if self.is_counted:
            # What only the condition reads is read no more.
            needed = [i for i, slot in enumerate(step.outputs) if slot != CONDITION]
            induction = Induction(replace(step, program=pruned(step.program, needed)), loop.carries, uniform)
        # A custom gradient may read a carry that the body itself only writes.
        carries = [] if step.from_custom_gradient else [s for s in loop.carries if s not in induction.strides]
        self.sums = {slot: terms for slot in carries if not has_inverse and (terms := induction.terms(slot))}
        found = {slot: induction.overwrite(slot) for slot in carries if self.is_counted}
        self.overwrites = {s: write for s, write in found.items() if write and self._has_room(s, write[1])}
        # Missing rows raise after a loop that stops, when its variables have been written.
        has_rows = self.is_counted or not (step.writes or xla)
        # The examples of a vectorized call may differ in their lengths.
        has_rows &= not tf_settings.is_vectorizing() or (self.is_counted and not tf.is_tensor(self.length))
        reads, writes = [] if xla else induction.reads(), [induction.write(slot) for slot in carries]
        rooms = {each: self._room(each) for each in (*reads, *writes) if each and has_rows}
        rooms = {each: room for each, room in rooms.items() if room is not None}
        self.reads, self.writes = ([each for each in group if each in rooms] for group in (reads, writes))
        # The tensors and lists have rows for so many steps. It is None if they are sure to have enough.
        self.rows: Count | None = None
        if bounds := [room for room in rooms.values() if not (xla or _is_enough(room, self.length))]:
            self.rows = functools.reduce(smaller, bounds, self.length)

    def _input(self, slot: str) -> tf.Tensor:
        return self.loop.inputs[slot] if slot in self.loop.inputs else self.loop.traced.captures.read(slot)

    def _has_room(self, slot: str, index: int) -> bool:
        """Whether it is a new list that has this index. A row of zeros there is as good as none."""
        items = self._input(slot)
        size = None if lists.reserved(items) is None else number(lists.length_of(items))
        return isinstance(size, int) and 0 <= index < size

    def _first(self, access: Access) -> Count:
        if access.position is None:
            return _narrow(number(lists.length_of(self._input(access.slot))))
        return self.starts[access.position.counter] + access.position.offset

    def _room(self, access: Access) -> Count | None:
        """For how many steps it has rows. None if they cannot be had as one tensor."""
        whole, is_write = self._input(access.slot), access.slot in self.loop.carries
        if self.xla and (not lists.has_known_rows(whole) or self.induction.grows(access.slot)):
            return None
        if is_write and access.slot not in self.uniform and lists.reserved(whole) is None:
            return None
        if access.position is None:
            return MOST_STEPS
        first, spec = self._first(access), self.induction.program.value_specs[access.row]
        if tf.is_tensor(first) or first < 0 or spec.dtype not in ops.PLAIN:
            return None
        if is_write and self.induction.grows(access.slot):
            return MOST_STEPS
        if whole.dtype != tf.variant:
            size = dimension(whole, 0) if whole.shape.rank else None
        elif (stacked := lists.unstacked_from(whole)) is not None:
            size = dimension(stacked, 0)
        else:
            size = lists.length_of(whole) if is_write or spec.shape.is_fully_defined() else None
        if size is None:
            return None
        room = larger(number(size) - first, 0)
        # If it is sure to raise, it does so in TensorFlow's own words.
        is_known = self.is_counted and not (tf.is_tensor(room) or tf.is_tensor(self.length))
        is_short = is_known and room < self.length
        return None if is_short else room

    def scan(self) -> Scan:
        loop, strides = self.loop, self.induction.strides
        if self.is_counted and self.rows is not None:
            self.checks.append(check(tf.equal(self.rows, self.length), _OUT_OF_RANGE))
        rows = self.length if self.is_counted or self.rows is None else self.rows
        written, sums, overwrites = {each.slot: each.row for each in self.writes}, self.sums, self.overwrites
        # The usual counter is the step's own index, which the engines know most about.
        indices = (s for s, stride in strides.items() if stride == 1 and is_known_as(self.starts[s], 0))
        index = next((s for s in indices if self.is_counted and self._input(s).dtype == tf.int32), None)
        index = None if self.has_inverse else index
        carries = [slot for slot in loop.carries if slot not in {*sums, *written, *overwrites, index}]
        kept = carries if self.is_counted else [*carries, CONDITION]
        reads = {f"row{i}": read.row for i, read in enumerate(self.reads)}
        running = {slot: _running_sum(slot, len(terms)) for slot, terms in sums.items()}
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
                view.outputs |= dict(zip(running[slot].terms, signed))
            # The row that stays is a sum, to which only the last step adds.
            for slot, (name, _) in overwrites.items():
                is_last = tf.equal(view.inputs[INDEX], view.add_input(LAST, view.inputs[INDEX]))
                view.outputs[_gathered(slot)] = tf.where(is_last, tensor(name), tf.zeros_like(tensor(name)))

        hashes = tuple(self.induction.program.hashes[name] for name in reads.values())
        how = "recognised", index, *map(tuple, (kept, written, sums, overwrites)), hashes
        inputs = {s: t for s, t in loop.inputs.items() if s != LENGTH and (s in kept or s != CONDITION)}
        loop.traced.captures.controls |= {id(op): op for op in self.checks if op is not None}
        with loop.traced.captures.waiting():
            length = tf.identity(_narrow(rows)) if tf.is_tensor(rows) else rows
            inputs |= {slot: self._rows(read, length) for slot, read in zip(reads, self.reads)}
        inputs |= {each.first: tf.stop_gradient(inputs.pop(slot)) for slot, each in running.items()}
        inputs |= {LAST: tf.convert_to_tensor(length - 1)} if overwrites else {}
        return Scan(
            traced=loop.traced.derive(how, build, orders=0)[0],
            inputs=inputs | ({LENGTH: length} if tf.is_tensor(length) else {}),
            length=length,
            carries=tuple(carries),
            sliced=frozenset(reads),
            stacked=tuple(map(_gathered, written)),
            sums=(*running.values(), *(RunningSum(_gathered(slot)) for slot in overwrites)),
            counters=FrozenDict({slot: strides[slot] for slot in carries if slot in strides}),
        )

    def _rows(self, read: Access, count: Count) -> tf.Tensor:
        whole, first = self._input(read.slot), self._first(read)
        spec = self.induction.program.value_specs[read.row]
        if whole.dtype == tf.variant:
            # Not from the tensor that was unstacked, since a tape may have been told to overlook that.
            stacked = lists.unstacked_from(whole)
            shape = tf.constant(spec.shape.as_list(), tf.int32) if stacked is None else tf.shape(stacked)[1:]
            rows = lists.gathered(whole, first, count, shape, spec.dtype)
        elif not first and is_known_as(count, whole.shape[0]):
            rows = whole
        elif self.induction.program.producers[read.row].type == "GatherV2":  # Its gradient is sparse.
            rows = tf.gather(whole, first + tf.range(count))
        else:
            rows = whole[first : first + count]
        length = tf.TensorShape([None if tf.is_tensor(count) else count])
        return tf.ensure_shape(rows, length.concatenate(spec.shape))

    def final(self, outputs: Values) -> Values:
        """The loop variables, from the outputs of the scan."""
        inputs, steps = self.loop.inputs, self.length if self.is_counted else outputs[LENGTH]
        if not self.is_counted and self.rows is not None:
            is_cut_short = outputs[CONDITION] & tf.less(tf.cast(self.rows, tf.int64), self.length)
            outputs = after([check(~is_cut_short, _OUT_OF_RANGE)], outputs)
        if not (self.is_counted or self.xla) and (tf.is_tensor(self.length) or self.length == MOST_STEPS):
            outputs = after([check(~outputs[CONDITION] | (steps < MOST_STEPS), TOO_LONG)], outputs)
        final = inputs | outputs | {s: _started_from(inputs[s], outputs[_gathered(s)]) for s in self.sums}
        for slot, stride in self.induction.strides.items():
            if slot not in outputs:
                final[slot] = inputs[slot] + tf.cast(steps, inputs[slot].dtype) * stride
        for write in self.writes:
            rows = outputs[_gathered(write.slot)]
            final[write.slot] = lists.written(inputs[write.slot], self._first(write), rows)
        for slot, (name, index) in self.overwrites.items():
            row = tf.ensure_shape(outputs[_gathered(slot)], self.induction.program.value_specs[name].shape)
            final[slot] = lists.written(inputs[slot], index, tf.expand_dims(row, 0))
        return final


def _is_enough(room: Count, length: Count) -> bool:
    return not tf.is_tensor(room) and room >= (MOST_STEPS if tf.is_tensor(length) else length)


def _gathered(slot: str) -> str:
    """The output that has a step's row or term for this carry."""
    return f"{slot} part"


def _running_sum(slot: str, count: int) -> RunningSum:
    terms = tuple(f"{slot} term{i}" for i in range(count) if count > 1)
    return RunningSum(_gathered(slot), first=f"{slot} start", terms=terms)


def _started_from(start: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """Give `start` its gradient. The loop has added it to `total` as a constant."""

    def backward(inputs: Values, _: Results, cotangents: Values, __: frozenset[str]) -> Values:
        return dict.fromkeys(inputs, cotangents["total"])

    inputs, results = {"start": start, "total": total}, Results({"total": total})
    return bind(inputs, results, ["total"], backward, gradient=Gradient.TRUSTED).outputs["total"]
