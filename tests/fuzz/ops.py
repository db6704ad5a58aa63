"""The ops that bodies are made of.

Each takes the scope and its operands, and gives a matrix of the program's shape. Unless "chunks" rules it
out, any operand and the index may have a leading axis. None grows faster than a sum does, and those with a
kink or a tie add `s.offsets` first, so that rounding cannot put two runs on different sides of it.
"""

import dataclasses
import inspect
from collections.abc import Callable

import numpy as np
import tensorflow as tf

untouched = tf.autograph.experimental.do_not_convert


@dataclasses.dataclass(frozen=True)
class Op:
    apply: Callable
    weight: float = 1
    # The traits of the programs that must not hold it.
    unless: tuple[str, ...] = ()
    # The inputs, variables and constants that it takes from the scope.
    reads: tuple[str, ...] = ()
    custom_gradient: bool = False

    @property
    def arity(self):
        return len(inspect.signature(self.apply).parameters) - 1


def shaped(a, shape):
    """TensorFlow's forward mode fails on `ensure_shape` in a graph, so that is left out where it can be."""
    return a if a.shape.is_fully_defined() else tf.ensure_shape(a, shape)


def _transposed(a):
    return tf.linalg.matrix_transpose(a)


def _halves_swapped(s, a):
    left, right = tf.split(a, [1, s.columns - 1], -1)
    return tf.concat([tf.sin(right), left], -1)


def _shifted(s, a):
    return tf.pad(a[..., 1:, :], [[0, 0]] * (a.shape.rank - 2) + [[0, 1], [0, 0]])


def _pairwise(s, a, b):
    differences = a[..., :, None, :] - b[..., None, :, :]
    weights = tf.math.rsqrt(tf.reduce_sum(tf.square(differences), -1, keepdims=True) + 1)
    return tf.reduce_mean(differences * weights, -2)


def _convolved(s, a):
    """A stencil with a point source."""
    image, kernel = tf.reshape(a, [-1, s.rows, s.columns, 1]), s.w[:2, :2, None, None]
    pixels = tf.transpose(tf.nn.conv2d(image, kernel, 1, "SAME"), [1, 2, 0, 3]) / 2
    pixels = tf.tensor_scatter_nd_add(pixels, [[0, 1]], image[None, :, 1, 0])
    return tf.reshape(tf.transpose(pixels, [2, 0, 1, 3]), tf.shape(a))


@tf.custom_gradient
def _spike(a):
    return tf.cast(a > 0, a.dtype), lambda g: g / (1 + tf.square(a))


@tf.custom_gradient
def _rounded(a):
    return tf.cast(tf.cast(4 * a, tf.int32), a.dtype) / 4, lambda g: g


@tf.custom_gradient
def _clipped(a):
    return tf.identity(a), lambda g: tf.clip_by_value(g, -0.3, 0.3)


def _clip_gradient(s, a):
    """A value that a chunk's slices share gets their summed cotangent, whose clipping depends on chunks."""
    return a if s.is_chunked and a.shape.rank < 3 else _clipped(a)


def _closing_gradient(s, a, b):
    return tf.custom_gradient(lambda a: (tf.sin(a), lambda g: g * tf.cos(b)))(a)


def _defun(s, a):
    # Not the true gradient, so that ignoring it shows.
    def backward(inputs, _, g):
        return g * tf.cos(2 * inputs[0])

    return s.lib.defun(untouched(lambda a: tf.sin(a)), untouched(backward))(a)


def _overridden(s, a):
    z = 2 * a + s.offsets
    if s.is_plain:
        return tf.sin(tf.stop_gradient(tf.round(z) - z) + z)
    return s.lib.override_gradients(untouched(lambda z: tf.sin(tf.round(z))), {"Round": lambda _, g: g})(z)


def _keyword(s, a):
    def affine(a, **given):
        return tf.sin(a) * given.get("scale", 1.0) + given.get("shift", 0.0)

    shape = s.rows, s.columns
    fresh = s.lib.recompute(untouched(affine), input_signature=[tf.TensorSpec(shape, tf.float64)])
    return s.kept.setdefault(shape, fresh)(shaped(a, shape), **{s.keyword: 0.5})


def _definite(s, a):
    """Symmetric, with eigenvalues that are positive and far apart."""
    return 0.1 * tf.tanh(_transposed(a) @ a) + np.diag(1.0 + np.arange(s.columns))


def _eigh(s, a):
    values, vectors = tf.linalg.eigh(_definite(s, a))
    return a @ (vectors / values[..., None, :]) @ _transposed(vectors)


def _svd(s, a):
    values, left, right = tf.linalg.svd(_definite(s, a))
    return a @ (left / values[..., None, :]) @ _transposed(right)


