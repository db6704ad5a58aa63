"""Loops that stay compiled although they assert, print, or have unknown lengths and shapes."""

import contextlib
import functools
import signal
import threading

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import LOOPS, Plain, agrees, assert_close, gradient, normal, reachable_ops, taped

import loopgrad
from loopgrad._runtime.kernel import Kernel, kernels
from loopgrad._xla.passes import Mode


@pytest.fixture(autouse=True)
def short_segments():
    with forced(AS_IF_LARGE):
        yield


def is_compiled(fn, *args):
    return all(loop.compiled for loop in loopgrad.explain(fn, *args).loops)


def recurrence(lib, xs, w, **options):
    def step(h, x):
        h = tf.nn.relu(h * w + x) - 0.3 * h
        return h, h * x

    return lib.scan(step, w, xs, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"reverse": True}, {"checkpoints": 4}, {"checkpoints": "all"}], ids=str
)
def test_one_trace_serves_every_length_and_width(options):
    def run(lib):
        return taped(lambda *args: recurrence(lib, *args, **options), order=1 if options else 2)

    specs = [tf.TensorSpec([None] * rank, tf.float64) for rank in (2, 1)]
    function = tf.function(run(loopgrad), input_signature=specs)
    for length, width in (1, 2), (2, 2), (11, 2), (5, 3):
        args = normal(length, width), normal(width)
        assert_close(function(*args), run(Plain)(*args))
    (last, ys), gradients = function(normal(0, 2), normal(2))[:2]
    assert ys.shape == gradients[0].shape == [0, 2] and np.all(last == normal(2))
    assert is_compiled(lambda *args: recurrence(loopgrad, *args, **options), *specs)


@pytest.mark.slow
def test_eager_calls_of_many_lengths_share_their_kernels():
    for length in range(40, 44):
        if length == 41:
            builds = kernels.builds
        agrees(recurrence, normal(length, 3), normal(3))
    assert kernels.builds == builds


@pytest.mark.slow
def test_eager_counted_loops_of_many_lengths_share_their_kernels():
    def program(lib, xs):
        return lib.while_loop(lambda i, _: i < len(xs), lambda i, h: (i + 1, tf.sin(h + xs[i])), (0, xs[0]))

    for length in range(50, 54):
        if length == 51:
            builds = kernels.builds
        agrees(program, normal(length, 3))
    assert kernels.builds == builds


@pytest.mark.slow
def test_draws_and_variables_go_on_across_segments():
    count = tf.Variable(0.0)

    def run(xs, jit_compile):
        def step(h, x):
            return h + tf.nn.dropout(x, 0.5) * count.assign_add(1.0), h

        return loopgrad.scan(step, xs[0], xs, reverse=True, jit_compile=jit_compile)

    results = []
    for jit_compile in ("auto", False):
        tf.random.set_seed(0)
        count.assign(0.0)
        function = taped(lambda xs, jit_compile=jit_compile: run(xs, jit_compile))
        results.append(tf.function(function, input_signature=[tf.TensorSpec([None, 9])])(tf.ones([7, 9])))
        assert count == 7
    tf.random.set_seed(None)
    assert_close(*results, 1e-5)


@pytest.mark.slow
def test_a_carry_whose_unknown_shape_changes_at_run_time():
    def program(lib, xs, start):
        return lib.scan(lambda h, x: (tf.sin(h + x), None), start, xs)[0]

    agrees(program, normal(5, 3), normal(1), mode="unknown shapes")


@pytest.mark.slow
def test_shapes_that_keep_changing_go_on_as_a_graph():
    def total(x, jit_compile="auto"):
        return loopgrad.reduce_loop(lambda _: tf.math.erf(tf.tanh(x)), 2, jit_compile=jit_compile)

    def ran_compiled(function, size):
        """XLA rounds some of these otherwise."""
        x = normal(256 * size, dtype=np.float32)
        return bool(np.any(function(x) != total(x, jit_compile=False)))

    with forced(seconds_worth_compiling=0, most_compiled_shapes=2):
        for function in (total, tf.function(total, input_signature=[tf.TensorSpec([None])])):
            assert [ran_compiled(function, size) for size in (1, 2, 3, 4, 2, 1, 3)] == [1, 1, 0, 0, 1, 1, 0]


@pytest.mark.slow
def test_a_function_with_unknown_shapes_can_be_vectorized_and_nested():
    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.float64)])
    def total(xs):
        return loopgrad.reduce_loop(tf.sin, xs)

    batch = normal(2, 3, 4)
    expected = tf.reduce_sum(tf.sin(batch), 1)
    assert_close([total(batch[0]), total(batch[1])], list(expected))
    assert_close(tf.vectorized_map(total, batch), expected)
    assert_close(gradient(lambda batch: loopgrad.map_loop(total, batch), batch), tf.cos(batch))


