"""reduce_loop and map_loop: their values, their gradients, and how much work they do."""

import collections

import numpy as np
import pytest
import tensorflow as tf
from harness import MAIN_MODES, MODES, REDUCERS, Plain, agrees, assert_close, normal, reachable_ops, taped

import loopgrad

BY_NAME = {name: name for name in REDUCERS}


def all_reductions(lib, over, body=lambda x: x, **options):
    return lib.reduce_loop(lambda x: dict.fromkeys(REDUCERS, body(x)), over, reduction=BY_NAME, **options)


class Runs:
    """An identity function that counts how often a graph runs it."""

    count = 0

    def __call__(self, x):
        def one(_):
            self.count += 1
            return np.float64(1)

        return x * tf.reshape(tf.numpy_function(one, [tf.stop_gradient(x)], tf.float64, stateful=False), [])


@pytest.mark.slow
def test_one_trace_serves_every_size():
    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.float64)] * 2)
    def run(x, y):
        with tf.GradientTape() as tape:
            tape.watch([x, y])
            total = loopgrad.reduce_loop(lambda i: tf.exp(x[:, i] + y[:, i]), tf.shape(x)[1])
        return total, tape.gradient(total, [x, y])

    for shape in [(3, 5), (1, 1), (70, 80), (4, 0), (0, 4)]:
        x, y = normal(*shape), normal(*shape, seed=1)
        assert_close(run(x, y), (tf.reduce_sum(tf.exp(x + y), 1), [tf.exp(x + y)] * 2))
    assert run.experimental_get_tracing_count() == 1


def test_the_short_last_chunk_counts_by_its_size():
    def program(lib, x, a):
        return lib.reduce_loop(lambda x: tf.exp(-a * x**2), x, reduction="mean", chunk_size=64)

    agrees(program, normal(1003), tf.constant(0.7, tf.float64), mode="function")


def test_chunks_are_consecutive_with_the_short_one_last():
    def body(indices):
        return indices, tf.fill(tf.shape(indices), indices[0]), tf.fill(tf.shape(indices), tf.size(indices))

    expected = [list(range(7)), [0, 0, 0, 3, 3, 3, 6], [3] * 6 + [1]]
    unknown = tf.function(lambda n: loopgrad.map_loop(body, n, chunk_size=3))
    for results in (loopgrad.map_loop(body, 7, chunk_size=3), unknown(tf.constant(7, tf.int64))):
        assert [y.numpy().tolist() for y in results] == expected
        assert results[0].dtype == tf.int32


@pytest.mark.quick_cases("eager")
@pytest.mark.parametrize("mode", ["eager", "tape outside"])
def test_a_tensor_that_is_both_sliced_and_closed_over(mode):
    def program(lib, x):
        def energy(pair):
            return tf.reduce_sum(tf.math.rsqrt(tf.reduce_sum((pair[0][:, None] - x) ** 2, -1) + 0.1), -1)

        return lib.reduce_loop(lambda pair: energy(pair) * pair[1][:, 0], (x, x), chunk_size=4)

    agrees(program, normal(10, 3), mode=mode)


def test_a_closed_over_intermediate_and_an_unused_variable():
    w, unused = tf.Variable(1.5), tf.Variable(1.0)
    with tf.GradientTape() as tape:
        h = 2 * w
        total = loopgrad.reduce_loop(lambda i: h * tf.cast(i, tf.float32), 4)
    assert_close(tape.gradient(total, [w, unused]), [12.0, None])


@pytest.mark.parametrize("mode", ["eager", "unknown shapes xla"])
def test_no_padding_reaches_the_body(mode):
    agrees(lambda lib, x: lib.reduce_loop(tf.math.log, x, chunk_size=4), tf.exp(normal(10)), mode=mode)


@pytest.mark.slow
def test_results_that_are_already_reduced_per_chunk():
    def body(rows, w):
        k = tf.tanh(rows @ w)
        loss = tf.reduce_mean(k**2)
        return tf.transpose(k) @ k, loss, tf.reduce_max(k, 0), tf.reduce_logsumexp(k, 0)

    def chunked(x, w):
        reduction = ("sum", "mean", "max", "logsumexp")
        return loopgrad.reduce_loop(
            lambda rows: body(rows, w), x, reduction=reduction, chunk_size=4, per_chunk=True
        )

    args = normal(11, 3), normal(3, 2)
    assert_close(MODES["unknown shapes"](chunked, args, (), 1), taped(body)(*args))


