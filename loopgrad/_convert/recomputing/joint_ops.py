"""Reads the ops of a function and of its gradient as one schedule, in the order in which they were made."""

import collections
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.notes import Mark
from loopgrad._base.target import Target
from loopgrad._base.tensors import spec_of
from loopgrad._convert import copying
from loopgrad._convert.recomputing import nested_bytes
from loopgrad._convert.traced_ops import has_effects
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Gradient, Node, Program
from loopgrad._planner import costs
from loopgrad._schedules.recomputing.run import Op, Repeat, Run
from loopgrad._tracing import reader
from loopgrad._transforms.inference import FOLDED_ENTRIES
from loopgrad._transforms.sampling import Sample
from loopgrad._xla.meaning import front_end

_GIVEN = "Const", "Placeholder"
# What these give is no working memory, but the weights and the batch.
_READS = "IteratorGetNext", "ReadVariableOp"
# A plan for unknown lengths should suit those at which memory runs out, which are more than their symbols.
_ABOVE_SYMBOLS = 2
# These take shapes. Another op's integers count as indices if over so many large ops in a row make them.
_SHAPED = {"BroadcastTo", "Fill", "MirrorPad", "OneHot", "Pad", "PadV2", "Range", "Reshape", "Tile", "TopKV2"}
_SHAPING_OPS = 6


