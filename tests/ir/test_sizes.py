"""The sizes and costs that the planner reads off a program."""

import pytest
import tensorflow as tf

import loopgrad
from loopgrad._base.target import Target
from loopgrad._ir import sizes
from loopgrad._planner import costs
from loopgrad._tracing.reader import Reader


def program_of(function, *shapes):
    specs = [tf.TensorSpec(shape) for shape in shapes]
    return Reader().whole(tf.function(function, autograph=False).get_concrete_function(*specs).graph)


def convolution_gradient(image, kernel):
    return tf.gradients(tf.nn.conv2d(image, kernel, 2, "SAME"), [image, kernel])


@pytest.mark.parametrize(
    ("function", "shapes", "multiplications"),
    [
        (tf.matmul, [[7, 2, 3], [7, 3, 5]], 7 * 2 * 3 * 5),
        (lambda x, y: tf.matmul(x, y, transpose_a=True), [[7, 3, 2], [1, 3, 5]], 7 * 2 * 3 * 5),
        (lambda x, y: tf.einsum("bqhd,bkhd->bhqk", x, y), [[2, 3, 5, 7], [2, 11, 5, 7]], 2 * 3 * 5 * 7 * 11),
        (convolution_gradient, [[2, 8, 8, 3], [3, 3, 3, 5]], 3 * (2 * 4 * 4 * 5) * (3 * 3 * 3)),
        (
            lambda x, k: tf.nn.depthwise_conv2d(x, k, [1] * 4, "SAME"),
            [[2, 8, 8, 3], [3, 3, 3, 2]],
            2 * 64 * 6 * 9,
        ),
    ],
)
def test_products_count_their_arithmetic(function, shapes, multiplications):
    program = program_of(function, *shapes)
    assert sum(sizes.flops(node, program) for node in program.nodes) == 2 * multiplications


def pairs(x, y):
    return tf.reduce_sum(tf.exp(tf.matmul(x, y, transpose_b=True)), 1)


def test_unknown_lengths_go_by_name():
    same, two = (sizes.peak(program_of(f, [None, 3], [None, 3])) for f in (lambda x, _: pairs(x, x), pairs))
    assert str(same) == "4 B x n1 x n1 + 4 B x n1" and str(two) == "4 B x n1 x n2 + 4 B x n1"
    assert two.at(10) == sizes.peak_bytes(program_of(pairs, [10, 3], [10, 3]))


def test_explain_gives_a_formula_for_unknown_shapes():
    report = loopgrad.explain(
        lambda x: loopgrad.scan(lambda h, _: (h * pairs(h, h)[:, None], None), x, 9), tf.TensorSpec([None, 3])
    )
    assert any(note.startswith("A step holds about 4 B x n1 x n1") for note in report.loops[0].notes)


def stacking(steps):
    def body(i, x, rows):
        return i + 1, tf.sin(x), rows.write(i, x)

    return program_of(
        lambda x: tf.while_loop(lambda i, *_: i < steps, body, (0, x, tf.TensorArray(tf.float32, steps)))[1:],
        [1000],
    )


def test_a_nested_loop_counts_its_steps_and_its_lists():
    short, long = stacking(10), stacking(1000)
    assert sizes.peak_bytes(long) - sizes.peak_bytes(short) == pytest.approx(990 * 4000, rel=0.01)
    assert 50 < costs.graph_seconds(long, Target()) / costs.graph_seconds(short, Target()) < 100


def test_the_peak_takes_work_in_step_with_the_ops(monkeypatch):
    def additions(count):
        program, calls, plus = (
            program_of(lambda x: tf.add_n([x * i for i in range(count)]), [8]),
            [],
            sizes.Size.plus,
        )
        with monkeypatch.context() as patch:
            patch.setattr(sizes.Size, "plus", lambda *args: calls.append(1) or plus(*args))
            assert sizes.peak_bytes(program) == 32 * count
        return len(calls)

    assert additions(200) <= 4.1 * additions(50)