@pytest.mark.quick_cases("eager-3")
@pytest.mark.parametrize(("mode", "chunk_size"), [("eager", 3), ("xla", None), ("unknown shapes", 3)])
def test_zero_steps(mode, chunk_size):
    def run(x, w):
        def body(row):
            return row * w

        reduced = all_reductions(loopgrad, x, body, chunk_size=chunk_size)
        return reduced, loopgrad.map_loop(body, x, chunk_size=chunk_size)

    x, w = normal(0, 2), normal(2)
    values, (dx, dw) = MODES[mode](run, (x, w), (), 1)
    assert_close(values, ({name: reduce(x * w, 0) for name, reduce in REDUCERS.items()}, x * w))
    assert_close([dx, dw], [x, tf.zeros_like(w)])


def test_an_empty_map_finds_a_trailing_shape_that_only_running_the_body_gives():
    @tf.function(input_signature=[tf.TensorSpec([None, None], tf.float64)])
    def run(x):
        return loopgrad.map_loop(lambda i: tf.concat([x[i], x[i]], 0), tf.shape(x)[0])

    assert run(normal(0, 3)).shape == (0, 6)


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("jit_compile", [True, False])
def test_long_sums_of_values_and_gradients_do_not_drift(jit_compile):
    steps = 1_000_000 if jit_compile else 100_000
    w = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(w)
        total = loopgrad.reduce_loop(lambda _: 0.1 * w, steps, jit_compile=jit_compile)
    assert_close([total, tape.gradient(total, w)], [steps / 10] * 2, 1e-5)


def test_long_vector_sums_and_logsumexps_do_not_drift():
    w, steps = tf.ones([2]), 1_000_000
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(w)
        total, soft = loopgrad.reduce_loop(
            lambda i: (0.1 * w, w * tf.where(i == 0, 0.0, -2.3)),
            steps,
            reduction=("sum", "logsumexp"),
            jit_compile=True,
        )
    assert_close([total, tape.gradient(total, w)], [np.full(2, 1e5)] * 2, 1e-5)
    assert_close(soft, np.full(2, np.log1p((steps - 1) * np.exp(-2.3))), 1e-5)


@pytest.mark.quick_cases("dtype1")
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    # A running sum of ones stalls at 2,048 in float16 and at 256 in bfloat16.
    w, x = tf.ones([], dtype), tf.ones([4096], dtype)
    with tf.GradientTape() as tape:
        tape.watch([w, x])
        total, mean = loopgrad.reduce_loop(lambda x: (x * w, x * 1024), x, reduction=("sum", "mean"))
    dw, dx = tape.gradient(total, [w, x])
    assert {y.dtype for y in (total, mean, dw, dx)} == {dtype}
    assert [float(y) for y in (total, mean, dw, dx[7])] == [4096, 1024, 4096, 1]


@pytest.mark.quick_cases("eager-None")
@pytest.mark.parametrize(("mode", "chunk_size"), [("eager", None), ("xla", 2)])
def test_ties_and_infinities(mode, chunk_size):
    inf = np.inf
    columns = [[1, 3, 3, 0, 3], [2, 2, 2, 2, 2], [-inf, -inf, 1, -inf, 1], [-900, 900, 0, 900, -900]]
    columns += [[-inf] * 5, [0, inf, 1, inf, 2], [-900, -901, -inf, -902, -900]]
    x = tf.constant(np.transpose(columns))

    def gradients(lib):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            results = all_reductions(lib, x, chunk_size=chunk_size)
        return results, {name: tape.gradient(results[name], x) for name in ("max", "min", "logsumexp")}

    run = gradients if mode == "eager" else tf.function(gradients, jit_compile=True)
    assert_close(run(loopgrad), gradients(Plain))


@pytest.mark.parametrize("jit_compile", [True, False])
def test_nan_spreads_through_every_reduction(jit_compile):
    x = tf.constant([[np.nan, 1, 1], [1, np.nan, 2], [2, 2, np.nan]], tf.float64)
    for name, result in all_reductions(loopgrad, x, jit_compile=jit_compile).items():
        assert np.isnan(result).all(), name


@pytest.mark.slow
def test_a_compiled_maximum_finds_its_winner_again():
    # The backward pass is another XLA program, which may round the same term differently.
    def program(lib, x, w):
        def body(rows):
            return tf.reduce_sum(tf.exp(tf.sin(rows @ w) * 1.7 + 0.3) / 3.1 * rows, -1)

        return lib.reduce_loop(body, x, reduction="max", chunk_size=16, jit_compile=True)

    agrees(program, normal(70, 33, dtype=np.float32), normal(33, 33, dtype=np.float32), tolerance=1e-3)


