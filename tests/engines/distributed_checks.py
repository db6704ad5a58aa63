"""Run as a process of its own, since devices and clusters are set up before TensorFlow starts.

With "mirrored" it checks two logical CPUs. With "worker" it is one of two workers, as TF_CONFIG says.
"""

import functools
import os
import sys
from unittest import mock

import numpy as np
import tensorflow as tf
from forcing import forced
from harness import LOOPS, REDUCERS, Plain, assert_close, normal, taped

import loopgrad
from loopgrad._convert.recomputing.rewiring import Rewiring


def shared_range(strategy):
    """Eleven rows in chunks of two: uneven shares, a short chunk, and a tie across replicas."""
    x = tf.concat([normal(10, 2), normal(10, 2)[:1]], 0) * ([[9]] + [[1]] * 9 + [[9]])
    with strategy.scope():
        w = tf.Variable(normal(2, 2))

    def program(lib, x):
        reduction = {name: name for name in REDUCERS}
        results = lib.reduce_loop(
            lambda rows: dict.fromkeys(REDUCERS, rows @ w),
            x,
            reduction=reduction,
            chunk_size=2,
            strategy=strategy,
        )
        # One slice leaves a replica with nothing.
        return results, lib.reduce_loop(lambda row: tf.reduce_sum(row * w) ** 2, x[:1], strategy=strategy)

    expected = taped(lambda x: program(Plain, x), [w], order=2)(x)
    for wrap in (lambda f: f, tf.function):
        assert_close(wrap(taped(lambda x: program(loopgrad, x), [w], order=2))(x), expected)


def inside_run(strategy):
    with strategy.scope():
        w = tf.Variable(1.0)
        norm, dropout = tf.keras.layers.BatchNormalization(momentum=0.9), tf.keras.layers.Dropout(0.5)
        norm.build([None, 1])

    def noise():
        norm(tf.ones([4, 1]), training=True)
        return w * tf.nn.dropout(dropout(tf.ones([64]), training=True), 0.5)

    def step():
        with tf.GradientTape(persistent=True) as tape:
            results = [
                loopgrad.reduce_loop(lambda _: noise(), 2),
                loopgrad.map_loop(lambda _: noise(), 2),
                loopgrad.scan(lambda h, _: (h + noise(), None), tf.zeros([64]), 2)[0],
                loopgrad.while_loop(
                    lambda i, h: i < 2, lambda i, h: (i + 1, h + noise()), (0, tf.zeros([64]))
                )[1],
                loopgrad.recompute(noise)(),
            ]
        return results, [tape.gradient(result, w) for result in results]

    for calls, wrap in enumerate((lambda f: f, tf.function), 1):
        first, second = strategy.experimental_local_results(wrap(lambda: strategy.run(step))())
        for results, gradients in (first, second):
            np.testing.assert_allclose(gradients, [np.sum(result) for result in results], rtol=1e-5)
        assert not any(np.array_equal(mine, other) for mine, other in zip(first[0], second[0]))
        for replica in strategy.experimental_local_results(norm.moving_mean.value):
            np.testing.assert_allclose(replica, 1 - 0.9 ** (9 * calls), rtol=1e-5)


