"""scan, and what it shares with while_loop: carries, schedules and their costs."""

import collections
import math
import re

import numpy as np
import pytest
import tensorflow as tf
from harness import MAIN_MODES, MODES, Plain, agrees, assert_close, normal, reachable_ops, taped

import loopgrad
from loopgrad._base.tf_private import tf_graphs


def plain_steps(n, s):
    """Griewank and Walther's p(n, s)."""
    r = next(r for r in range(n + 1) if math.comb(s + r, s) >= n)
    return r * n - math.comb(s + r, s + 1)


def backward_runs(loop):
    """How often the body runs for the gradient of `loop(step, start)`."""
    runs = []

    def one(_):
        runs.append(None)
        return np.float64(1)

    def step(h):
        counted = tf.numpy_function(one, [tf.stop_gradient(h)], tf.float64, stateful=False)
        return tf.sin(h * tf.reshape(counted, []))

    start = normal()
    with tf.GradientTape() as tape:
        tape.watch(start)
        last = loop(step, start)
    forward = len(runs)
    tape.gradient(last, start)
    return forward, len(runs) - forward


@pytest.mark.slow
def test_a_carry_that_broadcasts_and_one_that_gains_an_axis():
    def program(lib, x, w):
        def body(carry, row):
            return (carry[0] * w + row, tf.sin(carry[1]) + row), None

        return lib.scan(body, (tf.zeros([3, 1], tf.float64), w), x, checkpoints=2)[0]

    for mode in ("eager", "function"):
        agrees(program, normal(5, 3), normal(), mode=mode)


@pytest.mark.quick_cases("all")
@pytest.mark.parametrize("checkpoints", ["auto", "all", 2])
def test_carries_that_grow_and_shrink(checkpoints):
    def program(lib, x):
        def body(carry, item):
            seen, rest = carry
            return (tf.concat([tf.sin(seen), [item]], 0), rest[1:] * item), tf.reduce_sum(seen) * rest[0]

        return lib.scan(body, (x[:0], x), x, checkpoints=checkpoints)

    agrees(program, normal(9), mode="function")


def test_a_lost_shape_is_restored_and_checked():
    def run(change):
        def body(h, x):
            return tf.numpy_function(change, [h], tf.float64, stateful=False), h * x

        return loopgrad.scan(body, normal(2), normal(3))

    function = tf.function(lambda: run(np.sin)).get_concrete_function()
    assert [shape.as_list() for shape in function.output_shapes] == [[2], [3, 2]]
    assert_close(function()[0], np.sin(np.sin(np.sin(normal(2)))))
    with pytest.raises((tf.errors.InvalidArgumentError, loopgrad.LoopgradError), match="hape"):
        run(lambda h: np.tile(h, 2))


def decay(lib, x, w, **options):
    def body(h, item):
        return h + 0.05 * tf.sin(h * w + item), h * item

    return lib.scan(body, w**2, x, **options)


@pytest.mark.slow
@pytest.mark.parametrize("checkpoints", [1, 2, 2000, "auto", "all"])
def test_every_schedule_gives_one_gradient_at_every_length(checkpoints, by_length):
    signature = [tf.TensorSpec([None], tf.float64), tf.TensorSpec([2], tf.float64)]
    program = taped(lambda x, w: decay(loopgrad, x, w, checkpoints=checkpoints))
    run = tf.function(program, input_signature=signature)
    for length in (0, 1, 2, 3, 67 if checkpoints == 1 else 1009):
        assert_close(run(normal(length), normal(2)), by_length[length])


@pytest.fixture(scope="module")
def by_length():
    @tf.function(input_signature=[tf.TensorSpec([None], tf.float64), tf.TensorSpec([2], tf.float64)])
    def stored(x, w):
        h, ys = w**2, tf.zeros([0, 2], tf.float64)
        for item in x:
            tf.autograph.experimental.set_loop_options(shape_invariants=[(ys, tf.TensorShape([None, 2]))])
            h, ys = h + 0.05 * tf.sin(h * w + item), tf.concat([ys, [h * item]], 0)
        return h, ys

    results = {n: taped(stored)(normal(n), normal(2)) for n in (1, 2, 3, 67, 1009)}
    results[0] = taped(lambda x, w: (w**2, x[:, None] * w))(normal(0), normal(2))
    return results