@pytest.mark.slow
def test_a_limit_with_only_the_length_unknown():
    def run(xs):
        return loopgrad.scan(lambda h, x: (tf.sin(h + x), None), xs[0], xs, memory_limit=100_000)[0]

    with forced():
        (loop,) = loopgrad.explain(run, tf.TensorSpec([None, 1000])).loops
    assert loop.compiled and 50_000 < loop.predicted_bytes <= 100_000


ASSERTIONS = {
    "assert_less": (lambda x: tf.debugging.assert_less(x, 5.5, "Too large."), r"(?s)Too large.*\b6\b"),
    "Assert": (lambda x: tf.Assert(x < 5.5, [tf.strings.format("x is {}", x)]), "x is 6"),
    "assert_all_finite": (lambda x: tf.debugging.assert_all_finite(1 / (x - 6), "A pole."), "A pole.*Inf"),
}


@pytest.mark.slow
@pytest.mark.parametrize(("loop", "name"), [*zip(LOOPS, [*ASSERTIONS, "Assert"]), ("scan", "assert_less")])
def test_an_assertion_is_compiled_and_still_raises(loop, name):
    (assertion, message), count = ASSERTIONS[name], tf.Variable(0)

    def step(x):
        assertion(x)
        count.assign_add(1)
        return x * x

    def run(xs):
        return LOOPS[loop](loopgrad, step, xs)

    assert is_compiled(run, tf.ones([8]))
    for function in (run, tf.function(run)):
        count.assign(0)
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            function(tf.range(8.0))
        assert count == 0
        assert_close(gradient(function, tf.range(8.0) / 2), np.arange(8.0))


def test_an_assertion_in_a_later_segment():
    @tf.function(input_signature=[tf.TensorSpec([None, None])])
    def run(xs):
        def step(h, x):
            tf.debugging.assert_less(h, 6.5, "Too large.")
            return h + x, None

        return loopgrad.scan(step, xs[0], xs)[0]

    assert run(tf.ones([6, 1])) == [7]
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"(?s)Too large.*\[7\]"):
        run(tf.ones([9, 1]))


@pytest.mark.slow
def test_an_assertion_in_a_gradient_function():
    def slope(x):
        return gradient(
            lambda x: loopgrad.map_loop(lambda x: tf.sqrt(tf.debugging.check_numerics(x, "Bad.")), x), x
        )

    assert_close(slope(tf.ones([3])), np.full(3, 0.5))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"Bad\."):
        slope(tf.zeros([3]))


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("reverse", [False, True])
def test_a_rare_print_is_compiled_and_prints_once(reverse, capfd):
    def run(x):
        def step(h, i):
            if i % 5 < 2:
                tf.print("at", i, h)
            return h + 1, None

        return loopgrad.scan(step, x, 13, reverse=reverse)[0]

    with forced(block_bytes=0):
        assert is_compiled(run, tf.constant(0.0))
        assert tf.function(lambda x: gradient(run, x))(tf.constant(0.0)) == 1
    order = list(range(13))[:: -1 if reverse else 1]
    printed = [line for line in capfd.readouterr().err.splitlines() if line.startswith("at ")]
    assert printed == [f"at {i} {h}" for h, i in enumerate(order) if i % 5 < 2]


@pytest.mark.slow
def test_a_generous_bound_reserves_nothing():
    def run(x):
        options = {"checkpoints": "all", "maximum_iterations": 200_000}
        return loopgrad.while_loop(lambda x: x[0] < 1000, lambda x: [2 * x], [x], **options)[0]

    with forced():
        function = tf.function(lambda x: gradient(run, x))
        assert_close(function(tf.ones([500])), np.full(500, 1024.0))
        assert is_compiled(run, tf.ones([500]))
        assert loopgrad.profile(function, tf.ones([500])).peak_host_bytes < 20e6


@contextlib.contextmanager
def pressing_ctrl_c():
    """Again and again, since Python drops one that arrives in a finalizer. A background job ignores it."""
    done, handler = threading.Event(), signal.signal(signal.SIGINT, signal.default_int_handler)

    def press():
        while not done.wait(4):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=press).start()
    try:
        yield
    finally:
        done.set()
        signal.signal(signal.SIGINT, handler)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_ctrl_c_stops_an_eager_loop_that_would_run_for_hours(jit_compile):
    count = tf.Variable(0)

    def run(steps):
        def step(h, _):
            count.assign_add(1)
            return tf.sin(h), None

        return loopgrad.scan(step, tf.ones([10_000]), steps, jit_compile=jit_compile)

    with forced():
        with pressing_ctrl_c(), pytest.raises(KeyboardInterrupt):
            run(10**8)
        assert count == 0
        run(300)
    assert count == 300


