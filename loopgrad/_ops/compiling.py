"""Whether XLA compiles a kernel: only where that keeps the meaning, and alike for all passes of a loop."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow, _thresholds
from loopgrad._errors import UnsupportedError
from loopgrad._lowering import convolutions, meaning
from loopgrad._tracing import costs, draws, replay
from loopgrad._tracing.program import Node, Program
from loopgrad._tracing.stateful import Kind
from loopgrad._tracing.step import Mode, Step

_GRAPH, _PIECES = Mode(), Mode(in_pieces=True)
_COMPILED, _ENCLOSED = Mode(compiled=True, xla=True), Mode(xla=True)


@dataclasses.dataclass(frozen=True)
class Decision:
    mode: Mode
    # For `explain`.
    reason: str
    # If XLA is only to be tried, what to do if it turns the kernel down.
    fallback: Mode | None = None


def decide(
    steps: Sequence[Step],
    specs: Mapping[str, tf.TensorSpec],
    jit_compile: bool | str,
    runs: int | None,
    obstacle: str | None,
    leader: Mode | None,
) -> Decision:
    """The arguments are those of `kernel`, with the specs of its inputs."""
    # TensorFlow compiles the gradient of a compiled function, but does not always say so while tracing it.
    if _tensorflow.in_xla_context() or leader == _ENCLOSED:
        _refuse_uncompilable(steps)
        return Decision(_ENCLOSED, "the enclosing function is compiled")
    if jit_compile is False:
        return Decision(_GRAPH, "jit_compile=False")
    if jit_compile is True:
        _refuse_uncompilable(steps)
        if any(spec.dtype == tf.variant for spec in specs.values()):
            raise UnsupportedError(
                "XLA takes a TensorArray only as a loop variable whose element shape is known. Pass it in "
                'loop_vars, close over its stack(), or leave jit_compile at "auto".'
            )
        return Decision(_COMPILED, "jit_compile=True")
    against = obstacle or _against_compiling(steps, specs)
    if leader is None or all(meaning.is_smooth(*found) for found in _interpreted(steps)):
        against, otherwise = against or _not_worth_compiling(steps, runs), _GRAPH
    elif leader == _GRAPH:
        return Decision(_GRAPH, against or "the gradient has to round as the forward pass did")
    else:
        otherwise = _PIECES
    if against:
        return Decision(otherwise, against)
    return Decision(_COMPILED, "it compiles, and keeps its meaning", otherwise)


def problem(function: Any) -> str | None:
    """Try XLA's front end on the whole loop. The body alone would hide shapes that depend on the index."""
    try:
        program = _tensorflow.compiler_ir(function, "hlo")
    except (ValueError, tf.errors.OpError) as error:
        missing = re.search(r"on XLA_\w+: (\w+) \(", str(error))
        return (
            f"XLA has no {missing[1]} op"
            if missing
            else f"XLA says: {str(error).strip().splitlines()[0][:200]}"
        )
    # XLA pads such tensors to a bound, and not every op honours the padding.
    return "a shape in the body depends on the data" if re.search(rb"[\[,]<=\d", program) else None


def _interpreted(steps: Sequence[Step]) -> Iterator[tuple[Node, Program]]:
    """The nodes that are not compiled anyway, each with the program that holds it."""
    programs = [step.program for step in steps]
    for program in programs:
        for node in program.nodes:
            yield node, program
            programs += () if node.flag("_XlaMustCompile") else node.bodies


def _refuse_uncompilable(steps: Sequence[Step]) -> None:
    for node in (node for step in steps for node in step.program.walk()):
        if node.kind is Kind.STORED or node.type in ("PyFuncStateless", "PrintV2"):
            what = (
                "Python code (numpy_op or tf.numpy_function)"
                if "PyFunc" in node.type
                else f"a {node.type} op"
            )
            raise UnsupportedError(
                f'The body runs {what}, which XLA cannot compile. Leave jit_compile at "auto", and do not '
                "call the loop from a function with jit_compile=True."
            )


def _against_compiling(steps: Sequence[Step], specs: Mapping[str, tf.TensorSpec]) -> str | None:
    for node, _ in _interpreted(steps):
        if node.kind in (Kind.ONCE, Kind.STORED) and not replay.is_own_check(node):
            return f"XLA would drop or reject the {node.type} op"
        if draws.is_random(node) and not draws.portable(node):
            return f"XLA would change the numbers that {node.type} draws"
        if node.type.startswith("PyFunc"):
            return "the body runs Python code"
    for node, owner in _interpreted(steps):
        if reason := meaning.obstacle(node, owner):
            return reason
    if any(spec.dtype in (tf.variant, tf.string, tf.resource) for spec in specs.values()):
        return "XLA takes no TensorArrays, strings or tables"
    if not all(spec.shape.is_fully_defined() for spec in specs.values()):
        return "some shapes are unknown, and XLA would compile again for each"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "a tf.compat.v1 graph gives no way to try it first"
    return None


def _not_worth_compiling(steps: Sequence[Step], runs: int | None) -> str | None:
    seconds = math.inf if runs is None else runs * max(costs.graph_seconds(step.program) for step in steps)
    if tf.executing_eagerly() and seconds < _thresholds.current().seconds_worth_compiling:
        return "the loop is too short to repay compiling"
    slow = None if costs.on_gpu() else convolutions.slow_one(steps[0].program)
    return slow and f"XLA is slower at this {slow} on a CPU"
