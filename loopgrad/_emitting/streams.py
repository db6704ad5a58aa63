"""Repeats, bit for bit, the numbers that a seeded random op draws in a plain loop.

Such an op is the Philox generator, keyed by its first seed. Its counter has the second seed in the upper
half, and moves on by 256 for each number that the op draws. So any run of the op can be computed from the
number of runs before it, counted across calls.

That number has to live as long as the op's own counter would, and start again at `tf.random.set_seed`. So a
call leaves an op with the same seeds in the graph, and has it draw two numbers for each step. Running Philox
backwards on those numbers gives the counter.

Where the runs or their sizes cannot be told ahead, such an op stands beside the draw, and its counts are
stored.
"""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import philox
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Count, Values
from loopgrad._emitting import draws
from loopgrad._ir.program import Node

# A key has the two seeds, the number of the run at index 0, and what each further index adds to that.
KEY_SPEC = tf.TensorSpec([4], tf.int64)

# How far two numbers move an op's counter.
_COUNTS = 2 * 256
# The base in which `reserved` writes a size.
_BASE = 2**13
# The stateless op that each seeded one shares its kernel with, and the names of that op's other inputs.
_TWINS = {
    "RandomUniform": ("StatelessRandomUniformV2", "shape"),
    "RandomStandardNormal": ("StatelessRandomNormalV2", "shape"),
    "TruncatedNormal": ("StatelessTruncatedNormalV2", "shape"),
    "RandomUniformInt": ("StatelessRandomUniformIntV2", "shape", "minval", "maxval"),
}
TYPES = frozenset(_TWINS)


class Position(NamedTuple):
    """Where Philox starts, as stateless ops take it."""

    key: tf.Tensor
    counter: tf.Tensor


def _numbers(shape: list[Count], seeds: tuple[int, int], name: str | None) -> tf.Tensor:
    """Draw all the bits of an op that has these seeds."""
    low, high = tf.constant(tf.int64.min, tf.int64), tf.constant(tf.int64.max, tf.int64)
    options = {"minval": low, "maxval": high, "seed": seeds[0], "seed2": seeds[1]}
    return tf.raw_ops.RandomUniformInt(shape=shape, name=name, **options)


def _counters(drawn: list[tf.Tensor], first_seeds: list[int]) -> list[tf.Tensor]:
    """Find the two halves of the counters at which these results of `_numbers` start."""
    blocks = tf.stack([tf.pad(numbers[:1], [[0, 1], [0, 0]])[0] for numbers in drawn])
    return tf.unstack(philox.counters(blocks ^ tf.constant(tf.int64.min, tf.int64), first_seeds), 2, 1)