@pytest.mark.slow
def test_integers_and_complex_numbers():
    def program(lib, x, k, z):
        def body(item):
            x, k = item
            wave = tf.exp(z * tf.complex(x, 2 * x))
            return k, k, k, k, wave, wave, tf.abs(wave)

        reduction = ("sum", "mean", "max", "min", "sum", "mean", "logsumexp")
        results = lib.reduce_loop(body, (x, k), reduction=reduction, chunk_size=2)
        assert [y.dtype for y in results] == [tf.int32] * 4 + [tf.complex128] * 2 + [tf.float64]
        return results

    agrees(program, normal(5), tf.constant([-7, 3, -9, 1, 4]), tf.constant(0.3 - 0.2j), mode="xla")


def test_a_real_scalar_of_complex_parameters():
    def program(lib, z, w):
        return lib.reduce_loop(lambda z: tf.abs(z * w + 1) ** 2, z)

    agrees(program, tf.complex(normal(4), normal(4, seed=1)), tf.constant(0.3 - 0.2j))


def test_a_map_stacks_any_dtype():
    over = {"word": tf.constant(["a", "bc", "def"]), "flag": np.array([True, False, True])}
    result = loopgrad.map_loop(
        lambda x: (x["word"] + "!", ~x["flag"], tf.cast(x["flag"], tf.uint8), 1.5), over
    )
    expected = [[b"a!", b"bc!", b"def!"], [False, True, False], [1, 0, 1], [1.5] * 3]
    assert [y.numpy().tolist() for y in result] == expected


def test_nests_of_tensors_variables_and_arrays():
    Pair = collections.namedtuple("Pair", "right left")
    v, array = tf.Variable(normal(5, 2, seed=1)), normal(5, seed=2).numpy()
    x = normal(5, 2)

    def body(item):
        y = item["pair"].left * item["pair"].right * item["scale"][0]
        return collections.OrderedDict(z=Pair(y, [y + 1, y * y]), none=None, a=y)

    with tf.GradientTape() as tape:
        over = {"pair": Pair(x, v), "scale": [array]}
        reduction = {"z": Pair("max", "mean"), "none": "sum", "a": "min"}
        result = loopgrad.reduce_loop(body, over, reduction=reduction)
    with tf.GradientTape() as dense_tape:
        y = x * v * array[:, None]
        z = Pair(tf.reduce_max(y, 0), [tf.reduce_mean(y + 1, 0), tf.reduce_mean(y * y, 0)])
    assert list(result) == ["z", "none", "a"]
    assert isinstance(result["z"], Pair)
    assert_close(result, {"z": z, "none": None, "a": tf.reduce_min(y, 0)})
    assert_close(tape.gradient(result["z"], v), dense_tape.gradient(z, v))


@pytest.mark.parametrize("mode", ["eager", "function"])
def test_unused_results_with_infinite_slopes(mode):
    def program(lib, x, w, only_in_unused):
        def body(x):
            return tf.math.log(w * 0 + only_in_unused * 0), x * w

        return lib.reduce_loop(body, x)[1], lib.map_loop(body, x)[1]

    agrees(program, normal(3), normal(), normal(seed=1), mode=mode)


def test_a_body_that_returns_nothing_or_its_argument():
    assert loopgrad.map_loop(lambda i: None, 3) is None
    assert loopgrad.reduce_loop(lambda i: (), 3) == ()
    agrees(lambda lib, x, w: lib.map_loop(lambda x: (x, x, w), x), normal(3, 2), normal(2))


def test_static_shapes_of_results():
    @tf.function(input_signature=[tf.TensorSpec([7, None, 3]), tf.TensorSpec([None, 2])])
    def run(x, y):
        return (
            loopgrad.map_loop(tf.sin, x, chunk_size=3),
            loopgrad.map_loop(tf.sin, y),
            loopgrad.reduce_loop(tf.sin, x, reduction="logsumexp"),
            loopgrad.reduce_loop(tf.sin, y, chunk_size=3),
        )

    shapes = [shape.as_list() for shape in run.get_concrete_function().output_shapes]
    assert shapes == [[7, None, 3], [None, 2], [None, 3], [2]]


@pytest.mark.slow
def test_one_trace_serves_lengths_around_the_chunk_size():
    def program(lib, x, w):
        return all_reductions(lib, x, lambda x: tf.sin(x * w), chunk_size=4), lib.map_loop(
            lambda x: x * w, x, chunk_size=4
        )

    signature = [tf.TensorSpec([None, 2], tf.float64), tf.TensorSpec([2], tf.float64)]
    run = tf.function(taped(lambda *args: program(loopgrad, *args)), input_signature=signature)
    for length in (1, 3, 4, 5, 8, 131):
        args = normal(length, 2), normal(2)
        assert_close(run(*args), taped(lambda *args: program(Plain, *args))(*args))


