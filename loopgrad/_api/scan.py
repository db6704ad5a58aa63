"""`scan` and `while_loop`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._api.options import shared_options
from loopgrad._base.arguments import call_body, checked_count, require_flags, require_function
from loopgrad._base.errors import LoopgradTypeError
from loopgrad._base.tensors import Values, as_tensor, leaves_with_names
from loopgrad._base.tf_private import tf_settings
from loopgrad._ir.step import CONDITION
from loopgrad._planner import carried
from loopgrad._planner.inverses import traced_inverse
from loopgrad._tracing.carries import Carry
from loopgrad._tracing.over import Over, bound_on_steps, parse_over


@tf_settings.own_code
def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    over: Any,
    *,
    reverse: bool = False,
    checkpoints: int | str = "auto",
    memory_limit: int | str | None = None,
    offload: str | os.PathLike[str] | None = None,
    inverse: Callable[[Any, Any], Any] | None = None,
    jit_compile: bool | str = "auto",
    name: str | None = None,
) -> tuple[Any, Any]:
    """Carry a state through `over`, as `jax.lax.scan` does, storing only a few carries for the gradient.

    Examples:
      >>> total, partial_sums = loopgrad.scan(lambda s, x: (s + x, s + x), 0.0, tf.constant([1.0, 2.0, 3.0]))
      >>> float(total), partial_sums.numpy().tolist()
      (6.0, [1.0, 3.0, 6.0])

    Args:
      body: `body(carry, x) -> (carry, y)`. `y` is any nest, or None. What it closes over gets gradients.
      init: The first carry, any nest. Its shapes may change from step to step, except under XLA.
      over: A count, or a nest of tensors that are sliced together along axis 0.
      reverse: Whether to go from the last slice to the first. `ys[i]` still belongs to `x[i]`.
      checkpoints: The most carries to store, "all" for one a step, or "auto".
      memory_limit: A bound on working memory, in bytes or as text such as "256MB".
      offload: "host" or a directory, to which the checkpoints go. Only those of one segment stay.
      inverse: `inverse(carry_after, x) -> carry_before`. The gradient then runs the steps backwards, and
        checks that they retrace the forward pass. An integer `checkpoints` adds that many anchors.
      jit_compile: Whether to compile with XLA. "auto" does so where that keeps the meaning and pays.
      name: The loop's name in graphs and in `explain`.

    Returns:
      The last carry, and the stacked `y`s.
    """
    options = shared_options("scan", body, name, jit_compile, memory_limit, offload)
    checkpoints = checked_count("checkpoints", checkpoints, ("auto", "all"))
    require_flags(reverse=reverse)
    if inverse is not None:
        require_function("inverse", inverse)
    parsed, carry = parse_over(over), Carry(init, "init")
    structure: list[Any] = []

    def step(values: Values) -> Values:
        result = call_body(body, "body(carry, x)", carry.pack(values), parsed.argument(values))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise LoopgradTypeError(
                f"The body of scan must return a pair (carry, y), but returns {result!r}. "
                "Return (carry, None) if there is nothing to stack."
            )
        named = leaves_with_names(result[1], "y")
        present = ((i, name, y) for i, (name, y) in enumerate(named) if y is not None)
        ys = {f"y{i}": as_tensor(f"The body's {name}", y) for i, name, y in present}
        structure[:] = [tf.nest.map_structure(lambda _: None, result[1])]
        return carry.accept(result[0]) | ys

    loop = carried.traced_loop(step, body, carry, parsed, options)
    if inverse is not None:

        def undo(values: Values) -> Any:
            return call_body(inverse, "inverse(carry, x)", carry.pack(values), parsed.argument(values))

        loop.inverse = traced_inverse(undo, inverse, carry, loop.scan.traced, options)
    outputs = loop.scan.inputs | loop.run(loop.scan, checkpoints, reverse)
    ys = [outputs.get(f"y{i}") for i in range(len(tf.nest.flatten(structure[0])))]
    return carry.pack(outputs), tf.nest.pack_sequence_as(structure[0], ys)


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
    checkpoints = checked_count("checkpoints", checkpoints, ("auto", "all"))
    require_function("cond", cond)
    if inverse is not None:
        require_function("inverse", inverse)
    checked_count("parallel_iterations", parallel_iterations)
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

    loop = carried.traced_loop(step, (cond, body), carry, over, options)
    if inverse is not None:
        undo = functools.partial(called, inverse, "inverse(*loop_vars)")
        loop.inverse = traced_inverse(undo, inverse, carry, loop.scan.traced, options)
    first = proceeds(tf.nest.pack_sequence_as(carry.structure, carry.values))
    recognition = loop.recognised(first[CONDITION])
    outputs = recognition.final(loop.run(recognition.scan(), checkpoints))
    if not back_prop:
        outputs = {slot: tf.stop_gradient(outputs[slot]) for slot in carry.specs()}
    return carry.pack(outputs)
