"""Refuses a body whose variables something else may use, since a loop works on its own copy of each."""

import inspect
import itertools
from collections.abc import Collection, Iterable
from typing import Any

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import check
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_values, tf_xla
from loopgrad._ir.step import Step
from loopgrad._tracing import escapes
from loopgrad._tracing.captures import Captures

TWO_HANDLES = (
    "The body writes a variable that it may also reach by a second handle, where it would miss the write. "
    "Pass all its variables of that shape as arguments of the tf.function, or close over them all."
)
# Code that names one of these may get at any attribute.
_REFLECTIVE = frozenset({"__dict__", "attrgetter", "getattr", "vars"})
# Where a property, and a class method or a static one, keep their function.
_WRAPPED = ("fget", "__func__")


def _outermost(handle: tf.Tensor) -> tf.Tensor:
    """Follow a handle out of the functions that have captured it."""
    while tf.is_symbolic_tensor(handle):
        captures = handle.graph.captures if tf_graphs.is_function_graph(handle.graph) else ()
        outer = [external for external, internal in captures if internal is handle]
        if not (outer or handle.op.type == "Identity"):
            break
        handle = outer[0] if outer else handle.op.inputs[0]
    return handle


def _origin(handle: tf.Tensor) -> tuple[str, object]:
    """Tell how a handle was made, and what sets it apart from all other variables that were made so."""
    handle = _outermost(handle)
    if any(handle is _outermost(argument) for argument in tf_values.variable_arguments()):
        # A function is traced again if two of its arguments are one variable.
        return "argument", id(handle)
    if tf.is_symbolic_tensor(handle):
        return handle.op.type, id(handle) if handle.op.type in ("Placeholder", "VarHandleOp") else None
    with tf.init_scope():
        return "eager", tf.io.serialize_tensor(handle).numpy() if "CPU" in handle.device else id(handle)


def doubtful_pairs(
    written: Collection[tf.Tensor], handles: Iterable[tf.Tensor]
) -> list[tuple[tf.Tensor, ...]]:
    """Find the pairs of handles that may stand for one written variable, in this call or a later one."""
    specs = {id(h): (h, spec) for h in handles if written and (spec := tf_values.variable_spec(h))}
    origins = {key: _origin(handle) for key, (handle, _) in specs.items()}
    pairs = itertools.product(map(id, written), specs)
    alike = ((a, b) for a, b in pairs if a != b and specs[a][1].is_compatible_with(specs[b][1]))
    doubtful = ((a, b) for a, b in alike if origins[a][0] != origins[b][0] or origins[a] == origins[b])
    return [(specs[first][0], specs[second][0]) for first, second in doubtful]


def refuse_second_handles(step: Step, captures: Captures, is_nested: bool) -> None:
    """Raise now, or have the loop wait for a check that raises. An enclosing loop makes its own."""
    handles = [captures.externals[slot] for slot in step.specs if captures.is_variable(slot)]
    for pair in doubtful_pairs([captures.externals[slot] for slot in step.writes], handles):
        # Only a CPU has an op that looks at a handle. XLA itself refuses two handles of one variable.
        is_checked = not (is_nested or tf_xla.in_xla_context())
        if _origin(pair[0]) == _origin(pair[1]) or (is_checked and tf.config.list_logical_devices("GPU")):
            raise UnsupportedError(TWO_HANDLES)
        if is_checked:
            differ = check(tf.not_equal(*map(tf.io.serialize_tensor, pair)), TWO_HANDLES)
            captures.controls[id(differ)] = differ


def _used_by(function: Any) -> list[Any]:
    """List what a function can get at. Of an object, that is the attributes which the code names."""
    names: set[str] = set()

    def is_users(code: Any) -> bool:
        return inspect.isfunction(code) and source.is_user_file(code.__code__.co_filename)

    def methods(holder: Any) -> list[Any]:
        """Those that are named, and the user's special methods, which are called by no name."""
        found = []
        for name, member in (item for owner in type(holder).__mro__ for item in vars(owner).items()):
            member = next((getattr(member, part) for part in _WRAPPED if hasattr(type(member), part)), member)
            is_special = name.startswith("__") and name != "__init__" and is_users(member)
            found += [member] if is_special or (name in names and callable(member)) else []
        return found

    def follows(holder: Any, name: str) -> bool:
        if name in names or name not in getattr(holder, "__dict__", ()) or names & _REFLECTIVE:
            return True
        # A library's method may use any attribute.
        return not all(map(is_users, methods(holder)))

    function = inspect.unwrap(function)
    roots = [function, getattr(function, "__call__", None)]  # noqa: B004
    while True:
        reached = [value for value, _, _ in escapes.reachable(roots, follows)]
        own = [method for value in reached for method in methods(value) if is_users(method)]
        # The code of nested functions and comprehensions is among a function's constants.
        codes = [value.__code__ for value in (*reached, *own) if is_users(value)]
        for code in codes:
            codes += filter(inspect.iscode, code.co_consts)
        if (named := {name for code in codes for name in code.co_names}) <= names:
            return reached
        names |= named
        roots = list({id(root): root for root in (*roots, *own)}.values())


def refuse_callbacks(step: Step, captures: Captures) -> None:
    """Raise if a stateful `tf.numpy_function` in the body can get at one of the body's variables."""
    variables = {id(variable) for variable in captures.variables.values()}
    for node in (node for node in step.program.walk() if node.type == "PyFunc" and variables):
        for value in _used_by(tf_functions.numpy_function_of(node.attrs["token"].s)):
            if id(value) in variables:
                raise UnsupportedError(
                    f"The body uses {value.name}, and so may its tf.numpy_function. The loop works on a copy "
                    "of the variable, which that function does not see. Hand values to the function as "
                    "arguments and take them back as results, or pass stateful=False if it is pure."
                )
