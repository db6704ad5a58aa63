"""`override_gradients`."""

import difflib
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._base import arguments, context
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad._base.tf_private import tf_functions, tf_gradients, tf_settings
from loopgrad._ir.program import Gradient, Node, Program
from loopgrad._runtime.apply import apply
from loopgrad._tracing import calls
from loopgrad._tracing.reader import GradientRule

_PLUMBING = {"Const", "Placeholder", "NoOp", "ReadVariableOp"}


def override_gradients(fn: Callable[..., Any], rules: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """Replace the gradients of some op types inside `fn`, and nowhere else.

    Examples:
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
    arguments.require_function("fn", fn)
    if not isinstance(rules, Mapping) or not all(isinstance(op_type, str) for op_type in rules):
        raise LoopgradTypeError(
            f'rules must be a dict from op types to functions, as {{"Mul": rule}}, but is {rules!r}.'
        )
    for op_type, rule in rules.items():
        arguments.require_function(f"rules[{op_type!r}]", rule)
    # Nested tf.functions are traced apart, once for each set of overrides around this one.
    scopes: dict[tuple[Any, ...], Any] = {}
    counted = {op_type: _Rule(rule, scopes) for op_type, rule in rules.items()}
    current = threading.local()

    # A device function is called for each new op, inside control flow and nested functions too.
    def mark(op: tf.Operation) -> str:
        if not context.now().promotes:  # Such as the division that finishes a mean.
            if op.type in counted and tf_gradients.gradient_rule(op) is None:
                own = GradientRule(tf_gradients.registered_gradient, Gradient.TRUSTED)
                tf_gradients.set_gradient_rule(op, own)
            return op.device
        getattr(current, "types", set()).add(op.type)
        # An override nested in this one has been here first, and keeps its rule.
        if op.type in counted and not isinstance(tf_gradients.gradient_rule(op), _Rule):
            tf_gradients.set_gradient_rule(op, counted[op.type])
        return op.device

    def marked(*args: Any, **kwargs: Any) -> Any:
        enclosing = context.now().overrides
        scope = scopes.setdefault(enclosing, tf_functions.PrivateTraces())
        with context.changed(overrides=(*enclosing, scope)), tf.compat.v1.device(mark), scope.entered():
            return tf_settings.users_code(fn)(*args, **kwargs)

    def overridden(*args: Any, **kwargs: Any) -> Any:
        call = calls.Call(fn, args, kwargs, None, hand_written=False).with_attachments()
        seen = current.types = set()
        traced, result = call.trace("override_gradients", marked)
        for node in _differentiated(traced.step.program):
            seen.add(node.type)
            if node.type in counted and node.gradient is Gradient.BUILT_IN and node.type != "Identity":
                raise UnsupportedError(
                    f"fn calls a loaded or concrete function that holds a {node.type} op, whose gradient is "
                    "fixed. Call the Python function that it came from."
                )
        for op_type in counted.keys() - seen:
            raise _unmatched(op_type, seen - _PLUMBING)
        return call.returned(result, apply(traced, call.arguments.tensors, "override"))

    return arguments.like(fn, overridden)


def _differentiated(program: Program) -> Iterator[Node]:
    """The nodes, but for the insides of loopgrad's own kernels."""
    for node in program.nodes:
        yield node
        for body in node.bodies if node.gradient is Gradient.BUILT_IN else ():
            yield from _differentiated(body)


@dataclass(eq=False)
class _Rule:
    function: Callable[..., Any]
    # The traces that were made in these scopes hold the rule, and so keep the scopes alive.
    scopes: dict[tuple[Any, ...], Any]

    def __call__(self, op: tf.Operation, *cotangents: Any) -> list[Any]:
        returned = self.function(op, *cotangents)
        gradients = list(returned) if isinstance(returned, list | tuple) else [returned]
        if len(gradients) != len(op.inputs):
            raise LoopgradValueError(
                f"The rule for {op.type} returned {len(gradients)} of the {len(op.inputs)} gradients that "
                f"the op's inputs need ({', '.join(arg.name for arg in op.op_def.input_arg)}). Return one "
                "for each, with None for those that have no gradient."
            )
        return gradients


def _unmatched(op_type: str, used: set[str]) -> LoopgradValueError:
    lower = op_type.lower()
    close = [each for each in sorted(used) if each.lower()[: len(lower)] == lower[: len(each)]]
    close = close or difflib.get_close_matches(op_type, used, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    types = f"The op types in fn are {', '.join(sorted(used))}."
    return LoopgradValueError(f"The rule for {op_type!r} matches no op in fn.{guess} {types}")
