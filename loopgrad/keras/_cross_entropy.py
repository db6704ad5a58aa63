"""`loopgrad.keras.LinearCrossEntropy`, and its metric."""

import weakref
from typing import Any

import keras
import tensorflow as tf

from loopgrad._api.cross_entropy import CrossEntropy
from loopgrad._base.arguments import checked_count
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad.keras import _sample_weights
from loopgrad.keras._stock import require_tensorflow
from loopgrad.keras._ties import Tie

# For each graph, the metrics whose layers it calls, and whether it gives them labels.
_calls: weakref.WeakKeyDictionary[tf.Graph, dict[int, bool]] = weakref.WeakKeyDictionary()


class Accuracy(keras.metrics.Mean):
    """It has no result in a model that takes only the logits, where it would hide the compiled accuracy."""

    def note_call(self, has_labels: bool) -> None:
        graph = None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
        while hasattr(graph, "outer_graph"):
            calls = _calls.setdefault(graph, {})
            calls[id(self)] = calls.get(id(self), False) or has_labels
            graph = getattr(graph, "outer_graph", None)

    def reset_state(self) -> None:
        # Of the layer's code, only this runs at the start of every `fit` and `evaluate`.
        _sample_weights.refuse_dropped()
        super().reset_state()

    def result(self) -> Any:
        if tf.executing_eagerly():
            is_fed = bool(self.count.value > 0)
        else:
            is_fed = _calls.get(tf.compat.v1.get_default_graph(), {}).get(id(self), True)
        return super().result() if is_fed else {}


