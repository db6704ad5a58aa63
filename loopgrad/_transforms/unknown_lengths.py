"""Turns a program that has symbols for its unknown lengths back into one for any lengths."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._ir import ops
from loopgrad._ir.program import Cut, Node, Program, Split, constant_node, plain_node
from loopgrad._ir.symbols import Symbols
from loopgrad._transforms.rewriting import Scratch

_SCALAR = tf.TensorSpec([], tf.int32)


def primes_of(program: Program, symbols: Symbols) -> list[int]:
    """List the lengths that a program's shapes and constants depend on."""
    numbers: list[Any] = [n for spec in program.specs for n in spec.shape]
    for node, owner in program.walk_with_owners():
        numbers += [n for spec in node.specs for n in spec.shape]
        if node.type == "Const" and node.specs[0].dtype in ops.INDEX:
            numbers += list(np.asarray(owner.constant(node.outputs[0])).flat)
    return sorted(symbols.within(np.array(numbers, np.int64)) - symbols.slices.keys())


def with_single_lengths(program: Program, symbols: Symbols) -> Program:
    """Have the program take each product of lengths as several axes. XLA is tried with all lengths equal."""
    nodes, inputs, specs = list[Node](), list(program.inputs), list(program.specs)
    for i, (name, spec) in enumerate(zip(program.inputs, program.specs)):
        factors = map(symbols.factors, spec.shape)
        shape = [n for number, primes in factors for n in [number] * (number != 1 or not primes) + primes]
        if shape != spec.shape:
            inputs[i], specs[i] = f"{name} unmerged", tf.TensorSpec(shape, spec.dtype)
            merged = constant_node(f"{name} merged", np.array(list(spec.shape), np.int64))
            nodes += [merged, plain_node(name, "Reshape", [inputs[i], merged.name], spec)]
    return Program.of([*nodes, *program.nodes], inputs, specs, program.outputs)


def general(program: Program, symbols: Symbols) -> Program:
    """Write the program for any lengths. It takes an empty tensor for each, whose first axis has that length.

    XLA knows the shapes of a function's inputs while it compiles, but not their values.
    """
    names = {prime: f"length {i}" for i, prime in enumerate(primes_of(program, symbols))}
    rulers = [f"{name} ruler" for name in names.values()]
    specs = [tf.TensorSpec([None, 0])] * len(rulers)
    scratch = Scratch(Program.of((), rulers, specs, ()))
    measures = (plain_node(name, "", [ruler], _SCALAR) for name, ruler in zip(names.values(), rulers))
    nodes = [new for node in measures for new in scratch.replacing(node, lambda _, x: [tf.shape(x)[0]]) or ()]
    program = _general(program, symbols, names)
    return replace(program, nodes=(*nodes, *program.nodes)).taking(rulers, rulers, specs)


def _general(program: Program, symbols: Symbols, names: Mapping[int, str]) -> Program:
    scratch = Scratch(Program.of((), list(names.values()), [_SCALAR] * len(names), ()))

    def spec(old: tf.TensorSpec) -> tf.TensorSpec:
        return tf.TensorSpec([None if symbols.within(n) else n for n in old.shape], old.dtype)

    def computed(name: str, like: tf.TensorSpec, compute: Any) -> list[Node]:
        def rule(_: Node, *lengths: tf.Tensor) -> list[tf.Tensor]:
            wide = {prime: tf.cast(length, tf.int64) for prime, length in zip(names, lengths)}
            return [tf.cast(compute(lambda number: symbols.value(number, wide)), like.dtype)]

        return scratch.replacing(plain_node(name, "", list(names.values()), like), rule) or []

    def array(name: str, numbers: np.ndarray) -> list[Node]:
        def stacked(value: Any) -> tf.Tensor:
            return tf.reshape(tf.convert_to_tensor([value(n) for n in numbers.flat], tf.int64), numbers.shape)

        return computed(name, tf.TensorSpec(numbers.shape, numbers.dtype), stacked)

    def loop(node: Node, split: Split) -> Iterator[Node]:
        def size(value: Any) -> Any:
            unit_bytes, slice_bytes, least = symbols.slices.get(split.size, (1, split.size, 1))
            most = tf.maximum(tf.cast(slice_bytes // value(unit_bytes), tf.int64), least)
            return tf.minimum(most, value(split.units))

        extras = [f"{node.name} {what}" for what in ("units", "size", *range(len(node.specs)))]
        yield from computed(extras[0], _SCALAR, lambda value: value(split.units))
        yield from computed(extras[1], _SCALAR, size)
        for name, result in zip(extras[2:], node.specs):
            yield from computed(name, tf.TensorSpec([result.shape.rank], tf.int32), _lengths(result.shape))
        body, count = node.bodies[0], len(split.cuts)
        inner = {prime: f"{name} in {node.name}" for prime, name in names.items()}
        body = _general(body, symbols, inner | ({split.size: body.inputs[-1]} if split.size > 1 else {}))
        inputs = [*body.inputs[:count], *inner.values(), *body.inputs[count:]]
        specs = [*body.specs[:count], *[_SCALAR] * len(inner), *body.specs[count:]]
        cuts = (*(cut and Cut(cut.axis, 0) for cut in split.cuts), *[None] * len(names))
        joins = tuple(Cut(how.axis, 0) if isinstance(how, Cut) else how for how in split.joins)
        yield replace(
            node,
            inputs=(*node.inputs, *names.values(), *extras),
            specs=tuple(map(spec, node.specs)),
            bodies=(Program.of(body.nodes, inputs, specs, body.outputs),),
            split=replace(split, units=0, size=int(split.size == 1), cuts=cuts, joins=joins),
        )

    def call(node: Node) -> Node:
        body = _general(node.bodies[0], symbols, names)
        body = body.taking(names.values(), names.values(), [_SCALAR] * len(names))
        inputs = *node.inputs, *names.values()
        return replace(node, inputs=inputs, specs=tuple(map(spec, node.specs)), bodies=(body,))

    def rewrite(node: Node) -> list[Node]:
        if node.bodies:
            return list(loop(node, node.split)) if node.split else [call(node)]
        if node.type == "Const" and node.specs[0].dtype in ops.INDEX:
            numbers = np.asarray(program.constant(node.outputs[0]))
            return array(node.outputs[0], numbers) if symbols.within(numbers) else [node]
        return [replace(node, specs=tuple(map(spec, node.specs)))]

    return replace(program.rewritten(rewrite), specs=tuple(map(spec, program.specs)))


def _lengths(shape: tf.TensorShape) -> Any:
    return lambda value: tf.convert_to_tensor([value(n) for n in shape], tf.int64)
