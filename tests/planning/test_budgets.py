"""memory_limit, automatic chunk sizes, and explain."""

import re
import warnings

import numpy as np
import pytest
import tensorflow as tf
from harness import agrees, normal

import loopgrad
from loopgrad._base import units
from loopgrad._schedules.binomial import plain_steps

POINTS = normal(2048, 3)


def rows_energy(rows):
    # A product is never split into tiles, so the memory grows with the chunk.
    return tf.reduce_sum(tf.exp(-tf.square(tf.matmul(rows, POINTS, transpose_b=True))), -1)


def energy(**options):
    return lambda: loopgrad.reduce_loop(rows_energy, POINTS, **options)


def recurrence(**options):
    return lambda: loopgrad.scan(lambda h, _: (tf.sin(h), None), tf.ones([250_000]), 400, **options)


def only_loop(fn, *args):
    (loop,) = loopgrad.explain(fn, *args).loops
    return loop


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("256MB", 256 * 10**6),
        ("1.5 GiB", 3 * 2**29),
        ("2g", 2**31),
        (" 64 kb ", 64_000),
        ("512Mi", 2**29),
        ("1,000,000", 10**6),
        ("1e6 bytes", 10**6),
        (1e6, 10**6),
        (np.int64(7), 7),
    ],
)
def test_sizes_as_people_type_them(text, count):
    assert units.parse(text) == count


@pytest.mark.parametrize(
    "size", ["lots", "", "1,5GB", "-1MB", "12 XB", 0, -5, float("nan"), float("inf"), True, [1]]
)
def test_an_unreadable_size_is_refused_before_the_body_runs(size):
    with pytest.raises(loopgrad.LoopgradError, match=r"memory_limit.*256MB"):
        loopgrad.reduce_loop(lambda _: pytest.fail("traced"), 3, memory_limit=size)


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_a_smaller_limit_gives_smaller_chunks_and_fewer_checkpoints(jit_compile):
    options = {"jit_compile": jit_compile}
    sums = [only_loop(energy(chunk_size="auto", memory_limit=limit, **options)) for limit in (10**6, 10**7)]
    assert sums[0].steps > sums[1].steps
    assert sums[0].predicted_bytes <= 10**6 < sums[1].predicted_bytes <= 10**7
    scans = [only_loop(recurrence(memory_limit=limit, **options)) for limit in (15 * 10**6, 10**8)]
    assert scans[0].body_runs > scans[1].body_runs
    assert scans[0].predicted_bytes <= 15 * 10**6 < scans[1].predicted_bytes <= 10**8


@pytest.mark.quick_cases("energy-options0")
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (energy, {"chunk_size": "auto"}),
        (energy, {"chunk_size": 64}),
        (recurrence, {}),
        (recurrence, {"checkpoints": 9}),
    ],
)
def test_the_error_gives_the_least_limit_that_works(make, options):
    with pytest.raises(ValueError, match="least limit") as error:
        make(memory_limit="1kB", **options)()
    least = int(re.search(r"is (\d+)\.$", str(error.value))[1])
    assert only_loop(make(memory_limit=least, **options)).predicted_bytes <= least


@pytest.mark.slow
def test_a_limit_changes_no_gradient():
    def program(lib, x):
        rows = lib.map_loop(lambda r: tf.sin(r @ tf.transpose(x)), x, chunk_size="auto", memory_limit="9kB")
        return lib.while_loop(
            lambda i, h: i < 20, lambda i, h: (i + 1, tf.cos(h) * rows), (0, rows), memory_limit="200kB"
        )

    agrees(program, normal(40, 3))


@pytest.mark.slow
def test_a_limit_settles_nested_loops():
    def nested(limit):
        return lambda: loopgrad.reduce_loop(lambda _: energy(chunk_size="auto")(), 3, memory_limit=limit)

    outer, inner = loopgrad.explain(nested("2MB")).loops
    assert inner.predicted_bytes <= 10**6 and outer.predicted_bytes <= 2 * 10**6
    assert loopgrad.explain(nested(None)).loops[1].predicted_bytes > 2 * 10**6


