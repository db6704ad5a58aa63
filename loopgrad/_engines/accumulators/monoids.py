"""The accumulators for max, min and logsumexp, whose running states have several parts."""

import math
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Values, dimension, prepend, shape_of
from loopgrad._emitting.loops import computed_once
from loopgrad._engines.accumulators.basic import Accumulator, Audit, Extent
from loopgrad._ir.step import INDEX, Step
from loopgrad._tracing.reader import View


@dataclass(frozen=True)
class Monoid(Accumulator):
    """A reduction with a state of several tensors. Steps give it their results along a leading axis."""

    # Whether they give it a whole state instead.
    of_states: bool = False

    def of_blocks(self) -> Accumulator:
        return replace(self, of_states=True)

    def has_chunk_axis(self, extent: Extent) -> bool:
        return not self.of_states

    def names(self) -> tuple[str, ...]:
        raise NotImplementedError

    def unit(self, shape: Any, dtype: tf.DType) -> list[tf.Tensor]:
        raise NotImplementedError

    def of_chunk(self, results: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        """The states of the single results, stacked."""
        raise NotImplementedError

    def reduce(self, *stacked: tf.Tensor) -> list[tf.Tensor]:
        """One state for the states along axis 0."""
        raise NotImplementedError

    def start(self, shape: Any, dtype: tf.DType, extent: Extent) -> Values:
        return dict(zip(self.names(), self.unit([] if shape is None else shape[not self.of_states :], dtype)))

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        if self.of_states:
            new = [outputs[name] for name in self.names()]
        else:
            new = self.reduce(*self.of_chunk(outputs[self.slot], index))
        old = (tf.broadcast_to(state[name], shape_of(part)) for name, part in zip(self.names(), new))
        pairs = [tf.stack([first, tf.cast(second, first.dtype)]) for first, second in zip(old, new)]
        return dict(zip(self.names(), self.reduce(*pairs)))

    def across_replicas(self, results: Values, strategy: tf.distribute.Strategy) -> Values:
        def leading(part: tf.Tensor) -> tf.Tensor:
            return part[None]

        stacked = [strategy.gather(strategy.run(leading, (results[name],)), axis=0) for name in self.names()]
        return dict(zip(self.names(), self.reduce(*stacked)))

    def final(self, step: Step, view: View, name: str, dtype: tf.DType) -> tf.Tensor:
        """An input of the backward step, with the shape of the finished result."""
        return view.add_input(name, tf.TensorSpec(view.outputs[self.slot].shape[1:], dtype))


@dataclass(frozen=True)
class LogSumExp(Monoid):
    """The greatest result, held constant, and the sum of exp(result - greatest), as in TensorFlow's own.

    The logarithm is taken outside. Weights from the finished value would be ruined by its rounding.
    """

    def names(self) -> tuple[str, ...]:
        return f"{self.slot} greatest", self.slot

    @property
    def needed(self) -> tuple[str, ...]:
        return self.names()

    @property
    def audits(self) -> tuple[Audit, ...]:
        """The weights come from recomputed results, and are scaled until they give the stored sum."""
        message = (
            "The results of a reduce_loop are so large that recomputing them with other rounding has changed "
            "their weights in the logsumexp. Use a wider dtype, pass jit_compile=False, or reduce the "
            "results of map_loop."
        )
        audit = Audit(f"{self.slot} weights", expected=self.slot, message=message, tolerance=1e-3)
        return (replace(audit, factor=f"{self.slot} factor"),)

    @staticmethod
    def shift(greatest: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.math.is_finite(greatest), greatest, tf.zeros_like(greatest))

    def unit(self, shape: Any, dtype: tf.DType) -> list[tf.Tensor]:
        return [tf.fill(shape, tf.constant(-float("inf"), dtype)), tf.zeros(shape, tf.float64)]

    def of_chunk(self, results: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        return [results, tf.ones_like(results)]

    def reduce(self, *stacked: tf.Tensor) -> list[tf.Tensor]:
        greatest, sums = stacked
        top = tf.reduce_max(greatest, 0)
        return [top, tf.reduce_sum(sums * tf.exp(tf.cast(greatest - self.shift(top), sums.dtype)), 0)]

    def finish(self, state: Values, dtype: tf.DType, extent: Extent) -> Values:
        return {name: tf.cast(part, dtype) for name, part in state.items()}

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        results = view.outputs[self.slot]
        greatest = self.final(step, view, self.needed[0], results.dtype)
        cotangent = self.final(step, view, step.cotangent_slot(self.slot), results.dtype)
        factor = self.final(step, view, self.audits[0].factor, results.dtype)
        weights = tf.exp(results - self.shift(greatest)) * factor
        view.outputs[self.audits[0].slot] = tf.reduce_sum(weights, 0)
        return cotangent * weights


@dataclass(frozen=True)
class Extreme(Monoid):
    """The maximum or minimum. Tied results share its cotangent equally, as in `tf.reduce_max`.

    A recomputed result may be rounded differently, so the backward pass does not test for equality. It
    knows the first and last winner by position, and those between by being beyond the runner-up. A checksum
    of their positions tells whether it has found the same ones.
    """

    maximum: bool = True

    def names(self) -> tuple[str, ...]:
        others = "runner-up", "ties", "first", "last", "checksum"
        return self.slot, *(f"{self.slot} {name}" for name in others)

    @property
    def needed(self) -> tuple[str, ...]:
        return self.names()

    @property
    def audits(self) -> tuple[Audit, ...]:
        message = (
            "Three or more results tie for the max or min of a reduce_loop, another is within rounding of "
            "them, and recomputing them picked other winners. Pass jit_compile=False, or reduce the results "
            "of map_loop."
        )
        return (Audit(f"{self.slot} winners", expected=self.names()[-1], message=message),)

    def _worst(self, dtype: tf.DType) -> tf.Tensor:
        lowest, highest = (-float("inf"), float("inf")) if dtype.is_floating else (dtype.min, dtype.max)
        return tf.constant(lowest if self.maximum else highest, dtype)

    @staticmethod
    def _positions(results: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        column = prepend(-1, tf.ones([tf.rank(results) - 1], tf.int32))
        return tf.broadcast_to(tf.reshape(index + tf.range(dimension(results, 0)), column), shape_of(results))

    def add(self, state: Values, outputs: Values, index: tf.Tensor, extent: Extent) -> Values:
        results = outputs[self.slot]
        if extent.xla and results.dtype.is_floating and results.shape[:1] != [1]:
            results = computed_once(results, extent.on_gpu)
        return super().add(state, outputs | {self.slot: results}, index, extent)

    def unit(self, shape: Any, dtype: tf.DType) -> list[tf.Tensor]:
        counts = [tf.constant(value, tf.int32) for value in (0, tf.int32.max, -1)]
        parts = self._worst(dtype), self._worst(dtype), *counts, tf.zeros([], tf.int64)
        return [tf.fill(shape, part) for part in parts]

    def of_chunk(self, results: tf.Tensor, index: tf.Tensor) -> list[tf.Tensor]:
        positions = self._positions(results, index)
        worst = tf.fill(shape_of(results), self._worst(results.dtype))
        return [results, worst, tf.ones_like(positions), positions, positions, _scrambled(positions)]

    def reduce(self, *stacked: tf.Tensor) -> list[tf.Tensor]:
        values, runners_up, ties, first, last, checksums = stacked
        best_of = tf.reduce_max if self.maximum else tf.reduce_min
        best = best_of(values, 0)
        if values.dtype.is_floating:  # XLA's maximum passes over NaN.
            best = tf.where(tf.reduce_any(tf.math.is_nan(values), 0), tf.constant(math.nan, best.dtype), best)
        wins = tf.equal(values, best)
        return [
            best,
            best_of(tf.where(wins, runners_up, values), 0),
            tf.reduce_sum(tf.where(wins, ties, 0), 0),
            tf.reduce_min(tf.where(wins, first, tf.int32.max), 0),
            tf.reduce_max(tf.where(wins, last, -1), 0),
            tf.reduce_sum(checksums * tf.cast(wins, tf.int64), 0),
        ]

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        results = view.outputs[self.slot]
        dtypes = (results.dtype, results.dtype, tf.int32, tf.int32, tf.int32)
        best, runner_up, ties, first, last = (self.final(step, view, *x) for x in zip(self.names(), dtypes))
        positions = self._positions(results, view.inputs[INDEX])
        halfway = best / 2 + runner_up / 2
        beyond = tf.equal(results, best) | (results > halfway if self.maximum else results < halfway)
        between = beyond & (positions > first) & (positions < last)
        # With two winners or one, the positions say it all.
        wins = (between & (ties > 2)) | tf.equal(positions, first) | tf.equal(positions, last)
        view.outputs[self.audits[0].slot] = tf.reduce_sum(_scrambled(positions) * tf.cast(wins, tf.int64), 0)
        cotangent = self.final(step, view, step.cotangent_slot(self.slot), results.dtype)
        return tf.cast(wins, results.dtype) / tf.cast(ties, results.dtype) * cotangent


def _scrambled(positions: tf.Tensor) -> tf.Tensor:
    """Numbers from 1 to 2^32, whose sums over two sets of positions are equal only by chance."""
    mixed = tf.cast(positions, tf.int64)
    multiplier, mask, shift = (tf.constant(value, tf.int64) for value in (0x45D9F3B, 2**32 - 1, 16))
    for _ in range(2):
        mixed = tf.bitwise.bitwise_and(mixed * multiplier, mask)
        mixed = tf.bitwise.bitwise_xor(mixed, tf.bitwise.right_shift(mixed, shift))
    return mixed + tf.ones_like(mixed)
