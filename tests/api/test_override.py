"""`override_gradients`, and ops whose gradients are registered or missing."""

import inspect
import re
import shutil
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import LOOPS, Plain, agrees, assert_close, gradient, graph_gradient, normal, taped

import loopgrad

STRAIGHT_THROUGH = {"Round": lambda op, grad: grad}


def thousandfold(op, grad):
    return 1000 * op.inputs[0], 1000 * op.inputs[1]


@pytest.mark.parametrize("run", [gradient, graph_gradient], ids=["eager", "function"])
def test_a_rule_holds_inside_the_function_and_nowhere_else(run):
    def times_five(x):
        return x * 5

    x, shared = tf.constant(4.0), tf.function(times_five)
    assert run(shared, x).numpy() == 5
    for fn in (times_five, shared):
        overridden = loopgrad.override_gradients(fn, {"Mul": thousandfold})
        assert overridden(x).numpy() == 20
        assert run(overridden, x).numpy() == 4000
        assert run(lambda x, f=overridden, g=fn: f(x) + g(x), x).numpy() == 4005


def test_a_function_first_traced_under_a_rule_does_not_keep_it():
    shared = tf.function(lambda x: x * 5)

    def scaled(factor):
        return loopgrad.override_gradients(shared, {"Mul": lambda op, grad: (factor * grad, None)})

    assert [gradient(fn, tf.ones([])).numpy() for fn in (scaled(2), shared, scaled(3))] == [2, 5, 3]


@pytest.mark.quick_cases("eager")
@pytest.mark.parametrize("mode", ["eager", "function", "tape outside", "xla", "v1 graph", "in while"])
def test_execution_modes(mode):
    def program(lib, x, w):
        if lib is Plain:
            return tf.sin(x * w + tf.stop_gradient(tf.round(x * w) - x * w)) + tf.floor(x)
        return loopgrad.override_gradients(lambda x: tf.sin(tf.round(x * w)), STRAIGHT_THROUGH)(
            x=x
        ) + tf.floor(x)

    agrees(program, normal(3), normal(3, seed=1), mode=mode)


def test_rules_reach_into_control_flow_loops_and_layers():
    dense = keras.layers.Dense(1, activation=tf.round, kernel_initializer="ones")

    def fn(x):
        if x > 0:
            x = tf.round(x)
        for _ in tf.range(2):
            x = 2 * tf.round(x)
        x = loopgrad.scan(lambda h, _: (3 * tf.round(h), None), x, 2)[0]
        return dense(x[None, None])

    x = tf.Variable(1.2)
    with tf.GradientTape() as tape:
        y = loopgrad.override_gradients(fn, STRAIGHT_THROUGH)(x)
    assert_close(tape.gradient(y, [x, dense.kernel]), [36, np.array([[36]])])


def test_loops_that_differ_only_in_their_rules_have_their_own_gradients():
    def loop(xs):
        return loopgrad.map_loop(lambda x: tf.sin(x), xs)

    def scaled(factor):
        return loopgrad.override_gradients(loop, {"Sin": lambda op, grad: factor * grad})

    found = [gradient(fn, tf.zeros([1])).numpy()[0] for fn in (loop, scaled(2), scaled(3), loop)]
    assert found == [1, 2, 3, 1]


def test_a_rule_leaves_the_ops_of_a_loop_itself_alone():
    def loop(xs):
        return loopgrad.reduce_loop(lambda x: x + x, xs, reduction="mean")

    overridden = loopgrad.override_gradients(loop, {"AddV2": lambda op, grad: (5 * grad, None)})
    assert_close(gradient(overridden, tf.ones([4])), np.full(4, 1.25))


def test_the_inner_of_two_overrides_wins():
    inner = loopgrad.override_gradients(tf.round, {"Round": lambda op, grad: 2 * grad})
    outer = loopgrad.override_gradients(lambda x: inner(tf.round(x)), {"Round": lambda op, grad: 3 * grad})
    assert gradient(outer, tf.constant(1.0)).numpy() == 6


@pytest.mark.parametrize(("wrong", "right"), [("Multiply", "Mul"), ("Add", "AddV2"), ("relu", "Relu")])
def test_a_rule_that_matches_nothing_suggests_the_type_in_use(wrong, right):
    count = tf.Variable(0.0)
    overridden = loopgrad.override_gradients(
        lambda x: tf.nn.relu(x * 5 + count.assign_add(1)), {wrong: thousandfold}
    )
    with pytest.raises(ValueError, match=f"'{wrong}' matches no op.*Did you mean '{right}'"):
        overridden(tf.constant(4.0))
    assert count.numpy() == 0


def test_a_rule_that_stops_matching_is_reported():
    overridden = loopgrad.override_gradients(lambda x, op: op(x), STRAIGHT_THROUGH)
    overridden(tf.ones([]), tf.round)
    with pytest.raises(ValueError, match="matches no op"):
        overridden(tf.ones([]), tf.floor)


def test_a_concrete_function_is_overridden_or_refused():
    concrete = tf.function(lambda x: x * 5).get_concrete_function(tf.TensorSpec([]))
    with pytest.raises(loopgrad.LoopgradError, match="concrete function that holds a Mul"):
        loopgrad.override_gradients(lambda x: concrete(x), {"Mul": thousandfold})(tf.ones([]))


def test_bad_rules():
    with pytest.raises(TypeError, match="rules must be a dict"):
        loopgrad.override_gradients(tf.round, {tf.round: thousandfold})
    with pytest.raises(TypeError, match=r"rules\['Round'\] must be a function"):
        loopgrad.override_gradients(tf.round, {"Round": "Identity"})
    with pytest.raises(ValueError, match=r"Mul returned 1 of the 2 gradients.*x, y"):
        gradient(loopgrad.override_gradients(lambda x: x * 5, {"Mul": lambda op, grad: grad}), tf.ones([]))


