"""`convert` gives what the unchanged code gives, converts what it can, and touches nothing else."""

import threading

import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import MODES, assert_close, gradient, normal, taped
from tensorflow.python.ops import while_v2

import loopgrad
from loopgrad._convert import adoption

XS, W = normal(7, 2), normal(2)
pytestmark = pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning")


@pytest.fixture(autouse=True)
def small_loops_matter():
    with forced(AS_IF_LARGE):
        yield


def notes(fn, *args):
    return [" ".join(loop.notes) for loop in loopgrad.explain(fn, *args).loops]


def converted(fn, *args):
    """For each loop, whether it is."""
    return ["Converted from" in note for note in notes(fn, *args)]


def step(w):
    return lambda h, x: tf.sin(h * w + x)


def folded(xs, w):
    return tf.foldl(step(w), xs, w)


def ranged(xs, w):
    h, rows = w, tf.TensorArray(w.dtype, 0, dynamic_size=True)
    for t in tf.range(1, 7, 2):
        tf.debugging.assert_less(tf.abs(h), tf.constant(9, h.dtype))
        h = tf.sin(h * w + xs[t])
        rows = rows.write(rows.size(), h)
    return rows.stack()


def jumping(xs, w):
    h, count = w, tf.constant(0)
    while count < 9:
        count += 1
        if count == 2:
            continue
        h = tf.sin(h * w + xs[count])
        if tf.cast(count, h.dtype) + h[0] > 4:
            break
    return h


def nested(xs, w):
    return tf.cond(w[0] < 9, lambda: tf.map_fn(lambda x: folded(xs * x, w), xs[:3]), lambda: xs[:3])


def capped(xs, w):
    body = lambda state: [{"h": tf.sin(state["h"] * w), "n": tf.concat([state["n"], xs[0]], 0)}]  # noqa: E731
    shapes = [{"h": w.shape, "n": tf.TensorShape([None])}]
    return tf.while_loop(lambda _: True, body, [{"h": w, "n": w}], shapes, maximum_iterations=3)


def converging(xs, w):
    is_far = tf.function(lambda h: tf.norm(h) > 0.2)
    return tf.while_loop(is_far, lambda h: [h * tf.sigmoid(w)], [xs[0]])


