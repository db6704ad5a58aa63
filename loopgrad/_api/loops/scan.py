"""`scan` and `while_loop`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._api.functions import call_body, require_function
from loopgrad._api.loops import sizing
from loopgrad._api.loops.arrays import ArrayLeaf, is_only_written
from loopgrad._api.loops.carries import Carry
from loopgrad._api.loops.options import positive_or_word, shared_options
from loopgrad._api.loops.over import Over, parse_over
from loopgrad._base import tf_private
from loopgrad._base.errors import LoopgradError, LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Values, as_tensor, leaves_with_names
from loopgrad._engines import call_sites
from loopgrad._engines.loop import Options
from loopgrad._engines.recurrence.recurrence import Recurrence
from loopgrad._ir.slots import CONDITION
from loopgrad._planning.schedule import MOST_STEPS
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.trace import TracedStep


@tf_private.own_code
def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    over: Any,
    *,
    reverse: bool = False,
    checkpoints: int | str = "auto",
    memory_limit: int | str | None = None,
    jit_compile: bool | str = "auto",
    name: str | None = None,
) -> tuple[Any, Any]:
    """Carry a state through `over`, as `jax.lax.scan` does, storing only a few carries for the gradient.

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
      jit_compile: Whether to compile with XLA. "auto" does so where that keeps the meaning and pays.
      name: The loop's name in graphs and in `explain`.

    Returns:
      The last carry, and the stacked `y`s.
    """
    options = shared_options("scan", body, name, jit_compile, memory_limit)
    checkpoints = positive_or_word("checkpoints", checkpoints, ("auto", "all"))
    if not isinstance(reverse, bool):
        raise LoopgradTypeError(f"reverse must be True or False, but is {reverse!r}.")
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

    outputs = _run(step, body, carry, parsed, None, checkpoints, options, reverse)
    ys = [outputs.get(f"y{i}") for i in range(len(tf.nest.flatten(structure[0])))]
    return carry.pack(outputs), tf.nest.pack_sequence_as(structure[0], ys)


@tf_private.own_code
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
    jit_compile: bool | str = "auto",
) -> Any:
    """`tf.while_loop`, storing only a few carries for the gradient.

    >>> (x,) = loopgrad.while_loop(lambda x: x >= 1, lambda x: [x / 2], [10.0])
    >>> float(x)
    0.625

    The positional arguments are `tf.while_loop`'s, and the others are those of `scan`. Neither
    `shape_invariants` nor `maximum_iterations` is ever needed. Steps run one at a time and stay on their
    device, so `parallel_iterations` and `swap_memory` change nothing.
    """
    options = shared_options("while_loop", body, name, jit_compile, memory_limit)
    checkpoints = positive_or_word("checkpoints", checkpoints, ("auto", "all"))
    require_function("cond", cond)
    positive_or_word("parallel_iterations", parallel_iterations, ())
    if not isinstance(loop_vars, list | tuple) or not loop_vars:
        raise LoopgradTypeError(
            f"loop_vars must be a list or tuple of at least one value, but is {loop_vars!r}."
        )
    over = Over(_bound(maximum_iterations))
    carry = Carry(loop_vars, "loop_vars", shape_invariants)

    def proceeds(variables: Any) -> Values:
        go = as_tensor("The result of cond", call_body(cond, "cond(*loop_vars)", *variables))
        if go.dtype != tf.bool or go.shape.num_elements() not in (1, None):
            raise LoopgradTypeError(
                f"cond must return one truth value, but returns {go.dtype.name} of shape {go.shape}. "
                "Compare it, or reduce it with tf.reduce_any or tf.reduce_all."
            )
        return {CONDITION: tf.reshape(go, [])}

    def step(values: Values) -> Values:
        result = call_body(body, "body(*loop_vars)", *carry.pack(values))
        if len(loop_vars) == 1 and not (isinstance(result, list | tuple) and len(result) == 1):
            result = [result]
        outputs = carry.accept(result)
        return outputs | proceeds(carry.pack(outputs))

    def first_test() -> Values:
        return proceeds(tf.nest.pack_sequence_as(carry.structure, carry.values))

    outputs = _run(step, (cond, body), carry, over, first_test, checkpoints, options, False)
    if not back_prop:
        outputs = {slot: tf.stop_gradient(outputs[slot]) for slot in carry.specs()}
    return carry.pack(outputs)


def _bound(maximum_iterations: Any) -> Any:
    if maximum_iterations is None:
        return MOST_STEPS
    bound = as_tensor("maximum_iterations", maximum_iterations)
    if bound.shape.rank or not bound.dtype.is_integer:
        raise LoopgradValueError(f"maximum_iterations must be one integer, but is {maximum_iterations!r}.")
    # As for tf.while_loop, a negative bound means no steps.
    known = tf_private.static_value(bound)
    if known is None:
        return tf.cast(tf.clip_by_value(tf.cast(bound, tf.int64), 0, MOST_STEPS), tf.int32)
    return min(max(int(known), 0), MOST_STEPS)


def _settled(
    function: Callable[[Values], Values], body: Any, carry: Carry, over: Over, forced: bool
) -> TracedStep:
    """Trace until the carry leaves the body with shapes that it may enter with."""
    while True:
        specs = carry.specs()
        traced = trace_step(function, specs | over.specs([]), Captures(), body, forced)
        if carry.specs() == specs:
            return traced


def _traced(
    function: Callable[[Values], Values], body: Any, carry: Carry, over: Over, options: Options
) -> TracedStep:
    forced = options.jit_compile is True
    if forced or tf_private.in_xla_context():
        carry.pin()
        traced = _settled(function, body, carry, over, forced)
        for name, (initial, invariant) in carry.changed_shapes().items():
            if not any(leaf.name == name and leaf.explicit for leaf in carry.leaves if leaf):
                raise UnsupportedError(
                    f"{name} starts with shape {initial} and needs the invariant {invariant}, but under XLA "
                    "shapes must stay fixed. Start it at its full shape, or do not force compiling."
                )
        return traced
    try:
        return _settled(function, body, carry, over, False)
    except (ValueError, TypeError) as error:
        # The body may need a static shape that it only lost track of.
        if isinstance(error, LoopgradError) or not carry.changed_shapes():
            raise
        carry.pin()
        return _settled(function, body, carry, over, False)


def _run(
    function: Callable[[Values], Values],
    body: Any,
    carry: Carry,
    over: Over,
    first_test: Any,
    checkpoints: Any,
    options: Options,
    reverse: bool,
) -> Values:
    with sizing.enclosing(options):
        traced, slots = _traced(function, body, carry, over, options), list(carry.specs())
        # What the body hands back untouched is no carry, so it stays out of the checkpoints.
        carries = tuple(slot for slot in slots if traced.step.source_of(slot) != slot)
        arrays = {carry.slots(leaf)[0]: leaf for leaf in carry.leaves if isinstance(leaf, ArrayLeaf)}
        unstored = [slot for slot in arrays if slot in carries and is_only_written(traced, slot)]
        xla = options.jit_compile is True or tf_private.in_xla_context()
        if arrays and xla:
            for leaf in arrays.values():
                leaf.make_dense()
            traced = _traced(function, body, carry, over, options)

    recurrence = Recurrence(
        step=traced.step,
        carries=carries,
        stacked=tuple(slot for slot in traced.step.outputs if slot not in slots and slot != CONDITION),
        sliced=frozenset(over.tensors),
        length=over.static_length,
        reverse=reverse,
        unstored=frozenset(unstored),
        growing=FrozenDict({s: arrays[s].array.dtype for s in unstored if arrays[s].array.dynamic_size}),
        changes_shape=bool(carry.changed_shapes()),
    )
    inputs = carry.initial() | over.inputs
    op = sizing.planned_recurrence(recurrence, traced, inputs, checkpoints, options, xla)
    notes = [
        f"{name} changes shape from {initial}; its derived invariant is {invariant}."
        for name, (initial, invariant) in carry.changed_shapes().items()
    ]
    return inputs | call_sites.run(op, inputs | (first_test() if first_test else {}), notes)
