"""`keep`."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import Plain, agrees, assert_close, gradient, normal, reachable_ops, tangent, taped

import loopgrad

ARGS = normal(7, 2), normal(2)


@pytest.fixture(autouse=True)
def as_if_large():
    with forced(AS_IF_LARGE):
        yield


class Counted:
    """The exponential, whose gradient reads its result. It counts the entries that it computes."""

    def __init__(self):
        self.entries = 0

    def _run(self, x):
        self.entries += x.size
        return np.exp(x)

    @tf.autograph.experimental.do_not_convert
    def __call__(self, x):
        @tf.custom_gradient
        def exp(x):
            y = tf.ensure_shape(tf.numpy_function(self._run, [x], x.dtype, stateful=False), x.shape)
            return y, lambda dy: dy * y

        return exp(x)


def _while_loop(lib, f, xs, w):
    return lib.while_loop(
        lambda i, _: i * i < 49, lambda i, h: (i + 1, tf.sin(f(h * xs[i]))), (0, w), maximum_iterations=9
    )[1]


# Each calls `f` once for each entry of `xs`.
LOOPS = {
    "scan": lambda lib, f, xs, w: lib.scan(lambda h, x: (tf.sin(f(h * x)), h), w, xs),
    "binomial": lambda lib, f, xs, w: lib.scan(
        lambda h, x: (tf.sin(f(h * x)), h), w, xs, checkpoints=2, reverse=True
    ),
    "offloaded": lambda lib, f, xs, w: lib.scan(lambda h, x: (tf.sin(f(h * x)), h), w, xs, offload="host"),
    "while_loop": _while_loop,
    "reduce_loop": lambda lib, f, xs, w: lib.reduce_loop(lambda x: tf.sin(f(w * x)), xs, chunk_size=3),
    "map_loop": lambda lib, f, xs, w: lib.map_loop(lambda x: tf.sin(f(w * x)), xs),
    "recompute": lambda lib, f, xs, w: lib.recompute(lambda xs: tf.sin(f(w * xs)))(xs),
}


def _in_loop(f):
    return lambda x: tf.while_loop(lambda i, _: i < 1, lambda i, x: (i + 1, f(x)), (0, x))[1]


def _unknown(f):
    return lambda x: tf.ensure_shape(
        f(tf.compat.v1.placeholder_with_default(x, [None] * x.shape.rank)), x.shape
    )


PLACES = {
    "in the body": lambda f: lambda x: loopgrad.keep(f(x)),
    "in a function": lambda f: tf.function(lambda x: loopgrad.keep({"y": f(x)})["y"]),
    "after a function": lambda f: lambda x: loopgrad.keep(tf.function(f)(x)),
    "in a branch": lambda f: lambda x: tf.cond(tf.reduce_sum(x) < 99, lambda: loopgrad.keep(f(x)), lambda: x),
    "in a loop": lambda f: _in_loop(lambda x: loopgrad.keep(f(x))),
    "of unknown shape": lambda f: _unknown(lambda x: loopgrad.keep(f(x))),
}
CASES = [(loop, "in the body") for loop in LOOPS] + [
    (loop, place) for place in list(PLACES)[1:] for loop in ("binomial", "reduce_loop")
]


@pytest.mark.quick_cases("scan-in the body")
@pytest.mark.parametrize(("loop", "place"), CASES)
def test_what_is_kept_is_computed_once(loop, place):
    counted = Counted()
    found = taped(functools.partial(LOOPS[loop], loopgrad, PLACES[place](counted)))(*ARGS)
    assert_close(found, taped(functools.partial(LOOPS[loop], Plain, tf.exp))(*ARGS))
    assert counted.entries == 14


def test_what_is_not_kept_is_computed_again():
    counted = Counted()
    taped(functools.partial(LOOPS["scan"], loopgrad, counted))(*ARGS)
    assert counted.entries > 28


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "mode", "place"),
    [
        ("scan", "function", "in a branch"),
        ("scan", "unknown shapes", "in the body"),
        ("binomial", "xla", "in a function"),
        ("offloaded", "eager", "in the body"),
        ("while_loop", "tape outside", "in the body"),
        ("while_loop", "eager", "in a loop"),
        ("reduce_loop", "xla", "in the body"),
        ("reduce_loop", "unknown shapes", "in the body"),
        ("map_loop", "in loopgrad", "in the body"),
        ("recompute", "tape outside xla", "in the body"),
    ],
)
def test_two_derivatives(loop, mode, place):
    def program(lib, *args):
        return LOOPS[loop](lib, tf.exp if lib is Plain else PLACES[place](tf.exp), *args)

    agrees(program, *ARGS, mode=mode, order=2)


@pytest.mark.slow
def test_forward_mode():
    def run(lib, w):
        return LOOPS["scan"](lib, PLACES["in the body"](tf.exp), ARGS[0], w)[0]

    assert_close(*(tangent(functools.partial(run, lib), ARGS[1]) for lib in (loopgrad, Plain)))


def test_a_decomposition_runs_in_the_forward_pass_only():
    def loss(matrices):
        def step(h, a):
            values, vectors = loopgrad.keep(tf.linalg.eigh(a @ tf.transpose(a) + tf.linalg.diag(h**2)))
            return values / 9 + vectors[0] ** 2, None

        return loopgrad.scan(step, ARGS[1], matrices)[0]

    function = tf.function(lambda matrices: gradient(loss, matrices)).get_concrete_function(normal(9, 2, 2))
    assert reachable_ops(function).count("SelfAdjointEigV2") == 1


def test_elsewhere_it_does_nothing():
    nest = {
        "a": [ARGS[0], None, 2.0],
        "ragged": tf.ragged.constant([[1.0], []]),
        "variable": tf.Variable(1.0),
    }
    assert loopgrad.keep(nest) is nest
    found = tf.function(loopgrad.keep, jit_compile=False)(nest)
    assert (
        found["ragged"].to_list() == [[1.0], []] and found["a"][1:] == [None, 2.0] and found["variable"] == 1
    )
    assert_close(
        tf.function(lambda x: gradient(lambda x: loopgrad.keep(x * x), x), jit_compile=True)(ARGS[1]),
        2 * ARGS[1],
    )


@pytest.mark.parametrize(("loop", "place"), [("while_loop", "in the body"), ("scan", "in a loop")])
def test_where_xla_cannot_keep_it_warns(loop, place):
    def program(lib, *args):
        return LOOPS[loop](lib, tf.exp if lib is Plain else PLACES[place](tf.exp), *args)

    with pytest.warns(loopgrad.LoopgradWarning, match="keep has no effect under XLA"):
        found = tf.function(functools.partial(program, loopgrad), jit_compile=True)(*ARGS)
    assert_close(found, program(Plain, *ARGS))


@pytest.mark.slow
def test_explain_and_a_limit_count_it():
    def report(mark, length=1000, **options):
        def loop(x):
            return loopgrad.scan(
                lambda h, _: (tf.reduce_sum(mark(tf.exp(h * x))), None), 0.0, length, **options
            )

        with forced():
            return loopgrad.explain(loop, tf.ones([500])).loops[0]

    plain, kept = report(tf.identity), report(loopgrad.keep)
    assert (plain.kept_bytes, kept.kept_bytes) == (0, 2e6) and kept.compiled
    assert plain.predicted_bytes < 1e5 and 2e6 < kept.predicted_bytes < 2.1e6
    with pytest.raises(loopgrad.LoopgradError, match=r"needs 2.0\d* MB"):
        report(loopgrad.keep, memory_limit="1MB")
    with pytest.raises(loopgrad.LoopgradError, match="cannot count"):
        report(loopgrad.keep, tf.Variable(9), memory_limit="1MB")


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"checkpoints": 3}, {"jit_compile": True}], ids=str)
@pytest.mark.parametrize("is_kept", [False, True])
def test_the_jacobian_of_a_carry_that_is_not_computed_from_the_last(is_kept, options):
    def jacobian(lib):
        def body(h, row):
            return lib.keep(tf.tanh(h * w + row)) if is_kept else tf.tanh(row * w), h * h

        w = normal(3)
        with tf.GradientTape() as tape:
            tape.watch(w)
            ys = lib.scan(body, normal(3, seed=1), normal(7, 3), **options)[1]
        return tape.jacobian(ys, w)

    with forced(AS_IF_LARGE):
        assert_close(jacobian(loopgrad), jacobian(Plain))
