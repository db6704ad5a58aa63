"""`Explanation.plot` draws a gradient's memory before and after, and `explain` names the user's lines."""

import pytest
import tensorflow as tf
from harness import taped
from matplotlib.figure import Figure

import loopgrad


def energy(x):
    return tf.reduce_sum(tf.exp(-tf.reduce_sum((x[:, None] - x) ** 2, -1)))


def steps(x):
    for _ in range(40):
        x = tf.sin(tf.roll(x, [1, 1], [0, 1]))
    return x[0]


def loop(x):
    for _ in tf.range(400):
        x = tf.sin(x)
    return x[0]


# Each with the shape of its argument, and the MB that its gradient holds at least.
PROGRAMS = {
    "energy": (energy, [3000, 3], 108),
    "steps": (steps, [512, 512], 40),
    "loop": (loop, [512, 512], 400),
}
WAYS = {
    "plain": lambda fn: fn,
    "inside": lambda fn: loopgrad.convert(taped(fn), jit_compile=False),
    "outside": lambda fn: taped(loopgrad.convert(fn, jit_compile=False)),
}


@pytest.mark.quick_cases("steps-inside")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_plot_draws_both_courses(name, way):
    fn, shape, megabytes = PROGRAMS[name]
    report = loopgrad.explain(WAYS[way](fn), tf.TensorSpec(shape))
    before, after = (max(line.get_ydata()) for line in report.plot(Figure().subplots()).lines)
    assert megabytes <= before < 5 * megabytes and after < before / 2


def test_plot_needs_known_shapes():
    with pytest.raises(loopgrad.LoopgradError, match="shapes are known"):
        loopgrad.explain(steps, tf.TensorSpec([None, 4])).plot(Figure().subplots())


def test_only_a_python_loop_of_the_users_gets_advice():
    def own(x):
        for _ in range(600):
            x = tf.sin(tf.cos(x))
        return x

    def in_a_library(x):
        return tf.math.polyval([1.0] * 400, x)

    (advice,) = loopgrad.explain(own, tf.ones([2])).notes
    assert f"{__file__}:{own.__code__.co_firstlineno + 2}" in advice
    assert not loopgrad.explain(in_a_library, tf.ones([2])).notes


def test_a_source_line_is_never_in_a_file_of_autograph():
    def pairs(x):
        return tf.reduce_sum(tf.exp(x[:, None] - x))

    # TensorFlow maps these frames back to their source only if it has made the call itself.
    generated = tf.autograph.to_graph(pairs)
    call = tf.autograph.experimental.do_not_convert(lambda x: generated(x))
    (split,) = loopgrad.explain(loopgrad.convert(call), tf.TensorSpec([4096])).splits
    assert split.source.startswith(f"{__file__}:")
