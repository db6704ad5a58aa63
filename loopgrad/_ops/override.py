"""`override_gradients`."""

import contextvars
import difflib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._errors import LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad._ops import calls
from loopgrad._ops.apply import apply_and_commit
from loopgrad._tracing.program import Gradient, Node, Program

_enclosing: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("overrides", default=())
_PLUMBING = {"Const", "Placeholder", "NoOp", "ReadVariableOp"}


def override_gradients(fn: Callable[..., Any], rules: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Replace the gradients of some op types inside `fn`, and nowhere else.

    >>> rounded = loopgrad.override_gradients(lambda x: 3 * tf.round(x), {"Round": lambda op, grad: grad})
    >>> x = tf.Variable(1.2)
    >>> with tf.GradientTape() as tape:
    ...     y = rounded(x)
    >>> float(tape.gradient(y, x))
    3.0

    Args:
      fn: Any TensorFlow function.
      rules: For each op type, `rule(op, *output_grads)`, as `tf.RegisterGradient` would take it.
    """
    calls.require_function("fn", fn)
    if not isinstance(rules, Mapping) or not all(isinstance(op_type, str) for op_type in rules):
        raise LoopgradTypeError(
            f'rules must be a dict from op types to functions, as {{"Mul": rule}}, but is {rules!r}.'
        )
    for op_type, rule in rules.items():
        calls.require_function(f"rules[{op_type!r}]", rule)
    counted = {op_type: _counted(op_type, rule) for op_type, rule in rules.items()}
    current = threading.local()

    # Nested tf.functions are traced apart, once for each set of overrides around this one. Those traces
    # hold the rules, and so the rules hold the scopes.
    scopes: dict[tuple[Any, ...], Any] = {}
    for rule in counted.values():
        rule.scopes = scopes  # type: ignore[attr-defined]

    # A device function is called for each new op, inside control flow and nested functions too.
    def mark(op: tf.Operation) -> str:
        getattr(current, "types", set()).add(op.type)
        # An override nested in this one has been here first, and keeps its rule.
        if op.type in counted and not hasattr(_tensorflow.gradient_rule(op), "scopes"):
            _tensorflow.set_gradient_rule(op, counted[op.type])
        return op.device

    def marked(*args: Any, **kwargs: Any) -> Any:
        scope = scopes.setdefault(_enclosing.get(), _tensorflow.PrivateTraces())
        token = _enclosing.set((*_enclosing.get(), scope))
        try:
            with tf.compat.v1.device(mark), scope.entered():
                return _tensorflow.users_code(fn)(*args, **kwargs)
        finally:
            _enclosing.reset(token)

    def overridden(*args: Any, **kwargs: Any) -> Any:
        call = calls.Call(fn, args, kwargs, None, read_variables=False)
        seen = current.types = set()
        step, result = call.trace(marked)
        for node in _differentiated(step.program):
            seen.add(node.type)
            if node.type in counted and node.gradient is Gradient.BUILT_IN and node.type != "Identity":
                raise UnsupportedError(
                    f"fn calls a loaded or concrete function that holds a {node.type} op, whose gradient is "
                    "fixed. Call the Python function that it came from."
                )
        for op_type in counted.keys() - seen:
            raise _unmatched(op_type, seen - _PLUMBING)
        return result.pack(apply_and_commit(step, call.arguments.tensors, "override"))

    return calls.like(fn, overridden)


def _differentiated(program: Program) -> Iterator[Node]:
    """The nodes, but for the insides of loopgrad's own kernels."""
    for node in program.nodes:
        yield node
        for body in node.bodies if node.gradient is Gradient.BUILT_IN else ():
            yield from _differentiated(body)


def _counted(op_type: str, rule: Callable[..., Any]) -> Callable[..., Any]:
    def counted(op: tf.Operation, *cotangents: Any) -> list[Any]:
        returned = rule(op, *cotangents)
        gradients = list(returned) if isinstance(returned, list | tuple) else [returned]
        if len(gradients) != len(op.inputs):
            raise LoopgradValueError(
                f"The rule for {op_type} returned {len(gradients)} of the {len(op.inputs)} gradients that "
                "the op's "
                f"inputs need ({', '.join(arg.name for arg in op.op_def.input_arg)}). Return one for "
                "each, with None for those that have no gradient."
            )
        return gradients

    return counted


def _unmatched(op_type: str, used: set[str]) -> LoopgradValueError:
    lower = op_type.lower()
    close = [
        name for name in sorted(used) if name.lower().startswith(lower) or lower.startswith(name.lower())
    ]
    close = close or difflib.get_close_matches(op_type, used, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return LoopgradValueError(
        f"The rule for {op_type!r} matches no op in fn.{guess} The op types in fn are "
        f"{', '.join(sorted(used))}."
    )