def inside_fit(strategy):
    class Rows(tf.keras.layers.Layer):
        def build(self, shape):
            self.block = tf.keras.Sequential(
                [tf.keras.layers.Dense(4), tf.keras.layers.BatchNormalization(), tf.keras.layers.Dropout(0.1)]
            )
            self.block.build(shape)

        def call(self, x, training=False):
            return loopgrad.reduce_loop(lambda _: self.block(x, training=training), 3, reduction="mean")

    tf.keras.utils.set_random_seed(0)
    x = normal(64, 4, dtype=np.float32).numpy()
    with strategy.scope():
        model = tf.keras.Sequential([tf.keras.Input([4]), Rows()])
        model.compile(tf.keras.optimizers.Adam(0.05), "mse")
    losses = model.fit(x, x, batch_size=32, epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3, losses


def ready_made_parts(strategy):
    """Two replicas with half a batch each train as stock Keras does with the whole of it."""
    keras = tf.keras

    class Model(keras.Model):
        def __init__(self, ours):
            super().__init__()
            rnn, block = loopgrad.keras.RNN if ours else keras.layers.RNN, keras.layers.Dense(4, "tanh")
            self.ours, self.embedding = ours, keras.layers.Embedding(9, 4)
            self.rnn = rnn(keras.layers.LSTMCell(4), return_sequences=True)
            self.block = loopgrad.keras.Recompute(block) if ours else block

        def call(self, tokens):
            return self.block(self.rnn(self.embedding(tokens)))

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            table = self.embedding.embeddings
            if self.ours:
                return loopgrad.losses.linear_cross_entropy(
                    y_pred, table, y, transpose_kernel=True, chunk_size=5
                )
            return keras.losses.SparseCategoricalCrossentropy(True)(
                y, tf.matmul(y_pred, table, transpose_b=True)
            )

    def built(ours):
        model = Model(ours)
        model(tokens[:, :-1])
        model.compile(keras.optimizers.SGD(1.0))
        return model

    tokens = np.random.default_rng(0).integers(9, size=(8, 7))
    stock = built(False)
    with strategy.scope():
        shared = built(True)
    shared.set_weights(start := stock.get_weights())
    for model in (stock, shared):
        model.fit(tokens[:, :-1], tokens[:, 1:], batch_size=4, epochs=2, shuffle=False, verbose=0)
    assert_close(shared.get_weights(), stock.get_weights(), 1e-5)
    assert all(np.abs(new - old).max() > 1e-5 for new, old in zip(stock.get_weights(), start))


def noisy_layers(strategy):
    keras = tf.keras
    keras.utils.set_random_seed(0)
    with strategy.scope():
        norm = keras.layers.BatchNormalization(momentum=0.9)
        block = keras.Sequential([norm, keras.layers.Dropout(0.1)])
        cell = keras.layers.GRUCell(8, dropout=0.1, recurrent_dropout=0.1)
        layers = [loopgrad.keras.Recompute(block), loopgrad.keras.RNN(cell), keras.layers.Dense(2)]
        model = keras.Sequential([keras.Input([5, 2]), *layers])
        model.compile(keras.optimizers.Adam(0.05), "mse")
    # Each sequence has the mean 1, so every batch has it.
    x = normal(32, 5, 2, dtype=np.float32).numpy()
    x += 1 - x.mean(1, keepdims=True)
    losses = model.fit(x, x[:, -1], batch_size=16, epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3, losses
    np.testing.assert_allclose(norm.moving_mean.numpy(), 1 - 0.9**20, rtol=1e-4)


def converted(strategy):
    with strategy.scope():
        w = tf.Variable(normal(2))

    def step():
        xs = normal(3000, 2) * tf.cast(
            1 + tf.distribute.get_replica_context().replica_id_in_sync_group, w.dtype
        )
        return taped(lambda: tf.foldl(lambda h, x: tf.sin(h * w + x), xs), [w])()

    def run():
        return strategy.experimental_local_results(strategy.run(step))

    assert_close(loopgrad.convert(run, strict=True)(), tf.function(run)())
    assert [loop.body_runs for loop in loopgrad.explain(loopgrad.convert(run)).loops] == [5998] * 2


def transformer(strategy):
    """Two replicas, each with half the batch, reach the weights and the figures of one."""
    text, found = np.random.default_rng(0).integers(5, size=(4, 7)), []
    for scope in strategy.scope(), tf.distribute.get_strategy().scope():
        with scope:
            tf.keras.utils.set_random_seed(0)
            tokens, labels = (tf.keras.Input([6], dtype="int32") for _ in range(2))
            hidden = tf.keras.layers.Embedding(5, 4)(tokens)
            hidden = loopgrad.keras.MultiHeadAttention(2, 2)(hidden, hidden, use_causal_mask=True)
            model = tf.keras.Model([tokens, labels], loopgrad.keras.LinearCrossEntropy(5)(hidden, labels))
            model.compile(tf.keras.optimizers.SGD(1.0))
        history = model.fit([text[:, :-1], text[:, 1:]], batch_size=4, shuffle=False, verbose=0).history
        found.append([history, model.get_weights()])
    assert_close(*found, 1e-5)


def on_the_second_device():
    """The gradient is taken outside the scope, and has to be computed inside it."""

    def with_gradient(loop, x):
        with tf.GradientTape() as tape, tf.device("CPU:1"):
            tape.watch(x)
            y = LOOPS[loop](loopgrad, tf.sin, x) if loop in LOOPS else loopgrad.recompute(tf.sin)(x)
        return tape.gradient(y, x)

    for loop in ("map_loop", "recompute"):
        assert with_gradient(loop, tf.ones([3])).device.endswith("CPU:1")
    for loop in (*LOOPS, "recompute"):
        graph = tf.function(with_gradient).get_concrete_function(loop, tf.ones([3])).graph
        devices = [op.device for op in graph.get_operations() if op.type.endswith("PartitionedCall")]
        assert devices == ["/device:CPU:1"] * 2, devices


def recomputed(strategy):
    """A deep network whose replicas synchronize in each layer, converted as a whole and in each replica."""
    with strategy.scope():
        w = tf.Variable(normal(4, 4))

    def network(synchronizes):
        replica = tf.distribute.get_replica_context()
        x = normal(4, 4) + tf.cast(replica.replica_id_in_sync_group, tf.float64)
        for _ in range(9):
            x = tf.sin(x @ w)
            x -= replica.all_reduce("MEAN", x) / 2 if synchronizes else 0
        return x

    def step(function):
        return lambda: strategy.experimental_local_results(strategy.run(taped(function, [w])))

    whole = step(lambda: network(True))
    with forced("recomputing"):
        pairs = [
            (wrap(whole), tf.function(step(wrap(lambda: network(False)))))
            for wrap in (loopgrad.convert, tf.function)
        ]
        for converted, plain in zip(*pairs):
            assert_close(converted(), plain())
            assert any(plan.stretches for plan in loopgrad.explain(converted).recomputations)


def whole_step(strategy):
    import tf_keras

    tokens = np.random.default_rng(0).integers(0, 12, (8, 5))

    def fitted(keras, convert):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            layers = [keras.layers.Dense(4, "tanh") for _ in range(4)]
            first = keras.Input([5], dtype="int32"), keras.layers.Embedding(12, 4)
            model = keras.Sequential([*first, *layers, keras.layers.Dense(12)])
            model.compile(keras.optimizers.SGD(0.3, 0.5), keras.losses.SparseCategoricalCrossentropy(True))
        history = convert(model).fit(tokens, tokens[:, ::-1], 4, epochs=2, shuffle=False, verbose=0).history
        return history, model.get_weights()

    for keras, limit in (tf.keras, None), (tf.keras, "1MB"), (tf_keras, None):
        spy = mock.patch.object(Rewiring, "write", autospec=True, side_effect=Rewiring.write)
        with forced("recomputing", "splitting", sliced_bytes=480), spy as write:
            found = fitted(keras, functools.partial(loopgrad.keras.convert, memory_limit=limit))
        assert write.called or limit
        assert_close(found, fitted(keras, lambda model: model), 1e-4)


def lose_a_worker(strategy):
    if strategy.cluster_resolver.task_id == 1:
        os._exit(0)
    try:
        total = loopgrad.reduce_loop(tf.sin, tf.ones([8]), strategy=strategy)
    except tf.errors.OpError:
        print("got an error", flush=True)
        os._exit(0)
    raise AssertionError(f"got the partial sum {total}")


if __name__ == "__main__":
    if sys.argv[1] == "mirrored":
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        mirrored = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
        for check in (
            shared_range,
            inside_run,
            inside_fit,
            ready_made_parts,
            noisy_layers,
            converted,
            transformer,
            recomputed,
            whole_step,
        ):
            check(mirrored)
        on_the_second_device()
    else:
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=60)
        workers = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        shared_range(workers)
        print("agreed", flush=True)
        workers.reduce("sum", workers.run(lambda: tf.ones([])), axis=None)
        lose_a_worker(workers)
