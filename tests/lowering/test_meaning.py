"""A default loop raises, keeps NaN and keeps its digits where the plain loop does."""

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import Plain, assert_close, gradient, normal, taped

import loopgrad
from loopgrad._tracing.reader import Reader
from loopgrad._xla.meaning import checks, obstacles

NAN = float("nan")


def mapped(body, xs, compiled=True, **options):
    """`map_loop` in a function, once it is certain that it is compiled or not."""

    def run(xs):
        return loopgrad.map_loop(body, xs, **options)

    xs = tf.convert_to_tensor(xs)
    loop = loopgrad.explain(run, xs).loops[0]
    assert loop.compiled == compiled, loop.notes
    return tf.function(run)(xs)


def last_node(fn, *specs):
    """The op that makes the function's result, with its program."""
    program = Reader().whole(tf.function(fn, autograph=False).get_concrete_function(*specs).graph)
    return program.producers[program.producers[program.outputs[0]].inputs[0]], program


def test_a_float64_svd_keeps_its_digits():
    xs = normal(3, 8, 8)
    s, u, v = mapped(tf.linalg.svd, xs, compiled=False)
    assert np.abs(tf.matmul(u * s[:, None], v, transpose_b=True) - xs).max() < 1e-13


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda x: tf.linalg.eigh(x)[1], "the SelfAdjointEigV2 op is not known"),
        (lambda x: x // 49, "the FloorDiv op in float32 is not known"),
        (lambda x: tf.cast(x, tf.uint8), "the Cast op from float32 to uint8 is not known"),
        (lambda x: tf.one_hot(tf.cast(x > 0, tf.uint8), 300), "the OneHot op with uint8 indices"),
        (lambda x: tf.TensorArray(x.dtype, 1, dynamic_size=True).write(1, x).stack(), "of dynamic size"),
        (lambda x: tf.cond(x[0, 0] > 0, lambda: tf.linalg.inv(x), lambda: x), "the MatrixInverse op"),
    ],
)
def test_explain_names_what_is_not_known(body, words):
    loop = loopgrad.explain(lambda xs: loopgrad.map_loop(body, xs), tf.ones([3, 2, 2])).loops[0]
    assert not loop.compiled and words in str(loop.notes)


def test_a_roll_along_no_axis_raises():
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(lambda xs: loopgrad.map_loop(lambda x: tf.roll(x, 1, 1), xs))(tf.ones([2, 3]))


def test_a_singular_matrix_raises():
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        mapped(tf.linalg.inv, [[[1.0, 2], [2, 4]]], compiled=False)


