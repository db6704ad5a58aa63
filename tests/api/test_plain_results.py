"""Loops that are easily mistaken for simpler ones give the plain program's result, or say why not."""

import concurrent.futures
import itertools
import threading

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import Plain, agrees, assert_close, gradient, graph_gradient, normal, tangent, taped

import loopgrad
from loopgrad._engines.accumulators.basic import StackedTerms
from loopgrad._planner import counting, recognition
from loopgrad._tracing import over


def _countdown():
    start = tf.constant(10**6, tf.int64), tf.constant(0, tf.int64)
    return loopgrad.while_loop(lambda i, _: i > 0, lambda i, total: (i - 1, total + i % 2), start)[1]


def _odd_indices():
    return loopgrad.reduce_loop(lambda i: i % 2, 10**6)


def _within_a_graph_loop():
    return loopgrad.reduce_loop(lambda _: _countdown(), 1, jit_compile=False)


@pytest.mark.parametrize("loop", [_countdown, _odd_indices, _within_a_graph_loop])
def test_a_long_compiled_loop_on_constants(loop):
    """TensorFlow would fold the call into a constant, with a stack frame for each step."""
    assert tf.function(loop)() == 500_000


def _count_to(limit):
    return loopgrad.while_loop(lambda i: i < limit, lambda i: [i + 1], [tf.constant(0, tf.int64)])[0]


def test_a_loop_that_int32_cannot_count_is_refused():
    with pytest.raises(loopgrad.LoopgradError, match="Nest two loops"):
        _count_to(2**31 + 5)
    function = tf.function(_count_to)
    assert function(tf.constant(7, tf.int64)) == 7
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nest two loops"):
        function(tf.constant(2**31 + 5, tf.int64))


def test_a_loop_with_no_counter_is_not_cut_short(monkeypatch):
    def root(square):
        return loopgrad.while_loop(lambda i: i * i < square, lambda i: [i + 1], [0])[0]

    for module in counting, recognition, over:
        monkeypatch.setattr(module, "MOST_STEPS", 10)
    assert root(100) == 10
    with pytest.raises(tf.errors.InvalidArgumentError, match="Nest two loops"):
        root(101)


def test_a_carry_of_unknown_length_that_depends_on_no_carry():
    def slope(first, later):
        def total(w):
            return tf.reduce_sum(loopgrad.scan(lambda h, _: (later, w * tf.reduce_sum(h)), first, 9)[1])

        return gradient(total, tf.constant(1.0))

    function = tf.function(slope, input_signature=[tf.TensorSpec([None])] * 2)
    for first, later in (3, 1), (3, 2), (0, 2), (2, 0):
        assert function(tf.ones([first]), tf.ones([later])) == first + 8 * later


def test_an_array_that_is_written_at_an_index_whose_stride_grows():
    def program(lib, x):
        def body(i, h, rows):
            return i + tf.where(i < 2, 1, 2), tf.sin(h * x), rows.write(i, h)

        return lib.while_loop(lambda i, *_: i < 8, body, (0, x, tf.TensorArray(x.dtype, 10)))[2].stack()

    agrees(program, normal(2))


SHRINKING = {
    "pool": lambda image: tf.nn.avg_pool2d(image, 2, 2, "VALID"),
    "convolution": lambda image: tf.nn.conv2d(image, tf.ones([2, 2, 1, 1]), 1, "VALID"),
    "split": lambda image: tf.split(image, 2, 1)[0],
    "tile": lambda image: tf.tile(image, [1, 2, 1, 1]),
    "transpose": lambda image: tf.transpose(image, [0, 2, 1, 3]),
}


@pytest.mark.parametrize("name", SHRINKING)
def test_the_levels_of_a_pyramid_of_unknown_size(name):
    def levels(lib, image):
        def body(i, level, found):
            return i + 1, SHRINKING[name](level), found.write(i, level)

        found = lib.while_loop(lambda i, *_: i < 3, body, (0, image, tf.TensorArray(tf.float32, 3)))[2]
        return [found.read(i) for i in range(3)]

    def run(lib):
        signature = [tf.TensorSpec([1, None, None, 1])]
        return tf.function(lambda x: levels(lib, x), input_signature=signature)(image)

    image = normal(1, 16, 8, 1, dtype=np.float32)
    assert_close(run(loopgrad), run(tf), 1e-5)


