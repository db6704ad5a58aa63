"""What attention does with one block of scores, in the forward pass and for the gradient.

With s the logits and m the greatest of a row, the output is Σ exp(s - m) v over the total Σ exp(s - m). That
is the same for any m, so m is a constant to every derivative.
"""

import functools
import math
from dataclasses import dataclass

import tensorflow as tf

from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Values, at_least_single, dimension
from loopgrad._engines.attention.blocks import Band, Block, Dropout, Grid
from loopgrad._ir.step import INDEX

QUERY, KEY, VALUE, BIAS, SCALE, SEED = "query", "key", "value", "bias", "scale", "seed"
# For each query, over the keys so far. The output is divided by the total only at the end.
GREATEST, TOTAL, OUTPUT = "greatest", "total", "output"
# The cotangents of the output, and of the total as if the output had not been divided by it.
OUTPUT_WEIGHT, TOTAL_WEIGHT = "output weight", "total weight"
PAIRING = "pairing"


@dataclass(frozen=True)
class Scoring:
    """All that is fixed while tracing. Its methods take a step's inputs."""

    side: int
    band: Band
    # The slots of the boolean masks.
    masks: tuple[str, ...]
    soft_cap: float | None
    dropout: Dropout | None

    def grid(self, values: Values) -> Grid:
        return Grid(values[QUERY], values[VALUE], self.side, self.band)

    def _scored(self, values: Values) -> tuple[Block, tf.Tensor, tf.Tensor]:
        """The step's block, its logits and its values."""
        block, dtype = self.grid(values).block(values[INDEX]), at_least_single(values[QUERY].dtype)
        keys = block.keys(dimension(values[KEY], 2))
        places = {QUERY: block.queries, KEY: keys, VALUE: keys}
        query, key, value = (tf.cast(tf.gather_nd(values[s], where), dtype) for s, where in places.items())
        logits = tf.matmul(query * values[SCALE], key, transpose_b=True)
        if self.soft_cap is not None:
            logits = self.soft_cap * tf.raw_ops.Tanh(x=logits * (1 / self.soft_cap))
        if BIAS in values:
            logits += tf.cast(block.of(values[BIAS]), dtype)
        if conditions := [*(block.of(values[slot]) for slot in self.masks), *block.conditions()]:
            counts = functools.reduce(tf.logical_and, conditions)
            logits = tf.where(counts, logits, tf.constant(-math.inf, dtype))
        return block, logits, value

    def _dropped(self, weights: tf.Tensor, block: Block, values: Values) -> tf.Tensor:
        return self.dropout(weights, block, values[SEED]) if self.dropout else weights

    def accumulated(self, values: Values) -> Values:
        """The online softmax of Milakov and Gimelshein: earlier sums shrink when a greater logit is met."""
        block, logits, value = self._scored(values)
        old = {slot: tf.gather_nd(values[slot], block.queries) for slot in (GREATEST, TOTAL, OUTPUT)}
        greatest = tf.maximum(old[GREATEST], tf.reduce_max(logits, -1, name=Mark.SHIFT.value))
        weights, shrink = tf.exp(logits - greatest[..., None]), tf.exp(old[GREATEST] - greatest)
        new = {
            GREATEST: greatest,
            TOTAL: old[TOTAL] * shrink + tf.reduce_sum(weights, -1),
            OUTPUT: old[OUTPUT] * shrink[..., None] + self._dropped(weights, block, values) @ value,
        }
        return {slot: tf.tensor_scatter_nd_update(values[slot], block.queries, new[slot]) for slot in new}

    def paired(self, values: Values) -> Values:
        """The block's share of both sums, times their cotangents. Its gradient is that of attention."""
        block, logits, value = self._scored(values)
        slots = GREATEST, TOTAL, TOTAL_WEIGHT, OUTPUT_WEIGHT
        greatest, total, of_total, of_output = (tf.gather_nd(values[slot], block.queries) for slot in slots)
        of_weights = tf.matmul(of_output * reciprocal(total)[..., None], value, transpose_b=True)
        of_weights = self._dropped(of_weights, block, values) + of_total[..., None]
        return {PAIRING: tf.reduce_sum(tf.exp(logits - greatest[..., None]) * of_weights)}


def reciprocal(total: tf.Tensor) -> tf.Tensor:
    """A total is at least 1, or else 0 for a row that is masked whole, where any finite number will do."""
    return 1 / (total + tf.cast(tf.equal(total, 0), total.dtype))
