"""Holds ops back until a schedule has reached them.

TensorFlow and XLA run an op as soon as its inputs are there, and merge equal ops. A gate prevents both.
"""

import collections
from collections.abc import Iterable, Sequence

import tensorflow as tf

from loopgrad._base.tf_private import tf_gradients, tf_graphs
from loopgrad._emitting.loops import computed_together, never
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Gradient
from loopgrad._tracing.reader import GradientRule


class Groups:
    """Runs the ops of one graph and device in groups. Within a group they may run side by side."""

    def __init__(self, graph: tf.Graph, device: str, room: int, first: Sequence[tf.Operation]) -> None:
        self.graph, self.device, self.room = graph, device, room
        # Each is kept twice: for all the ops, and for those alone that are needed. A caller's graph prunes
        # the others, unless something waits for them.
        self._gates: dict[bool, Sequence[tf.Operation]] = dict.fromkeys((False, True), first)
        self._ends = collections.defaultdict[bool, dict[tf.Operation, None]](dict)
        self._makers: dict[int, tf.Operation] = {}
        self._bytes = 0

    def add(self, op: tf.Operation, taken: Iterable[int], made: dict[int, int], is_needed: bool) -> None:
        """Add an op that takes these buffers, and makes those of these sizes."""
        if self._bytes and self._bytes + sum(made.values()) > self.room:
            self.close()
        makers = [self._makers[buffer] for buffer in taken if buffer in self._makers]
        if not makers:
            tf_graphs.add_controls(op, self._gates[is_needed])
        for kind in () if _may_be_merged(op) else {False, is_needed}:
            for maker in makers:
                self._ends[kind].pop(maker, None)
            self._ends[kind][op] = None
        self._makers |= dict.fromkeys(made, op)
        self._bytes += sum(made.values())

    def close(self) -> None:
        """Have all the later ops wait for this group."""
        if self._ends[False] == self._ends[True] and self._gates[False] == self._gates[True]:
            self._gates = dict.fromkeys(
                (False, True), self._gate(list(self._ends[True]) or self._gates[True])
            )
        else:
            self._gates = {kind: self._gate([*self._ends[kind], *gate]) for kind, gate in self._gates.items()}
        self._ends.clear()
        self._makers, self._bytes = {}, 0

    def _gate(self, awaited: Sequence[tf.Operation]) -> Sequence[tf.Operation]:
        if len(awaited) < 2:
            return awaited
        with self.graph.device(self.device or None), self.graph.control_dependencies(awaited):
            return [self.graph.create_op("NoOp", [], name="gate")]


class DataGate:
    """XLA ignores control dependencies, so this makes the operands of copies depend on what comes before."""

    def __init__(self) -> None:
        self._flag: tf.Tensor | None = None
        self._passed: dict[int, tf.Tensor] = {}

    def wait_for(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """Put a barrier behind these tensors, and give what comes out of it.

        Without it, XLA would fuse a running sum into one op at the end, which takes all the addends.
        """
        results = computed_together(tensors)
        rule = GradientRule(lambda _, *cotangents: list(cotangents), Gradient.TRUSTED)
        tf_gradients.set_gradient_rule(results[0].op, rule)
        flag = never(results[0])
        self._flag, self._passed = flag if self._flag is None else flag | self._flag, {}
        return results

    def passed(self, operands: list[tf.Tensor]) -> list[tf.Tensor]:
        """Put the largest operand behind the gate. XLA has to know shapes and axes, so those stay."""
        free = [t for t in operands if t.dtype in ops.PLAIN and t.op.type != "Const"]
        free = [t for t in free if t.dtype not in ops.INDEX or t.shape.rank not in (0, 1)]
        if self._flag is None or not free:
            return operands
        old = max(free, key=lambda tensor: sizes.entries(tensor, sizes.ASSUMED_LENGTH))
        if id(old) not in self._passed:
            self._passed[id(old)] = tf.where(self._flag, tf.zeros([], old.dtype), old)
        return [self._passed[id(old)] if tensor is old else tensor for tensor in operands]


def _may_be_merged(op: tf.Operation) -> bool:
    """Tell whether oneDNN may make one op of this and its user. A gate between them would close a cycle."""
    return op.type in ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Pad", "Transpose")
