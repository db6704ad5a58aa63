"""`convert` computes huge tensors in slices. The reference is the same function in a `tf.function`."""

import contextlib

import dense
import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import assert_close, normal, tangent, taped

import loopgrad
from loopgrad._base.tf_private import tf_graphs
from loopgrad._transforms import split

pytestmark = pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning")
X, Y = normal(6, 2), normal(6, 2, seed=1)


def splitting():
    return forced("splitting", sliced_bytes=200)


@contextlib.contextmanager
def seeded():
    tf.random.set_seed(3)
    try:
        yield
    finally:
        tf.random.set_seed(None)


def results(wrap, name, mode):
    """Give what some calls of a program and its derivatives return, the outermost function and its specs."""
    fn, shapes = dense.PROGRAMS[name]
    length = None if "unknown" in mode else dense.N
    specs = [tf.TensorSpec([n or length for n in shape], tf.float64) for shape in shapes]
    is_inside = mode.endswith(("inside", "compiled"))
    function = wrap(taped(fn) if is_inside else fn)
    if not is_inside and mode != "absent":
        function = taped(function, order=1 + (mode == "second"))
    if mode != "eager":
        options = {"autograph": False, "jit_compile": mode.endswith("compiled") or None}
        function = tf.function(function, input_signature=specs, **options)
    with seeded():
        lengths = (dense.N, dense.N) if length else (dense.N, 7, 1)
        return [function(*dense.arguments(name, each)) for each in lengths], function, specs


CASES = [(name, mode) for name in dense.PROGRAMS for mode in ("inside", "outside")]
CASES += [
    (name, "unknown inside") for name in dense.PROGRAMS if "loss" not in name and "residual" not in name
]
CASES += [
    (name, "unknown outside") for name in ("energy", "logsumexps", "dropped_attention", "gathered_loss")
]
CASES += [(name, "second") for name in ("energy", "chamfer", "nested_functions", "clipped_gradient")]
CASES += [(name, "eager") for name in ("means", "dropped_attention", "sparse_loss")]
CASES += [(name, "absent") for name in ("diagonals", "neighbours", "keras_attention")]
CASES += [(name, "compiled") for name in ("energy", "diagonals", "einsum_attention", "loss_by_coordinates")]
CASES += [("energy", "unknown compiled")]


@pytest.mark.quick_cases(
    *(
        f"{name}-inside"
        for name in ("tied_maximum", "with_its_transpose", "einsum_attention", "gathered_loss")
    ),
    *(f"{name}-outside" for name in ("energy", "nested_functions", "dropped_attention")),
    "means-unknown inside",
    "energy-compiled",
)
@pytest.mark.parametrize("name, mode", CASES)
def test_a_split_program_gives_the_plain_results(name, mode):
    expected, *_ = results(tf.function, name, mode)
    with splitting():
        found, function, specs = results(loopgrad.convert, name, mode)
        report = loopgrad.explain(function, *specs)
    assert_close(found, expected)
    assert any(each.slices for each in report.splits)


def agrees(fn, *args, around=lambda function: function, tolerance=1e-9):
    """Compare `around(convert(fn))` with the same for `tf.function`, and see that something was split."""
    expected = around(tf.function(fn))(*args)
    with splitting():
        converted = loopgrad.convert(fn)
        assert_close(around(converted)(*args), expected, tolerance)
        assert any(each.slices for each in loopgrad.explain(converted, *args).splits)


def largest_tensor(function):
    """Count the entries of the largest tensor that the outputs or the effects of a concrete function need."""

    def within(graph):
        pending = [*graph.control_outputs, *(tensor.op for tensor in graph.outputs)]
        seen = dict.fromkeys(pending)
        for op in pending:
            yield from (tensor.shape.num_elements() or 0 for tensor in op.outputs)
            needed = [
                other for other in (*(t.op for t in op.inputs), *op.control_inputs) if other not in seen
            ]
            seen |= dict.fromkeys(needed)
            pending += needed

    return max(within(function.graph))


