"""`while_loop`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._api.options import positive_or_word, shared_options
from loopgrad._base.errors import LoopgradTypeError
from loopgrad._base.functions import call_body, require_function
from loopgrad._base.tensors import Values, as_tensor
from loopgrad._base.tf_private import tf_settings
from loopgrad._ir.slots import CONDITION
from loopgrad._planner import traced_loops
from loopgrad._planner.inverses import traced_inverse
from loopgrad._tracing.carries import Carry
from loopgrad._tracing.over import Over, bound_on_steps


@tf_settings.own_code
def while_loop(
    cond: Callable[..., Any],
    body: Callable[..., Any],
    loop_vars: Any,
    shape_invariants: Any = None,
    parallel_iterations: int = 10,
    back_prop: bool = True,
    swap_memory: bool = False,
    maximum_iterations: Any = None,
    name: str | None = None,
    *,
    checkpoints: int | str = "auto",
    memory_limit: int | str | None = None,
    offload: str | os.PathLike[str] | None = None,
    inverse: Callable[..., Any] | None = None,
    jit_compile: bool | str = "auto",
) -> Any:
    """`tf.while_loop`, storing only a few carries for the gradient.

    Examples:
      >>> (x,) = loopgrad.while_loop(lambda x: x >= 1, lambda x: [x / 2], [10.0])
      >>> float(x)
      0.625

    The positional arguments are `tf.while_loop`'s, and the others are those of `scan`.
    `inverse(*loop_vars)` returns them all as they were before the step, counters too. Neither
    `shape_invariants` nor `maximum_iterations` is ever needed. Steps run one at a time and stay on their
    device, so `parallel_iterations` and `swap_memory` change nothing.
    """
    options = shared_options("while_loop", body, name, jit_compile, memory_limit, offload)
    checkpoints = positive_or_word("checkpoints", checkpoints, ("auto", "all"))
    require_function("cond", cond)
    if inverse is not None:
        require_function("inverse", inverse)
    positive_or_word("parallel_iterations", parallel_iterations, ())
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise LoopgradTypeError(
            f"loop_vars must be a list or tuple of at least one value, but is {loop_vars!r}."
        )
    over = Over(bound_on_steps(maximum_iterations))
    carry = Carry(loop_vars, "loop_vars", shape_invariants)

    def proceeds(variables: Any) -> Values:
        go = as_tensor("The result of cond", call_body(cond, "cond(*loop_vars)", *variables))
        if go.dtype != tf.bool or go.shape.num_elements() not in (1, None):
            raise LoopgradTypeError(
                f"cond must return one truth value, but returns {go.dtype.name} of shape {go.shape}. "
                "Compare it, or reduce it with tf.reduce_any or tf.reduce_all."
            )
        return {CONDITION: tf.reshape(go, [])}

    def called(function: Any, usage: str, values: Values) -> Any:
        result = call_body(function, usage, *carry.pack(values))
        is_bare = len(loop_vars) == 1 and not (isinstance(result, list | tuple) and len(result) == 1)
        return [result] if is_bare else result

    def step(values: Values) -> Values:
        outputs = carry.accept(called(body, "body(*loop_vars)", values))
        return outputs | proceeds(carry.pack(outputs))

    loop = traced_loops.traced_loop(step, (cond, body), carry, over, options)
    if inverse is not None:
        undo = functools.partial(called, inverse, "inverse(*loop_vars)")
        loop.inverse = traced_inverse(undo, inverse, carry, loop.scan.traced, options)
    recognition = loop.recognised(
        proceeds(tf.nest.pack_sequence_as(carry.structure, carry.values))[CONDITION]
    )
    outputs = recognition.final(loop.run(recognition.scan(), checkpoints))
    if not back_prop:
        outputs = {slot: tf.stop_gradient(outputs[slot]) for slot in carry.specs()}
    return carry.pack(outputs)
