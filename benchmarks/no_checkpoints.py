"""Fixed points, beside their plain loops and Optimistix.

python -m benchmarks.no_checkpoints [--small] [NAME ...]
"""

import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.contests import Contender, Contest, Prepared
from benchmarks.gradients import gradient_of

# loopgrad's default in float32, which the others are given too.
RTOL, MOST_ITERATIONS = 5e-6, 1000


def equilibrium(lib: Any, batch: int, width: int) -> tuple[np.ndarray, Callable[..., Any]]:
    """A layer whose state passes through a hidden layer four times as wide, with tied weights."""
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((width, 4 * width))
    kernel = (0.995 * kernel / np.linalg.norm(kernel, 2)).astype(np.float32)
    x = 0.02 * rng.standard_normal((batch, width), np.float32)

    def loss(solve: Callable[..., Any], kernel: Any) -> Any:
        z = solve(lambda z: lib.tanh(z @ kernel) @ lib.transpose(kernel) + x, np.zeros_like(x))
        return lib.total(z * z)

    return kernel, loss


def sinkhorn(lib: Any, points: int, sharpness: int) -> tuple[np.ndarray, Callable[..., Any]]:
    """The entropic transport cost between two clouds of points. A sharper plan takes more iterations."""
    sources, targets = np.random.default_rng(0).uniform(size=(2, points, 2)).astype(np.float32)

    def loss(solve: Callable[..., Any], sources: Any) -> Any:
        cost = lib.total((sources[:, None] - targets) ** 2, -1) * sharpness

        def across(g: Any) -> Any:
            return -lib.logsumexp(g - cost, 1)[:, None] - float(np.log(points))

        g = solve(
            lambda g: -lib.logsumexp(across(g) - cost, 0) - float(np.log(points)), np.zeros(points, "f")
        )
        return lib.total(lib.exp(across(g) + g - cost) * cost)

    return sources, loss


_TENSORFLOW = types.SimpleNamespace(
    tanh=tf.tanh, exp=tf.exp, transpose=tf.transpose, total=tf.reduce_sum, logsumexp=tf.reduce_logsumexp
)


def _unrolled(counts: list[tf.Tensor], body: Callable[..., Any], init: np.ndarray) -> tf.Tensor:
    def step(i: tf.Tensor, z: tf.Tensor, _: tf.Tensor) -> Any:
        new = body(z)
        moved, size = (tf.reduce_max(tf.abs(tf.stop_gradient(t))) for t in (new - z, new))
        return i + 1, new, moved > RTOL * size

    start = 0, tf.constant(init), True
    count, z, _ = tf.while_loop(
        lambda i, _, go: go & (i < MOST_ITERATIONS), step, start, parallel_iterations=1
    )
    counts.append(count)
    return z


def in_tensorflow(problem: Callable[..., Any], is_unrolled: bool, **sizes: int) -> Prepared:
    parameter, loss = problem(_TENSORFLOW, **sizes)
    if not is_unrolled:
        return Prepared(gradient_of(partial(loss, loopgrad.fixed_point), tf.constant(parameter)))
    counts: list[tf.Tensor] = []
    loss = partial(loss, partial(_unrolled, counts))
    loss(tf.constant(parameter))
    return Prepared(gradient_of(loss, tf.constant(parameter)), note=f"{counts[0]} iterations.")


def in_optimistix(problem: Callable[..., Any], **sizes: int) -> Prepared:
    """Its default linear solver would build the Jacobian, so it gets GMRES, as tight as converges."""
    import jax
    import jax.numpy as jnp
    import lineax
    import optimistix

    lib = types.SimpleNamespace(
        tanh=jnp.tanh, exp=jnp.exp, transpose=jnp.transpose, total=jnp.sum, logsumexp=jax.nn.logsumexp
    )
    parameter, loss = problem(lib, **sizes)

    def solve(body: Callable[..., Any], init: np.ndarray) -> Any:
        adjoint = optimistix.ImplicitAdjoint(lineax.GMRES(rtol=1e-3, atol=1e-3))
        solver = optimistix.FixedPointIteration(rtol=RTOL, atol=RTOL)
        options = {"max_steps": MOST_ITERATIONS, "adjoint": adjoint, "throw": False}
        return optimistix.fixed_point(lambda z, _: body(z), solver, jnp.asarray(init), **options).value

    gradient, parameter = jax.jit(jax.grad(partial(loss, solve))), jnp.asarray(parameter)
    buffers = gradient.lower(parameter).compile().memory_analysis()
    least = buffers.temp_size_in_bytes + buffers.output_size_in_bytes
    return Prepared(lambda: jax.block_until_ready(gradient(parameter)), least_bytes=least)


def _fixed_point(problem: Callable[..., Any], full: dict[str, int], small: dict[str, int]) -> Contest:
    contenders = {
        "tf.while_loop": Contender(partial(in_tensorflow, problem, True)),
        "loopgrad.fixed_point": Contender(partial(in_tensorflow, problem, False)),
        "Optimistix": Contender(partial(in_optimistix, problem), "optimistix"),
    }
    return Contest(contenders, full, small)


CONTESTS = {
    "equilibrium": _fixed_point(equilibrium, {"batch": 512, "width": 128}, {"batch": 3, "width": 4}),
    **{
        name: _fixed_point(
            sinkhorn, {"points": 512, "sharpness": sharpness}, {"points": 40, "sharpness": sharpness // 10}
        )
        for name, sharpness in (("sinkhorn", 100), ("sharp_sinkhorn", 300))
    },
}

if __name__ == "__main__":
    contests.main(CONTESTS, "no_checkpoints", __doc__)
