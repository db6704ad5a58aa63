"""Takes part in how `tf.function` traces and runs, and runs Python from a graph."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from loopgrad._base.tf_private import tf_settings, tf_tapes
from loopgrad._base.tf_private.names import private

while_v2 = private("ops.while_v2", "while_loop _build_while_op")
function_context = private(
    "eager.polymorphic_function.function_context", "make_function_context EagerContext.xla_context_id"
)
polymorphic_function = private(
    "eager.polymorphic_function.polymorphic_function",
    "Function._initialize Function._created_variables "
    "Function._variable_creation_config Function.add_initializers_to",
)
atomic_function = private(
    "eager.polymorphic_function.atomic_function",
    "make_call_op_in_graph AtomicFunction.graph AtomicFunction.cached_definition",
)
concrete_function = private(
    "eager.polymorphic_function.concrete_function",
    "ConcreteFunction._select_forward_and_backward_functions ConcreteFunction.inference_fn",
)
tracing_compilation = private(
    "eager.polymorphic_function.tracing_compilation", "_maybe_define_function.tracing_options"
)
func_graph = private("framework.func_graph", "func_graph_from_py_func.create_placeholders")
control_flow_ops = private("ops.control_flow_ops", "XLAControlFlowContext._outer_context")
script_ops = private("ops.script_ops", "EagerFunc _py_funcs FuncRegistry._funcs")
eager = private("eager.context", "eager_mode")
tf_decorator = private("util.tf_decorator", "make_decorator")
variable_utils = private("util.variable_utils", "convert_variables_to_tensors")
private("framework.ops", "Graph._get_control_flow_context Graph._set_control_flow_context")
# Stops a running graph between two of its ops.
CancellationManager = private(
    "eager.cancellation", "CancellationManager.get_cancelable_function"
).CancellationManager

# Every graph loop is traced by the first of these, which ends by giving its graphs to the second. The third
# makes the part of a `tf.function`'s cache key that is no argument. Their callers look them up at each call.
LOOP_TRACER, LOOP_BUILDER = (while_v2, "while_loop"), (while_v2, "_build_while_op")

TRACE_KEY = (function_context, "make_function_context")
# Traces a function, a branch or a gradient. Only a `tf.function` passes it `create_placeholders`.
FUNCTION_TRACER = (func_graph, "func_graph_from_py_func")
# In a graph, the first of these picks how a call will be differentiated, and the second then makes its op.
CALL_PLANNER = (concrete_function.ConcreteFunction, "_select_forward_and_backward_functions")
CALL_BUILDER = (atomic_function, "make_call_op_in_graph")


def extended_trace_key(key: Any, more: object) -> Any:
    return key._replace(context=key.context._replace(xla_context_id=(key.context.xla_context_id, more)))


def earlier_traces() -> list[tf.Graph]:
    """List the graphs of the `tf.function` that is being traced, or whose key is being made."""
    frame = tf_settings.frame_of(tracing_compilation._maybe_define_function)
    cache = frame and frame.f_locals["tracing_options"].function_cache
    return [] if cache is None else [function.graph for function in cache.values()]


def will_be_discarded() -> bool:
    """Tell whether this is a first trace that has made variables, and need not even initialize them."""
    first = tf_settings.frame_of(polymorphic_function.Function._initialize)
    if first is None or first.f_locals["add_initializers_to"]:
        return False
    function, nearest = (
        first.f_locals["self"],
        tf_settings.frame_of(tracing_compilation._maybe_define_function),
    )
    is_own = nearest.f_locals["tracing_options"] is function._variable_creation_config
    return is_own and bool(function._created_variables)


def flat_loop_variables(loop_vars: Any) -> list[Any]:
    """One for each tensor that `tf.while_loop` makes of them."""
    return tf.nest.flatten(variable_utils.convert_variables_to_tensors(loop_vars), expand_composites=True)


class PrivateTraces(control_flow_ops.XLAControlFlowContext):  # type: ignore[name-defined]
    """A scope in which each `tf.function` has traces of its own, which no call outside it uses.

    A context of this class is the only part of a function's cache key that a library can set. The key has
    its id, so whatever those traces refer to must keep it alive.
    """

    def IsXLAContext(self) -> bool:
        return False

    def RequiresUniqueFunctionRetracing(self) -> bool:
        return True

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        graph, self._outer_context = tf.compat.v1.get_default_graph(), None
        outer = graph._get_control_flow_context()
        graph._set_control_flow_context(self)
        try:
            yield
        finally:
            graph._set_control_flow_context(outer)


class FunctionWithVectorizedTraces(polymorphic_function.Function):  # type: ignore[name-defined]
    """A `tf.function` that is traced apart for calls under `tf.vectorized_map`."""

    _vectorized = functools.cached_property(lambda _: PrivateTraces())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_vectorized = not tf.executing_eagerly() and tf_settings.is_vectorizing()
        with self._vectorized.entered() if is_vectorized else contextlib.nullcontext():
            return super().__call__(*args, **kwargs)


def function_like(function: Callable[..., Any], **options: Any) -> Any:
    """Decorate `function` as `tf.function` does, with the class above."""
    traced = FunctionWithVectorizedTraces(function, getattr(function, "__name__", "function"), **options)
    return tf_decorator.make_decorator(function, traced, "tf.function")


class PythonKernel(script_ops.EagerFunc):  # type: ignore[name-defined]
    """A pure function of eager tensors, as an op. `tf.py_function` may keep its arguments for a gradient."""

    tokens: ClassVar[set[bytes]] = set()

    def __init__(self, function: Callable[..., list[tf.Tensor]]) -> None:
        self.function, self.token = function, script_ops._py_funcs.insert(self)
        self.tokens.add(self.token.encode())

    def __call__(self, device: str | None, token: str, arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with eager.eager_mode(), tf_tapes.stop_recording(), tf.device("CPU:0"):
            return self.function(*arguments)

    def op(self, inputs: Sequence[tf.Tensor], dtypes: Sequence[tf.DType]) -> list[tf.Tensor]:
        return tf.raw_ops.EagerPyFunc(input=inputs, token=self.token, Tout=dtypes)

    @classmethod
    def runs_in(cls, op: tf.Operation) -> bool:
        return op.type == "EagerPyFunc" and op.get_attr("token") in cls.tokens


def numpy_function_of(token: bytes) -> Any:
    """Look up the Python function that a `tf.numpy_function` op calls."""
    return script_ops._py_funcs._funcs.get(token.decode())


def traced(function: Callable[..., Any], *specs: Any, xla: bool = False, opaque: bool = False) -> Any:
    """Make a concrete function of loopgrad's code. The graph optimizer does not inline an `opaque` one."""
    options = {"jit_compile": xla or None, "experimental_attributes": {"_noinline": True} if opaque else None}
    return tf.function(function, autograph=False, **options).get_concrete_function(*specs)
