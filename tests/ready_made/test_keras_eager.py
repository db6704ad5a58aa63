"""An eager call of a converted model is the stock model's, and one with no gradient has Keras's own loops."""

import gc
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import assert_close, normal, reachable_ops, taped

import loopgrad
from loopgrad.keras import _rnn, convert

layers = keras.layers
pytestmark = pytest.mark.filterwarnings(
    "error::loopgrad.LoopgradWarning", "ignore:.*does not support masking"
)
X = normal(2, 5, 3, dtype=np.float32) * tf.sequence_mask([5, 3], dtype=tf.float32)[..., None]


@pytest.fixture(autouse=True)
def scans(monkeypatch):
    """The options of each `scan` that has stood in for a layer's loop."""
    calls, scan = [], _rnn.scan
    monkeypatch.setattr(
        _rnn, "scan", lambda *args, **options: calls.append(options) or scan(*args, **options)
    )
    with forced(AS_IF_LARGE):
        yield calls


def like_stock(make, use):
    """Assert that `use(model)` gives the same with a converted model as with a stock one. Returns that."""
    results = []
    for change in convert, lambda model: model:
        keras.utils.set_random_seed(0)
        results.append(use(change(make())))
    assert_close(*results, 1e-5)
    return results[0]


def gradients(model, loss=lambda y: y, x=X, **arguments):
    model.built or model(x)
    weights = [weight.value for weight in model.trainable_weights]
    return taped(lambda x: loss(model(x, **arguments)), weights)(x)


class Then(keras.Model):
    """A stock recurrent layer, followed by the user's own Python."""

    def __init__(self, rest):
        super().__init__()
        self.rnn, self.rest = layers.SimpleRNN(2), rest
        self.rnn.build(X.shape)
        self.built = True

    def call(self, x, training=False, **others):
        return self.rest(self, self.rnn(x), x=x, training=training, **others)


