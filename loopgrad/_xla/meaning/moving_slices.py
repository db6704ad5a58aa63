"""Given one index that moves, XLA silently gets the strides and negative bounds of the others wrong."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import element, is_inexact
from loopgrad._ir import reads
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, Rule, rewritten


def in_two_steps(program: Program) -> Program:
    """Take each such slice first along the axes that move, and then along the others."""
    rules: dict[str, Rule] = {"StridedSlice": _strided_slice, "StridedSliceGrad": _strided_slice_gradient}
    moving = {n for n in program.nodes if n.type in rules and program.constant(n.inputs[1]) is None}
    return rewritten(program, lambda node: rules[node.type] if node in moving else None)


def _index(attrs: Mapping[str, Any], *vectors: tf.Tensor) -> tuple[list[Any], list[Any]] | None:
    """A strided slice as two Python indices: its moving entries, then the rest. None if it needs no split."""
    length = vectors[0].shape[0]
    if length is None or tf.get_static_value(vectors[0]) is not None:
        return None
    rest: dict[int, Any] = {i: ... if attrs["ellipsis_mask"].i >> i & 1 else None for i in range(length)}
    moving: dict[int, Any] = {i: ... for i in rest if rest[i] is ...}
    for cut in reads.cuts(attrs, length, length):
        moving[cut.position] = slice(None)
        parts = [element(vector, cut.position) for vector in vectors]
        known = zip(parts, map(tf.get_static_value, parts))
        start, stop, stride = (part if value is None else int(value) for part, value in known)
        start, stop = None if cut.from_start and not cut.single else start, None if cut.to_end else stop
        entry = start if cut.single else slice(start, stop, stride)
        if not any(map(tf.is_tensor, [start] if cut.single else [start, stop, stride])):
            rest[cut.position] = entry
            continue
        moving[cut.position], rest[cut.position] = entry, slice(None)
        if cut.single:
            del rest[cut.position]
    return [moving[i] for i in sorted(moving)], list(rest.values())


def _strided_slice(node: Node, whole: tf.Tensor, *vectors: tf.Tensor) -> Rewritten:
    if (index := _index(node.attrs, *vectors)) is None:
        return None
    part = whole[tuple(index[0])]
    return [part[tuple(index[1])] if index[1] else part]


def _strided_slice_gradient(node: Node, shape: tf.Tensor, *inputs: tf.Tensor) -> Rewritten:
    *vectors, cotangent = inputs
    if not is_inexact(cotangent.dtype):
        return None
    whole = tf.zeros(shape, cotangent.dtype)
    part = _strided_slice(node, whole, *vectors)
    return part and tf.gradients(part, whole, cotangent)
