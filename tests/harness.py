"""Plain unrolled loops, and the execution modes in which loopgrad must agree with them."""

import contextlib
import os
import pathlib
import subprocess
import sys
import time

import numpy as np
import tensorflow as tf

import loopgrad

REDUCERS = {
    "sum": tf.reduce_sum,
    "mean": tf.reduce_mean,
    "max": tf.reduce_max,
    "min": tf.reduce_min,
    "logsumexp": tf.reduce_logsumexp,
}


def normal(*shape, seed=0, dtype=np.float64):
    return tf.constant(np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype))


def slices(over):
    if isinstance(over, int) or (tf.is_tensor(over) and over.shape.rank == 0):
        return [tf.constant(i) for i in range(int(over))]
    length = len(tf.nest.flatten(over)[0])
    return [tf.nest.map_structure(lambda leaf, i=i: leaf[i], over) for i in range(length)]


def stacked(results):
    return tf.nest.map_structure(lambda *ys: None if ys[0] is None else tf.stack(ys), *results)


class Plain:
    """loopgrad's interface as eager Python loops."""

    @staticmethod
    def map_loop(body, over, chunk_size=None, **_):
        if chunk_size is None:
            return stacked([body(x) for x in slices(over)])
        return body(stacked(slices(over)))

    @staticmethod
    def reduce_loop(body, over, reduction="sum", chunk_size=None, **_):
        results = Plain.map_loop(body, over, chunk_size)
        if isinstance(reduction, str):
            reduction = tf.nest.map_structure(lambda _: reduction, results)
        return tf.nest.map_structure(lambda name, y: REDUCERS[name](y, 0), reduction, results)

    @staticmethod
    def scan(body, init, over, reverse=False, **_):
        ys, direction = [], -1 if reverse else 1
        for x in slices(over)[::direction]:
            init, y = body(init, x)
            ys.append(y)
        return init, stacked(ys[::direction]) if ys else None

    @staticmethod
    def while_loop(cond, body, loop_vars, maximum_iterations=None, **_):
        return tf.while_loop(cond, body, loop_vars, maximum_iterations=maximum_iterations)

    @staticmethod
    def fixed_point(body, init, **_):
        """For a body that at least halves the error."""
        z = tf.nest.map_structure(tf.stop_gradient, init)
        for _ in range(45):
            z = body(z)
        return z

    @staticmethod
    def attention(q, k, v, bias=None, mask=True, scale=None, is_causal=False, attn_logits_soft_cap=None):
        k, v = (tf.gather(t, tf.range(q.shape[2]) // (q.shape[2] // t.shape[2]), axis=2) for t in (k, v))
        logits = tf.einsum("btnh,bsnh->bnts", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
        if attn_logits_soft_cap:
            logits = attn_logits_soft_cap * tf.tanh(logits / attn_logits_soft_cap)
        sees = np.tri(q.shape[1], k.shape[1], 0 if is_causal else k.shape[1], bool)
        logits = tf.where(mask & tf.constant(sees), logits + (0 if bias is None else bias), logits.dtype.min)
        return tf.einsum("bnts,bsnh->btnh", tf.nn.softmax(logits), v)

    @staticmethod
    def recompute(fn, **_):
        return fn

    @staticmethod
    def keep(tensors):
        return tensors


def projected(values, seed):
    """A real scalar of all the inexact `values`, with a fixed random cotangent for each."""
    total = tf.constant(0, tf.float64)
    for i, value in enumerate(tf.nest.flatten(values)):
        if value is not None and (value.dtype.is_floating or value.dtype.is_complex):
            value = tf.reshape(tf.convert_to_tensor(value), [-1])
            parts = [tf.math.real(value), tf.math.imag(value)] if value.dtype.is_complex else [value]
            for j, part in enumerate(parts):
                weights = tf.constant(np.random.default_rng([seed, i, j]).normal(size=2**15))
                total += tf.reduce_sum(tf.cast(part, tf.float64) * weights[: tf.size(part)])
    return total


def taped(fn, variables=(), order=1, persistent=False):
    """`fn` with its derivatives up to `order`, each of a random projection of the one before."""
    if order == 0:
        return lambda *args: [fn(*args)]

    def run(*args):
        with tf.GradientTape(persistent=persistent) as tape:
            tape.watch([arg for arg in args if arg.dtype.is_floating or arg.dtype.is_complex])
            lower = taped(fn, variables, order - 1, persistent)(*args)
            scalar = projected(lower[-1], order)
        return [*lower, _dense(tape.gradient(scalar, [*args, *variables]))]

    return run


def _dense(gradients):
    return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]


def _unknown(args):
    return [tf.TensorSpec([None] * arg.shape.rank, arg.dtype) for arg in args]


def _in_v1_graph(fn, args, order):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        inputs = [tf.compat.v1.placeholder(arg.dtype, arg.shape) for arg in args]
        results = [fn(*inputs)]
        for level in range(1, order + 1):
            results.append(_dense(tf.gradients(projected(results[-1], level), inputs)))
        leaves = tf.nest.flatten(results)
        feeds = {placeholder: arg.numpy() for placeholder, arg in zip(inputs, args)}
        values = iter(session.run([leaf for leaf in leaves if leaf is not None], feeds))
    return tf.nest.pack_sequence_as(results, [None if leaf is None else next(values) for leaf in leaves])


def _in_cond(fn):
    return lambda *args: tf.cond(tf.reduce_sum(args[0]) < 1e30, lambda: fn(*args), lambda: fn(*args))


def _in_while(fn):
    def run(*args):
        like = tf.function(fn).get_concrete_function(*args).structured_outputs
        start = tf.nest.map_structure(lambda y: tf.zeros(y.shape, y.dtype), like)
        return tf.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, fn(*args)), (0, start))[1]

    return run


