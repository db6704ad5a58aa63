"""Takes the steps of a compiled loop two at a time, so that XLA need not copy the carries.

XLA keeps a loop variable in one buffer, and copies it whenever a step still reads it while writing it, as a
stencil does. In a pair, the first step writes to other buffers and the second writes back.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Count
from loopgrad._emitting.barriers import computed_together
from loopgrad._ir import sizes

Turn = Callable[..., tuple[Any, ...]]


def has_steps(count: int, position: tf.Tensor, stop: Count) -> tf.Tensor:
    """Whether so many are left. XLA would miscount a loop of pairs that compared `position` itself."""
    return position < stop if count == 1 else stop - position >= count


def paired(step: Turn, then: Turn, paired_sizes: range) -> Turn:
    """Twice `then(*step(*state))`. The first step's tensors of `paired_sizes` are computed on their own.

    Without the pin, XLA would repeat one stencil within the next, and take ten times as long.
    """

    def pair(*state: Any) -> tuple[Any, ...]:
        between = tuple(step(*state))
        old, leaves = tf.nest.flatten(state), tf.nest.flatten(between)
        new = {t.ref(): t for t in leaves if _has_size(t, paired_sizes) and not _is_at_hand(t, old)}
        pinned = dict(zip(new, computed_together(list(new.values())))) if new else {}
        leaves = [pinned.get(leaf.ref(), leaf) if tf.is_tensor(leaf) else leaf for leaf in leaves]
        return then(*step(*then(*tf.nest.pack_sequence_as(between, leaves))))

    return pair


def _has_size(leaf: Any, wanted: range) -> bool:
    if not (tf.is_tensor(leaf) and leaf.dtype.is_floating):
        return False
    return not leaf.shape.is_fully_defined() or sizes.size(leaf) in wanted


def _is_at_hand(tensor: tf.Tensor, old: list[tf.Tensor]) -> bool:
    """Whether it is only a loop variable that moves to another's place, perhaps with its sign changed."""
    source = tensor.op.inputs[0] if tensor.op.type == "Neg" else tensor
    return any(source is each for each in old)
