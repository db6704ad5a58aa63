"""A converted Keras model is the stock model."""

import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, PATHS, forced
from harness import assert_close

import loopgrad
from loopgrad._runtime import kernel

layers = keras.layers
pytestmark = pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning")
X = np.random.default_rng(0).normal(size=(6, 7, 4)).astype(np.float32)
X[::2, 5:] = 0
Y = X[:, 0, :1]


@pytest.fixture(autouse=True)
def small_loops_matter():
    with forced(AS_IF_LARGE):
        yield


class Cell(layers.Layer):
    """Its output is not its state."""

    state_size, output_size = 3, 3

    def __init__(self):
        super().__init__()
        self.dense = layers.Dense(3, activation="tanh")

    def build(self, shape):
        self.dense.build([shape[0], shape[1] + 3])

    def call(self, x, states):
        state = self.dense(tf.concat([x, states[0]], 1))
        return state * state, [state]


RECURRENT = {
    "LSTM": lambda: [layers.Masking(), layers.LSTM(3, dropout=0.3, recurrent_dropout=0.3)],
    "GRU": lambda: [layers.Masking(), layers.GRU(3, return_sequences=True, activity_regularizer="l2")],
    "SimpleRNN": lambda: [layers.SimpleRNN(3, stateful=True)],
    "Bidirectional": lambda: [
        layers.Masking(),
        layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True)),
    ],
    "ConvLSTM": lambda: [layers.Reshape([7, 4, 1]), layers.ConvLSTM1D(2, 2)],
    "custom cell": lambda: [layers.RNN(Cell())],
    "mixed precision": lambda: [layers.GRU(3, dtype="mixed_float16")],
}


def built(name):
    keras.utils.set_random_seed(0)
    first = keras.Input([7, 4], batch_size=3 if name == "SimpleRNN" else None)
    return keras.Sequential([first, *RECURRENT[name](), layers.Flatten(), layers.Dense(1)])


def fitted(model, **options):
    model.compile(keras.optimizers.SGD(0.3), "mse", **options)
    losses = model.fit(X, Y, batch_size=3, epochs=2, shuffle=False, verbose=0).history["loss"]
    return losses, model.get_weights()


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
def test_fit_gives_the_stock_weights(name):
    model = built(name)
    assert loopgrad.keras.convert(model) is model
    assert_close(fitted(model), fitted(built(name)), 3e-3 if name == "mixed precision" else 1e-5)
    # A step that is split at an unknown batch size is not compiled, and at this size only forcing splits it.
    with forced(*(path for path in PATHS if path != "splitting")):
        loops = loopgrad.explain(model, tf.TensorSpec(model.input_shape)).loops
    assert loops and all("Converted from Keras RNN." in loop.notes for loop in loops)
    assert name == "ConvLSTM" or all(loop.compiled for loop in loops)


@pytest.mark.slow
def test_eager_steps_keep_losses_and_build_their_kernels_once():
    def steps(model):
        for _ in range(3):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(X, training=True)) + tf.add_n(model.losses)
            yield loss, tape.gradient(loss, model.trainable_weights)

    model = loopgrad.keras.convert(built("GRU"))
    assert_close(list(steps(model)), list(steps(built("GRU"))), 1e-5)
    builds = kernel.kernels.builds
    list(steps(model))
    assert kernel.kernels.builds == builds


def test_a_layer_hands_on_its_mask_and_takes_stateless_values():
    layer, masked = (
        keras.Sequential([layers.SimpleRNN(2, return_sequences=True), layers.Masking()]),
        layers.Masking()(X),
    )
    expected = layer(masked)
    found = loopgrad.keras.convert(layer)(masked)
    assert_close(found, expected, 1e-5)
    assert np.all(found._keras_mask == expected._keras_mask)
    assert not np.any(
        layer.stateless_call([0 * w for w in layer.trainable_weights], layer.non_trainable_variables, masked)[
            0
        ]
    )


@pytest.mark.slow
def test_eager_calls_notice_what_has_changed():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.rnn, self.dropout, self.dense = (
                layers.SimpleRNN(9),
                layers.Dropout(0.5, seed=1),
                layers.Dense(1),
            )

        def call(self, x):
            return self.dense(self.dropout(self.rnn(x))) * (2 if x.shape[1] == 1 else 1)

    def calls(convert):
        keras.utils.set_random_seed(0)
        model = convert(Model())
        yield model(X, training=True), model(X, training=False), model(X[:, :1])
        model.dropout.rate = 0.0
        model.dense.enable_lora(1)
        with tf.GradientTape() as tape:
            y = model(X, training=True)
        yield y, tape.gradient(y, model.trainable_weights)

    assert_close(list(calls(loopgrad.keras.convert)), list(calls(lambda model: model)), 1e-5)


def test_eager_calls_of_a_functional_model():
    x = keras.Input([None, 4])
    model = keras.Model(x, layers.GRU(2, return_state=True)(x))
    expected = [model(X[:, :length]) for length in (3, 4, 5)]
    loopgrad.keras.convert(model)
    assert_close([model(X[:, :length]) for length in (3, 4, 5)], expected, 1e-5)


def test_a_model_that_works_only_eagerly():
    class Scaling(layers.Layer):
        def call(self, x):
            return x * x.numpy().max()

    assert_close(loopgrad.keras.convert(Scaling())(X), X * X.max(), 1e-6)


def test_files_are_stock_keras(tmp_path):
    model = built("LSTM")
    config = model.get_config()
    loopgrad.keras.convert(loopgrad.keras.convert(model), checkpoints=4).save(tmp_path / "model.keras")
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        assert not any(b"loopgrad" in archive.read(name) for name in archive.namelist())
    assert model.get_config() == config
    assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X), 1e-5)


def test_an_eager_call_notices_a_change_in_a_dict():
    class Scaled(layers.Layer):
        def __init__(self):
            super().__init__()
            self.options = {"scale": 1.0}

        def call(self, x):
            return tf.foldl(lambda h, row: tf.sin(h + row), x) * self.options["scale"]

    layer = loopgrad.keras.convert(Scaled())
    first = layer(X)
    layer.options["scale"] = 2.0
    assert_close(layer(X), 2 * first, 1e-6)
