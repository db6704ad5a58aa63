"""What shortens the first call changes no result."""

import pytest
import tensorflow as tf
from forcing import forced
from harness import Plain, agrees, assert_close, normal, reachable_ops, taped

import loopgrad
from loopgrad._base.tf_private import tf_xla
from loopgrad._tracing.reader import Reader
from loopgrad._transforms.rewriting import rewritten
from loopgrad._xla.meaning import forms

X = normal(5, 4)


def program_of(fn, *args):
    return Reader().whole(tf.function(fn).get_concrete_function(*args).graph)


BODIES = {
    "common": (lambda h, i: tf.tanh(h @ tf.transpose(h) @ h) + tf.gather(h, i), False),
    "rare op": (lambda h, i: tf.cumsum(h), True),
    "moving axis": (lambda h, i: tf.reverse(h, [i % 2]), True),
}


@pytest.mark.parametrize("name", BODIES)
def test_xla_is_tried_only_if_it_may_refuse(name, monkeypatch):
    (body, is_tried), tried, compiler_ir = BODIES[name], [], tf_xla.compiler_ir
    monkeypatch.setattr(tf_xla, "compiler_ir", lambda *args: tried.append(1) or compiler_ir(*args))

    def fn(lib, x):
        return lib.scan(lambda h, i: (tf.sin(body(h, i)), None), x, 5)[0]

    with forced("compiling"):
        assert_close(fn(loopgrad, X), fn(Plain, X))
    assert bool(tried) == is_tried


def test_a_rule_runs_once_for_equal_uses():
    def rule(node, x, y):
        calls.append(node)
        return [x - y]

    calls, program = [], program_of(lambda x, y: (x * y * y * x, x * x, x[0] * y), X, X + 1)
    program = rewritten(program, lambda node: rule if node.type == "Mul" else None)
    assert len(calls) == 3
    first, second, third = [node for node in program.nodes if node.type == "Sub"][:3]
    assert program.maker(second.inputs[0]) is first and program.maker(third.inputs[0]) is second
    assert (second.inputs[1], third.inputs[1]) == program.inputs[::-1]


def gates(angles):
    turns = [tf.complex(angle, angle / 9) for angle in tf.unstack(angles)]
    later = tf.sin(tf.sin(turns[0]))
    return tf.math.real(tf.stack([tf.sin(z) * tf.cos(z) + later for z in turns]))


def test_the_sines_of_many_gates_share_one_form():
    nodes = forms.written_out(program_of(gates, X[0])).nodes
    # There is one for the sines, one for the cosines, and one for the sine of a sine.
    assert sum(node.type == "Expm1" for node in nodes) == 3
    with forced("compiling"):
        agrees(lambda lib, xs: lib.scan(lambda h, x: (gates(h + x), None), xs[0], xs)[0], X)


def test_a_binomial_backward_pass_has_the_step_once_besides_its_gradient():
    def fn(x):
        return loopgrad.scan(
            lambda h, _: (tf.math.erf(h) * h, None), x, 99, checkpoints=4, jit_compile=False
        )[0]

    assert reachable_ops(tf.function(taped(fn)).get_concrete_function(X)).count("Erf") == 3


def with_range(x):
    grid = tf.range(x[0], x[0] + 2.5)
    grid.set_shape([3])
    return grid


@pytest.mark.parametrize(
    "body", [with_range, lambda x: (tf.sin(x), tf.constant("a"))], ids=["range", "string"]
)
def test_common_ops_that_xla_refuses_run_as_a_graph(body):
    found, expected = (tf.function(lambda x, lib=lib: lib.map_loop(body, x))(X) for lib in (loopgrad, Plain))
    assert_close(tf.nest.flatten(found)[0], tf.nest.flatten(expected)[0])


def test_batching_keeps_a_loop_behind_the_check_that_ends_it():
    def body(x):
        tf.debugging.assert_positive(x)
        return gates(tf.while_loop(lambda y: y[0] < 9, lambda y: [2 * y], [x])[0])

    types = [node.type for node in forms.written_out(program_of(body, X[0])).nodes]
    assert types.index("If") < types.index("StatelessWhile")
