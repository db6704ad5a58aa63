"""`loopgrad.keras` against the Keras layers that it stands in for."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from harness import MODES, assert_close, normal, reachable_ops, taped
from keras import layers

import loopgrad
from loopgrad.keras import RNN, Recompute

X = normal(4, 7, 3)
# Full, padded at the end, with gaps at the start and in the middle, and empty.
MASK = tf.constant([[1] * 7, [1, 1, 1, 1, 0, 0, 0], [0, 0, 1, 0, 1, 1, 0], [0] * 7]) > 0


@pytest.fixture(autouse=True)
def float64():
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    yield
    keras.config.set_floatx("float32")
    keras.config.set_dtype_policy("float32")


class Projecting(keras.Layer):
    """A cell whose output is not its state, with sublayers that are built late."""

    state_size, output_size = 5, 2

    def __init__(self, noisy=False, penalty=None):
        super().__init__()
        self.mix = layers.Dense(5, activation="tanh", activity_regularizer=penalty)
        self.project = layers.Dense(2)
        self.noise = [layers.Dropout(0.3), layers.BatchNormalization()] if noisy else []

    def build(self, shape):
        self.mix.build((None, shape[-1] + 5))
        self.project.build((None, 5))
        for layer in self.noise:
            layer.build((None, 5))

    def call(self, x, states, training=False):
        state = self.mix(tf.concat([x, states[0]], 1))
        for layer in self.noise:
            state = layer(state, training=training)
        return self.project(state), [state]


def twins(make, classes=(RNN, layers.RNN)):
    """Something made with loopgrad's layer and without it, with the same seeds and so the same weights."""
    made = []
    for cls in classes:
        keras.utils.set_random_seed(0)
        made.append(make(cls))
    return made


def with_and_without_recompute(make):
    return twins(make, (Recompute, lambda layer: layer))


def results(layer, program, args, mode="eager", order=1):
    """Values, derivatives and the state that is left."""
    weights = [weight.value for weight in layer.trainable_weights]
    assert weights
    outcome = MODES[mode](lambda *a: program(layer, *a), args, weights, order)
    return outcome, [variable.numpy() for variable in layer.non_trainable_variables]


def agree(pair, program, *args, mode="eager", order=1, tolerance=1e-9):
    actual, expected = (
        results(pair[0], program, args, mode, order),
        results(pair[1], program, args, order=order),
    )
    assert_close(actual, expected, tolerance)


def built(layer, shape=X.shape):
    layer.build(tuple(shape))
    return layer


def lstm(**options):
    return layers.LSTMCell(5, **options)


@pytest.mark.quick_cases("no mask-False-lstm")
@pytest.mark.parametrize("cell", [lstm, Projecting])
@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize(
    ("mask", "zero", "backwards"),
    [(None, False, False), (MASK, False, True), (MASK, True, False)],
    ids=["no mask", "mask backwards", "zeros"],
)
def test_rnn_masks_and_directions(cell, sequences, mask, zero, backwards):
    options = {"return_sequences": sequences, "go_backwards": backwards, "zero_output_for_mask": zero}
    pair = twins(lambda cls: built(cls(cell(), return_state=True, **options)))
    states = [normal(4, 5, seed=seed) for seed in range(len(pair[0].state_size))]
    agree(pair, lambda layer, x, *states: layer(x, initial_state=list(states), mask=mask), X, *states)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["xla", "unknown shapes"])
def test_rnn_stacked_cells_in_graphs(mode):
    def program(layer, x):
        return layer(tf.ensure_shape(x, [None, None, 3]), mask=MASK)

    cells = lambda: [lstm(), layers.GRUCell(2)]  # noqa: E731
    pair = twins(lambda cls: built(cls(cells(), return_sequences=True, return_state=True)))
    agree(pair, program, X, mode=mode)


