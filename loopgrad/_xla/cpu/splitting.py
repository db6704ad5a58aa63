"""Finds where it pays XLA's CPU code to compute a tensor in slices. `split` proves and writes them."""

import collections
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np
import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._base.tensors import are_known
from loopgrad._ir import ops, sizes
from loopgrad._ir.axes import axes_of
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program, constant_node, plain_node
from loopgrad._ir.pruning import without_unused
from loopgrad._transforms import split

# The smallest sum that is taken in lanes, and the longest last axis.
_LANE_ENTRIES, MOST_LANES = 2**14, 4
# A product of this many caches is added in panels. A narrower panel spends its time packing the other factor.
_PANELED_CACHES, _NARROWEST_PANEL = 4, 32
# There are no more tiles than keeps a sum over them from drifting.
_MOST_TILES = 256
# On one core a tile holds no more than this, so that XLA does not share its ops out among the others.
_ONE_CORE_TILE_BYTES = 2**18
# A tensor that is so many times smaller than the largest counts as small, and may be a result of the tiles.
_SMALLER = 16


def in_lanes(program: Program) -> Program:
    """Compute a sum of a large tensor with a short last axis, such as differences of points, lane by lane.

    XLA vectorizes along the last axis, so it crawls over one of length 3. This serves tensors that are made
    from smaller ones by broadcasting and elementwise ops.
    """
    specs, written = program.value_specs, set[str]()

    def entries(name: str) -> int:
        return sizes.entries(specs[name], sizes.ASSUMED_LENGTH)

    def region(total: Node) -> list[Node] | None:
        nodes, pending = {total}, [total.inputs[0]]
        for name in pending:
            shape, node = specs[name].shape, program.producers.get(name)
            if shape.rank is None:
                return None
            is_small = not shape.rank or shape[-1] in (1, None) or entries(name) < entries(pending[0])
            if is_small or node in nodes:
                continue
            # What stands behind a barrier must not be computed a second time.
            is_cheap = node and (ops.has(node, ops.ELEMENTWISE) or node.type in ("BroadcastTo", "Tile"))
            if node is None or node.type == ops.BARRIER or not is_cheap:
                return None
            nodes.add(node)
            pending += node.inputs if ops.has(node, ops.ELEMENTWISE) else node.inputs[:1]
        return [node for node in program.nodes if node in nodes]

    def rewrite(node: Node) -> list[Node]:
        spec = specs[node.inputs[0]] if node.type == "Sum" else None
        lanes = spec.shape[-1] if spec and spec.shape.rank and spec.dtype in ops.FULL else None
        if spec is None or not 1 < (lanes or 0) <= MOST_LANES:
            return [node]
        nodes = region(node) if entries(node.inputs[0]) >= max(_LANE_ENTRIES, 1) else None
        if not (proof := nodes and split.slicing(program, nodes, {node.inputs[0]: spec.shape.rank - 1})):
            return [node]
        # Several sums may share their lanes.
        new = [each for each in split.unrolled(proof, node.outputs[0]) if each.name not in written]
        written.update(each.name for each in new)
        return new

    program = program.rewritten(rewrite)
    return without_unused(_squeezed(program, written)) if written else program


def _squeezed(program: Program, lanes: set[str]) -> Program:
    """Drop the last axis of length 1 from the lanes. With it, XLA in 2.22 takes five times as long."""
    flat, last = dict[str, str](), tf.compat.v1.AttrValue(list=tf.compat.v1.AttrValue.ListValue(i=[-1]))

    def rewrite(node: Node) -> Iterator[Node]:
        is_sum = node.type == "Sum"
        given = node.inputs[:1] if is_sum else node.inputs
        shape = program.shapes(given if is_sum else node.outputs)[0] if node.name in lanes else None
        if shape is None or shape[-1:] != [1] or not (is_sum or ops.has(node, ops.ELEMENTWISE)):
            yield node
            return
        for name, spec in ((name, program.value_specs[name]) for name in given if name not in flat):
            flat[name] = f"{name} flat" if spec.shape.rank else name
            squeezed = tf.TensorSpec(spec.shape[:-1], spec.dtype)
            if spec.shape.rank:
                yield plain_node(flat[name], "Squeeze", [name], squeezed, squeeze_dims=last)
        (name,), (spec,), inputs = node.outputs, node.specs, [flat[name] for name in given]
        if is_sum:
            axes = np.reshape(cast(Any, program.constant(node.inputs[1])), -1) % shape.rank
            yield (others := constant_node(f"{name} axes", axes[axes < shape.rank - 1]))
            inputs.append(others.name)
            if shape.rank - 1 in axes and not node.flag("keep_dims"):
                yield replace(node, inputs=tuple(inputs))
                return
        flat[name], squeezed = f"{name} flat", tf.TensorSpec(spec.shape[:-1], spec.dtype)
        yield replace(node, name=flat[name], inputs=tuple(inputs), outputs=(flat[name],), specs=(squeezed,))
        yield (axis := constant_node(f"{name} axis", np.array(-1, np.int32)))
        yield plain_node(name, "ExpandDims", [flat[name], axis.name], spec)

    return program.rewritten(rewrite)