RECURRENT = {
    "LSTM": lambda: layers.LSTM(2, dropout=0.3, recurrent_dropout=0.3, return_sequences=True),
    "GRU": lambda: layers.GRU(2, go_backwards=True, activity_regularizer="l2"),
    "stateful": lambda: layers.SimpleRNN(2, stateful=True, activation=layers.LeakyReLU()),
    "Bidirectional": lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    "stacked": lambda: layers.RNN([layers.LSTMCell(2, dropout=0.2), layers.GRUCell(3)]),
    "ConvLSTM": lambda: keras.Sequential([layers.Reshape([5, 3, 1]), layers.ConvLSTM1D(2, 2, dropout=0.2)]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RECURRENT)
def test_keras_own_recurrent_layers_are_converted(name, scans):
    def make():
        return keras.Sequential([keras.Input(batch_shape=X.shape), layers.Masking(), RECURRENT[name]()])

    like_stock(make, lambda m: [gradients(m, lambda y: [y, *m.losses], training=t) for t in (True, False)])
    assert len(scans) == (4 if name == "Bidirectional" else 2)


def _with_own_activation(layer, count):
    layer.cell.activation = lambda x: tf.tanh(x) * next(count)


def _with_own_cell_call(layer, count):
    call = layer.cell.call
    layer.cell.call = lambda x, states, training=False: call(x * next(count), states)


def _with_a_penalty_at_each_step(layer, count):
    layer.cell.activity_regularizer = lambda y: tf.reduce_sum(y) * next(count)


@pytest.mark.parametrize("change", [_with_own_activation, _with_own_cell_call, _with_a_penalty_at_each_step])
def test_a_layer_with_the_users_code_runs_it_at_each_step(change, scans):
    def make():
        layer = layers.SimpleRNN(2)
        layer.build(X.shape)
        change(layer, iter(np.linspace(0.5, 1, 50).tolist()))
        return layer

    like_stock(make, lambda layer: gradients(layer, lambda y: [y, *layer.losses]))
    assert not scans
    with pytest.raises(loopgrad.LoopgradError, match=r"code of your own.*loopgrad\.convert"):
        gradients(convert(make(), strict=True))
    with pytest.warns(loopgrad.LoopgradWarning, match="code of your own"):
        gradients(convert(make(), memory_limit="1MB"))


@pytest.mark.slow
def test_the_layers_of_an_eager_call_share_its_limit(scans):
    model = keras.Sequential([layers.SimpleRNN(2, return_sequences=True), layers.SimpleRNN(2)])
    model.build(X.shape)
    gradients(convert(model, memory_limit=2_000_000))
    assert [options["memory_limit"] for options in scans] == [1_000_000] * 2


def test_a_layer_is_converted_only_under_a_tape_and_in_its_converted_model(scans):
    layer = layers.SimpleRNN(2)
    model = convert(keras.Sequential([layer]))
    model(X)
    assert not scans
    gradients(model), gradients(layer)
    assert len(scans) == 1


@pytest.mark.slow
def test_a_confident_mistake_keeps_its_loss_and_gradient():
    def make():
        head = layers.Dense(2, "softmax", kernel_initializer="zeros", bias_initializer="zeros")
        model = keras.Sequential([keras.Input(X.shape[1:]), layers.SimpleRNN(2), head])
        head.bias.assign([15, -15])
        return model

    def use(model):
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy()(np.ones(2), model(X))
        return loss, tape.gradient(loss, model.layers[-1].bias)

    assert_close(like_stock(make, use), [30, np.float32([1, -1])], 1e-5)


@pytest.mark.slow
def test_one_output_has_a_gradient_for_another_and_an_unused_head_has_none():
    def make():
        x = keras.Input(X.shape[1:])
        features = layers.SimpleRNN(2)(x)
        return keras.Model(x, [features, layers.Dense(1)(features), layers.Dense(1, name="unused")(features)])

    def use(model):
        with tf.GradientTape() as tape:
            features, score, _ = model(X)
        return tape.gradient(score, [features, model.get_layer("unused").kernel])

    for_features, for_unused = like_stock(make, use)
    assert for_features is not None and for_unused is None


@pytest.mark.slow
def test_python_runs_once_in_each_call():
    array = np.ones(2, np.float32)

    def rest(model, h, **_):
        model.total = getattr(model, "total", 0) + tf.reduce_sum(h)
        return h * random.random() * array + tf.random.normal([2]) + model.total

    def use(model):
        for seed in 1, 2:
            array[:] = seed
            tf.random.set_seed(seed)
            yield gradients(model)

    first, second = like_stock(lambda: Then(rest), lambda model: list(use(model)))
    assert not np.allclose(first[0], second[0])


@pytest.mark.slow
def test_branches_on_a_length_and_on_a_tensor():
    def rest(_, h, x, training):
        return h * (2 if x.shape[1] == 1 else 1) * (3 if training else 1)

    def use(model):
        return gradients(model, training=tf.constant(True)), gradients(model, x=X[:, :1])

    like_stock(lambda: Then(rest), use)


@pytest.mark.slow
def test_a_new_python_value_in_each_call_keeps_no_graph():
    def graphs_after(scales):
        for scale in scales:
            gradients(model, scale=scale)
        gc.collect()
        return sum(
            isinstance(each, tf.Graph) for each in gc.get_objects() if not hasattr(each, "__wrapped__")
        )

    model = convert(Then(lambda _, h, scale, **__: h * scale))
    assert graphs_after([1.0, 2.0]) >= graphs_after([3.0, 4.0, 5.0])


@pytest.mark.slow
def test_a_sublayer_keeps_its_losses():
    class Penalty(keras.Layer):
        def call(self, x):
            self.add_loss(tf.constant(5.0))
            return x

    model = convert(keras.Sequential([layers.SimpleRNN(2), Penalty()]))
    gradients(model)
    assert model.layers[1].losses == [5] == model.losses


@pytest.mark.slow
def test_with_no_gradient_the_loops_are_keras_own():
    def make():
        return keras.Sequential([keras.Input(batch_shape=X.shape), layers.LSTM(2)])

    def ops(model):
        return sorted(reachable_ops(tf.function(model).get_concrete_function(X)))

    assert ops(convert(make())) == ops(make())
    model = convert(make(), strict=True)
    assert ops(model) != ops(make())
    model.compile("sgd", "mse")
    for step, data in (model.predict_step, X), (model.test_step, (X, X[:, 0, :2])):
        assert not loopgrad_kernels(tf.function(step, autograph=False).get_concrete_function(data))
    assert loopgrad_kernels(tf.function(model.train_step).get_concrete_function((X, X[:, 0, :2])))


def loopgrad_kernels(function):
    return [
        f for f in function.graph.as_graph_def().library.function if "loopgrad_kernel" in f.signature.name
    ]


def test_a_tape_outside_a_function_gets_the_saving():
    layer = layers.SimpleRNN(2)
    layer.build(X.shape)
    function = tf.function(convert(layer))
    with tf.GradientTape():
        assert loopgrad_kernels(function.get_concrete_function(X))


@pytest.mark.quick_cases("LSTM")
@pytest.mark.parametrize("kind", ["LSTM", "attention"])
def test_tflite_takes_a_converted_model(kind):
    x = keras.Input(batch_shape=X.shape)
    model = keras.Model(x, layers.LSTM(2)(x) if kind == "LSTM" else layers.MultiHeadAttention(2, 2)(x, x))
    expected = model(X)
    content = tf.lite.TFLiteConverter.from_keras_model(convert(model)).convert()
    run = tf.lite.Interpreter(model_content=content).get_signature_runner()
    (name,) = run.get_input_details()
    assert_close(*run(**{name: X}).values(), expected, 1e-5)
