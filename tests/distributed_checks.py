"""Run as a process of its own, since devices and clusters are set up before TensorFlow starts.

With "mirrored" it checks two logical CPUs. With "worker" it is one of two workers, as TF_CONFIG says.
"""

import os
import sys

import numpy as np
import tensorflow as tf
from harness import REDUCERS, Plain, assert_close, normal, taped

import loopgrad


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
        for check in (shared_range, inside_run, inside_fit):
            check(mirrored)
    else:
        options = tf.distribute.experimental.CommunicationOptions(timeout_seconds=60)
        workers = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        shared_range(workers)
        print("agreed", flush=True)
        workers.reduce("sum", workers.run(lambda: tf.ones([])), axis=None)
        lose_a_worker(workers)
