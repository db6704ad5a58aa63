"""Gives a seeded op the plain program's numbers where its runs cannot be counted ahead.

The op then keeps a state of its own in the forward pass, and becomes a stored op. Of a uniform or a normal
draw only the position of the generator is kept, as by `keep`, from which both passes compute the numbers.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tf_private import tf_graphs
from loopgrad._emitting import streams
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program, plain_node

# The seeds that replace those which TensorFlow has handed out in a body, in order.
Seeds = tuple[tuple[int, int], ...]


def seeded(program: Program, runs_once: bool = True) -> Iterator[tuple[Node, bool]]:
    """Yield the seeded draws that XLA does not run, and whether each gives the plain numbers as it is."""
    for node in program.nodes:
        if node.kind is Kind.DRAW and node.is_seeded:
            yield node, node.is_counted and runs_once
        for body in () if node.is_compiled_call else node.bodies:
            yield from seeded(body, runs_once and ops.has(node, ops.CALL))


def callers_seeds(node: Node, seeds: Seeds, is_nested: bool) -> tuple[int, int] | None:
    """Pick the seeds that a draw would have been handed in the caller's graph, unless it has its own.

    A draw in the kernel of a nested `recompute` or its like has taken one of the body's seeds.
    """
    second = node.attrs["seed2"].i
    if 0 <= second - tf_graphs.FIRST_NOTED_SEED < len(seeds):
        return seeds[second - tf_graphs.FIRST_NOTED_SEED]
    return seeds[second % tf.int32.max] if seeds and not (is_nested or node.seeds or node.derived) else None


def stored(
    node: Node, site_of: Callable[[Hashable], int], seeds: Seeds, is_nested: bool = False
) -> list[Node]:
    """Rewrite the seeded draws in `node` as stored ops. `site_of` numbers an op by its path of names."""
    if node.bodies and not node.is_compiled_call:

        def within(number: int, body: Program) -> Program:
            return body.rewritten(
                lambda inner: stored(inner, lambda path: site_of((node.name, number, path)), seeds, True)
            )

        return [replace(node, bodies=tuple(within(*each) for each in enumerate(node.bodies)))]
    if not (node.kind is Kind.DRAW and node.is_seeded):
        return [node]
    pair = callers_seeds(node, seeds, is_nested) or (node.attrs["seed"].i, node.attrs["seed2"].i)
    log = replace(node, kind=Kind.STORED, site=site_of(node.name), seeds=None, is_counted=False)
    if node.derived or node.type not in streams.TYPES:
        attrs = {name: tf.compat.v1.AttrValue(i=seed) for name, seed in zip(("seed", "seed2"), pair)}
        return [replace(log, attrs=FrozenDict({**node.attrs, **attrs}))]
    names, spec = (f"{node.name} count", f"{node.name} stream"), tf.TensorSpec([], tf.int64)
    now = tuple(f"{name} now" for name in names)
    position = Node(now[0], ops.POSITION, Kind.ONCE, FrozenDict(), node.inputs[:1], now, (spec, spec))
    keeps = (
        replace(plain_node(n, ops.KEEP, [x], spec, Kind.KEPT), site=site_of(n)) for n, x in zip(names, now)
    )
    kind = FrozenDict({"draw": tf.compat.v1.AttrValue(s=node.type.encode())})
    draw = replace(log, type=ops.DRAW_AT, kind=Kind.PURE, attrs=kind, inputs=(*names, *node.inputs), site=0)
    return [replace(each, seeds=pair) for each in (position, *keeps, draw)]
