"""Recurrent layers that would take cuDNN. A loop in Python stands in for its op."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from forcing import forced
from harness import assert_close, normal, reachable_ops, taped
from keras.src.backend.tensorflow import rnn

import loopgrad
from loopgrad._convert import interception

X = normal(3, 7, 2, dtype=np.float32)
MASK = tf.sequence_mask([7, 4, 2])


def cudnn_rnn(input, input_h, input_c, params, rnn_mode, sequence_lengths, **_):
    """Compute what Keras expects of `CudnnRNNV3`, for sequences that have the batch first."""
    gates, width, units = 4 if rnn_mode == "lstm" else 3, input.shape[2], input_h.shape[2]
    *kernels, biases = tf.split(params, [gates * units * width, gates * units**2, -1])
    kernels = [tf.transpose(tf.reshape(kernel, [gates * units, -1])) for kernel in kernels]
    h, c, outputs = input_h[:, 0], input_c[:, 0] if gates == 4 else input_h[:, 0], []
    for t, x in enumerate(tf.unstack(input, axis=1)):
        a, b = (tf.split(v @ w + d, gates, 1) for v, w, d in zip((x, h), kernels, tf.split(biases, 2)))
        first, second = tf.sigmoid(a[0] + b[0]), tf.sigmoid(a[1] + b[1])
        if gates == 4:
            new_c = second * c + first * tf.tanh(a[2] + b[2])
            new_h = tf.sigmoid(a[3] + b[3]) * tf.tanh(new_c)
        else:
            new_h = new_c = (1 - second) * tf.tanh(a[2] + first * b[2]) + second * h
        is_on = (t < sequence_lengths)[:, None]
        h, c = tf.where(is_on, new_h, h), tf.where(is_on, new_c, c)
        outputs.append(tf.where(is_on, new_h, 0))
    return tf.stack(outputs, 1), h[:, None], c[:, None], None, None


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(rnn, "_is_gpu_available", lambda: True)
    with forced("converting", device="GPU"):
        yield
    tf.random.set_seed(None)


def built(kind, package=keras, **options):
    package.utils.set_random_seed(0)
    layer = getattr(package.layers, kind)(4, **options)
    layer.build(X.shape)
    return layer


def reached(layer, mask=None, **options):
    function = loopgrad.convert(taped(lambda x: layer(x, mask=mask)), **options)
    return loopgrad.explain(function, X), function.get_concrete_function(X)


VARIANTS = {
    "sequences": {"return_sequences": True, "return_state": True},
    "backwards": {"return_sequences": True, "go_backwards": True},
    "last": {"zero_output_for_mask": True},
    "dropout": {"dropout": 0.5, "seed": 1},
}


@pytest.mark.quick_cases("LSTM-sequences-function", "GRU-last-eager")
@pytest.mark.parametrize("mode", ["function", "eager"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_loop_gives_what_cudnn_does(kind, variant, mode, monkeypatch):
    calls = []
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", lambda **given: calls.append(1) or cudnn_rnn(**given))

    def results(layer):
        function = taped(lambda x: layer(x, mask=MASK, training=True), layer.trainable_weights)
        return (tf.function(function) if mode == "function" else function)(X)

    found = results(loopgrad.keras.convert(built(kind, **VARIANTS[variant]), strict=True))
    assert not calls
    assert_close(found, results(built(kind, **VARIANTS[variant])), 1e-5)
    assert calls


@pytest.mark.parametrize(("limit", "stays"), [(None, True), ("1MB", True), ("30kB", False)])
def test_cudnn_stays_unless_it_takes_much_of_a_limit(limit, stays):
    report, function = reached(built("LSTM"), memory_limit=limit)
    (loop,) = report.loops
    assert ("CudnnRNNV3" in reachable_ops(function)) == stays == (loop.name == "cuDNN LSTM")
    assert loop.steps == 7 and loop.source.startswith(__file__) and loop.predicted_bytes


@pytest.mark.slow
def test_layers_share_what_cudnn_may_take():
    layers = [built("GRU") for _ in range(3)]
    report, _ = reached(lambda x, mask: sum(layer(x) for layer in layers), memory_limit="60kB")
    assert sorted(loop.name for loop in report.loops) == ["Keras RNN", "cuDNN GRU", "cuDNN GRU"]


def test_a_layer_that_insists_on_cudnn_is_reported():
    with pytest.raises(loopgrad.LoopgradError, match="use_cudnn=True"):
        reached(built("GRU", use_cudnn=True), strict=True)
    layer = loopgrad.keras.convert(built("GRU", use_cudnn=True), strict=True)
    with pytest.raises(loopgrad.LoopgradError, match="use_cudnn=True"):
        taped(layer)(X)


@pytest.mark.quick_cases("GRU-True")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_tf_keras_has_cudnn_to_swap_in_unless_the_saving_is_counted_on(kind, strict):
    report, function = reached(built(kind, tf_keras), strict=strict)
    functions = function.graph.as_graph_def().library.function
    has_cudnn = any(node.op.startswith("CudnnRNN") for each in functions for node in each.node_def)
    assert has_cudnn == ("cuDNN replaces the loop" in str(report)) == (not strict)


@pytest.mark.slow
def test_tf_keras_says_why_masked_outputs_keep_cudnn():
    with pytest.raises(loopgrad.LoopgradError, match="zero_output_for_mask=True"):
        reached(built("LSTM", tf_keras, return_sequences=True), MASK, strict=True)
    layer = built("LSTM", tf_keras, return_sequences=True, zero_output_for_mask=True)
    assert "cuDNN" not in str(reached(layer, MASK, strict=True)[0])


@pytest.mark.slow
@pytest.mark.parametrize("is_tape_inside", [False, True])
def test_the_optimizer_can_swap_a_converted_loop_of_tf_keras(is_tape_inside, monkeypatch):
    """The two implementations trade devices, and the one for a GPU gives twice the results."""
    module, layer = tf_keras.src.layers.rnn.lstm, built("LSTM", tf_keras)
    expected = taped(lambda x: 2 * layer(x), layer.trainable_weights)(X)

    def doubled(inputs, init_h, init_c, kernel, recurrent_kernel, bias, **_):
        h, c = init_h, init_c
        for x in tf.unstack(inputs, axis=1):
            i, f, g, o = tf.split(x @ kernel + h @ recurrent_kernel + bias, 4, 1)
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
        return 2 * h, 2 * h[:, None], h, c, module.gru_lstm_utils.runtime(2)

    monkeypatch.setattr(module.gru_lstm_utils, "GPU_DEVICE_NAME", "CPU")
    monkeypatch.setattr(module.gru_lstm_utils, "CPU_DEVICE_NAME", "GPU")
    monkeypatch.setattr(module, "gpu_lstm", doubled)
    with forced("converting", "recomputing", device="GPU"):
        if is_tape_inside:
            found = loopgrad.convert(taped(layer, layer.trainable_weights))(X)
        else:
            found = tf.function(taped(loopgrad.convert(lambda x: layer(x)), layer.trainable_weights))(X)
    assert_close(found, expected, 1e-5)


def test_a_layer_is_stock_while_another_thread_converts_and_afterwards():
    layer = loopgrad.keras.convert(built("LSTM", use_cudnn=False), strict=True)
    expected = taped(built("LSTM", use_cudnn=False))(X)
    with interception.hooked():
        assert_close(taped(layer)(X), expected, 1e-5)
    assert_close(taped(layer)(X), expected, 1e-5)
