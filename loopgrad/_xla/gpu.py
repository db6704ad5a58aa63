"""Rewrites for XLA on a GPU, where the host waits for the device whenever a loop has no known count."""

from dataclasses import replace

import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._ir import ops
from loopgrad._ir.program import Program


def with_native_barriers(program: Program) -> Program:
    """Mark each barrier to be written as XLA's own, and not as a loop that the host would wait at."""
    attrs = FrozenDict({"is_native": tf.compat.v1.AttrValue(b=True)})
    return program.rewritten(lambda node: [replace(node, attrs=attrs) if node.type == ops.BARRIER else node])