# XLA would pad the shorter branch, or refuse a branch that is not taken.
UNEQUAL = {
    "branches": lambda i, a, b: tf.cond(i % 2 == 0, lambda: a, lambda: b * a[0])[-1],
    "a branch that is not taken": lambda i, a, b: tf.cond(
        i > 9, lambda: tf.reduce_sum(a * b), lambda: a[0] * b[0]
    ),
}


@pytest.mark.quick_cases("a branch that is not taken")
@pytest.mark.parametrize("name", UNEQUAL)
def test_unknown_lengths_that_differ(name):
    def program(lib, a, b):
        last = lib.scan(lambda h, i: (h / 2 + UNEQUAL[name](i, a, b), None), a[0], 2)[0]
        return last, lib.reduce_loop(lambda i: UNEQUAL[name](i, a, b), 2)

    agrees(program, normal(3), normal(2), mode="unknown shapes")


def test_unknown_shapes_need_not_fit_a_body_that_never_runs():
    @tf.function(input_signature=[tf.TensorSpec([None]), tf.TensorSpec([], tf.int32)])
    def run(a, n):
        return loopgrad.scan(lambda h, _: (tf.sin(h + a[2]), None), 1.0, n)[0]

    assert run(tf.ones([2]), 0) == 1


@pytest.mark.quick_cases("1000000-False")
@pytest.mark.parametrize(("rows", "in_segments"), [(10, True), (10**6, False)])
def test_a_large_table_keeps_its_gradient_in_place(rows, in_segments):
    def run(table, tokens):
        return loopgrad.scan(lambda h, token: (tf.sin(h + table[token]), None), table[0], tokens)[0]

    (loop,) = loopgrad.explain(run, tf.TensorSpec([rows, 8]), tf.TensorSpec([None], tf.int32)).loops
    assert ("compiled blocks" in loop.notes[0]) == in_segments


@pytest.mark.slow
@pytest.mark.parametrize("chunk_size", [None, 3])
def test_one_kernel_serves_every_length_of_independent_steps(chunk_size):
    w, names = normal(2), ("sum", "max", "logsumexp")

    def program(lib, xs, w):
        reduced = lib.reduce_loop(lambda x: (tf.sin(x * w),) * 3, xs, reduction=names, chunk_size=chunk_size)
        return reduced, lib.map_loop(lambda x: tf.sin(x * w), xs, chunk_size=chunk_size)

    specs = tf.TensorSpec([None, 2], tf.float64), tf.TensorSpec([2], tf.float64)
    function = tf.function(taped(lambda *args: program(loopgrad, *args)), input_signature=specs)
    for length in 1, 6, 7, 17:
        args = normal(length, 2), w
        assert_close(function(*args), taped(lambda *args: program(Plain, *args))(*args))
    for loop in loopgrad.explain(lambda *args: program(loopgrad, *args), *specs).loops:
        assert loop.compiled and "in compiled blocks" in loop.notes[0]


def test_eager_sweeps_of_many_lengths_share_their_kernels():
    for length in range(40, 43):
        if length == 41:
            builds = kernels.builds
        agrees(lambda lib, xs: lib.map_loop(tf.sin, xs), normal(length, 3))
    assert kernels.builds == builds


@pytest.mark.slow
def test_independent_steps_print_and_write_across_segments(tmp_path):
    state, path = tf.Variable(0.5, dtype=tf.float64), tmp_path / "log"

    def program(lib, xs):
        def body(i):
            tf.cond(i % 4 == 1, lambda: tf.print(i, output_stream=f"file://{path}"), tf.no_op)
            return state.assign(tf.sin(state + 1)) * tf.sin(xs[i])

        state.assign(0.5)
        return lib.map_loop(body, 7)

    agrees(program, normal(7, 2), mode="function")
    assert path.read_text().split() == ["1", "5"] * 2
    assert is_compiled(lambda xs: program(loopgrad, xs), normal(7, 2))


def test_a_bad_index_in_a_segment_of_independent_steps_raises():
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        loopgrad.reduce_loop(lambda i: tf.gather(normal(3), 4 - i), 5)


@pytest.mark.slow
def test_a_limit_where_a_closed_over_tensor_has_the_unknown_length():
    def program(lib, xs):
        return lib.scan(lambda h, i: (tf.sin(h * xs[i]), None), xs[0], tf.shape(xs)[0], memory_limit="1MB")[0]

    function = tf.function(
        taped(lambda xs: program(loopgrad, xs)), input_signature=[tf.TensorSpec([None, 2], tf.float64)]
    )
    assert_close(function(normal(9, 2)), taped(lambda xs: program(Plain, xs))(normal(9, 2)))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(tf.float32, 3e-6), (tf.float64, 1e-14)])
