"""What `while_loop` proves about its carries, and the near misses that it must leave alone."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import MODES, Plain, agrees, assert_close, gradient, normal, tangent

import loopgrad
from loopgrad._planner import lists

XS, W, TABLE = normal(7, 2), normal(2), normal(5, 2)


def array(size=7, **options):
    return tf.TensorArray(tf.float64, size, element_shape=[2], clear_after_read=False, **options)


def two_wide(x):
    return x if x.shape[-1] else tf.ensure_shape(x, [*x.shape[:-1], 2])


def explained(program, *args):
    (loop,) = loopgrad.explain(lambda *args: program(loopgrad, *args), *args).loops
    return loop


# Each has a first value, a condition, the next value, a cap, and the number of steps if that can be known.
COUNTERS = {
    "up": (0, lambda i: i < 5, lambda i: i + 1, None, 5),
    "inclusive": (2, lambda i: i <= 5, lambda i: 1 + i, None, 4),
    "mirrored": (0, lambda i: tf.constant(4) > i, lambda i: i + 1, None, 4),
    "down": (9, lambda i: i >= 0, lambda i: i - 2, None, 5),
    "uneven stride": (1, lambda i: i < 9, lambda i: i + 3, None, 3),
    "in two additions": (0, lambda i: i + 1 < 8, lambda i: i + 3 - 1, None, 4),
    "int64": (np.int64(3), lambda i: i < 6, lambda i: i + 1, None, 3),
    "two bounds": (0, lambda i: (i < 6) & (i < 3), lambda i: i + 1, None, 3),
    "capped": (0, lambda i: i < 6, lambda i: i + 1, 4, 4),
    "only capped": (0, lambda i: True, lambda i: i + 1, 3, 3),
    "no step": (7, lambda i: i < 5, lambda i: i + 1, None, 0),
    "moving away": (7, lambda i: i > 5, lambda i: i + 1, 3, None),
    "doubling": (1, lambda i: i < 9, lambda i: i * 2, None, None),
    "subtracted from": (0, lambda i: i < 3, lambda i: 3 - i, None, None),
    "either bound": (0, lambda i: (i < 2) | (i < 4), lambda i: i + 1, None, None),
    "wrapping around": (2**31 - 3, lambda i: i <= 2**31 - 1, lambda i: i + 2, 4, None),
}


@pytest.mark.quick_cases("inclusive")
@pytest.mark.parametrize("name", COUNTERS)
def test_a_counter_gives_the_length(name):
    start, goes_on, following, cap, steps = COUNTERS[name]

    def program(lib, w):
        def body(i, h):
            return following(i), tf.sin(h * w + tf.cast(i % 10, h.dtype))

        return lib.while_loop(lambda i, _: goes_on(i), body, (tf.constant(start), w), maximum_iterations=cap)

    for mode in ("eager", "function"):
        agrees(program, W, mode=mode)
    assert explained(program, W).steps == steps


def test_the_first_test_may_differ_from_the_later_ones():
    def program(lib, w):
        def body(i, _, h):
            following = i + 1
            return following, following, tf.sin(h * w)

        return [lib.while_loop(lambda _, j, __: j < 4, body, (0, first, w)) for first in (-9, 4)]

    agrees(program, W)


@pytest.mark.slow
def test_a_bound_that_moves_is_no_bound():
    limit = tf.Variable(9)

    def program(lib, w):
        def body(i, n, h):
            limit.assign_sub(2)
            return i + 1, n - 1, tf.sin(h * w)

        limit.assign(9)
        first = lib.while_loop(lambda i, n, h: i < limit, body, (0, 0, w))
        return first, lib.while_loop(lambda i, n, h: i < n, body, (0, 7, w))

    agrees(program, W)


def recurrent(lib, xs, w):
    """A slice, a stack, a sum and a real carry, with a bound that has to be computed."""
    source = array(tf.shape(xs)[0]).unstack(xs * w)

    def body(i, h, rows, total, source):
        h = tf.sin(h * w + source.read(i) + xs[i + 1])
        return i + 1, h, rows.write(i, h * h), total + h - w, source

    start = 0, tf.ensure_shape(w, [2]), array(tf.shape(xs)[0] - 1), tf.ones([2], w.dtype), source
    xs, w = two_wide(xs), two_wide(w)
    i, h, rows, total, _ = lib.while_loop(lambda i, *_: i < tf.shape(xs)[0] - 1, body, start)
    return tf.cast(i, w.dtype) * h, rows.stack(), total


def independent(lib, xs, w):
    xs, w = two_wide(xs), two_wide(w)

    def body(i, j, rows, total):
        y = tf.sin(xs[i] * w + tf.cast(j, w.dtype))
        return i + 1, j - 3, rows.write(i - 1, y), total + tf.reduce_sum(y)

    start = 1, 4, array(), tf.constant(0.5, w.dtype)
    i, j, rows, total = lib.while_loop(lambda i, *_: i < tf.shape(xs)[0], body, start)
    return tf.cast(i + j, w.dtype) * total, rows.stack()


def early_exit(lib, xs, w):
    xs, w = two_wide(xs), two_wide(w)

    def body(i, h, rows, total):
        return i + 1, tf.abs(h) + 0.1 * tf.sin(xs[i] * w) + 1, rows.write(i, h), total + h * w

    start = 0, w / 9, array(0, dynamic_size=True), w
    _, h, rows, total = lib.while_loop(lambda i, h, *_: (i < 50) & (h[0] < 4.5), body, start)
    return h, rows.stack(), total


SOME_MODES = ["eager", "function", "tape outside", "unknown shapes", "v1 graph", "in cond", "in loopgrad"]


@pytest.mark.quick_cases("independent-function")
@pytest.mark.parametrize("mode", SOME_MODES)
@pytest.mark.parametrize("program", [recurrent, independent, early_exit])
def test_slices_stacks_and_sums(program, mode):
    with forced(AS_IF_LARGE):
        agrees(program, XS, W, mode=mode, order=2 if mode in ("eager", "unknown shapes") else 1)


@pytest.mark.slow
@pytest.mark.parametrize("program", [recurrent, independent, early_exit])
def test_forward_mode(program):
    def slope(lib, w):
        return tangent(lambda w: program(lib, XS, w), w)

    with tf.GradientTape(persistent=True) as tape:
        tape.watch(W)
        results = program(Plain, XS, W)
    expected = tuple(tf.reduce_sum(tape.jacobian(y, W, experimental_use_pfor=False), -1) for y in results)
    assert_close(slope(loopgrad, W), expected)
    if program is not recurrent:  # In a graph, TensorFlow has no forward mode for `unstack`.
        assert_close(tf.function(slope)(loopgrad, W), expected)


@pytest.mark.quick_cases("7-recurrent")
@pytest.mark.parametrize("program", [recurrent, independent, early_exit])
@pytest.mark.parametrize("length", [7, None])
def test_loops_with_arrays_compile(program, length):
    assert explained(program, tf.TensorSpec([length, 2], tf.float64), W).compiled


def test_a_loop_with_no_other_carry_stores_nothing():
    assert "one slice a step" in explained(independent, XS, W).notes[0]


@pytest.mark.slow
def test_a_total_stays_out_of_the_checkpoints():
    def program(lib, is_read):
        def body(i, h, total):
            return i + 1, tf.sin(h + total[0] if is_read else h), total + h * tf.ones([10_000])

        return lib.while_loop(lambda i, *_: i < 400, body, (0, 1.0, tf.zeros([10_000])))

    stored, spared = (explained(program, is_read).predicted_bytes for is_read in (True, False))
    assert stored > 20 * 40_000 > 4 * spared


# Each takes the counter, a carry, an array and a total, and gives the next three.
NEAR_MISSES = {
    "a lagged read": lambda i, h, a, t: (h, a.write(i, tf.sin(a.read(tf.maximum(i - 1, 0)) + h)), t),
    "a read of the new row": lambda i, h, a, t: ((a := a.write(i, h * h)).read(i) + h, a, t),
    "an overwritten element": lambda i, h, a, t: (tf.sin(h), a.write(i // 2, h).write(0, h * h), t),
    "every second row": lambda i, h, a, t: (tf.sin(h), a.write(i + i, h), t),
    "a write in a branch": lambda i, h, a, t: (
        tf.sin(h),
        tf.cond(i > 1, lambda: a.write(i, h), lambda: a),
        t,
    ),
    "a total that the body reads": lambda i, h, a, t: (tf.sin(h + t), a, t + h),
    "a new total that the body reads": lambda i, h, a, t: (tf.sin(t := t + h), a, t),
    "a total that is stacked": lambda i, h, a, t: (tf.sin(h), a.write(i, t), t + h),
    "a total that is another carry too": lambda i, h, a, t: (t := t + tf.sin(h), a, t),
    "a total that is added to itself": lambda i, h, a, t: (tf.sin(h), a, t + t + h),
    "a total that is subtracted": lambda i, h, a, t: (tf.sin(h), a, h - t),
    "a term that is broadcast": lambda i, h, a, t: (tf.sin(h), a, t + h[0]),
    "a read from the end": lambda i, h, a, t: (tf.sin(h + TABLE[i - 2] * t), a, t),
}


@pytest.mark.quick_cases("a new total that the body reads")
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name):
    def program(lib, xs, w):
        def body(i, *rest):
            return i + 1, *NEAR_MISSES[name](i, *rest)

        _, h, rows, total = lib.while_loop(lambda i, *_: i < 4, body, (0, w, array().unstack(xs), w * w))
        return h, rows.stack(), total

    agrees(program, XS, W, mode="function")


@pytest.mark.slow
def test_a_total_that_the_condition_reads():
    def program(lib, w):
        return lib.while_loop(lambda i, t: (i < 9) & (t[0] < 3), lambda i, t: (i + 1, t + w * w + 1), (0, w))

    agrees(program, W, mode="function")


def test_a_total_that_a_custom_gradient_reads():
    def program(lib, w):
        def body(i, total):
            scaled = tf.custom_gradient(lambda w: (w * 1, lambda upstream: upstream * total))
            return i + 1, total + scaled(w)

        return lib.while_loop(lambda i, _: i < 3, body, (0, w))[1]

    agrees(program, W)


@pytest.mark.slow
def test_a_tensor_that_is_read_at_the_counter_and_whole():
    def program(lib, xs):
        def body(i, h):
            return i + 1, tf.sin(h * xs[i] + tf.gather(xs, i + 2) * tf.reduce_mean(xs) + xs[6 - i])

        return lib.while_loop(lambda i, _: i < 4, body, (0, xs[0]))[1]

    with forced(AS_IF_LARGE):
        agrees(program, XS, order=2)


@pytest.mark.quick_cases("read-False-eager")
@pytest.mark.parametrize("mode", ["eager", "unknown shapes"])
@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("access", ["read", "write"])
def test_running_out_of_rows_raises_and_writes_no_variable(access, stops, mode):
    calls = tf.Variable(0)

    def run(xs):
        def body(i, h, rows):
            if not stops:
                calls.assign_add(1)
            return (
                (i + 1, h + tf.sin(h * xs[i, 0] * xs[i][1]), rows)
                if access == "read"
                else (i + 1, -h, rows.write(i, W))
            )

        def cond(i, h, _):
            return (i < 9) & (h < 1e9) if stops else i < tf.shape(xs)[0] + 2

        return loopgrad.while_loop(cond, body, (0, W[0], array()))[2].stack()

    with pytest.raises(tf.errors.InvalidArgumentError):
        MODES[mode](run, [XS], [], 0)
    assert calls == 0


def test_a_loop_that_stops_in_time_needs_no_more_rows():
    def program(lib, xs):
        return lib.while_loop(
            lambda i, h: h < 6.5, lambda i, h: (i + 1, h + 1 + xs[i][0] / 99), (0, xs[0, 0] / 99)
        )

    agrees(program, XS, mode="function")
    assert program(loopgrad, XS)[0] == len(XS)


@pytest.mark.quick_cases("function")
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_closed_over_array(mode):
    def program(lib, xs):
        source = array().unstack(tf.sin(xs))

        def body(i, h):
            return i + 1, tf.sin(h * source.read(i)) + source.read(6 - i) * source.gather([i, 0])[1]

        results = lib.while_loop(lambda i, _: i < 4, body, (0, xs[0]))[1]
        assert "read" not in vars(source)
        return results

    agrees(program, XS, mode=mode)


@pytest.mark.slow
def test_a_stacked_row_does_not_keep_its_field():
    def run(field):
        def body(i, u, rows):
            return i + 1, tf.sin(u), rows.write(i, u[0])

        start = 0, field, tf.TensorArray(tf.float32, 400)
        return loopgrad.while_loop(lambda i, *_: i < 400, body, start, jit_compile=False)[2].stack()

    function, field = tf.function(lambda field: gradient(run, field)), tf.ones([256, 256])
    function(field)
    # All the fields would take 105 MB.
    assert loopgrad.profile(function, field).peak_host_bytes < 40e6


@pytest.mark.quick_cases("unknown shapes")
@pytest.mark.parametrize("mode", ["function", "unknown shapes"])
def test_appending_to_an_array_that_has_elements(mode):
    def program(lib, xs):
        rows = array(0, dynamic_size=True).unstack(xs := tf.ensure_shape(xs, [None, 2]))
        return lib.while_loop(
            lambda i, _: i < 9, lambda i, a: (i + 1, a.write(i, xs[i - 6] ** 2)), (6, rows)
        )[1].stack()

    agrees(program, XS, mode=mode)


def test_an_array_that_the_tape_has_overlooked():
    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            with tape.stop_recording():
                factors = tf.TensorArray(tf.float32, 3).unstack(x)
            _, product = loopgrad.while_loop(
                lambda i, _: i < 3, lambda i, h: (i + 1, h * factors.read(i)), (0, x[0])
            )
        return tape.gradient(product, x)

    assert slope(tf.constant([1.0, 2.0, 3.0])).numpy().tolist() == [6, 0, 0]


def test_terms_that_would_overflow_by_themselves():
    start = tf.constant(60000, tf.float16)
    assert loopgrad.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, t - 40000), (0, start))[1] == -20000


@pytest.mark.slow
def test_a_length_for_each_example():
    def run(example):
        x, n = example
        return loopgrad.while_loop(lambda i, _: i < n, lambda i, total: (i + 1, total + x[i]), (0, 0.0))[1]

    assert tf.vectorized_map(run, (tf.ones([2, 3]), tf.constant([2, 3]))).numpy().tolist() == [2, 3]


def test_a_filled_array_still_takes_other_shapes():
    @tf.function
    def run(x):
        start = 0, tf.TensorArray(tf.float32, 2, dynamic_size=True, infer_shape=False)
        rows = loopgrad.while_loop(lambda i, _: i < 2, lambda i, a: (i + 1, a.write(i, x)), start)[1]
        return rows.write(2, x[:1]).concat()

    assert len(run(tf.ones([3]))) == 7


def test_a_loop_that_takes_no_step_raises_nothing():
    @tf.function
    def run(start, divisor):
        far = loopgrad.while_loop(lambda i: i < 5, lambda i: [i + 1], [start])
        return *far, *loopgrad.while_loop(lambda i, n: i < n, lambda i, _: (i + 1, 10 // divisor), (0, 0))

    assert run(tf.constant(tf.int32.max), tf.constant(0)) == (tf.int32.max, 0, 0)


def test_a_cleared_element_is_not_read_as_zero():
    source = tf.TensorArray(tf.float32, 3).unstack([1.0, 2.0, 3.0])
    source.read(1)
    with pytest.raises(loopgrad.LoopgradError, match="clear_after_read=False"):
        loopgrad.reduce_loop(lambda i: source.read(i), 3)


# Each gives a new array, and writes a step's carry to it.
WRITES = {
    "appended": (
        lambda: array(0, dynamic_size=True).write(0, TABLE[0]),
        lambda i, a, h: a.write(a.size(), h),
    ),
    "at one index": (lambda: array(3), lambda i, a, h: a.write(1, h * h)),
    "backwards": (array, lambda i, a, h: a.write(6 - i, h * h)),
    "snapshots": (
        lambda: array(3),
        lambda i, a, h: tf.cond(i % 2 < 1, lambda: a.write(i // 2, h), lambda: a),
    ),
    "over others": (
        lambda: array().unstack(2 * normal(7, 2)),
        lambda i, a, h: a.write(i // 2, h).write(6, tf.sin(h)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRITES)
def test_arrays_that_are_no_stacks_compile(name):
    new, write = WRITES[name]

    def program(lib, xs, w):
        source = array().unstack(tf.sin(xs))

        def body(i, h, rows):
            return i + 1, tf.sin(h * w + source.read(5 - i)), write(i, rows, h)

        return lib.while_loop(lambda i, *_: i < 5, body, (0, w, new()))[2].stack()

    with forced(AS_IF_LARGE):
        agrees(program, XS, W)
        agrees(program, XS, W, mode="function", order=2)
    assert explained(program, XS, W).compiled


def rows_of_any_width(row, index=lambda i: i, size=4):
    def program(lib, xs):
        def body(i, h, rows):
            return i + 1, tf.sin(h * xs[i]), rows.write(index(i), row(i, h))

        start = 0, xs[0], tf.TensorArray(tf.float64, size, infer_shape=not tf.executing_eagerly())
        return lib.while_loop(lambda i, *_: i < 4, body, start)[2].concat()

    return program


@pytest.mark.slow
@pytest.mark.parametrize("last_only", [False, True])
def test_rows_of_an_unknown_shape_compile(last_only):
    program = rows_of_any_width(lambda i, h: h * h, *([lambda i: 0, 1] if last_only else []))
    with forced(AS_IF_LARGE):
        agrees(program, XS, mode="unknown shapes", order=2)
    assert explained(program, tf.TensorSpec([None, None], tf.float64)).compiled


@pytest.mark.quick_cases("<lambda>3")
@pytest.mark.parametrize(
    "row",
    [
        lambda i, h: h[: i % 2 + 1],
        lambda i, h: tf.tile(h, [i + 1]),
        lambda i, h: h[0] * tf.one_hot(0, i + 1, dtype=h.dtype),
        lambda i, h: tf.TensorArray(h.dtype, i + 1, element_shape=[]).write(0, h[0]).stack(),
        lambda i, h: tf.boolean_mask(h, h >= h[i % 2]),
    ],
)
def test_rows_whose_shape_changes_are_no_stack(row):
    agrees(rows_of_any_width(row), XS, mode="unknown shapes")


@pytest.mark.quick_cases("<lambda>0")
@pytest.mark.parametrize("grow", [lambda h, w: tf.concat([h, tf.sin(w)], 0), lambda h, w: tf.tile(h, [2])])
def test_rows_that_grow_with_a_carry_are_no_stack(grow):
    def program(lib, w):
        def body(i, h, rows):
            return i + 1, grow(h, w), rows.write(i, h * h)

        start = 0, w, tf.TensorArray(tf.float64, 3, infer_shape=False)
        return lib.while_loop(lambda i, *_: i < 3, body, start)[2].concat()

    agrees(program, W, mode="unknown shapes")


@pytest.mark.slow
def test_a_total_beside_tensorflows_own_custom_gradient():
    def program(lib, xs):
        return lib.while_loop(
            lambda i, _: i < 7, lambda i, t: (i + 1, t + tf.nn.silu(tf.tanh(xs[i]))), (0, W)
        )

    agrees(program, XS, order=2)
    assert "one slice a step" in explained(program, XS).notes[0]


def test_a_function_of_tensorflows_as_a_gradient_is_not_trusted():
    signed = tf.custom_gradient(lambda x: (tf.identity(x), tf.sign))
    agrees(lambda lib, w: 5 * lib.reduce_loop(lambda x: signed(tf.reduce_sum(x * w)), XS), W)


@pytest.mark.slow
def test_the_jacobian_of_an_overwritten_row():
    @tf.function
    def jacobian(lib, w):
        with tf.GradientTape() as tape:
            tape.watch(w)
            body = lambda i, h, rows: (i + 1, tf.sin(h * w), rows.write(1, h))  # noqa: E731
            y = lib.while_loop(lambda i, *_: i < 4, body, (0, w, array(2)))[2].stack()
        return tape.jacobian(y, w)

    assert_close(jacobian(loopgrad, W), jacobian(Plain, W))


@pytest.mark.slow
def test_a_jacobian_with_as_many_rows_as_steps():
    """TensorFlow's vectorized gather from a list would transpose it."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float64)])
    def jacobian(xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            start = 0, xs[0] * 0, tf.TensorArray(xs.dtype, tf.size(xs))
            body = lambda i, h, rows: (i + 1, 2 * h + xs[i], rows.write(i, h))  # noqa: E731
            y = loopgrad.while_loop(lambda i, *_: i < tf.size(xs), body, start)[2].stack()
        return tape.jacobian(y, xs)

    assert jacobian(normal(3)).numpy().tolist() == [[0, 0, 0], [1, 0, 0], [2, 1, 0]]


@pytest.mark.quick_cases("67108864")
@pytest.mark.parametrize("largest", [0, 2**26])
def test_rows_beyond_and_before_the_written_ones(largest, monkeypatch):
    monkeypatch.setattr(lists, "_LARGEST_FILLED", largest)

    def program(lib, w):
        def filled(first, rows):
            body = lambda i, h, rows: (i + 1, tf.sin(h * w), rows.write(i, h))  # noqa: E731
            return lib.while_loop(lambda i, *_: i < 4, body, (first, w, rows))[2].stack()

        return filled(0, array()), filled(2, array(0, dynamic_size=True))

    agrees(program, W, mode="function")


@tf.RegisterGradient("LoopgradTestNoRow")
def _no_row(op, _):
    return None, None, None


def test_a_read_keeps_the_gradient_that_it_was_given():
    @tf.function
    def slope(lib, xs):
        def body(i, h):
            with tf.compat.v1.get_default_graph().gradient_override_map(
                {"TensorListGetItem": "LoopgradTestNoRow"}
            ):
                return i + 1, h * source.read(i)

        with tf.GradientTape() as tape:
            tape.watch(xs)
            source = array().unstack(xs)
            y = lib.while_loop(lambda i, _: i < 3, body, (0, xs[0]))[1]
        return tape.gradient(y, xs)

    assert_close(slope(loopgrad, XS), slope(Plain, XS))