def in_panels(program: Program, target: Target) -> Program:
    """Add a large matrix product to a running sum one panel at a time, so that it never exists whole.

    The gradient of a large weight matrix is such a product at every step. A GPU's library adds it in place.
    """

    def terms(name: str) -> Iterator[tuple[str, list[Node]]]:
        """Yield the terms of a sum, each with the nodes that make it if it is a product."""
        nodes, spec, node = list[Node](), program.value_specs[name], program.producers.get(name)
        copies = "Identity", "Cast", "Reshape"
        while node and node.type in copies and program.shapes(node.inputs)[0] == spec.shape:
            nodes, node = [node, *nodes], program.producers.get(node.inputs[0])
        if node and node.type == "AddN" and all(each.specs[0] == spec for each in (node, *nodes)):
            yield from itertools.chain(*map(terms, node.inputs))
        else:
            is_product = node and ops.has(node, ops.PRODUCT) and "Conv" not in node.type
            yield name, [node, *nodes] if node and is_product else []

    def rewrite(node: Node) -> Iterator[Node]:
        spec = node.specs[0] if node.type == "AddN" and node.inputs[0] in program.inputs else None
        is_large = spec is not None and spec.shape.rank == 2 and spec.shape.is_fully_defined()
        if spec is None or not is_large or sizes.size(spec) < _PANELED_CACHES * target.cached_bytes:
            yield node
            return
        (height, width), entries, total = spec.shape, target.cached_bytes // spec.dtype.size, node.inputs[0]
        # Scatters update whole rows, so panels of columns need each row to fold into equal pieces.
        columns = width > height and sizes.dividing(width, max(entries // height, _NARROWEST_PANEL))
        size = columns or min(max(entries // width, _NARROWEST_PANEL), height)
        for i, (name, nodes) in enumerate(itertools.chain(*map(terms, node.inputs[1:]))):
            proof = nodes and split.slicing(program, nodes, {name: int(bool(columns))})
            added = plain_node(new := f"{node.name} term {i}", "AddV2", [total, name], spec)
            added = split.looped(proof, [name], split.Looping(size), total)[0] if proof else added
            yield replace(added, name=new, outputs=(total := new,))
        yield plain_node(node.outputs[0], "Identity", [total], spec)

    new = program.rewritten(rewrite)
    return program if new is program else without_unused(new)


def in_tiles(program: Program, target: Target) -> Program:
    """Compute large tensors that are made from small ones, and reduced to small ones, a few rows at a time.

    XLA writes each such tensor to memory before it reduces it. A tile stays in cache, gradient included.
    """
    found = {name: sizes.size(spec) for name, spec in program.value_specs.items() if name}
    least = max(target.cached_bytes, max(found.values(), default=0) // _SMALLER)
    large = {name for name, size in found.items() if size >= least}
    tried = set[Node]()
    for seed in program.nodes:
        if seed not in tried and large.intersection(seed.outputs) and _is_simple(seed, program):
            members = {seed}
            later = _grow(members, large, program)
            tried |= members
            if later is not None and (tiles := _tiles(members, large, program, target)):
                rest = [node for node in program.nodes if node not in members]
                nodes = (*(n for n in rest if n not in later), tiles, *(n for n in rest if n in later))
                program = replace(program, nodes=nodes)
    return program


def _is_simple(node: Node, program: Program) -> bool:
    """Tell whether the op may be part of a tile. A product of a few rows would be slow."""
    is_plain = node.kind is Kind.PURE and not (node.device or node.bodies or sizes.flops(node, program))
    is_known = all(names := (*node.inputs, *node.outputs)) and are_known(program.specs_of(names))
    return is_plain and is_known and all(spec.shape.num_elements() for spec in node.specs)


def _grow(members: set[Node], large: set[str], program: Program) -> set[Node] | None:
    """Add the ops that share a large tensor with `members`, and all between. Give those that come after."""
    parents, users, stateful = {}, collections.defaultdict(set), list[Node]()
    for node in program.nodes:
        parents[node] = {program.producers[name] for name in node.inputs if name in program.producers}
        for name in large.intersection(node.inputs):
            users[name].add(node)
        if node.kind is not Kind.PURE:  # These keep their order.
            parents[node].update(stateful[-1:])
            stateful.append(node)
    pending = list(members)
    while pending:
        for node in pending:
            if not _is_simple(node, program):
                return None
            makers = (program.producers.get(name) for name in large.intersection(node.inputs))
            found = {each for each in makers if each and _is_simple(each, program) and axes_of(each, program)}
            found.update(*(users[name] for name in node.outputs))
            pending += found - members
            members |= found
        earlier, later = set(members), set(members)
        for node in program.nodes:
            later.update([node] * (not later.isdisjoint(parents[node])))
        for node in reversed(program.nodes):
            earlier.update(parents[node] if node in earlier else ())
        pending = list((earlier & later) - members)
        members.update(pending)
    return later


def _tiles(members: set[Node], large: set[str], program: Program, target: Target) -> Node | None:
    nodes = [node for node in program.nodes if node in members]
    made = [name for node in nodes for name in node.outputs]
    needed = set(program.outputs).union(*(node.inputs for node in program.nodes if node not in members))
    results = [name for name in made if name in needed]
    largest = max(made, key=lambda name: sizes.size(program.value_specs[name]))
    spec = program.value_specs[largest]
    computes = any(large.intersection(node.outputs) and node.type not in ops.VIEWS for node in nodes)
    axis = next((axis for axis, length in enumerate(spec.shape) if length != 1), None)
    if axis is None or not (computes and results) or large.intersection(results):
        return None
    proof = split.slicing(program, nodes, {largest: axis})
    if proof is None or not proof.arguments or not set(results) <= proof.joins.keys():
        return None
    held = sizes.peak_bytes(proof.body(results, proof.units))
    room = target.cached_bytes if target.cores > 1 else min(target.cached_bytes, _ONE_CORE_TILE_BYTES)
    size = max(min(proof.units * room // held, proof.units), -(-proof.units // _MOST_TILES))
    return split.looped(proof, results, split.Looping(sizes.dividing(proof.units, size) or size))[0]
