"""loopgrad's interface as unrolled loops.

Unlike `harness.Plain` it has `defun` and loops of no steps, and also unrolls in a graph, so that it can show
whether TensorFlow itself fails in a mode.
"""

import tensorflow as tf
from harness import REDUCERS, Plain, stacked


def _slices(over):
    if isinstance(over, int):
        return [tf.constant(i) for i in range(over)]
    length = tf.nest.flatten(over)[-1].shape[0]
    return [tf.nest.map_structure(lambda leaf, i=i: leaf[i], over) for i in range(length)]


class Reference:
    """`empty()` gives the stacked outputs of a loop of no steps."""

    attention = staticmethod(Plain.attention)

    def __init__(self, empty):
        self._empty = empty

    def map_loop(self, body, over, chunk_size=None, **_):
        if not (slices := _slices(over)):
            return self._empty()
        return stacked([body(x) for x in slices]) if chunk_size is None else body(stacked(slices))

    def reduce_loop(self, body, over, reduction="sum", **options):
        results = self.map_loop(body, over, **options)
        if isinstance(reduction, str):
            reduction = tf.nest.map_structure(lambda _: reduction, results)
        return tf.nest.map_structure(lambda name, y: REDUCERS[name](y, 0), reduction, results)

    def scan(self, body, init, over, reverse=False, **_):
        ys, direction = [], -1 if reverse else 1
        for x in _slices(over)[::direction]:
            init, y = body(init, x)
            ys.append(y)
        return init, stacked(ys[::direction]) if ys else self._empty()

    def while_loop(self, cond, body, loop_vars, maximum_iterations=100, **_):
        """Eagerly this is a Python loop. Without a bound, XLA would have no gradient for it."""
        return tf.while_loop(cond, body, loop_vars, maximum_iterations=maximum_iterations)

    def fixed_point(self, body, init, **_):
        """For a body that divides the error by ten or more."""
        z = tf.nest.map_structure(tf.stop_gradient, init)
        for _ in range(11):
            z = body(z)
        return z

    def recompute(self, fn, **_):
        return fn

    def defun(self, forward, backward):
        return tf.custom_gradient(lambda a: (forward(a), lambda g: backward((a,), None, g)))