def _signed(factorise):
    """The vectors' signs are defined only because no rounding comes between the input and the kernel."""

    def apply(s):
        matrix = shaped(s.matrices[s.i], [s.columns, s.columns])
        return s.offsets @ factorise(matrix + _transposed(matrix))[1]

    return Op(apply, 0.4, ("xla", "chunks", "no index"), ("matrices",))


def _writing(write):
    def apply(s, a):
        before = tf.sin(s.state)
        write(s, tf.tanh(a))
        return (a * before + tf.cos(s.state)) / 2

    return Op(apply, 0.7, ("v1", "chunks", "run twice"), ("state",))


def _scatter(s, a):
    s.state.scatter_add(tf.IndexedSlices(a[:1], tf.constant([1])))


def _noise(s, a):
    seed = tf.stack([s.i, 7])
    return a * tf.random.stateless_uniform([s.rows, s.columns], seed, dtype=tf.float64)


def _dropout(s, a):
    """loopgrad's run leaves its masks in a variable, from which the reference takes them."""
    if s.is_plain:
        return a * tf.gather(s.masks, s.i)
    mask = tf.nn.dropout(tf.ones([s.rows, s.columns], tf.float64), 0.25)
    s.masks.scatter_nd_update([[s.i]], mask[None])
    return a * mask


def _gram(s, a, b):
    """For some seeds the weights are a softmax. That keeps the meaning of the others."""
    if s.data_seed % 2:
        return tf.tanh(tf.matmul(a, b, transpose_b=True)) @ b / 3
    a, b = a + 0 * b, b + 0 * a
    query, key = (tf.reshape(t, [-1, s.rows, 1, s.columns]) for t in (a, b))
    return tf.reshape(s.lib.attention(query, key, tf.sin(key), is_causal=s.data_seed % 4 == 0), tf.shape(a))


def _asserted(s, a):
    tf.debugging.Assert(tf.reduce_all(tf.abs(a) < 1e30), ["unbounded"])
    return tf.sin(a)


def _gather_nd(s):
    rows = tf.range(s.rows)
    steps = s.i[..., None] + 0 * rows
    return tf.gather_nd(s.table, tf.stack([steps, rows + 0 * steps], -1))


def _moving(read, source="table", weight=1.5, unless=("chunks",)):
    return Op(read, weight, ("no index", *unless), (source,))


def _tridiagonal(s, a, b):
    return tf.linalg.tridiagonal_solve((tf.sin(b), 3 + tf.sin(a), tf.cos(b)), a, "sequence")


def _complex_sines(s, a, b):
    first, second = (tf.complex(x, tf.sin(y)) for x, y in ((a, b), (b, a)))
    return tf.math.real(tf.sin(first) * tf.sin(second)) / 2


def _factorising(apply):
    return Op(apply, 0.3, ("xla",))


