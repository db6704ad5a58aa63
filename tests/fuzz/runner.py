"""Runs a seed's calls, and compares each with the reference."""

import contextlib
import dataclasses
import traceback
from unittest import mock

import forcing
import harness
import numpy as np
import tensorflow as tf
from forcing import AS_IF_GPU, AS_IF_LARGE, IN_PIECES, forced

import loopgrad
from fuzz.generator import calls_for
from fuzz.interpreter import Call
from fuzz.modes import MODES
from fuzz.ops import OPS
from fuzz.program import listing
from loopgrad._base import cache, context
from loopgrad._transforms import precise_products

TOLERANCE = 1e-8


@dataclasses.dataclass(frozen=True)
class Outcome:
    # "passed", "failed", "refused", or "skipped" where plain TensorFlow fails too.
    verdict: str
    detail: str = ""


def _differentiates_a_custom_gradient(program):
    has_recurrence = {"scan", "while_loop"} & {program.loop, *(w for s in program.steps for w in s.within)}
    has_custom = any(OPS[step.op].custom_gradient for step in program.steps)
    return has_recurrence and has_custom and program.traits & {"higher order", "forward"}


# Words of each refusal that the docs announce, and the programs that it may meet.
REFUSALS = {
    "may not be linear in its cotangent": _differentiates_a_custom_gradient,
    "cannot differentiate a tf.cond": lambda program: any(
        step.op == "closing_gradient" and len(step.within) > 1 for step in program.steps
    ),
    "with XLA needs a bound on the length": lambda program: {"xla", "unknown shapes"} <= program.traits,
}


def run(seed):
    calls, kept = calls_for(seed), {}
    for number, program in enumerate(calls, 1):
        outcome = _check(program, kept)
        if outcome.verdict != "passed":
            return Outcome(outcome.verdict, f"call {number} of {len(calls)}: {outcome.detail}")
    return outcome


def report(seed, outcome):
    repeat = f"make fuzz FIRST={seed} COUNT=1"
    return f"seed {seed} {outcome.verdict}\n{listing(calls_for(seed))}\n{outcome.detail}\nrepeat: {repeat}"


def _in_mode(program, call):
    return MODES[program.mode].run(call.function, call.args, list(call.trainable.values()), program.order)


def _in_single(x):
    return tf.cast(tf.cast(x, tf.float32), x.dtype)


def _check(program, kept):
    call, reference = Call(program, loopgrad, kept), Call(program)
    try:
        with contextlib.ExitStack() as settings:
            if program.as_if_large:
                settings.enter_context(forced(AS_IF_LARGE, IN_PIECES if program.in_pieces else {}))
            if program.as_if_gpu:
                # In float64, the leading part of an operand is what float32 holds of it.
                settings.enter_context(forced(dict(forcing.settings), AS_IF_GPU, rounded=(tf.float64,)))
                settings.enter_context(mock.patch.object(precise_products, "leading_part", _in_single))
            if program.verifying:
                settings.enter_context(context.changed(verifies_caches=True))
            actual = _in_mode(program, call)
    except Exception as error:
        return _judge(program, error)

    if "masks" in call.variables:
        reference.variables["masks"].assign(call.variables["masks"])
    variables = list(reference.trainable.values())
    results = harness.taped(reference.function, variables, program.order)(*reference.args)
    expected = MODES[program.mode].expected(results, reference.args, variables)

    found = _differences("value", range(len(expected[0])), actual[0], expected[0])
    for order in range(1, program.order + 1):
        is_forward = "forward" in program.traits and order == program.order
        names = ["the tangents"] if is_forward else [*program.watched, *call.trainable]
        found += _differences(f"derivative {order} for", names, actual[order], expected[order])
    found += _differences("final", call.variables, call.variables.values(), reference.variables.values())
    return Outcome("failed", "\n".join(["wrong result", *found])) if found else Outcome("passed")


def _differences(label, names, actual, expected):
    """None counts as zero: TensorFlow itself gives either for what is unconnected."""
    actual, expected = ([None if y is None else np.asarray(y) for y in ys] for ys in (actual, expected))
    scale = max([1, *(np.abs(want).max(initial=0) for want in expected if want is not None)])
    found = []
    for name, got, want in zip(names, actual, expected, strict=True):
        if got is not None and want is not None and got.shape != want.shape:
            found.append(f"{label} {name}: shape {got.shape}, expected {want.shape}")
            continue
        error = np.abs((0 if got is None else got) - (0 if want is None else want))
        if not np.all(error <= TOLERANCE * scale) or not np.isfinite(scale):
            worst = np.argmax(error)
            got, want = (None if y is None else y.flat[worst] for y in (got, want))
            found.append(f"{label} {name}: {got}, expected {want}, at flat index {worst}")
    return found


def _summary(error):
    """Without the stack traces that TensorFlow and AutoGraph put in a message."""
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith(" " * 6)]
    message = " ".join(line for line in lines if line and not line.startswith("File "))
    return f"{type(error).__name__}: {message[:800]}"


def _judge(program, error):
    summary = _summary(error)
    if isinstance(error, loopgrad.LoopgradError):
        if any(words in str(error) and applies(program) for words, applies in REFUSALS.items()):
            return Outcome("refused", summary)
        return Outcome("failed", f"undocumented refusal\n{summary}")
    # Outside the `try`, so that a fault of the generator is not taken for one of TensorFlow.
    reference = Call(program)
    harness.taped(reference.function, list(reference.trainable.values()), program.order)(*reference.args)
    # AutoGraph may have wrapped the error, so its type is not enough.
    if cache.StaleEntryError.__name__ not in summary:
        try:
            _in_mode(program, Call(program))
        except Exception as plain_error:
            return Outcome("skipped", f"{summary}\nplain TensorFlow: {_summary(plain_error)}")
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if "/tensorflow/" not in frame.filename
    ]
    return Outcome("failed", f"raw crash\n{''.join(traceback.format_list(frames[-3:]))}{summary}")
