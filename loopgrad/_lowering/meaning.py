"""Which ops keep their meaning under XLA."""

import tensorflow as tf

from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._lowering import limits

# The first of these attributes that an op has is the dtype that it computes in.
_SUBJECTS = ("dtype", "T", "Tparams", "element_dtype", "Tcomplex", "Tout", "SrcT")
# XLA counts in the dtype of an index, and a narrow one wraps around.
_INDICES = ("Tindices", "TI", "Tidx", "Index", "output_type", "index_type")


def dtype_of(node: Node) -> tf.DType:
    """The dtype by which the table judges the op."""
    named = (tf.as_dtype(node.attrs[name].type) for name in _SUBJECTS if name in node.attrs)
    return next(named, None) or node.specs[0].dtype


def obstacle(node: Node, program: Program) -> str | None:
    """Why "auto" must not compile this op of `program`, if it must not."""
    facts = ops.facts_of(node.type)
    use = "" if facts.dtypes == ops.NONE else _unknown_use(facts, node, program)
    return None if use is None else f"the {node.type} op{use} is not known to keep its meaning under XLA"


def _unknown_use(facts: ops.Facts, node: Node, program: Program) -> str | None:
    if facts.dtypes is not None and dtype_of(node) not in facts.dtypes:
        return f" in {dtype_of(node).name}"
    if node.type != "Range":
        for dtype in (tf.as_dtype(node.attrs[name].type) for name in _INDICES if name in node.attrs):
            if dtype not in ops.INDEX:
                return f" with {dtype.name} indices"
    limit = node.type in limits.LIMITS and limits.LIMITS[node.type](node, program)
    return f" {limit}" if limit else None


def is_smooth(node: Node, program: Program) -> bool:
    """Whether rounded inputs, or XLA in place of the kernel, change result and gradient by rounding alone."""
    if node.kind is Kind.NESTED:
        return True
    if obstacle(node, program) or ops.has(node, ops.RANDOM):
        return False
    if node.type == "Cast":
        return is_inexact(node.specs[0].dtype) or not is_inexact(dtype_of(node))
    jumps = ops.facts_of(node.type).jumps
    return not jumps or dtype_of(node) not in jumps