# Each with the number of its loops.
PROGRAMS = {
    "foldl": (folded, 1),
    "foldr": (lambda xs, w: tf.foldr(step(w), xs, w), 1),
    "scan": (lambda xs, w: tf.scan(step(w), xs), 1),
    "reversed scan": (lambda xs, w: tf.scan(step(w), xs, w, reverse=True), 1),
    "map_fn": (lambda xs, w: tf.map_fn(lambda x: (tf.sin(x[0] * w), x[1] * w), (xs, xs * xs)), 1),
    "for": (ranged, 1),
    "break and continue": (jumping, 1),
    "nested": (nested, 2),
    "growing": (capped, 1),
    "a function in the condition": (converging, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_loop(name):
    fn, count = PROGRAMS[name]
    expected = taped(tf.function(fn))(XS, W)
    assert_close(taped(loopgrad.convert(fn))(XS, W), expected)
    assert_close(loopgrad.convert(taped(tf.function(fn)))(XS, W), expected)
    assert converted(loopgrad.convert(fn), XS, W) == [True] * count


@pytest.mark.slow
@pytest.mark.parametrize("name", ["foldl", "scan", "reversed scan", "map_fn", "for"])
def test_everyday_loops_are_counted_and_compiled(name):
    (loop,) = loopgrad.explain(loopgrad.convert(PROGRAMS[name][0]), XS, W).loops
    assert loop.compiled and loop.steps


@pytest.mark.quick_cases("xla")
@pytest.mark.parametrize("mode", ["xla", "unknown shapes", "unknown shapes xla"])
def test_a_stack_in_other_modes(mode):
    fn = PROGRAMS["scan"][0]
    assert_close(MODES[mode](loopgrad.convert(fn), [XS, W], [], 1), taped(fn)(XS, W))


@pytest.mark.quick_cases("None")
@pytest.mark.parametrize("jit_compile", [None, True])
def test_a_function_keeps_its_traces_apart(jit_compile):
    inner = tf.function(lambda *args: tf.function(folded)(*args), jit_compile=jit_compile)
    assert converted(inner, XS, W) == [False]
    assert converted(loopgrad.convert(inner), XS, W) == [True]
    assert converted(inner, XS, W) == [False]
    assert_close(taped(loopgrad.convert(inner))(XS, W), taped(folded)(XS, W))


def test_loopgrads_own_loops_are_not_converted(monkeypatch):
    adopted, original = [], adoption.adopted
    monkeypatch.setattr(adoption, "adopted", lambda *args: adopted.append(1) or original(*args))
    loopgrad.convert(taped(lambda xs, w: tf.foldl(lambda h, x: tf.atan(h * x), xs, w)))(XS, W)
    assert len(adopted) == 1


def test_the_body_is_traced_once_and_calls_trace_no_more():
    traces = []

    def fn(x):
        def body(i, h):
            traces.append(h)
            with tf.compat.v1.variable_scope("once"):
                return i + 1, tf.sin(h) * len(traces)

        return tf.while_loop(lambda i, _: i < 3, body, (0, x))[1]

    function = loopgrad.convert(fn)
    for _ in range(3):
        assert_close(gradient(function, W), gradient(lambda x: tf.sin(tf.sin(tf.sin(x))), W))
    assert len(traces) == 1


def test_a_method_with_options_that_makes_its_variable():
    class Model:
        w = None

        @loopgrad.convert(checkpoints=2, jit_compile=False)
        def train_step(self, xs, rate=0.1):
            self.w = tf.Variable(W) if self.w is None else self.w
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(folded(xs, 1 * self.w))
            self.w.assign_sub(rate * tape.gradient(loss, self.w))

    for model in Model(), Model():
        model.train_step(XS, rate=0.5)
        assert_close(model.w, W - 0.5 * gradient(lambda w: folded(XS, w), W))
    assert "2 checkpoints" in notes(model.train_step, XS)[0]


@pytest.mark.slow
def test_effects_of_the_condition_and_of_what_comes_before():
    asked, scale = tf.Variable(0), tf.Variable(1.0, dtype=tf.float64)

    def fn(w):
        written = scale.assign(3.0, read_value=False)

        def body(h):
            with tf.control_dependencies([written]):
                return [h * w * scale]

        return tf.while_loop(lambda _: asked.assign_add(1) < 3, body, [w])[0]

    assert_close(gradient(loopgrad.convert(fn), W), 27 * W**2)
    assert asked == 3


def test_nothing_leaks_to_other_threads_or_past_an_error():
    original, seen = while_v2.while_loop, []

    def fn(xs, w):
        thread = threading.Thread(target=lambda: seen.append(converted(folded, XS, W)))
        thread.start()
        thread.join()
        return tf.foldl(lambda h, x: h + {}["missing"], xs, w)

    with pytest.raises(KeyError):
        loopgrad.convert(fn)(XS, W)
    assert seen == [[False]] and while_v2.while_loop is original and converted(folded, XS, W) == [False]


def with_python(xs, w):
    return tf.foldl(lambda h, x: h * x * tf.reshape(tf.py_function(lambda: W, [], h.dtype), [2]), xs, w)


def with_iterator(xs, w):
    for x in iter(tf.data.Dataset.from_tensor_slices(XS)):
        w = tf.sin(w * x)
    return w


def with_clipping_under_a_persistent_tape(xs, w):
    clipped = tf.custom_gradient(
        lambda h: (tf.sin(h), lambda upstream: tf.clip_by_value(upstream, -0.1, 0.1))
    )
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(w)
        return tf.foldl(lambda h, x: clipped(h * x), xs, w)


CONCRETE = tf.function(folded).get_concrete_function(XS, W)


def with_concrete_function(xs, w):
    return CONCRETE(xs, w)


@pytest.mark.quick_cases("with_python-EagerPyFunc")
@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (with_python, "EagerPyFunc"),
        (with_iterator, "Iterator"),
        (with_clipping_under_a_persistent_tape, "may not be linear"),
        (with_concrete_function, "concrete or loaded"),
    ],
)
def test_a_loop_that_cannot_be_converted_stays_with_one_warning(fn, reason):
    function = loopgrad.convert(fn)
    with pytest.warns(loopgrad.LoopgradWarning, match=rf"test_convert\.py:\d+ .*{reason}") as caught:
        assert_close(taped(function)(XS, W), taped(tf.function(fn))(XS, W))
        (note,) = notes(function, XS, W)
    assert sum(each.category is loopgrad.LoopgradWarning for each in caught) == 1
    assert "Left by convert" in note and reason in note
    with pytest.raises(loopgrad.LoopgradError, match=reason):
        loopgrad.convert(fn, strict=True)(XS, W)


