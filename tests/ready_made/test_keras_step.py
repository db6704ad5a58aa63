"""`keras.convert` takes the whole training step, in Keras 3 and in tf_keras."""

import copy
import pickle

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from forcing import forced
from harness import assert_close

import loopgrad
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.recomputing.reports import WITHIN
from loopgrad._convert.split_reports import DONE
from loopgrad.keras import _small_batches

pytestmark = pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning")
PACKAGES = {"keras": keras, "tf_keras": tf_keras}
TOKENS = np.random.default_rng(0).integers(1, 12, (6, 5), np.int32)
TOKENS[::2, 3:] = 0
WEIGHTS = np.random.default_rng(1).uniform(0.5, 2, TOKENS.shape).astype(np.float32)


@pytest.fixture(autouse=True)
def rewritten(monkeypatch):
    """Force both remedies, and list the graphs that they are applied to."""
    graphs, rewrite = [], Conversion.rewrite
    monkeypatch.setattr(
        Conversion, "rewrite", lambda *x: graphs.append(tf.compat.v1.get_default_graph()) or rewrite(*x)
    )
    with forced("recomputing", "splitting", sliced_bytes=3 * 5 * 12 * 4):
        yield graphs
    tf.random.set_seed(None)


def is_split_and_recomputed(graphs):
    return any(WITHIN.of(graph) and any(each.counts for each in DONE.of(graph) or ()) for graph in graphs)


def language_model(package, kind=None):
    package.utils.set_random_seed(0)
    layers, tokens = package.layers, package.Input([None], dtype="int32")
    x = layers.Embedding(12, 4, mask_zero=True)(tokens)
    x = layers.Add()([x, layers.MultiHeadAttention(2, 2)(x, x, use_causal_mask=True)])
    for _ in range(3):
        x = layers.Dense(4, "tanh", activity_regularizer="l2")(layers.Dropout(0.2, seed=1)(x))
    return (kind or package.Model)(tokens, layers.Dense(12)(x))


def compiled(package, model, optimizer=None, **options):
    loss = package.losses.SparseCategoricalCrossentropy(from_logits=True)
    metrics = [package.metrics.SparseCategoricalAccuracy()]
    options = {"jit_compile": False, **options}
    model.compile(optimizer or package.optimizers.SGD(0.3, 0.5), loss, weighted_metrics=metrics, **options)
    return model


def fitted(model):
    options = {"sample_weight": WEIGHTS, "batch_size": 3, "epochs": 2, "shuffle": False, "verbose": 0}
    return model.fit(TOKENS, TOKENS[:, ::-1], **options).history, [
        [each.numpy() for each in part] for part in (model.trainable_weights, model.non_trainable_weights)
    ]


def as_it_is(model):
    return model


def agrees(train, **options):
    """Compare `train(convert)` with `train` of a function that changes nothing."""
    assert_close(train(lambda model: loopgrad.keras.convert(model, **options)), train(as_it_is), 2e-4)


@pytest.mark.quick_cases("keras-before")
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("name", PACKAGES)
def test_fit_splits_the_logits_and_recomputes(name, when, rewritten):
    def train(convert):
        model = language_model(package := PACKAGES[name])
        return fitted(
            compiled(package, convert(model)) if when == "before" else convert(compiled(package, model))
        )

    agrees(train)
    assert is_split_and_recomputed(rewritten)


OPTIONS = {
    "accumulation": lambda: {"optimizer": keras.optimizers.SGD(0.3, gradient_accumulation_steps=2)},
    "loss scaling": lambda: {"optimizer": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.3))},
    "several steps a call": lambda: {"steps_per_execution": 2},
    "lora": dict,
}


@pytest.mark.slow
@pytest.mark.parametrize("option", OPTIONS)
def test_the_options_of_training(option, rewritten):
    def train(convert):
        model = language_model(keras)
        if option == "lora":
            model.layers[-1].enable_lora(2)
        return fitted(convert(compiled(keras, model, **OPTIONS[option]())))

    agrees(train)
    assert is_split_and_recomputed(rewritten)


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGES)
def test_a_train_step_of_the_users_that_calls_the_parts(name, rewritten):
    package = PACKAGES[name]

    class Model(package.Model):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                x = self.layers[1](data[0])
                for layer in self.layers[4:]:
                    x = layer(x)
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(data[1], x))
            pairs = zip(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
            self.optimizer.apply_gradients([pair for pair in pairs if pair[0] is not None])
            return {"loss": loss}

    def train(convert):
        model = convert(language_model(package, Model))
        model.compile(package.optimizers.SGD(0.3), jit_compile=False)
        return fitted(model)

    agrees(train)
    assert is_split_and_recomputed(rewritten)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["function", "loop", "convert alone", "both"])
