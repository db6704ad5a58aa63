"""When to stop."""

import dataclasses

import tensorflow as tf

from loopgrad._base.tensors import epsilon
from loopgrad._schedules.schedule import MOST_STEPS

# The outputs of both engines besides the solution.
CONVERGED, RESIDUAL, COUNT = "converged", "residual", "count"

# Well above what rounding moves an iterate by.
_RTOLS = {tf.float64: 1e-12, tf.float32: 5e-6, tf.float16: 4e-3, tf.bfloat16: 2e-2}
# How many times `maximum_iterations` it may take to make sure of each entry.
_REFINING = 5


def default_rtol(dtype: tf.DType) -> float:
    return _RTOLS[dtype.real_dtype]


@dataclasses.dataclass(frozen=True)
class Criteria:
    """A tolerance that is None goes by the dtype."""

    rtol: float | None
    atol: float | None
    maximum_iterations: int

    def most_iterations(self, is_close: tf.Tensor) -> tf.Tensor:
        """Bound the iterations. Once the largest entries are close, the error and the small ones get more."""
        return tf.where(
            is_close, min(_REFINING * self.maximum_iterations, MOST_STEPS), self.maximum_iterations
        )

    def relative(self, dtype: tf.DType) -> float:
        """Give the relative tolerance for this dtype."""
        return default_rtol(dtype) if self.rtol is None else self.rtol

    def allowance(self, dtype: tf.DType, size: tf.Tensor | float, greatest: tf.Tensor) -> tf.Tensor:
        """Bound the move of a leaf that is nearly done. `greatest` is the largest size that it has had.

        By default, one that tends to zero may move by the rounding of what it was.
        """
        atol = epsilon(dtype) * tf.minimum(greatest, 1) if self.atol is None else self.atol
        return tf.convert_to_tensor(atol + self.relative(dtype) * size, tf.float64)
