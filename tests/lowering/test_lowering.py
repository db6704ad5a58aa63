"""The rewrites for XLA on a CPU change no value, and spare the memory that they are there for."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import Plain, agrees, assert_close, gradient, normal, taped

import loopgrad
from loopgrad._base.tf_private import tf_xla
from loopgrad._runtime.kernel import kernels


@pytest.fixture(autouse=True)
def small_cache():
    """Makes a float64 tensor of 100 entries large."""
    with tf.device("CPU"), forced(cached_bytes=400, lane_entries=16):
        yield


def compiled_shapes(program, *args, order=1):
    """The float64 shapes in the program and its derivatives, as XLA is given them."""
    function = tf.function(taped(lambda *args: program(loopgrad, *args), order=order), jit_compile=True)
    return set(re.findall(r"f64\[([\d,]+)\]", function.experimental_get_compiler_ir(*args)("hlo")))


def pair_energy(lib, rows, points):
    def body(rows):
        r2 = tf.reduce_sum((rows[:, None] - points) ** 2, -1) + 1
        return tf.reduce_logsumexp(-tf.math.rsqrt(r2), -1)

    return lib.reduce_loop(body, rows, chunk_size=11, jit_compile=True)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "xla", "tape outside", "in loopgrad"])
def test_pairs_in_tiles(mode):
    agrees(pair_energy, normal(22, 3), normal(5, 3), mode=mode, order=2 if mode == "xla" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
def test_no_tensor_of_all_the_pairs_exists(order):
    shapes = compiled_shapes(pair_energy, normal(22, 3), normal(5, 3), order=order)
    assert "11,5,3" not in shapes and "11,5" not in shapes
    # Tiles of one row, in lanes.
    assert "1,5" in shapes


@pytest.mark.slow
def test_forces_between_all_the_particles():
    def program(lib, x, masses):
        def step(x, _):
            gaps = x[:, None] - x
            pulls = masses / (1 + tf.reduce_sum(gaps * gaps, 2))
            return x - 0.1 * tf.reduce_sum(gaps * pulls[..., None], 1), None

        return lib.scan(step, x, 5, jit_compile=True)[0]

    agrees(program, normal(8, 2), normal(8), mode="function")
    assert "8,8,2" not in compiled_shapes(program, normal(8, 2), normal(8))


@pytest.mark.slow
def test_jacobian_of_tiles_and_panels():
    def jacobian(lib, w, pfor):
        with tf.GradientTape(persistent=not pfor) as tape:
            tape.watch(w)
            y = tf.stack([pair_energy(lib, w[:11, :3], w[11:, :3]), projections(lib, normal(6, 16), w)])
        return tape.jacobian(y, w, experimental_use_pfor=pfor)

    assert_close(jacobian(loopgrad, normal(16, 64), True), jacobian(Plain, normal(16, 64), False))


# Each takes a [6, 6, 3] tensor to another. The sides are equal so that a confusion of axes raises no error.
OPS = [
    lambda t, a: tf.tanh(t) * a,
    lambda t, a: t + a[:, None],
    lambda t, a: tf.where(t > 0, t, t * a[0]),
    lambda t, a: t * tf.reduce_sum(t, 2, keepdims=True),
    lambda t, a: t - tf.reduce_mean(t, 1, keepdims=True),
    lambda t, a: t + tf.reduce_max(t, [1, 2])[:, None, None],
    lambda t, a: tf.reshape(tf.sin(tf.reshape(t, [1, 6, 18])), t.shape),
    lambda t, a: t * tf.tile(a[:, None], [1, 6, 1]) + tf.broadcast_to(a, t.shape),
    lambda t, a: t * tf.cast(tf.reduce_any(t > 1, 1, keepdims=True), t.dtype) + t,
    # These mix the rows.
    lambda t, a: t - tf.reduce_sum(t, 0) / 6,
    lambda t, a: t + tf.reduce_sum(t, 1) / 6,
    lambda t, a: t + tf.reduce_sum(t, [1, 2])[:, None] / 18,
    lambda t, a: t * tf.reshape(tf.reduce_mean(t, [1, 2]), [6, 1]),
    lambda t, a: t + tf.transpose(t, [1, 0, 2]),
    lambda t, a: t + tf.cumsum(tf.reduce_mean(t, 1, keepdims=True)),
    lambda t, a: tf.reshape(tf.reshape(t, [3, 36]) * tf.reshape(a[0], [3, 1]), t.shape),
    lambda t, a: t * tf.tile(a[:3, None], [2, 6, 1]),
]
ENDINGS = [
    lambda t: tf.reduce_sum(t, 0),
    lambda t: tf.reduce_sum(t, [-1, 1]),
    lambda t: tf.reduce_sum(t, [0, 2], keepdims=True),
    lambda t: tf.reduce_mean(t, 0),
    lambda t: tf.reduce_max(t, 0),
    lambda t: tf.reduce_min(t, 1),
    lambda t: tf.reduce_sum(t),
    lambda t: t,
]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(len(OPS)))
def test_random_bodies(seed):
    rng = np.random.default_rng(seed)
    ops, endings = [OPS[seed], *rng.choice(OPS[:9], 2)], rng.choice(ENDINGS, 2)

    def program(lib, xs, a):
        def body(x):
            t = x[:, None] - a
            for op in ops:
                t = op(t, a)
            return [ending(t) for ending in endings]

        return lib.map_loop(body, xs, jit_compile=True)

    agrees(program, normal(2, 6, 3), normal(6, 3), mode="function")


def test_reads_and_writes_keep_their_order_around_tiles():
    def program(lib, rows, points):
        level.assign(1.0)

        def body(rows):
            before = tf.reduce_sum(tf.sin(rows[:, None] * points * level), [1, 2])
            level.assign_add(tf.stop_gradient(tf.reduce_mean(before)) / 100)
            return before * level + tf.reduce_sum(tf.cos(rows[:, None] * points + level), [1, 2])

        return lib.map_loop(body, rows, jit_compile=True)

    level = tf.Variable(1.0, dtype=tf.float64, trainable=False)
    agrees(program, normal(3, 8, 3), normal(5, 3), mode="function")


def projections(lib, rows, w, **flips):
    def body(rows):
        rows = tf.transpose(rows) if flips.get("transpose_a") else rows
        return tf.reduce_sum(tf.sin(tf.matmul(rows, w, **flips)), 1)

    return lib.reduce_loop(body, rows, chunk_size=4, jit_compile=True)


@pytest.mark.quick_cases("40-96-flips1")
@pytest.mark.parametrize("flips", [{}, {"transpose_b": True}, {"transpose_a": True}])
@pytest.mark.parametrize(("width", "classes"), [(40, 96), (40, 97), (96, 40)])
def test_weight_gradients_in_panels(width, classes, flips):
    def program(lib, rows, w):
        return projections(lib, rows, w, **flips)

    args = normal(12, width), normal(classes, width) if "transpose_b" in flips else normal(width, classes)
    agrees(program, *args, mode="function")
    function = tf.function(taped(lambda *args: program(loopgrad, *args)), jit_compile=True)
    products = re.findall(r"f64\[([\d,]+)\]\S* dot\(", function.experimental_get_compiler_ir(*args)("hlo"))
    assert products and not {f"{width},{classes}", f"{classes},{width}"} & set(products)


@pytest.mark.slow
def test_a_weight_that_a_recurrence_uses_twice():
    def program(lib, h, w):
        def step(h, _):
            return tf.tanh(tf.matmul(tf.tanh(h @ w), w, transpose_b=True)) + tf.reduce_mean(w**2), None

        return lib.scan(step, h, 6, jit_compile=True)[0]

    agrees(program, normal(3, 40), normal(40, 64) / 8, mode="function", order=2)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", ["auto", 3])
@pytest.mark.parametrize("steps", [1, 64, 65])
def test_leapfrog_takes_its_steps_in_pairs(steps, checkpoints):
    def program(lib, u, speed, forcing):
        def step(carry, force):
            u, previous = carry
            return (2 * u - previous + speed * tf.sin(tf.roll(u, 1, 0)) / 900 + force, u), u[0]

        return lib.scan(step, (u, u / 2), forcing, reverse=True, checkpoints=checkpoints, jit_compile=True)

    agrees(program, normal(4096), normal(4096), normal(steps), mode="function")


@pytest.mark.slow
def test_a_segment_keeps_only_the_carries_that_the_gradient_reads():
    def program(lib, u, w):
        def step(carry, _):
            u, previous, _ = carry
            return (tf.sin(u * w) - previous, u, u * w), None

        return lib.scan(step, (u, u, u), 30, jit_compile=True)[0]

    agrees(program, normal(7), normal(7), mode="function")
    function = tf.function(taped(lambda *args: program(loopgrad, *args)), jit_compile=True)
    text = function.experimental_get_compiler_ir(normal(7), normal(7))("hlo")
    # Six checkpoints of each carry, and five steps of the first.
    assert [len(re.findall(rf"f64\[{n},7\]\S* dynamic-update-slice", text)) for n in (6, 5)] == [3, 1]


READS = {
    "last axis": ((5, 64), lambda x, i: x[:, i]),
    "ellipsis": ((2, 3, 80), lambda x, i: x[..., i]),
    "middle axis": ((3, 64, 2), lambda x, i: x[:, i]),
    "wide rows": ((2, 64, 9), lambda x, i: x[:, i, :]),
    "gather": ((5, 96), lambda x, i: tf.gather(x, i, axis=-1)),
    "a width that no block divides": ((5, 67), lambda x, i: x[:, i]),
    "reversed": ((5, 64), lambda x, i: x[::-1, i]),
    "some rows": ((5, 64), lambda x, i: x[1:, i]),
    "new axis": ((5, 64), lambda x, i: x[None, :, i]),
    "from the end": ((5, 64), lambda x, i: x[:, -1 - i]),
    "neighbours": ((5, 65), lambda x, i: x[:, i] * x[:, i + 1]),
}


@pytest.mark.quick_cases("reversed")
@pytest.mark.parametrize("read", READS)
def test_a_step_reads_a_column(read):
    shape, take = READS[read]

    def program(lib, x):
        return lib.reduce_loop(lambda i: tf.sin(take(x, i) * tf.cast(i, x.dtype) / 9), 64, jit_compile=True)

    agrees(program, normal(*shape), mode="function", order=2 if read in ("last axis", "middle axis") else 1)


@pytest.mark.slow
def test_columns_of_a_tensor_and_of_a_variable():
    def program(lib, x):
        return lib.map_loop(lambda i: tf.reduce_sum(tf.exp(x[:, i] * weights[:, i])), 128, jit_compile=True)

    weights = tf.Variable(normal(5, 128, seed=1))
    agrees(program, normal(5, 128), mode="function", variables=[weights])


def test_a_column_out_of_range_still_raises():
    x = normal(5, 64)
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        loopgrad.reduce_loop(lambda i: x[:, i], 72, jit_compile=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"strides": 1, "padding": "SAME"},
        {"strides": [2, 3], "padding": "SAME"},
        {"strides": [3, 4], "padding": "VALID"},
        {"strides": 1, "padding": "SAME", "dilations": [2, 3]},
        {"strides": [1, 2], "padding": [[0, 0], [4, 0], [1, 2], [0, 0]]},
        {"strides": [2, 5], "padding": [[0, 0], [5, 7], [3, 0], [0, 0]]},
    ],
)
def test_the_gradients_of_convolutions(options):
    def program(lib, images, kernel):
        return lib.map_loop(lambda x: tf.sin(tf.nn.conv2d(x, kernel, **options)), images, jit_compile=True)

    args = normal(2, 2, 8, 9, 2), normal(3, 2, 2, 3)
    # TensorFlow's own CPU kernel has no gradient for dilations.
    expected = tf.function(
        taped(lambda x, k: tf.sin(tf.nn.conv2d(x, k, **options)), order=2), jit_compile=True
    )
    actual = tf.function(taped(lambda *args: program(loopgrad, *args), order=2))(*args)
    flat = [
        tf.reshape(leaf, [-1])
        for leaf in tf.nest.flatten(expected(tf.reshape(args[0], [4, 8, 9, 2]), args[1]))
    ]
    assert_close([tf.reshape(leaf, [-1]) for leaf in tf.nest.flatten(actual)], flat)
    function = tf.function(taped(lambda *args: program(loopgrad, *args)), jit_compile=True)
    orders = re.findall(r"dim_labels=([\w>-]+)", function.experimental_get_compiler_ir(*args)("hlo"))
    assert set(orders) == {"b01f_01io->b01f"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("taps", "options"),
    [
        ((3, 3), {"padding": "SAME"}),
        ((2, 4), {"padding": "SAME", "dilations": [2, 1]}),
        ((1, 3), {"padding": "VALID"}),
        ((3, 2), {"padding": [[0, 0], [6, 0], [1, 3], [0, 0]], "dilations": [3, 2]}),
    ],
)
def test_a_convolution_of_one_channel_is_a_sum_of_shifted_images(taps, options):
    def convolved(images, kernel):
        return tf.sin(tf.nn.conv2d(images, kernel, 1, **options))

    def looped(images, kernel):
        return loopgrad.map_loop(lambda x: convolved(x, kernel), images[None], jit_compile=True)[0]

    args = normal(2, 4, 5, 1), normal(*taps, 1, 1)
    # TensorFlow's own CPU kernel has no gradient for dilations.
    expected = tf.function(taped(convolved, order=2), jit_compile=True)(*args)
    assert_close(tf.function(taped(looped, order=2))(*args), expected)
    assert " convolution(" not in tf.function(taped(looped), jit_compile=True).experimental_get_compiler_ir(
        *args
    )("hlo")


@pytest.mark.slow
def test_a_point_source_changes_a_computed_grid():
    def program(lib, u, sources):
        def step(u, source):
            return tf.tensor_scatter_nd_add(tf.sin(u), [[1, 2], [3, 0], [1, 2]], source), u[1, 2]

        return lib.scan(step, u, sources, jit_compile=True)

    agrees(program, normal(64, 64), normal(5, 3), mode="function", order=2)


@pytest.mark.slow
@pytest.mark.parametrize("keepdims", [False, True])
def test_short_sums(keepdims):
    def program(lib, xs):
        axes = [0], [1], [0, 1], [-3], [0, 2], [0, 1, 2], [2]
        return lib.map_loop(
            lambda x: [tf.reduce_sum(tf.sin(x), a, keepdims) for a in axes], xs, jit_compile=True
        )

    with forced("short sums"):
        for shape in (2, 2, 5), (1, 3, 3), (4, 1, 1):
            agrees(program, normal(2, *shape), mode="function")


@pytest.mark.quick_cases("body")
@pytest.mark.parametrize("place", ["body", "function", "function of the tensor"])
def test_a_maximum_finds_its_winner_however_xla_rounds(place):
    def program(lib, xs, a):
        def scores(x):
            gaps = x[:, None] - a
            return gaps * tf.reduce_sum(gaps * a, 2, keepdims=True)

        def greatest(t):
            return tf.reduce_max(t, 1)

        bodies = {
            "body": lambda x: greatest(scores(x)),
            "function": tf.function(lambda x: greatest(scores(x))),
            "function of the tensor": lambda x: tf.function(greatest)(scores(x)),
        }
        return lib.map_loop(bodies[place], xs, jit_compile=True)

    agrees(program, normal(2, 6, 3), normal(5, 3), mode="function")


def test_a_tensor_behind_a_barrier_can_be_vectorized():
    def slopes(lib, xs):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            y = lib.map_loop(lambda x: tf.reduce_max(x * x, 1), xs, jit_compile=True)
        return tape.gradient(y, xs)

    batch = normal(3, 2, 4, 5)
    assert_close(
        tf.vectorized_map(lambda xs: slopes(loopgrad, xs), batch),
        tf.stack([slopes(Plain, xs) for xs in batch]),
    )


@pytest.mark.parametrize(
    ("shape", "dtype", "compiled"),
    [
        ([3, 3, 4, 4], tf.float32, True),
        ([3, 3, 4, 4], tf.float64, False),
        ([3, 3, 2, 4], tf.float32, False),
        ([1, 1, 4, 8192], tf.float32, False),
    ],
)
def test_which_convolutions_are_compiled(shape, dtype, compiled):
    def total(images, kernel):
        return loopgrad.reduce_loop(lambda x: tf.nn.conv2d(x, kernel, 1, "SAME"), images)

    (loop,) = loopgrad.explain(
        total, tf.TensorSpec([5, 1, 6, 6, 4], dtype), tf.TensorSpec(shape, dtype)
    ).loops
    assert loop.compiled == compiled


@pytest.mark.quick_cases("256-2-1-False")
@pytest.mark.parametrize(
    ("side", "channels", "other_ops", "compiled"),
    [
        (16, 2, 0, True),
        (256, 1, 0, True),
        (256, 2, 0, False),
        (256, 2, 1, False),
        (64, 32, 0, False),
        (64, 32, 8, True),
    ],
)
def test_a_large_image_is_compiled_only_if_other_ops_repay_it(side, channels, other_ops, compiled):
    def final(image, kernel):
        def step(image, _):
            image = tf.nn.conv2d(image, kernel, 1, "SAME")
            for _ in range(other_ops):
                image = tf.sin(image)
            return image, None

        return loopgrad.scan(step, image, 100)[0]

    (loop,) = loopgrad.explain(
        final, tf.TensorSpec([1, side, side, channels]), tf.TensorSpec([3, 3, channels, channels])
    ).loops
    assert loop.compiled == compiled


@pytest.mark.quick_cases("all")
@pytest.mark.parametrize("checkpoints", ["auto", "all", 3])
def test_a_compiled_loop_whose_gradient_is_a_graph(checkpoints):
    image, kernel = tf.random.normal([2, 64, 64, 32], seed=0), tf.random.normal([3, 3, 32, 32], seed=1) / 20

    def slope(kernel, **options):
        def step(image, _):
            return image + 0.1 * tf.tanh(tf.nn.conv2d(image, kernel, 1, "SAME")), None

        with tf.GradientTape() as tape:
            tape.watch(kernel)
            final = loopgrad.scan(step, image, 9, checkpoints=checkpoints, **options)[0]
        return tape.gradient(final, kernel, image)

    function = tf.function(slope).get_concrete_function(kernel)
    assert [
        op.node_def.attr["_XlaMustCompile"].b for op in function.graph.get_operations() if "Call" in op.type
    ] == [True, False]
    expected = slope(kernel, jit_compile=False)
    assert tf.norm(function(kernel) - expected) < 1e-5 * tf.norm(expected)


@pytest.mark.slow
def test_code_grows_in_step_with_the_number_of_variables():
    def lines(count):
        factors = [tf.Variable(normal(3, seed=i)) for i in range(count)]

        def program(lib, x):
            return lib.map_loop(lambda h: functools.reduce(lambda h, v: tf.sin(h * v), factors, h), x)

        with forced(repeated_ops=0, longest_chain=8):
            agrees(program, normal(2, 3), mode="function", variables=factors)
        kernel = list(kernels._entries.values())[-1]
        return len(tf_xla.compiler_ir(kernel.function, "optimized_hlo").splitlines())

    assert lines(24) < 2.3 * lines(12)


def test_the_ops_that_a_pass_writes_take_no_name_of_the_body():
    """A capture is named after its source, within the scope of the op that first takes it."""

    def program(lib, rows, views):
        centres = rows[:4]
        return lib.map_loop(lambda view: tf.sin(tf.matmul(centres, view, transpose_b=True)), views)

    agrees(program, normal(6, 3), normal(2, 3, 3), mode="xla")


def test_lanes_are_split_again_into_tiles():
    def program(lib, sets, points):
        def energy(rows):
            gaps = tf.broadcast_to(rows[:, None], [9, 9, 3]) - points
            return tf.reduce_sum(tf.exp(-tf.reduce_sum(gaps * gaps, -1)))

        return lib.map_loop(energy, sets, jit_compile=True)

    agrees(program, normal(2, 9, 3), normal(9, 3), mode="function")


def test_a_nested_loop_is_written_once(monkeypatch):
    def nested(depth, x):
        body = functools.partial(nested, depth - 1) if depth > 1 else tf.cos
        return loopgrad.scan(lambda h, _: (body(h), None), x, 3)[0]

    written, original = [], tf.while_loop
    monkeypatch.setattr(tf, "while_loop", lambda *a, **k: written.append(1) or original(*a, **k))
    counts = []
    for depth in 1, 3:
        tf.function(
            lambda x, depth=depth: gradient(functools.partial(nested, depth), x)
        ).get_concrete_function(normal(depth, 7))
        counts.append(len(written) - sum(counts))
    assert counts[1] == 3 * counts[0] > 0


@pytest.mark.slow
def test_lanes_for_an_unknown_number_of_points():
    def program(lib, x):
        x = tf.ensure_shape(x, [None, 3])
        return lib.reduce_loop(
            lambda rows: tf.sin(tf.reduce_sum((rows[:, None] - x) ** 2, -1)), x, chunk_size=2
        )

    with forced(AS_IF_LARGE):
        agrees(program, normal(5, 3), mode="unknown shapes", order=2)