class JointOps:
    """Numbers the `operations`, each of which follows those that it needs, and their results.

    Args:
      backward: Those of them that belong to a gradient.
      results: The tensors that outlast them.
      captured: For the input of a backward function, the forward tensor that it stands for.
    """

    def __init__(
        self,
        operations: Sequence[tf.Operation],
        backward: Collection[tf.Operation],
        results: Sequence[tf.Tensor],
        captured: Mapping[tf.Operation, tf.Tensor],
        target: Target,
    ) -> None:
        self.captured, self.target = captured, target
        self.operations = [op for op in operations if op.type not in _GIVEN]
        self.forward: tf.Graph = operations[0].graph
        self.tensors = [tensor for op in self.operations for tensor in op.outputs]
        self._values = {id(tensor): value for value, tensor in enumerate(self.tensors)}
        # For each op, the value of each input, or None if no op computes it.
        self.edges = [tuple(map(self.value_of, op.inputs)) for op in self.operations]
        self.specs = [spec_of(tensor) for tensor in self.tensors]
        is_static = all(spec.shape.is_fully_defined() for spec in self.specs)
        self._sample = None if is_static else Sample(self._whole)
        # The values whose sizes are guesses.
        self.guessed = set[int]()
        # The buffers that an op hands on which cannot run again, each with that op.
        self.pinned: dict[int, tf.Operation] = {}
        self.run = self._run(backward, set(self.values_of(results)))

    @functools.cached_property
    def is_known(self) -> bool:
        """Whether the sizes of most of what waits for the gradient are known."""
        guessed = sum(self.run.sizes[buffer] for buffer in self.run.waiting if buffer in self.guessed)
        return 2 * guessed <= self.run.waiting_bytes

    @functools.cached_property
    def _whole(self) -> Program:
        return self._program(range(len(self.operations)))

    def shaping(self) -> set[int]:
        """Find the values that shapes may come from. XLA needs those while it compiles, unlike an index."""
        program, run, depths = self._whole, self.run, collections.Counter[int | None]()
        values = {self._name(tensor): value for value, tensor in enumerate(self.tensors)}
        for op in (op for op in run.ops if not ops.has(self.operations[op.number], ops.MEASURES)):
            depth = max((depths[x] for x in op.inputs), default=0)
            depths.update({x: depth + (run.sizes[x] > run.large_bytes) for x in op.outputs})
        operands = (
            name
            for node in program.nodes
            for name in (node.inputs if node.kind is Kind.NESTED else front_end.shape_operands(node, program))
            if sizes.entries(program.value_specs[name]) <= FOLDED_ENTRIES
            and (node.type in _SHAPED or depths[values.get(name)] <= _SHAPING_OPS)
        )
        return {values[name] for name in program.before(operands, ops.MEASURES) if name in values}

    def value_of(self, tensor: tf.Tensor) -> int | None:
        return self._values.get(id(self.captured.get(tensor.op, tensor)))

    def values_of(self, tensors: Sequence[tf.Tensor]) -> list[int]:
        return [value for value in map(self.value_of, tensors) if value is not None]

    def _name(self, tensor: tf.Tensor) -> str:
        return str(id(self.captured.get(tensor.op, tensor)))

    def _program(self, numbers: Sequence[int]) -> Program:
        """Write some of the ops as a program. Two graphs may use one name, so each value gets a new one."""
        chosen = [self.operations[number] for number in numbers]
        made = {id(tensor) for op in chosen for tensor in op.outputs}
        taken = (self.captured.get(tensor.op, tensor) for op in chosen for tensor in op.inputs)
        given = {id(tensor): tensor for tensor in taken if id(tensor) not in made}.values()
        constants = [t.op for t in given if t.op.type == "Const" and sizes.entries(t) <= FOLDED_ENTRIES]
        inputs = [t for t in given if t.op.type != "Const" or sizes.entries(t) > FOLDED_ENTRIES]
        nodes = list(map(self._node, constants + chosen))
        return Program.of(nodes, list(map(self._name, inputs)), map(spec_of, inputs), ())

    def _node(self, op: tf.Operation) -> Node:
        inputs, outputs = (tuple(map(self._name, tensors)) for tensors in (op.inputs, op.outputs))
        if ops.facts_of(op.type).kind is Kind.NESTED or op.type not in reader.RAW_OPS:
            shapes = nested_bytes.LIKELY_SHAPES.of(op) or [tensor.shape for tensor in op.outputs]
            specs = tuple(tf.TensorSpec(shape, tensor.dtype) for shape, tensor in zip(shapes, op.outputs))
            return Node(str(id(op)), op.type, Kind.NESTED, FrozenDict(), inputs, outputs, specs)
        attrs = FrozenDict({name: attr for name, attr in op.node_def.attr.items() if name[0] != "_"})
        kind = ops.kind_of(op.type, op.op_def.is_stateful)
        return Node(str(id(op)), op.type, kind, attrs, inputs, outputs, tuple(map(spec_of, op.outputs)))

    def _size(self, value: int, largest_input: int) -> int:
        spec = self.specs[value]
        if spec.dtype in (tf.variant, tf.resource, tf.string):
            return 0
        if self._sample and not spec.shape.is_fully_defined():
            spec = self._sample.program.value_specs[self._name(self.tensors[value])]
            if spec.shape.rank is None or self._sample.symbols.within(list(spec.shape)):
                self.guessed.add(value)
                return largest_input if spec.shape.rank is None else _ABOVE_SYMBOLS * sizes.size(spec)
        return sizes.size(spec)

    def _run(self, backward: Collection[tf.Operation], results: set[int]) -> Run:
        buffers, held, ties = list(range(len(self.tensors))), [0] * len(self.tensors), dict[int, Any]()
        numbers = {op: number for number, op in enumerate(self.operations)}
        used = results.union(*self.edges)
        found, first, last_effect = list[Op](), 0, tuple[int, ...]()
        for number, (op, edges) in enumerate(zip(self.operations, self.edges)):
            inputs = tuple(value for value in edges if value is not None)
            outputs = tuple(range(first, first := first + len(op.outputs)))
            read = max((held[buffers[value]] for value in inputs), default=0)
            is_view, repeat = op.type in ops.VIEWS, _repeat(op)
            for position, value in enumerate(outputs):
                if is_view and (source := edges[position]) is not None:
                    buffers[value] = buffers[source]
                    if repeat is Repeat.NEVER and value in used:
                        self.pinned[buffers[value]] = op
                elif not (is_view or op.type in _READS or nested_bytes.is_checkpoint(op, position)):
                    held[value] = self._size(value, read)
            for value, size in (
                zip(outputs, nested_bytes.wrapped_bytes(op)) if ops.has(op, ops.BRANCH) else ()
            ):
                held[value] += size
            written = sum(held[value] for value in outputs)
            compared = {ties.get(buffers[value]) for value in inputs}
            if ops.has(op, ops.EXTREME) and edges[0] is not None:
                ties[outputs[0]] = buffers[edges[0]]
            elif ops.has(op, ops.ELEMENTWISE) and not is_view and len(compared) == 1 and None not in compared:
                ties[outputs[0]] = compared.pop()
            seconds = (
                self.target.seconds_per_op
                + self.target.seconds_per_byte * (read * (not is_view) + written) / 2
            )
            scratch = nested_bytes.held_by(op)
            if _is_costly(op):
                program = self._sample.program if self._sample else self._program([number])
                node = program.producers[self._name(op.outputs[0])]
                seconds = max(seconds, costs.node_seconds(node, program, self.target))
                scratch = costs.scratch_bytes(node, program, self.target)
            after = tuple(numbers[other] for other in _awaited(op) if other in numbers)
            if has_effects(op):  # TensorFlow will put these in the order in which they were made.
                after, last_effect = after + last_effect, (number,)
            overwrites = not is_view and (ops.has(op, ops.ELEMENTWISE) or op.type == "BiasAdd")
            found.append(
                Op(
                    number,
                    inputs,
                    outputs,
                    seconds,
                    repeat,
                    op in backward,
                    scratch,
                    after,
                    overwrites=overwrites,
                )
            )
        ties = {maximum: other for maximum, other in ties.items() if self.tensors[maximum].op not in backward}
        return Run(self._with_early_shapes(_outermost(found)), buffers, held, results, self.pinned, ties)

    def _with_early_shapes(self, found: list[Op]) -> list[Op]:
        """Have the forward pass measure its own tensors, so that none waits for that alone."""
        makers = {value: op for op in found for value in op.outputs}
        moved = collections.defaultdict[int, list[Op]](list)
        for op in found:
            sources = [makers[value] for value in op.inputs]
            is_measure = self.operations[op.number].type in ops.SHAPES
            is_early = op.is_backward and sources and not (op.after or any(x.is_backward for x in sources))
            if is_measure and is_early and not self._takes_cotangent(op.number):
                moved[max(each.number for each in sources)].append(op)
        gone = {op.number for each in moved.values() for op in each}
        early = ([op, *(each._replace(is_backward=False) for each in moved[op.number])] for op in found)
        return [each for group in early if group[0].number not in gone for each in group]

    def _takes_cotangent(self, number: int) -> bool:
        """Tell whether an op of a backward function takes a tensor that the forward one does not have."""
        return bool(self.captured) and any(t.op not in self.captured for t in self.operations[number].inputs)


