"""The TensorFlow contenders: tf.while_loop, tf.recompute_grad and loopgrad."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

import loopgrad
from benchmarks.frameworks import Prepared, named
from benchmarks.frameworks.tensorflow_bodies import BODIES, Reduce, Scan, Tensors
from benchmarks.workloads import Problem

Named = dict[str, tf.Tensor]


def _slicer(loop: Reduce | Scan, params: Named) -> tuple[int, Callable[[tf.Tensor], Any]]:
    """The number of steps, and the function from a step's index to the body's input."""
    if isinstance(loop.over, int):
        return loop.over, lambda i: i
    leaves = tf.nest.flatten(loop.over)
    # Left alone, tf.while_loop would also build a gradient for the data.
    guards = [tf.identity if any(x is p for p in params.values()) else tf.stop_gradient for x in leaves]
    if isinstance(loop, Reduce) and loop.chunk_size:
        leaves = [tf.reshape(x, [-1, loop.chunk_size, *x.shape[1:]]) for x in leaves]

    def take(i: tf.Tensor) -> Any:
        return tf.nest.pack_sequence_as(loop.over, [guard(x[i]) for guard, x in zip(guards, leaves)])

    return leaves[0].shape[0], take


def _recomputed(body: Callable[..., Any], *args: Any) -> Any:
    """`body(*args)` under tf.recompute_grad, which takes only floating-point tensors."""
    leaves = tf.nest.flatten(args)

    def of_floats(*floats: tf.Tensor) -> Any:
        rest = iter(floats)
        return body(
            *tf.nest.pack_sequence_as(args, [next(rest) if x.dtype.is_floating else x for x in leaves])
        )

    return tf.recompute_grad(of_floats)(*[x for x in leaves if x.dtype.is_floating])


def _while_loop(loop: Reduce | Scan, params: Named, recompute: bool = False) -> Any:
    steps, take = _slicer(loop, params)
    body = partial(_recomputed, loop.body) if recompute else loop.body
    if isinstance(loop, Scan):
        init = loop.init

        def step(i: tf.Tensor, carry: Tensors) -> tuple[tf.Tensor, Tensors]:
            return i + 1, tuple(body(loop.shared, carry, take(i)))
    else:
        init = tf.zeros([], next(iter(params.values())).dtype)

        def step(i: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            return i + 1, total + tf.reduce_sum(body(loop.shared, take(i)))

    return tf.while_loop(
        lambda i, _: i < steps, step, (0, init), parallel_iterations=1, maximum_iterations=steps
    )[1]


def _loopgrad(loop: Reduce | Scan, params: Named, is_leapfrog: bool = False, **options: Any) -> Any:
    body, shared = loop.body, loop.shared
    if is_leapfrog:  # Such a step is its own inverse, with the two fields swapped.
        options["inverse"] = lambda carry, x: body(shared, carry[::-1], x)[::-1]
    if isinstance(loop, Scan):
        return loopgrad.scan(
            lambda carry, x: (body(shared, carry, x), None), loop.init, loop.over, **options
        )[0]
    options = {"chunk_size": loop.chunk_size} | options
    return loopgrad.reduce_loop(lambda x: body(shared, x), loop.over, **options)


METHODS = {"while": _while_loop, "recompute": partial(_while_loop, recompute=True), "loopgrad": _loopgrad}


def prepare(
    workload: str, problem: Problem, method: Callable[..., Any], compile_all: bool = False, **options: Any
) -> Prepared:
    def value_and_gradient(params: Named, data: Named) -> tuple[tf.Tensor, Named]:
        with tf.GradientTape() as tape:
            tape.watch(params)
            loop = BODIES[workload](**params, **data, **problem.constants)
            result = method(loop, params, **options)
            value = tf.reduce_sum(tf.square(result[0]) if isinstance(loop, Scan) else result)
        return value, tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(value, params))

    # AutoGraph is off so that no first call is charged for converting this harness.
    @tf.function(jit_compile=compile_all, autograph=False)
    def function(params: Named, data: Named, direction: Named) -> Named:
        if not direction:
            return named(*value_and_gradient(params, data))
        with tf.GradientTape() as tape:
            tape.watch(params)
            value, gradient = value_and_gradient(params, data)
        return named(value, gradient, tape.gradient(gradient, params, output_gradients=direction))

    gpus = tf.config.get_visible_devices("GPU")
    # Arguments, not constants, or the compilers would do some of the work ahead of the call.
    inputs = problem.params, problem.data, problem.direction or {}
    arguments = tf.nest.map_structure(lambda array: tf.identity(tf.constant(array)), inputs)

    def call() -> Named:
        results = function(*arguments)
        tf.test.experimental.sync_devices()
        return results

    gpu = tf.config.experimental.get_device_details(gpus[0]).get("device_name", "GPU") if gpus else None
    return Prepared(call if gpus else partial(function, *arguments), gpu)
