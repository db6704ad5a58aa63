"""Compiles what can be compiled of a program that has to run as a graph.

So one op does not keep a whole body from XLA. It also serves a backward pass whose forward pass was compiled:
with kernels that round differently, that could take another branch, or find another winner.
"""

import collections
from dataclasses import replace

import tensorflow as tf

from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._xla.meaning import checks, front_end, obstacles
from loopgrad._xla.meaning.draws import changes_draw

# Ops that do not round are compiled only if so many stand together.
_FEWEST_EXACT_OPS = 8
# So many bytes may pass between the stages of any program.
_PASSING_BYTES = 2**20
_MOVING = {"BroadcastTo", "ConcatV2", "Fill", "Pack", "ReadVariableOp", "StridedSlice", "Tile", "Transpose"}


def grouped(program: Program) -> Program:
    """Put as few `PIECE`s as possible in place of the nodes that compile."""
    nodes, names = list(_constants(program).values()), dict[str, str]()
    for is_compiled, group in stages(program):
        if is_compiled:
            piece = holding(group, program)
            names |= {node.name: piece.name for node in group}
            group = [piece]
        nodes += (replace(node, controls=tuple(names.get(x, x) for x in node.controls)) for node in group)
    return replace(program, nodes=tuple(nodes))


def stages(program: Program) -> list[tuple[bool, list[Node]]]:
    """Sort the nodes into groups that can run in turn, and tell of each whether to compile it.

    Even stages are compiled. Each node goes into the first stage of its kind that has all it needs, until
    what passes between the stages is as large as all that the program holds at once in its own order.
    """
    found, reached = collections.defaultdict[int, list[Node]](list), dict[str, int]()
    static, room = front_end.static_values(program), max(sizes.peak_bytes(program), _PASSING_BYTES)
    first = last_effect = passing = 0
    for node in (node for node in program.nodes if node.type != "Const" or node.controls):
        is_ordered = node.kind not in (Kind.PURE, Kind.DRAW)
        needs = (reached.get(name, 0) for name in (*node.inputs, *node.controls))
        stage = max([first, last_effect * is_ordered, *needs])
        has_constants = static.issuperset(front_end.shape_operands(node, program))
        stage += stage % 2 == (compiles(node, program) and has_constants)
        found[stage].append(node)
        reached |= dict.fromkeys(filter(None, (node.name, *node.outputs)), stage)
        last_effect = stage if is_ordered else last_effect
        passing += sizes.total(
            program.specs_of(x for x in node.inputs if first <= reached.get(x, -1) < stage)
        )
        if passing > room:
            first, passing = max(found), 0
    return [(stage % 2 == 0 and _is_worth_it(found[stage], program), found[stage]) for stage in sorted(found)]


def _is_worth_it(nodes: list[Node], program: Program) -> bool:
    def rounds(node: Node) -> bool:
        specs = program.specs_of(filter(None, (*node.inputs, *node.outputs)))
        return node.type not in _MOVING | ops.VIEWS and any(spec.dtype in ops.INEXACT for spec in specs)

    return any(map(rounds, nodes)) or sum(node.type not in ops.VIEWS for node in nodes) >= _FEWEST_EXACT_OPS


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


def _constants(program: Program) -> dict[str, Node]:
    return {node.outputs[0]: node for node in program.nodes if node.type == "Const" and not node.controls}


def holding(nodes: list[Node], program: Program) -> Node:
    """Make the `PIECE` that runs these nodes. It has its own constants, by which XLA picks its algorithms."""
    constants = _constants(program)
    made, members = dict.fromkeys(x for node in nodes for x in node.outputs if x), set(nodes)
    taken = dict.fromkeys(name for node in nodes for name in node.inputs if name and name not in made)
    inputs = tuple(name for name in taken if name not in constants)
    needed = set(program.outputs).union(*(node.inputs for node in program.nodes if node not in members))
    outputs = tuple(name for name in made if name in needed)
    own = (*(constants[name] for name in taken if name in constants), *nodes)
    body = Program.of(own, inputs, program.specs_of(inputs), outputs)
    controls = {name for node in nodes for name in node.controls}.difference(node.name for node in nodes)
    piece = program.holder(ops.PIECE, inputs, outputs, (body,))
    return replace(piece, name=f"{nodes[0].name} piece", controls=tuple(sorted(controls)))
