"""Holds the ops of a graph back until a schedule has reached them.

TensorFlow runs an op as soon as its inputs are there, and merges equal ops. A gate prevents both.
"""

import collections
import functools
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from loopgrad._base.notes import Note
from loopgrad._base.tf_private import tf_graphs
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._convert.traced_ops import has_effects
from loopgrad._ir import ops
from loopgrad._schedules.recomputing.run import Op, Role, Run
from loopgrad._transforms import views

# The ops that may run side by side make at most this share of the peak.
_SLACK = 1 / 10
# On the graph of a function: a constant that waits for all its large ops.
_END = Note[tf.Tensor]()


class Pacing:
    """Follows a schedule while it is written. It may put other `tensors` in place of those of the values."""

    def __init__(self, joint: JointOps, run: Run, tensors: dict[int, tf.Tensor]) -> None:
        self.joint, self.run, self.tensors = joint, run, tensors
        self.room, self._least = int(run.peak * _SLACK), joint.run.large_bytes
        self.last_reads = {value: i for i, op in enumerate(run.ops) for value in op.inputs}

    def is_large(self, value: int) -> bool:
        return self.run.sizes[self.run.buffers[value]] >= self._least

    def before(self, position: int) -> None:
        """Prepare for the op at this position."""

    def operands(self, op: Op, operands: list[tf.Tensor]) -> list[tf.Tensor]:
        """Give what an op is to take in place of these."""
        return operands

    def after(self, position: int, operation: tf.Operation) -> None:
        """Note that the op at this position has been written."""


class GraphPacing(Pacing):
    def __init__(
        self, joint: JointOps, run: Run, tensors: dict[int, tf.Tensor], wanted: Collection[int]
    ) -> None:
        super().__init__(joint, run, tensors)
        self._groups: dict[tuple[tf.Graph, str], _Groups] = {}
        # The positions of the ops that the `wanted` values need.
        needed, self._needed = set(wanted), set[int]()
        for position, op in reversed(list(enumerate(run.ops))):
            if not op.is_backward or op.role is Role.PUT or not needed.isdisjoint(op.outputs):
                self._needed.add(position)
                needed.update(op.inputs)

    def after(self, position: int, operation: tf.Operation) -> None:
        op = self.run.ops[position]
        is_large = any(map(self.is_large, op.inputs + op.outputs))
        is_large &= op.role is Role.PUT or not (operation.type in ops.VIEWS or has_effects(operation))
        if operation.type == "BiasAddGrad" and is_large:
            is_large = self._parted(op, operation)
        # A copy that takes no other copy would be merged with its original.
        is_first = op.role is Role.COPY and all(value < len(self.joint.tensors) for value in op.inputs)
        if is_first or is_large:
            self._add(position, operation, () if is_first else op.inputs)
        if operation.type in views.PARTS and op.role is Role.ORIGINAL and not op.is_backward:
            self._detach(position, operation)

    def _add(self, position: int, operation: tf.Operation, taken: Iterable[int]) -> None:
        run, graph = self.run, operation.graph
        if (key := (graph, operation.device)) not in self._groups:
            self._groups[key] = _Groups(*key, self.room, [] if graph is self.joint.forward else self._start)
        op, groups = run.ops[position], self._groups[key]
        made = {x: run.sizes[x] for x in op.outputs if run.buffers[x] == x}
        groups.make_room(sum(made.values()) + op.scratch, run.overwritten.get(position))
        groups.add(operation, [run.buffers[x] for x in taken], made, position in self._needed)

    @functools.cached_property
    def _start(self) -> list[tf.Operation]:
        """What a backward function waits for. Its first cotangent is not enough, as it may be constant."""
        forward, backward = self.joint.forward, tf.compat.v1.get_default_graph()
        if _END.of(forward) is None:
            gates = [op for (graph, _), x in self._groups.items() if graph is forward for op in x.close()]
            with forward.as_default(), forward.control_dependencies(gates):
                _END.put(forward, tf.constant(True, name="ended"))
        return [backward.get_operations()[0], tf.identity(_END.of(forward)).op]

    def _parted(self, op: Op, operation: tf.Operation) -> bool:
        """Keep oneDNN from merging a bias's gradient with its kernel's, if a gate might come between them."""
        cotangent, user = operation.inputs[0], self.run.ops[self.last_reads.get(op.outputs[0], 0)]
        if not user.is_backward or cotangent.shape.rank is None:
            return False
        with operation.graph.as_default(), tf.device(operation.device or None):
            tf_graphs.replace_input(operation, 0, tf.ensure_shape(cotangent, [None] * cotangent.shape.rank))
        return True

    def _detach(self, position: int, operation: tf.Operation) -> None:
        """Copy a small part of a tensor that would otherwise keep all of it."""
        run, op = self.run, self.run.ops[position]
        if (whole := self.joint.edges[op.number][operation.type == "Split"]) is None or not self.is_large(
            whole
        ):
            return
        buffer = run.buffers[whole]
        for value in op.outputs:
            if run.last_uses[value] > run.last_uses[buffer] and 2 * run.sizes[value] <= run.sizes[buffer]:
                with self.joint.forward.as_default(), tf.device(operation.device or None):
                    self.tensors[value] = views.apart(self.tensors[value])
                self._add(position, self.tensors[value].op, ())