def _outermost(found: list[Op]) -> list[Op]:
    """Count a gradient as part of the forward pass if a later gradient depends on it."""
    groups = [list(group) for _, group in itertools.groupby(found, lambda op: op.is_backward)]
    needed = set[int]()
    for group in reversed(groups):
        if group[0].is_backward and any(not needed.isdisjoint(op.outputs) for op in group):
            group[:] = [op._replace(is_backward=False) for op in group]
        for op in reversed(group):
            if op.is_backward or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
    return [op for group in groups for op in group]


def _awaited(op: tf.Operation) -> list[tf.Operation]:
    """List the control dependencies of an op and of its constants."""
    constants = (each for each in (*(t.op for t in op.inputs), *op.control_inputs) if each.type in _GIVEN)
    return [*op.control_inputs, *(other for constant in constants for other in _awaited(constant))]


def _is_costly(op: tf.Operation) -> bool:
    return op.type.startswith(ops.CONVOLUTIONS) or ops.has(op, ops.PRODUCT | ops.FACTORISES | ops.RANDOM)


def _repeat(op: tf.Operation) -> Repeat:
    """Tell whether an op may run again.

    A count might come out otherwise. A custom gradient on a copy would get its cotangent in two parts, were
    it differentiated in turn. Reading a variable that has sparse updates copies it, and that copy would wait.
    """
    is_pure = ops.kind_of(op.type, op.op_def.is_stateful) is Kind.PURE and op.type in reader.RAW_OPS
    if not is_pure or op.type in ops.COUNTING or Mark.KEEP.is_on(op) or "PyFunc" in op.type:
        return Repeat.NEVER
    if any(tensor.dtype in (tf.variant, tf.resource, tf.string) for tensor in (*op.inputs, *op.outputs)):
        return Repeat.NEVER
    if op.type.startswith("Gather") and op.inputs[0].op.type == "ReadVariableOp":
        return Repeat.NEVER
    origin = reader.gradient_of(op)
    if origin.is_custom or (origin is Gradient.TRUSTED and not copying.can_be_copied(op)):
        return Repeat.NEVER
    return Repeat.COSTLY if _is_costly(op) or op.type not in ops.FACTS else Repeat.CHEAP
