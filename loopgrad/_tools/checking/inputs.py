"""Which arguments and variables a check varies."""

import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.arguments import positional_names, signature_of
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.tensors import is_inexact, leaves_with_names

# From the value of each input to the real and complex results. A variable stands for itself.
Function = Callable[[Sequence[Any]], list[tf.Tensor]]


@dataclass(frozen=True)
class Input:
    name: str
    source: Any  # A tensor or a variable.
    value: np.ndarray
    leaf: int | None = None  # A tensor's place among the flattened arguments.

    @property
    def is_variable(self) -> bool:
        return isinstance(self.source, tf.Variable)


def _as_variable(value: Any) -> Any:
    """The `tf.Variable` that `value` is, or that it wraps as a Keras variable does; otherwise `None`."""
    inner = value if isinstance(value, tf.Variable) else getattr(value, "value", None)
    return inner if isinstance(inner, tf.Variable) else None


def add_variable(inputs: list[Input], given: Any, name: str | None, notes: list[str]) -> None:
    variable = _as_variable(given)
    if any(entry.source is variable for entry in inputs):
        return
    name = name or f"variable {getattr(given, 'path', variable.name.removesuffix(':0'))}"
    twins = sum(entry.name.split(" #")[0] == name for entry in inputs)
    name += f" #{twins + 1}" if twins else ""
    if is_inexact(variable.dtype):
        inputs.append(Input(name, variable, np.array(variable.numpy())))
    else:
        notes.append(f"`{name}` is {variable.dtype.name}, so it has no gradient.")


def _parse_wrt(wrt: Any, count: int) -> tuple[set[int], list[Any]]:
    if wrt is None:
        return set(range(count)), []
    positions, variables = set(), []
    for item in tf.nest.flatten(list(wrt) if isinstance(wrt, range | set) else wrt):
        if _as_variable(item) is not None:
            variables.append(item)
        elif isinstance(item, bool) or not isinstance(item, int | np.integer):
            raise LoopgradTypeError(
                f"`wrt` takes argument positions and variables, got {reprlib.repr(item)}. "
                "To check a tensor, make it an argument of `fn` and give its position."
            )
        elif not -count <= item < count:
            raise LoopgradValueError(
                f"`wrt` names position {item}, but {count} arguments were given. Positions count from 0."
            )
        else:
            positions.add(int(item) % count)
    return positions, variables


def select_inputs(fn: Callable[..., Any], args: tuple, wrt: Any) -> tuple[list[Any], list[Input], list[str]]:
    """The flattened arguments, the inputs to check, and a note on each chosen input that cannot be."""
    positions, variables = _parse_wrt(wrt, len(args))
    names = positional_names(signature_of(fn), len(args))
    names += [f"args[{i}]" for i in range(len(names), len(args))]
    named = [
        (position, name, tf.constant(leaf) if _is_numeric_array(leaf) else leaf)
        for position, (root, arg) in enumerate(zip(names, args))
        for name, leaf in leaves_with_names(arg, root)
    ]
    leaves = [leaf for _, _, leaf in named]
    # A Python float has no dtype of its own, so it takes that of the tensors it will meet.
    dtypes = {tf.as_dtype(x.dtype) for x in leaves if isinstance(x, tf.Tensor) or _as_variable(x) is not None}
    reals = {dtype.real_dtype for dtype in dtypes if is_inexact(dtype)}
    real = reals.pop() if len(reals) == 1 else tf.float32

    inputs: list[Input] = []
    notes: list[str] = []
    for place, (position, name, leaf) in enumerate(named):
        if position not in positions or leaf is None:
            continue
        if isinstance(leaf, float):
            leaf = tf.constant(leaf, real)
        elif isinstance(leaf, complex):
            leaf = tf.constant(leaf, tf.complex64 if tf.complex64 in dtypes else tf.complex128)
        if _as_variable(leaf) is not None:
            add_variable(inputs, leaf, name, notes)
        elif isinstance(leaf, tf.Tensor) and is_inexact(leaf.dtype):
            # A copy, so that a tensor given twice counts as two inputs.
            inputs.append(Input(name, tf.identity(leaf), np.array(leaf.numpy()), place))
        elif isinstance(leaf, tf.Tensor | int):
            kind = leaf.dtype.name if isinstance(leaf, tf.Tensor) else f"a Python {type(leaf).__name__}"
            notes.append(f"`{name}` is {kind}, so it has no gradient.")
        else:
            notes.append(f"`{name}` is a {type(leaf).__name__}, which is passed through unchecked.")
    for variable in variables:
        add_variable(inputs, variable, None, notes)
    return leaves, inputs, notes


def _is_numeric_array(leaf: Any) -> bool:
    is_array = isinstance(leaf, np.ndarray | np.generic)
    return is_array and (leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16")


def inexact_results(result: Any) -> list[tf.Tensor]:
    """The real and complex leaves, as distinct tensors. Those that left TensorFlow count too."""
    leaves = [y.values if isinstance(y, tf.SparseTensor) else y for y in tf.nest.flatten(result)]
    leaves = [y.flat_values if isinstance(y, tf.RaggedTensor) else y for y in leaves]
    numbers = (y for y in leaves if hasattr(y, "dtype") or isinstance(y, float | complex))
    tensors = map(tf.convert_to_tensor, numbers)
    return [tf.identity(y) for y in tensors if is_inexact(y.dtype)]
