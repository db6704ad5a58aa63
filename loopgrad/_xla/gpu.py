"""Rewrites for XLA on a GPU, where the host waits for the device whenever a loop has no known count."""

import tensorflow as tf

from loopgrad._base.tf_private import tf_xla
from loopgrad._ir import ops
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, rewritten


def with_native_barriers(program: Program) -> Program:
    """Write each barrier as XLA's own, and not as a loop. The compiler for GPUs does not fuse across one."""
    return rewritten(program, lambda node: _native if node.type == ops.BARRIER else None)


def _native(_: Node, tensor: tf.Tensor) -> Rewritten:
    return tf_xla.optimization_barrier([tensor])
