"""`loopgrad.keras.MultiHeadAttention`, and the same saving for Keras's own attention layers.

Both replace two methods: the one that joins the masks, and the one that makes the scores.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from loopgrad._api.attention import Attention, attention
from loopgrad._api.options import shared_options
from loopgrad._base import context
from loopgrad._base.tensors import shape_of
from loopgrad._base.tf_private import tf_settings
from loopgrad._engines.attention.blocks import Band, Dropout
from loopgrad.keras._patches import patch
from loopgrad.keras._stock import is_stock, require_tensorflow, runs_stock_methods

_STOCK = keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention
# A layer that has its own version of any of these may need the scores.
_METHODS = ["call", "_build_attention", "_compute_attention", "_masked_softmax"]
_METHODS += (f"_compute_{kind}_mask" for kind in ("attention", "causal", "sliding_window"))


class _Masks(NamedTuple):
    """The arguments from which Keras would build one mask."""

    query_mask: Any = None
    value_mask: Any = None
    key_mask: Any = None
    attention_mask: Any = None
    use_causal_mask: bool = False

    def apart(self) -> dict[str, tf.Tensor]:
        """Each broadcasts to `[batch, heads, queries, keys]`."""
        found = {}
        for name, mask in self._asdict().items():
            if name != "use_causal_mask" and mask is not None:
                mask = tf.cast(mask, tf.bool)
                if name != "attention_mask":
                    mask = tf.expand_dims(mask, -1 if name == "query_mask" else -2)
                found[name] = mask[:, None] if mask.shape.rank == 3 else mask
        return found


def _is_unchanged(layer: Any) -> bool:
    parent = MultiHeadAttention if isinstance(layer, MultiHeadAttention) else _stock(layer)
    return runs_stock_methods(layer, _METHODS, parent)


def _takes_over(layer: Any) -> bool:
    # An op of loopgrad's loses its gradient when it is vectorized, as by `TimeDistributed`.
    return _is_unchanged(layer) and not (tf_settings.is_vectorizing() or context.now().overrides)


def _compute_mask(layer: Any, plain: Callable[..., Any], /, *args: Any, **masks: Any) -> Any:
    return _Masks(**masks) if _takes_over(layer) else plain(*args, **masks)


def _compute_attention(
    jit_compile: bool | str, layer: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return _attended(layer, jit_compile, *args, **kwargs) if _takes_over(layer) else plain(*args, **kwargs)


def _stock(layer: Any) -> Any:
    return next(stock for stock in _STOCK if isinstance(layer, stock))


@tf_settings.own_code
def _attended(
    layer: Any,
    jit_compile: bool | str,
    query: tf.Tensor,
    key: tf.Tensor,
    value: tf.Tensor,
    attention_mask: _Masks | None = None,
    training: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> tuple[tf.Tensor, tf.Tensor | None]:
    given, stock = attention_mask or _Masks(use_causal_mask=use_causal_mask), _stock(layer)
    window = getattr(layer, "_sliding_window", None) or getattr(layer, "sliding_window", None)
    reach = None if window is None else window - 1
    band, masks = Band(reach, 0 if given.use_causal_mask else reach), given.apart()
    is_sole_mask = list(masks) == ["attention_mask"] and band == Band(None, None)
    if stock is keras.layers.GroupQueryAttention and layer.dropout and is_sole_mask:
        # It reaches Keras's softmax uncast, which has this rule.
        masks = _Masks(attention_mask=tf.cast(given.attention_mask, tf.float32) > 0.5).apart()
    axes, rank = getattr(layer, "_attention_axes", (1,)), query.shape.rank
    is_sequence = rank == 4 and tuple(axes) == (1,)
    is_unmasked = not masks and band == Band(None, None)
    is_unmasked_grid = is_unmasked and axes and 0 < min(axes) <= max(axes) < rank - 2
    wants_scores = return_attention_scores or getattr(layer, "_return_attention_scores", False)
    has_stock_parts = type(layer._softmax) is keras.layers.Softmax and is_stock(layer._softmax)
    has_stock_parts &= type(layer._dropout_layer) is keras.layers.Dropout and is_stock(layer._dropout_layer)
    if wants_scores or not has_stock_parts or not (is_sequence or is_unmasked_grid):
        mask = stock._compute_attention_mask(layer, query, value, **given._asdict())
        rest = training, *[True] * return_attention_scores
        return stock._compute_attention(layer, query, key, value, mask, *rest)

    dropping, dropout, seed = layer._dropout_layer, None, None
    if training and layer.dropout and dropping.rate:
        dropout = Dropout(float(dropping.rate), tf.as_dtype(dropping.compute_dtype))
        # Keras narrows its seeds so.
        seed = tf.cast(dropping.seed_generator.next(), tf.int64) % (tf.int32.max - 1)
        seed = tf.cast(seed, tf.int32)
    options = shared_options("attention", attention, layer.name, jit_compile, None)
    # In a layer that has dropout, Keras gives zeros to a query that sees no key.
    call = Attention(options, band, dropout=dropout, averages_unseeing=not layer.dropout)
    scale = layer._inverse_sqrt_key_dim if stock is _STOCK[0] else layer._inverse_sqrt_head_dim
    query, key, value = _with_one_batch_size(query, key, value)
    if is_sequence:
        return call(query, key, value, masks, scale=scale, seed=seed), None
    order = [*(axis for axis in range(rank - 2) if axis not in axes), *axes, rank - 2, rank - 1]
    moved = [tf.transpose(tensor, order) for tensor in (query, key, value)]
    query, key, value = (_as_sequence(tensor, len(axes)) for tensor in moved)
    output = call(query, key, value, {}, scale=scale, seed=seed)
    output = tf.reshape(output, [*shape_of(moved[0])[:-1], value.shape[-1]])
    return tf.transpose(output, [order.index(axis) for axis in range(rank)]), None


def _with_one_batch_size(*tensors: tf.Tensor) -> list[tf.Tensor]:
    """Keras lets one example serve a whole batch."""
    sizes = [shape_of(tensor)[0] for tensor in tensors if tensor.shape[0] != 1]
    if not sizes:
        return list(tensors)
    known = [size for size in sizes if isinstance(size, int)]
    batch = known[0] if known else functools.reduce(lambda a, b: tf.where(tf.equal(a, 1), b, a), sizes)
    return [tf.broadcast_to(t, [batch, *shape_of(t)[1:]]) if t.shape[0] in (1, None) else t for t in tensors]


def _as_sequence(tensor: tf.Tensor, attended_axes: int) -> tf.Tensor:
    """Those axes stand just before the heads."""
    *leading, heads, size = shape_of(tensor)
    parts = leading[:-attended_axes], leading[-attended_axes:]
    return tf.reshape(tensor, [*(functools.reduce(lambda a, b: a * b, part) for part in parts), heads, size])


def _if_sparing(
    method: Callable[..., Any], layer: Any, plain: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run a replacement only in the call of a converted model. Another model may share the layer."""
    is_sparing = layer in context.now().spared_layers
    return method(layer, plain, *args, **kwargs) if is_sparing else plain(*args, **kwargs)