def splits_of(fn, *shapes, **options):
    specs = [tf.TensorSpec(shape) for shape in shapes]
    return loopgrad.explain(loopgrad.convert(fn, **options), *specs).splits


def gradient_of(fn):
    def run(*args):
        with tf.GradientTape() as tape:
            tape.watch(args)
            value = fn(*args)
        return value, tape.gradient(value, args)

    return run


def test_with_default_options_no_tensor_of_all_the_pairs_is_left():
    spec = tf.TensorSpec([4000, 3])
    function = loopgrad.convert(gradient_of(dense.energy)).get_concrete_function(spec, spec)
    assert largest_tensor(function) == 4000 * 3


@pytest.mark.parametrize("inside", [False, True])
def test_the_gradient_of_a_scalar_computes_nothing_twice(inside):
    with splitting():
        converted = loopgrad.convert(gradient_of(dense.energy) if inside else dense.energy)
        function = tf.function(converted if inside else gradient_of(converted))
        graph = function.get_concrete_function(X, Y).graph
        (split,) = loopgrad.explain(function, X, Y).splits
    assert len(split.slices) == 1
    # Only a cotangent that is zero or extreme takes the branch that computes it all again.
    backward = [op for op in graph.get_operations() if op.type.endswith("Call")][1:]
    types = {op.type for call in backward for op in tf_graphs.called_function(call).graph.get_operations()}
    assert len(backward) == (not inside) and not types & {"PartitionedCall", "StatefulPartitionedCall", "Exp"}


def test_a_program_that_holds_little_is_left_op_for_op():
    def types(wrap):
        graph = wrap(gradient_of(dense.energy)).get_concrete_function(normal(300, 3), normal(300, 3)).graph
        return [op.type for op in graph.get_operations()]

    assert types(loopgrad.convert) == types(tf.function)


def test_explain_gives_the_line_and_the_bytes_of_a_split():
    (split,) = splits_of(gradient_of(dense.means), [4000, 3], [4000, 3])
    assert split.source.startswith(dense.__file__) and split.shape == [4000, 4000, 3] and split.compiled
    assert split.whole_bytes >= 4000 * 4000 * 12 > 50 * split.predicted_bytes


def factorised(x):
    kernel = tf.exp(tf.matmul(x, x, transpose_b=True))
    return tf.reduce_sum(tf.linalg.qr(kernel)[1])


def test_explain_names_the_op_that_needs_a_tensor_whole():
    line = f"{__file__}:{factorised.__code__.co_firstlineno + 2}"
    report = loopgrad.explain(loopgrad.convert(factorised), tf.TensorSpec([4000, 3]))
    assert not any(each.slices for each in report.splits)
    assert f"The Qr op at {line} needs it whole." in str(report)


def test_a_tensor_that_stays_whole_is_not_silent_under_strict_or_a_limit():
    with pytest.raises(loopgrad.LoopgradError, match="cannot be computed in slices"):
        splits_of(factorised, [4000, 3], strict=True)
    warned = pytest.warns(loopgrad.LoopgradWarning, match="cannot be computed in slices")
    with warned, pytest.raises(loopgrad.LoopgradError, match="least limit"):
        splits_of(factorised, [4000, 3], memory_limit="10MB")


def test_a_limit_makes_the_slices_smaller():
    def loss(features, kernel):
        return tf.reduce_sum(tf.square(tf.nn.softmax(features @ kernel)))

    free, limited = (splits_of(loss, [8192, 8], [8, 8192], memory_limit=x)[0] for x in (None, "1.5MB"))
    assert limited.predicted_bytes < 1e6 < free.predicted_bytes


def test_the_memory_of_attention_grows_as_its_inputs_do():
    """Its mask is shared by the heads, and must not exist whole either."""
    for length in 3072, 9216:
        spec = tf.TensorSpec([1, length, 4, 64])
        function = loopgrad.convert(gradient_of(dense.keras_attention)).get_concrete_function(
            spec, spec, spec
        )
        assert largest_tensor(function) == length * 4 * 64


