"""The errors for stateful ops that cannot run again in the backward pass."""

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tf_private import tf_functions
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind

_WAYS_OUT = {
    ("EagerPyFunc",): "Use tf.numpy_function, or loopgrad.numpy_op if it needs a gradient.",
    ("Iterator", "Queue", "Dataset", "Reader"): "Read the data before the loop and pass it as `over`.",
    ("Collective", "Nccl"): "Combine the replicas' results after the loop.",
    ("Apply",): "Apply the optimizer after the loop, or write the update with assign and assign_add.",
    ("VarHandleOp", "HashTable"): "Create it before the loop and close over it.",
}


def accepted_kind(op: tf.Operation) -> Kind:
    """The kind of `op`. Raises if it cannot be replayed."""
    if (op.type.startswith("CudnnRNN") and op.get_attr("dropout") == 0) or tf_functions.PythonKernel.runs_in(
        op
    ):
        return Kind.PURE
    kind = ops.kind_of(op.type, op.op_def.is_stateful)
    if kind is Kind.REFUSED:
        ways = (way for words, way in _WAYS_OUT.items() if any(word in op.type for word in words))
        way_out = next(ways, "Run it before or after the loop, and pass its result in.")
        raise refusal(op, f"has an effect that cannot be replayed in the backward pass. {way_out}")
    return kind


def refusal(op: tf.Operation, why: str) -> UnsupportedError:
    return UnsupportedError(f"The {op.type} op at {source.line_of(op)} {why}")
