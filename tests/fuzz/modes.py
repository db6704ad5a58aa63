"""The ways to run and differentiate a program: those of the harness, and forward mode."""

import dataclasses
from collections.abc import Callable

import harness
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Mode:
    # Takes (fn, args, variables, order).
    run: Callable
    weight: float
    traits: tuple[str, ...] = ()
    # What `run` must give, from (the result of `harness.taped`, args, variables).
    expected: Callable = lambda results, args, variables: results


def _tangents(primals):
    return [harness.normal(*primal.shape, seed=100 + k) for k, primal in enumerate(primals)]


def _forward(fn, variables, order):
    """Takes the last derivative in forward mode, and projects it as `harness.taped` would."""

    @tf.autograph.experimental.do_not_convert
    def run(*args):
        primals = [*args, *variables]
        with tf.autodiff.ForwardAccumulator(primals, _tangents(primals)) as accumulator:
            lower = harness.taped(fn, variables, order - 1)(*args)
        moved = [None if y is None else accumulator.jvp(y) for y in lower[-1]]
        return [*lower, [harness.projected(moved, order)]]

    return run


def _along_tangents(results, args, variables):
    """<c, Jt> is <J'c, t>, so the reference needs no forward mode of its own."""
    pairs = zip(results[-1], _tangents([*args, *variables]))
    return [*results[:-1], [sum(tf.reduce_sum(g * t) for g, t in pairs if g is not None)]]


# Eager calls are the cheapest. Modes that are not named here have weight 1.
_WEIGHTS = {"eager": 12, "eager persistent": 2, "function": 5, "xla": 1.5, "tape outside": 1.5}
# The trait of each mode that has these words in its name.
_TRAITS = {
    "xla": "xla",
    "v1": "v1",
    "unknown shapes": "unknown shapes",
    "in cond": "in control flow",
    "in while": "in control flow",
    "in loopgrad": "run twice",
}

MODES = {
    name: Mode(run, _WEIGHTS.get(name, 1), tuple(trait for words, trait in _TRAITS.items() if words in name))
    for name, run in harness.MODES.items()
} | {
    "forward": Mode(lambda f, a, v, n: _forward(f, v, n)(*a), 4, ("forward",), _along_tangents),
    "forward in function": Mode(
        lambda f, a, v, n: tf.function(_forward(f, v, n))(*a), 1.5, ("forward",), _along_tangents
    ),
}
