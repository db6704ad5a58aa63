"""The torch.utils.checkpoint contender, and the workloads in eager PyTorch."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch._dynamo  # checkpoint imports it lazily, and importing is no part of the first call
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.frameworks import CUBIC, EULER_STEP, RESIDUAL_STEP, SOFTENING, Prepared, named
from benchmarks.workloads import Problem

Carry = tuple[Tensor, ...]
Run = Callable[..., Any]  # run(function, *args) is function(*args), checkpointed

# No workload draws random numbers, so the generator's state need not be saved.
METHODS = {"checkpoint": partial(checkpoint, use_reentrant=False, preserve_rng_state=False)}


def _sum(run: Run, body: Callable[..., Tensor], *chunks: Iterable[Tensor]) -> Tensor:
    return sum(run(body, *chunk) for chunk in zip(*chunks))


def _repeat(run: Run, step: Callable[..., Carry], carry: Carry, steps: int) -> Tensor:
    """Checkpoints segments of the square root of the length, as checkpoint_sequential would."""

    def segment(count: int, *carry: Tensor) -> Carry:
        for _ in range(count):
            carry = step(*carry)
        return carry

    size = math.isqrt(steps)
    for start in range(0, steps, size):
        carry = run(segment, min(size, steps - start), *carry)
    return carry[0].square().sum()


def energy(run: Run, points: Tensor, columns: int, chunk_size: int) -> Tensor:
    others = points[:columns]

    def body(rows: Tensor) -> Tensor:
        r2 = (rows[:, None] - others).square().sum(-1) + SOFTENING
        return (torch.exp(-r2) * r2.rsqrt()).sum()

    return _sum(run, body, points.split(chunk_size))


def xent(run: Run, hidden: Tensor, kernel: Tensor, labels: Tensor, chunk_size: int) -> Tensor:
    def body(hidden: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(hidden @ kernel, labels, reduction="sum")

    return _sum(run, body, hidden.split(chunk_size), labels.long().split(chunk_size))


def lstm(run: Run, kernel: Tensor, bias: Tensor, inputs: Tensor, state: Tensor) -> Tensor:
    # The fused kernel behind nn.LSTM takes a whole segment at a time.
    features = inputs.shape[-1]
    weights = [
        kernel[:features].T.contiguous(),
        kernel[features:].T.contiguous(),
        bias,
        torch.zeros_like(bias),
    ]
    settings = dict(
        has_biases=True, num_layers=1, dropout=0.0, train=True, bidirectional=False, batch_first=False
    )

    def segment(xs: Tensor, h: Tensor, c: Tensor) -> Carry:
        return torch.lstm(xs, (h, c), weights, **settings)[1:]

    h = c = state[None]
    for xs in inputs.split(math.isqrt(len(inputs))):
        h, c = run(segment, xs, h, c)
    return h.square().sum()


def wave(run: Run, velocity: Tensor, field: Tensor, steps: int) -> Tensor:
    squared = velocity.square()

    def step(u: Tensor, previous: Tensor) -> Carry:
        laplacian = (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)).sub(u, alpha=4)
        return torch.addcmul(2 * u - previous, squared, laplacian).sub(u**3, alpha=CUBIC), u

    return _repeat(run, step, (field, field), steps)


def tiny(run: Run, weights: Tensor, state: Tensor, steps: int) -> Tensor:
    return _repeat(run, lambda u: (u.add(torch.tanh(u @ weights), alpha=EULER_STEP),), (state,), steps)


def columns(run: Run, x: Tensor, y: Tensor) -> Tensor:
    # unbind is the idiom: it spares a whole-tensor gradient at each step.
    return _sum(run, lambda x, y: torch.exp(x + y).sum(), x.unbind(1), y.unbind(1))


def conv(run: Run, kernel: Tensor, state: Tensor, steps: int) -> Tensor:
    weight = kernel.permute(3, 2, 0, 1).contiguous(memory_format=torch.channels_last)

    def step(h: Tensor) -> Carry:
        return (h.add(torch.tanh(functional.conv2d(h, weight, padding=1)), alpha=RESIDUAL_STEP),)

    return _repeat(run, step, (state.permute(0, 3, 1, 2),), steps)


def likelihood(
    run: Run, logits: Tensor, means: Tensor, log_scales: Tensor, events: Tensor, chunk_size: int
) -> Tensor:
    offsets, inverse_scales = logits.log_softmax(0) - log_scales, torch.exp(-log_scales)

    def body(events: Tensor) -> Tensor:
        z = (events[:, None] - means) * inverse_scales
        return -offsets.sub(z.square(), alpha=0.5).logsumexp(-1).sum()

    return _sum(run, body, events.split(chunk_size))


LOSSES = {loss.__name__: loss for loss in (energy, xent, lstm, wave, tiny, columns, conv, likelihood)}


def prepare(workload: str, problem: Problem, method: Run) -> Prepared:
    on_gpu = torch.cuda.is_available()
    params, data, direction = (
        {name: torch.tensor(array, device="cuda" if on_gpu else "cpu") for name, array in arrays.items()}
        for arrays in (problem.params, problem.data, problem.direction or {})
    )
    leaves = [p.requires_grad_() for p in params.values()]

    def call() -> dict[str, Tensor]:
        value = LOSSES[workload](method, **params, **data, **problem.constants)
        gradient = torch.autograd.grad(value, leaves, create_graph=bool(direction))
        product = torch.autograd.grad(gradient, leaves, list(direction.values())) if direction else ()
        if on_gpu:
            torch.cuda.synchronize()
        results = named(value, dict(zip(params, gradient)), dict(zip(params, product)))
        return {name: result.detach() for name, result in results.items()}

    def peak_device_bytes() -> int:
        torch.cuda.reset_peak_memory_stats()
        resting = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - resting

    if not on_gpu:
        return Prepared(call, None, Tensor.numpy)
    return Prepared(call, torch.cuda.get_device_name(), lambda x: x.cpu().numpy(), peak_device_bytes)