@pytest.mark.parametrize("name", PACKAGES)
def test_a_step_that_the_user_writes(name, how, rewritten):
    def train(convert):
        model = language_model(PACKAGES[name])
        is_stock = convert is as_it_is
        if how != "convert alone":
            convert(model)
        table = model.trainable_weights[-2]

        def step():
            with tf.GradientTape() as tape:
                logits = model(TOKENS[:3], training=True)
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(TOKENS[3:], logits))
                loss += tf.add_n(model.losses)
            found = tape.gradient(loss, model.trainable_weights)
            table.assign_sub(found[-2])
            return loss + sum(tf.norm(tf.convert_to_tensor(each)) for each in found)

        if how == "loop":
            return tf.function(lambda: tf.foldl(lambda total, _: total + step(), tf.zeros([2]), 0.0))()
        function = (tf.function if is_stock or how == "function" else loopgrad.convert)(step)
        return function(), function()

    agrees(train)
    assert is_split_and_recomputed(rewritten)


@pytest.mark.slow
@pytest.mark.parametrize("name", PACKAGES)
def test_the_limit_is_for_the_whole_step(name):
    def train(convert):
        return fitted(convert(compiled(PACKAGES[name], language_model(PACKAGES[name]))))

    with forced():
        with pytest.raises(loopgrad.LoopgradError, match="the gradient needs") as raised:
            train(lambda model: loopgrad.keras.convert(model, memory_limit=100))
        agrees(train, memory_limit=raised.value.needed)


@pytest.mark.parametrize("name", PACKAGES)
def test_autograph_converts_what_it_would_have(name):
    class Model(PACKAGES[name].Model):
        def train_step(self, x):
            if x > 0:
                x = -x
            return x

    class Layer(tf_keras.layers.Layer):
        call = Model.train_step

    assert tf.function(loopgrad.keras.convert(Model()).train_step)(tf.constant(2.0)) == -2
    assert tf.function(lambda x: loopgrad.keras.convert(Layer())(x))(tf.constant(2.0)) == -2


def test_a_model_that_shares_a_layer_stays_as_it_is():
    x, attention = keras.Input([5, 4]), keras.layers.MultiHeadAttention(2, 2)
    first, second = (keras.Model(x, attention(x, x)) for _ in range(2))

    def types(model):
        graph = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([3, 5, 4])).graph
        return [op.type for op in graph.get_operations()]

    stock = types(second)
    assert types(loopgrad.keras.convert(first)) != stock == types(second)


@pytest.mark.slow
def test_recompute_takes_the_layers_of_tf_keras(tmp_path):
    def built(wrap):
        tf_keras.utils.set_random_seed(0)
        layers, tokens = tf_keras.layers, tf_keras.Input([5], dtype="int32")
        x = layers.Embedding(12, 4, mask_zero=True)(tokens)
        x = wrap(layers.MultiHeadAttention(2, 2))(x, x, use_causal_mask=True)
        block = [layers.Dense(4, activity_regularizer="l2"), layers.BatchNormalization(), layers.Dense(12)]
        return compiled(tf_keras, tf_keras.Model(tokens, wrap(tf_keras.Sequential(block))(x)))

    model = built(loopgrad.keras.Recompute)
    assert_close(fitted(model), fitted(built(as_it_is)), 2e-4)
    model.save(tmp_path / "model.keras")
    assert_close(tf_keras.models.load_model(tmp_path / "model.keras")(TOKENS), model(TOKENS), 1e-6)


@pytest.mark.slow
def test_new_lengths_are_split_only_once_they_hold_much(rewritten, monkeypatch):
    def train(convert):
        model = convert(compiled(keras, language_model(keras)))
        for length in 3, 4, 5, 4, 20, 30, 3, 5:
            tokens = np.tile(TOKENS, 6)[:, :length]
            yield model.train_on_batch(tokens, tokens)
            counts.append(len(rewritten))

    counts = []
    monkeypatch.setattr(_small_batches, "_SMALL_BATCH_BYTES", 10**5)
    agrees(lambda convert: list(train(convert)))
    assert [count - counts[0] for count in counts[:8]] == [0] * 4 + [1] * 4


