"""What the passes that rewrite single ops have in common.

A rule takes the node and its inputs, and writes the results with TensorFlow's ops. It runs when the node is
emitted, where most is known of shapes and constants, and gives None if it does not apply to those.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program

Expanded = list[tf.Tensor] | None
Rule = Callable[..., Expanded]


def as_it_is(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """The node's own op, on these inputs."""
    graph = tf.compat.v1.get_default_graph()
    return graph.create_op(node.type, list(inputs), attrs=dict(node.attrs), name=node.type).outputs


def expand(program: Program, rule_for: Callable[[Node], Rule | None]) -> Program:
    """The program with an expansion for each node that has a rule. An earlier pass's rule is tried first."""

    def rewrite(node: Node) -> list[Node]:
        if (rule := rule_for(node)) is None:
            return [node]
        earlier = node.expansion or (lambda *_: None)
        return [dataclasses.replace(node, expansion=lambda *args: earlier(*args) or rule(*args))]

    return program.rewritten(rewrite)


def before(node: Node, name: str, spec: tf.TensorSpec, rule: Callable[..., list[tf.Tensor]]) -> Node:
    """A node that makes the value `name` from the inputs of `node`. A variable gives its value."""
    kind = Kind.READ if node.kind in (Kind.READ, Kind.WRITE) else Kind.PURE
    return Node(
        name,
        "Expansion",
        kind,
        FrozenDict(),
        node.inputs,
        (name,),
        (spec,),
        expansion=lambda _, *inputs: rule(node, *inputs),
    )