def test_an_index_that_a_gather_repeats_counts_twice():
    @loopgrad.convert(strict=True)
    def total(x):
        rows, found = tf.TensorArray(x.dtype, 20).unstack(x), 0.0
        for i in tf.range(20):
            found += tf.reduce_sum(rows.gather([i, i]))
        return found

    with forced(AS_IF_LARGE):
        assert_close(gradient(total, tf.ones([20])), np.full(20, 2))


@pytest.mark.quick_cases("mean-RealDiv")
@pytest.mark.parametrize(("reduction", "op"), [("mean", "RealDiv"), ("logsumexp", "Log")])
def test_an_override_leaves_loopgrads_own_ops_alone(reduction, op):
    def reduced(x):
        beside = tf.math.log(tf.constant(2.0) / 2)
        return loopgrad.reduce_loop(lambda row: row, x, reduction=reduction) + beside

    rules = {op: lambda op, grad: [grad, None][: len(op.inputs)]}
    assert_close(gradient(loopgrad.override_gradients(reduced, rules), tf.ones([3])), np.full(3, 1 / 3), 1e-6)


def test_a_custom_gradient_reads_its_variable_when_the_tape_asks():
    scale, x = tf.Variable(1.0, trainable=False), tf.ones([3])

    @tf.custom_gradient
    def scaled(x):
        return x, lambda upstream: upstream * scale

    with tf.GradientTape() as tape:
        tape.watch(x)
        total = loopgrad.reduce_loop(scaled, x)
    scale.assign(10)
    assert_close(tape.gradient(total, x), np.full(3, 10))


def test_convert_leaves_a_loop_whose_callback_may_write_its_variable():
    stop = tf.Variable(False)

    @loopgrad.convert
    def doubled(x):
        def body(i, x):
            tf.numpy_function(lambda i: np.bool_(stop.assign(i == 2)), [i], tf.bool)
            return i + 1, 2 * x

        return tf.while_loop(lambda i, _: (i < 6) & ~stop, body, (0, x))[1]

    with forced(AS_IF_LARGE), pytest.warns(loopgrad.LoopgradWarning, match="numpy_function"):
        assert doubled(tf.constant(1.0)) == 8


@pytest.mark.parametrize("write", ["scatter", "slice", "nested"])
def test_two_threads_write_a_row_each(write):
    variable, both = tf.Variable([0.0, 0.0, np.nan]), threading.Barrier(2, timeout=60)

    def body(row):
        tf.numpy_function(lambda: np.int32(both.wait()), [], tf.int32)
        if write == "nested":
            return loopgrad.reduce_loop(lambda _: variable[row].assign(1)[0], 1)
        return variable[row].assign(1)[0] if write == "slice" else variable.scatter_nd_update([[row]], [1])[0]

    threads = [threading.Thread(target=loopgrad.map_loop, args=(body, tf.constant([row]))) for row in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(variable, [1, 1, np.nan])


def test_convert_keeps_an_input_signature():
    class Model(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([None])])
        def total(self, x):
            return tf.foldl(tf.add, x)

    model = Model()
    function = loopgrad.convert(
        tf.function(lambda x: tf.foldl(tf.add, x), input_signature=[tf.TensorSpec([None])])
    )
    for each in function, loopgrad.convert(model.total):
        assert each(np.ones(3)).dtype == tf.float32 and each(np.ones(4)) == 4
    assert function.experimental_get_tracing_count() == 1


def test_an_assertion_beside_rows_of_unknown_length():
    def rows(x):
        def body(i, h, found):
            tf.debugging.assert_less(i, 10)
            return i + 1, 2 * h, found.write(i, h)

        return loopgrad.while_loop(lambda i, *_: i < 2, body, (0, x, tf.TensorArray(x.dtype, 2)))[2].stack()

    found = tf.function(rows, input_signature=[tf.TensorSpec([None])])(tf.ones([1]))
    assert found.numpy().tolist() == [[1], [2]]


