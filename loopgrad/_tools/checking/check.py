"""Check gradients against finite differences.

For a random cotangent u and a random direction v, the gradient g of Re<u, fn(x)> must satisfy
Re<g, v> = d/dh Re<u, fn(x + h v)>. Order k + 1 is the same check on the gradient function of order k.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.arguments import checked_count, checked_tolerance, require_function
from loopgrad._base.errors import GradientCheckError, LoopgradValueError, UnsupportedError
from loopgrad._base.tensors import epsilon
from loopgrad._tools.checking.finite_differences import Line, random_like, widened
from loopgrad._tools.checking.inputs import Function, Input, add_variable, inexact_results, select_inputs
from loopgrad._tools.tables import Report, Table

_TRIALS = 3
# The default `rtol` for each real dtype.
_RTOLS = {tf.float64: 1e-6, tf.float32: 5e-3, tf.float16: 3e-2, tf.bfloat16: 1e-1}
_VERDICTS = ("ok", "zero within noise", "inconclusive", "MISMATCH")  # Best first.


@dataclass(frozen=True)
class Check:
    """One input's derivative along one direction, found both ways. `gradient` is `None` if there is none."""

    name: str
    order: int
    gradient: float | None
    finite_difference: float
    tolerance: float
    verdict: str


@dataclass(frozen=True, repr=False)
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

    Examples:
      >>> loopgrad.check_gradients(tf.sin, np.array([0.5, 1.0])).checks[0].verdict
      'ok'
    """
    require_function("fn", fn)
    order = checked_count("order", order)
    rtol, atol = checked_tolerance("rtol", rtol), checked_tolerance("atol", atol)
    if not tf.executing_eagerly():
        raise UnsupportedError(
            "check_gradients() needs values, and was called while building a graph. "
            "Call it eagerly; `fn` itself may be a tf.function."
        )
    leaves, inputs, notes = select_inputs(fn, args, wrt)

    def function(values: Sequence[Any]) -> list[tf.Tensor]:
        given = {entry.leaf: value for entry, value in zip(inputs, values)}
        flat = [given.get(place, leaf) for place, leaf in enumerate(leaves)]
        return inexact_results(fn(*tf.nest.pack_sequence_as(args, flat)))

    try:
        with tf.GradientTape() as tape:  # This call also builds any layers.
            first = function([entry.source for entry in inputs])
        if wrt is None:
            for variable in tape.watched_variables():
                add_variable(inputs, variable, None, notes)
        del tape
        if not inputs:
            raise LoopgradValueError(
                " ".join(["There is nothing to check.", *notes, "Pass a real or complex tensor or variable."])
            )
        if not first:
            raise LoopgradValueError(
                "`fn` returns no real or complex tensor, so it has no gradient to check."
            )
        if not all(np.isfinite(widened(y)).all() for y in first):
            raise LoopgradValueError("`fn` returns NaN or infinity at `args`. Check it where it is finite.")
        coarsest = max((x.dtype.real_dtype for x in first + [i.source for i in inputs]), key=epsilon)
        eps, default_rtol = epsilon(coarsest), _RTOLS[coarsest]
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


def _require_repeatable(function: Function, inputs: list[Input], first: list, eps: float, calls: int) -> None:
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
        for a, b in zip(map(widened, first), map(widened, again)) if change is None else ():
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


def _pull_back(function: Function, values: Sequence[Any], cotangents: Sequence[tf.Tensor]) -> list[Any]:
    with tf.GradientTape() as tape:
        tape.watch(list(values))
        results = function(values)
    gradients = tape.gradient(results, list(values), output_gradients=list(cotangents))
    return [g if g is None else tf.identity(tf.convert_to_tensor(g)) for g in gradients]


def _gradient_function(function: Function, count: int) -> Function:
    """From `function`'s `count` inputs, followed by its cotangents, to the gradients that exist."""
    return lambda values: [g for g in _pull_back(function, values[:count], values[count:]) if g is not None]


def _check_orders(
    function: Function, inputs: list[Input], last: int, eps: float, rtol: float, atol: float | None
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
                tf.constant(random_like(rng, y.shape, y.dtype).astype(y.numpy().dtype)) for y in results
            ]
            trial = []
            for index, gradient in enumerate(_pull_back(function, values, cotangents)):
                entry = inputs[index]
                if gradient is not None and gradient.shape != entry.value.shape:
                    raise GradientCheckError(
                        f"The gradient for `{entry.name}` has shape {gradient.shape}, but `{entry.name}` has "
                        f"shape {entry.value.shape}. Sum the gradient over any axes that were broadcast."
                    )
                line = Line(function, inputs, index, results, cotangents, gradient, rng)
                trial.append(Check(entry.name, order, *line.judge(eps, rtol, atol)))
            trials.append(trial)
        checks += [max(column, key=_badness) for column in zip(*trials)]
        if any(check.verdict == "MISMATCH" for check in checks):
            break
        # A backward function must be differentiable in its cotangent too, or it fails in a chain.
        function = _gradient_function(function, len(inputs))
        names = (f"cotangent {i} of order {order}" for i in range(len(cotangents)))
        inputs = inputs + [Input(name, u, np.array(u.numpy())) for name, u in zip(names, cotangents)]
    return checks


def _badness(check: Check) -> tuple[int, float]:
    error = abs((check.gradient or 0.0) - check.finite_difference)
    return _VERDICTS.index(check.verdict), error / (check.tolerance or 1.0)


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
