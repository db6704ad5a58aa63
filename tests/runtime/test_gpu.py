"""What can be known of a GPU without one."""

import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import taped
from programs import ARGUMENTS, PROGRAMS
from tensorflow.python.framework import kernels

import loopgrad
from loopgrad._base.target import Target
from loopgrad._planner import costs

# The table of admitted shapes, and what only export uses.
ON_THE_HOST = {"SerializeTensor", "ParseTensor", "MutableHashTableV2"}
ON_THE_HOST |= {"LookupTableFindV2", "LookupTableInsertV2", "LookupTableSizeV2"}


def uncompiled_nodes(function):
    graph = function.graph.as_graph_def()
    library = {f.signature.name: f for f in graph.library.function}
    pending, seen = [graph.node], set()
    for nodes in pending:
        for node in nodes:
            yield node
            for attr in node.attr.values():
                for name in {attr.func.name, *(f.name for f in attr.list.func)} - seen - {""}:
                    seen.add(name)
                    attrs = library[name].attr
                    if not ("_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b):
                        pending.append(library[name].node_def)


def is_allowed(attr, allowed):
    return attr.type in allowed.type if attr.type else attr.s in allowed.s


def has_gpu_kernel(node):
    return any(
        kernel.device_type in ("GPU", "DEFAULT")
        and all(is_allowed(node.attr[rule.name], rule.allowed_values.list) for rule in kernel.constraint)
        for kernel in kernels.get_registered_kernels_for_op(node.op).kernel
    )


@pytest.mark.quick_cases("keep-known shapes")
@pytest.mark.skipif(not tf.test.is_built_with_cuda(), reason="This TensorFlow has no GPU kernels.")
@pytest.mark.parametrize("rank_only", [False, True], ids=["known shapes", "unknown shapes"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_each_op_has_a_gpu_kernel(program, rank_only, monkeypatch):
    """Known shapes run as graphs. For unknown ones, there is a graph beside each compiled kernel."""
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:0"])
    monkeypatch.setattr(costs, "slow_op", lambda *_: None if rank_only else "Op")
    specs = [tf.TensorSpec([None, 2] if rank_only else x.shape) for x in ARGUMENTS]
    with forced(AS_IF_LARGE):
        function = tf.function(taped(lambda *args: program(loopgrad, *args))).get_concrete_function(*specs)
    missing = {
        (node.op, *(tf.as_dtype(attr.type).name for attr in node.attr.values() if attr.type))
        for node in uncompiled_nodes(function)
        if node.op not in ON_THE_HOST and not has_gpu_kernel(node)
    }
    # A GPU keeps its int32 tensors in the host's memory. Messages and schedules belong there too.
    missing -= {("Const", "string"), ("Min", "int32", "int64"), ("Min", "int64", "int32")}
    assert not {found for found in missing if set(found[1:]) - {"int32", "bool"}}


@pytest.mark.parametrize(
    "loop", [lambda f, x: loopgrad.map_loop(f, x), lambda f, x: loopgrad.recompute(f)(x)]
)
def test_stored_ops_keep_both_passes_on_the_host(loop, monkeypatch):
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([0], [2.0]), 1.0)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:0"])
    assert Target.current().on_gpu
    function = tf.function(taped(lambda x: loop(lambda y: y * table.lookup(tf.cast(y, tf.int32)), x)))
    operations = function.get_concrete_function(tf.ones([3])).graph.get_operations()
    assert [op.device for op in operations if op.type.endswith("PartitionedCall")] == ["/device:CPU:0"] * 2