CANCELLING, SCALAR = tf.constant([-1e8] + [1.0] * 200), tf.TensorSpec([])


@pytest.mark.quick_cases("whole-stopping")
@pytest.mark.parametrize("loop", ["sweep", "recurrence", "stopping"])
@pytest.mark.parametrize("length", [None, 201], ids=["segments", "whole"])
def test_a_recognised_sum_rounds_as_the_loop_does(loop, length):
    def total(lib, xs, start):
        def body(i, h, total, twice):
            return i + 1, h if loop == "sweep" else h / 2, total + xs[i], twice + xs[i] - 1 + 2

        def proceeds(i, h, *_):
            return (i < tf.shape(xs)[0]) & (h >= 0 if loop == "stopping" else True)

        return tf.stack(lib.while_loop(proceeds, body, (0, 1.0, start, start))[2:])

    function = tf.function(lambda *a: total(loopgrad, *a), input_signature=[tf.TensorSpec([length]), SCALAR])
    found = taped(function)(CANCELLING, tf.constant(1e8))
    assert found[0].numpy().tolist() == [200, 401]
    assert_close(found, taped(lambda *a: total(tf, *a))(CANCELLING, tf.constant(1e8)), 1e-6)


def test_a_custom_gradient_reads_the_later_value_of_a_variable_that_the_body_reads_too():
    def slopes(lib):
        scale, x = tf.Variable(1.0, trainable=False), tf.ones([3])

        @tf.custom_gradient
        def scaled(x):
            return x * scale, lambda upstream: upstream * scale

        with tf.GradientTape() as tape:
            tape.watch(x)
            total = lib.reduce_loop(scaled, x) + lib.scan(lambda h, row: (h + scaled(row), None), 0.0, x)[0]
        scale.assign(10)
        return tape.gradient(total, x)

    assert_close(slopes(loopgrad), slopes(Plain))


def test_stopping_the_tape_in_a_body_is_refused():
    x = tf.constant(7.0)

    def body(_):
        with tape.stop_recording():
            square = x * x
        return x * square

    with tf.GradientTape() as tape:
        tape.watch(x)
        with pytest.raises(loopgrad.LoopgradError, match="stop_gradient"):
            loopgrad.reduce_loop(body, 1)
        with tape.stop_recording():
            assert loopgrad.reduce_loop(lambda _: x * (tape is not None), 2) == 14


def test_a_callback_that_can_reach_a_variable_of_the_body_is_refused():
    stop = tf.Variable(False, name="stop")

    def body(i):
        tf.numpy_function(lambda i: np.bool_(stop.assign(i == 2)), [i], tf.bool)
        return [i + 1]

    with pytest.raises(loopgrad.LoopgradError, match="uses stop"):
        loopgrad.while_loop(lambda i: (i < 6) & ~stop, body, [0])


def test_a_variable_that_is_both_an_argument_and_closed_over():
    closed, other = (tf.Variable(1.0, trainable=False) for _ in range(2))

    def seen(lib, given):
        def body(i, total):
            given.assign_add(1)
            return i + 1, 2 * total + closed

        return lib.while_loop(lambda i, _: i < 3, body, (0, 0.0))[1]

    function = tf.function(lambda given: seen(loopgrad, given))
    assert function(other) == 7
    with pytest.raises(tf.errors.InvalidArgumentError, match="second handle"):
        function(closed)
    assert closed == 1
    with forced(AS_IF_LARGE), pytest.warns(loopgrad.LoopgradWarning, match="second handle"):
        converted = loopgrad.convert(lambda given: seen(tf, given))
        assert converted(other) == 7
    converted(closed)
    assert closed == 4


def test_convert_takes_a_loop_whose_gradient_is_for_a_constant():
    @loopgrad.convert(strict=True)
    def slope():
        rate = tf.constant(0.5)
        end = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, h * rate), (0, 1.0))[1]
        return tf.gradients(end, rate)[0]

    with forced(AS_IF_LARGE):
        assert slope() == 0.75
        assert "Converted from tf.while_loop." in loopgrad.explain(slope).loops[0].notes


def _settling(x):
    return tf.reduce_sum(tf.while_loop(lambda i, _: i < 30, lambda i, h: (i + 1, tf.sin(h + x)), (0, x))[1])


