"""`convert` recomputes deep graphs. The reference is the same function in a `tf.function`."""

import collections
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import MODES, assert_close, normal, tangent, taped
from tensorflow.python.eager import context

import loopgrad
from loopgrad._base.tf_private import tf_xla

pytestmark = pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning")
X, W = normal(4, 4), normal(4, 4, seed=1) / 2


@pytest.fixture(autouse=True)
def at_any_size():
    with forced("recomputing"):
        yield
    tf.random.set_seed(None)


def deep(x, w, layer=tf.tanh, depth=9):
    for _ in range(depth):
        x = layer(tf.sin(x @ w))
    return x


def rolled(x):
    return tf.roll(x, 1, 0)


def plans(function, *args):
    return loopgrad.explain(function, *args).recomputations


def agrees(fn, *args, around=taped, tolerance=1e-12, **options):
    """Compare `around(convert(fn))` with the same for `tf.function`, and give the plan."""
    results = []
    for function in loopgrad.convert(fn, **options), tf.function(fn):
        tf.random.set_seed(1)
        called = around(function)
        results.append([called(*args), called(*args)])
    assert_close(*results, tolerance)
    (plan,) = (each for each in plans(around(loopgrad.convert(fn, **options)), *args) if each.extra_passes)
    return plan


def as_it_is(function):
    return function


def runs(function, *args):
    """Count the ops of each type that run, after the graph optimizer has had its way."""
    context.enable_run_metadata()
    function(*args)
    graphs = context.export_run_metadata().function_graphs
    context.disable_run_metadata()
    return collections.Counter(
        node.op.removeprefix("_Mkl") for node in graphs[-1].post_optimization_graph.node
    )


@pytest.mark.quick_cases("eager", "unknown shapes", "xla")
@pytest.mark.parametrize("mode", MODES)
def test_the_gradient_is_the_plain_one_in_every_mode(mode):
    expected = MODES[mode](tf.function(deep), [X, W], [], 1)
    assert_close(MODES[mode](loopgrad.convert(deep), [X, W], [], 1), expected, 1e-12)


@pytest.mark.parametrize("where", ["inside", "outside", "eager"])
def test_values_are_equal_bit_for_bit_and_the_copies_really_run(where):
    def made(wrap):
        function = wrap(taped(deep)) if where == "inside" else taped(wrap(deep))
        return tf.function(function) if where == "outside" else function

    (value, (dx, _)), (expected, (plain_dx, _)) = (
        made(wrap)(X, W) for wrap in (loopgrad.convert, tf.function)
    )
    assert np.array_equal(tf.nest.flatten((value, dx)), tf.nest.flatten((expected, plain_dx)))
    if where != "eager":
        assert 27 < runs(made(loopgrad.convert), X, W)["MatMul"] <= 36


@pytest.mark.slow
def test_a_backward_function_takes_only_the_checkpoints():
    def taken(wrap):
        graph = tf.function(taped(wrap(lambda x, w: deep(x, w, depth=36)))).get_concrete_function(X, W).graph
        call = next(op for op in graph.get_operations() if op.type == "PartitionedCall")
        return sum(tensor.shape == X.shape for tensor in call.outputs)

    assert 4 * taken(loopgrad.convert) < taken(tf.function)


@pytest.mark.quick_cases("inside")
@pytest.mark.parametrize(
    "where", ["inside", "outside", "persistent", "later", "compiled", "forward", "jacobian"]
)
def test_higher_derivatives(where):
    fn = (
        taped(lambda x, w: deep(x, w, tf.nn.silu))
        if where == "inside"
        else lambda x, w: deep(x, w, tf.nn.silu)
    )

    def jacobian(function):
        def run(x, w):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x, w)
            return tape.jacobian(y, x)

        return run

    around = {
        "inside": taped,
        "outside": lambda f: taped(f, order=2),
        "persistent": lambda f: taped(f, persistent=True),
        "later": lambda f: taped(tf.function(taped(f))),
        "compiled": lambda f: tf.function(taped(f, order=2), jit_compile=True),
        "forward": lambda f: lambda x, w: tangent(lambda x: taped(f)(x, w)[1][0], x),
        "jacobian": jacobian,
    }[where]
    assert_close(around(loopgrad.convert(fn))(X, W), around(tf.function(fn))(X, W), 1e-10)