def test_a_lagged_array_under_xla_stays_unless_it_is_small():
    def fn(w):
        rows = tf.TensorArray(w.dtype, 4, element_shape=[2]).write(0, w)
        body = lambda i, rows: (i + 1, rows.write(i, tf.sin(rows.read(i - 1))))  # noqa: E731
        return tf.while_loop(lambda i, _: i < 4, body, (1, rows), maximum_iterations=3)[1].stack()

    expected = taped(tf.function(fn))(W)
    assert_close(MODES["xla"](loopgrad.convert(fn, strict=True), [W], [], 1), expected)
    large = dict(converted_bytes=0, most_stored_rows=0, stored_array_bytes=0)
    with pytest.warns(loopgrad.LoopgradWarning, match="Under XLA"), forced(large):
        assert_close(MODES["xla"](loopgrad.convert(fn), [W], [], 1), expected)


def training(xs, w, weights=tf.Variable(W)):  # noqa: B008
    for x in iter(tf.data.Dataset.from_tensor_slices(XS)):
        w += weights.assign_sub(x * w)
    return w


def under_custom_gradient(xs, w):
    return tf.custom_gradient(lambda w: (folded(XS, w), lambda upstream: upstream))(w)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda xs, w: tf.while_loop(lambda i: i < 3, lambda i: [i + 1], [0]), "no gradient"),
        (training, "no gradient"),
        (under_custom_gradient, "custom gradient"),
        (folded, "too little"),
    ],
)
def test_loops_that_are_left_silently(fn, reason):
    with forced():
        (note,) = notes(loopgrad.convert(fn, strict=True), XS, W)
    assert "Left by convert" in note and reason in note


@pytest.mark.slow
def test_vectorized_code_and_jacobians():
    def fn(xs, w):
        with tf.GradientTape() as tape:
            tape.watch(w)
            both = folded(xs, w) + tf.vectorized_map(lambda x: folded(xs, w * x), xs)[0]
        return tape.jacobian(both, w)

    assert_close(loopgrad.convert(fn)(XS, W), tf.function(fn)(XS, W))


@pytest.mark.slow
def test_loops_share_a_limit():
    def fn(x):
        for _ in tf.range(400):
            x = tf.sin(x)
        for _ in tf.range(400):
            x = tf.cos(x)
        return x

    with forced():
        free, limited = (
            [
                loop.predicted_bytes
                for loop in loopgrad.explain(loopgrad.convert(fn, memory_limit=limit), tf.ones([1000])).loops
            ]
            for limit in (None, 200_000)
        )
        with pytest.raises(loopgrad.LoopgradError, match="memory_limit"):
            loopgrad.convert(fn, memory_limit=100)(tf.ones([1000]))
    assert sum(limited) <= 200_000 < sum(free)


@pytest.mark.slow
def test_a_limit_on_unknown_shapes_warns():
    with pytest.warns(loopgrad.LoopgradWarning, match="shapes are unknown"):
        found = MODES["unknown shapes"](loopgrad.convert(folded, memory_limit="1MB"), [XS, W], [], 1)
    assert_close(found, taped(folded)(XS, W))


def test_a_condition_is_not_tested_twice_by_a_loop_that_is_left():
    asked = tf.Variable(0)

    def fn(w):
        clipped = tf.custom_gradient(lambda h: (2 * h, lambda upstream: tf.sign(upstream)))
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(w)
            return tf.while_loop(lambda _: asked.assign_add(1) < 4, lambda h: [clipped(h)], [w])[0]

    with pytest.warns(loopgrad.LoopgradWarning, match="condition writes"):
        assert_close(loopgrad.convert(fn)(W), 8 * W)


@pytest.mark.slow
def test_strings_and_unconnected_inputs():
    def fn(xs, w):
        def body(state, x):
            return tf.sin(state[0] + tf.stop_gradient(w) * x[0] * tf.strings.to_number(x[1], w.dtype)), state[
                1
            ] + x[1]

        return tf.foldl(body, (xs, tf.constant(["2"] * 7)), (xs[0], ""))[0]

    for mode in "tape outside", "function":
        assert_close(MODES[mode](loopgrad.convert(fn), [XS, W], [], 1), MODES[mode](fn, [XS, W], [], 1))


