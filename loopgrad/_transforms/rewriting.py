"""Replaces single ops by others, which a rule writes with TensorFlow's own functions.

A rule takes the node and its inputs, and returns its results, or None if it does not apply to those shapes
and constants. It runs in a scratch graph, from which its ops are read back as nodes.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import spec_of
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program, plain_node

Rewritten = list[tf.Tensor] | None
Rule = Callable[..., Rewritten]
# A rule sees how integers of up to this many entries are computed, to this depth.
_INDEX_ENTRIES, _INDEX_DEPTH = 64, 6
_INDEX_OPS = {
    "AddV2",
    "Cast",
    "ConcatV2",
    "Identity",
    "Mul",
    "Neg",
    "Pack",
    "Range",
    "Reshape",
    "Shape",
    "StridedSlice",
    "Sub",
}


def as_it_is(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Apply the node's own op to these inputs."""
    graph = tf.compat.v1.get_default_graph()
    return tf_graphs.create_op(graph, node.type, inputs, attrs=dict(node.attrs), name=node.type).outputs


def behind_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """Write a `BARRIER` op from within a rule."""
    return tf.identity(tensor, ops.BARRIER)


def rewritten(program: Program, rule_for: Callable[[Node], Rule | None]) -> Program:
    """Replace each node that has a rule by the ops which that writes."""
    scratch, earlier = Scratch(program), dict[Hashable, tuple[Node, list[Node] | None]]()

    def rewrite(node: Node) -> list[Node]:
        if (rule := rule_for(node)) is None:
            return [node]
        if (key := (rule, _use(node, program))) not in earlier:
            earlier[key] = node, scratch.replacing(node, rule)
        first, nodes = earlier[key]
        return [node] if not nodes else nodes if first is node else _in_place_of(node, first, nodes)

    return program.rewritten(rewrite)


def _use(node: Node, program: Program) -> Hashable:
    """Give all that a rule sees of a node. It may look at how integers are computed."""
    specs = program.specs_of(node.inputs)
    if node.kind is not Kind.PURE or any(spec.dtype.is_integer for spec in specs):
        return node
    wiring = tuple(map(node.inputs.index, node.inputs)), tuple(map(bool, node.outputs))
    return node.type, node.attr_bytes, node.specs, specs, wiring


def _in_place_of(node: Node, first: Node, nodes: list[Node]) -> list[Node]:
    """Copy the `nodes` that replace `first`, for another node that is used in the same way."""
    names = dict(zip((*first.inputs, *first.outputs), (*node.inputs, *node.outputs)))

    def own(old: str) -> str:
        return node.name + old.removeprefix(first.name) if old not in names else names[old]

    place: dict[str, Any] = {"device": node.device, "controls": node.controls, "derived": node.derived}
    wired = (replace(n, inputs=tuple(map(own, n.inputs)), outputs=tuple(map(own, n.outputs))) for n in nodes)
    return [replace(n, name=node.name if n.name == first.name else own(n.name), **place) for n in wired]


class Scratch:
    """A graph that holds a tensor for each value of a program that a rule has asked for."""

    def __init__(self, program: Program) -> None:
        self._program, self._specs = program, dict(program.value_specs)
        self._tensors: dict[str, tf.Tensor] = {}
        self._names: dict[str, str] = {}

    @functools.cached_property
    def _graph(self) -> tf.Graph:
        return tf.Graph()

    def _tensor(self, name: str, depth: int = _INDEX_DEPTH) -> tf.Tensor:
        if name not in self._tensors:
            node, spec = self._program.producers.get(name), self._specs[name]
            is_small = depth and (spec.shape.num_elements() or math.inf) <= _INDEX_ENTRIES
            is_seen = node and (node.type == "Const" or (is_small and node.type in _INDEX_OPS))
            if node and spec.dtype.is_integer and is_seen:
                (tensor,) = as_it_is(node, *(self._tensor(operand, depth - 1) for operand in node.inputs))
                tensor.set_shape(spec.shape)
            else:
                tensor = tf.compat.v1.placeholder(spec.dtype, spec.shape)
            self._tensors[name], self._names[tensor.name] = tensor, name
        return self._tensors[name]

    def replacing(self, node: Node, rule: Rule) -> list[Node] | None:
        """Give the nodes that compute the outputs of `node` by `rule`."""
        with self._graph.as_default(), tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
            inputs = [self._tensor(name) for name in node.inputs]
            known = len(self._graph.get_operations())
            if (results := rule(node, *inputs)) is None:
                return None
        # No name from TensorFlow has a space, so the new ones differ from them all.
        nodes, prefix = [], f"{node.name} rewritten/"
        for op in self._graph.get_operations()[known:]:
            self._names |= {tensor.name: prefix + tensor.name for tensor in op.outputs}
            op_type = ops.BARRIER if op.name.startswith(ops.BARRIER) else op.type
            operands, outputs = (tuple(self._names[t.name] for t in each) for each in (op.inputs, op.outputs))
            specs = tuple(map(spec_of, op.outputs))
            attrs = FrozenDict(op.node_def.attr)
            nodes.append(Node(prefix + op.name, op_type, Kind.PURE, attrs, operands, outputs, specs))
        pairs = [(n, spec, self._names[t.name]) for n, spec, t in zip(node.outputs, node.specs, results) if n]
        nodes += [plain_node(name, "Identity", [result], spec) for name, spec, result in pairs]
        nodes[-1] = replace(nodes[-1], name=node.name)  # Other ops may wait for that.
        return [replace(n, device=node.device, controls=node.controls, derived=node.derived) for n in nodes]

    def beside(
        self, node: Node, name: str, spec: tf.TensorSpec, rule: Callable[..., list[tf.Tensor]]
    ) -> list[Node]:
        """Give the nodes that compute `name` from the inputs of `node`. A variable gives its value."""
        inputs, reads = node.inputs, []
        if node.kind in (Kind.READ, Kind.WRITE):
            value = self._specs[self._program.source(inputs[0])]
            if value.dtype == tf.resource:
                value = tf.TensorSpec(None, node.attrs["dtype" if "dtype" in node.attrs else "T"].type)
            reads = [plain_node(f"{name} value", "ReadVariableOp", inputs[:1], value, Kind.READ)]
            inputs, self._specs[reads[0].name] = (reads[0].name, *inputs[1:]), value
        nodes = self.replacing(plain_node(name, "", inputs, spec), lambda _, *given: rule(node, *given))
        return reads + (nodes or [])


def with_barriers(program: Program, names: Collection[str]) -> Program:
    """Put a barrier behind each of these values, so that XLA's CPU code computes it only once."""

    def rewrite(node: Node) -> Iterator[Node]:
        # Even a product may be computed twice, once another pass has written it entry by entry.
        is_computed_once = node.type in (ops.BARRIER, "Const")
        floats = {name: spec for name, spec in zip(node.outputs, node.specs) if spec.dtype.is_floating}
        loose = {name: spec for name, spec in floats.items() if name in names and not is_computed_once}
        outputs = tuple(f"{name} loose" if name in loose else name for name in node.outputs)
        yield replace(node, outputs=outputs) if loose else node
        yield from (plain_node(name, ops.BARRIER, [f"{name} loose"], spec) for name, spec in loose.items())

    return program.rewritten(rewrite)
