"""The ops that have been added to a graph, as a program that leads back to them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import is_inexact, spec_of
from loopgrad._convert import copying
from loopgrad._convert.copying import Definition
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._tracing import connections, reader
from loopgrad._transforms.inference import FOLDED_ENTRIES
from loopgrad._transforms.sampling import Sample


class TracedOps:
    """Reads the ops from position `start` on, as far as effects or the `outputs` need them."""

    def __init__(self, start: int, outputs: Sequence[tf.Tensor]) -> None:
        graph = tf.compat.v1.get_default_graph()
        # A small tensor that a function closes over is a constant in its graph, and yet gets a gradient.
        captured = {tensor.op for tensor in graph.internal_captures if is_inexact(tensor.dtype)}
        operations = graph.get_operations()
        own = [op for op in operations[start:] if not (_is_given(op) or op in captured)]
        given = set(operations).difference(own)
        needed = set(reader.ancestors([*filter(has_effects, own), *(t.op for t in outputs)], given))
        self.operations = reader.ancestors([op for op in own if op in needed], given)
        self.outputs = list(outputs)
        self.edges = {op: tuple(tensor.name for tensor in op.inputs) for op in self.operations}
        taken = [*(tensor for op in self.operations for tensor in op.inputs), *outputs]
        inputs = {tensor.name: tensor for tensor in taken if tensor.op in given}
        self.tensors = inputs | {tensor.name: tensor for op in self.operations for tensor in op.outputs}
        self._used, self._reader = {tensor.name for tensor in taken}, reader.Reader(refuses=False)
        nodes, last_effect = [], tuple[str, ...]()
        for op in self.operations:
            controls = tuple(
                other.name for other in op.control_inputs if not is_pure(other) or not other.outputs
            )
            # TensorFlow will put the effects in the order in which they were made.
            nodes.append(replace(self._node(op), controls=controls + last_effect * has_effects(op)))
            last_effect = (op.name,) if has_effects(op) else last_effect
        self.program = Program.of(
            nodes, list(inputs), map(spec_of, inputs.values()), (t.name for t in outputs)
        )
        self.sample = Sample(self.program)
        # The tensors to which a gradient may have to go on.
        variable = {
            name: tensor
            for name, tensor in inputs.items()
            if tensor.op.type != "Const" or tensor.op in captured
        }
        self.varying = set(connections.sources(variable, [t for op in self.operations for t in op.outputs]))

    def _node(self, op: tf.Operation) -> Node:
        inputs, outputs, specs = (
            self.edges[op],
            tuple(t.name for t in op.outputs),
            tuple(map(spec_of, op.outputs)),
        )
        if ops.facts_of(op.type).kind is Kind.NESTED or Mark.KEEP.is_on(op) or not copying.can_be_copied(op):
            return Node(op.name, op.type, Kind.NESTED, FrozenDict(), inputs, outputs, specs)
        node = self._reader.single(op)
        used = [i for i, name in enumerate(outputs) if name in self._used]
        if op.type == "IdentityN" and len(used) == 1 and _are_before(op.inputs, op.inputs[i := used[0]]):
            # It gives a custom gradient to a function of the other inputs.
            single = {"inputs": (inputs[i],), "outputs": (outputs[i],), "specs": (specs[i],)}
            return replace(node, type="Identity", attrs=FrozenDict(), **single)  # type: ignore[arg-type]
        return replace(node, kind=Kind.NESTED) if op.type not in reader.RAW_OPS else node

    def definition(self, results: Iterable[str], inside: Collection[str]) -> Definition:
        """Collect the ops that compute `results` by way of the values `inside`, and of shapes."""
        sample, found = self.sample, Definition([], {}, {})
        pending, taken = list(results), set[tf.Operation]()
        for name in pending:
            op = self.tensors[name].op
            if name in sample.certain:
                found.constants[name] = np.asarray(sample.program.constant(name))
            elif op not in self.edges or not (name in inside or sample.is_folded(name) or op.type == "Const"):
                found.inputs[name] = self.tensors[name]
            elif op not in taken:
                taken.add(op)
                pending += self.edges[op]
        found.operations.extend((op, self.edges[op]) for op in self.operations if op in taken)
        return found


def is_pure(op: tf.Operation) -> bool:
    return ops.kind_of(op.type, op.op_def.is_stateful) is Kind.PURE


def has_effects(op: tf.Operation) -> bool:
    return op.op_def.is_stateful and ops.facts_of(op.type).kind is not Kind.DRAW


def _is_given(op: tf.Operation) -> bool:
    return op.type == "Placeholder" or (
        op.type == "Const" and op.outputs[0].shape.num_elements() > FOLDED_ENTRIES
    )


def _are_before(tensors: Iterable[tf.Tensor], last: tf.Tensor) -> bool:
    """Tell whether `last` is computed from all these tensors, none of which is a variable's handle."""
    missing = {tensor.op for tensor in tensors if tensor.op.type != "Const"}
    pending, seen = [last.op], {last.op}
    for op in pending:
        missing.discard(op)
        if not missing:
            return all(tensor.dtype != tf.resource for tensor in tensors)
        new = {tensor.op for tensor in op.inputs} - seen
        seen |= new
        pending += new
    return False
