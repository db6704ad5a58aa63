"""Draws that give the numbers of TensorFlow's kernels under XLA, so that compiling changes no draw.

Both get the same Philox bits from a seed, but make different floats of them. A stateful op's rule is given
the seed, or Philox's key and counter, before its inputs.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from loopgrad._base import philox
from loopgrad._base.cache import FrozenDict
from loopgrad._base.target import Target
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rule, behind_barrier, rewritten

_PHILOX, _AUTO_SELECT = 1, 3
# From this many entries on, a draw is computed entry by entry on a CPU. That takes longer to compile.
_LARGE_DRAW = 2**12
_SCRAMBLING_KEY = 0x02461E293EC8F720
_bits = functools.partial(tf.raw_ops.StatelessRandomUniformFullIntV2, alg=_PHILOX)
_COUNTED_SPECS = tf.TensorSpec([1], tf.uint64), tf.TensorSpec([2], tf.uint64)


def portable(program: Program, target: Target) -> Program:
    """Write each draw that has a rule as arithmetic on Philox's bits."""

    def with_seed(node: Node) -> list[Node]:
        if node.kind is not ops.Kind.DRAW or not _rule_for(node):
            return [node]
        specs = _COUNTED_SPECS if node.is_counted else (tf.TensorSpec([2], tf.int32),)
        names = tuple(f"{node.name} seed {i}" for i in range(len(specs)))
        entries = FrozenDict({"entries": tf.compat.v1.AttrValue(i=sizes.entries(node.specs[0]))})
        seed = replace(node, name=names[0], type=ops.SEED, attrs=entries)
        seed = replace(seed, inputs=(), outputs=names, specs=specs)
        return [seed, replace(node, inputs=(*names, *node.inputs))]

    def rule_for(node: Node) -> Rule | None:
        rule, count = _rule_for(node), node.specs[0].shape.num_elements() if node.specs else None
        is_large = not target.on_gpu and _LARGE_DRAW <= (count or -1) <= tf.int32.max
        return _ENTRYWISE.get(node.type, rule) if rule and is_large else rule

    return rewritten(program.rewritten(with_seed), rule_for)


def isolated(program: Program) -> Program:
    """Put each of XLA's own draws into a compiled call.

    `tape.jacobian` and `tf.vectorized_map` rewrite a compiled function into a plain one. A compiled call
    inside it stays as it is, and so keeps XLA's numbers.
    """

    def rewrite(node: Node) -> list[Node]:
        if not differs_under_xla(node):
            return [node]
        names = tuple(dict.fromkeys(node.inputs))
        body = Program.of((node,), names, program.specs_of(names), node.outputs)
        return [replace(program.holder(ops.ISOLATED, names, node.outputs, (body,)), name=node.name)]

    return program.rewritten(rewrite)


def differs_under_xla(node: Node) -> bool:
    """Whether XLA's version of this op gives other numbers than TensorFlow's."""
    exact = "StatelessRandomUniformIntV2", "StatelessRandomUniformFullIntV2"
    return ops.has(node, ops.RANDOM) and node.type not in exact


def changes_draw(node: Node) -> bool:
    """Whether it does so even after this pass."""
    return differs_under_xla(node) and _rule_for(node) is None


def _fraction(words: Sequence[tf.Tensor], dtype: tf.DType) -> tf.Tensor:
    """Put random mantissa bits under the exponent of 1, and subtract 1. A double takes two words."""
    if dtype == tf.float32:
        return tf.bitcast(tf.cast(words[0], tf.uint32) & 0x7FFFFF | 0x3F800000, dtype) - 1
    high, low = (tf.cast(word, tf.int64) for word in words)
    return tf.bitcast(tf.bitwise.left_shift(high & 0xFFFFF | 0x3FF00000, 32) | low, dtype) - 1


def _uniform(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    count = dtype.size // 4
    rows = _bits(shape=[tf.reduce_prod(shape), count], key=key, counter=counter, dtype=tf.uint32)
    return tf.reshape(_fraction(tf.unstack(rows, count, axis=1), dtype), shape)


def _box_muller(first: tf.Tensor, second: tf.Tensor) -> list[tf.Tensor]:
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7)))
    return [part * radius for part in _sine_and_cosine(second)]


