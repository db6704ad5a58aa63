"""Whether XLA will run the ops that are being made, and what it makes of a function."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from loopgrad._base.tf_private.names import private

xla_ops = private(
    "tensorflow.compiler.tf2xla.ops.gen_xla_ops", "xla_optimization_barrier xla_dynamic_update_slice"
)
hlo_pb2 = private("tensorflow.compiler.xla.service.hlo_pb2", "HloProto")
control_flow_ops = private("ops.control_flow_ops", "XLAControlFlowContext")
control_flow_util = private("ops.control_flow_util", "GraphOrParentsInXlaContext IsInXLAContext")
eager = private("eager.context", "context Context.get_compiler_ir")

# Keeps XLA from merging a recomputation with the computation that it repeats.
optimization_barrier = xla_ops.xla_optimization_barrier

# Its gradient is made of itself.
update_slice = xla_ops.xla_dynamic_update_slice


def in_xla_context() -> bool:
    """Whether the graph being built will be compiled by an enclosing `jit_compile=True`."""
    graph = tf.compat.v1.get_default_graph()
    return not tf.executing_eagerly() and control_flow_util.GraphOrParentsInXlaContext(graph)


@contextlib.contextmanager
def xla_context() -> Iterator[None]:
    """Build ops as `tf.function(jit_compile=True)` does. Gradient functions pick other ops there."""
    scope = control_flow_ops.XLAControlFlowContext()
    scope.Enter()
    try:
        yield
    finally:
        scope.Exit()


def compiler_ir(function: Any, stage: str, unknown_length: int = 1) -> bytes:
    """A compiled concrete function at a stage of XLA's work. Raises if XLA cannot compile it.

    `experimental_get_compiler_ir` either warns, or draws a random number to find the device.
    """
    get = eager.context().get_compiler_ir
    newer = {"platform_name": None} if "platform_name" in inspect.signature(get).parameters else {}
    given = tf.nest.flatten(function.structured_input_signature)
    specs = [tf.TensorSpec([unknown_length if n is None else n for n in s.shape], s.dtype) for s in given]
    names = {"device_name": tf.zeros([1]).device, "function_name": function.name}
    return get(flat_args=specs, captured_inputs=[], stage=stage, **names, **newer)


def scratch_bytes(function: Any) -> int:
    """The memory that XLA assigns to a compiled concrete function, besides its arguments and results."""
    proto = hlo_pb2.HloProto.FromString(compiler_ir(function, "optimized_hlo_proto_serialized"))
    parts = (part for part in proto.buffer_assignment.buffer_allocations if not part.is_constant)
    return sum(p.size for p in parts if not (p.is_entry_computation_parameter or p.maybe_live_out))


def is_compiled(op: tf.Operation) -> bool:
    """Whether `op` was traced for XLA."""
    return control_flow_util.IsInXLAContext(op) or control_flow_util.GraphOrParentsInXlaContext(op.graph)
