"""Deep networks and Python loops, as they are and under `convert`, beside other ways to recompute.

python -m benchmarks.deep [--small] [NAME ...]
"""

import itertools
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.contests import Contender, Contest, Prepared

# Wraps a function of tensors that is one block, or a run of steps.
Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]
# The loss, its arguments, and the variables. Without variables, the gradient is that of the arguments.
Problem = tuple[Callable[..., tf.Tensor], list[tf.Tensor], list[Any]]


def _normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def _runs(steps: int) -> list[range]:
    """Part the steps into runs of the length that suits a checkpoint by hand."""
    length = round(steps**0.5)
    return [range(start, min(start + length, steps)) for start in range(0, steps, length)]


def resnet(wrap: Wrap | None, batch: int, side: int) -> Problem:
    keras.utils.set_random_seed(0)
    model = keras.applications.ResNet50(include_top=False, weights=None, input_shape=(side, side, 3))
    ends = [model.input, *(x.output for x in model.layers if x.name.endswith(("pool1_pool", "_out")))]
    blocks = [keras.Model(*pair) for pair in itertools.pairwise(ends)] if wrap else [model]

    def loss(x: tf.Tensor) -> tf.Tensor:
        for block in blocks:
            x = (wrap or (lambda call: call))(lambda x, block=block: block(x, training=True))(x)
        return tf.reduce_mean(x**2)

    return loss, [tf.constant(_normal(batch, side, side, 3))], model.trainable_variables


def _wave_steps(xp: Any, steps: range, velocity: Any, previous: Any, u: Any) -> tuple[Any, Any, Any]:
    rows = []
    for t in steps:
        laplacian = xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u
        previous, u = u, 2 * u - previous + velocity * laplacian + 1e-4 * float(np.sin(0.1 * t))
        rows.append(u[4])
    return previous, u, xp.stack(rows)


def _wave(xp: Any, wrap: Wrap | None, steps: int, velocity: Any, u: Any) -> Any:
    previous, squared, loss = u, velocity**2, 0.0
    for run in _runs(steps) if wrap else [range(steps)]:
        previous, u, rows = (wrap or (lambda call: call))(lambda *x, run=run: _wave_steps(xp, run, *x))(
            squared, previous, u
        )
        loss += (xp.reduce_sum if xp is tf else xp.sum)(rows**2)
    return loss


def _wave_inputs(side: int) -> list[np.ndarray]:
    return [0.4 + 0.01 * _normal(side, side), _normal(side, side)[::-1].copy()]


def python_wave(wrap: Wrap | None, steps: int, side: int) -> Problem:
    velocity, u = map(tf.constant, _wave_inputs(side))
    return lambda velocity: _wave(tf, wrap, steps, velocity, u), [velocity], []


def _decoder_steps(xp: Any, steps: range, h: Any, keys: Any, query: Any, score: Any, cell: Any) -> Any:
    total, softmax, loss = *((tf.reduce_sum, tf.nn.softmax) if xp is tf else (xp.sum, xp.softmax)), 0.0
    for _ in steps:
        weights = softmax(total(xp.tanh(keys + (h @ query)[:, None]) * score, -1), -1)
        h = xp.tanh(xp.concat([h, total(weights[..., None] * keys, 1)], -1) @ cell)
        loss += total(h**2)
    return h, loss


def _decoder(xp: Any, wrap: Wrap | None, steps: int, keys: Any, *weights: Any) -> Any:
    h, loss = xp.zeros_like(keys[:, 0]), 0.0
    for run in _runs(steps) if wrap else [range(steps)]:
        h, part = (wrap or (lambda call: call))(lambda *x, run=run: _decoder_steps(xp, run, *x))(
            h, keys, *weights
        )
        loss += part
    return loss


def _decoder_inputs(length: int, width: int) -> list[np.ndarray]:
    weights = _normal(width, width), _normal(width), _normal(2 * width, width) / 2
    return [_normal(16, length, width), *(each / np.float32(width**0.5) for each in weights)]


def python_decoder(wrap: Wrap | None, steps: int, length: int, width: int) -> Problem:
    return partial(_decoder, tf, wrap, steps), list(map(tf.constant, _decoder_inputs(length, width))), []


PROBLEMS = {problem.__name__: problem for problem in (resnet, python_wave, python_decoder)}