@pytest.mark.quick_cases("0-1-xla")
@pytest.mark.parametrize(
    ("length", "checkpoints", "mode"),
    [
        (0, "auto", "eager"),
        (0, 1, "xla"),
        (1, 1, "xla"),
        (2, 1, "function"),
        (1009, "auto", "xla"),
        (1009, 2000, "function"),
    ],
)
def test_static_lengths(length, checkpoints, mode, by_length):
    def program(x, w):
        return decay(loopgrad, x, w, checkpoints=checkpoints)

    values, (dx, dw) = MODES[mode](program, (normal(length), normal(2)), (), 1)
    # With no steps, nothing connects the slices to the results.
    assert_close([values, [dx if length else normal(0), dw]], by_length[length])


@pytest.mark.quick_cases("0")
@pytest.mark.parametrize("seed", range(4))
def test_random_lengths_caps_and_carries(seed):
    rng = np.random.default_rng(seed)
    length, count = int(rng.integers(3, 30)), int(rng.integers(2, 5))
    checkpoints = int(rng.integers(1, 7)) if seed else "auto"
    shapes = [tuple(map(int, rng.integers(1, 4, rng.integers(3)))) for _ in range(count)]
    # Each leaf hears from one other, so gradients reach some of them only after several steps.
    sources, reverse = rng.integers(count, size=count), bool(rng.integers(2))

    def program(lib, x, w, *init):
        def body(carry, item):
            i, leaves = carry
            heard = [tf.reduce_mean(leaves[source]) for source in sources]
            leaves = [tf.sin(leaf * tf.tanh(w) + other + item) for leaf, other in zip(leaves, heard)]
            return (i + 1, leaves), {"y": leaves[0] * tf.cast(i, tf.float64), "i": i}

        (_, leaves), ys = lib.scan(
            body, (tf.constant(0), list(init)), x, reverse=reverse, checkpoints=checkpoints
        )
        return leaves[-1], ys

    init = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    agrees(program, normal(length, seed=seed), normal(seed=seed), *init, mode=MAIN_MODES[seed % 3])


def test_a_decoder_that_attends_to_an_encoder():
    encoder, cell = tf.Variable(normal(3, 4)), tf.Variable(normal(8, 4))

    def program(lib, source, targets):
        memory = tf.tanh(source @ encoder)

        def body(state, target):
            context = tf.nn.softmax(state["h"] @ tf.transpose(memory)) @ memory
            h = tf.tanh(tf.concat([state["h"], context], 1) @ cell + target)
            return {"position": state["position"] + 1, "h": h}, h / tf.cast(state["position"], h.dtype)

        return lib.scan(body, {"h": memory[-2:], "position": tf.constant(1)}, targets)

    agrees(program, normal(5, 3), normal(11, 2, 4), variables=[encoder, cell], mode="eager")


@pytest.mark.slow
def test_segments_that_keep_their_matrix_products():
    def program(lib, x, w):
        def body(h, item):
            h = tf.tanh(tf.tanh(h @ w / 16 + item) @ w / 16)
            return h, h[0, :2]

        return lib.scan(body, w[:64], x, reverse=True)

    agrees(program, normal(23, 256), normal(256, 256), mode="function")


@pytest.mark.quick_cases("<lambda>-3_0")
@pytest.mark.parametrize(
    ("activation", "runs"),
    [
        (lambda z, b: tf.sigmoid(tf.nn.bias_add(z, b)), 2),
        (lambda z, b: tf.sigmoid(z + b) * z, 3),
        (lambda z, b: tf.sigmoid(z * b), 3),
    ],
)
def test_a_product_is_kept_with_its_activation_if_the_gradient_needs_only_that(activation, runs):
    def program(lib, h, w, b):
        return lib.scan(lambda h, _: (activation(h @ w / 16, b), None), h, 9, jit_compile=True)[0]

    args = normal(64, 256), normal(256, 256), normal(256)
    agrees(program, *args, mode="function")
    compiled = tf.function(taped(lambda *args: program(loopgrad, *args)), jit_compile=True)
    text = compiled.experimental_get_compiler_ir(*args)("hlo")
    # One in the forward pass, one in a segment's second run, and perhaps one in the step's gradient.
    assert len(re.findall(r"f64\[64,256\]\S* logistic\(", text)) == runs


@pytest.mark.slow
def test_a_product_with_a_short_inner_axis_is_made_again():
    def program(lib, x, w):
        return lib.scan(lambda h, item: (tf.tanh(item @ w[:8] + h @ w / 16), None), w[:64], x)[0]

    args = normal(48, 64, 8), normal(256, 256)
    agrees(program, *args, mode="function")
    # A segment holds carries and as many products. With both products it would be 4 steps long.
    (loop,) = loopgrad.explain(lambda *args: program(loopgrad, *args), *args).loops
    assert "10 segments of 5, products kept" in loop.notes[0]