@pytest.mark.slow
def test_rnn_second_derivatives():
    agree(twins(lambda cls: built(cls(layers.SimpleRNNCell(2)))), lambda layer, x: layer(x), X, order=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        lambda: lstm(dropout=0.3, recurrent_dropout=0.4),
        lambda: [lstm(dropout=0.3), layers.GRUCell(2, dropout=0.2, recurrent_dropout=0.4)],
        lambda: Projecting(noisy=True),
    ],
    ids=["lstm", "stacked", "dropout and batch norm layers"],
)
def test_rnn_draws_what_keras_draws(cell):
    pair = twins(lambda cls: built(cls(cell())))
    agree(pair, lambda layer, x: [layer(x, training=training) for training in (True, True, False)], X)


@pytest.mark.slow
def test_rnn_stateful():
    pair = twins(lambda cls: built(cls(lstm(), stateful=True)))
    agree(pair, lambda layer, x: [layer(x), layer(x)], X, mode="function")
    assert np.any(pair[0].states[0].numpy())


def test_rnn_whose_output_is_its_state_only_at_first():
    class Switching(layers.SimpleRNNCell):
        def call(self, x, states):
            state = super().call(x, states)[0]
            return tf.cond(tf.reduce_any(states[0] != 0), lambda: (2 * state, state), lambda: (state, state))

    agree(twins(lambda cls: built(cls(Switching(2)))), lambda layer, x: layer(x), X)


@pytest.mark.slow
@pytest.mark.parametrize("stacked", [False, True])
def test_rnn_counts_cell_losses_once_a_step(stacked):
    def program(layer, x):
        return layer(x), tf.add_n(layer.losses)

    def make(cls):
        cell = Projecting(penalty="l2")
        # A stack of one cell computes what the cell does. Only unrolled does Keras count each step once.
        return built(RNN([cell] if stacked else cell) if cls is RNN else cls(cell, unroll=True))

    agree(twins(make), program, X, mode="function")


@pytest.mark.slow
def test_rnn_stores_only_its_checkpoints():
    def trace(layer):
        weights = [weight.value for weight in built(layer).trainable_weights]
        return tf.function(taped(layer, weights)).get_concrete_function(tf.zeros([4, 101, 3], tf.float64))

    def compiled(layer):
        function = tf.function(trace(layer), jit_compile=True)
        return function.experimental_get_compiler_ir(tf.zeros([4, 101, 3], tf.float64))("hlo")

    assert "TensorListPushBack" in reachable_ops(trace(layers.RNN(lstm())))
    assert "TensorListPushBack" not in reachable_ops(trace(RNN(lstm())))
    assert "[101,4,5]" in compiled(RNN(lstm(), checkpoints="all"))
    assert "[101,4,5]" not in compiled(RNN(lstm(), checkpoints=6))


@pytest.mark.slow
def test_rnn_passes_its_memory_limit_on():
    layer = built(RNN(lstm(), memory_limit=10))
    with pytest.raises(loopgrad.LoopgradError, match="memory_limit"):
        taped(layer)(X)


def block():
    parts = [layers.Dense(6, activity_regularizer="l2", kernel_regularizer="l1"), layers.BatchNormalization()]
    return keras.Sequential([*parts, layers.Dropout(0.3), layers.Dense(3)])


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "function"])
def test_recompute_has_each_effect_once(mode):
    def program(layer, x):
        return [(layer(x, training=training), tf.add_n(layer.losses)) for training in (True, True, False)]

    agree(with_and_without_recompute(lambda wrap: built(wrap(block()))), program, X, mode=mode)


def test_recompute_runs_its_layer_again_for_the_gradient():
    def runs(layer):
        weights = [weight.value for weight in built(layer).trainable_weights]
        return reachable_ops(tf.function(taped(layer, weights)).get_concrete_function(X)).count("BiasAdd")

    assert list(map(runs, with_and_without_recompute(lambda wrap: wrap(layers.Dense(2, "tanh"))))) == [2, 1]