def _in_loopgrad(fn):
    return lambda *args: tf.nest.map_structure(lambda y: y[1], loopgrad.map_loop(lambda _: fn(*args), 2))


# Each takes (fn, args, variables, order), and gives what `taped` does.
MODES = {
    "eager": lambda f, a, v, n: taped(f, v, n)(*a),
    "eager persistent": lambda f, a, v, n: taped(f, v, n, persistent=True)(*a),
    "function": lambda f, a, v, n: tf.function(taped(f, v, n))(*a),
    "function persistent": lambda f, a, v, n: tf.function(taped(f, v, n, persistent=True))(*a),
    "tape outside": lambda f, a, v, n: taped(tf.function(f), v, n)(*a),
    "persistent tape outside": lambda f, a, v, n: taped(tf.function(f), v, n, persistent=True)(*a),
    "xla": lambda f, a, v, n: tf.function(taped(f, v, n), jit_compile=True)(*a),
    "tape outside xla": lambda f, a, v, n: taped(tf.function(f, jit_compile=True), v, n)(*a),
    "unknown shapes": lambda f, a, v, n: tf.function(taped(f, v, n), input_signature=_unknown(a))(*a),
    "unknown shapes xla": lambda f, a, v, n: tf.function(
        taped(f, v, n), input_signature=_unknown(a), jit_compile=True
    )(*a),
    "v1 graph": lambda f, a, v, n: _in_v1_graph(f, a, n),
    "in cond": lambda f, a, v, n: tf.function(taped(_in_cond(f), v, n))(*a),
    "in while": lambda f, a, v, n: tf.function(taped(_in_while(f), v, n))(*a),
    "in loopgrad": lambda f, a, v, n: taped(_in_loopgrad(f), v, n)(*a),
}
MAIN_MODES = ("eager", "function", "xla")