def test_a_limit_needs_known_shapes():
    function = tf.function(lambda x: loopgrad.reduce_loop(tf.sin, x, chunk_size="auto", memory_limit="1MB"))
    function.get_concrete_function(tf.TensorSpec([None, 4]))
    with pytest.raises(ValueError, match="unknown shape"):
        function.get_concrete_function(tf.TensorSpec([8, None]))


@pytest.mark.slow
def test_explain_gives_plans_and_runs_nothing():
    counter = tf.Variable(0)

    @tf.function
    def traced_before(x):
        return loopgrad.scan(lambda h, v: (tf.sin(h) + v, None), 0.0, x, checkpoints=5, name="decoder")

    def fn(x):
        loopgrad.reduce_loop(lambda v: (tf.print(counter.assign_add(1)), v)[1], x, chunk_size=30)
        traced_before(x)
        loopgrad.while_loop(lambda i, h: i * i < 9, lambda i, h: (i + 1, h + x), (0, tf.zeros([100, 1])))

    traced_before(tf.ones([100]))
    report = loopgrad.explain(fn, tf.ones([100]))
    printing, decoder, growing = report.loops
    assert counter.numpy() == 0
    assert (printing.steps, printing.body_runs, printing.compiled) == (4, 4, False)
    assert (decoder.name, decoder.body_runs, decoder.compiled) == ("decoder", plain_steps(101, 5), True)
    assert (growing.steps, growing.body_runs, growing.predicted_bytes) == (None, None, None)
    assert printing.source == f"{__file__}:{fn.__code__.co_firstlineno + 1}"
    assert "PrintV2" in str(report) and "loop_vars[1] changes shape" in str(report)
    assert "<table>" in report._repr_html_()


@pytest.mark.quick_cases("False")
@pytest.mark.parametrize("with_gradient", [False, True])
def test_explain_prices_tensorflows_own_loops(with_gradient):
    lstm = tf.keras.layers.LSTM(8)

    def fn(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            results = [
                tf.while_loop(lambda i, h: i < 50, lambda i, h: (i + 2, tf.tanh(h)), (0, x))[1],
                tf.map_fn(tf.exp, x),
                tf.scan(lambda h, row: tf.sin(h + row), x, x[0]),
                lstm(x[None]),
            ]
        return tape.gradient(results, x) if with_gradient else results

    report = loopgrad.explain(fn, tf.ones([10, 1000]))
    assert [(loop.name, loop.steps) for loop in report.loops] == [
        ("tf.while_loop", 25),
        ("tf.map_fn", 10),
        ("tf.scan", 10),
        ("Keras RNN", 10),
    ]
    # tanh, exp and sin each keep one tensor. The indices make up the rest.
    predicted = [loop.predicted_bytes for loop in report.loops[:3]]
    np.testing.assert_allclose(predicted, [25 * 40_000, 10 * 4000, 10 * 4000], rtol=0.01)
    assert all(loop.source.startswith(__file__) for loop in report.loops)
    for advice in (
        "loopgrad.while_loop",
        "loopgrad.map_loop",
        "loopgrad.scan",
        "loopgrad.keras.RNN",
        "from Tanh",
    ):
        assert advice in str(report)


def test_explain_knows_no_steps_for_a_plain_loop_whose_count_is_an_argument():
    def fn(x, first, count):
        return tf.while_loop(lambda i, h: i < count, lambda i, h: (i + 1, tf.tanh(h)), (0, x * first))

    loop = only_loop(fn, tf.ones([100]), tf.ones([]), tf.TensorSpec([], tf.int32))
    assert (loop.steps, loop.predicted_bytes) == (None, None)
    assert "400 B a step" in loop.notes[0]


def wave_gradient(steps=4000, persistent=False, **options):
    def run(u):
        with tf.GradientTape(persistent=persistent) as tape:
            tape.watch(u)
            step = lambda c, _: ((tf.sin(c[0]) - c[1], c[0]), None)  # noqa: E731
            last = loopgrad.scan(step, (u, u), steps, **options)[0][0]
        return tape.gradient(last, u)

    return run


GRID = tf.TensorSpec([400, 400, 400])


@pytest.mark.slow
def test_a_limit_accepts_the_checkpoints_that_were_predicted_to_fit():
    predicted = only_loop(wave_gradient(checkpoints=26), GRID).predicted_bytes
    assert 26 * 512e6 < predicted < 32 * 512e6
    assert only_loop(wave_gradient(checkpoints=26, memory_limit=predicted), GRID).predicted_bytes == predicted


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_a_limit_counts_the_checkpoints_that_a_tape_outside_the_function_holds(jit_compile):
    scale = tf.Variable(0.5)

    def run():
        options = {"checkpoints": 10, "memory_limit": "18MB", "jit_compile": jit_compile}
        return loopgrad.scan(lambda h, _: (tf.sin(h * scale), None), tf.ones([250_000]), 40, **options)[0]

    def with_tape(fn):
        with tf.GradientTape() as tape:
            result = fn()
        return tape.gradient(result, scale)

    assert float(with_tape(run)) == pytest.approx(float(tf.function(lambda: with_tape(run))()), rel=1e-4)
    with pytest.raises(loopgrad.LoopgradError, match=r"needs 2\d"):
        with_tape(tf.function(run))


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [True, False])
def test_an_eager_gradient_takes_the_memory_of_its_checkpoints_once(jit_compile):
    # Up to 32 MiB, malloc keeps freed blocks for each thread, and the peak would vary from run to run.
    u = tf.ones([8_500_000])
    run = wave_gradient(40, checkpoints=16, jit_compile=jit_compile)
    run(u)
    assert loopgrad.profile(run, u).peak_host_bytes < 24 * 68e6