@pytest.mark.parametrize("inside", [False, True])
def test_a_bias_that_is_gathered_from_a_scaled_table_is_split(inside):
    def loss(x, table):
        positions = tf.range(x.shape[0])
        bias = tf.gather(1.0 * table, tf.abs(positions[:, None] - positions) % 8)
        return tf.reduce_sum(tf.sin(tf.matmul(x, x, transpose_b=True) + bias))

    function = loopgrad.convert(gradient_of(loss)) if inside else gradient_of(loopgrad.convert(loss))
    splits = loopgrad.explain(function, tf.TensorSpec([4000, 3]), tf.TensorSpec([8])).splits
    assert splits and all(each.predicted_bytes < 16e6 for each in splits)
    agrees(loss, X, normal(8), around=taped)


def shifted(features, kernel):
    labels = tf.zeros([1, 2047], tf.int32)
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, (features @ kernel)[:, :-1]))


def test_a_loss_whose_rows_cannot_be_cut_is_cut_along_its_classes():
    (split,) = splits_of(gradient_of(shifted), [1, 2048, 8], [8, 8192])
    assert split.whole_bytes > 16 * split.predicted_bytes


@pytest.mark.parametrize("loss", ["sparse", "dense"])
def test_a_cross_entropy_in_slices_of_the_classes_has_the_gradient_of_the_op(loss):
    def both_ways(x, y):
        logits = 30 * tf.matmul(x, y, transpose_b=True)
        if loss == "sparse":
            return dense.contrastive(30 * x, y)
        # These labels do not add up to 1.
        labels = tf.eye(48, dtype=tf.float64) / 2
        return sum(tf.nn.softmax_cross_entropy_with_logits(labels, t) for t in (logits, tf.transpose(logits)))

    args = normal(48, 2), normal(48, 2, seed=1)
    with forced("splitting", sliced_bytes=2000, split_gain=1):
        converted = loopgrad.convert(taped(both_ways))
        assert_close(converted(*args), taped(both_ways)(*args))
        splits = loopgrad.explain(converted, *args).splits
    assert all(each.slices for each in splits) and len(splits[0].slices) >= 3


def test_a_logsumexp_of_huge_values_keeps_its_gradient():
    def fn(x, y):
        return tf.reduce_logsumexp(-0.7 * dense.distances(1e4 * x, 1e4 * y))

    agrees(fn, tf.cast(X, tf.float32), tf.cast(Y, tf.float32), around=gradient_of, tolerance=1e-5)


def test_forward_mode_and_a_jacobian_from_outside():
    def fn(x):
        return tf.reduce_sum(tf.exp(-dense.distances(x, Y)), 1)

    def jacobian(function):
        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = function(x)
            return tape.jacobian(y, x)

        return run

    agrees(fn, X, around=lambda function: lambda x: tangent(function, x, Y))
    agrees(fn, X, around=jacobian)


def test_any_cotangent_of_a_scalar_gives_the_plain_gradient():
    """For a cotangent of 1 the gradient overflows."""

    def fn(x, huge):
        return tf.reduce_sum(tf.sin(dense.distances(x, Y) * 1e4) * huge)

    def gradients(function):
        huge = tf.constant(1e305, tf.float64)
        scaled = (gradient_of(lambda x, c=c: function(x, huge) * np.float64(c)) for c in (0, 1e-300, 1e-9))
        return [each(X)[1] for each in scaled]

    with splitting():
        np.testing.assert_allclose(gradients(loopgrad.convert(fn)), gradients(tf.function(fn)), rtol=1e-9)


def test_an_unused_result_leaves_its_input_without_a_gradient():
    def fn(x, y):
        d = dense.distances(x, Y)
        return tf.reduce_sum(tf.sin(d), 1), tf.reduce_sum(tf.sqrt(0 * d) * y[:, :1], 1)

    agrees(fn, X, 2 * Y, around=lambda function: gradient_of(lambda x, y: function(x, y)[0]))