def assert_close(actual, expected, tolerance=1e-9, zeros_for_none=False):
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for got, want in zip(tf.nest.flatten(actual), tf.nest.flatten(expected)):
        if want is None:
            assert got is None or (zeros_for_none and not np.any(got))
        else:
            assert got is not None
            assert np.shape(got) == np.shape(want)
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def agrees(program, *args, mode="eager", variables=(), order=1, tolerance=1e-9):
    """Assert that `program(loopgrad, *args)` has the values and derivatives of `program(Plain, *args)`."""
    expected = taped(lambda *a: program(Plain, *a), variables, order)(*args)
    actual = MODES[mode](lambda *a: program(loopgrad, *a), args, variables, order)
    # Across a function's or a conditional's boundary, TensorFlow itself turns None into zeros.
    strict = order == 1 and mode in ("eager", "eager persistent", "function", "xla", "v1 graph")
    assert_close(actual, expected, tolerance, zeros_for_none=not strict)


def reachable_ops(function):
    """The types of all the ops in a concrete function and in the functions that it calls."""
    graph = function.graph.as_graph_def()
    library = {f.signature.name: f.node_def for f in graph.library.function}
    pending, seen, types = [graph.node], set(), []
    for nodes in pending:
        for node in nodes:
            types.append(node.op)
            for attr in node.attr.values():
                for name in {attr.func.name, *(f.name for f in attr.list.func)} - seen - {""}:
                    seen.add(name)
                    pending.append(library[name])
    return types


@contextlib.contextmanager
def started(script, argument, **environment):
    """A process that runs a script, whose path is relative to this folder."""
    folder = pathlib.Path(__file__).parent
    path = os.pathsep.join(map(str, (folder.parent, folder)))
    process = subprocess.Popen(
        [sys.executable, folder / script, argument],
        env={**os.environ, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def eventually(condition):
    """Whether it comes true. A thread of TensorFlow's may drop a tensor just after the call has returned."""
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.001)
    return condition()


def gradient(fn, *args):
    with tf.GradientTape() as tape:
        tape.watch([leaf for leaf in tf.nest.flatten(args) if tf.is_tensor(leaf) and leaf.dtype.is_floating])
        result = fn(*args)
    return tape.gradient(result, args[0])


def graph_gradient(fn, *args):
    return tf.function(lambda *args: gradient(fn, *args))(*args)


def tangent(fn, x, direction=None):
    with tf.autodiff.ForwardAccumulator(
        x, tf.ones_like(x) if direction is None else direction
    ) as accumulator:
        result = fn(x)
    return accumulator.jvp(result)


def _map_loop(lib, step, xs, **options):
    return lib.map_loop(step, xs, **options)


def _reduce_loop(lib, step, xs, **options):
    def body(pair):
        row, x = pair
        return tf.nest.map_structure(lambda y: tf.tensordot(tf.cast(row, y.dtype), y, 0), step(x))

    return lib.reduce_loop(body, (tf.eye(xs.shape[0]), xs), **options)


def _scan(lib, step, xs, **options):
    def body(last, x):
        # The carry makes the backward pass advance from checkpoints, and changes no value.
        return x + 0 * last, step(x + 0 * last)

    return lib.scan(body, xs[0], xs, checkpoints=2, **options)[1]


def _while_loop(lib, step, xs, **options):
    """For a step whose result is like its argument."""
    length = xs.shape[0]

    def body(i, ys):
        # As a carry that is only added to, it would make the steps independent.
        return i + 1, 1 * ys + tf.tensordot(tf.one_hot(i, length, dtype=xs.dtype), step(tf.gather(xs, i)), 0)

    return lib.while_loop(lambda i, _: i < length, body, (0, tf.zeros_like(xs)), checkpoints=2, **options)[1]


# Each stacks `step(x)` over the rows of `xs`.
LOOPS = {"map_loop": _map_loop, "reduce_loop": _reduce_loop, "scan": _scan, "while_loop": _while_loop}
# Each engine inside and outside XLA.
LOOPS_AND_MODES = list(zip(LOOPS, ["eager", "xla", "function", "xla"]))
