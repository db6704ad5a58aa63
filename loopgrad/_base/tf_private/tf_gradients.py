"""The gradient functions of single ops."""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.tf_private import tf_graphs
from loopgrad._base.tf_private.names import private

ops = private(
    "framework.ops",
    "_gradient_registry get_gradient_function Operation._gradient_function Graph._gradient_function_map",
)
gradients_util = private("ops.gradients_util", "_GradientsHelper")
imperative_grad = private("eager.imperative_grad", "imperative_grad")
concrete_function = private("eager.polymorphic_function.concrete_function", "gradients_util")
private("framework.registry", "Registry.lookup Registry.register Registry._registry")


# `tape.gradient` and `tf.gradients` look these up at each call.
TAPE_WALKER, GRAPH_WALKER = (imperative_grad, "imperative_grad"), (gradients_util, "_GradientsHelper")


class _Follower:
    """Stands for the module by which a `tf.function` derives its backward function."""

    def __init__(self, follow: Callable[[tf.Graph, list[Any]], list[Any]]) -> None:
        self.follow = follow

    def __getattr__(self, name: str) -> Any:
        return getattr(gradients_util, name)

    def _GradientsHelper(self, *args: Any, **kwargs: Any) -> Any:
        return self.follow(kwargs.get("src_graph"), gradients_util._GradientsHelper(*args, **kwargs))


def follow_backward_functions(follow: Callable[[tf.Graph, list[Any]], list[Any]]) -> None:
    """From now on, `follow(graph, gradients)` gives the gradients that a `tf.function` has derived."""
    concrete_function.gradients_util = _Follower(follow)


def gradient_rule(op: tf.Operation) -> Callable[..., Any] | None:
    """The gradient function attached to this one op, if any."""
    return op._gradient_function


# The function by which TensorFlow would differentiate an op.
gradient_function = ops.get_gradient_function


def registered_gradient(op: tf.Operation, *cotangents: Any) -> Any:
    """Apply TensorFlow's own gradient function for the type of `op`."""
    function = ops._gradient_registry.lookup(op.type)
    return function(op, *cotangents) if function else [None] * len(op.inputs)


def has_tensorflows_custom_gradient(op: tf.Operation) -> bool:
    """Whether `op` comes from a `tf.custom_gradient` that stands for a true derivative, as tanh's does."""
    function = ops._gradient_registry._registry.get(op.get_attr("_gradient_op_type").decode(), {}).get("type")
    for name in ("tape_grad_fn", "grad_fn"):
        closure = getattr(function, "__closure__", None)
        cells = zip(function.__code__.co_freevars, closure) if closure else ()
        function = next((cell.cell_contents for free, cell in cells if free == name), None)
    names = "tanh.<locals>._tanh_float64.<locals>.grad", "swish.<locals>.swish_impl.<locals>.grad"
    is_tensorflows = (getattr(function, "__module__", None) or "").startswith("tensorflow.python.ops.")
    return is_tensorflows and getattr(function, "__qualname__", "") in names


def set_gradient_rule(op: tf.Operation, rule: Callable[..., Any]) -> None:
    """Give one op a gradient. `tf.RegisterGradient` would keep the closure for good."""
    op._gradient_function = rule


@contextlib.contextmanager
def exported_gradient(op_type: str, rule: Callable[..., Any], prefix: str) -> Iterator[None]:
    """Give the `op_type` ops made in this scope a gradient that SavedModel exports.

    Export looks gradients up in the global registry. The entry there is weak, and goes with the op.
    """
    name, weak = f"{prefix}{uuid.uuid4().hex}", weakref.proxy(rule)
    ops._gradient_registry.register(lambda op, *grads: weak(op, *grads), name)
    weakref.finalize(rule, ops._gradient_registry._registry.pop, name, None)
    graph = tf.compat.v1.get_default_graph()
    outer, graph._gradient_function_map = graph._gradient_function_map, {op_type: rule}
    try:
        with graph.gradient_override_map({op_type: name}):
            yield
    finally:
        graph._gradient_function_map = outer


def gradient_of_body(body: tf.Graph, carries: Sequence[int]) -> tuple[tf.Graph, list[tf.Tensor]]:
    """A scratch graph that captures what the gradient of a loop's body reads, and the gradients in it."""
    sources = [tensor for i, tensor in enumerate(body.inputs) if i in carries or tensor.dtype == tf.resource]
    return scratch_gradient(body, [body.outputs[i] for i in carries], sources)


def scratch_gradient(
    body: tf.Graph, outputs: Sequence[tf.Tensor], sources: Sequence[tf.Tensor]
) -> tuple[tf.Graph, list[tf.Tensor]]:
    """Take a gradient of a function in a graph that never runs. Give that, and the gradients in it."""
    with body.as_default(), tf_graphs.FuncGraph("scratch").as_default() as scratch:
        cotangents = [tf.compat.v1.placeholder(output.dtype, output.shape) for output in outputs]
        gradients = gradients_util._GradientsHelper(outputs, sources, cotangents, src_graph=body)
    return scratch, tf.nest.flatten([g for g in gradients if g is not None], expand_composites=True)
