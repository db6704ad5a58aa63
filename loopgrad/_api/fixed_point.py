"""`fixed_point`."""

from collections.abc import Callable
from typing import Any

from loopgrad._api.options import shared_options
from loopgrad._base.arguments import call_body, checked_count, checked_tolerance
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad._base.tensors import Values
from loopgrad._base.tf_private import tf_settings
from loopgrad._engines.fixed_point.iteration import Iteration
from loopgrad._engines.fixed_point.op import FixedPointOp
from loopgrad._engines.fixed_point.settling import Criteria
from loopgrad._ir.keeping import Keeping
from loopgrad._planner import calling, choosing
from loopgrad._planner.carried import carries_of
from loopgrad._schedules.schedule import MOST_STEPS
from loopgrad._tracing.arrays import ArrayLeaf
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.carries import Carry


@tf_settings.own_code
def fixed_point(
    body: Callable[[Any], Any],
    init: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    maximum_iterations: int = 1000,
    jit_compile: bool | str = "auto",
    name: str | None = None,
) -> Any:
    """Iterate `z = body(z)` until it has settled. The gradient is the implicit one, and stores no iterate.

    Examples:
      >>> a = tf.Variable(2.0)
      >>> with tf.GradientTape() as tape:
      ...     root = loopgrad.fixed_point(lambda z: (z + a / z) / 2, 1.0)
      >>> round(float(root), 4), round(float(tape.gradient(root, a)), 4)
      (1.4142, 0.3536)

    Args:
      body: Takes a nest like `init`, and returns one. What it closes over gets gradients.
      init: The first iterate, with the solution's shapes. If the loss depends on it, the gradient raises.
      rtol: It stops when it estimates each entry's error at `atol`, plus `rtol` times that entry or the
        terms that it is made of. The default is 5e-6 in float32, and 1e-12 in float64. It bounds the
        gradient's residual in the same way.
      atol: By default 0. An entry that tends to zero then takes all the iterations, or underflows.
      maximum_iterations: For the value and for each solve of the gradient to come close, measured by their
        largest entries. Making sure of each entry's error may then take up to five times as many in all.
      jit_compile: Whether to compile with XLA. "auto" does so where that keeps the meaning and pays.
      name: The loop's name in graphs, in errors and in `explain`.

    Raises:
      ConvergenceError: If either pass does not converge, or meets NaN. A graph raises
        `tf.errors.InvalidArgumentError`, and your own `jit_compile=True` function gives NaN.
    """
    options = shared_options("fixed_point", body, name, jit_compile, None)
    most = min(checked_count("maximum_iterations", maximum_iterations), MOST_STEPS)
    criteria = Criteria(checked_tolerance("rtol", rtol), checked_tolerance("atol", atol), most)
    carry = Carry(init, "init")
    if not any(carry.leaves) or any(isinstance(leaf, ArrayLeaf) for leaf in carry.leaves):
        raise LoopgradTypeError(f"init must be a tensor or a nest of tensors, but is {init!r}.")
    carry.fix_shapes()
    specs = carry.specs()

    def step(values: Values) -> Values:
        return carry.accept(call_body(body, "body(z)", carry.pack(values)))

    traced = trace_step(step, specs, Captures(), body, jit_compile is True, Keeping.NONE)
    for leaf, (initial, _) in carry.changed_shapes().items():
        raise LoopgradValueError(
            f"{leaf} has shape {initial}, and the body gives it another. Start it with the solution's shape."
        )
    for slot in traced.step.writes:
        raise UnsupportedError(
            f"The body of fixed_point writes {traced.captures.name(slot)}, so it is another function at each "
            "iteration. Write it afterwards, call layers with training=False, or draw with tf.random."
        )
    # A leaf that the body hands back untouched is a parameter.
    carries = carries_of(traced, specs, {})[0]
    choices = choosing.for_fixed_point(traced.step, carries, options)
    op = FixedPointOp((traced,), options, choices, Iteration(traced.step, carries, criteria))
    initial = carry.initial()
    return carry.pack(initial | calling.run(op, initial))
