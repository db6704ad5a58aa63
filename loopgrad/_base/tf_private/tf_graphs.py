"""Reads and rewires the graphs of functions, conditionals and loops."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.notes import Note
from loopgrad._base.tf_private.names import private

FuncGraph = private(
    "framework.func_graph",
    "FuncGraph.capture FuncGraph.captures FuncGraph.deferred_external_captures FuncGraph.function_captures "
    "FuncGraph.variables FuncGraph.structured_outputs FuncGraph.is_control_flow_graph "
    "FuncGraph.mark_as_unsaveable FuncGraph.outer_graph FuncGraph.saving_errors FuncGraph.internal_captures",
).FuncGraph
ops = private(
    "framework.ops",
    "EagerTensor Graph._add_function_recursive Graph._attr_scope Graph._create_op_internal "
    "Graph._get_function "
    "Operation._set_attr Operation._set_func_attr Operation._update_input "
    "Operation._remove_all_control_inputs Operation._add_control_inputs Operation._control_outputs",
)
old_functions = private("framework.function", "_DefinedFunction")
random_seed = private("framework.random_seed", "DEFAULT_GRAPH_SEED _graph_to_seed_dict")
cond_v2 = private("ops.cond_v2", "get_func_graphs")
while_v2 = private("ops.while_v2", "_get_graph _WhileBodyGradFuncGraph")
vectorizer = private("ops.parallel_for.pfor", "_fallback_converter PFor.pfor_converter")
tf_stack = private("util.tf_stack", "StackTraceFilter.get_filtered_filenames StackTraceFilter.parent")
control_flow_graphs = private("ops.control_flow_v2_func_graphs", "WhileBodyFuncGraph")
private("eager.polymorphic_function.concrete_function", "ConcreteFunction.set_external_captures")
private("eager.polymorphic_function.atomic_function", "AtomicFunction.call_flat")
private("tensorflow.core.function.capture.capture_container", "FunctionCaptures.control FunctionCaptures.pop")

# The function that loopgrad reads in place of the one that a call runs.
_STAND_IN = Note[Any]()
GIVEN_SEED = Note[bool]()
# The seed attribute of a random op that was given a seed of its own and no global one.
DEFAULT_GRAPH_SEED = random_seed.DEFAULT_GRAPH_SEED
# The seed that `noting_given_seeds` has TensorFlow hand out first. Ops in nested kernels keep such seeds.
FIRST_NOTED_SEED = 1_870_659_301


def in_control_flow(graph: tf.Graph | None = None) -> bool:
    """Tell whether a graph, or the one being built, is a branch of a conditional or part of a plain loop."""
    graph = graph or tf.compat.v1.get_default_graph()
    return isinstance(graph, FuncGraph) and graph.is_control_flow_graph


def is_loop_body(graph: Any) -> bool:
    return type(graph) is control_flow_graphs.WhileBodyFuncGraph


def is_gradient_loop(op: tf.Operation) -> bool:
    return isinstance(subgraphs(op)[1], while_v2._WhileBodyGradFuncGraph)


def is_function_graph(graph: tf.Graph) -> bool:
    return isinstance(graph, FuncGraph)


def subgraphs(op: tf.Operation) -> list[tf.Graph]:
    """The graphs that a call, a conditional or a loop (condition, body) runs."""
    if op.type.endswith("While"):
        return [while_v2._get_graph(op, name, f"_{name}_graph") for name in ("cond", "body")]
    if op.type.endswith(("If", "Case")):
        return list(cond_v2.get_func_graphs(op))
    return [called_function(op).graph]


def called_function(op: tf.Operation) -> Any:
    return _function_named((_STAND_IN.of(op) or op.get_attr("f")).name, op.graph)


def call_without_effects(function: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Call a concrete function by an op that may be pruned or merged, whatever ops the function holds."""
    function.add_to_graph()
    dtypes = [tensor.dtype for tensor in function.outputs]
    results = tf.raw_ops.PartitionedCall(args=list(arguments), Tout=dtypes, f=function)
    for result, output in zip(results, function.outputs):
        result.set_shape(output.shape)
    return results


def stand_in(call: tf.Operation, plain: Any) -> None:
    """Have loopgrad read `plain` for the function that `call` runs, and a vectorized map take it whole."""
    plain.add_to_graph()
    _STAND_IN.put(call, plain)
    vectorize_by_loop(call, "it works in place")


def vectorize_as_identity(op: tf.Operation) -> None:
    """Have a vectorized map hand on the inputs of an op. Its own rule for `IdentityN` fails on a list."""
    op.pfor_converter = lambda vectorized: list(vectorized.inputs)


def vectorize_by_loop(op: tf.Operation, why: str) -> None:
    """Have a vectorized map run an op once for each example."""
    op.pfor_converter = functools.partial(vectorizer._fallback_converter, root_cause=why)


def redirect(call: tf.Operation, function: Any) -> None:
    """Have `call` run another concrete function, which takes and gives the same dtypes."""
    function.add_to_graph(call.graph)
    call._set_func_attr("f", function.name)


def unfolded() -> contextlib.AbstractContextManager[Any]:
    """Keep the runtime from folding the ops made in this scope into constants. This attribute is a mere tag.

    It would run a compiled call on constants without XLA, and there each step of a loop deepens the stack.
    """
    tag = tf.compat.v1.AttrValue(list=tf.compat.v1.AttrValue.ListValue())
    return tf.compat.v1.get_default_graph()._attr_scope({"_scoped_allocator": tag})