@tf.custom_gradient
def clipped(x):
    return tf.tanh(x), lambda dy: tf.clip_by_value(dy, -0.3, 0.3)


@pytest.mark.slow
def test_a_custom_gradient_gets_its_whole_cotangent_in_every_order():
    plan = agrees(lambda x, w: deep(x, w, clipped), X, W, around=lambda f: taped(tf.function(taped(f))))
    assert "custom gradient" in plan.notes[0]


@pytest.mark.parametrize("inside", [True, False])
def test_draws_writes_and_prints_run_once(inside, capfd):
    count, scale = tf.Variable(0), tf.Variable(1.0, dtype=tf.float64)

    def layer(x):
        count.assign_add(1)
        tf.print("ran")
        scale.assign(scale * 1.01)
        return tf.nn.dropout(x * scale, 0.25) + tf.random.normal([4, 4], dtype=tf.float64) * x

    def fn(x, w):
        scale.assign(1.0)
        return deep(x, w, layer)

    agrees(taped(fn) if inside else fn, X, W, around=as_it_is if inside else taped)
    assert count == 4 * 9 == capfd.readouterr().err.count("ran")


@pytest.mark.slow
def test_a_dropout_mask_costs_a_byte_an_entry():
    def kept(layer):
        function = loopgrad.convert(lambda x, w: deep(x, w, layer, depth=30))
        graph = tf.function(taped(function)).get_concrete_function(X, W).graph
        call = next(op for op in graph.get_operations() if op.type.endswith("PartitionedCall"))
        return collections.Counter(tensor.dtype for tensor in call.outputs if tensor.shape == X.shape)

    def scaled_mask(x):
        return x * (tf.cast(tf.random.uniform(x.shape, dtype=x.dtype) > 0.1, x.dtype) / 0.9)

    for counts in kept(lambda x: tf.nn.dropout(x, 0.1)), kept(scaled_mask):
        assert counts[tf.bool] == 30 and counts[tf.float64] < 25


@pytest.mark.slow
def test_a_maximum_and_its_operand_are_made_again_together():
    def layer(x):
        return x - tf.reduce_max(x * 1.1, 1, keepdims=True) + tf.reduce_logsumexp(x * 0.3, 0)

    agrees(lambda x, w: deep(x, w, layer), X, W, around=lambda f: tf.function(taped(f), jit_compile=True))


def test_an_embedding_keeps_its_sparse_gradient_and_an_unused_variable_none():
    table, unused = tf.Variable(normal(9, 4)), tf.Variable(1.0)

    def step(w):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(deep(tf.gather(table, [1, 5, 5]), w))
        return tape.gradient(loss, [table, unused])

    (sparse, absent), (expected, _) = loopgrad.convert(step)(W), step(W)
    assert_close([sparse.values, sparse.indices], [expected.values, expected.indices])
    assert plans(loopgrad.convert(step), W)[0].stretches
    assert isinstance(sparse, tf.IndexedSlices) and absent is None


def test_keep_marks_what_is_never_made_again():
    function = loopgrad.convert(taped(lambda x, w: deep(x, w, lambda x: loopgrad.keep(rolled(x)), 20)))
    counts = runs(function, X, W)
    assert counts["Roll"] <= 2 * 20 and counts["MatMul"] > 3 * 20
    assert "loopgrad.keep" in plans(function, X, W)[0].notes[0]


def test_the_gradients_that_nothing_asks_for_do_not_run():
    frozen, bias = tf.Variable(W), tf.Variable(W[0])
    function = loopgrad.convert(lambda x: deep(x + bias, frozen))
    counts = runs(tf.function(lambda x: taped(lambda: function(x), [bias])()), X)
    assert 2 * 9 < counts["MatMul"] < 3 * 9


