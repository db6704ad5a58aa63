"""One step of `fit`, as it is and with `loopgrad.keras.convert`.

python -m benchmarks.fit [--small] [NAME ...]
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np

import loopgrad
from benchmarks import contests
from benchmarks.contests import Contender, Contest, Prepared

# A compiled model, its inputs and its labels.
Problem = tuple[Any, Any, np.ndarray]


def _tokens(length: int, classes: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, classes, (2, length), np.int32)


def _compiled(package: Any, model: Any) -> Any:
    loss = package.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(package.optimizers.SGD(0.01), loss, jit_compile=False)
    return model


class CausalAttention(keras.layers.Layer):
    """Attention as one writes it by hand."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width, self.joint, self.out = width, keras.layers.Dense(3 * width), keras.layers.Dense(width)

    def call(self, x: Any) -> Any:
        ops = keras.ops
        batch, length = ops.shape(x)[:2]
        parts = ops.split(self.joint(x), 3, -1)
        q, k, v = (ops.reshape(part, (batch, length, 4, self.width // 4)) for part in parts)
        scores = ops.einsum("bqhd,bkhd->bhqk", q, k) / (self.width // 4) ** 0.5
        is_seen = ops.arange(length)[:, None] >= ops.arange(length)
        weights = ops.softmax(ops.where(is_seen, scores, -1e9))
        return self.out(ops.reshape(ops.einsum("bhqk,bkhd->bqhd", weights, v), (batch, length, self.width)))


def transformer(package: Any, attend: Callable[[Any], Any], blocks: int, width: int, classes: int) -> Any:
    layers, tokens = package.layers, package.Input([None], dtype="int32")
    x = layers.Embedding(classes, width)(tokens)
    for _ in range(blocks):
        x = x + attend(layers.LayerNormalization()(x))
        x = x + layers.Dense(width)(layers.Dense(4 * width, "gelu")(layers.LayerNormalization()(x)))
    return _compiled(package, package.Model(tokens, layers.Dense(classes)(layers.LayerNormalization()(x))))


def gpt(blocks: int, width: int, classes: int, length: int) -> Problem:
    model = transformer(keras, lambda x: CausalAttention(width)(x), blocks, width, classes)
    return model, _tokens(length, classes), _tokens(length, classes)[:, ::-1]


def stock_attention(name: str, blocks: int, width: int, classes: int, length: int) -> Problem:
    package = importlib.import_module(name)
    package.utils.set_random_seed(0)

    def attend(x: Any) -> Any:
        return package.layers.MultiHeadAttention(4, width // 4)(x, x, use_causal_mask=True)

    model = transformer(package, attend, blocks, width, classes)
    return model, _tokens(length, classes), _tokens(length, classes)[:, ::-1]


def unet(batch: int, side: int) -> Problem:
    layers, image, skips = keras.layers, keras.Input([side, side, 3]), []

    def twice(x: Any, width: int) -> Any:
        for _ in range(2):
            x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x)))
        return x

    x = image
    for width in 16, 32, 64:
        skips.append(twice(x, width))
        x = layers.MaxPooling2D()(skips[-1])
    x = twice(x, 128)
    for width in 64, 32, 16:
        x = twice(layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()]), width)
    rng = np.random.default_rng(0)
    data = rng.standard_normal((batch, side, side, 3), np.float32), rng.integers(0, 2, (batch, side, side))
    return _compiled(keras, keras.Model(image, layers.Conv2D(2, 1)(x))), *data


def from_hub(family: str, blocks: int, width: int, classes: int, length: int) -> Problem:
    models = importlib.import_module("keras_hub").models
    sizes = {
        "vocabulary_size": classes,
        "num_layers": blocks,
        "hidden_dim": width,
        "intermediate_dim": 4 * width,
    }
    if family == "GPT2":
        backbone = models.GPT2Backbone(**sizes, num_heads=4, max_sequence_length=length)
    else:
        backbone = models.LlamaBackbone(**sizes, num_query_heads=4, num_key_value_heads=2)
    model = getattr(models, f"{family}CausalLM")(backbone=backbone, preprocessor=None)
    inputs = {"token_ids": _tokens(length, classes), "padding_mask": np.ones((2, length), np.int32)}
    return _compiled(keras, model), inputs, _tokens(length, classes)[:, ::-1]


def step(problem: Callable[..., Problem], is_converted: bool, **sizes: int) -> Prepared:
    keras.utils.set_random_seed(0)
    model, x, y = problem(**sizes)
    if is_converted:
        loopgrad.keras.convert(model)
    for shorter in (3, 5) * (problem is gpt):  # After two lengths, Keras traces for any.
        model.train_on_batch(x[:, :shorter], y[:, :shorter])
    return Prepared(partial(model.train_on_batch, x, y), lambda loss: [loss, *model.get_weights()])


def _contest(
    problem: Callable[..., Problem], needs: str, full: dict[str, int], small: dict[str, int]
) -> Contest:
    labels = {"As it is": False, "Converted": True}
    return Contest(
        {x: Contender(partial(step, problem, flag), needs) for x, flag in labels.items()}, full, small
    )


_SMALL = {"blocks": 1, "width": 8, "classes": 16, "length": 8}
_MEDIUM = {"blocks": 3, "width": 64, "classes": 4096, "length": 1024}
CONTESTS = {
    "gpt": _contest(gpt, "keras", {"blocks": 6, "width": 128, "classes": 16384, "length": 1536}, _SMALL),
    "unet": _contest(unet, "keras", {"batch": 4, "side": 192}, {"batch": 2, "side": 8}),
    "stock_attention": _contest(partial(stock_attention, "keras"), "keras", _MEDIUM, _SMALL),
    "tf_keras": _contest(partial(stock_attention, "tf_keras"), "tf_keras", _MEDIUM, _SMALL),
    "hub_gpt2": _contest(partial(from_hub, "GPT2"), "keras_hub", _MEDIUM, _SMALL),
    "hub_llama": _contest(partial(from_hub, "Llama"), "keras_hub", _MEDIUM, _SMALL),
}

if __name__ == "__main__":
    contests.main(CONTESTS, "fit", __doc__)
