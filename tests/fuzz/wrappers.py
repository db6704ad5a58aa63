"""What an op may be nested in. Each takes the scope, the op as a function of its first operand, and that."""

import tensorflow as tf

from fuzz.ops import Op, shaped, untouched


def _cond_on_step(s, f, a):
    return tf.cond(tf.equal(s.i % 2, 0), lambda: f(a), lambda: a)


def _cond_on_data(s, f, a):
    return tf.cond(tf.reduce_sum(a + s.offsets) > 0, lambda: f(a), lambda: f(tf.cos(a)))


def _switch_case(s, f, a):
    return tf.switch_case(s.i % 3, [lambda: f(a), lambda: tf.sin(a), lambda: a])


def _function(s, f, a):
    # The reference must not depend on how TensorFlow differentiates a graph.
    return f(a) if s.is_plain and tf.executing_eagerly() else tf.function(f, autograph=False)(a)


def _twice(while_loop, s, f, a):
    def body(k, a):
        return k + 1, shaped(f(a), shape)

    shape = s.rows, s.columns
    start = 0, shaped(a, shape)
    return while_loop(untouched(lambda k, _: k < 2), untouched(body), start, maximum_iterations=2)[1]


def _scan(s, f, a):
    return s.lib.scan(untouched(lambda a, _: (f(a), None)), a, 2)[0]


def _reduce_loop(s, f, a):
    return s.lib.reduce_loop(untouched(lambda k: f(a + tf.cast(k, a.dtype))), 2, reduction="mean")


def _map_loop(s, f, a):
    return s.lib.map_loop(untouched(f), tf.stack([a, -a]))[1]


WRAPPERS = {
    "cond on the step": Op(_cond_on_step, 2, ("chunks", "no index")),
    "cond on the data": Op(_cond_on_data, 1.5, ("chunks",)),
    "switch_case": Op(_switch_case, 1, ("chunks", "no index")),
    "tf.while_loop": Op(lambda s, f, a: _twice(tf.while_loop, s, f, a), 1, ("chunks",)),
    "tf.function": Op(_function, 3),
    "recompute": Op(lambda s, f, a: s.lib.recompute(untouched(f))(a), 2),
    "scan": Op(_scan, 0.6, ("chunks",)),
    "while_loop": Op(lambda s, f, a: _twice(s.lib.while_loop, s, f, a), 0.3, ("chunks",)),
    "reduce_loop": Op(_reduce_loop, 0.6),
    "map_loop": Op(_map_loop, 0.4, ("chunks",)),
}