def test_small_functions_that_are_called_often_are_recomputed_with_their_caller():
    weight = tf.Variable(W)
    step = tf.function(lambda x: tf.tanh(tf.sin(x @ weight)))

    def fn(x):
        for _ in range(12):
            x = step(x)
        return x

    agrees(fn, X, around=lambda f: taped(f, [weight]))


@pytest.mark.slow
def test_a_compiled_function_within_is_recomputed_by_itself():
    inner = tf.function(deep, jit_compile=True)
    agrees(lambda x, w: tf.cos(inner(x, w)), X, W)


@pytest.mark.slow
def test_two_gradients_of_one_forward_pass_and_a_gradient_in_each_step():
    def twice(x, w):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(w)
            y = deep(x, w)
            losses = tf.reduce_sum(y), tf.reduce_sum(y * y)
        first = tape.gradient(losses[0], w)
        return tf.sin(first), tape.gradient(losses[1], w)

    def forces(x, w):
        for _ in range(9):
            x -= 0.1 * taped(lambda x: tf.sin(x @ w))(x)[1][0]
        return x

    agrees(twice, X, W, around=as_it_is)
    plan = agrees(taped(forces), X, W, around=as_it_is)
    assert plan.predicted_bytes < 0.6 * plan.plain_bytes


@pytest.mark.quick_cases("float32")
@pytest.mark.parametrize("policy", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_a_convolutional_network_updates_its_statistics_once(policy):
    def trained(wrap):
        keras.utils.set_random_seed(0)
        layers = [keras.Input([8, 8, 4])]
        for _ in range(5):
            layers += [keras.layers.ZeroPadding2D(dtype=policy), keras.layers.Conv2D(4, 3, dtype=policy)]
            layers += [keras.layers.BatchNormalization(dtype=policy), keras.layers.ReLU(dtype=policy)]
            layers += [keras.layers.Dropout(0.1, dtype=policy)]
        model, x = keras.Sequential(layers), normal(3, 8, 8, 4, dtype=np.float32)
        function = wrap(lambda x: tf.cast(model(x, training=True), tf.float32))
        step = tf.function(taped(function, model.trainable_variables))
        return step(x), [each.numpy() for each in model.non_trainable_weights], plans(step, x)

    (*found, recomputed), (*expected, _) = trained(loopgrad.convert), trained(tf.function)
    assert recomputed[0].stretches
    np.testing.assert_equal(found[1], expected[1])
    new, old = (np.concatenate([np.ravel(x) for x in tf.nest.flatten(each[0])]) for each in (found, expected))
    assert np.linalg.norm(new - old) < (1e-5 if policy == "float32" else 0.05) * np.linalg.norm(old)


def test_a_program_that_holds_little_is_left_op_for_op():
    def types(wrap):
        return [op.type for op in wrap(taped(deep)).get_concrete_function(X, W).graph.get_operations()]

    with forced():
        assert types(loopgrad.convert) == types(tf.function)


def least_limit(fn, *args, **options):
    with pytest.raises(loopgrad.LoopgradError, match="least limit") as raised:
        taped(loopgrad.convert(fn, memory_limit=1, **options))(*args)
    return int(re.search(r"do is (\d+)", str(raised.value))[1])


def test_a_limit_is_met_down_to_the_least_one_and_changes_no_variable_otherwise():
    calls = tf.Variable(0)

    def fn(x, w):
        calls.assign_add(1)
        return deep(x, w, depth=16)

    least = least_limit(fn, X, W)
    assert calls == 0
    found = [agrees(fn, X, W, memory_limit=limit) for limit in (2 * least, least)]
    assert found[1].predicted_bytes <= least and found[0].extra_passes < 1 < found[1].extra_passes
    with pytest.raises(loopgrad.LoopgradError, match=str(least)):
        taped(loopgrad.convert(fn, memory_limit=least - 1))(X, W)


@pytest.mark.slow
@pytest.mark.parametrize("inside", [True, False])
def test_offloading_takes_the_place_of_recomputing_twice(inside, tmp_path):
    def fn(x, w):
        return deep(x, w, depth=30)

    function, around = (taped(fn), as_it_is) if inside else (fn, taped)
    plan = agrees(function, X, W, around=around, memory_limit=1400, offload=tmp_path)
    assert plan.offloaded_bytes > plan.plain_bytes / 2
    with pytest.raises((loopgrad.LoopgradError, loopgrad.LoopgradWarning), match="offload"):
        taped(tf.function(around(loopgrad.convert(function, memory_limit=1400, offload=tmp_path))))(X, W)


@pytest.mark.slow
def test_one_limit_covers_a_loop_a_split_and_stretches():
    def fn(x, w):
        x = tf.foldl(lambda h, _: tf.sin(h @ w), tf.zeros([200]), deep(x, w, rolled, depth=40))
        return tf.reduce_sum(tf.sin(tf.matmul(x, x, transpose_b=True)))

    specs = tf.TensorSpec([4096, 64]), tf.TensorSpec([64, 64])
    with forced():
        report = loopgrad.explain(loopgrad.convert(taped(fn), memory_limit="40MB", jit_compile=False), *specs)
    assert report.splits[0].slices and report.recomputations[0].stretches
    assert report.loops[0].predicted_bytes + report.recomputations[0].predicted_bytes <= 40e6


def test_a_limit_says_that_it_cannot_bound_unknown_shapes():
    specs = tf.TensorSpec([None, 4], tf.float64), tf.TensorSpec([4, 4], tf.float64)

    def fn(x, w):
        return deep(x, w, rolled)

    with pytest.warns(loopgrad.LoopgradWarning, match="unknown while tracing"):
        loopgrad.convert(taped(fn), memory_limit="1GB").get_concrete_function(*specs)


def test_explain_lists_the_stretches_with_their_lines():
    with forced():
        report = loopgrad.explain(loopgrad.convert(wave), tf.TensorSpec([512, 512]))
    (plan,) = report.recomputations
    assert plan.predicted_bytes < plan.plain_bytes / 2 and plan.extra_passes <= 1 and not report.splits
    assert all(__file__ in each.source and each.dropped_bytes >= each.kept_bytes for each in plan.stretches)
    assert "recomputes" in str(report)


def wave(speed, steps=64):
    previous, u, rows = speed, tf.sin(speed), []
    for _ in range(steps):
        previous, u = u, 2 * u - previous + speed * (tf.roll(u, 1, 0) + tf.roll(u, 1, 1) - 2 * u)
        rows.append(u[0])
    return tf.stack(rows)


def test_a_row_does_not_keep_its_tensor():
    function = loopgrad.convert(taped(lambda speed: wave(speed, 9)))
    assert runs(function, X)["GatherV2"] >= 7
    assert_close(function(X / 9), taped(lambda speed: wave(speed, 9))(X / 9))


@pytest.mark.slow
def test_a_saved_function_keeps_its_gradient(tmp_path):
    module = tf.Module()
    module.step = loopgrad.convert(taped(deep))
    module.step(X, W)
    tf.saved_model.save(module, str(tmp_path))
    assert_close(taped(tf.saved_model.load(str(tmp_path)).step)(X, W), taped(taped(deep))(X, W))


@pytest.mark.slow
def test_xla_compiles_a_jacobian_and_a_range_of_unknown_length():
    def jacobian(function, x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(function(x, w), 0)
        return tape.jacobian(y, x)

    def with_positions(x):
        return x + tf.sin(tf.range(tf.cast(tf.shape(x)[0], x.dtype))[:, None] * x)

    def results(wrap):
        specs = tf.TensorSpec([None, 4], X.dtype), tf.TensorSpec(W.shape, W.dtype)
        gradient = taped(wrap(lambda x, w: deep(x, w, with_positions)))
        compiled = tf.function(gradient, input_signature=specs, jit_compile=True)
        return compiled(X, W), tf.function(jacobian, jit_compile=True)(wrap(deep), X, W)

    assert_close(results(loopgrad.convert), results(tf.function))


@pytest.mark.quick_cases("GPU")
@pytest.mark.parametrize("device", ["CPU", "GPU"])
def test_xla_can_still_compute_a_shape_from_an_argument(device):
    def fn(x, w):
        mask = tf.cast(tf.abs((2 * x + 1) ** 2 - 1) > 0.5, x.dtype)
        longest = tf.reduce_max(tf.reduce_sum(mask, 1))
        y, count = deep(x * mask, w) * mask, tf.cast(longest, tf.int32)
        return y * tf.reduce_sum(tf.tile(y[0, :1], [count]))

    with forced("recomputing", device=device):
        agrees(fn, X, W, around=lambda f: tf.function(taped(f), jit_compile=True))


@pytest.mark.slow
def test_xla_can_still_compute_a_shape_in_a_loop_from_a_float():
    def fn(x, w):
        count = tf.reduce_max(tf.round(x) + 2)

        def step(i, y):
            return i + 1, tf.sin(y) * tf.reduce_mean(tf.range(count))

        return tf.while_loop(lambda i, _: i < 2, step, (0, deep(x, w)), maximum_iterations=2)[1]

    agrees(fn, X, W, around=lambda f: tf.function(taped(f), jit_compile=True))


@pytest.mark.slow
def test_a_custom_gradient_in_a_compiled_gradient_can_be_differentiated_from_outside():
    """The float64 `tanh` has a custom gradient, which closes over a tensor that now passes a barrier."""

    def fn(x):
        rows = []
        for _ in range(7):
            x = tf.tanh(tf.sin(x @ x))
            rows.append(x[0] * tf.reduce_mean(x))
        return tf.stack(rows)

    def gradient(function):
        def of_squares(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(function(x) ** 2)
            return tape.gradient(loss, x)

        return of_squares

    def second(wrap):
        return gradient(tf.function(gradient(wrap(fn)), jit_compile=True))(W)

    assert_close(second(loopgrad.convert), second(tf.function))


@pytest.mark.slow
@pytest.mark.parametrize(("device", "axes"), [("CPU", None), ("GPU", [])])
def test_a_barrier_gives_no_cotangent_to_a_tensor_that_has_none(device, axes):
    """Zeros would become NaN at the square root of zero."""

    def fn(x, w):
        norm = tf.sqrt(tf.reduce_sum((0 * x) ** 2, axes))
        return deep(x, w) * (1 + tf.stop_gradient(norm))

    def second(wrap):
        return tf.function(taped(wrap(fn), order=2), jit_compile=True)(X, W)

    with forced("recomputing", device=device):
        assert_close(second(loopgrad.convert), second(tf.function))


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
def test_a_plan_for_a_gpu_has_no_loop_for_the_host_to_wait_at(order):
    def jacobian(function, x, w):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(function(x, w), 0)
        return tape.jacobian(y, x)

    with forced("recomputing", device="GPU"):
        gradient = tf.function(taped(loopgrad.convert(deep), order=order), jit_compile=True)
        text = gradient.experimental_get_compiler_ir(X, W)
        assert "opt-barrier" in text("hlo") and " while(" not in text("optimized_hlo")
        assert_close(gradient(X, W), taped(deep, order=order)(X, W))
        compiled = tf.function(jacobian, jit_compile=True)
        assert_close(compiled(loopgrad.convert(deep), X, W), compiled(deep, X, W))


@pytest.mark.slow
def test_a_later_gradient_of_the_function_keeps_the_least_limit_too():
    def fn(x, w):
        return deep(x, w, depth=30)

    converted = loopgrad.convert(fn, memory_limit=least_limit(fn, X, W))
    expected = taped(tf.function(fn))(X, W)
    # One that passed the limit would warn.
    for later in taped(converted), tf.function(taped(converted)), taped(converted, persistent=True):
        assert_close(later(X, W), expected)


def test_a_simulation_on_a_large_grid_is_recomputed_and_not_split_step_by_step():
    with forced():
        report = loopgrad.explain(loopgrad.convert(lambda x: wave(x, 16)), tf.TensorSpec([2048, 2048]))
    (plan,) = report.recomputations
    assert plan.predicted_bytes < 0.6 * plan.plain_bytes and not any(each.slices for each in report.splits)


@pytest.mark.slow
@pytest.mark.parametrize("around", [as_it_is, taped])
def test_a_branch_that_takes_a_gradient_is_recomputed(around):
    def either(x, w):
        return tf.cond(x[0, 0] > -9, lambda: taped(deep)(x, w), lambda: taped(tf.multiply)(x, w))

    assert_close(around(loopgrad.convert(either))(X, W), around(tf.function(either))(X, W))
    assert any(plan.extra_passes for plan in plans(loopgrad.convert(either), X, W))


def in_a_branch(x):
    return tf.cond(x[0, 0] > 0, lambda: deep(x, x, depth=20), lambda: x)[0]


def test_a_limit_counts_what_a_conditional_keeps():
    assert least_limit(in_a_branch, X) > 2 * 20 * X.numpy().nbytes


def test_saving_nothing_of_a_large_gradient_names_what_holds_it():
    def traced(side, **options):
        function = tf.function(taped(loopgrad.convert(in_a_branch, **options)))
        return function.get_concrete_function(tf.TensorSpec([side, side]))

    line = f"{__file__}:{in_a_branch.__code__.co_firstlineno + 1}"
    with forced():
        traced(512)
        with pytest.raises(loopgrad.LoopgradError, match="saves next to nothing"):
            traced(512, strict=True)
        with pytest.warns(
            loopgrad.LoopgradWarning, match=f"MB in .* from {line} are kept, because their StatelessIf"
        ):
            traced(1024)


@pytest.mark.slow
def test_a_slice_of_each_step_passes_a_barrier_long_before_it_is_stacked():
    """XLA for a GPU would fuse the slices into the stack, and so hold every step until the last."""

    def fn(x):
        rows = []
        for _ in range(40):
            x = tf.sin(x + rolled(x))
            rows.append(2 * x[4])
        return tf.stack(rows)

    with forced("recomputing", device="GPU"):
        gradient = tf.function(taped(loopgrad.convert(fn)), jit_compile=True)
        text = gradient.experimental_get_compiler_ir(normal(64, 7))(stage="hlo")
    barriers = re.findall(r"= (.*) opt-barrier\(", text)
    assert any(each.count("f64[7]") > 1 for each in barriers)


def best_row(x):
    """Its index is a small integer, as a shape is, and yet comes of the whole forward pass."""
    for _ in range(36):
        x = tf.sin(x + rolled(x))
    return x[tf.argmax(x[:, 0])]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["CPU", "GPU"])
@pytest.mark.parametrize(
    "fn", [lambda x: wave(x, 40), lambda x: deep(x, x[:, ::-1] / 99, depth=24)[0], best_row]
)
def test_xla_allocates_no_more_than_the_least_limit(fn, device):
    def compiled(limit):
        converted = loopgrad.convert(fn, memory_limit=limit)
        gradient = tf.function(lambda x: tf.gradients(converted(x) ** 2, x), jit_compile=True)
        with forced("recomputing", device=device):
            return gradient.get_concrete_function(tf.TensorSpec([128, 128], tf.float64))

    with pytest.raises(loopgrad.LoopgradError) as raised:
        compiled(1000)
    least = int(re.search(r"do is (\d+)", str(raised.value))[1])
    assert tf_xla.scratch_bytes(compiled(least)) <= 1.15 * least


@pytest.mark.slow
def test_a_second_derivative_finds_the_tensor_that_only_it_needs():
    @tf.custom_gradient
    def layer(x):
        spare = tf.cos(tf.sin(x))

        def gradient(dy):
            late = 2 * spare

            @tf.custom_gradient
            def inner(dy):
                return 3 * dy, lambda ddy: ddy * late

            return inner(dy)

        return 3 * x + spare / 9, gradient

    def fn(x, w):
        return deep(x, w, layer, depth=4)

    assert_close(*(taped(wrap(fn), order=2)(X, W) for wrap in (loopgrad.convert, tf.function)))


def test_a_limit_counts_what_waits_for_a_gradient_in_a_branch():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.reduce_sum(deep(x, x, depth=20))
        return tf.cond(tf.math.is_finite(y), lambda: x - tape.gradient(y, x), lambda: x)

    assert_close(loopgrad.convert(step)(X / 4), tf.function(step)(X / 4))
    with pytest.raises(loopgrad.LoopgradError, match="least limit"):
        loopgrad.convert(step, memory_limit=20 * X.numpy().nbytes)(X)


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [True, False])
def test_the_least_limit_does_for_a_function_within(compiled):
    inner = tf.function(lambda x: deep(x, x, depth=20), jit_compile=compiled)

    def fn(x):
        return inner(x) if compiled else tf.cond(x[0, 0] > -9, lambda: inner(x), lambda: x)

    agrees(fn, X / 4, memory_limit=least_limit(fn, X))


@pytest.mark.slow
def test_a_function_in_a_branch_saves_and_so_gives_no_warning():
    inner = tf.function(lambda x: wave(x, 30))
    function = loopgrad.convert(lambda x: tf.cond(x[0, 0] > 0, lambda: inner(x), lambda: x[:30]), strict=True)
    with forced():
        (plan,) = plans(taped(function), tf.TensorSpec([1024, 1024]))
    assert plan.predicted_bytes < plan.plain_bytes / 2


def descend(x):
    return x - taped(lambda x: deep(x, x, depth=20))(x)[1][0] / 9


def repeated(step):
    return lambda x: tf.while_loop(lambda i, _: i < 3, lambda i, x: (i + 1, step(x)), (0, x))[1]


def trained(x):
    return repeated(lambda _: TRAINED.assign(descend(TRAINED + 0)))(TRAINED.assign(x) + 0)


TRAINED = tf.Variable(X)
WITH_A_GRADIENT_WITHIN = {
    "branch": lambda x: tf.cond(x[0, 0] > -9, lambda: descend(x), lambda: x),
    "compiled": lambda x: tf.function(descend, jit_compile=True)(x),
    "training loop": trained,
    "loop": repeated(descend),
    "branch in a loop": repeated(lambda x: tf.cond(x[0, 0] > -9, lambda: descend(x), lambda: x)),
}


@pytest.mark.quick_cases("branch")
@pytest.mark.parametrize("name", WITH_A_GRADIENT_WITHIN)
def test_a_limit_holds_for_a_gradient_that_is_taken_further_in(name):
    fn = WITH_A_GRADIENT_WITHIN[name]
    with pytest.raises(loopgrad.LoopgradError, match="least limit") as raised:
        loopgrad.convert(fn, memory_limit=100)(X / 4)
    least = int(re.search(r"do is (\d+)", str(raised.value))[1])
    converted = loopgrad.convert(fn, memory_limit=least)
    assert_close(converted(X / 4), tf.function(fn)(X / 4), 1e-12)
    (plan,) = plans(converted, X)
    assert plan.extra_passes and plan.predicted_bytes <= least < plan.plain_bytes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["loop", "branch in a loop"])