def test_compiled_normal_draws_are_tensorflows(dtype, tolerance):
    def draws(lib):
        return lib.map_loop(lambda i: tf.random.stateless_normal([99_999], [i, 0], dtype=dtype), 3)

    assert is_compiled(lambda: draws(loopgrad))
    assert_close(draws(loopgrad), draws(Plain), tolerance)


def _ring(lib, xs, w, **options):
    if lib is Plain:
        rows = tf.unstack(xs[:3])
        for i in range(len(xs)):
            rows[i % 3] = tf.sin(rows[(i + 1) % 3] * w + rows[(i + 2) % 3] + xs[i])
        return tf.stack(rows)

    def body(i, last):
        return i + 1, last.write(i % 3, tf.sin(last.read((i + 1) % 3) * w + last.read((i + 2) % 3) + xs[i]))

    start = tf.TensorArray(tf.float64, 3, element_shape=[2], clear_after_read=False).unstack(xs[:3])
    return lib.while_loop(lambda i, _: i < len(xs), body, (0, start), **options)[1].stack()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mode", "options"), [("eager", {}), ("function", {}), ("function", {"checkpoints": 2})]
)
def test_a_small_array_that_is_read_and_written_is_compiled(mode, options):
    args = normal(7, 2), normal(2)
    agrees(functools.partial(_ring, **options), *args, mode=mode, order=2)
    assert is_compiled(lambda *args: _ring(loopgrad, *args, **options), *args)


def test_a_large_array_that_is_read_and_written_shares_its_rows_between_checkpoints():
    args = normal(7, 2), normal(2)
    with forced(most_stored_rows=2, stored_array_bytes=0):
        agrees(_ring, *args, mode="function")
        assert not is_compiled(lambda *args: _ring(loopgrad, *args), *args)


@pytest.mark.slow
@pytest.mark.parametrize("closure_bytes", [0, 2**20])
def test_one_kernel_serves_every_count_of_rows_of_an_unknown_width(closure_bytes):
    def total(lib, xs, w):
        return lib.reduce_loop(lambda rows: tf.sin(rows[..., None] * w), xs, chunk_size=2)

    specs = tf.TensorSpec([None, None], tf.float64), tf.TensorSpec([3], tf.float64)
    with forced(AS_IF_LARGE, blocked_closure_bytes=closure_bytes):
        function = tf.function(taped(functools.partial(total, loopgrad)), input_signature=specs)
        for shape in (1, 2), (9, 2), (6, 3):
            args = normal(*shape), normal(3)
            assert_close(function(*args), taped(functools.partial(total, Plain))(*args))
        (loop,) = loopgrad.explain(functools.partial(total, loopgrad), *specs).loops
    assert loop.compiled and "compiled blocks" in loop.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"checkpoints": 2}, {"checkpoints": "auto"}], ids=str)
@pytest.mark.parametrize("mapped", [tf.vectorized_map, loopgrad.map_loop])
def test_a_traced_gradient_that_works_in_place_can_be_mapped(mapped, options):
    def single(lib, xs):
        return gradient(lambda xs: recurrence(lib, xs, normal(2), **options)[0], xs)

    batch = normal(3, 7, 2)
    spec = tf.TensorSpec([None if options["checkpoints"] == "auto" else 7, 2], tf.float64)
    with forced(in_place_bytes=0, block_steps=2, block_bytes=0):
        function = tf.function(functools.partial(single, loopgrad)).get_concrete_function(spec)
    assert "VarHandleOp" in reachable_ops(function)
    assert_close(mapped(function, batch), tf.stack([single(Plain, xs) for xs in batch]))


@pytest.mark.quick_cases("recurrence")
@pytest.mark.parametrize(
    "program",
    [recurrence, lambda lib, xs, w: lib.map_loop(lambda x: tf.sin(x * w), xs)],
    ids=["recurrence", "sweep"],
)
def test_a_function_that_is_traced_for_each_length_compiles_for_the_first_two(program, monkeypatch):
    compiled, build = [], Kernel.__init__

    def noting(kernel, plan, mode, reason):
        compiled.extend([plan] * (mode == Mode.COMPILED))
        build(kernel, plan, mode, reason)

    monkeypatch.setattr(Kernel, "__init__", noting)
    function = tf.function(taped(lambda *args: program(loopgrad, *args)))
    for length in 40, 41, 47, 52:
        args, before = (normal(length, 3), normal(3)), len(compiled)
        assert_close(function(*args), taped(lambda *args: program(Plain, *args))(*args))
        assert len(compiled) == before or length < 42