def test_a_small_tensor_that_the_function_closes_over_gets_its_gradient():
    def of_closure(function):
        return lambda x: gradient_of(lambda *_: function(x))(x, Y)

    agrees(lambda x: dense.energy(x, Y), X, around=of_closure)
    agrees(lambda x: dense.means(x, Y), X, around=of_closure)


def test_an_embedding_keeps_its_sparse_gradient():
    table = tf.Variable(normal(9, 2))

    def loss():
        return dense.energy(tf.gather(table, [0, 1, 1, 3, 4, 5]), Y)

    def gradient(function):
        with tf.GradientTape() as tape:
            value = function()
        found = tape.gradient(value, table)
        return found.indices, found.values

    agrees(loss, around=lambda function: lambda: gradient(function))


def test_a_training_step_has_its_effects_once_and_in_order(capfd):
    def trained(wrap):
        points, seen = tf.Variable(X), tf.Variable(0.0, dtype=tf.float64)

        @wrap
        def step():
            with tf.GradientTape() as tape:
                d = dense.distances(points, Y)
                seen.assign_add(tf.reduce_mean(d))
                tf.print("step")
                loss = tf.reduce_sum(tf.sin(d * tf.stop_gradient(seen)))
            points.assign_sub(0.1 * tape.gradient(loss, points))
            return loss + dense.energy(points, Y)

        return [step(), step(), points.numpy(), seen.numpy()]

    expected = trained(tf.function)
    with splitting():
        assert_close(trained(loopgrad.convert), expected)
    assert capfd.readouterr().err.count("step\n") == 4


def test_lengths_that_were_taken_to_be_equal_may_broadcast():
    def fn(x, y):
        return tf.reduce_sum(tf.sin(dense.distances(x, x) * dense.distances(y, x)), 0)

    specs = [tf.TensorSpec([None, 2], tf.float64)] * 2
    with splitting():
        function = tf.function(loopgrad.convert(taped(fn), jit_compile=False), input_signature=specs)
        for lengths in (1, 5), (5, 1), (0, 0), (4, 4):
            args = [normal(n, 2, seed=i) for i, n in enumerate(lengths)]
            assert_close(function(*args), taped(fn)(*args))


@pytest.mark.parametrize(
    "dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64], ids=lambda dtype: dtype.name
)
def test_a_draw_in_slices_has_the_plain_bits(dtype):
    """Rows of five start in the middle of Philox's blocks."""

    def fn(x):
        return tf.reduce_max(tf.random.uniform([3, 7, 5], dtype=dtype) * x, [0, 2])

    def calls(wrap):
        function = wrap(fn)
        with seeded():
            return [function(tf.ones([], dtype)).numpy() for _ in range(3)], function

    expected, _ = calls(tf.function)
    with splitting():
        found, function = calls(loopgrad.convert)
        assert loopgrad.explain(function, tf.ones([], dtype)).splits[0].slices
    np.testing.assert_array_equal(found, expected)


def test_a_sum_in_half_precision_is_rounded_once():
    def fn(x):
        return tf.reduce_sum(x[:, None] * x)

    with forced("splitting", slice_bytes=1024):
        assert float(loopgrad.convert(fn)(tf.fill([300], np.float16(0.5)))) == np.float16(300 * 300 / 4)


@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_an_index_out_of_range_still_raises(jit_compile):
    def fn(x, rows):
        return tf.gather_nd(dense.distances(x, Y), rows)

    with splitting():
        converted = loopgrad.convert(fn, jit_compile=jit_compile)
        assert_close(converted(X, tf.constant([[5, 2]])), fn(X, [[5, 2]]))
        with pytest.raises(tf.errors.InvalidArgumentError):
            converted(X, tf.constant([[6, 2]]))


