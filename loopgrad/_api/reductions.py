"""The reductions: what each makes of a step's result, and of what the engine collected."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.tensors import Count, Values, at_least_single, leaves_with_names
from loopgrad._engines.accumulators.basic import Accumulator, Stack, Sum
from loopgrad._engines.accumulators.monoids import Extreme, LogSumExp

NAMES = ("sum", "mean", "max", "min", "logsumexp")
# map_loop's, which users cannot ask for by name.
STACK = "stack"


def validate(reduction: Any) -> None:
    for name, value in leaves_with_names(reduction, "reduction"):
        if not isinstance(value, str) or value not in NAMES:
            raise LoopgradValueError(f"{name} is {value!r}. Use one of {', '.join(map(repr, NAMES))}.")


def for_leaves(reduction: Any, result: Any) -> list[str]:
    """The reduction of each leaf of `result`. One name may stand for a whole branch."""
    if not tf.nest.is_nested(reduction):
        return [reduction] * len(tf.nest.flatten(result))
    if isinstance(reduction, dict) and isinstance(result, dict) and set(reduction) == set(result):
        pairs = [(reduction[key], result[key]) for key in sorted(result)]
    elif all(isinstance(n, list | tuple) for n in (reduction, result)) and len(reduction) == len(result):
        pairs = list(zip(reduction, result))
    else:
        outline = tf.nest.map_structure(lambda _: "...", result)
        raise LoopgradValueError(
            f"reduction has {reduction!r} where the body returns {outline!r}. Give it the result's "
            "structure, or pass one name for all."
        )
    return [name for pair in pairs for name in for_leaves(*pair)]


@dataclass(frozen=True)
class Leaf:
    """One tensor of the body's result."""

    slot: str
    name: str
    reduction: str
    dtype: tf.DType

    def __post_init__(self) -> None:
        real = self.dtype.is_floating or (self.dtype.is_integer and self.reduction != "logsumexp")
        if not (self.reduction == STACK or real or (self.dtype.is_complex and self._adds)):
            raise LoopgradTypeError(
                f"The body's {self.name} has dtype {self.dtype.name}, which has no {self.reduction}. "
                "Cast it to a float."
            )

    @property
    def _adds(self) -> bool:
        return self.reduction in ("sum", "mean")

    @property
    def accumulator(self) -> Accumulator:
        if self.reduction in ("max", "min"):
            return Extreme(self.slot, maximum=self.reduction == "max")
        return {STACK: Stack, "logsumexp": LogSumExp}.get(self.reduction, Sum)(self.slot)

    def final_shape(self, term_shape: tf.TensorShape) -> tf.TensorShape:
        return term_shape if self._adds else term_shape[1:]

    def term(self, result: tf.Tensor, size: Count | None, per_chunk: bool) -> tf.Tensor:
        """What the step hands to the accumulator."""
        if self.reduction == STACK:
            return result
        has_axis = size is not None and not per_chunk
        wide = tf.int64 if self.reduction == "mean" and self.dtype.is_integer else at_least_single(self.dtype)
        result = tf.cast(result, wide)
        if not self._adds:
            return result if has_axis else result[None]
        if has_axis:
            return tf.reduce_sum(result, 0)
        return result * tf.cast(size, wide) if per_chunk and self.reduction == "mean" else result

    def finish(self, outputs: Values, length: Count) -> tf.Tensor:
        result = outputs[self.slot]
        if self.reduction == "mean" and self.dtype.is_integer:
            result = tf.truncatediv(result, tf.maximum(tf.cast(length, result.dtype), 1))
        elif self.reduction == "mean":
            result /= tf.cast(length, result.dtype)
        elif self.reduction == "logsumexp":
            result = tf.math.log(result) + LogSumExp.shift(outputs[self.accumulator.needed[0]])
        return tf.cast(result, self.dtype)