def _compute_spared(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _compute_attention(context.now().spared_layers[layer], layer, *args, **kwargs)


@contextlib.contextmanager
def without_scores(model: Any, jit_compile: bool | str) -> Iterator[bool]:
    """Have the stock attention layers that a model has by now build no scores. Tell whether there are any."""
    layers = [x for x in model._flatten_layers() if isinstance(x, _STOCK) and _is_unchanged(x)]
    for layer in layers:
        if not isinstance(layer, MultiHeadAttention) and "_compute_attention" not in vars(layer):
            patch(layer, "_compute_attention", functools.partial(_if_sparing, _compute_spared))
            patch(layer, "_compute_attention_mask", functools.partial(_if_sparing, _compute_mask))
    with context.changed(spared_layers={**context.now().spared_layers, **dict.fromkeys(layers, jit_compile)}):
        yield bool(layers)


@keras.saving.register_keras_serializable(package="loopgrad")
class MultiHeadAttention(keras.layers.MultiHeadAttention):
    """`keras.layers.MultiHeadAttention` in memory that is linear in the length.

    Examples:
      >>> x = tf.ones([2, 1000, 32])
      >>> loopgrad.keras.MultiHeadAttention(num_heads=4, key_dim=8)(x, x, use_causal_mask=True).shape
      TensorShape([2, 1000, 32])

    Its arguments, masks, weights and weights files are the stock layer's. It builds the scores only if they
    are asked for, or if it is given a mask on an input that has more than three axes.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        require_tensorflow("MultiHeadAttention")
        super().__init__(*args, **kwargs)

    def _compute_attention_mask(self, *args: Any, **kwargs: Any) -> Any:
        return _compute_mask(self, super()._compute_attention_mask, *args, **kwargs)

    def _compute_attention(self, *args: Any, **kwargs: Any) -> Any:
        return _compute_attention("auto", self, super()._compute_attention, *args, **kwargs)
