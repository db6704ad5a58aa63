"""`attention`."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._api.options import shared_options
from loopgrad._base.arguments import checked_number, require_flags
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.tensors import (
    Values,
    after,
    as_tensor,
    assertion,
    at_least_single,
    dimension,
    larger,
    shape_of,
)
from loopgrad._base.tf_private import tf_settings, tf_xla
from loopgrad._emitting import draws
from loopgrad._engines.attention.blocks import Band, Dropout, state_of
from loopgrad._engines.attention.op import AttentionOp
from loopgrad._engines.attention.steps import BIAS, KEY, OUTPUT, QUERY, SCALE, SEED, TOTAL, VALUE, Scoring
from loopgrad._engines.loop import Options
from loopgrad._planner import calling, choosing
from loopgrad._runtime import failures

_AXES = "batch size", "length", "number of heads", "head size"
_SCORE_AXES = "batch size", "number of heads", "number of queries", "number of keys"


@tf_settings.own_code
def attention(
    query: Any,
    key: Any,
    value: Any,
    bias: Any = None,
    mask: Any = None,
    scale: Any = None,
    is_causal: bool = False,
    *,
    attn_logits_soft_cap: float | None = None,
    dropout: float = 0.0,
    memory_limit: int | str | None = None,
) -> tf.Tensor:
    """`keras.ops.dot_product_attention`, holding one block of the scores at a time.

    Examples:
      >>> x = tf.ones([2, 1000, 4, 16])
      >>> loopgrad.attention(x, x, x, is_causal=True).shape
      TensorShape([2, 1000, 4, 16])

    Args:
      query: `[batch, queries, heads, size]`.
      key: `[batch, keys, key heads, size]`. Each key head serves an equal run of the query's heads.
      value: As `key`, except that its last axis may have any size.
      bias: Added to the logits. It broadcasts to `[batch, heads, queries, keys]`, and gets a gradient.
      mask: True where a query may see a key, and broadcast as `bias` is. As in Keras, a query that may see
        none gets the mean of all the values.
      scale: The products' factor, a number or a scalar tensor. The default is `size ** -0.5`.
      is_causal: Whether query i sees only the keys up to i. Blocks beyond that are skipped.
      attn_logits_soft_cap: With this as c, a scaled product s becomes `c * tanh(s / c)`, before any bias.
      dropout: The share of the weights to drop, whenever it is called.
      memory_limit: A bound on the blocks' working memory, in bytes or as text such as "256MB".

    Returns:
      `[batch, queries, heads, value size]`. With half precision, the work is done in float32.
    """
    require_flags(is_causal=is_causal)
    cap = attn_logits_soft_cap
    cap = None if cap is None else checked_number("attn_logits_soft_cap", cap, "positive", lambda x: x > 0)
    rate = checked_number("dropout", dropout, "at least 0 and less than 1", lambda x: 0 <= x < 1)
    options = shared_options("attention", attention, None, "auto", memory_limit)
    call = Attention(options, Band(None, 0 if is_causal else None), cap, Dropout(rate) if rate else None)
    return call(query, key, value, {} if mask is None else {"mask": mask}, bias=bias, scale=scale)


@dataclass(frozen=True)
class Attention:
    """With the further options that Keras's layers need."""

    options: Options
    band: Band
    soft_cap: float | None = None
    dropout: Dropout | None = None
    # Whether a query that sees no key gets the mean of the values, and not zeros.
    averages_unseeing: bool = True

    def __call__(
        self,
        query: Any,
        key: Any,
        value: Any,
        masks: Mapping[str, Any],
        bias: Any = None,
        scale: Any = None,
        seed: tf.Tensor | None = None,
    ) -> tf.Tensor:
        """`masks` are by their names in errors. `seed` is as for a stateless random op."""
        inputs = _operands({QUERY: query, KEY: key, VALUE: value})
        dtype = inputs[QUERY].dtype
        inputs |= {name: _broadcasting(name, mask, True) for name, mask in masks.items()}
        inputs |= {} if bias is None else {BIAS: _broadcasting(BIAS, bias, False, at_least_single(dtype))}
        inputs = _fitted(inputs)
        inputs[SCALE] = _scale(scale, inputs[QUERY])
        if any(0 in inputs[slot].shape[:3].as_list() for slot in (QUERY, VALUE)):
            zero = tf.add_n([tf.reduce_sum(inputs[slot][:0]) for slot in (QUERY, KEY, VALUE)])
            return tf.fill([*shape_of(inputs[QUERY])[:3], dimension(inputs[VALUE], 3)], zero)
        if self.dropout:
            inputs[SEED] = state_of(draws.seed(draws.fresh_key(None), 0) if seed is None else seed)
        widths = [inputs[slot].shape[3] for slot in (QUERY, VALUE)]
        side = choosing.attention_side(widths, at_least_single(dtype).size, self.options)
        scoring = Scoring(side, self.band, tuple(masks), self.soft_cap, self.dropout)
        with tf_settings.without_op_callbacks():
            op, inputs = AttentionOp.of(scoring, inputs, self.options)
        op.choices = replace(choosing.common(op.engine.step, op.blocks, self.options), side=side)
        outputs = calling.run(op, inputs)
        output = outputs[OUTPUT]
        if self.averages_unseeing and (masks or BIAS in inputs or self.band.before is not None):
            output = tf.where(tf.equal(outputs[TOTAL], 0)[..., None], _mean(inputs), output)
        return tf.cast(output, dtype)