@pytest.mark.slow
def test_shape_ops_and_a_nested_function_under_xla_with_an_unknown_batch():
    @tf.function
    def mix(h, w):
        return tf.tanh(tf.transpose(tf.transpose(w) @ tf.transpose(h)))

    def program(lib, x, w):
        def body(h, item):
            h = mix(tf.concat([h, tf.tile(item, [1, 2])], 1), w)
            return h, tf.reshape(h, [tf.shape(h)[0], -1])

        return lib.scan(body, tf.zeros([tf.shape(x)[1], 3], tf.float64), x)

    signature = [tf.TensorSpec([6, None, 2], tf.float64), tf.TensorSpec([7, 3], tf.float64)]
    run = tf.function(taped(lambda *a: program(loopgrad, *a)), input_signature=signature, jit_compile=True)
    for batch in (1, 4):
        args = normal(6, batch, 2), normal(7, 3)
        assert_close(run(*args), taped(lambda *a: program(Plain, *a))(*args))


def test_complex_boolean_and_absent_leaves():
    State = collections.namedtuple("State", "z flag nothing count")

    def program(lib, x, w):
        def body(state, item):
            z = tf.where(state.flag, state.z * w, tf.math.conj(state.z)) + tf.complex(item, item**2)
            return State(z, ~state.flag, None, state.count + 2), (z, None, state.flag)

        state, ys = lib.scan(
            body, State(w, tf.constant(True), None, tf.constant(0, tf.int64)), x, checkpoints=2
        )
        assert isinstance(state, State)
        return state, ys

    agrees(program, normal(7), tf.constant(0.6 + 0.5j), mode="xla")


def test_a_string_carry():
    w = tf.Variable(2.0)
    with tf.GradientTape() as tape:
        (text, h), _ = loopgrad.scan(
            lambda c, word: ((c[0] + word, c[1] * w * tf.cast(tf.strings.length(c[0]), tf.float32)), None),
            ("a", 1.0),
            tf.constant(list("bcdefg")),
            checkpoints=2,
        )
    assert (text.numpy(), float(tape.gradient(h, w))) == (b"abcdefg", 720 * 6 * 2**5)


@pytest.mark.slow
def test_carries_that_are_swapped_kept_replaced_or_aliased():
    def program(lib, x, a, b, kept, replaced):
        def body(carry, item):
            a, b, kept, _, _, twin = carry
            new = tf.sin(a * kept + twin)
            return (b, new, kept, item, x[0], new), (kept, item)

        return lib.scan(body, (a, b, kept, replaced, replaced, a), x, checkpoints=3)

    agrees(program, normal(8), *(normal(seed=seed) for seed in range(4)), mode="function")


def test_unused_carries_and_outputs_with_infinite_slopes():
    def program(lib, x, w, only_in_unused):
        def body(carry, item):
            h = tf.sin(carry[0] * w + item)
            return (h, tf.math.log(carry[1] * 0 + h * 0)), tf.math.log(h * 0 + only_in_unused * 0)

        return lib.scan(body, (w, only_in_unused), x)[0][0]

    agrees(program, normal(6), normal(), normal(seed=1), mode="function")


@pytest.mark.slow
def test_reverse_over_a_count():
    def program(lib, x):
        return lib.scan(lambda h, i: (tf.sin(h) + x[i], (h, i)), x[0], tf.shape(x)[0], reverse=True)

    agrees(program, normal(7, 2), mode="unknown shapes")


def test_a_scan_without_a_carry():
    agrees(lambda lib, x: lib.scan(lambda _, item: (None, tf.sin(item)), None, x), normal(6))


def test_the_gradient_of_a_long_scan_does_not_drift():
    w = tf.constant(1.0)
    with tf.GradientTape() as tape:
        tape.watch(w)
        last, _ = loopgrad.scan(lambda h, _: (h + 0.1 * w, None), 0.0, 1_000_000)
    assert_close(tape.gradient(last, w), 1e5, 1e-5)


@pytest.mark.quick_cases("10-3")
@pytest.mark.parametrize(("steps", "cap"), [(10, 1), (10, 3), (100, 10)])
def test_a_known_length_takes_the_fewest_body_runs(steps, cap):
    def loop(step, start):
        return loopgrad.scan(lambda h, _: (step(h), None), start, steps, checkpoints=cap)[0]

    forward, backward = backward_runs(loop)
    assert forward == steps
    # Fewer runs than this would need more stored carries than the cap allows.
    assert plain_steps(steps, cap) - steps < backward <= plain_steps(steps + 1, cap)


