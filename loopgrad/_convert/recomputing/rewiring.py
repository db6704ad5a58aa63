"""Makes a graph, or a forward and a backward one, follow a schedule."""

import contextlib
from collections.abc import Collection
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import are_known, is_inexact
from loopgrad._base.tf_private import tf_gradients, tf_graphs
from loopgrad._convert import copying
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._convert.recomputing.pacing import GraphPacing
from loopgrad._convert.recomputing.xla_pacing import XlaPacing
from loopgrad._ir import sizes
from loopgrad._ir.program import Gradient
from loopgrad._runtime.offloading import tokens
from loopgrad._schedules.recomputing.run import Op, Role, Run
from loopgrad._schedules.schedule import Offload
from loopgrad._tracing.reader import GradientRule
from loopgrad._transforms.inference import FOLDED_ENTRIES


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
        self._constants: dict[tuple[str, bytes], tf.Tensor] = {}
        self._given = {tensor.op for tensor in self.forward.internal_captures}
        self._pacing = (
            XlaPacing(joint, run, self.tensors) if in_xla else GraphPacing(joint, run, self.tensors, wanted)
        )
        self._token: Any = None
        self._puts = sum(op.role is Role.PUT for op in run.ops)
        # For each offloaded value, its place among them, and a scalar that depends on it.
        self._stored: dict[int, tuple[int, tf.Tensor]] = {}

    def write(self, paces_forward: bool) -> None:
        """Rewire the ops. Those of the forward pass may be in order already."""
        writers = {Role.ORIGINAL: self._original, Role.COPY: self._copy, Role.PARTIAL_SUM: self._partial_sum}
        writers |= {Role.PUT: self._put, Role.GET: self._get}
        for position, op in enumerate(self.run.ops):
            self._pacing.before(position)
            written = writers[op.role](op, self.joint.operations[op.number])
            if written is not None and (paces_forward or op.is_backward):
                self._pacing.after(position, written)
        # A tensor that the gradient now takes from behind a barrier is no longer an input of its function.
        for inner, outer in self.joint.captured.items():
            held = outer if (value := self.joint.value_of(outer)) is None else self.tensors[value]
            if held is not outer and self.copies[outer.ref()] is inner.outputs[0]:
                self.copies[outer.ref()] = self.backward.capture(held)

    def _inputs(self, op: Op, source: tf.Operation) -> list[tf.Tensor]:
        """List what an op takes in this schedule."""
        versions, edges = iter(op.inputs), zip(source.inputs, self.joint.edges[op.number])
        return self._pacing.operands(op, [t if x is None else self.tensors[next(versions)] for t, x in edges])

    def _original(self, op: Op, source: tf.Operation) -> tf.Operation | None:
        if source.graph is not self.forward and not op.is_backward:
            self._measured(op, source)
            return None
        for position, (old, new) in enumerate(zip(list(source.inputs), self._inputs(op, source))):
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
        new = copying.copy(source, inputs, self.copies)
        self.tensors |= dict(zip(op.outputs, new.outputs))
        return new

    def _at_hand(self, tensor: tf.Tensor) -> tf.Tensor:
        """Copy a small constant into the backward function. One that is closed over may need a gradient."""
        op = tensor.op
        if tensor.graph is self.backward or op.type != "Const":
            return tensor
        if op in self._given or sizes.entries(tensor) > FOLDED_ENTRIES:
            return tensor
        if (key := (op.device, op.get_attr("value").SerializeToString())) not in self._constants:
            self._constants[key] = copying.copy(op, [], {}).outputs[0]
        return self._constants[key]

    def _partial_sum(self, op: Op, source: tf.Operation) -> tf.Operation:
        with tf.device(source.device) if source.device else contextlib.nullcontext():
            total = tf.raw_ops.AddV2(x=self.tensors[op.inputs[0]], y=self.tensors[op.inputs[1]])
        total.set_shape(source.outputs[0].shape)
        if op.outputs[0] in self.tensors:
            tf_graphs.redirect_controls(source, total.op)
        self.tensors[op.outputs[0]] = total
        return total.op

    def _put(self, op: Op, source: tf.Operation) -> tf.Operation:
        assert self.offload
        tensor = self.tensors[op.inputs[0]]
        with self.forward.as_default():
            self._token = tokens.put(
                tokens.none() if self._token is None else self._token, self.offload, self._puts, [tensor]
            )
            witness = tf.reduce_sum(tf.reshape(tensor, [-1])[:0]) if is_inexact(tensor.dtype) else self._token
            self._stored[op.inputs[0]] = len(self._stored), witness
            if len(self._stored) == self._puts:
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
        "A gradient that takes offloaded tensors cannot be differentiated, as a second derivative and "
        "forward mode would. Leave out offload, or raise memory_limit."
    )