@pytest.mark.quick_cases("0")
@pytest.mark.parametrize("seed", range(3))
def test_random_lengths_and_chunks(seed):
    rng = np.random.default_rng(seed)
    length, chunk_size = int(rng.integers(1, 40)), [1, int(rng.integers(2, 20)), None][seed]

    def program(lib, x, w):
        def body(x):
            return tf.tanh(x * w) + x[..., ::-1]

        return all_reductions(lib, x, body, chunk_size=chunk_size), lib.map_loop(
            body, x, chunk_size=chunk_size
        )

    agrees(program, normal(length, 3, seed=seed), normal(3, seed=seed), mode=MAIN_MODES[seed % 3])


@pytest.mark.quick_cases("0.5-sum-eager")
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("scale", [0.5, 30])
def test_a_scalar_sum_runs_each_chunk_once(reduction, wrap, scale):
    runs, x, w = Runs(), normal(10), tf.Variable(normal())

    def body(x):
        y = tf.sin(runs(x * w))
        return y, tf.cast(y > 0, tf.float64)

    @wrap
    def gradient():
        with tf.GradientTape() as tape:
            loss, metric = loopgrad.reduce_loop(body, x, reduction=reduction, chunk_size=4)
            loss = scale * loss
        return tape.gradient(loss, w), metric

    with tf.GradientTape() as tape:
        loss = scale * REDUCERS[reduction](tf.sin(x * w))
    assert_close(gradient()[0], tape.gradient(loss, w))
    # Eagerly the cotangent is not known in time, and scaling up afterwards could not undo an underflow.
    assert runs.count == (6 if scale > 1 and wrap is not tf.function else 3)


def test_an_unwatched_call_does_no_gradient_work():
    runs, w = Runs(), tf.Variable(normal())

    @tf.custom_gradient
    def counted_backward(x):
        return tf.identity(x), runs

    def total():
        return loopgrad.reduce_loop(lambda x: counted_backward(x * w), normal(5))

    total()
    tf.function(total)()
    with tf.GradientTape(watch_accessed_variables=False):
        total()
    assert runs.count == 0
    with tf.GradientTape() as tape:
        y = total()
    tape.gradient(y, w)
    assert runs.count >= 5

    sines = tf.function(lambda: loopgrad.reduce_loop(lambda x: tf.sin(x * w), normal(5)))
    ops = reachable_ops(sines.get_concrete_function())
    assert "Sin" in ops
    assert "Cos" not in ops


@pytest.mark.slow
def test_a_persistent_tape_gives_each_scalar_its_own_gradient():
    def gradients(lib, x, w):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch([x, w])
            a, b = lib.reduce_loop(lambda x: (tf.sin(x * w), x * w**2), x)
            both = a * b
        return [tape.gradient(y, source) for y, source in [(b, w), (a, [x, w]), (both, x), (b, x), (a, w)]]

    args = normal(4), normal()
    for run in (gradients, tf.function(gradients)):
        assert_close(run(loopgrad, *args), gradients(Plain, *args))


@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_is_stored_per_step_under_any_tape(persistent):
    w = normal(3, 3)

    def loops(w):
        def body(i):
            return tf.sin(w @ w * tf.cast(i, tf.float64))

        return loopgrad.reduce_loop(body, 50), loopgrad.map_loop(body, 50)

    for fn in (loops, tf.function(loops)):
        ops = reachable_ops(tf.function(taped(fn, persistent=persistent)).get_concrete_function(w))
        assert "Cos" in ops
        assert "TensorListPushBack" not in ops


def test_the_graph_does_not_grow_with_the_length():
    def size(steps):
        def total(w):
            return loopgrad.reduce_loop(lambda i: tf.sin(w * tf.cast(i, tf.float64)), steps)

        return len(reachable_ops(tf.function(taped(total)).get_concrete_function(normal(2))))

    assert size(1_000) == size(1_000_000) <= 2 * size(10)


def test_a_sum_of_unknown_rank_refuses_results_whose_shape_changes():
    def total(lengths):
        return loopgrad.reduce_loop(
            lambda n: tf.numpy_function(np.ones, [n], tf.float64), tf.constant(lengths)
        )

    np.testing.assert_array_equal(total([2] * 200), [200, 200])
    with pytest.raises(tf.errors.InvalidArgumentError, match="one shape in all the steps"):
        total([1, 3, 3])
