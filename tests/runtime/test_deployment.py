"""SavedModel, threads, and what a call leaves behind."""

import concurrent.futures
import gc
import json
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tensorflow as tf
from harness import Plain, assert_close, normal, taped
from programs import ARGUMENTS, PROGRAMS

import loopgrad
from loopgrad._base.tf_private import tf_gradients
from loopgrad._runtime.kernel import kernels
from loopgrad._tracing.trace import shared_derivatives as derivatives

LOADER = """
import json, sys
sys.modules["loopgrad"] = None
import tensorflow as tf
model = tf.saved_model.load(sys.argv[1])
x = tf.constant(json.loads(sys.argv[2]), tf.float64)
results = []
for function in (model.fixed, model.any_length):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
    results.append([t.numpy().tolist() for t in (y, *tape.gradient(y, [x, model.w]))])
with tf.GradientTape() as tape:
    tape.watch(x)
    y = model.noisy(x)
noisy = [y.numpy().tolist(), (x * tape.gradient(y, x)).numpy().tolist()]
print(json.dumps([results, noisy, int(model.calls)]))
"""


@pytest.mark.slow
def test_a_saved_model_differentiates_without_loopgrad(tmp_path):
    x, model = ARGUMENTS[0], tf.Module()
    model.w, model.calls = tf.Variable(ARGUMENTS[1]), tf.Variable(0)

    def loss(lib, x):
        results = tf.nest.flatten([program(lib, x, model.w) for program in PROGRAMS])
        return tf.add_n([tf.reduce_sum(y**2) for y in results if y.dtype.is_floating])

    def noisy(row):
        model.calls.assign_add(1)
        return tf.nn.dropout(row, 0.5)

    fixed, any_length = ([tf.TensorSpec([length, 2], tf.float64)] for length in (7, None))
    model.fixed = tf.function(lambda x: loss(loopgrad, x), input_signature=fixed)
    model.any_length = tf.function(lambda x: loss(loopgrad, x), input_signature=any_length)
    model.noisy = tf.function(lambda x: loopgrad.map_loop(noisy, x), input_signature=fixed)
    tf.saved_model.save(model, str(tmp_path))

    command = [sys.executable, "-c", LOADER, tmp_path, json.dumps(x.numpy().tolist())]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    results, (dropped, from_gradient), calls = json.loads(process.stdout)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loss(Plain, x)
    expected = [y, *tape.gradient(y, [x, model.w])]
    for found in results:
        assert_close([np.array(part) for part in found], expected)
    np.testing.assert_allclose(from_gradient, dropped)
    assert calls == 7


@pytest.mark.slow
def test_threads_get_their_own_gradients():
    def work(seed):
        def program(lib, x):
            total = lib.reduce_loop(lambda row: tf.reduce_sum(tf.sin(row * seed)), x)
            return total, lib.scan(lambda h, row: (tf.tanh(h + row), h), x[0], x)

        x = normal(6, 2, seed=seed)
        assert_close(*(taped(lambda x, lib=lib: program(lib, x))(x) for lib in (loopgrad, Plain)))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(work, range(8)))) == 8


def training_step(data, temperature, weight):
    with tf.GradientTape() as tape:
        loss = loopgrad.reduce_loop(
            lambda i: tf.reduce_sum(data[i] * weight) / temperature, 4, jit_compile=True
        )
        state, _ = loopgrad.scan(lambda h, i: (h + weight * data[i], None), data[0], 4, jit_compile=True)
        loss += tf.reduce_sum(state)
    return tape.gradient(loss, weight)


def test_fresh_lambdas_and_changing_numbers_build_nothing_twice():
    weight = tf.Variable(1.0, dtype=tf.float64)
    for call in range(6):
        if call == 2:  # By now the temperature has been seen to change.
            built = kernels.builds, derivatives.builds
        data, temperature = normal(4, 300, seed=call), 1.5 + call
        expected = np.sum(data) * (1 + 1 / temperature)
        np.testing.assert_allclose(training_step(data, temperature, weight), expected)
    assert (kernels.builds, derivatives.builds) == built


def test_an_eager_call_keeps_no_tensor_even_until_a_collection():
    weight, data = tf.Variable(1.0, dtype=tf.float64), normal(4, 301)
    alive = weakref.ref(data)
    gc.disable()
    try:
        training_step(data, 1.0, weight)
        del data
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_dropped_function_frees_its_graph_and_tensors():
    def make():
        data, weight = normal(4, 302), tf.Variable(1.0, dtype=tf.float64)
        function = tf.function(lambda: training_step(data, 1.0, weight))
        function()
        return [weakref.ref(thing) for thing in (data, weight, function.get_concrete_function().graph)]

    def registered():
        return [name for name in tf_gradients.ops._gradient_registry.list() if name.startswith("Loopgrad")]

    gc.collect()
    before, references = registered(), make()
    for _ in range(3):
        gc.collect()
    assert [reference() for reference in references] == [None] * 3
    assert set(registered()) <= set(before)