def test_a_converted_function_that_is_called_plainly_and_then_vectorized():
    def results(function):
        return function(normal(3)), taped(lambda xs: tf.vectorized_map(function, xs))(normal(2, 3))

    with forced(AS_IF_LARGE):
        assert_close(results(loopgrad.convert(_settling)), results(tf.function(_settling)))


@pytest.mark.slow
def test_threads_take_the_first_gradient_together():
    converted, ready = loopgrad.convert(lambda x: 3 * _settling(x), jit_compile=False), threading.Barrier(6)
    x = normal(2000)

    def slope(_):
        ready.wait(60)
        return gradient(converted, x)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert_close(list(pool.map(slope, range(6))), [3 * gradient(_settling, x)] * 6)


@pytest.mark.quick_cases("tape")
@pytest.mark.parametrize("later", ["tape", "function", "export"])
def test_checkpoints_are_stored_only_once_a_gradient_is_asked_for(later, tmp_path):
    x, module = normal(3), tf.Module()
    with forced(AS_IF_LARGE):
        module.function = loopgrad.convert(_settling).get_concrete_function(x)
        calls = [
            node.attr["f"].func.name for node in module.function.function_def.node_def if "f" in node.attr
        ]
        assert any("without_checkpoints" in name for name in calls)
        assert_close(module.function(x), _settling(x))
        if later == "export":
            tf.saved_model.save(module, str(tmp_path))
            module = tf.saved_model.load(str(tmp_path))
        found = (graph_gradient if later == "function" else gradient)(module.function, x)
    assert_close(found, gradient(_settling, x))


def test_a_loop_that_another_thread_may_stop():
    stop = tf.Variable(False, name="stop")

    def doubled(lib, x):
        return lib.while_loop(lambda i, _: (i < 3) & ~stop, lambda i, x: (i + 1, 2 * x), (0, x))[1]

    with pytest.raises(loopgrad.LoopgradError, match="waits for stop"):
        doubled(loopgrad, 1.0)
    with forced(AS_IF_LARGE), pytest.warns(loopgrad.LoopgradWarning, match="waits for"):
        assert loopgrad.convert(lambda x: doubled(tf, x))(tf.constant(1.0)) == 8


def rounding_otherwise(by):
    """Make a logsumexp whose results are all greater `by` so much when they are recomputed."""
    runs = itertools.count()

    def body(x):
        error = tf.numpy_function(lambda _: np.float32(by * (next(runs) > 2)), [x], x.dtype, stateful=False)
        return tf.ensure_shape(error, []) - x * x

    return lambda xs: loopgrad.reduce_loop(body, xs, reduction="logsumexp")


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@pytest.mark.parametrize("by", [1 / 64, 8])
def test_a_logsumexp_whose_recomputed_results_round_otherwise(by, wrap):
    total = rounding_otherwise(by)
    found = wrap(lambda xs: gradient(total, xs))(tf.constant([100.0, 200.0, 300.0]))
    np.testing.assert_allclose(found, [-200, 0, 0], rtol=1e-6)


def test_a_logsumexp_whose_recomputed_weights_overflow_raises():
    with pytest.raises(tf.errors.InvalidArgumentError, match="other rounding"):
        gradient(rounding_otherwise(1024), tf.constant([1e5, 2e5, 3e5]))


def test_a_tape_does_not_follow_a_stopped_result_of_recompute():
    w = tf.Variable(3.0)

    def block(x):
        stopped = tf.stop_gradient(x * w)
        return stopped, stopped * w

    with tf.GradientTape() as tape:
        stopped, score = loopgrad.recompute(block)(tf.constant(2.0))
    assert tape.gradient(score, [stopped, w]) == [None, 6]


def test_a_function_without_checkpoints_can_be_vectorized():
    function = tf.function(lambda x: loopgrad.scan(lambda h, _: (tf.sin(h), None), x, 3)[0])
    expected = tf.fill([2], function(tf.constant(1.0)))
    assert_close(tf.vectorized_map(function, tf.ones([2])), expected, 1e-6)


