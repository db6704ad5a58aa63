"""The attention layers against Keras's own."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import assert_close, normal, reachable_ops, taped

import loopgrad

X, Y = (normal(2, n, 4, dtype=np.float32) for n in (7, 5))
PRESENT = tf.constant([[0, 1, 1, 1, 1], [1, 1, 1, 0, 0]]) > 0


@pytest.fixture(autouse=True)
def small_blocks():
    with forced(cpu_side=3, converted_bytes=0):
        yield


def pair(kind, x=X, y=Y, **options):
    """A stock layer, and one with the same weights that builds no scores."""
    if kind == "grouped":
        stock, ours = (keras.layers.GroupQueryAttention(3, 4, 2, **options) for _ in range(2))
    else:
        stock = keras.layers.MultiHeadAttention(2, 3, **options)
        ours = (loopgrad.keras if kind == "own" else keras.layers).MultiHeadAttention(2, 3, **options)
    for layer in stock, ours:
        layer.build(x.shape, y.shape)
    ours.set_weights(stock.get_weights())
    return stock, ours if kind == "own" else loopgrad.keras.convert(ours)


def results(layer, x=X, y=Y, **arguments):
    def call(x, y):
        x, y = tf.identity(x), tf.identity(y)
        if arguments.get("is_padded"):
            x._keras_mask, y._keras_mask = tf.sequence_mask([7, 4]), PRESENT
        return layer(x, y, **{name: value for name, value in arguments.items() if name != "is_padded"})

    return taped(call, [weight.value for weight in layer.trainable_weights])(x, y)


@pytest.mark.quick_cases("window-own")
@pytest.mark.parametrize("kind", ["own", "converted", "grouped"])
@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {"use_causal_mask": True}),
        ({"use_gate": True}, {"is_padded": True, "use_causal_mask": True}),
        ({"dropout": 0.3}, {"is_padded": True, "attention_mask": normal(2, 7, 5) > 0}),
        ({"sliding_window": 2}, {}),
        ({}, {"return_attention_scores": True, "is_padded": True, "use_causal_mask": True}),
    ],
    ids=["causal", "padded", "dropout", "window", "scores"],
)
def test_it_equals_the_stock_layer(kind, options, arguments):
    stock, ours = pair(kind, **options)
    assert_close(results(ours, **arguments), results(stock, **arguments), 1e-4)


@pytest.mark.quick_cases("axes2")
@pytest.mark.parametrize("axes", [None, (1,), (2,)])
def test_images(axes):
    x = normal(2, 3, 4, 2, dtype=np.float32)
    stock, ours = pair("own", x, x, attention_axes=axes)
    assert_close(results(ours, x, x), results(stock, x, x), 1e-4)


def language_model(attention):
    keras.utils.set_random_seed(0)
    tokens = keras.Input([None], dtype="int32")
    hidden = keras.layers.Embedding(9, 4, mask_zero=True)(tokens)
    hidden = keras.layers.RMSNormalization()(keras.layers.LayerNormalization()(hidden))
    hidden = attention(2, 3)(hidden, hidden, use_causal_mask=True) + hidden
    return keras.Model(tokens, keras.layers.Dense(9)(hidden))


TEXT = np.random.default_rng(0).integers(9, size=(5, 11))


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_reaches_the_same_weights(jit_compile):
    stock, ours = (language_model(keras.layers.MultiHeadAttention) for _ in range(2))
    for model in stock, loopgrad.keras.convert(ours):
        model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=jit_compile)
        model.fit(TEXT[:, :-1], TEXT[:, 1:], batch_size=3, shuffle=False, verbose=0)
    assert_close(ours.get_weights(), stock.get_weights(), 1e-5)


def test_no_tensor_has_the_length_twice():
    for model in (
        language_model(loopgrad.keras.MultiHeadAttention),
        loopgrad.keras.convert(language_model(keras.layers.MultiHeadAttention)),
    ):
        function = tf.function(model).get_concrete_function(TEXT)
        shapes = [t.shape for op in function.graph.get_operations() for t in op.outputs if t.shape.rank]
        assert max(shape.as_list().count(11) for shape in shapes) == 1 and "Softmax" not in reachable_ops(
            function
        )


@pytest.mark.slow
def test_files(tmp_path):
    stock, ours = (
        language_model(keras.layers.MultiHeadAttention),
        language_model(loopgrad.keras.MultiHeadAttention),
    )
    stock.set_weights([weight + 0.1 for weight in stock.get_weights()])
    stock.save_weights(tmp_path / "stock.weights.h5")
    ours.load_weights(tmp_path / "stock.weights.h5")
    expected = stock(TEXT)
    for model, kind in (ours, loopgrad.keras), (loopgrad.keras.convert(stock), keras.layers):
        model(TEXT)
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        assert any(type(layer) is kind.MultiHeadAttention for layer in loaded.layers)
        assert_close(loaded(TEXT), expected, 1e-5)


@pytest.mark.slow
def test_dropout_follows_the_seed_and_training():
    first, second = (loopgrad.keras.MultiHeadAttention(2, 3, dropout=0.5, seed=1) for _ in range(2))
    quiet = first(X, Y)
    second(X, Y)
    second.set_weights(first.get_weights())
    dropped = first(X, Y, training=True)
    assert np.any(dropped != quiet) and np.any(dropped != first(X, Y, training=True))
    assert_close(second(X, Y, training=True), dropped)


@pytest.mark.quick_cases("own-float32-5-0.0001")
@pytest.mark.parametrize(
    ("kind", "dtype", "length", "tolerance"),
    [
        ("own", "float32", 5, 1e-4),
        ("grouped", "float32", 8, 1e-4),
        ("converted", "float64", 5, 1e-5),
        ("converted", "float16", 7, 3e-2),
    ],
)
def test_dropout_drops_the_weights_that_the_stock_layer_drops(kind, dtype, length, tolerance):
    x, y = (normal(2, n, 4, dtype=dtype) for n in (7, length))
    stock, ours = pair(kind, x, y, dropout=0.3, seed=1, dtype=dtype)
    with forced(cpu_side=4, converted_bytes=0):
        for _ in range(2):
            assert_close(results(ours, x, y, training=True), results(stock, x, y, training=True), tolerance)


@pytest.mark.slow
def test_dropout_over_axes_that_are_not_in_order():
    grid = normal(2, 2, 3, 4, dtype=np.float32)
    stock, ours = pair("own", grid, grid, dropout=0.3, seed=1, attention_axes=(2, 1))
    assert_close(ours(grid, grid, training=True), stock(grid, grid, training=True), 1e-4)


def test_in_recompute():
    stock, ours = pair("own")
    assert_close(
        results(loopgrad.keras.Recompute(ours), is_padded=True), results(stock, is_padded=True), 1e-4
    )


@pytest.mark.quick_cases("softmax-MultiHeadAttention0")
@pytest.mark.parametrize("parent", [keras.layers.MultiHeadAttention, loopgrad.keras.MultiHeadAttention])
@pytest.mark.parametrize("change", ["softmax", "scale"])
def test_a_subclass_keeps_its_meaning(parent, change):
    def changed(parent):
        class Sharp(parent):
            def _masked_softmax(self, scores, attention_mask=None):
                return super()._masked_softmax(5 * scores, attention_mask)

        keras.utils.set_random_seed(0)
        layer = (Sharp if change == "softmax" else parent)(2, 3, dropout=0.1)
        layer._inverse_sqrt_key_dim = 2.0
        return layer

    expected = changed(keras.layers.MultiHeadAttention)(X, Y)
    assert_close(loopgrad.keras.convert(changed(parent))(X, Y), expected, 1e-5)


@pytest.mark.slow
def test_one_memory_for_the_batch_and_a_mask_of_signs():
    stock, ours = pair("converted", dropout=0.1)
    assert_close(results(ours, X, Y[:1]), results(stock, X, Y[:1]), 1e-4)
    stock, ours = pair("grouped", dropout=0.1)
    signs = tf.sign(normal(2, 7, 5, dtype=np.float32))
    assert_close(results(ours, attention_mask=signs), results(stock, attention_mask=signs), 1e-4)


@pytest.mark.slow
def test_norms_and_projections_are_recomputed():
    x = hidden = keras.Input([None, 256])
    for _ in range(4):
        normed = keras.layers.LayerNormalization()(hidden)
        hidden += keras.layers.MultiHeadAttention(4, 64)(normed, normed, use_causal_mask=True)
    with forced():
        report = loopgrad.explain(
            loopgrad.keras.convert(keras.Model(x, hidden)), tf.TensorSpec([2, 2048, 256])
        )
    (plan,) = report.recomputations
    assert (
        sum(bool(each.slices) for each in report.splits) == 4
        and plan.predicted_bytes < 0.75 * plan.plain_bytes
    )


@pytest.mark.quick_cases("softmax-before")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", ["_compute_attention", "_masked_softmax", "softmax"])
def test_a_method_that_is_replaced_on_one_layer_runs(name, when):
    def replace(layer):
        owner, attribute = (layer._softmax, "call") if name == "softmax" else (layer, name)
        method = getattr(owner, attribute)
        setattr(owner, attribute, lambda inputs, *args, **kwargs: method(3 * inputs, *args, **kwargs))

    stock, ours = (pair("own")[0] for _ in range(2))
    ours.set_weights(stock.get_weights())
    if when == "after":
        loopgrad.keras.convert(ours)(X, Y)
    replace(stock), replace(ours)
    assert_close(results(loopgrad.keras.convert(ours), is_padded=True), results(stock, is_padded=True), 1e-4)


class SelfAttention(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention = keras.layers.MultiHeadAttention(2, 3)

    def build(self, shape):
        self.attention.build([shape[0], shape[1], 1], [shape[0], shape[1], 1])

    def call(self, x):
        return self.attention(x[..., None], x[..., None])[..., 0]

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.slow
@pytest.mark.parametrize("inner", [keras.layers.LayerNormalization, SelfAttention])
def test_a_layer_that_keras_vectorizes_keeps_its_gradient(inner):
    def gradients(convert):
        keras.utils.set_random_seed(0)
        x = keras.Input([None, 4])
        y = keras.layers.TimeDistributed(inner())(keras.layers.MultiHeadAttention(2, 3)(x, x))
        model = convert(keras.Model(x, y))
        function = taped(model, [weight.value for weight in model.trainable_weights])
        return tf.function(function, input_signature=[tf.TensorSpec([None, None, 4])])(X)

    assert_close(gradients(loopgrad.keras.convert), gradients(lambda model: model), 1e-4)


@pytest.mark.parametrize("kind", ["own", "converted"])
def test_an_override_reaches_the_softmax(kind):
    def overridden(layer):
        return taped(loopgrad.override_gradients(lambda x: layer(x, Y), {"Softmax": lambda op, grad: grad}))(
            X
        )

    assert_close(*map(overridden, pair(kind)), 1e-4)


@pytest.mark.slow
def test_one_example_serves_a_batch_whose_size_is_unknown():
    stock, ours = pair("own")
    function = tf.function(lambda x, y: ours(x, y), input_signature=[tf.TensorSpec([None, None, 4])] * 2)
    for x, y in (X, Y[:1]), (X[:1], Y), (X, Y):
        expected = taped(lambda x, y: stock(x + 0 * X, y + 0 * Y))(x, y)
        assert_close(taped(function)(x, y), expected, 1e-4)
