"""How the time of tracing a converted loop and its gradient grows with the body.

python -m benchmarks.tracing [--small]
"""

from typing import Any

import tensorflow as tf

import loopgrad
from benchmarks import contests
from benchmarks.gradients import gradient_of, seconds
from benchmarks.processes import in_fresh_process
from loopgrad._tools.tables import Table

# The carried tensors and the ops of a body.
BODIES = (75, 225), (300, 900), (2, 1250), (2, 5000)


def tracing_seconds(carries: int, ops: int) -> float:
    def loss(x: tf.Tensor) -> tf.Tensor:
        def body(i: tf.Tensor, *hs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            for _ in range(max(ops // (3 * carries), 1)):
                hs = tuple(tf.sin(h) * x + other for h, other in zip(hs, (*hs[1:], hs[0])))
            return i + 1, *hs

        first = (x * (k + 1) for k in range(carries))
        return tf.add_n(tf.while_loop(lambda i, *_: i < 200, body, (0, *first))[1:])

    gradient: Any = gradient_of(loopgrad.convert(loss), tf.ones([4096]))
    return seconds(gradient.func.get_concrete_function)


def growth(small: bool) -> Table:
    bodies = [(2, 6)] if small else BODIES
    found = [(*body, in_fresh_process(tracing_seconds, *body)) for body in bodies]
    rows = [
        (str(carries), str(ops), f"{time:.1f}", f"{1e3 * time / ops:.1f}") for carries, ops, time in found
    ]
    return Table(("Carries", "Ops", "Tracing, s", "For each op, ms"), rows, ">>>>")


if __name__ == "__main__":
    options = contests.parser("tracing", __doc__).parse_args()
    contests.show({"tracing": growth(options.small)}, "tracing", options)
