"""`scan`."""

import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._api.options import positive_or_word, shared_options
from loopgrad._base.errors import LoopgradTypeError
from loopgrad._base.functions import call_body, require_function
from loopgrad._base.tensors import Values, as_tensor, leaves_with_names
from loopgrad._base.tf_private import tf_settings
from loopgrad._planner import traced_loops
from loopgrad._planner.inverses import traced_inverse
from loopgrad._tracing.carries import Carry
from loopgrad._tracing.over import parse_over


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
    checkpoints = positive_or_word("checkpoints", checkpoints, ("auto", "all"))
    if not isinstance(reverse, bool):
        raise LoopgradTypeError(f"reverse must be True or False, but is {reverse!r}.")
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
        ys = {
            f"y{i}": as_tensor(f"The body's {name}", y) for i, (name, y) in enumerate(named) if y is not None
        }
        structure[:] = [tf.nest.map_structure(lambda _: None, result[1])]
        return carry.accept(result[0]) | ys

    loop = traced_loops.traced_loop(step, body, carry, parsed, options)
    if inverse is not None:

        def undo(values: Values) -> Any:
            return call_body(inverse, "inverse(carry, x)", carry.pack(values), parsed.argument(values))

        loop.inverse = traced_inverse(undo, inverse, carry, loop.scan.traced, options)
    outputs = loop.scan.inputs | loop.run(loop.scan, checkpoints, reverse)
    ys = [outputs.get(f"y{i}") for i in range(len(tf.nest.flatten(structure[0])))]
    return carry.pack(outputs), tf.nest.pack_sequence_as(structure[0], ys)
