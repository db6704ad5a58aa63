"""Compiles what can be compiled of a program that has to run as a graph.

XLA and TensorFlow's own kernels round differently. If the forward pass was compiled, a backward pass that
recomputed its values with the other kernels could take another branch, or find another winner.
"""

import itertools
from collections.abc import Iterator

import tensorflow as tf

from loopgrad._lowering import checks, meaning
from loopgrad._tracing import costs, draws
from loopgrad._tracing.program import Node, Program
from loopgrad._tracing.stateful import Kind

# The type of a node whose body is compiled.
PIECE = "Piece"


def in_pieces(program: Program) -> Iterator[Node]:
    """The program's nodes, with a `PIECE` in place of each run of those that compile."""
    # Every piece has its own copy of a constant, since XLA picks its algorithms by their values.
    constants = {node.outputs[0]: node for node in program.nodes if node.type == "Const"}
    yield from constants.values()
    others = [node for node in program.nodes if node.type != "Const"]
    for compiles, run in itertools.groupby(others, lambda node: _compiles(node, program)):
        nodes = list(run)
        yield from [_piece(nodes, constants, program)] if compiles else nodes


def _compiles(node: Node, program: Program) -> bool:
    specs = [program.value_specs[name] for name in (*node.inputs, *node.outputs) if name]
    return (
        node.kind in (Kind.PURE, Kind.READ, Kind.DRAW)
        and all(s.shape.is_fully_defined() and s.dtype not in (tf.variant, tf.string) for s in specs)
        and all(spec.dtype != tf.resource for spec in node.specs)
        and (not draws.is_random(node) or draws.portable(node) is not None)
        and not meaning.obstacle(node, program)
        and not checks.may_fail(node, program)
    )


def _piece(nodes: list[Node], constants: dict[str, Node], program: Program) -> Node:
    made = [name for node in nodes for name in node.outputs if name]
    taken = dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in made)
    inputs = tuple(name for name in taken if name not in constants)
    needed = set(program.outputs).union(*(node.inputs for node in set(program.nodes).difference(nodes)))
    # A segment may keep the products.
    outputs = tuple(n for n in made if n in needed or program.producers[n].type in costs.PRODUCTS)

    def specs(names: tuple[str, ...]) -> tuple[tf.TensorSpec, ...]:
        return tuple(program.value_specs[name] for name in names)

    own = (*(constants[name] for name in taken if name in constants), *nodes)
    body = Program(own, inputs, inputs, specs(inputs), outputs)
    return Node(
        f"{nodes[0].name} piece", PIECE, Kind.NESTED, {}, inputs, outputs, specs(outputs), bodies=(body,)
    )