def call_again(function: Any, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Call what `called_function` gave, in the current graph."""
    return list(function.call_flat(*arguments))


def _function_named(name: str, graph: tf.Graph) -> Any:
    while (function := graph._get_function(name)) is None and is_function_graph(graph):
        graph = graph.outer_graph
    return function


def copy_functions(op: tf.Operation, graph: tf.Graph) -> None:
    """Give `graph` the functions that `op` runs."""
    for name in function_names(op.node_def.attr):
        graph._add_function_recursive(_function_named(name, op.graph))


def function_names(attrs: Any) -> list[str]:
    return [f.name for attr in attrs.values() for f in (attr.func, *attr.list.func) if f.name]


def old_style_function(name: str, graph: tf.Graph) -> Any:
    """The `Defun` of this name, if there is one. Its name serves as the type of the op that calls it."""
    function = _function_named(name, graph)
    return function if isinstance(function, old_functions._DefinedFunction) else None


def outside_controls(graph: tf.Graph) -> list[Any]:
    """The ops of enclosing graphs that a function's ops were told to wait for."""
    return [op for op in graph.function_captures.control if not isinstance(op, ops.EagerTensor)]


def automatic_seeds(graph: tf.Graph) -> int:
    """How many op seeds TensorFlow has handed out in a function, counting from 0."""
    return random_seed._graph_to_seed_dict.get(graph, 0)


@contextlib.contextmanager
def noting_given_seeds(graph: tf.Graph) -> Iterator[None]:
    """Note the random ops of a new graph that are given a `seed=`, which may look like an automatic one.

    Meanwhile TensorFlow hands out seeds from a large number on. At the end the ops get the usual ones.
    """
    random_seed._graph_to_seed_dict[graph] = first = FIRST_NOTED_SEED
    yield
    count = random_seed._graph_to_seed_dict[graph] = automatic_seeds(graph) - first
    for op in (op for op in graph.get_operations() if op.op_def.is_stateful and "seed2" in op.node_def.attr):
        if not GIVEN_SEED.put(op, not 0 <= (seed := op.get_attr("seed2") - first) < count):
            seed = seed if seed or op.get_attr("seed") else tf.int32.max
            op._set_attr("seed2", tf.compat.v1.AttrValue(i=seed))


def release_captures(graph: tf.Graph) -> None:
    """Drop a finished graph's hold on the user's tensors; its cycles would keep them until a collection."""
    graph.function_captures.clear()
    _ = graph.captures  # Renews a cached list of them.


def replace_input(op: tf.Operation, position: int, tensor: tf.Tensor) -> None:
    """Rewire an op of a function that is still being traced."""
    op._update_input(position, tensor)


def reroute(old: tf.Tensor, new: tf.Tensor) -> None:
    """Have all the ops that take `old` take `new`, which may itself be made of `old`."""
    for op in dict.fromkeys(op for op in old.consumers() if op is not new.op):
        for position in [i for i, operand in enumerate(op.inputs) if operand is old]:
            replace_input(op, position, new)


def create_op(graph: tf.Graph, op_type: str, inputs: Sequence[tf.Tensor], **options: Any) -> tf.Operation:
    """Add an op as `graph.create_op` does, whose check for deprecated arguments would double the time."""
    return graph._create_op_internal(op_type, list(inputs), **options)


def add_controls(op: tf.Operation, others: Sequence[tf.Operation]) -> None:
    """Have an op wait for these too."""
    op._add_control_inputs(list(others))


def redirect_controls(old: tf.Operation, new: tf.Operation) -> None:
    """Have all the ops that wait for `old` wait for `new`."""
    for op in list(old._control_outputs):
        set_controls(op, [new if other is old else other for other in op.control_inputs])


def forget_captures(graph: tf.Graph, tensors: Sequence[tf.Tensor]) -> None:
    """Have a function that is still being traced take these outer tensors no longer. No op may need them."""
    for tensor in tensors:
        graph.function_captures.pop(id(tensor))


def set_controls(op: tf.Operation, controls: Sequence[tf.Operation]) -> None:
    """Have an op of a function that is still being traced wait for these ops, and no others."""
    op._remove_all_control_inputs()
    op._add_control_inputs(list(controls))


@contextlib.contextmanager
def capturing_instead(copies: Mapping[Any, tf.Tensor]) -> Iterator[None]:
    """Give the ops that are made meanwhile a tensor's copy, by its `ref`, in place of that tensor."""
    graph = tf.compat.v1.get_default_graph()
    capture = graph.capture
    graph.capture = lambda tensor, *args, **kwargs: capture(copies.get(tensor.ref(), tensor), *args, **kwargs)
    try:
        yield
    finally:
        graph.capture = capture


def refuse_export(reasons: Sequence[str]) -> None:
    """Make `tf.saved_model.save` raise with these reasons for the function being traced."""
    graph = tf.compat.v1.get_default_graph()
    if reasons and not tf.executing_eagerly() and is_function_graph(graph):
        graph.mark_as_unsaveable(list(reasons))


def hiding_files(names: frozenset[str]) -> contextlib.AbstractContextManager[Any]:
    """Have errors leave out the frames of these files, for the ops that are made in this block."""
    return _FileFilter(names)


class _FileFilter(tf_stack.StackTraceFilter):  # type: ignore[name-defined]
    def __init__(self, names: frozenset[str]) -> None:
        super().__init__()
        self.names = names

    def get_filtered_filenames(self) -> frozenset[str]:
        return self.names | self.parent.get_filtered_filenames()
