"""Carries out the prints that a compiled segment has only noted."""

from collections.abc import Callable

import tensorflow as tf

from loopgrad._base.tensors import Count, Values, after
from loopgrad._runtime.kernel import Kernel
from loopgrad._runtime.operands import Operands, Results


def printed(
    kernel: Kernel, results: Results, operands: Callable[[Count, Count, Values], Operands], values: Values
) -> Results:
    """`results`, once the segment has run again: compiled up to its first print, and as a graph to its last.

    `operands(skipped, count, values)` are for some of its steps, from these carries and variables.
    """
    if not results.prints:
        return results
    (prints,) = results.prints

    def repeat() -> tf.Tensor:
        before = kernel(operands(0, prints.first, values))
        there = {slot: before.outputs[slot] for slot in values if slot in before.outputs} | before.variables
        again = kernel.as_graph(operands(prints.first, prints.last + 1 - prints.first, there))
        return after(tf.nest.flatten(again), tf.constant(True))

    is_valid = results.verdict[0] if results.verdict else True
    return after([tf.cond((prints.last >= 0) & is_valid, repeat, lambda: tf.constant(False))], results)