def _normal(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Make two numbers of each pair of uniform ones."""
    size = tf.reduce_prod(shape)
    pairs = tf.unstack(_uniform(tf.stack([(size + 1) // 2, 2]), key, counter, dtype), 2, axis=1)
    return tf.reshape(tf.reshape(tf.stack(_box_muller(*pairs), 1), [-1])[:size], shape)


def _words_at(groups: tf.Tensor, count: int, key: tf.Tensor, counter: tf.Tensor) -> list[tf.Tensor]:
    """Compute the words of these `groups`, which each have `count` consecutive ones.

    So each entry of a draw works out all four words of its counter. That is vectorized on a CPU, where XLA's
    own op, which interleaves the words, takes several times as long.
    """
    levels, (lower, upper) = 3 - count.bit_length(), tf.unstack(counter[:2], 2)
    moved = lower + tf.cast(tf.bitwise.right_shift(groups, levels), tf.uint64)
    given = key[0], moved, upper + tf.cast(moved < lower, tf.uint64)
    words = philox.words(*(tf.bitcast(each, tf.int64) for each in given))
    for level in reversed(range(levels)):
        half, is_later = len(words) // 2, groups & (1 << level) > 0
        words = [tf.where(is_later, *pair) for pair in zip(words[half:], words[:half])]
    return words


def _large_uniform(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    words = _words_at(_positions(shape), dtype.size // 4, key, counter)
    return tf.reshape(behind_barrier(_fraction(words, dtype)), shape)


def _large_normal(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    positions, count = _positions(shape), dtype.size // 4
    words = _words_at(tf.bitwise.right_shift(positions, 1), 2 * count, key, counter)
    even, odd = _box_muller(_fraction(words[:count], dtype), _fraction(words[count:], dtype))
    return tf.reshape(behind_barrier(tf.where(positions & 1 > 0, odd, even)), shape)


def _positions(shape: tf.Tensor) -> tf.Tensor:
    return tf.range(tf.reduce_prod(shape))


def _sine_and_cosine(turns: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Of 0 to 1 turns, from the series of half the angle. XLA's own take one entry at a time on a CPU."""
    half, terms = math.pi * (turns - 0.5), 8 if turns.dtype == tf.float32 else 12

    def series(first_power: int) -> tf.Tensor:
        factors = [(-1) ** k / math.factorial(2 * k + first_power) for k in reversed(range(terms))]
        return tf.math.polyval([tf.constant(factor, turns.dtype) for factor in factors], half * half)

    sine, cosine = half * series(1), series(0)
    return -2 * sine * cosine, (sine - cosine) * (sine + cosine)


def _key_and_counter(_: Node, seed: tf.Tensor) -> list[tf.Tensor]:
    """TensorFlow's kernels scramble a seed by using it as Philox's counter under a fixed key."""
    key, counter = tf.constant([_SCRAMBLING_KEY], tf.uint64), tf.bitcast(tf.cast(seed, tf.int64), tf.uint64)
    mixed = _bits(shape=[2], key=key, counter=counter, dtype=tf.uint64)
    return [mixed[:1], tf.stack([tf.constant(0, tf.uint64), mixed[1]])]


def _from_key(make: Callable[..., tf.Tensor]) -> Rule:
    return lambda node, shape, key, counter, _: [make(shape, key, counter, node.specs[0].dtype)]


def _from_seed(make: Callable[..., tf.Tensor]) -> Rule:
    def rule(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
        given = inputs if node.is_counted else (*_key_and_counter(node, inputs[0]), *inputs[1:])
        key, counter, shape, *bounds = given
        return [make(shape, key, counter, *(bounds or [node.specs[0].dtype]))]

    return rule


def _integers(
    shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, low: tf.Tensor, high: tf.Tensor
) -> tf.Tensor:
    options = {"key": key, "counter": counter, "alg": _PHILOX, "minval": low, "maxval": high}
    return tf.raw_ops.StatelessRandomUniformIntV2(shape=shape, **options)


_PORTABLE: dict[str, Any] = {
    "RandomUniform": _from_seed(_uniform),
    "RandomStandardNormal": _from_seed(_normal),
    "RandomUniformInt": _from_seed(_integers),
    "StatelessRandomGetKeyCounter": _key_and_counter,
    "StatelessRandomUniformV2": _from_key(_uniform),
    "StatelessRandomNormalV2": _from_key(_normal),
}
_ENTRYWISE: dict[str, Rule] = {
    "RandomUniform": _from_seed(_large_uniform),
    "RandomStandardNormal": _from_seed(_large_normal),
    "StatelessRandomUniformV2": _from_key(_large_uniform),
    "StatelessRandomNormalV2": _from_key(_large_normal),
}


def _rule_for(node: Node) -> Rule | None:
    if node.type not in _PORTABLE or node.specs[0].dtype in (tf.float16, tf.bfloat16):
        return None
    if node.type.endswith("V2") and node.algorithm not in (_PHILOX, _AUTO_SELECT):
        return None
    return _PORTABLE[node.type]
