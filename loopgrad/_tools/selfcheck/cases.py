"""A small use of each public function, and the same computation without loopgrad.

Each takes `ours`, and gives a function of `x`, `[64, 32, 64]`, and `w`, `[64, 64]`.
"""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._api.attention import attention
from loopgrad._api.convert import convert
from loopgrad._api.defun import defun
from loopgrad._api.fixed_point import fixed_point
from loopgrad._api.numpy_op import numpy_op
from loopgrad._api.override import override_gradients
from loopgrad._api.recompute import keep, recompute
from loopgrad._api.reduce import map_loop, reduce_loop
from loopgrad._api.scan import scan, while_loop

Function = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
Case = Callable[[bool], Function]


def _pairs(w: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.exp(-tf.square(rows[:, None] - w)), 1)


def _cell(w: tf.Tensor, h: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
    return tf.tanh(h @ w + row)


def _scanned(ours: bool, cell: Any = _cell, **options: Any) -> Function:
    def function(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        if not ours:
            return tf.scan(functools.partial(cell, w), x, x[0])
        return scan(lambda h, row: (cell(w, h, row),) * 2, x[0], x, **options)[1]

    return function


def _reduced(reduction: str, ours: bool) -> Function:
    if ours:
        return lambda x, w: reduce_loop(functools.partial(_pairs, w), x, reduction=reduction)
    return lambda x, w: getattr(tf, f"reduce_{reduction}")(tf.map_fn(functools.partial(_pairs, w), x), 0)


def _mapped(ours: bool) -> Function:
    return lambda x, w: (map_loop if ours else tf.map_fn)(functools.partial(_pairs, w), x)


def _until(ours: bool) -> Function:
    def function(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        loop: Any = functools.partial(while_loop, checkpoints=4) if ours else tf.while_loop
        return loop(lambda i, _: i * i < 3600, lambda i, h: (i + 1, _cell(w, h, x[i])), (0, x[0]))[1]

    return function


def _inverted(ours: bool) -> Function:
    def function(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        def step(pair: Any, row: tf.Tensor, sign: float = 0.1) -> Any:
            return pair[1], pair[0] + sign * _cell(w, pair[1], row)

        if not ours:
            return tf.foldl(step, x, (x[0], x[1]))[1]
        body, inverse = (lambda c, row: (step(c, row), None)), (lambda c, row: step(c[::-1], row, -0.1)[::-1])
        return scan(body, (x[0], x[1]), x, inverse=inverse)[0][1]

    return function


def _settled(ours: bool) -> Function:
    def function(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        if ours:
            return fixed_point(lambda z: _cell(w, z, x), tf.zeros_like(x))
        start = 0, tf.zeros_like(x)
        return tf.while_loop(lambda i, _: i < 40, lambda i, z: (i + 1, _cell(w, z, x)), start)[1]

    return function


def _dropped(ours: bool) -> Function:
    """What is added to the result is zero if both passes draw the same masks."""

    def function(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        result = x @ w
        if not ours:
            return result
        ones = tf.ones_like(x)
        with tf.GradientTape() as tape:
            tape.watch(ones)
            masks = map_loop(lambda rows: tf.nn.dropout(rows, 0.5), ones)
        return result + tf.stop_gradient(tape.gradient(masks, ones) - masks)

    return function


def _looked_up(ours: bool) -> Function:
    """A table's results cannot be made again, and are stored."""
    keys = tf.range(3, dtype=tf.int64)
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, [0.5, 1.0, 0.7]), 0.0)

    def cell(w: tf.Tensor, h: tf.Tensor, row: tf.Tensor) -> tf.Tensor:
        return _cell(w, h, row) * table.lookup(tf.argmax(row[0, :3]))

    return _scanned(ours, cell)


def _attended(ours: bool) -> Function:
    def function(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
        query, key = (tf.reshape(tensor, [1, 1024, 2, 64]) for tensor in (x, x @ w))
        if ours:
            return attention(query, key, query, is_causal=True)
        logits = tf.where(np.tri(1024, dtype=bool), tf.einsum("btnh,bsnh->bnts", query, key) / 8, -1e30)
        return tf.einsum("bnts,bsnh->btnh", tf.nn.softmax(logits), query)

    return function


def _sine(wrapped: Callable[[tf.Tensor], tf.Tensor], ours: bool) -> Function:
    return lambda x, w: (wrapped if ours else tf.sin)(x @ w)


def _overridden(z: tf.Tensor) -> tf.Tensor:
    """The sine, with the gradient of a negated input turned back."""
    sine = override_gradients(lambda z: tf.sin(-z), {"Neg": lambda op, grad: grad})
    return sine(tf.stop_gradient(-2 * z) + z)


CASES: dict[str, Case] = {
    "reduce_loop": functools.partial(_reduced, "sum"),
    "reduce_loop, logsumexp": functools.partial(_reduced, "logsumexp"),
    "map_loop": _mapped,
    "map_loop, dropout": _dropped,
    "scan": _scanned,
    "scan, not compiled": functools.partial(_scanned, jit_compile=False),
    "scan, a lookup table": _looked_up,
    "scan, offload to the host": functools.partial(_scanned, offload="host"),
    "scan, offload to files": functools.partial(_scanned, offload=tempfile.gettempdir()),
    "scan, inverse": _inverted,
    "keep": functools.partial(_scanned, cell=lambda w, h, row: tf.tanh(keep(h @ w) + row)),
    "while_loop": _until,
    "convert": lambda ours: convert(_scanned(False), strict=True) if ours else _scanned(False),
    "fixed_point": _settled,
    "attention": _attended,
    "recompute": functools.partial(_sine, recompute(tf.sin)),
    "defun": functools.partial(_sine, defun(lambda z: tf.sin(z), lambda zs, y, dy: dy * tf.cos(zs[0]))),
    "numpy_op": functools.partial(_sine, numpy_op(lambda z: np.sin(z), lambda zs, y, dy: dy * np.cos(zs[0]))),
    "override_gradients": functools.partial(_sine, _overridden),
}
