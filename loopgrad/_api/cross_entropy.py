"""The cross-entropy of a linear layer, for a few tokens at a time."""

import numbers
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._api.reduce import map_loop, reduce_loop
from loopgrad._base.arguments import checked_count, checked_number, require_flags
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.tensors import after, at_least_single
from loopgrad._base.tf_private import tf_settings

_REDUCTIONS = ("sum_over_batch_size", "mean", "mean_with_sample_weight", "sum", "none", None)


@dataclass(frozen=True)
class CrossEntropy:
    """The options of `loopgrad.losses.linear_cross_entropy`."""

    ignore_class: int | None
    label_smoothing: float
    transpose_kernel: bool
    reduction: str | None
    chunk_size: int | str
    memory_limit: int | str | None

    def __post_init__(self) -> None:
        if not isinstance(self.reduction, str | None) or self.reduction not in _REDUCTIONS:
            raise LoopgradValueError(f"reduction must be one of {_REDUCTIONS}, but is {self.reduction!r}.")
        if not isinstance(ignored := self.ignore_class, numbers.Integral | None) or isinstance(ignored, bool):
            raise LoopgradTypeError(f"ignore_class must be one Python integer or None, but is {ignored!r}.")
        checked_number("label_smoothing", self.label_smoothing, "from 0 to 1", lambda x: 0 <= x <= 1)
        require_flags(transpose_kernel=self.transpose_kernel)
        checked_count("chunk_size", self.chunk_size, ("auto",))

    @property
    def reduces(self) -> bool:
        return self.reduction not in ("none", None)

    @tf_settings.own_code
    def __call__(
        self,
        hidden: Any,
        kernel: Any,
        labels: Any,
        bias: Any,
        sample_weight: Any,
        mask: Any,
        in_layer: bool = False,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The loss. A layer also gets the numbers of tokens that are predicted right, and that count.

        Its loss is not divided among the replicas, since Keras does that.
        """
        hidden = _tensor("hidden", hidden)
        if not hidden.dtype.is_floating:
            raise LoopgradTypeError(f"hidden must hold floats, but holds {hidden.dtype.name}. Cast it.")
        if hidden.shape.rank == 0:
            raise LoopgradValueError("hidden must have shape [..., width], but is a scalar.")
        dtype = at_least_single(hidden.dtype)
        width, order = hidden.shape[-1], -1 if self.transpose_kernel else 1
        layout = "[classes, width]" if self.transpose_kernel else "[width, classes]"
        layout += f" with transpose_kernel={self.transpose_kernel}"
        kernel = _parameter("kernel", kernel, hidden, [width, None][::order], layout)
        class_axis = 0 if self.transpose_kernel else 1
        if bias is not None:
            bias = _parameter("bias", bias, hidden, [kernel.shape[class_axis]], "[classes]")

        tokens = tf.shape(hidden)[:-1]
        labels = _labels(labels, hidden)
        counted = None if mask is None else tf.cast(mask, tf.bool)
        if self.ignore_class is not None:
            counted = tf.not_equal(labels, self.ignore_class) & (True if counted is None else counted)
        if counted is not None:
            counted = tf.broadcast_to(counted, tokens)
        weights = _weights(sample_weight, counted, hidden, self.reduction, dtype, 1 if in_layer else None)
        counted = tf.ones(tokens, tf.bool) if counted is None else counted
        wrong = _out_of_range(labels, counted, tf.shape(kernel, tf.int64)[class_axis])
        # XLA drops assertions. There, these NaNs reach the loss and its gradients instead.
        with tf_settings.without_op_callbacks():
            weights *= tf.where(wrong, tf.constant(float("nan"), dtype), 1)
        labels = tf.where(counted & ~wrong, labels, tf.zeros_like(labels))

        @tf_settings.own_code
        def chunk_losses(chunk: tuple[tf.Tensor, ...]) -> list[tf.Tensor]:
            rows, labels, counted, weights = chunk
            # An ignored token may hold anything, NaN included.
            rows = tf.where(counted[:, None], rows, tf.zeros([], rows.dtype))
            logits = tf.matmul(rows, kernel, transpose_b=self.transpose_kernel)
            logits = tf.cast(logits if bias is None else tf.nn.bias_add(logits, bias), dtype)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            if self.label_smoothing:
                # The loss against a uniform target differs only in which logit is subtracted.
                picked = tf.gather(logits, labels, batch_dims=1)
                losses += float(self.label_smoothing) * (picked - tf.reduce_mean(logits, 1))
            hits = [tf.cast(counted & _is_first(logits, labels), tf.int32)] if in_layer else []
            return [tf.where(counted, losses, tf.zeros([], dtype)) * weights, *hits]

        rows = tf.reshape(hidden, [-1, tf.shape(hidden)[-1] if width is None else width])
        over = (rows, *(tf.reshape(tensor, [-1]) for tensor in (labels, counted, weights)))
        loop: Any = reduce_loop if self.reduces else map_loop
        options = {"chunk_size": self.chunk_size, "memory_limit": self.memory_limit}
        loss, *hits = loop(chunk_losses, over, name="linear_cross_entropy", **options)
        loss = loss if self.reduces else tf.ensure_shape(tf.reshape(loss, tokens), hidden.shape[:-1])
        return loss, [tf.reduce_sum(tf.cast(each, tf.int32)) for each in (*hits, counted)] if in_layer else []


def _is_first(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Whether each label is its row's argmax. XLA's own takes one entry at a time on a CPU."""
    picked = tf.gather(logits, labels, batch_dims=1)[:, None]
    is_earlier = tf.range(tf.shape(logits)[1]) < tf.cast(labels, tf.int32)[:, None]
    return tf.reduce_all((logits < picked) | (~is_earlier & (logits <= picked)), 1)


def _tensor(name: str, value: Any, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    try:
        tensor = tf.convert_to_tensor(value, dtype_hint=dtype_hint)
    except (TypeError, ValueError) as error:
        raise LoopgradTypeError(f"{name} must be a dense tensor, but is a {type(value).__name__}.") from error
    if tensor.shape.rank is None:
        raise LoopgradValueError(f"The rank of {name} is unknown. Declare it with tf.ensure_shape.")
    return tensor


def _parameter(name: str, value: Any, hidden: tf.Tensor, shape: list[int | None], layout: str) -> tf.Tensor:
    """The kernel or the bias in the dtype of `hidden`, as a `Dense` layer with mixed precision casts it."""
    tensor = _tensor(name, value, hidden.dtype)
    if tensor.dtype not in (hidden.dtype, at_least_single(hidden.dtype)):
        raise LoopgradTypeError(
            f"{name} holds {tensor.dtype.name} and hidden holds {hidden.dtype.name}. Cast one of them."
        )
    if not tensor.shape.is_compatible_with(shape):
        raise LoopgradValueError(f"{name} has shape {tensor.shape}, but must be {layout}, here {shape}.")
    return tf.cast(tensor, hidden.dtype)


def _labels(value: Any, hidden: tf.Tensor) -> tf.Tensor:
    labels, shape = _tensor("labels", value), hidden.shape[:-1]
    if not (labels.dtype.is_integer or labels.dtype.is_floating):
        raise LoopgradTypeError(f"labels must hold class indices, but holds {labels.dtype.name}.")
    if labels.shape.rank == hidden.shape.rank and labels.shape[-1] in (1, None):
        labels = tf.squeeze(labels, -1)
    advice = "Give one class index for each token, not one-hot rows."
    if not labels.shape.is_compatible_with(shape):
        raise LoopgradValueError(f"labels has shape {labels.shape} and hidden has {hidden.shape}. {advice}")
    if not (labels.shape.is_fully_defined() and shape.is_fully_defined()):
        shapes = tf.shape(labels), tf.shape(hidden)[:-1]
        message = f"labels and the tokens of hidden differ in shape. {advice}"
        labels = after([tf.Assert(tf.reduce_all(tf.equal(*shapes)), [message, *shapes])], labels)
    return tf.cast(labels, tf.int64)


def _out_of_range(labels: tf.Tensor, counted: tf.Tensor, classes: tf.Tensor) -> tf.Tensor:
    """Which labels name no class. It raises if any does, outside the loop so that XLA may compile that."""
    wrong = counted & ((labels < 0) | (labels >= classes))
    advice = "Fix the label, or pass it as ignore_class."
    if tf.executing_eagerly():
        if tf.reduce_any(wrong):
            raise LoopgradValueError(f"The label {labels[wrong][0]} is outside [0, {classes}). {advice}")
        return wrong
    message = f"A label is outside [0, classes). {advice} The least and greatest labels, and classes:"
    found = [message, tf.reduce_min(labels), tf.reduce_max(labels), classes]
    return after([tf.Assert(~tf.reduce_any(wrong), found)], wrong)


def _weights(
    sample_weight: Any,
    counted: tf.Tensor | None,
    hidden: tf.Tensor,
    reduction: str | None,
    dtype: tf.DType,
    replicas: int | None,
) -> tf.Tensor:
    """Each token's factor in the loss. A mean's divisor is in it, so the gradient needs no rescaling."""
    shape, tokens = hidden.shape[:-1], tf.shape(hidden)[:-1]
    kept = tf.ones(tokens, dtype) if counted is None else tf.cast(counted, dtype)
    weights = given = kept
    if sample_weight is not None:
        given = tf.cast(_tensor("sample_weight", sample_weight, dtype), dtype)
        if given.shape.rank == shape.rank + 1 and given.shape[-1] == 1:
            given = tf.squeeze(given, -1)
        elif given.shape.rank == shape.rank - 1 and shape[-1] == 1:
            given = given[..., None]
        pairs = zip(given.shape[::-1], shape[::-1])
        if given.shape.rank > shape.rank or any(b is not None and a not in (1, None, b) for a, b in pairs):
            raise LoopgradValueError(
                f"sample_weight has shape {given.shape}, which does not broadcast to the tokens' {shape}. "
                "For one weight a sequence, pass sample_weight[:, None]."
            )
        weights = tf.broadcast_to(given, tokens) * kept
    if reduction in ("sum", "none", None):
        return weights
    # Keras sums the weights as they were given, unless a mask has broadcast them.
    shares = kept if reduction != "mean_with_sample_weight" else given if counted is None else weights
    # The replicas' gradients are added up, so each takes its part of the mean, as in Keras.
    replicas = replicas or tf.distribute.get_strategy().num_replicas_in_sync
    return tf.math.divide_no_nan(weights, tf.reduce_sum(shares) * replicas)