def test_a_method_is_refused_as_a_callback_only_if_it_names_the_variable():
    class Model(tf.Module):
        def __init__(self):
            self.weight, self.table = tf.Variable(2.0), np.ones(3, np.float32)

        def look_up(self, i):
            return self.table[i]

        def weigh(self, i):
            return self.look_up(i) * self.value

        value = property(lambda self: self.weight.numpy())

        def total(self, callback):
            return loopgrad.reduce_loop(
                lambda i: self.weight * tf.numpy_function(callback, [i], tf.float32), 3
            )

    class Derived(Model):
        def weigh(self, i):
            return super().weigh(i)

        def by_name(self, i):
            return vars(self)["weight"].numpy()

    class Indexed(Model):
        def __getitem__(self, i):
            return self.weight.numpy()

        def look_up(self, i):
            return self[i]

    model = Derived()
    assert model.total(model.look_up) == 6
    for callback in model.weigh, model.by_name, Indexed().look_up:
        with pytest.raises(loopgrad.LoopgradError, match="numpy_function"):
            callback.__self__.total(callback)


def test_a_sum_keeps_its_order_in_segments_that_run_side_by_side(monkeypatch):
    stacked, add = [], StackedTerms.add
    monkeypatch.setattr(StackedTerms, "add", lambda *args: stacked.append(1) or add(*args))

    def program(lib, xs, points):
        def body(i, total):
            pairs = tf.reduce_sum(tf.exp(-tf.square(points[:, None] * xs[i] - points)))
            return i + 1, total + xs[i] + tf.round(pairs / 1e3) + 0.25 * xs[i] ** 2 * tf.cast(i > 0, xs.dtype)

        return lib.while_loop(lambda i, _: i < 41, body, (0, 1e8))[1]

    with forced(AS_IF_LARGE):
        found = tf.function(lambda *args: program(loopgrad, *args))(CANCELLING[:41], tf.ones([8]))
    assert stacked and found == program(tf, CANCELLING[:41], tf.ones([8])) == 50


@pytest.mark.slow
def test_forward_mode_in_a_graph_through_an_array_that_is_written_and_stacked():
    def rows(x):
        def body(i, h, found):
            return i + 1, tf.sin(h), found.write(i, h)

        return loopgrad.while_loop(lambda i, *_: i < 30, body, (0, x, tf.TensorArray(x.dtype, 30)))[2].stack()

    x = normal(2)
    expected = tangent(lambda x: Plain.scan(lambda h, _: (tf.sin(h), h), x, 30)[1], x)
    assert_close(tf.function(lambda x: tangent(rows, x))(x), expected)


def test_a_generous_cap_on_checkpoints_runs_in_segments():
    def halved(lib, x):
        return lib.while_loop(lambda h: h[0] > 1e-3, lambda h: [tf.sin(h) / 2], [x], checkpoints=10**6)[0]

    x = tf.abs(normal(3)) + 0.5
    with forced(reserved_bytes=0, block_steps=4, block_bytes=0):
        assert "compiled blocks" in loopgrad.explain(lambda x: halved(loopgrad, x), x).loops[0].notes[0]
        agrees(halved, x, mode="function")


@pytest.mark.parametrize("mode", ["eager", "constant", "argument"])
@pytest.mark.parametrize("factor, cotangent", [(1e156, 1e-7), (1e-156, 1e7)])
def test_a_cotangent_keeps_the_gradient_of_a_sum_in_range(factor, cotangent, mode):
    def body(x):
        return tf.sin(tf.sin(x * factor) + 1) * factor

    def gradient(total, x, given):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = total(x)
        return tape.gradient(value, x, tf.constant(cotangent, tf.float64) if mode == "constant" else given)

    arguments = tf.constant([0.5, 1, 2], tf.float64), tf.constant(cotangent, tf.float64)
    expected = gradient(lambda x: tf.reduce_sum(body(x)), *arguments).numpy()
    assert np.isfinite(expected).all() and expected.all()
    function = gradient if mode == "eager" else tf.function(gradient)
    found = function(lambda x: loopgrad.reduce_loop(lambda x: tf.reduce_sum(body(x)), x), *arguments)
    np.testing.assert_allclose(found, expected, rtol=1e-6)
