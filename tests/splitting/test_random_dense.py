"""Random programs with no loop, split at tiny sizes, against the same programs in a `tf.function`.

Nearly all their tensors are square, so that an axis which is taken for another gives a result and no error.
"""

import random

import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import assert_close, normal, taped

import loopgrad

pytestmark = pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning")
SIDE = 6
REDUCTIONS = tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min, tf.reduce_logsumexp


def _length(tensor):
    return tf.shape(tensor)[0]


def _reduced(pick, x):
    return tf.sin(pick(REDUCTIONS)(x, pick([0, 1, None]), keepdims=pick([False, True])))


def _through_a_cube(pick, x, v):
    cube = tf.sin(x[:, :, None] * v) if pick([True, False]) else tf.cos(x[None] + v[:, None, None])
    return pick(REDUCTIONS[:2])(tf.transpose(cube, pick([[0, 1, 2], [2, 0, 1], [1, 0, 2]])), pick([0, 1, 2]))


def _folded(pick, x):
    flat = tf.reshape(tf.tanh(tf.reshape(x, [-1])), [2, -1])
    return tf.reshape(tf.transpose(flat) if pick([False, False, True]) else flat, tf.shape(x))


# Each takes a function that picks one of several things, two square matrices and two vectors.
MATRICES = [
    lambda pick, x, y, u, v: tf.sin(u[:, None] - v),
    lambda pick, x, y, u, v: tf.einsum("i,j->ji", u, tf.cos(v)),
    lambda pick, x, y, u, v: pick([tf.sin, tf.tanh, tf.nn.softplus, tf.nn.silu, tf.nn.relu])(x),
    lambda pick, x, y, u, v: pick([tf.add, tf.multiply, tf.subtract])(x, y),
    lambda pick, x, y, u, v: pick([tf.add, tf.multiply])(x, pick([u, u[:, None], u[None]])),
    lambda pick, x, y, u, v: x * tf.transpose(y),
    lambda pick, x, y, u, v: x * _reduced(pick, y),
    lambda pick, x, y, u, v: x / (2 + tf.reduce_sum(tf.square(x), pick([0, 1]))),
    lambda pick, x, y, u, v: tf.nn.softmax(x, pick([0, 1])),
    lambda pick, x, y, u, v: tf.sin(tf.matmul(x, y, pick([False, True]), pick([False, True]))),
    lambda pick, x, y, u, v: _through_a_cube(pick, x, u),
    lambda pick, x, y, u, v: _folded(pick, x),
    lambda pick, x, y, u, v: tf.where(u[:, None] > v + 0.01, x, y),
    lambda pick, x, y, u, v: tf.linalg.band_part(x, pick([-1, 0, 2]), pick([-1, 1])) + y,
    lambda pick, x, y, u, v: tf.linalg.set_diag(x, u) + tf.linalg.diag(v),
    lambda pick, x, y, u, v: tf.sin(tf.cumsum(x, pick([0, 1]))),
    lambda pick, x, y, u, v: tf.roll(x, 1, pick([0, 1])) * tf.reverse(y, [pick([0, 1])]),
    lambda pick, x, y, u, v: tf.concat([x[1:], y[:1]], 0) + tf.gather(y, tf.range(_length(u)) // 2, axis=1),
    lambda pick, x, y, u, v: x + tf.nn.dropout(y, 0.25),
    lambda pick, x, y, u, v: x * tf.stop_gradient(y),
]
VECTORS = [
    lambda pick, x, y, u, v: u * tf.squeeze(_reduced(pick, x)),
    lambda pick, x, y, u, v: tf.sin(tf.linalg.matvec(x, u, pick([False, True]))),
    lambda pick, x, y, u, v: tf.linalg.diag_part(x) + v,
    lambda pick, x, y, u, v: tf.gather(x, tf.range(_length(u)) // 2, batch_dims=1),
    lambda pick, x, y, u, v: tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(_length(u)) // 2, x),
]


def program(seed):
    def fn(a, b):
        choose = random.Random(seed)
        vectors = [a[:, 0], b[:, 1]]
        matrices = [tf.matmul(a, b, transpose_b=True)]
        for _ in range(choose.randint(2, 7)):
            made, makers = (matrices, MATRICES) if choose.random() < 0.75 else (vectors, VECTORS)
            given = matrices[-1], choose.choice(matrices), vectors[-1], choose.choice(vectors)
            made.append(choose.choice(makers)(choose.choice, *given))
        results = [_reduced(choose.choice, matrices[-1]), vectors[-1]]
        return tf.add_n([tf.reduce_sum(each) for each in results]) if choose.random() < 0.4 else results

    return fn


def run(wrap, seed):
    """Give the results of two calls, and how many tensors were split."""
    choose = random.Random(-seed)
    inner, outer = choose.choice([(0, 0), (1, 0), (1, 0), (0, 1), (0, 1), (2, 0), (1, 1)])
    specs = [tf.TensorSpec([None if choose.random() < 0.2 else SIDE, 2], tf.float64)] * 2
    function = tf.function(taped(wrap(taped(program(seed), order=inner)), order=outer), input_signature=specs)
    tf.random.set_seed(seed)
    try:
        lengths = SIDE, specs[0].shape[0] or SIDE + 2
        results = [function(normal(n, 2, seed=seed), normal(n, 2, seed=seed + 1)) for n in lengths]
    finally:
        tf.random.set_seed(None)
    return results, sum(bool(each.slices) for each in loopgrad.explain(function, *specs).splits)


def check(seed):
    options = {"jit_compile": "auto" if seed % 3 else False}
    with forced("splitting", sliced_bytes=200, slice_bytes=[64, 256, 1024][seed // 3 % 3]):
        found, count = run(lambda fn: loopgrad.convert(fn, **options), seed)
    assert_close(found, run(tf.function, seed)[0], 1e-8)
    assert all(np.isfinite(each).all() for each in tf.nest.flatten(found) if each is not None)
    return count


@pytest.mark.quick_cases("0")
@pytest.mark.parametrize("first", range(0, 48, 6))
def test_random_dense_programs(first):
    assert sum(bool(check(seed)) for seed in range(first, first + 6)) >= 3