@tf.RegisterGradient("LoopgradTestTripled")
def _tripled(op, grad):
    return 3 * grad


def test_tensorflows_own_overrides_and_custom_gradients_work_in_a_body():
    @tf.custom_gradient
    def doubled(x):
        return tf.identity(x), lambda grad: 2 * grad

    def body(x):
        with tf.compat.v1.get_default_graph().gradient_override_map({"Round": "LoopgradTestTripled"}):
            return doubled(tf.round(x))

    assert_close(gradient(lambda xs: LOOPS["scan"](loopgrad, body, xs), tf.ones([3])), np.full(3, 6))


def no_gradient(x):
    return tf.truncatemod(x, 0.25)


@pytest.mark.quick_cases("reduce_loop")
@pytest.mark.parametrize("loop", LOOPS)
def test_an_op_without_a_gradient_is_named_only_on_the_differentiated_path(loop):
    xs, line = normal(3), re.escape(f"{__file__}:{inspect.getsourcelines(no_gradient)[1] + 1}")
    with pytest.raises(LookupError, match=f"TruncateMod op at {line} has no gradient.*defun"):
        gradient(lambda xs: LOOPS[loop](loopgrad, no_gradient, xs), xs)

    weight = tf.Variable(normal(), trainable=False)

    def step(x):
        return x * tf.stop_gradient(no_gradient(x)) + no_gradient(weight)

    assert_close(gradient(lambda xs: LOOPS[loop](loopgrad, step, xs), xs), no_gradient(xs))


def test_a_missing_gradient_is_named_inside_a_function_and_a_branch():
    for body in (tf.function(no_gradient), lambda x: tf.cond(x > 0, lambda: no_gradient(x), lambda: x)):
        with pytest.raises(loopgrad.LoopgradError, match=r"TruncateMod op at .*test_override.py"):
            gradient(lambda xs, body=body: loopgrad.map_loop(body, xs), normal(3))


def test_a_missing_gradient_of_an_unused_result_is_no_obstacle():
    def run(xs):
        return loopgrad.map_loop(lambda x: (tf.sin(x), no_gradient(x)), xs)[0]

    assert_close(tf.function(taped(run))(normal(3)), taped(tf.sin)(normal(3)))


def test_a_rule_supplies_a_missing_gradient():
    supplied = loopgrad.override_gradients(no_gradient, {"TruncateMod": lambda op, grad: (7 * grad, None)})
    assert_close(gradient(lambda xs: loopgrad.map_loop(supplied, xs), normal(3)), np.full(3, 7))


# The C interface compiles in a fraction of the time that the C++ headers take.
SOURCE = """
#include <cstring>
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

static void KeepFirst(void*, TF_OpKernelContext* context) {
  TF_Status* status = TF_NewStatus();
  TF_Tensor* input;
  TF_GetInput(context, 0, &input, status);
  int64_t length = TF_TensorElementCount(input);
  TF_Tensor* output = TF_AllocateOutput(context, 0, TF_FLOAT, &length, 1, 4 * length, status);
  std::memset(TF_TensorData(output), 0, 4 * length);
  std::memcpy(TF_TensorData(output), TF_TensorData(input), 4);
  TF_DeleteTensor(input);
  TF_DeleteTensor(output);
  TF_DeleteStatus(status);
}

static bool Register(const char* name, bool stateful) {
  TF_Status* status = TF_NewStatus();
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  TF_OpDefinitionBuilderAddInput(op, "x: float");
  TF_OpDefinitionBuilderAddOutput(op, "y: float");
  TF_OpDefinitionBuilderSetIsStateful(op, stateful);
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, TF_ShapeInferenceContextSetUnknownShape);
  TF_RegisterOpDefinition(op, status);
  TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", nullptr, KeepFirst, nullptr), status);
  TF_DeleteStatus(status);
  return true;
}

static bool registered = Register("KeepFirst", false) && Register("KeepFirstStatefully", true);
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    compiler = shutil.which("c++")
    if compiler is None:
        pytest.skip("There is no C++ compiler (c++) on the path to build the op with.")
    folder = tmp_path_factory.mktemp("op")
    source, library = folder / "keep_first.cc", folder / "keep_first.so"
    source.write_text(SOURCE)
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library, *flags], check=True)
    module = tf.load_op_library(str(library))
    tf.RegisterGradient("KeepFirst")(lambda op, grad: module.keep_first(grad))
    return module


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_a_compiled_op_with_a_registered_gradient_works_in_a_body(compiled, mode):
    def program(lib, xs):
        return lib.scan(lambda h, x: (compiled.keep_first(tf.sin(h + x)), h), xs[0], xs, checkpoints=2)

    agrees(program, normal(4, 3, dtype=np.float32), mode=mode, tolerance=1e-5)


@pytest.mark.slow
def test_checking_a_compiled_op(compiled):
    def fn(xs, repeats):
        return loopgrad.map_loop(compiled.keep_first, xs) * tf.cast(repeats, tf.float32)

    report = loopgrad.check_gradients(fn, normal(2, 3, dtype=np.float32), tf.constant(2))
    assert re.search(r"xs.*\d\.\d+.*\d\.\d+", str(report))
    assert re.search(r"repeats.*no gradient", str(report))


@pytest.mark.slow
def test_a_compiled_stateful_op_is_refused(compiled):
    with pytest.raises(loopgrad.LoopgradError, match=r"KeepFirstStatefully op at .*test_override.py:\d+"):
        loopgrad.map_loop(lambda x: compiled.keep_first_statefully(x), tf.ones([2, 3]))
