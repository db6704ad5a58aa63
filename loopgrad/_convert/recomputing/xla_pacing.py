"""Has XLA follow a schedule. It ignores control dependencies, so this makes the data depend on the order."""

import math

import tensorflow as tf

from loopgrad._base.tf_private import tf_gradients
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._convert.recomputing.pacing import Pacing
from loopgrad._emitting.loops import computed_together, never
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Gradient
from loopgrad._schedules.recomputing.run import Op, Role, Run
from loopgrad._tracing.reader import GradientRule
from loopgrad._transforms.inference import FOLDED_ENTRIES

# A round ends when what XLA cannot fuse in it has so many times the bytes that may run side by side.
_STORED_ROOMS = 3


class XlaPacing(Pacing):
    """Parts the gradient into rounds. A barrier ends each, and what is older passes a gate to enter one."""

    def __init__(self, joint: JointOps, run: Run, tensors: dict[int, tf.Tensor]) -> None:
        super().__init__(joint, run, tensors)
        self._waiting = set(filter(self.is_large, run.waiting))
        # Since the last barrier behind them all, the large forward values and what has been made of them.
        # XLA would fuse a slice of a large value into a user that comes far later, and hold all of the value.
        self._unheld = set[int]()
        # False, but only once the last round has ended.
        self._flag: tf.Tensor | None = None
        self._tick: tf.Tensor | None = None
        # The values that come of shapes and constants alone. XLA may have to know them while it compiles.
        self._static = set[int]()
        for op in run.ops:
            source = joint.operations[op.number]
            given = (t for t, value in zip(source.inputs, joint.edges[op.number]) if value is None)
            is_fixed = op.repeat or op.role is Role.COPY
            is_fixed = (
                is_fixed and self._static.issuperset(op.inputs) and all(t.op.type == "Const" for t in given)
            )
            self._static.update(op.outputs if is_fixed or ops.has(source, ops.MEASURES) else ())
        # No barrier may lie between an argument and a shape that is computed from it.
        self._shaping = joint.shaping()
        self._shapes = {x for x in self._shaping if not _can_pass(joint.tensors[x])}
        self._static |= self._shapes
        self._waiting -= self._static
        # Of this round: the values that it has made, the tensors that have entered it, and their bytes.
        self._own, self._entered, self._bytes = set[int](), dict[int, tf.Tensor](), math.inf
        # Those of its values that cannot be computed before it begins.
        self._late = set[int]()
        # The bytes of those that XLA does not fuse. It may fuse their users, and so hold them all at once.
        self._stored = 0

    def before(self, position: int) -> None:
        run, op = self.run, self.run.ops[position]
        taken = {run.buffers[x] for x in op.inputs} & self._waiting if op.is_backward else set()
        is_fused = op.overwrites or self.joint.operations[op.number].type in ops.VIEWS
        is_stored = op.is_backward and op.role is Role.ORIGINAL and not is_fused
        stored = sum(run.sizes[x] for x in op.outputs if self.is_large(x)) * is_stored
        is_full = stored and self._stored and self._stored + stored > _STORED_ROOMS * self.room
        if is_full or ((taken or op.role is Role.COPY) and self._bytes > self.room):
            floats = [x for x in sorted(self._own - self._static) if self.tensors[x].dtype.is_floating]
            live = [x for x in floats if self.last_reads.get(x, 0) >= position or x in run.results]
            if ended := list(filter(self.is_large, live)) or (live or floats)[-1:]:
                self._tick, *held = self._held([self._ticked(ended[0]), *(self.tensors[x] for x in ended)])
                self.tensors |= dict(zip(ended, held))
                self._flag = never(self._tick)
                self._own, self._late, self._entered, self._bytes = set(), set(), {}, 0
                self._stored = 0
        self._stored += stored
        self._bytes += sum(run.sizes[x] for x in (op.outputs if op.role is Role.COPY else taken))

    def _ticked(self, fallback: int) -> tf.Tensor:
        """Give what a barrier tests. A Jacobian could not vectorize one that tested a cotangent."""
        if self._tick is not None:
            return self._tick
        forward = [x for x in self.run.waiting if x in self.tensors and self.tensors[x].dtype.is_floating]
        source = self.tensors[max(set(forward) - self._static, default=fallback)]
        return tf.reduce_sum(tf.reshape(source, [-1])[:1])

    def operands(self, op: Op, operands: list[tf.Tensor]) -> list[tf.Tensor]:
        if not (op.is_backward or self._shaping.isdisjoint(op.outputs)):
            return list(self.joint.operations[op.number].inputs)
        if not op.is_backward or self._flag is None:
            return operands
        static = {id(self.tensors[x]) for x in self._static.intersection(op.inputs)}
        free = [tensor for tensor in operands if _can_pass(tensor) and id(tensor) not in static]
        # XLA would prepare an operand as soon as it is there, and merge a copy with its original.
        old = [self.tensors[x] for x in op.inputs if x not in self._own and self.is_large(x)]
        is_early = self._late.isdisjoint(op.inputs)
        if is_early and (op.role is Role.COPY or (not old and any(map(self.is_large, op.outputs)))):
            old += sorted(free, key=lambda t: sizes.entries(t, sizes.ASSUMED_LENGTH))[-1:]
        entering = [tensor for tensor in old if any(tensor is each for each in free)]
        for tensor in entering:
            if id(tensor) not in self._entered:
                self._entered[id(tensor)] = tf.where(self._flag, tf.zeros([], tensor.dtype), tensor)
        self._late.update(op.outputs if entering or not is_early else ())
        return [self._entered.get(id(tensor), tensor) for tensor in operands]

    def after(self, position: int, operation: tf.Operation) -> None:
        op = self.run.ops[position]
        if op.is_backward:
            self._own.update(op.outputs)
            if op.role is Role.COPY:
                originals = zip(op.outputs, self.joint.operations[op.number].outputs)
                shapes = {x: tensor for x, tensor in originals if self.joint.value_of(tensor) in self._shapes}
                self.tensors |= shapes
                self._static.update(shapes)
            return
        is_derived = any(x in self._unheld or self.is_large(x) for x in op.inputs)
        self._unheld.update(
            x for x in op.outputs if (is_derived or self.is_large(x)) and x not in self._static
        )
        held = self._waiting.intersection(op.outputs)
        is_due = sum(self.run.sizes[x] for x in self._unheld) > self.run.peak
        if is_due:
            held.update(x for x in self._unheld if self.last_reads.get(x, 0) > position)
        if values := [x for x in sorted(held) if self.tensors[x].dtype in ops.REAL | ops.BOOL]:
            with self.joint.forward.as_default():
                self.tensors |= dict(zip(values, self._held([self.tensors[x] for x in values])))
        self._unheld = set() if is_due else self._unheld - held

    def _held(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Have XLA hold these very tensors. It would fuse their ops into later ones, and hold the inputs."""
        numbers = [tf.cast(t, tf.int8) if t.dtype.is_bool else t for t in tensors]
        results = computed_together(numbers, self.joint.target.on_gpu)
        rule = GradientRule(lambda _, *cotangents: [None] * len(cotangents), Gradient.TRUSTED)
        tf_gradients.set_gradient_rule(results[0].op, rule)
        return [_standing_for(old, tf.cast(new, old.dtype)) for new, old in zip(results, tensors)]


def _standing_for(old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """Give `new`, with a gradient that goes straight to `old`.

    Through the barrier, a tensor with no cotangent would get zeros, which a square root may turn into NaN.
    """
    if not old.dtype.is_floating:
        return new
    joined = tf.identity_n([new, old])[0]
    rule = GradientRule(lambda _, cotangent, unused: [None, cotangent], Gradient.TRUSTED)
    tf_gradients.set_gradient_rule(joined.op, rule)
    return joined


def _can_pass(tensor: tf.Tensor) -> bool:
    """XLA has to know shapes and axes while it compiles."""
    is_shape = tensor.shape.rank == 0 or (
        tensor.dtype in ops.INDEX and sizes.entries(tensor) <= FOLDED_ENTRIES
    )
    return tensor.dtype in ops.PLAIN and tensor.op.type != "Const" and not is_shape