def test_a_loop_whose_step_recomputes_a_gradient_is_differentiated(name):
    fn = WITH_A_GRADIENT_WITHIN[name]
    for jit_compile in True, False:
        with forced("recomputing", "converting"):
            converted = taped(loopgrad.convert(fn, jit_compile=jit_compile))(X / 4)
        assert_close(converted, taped(tf.function(fn))(X / 4), 1e-11)


def test_a_cube_is_optimized():
    def fn(x):
        for _ in range(9):
            x = rolled(tf.tanh(x**3) + x)
        return x

    counts = runs(loopgrad.convert(taped(fn)), X)
    assert counts["Tanh"] > 9 and not counts["Pow"]


@pytest.mark.slow
def test_gradients_that_may_run_side_by_side_share_a_limit():
    branch, limit = WITH_A_GRADIENT_WITHIN["branch"], 40 * X.numpy().nbytes
    converted = loopgrad.convert(lambda x: [branch(x), branch(2 * x), trained(x)], memory_limit=limit)
    held = [plan.predicted_bytes for plan in plans(converted, X)]
    assert len(held) == 3 and sum(held) <= limit
    loops = [op for op in converted.get_concrete_function(X).graph.get_operations() if op.type == "While"]
    assert [op.get_attr("parallel_iterations") for op in loops] == [1]