# Each is right for 2 and fails for the number beside it.
FAILING = {
    "scatter_nd": (lambda i: tf.scatter_nd([[i]], [1.0], [3]), 3),
    "unsorted_segment_sum": (lambda i: tf.math.unsorted_segment_sum([1.0, 2], [-1, i], 3), 3),
    "floor division": (lambda i: 7 // i, 0),
    "modulo": (lambda i: 7 % i, 0),
    "power": (lambda i: 2**i, -1),
    "TensorArray": (lambda i: tf.TensorArray(tf.float32, 3).unstack(tf.range(3.0)).read(i), 3),
    "an index made of NaN": (
        lambda i: tf.gather([1.0, 2], tf.cast(tf.sqrt(tf.cast(i, "float32")), "int32")),
        -1,
    ),
    "an empty range to draw from": (lambda i: tf.random.uniform([], 1, i, tf.int32), 1),
    "in a branch": (lambda i: tf.cond(i < 5, lambda: 7 // i, lambda: i), 0),
}


@pytest.mark.quick_cases("modulo")
@pytest.mark.parametrize("name", FAILING)
def test_a_compiled_loop_raises_where_the_kernel_does(name):
    body, bad = FAILING[name]
    function = tf.function(lambda xs: loopgrad.map_loop(body, xs))
    assert loopgrad.explain(function, tf.constant([2, 2])).loops[0].compiled
    assert_close(function(tf.constant([2, 2])), Plain.map_loop(body, tf.constant([2, 2])))
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(tf.constant([bad, 2]))


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("nested", [False, True])
def test_a_loop_that_runs_off_the_end_stops(nested):
    def search(x):
        loop = tf.while_loop if nested else loopgrad.while_loop
        return loop(lambda i, _: x[i] < 9, lambda i, total: (i + 1, total + x[i]), (0, 0.0))[1]

    def program(x):
        return loopgrad.map_loop(search, x[None]) if nested else search(x)

    assert "XLA: it compiles" in str(loopgrad.explain(program, tf.ones([3])))
    assert tf.function(program)(tf.constant([1.0, 2, 9])) == 3
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(program)(tf.ones([3]))


def test_what_xla_would_simplify_away():
    def body(x):
        greatest = tf.reduce_max(tf.sqrt(x))
        shift = tf.stop_gradient(tf.where(tf.math.is_finite(greatest), greatest, 0.0))
        return (
            tf.math.log(tf.reshape(x[0] ** x[1], [1])),
            tf.math.xlogy(x[1], x[0] ** x[1]),
            tf.cast(tf.abs(tf.sqrt(x)) >= 0, x.dtype),
            tf.nn.softmax_cross_entropy_with_logits([1.0, 0], tf.math.log([1.0, 0] * x[1])),
            (tf.reduce_sum(tf.exp(tf.sqrt(x) - shift)), shift),
            tf.cast(x * 1e4, tf.float16) * 1e-4 * 1e-4 * x.shape[0],
        )

    xs = tf.constant([[-2.0, 3]])
    for got, want in zip(*map(tf.nest.flatten, [mapped(body, xs), Plain.map_loop(body, xs)])):
        np.testing.assert_allclose(got, want, rtol=1e-2)


@pytest.mark.quick_cases("less_equal")
@pytest.mark.parametrize(
    "goes_on",
    [tf.less, tf.less_equal, lambda i, end: tf.greater(end, i), lambda i, end: tf.greater_equal(end, i)],
)
def test_an_inner_loop_that_counts_in_twos_takes_all_its_steps_and_no_more(goes_on):
    def inner(h, start, end):
        return tf.while_loop(lambda i, _: goes_on(i, end), lambda i, h: (i + 2, tf.sin(h)), (start, h))[1]

    def program(lib, xs):
        ranges = (0, -1), (0, 1), (5, 4), (-5, 0), (-8, -3), (0, 7)
        return lib.map_loop(lambda x: [inner(x, *each) for each in ranges], xs, jit_compile=True)

    assert_close(program(loopgrad, normal(3, 2)), program(Plain, normal(3, 2)))


def test_a_division_by_zero_is_not_lost_in_a_tile():
    def body(x):
        return tf.reduce_sum(7 // (x[:, None] - tf.range(40)), 1)

    with forced(AS_IF_LARGE), pytest.raises(tf.errors.InvalidArgumentError):
        mapped(body, tf.reshape(tf.range(39, 55), [2, 8]))


@pytest.mark.slow
@pytest.mark.parametrize("length", [3, 70_000])
def test_nan_stays_nan(length):
    def body(x):
        rows = tf.reshape(x, [-1, 1]) @ tf.ones([1, 32])
        return (
            *(tf.reduce_max(x), tf.reduce_min(x), tf.reduce_logsumexp(x), tf.nn.softmax(x)[0]),
            *(tf.clip_by_value(x, -1, 1)[1], tf.maximum(x[0], x)[1], tf.reduce_sum(tf.nn.relu(rows))),
            *(tf.reduce_sum(x * tf.cast(x > 0, x.dtype)), tf.math.log((-x) ** (x / 4))[0]),
        )

    x = np.arange(1, length + 1, dtype=np.float32)
    x[1] = NAN
    assert np.isnan(mapped(body, [x])).all()


def test_a_logsumexp_does_not_search_for_nan():
    def searches(reduce):
        function = tf.function(lambda xs: loopgrad.map_loop(reduce, xs)).get_concrete_function(
            tf.ones([2, 3])
        )
        return 'op: "Any"' in str(function.graph.as_graph_def())

    assert searches(tf.reduce_max) and not searches(tf.reduce_logsumexp)


def test_a_masked_square_root_of_zero_has_a_gradient():
    def total(xs):
        return loopgrad.reduce_loop(lambda x: tf.where(x > 0, tf.sqrt(x), 0.0), xs, jit_compile=True)

    assert_close(gradient(total, tf.constant([0.0, 4])), [0, 0.25] * tf.ones(2))


@pytest.mark.parametrize("dtype", [tf.float16, tf.float32])
def test_a_roll_keeps_the_sign_of_zero(dtype):
    rolled = mapped(lambda x: tf.roll(x, 1, 0), tf.constant([[-0.0, 0.0, -0.0]], dtype))
    assert np.signbit(rolled).tolist() == [[True, True, False]]


@pytest.mark.quick_cases("False")
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_ignored_indices_give_zeros_and_get_no_gradient(jit_compile):
    def program(lib, table):
        def body(i):
            return tf.gather_nd(table, [[i, 0], [1, i]], bad_indices_policy="IGNORE") ** 2

        return lib.map_loop(body, tf.constant([0, -1, 3, 2]), jit_compile=jit_compile)

    # In older releases TensorFlow's own gradient raises.
    order = 0 if tf.__version__.startswith("2.18") else 1
    with forced(AS_IF_LARGE):
        found = taped(lambda table: program(loopgrad, table), order=order)(normal(3, 2))
    assert_close(found, taped(lambda table: program(Plain, table), order=order)(normal(3, 2)))


READS = {
    "gather": lambda x, i: tf.gather(x, i, axis=1),
    "gather_nd": tf.gather_nd,
    "scatter": lambda x, i: tf.tensor_scatter_nd_add(x, i, x[0, :1]),
    "slice": lambda x, i: tf.slice(x, i[0], [1, 2]),
    "strided slice": lambda x, i: x[..., i[0, 1]],
}


@pytest.mark.quick_cases("slice-auto")
@pytest.mark.parametrize("jit_compile", ["auto", True])
@pytest.mark.parametrize("name", READS)
def test_indices_of_unknown_rank(name, jit_compile):
    def program(lib, x, indices):
        return lib.reduce_loop(
            lambda k: tf.reduce_sum(READS[name](x, indices + k) ** 2), 2, jit_compile=jit_compile
        )

    x, indices = normal(3, 4), tf.constant([[1, 0]])
    expected = taped(lambda *args: program(Plain, *args))(x, indices)
    specs = [tf.TensorSpec(x.shape, x.dtype), tf.TensorSpec(None, tf.int32)]
    function = tf.function(taped(lambda *args: program(loopgrad, *args)), input_signature=specs)
    with forced(AS_IF_LARGE):
        assert_close(function(x, indices), expected)
    with pytest.raises(tf.errors.InvalidArgumentError):
        function(x, indices + 3)


def _write(method, values, indices):
    return lambda v, zero: getattr(v, method)(
        tf.IndexedSlices(tf.constant(values, v.dtype), tf.constant(indices, tf.int32) + zero)
    )


def _raw_add(change):
    return lambda v, _: tf.raw_ops.AssignAddVariableOp(resource=v.handle, value=change)


# A variable's start, and a write that takes it and a zero which is not known while tracing.
WRITES = {
    "mul at -1": ([1.0, 2], _write("scatter_mul", [3], [-1])),
    "div beyond the end": ([1.0, 2], _write("scatter_div", [3], [2])),
    "div by zero": ([1.0, 2], _write("scatter_div", [0], [1])),
    "div twice in float16": (np.float16([6e4, 1]), _write("scatter_div", [300, 300], [0, 0])),
    "mul in turn": ([1e-30, 2], _write("scatter_mul", [1e30, 5, 1e30, 1e-30], [0, 1, 0, 0])),
    "div of integers": ([[-7, 100]], _write("scatter_div", [[2, 3], [1, -2]], [0, 0])),
    "mul by a scalar": ([[1.0, 2], [3, 4]], _write("scatter_mul", 2, [[1, 1], [0, 1]])),
    "mul of nothing": ([1.0, 2], _write("scatter_mul", [], [])),
    "add of nothing": ([1.0, 2], _write("scatter_add", [], [])),
    "add in turn in float16": (np.float16([-6e4]), _write("scatter_add", [6e4, 6e4], [0, 0])),
    "the last update wins": ([1.0, 2], _write("scatter_update", [5, 6, 7], [1, 1, 1])),
    "max of NaN": ([1.0, NAN], _write("scatter_max", [NAN, 3], [0, 1])),
    "min of NaN": ([[1.0] * 19, [NAN] * 19], _write("scatter_min", [[NAN] * 19, [3] * 19], [0, 1])),
    "a row for two indices": ([[1.0, 2], [3, 4]], _write("scatter_add", [[5, 6]], [0, 1])),
    "a scalar added to a vector": ([1.0, 2], _raw_add(1.0)),
    "a vector added to a scalar": (1.0, _raw_add([1.0, 2])),
    "an ignored index": (
        [1.0, 2],
        lambda v, zero: tf.raw_ops.ResourceScatterNdAdd(
            ref=v.handle, indices=[[zero + 2], [zero]], updates=[5.0, 6], bad_indices_policy="IGNORE"
        ),
    ),
}


@pytest.mark.quick_cases("the last update wins-False")
@pytest.mark.parametrize("jit_compile", ["auto", False])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_does_what_the_real_op_does(name, jit_compile):
    start, write = WRITES[name]

    def outcome(lib):
        variable = tf.Variable(start)

        def body(zero):
            write(variable, zero)
            return zero

        try:
            with forced(AS_IF_LARGE):
                lib.map_loop(body, 1, jit_compile=jit_compile)
        except (tf.errors.InvalidArgumentError, ValueError):
            return None
        return variable.numpy()

    got, want = outcome(loopgrad), outcome(Plain)
    assert (got is None) == (want is None)
    assert want is None or np.allclose(got, want, 1e-6, 0, equal_nan=True)


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec(None)]])
def test_a_change_is_not_broadcast_to_a_variable_of_unknown_shape(signature):
    variable = tf.Variable([1.0, 2], shape=tf.TensorShape(None))

    def add(change):
        return loopgrad.map_loop(lambda _: tf.reduce_sum(variable.assign_add(change)), 2)

    function = tf.function(add, input_signature=signature)
    assert function(tf.ones(2)).numpy().tolist() == [5, 7]
    with pytest.raises((tf.errors.InvalidArgumentError, ValueError), match="does not fit"):
        function(tf.ones(1))


FLOAT, INTEGER = tf.TensorSpec([2, 2]), tf.TensorSpec([2, 2], tf.int32)


@pytest.mark.parametrize(
    "fn", [tf.abs, tf.sign, tf.nn.relu, tf.reduce_max, tf.argmax, lambda x: x > 0, lambda x: tf.cast(x, bool)]
)
def test_what_jumps_for_floats_is_smooth_for_integers(fn):
    assert not obstacles.is_smooth(*last_node(fn, FLOAT)) and obstacles.is_smooth(*last_node(fn, INTEGER))


@pytest.mark.parametrize(
    ("fn", "smooth"),
    [
        (tf.tanh, True),
        (lambda x: x @ x, True),
        (lambda x: tf.cast(x, tf.float16), True),
        (lambda x: tf.where([True, False], x, -x), True),
        (tf.function(tf.floor), True),
        (tf.floor, False),
        (tf.linalg.inv, False),
        (lambda x: tf.sqrt(tf.complex(x, x)), False),
        (lambda x: tf.raw_ops.RandomUniform(shape=[2], dtype=x.dtype), False),
    ],
)
def test_which_ops_are_smooth(fn, smooth):
    assert obstacles.is_smooth(*last_node(fn, FLOAT)) == smooth


@pytest.mark.parametrize(
    ("fn", "fails"),
    [
        (lambda x: x // 2, False),
        (lambda x: 2 // x, True),
        (lambda x: x**2, False),
        (lambda x: x**-1, True),
        (lambda x: x[1], False),
        (lambda x: x[x[0, 0]], True),
        (lambda x: x[x[0, 0] :], False),
        (lambda x: tf.gather(x, x), True),
    ],
)
def test_which_ops_may_fail(fn, fails):
    assert checks.may_fail(*last_node(fn, INTEGER)) == fails


def test_a_strided_convolution_spreads_a_nan_of_its_cotangent_no_further():
    kernel, images = normal(3, 3, 2, 2, dtype=np.float32), normal(2, 1, 7, 7, 2, dtype=np.float32)
    weights = tf.tensor_scatter_nd_update(tf.ones([1, 4, 4, 2]), [[0, 1, 1, 0]], [np.nan])

    def slope(lib, **options):
        with tf.GradientTape() as tape:
            tape.watch(images)
            y = lib.map_loop(lambda x: tf.nn.conv2d(x, kernel, 2, "SAME") * weights, images, **options)
        return tape.gradient(y, images)

    np.testing.assert_allclose(slope(loopgrad, jit_compile=True), slope(Plain), atol=1e-5)