def test_recompute_with_several_arguments_and_their_masks():
    def program(layer, query, value):
        value = layers.Masking()(value * tf.cast(MASK[..., None], tf.float64))
        allowed = normal(4, 7, 7) > -1
        return layer(
            query, value=value, attention_mask=allowed, use_causal_mask=True, return_attention_scores=True
        )

    def make(wrap):
        layer = wrap(layers.MultiHeadAttention(2, 3))
        program(layer, X, normal(4, 7, 2))
        return layer

    agree(with_and_without_recompute(make), program, X, normal(4, 7, 2))


def test_recompute_with_nests():
    def make(wrap):
        inputs = {"a": keras.Input((7, 3)), "b": keras.Input((7, 3))}
        return wrap(keras.Model(inputs, [layers.Dense(2)(inputs["a"] * inputs["b"]), inputs["a"] + 1]))

    agree(with_and_without_recompute(make), lambda layer, a, b: layer({"a": a, "b": b}), X, 2 * X)


def test_recompute_makes_passes_and_uses_masks():
    def make(wrap):
        parts = [layers.Embedding(9, 3, mask_zero=True), layers.Dense(2), layers.GlobalAveragePooling1D()]
        return built(keras.Sequential([wrap(part) for part in parts]), (4, 7))

    tokens = tf.constant([[3, 8, 1, 0, 0, 0, 0], [2, 2, 5, 4, 7, 1, 0]] * 2)
    pair = with_and_without_recompute(make)
    agree(pair, lambda model, tokens: model(tokens), tokens)
    embedding, dense, _ = pair[0].layers
    np.testing.assert_array_equal(dense(embedding(tokens))._keras_mask, tokens > 0)


def test_recompute_leaves_casting_to_its_layer():
    keras.config.set_dtype_policy("mixed_float16")
    pair = with_and_without_recompute(lambda wrap: built(wrap(layers.Dense(2, dtype="float64"))))
    agree(pair, lambda layer, x: layer(x), X)


def test_stateless_calls():
    def make(ours):
        rnn, wrap = (RNN, Recompute) if ours else (layers.RNN, lambda layer: layer)
        return built(keras.Sequential([wrap(block()), rnn(Projecting(noisy=True))]))

    def call(model):
        variables = model.trainable_variables, model.non_trainable_variables
        output, state, losses = model.stateless_call(*variables, X, training=True, return_losses=True)
        return output, state, tf.add_n(losses), [variable.numpy() for variable in variables[1]]

    assert_close(*map(call, twins(make, (True, False))))


class Encoder(keras.Layer):
    """Keras builds this by tracing its `call` in a stateless scope."""

    def __init__(self):
        super().__init__()
        self.block, self.rnn = Recompute(block()), RNN(lstm(dropout=0.2))

    def call(self, x):
        return self.rnn(self.block(self.block(x, training=True)))


@pytest.mark.slow
def test_building_inside_another_layer():
    inputs = keras.Input((None, 3))
    model = keras.Model(inputs, Encoder()(inputs))
    assert model.output_shape == (None, 5)
    assert len(model.trainable_weights) == 9
    assert np.isfinite(model(X)).all()


def tagger(ours, both_ways, **options):
    rnn, wrap = (RNN, Recompute) if ours else (layers.RNN, lambda layer: layer)
    tokens = keras.Input((None,), dtype="int32")
    x = wrap(layers.Dense(3, "tanh"))(layers.Embedding(9, 3, mask_zero=True)(tokens))
    recurrent = rnn(lstm(dropout=0.2), **options)
    x = (layers.Bidirectional(recurrent) if both_ways else recurrent)(x)
    return keras.Model(tokens, layers.Dense(1)(x))


TOKENS = np.random.default_rng(0).integers(0, 9, (6, 8)).astype(np.int32)