def next_counter(node: Node, shape: tf.Tensor) -> list[tf.Tensor]:
    """Find the two halves of the counter of a `POSITION` node's draw, and move it on by a draw of `shape`.

    The upper half is the second seed, which an enclosing `recompute` may have replaced.
    """
    assert node.seeds
    numbers = _numbers([tf.cast(tf.reduce_prod(shape), tf.int32), 2], node.seeds, Mark.COUNTER.value)
    lower, upper = _counters([numbers], [node.seeds[0]])
    return [lower[0] // 2, upper[0]]


def drawn_at(node: Node, count: tf.Tensor, upper: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Draw the numbers of a `DRAW_AT` node from this counter on."""
    assert node.seeds
    key = tf.constant(node.seeds[0], tf.int64)
    start = Position(tf.bitcast(key[None], tf.uint64), tf.bitcast(tf.stack([count, upper]), tf.uint64))
    return drawn(replace(node, type=node.attrs["draw"].s.decode()), start, *inputs)


def keys(seeds: Mapping[str, tuple[int, int]], own: frozenset[str], runs: Count, reverse: bool) -> Values:
    """Reserve `runs` runs of the ops that have these seeds. The graph has just handed out the `own` ones."""
    # If the runs are the same in all the calls, it is enough to count the calls.
    each = runs if isinstance(runs, int) and runs and not tf.executing_eagerly() else 1
    names = (None if slot in own else Mark.COUNTER.value for slot in seeds)
    # Ops with equal seeds draw alike. Eagerly they would share one counter, which must move only once.
    draw = functools.cache(lambda pair, name: _numbers([runs // each, 2], pair, name))
    drawn = list(map(draw, seeds.values(), names))
    firsts = [first for first, _ in seeds.values()]
    counts, seconds = _counters(drawn, firsts)
    # The examples of a vectorized call leave different remainders, and so get other numbers.
    seconds += counts % _COUNTS * 2**32
    start = counts // _COUNTS * each + (tf.cast(runs, tf.int64) - 1 if reverse else 0)
    strides = tf.constant(-1 if reverse else 1, tf.int64, [len(seeds)])
    found = tf.stack([tf.constant(firsts, tf.int64), seconds, start, strides], 1)
    return dict(zip(seeds, tf.unstack(found, len(seeds))))


def reserved(seeds: tuple[int, int], entries: Count) -> Position:
    """Find where a run of an op starts that draws so many entries, and move on, without drawing them."""
    if seeds == (0, 0):
        bits = tf.bitcast(_numbers([3], seeds, None), tf.uint64)
        return Position(bits[:1], bits[1:])
    # One op counts the runs. If they may differ in size, three more add up the digits of those sizes.
    digits = (
        [] if isinstance(entries, int) else [entries % _BASE, entries // _BASE % _BASE, entries // _BASE**2]
    )
    drawn = [_numbers([tf.cast(n + 1, tf.int32), 2], seeds, Mark.COUNTER.value) for n in (0, *digits)]
    lower, upper = _counters(drawn, [seeds[0]] * len(drawn))
    runs, *sums = tf.unstack(lower // _COUNTS, len(drawn))
    before = tf.add_n([(n - runs) * _BASE**i for i, n in enumerate(sums)]) if sums else runs * entries
    key = tf.bitcast(tf.constant(seeds[:1], tf.int64), tf.uint64)
    return Position(key, tf.bitcast(tf.stack([256 * before, upper[0]]), tf.uint64))


def unrelated_key(seeds: tuple[int, int] | None, site: int) -> tf.Tensor:
    """Draw a key for an op whose runs cannot be counted. Ops that were given the same seeds get the same."""
    key = draws.fresh_key(seeds)
    return tf.stack([key, draws.fold(key, site, "site"), key, 1])


def at(key: tf.Tensor, index: Count) -> tf.Tensor:
    """Move a key to the step that has this index."""
    return key + tf.constant([0, 0, 1, 0], tf.int64) * key[3] * tf.cast(index, tf.int64)


def position(key: tf.Tensor, entries: int) -> Position:
    """Find where the run of an op starts, which draws so many entries each time."""
    counter = tf.stack([key[2] * (256 * entries), key[1]])
    return Position(tf.bitcast(key[:1], tf.uint64), tf.bitcast(counter, tf.uint64))


def drawn(node: Node, start: Position, *inputs: tf.Tensor) -> list[tf.Tensor]:
    """Draw the op's numbers from `start` on."""
    op_type, *names = _TWINS[node.type]
    options = {} if "minval" in names else {"dtype": node.specs[0].dtype}
    options |= start._asdict() | dict(zip(names, inputs))
    return [getattr(tf.raw_ops, op_type)(alg=philox.ALGORITHM, **options)]


def drawn_window(
    node: Node, origin: tf.Tensor, shape: tf.Tensor, whole: tf.Tensor, key: tf.Tensor, counter: tf.Tensor
) -> list[tf.Tensor]:
    """Draw a slice of a uniform tensor in runs. From the last cut axis on, its entries are adjacent.

    Each counter of Philox gives four numbers in turn, or two in double precision.
    """
    dtype, axis = node.specs[0].dtype, node.attrs["last cut"].i
    each, length = 2 if dtype == tf.float64 else 4, tf.reduce_prod(shape[axis:])
    starts = tf.zeros([], tf.int64)
    for i in range(axis):
        starts = (starts[..., None] + origin[i] + tf.range(shape[i])) * whole[i + 1]
    starts = tf.reshape((starts + origin[axis]) * tf.reduce_prod(whole[axis + 1 :]), [-1])
    first, upper = tf.unstack(tf.bitcast(counter[:2], tf.int64), 2)

    def run(start: tf.Tensor) -> tf.Tensor:
        lower, skipped = first + start // each, start % each
        # Without the sign bit, they compare as unsigned numbers do.
        carry = tf.cast((lower ^ tf.int64.min) < (first ^ tf.int64.min), tf.int64)
        options = {"key": key, "counter": tf.bitcast(tf.stack([lower, upper + carry]), tf.uint64)}
        draw = functools.partial(tf.raw_ops.StatelessRandomUniformV2, alg=philox.ALGORITHM, dtype=dtype)
        return draw(shape=[skipped + length], **options)[skipped:]

    is_single = node.specs[0].shape[:axis].num_elements() == 1
    return [
        tf.reshape(run(starts[0]) if is_single else tf.map_fn(run, starts, fn_output_signature=dtype), shape)
    ]