def test_the_step_of_a_loop_and_a_function_that_cannot_be_inlined_are_split():
    @tf.function
    def force(x):
        if x[0, 0] > 0:
            x = 2 * x
        return tf.exp(-dense.distances(x, Y)) @ Y

    def fn(x):
        for _ in tf.range(3):
            x += 0.1 * tf.sin(dense.distances(x, x)) @ x
        return force(x)

    with forced("splitting", "converting", sliced_bytes=200):
        converted = loopgrad.convert(fn)
        assert_close(taped(converted)(X), taped(tf.function(fn))(X))
        assert sum(bool(each.slices) for each in loopgrad.explain(converted, X).splits) == 2


def test_a_saved_model_has_the_value_and_the_gradient(tmp_path):
    def fn(x):
        return dense.energy(x, Y), tf.reduce_sum(tf.sin(dense.distances(x, Y)), 1)

    module = tf.Module()
    with splitting():
        module.fn = tf.function(loopgrad.convert(fn), input_signature=[tf.TensorSpec([6, 2], tf.float64)])
        tf.saved_model.save(module, str(tmp_path))
    assert_close(taped(tf.saved_model.load(str(tmp_path)).fn)(X), taped(fn)(X))


def assert_same_seeded_gradient(fn):
    def gradient(function):
        with seeded():
            return taped(function)(X)

    expected = gradient(tf.function(fn))
    with splitting():
        assert_close(gradient(loopgrad.convert(fn)), expected)


def test_a_custom_gradient_that_closes_over_a_draw_gets_its_numbers():
    @tf.custom_gradient
    def masked(x):
        mask = tf.random.uniform([6, 6], dtype=x.dtype)
        return (dense.distances(x, Y) * mask) @ Y, lambda cotangent: mask @ cotangent

    assert_same_seeded_gradient(masked)


def test_a_draw_that_a_conditional_takes_is_the_same_in_its_gradient():
    def fn(x):
        mask = tf.random.uniform([6, 6], dtype=x.dtype)
        return dense.energy(x, Y), tf.cond(x[0, 0] < 9, lambda: mask @ x, lambda: x)

    assert_same_seeded_gradient(fn)


@pytest.mark.quick_cases("bfloat16")
@pytest.mark.parametrize("dtype", [tf.bfloat16, tf.float64, tf.complex64], ids=lambda dtype: dtype.name)
def test_a_scalar_may_have_another_dtype_than_its_inputs(dtype):
    def fn(x):
        return tf.reduce_sum(tf.tanh(tf.cast(tf.abs(tf.matmul(x, x + 1, transpose_b=True)), tf.float32)))

    def widened(function):
        return lambda x: tf.nest.map_structure(lambda t: tf.cast(t, tf.complex128), gradient_of(function)(x))

    agrees(
        fn, tf.cast(normal(12, 2), dtype), around=widened, tolerance=0.05 if dtype == tf.bfloat16 else 1e-4
    )


def test_an_inlined_function_keeps_its_closures_and_its_zeros():
    @tf.custom_gradient
    def doubled(x):
        slope = tf.exp(x)
        return 2 * x, lambda cotangent: cotangent * slope

    @tf.function
    def inner(x, y):
        return tf.reduce_sum(tf.tanh(dense.distances(doubled(x), x)), 1), 2 * y

    agrees(lambda x, y: inner(x, y)[0], X, 2 * Y, around=taped)


MEASURED = {
    "slice": (lambda d, _: tf.slice(d, [0, 1, 0], [-1, -1, 1]), (5, 4)),
    "squeeze": (lambda d, _: tf.reduce_sum(tf.sin(tf.squeeze(d[..., :1])), 0), (1, 4)),
    "empty reshape": (lambda d, y: tf.reshape(d, [-1, tf.shape(y)[0], 2]), (3, 0)),
}


