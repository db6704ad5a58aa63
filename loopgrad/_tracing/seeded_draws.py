"""Gives a seeded op the plain program's numbers where its runs cannot be counted ahead.

The op then keeps a state of its own in the forward pass, and becomes a stored op. Of a uniform or a normal
draw only the position of the generator is kept, as by `keep`, from which both passes compute the numbers.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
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


def stored(node: Node, site_of: Callable[[Hashable], int], seeds: Seeds = ()) -> list[Node]:
    """Rewrite the seeded draws in `node` as stored ops. `site_of` numbers an op by its path of names."""
    if node.bodies and not node.is_compiled_call:

        def within(number: int, body: Program) -> Program:
            return body.rewritten(
                lambda inner: stored(inner, lambda path: site_of((node.name, number, path)))
            )

        return [replace(node, bodies=tuple(within(*each) for each in enumerate(node.bodies)))]
    if not (node.kind is Kind.DRAW and node.is_seeded):
        return [node]
    pair = node.attrs["seed"].i, node.attrs["seed2"].i
    pair = seeds[pair[1] % tf.int32.max] if seeds and not (node.seeds or node.derived) else pair
    log = replace(node, kind=Kind.STORED, site=site_of(node.name), seeds=None, is_counted=False)
    if node.derived or node.type not in streams.TYPES:
        attrs = {name: tf.compat.v1.AttrValue(i=seed) for name, seed in zip(("seed", "seed2"), pair)}
        return [replace(log, attrs=FrozenDict({**node.attrs, **attrs}))]
    name, spec = f"{node.name} position", tf.TensorSpec([], tf.int64)
    position = plain_node(f"{name} now", ops.POSITION, node.inputs[:1], spec, Kind.ONCE)
    keep = replace(plain_node(name, ops.KEEP, [position.name], spec, Kind.KEPT), site=log.site)
    kind = FrozenDict({"draw": tf.compat.v1.AttrValue(s=node.type.encode())})
    draw = replace(log, type=ops.DRAW_AT, kind=Kind.PURE, attrs=kind, inputs=(name, *node.inputs), site=0)
    return [replace(each, seeds=pair) for each in (position, keep, draw)]