@pytest.mark.slow
def test_the_jacobian_of_a_scan():
    def jacobian(fn):
        with tf.GradientTape() as tape:
            tape.watch(W)
            y = fn(XS, W)
        return tape.jacobian(y, W)

    assert_close(jacobian(loopgrad.convert(PROGRAMS["scan"][0])), jacobian(PROGRAMS["scan"][0]))


@pytest.mark.slow
def test_export(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(W)
    module.fn = loopgrad.convert(lambda xs: tf.scan(step(module.w), xs))
    module.fn.get_concrete_function(tf.TensorSpec([None, 2], tf.float64))
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    assert_close(
        taped(loaded.fn, [loaded.w])(XS), taped(lambda xs: tf.scan(step(module.w), xs), [module.w])(XS)
    )


@pytest.mark.parametrize(
    "options", [{"checkpoints": 0}, {"strict": 1}, {"jit_compile": "yes"}, {"memory_limit": "x"}]
)
def test_bad_options(options):
    with pytest.raises(loopgrad.LoopgradError, match=next(iter(options))):
        loopgrad.convert(**options)


def test_what_explain_advises():
    def unrolled(x):
        for _ in range(600):
            x = tf.sin(x) * x
        return loopgrad.recompute(tf.cos)(x)

    assert "Use loopgrad.convert" in notes(folded, XS, W)[0]
    assert "Use " not in notes(under_custom_gradient, XS, W)[0]
    recomputed, advice = loopgrad.explain(unrolled, W).notes
    assert "recompute at" in recomputed and "unrolled" in advice and "tf.range" in advice

    def unsure(xs, w):
        return loopgrad.scan(lambda h, x: (tf.sin(h * x), None), w, xs, checkpoints=2)

    assert "TensorArray" not in notes(unsure, tf.TensorSpec([None, 2], tf.float64), W)[0]


def test_an_error_in_a_scan_leaves_the_variable_scope_as_it_was():
    def fn(xs):
        return tf.scan(lambda h, x: h * tf.ensure_shape(tf.py_function(lambda x: x, [x], x.dtype), [2]), xs)

    with pytest.raises(loopgrad.LoopgradError):
        loopgrad.convert(fn, strict=True)(XS)
    assert tf.compat.v1.get_variable_scope().caching_device is None


@pytest.mark.quick_cases("scan")
@pytest.mark.parametrize("name", ["scan", "map_fn"])
def test_the_gradient_of_a_loop_with_arrays_is_vectorized(name):
    def loop(x, w):
        if name == "map_fn":
            return tf.map_fn(lambda row: tf.tanh(row[None] @ w), x)
        return tf.scan(lambda h, row: tf.tanh(h @ w + row), x, tf.zeros([1, 3], x.dtype))

    xs, w = normal(4, 5, 3), normal(3, 3)
    with forced():
        found = loopgrad.convert(lambda: tf.vectorized_map(lambda x: taped(loop)(x, w), xs))()
    assert_close(found, tf.nest.map_structure(lambda *rows: tf.stack(rows), *(taped(loop)(x, w) for x in xs)))


@pytest.mark.slow
def test_a_vectorized_loop_that_draws_keeps_its_numbers():
    def loop(w):
        return tf.scan(lambda h, _: tf.sin(h * w) + tf.random.normal([3], dtype=w.dtype), tf.range(4), w, 1)

    def run(wrap):
        tf.random.set_seed(0)
        return wrap(lambda: tf.vectorized_map(taped(loop), normal(2, 3)))()

    assert_close(run(loopgrad.convert), run(tf.function))
    tf.random.set_seed(None)


@pytest.mark.slow
def test_a_vectorized_loop_keeps_the_numbers_of_a_generator():
    def run(wrap):
        generator = tf.random.Generator.from_seed(0)

        def step(h, _):
            return tf.sin(h) * generator.normal([3], dtype=h.dtype)

        def loop(x):
            return tf.scan(step, tf.ones([3], x.dtype), x, 1)

        return wrap(lambda: tf.vectorized_map(taped(loop), normal(2, 3)))()

    assert_close(run(loopgrad.convert), run(tf.function))