def in_tensorflow(
    name: str, decorate: Callable[..., Any], wrap: Wrap | None = None, xla: bool = False, **sizes: int
) -> Prepared:
    """The tape is in a `tf.function`, around the call of the loss."""
    function, inputs, variables = PROBLEMS[name](wrap, **sizes)
    loss = decorate(lambda *inputs: function(*inputs))

    @tf.function(autograph=False, jit_compile=xla)
    def gradients(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(() if variables else inputs)
            value = loss(*inputs)
        return [value, *tape.gradient(value, variables or inputs)]

    return Prepared(partial(gradients, *inputs))


def with_remat_scope(name: str, **sizes: int) -> Prepared:
    """Recompute each layer but the norms. In a graph, Keras refuses their `training` keyword."""
    layers = keras.applications.ResNet50(include_top=False, weights=None).layers
    names = [layer.name for layer in layers if not isinstance(layer, keras.layers.BatchNormalization)]
    with keras.RematScope("list_of_layers", layer_names=names):
        return in_tensorflow(name, tf.function, **sizes)


def _torch_resnet(torch: Any) -> list[Any]:
    """Make the stem and the blocks of a ResNet50, as Keras has them."""
    nn = torch.nn

    def unit(taken: int, given: int, size: int, stride: int = 1) -> Any:
        return nn.Sequential(nn.Conv2d(taken, given, size, stride, size // 2), nn.BatchNorm2d(given))

    class Block(nn.Module):  # type: ignore[name-defined]
        def __init__(self, taken: int, width: int, stride: int) -> None:
            super().__init__()
            units = unit(taken, width, 1, stride), nn.ReLU(), unit(width, width, 3), nn.ReLU()
            self.branch = nn.Sequential(*units, unit(width, 4 * width, 1))
            self.shortcut = nn.Identity() if taken == 4 * width else unit(taken, 4 * width, 1, stride)

        def forward(self, x: Any) -> Any:
            return torch.relu(self.branch(x) + self.shortcut(x))

    blocks, taken = [nn.Sequential(unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))], 64
    for width, count in (64, 3), (128, 4), (256, 6), (512, 3):
        for i in range(count):
            blocks.append(Block(taken, width, 2 if width > 64 and not i else 1))
            taken = 4 * width
    return blocks


def in_torch(name: str, **sizes: int) -> Prepared:
    """Checkpoint each block."""
    import torch
    from torch.utils.checkpoint import checkpoint

    def wrap(call: Callable[..., Any]) -> Callable[..., Any]:
        return partial(checkpoint, call, use_reentrant=False)

    if name == "resnet":
        blocks = _torch_resnet(torch)
        image = torch.tensor(_normal(sizes["batch"], sizes["side"], sizes["side"], 3)).permute(0, 3, 1, 2)
        sources, inputs = [weight for block in blocks for weight in block.parameters()], [image]

        def loss(*inputs: Any) -> Any:
            return (reduce(lambda x, block: wrap(block)(x), blocks, inputs[0]) ** 2).mean()

    else:
        steps, is_wave = sizes.pop("steps"), name == "python_wave"
        inputs = list(map(torch.tensor, (_wave_inputs if is_wave else _decoder_inputs)(**sizes)))
        sources = [each.requires_grad_() for each in inputs[: 1 if is_wave else None]]
        loss = partial(_wave if is_wave else _decoder, torch, wrap, steps)

    def gradients() -> list[Any]:
        value = loss(*inputs)
        return [value.detach(), *torch.autograd.grad(value, sources)]

    return Prepared(gradients)


def _contest(name: str, full: dict[str, int], small: dict[str, int]) -> Contest:
    is_network = name == "resnet"
    contenders = {
        "As it is": Contender(partial(in_tensorflow, name, tf.function)),
        "Converted": Contender(partial(in_tensorflow, name, loopgrad.convert)),
        "tf.recompute_grad on each block": Contender(
            partial(in_tensorflow, name, tf.function, tf.recompute_grad)
        ),
        "PyTorch, checkpoints": Contender(partial(in_torch, name), "torch", is_compared=not is_network),
    }
    if is_network:
        contenders["keras.RematScope"] = Contender(partial(with_remat_scope, name))
    return Contest(contenders, full, small)


CONTESTS = {
    "resnet": _contest("resnet", {"batch": 16, "side": 160}, {"batch": 2, "side": 32}),
    "python_wave": _contest("python_wave", {"steps": 400, "side": 320}, {"steps": 4, "side": 8}),
    "python_decoder": _contest(
        "python_decoder", {"steps": 150, "length": 400, "width": 128}, {"steps": 4, "length": 5, "width": 3}
    ),
}

if __name__ == "__main__":
    contests.main(CONTESTS, "deep", __doc__)
