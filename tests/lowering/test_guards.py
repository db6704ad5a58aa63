"""Sorts, running log-sum-exps and tridiagonal solves are compiled, and keep the kernels' odd results."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import Plain, assert_close, normal, taped

import loopgrad
from loopgrad._runtime.kernel import Kernel

STEPS, SIDE = 9, 5


def solved(x, **options):
    # The two corners lie outside the matrix.
    corners = np.where(np.arange(SIDE) == [[SIDE - 1], [-1], [0]], np.nan, 0)
    return tf.linalg.tridiagonal_solve(x[:3] + corners + [[0], [9], [0]], x[3], **options)


def ranked(x):
    values, indices = tf.math.top_k(x, 2)
    return tf.reduce_sum(values * tf.cast(indices, x.dtype), 1)[0] + tf.sort(x, 0)[1]


OPS = {
    "sort": ranked,
    "logsumexp": lambda x: (
        tf.math.cumulative_logsumexp(x, 1)[0] + tf.math.cumulative_logsumexp(x, -2, reverse=True)[0]
    ),
    "exclusive": lambda x: tf.exp(tf.math.cumulative_logsumexp(x, 1, exclusive=True, reverse=True)[0]),
    "pivoting": solved,
    "thomas": lambda x: solved(x, partial_pivoting=False),
}
# Each is written into some entries of one step's input.
ODD = {"nan": np.nan, "infinite": np.inf, "minus infinite": -np.inf, "zero pivot": -9.0, "huge": 1e200}


def recurrence(lib, op, xs):
    def step(h, x):
        y = op(x + tf.where(x > 0, h, 0) / 9)
        return tf.tanh(tf.where(tf.math.is_finite(y), y, 0)), y

    return lib.scan(step, xs[0, 0], xs)


def sweep(lib, op, xs):
    return lib.map_loop(op, xs)


def same(found, expected):
    for got, want in zip(*map(tf.nest.flatten, (found, expected)), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-11)


@pytest.fixture
def repeats(monkeypatch):
    """Count the runs of the graphs that stand in for compiled code."""
    count, by = [], Kernel._by

    def counting(*arguments):
        tf.numpy_function(lambda: count.append(1), [], [])
        return by(*arguments)

    monkeypatch.setattr(Kernel, "_by", counting)
    with forced("compiling", "blocks", block_steps=4):
        yield count


@pytest.mark.quick_cases("sort-recurrence", "pivoting-sweep", "logsumexp-sweep")
@pytest.mark.parametrize("loop", [recurrence, sweep])
@pytest.mark.parametrize("name", OPS)
def test_ordinary_inputs_stay_compiled_and_odd_ones_give_what_the_kernel_does(name, loop, repeats):
    ours, plain = (
        tf.function(taped(lambda xs, lib=lib: loop(lib, OPS[name], xs))) for lib in (loopgrad, Plain)
    )
    xs = normal(STEPS, 4, SIDE)
    same(ours(xs), plain(xs))
    assert loopgrad.explain(lambda xs: loop(loopgrad, OPS[name], xs), xs).loops[0].compiled and not repeats
    for value in ODD.values():
        odd = xs.numpy()
        odd[5, [0, 0, 1, 1], [1, 3, 0, 2]] = value
        same(ours(tf.constant(odd)), plain(tf.constant(odd)))
    assert repeats


@pytest.mark.slow
def test_ties_and_zeros_keep_their_order(repeats):
    xs = tf.constant(np.random.default_rng(0).choice([0.0, -0.0, 1.0, np.inf, -np.inf], (STEPS, 40)))
    found = tf.function(lambda xs: loopgrad.map_loop(lambda x: tuple(tf.math.top_k(x, 33)), xs))(xs)
    values, indices = tf.math.top_k(xs, 33)
    assert not repeats and np.array_equal(found[1], indices)
    assert np.array_equal(np.signbit(found[0]), np.signbit(values))


@pytest.mark.slow
def test_a_sort_that_only_the_recomputation_runs_is_guarded_too(repeats):
    def fn(lib, xs):
        def step(carry, x):
            place, total = carry
            return (tf.argsort(x[0])[1], total + tf.sin(total) * x[1, place]), None

        return lib.scan(step, (0, xs[0, 1, 0]), xs)[0][1]

    xs = normal(STEPS, 2, SIDE).numpy()
    xs[:, 0, 1:4:2] = np.nan
    same(*(tf.function(taped(lambda xs, lib=lib: fn(lib, xs)))(tf.constant(xs)) for lib in (loopgrad, Plain)))


@pytest.mark.slow
@pytest.mark.parametrize("loop", [recurrence, sweep])
@pytest.mark.parametrize("name", ["sort", "logsumexp", "pivoting"])
def test_second_derivatives_and_jacobians(name, loop):
    def derivatives(lib, xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            y = tf.nest.flatten(loop(lib, OPS[name], xs))[-1][-1]
        return tape.jacobian(y, xs), taped(lambda xs: loop(lib, OPS[name], xs), order=2)(xs)

    with forced("compiling", "blocks"):
        found = [
            tf.function(lambda xs, lib=lib: derivatives(lib, xs))(normal(3, 4, SIDE))
            for lib in (loopgrad, Plain)
        ]
    assert_close(*found, 1e-9)


def test_a_large_sort_is_left_to_the_kernel():
    report = loopgrad.explain(lambda xs: loopgrad.map_loop(tf.sort, xs), tf.TensorSpec([99, 1024]))
    assert not report.loops[0].compiled and "TopKV2" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_masked_logsumexp_passes_its_guards_in_both_passes(reverse, exclusive, repeats):
    def step(x):
        return tf.exp(tf.math.cumulative_logsumexp(x, exclusive=exclusive, reverse=reverse))

    xs = normal(STEPS, 7) + np.where([1, 1, 0, 1, 0, 1, 1], -np.inf, 0)
    same(*(tf.function(taped(lambda xs, lib=lib: lib.map_loop(step, xs)))(xs) for lib in (loopgrad, Plain)))
    assert not repeats


def test_a_guard_takes_none_of_a_few_checkpoints():
    report = loopgrad.explain(
        lambda x: loopgrad.scan(lambda h, _: (tf.sort(h), None), x, 999, checkpoints=4), normal(3)
    )
    assert "binomial, 4 checkpoints" in str(report) and "blocks" not in str(report)


@pytest.mark.quick_cases("sweep")
@pytest.mark.parametrize("loop", [recurrence, sweep])
def test_a_guard_that_fails_in_the_backward_pass_alone_changes_no_tie(loop, repeats):
    """The loss counts where one of two equal sums is rounded up. So does its derivative."""

    def counted(xs, w, scale):
        def op(x):
            is_greater = tf.math.cumulative_logsumexp(x)[-1] >= tf.reduce_logsumexp(x, 0)
            return tf.where(is_greater, w, 0 * w) + scale * (solved(x) - tf.stop_gradient(solved(x)))

        with tf.GradientTape() as tape:
            tape.watch([xs, w])
            loss = tf.reduce_sum(tf.nest.flatten(loop(loopgrad, op, xs))[-1])
        return loss, *tape.gradient(loss, [w, xs])

    xs, one = -tf.abs(normal(60, 4, SIDE)) / 2, tf.constant(1, tf.float64)
    loss, derivative, gradient = tf.function(counted)(xs, one, 1e100 * one)
    assert repeats and 0 < loss == derivative and np.isfinite(gradient).all()