@pytest.mark.parametrize("name", MEASURED)
def test_the_shape_of_a_tensor_that_never_exists_is_right_for_any_lengths(name):
    change, lengths = MEASURED[name]

    def fn(x, y):
        changed = change(tf.tanh(x[:, None] * y), y)
        return tf.shape(changed), tf.reduce_sum(tf.square(changed)), dense.energy(x, y)

    args, specs = [normal(n, 2, seed=n) for n in lengths], [tf.TensorSpec([None, 2], tf.float64)] * 2
    with splitting():
        function = tf.function(loopgrad.convert(fn, jit_compile=False), input_signature=specs)
        assert_close(function(*args), fn(*args))


@pytest.mark.parametrize("factor, cotangent", [(1e156, 1e-7), (1e-156, 1e7)])
def test_a_cotangent_keeps_a_scalars_gradient_in_range(factor, cotangent):
    def fn(x):
        return tf.reduce_sum(tf.sin(tf.sin(tf.matmul(x, x, transpose_b=True) * factor) + 1)) * factor

    def gradient(function):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.sign(X) / 16)
            value = function(x)
        return tape.gradient(value, x, tf.constant(cotangent, tf.float64))

    expected = gradient(tf.function(fn)).numpy()
    assert np.isfinite(expected).all() and expected.any()
    with splitting():
        np.testing.assert_allclose(gradient(loopgrad.convert(fn)), expected, rtol=1e-6)


def test_counts_of_more_entries_than_an_int32_holds_never_wrap():
    def counts(x):
        pairs = x[:, None] * x
        mean = tf.reduce_mean(tf.sin(pairs))
        wide = tf.cast(tf.size(pairs), tf.float64), tf.cast(tf.reduce_prod(tf.shape(pairs)), tf.float64)
        return mean, wide, tf.size(pairs) - 1

    function = loopgrad.convert(counts).get_concrete_function(tf.TensorSpec([None]))

    def pruned(x, i):
        return tf.function(lambda x: function(x)[i], input_signature=[tf.TensorSpec([None])])(x)

    assert [each.numpy() for each in pruned(tf.ones([50_000]), 1)] == [2.5e9, 2.5e9]
    assert pruned(tf.ones([50]), 2) == 2499
    with pytest.raises(tf.errors.InvalidArgumentError):
        pruned(tf.ones([50_000]), 2)


@pytest.mark.parametrize("constants", [{"most_compiled_ops": 0}, {"work_for_much": 0, "huge_bytes": 0}])
def test_the_paths_of_long_slices_and_of_gigabytes(constants):
    function, specs = taped(dense.energy), [tf.TensorSpec(X.shape, X.dtype)] * 2
    with forced("splitting", "compiling", sliced_bytes=200, **constants):
        converted = loopgrad.convert(function)
        assert_close(converted(X, Y), function(X, Y))
        (found,) = (each for each in loopgrad.explain(converted, *specs).splits if each.slices)
    assert found.compiled == ("most_compiled_ops" not in constants)


def test_a_custom_gradient_on_a_maximum_gets_its_whole_cotangent():
    clipped = tf.custom_gradient(lambda x: (x * 1, lambda dy: tf.clip_by_value(dy, -0.1, 0.1)))

    def fn(x, y):
        pairs = tf.sin(tf.matmul(x, y, transpose_b=True))
        most = clipped(tf.reduce_max(pairs))
        return tf.reduce_sum(tf.exp(pairs - most), 1), 9 * most

    agrees(fn, X, Y, around=taped)


def test_a_simulation_is_not_taken_for_one_huge_tensor():
    def simulation(speed):
        u, squared = tf.sin(speed), speed**2
        for _ in range(30):
            u += squared * (tf.roll(u, 1, 0) + tf.roll(u, 1, 1) - 2 * u)
        return u

    assert not splits_of(simulation, [1024, 1024])


