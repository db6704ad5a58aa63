"""Code that has no loop, as it is and under `convert`, beside the same code in JAX and under `torch.compile`.

python -m benchmarks.dense [--small] [NAME ...]
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.contests import Contender, Contest, Prepared
from benchmarks.frameworks import SOFTENING


def inputs_of(name: str, length: int, classes: int = 0, times_the_pairs: int = 1) -> list[np.ndarray]:
    """Make a workload's arguments. All that are floats get a gradient."""
    random = np.random.default_rng(0)
    length, classes = (round(size * times_the_pairs**0.5) for size in (length, classes))

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    if name == "dense_energy":
        return [normal(length, 3)]
    if name == "dense_attention":
        return [normal(length, 4, 64) for _ in range(3)]
    return [
        normal(8, length, 64),
        normal(64, classes) / 8,
        random.integers(0, classes, (8, length), np.int32),
    ]


def dense_energy(p: tf.Tensor) -> tf.Tensor:
    r2 = tf.reduce_sum((p[:, None] - p) ** 2, -1) + SOFTENING
    return tf.reduce_sum(tf.exp(-r2) * tf.math.rsqrt(r2))


def dense_attention(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
    positions = tf.range(q.shape[0])
    scores = tf.einsum("qhd,khd->hqk", q, k) / 8
    weights = tf.nn.softmax(tf.where(positions[:, None] >= positions, scores, -1e9))
    return tf.reduce_sum(tf.einsum("hqk,khd->qhd", weights, v) ** 2)


def dense_head(features: tf.Tensor, kernel: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, features @ kernel))


LOSSES = {loss.__name__: loss for loss in (dense_energy, dense_attention, dense_head)}


def in_tensorflow(name: str, decorate: Callable[..., Any], xla: bool = False, **sizes: int) -> Prepared:
    """The tape is in a `tf.function`, around the call of the loss."""
    loss = decorate(LOSSES[name])

    @tf.function(autograph=False, jit_compile=xla)
    def gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        sources = [tensor for tensor in inputs if tensor.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            value = loss(*inputs)
        return [value, *tape.gradient(value, sources)]

    return Prepared(partial(gradients, *map(tf.constant, inputs_of(name, **sizes))))


def _peer_loss(name: str, xp: Any, rsqrt: Any, softmax: Any, cross_entropy: Any, *inputs: Any) -> Any:
    """Compute the same with the module `xp`, which is like NumPy."""
    if name == "dense_energy":
        r2 = ((inputs[0][:, None] - inputs[0]) ** 2).sum(-1) + SOFTENING
        return (xp.exp(-r2) * rsqrt(r2)).sum()
    if name == "dense_attention":
        q, k, v = inputs
        positions = xp.arange(q.shape[0])
        scores = xp.where(positions[:, None] >= positions, xp.einsum("qhd,khd->hqk", q, k) / 8, -1e9)
        return (xp.einsum("hqk,khd->qhd", softmax(scores, -1), v) ** 2).sum()
    logits = inputs[0] @ inputs[1]
    return cross_entropy(logits.reshape(-1, logits.shape[-1]), inputs[2].reshape(-1))


def in_jax(name: str, **sizes: int) -> Prepared:
    import jax
    import jax.numpy as jnp

    def cross_entropy(logits: Any, labels: Any) -> Any:
        return (jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]).mean()

    inputs = [jnp.asarray(array) for array in inputs_of(name, **sizes)]
    loss = partial(_peer_loss, name, jnp, jax.lax.rsqrt, jax.nn.softmax, cross_entropy)
    sources = [i for i, array in enumerate(inputs) if array.dtype == np.float32]
    compiled = jax.jit(jax.value_and_grad(loss, sources)).lower(*inputs).compile()
    scratch = compiled.memory_analysis().temp_size_in_bytes
    return Prepared(lambda: jax.block_until_ready(compiled(*inputs)), least_bytes=scratch)


def in_torch(name: str, **sizes: int) -> Prepared:
    import torch

    arrays = inputs_of(name, **sizes)
    inputs = [
        torch.tensor(x, requires_grad=True) if x.dtype == np.float32 else torch.tensor(x).long()
        for x in arrays
    ]
    functions = torch.rsqrt, torch.softmax, torch.nn.functional.cross_entropy
    loss = torch.compile(partial(_peer_loss, name, torch, *functions))

    def gradients() -> list[Any]:
        value = loss(*inputs)
        return [value.detach(), *torch.autograd.grad(value, [x for x in inputs if x.requires_grad])]

    return Prepared(gradients)


def _contest(name: str, full: dict[str, int], small: dict[str, int]) -> Contest:
    converted = partial(in_tensorflow, name, loopgrad.convert)
    contenders = {
        "As it is": Contender(partial(in_tensorflow, name, tf.function)),
        "As it is, XLA": Contender(partial(in_tensorflow, name, tf.function, True)),
        "Converted": Contender(converted),
        "Converted, ten times the pairs": Contender(
            partial(converted, times_the_pairs=10), is_compared=False
        ),
        "JAX": Contender(partial(in_jax, name), "jax"),
        "torch.compile": Contender(partial(in_torch, name), "torch"),
    }
    return Contest(contenders, full, small)


CONTESTS = {
    "dense_energy": _contest("dense_energy", {"length": 5000}, {"length": 20}),
    "dense_attention": _contest("dense_attention", {"length": 3072}, {"length": 8}),
    "dense_head": _contest("dense_head", {"length": 512, "classes": 32768}, {"length": 3, "classes": 70}),
}

if __name__ == "__main__":
    contests.main(CONTESTS, "dense", __doc__)