@pytest.mark.slow
def test_rnn_in_bidirectional():
    def make(cls):
        return built(layers.Bidirectional(cls(layers.GRUCell(2), return_sequences=True)))

    agree(twins(make), lambda layer, x: layer(x, mask=MASK), X)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "jit_compile", "tolerance"), [("float64", True, 1e-9), ("mixed_float16", False, 1e-2)]
)
def test_fit_reaches_the_same_weights(policy, jit_compile, tolerance):
    keras.config.set_floatx("float64" if policy == "float64" else "float32")
    keras.config.set_dtype_policy(policy)

    def train(ours):
        model = tagger(ours, both_ways=False)
        start = model.get_weights()
        model.compile(keras.optimizers.SGD(0.2), "mse", jit_compile=jit_compile, auto_scale_loss=False)
        model.optimizer.build(model.trainable_weights)
        history = model.fit(TOKENS, TOKENS[:, :1] / 4, batch_size=3, epochs=2, shuffle=False, verbose=0)
        assert max(np.abs(new - old).max() for new, old in zip(model.get_weights(), start)) > 0.1
        return model.get_weights(), history.history["loss"]

    assert_close(*twins(train, (True, False)), tolerance)


def test_weight_files_are_interchangeable(tmp_path):
    ours, theirs = (built(keras.Sequential([cls([lstm(), lstm()])])) for cls in (RNN, layers.RNN))
    theirs.save_weights(tmp_path / "model.weights.h5")
    ours.load_weights(tmp_path / "model.weights.h5")
    assert_close(ours(X), theirs(X))


def run_python(code, *args, **environment):
    process = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        cwd=Path(loopgrad.__file__).parent.parent,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


LOAD = """
import sys
import loopgrad
import keras, numpy as np
model = keras.saving.load_model(sys.argv[1] + "/model.keras")
rnn = model.layers[-2].backward_layer
assert type(rnn) is loopgrad.keras.RNN and (rnn.checkpoints, rnn.memory_limit) == (3, "1GB")
assert any(type(layer) is loopgrad.keras.Recompute for layer in model.layers)
np.save(sys.argv[1] + "/output.npy", model(np.load(sys.argv[1] + "/tokens.npy")))
"""


@pytest.mark.slow
def test_keras_files_load_in_a_fresh_process(tmp_path):
    model = tagger(True, both_ways=True, checkpoints=3, memory_limit="1GB")
    model.save(tmp_path / "model.keras")
    np.save(tmp_path / "tokens.npy", TOKENS)
    run_python(LOAD, tmp_path)
    assert_close(np.load(tmp_path / "output.npy"), model(TOKENS), 1e-6)


OTHER_BACKEND = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import loopgrad
for name in loopgrad.keras.__all__:
    try:
        getattr(loopgrad.keras, name)(sys.modules["keras"].Layer() if "keras" in sys.modules else None)
    except loopgrad.LoopgradError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("hidden", "reason"), [([], "is using 'jax'"), (["jax"], "cannot be imported")])
def test_another_backend_is_refused(hidden, reason):
    if not hidden:
        pytest.importorskip("jax")
    printed = run_python(OTHER_BACKEND, *hidden, KERAS_BACKEND="jax")
    # Where Keras cannot be imported there is no model, which is all that `convert` can say.
    assert printed.count("must be a Keras model") == len(hidden)
    count = len(loopgrad.keras.__all__) - len(hidden)
    assert printed.count(reason) == printed.count("KERAS_BACKEND=tensorflow") == count


def test_recompute_refuses_a_function():
    with pytest.raises(TypeError, match=r"use loopgrad\.recompute"):
        Recompute(tf.tanh)


def test_a_moved_private_name_of_keras_is_reported(monkeypatch):
    monkeypatch.delattr(keras.layers.RNN, "_maybe_config_dropout_masks")
    with pytest.raises(loopgrad.LoopgradError, match=r"moved \(RNN._maybe_config_dropout_masks\)"):
        loopgrad.keras.RNN(keras.layers.GRUCell(2))