@pytest.mark.slow
def test_metrics_of_the_logits_leave_them_in_slices():
    def built():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [keras.Input([None], dtype="int32"), keras.layers.Embedding(12, 4), keras.layers.Dense(60)]
        )
        return compiled(keras, model, metrics=[keras.metrics.SparseTopKCategoricalAccuracy(20)])

    agrees(lambda convert: fitted(convert(built())))
    with forced():
        spec = tf.TensorSpec([512, 1024], tf.int32)
        (split,) = loopgrad.explain(loopgrad.keras.convert(built()).train_step, (spec, spec)).splits
    assert split.slices and split.predicted_bytes < split.whole_bytes / 5


@pytest.mark.slow
def test_a_converted_model_of_tf_keras_is_saved_and_copied_as_the_stock_one(tmp_path):
    model = loopgrad.keras.convert(tf_keras.Sequential([tf_keras.Input([5]), tf_keras.layers.Dense(2)]))
    model.save(tmp_path / "model")
    assert_close(tf_keras.models.load_model(tmp_path / "model")(WEIGHTS), model(WEIGHTS), 1e-6)
    (layer := tf_keras.layers.Dense(2)).build([None, 5])
    for twin in copy.deepcopy(loopgrad.keras.convert(layer)), pickle.loads(pickle.dumps(layer)):
        twin.kernel.assign(0 * twin.kernel)
        assert not np.any(twin(WEIGHTS)) and np.any(layer(WEIGHTS))
    module = tf.Module()
    module.cached = tf.Variable(1.0, caching_device="CPU:0")
    tf.saved_model.save(module, str(tmp_path / "other"))


@pytest.mark.slow
def test_a_decorated_step_is_converted_and_a_loop_with_no_gradient_is_left_quietly(rewritten):
    halved = tf.function(lambda x: tf.foldl(lambda h, _: h / 2, tf.zeros([3]), x))

    class Model(keras.Model):
        @tf.function
        def train_step(self, data):
            return {"loss": halved(super().train_step(data)["loss"])}

    agrees(lambda convert: fitted(convert(compiled(keras, language_model(keras, Model)))))
    assert is_split_and_recomputed(rewritten)


@pytest.mark.slow
def test_a_function_that_has_been_split_is_traced_again_to_be_vectorized():
    def gradients(convert):
        keras.utils.set_random_seed(0)
        model = convert(keras.Sequential([keras.Input([5]), keras.layers.Dense(64), keras.layers.Dense(1)]))
        loss = tf.function(lambda x: tf.reduce_sum(tf.sin(model(x))))
        for call in loss, lambda x: tf.vectorized_map(loss, tf.stack([x, 2 * x])):
            with tf.GradientTape() as tape:
                value = call(tf.constant(WEIGHTS))
            yield value, tape.gradient(value, model.trainable_weights)

    agrees(lambda convert: list(gradients(convert)))


def test_a_first_trace_that_makes_variables_is_not_rewritten(monkeypatch):
    graphs, split = [], Conversion.split
    monkeypatch.setattr(
        Conversion, "split", lambda *x: graphs.append(tf.compat.v1.get_default_graph()) or split(*x)
    )
    model = loopgrad.keras.convert(
        compiled(tf_keras, tf_keras.Sequential([tf_keras.layers.Embedding(12, 12)]))
    )
    model.train_on_batch(TOKENS, TOKENS)
    assert [graph.name for graph in graphs] == ["train_function"]


@pytest.mark.slow
def test_a_longer_batch_is_not_small_for_having_fewer_rows(rewritten, monkeypatch):
    monkeypatch.setattr(_small_batches, "_SMALL_BATCH_BYTES", 10**5)
    model = loopgrad.keras.convert(compiled(keras, language_model(keras)))
    model.train_on_batch(TOKENS, TOKENS)
    rewritten.clear()
    model.train_on_batch(*[TOKENS.reshape(1, -1)] * 2)
    assert rewritten


@pytest.mark.slow
def test_new_lengths_keep_the_numbers_of_a_candidate_sampler():
    class Sampled(keras.layers.Layer):
        def call(self, x):
            drawn = tf.random.uniform_candidate_sampler(tf.zeros([1, 1], tf.int64), 1, 3, True, 99, seed=1)
            return x * tf.cast(tf.reduce_sum(drawn.sampled_candidates), x.dtype)

    def train(convert):
        keras.utils.set_random_seed(0)
        model = convert(compiled(keras, keras.Sequential([keras.layers.Embedding(12, 12), Sampled()])))
        return [model.train_on_batch(TOKENS[:, :n], TOKENS[:, :n]) for n in (3, 4, 5, 3, 4)]

    agrees(train)