OPS = {
    "sin": Op(lambda s, a: tf.sin(a), 3),
    "tanh": Op(lambda s, a: tf.tanh(a), 2),
    "sigmoid": Op(lambda s, a: tf.sigmoid(a)),
    "softplus": Op(lambda s, a: tf.nn.softplus(a), 0.5),
    "gaussian": Op(lambda s, a: tf.exp(-(a**2)), 0.5),
    "identity": Op(lambda s, a: tf.identity(a), 0.5),
    "add": Op(lambda s, a, b: a + b, 4),
    "sin_plus": Op(lambda s, a, b: tf.sin(a) + b, 5),
    "subtract": Op(lambda s, a, b: a - b),
    "multiply": Op(lambda s, a, b: tf.tanh(a * b), 3),
    "divide": Op(lambda s, a, b: a / (1 + tf.square(b))),
    # Broadcasts, reductions and products.
    "outer": Op(lambda s, a, b: tf.sin(a[..., :1, :] * b[..., :, :1])),
    "centre": Op(lambda s, a: a - tf.reduce_mean(a, -2, keepdims=True)),
    "total": Op(lambda s, a, b: a * tf.cos(tf.reduce_sum(b, [-2, -1], keepdims=True))),
    "softmax": Op(lambda s, a: tf.nn.softmax(a), 0.5),
    "logsumexp": Op(lambda s, a: a - tf.reduce_logsumexp(a, -1, keepdims=True), 0.5),
    "running_logsumexp": Op(
        lambda s, a: tf.math.cumulative_logsumexp(a, -1) / 2, 0.3, ("xla", "higher order", "forward")
    ),
    "tridiagonal": _factorising(_tridiagonal),
    "complex_sines": Op(_complex_sines, 0.3),
    "cumsum": Op(lambda s, a: tf.cumsum(a, -1) / 2, 0.5),
    "matmul": Op(lambda s, a: tf.tanh(a @ s.square), 3, reads=("square",)),
    "gram": Op(_gram),
    "einsum": Op(lambda s, a: tf.sin(tf.einsum("...ij,kj->...ik", a, s.square)), reads=("square",)),
    "convolve": Op(_convolved, reads=("w",)),
    "pairwise": Op(_pairwise, 1.5),
    # Rearrangements.
    "split_concat": Op(_halves_swapped),
    "roll": Op(lambda s, a: tf.roll(a, 1, a.shape.rank - 2)),
    "slice_pad": Op(_shifted),
    "reverse": Op(lambda s, a: a[..., ::-1], 0.5),
    # Kinks.
    "relu": Op(lambda s, a: tf.nn.relu(a + s.offsets)),
    "maximum": Op(lambda s, a, b: tf.maximum(a + s.offsets, b), 0.7),
    "row_max": Op(lambda s, a: a - tf.reduce_max(a + s.offsets, -1, keepdims=True), 0.5),
    "where": Op(lambda s, a, b: tf.where(a > s.offsets, tf.sin(a), b)),
    "sort": Op(lambda s, a: tf.sort(a + s.offsets), 0.5),
    # Gradients that are not the derivative.
    "stop_gradient": Op(lambda s, a: tf.stop_gradient(a)),
    "spike": Op(lambda s, a: _spike(a + s.offsets), 4, custom_gradient=True),
    "round": Op(lambda s, a: _rounded(a + s.offsets), 2, custom_gradient=True),
    "clip_gradient": Op(_clip_gradient, 1, ("higher order", "forward"), custom_gradient=True),
    "closing_gradient": Op(_closing_gradient, 1, ("chunks",), custom_gradient=True),
    "defun": Op(_defun, custom_gradient=True),
    "override": Op(_overridden, 0.7, custom_gradient=True),
    # Parts of closed-over tensors.
    "table[i]": _moving(lambda s: s.table[s.i], weight=3),
    "table[-1-i]": _moving(lambda s: s.table[-1 - s.i], weight=0.5),
    "wide[:,i]": _moving(lambda s: s.wide[:, s.i], "wide", 3),
    "gather": _moving(lambda s: tf.gather(s.table, s.i), weight=2, unless=()),
    "gather_nd": _moving(_gather_nd, unless=()),
    "gather_repeats": _moving(lambda s: tf.reduce_mean(tf.gather(s.wide, [s.i, 0, s.i], axis=1), 1), "wide"),
    "whole_table": Op(lambda s, a: a * tf.reduce_mean(s.table, 0), reads=("table",)),
    "whole_wide": Op(lambda s: tf.reduce_mean(tf.sin(s.wide), 1), 0.5, reads=("wide",)),
    # Closed-over constants.
    "table[position]": Op(lambda s: s.table[tf.cast(s.position, tf.int32)], 3, reads=("table", "position")),
    "table[index]": Op(lambda s: s.table[s.index], reads=("table", "index")),
    "table[number]": Op(lambda s: s.table[tf.cast(2 * s.number, tf.int32)], reads=("table", "number")),
    "gain": Op(lambda s, a: a * s.gain, 2, reads=("gain",)),
    "number": Op(lambda s, a: a * s.number, 1.5, reads=("number",)),
    "keyword": Op(_keyword, 1, ("chunks",), ("keyword",)),
    # Linear algebra.
    "solve": _factorising(lambda s, a: _transposed(tf.linalg.solve(_definite(s, a), _transposed(a)))),
    "cholesky": _factorising(lambda s, a: a @ tf.linalg.cholesky(_definite(s, a)) / 2),
    "inv": _factorising(lambda s, a: a @ tf.linalg.inv(_definite(s, a))),
    "logdet": _factorising(lambda s, a: a * tf.linalg.logdet(_definite(s, a))[..., None, None] / 2),
    "eigh": _factorising(_eigh),
    "svd": _factorising(_svd),
    "signed_eigh": _signed(tf.linalg.eigh),
    "signed_svd": _signed(tf.linalg.svd),
    # State and effects.
    "variable": Op(lambda s, a: tf.sin(a * s.variable), 3, ("v1",), ("variable",)),
    "variable[i]": _moving(lambda s: tf.gather(s.embedding, s.i), "embedding", 1, ("v1",)),
    "assign": _writing(lambda s, a: s.state.assign(a)),
    "assign_add": _writing(lambda s, a: s.state.assign_add(a)),
    "scatter_add": _writing(_scatter),
    "assign_slice": _writing(lambda s, a: s.state[0].assign(a[1])),
    "noise": Op(_noise, 1, ("xla", "chunks", "no index")),
    "dropout": Op(_dropout, 1.5, ("v1", "chunks", "no index", "run twice", "nested"), ("masks",)),
    "assert": Op(_asserted, 0.7),
}
