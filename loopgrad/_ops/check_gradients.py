"""Check gradients against finite differences.

For a random cotangent u and a random direction v, the gradient g of Re<u, fn(x)> must satisfy
Re<g, v> = d/dh Re<u, fn(x + h v)>. Order k + 1 is the same check on the gradient function of order k.
"""

import dataclasses
import inspect
import math
import numbers
import reprlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._errors import GradientCheckError, LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad._tables import Report, Table

# By real dtype: the gap between 1 and the next number, and the default `rtol`.
_PRECISION = {
    tf.float64: (2.0**-52, 1e-6),
    tf.float32: (2.0**-23, 5e-3),
    tf.float16: (2.0**-10, 3e-2),
    tf.bfloat16: (2.0**-7, 1e-1),
}
_TRIALS = 3
_VERDICTS = ("ok", "zero within noise", "inconclusive", "MISMATCH")  # Best first.

# From the value of each input to the real and complex results. A variable stands for itself.
_Function = Callable[[Sequence[Any]], list[tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Check:
    """One input's derivative along one direction, found both ways. `gradient` is `None` if there is none."""

    name: str
    order: int
    gradient: float | None
    finite_difference: float
    tolerance: float
    verdict: str


@dataclasses.dataclass(frozen=True, repr=False)
class GradientReport(Report):
    """What `check_gradients` compared: the worst direction for each input and order."""

    checks: list[Check]
    notes: list[str]

    def _tables(self) -> list[Table]:
        columns = ("input", "order", "gradient", "finite difference", "tolerance", "verdict")
        rows = [
            (c.name, c.order, _show(c.gradient), _show(c.finite_difference), f"{c.tolerance:.1e}", c.verdict)
            for c in self.checks
        ]
        return [Table(columns, rows, "<>>>>", "Derivatives along random directions", self.notes)]


@dataclasses.dataclass(frozen=True)
class _Input:
    name: str
    source: Any  # A tensor or a variable.
    value: np.ndarray
    leaf: int | None = None  # A tensor's place among the flattened arguments.

    @property
    def is_variable(self) -> bool:
        return isinstance(self.source, tf.Variable)


def check_gradients(
    fn: Callable[..., Any],
    *args: Any,
    wrt: Any = None,
    order: int = 1,
    rtol: float | None = None,
    atol: float | None = None,
) -> GradientReport:
    """Compare the gradients of `fn(*args)` with finite differences, along random directions.

    Args:
      fn: A deterministic function that returns a nest of tensors. It is called eagerly, many times.
      *args: Its arguments: nests of tensors, variables, arrays and numbers. Anything else passes through.
      wrt: An argument position, a variable, or a list of these. By default, every real or complex
        argument and every trainable variable that `fn` reads.
      order: Check derivatives up to this order.
      rtol: The error allowed, relative to the derivative's size. The default suits the coarsest dtype.
      atol: The absolute error allowed. The default is the estimated error of the finite differences.

    Returns:
      A report that prints the numbers side by side.

    Raises:
      GradientCheckError: A gradient is wrong, or is `None` where the result does depend on the input.

    >>> check_gradients(tf.sin, np.array([0.5, 1.0])).checks[0].verdict
    'ok'
    """
    _validate(fn, order, rtol, atol)
    leaves, inputs, notes = _select(fn, args, wrt)

    def function(values: Sequence[Any]) -> list[tf.Tensor]:
        given = {entry.leaf: value for entry, value in zip(inputs, values)}
        flat = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
        return _results(fn(*tf.nest.pack_sequence_as(args, flat)))

    try:
        with tf.GradientTape() as tape:  # This call also builds any layers.
            first = function([entry.source for entry in inputs])
        if wrt is None:
            for variable in tape.watched_variables():
                _add_variable(inputs, variable, None, notes)
        del tape
        if not inputs:
            raise LoopgradValueError(
                " ".join(["There is nothing to check.", *notes, "Pass a real or complex tensor or variable."])
            )
        if not first:
            raise LoopgradValueError(
                "`fn` returns no real or complex tensor, so it has no gradient to check."
            )
        if not all(np.isfinite(_wide(y)).all() for y in first):
            raise LoopgradValueError("`fn` returns NaN or infinity at `args`. Check it where it is finite.")
        eps, default_rtol = max(_PRECISION[x.dtype.real_dtype] for x in first + [i.source for i in inputs])
        _require_repeatable(function, inputs, first, eps, calls=1)
        checks = _check_orders(function, inputs, order, eps, default_rtol if rtol is None else rtol, atol)
        # A random function can repeat itself once by chance, so look harder before blaming the gradient.
        failed = any(check.verdict in ("inconclusive", "MISMATCH") for check in checks)
        _require_repeatable(function, inputs, first, eps, calls=10 if failed else 2)
    finally:
        for entry in inputs:
            if entry.is_variable:
                entry.source.assign(entry.value)
    return _conclude(GradientReport(checks, notes))


def _validate(fn: Any, order: Any, rtol: Any, atol: Any) -> None:
    if not callable(fn):
        raise LoopgradTypeError(
            f"`fn` must be callable, got {reprlib.repr(fn)}. Write check_gradients(f, x)."
        )
    if isinstance(order, bool) or not isinstance(order, numbers.Integral):
        raise LoopgradTypeError(f"`order` must be an integer, got {order!r}.")
    if order < 1:
        raise LoopgradValueError(f"`order` must be 1 or more, got {order}.")
    for name, value in (("rtol", rtol), ("atol", atol)):
        if value is not None and not isinstance(value, numbers.Real):
            raise LoopgradTypeError(f"`{name}` must be a number or None, got {value!r}.")
        if value is not None and not 0 <= float(value) < math.inf:
            raise LoopgradValueError(f"`{name}` must be finite and 0 or more, got {value!r}.")
    if not tf.executing_eagerly():
        raise UnsupportedError(
            "check_gradients() needs values, and was called while building a graph. "
            "Call it eagerly; `fn` itself may be a tf.function."
        )


# Inputs and results


def _as_variable(value: Any) -> Any:
    """The `tf.Variable` that `value` is, or that it wraps as a Keras variable does; otherwise `None`."""
    inner = value if isinstance(value, tf.Variable) else getattr(value, "value", None)
    return inner if isinstance(inner, tf.Variable) else None


def _differentiable(dtype: tf.DType) -> bool:
    return dtype.real_dtype in _PRECISION


def _names(fn: Callable[..., Any], count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [names[i] if i < len(names) else f"args[{i}]" for i in range(count)]


def _named_leaves(name: str, nest: Any) -> Iterator[tuple[str, Any]]:
    """The leaves in `tf.nest.flatten`'s order, each with the expression that selects it."""
    if not tf.nest.is_nested(nest):
        yield name, nest
    elif hasattr(nest, "keys"):
        for key in sorted(nest):
            yield from _named_leaves(f"{name}[{key!r}]", nest[key])
    elif isinstance(nest, Sequence):
        for i, item in enumerate(nest):
            yield from _named_leaves(
                name + (f".{nest._fields[i]}" if hasattr(nest, "_fields") else f"[{i}]"), item
            )
    else:
        yield from ((f"{name} (leaf {i})", leaf) for i, leaf in enumerate(tf.nest.flatten(nest)))


def _add_variable(inputs: list[_Input], given: Any, name: str | None, notes: list[str]) -> None:
    variable = _as_variable(given)
    if any(entry.source is variable for entry in inputs):
        return
    name = name or f"variable {getattr(given, 'path', variable.name.removesuffix(':0'))}"
    twins = sum(entry.name.split(" #")[0] == name for entry in inputs)
    name += f" #{twins + 1}" if twins else ""
    if _differentiable(variable.dtype):
        inputs.append(_Input(name, variable, np.array(variable.numpy())))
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


def _select(fn: Callable[..., Any], args: tuple, wrt: Any) -> tuple[list[Any], list[_Input], list[str]]:
    """The flattened arguments, the inputs to check, and a note on each chosen input that cannot be."""
    positions, variables = _parse_wrt(wrt, len(args))
    named = [
        (position, name, tf.constant(leaf) if _is_numeric_array(leaf) else leaf)
        for position, (root, arg) in enumerate(zip(_names(fn, len(args)), args))
        for name, leaf in _named_leaves(root, arg)
    ]
    leaves = [leaf for _, _, leaf in named]
    # A Python float has no dtype of its own, so it takes that of the tensors it will meet.
    dtypes = {tf.as_dtype(x.dtype) for x in leaves if isinstance(x, tf.Tensor) or _as_variable(x) is not None}
    reals = {dtype.real_dtype for dtype in dtypes if _differentiable(dtype)}
    real = reals.pop() if len(reals) == 1 else tf.float32

    inputs: list[_Input] = []
    notes: list[str] = []
    for place, (position, name, leaf) in enumerate(named):
        if position not in positions or leaf is None:
            continue
        if isinstance(leaf, float):
            leaf = tf.constant(leaf, real)
        elif isinstance(leaf, complex):
            leaf = tf.constant(leaf, tf.complex64 if tf.complex64 in dtypes else tf.complex128)
        if _as_variable(leaf) is not None:
            _add_variable(inputs, leaf, name, notes)
        elif isinstance(leaf, tf.Tensor) and _differentiable(leaf.dtype):
            # A copy, so that a tensor given twice counts as two inputs.
            inputs.append(_Input(name, tf.identity(leaf), np.array(leaf.numpy()), place))
        elif isinstance(leaf, tf.Tensor | int):
            kind = leaf.dtype.name if isinstance(leaf, tf.Tensor) else f"a Python {type(leaf).__name__}"
            notes.append(f"`{name}` is {kind}, so it has no gradient.")
        else:
            notes.append(f"`{name}` is a {type(leaf).__name__}, which is passed through unchecked.")
    for variable in variables:
        _add_variable(inputs, variable, None, notes)
    return leaves, inputs, notes


def _is_numeric_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | np.generic) and (
        leaf.dtype.kind in "biufc" or leaf.dtype.name == "bfloat16"
    )


def _results(result: Any) -> list[tf.Tensor]:
    """The real and complex leaves, as distinct tensors. Those that left TensorFlow count too."""
    leaves = [
        y.values if isinstance(y, tf.RaggedTensor | tf.SparseTensor) else y for y in tf.nest.flatten(result)
    ]
    leaves = [y.flat_values if isinstance(y, tf.RaggedTensor) else y for y in leaves]
    tensors = [
        tf.convert_to_tensor(y) for y in leaves if hasattr(y, "dtype") or isinstance(y, float | complex)
    ]
    return [tf.identity(y) for y in tensors if _differentiable(y.dtype)]


def _wide(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _join(tensors: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(_wide(tensor).ravel() for tensor in tensors)])


def _require_repeatable(
    function: _Function, inputs: list[_Input], first: list, eps: float, calls: int
) -> None:
    for _ in range(calls):
        again = function([entry.source for entry in inputs])
        for entry in inputs:
            if entry.is_variable and np.asarray(entry.source.numpy()).tobytes() != entry.value.tobytes():
                raise LoopgradValueError(
                    f"`fn` is stateful: it writes to `{entry.name}`, so finite differences cannot hold that "
                    "still. Move the write out of `fn`, or leave the variable out with `wrt`."
                )
        shapes = [[tuple(y.shape) for y in results] for results in (first, again)]
        change = "in shape" if shapes[0] != shapes[1] else None
        for a, b in zip(map(_wide, first), map(_wide, again)) if change is None else ():
            gap = np.abs(a - b).max(initial=0)
            if not gap <= 4 * eps * np.abs(a).max(initial=0):  # Parallel sums may round differently.
                change = f"by {gap:.3g}"
        if change:
            raise LoopgradValueError(
                f"`fn` is random or stateful: two calls with the same arguments differ {change}, so finite "
                "differences would mean nothing. Use tf.random.stateless_* or training=False, or reset the "
                "seeds and state at the top of `fn`."
            )


# The comparison


def _random(rng: np.random.Generator, shape: Sequence[int], dtype: tf.DType) -> np.ndarray:
    """Entries of size about 1, with none so small that its element would go unchecked."""
    size = rng.uniform(0.5, 1.5, shape)
    phase = np.exp(2j * np.pi * rng.random(shape)) if dtype.is_complex else rng.choice([-1.0, 1.0], shape)
    return np.asarray(size * phase)


def _pull_back(function: _Function, values: Sequence[Any], cotangents: Sequence[tf.Tensor]) -> list[Any]:
    with tf.GradientTape() as tape:
        tape.watch(list(values))
        results = function(values)
    gradients = tape.gradient(results, list(values), output_gradients=list(cotangents))
    return [g if g is None else tf.identity(tf.convert_to_tensor(g)) for g in gradients]


def _gradient_function(function: _Function, count: int) -> _Function:
    """From `function`'s `count` inputs, followed by its cotangents, to the gradients that exist."""
    return lambda values: [g for g in _pull_back(function, values[:count], values[count:]) if g is not None]


def _check_orders(
    function: _Function, inputs: list[_Input], last: int, eps: float, rtol: float, atol: float | None
) -> list[Check]:
    rng = np.random.default_rng(0)
    checks: list[Check] = []
    for order in range(1, last + 1):
        values = [entry.source for entry in inputs]
        results = function(values)
        if not results:  # Every gradient of the order before was rightly None.
            break
        trials = []
        for _ in range(_TRIALS):
            cotangents = [
                tf.constant(_random(rng, y.shape, y.dtype).astype(y.numpy().dtype)) for y in results
            ]
            trial = []
            for index, gradient in enumerate(_pull_back(function, values, cotangents)):
                entry = inputs[index]
                if gradient is not None and gradient.shape != entry.value.shape:
                    raise GradientCheckError(
                        f"The gradient for `{entry.name}` has shape {gradient.shape}, but `{entry.name}` has "
                        f"shape {entry.value.shape}. Sum the gradient over any axes that were broadcast."
                    )
                line = _Line(function, inputs, index, results, cotangents, gradient, rng)
                trial.append(Check(entry.name, order, *line.judge(eps, rtol, atol)))
            trials.append(trial)
        checks += [max(column, key=_badness) for column in zip(*trials)]
        if any(check.verdict == "MISMATCH" for check in checks):
            break
        # A backward function must be differentiable in its cotangent too, or it fails in a chain.
        function = _gradient_function(function, len(inputs))
        inputs = inputs + [
            _Input(f"cotangent {i} of order {order}", u, np.array(u.numpy()))
            for i, u in enumerate(cotangents)
        ]
    return checks


def _badness(check: Check) -> tuple[int, float]:
    error = abs((check.gradient or 0.0) - check.finite_difference)
    return _VERDICTS.index(check.verdict), error / (check.tolerance or 1.0)


@dataclasses.dataclass(frozen=True)
class _Difference:
    """A central difference, and what the gradient says it should be."""

    step: float
    found: float
    claimed: float
    scale: float  # The derivative's size, which a direction that happens to cancel does not hide.
    bend: float  # The size of the second difference: over a tiny step, rounding noise.

    @property
    def error(self) -> float:
        return self.claimed - self.found


class _Line:
    """The function along one random direction in one input."""

    def __init__(
        self,
        function: _Function,
        inputs: list[_Input],
        index: int,
        results: list[tf.Tensor],
        cotangents: list[tf.Tensor],
        gradient: tf.Tensor | None,
        rng: np.random.Generator,
    ) -> None:
        self._function, self._inputs, self._index = function, inputs, index
        self._entry = inputs[index]
        self._point = _wide(self._entry.value)
        self._direction = _random(rng, self._point.shape, self._entry.source.dtype)
        self._results, self._cotangent = _join(results), _join(cotangents)
        self._connected = gradient is not None
        self._gradient = np.zeros_like(self._point) if gradient is None else _wide(gradient)

    def judge(self, eps: float, rtol: float, atol: float | None) -> tuple[float | None, float, float, str]:
        """The derivative by the gradient and by finite differences, the tolerance, and the verdict."""
        finite = np.abs(self._point[np.isfinite(self._point)])
        size = float(np.sqrt(np.mean(finite**2))) if finite.any() else 1.0
        # eps^(1/3) balances truncation against rounding where the function varies on the input's own
        # scale. Not all do, so there is a ladder of steps, which for a tiny input reaches unit scale.
        top = 2 + min(20, max(0, round(-math.log(size, 4))))
        steps = [size * eps ** (1 / 3) * 4.0**k for k in sorted(range(-7, top + 1), key=abs)]
        ladder = []
        for step in steps:
            d = self._difference(step) if 2 * eps * size < step < 0.5 * max(size, 1.0) else None
            if d is None:
                continue
            if not math.isfinite(d.claimed):
                return d.claimed, d.found, 0.0, "MISMATCH"
            # Two zeros prove nothing yet: the step may have been lost to rounding.
            if d.claimed and abs(d.error) <= rtol * d.scale:
                return d.claimed, d.found, rtol * d.scale + (atol or 0.0), "ok"
            ladder.append(d)
        if len(ladder) < 2:
            raise LoopgradValueError(
                f"`fn` fails, changes shape or is not finite for values of `{self._entry.name}` next to the "
                "one given. Check it further inside its domain."
            )
        return self._weigh(sorted(ladder, key=lambda d: d.step), eps, size, rtol, atol)

    def _weigh(
        self, ladder: list[_Difference], eps: float, size: float, rtol: float, atol: float | None
    ) -> tuple[float | None, float, float, str]:
        """No step agreed outright. Decide whether the gradient or the finite differences are to blame."""
        bends = [d.bend for d in ladder[:3] if d.step < size * eps**0.5]
        noise = max([eps * float(np.linalg.norm(self._cotangent * self._results)), *bends])
        # A step is in doubt by its rounding noise, by how far it is from the next smaller one, and by
        # the kinks it crosses. Each of those adds bend / (2 step), but bends can cancel, so look at two.
        doubts = []
        for d, smaller, larger in zip(ladder, [ladder[1], *ladder], [*ladder[1:], ladder[-1]]):
            kinks = max(d.bend / d.step, larger.bend / larger.step / 2)
            doubts.append((2 * noise / d.step + 2 * abs(d.error - smaller.error) + kinks, d))
        refuting = [(doubt, d) for doubt, d in doubts if abs(d.error) > doubt + rtol * d.scale]
        doubt, d = min(refuting or doubts, key=lambda pair: pair[0])
        tolerance = rtol * d.scale + (doubt if atol is None else atol)
        if abs(d.error) > tolerance:
            verdict = "MISMATCH"
        elif atol is not None or doubt <= 0.1 * d.scale or not any(other.scale for other in ladder):
            verdict = "ok"
        else:
            verdict = "zero within noise" if abs(d.claimed) <= 0.1 * doubt else "inconclusive"
        return d.claimed if self._connected else None, d.found, tolerance, verdict

    def _difference(self, step: float) -> _Difference | None:
        dtype = self._entry.value.dtype
        with np.errstate(all="ignore"):
            ends = [np.asarray(self._point + h * self._direction).astype(dtype) for h in (step, -step)]
            # The direction that is left after rounding to the input's dtype.
            direction = np.nan_to_num((_wide(ends[0]) - _wide(ends[1])) / (2 * step), posinf=0, neginf=0)
            terms = (self._gradient.conj() * direction).real
        above, below = map(self._evaluate, ends)
        if above is None or below is None:
            return None
        found, claimed = float(np.vdot(self._cotangent, above - below).real) / (2 * step), float(terms.sum())
        scale = max(abs(found), abs(claimed), float(np.linalg.norm(np.ravel(terms))))
        bend = float(np.linalg.norm(self._cotangent * (above - 2 * self._results + below)))
        return _Difference(step, found, claimed, scale, bend)

    def _evaluate(self, value: np.ndarray) -> np.ndarray | None:
        """The results with this input set to `value`, or `None` if that is outside the domain."""
        entry, values = self._entry, [entry.source for entry in self._inputs]
        try:
            if entry.is_variable:
                entry.source.assign(value)
            else:
                values[self._index] = tf.constant(value)
            results = _join(self._function(values))
        except tf.errors.InvalidArgumentError:
            return None
        finally:
            if entry.is_variable:
                entry.source.assign(entry.value)
        return results if results.shape == self._results.shape and np.isfinite(results).all() else None


def _show(value: float | None) -> str:
    return "None" if value is None else f"{value:.8g}"


def _conclude(report: GradientReport) -> GradientReport:
    verdicts = {verdict: [c for c in report.checks if c.verdict == verdict] for verdict in _VERDICTS}
    if verdicts["MISMATCH"]:
        check = verdicts["MISMATCH"][0]
        hint = (
            "The result depends on it by a path with no gradient: look for tf.stop_gradient, NumPy, an "
            "integer cast, or a backward function that returns None."
            if check.gradient is None
            else "If `fn` has a kink or a jump at this point, check it at another."
        )
        raise GradientCheckError(
            f"The order-{check.order} gradient for `{check.name}` is {_show(check.gradient)} along a random "
            f"direction, but finite differences give {_show(check.finite_difference)}. {hint}\n\n{report}"
        )
    if verdicts["inconclusive"]:
        names = ", ".join(dict.fromkeys(f"`{check.name}`" for check in verdicts["inconclusive"]))
        message = (
            f"Finite differences are too noisy to check the gradient for {names}. "
            "Use float64, move away from any kink, or pass `atol` to say what error is acceptable."
            f"\n\n{report}"
        )
        if not verdicts["ok"]:
            raise LoopgradValueError(message)
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    return report