def _weight_options(weight: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Take a weight's initializer, regularizer and constraint out of `kwargs`."""
    kinds = "initializer", "regularizer", "constraint"
    return {kind: getattr(keras, f"{kind}s").get(kwargs.pop(f"{weight}_{kind}", None)) for kind in kinds}


@keras.saving.register_keras_serializable(package="loopgrad")
class LinearCrossEntropy(keras.Layer):
    """A `Dense` layer and its sparse cross-entropy, which holds the logits of a few tokens at a time.

    `layer(hidden, labels, sample_weight=None)` adds the loss to the model's, tracks `accuracy`, and returns
    the loss. `layer(hidden)` returns the logits.

    Examples:
      >>> head = loopgrad.keras.LinearCrossEntropy(10, kernel_initializer="zeros")
      >>> round(float(tf.exp(head(tf.ones([3, 2]), tf.constant([4, 0, 9])))), 3), head(tf.ones([3, 2])).shape
      (10.0, TensorShape([3, 10]))

    Args:
      classes: The number of classes.
      use_bias: Whether the logits have a bias.
      embedding: A `keras.layers.Embedding` whose table is used as the kernel.
      ignore_class: As for `loopgrad.losses.linear_cross_entropy`, as are the next four.
      label_smoothing: The share of each target that is spread evenly over the classes.
      reduction: How the tokens' losses become one.
      chunk_size: The number of tokens whose logits exist at once, or "auto".
      memory_limit: A bound on working memory, in bytes or as text such as "256MB".
      metric_name: That of the accuracy. Each of several heads in a model needs its own.
      **kwargs: `Dense`'s initializers, regularizers and constraints for the kernel and the bias, and the
        arguments of `keras.Layer`.
    """

    def __init__(
        self,
        classes: int,
        *,
        use_bias: bool = True,
        embedding: Any = None,
        ignore_class: int | None = None,
        label_smoothing: float = 0.0,
        reduction: str | None = "sum_over_batch_size",
        chunk_size: int | str = "auto",
        memory_limit: int | str | None = None,
        metric_name: str = "accuracy",
        **kwargs: Any,
    ) -> None:
        require_tensorflow("LinearCrossEntropy")
        kwargs = {"kernel_initializer": "glorot_uniform", "bias_initializer": "zeros"} | kwargs
        weight_options = {name: _weight_options(name, kwargs) for name in ("kernel", "bias")}
        super().__init__(**kwargs)
        self.classes, self.use_bias = checked_count("classes", classes), use_bias
        if not isinstance(embedding, keras.layers.Embedding | None):
            raise LoopgradTypeError(f"embedding must be a keras.layers.Embedding, but is {embedding!r}.")
        if embedding is not None and embedding.input_dim != classes:
            raise LoopgradValueError(f"classes is {classes}, but embedding has {embedding.input_dim} rows.")
        self.embedding, self._weight_options = embedding, weight_options
        is_tied = embedding is not None
        self._loss = CrossEntropy(ignore_class, label_smoothing, is_tied, reduction, chunk_size, memory_limit)
        self.accuracy = Accuracy(name=metric_name)
        self._tie = Tie()
        self.supports_masking = True
        # Half precision would round labels that come as floats, and the sample weights.
        self.autocast = False

    def build(self, hidden_shape: Any) -> None:
        width = hidden_shape[-1]
        if self.embedding is None:
            self.kernel = self.add_weight(
                (width, self.classes), name="kernel", **self._weight_options["kernel"]
            )
        elif self.embedding.output_dim != width:
            raise LoopgradValueError(f"hidden has width {width}, and embedding {self.embedding.output_dim}.")
        elif not self.embedding.built:
            self.embedding.build(None)
        self.bias = None
        if self.use_bias:
            self.bias = self.add_weight((self.classes,), name="bias", **self._weight_options["bias"])

    def call(
        self, hidden: Any, labels: Any = None, sample_weight: Any = None, hidden_mask: Any = None
    ) -> Any:
        is_tied, dtype = self.embedding is not None, self.compute_dtype
        if getattr(self.embedding, "quantization_mode", None):
            raise UnsupportedError(
                "embedding is quantized, so its table is no kernel. Leave it out of quantize."
            )
        self.accuracy.note_call(labels is not None)
        # Keras passes the mask only if the labels are a tensor too.
        hidden_mask = getattr(hidden, "_keras_mask", None) if hidden_mask is None else hidden_mask
        hidden = tf.cast(hidden, dtype)
        kernel = keras.ops.cast(self.kernel if self.embedding is None else self.embedding.embeddings, dtype)
        bias = None if self.bias is None else keras.ops.cast(self.bias, dtype)
        if labels is None:
            logits = tf.einsum("...w,cw->...c" if is_tied else "...w,wc->...c", hidden, kernel)
            return logits if bias is None else logits + bias
        if (weights := _sample_weights.of_step(hidden)) is not None:
            given = 1 if sample_weight is None else tf.cast(sample_weight, weights.dtype)
            sample_weight = weights * given
        loss, (hits, tokens) = self._loss(hidden, kernel, labels, bias, sample_weight, hidden_mask, True)
        self.add_loss(loss)
        hits, tokens = (tf.cast(count, self.accuracy.dtype) for count in (hits, tokens))
        self.accuracy.update_state(tf.math.divide_no_nan(hits, tokens), sample_weight=tokens)
        return loss

    def _keep_tie(self, hidden: Any) -> None:
        """Keras gives it a copy of the embedding when it clones a model, or loads one that nests the two."""
        found, copy = self._tie.resolve(self.embedding, hidden), self.embedding
        # Keras lets no built layer take another, hence past its tracking of attributes.
        self._layers[:] = [found if layer is copy else layer for layer in self._layers]
        object.__setattr__(self, "embedding", found)

    def compute_output_spec(self, hidden: Any, labels: Any = None, *_: Any, **__: Any) -> Any:
        if self.embedding is not None:
            self._keep_tie(hidden)
        if labels is None:
            return keras.KerasTensor((*hidden.shape[:-1], self.classes), self.compute_dtype)
        dtype = keras.backend.result_type(self.compute_dtype, "float32")
        return keras.KerasTensor(() if self._loss.reduces else hidden.shape[:-1], dtype)

    def _set_mask_metadata(self, inputs: Any, outputs: Any, previous_mask: Any) -> None:
        """Only the logits have the tokens' mask. `compute_mask` is not told which the output is."""
        if len(outputs.shape) == len(inputs.shape):
            super()._set_mask_metadata(inputs, outputs, previous_mask)

    def get_config(self) -> dict[str, Any]:
        options = "ignore_class", "label_smoothing", "reduction", "chunk_size", "memory_limit"
        config = {"classes": self.classes, "use_bias": self.use_bias, "metric_name": self.accuracy.name}
        config["embedding_position"] = self._tie.position
        config |= {name: getattr(self._loss, name) for name in options}
        objects = {f"{w}_{name}": x for w, found in self._weight_options.items() for name, x in found.items()}
        for name, each in (objects | {"embedding": self.embedding}).items():
            config[name] = keras.saving.serialize_keras_object(each)
        return super().get_config() | config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "LinearCrossEntropy":
        config = config | {"embedding": keras.saving.deserialize_keras_object(config["embedding"])}
        position = config.pop("embedding_position")
        layer = cls(**config)
        layer._tie = Tie(position, has_copy=True)
        return layer
