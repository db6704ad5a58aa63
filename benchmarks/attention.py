"""Attention beside Keras's dense and PyTorch's fused one, and a training step of a stock Keras transformer.

python -m benchmarks.attention [--small] [NAME ...]
"""

from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.contests import Contender, Contest, Prepared


def _operands(tokens: int, heads: int, size: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((3, 1, tokens, heads, size), np.float32)


def in_tensorflow(
    ours: bool, xla: bool, is_causal: bool, tokens: int, times_as_long: int = 1, **sizes: int
) -> Prepared:
    attend = loopgrad.attention if ours else keras.ops.dot_product_attention

    @tf.function(jit_compile=xla, autograph=False)
    def gradients(*operands: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(operands)
            loss = tf.reduce_sum(tf.square(attend(*operands, is_causal=is_causal)))
        return tape.gradient(loss, operands)

    return Prepared(partial(gradients, *map(tf.constant, _operands(times_as_long * tokens, **sizes))))


def in_torch(is_causal: bool, **sizes: int) -> Prepared:
    import torch

    operands = [torch.tensor(array, requires_grad=True) for array in _operands(**sizes)]

    def gradients() -> Any:
        by_head = (operand.transpose(1, 2) for operand in operands)
        output = torch.nn.functional.scaled_dot_product_attention(*by_head, is_causal=is_causal)
        return torch.autograd.grad(output.square().sum(), operands)

    return Prepared(gradients)


def transformer(
    ours: bool, xla: bool, tokens: int, layers: int, heads: int, size: int, classes: int
) -> Prepared:
    """Causal, with the norms first, and a feed-forward part four times as wide."""
    keras.utils.set_random_seed(0)
    width, inputs = heads * size, [keras.Input([tokens], batch_size=1, dtype="int32") for _ in range(2)]
    hidden = keras.layers.Embedding(classes, width)(inputs[0])
    for _ in range(layers):
        normed = keras.layers.LayerNormalization()(hidden)
        hidden += keras.layers.MultiHeadAttention(heads, size)(normed, normed, use_causal_mask=True)
        wide = keras.layers.Dense(4 * width, "relu")(keras.layers.LayerNormalization()(hidden))
        hidden += keras.layers.Dense(width)(wide)
    hidden = keras.layers.LayerNormalization()(hidden)
    text = tf.constant(np.random.default_rng(0).integers(classes, size=(1, tokens + 1), dtype=np.int32))
    data: Any = text[:, :-1], text[:, 1:]
    if ours:
        model = keras.Model(inputs, loopgrad.keras.LinearCrossEntropy(classes)(hidden, inputs[1]))
        loopgrad.keras.convert(model).compile(keras.optimizers.SGD(0.1), jit_compile=xla)
        data = (data,)
    else:
        model = keras.Model(inputs[0], keras.layers.Dense(classes)(hidden))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"], jit_compile=xla)
    start = model.get_weights()
    # The step that `fit` runs, without the input pipeline, whose buffers are no part of the comparison.
    step = tf.function(model.train_step, jit_compile=xla)
    return Prepared(
        lambda: float(step(data)["loss"]),
        lambda _: [new - old for new, old in zip(model.get_weights(), start)],
    )


def _attention(is_causal: bool) -> Contest:
    ours = partial(in_tensorflow, True, False, is_causal)
    contenders = {
        "Keras": Contender(partial(in_tensorflow, False, False, is_causal)),
        "Keras, XLA": Contender(partial(in_tensorflow, False, True, is_causal)),
        "PyTorch, fused": Contender(partial(in_torch, is_causal), "torch"),
        "loopgrad": Contender(ours),
    }
    if is_causal:
        contenders["Eight times as long"] = Contender(partial(ours, times_as_long=8), is_compared=False)
    return Contest(contenders, {"tokens": 4096, "heads": 4, "size": 64}, {"tokens": 9, "heads": 2, "size": 3})


CONTESTS = {
    "full": _attention(False),
    "causal": _attention(True),
    "transformer": Contest(
        {
            "Keras": Contender(partial(transformer, False, False)),
            "Keras, XLA": Contender(partial(transformer, False, True)),
            "loopgrad": Contender(partial(transformer, True, False)),
        },
        {"tokens": 4096, "layers": 4, "heads": 4, "size": 64, "classes": 16384},
        {"tokens": 9, "layers": 1, "heads": 2, "size": 3, "classes": 11},
    ),
}

if __name__ == "__main__":
    contests.main(CONTESTS, "attention", __doc__)
