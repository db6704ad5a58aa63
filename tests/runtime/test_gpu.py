"""What can be known of a GPU without one."""

import functools
import re

import pytest
import tensorflow as tf
from forcing import AS_IF_GPU, AS_IF_LARGE, forced
from harness import Plain, agrees, assert_close, normal, taped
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


def cell(w, h, x):
    h = tf.tanh(h @ w + x)
    return h, tf.reduce_max(h, -1)


def inverted(lib, w, xs, **options):
    def step(pair, x, sign=0.1):
        return pair[1], pair[0] + sign * tf.tanh(pair[1] @ w + x)

    def inverse(pair, x):
        return step(pair[::-1], x, -0.1)[::-1]

    return lib.scan(lambda pair, x: (step(pair, x), None), (xs[0], xs[1]), xs, inverse=inverse, **options)[0]


def scanned(lib, w, xs, **options):
    return lib.scan(functools.partial(cell, w), xs[0], xs, **options)


def trip_counts(function, *arguments):
    """Give the count of each loop as XLA sees it, or None."""
    text = function.experimental_get_compiler_ir(*arguments)(stage="optimized_hlo")
    loops = (line for line in text.splitlines() if " while(" in line)
    return [(found := re.search(r'"known_trip_count":\{"n":"(\d+)', x)) and int(found[1]) for x in loops]


@pytest.mark.quick_cases("23-auto")
@pytest.mark.parametrize(("steps", "checkpoints"), [(23, "auto"), (36, "auto"), (4, "auto"), (23, "all")])
def test_xla_sees_the_count_of_every_loop(steps, checkpoints):
    arguments = normal(3, 3), normal(steps, 2, 3)
    ours, plain = (taped(functools.partial(scanned, x, checkpoints=checkpoints)) for x in (loopgrad, Plain))
    with forced(AS_IF_GPU, sum_run=5):
        compiled = tf.function(ours, jit_compile=True)
        counts = trip_counts(compiled, *arguments)
        assert_close(compiled(*arguments), plain(*arguments))
    assert len(counts) >= 2 and all(counts)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [20, 23])
def test_xla_sees_the_counts_of_a_long_sum(rows):
    def summed(api, w, xs):
        return api.reduce_loop(lambda x: tf.reduce_sum(tf.sin(x @ w)), xs)

    arguments = [tf.cast(each, tf.float32) for each in (normal(3, 3), normal(rows, 2, 3))]
    with forced(AS_IF_GPU, sum_run=5):
        compiled = tf.function(taped(functools.partial(summed, loopgrad)), jit_compile=True)
        counts = trip_counts(compiled, *arguments)
        assert_close(compiled(*arguments), taped(functools.partial(summed, Plain))(*arguments), 1e-4)
    assert len(counts) >= 2 and all(counts)


def _best_rows(x, w):
    for _ in range(9):
        x = tf.sin(x @ w)
    start = tf.argmax(x[:4, 0], output_type=tf.int32) + tf.cast(tf.reduce_max(x) > 0.9, tf.int32)
    return tf.slice(x, [start, 0], [2, -1]) * tf.reduce_max(x, 0)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [loopgrad.convert, loopgrad.recompute])
def test_an_index_may_come_from_behind_a_barrier(wrap):
    arguments = normal(12, 12), normal(12, 12, seed=1) / 3
    with forced("recomputing", device="GPU"):
        ours, plain = (tf.function(taped(f), jit_compile=True) for f in (wrap(_best_rows), _best_rows))
        assert_close(ours(*arguments), plain(*arguments))


@pytest.mark.quick_cases("function-scanned-11", "eager-inverted-11")
@pytest.mark.parametrize("steps", [2, 11, 12])
@pytest.mark.parametrize("program", [scanned, inverted])
@pytest.mark.parametrize("mode", ["eager", "function", "unknown shapes"])
def test_runs_of_constant_counts_leave_out_no_step(mode, program, steps):
    with forced(AS_IF_GPU, "compiling", "blocks", "long sums", block_steps=4):
        agrees(program, normal(3, 3), normal(steps, 2, 3), mode=mode, order=1 + (steps == 12))


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["function", "xla"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_plans_for_a_gpu_give_the_plain_results(program, mode):
    with forced(AS_IF_LARGE, AS_IF_GPU):
        agrees(program, *ARGUMENTS, mode=mode, tolerance=1e-4)