def _operands(given: Mapping[str, Any]) -> Values:
    """In their common dtype, as Keras takes them."""
    tensors = {name: as_tensor(name, value) for name, value in given.items()}
    for name, tensor in tensors.items():
        if not tensor.dtype.is_floating:
            raise LoopgradTypeError(f"{name} must hold floats, but holds {tensor.dtype.name}. Cast it.")
        if tensor.shape.rank not in (4, None):
            raise LoopgradValueError(
                f"{name} must have shape [batch, length, heads, size], but has shape {tensor.shape}."
            )
    dtypes = {tensor.dtype for tensor in tensors.values()}
    dtype = dtypes.pop() if len(dtypes) == 1 else max(map(at_least_single, dtypes), key=lambda d: d.size)
    ranked = {name: t if t.shape.rank else tf.ensure_shape(t, [None] * 4) for name, t in tensors.items()}
    return {name: tf.cast(tensor, dtype) for name, tensor in ranked.items()}


def _broadcasting(name: str, value: Any, is_mask: bool, hint: tf.DType | None = None) -> tf.Tensor:
    """With four axes."""
    is_python = isinstance(value, list | tuple | numbers.Real)
    tensor = tf.convert_to_tensor(value, dtype_hint=hint) if is_python else as_tensor(name, value)
    if not (tensor.dtype.is_bool if is_mask else tensor.dtype.is_floating):
        fix = "booleans. An additive mask is a bias" if is_mask else "floats. A boolean one is a mask"
        raise LoopgradTypeError(f"{name} holds {tensor.dtype.name}, but must hold {fix}.")
    if tensor.shape.rank is None or tensor.shape.rank > 4:
        raise LoopgradValueError(
            f"{name} has shape {tensor.shape}, but needs a known rank, and must broadcast to "
            "[batch, heads, queries, keys]."
        )
    return tensor[(None,) * (4 - tensor.shape.rank)] if tensor.shape.rank < 4 else tensor


def _fitted(inputs: Values) -> Values:
    """The same, once their shapes are known to fit together. That may be only at run time."""
    shapes, pending = {name: shape_of(tensor) for name, tensor in inputs.items()}, []

    def require(holds: Any, *message: Any) -> None:
        if tf.is_tensor(holds):
            pending.append((holds, list(message)))
        elif not holds:
            raise LoopgradValueError(" ".join(map(str, message)))

    for name, other, axes in (KEY, QUERY, (0, 3)), (VALUE, KEY, (0, 1, 2)):
        for axis in axes:
            found, needed = shapes[name][axis], shapes[other][axis]
            what = f"The {_AXES[axis]} of {name} is"
            require(found == needed, what, found, f"and must be {other}'s", needed)
    (batch, queries, heads, _), (_, keys, key_heads, _) = shapes[QUERY], shapes[KEY]
    divides = heads // larger(key_heads, 1) * key_heads == heads
    require(divides, "The number of heads of key is", key_heads, "and must divide query's", heads)
    for name in (name for name in inputs if name not in (QUERY, KEY, VALUE)):
        for what, found, needed in zip(_SCORE_AXES, shapes[name], (batch, heads, queries, keys)):
            if not (isinstance(found, int) and found == 1):
                message = f"{name} must broadcast to [batch, heads, queries, keys], but has", found
                require((found == 1) | (found == needed), *message, f"where the {what} is", needed)
    if not pending:
        return inputs
    if tf_xla.in_xla_context():
        return inputs | failures.nan_unless(tf.reduce_all([h for h, _ in pending]), {VALUE: inputs[VALUE]})
    checks = [assertion(holds, *message) for holds, message in pending]
    return after(checks, inputs)


def _scale(scale: Any, query: tf.Tensor) -> tf.Tensor:
    dtype = at_least_single(query.dtype)
    if scale is None:
        return tf.math.rsqrt(tf.cast(larger(dimension(query, 3), 1), dtype))
    tensor = tf.constant(float(scale), dtype) if isinstance(scale, numbers.Real) else as_tensor(SCALE, scale)
    if tensor.shape.num_elements() != 1:
        raise LoopgradValueError(
            f"scale must be one number, but has shape {tensor.shape}. For one a head, multiply query by it."
        )
    return tf.reshape(tf.cast(tensor, dtype), [])


def _mean(inputs: Values) -> tf.Tensor:
    """Of the values, for each of the query's heads."""
    value, heads = tf.cast(inputs[VALUE], inputs[SCALE].dtype), dimension(inputs[QUERY], 2)
    mean = tf.reduce_sum(value, 1, keepdims=True) / tf.cast(larger(dimension(value, 1), 1), value.dtype)
    batch, _, key_heads, width = shape_of(value)
    shared = mean[:, :, :, None] + tf.zeros([heads // larger(key_heads, 1), 1], value.dtype)
    return tf.reshape(shared, [batch, 1, heads, width])