@pytest.mark.slow
def test_a_limit_that_makes_a_loop_slow_warns():
    with pytest.warns(loopgrad.LoopgradWarning, match=r"4,000 steps.* \d+ times as often.*offload") as caught:
        loop = only_loop(wave_gradient(memory_limit="4GB"), GRID)
    assert f"{loop.body_runs:,} times" in str(caught[0].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error", loopgrad.LoopgradWarning)
        assert only_loop(wave_gradient(memory_limit="8GB"), GRID).body_runs < 40_000
        assert only_loop(wave_gradient(memory_limit="5GB", offload="host"), GRID).body_runs < 20_000


@pytest.mark.slow
def test_steps_with_several_large_reductions_run_in_short_segments():
    def likelihood(events, means):
        return loopgrad.reduce_loop(
            lambda x: tf.reduce_logsumexp(x[:, None] * means, 1), events, chunk_size=1024
        )

    loop = only_loop(likelihood, tf.TensorSpec([2**22 + 5]), tf.TensorSpec([20]))
    assert loop.compiled and "compiled blocks" in loop.notes[0]


UNCOUNTED = {
    "plain loop": lambda h: tf.while_loop(lambda i, _: i < 9, lambda i, h: (i + 1, tf.sin(h)), (0, h))[1],
    "depends on the data": lambda h: h * tf.reduce_sum(tf.boolean_mask(h, h > 0)[:, None] * h),
}


@pytest.mark.parametrize("words", UNCOUNTED)
def test_a_limit_says_what_it_cannot_count(words):
    with pytest.warns(loopgrad.LoopgradWarning, match=f"cannot count .*{words}"):
        loopgrad.scan(lambda h, _: (UNCOUNTED[words](h), None), tf.ones([4]), 3, memory_limit="20MB")


def test_a_generous_cap_on_checkpoints_is_not_reserved():
    def halved(x):
        return loopgrad.while_loop(lambda x: x[0] > 1e-6, lambda x: [x / 2], [x], checkpoints=10**6)[0]

    assert loopgrad.explain(halved, tf.ones([1000])).loops[0].predicted_bytes < 20e6
    assert "compiled blocks" in loopgrad.explain(halved, tf.ones([10**6])).loops[0].notes[0]


def test_the_least_limit_may_need_a_larger_chunk_than_one_slice():
    """The sum over so many single slices would be kept in double precision."""

    def predicted(**options):
        def loss(w, x):
            return loopgrad.reduce_loop(
                lambda rows: tf.reduce_sum(rows @ w, 1), x, jit_compile=False, **options
            )

        report = loopgrad.explain(loss, tf.TensorSpec([200, 200]), tf.TensorSpec([256, 200]))
        return report.loops[0].predicted_bytes

    with pytest.raises(loopgrad.LoopgradError) as raised:
        predicted(chunk_size="auto", memory_limit=1)
    assert predicted(chunk_size="auto", memory_limit=raised.value.needed) < predicted(chunk_size=1)
