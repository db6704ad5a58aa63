"""Losses that never hold their largest tensor."""

from typing import Any

import tensorflow as tf

from loopgrad._api.cross_entropy import CrossEntropy
from loopgrad._base.tf_private import tf_settings

__all__ = ["linear_cross_entropy"]


@tf_settings.own_code
def linear_cross_entropy(
    hidden: Any,
    kernel: Any,
    labels: Any,
    *,
    bias: Any = None,
    sample_weight: Any = None,
    ignore_class: int | None = None,
    label_smoothing: float = 0.0,
    transpose_kernel: bool = False,
    reduction: str | None = "sum_over_batch_size",
    chunk_size: int | str = "auto",
    memory_limit: int | str | None = None,
) -> tf.Tensor:
    """The sparse cross-entropy of `hidden @ kernel + bias`, holding the logits of a few tokens at a time.

    Examples:
      >>> loss = loopgrad.losses.linear_cross_entropy(tf.ones([3, 2]), tf.zeros([2, 10]), [4, 0, 9])
      >>> round(float(tf.exp(loss)), 3)
      10.0

    Args:
      hidden: Floats of shape `[..., width]`. Tokens that its Keras mask hides are ignored.
      kernel: `[width, classes]`. It may be float32 where `hidden` has half precision.
      labels: Class indices of shape `[...]` or `[..., 1]`. One out of range raises, or gives NaN under XLA.
      bias: `[classes]`, or None.
      sample_weight: Weights that broadcast to the tokens' shape.
      ignore_class: A label whose tokens count neither in the loss nor in a mean's divisor.
      label_smoothing: The share of each target, from 0 to 1, that is spread evenly over the classes.
      transpose_kernel: Whether `kernel` is `[classes, width]`, as a tied embedding table is.
      reduction: As in `keras.losses`: "sum_over_batch_size" or "mean", "mean_with_sample_weight", "sum",
        or "none" or None.
      chunk_size: The number of tokens whose logits exist at once, or "auto".
      memory_limit: A bound on working memory, in bytes or as text such as "256MB".

    Returns:
      A scalar, or a loss for each token if nothing is reduced. Half precision gives float32.
    """
    loss = CrossEntropy(ignore_class, label_smoothing, transpose_kernel, reduction, chunk_size, memory_limit)
    return loss(hidden, kernel, labels, bias, sample_weight, getattr(hidden, "_keras_mask", None))[0]
