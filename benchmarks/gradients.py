"""What the programs of several benchmarks are made of."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

Call = Callable[[], Any]
# Takes `tf` or `loopgrad`, and whether to be small.
Case = Callable[[Any, bool], Call]


def gradient_of(loss: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, known: bool = True) -> Call:
    spec = tf.TensorSpec(x.shape if known else [None, *x.shape[1:]], x.dtype)

    @tf.function(autograph=False, input_signature=[spec])
    def gradient(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = loss(x)
        return tf.convert_to_tensor(tape.gradient(value, x))

    return partial(gradient, x)


def normal(*shape: int) -> tf.Tensor:
    return tf.random.stateless_normal(shape, [0, len(shape)])


def seconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
