"""Makes a graph, or a forward and a backward one, follow a schedule."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import are_known, is_inexact
from loopgrad._base.tf_private import tf_gradients, tf_graphs
from loopgrad._convert import copying
from loopgrad._convert.gates import DataGate, Groups
from loopgrad._convert.joint_ops import JointOps
from loopgrad._convert.traced_ops import has_effects
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Gradient
from loopgrad._runtime.offloading import tokens
from loopgrad._schedules.recomputing.run import Op, Role, Run
from loopgrad._schedules.schedule import Offload
from loopgrad._tracing.reader import GradientRule
from loopgrad._transforms import views
from loopgrad._transforms.sampling import FOLDED_ENTRIES

# An op is put in order unless the typical tensor is so many times as large as any that it takes or makes.
_UNORDERED = 16
# The ops that may run side by side make at most this share of the peak.
_SLACK = 1 / 10


class Rewiring:
    """Writes a schedule. The default graph is the one that holds the gradient."""

    def __init__(
        self, joint: JointOps, run: Run, wanted: Collection[int], offload: Offload | None, in_xla: bool
    ) -> None:
        self.joint, self.run, self.offload = joint, run, offload
        self.backward = tf.compat.v1.get_default_graph()
        self.forward = joint.forward
        self.tensors = dict(enumerate(joint.tensors))
        # What stands for a forward tensor in the gradient, by its `ref`.
        self.copies: copying.Copies = {t.ref(): op.outputs[0] for op, t in joint.captured.items()}
        self._constants: dict[tf.Operation, tf.Tensor] = {}
        self._given = {tensor.op for tensor in self.forward.internal_captures}
        # The positions of the ops that the `wanted` values need.
        needed, self._needed = set(wanted), set[int]()
        for position, op in reversed(list(enumerate(run.ops))):
            if not (op.is_backward and needed.isdisjoint(op.outputs)):
                self._needed.add(position)
                needed.update(op.inputs)
        self._groups: dict[tuple[tf.Graph, str], Groups] = {}
        self._gate = DataGate() if in_xla else None
        # Since that gate: the values that the gradient has made, those that copies have, and their bytes.
        self._recent, self._burst, self._copied = list[int](), set[int](), math.inf
        self._last_reads = {value: i for i, op in enumerate(run.ops) for value in op.inputs}
        self._token: Any = None
        # For each offloaded value, its place among them, and a scalar that depends on it.
        self._stored: dict[int, tuple[int, tf.Tensor]] = {}
        self._least = joint.run.typical_bytes // _UNORDERED

    def write(self) -> None:
        run, writers = self.run, {Role.ORIGINAL: self._original, Role.COPY: self._copy}
        writers |= {Role.PARTIAL_SUM: self._partial_sum, Role.PUT: self._put, Role.GET: self._get}
        for position, op in enumerate(run.ops):
            source = self.joint.operations[op.number]
            if self._gate and op.is_backward:
                self._note_for_xla(self._gate, op, position)
            if (made := writers[op.role](op, source)) is not None and not self._gate:
                self._put_in_order(op, made, position in self._needed)
            if source.type in views.PARTS and op.role is Role.ORIGINAL and not (op.is_backward or self._gate):
                self._detach(op, source)

    def _note_for_xla(self, gate: DataGate, op: Op, position: int) -> None:
        """Before a burst of copies, have XLA finish what the gradient has begun since the last gate."""
        run = self.run
        if op.role is not Role.COPY:
            self._recent += op.outputs
            return
        if self._recent and self._copied > run.peak * _SLACK:
            floats = [x for x in self._recent if self.tensors[x].dtype.is_floating]
            live = [
                x for x in floats if self._last_reads.get(x, 0) >= position or x in run.results
            ] or floats[-1:]
            if passed := [x for x in live if run.sizes[run.buffers[x]] >= self._least] or live[-1:]:
                self.tensors |= dict(zip(passed, gate.wait_for([self.tensors[x] for x in passed])))
                self._recent, self._burst, self._copied = [], set(), 0
        self._copied += sum(run.sizes[value] for value in op.outputs)

    def _put_in_order(self, op: Op, operation: tf.Operation, is_needed: bool) -> None:
        run, graph = self.run, operation.graph
        taken = [run.buffers[value] for value in op.inputs]
        made = {value: run.sizes[value] for value in op.outputs if run.buffers[value] == value}
        is_large = any(run.sizes[buffer] >= self._least for buffer in (*taken, *made))
        is_large &= operation.type not in ops.VIEWS or op.role is Role.PUT
        # A copy that takes no other copy would be merged with its original.
        is_first = op.role is Role.COPY and all(value < len(self.joint.tensors) for value in op.inputs)
        is_large &= operation.type != "BiasAddGrad" or self._parted(op, operation)
        if is_first or (is_large and not has_effects(operation)):
            if (key := (graph, operation.device)) not in self._groups:
                cotangents = [] if graph is self.forward else graph.get_operations()[:1]
                self._groups[key] = Groups(*key, int(run.peak * _SLACK), cotangents)
            self._groups[key].add(operation, () if is_first else taken, made, is_needed)

    def _parted(self, op: Op, operation: tf.Operation) -> bool:
        """Keep oneDNN from merging a bias's gradient with its kernel's, if a gate might come between them."""
        if not self.run.ops[self._last_reads.get(op.outputs[0], 0)].is_backward:
            return False
        with operation.graph.as_default(), tf.device(operation.device or None):
            cotangent = tf.ensure_shape(operation.inputs[0], [None] * operation.inputs[0].shape.rank)
        tf_graphs.replace_input(operation, 0, cotangent)
        return True

    def _inputs(self, op: Op, source: tf.Operation) -> Iterator[tf.Tensor]:
        """Yield what an op takes in this schedule."""
        versions = iter(op.inputs)
        for tensor, value in zip(source.inputs, self.joint.edges[op.number]):
            yield tensor if value is None else self.tensors[next(versions)]

    def _original(self, op: Op, source: tf.Operation) -> tf.Operation | None:
        if source.graph is not self.forward and not op.is_backward:
            self._measured(op, source)
            return None
        for position, (old, new) in enumerate(zip(list(source.inputs), list(self._inputs(op, source)))):
            if new is not old and new is not self.joint.captured.get(old.op):
                tf_graphs.replace_input(source, position, source.graph.capture(new))
        return source

    def _measured(self, op: Op, source: tf.Operation) -> None:
        """Measure a tensor in the forward function, unless its shape is known."""
        inputs = [self.joint.captured[tensor.op] for tensor in source.inputs]
        if are_known(inputs) and source.type.startswith("Shape"):
            found = [tf.constant(list(x.shape), like.dtype) for x, like in zip(inputs, source.outputs)]
        else:
            with self.forward.as_default():
                found = copying.copy(source, inputs, {}).outputs
        self.tensors |= dict(zip(op.outputs, found))

    def _copy(self, op: Op, source: tf.Operation) -> tf.Operation:
        inputs = list(map(self._at_hand, self._inputs(op, source)))
        if self._gate and self._burst.isdisjoint(op.inputs):
            inputs = self._gate.passed(inputs)
        new = copying.copy(source, inputs, self.copies)
        self.tensors |= dict(zip(op.outputs, new.outputs))
        self._burst.update(op.outputs)
        return new

    def _at_hand(self, tensor: tf.Tensor) -> tf.Tensor:
        """Copy a small constant into the backward function. One that is closed over may need a gradient."""
        op = tensor.op
        if tensor.graph is self.backward or op.type != "Const":
            return tensor
        if op not in self._constants:
            is_copied = op not in self._given and sizes.entries(tensor) <= FOLDED_ENTRIES
            self._constants[op] = copying.copy(op, [], {}).outputs[0] if is_copied else tensor
        return self._constants[op]

    def _partial_sum(self, op: Op, source: tf.Operation) -> tf.Operation:
        with tf.device(source.device) if source.device else contextlib.nullcontext():
            total = tf.raw_ops.AddV2(x=self.tensors[op.inputs[0]], y=self.tensors[op.inputs[1]])
        total.set_shape(source.outputs[0].shape)
        if op.outputs[0] in self.tensors:
            tf_graphs.redirect_controls(source, total.op)
        self.tensors[op.outputs[0]] = total
        return total.op

    def _detach(self, op: Op, source: tf.Operation) -> None:
        """Copy a small part of a tensor that would otherwise keep all of it."""
        run, whole = self.run, self.joint.edges[op.number][source.type == "Split"]
        if whole is None or (size := run.sizes[buffer := run.buffers[whole]]) < self._least:
            return
        for value in op.outputs:
            if run.last_uses[value] > run.last_uses[buffer] and 2 * run.sizes[value] <= size:
                with self.forward.as_default(), tf.device(source.device or None):
                    self.tensors[value] = views.apart(self.tensors[value])
                self._put_in_order(op, self.tensors[value].op, is_needed=True)

    def _put(self, op: Op, source: tf.Operation) -> tf.Operation:
        assert self.offload
        tensor, count = self.tensors[op.inputs[0]], sum(each.role is Role.PUT for each in self.run.ops)
        with self.forward.as_default():
            self._token = tokens.put(
                tokens.none() if self._token is None else self._token, self.offload, count, [tensor]
            )
            witness = tf.reduce_sum(tf.reshape(tensor, [-1])[:0]) if is_inexact(tensor.dtype) else self._token
            self._stored[op.inputs[0]] = len(self._stored), witness
            if len(self._stored) == count:
                self._token = tokens.settled(self._token)
            with tf.control_dependencies([witness]):
                return tf.identity(self._token).op

    def _get(self, op: Op, source: tf.Operation) -> tf.Operation:
        (index, witness), like = self._stored[op.after[0]], self.tensors[op.after[0]]
        (loaded,) = tokens.get(self._token, index, [like.dtype])
        loaded.set_shape(like.shape)
        guarded = tf.identity_n([loaded, witness])[0]
        tf_gradients.set_gradient_rule(guarded.op, GradientRule(_refuse_derivative, Gradient.TRUSTED))
        self.tensors[op.outputs[0]] = self.copies[like.ref()] = guarded
        return loaded.op


def _refuse_derivative(*_: Any) -> Any:
    raise UnsupportedError(
        "A gradient that takes offloaded tensors cannot be differentiated again. Leave out offload, or raise "
        "memory_limit."
    )