class _Groups:
    """Runs the ops of one graph and device in groups. Within a group they may run side by side."""

    def __init__(self, graph: tf.Graph, device: str, room: int, first: Sequence[tf.Operation]) -> None:
        self.graph, self.device, self.room = graph, device, room
        # Each is kept twice: for all the ops, and for those alone that are needed. A caller's graph prunes
        # the others, unless something waits for them.
        self._gates: dict[bool, Sequence[tf.Operation]] = dict.fromkeys((False, True), first)
        self._ends = collections.defaultdict[bool, dict[tf.Operation, None]](dict)
        self._makers: dict[int, tf.Operation] = {}
        self._read, self._bytes = set[int](), 0

    def make_room(self, size: int, overwritten: int | None) -> None:
        """Prepare for an op that takes so many bytes, unless it can write over that buffer."""
        if overwritten is None or overwritten in self._read:
            if (self._ends or self._bytes) and self._bytes + size > self.room:
                self.close()
            self._bytes += size

    def add(self, op: tf.Operation, taken: Collection[int], made: Iterable[int], is_needed: bool) -> None:
        """Add an op that takes these buffers, and makes those."""
        makers = [self._makers[buffer] for buffer in taken if buffer in self._makers]
        if not makers:
            tf_graphs.add_controls(_gated_for(op), self._gates[is_needed])
        for kind in () if _may_be_merged(op) else {False, is_needed}:
            for maker in makers:
                self._ends[kind].pop(maker, None)
            self._ends[kind][op] = None
        self._makers |= dict.fromkeys(made, op)
        self._read.update(taken)

    def close(self) -> Sequence[tf.Operation]:
        """Have all the later ops wait for this group. Give what the needed ones will wait for."""
        if self._ends[False] == self._ends[True] and self._gates[False] == self._gates[True]:
            self._gates = dict.fromkeys(
                (False, True), self._gate(list(self._ends[True]) or self._gates[True])
            )
        else:
            self._gates = {kind: self._gate([*self._ends[kind], *gate]) for kind, gate in self._gates.items()}
        self._ends.clear()
        self._makers, self._read, self._bytes = {}, set(), 0
        return self._gates[True]

    def _gate(self, awaited: Sequence[tf.Operation]) -> Sequence[tf.Operation]:
        if len(awaited) < 2:
            return awaited
        with self.graph.device(self.device or None), self.graph.control_dependencies(awaited):
            return [tf_graphs.create_op(self.graph, "NoOp", [], name="gate")]


def _may_be_merged(op: tf.Operation) -> bool:
    """Tell whether oneDNN may make one op of this and its user. A gate between them would close a cycle."""
    return op.type in ("Conv2D", "Conv3D", "DepthwiseConv2dNative", "Pad", "Transpose")


def _gated_for(op: tf.Operation) -> tf.Operation:
    """Give the op that is to wait in this one's place.

    TensorFlow 2.22 optimizes none of a graph in which a cube waits, as `test_a_cube_is_optimized` shows.
    """
    if op.type != "Pow":
        return op
    with op.graph.as_default(), tf.device(op.device or None):
        tf_graphs.replace_input(op, 0, tf.identity(op.inputs[0]))
    return op.inputs[0].op
