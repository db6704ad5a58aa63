"""Compiles for their ordinary inputs the ops whose kernels treat the others in ways that cannot be copied.

What the kernel of `top_k` makes of a NaN depends on the C++ library, for example. So each such op gets a
guard, which is a check of its inputs. If one fails, a graph repeats the work in pieces. There each such op
gives the kernel's result if its own inputs are not ordinary, and otherwise the compiled one again.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node, Program, plain_node
from loopgrad._transforms.rewriting import Rewritten, Rule, Scratch, as_it_is, rewritten
from loopgrad._xla.meaning import checks, pieces

# With more entries than this, TensorFlow's kernel is the faster. A sort counts each entry several times.
_MOST_GUARDED, _SORTING_WEIGHT = 2**12, 8
# A diagonal has to outweigh its neighbours by this factor.
_DOMINANCE = 1 + 2**-10


def covers(node: Node, program: Program) -> bool:
    """Tell whether this use of an op can be compiled behind a guard."""
    if node.type not in _GUARDS or not sizes.is_countable(specs := program.specs_of(node.inputs)):
        return False
    entries = max(map(sizes.entries, specs)) * (_SORTING_WEIGHT if node.type == "TopKV2" else 1)
    if specs[0].dtype not in ops.FULL or entries > _MOST_GUARDED:
        return False
    if node.type == "TopKV2":
        return node.flag("sorted") and sizes.is_countable(node.specs) and node.specs[1].dtype in ops.INDEX
    if node.type == "TridiagonalSolve":
        diagonals, sides = (spec.shape for spec in specs)
        fits = sides.rank > 1 and diagonals == [*sides[:-2], 3, sides[-2]]
        return fits and sides[-2] > 1 and not node.flag("perturb_singular")
    axis, rank = program.constant(node.inputs[1]), specs[0].shape.rank
    return axis is not None and axis.ndim == 0 and bool(-rank <= axis < rank)


def is_needed(program: Program) -> bool:
    return any(covers(*found) for found in program.walk_with_owners())


def added(program: Program) -> Program:
    """Put a guard before each op that it covers."""
    scratch = Scratch(program)

    def with_guard(node: Node) -> list[Node]:
        if not covers(node, program):
            return [node]
        holds = _guard(node, scratch)
        return [*holds, checks.own_check(node, holds[-1].name), node]

    return program.rewritten(with_guard)


def for_ordinary_inputs(program: Program) -> Program:
    """Write each op that has a guard in the form for the inputs that pass."""
    return rewritten(program, lambda node: _GUARDS[node.type].form if covers(node, program) else None)


def beside_kernels(program: Program) -> Program:
    """Run each op that has a guard both compiled and on its kernel, and let the guard pick the result."""
    scratch = Scratch(program)

    def both(node: Node) -> list[Node]:
        if not covers(node, program):
            return [node]
        holds, piece = _guard(node, scratch), pieces.holding([node], program)
        results = [(name, spec) for name, spec in zip(node.outputs, node.specs) if name in piece.outputs]
        piece = replace(piece, outputs=tuple(f"{name} compiled" for name in piece.outputs))
        kernel = replace(node, outputs=tuple(name and f"{name} by kernel" for name in node.outputs))
        picked = (
            plain_node(name, "SelectV2", [holds[-1].name, f"{name} compiled", f"{name} by kernel"], spec)
            for name, spec in results
        )
        return [*holds, piece, kernel, *picked]

    return program.rewritten(both)


def _guard(node: Node, scratch: Scratch) -> list[Node]:
    """Give the nodes of an op's guard. The last tells whether it holds."""
    name, spec = f"{node.name} is ordinary", tf.TensorSpec([], tf.bool)
    return scratch.beside(node, name, spec, _GUARDS[node.type].holds)


def _has_no_nan(_: Node, x: tf.Tensor, __: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_all(tf.equal(x, x))]


def _greatest(node: Node, x: tf.Tensor, count: tf.Tensor) -> Rewritten:
    """To the kernel, the two zeros tie."""
    _, indices = as_it_is(node, tf.where(tf.equal(x, 0), tf.zeros([], x.dtype), x), count)
    return [tf.gather(x, indices, batch_dims=x.shape.rank - 1), indices]


def _shifted(node: Node, x: tf.Tensor, axis: tf.Tensor, by: int) -> tf.Tensor:
    """Move the entries in the direction of a running sum, and fill up with -inf."""
    along, way = int(tf.get_static_value(axis)) % x.shape.rank, -1 if node.flag("reverse") else 1
    pads = [[by, 0][::way] if i == along else [0, 0] for i in range(x.shape.rank)]
    kept = slice(x.shape[along] - by) if way == 1 else slice(by, None)
    return tf.pad(x[(*[slice(None)] * along, kept)], pads, constant_values=-math.inf) if by else x


def _is_below_infinity(node: Node, x: tf.Tensor, axis: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_all(_shifted(node, x, axis, int(node.flag("exclusive"))) < math.inf)]


def _running_logsumexp(node: Node, x: tf.Tensor, axis: tf.Tensor) -> Rewritten:
    """Join runs of doubling length. XLA's own op is several times slower."""
    x = _shifted(node, x, axis, int(node.flag("exclusive")))
    for level in range((x.shape[int(tf.get_static_value(axis))] - 1).bit_length()):
        other = _shifted(node, x, axis, 2**level)
        low, high = tf.where(other < x, other, x), tf.where(other < x, x, other)
        x = tf.where(low > -math.inf, high + tf.math.log1p(tf.exp(low - high)), high)
    return [x]


def _is_dominant(_: Node, diagonals: tf.Tensor, sides: tf.Tensor) -> list[tf.Tensor]:
    """Such systems need no pivoting, and with these magnitudes nothing overflows."""
    (upper, main, lower), bound = tf.unstack(tf.abs(diagonals), 3, -2), sides.dtype.max**0.25

    def outweighs(before: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
        others = [[0, 0]] * (main.shape.rank - 1)
        neighbours = tf.pad(before, [*others, [1, 0]]) + tf.pad(after, [*others, [0, 1]])
        return tf.reduce_all(main > _DOMINANCE * neighbours, -1)

    upper, lower = upper[..., :-1], lower[..., 1:]
    by_rows_or_columns = outweighs(lower, upper) | outweighs(upper, lower)
    holds = by_rows_or_columns, main < bound, main > 1 / bound, tf.abs(sides) < bound
    return [functools.reduce(tf.logical_and, map(tf.reduce_all, holds))]


def _without_pivoting(node: Node, diagonals: tf.Tensor, sides: tf.Tensor) -> Rewritten:
    """The kernel does not read the two entries that lie outside the matrix."""
    size, attrs = diagonals.shape[-1], {**node.attrs, "partial_pivoting": tf.compat.v1.AttrValue(b=False)}
    is_outside = tf.equal(tf.range(size), [[size - 1], [-1], [0]])
    diagonals = tf.where(is_outside, tf.zeros([], diagonals.dtype), diagonals)
    return as_it_is(replace(node, attrs=FrozenDict(attrs)), diagonals, sides)


class _Guard(NamedTuple):
    holds: Callable[..., list[tf.Tensor]]
    form: Rule


_GUARDS = {
    "CumulativeLogsumexp": _Guard(_is_below_infinity, _running_logsumexp),
    "TopKV2": _Guard(_has_no_nan, _greatest),
    "TridiagonalSolve": _Guard(_is_dominant, _without_pivoting),
}
