"""The loops that kernels are made of: plain ones, ones that take two steps a turn, and barriers."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import Cache
from loopgrad._base.tensors import Count, spec_of
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_xla
from loopgrad._ir import sizes


def repeated(
    condition: Callable[..., Any], body: Callable[..., Any], state: Any, shapes: Any, parallel: int = 1
) -> tuple[Any, ...]:
    """The last state. A tensor that the body hands back untouched is the one that went in.

    If such a tensor is a constant, XLA's front end loses a loop that takes it from an earlier loop.
    """
    untouched: list[bool] = []

    def step(*old: Any) -> Any:
        new = body(*old)
        untouched[:] = [a is b for a, b in zip(tf.nest.flatten(old), tf.nest.flatten(new))]
        return new

    last = tuple(tf.while_loop(condition, step, state, shapes, parallel_iterations=parallel))
    leaves = zip(tf.nest.flatten(state), tf.nest.flatten(last), untouched)
    return tf.nest.pack_sequence_as(last, [old if same else _apart(new) for old, new, same in leaves])


def _apart(result: tf.Tensor) -> tf.Tensor:
    """For each result that an enclosing loop hands on directly, XLA's front end would read the body again."""
    is_compiled = result.dtype.is_floating and tf_xla.in_xla_context()
    return tf.raw_ops.Snapshot(input=result) if is_compiled else result


_functions: Cache[Any] = Cache(256, lambda function: function.structured_input_signature)


def computed_once(tensor: tf.Tensor, is_native: bool = False) -> tf.Tensor:
    """Put a barrier behind `tensor`, so that XLA does not fuse its op into its users."""
    return computed_together([tensor], is_native)[0]


def computed_together(tensors: Sequence[tf.Tensor], is_native: bool = False) -> list[tf.Tensor]:
    """Put one barrier behind them all. What uses one of them then waits for all of them.

    If it `is_native`, it is XLA's own. The compiler for GPUs removes that only after it has fused, but older
    ones for CPUs do so before. Otherwise it is a loop that takes no step, which XLA cannot tell.
    """
    specs = tuple(map(spec_of, tensors))
    results = _functions.get((specs, is_native), lambda: _function(specs, is_native))(*tensors)
    if is_native:
        tf_graphs.vectorize_as_identity(results[0].op)
    return results


def never(tensor: tf.Tensor) -> tf.Tensor:
    """False, though XLA has to compute `tensor` to find out."""
    first = tf.reduce_sum(tf.reshape(tensor, [-1])[:1])
    return (first < 0) & (first > 0)


def _function(specs: Sequence[tf.TensorSpec], is_native: bool) -> Any:
    """Barriers of one shape share it, since XLA's front end is slow on a program with many loops."""

    def barrier(*tensors: tf.Tensor) -> list[tf.Tensor]:
        condition, body = (lambda first, *_: never(first)), (lambda *each: [-t for t in each])
        return tf.while_loop(condition, body, list(tensors), parallel_iterations=1)

    def native(*tensors: tf.Tensor) -> list[tf.Tensor]:
        """XLA's front end raises if it traces an index back to its barrier. It stops at a loop.

        This one plainly takes no step, so the back end removes it.
        """
        condition, body = (lambda i, _: i < 0), (lambda i, each: (i + 1, [-t for t in each]))
        return tf.while_loop(condition, body, (0, tf_xla.optimization_barrier(tensors)))[1]

    with tf.init_scope():
        if is_native:  # It is compiled by itself, since TensorFlow may reuse the enclosing trace outside XLA.
            return tf_functions.traced(native, *specs, xla=True)
        return tf_functions.traced(barrier, *specs, opaque=True)


Turn = Callable[..., Any]


def unchanged(*state: Any) -> tuple[Any, ...]:
    return state


def has_steps(count: int, position: tf.Tensor, stop: Count) -> tf.Tensor:
    """Whether so many are left. XLA would miscount a loop of pairs that compared `position` itself."""
    return position < stop if count == 1 else stop - position >= count


def counted(loop: Turn, count: int, step: Turn, state: Any) -> Any:
    """Take `count` steps in a `loop` whose count XLA can see. A GPU runs those without its host waiting."""
    return loop(lambda i, *_: i < count, lambda i, *old: (i + 1, *step(*old)), (0, *state))[1:]


def paired(step: Turn, then: Turn, paired_sizes: range) -> Turn:
    """Twice `then(*step(*state))`. The first step's tensors of `paired_sizes` are computed on their own.

    XLA copies a loop variable whenever a step still reads it while writing it, as a stencil does. In a pair,
    the first step writes to other buffers and the second writes back. Without the barrier between them, XLA
    would repeat one stencil within the next, and take ten times as long.
    """

    def pair(*state: Any) -> tuple[Any, ...]:
        between = tuple(step(*state))
        old, leaves = tf.nest.flatten(state), tf.nest.flatten(between)
        new = {t.ref(): t for t in leaves if _has_size(t, paired_sizes) and not _is_at_hand(t, old)}
        apart = dict(zip(new, computed_together(list(new.values())))) if new else {}
        leaves = [apart.get(leaf.ref(), leaf) if tf.is_tensor(leaf) else leaf for leaf in leaves]
        return then(*step(*then(*tf.nest.pack_sequence_as(between, leaves))))

    return pair


def _has_size(leaf: Any, wanted: range) -> bool:
    if not (tf.is_tensor(leaf) and leaf.dtype.is_floating):
        return False
    return not leaf.shape.is_fully_defined() or sizes.size(leaf) in wanted


def _is_at_hand(tensor: tf.Tensor, old: list[tf.Tensor]) -> bool:
    """Whether it is only a loop variable that moves to another's place, perhaps with its sign changed."""
    source = tensor.op.inputs[0] if tensor.op.type == "Neg" else tensor
    return any(source is each for each in old)
