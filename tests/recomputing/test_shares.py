"""One limit covers the loops of a function, its slices and its other ops."""

import re

import pytest
import tensorflow as tf
from forcing import forced
from harness import taped

import loopgrad

pytestmark = pytest.mark.filterwarnings("ignore::loopgrad.LoopgradWarning")


def deep(x, depth):
    for _ in range(depth):
        x = tf.sin(tf.roll(x, 1, 0) * x)
    return x


def looped(x):
    return tf.while_loop(lambda i, _: i < 12, lambda i, x: (i + 1, tf.sin(x)), (0, x))[1]


def energy(x):
    return tf.reduce_sum(tf.exp(-tf.reduce_sum((x[:, None] - x) ** 2, -1)))


PROGRAMS = {
    "two loops": (lambda x: looped(tf.concat([looped(x)] * 3, 0)), [4096]),
    "a loop beside many ops": (lambda x: deep(tf.concat([looped(x)] * 8, 0), 12), [4096]),
    "slices": (energy, [700, 3]),
    "ops that slices do not help": (lambda x: deep(x, 12)[0], [300, 300]),
    "all three": (lambda x: energy(deep(looped(x), 6)), [700, 3]),
}


@pytest.mark.quick_cases("a loop beside many ops-False")
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_limit_that_an_error_names_will_do_and_a_lower_one_will_not(name, inside):
    fn, shape = PROGRAMS[name]

    def traced(limit):
        options = {"memory_limit": limit, "jit_compile": False}
        function = (
            loopgrad.convert(taped(fn), **options) if inside else taped(loopgrad.convert(fn, **options))
        )
        return loopgrad.explain(function, tf.TensorSpec(shape))

    def refused(limit):
        with pytest.raises(loopgrad.LoopgradError, match="least limit") as raised:
            traced(limit)
        return int(re.search(r"do is (\d+)", str(raised.value))[1])

    with forced("converting"):
        least = refused(100)
        report = traced(least)
        assert refused(int(0.8 * least)) == pytest.approx(least, rel=0.1)
    held = sum(each.predicted_bytes for each in (*report.loops, *report.recomputations))
    assert held <= 1.1 * least
    assert held or report.splits[0].slices


def test_explain_agrees_with_a_gradient_that_has_been_traced_and_needed_no_plan():
    """TensorFlow has by then made results of what the gradient reads, and they are no targets of it."""

    @loopgrad.convert(memory_limit="130MB")
    def loss(features, kernel, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, features @ kernel))

    @tf.function(jit_compile=True, autograph=False)
    def gradients(*inputs):
        with tf.GradientTape() as tape:
            tape.watch(inputs[:2])
            value = loss(*inputs)
        return tape.gradient(value, inputs[:2])

    specs = tf.TensorSpec([8, 512, 64]), tf.TensorSpec([64, 32768]), tf.TensorSpec([8, 512], tf.int32)
    with forced(device="GPU", working_bytes=2**29):
        gradients.get_concrete_function(*specs)
        report = loopgrad.explain(lambda *inputs: gradients(*inputs), *specs)
    assert report.splits and not report.recomputations