@pytest.mark.parametrize("cotangent", [1, 0.5, 2])
def test_the_second_derivative_of_a_scalar_for_any_cotangent(cotangent):
    def penalty(function):
        with tf.GradientTape() as outer:
            outer.watch(X)
            with tf.GradientTape() as inner:
                inner.watch(X)
                value = function(X, Y)
            norm = tf.reduce_sum(inner.gradient(value, X, tf.constant(cotangent, tf.float64)) ** 2)
        return outer.gradient(norm, X)

    def fn(x, y):
        return tf.reduce_sum(tf.sin(tf.matmul(x, y, transpose_b=True)))

    with splitting():
        assert_close(penalty(loopgrad.convert(fn)), penalty(fn))


def test_a_length_that_depends_on_the_data_compiles():
    def fn(x, y):
        return tf.reduce_sum(tf.sin(tf.boolean_mask(tf.matmul(x, y, transpose_b=True), x[:, 0] > -0.3)), 0)

    with splitting():
        assert_close(tf.function(loopgrad.convert(fn), jit_compile=True)(X, Y), fn(X, Y))


@pytest.mark.slow
def test_many_terms_of_one_size_are_split_if_none_leads_to_the_next():
    def terms(x):
        return sum(tf.reduce_sum(tf.tanh(tf.exp(tf.sin(tf.cos(tf.sin(x * k)) + k)) * k)) for k in range(2, 9))

    with forced():
        report = loopgrad.explain(loopgrad.convert(terms), tf.TensorSpec([4096, 4096]))
    assert sum(bool(each.slices) for each in report.splits) == 7


@pytest.mark.slow
def test_a_draw_in_an_object_that_converts_to_a_tensor_is_returned_whole():
    class Box:
        def __tf_tensor__(self, *_, **__):
            return self.tensor

    def fn(x):
        box = Box()
        box.tensor = tf.random.uniform([9, 9], dtype=x.dtype)
        return tf.reduce_sum(tf.sin(x[:, None] * x) * box.tensor), box

    with forced("splitting"):
        assert loopgrad.convert(fn)(normal(9))[1].numpy().shape == (9, 9)


@pytest.mark.slow
def test_a_trace_for_unknown_lengths_is_vectorized():
    def energy(x):
        return tf.reduce_sum(tf.exp(-tf.reduce_sum((x[:, None] - x) ** 2, -1)), 1)

    xs, concrete = (
        normal(2, 13, 3),
        loopgrad.convert(energy).get_concrete_function(tf.TensorSpec([None, 3], "float64")),
    )
    assert_close(tf.function(lambda: tf.vectorized_map(concrete, xs))(), tf.map_fn(energy, xs))


def loops_in(function, *args):
    graph = function.get_concrete_function(*args).graph.as_graph_def()
    return [node for each in graph.library.function for node in each.node_def if node.op.endswith("While")]


def test_two_small_slices_run_at_once_unless_a_limit_is_tight():
    def at_once(**options):
        converted = loopgrad.convert(
            lambda x: tf.reduce_sum(tf.exp(x[:, None] - x)), jit_compile=False, **options
        )
        return {node.attr["parallel_iterations"].i for node in loops_in(converted, tf.TensorSpec([4096]))}

    with forced(cores=2):
        assert (at_once(), at_once(memory_limit="2MB")) == ({2}, {1})


@pytest.mark.slow
@pytest.mark.parametrize("length", [7, None])
def test_an_inner_loop_goes_on_from_the_sum_of_the_outer_one(length, monkeypatch):
    def head(x, w):
        logits = tf.reshape(tf.reshape(x, [-1, 2]) @ w, [2, -1, 40])
        return tf.reduce_sum(tf.sin(logits))

    found, going_on = [], split._going_on
    monkeypatch.setattr(split, "_going_on", lambda *args: found.append(going_on(*args)) or found[-1])
    specs, args = (tf.TensorSpec([2, length, 2], tf.float64), normal(2, 40)), (normal(2, 7, 2), normal(2, 40))
    with forced("splitting", sliced_bytes=700):
        converted = loopgrad.convert(taped(head)).get_concrete_function(*specs)
    assert any(found)
    assert_close(converted(*args), taped(head)(*args))
