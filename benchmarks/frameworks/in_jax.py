"""The JAX and Equinox contenders, and the workloads in JAX."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.frameworks import CUBIC, EULER_STEP, RESIDUAL_STEP, SOFTENING, Prepared, named
from benchmarks.workloads import Problem

Array = jax.Array
Step = Callable[[Any, Any], Any]  # (carry, x) -> carry
Loop = Callable[[Step, Any, Any, int], Any]  # (step, init, xs, length) -> the last carry


def _scan(step: Step, init: Any, xs: Any, length: int, checkpoint: bool = False) -> Any:
    if checkpoint:
        # A scan already keeps XLA from merging the recomputation away, and the barrier has a cost.
        step = jax.checkpoint(step, prevent_cse=False)
    return jax.lax.scan(lambda carry, x: (step(carry, x), None), init, xs, length)[0]


def _nested(step: Step, init: Any, xs: Any, length: int, checkpoint: bool = False) -> Any:
    """A checkpointed scan over segments of about the square root of the length."""
    inner = max(d for d in range(1, math.isqrt(length) + 1) if length % d == 0)
    segments = jax.tree.map(lambda x: x.reshape(-1, inner, *x.shape[1:]), xs)
    segment = partial(_scan, step, length=inner, checkpoint=checkpoint)
    return _scan(segment, init, segments, length // inner, checkpoint=True)


def _equinox(step: Step, init: Any, xs: Any, length: int, checkpoints: int) -> Any:
    from equinox.internal import scan

    return scan(
        lambda c, x: (step(c, x), None), init, xs, length, kind="checkpointed", checkpoints=checkpoints
    )[0]


METHODS = {"scan": _scan, "nested": _nested, "equinox": _equinox}


def _sum(loop: Loop, body: Callable[..., Array], over: tuple[Array, ...], chunk_size: int | None) -> Array:
    if chunk_size:
        over = tuple(x.reshape(-1, chunk_size, *x.shape[1:]) for x in over)
    return loop(lambda total, x: total + body(*x).sum(), jnp.zeros((), over[0].dtype), over, len(over[0]))


def energy(loop: Loop, points: Array, columns: int, chunk_size: int) -> Array:
    others = points[:columns]

    def body(rows: Array) -> Array:
        r2 = jnp.square(rows[:, None] - others).sum(-1) + SOFTENING
        return jnp.exp(-r2) * jax.lax.rsqrt(r2)

    return _sum(loop, body, (points,), chunk_size)


def xent(loop: Loop, hidden: Array, kernel: Array, labels: Array, chunk_size: int) -> Array:
    def body(hidden: Array, labels: Array) -> Array:
        logits = hidden @ kernel
        return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]

    return _sum(loop, body, (hidden, labels), chunk_size)


def lstm(loop: Loop, kernel: Array, bias: Array, inputs: Array, state: Array) -> Array:
    def step(carry: tuple[Array, Array], x: Array) -> tuple[Array, Array]:
        h, c = carry
        i, f, g, o = jnp.split(jnp.concatenate([x, h], 1) @ kernel + bias, 4, 1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        return jax.nn.sigmoid(o) * jnp.tanh(c), c

    return jnp.square(loop(step, (state, state), inputs, len(inputs))[0]).sum()


def wave(loop: Loop, velocity: Array, field: Array, steps: int) -> Array:
    squared = jnp.square(velocity)

    def step(carry: tuple[Array, Array], _: None) -> tuple[Array, Array]:
        u, previous = carry
        laplacian = jnp.roll(u, 1, 0) + jnp.roll(u, -1, 0) + jnp.roll(u, 1, 1) + jnp.roll(u, -1, 1) - 4 * u
        return 2 * u - previous + squared * laplacian - CUBIC * u**3, u

    return jnp.square(loop(step, (field, field), None, steps)[0]).sum()


def tiny(loop: Loop, weights: Array, state: Array, steps: int) -> Array:
    return jnp.square(loop(lambda u, _: u + EULER_STEP * jnp.tanh(u @ weights), state, None, steps)).sum()


def columns(loop: Loop, x: Array, y: Array) -> Array:
    # Scanning the transposes is the idiom: it spares a whole-array gradient at each step.
    return _sum(loop, lambda x, y: jnp.exp(x + y), (x.T, y.T), None)


def conv(loop: Loop, kernel: Array, state: Array, steps: int) -> Array:
    def step(h: Array, _: None) -> Array:
        z = jax.lax.conv_general_dilated(
            h, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return h + RESIDUAL_STEP * jnp.tanh(z)

    return jnp.square(loop(step, state, None, steps)).sum()


def likelihood(
    loop: Loop, logits: Array, means: Array, log_scales: Array, events: Array, chunk_size: int
) -> Array:
    offsets, inverse_scales = jax.nn.log_softmax(logits) - log_scales, jnp.exp(-log_scales)

    def body(events: Array) -> Array:
        z = (events[:, None] - means) * inverse_scales
        return -jax.nn.logsumexp(offsets - 0.5 * jnp.square(z), -1)

    return _sum(loop, body, (events,), chunk_size)


LOSSES = {loss.__name__: loss for loss in (energy, xent, lstm, wave, tiny, columns, conv, likelihood)}


def prepare(workload: str, problem: Problem, method: Callable[..., Any], **options: Any) -> Prepared:
    if method is _equinox:
        import equinox.internal  # noqa: F401 - importing is no part of the first call

    @jax.jit
    def function(params: dict[str, Array], data: dict[str, Array], direction: Any) -> dict[str, Array]:
        loss = partial(LOSSES[workload], partial(method, **options), **data, **problem.constants)
        value_and_gradient = jax.value_and_grad(lambda params: loss(**params))
        if direction is None:
            return named(*value_and_gradient(params))
        # Forward over reverse is the cheapest Hessian-vector product.
        (value, gradient), (_, product) = jax.jvp(value_and_gradient, (params,), (direction,))
        return named(value, gradient, product)

    precision = partial(jax.enable_x64, any(p.dtype == np.float64 for p in problem.params.values()))
    with precision():
        arguments = jax.block_until_ready(jax.device_put((problem.params, problem.data, problem.direction)))

    def call() -> dict[str, Array]:
        with precision():
            return jax.block_until_ready(function(*arguments))

    def buffer_bytes() -> int:
        with precision():
            buffers = function.lower(*arguments).compile().memory_analysis()
        return buffers.temp_size_in_bytes + buffers.output_size_in_bytes

    device = jax.devices()[0]
    if device.platform == "cpu":
        return Prepared(call, None, least_host_bytes=buffer_bytes)
    # JAX's peak counter cannot be reset, and would include what autotuning took.
    return Prepared(call, device.device_kind, peak_device_bytes=buffer_bytes)