def test_a_length_in_a_tensor_takes_the_fewest_body_runs():
    def loop(step, start):
        @tf.function
        def run(start, steps):
            return loopgrad.scan(lambda h, _: (step(h), None), start, steps, checkpoints=5)[0]

        return run(start, tf.constant(100))

    assert 100 < backward_runs(loop)[1] <= plain_steps(101, 5)


@pytest.mark.quick_cases("300-7-1172")
@pytest.mark.parametrize(("steps", "cap", "equinox"), [(300, 7, 1172), (1000, 50, 1950)])
def test_an_unknown_length_takes_few_more(steps, cap, equinox):
    def loop(step, start):
        return loopgrad.while_loop(
            lambda i, _: i < steps, lambda i, h: (i + 1, step(h)), (0, start), checkpoints=cap
        )[1]

    forward, backward = backward_runs(loop)
    assert forward == steps
    assert steps < backward <= min(1.25 * plain_steps(steps + 1, cap), equinox)


@pytest.mark.parametrize(("checkpoints", "sweeps"), [("all", 1), ("auto", 2)])
def test_the_named_schedules_run_the_body_once_or_twice_more(checkpoints, sweeps):
    def loop(step, start):
        return loopgrad.scan(lambda h, _: (step(h), None), start, 90, checkpoints=checkpoints)[0]

    assert 90 * (sweeps - 1) < backward_runs(loop)[1] <= 90 * sweeps


def both_loops(w, steps):
    scanned, _ = loopgrad.scan(lambda h, _: (tf.sin(h * w), None), w, steps)
    _, looped = loopgrad.while_loop(lambda i, _: i < steps, lambda i, h: (i + 1, tf.sin(h * w)), (0, w))
    return scanned, looped


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_is_stored_per_step_under_any_tape(persistent):
    for fn in (lambda w: both_loops(w, 50), tf.function(lambda w: both_loops(w, 50))):
        ops = reachable_ops(tf.function(taped(fn, persistent=persistent)).get_concrete_function(normal(2)))
        assert "Cos" in ops
        assert "TensorListPushBack" not in ops


def test_the_graph_does_not_grow_with_the_length():
    def size(steps):
        function = tf.function(taped(lambda w: both_loops(w, steps)))
        concrete = function.get_concrete_function(normal(2))
        return len(reachable_ops(concrete)), concrete.graph.as_graph_def().ByteSize()

    (few_ops, few_bytes), (many_ops, many_bytes) = size(10), size(1_000_000)
    assert many_ops == few_ops
    assert many_bytes < 1.05 * few_bytes


def test_an_unwatched_call_has_no_gradient_ops():
    ops = reachable_ops(tf.function(lambda w: both_loops(w, 50)).get_concrete_function(normal(2)))
    assert "Sin" in ops
    assert "Cos" not in ops


@pytest.mark.slow
def test_a_large_carry_is_reversed_in_its_own_checkpoints():
    """Two gradients from one tape show that working in place leaves the checkpoints whole for the second."""
    x = normal(128, 128)

    def gradients(lib, x, **options):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            h, _ = lib.scan(lambda h, _: (tf.sin(h) + tf.roll(h, -1, 1) * x / 4, None), x, 30, **options)
            total = tf.reduce_sum(h[0, :2] ** 2)
        return tape.gradient(h, x, normal(128, 128, seed=1)), tape.gradient(total, x)

    function = tf.function(lambda x: gradients(loopgrad, x, checkpoints=4))
    assert_close(function(x), gradients(Plain, x))
    operations = function.get_concrete_function(x).graph.get_operations()
    stores = [
        t.shape for op in operations if tf_graphs._STAND_IN.of(op) for t in op.inputs if t.shape.rank == 3
    ]
    assert stores == [[4, 128, 128]] * 2


@pytest.mark.slow
def test_a_large_carry_can_be_vectorized_and_nested():
    x = normal(2, 128, 128)

    def gradient(lib, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            h, _ = lib.scan(lambda h, _: (tf.sin(h), None), x, 9, checkpoints=2)
        return tape.gradient(h, x)

    expected = gradient(Plain, x)
    for mapped in (tf.vectorized_map, loopgrad.map_loop):
        assert_close(
            tf.function(lambda x, mapped=mapped: mapped(lambda v: gradient(loopgrad, v), x))(x), expected
        )
