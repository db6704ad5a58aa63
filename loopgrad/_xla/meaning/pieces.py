"""Compiles what can be compiled of a program that has to run as a graph.

XLA and TensorFlow's own kernels round differently. If the forward pass was compiled, a backward pass that
recomputed its values with the other kernels could take another branch, or find another winner.
"""

import itertools
from dataclasses import replace

import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._xla.meaning import checks, obstacles
from loopgrad._xla.meaning.draws import changes_draw


def grouped(program: Program) -> Program:
    """The program with a `PIECE` in place of each run of nodes that compile."""
    # Every piece has its own copy of a constant, since XLA picks its algorithms by their values.
    constants = {node.outputs[0]: node for node in program.nodes if node.type == "Const"}
    nodes, others = list(constants.values()), (node for node in program.nodes if node.type != "Const")
    for is_compiled, group in itertools.groupby(others, lambda node: compiles(node, program)):
        run = list(group)
        nodes += [_piece(run, constants, program)] if is_compiled else run
    return replace(program, nodes=tuple(nodes))


def compiles(node: Node, program: Program) -> bool:
    specs = [program.value_specs[name] for name in (*node.inputs, *node.outputs) if name]
    return (
        node.kind in (Kind.PURE, Kind.READ, Kind.DRAW)
        and all(s.shape.is_fully_defined() and s.dtype not in (tf.variant, tf.string) for s in specs)
        and all(spec.dtype != tf.resource for spec in node.specs)
        and not (ops.has(node, ops.ALIASES) and node.specs[0] == ops.TOKEN)
        and not changes_draw(node)
        and not obstacles.obstacle(node, program)
        and not checks.may_fail(node, program)
    )


def _piece(nodes: list[Node], constants: dict[str, Node], program: Program) -> Node:
    made = [name for node in nodes for name in node.outputs if name]
    taken = dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in made)
    inputs = tuple(name for name in taken if name not in constants)
    needed = set(program.outputs).union(*(node.inputs for node in set(program.nodes).difference(nodes)))
    outputs = tuple(name for name in made if name in needed)

    own = (*(constants[name] for name in taken if name in constants), *nodes)
    body = Program.of(own, inputs, program.specs_of(inputs), outputs)
    return replace(program.holder(ops.PIECE, inputs, outputs, (body,)), name=f"{nodes[0].name} piece")
