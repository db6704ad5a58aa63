"""Whether XLA compiles a kernel: only where that keeps the meaning, and alike for all passes of a loop."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import are_known
from loopgrad._base.tf_private import tf_xla
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._ir.step import Step
from loopgrad._xla import back_end
from loopgrad._xla.meaning import assertions, front_end, guards, obstacles
from loopgrad._xla.meaning.draws import changes_draw
from loopgrad._xla.passes import Mode

# Stands for each unknown length when XLA is tried.
_SAMPLE_LENGTH = 24
_UNCOMPILED_INPUTS = {tf.variant: "this use of a TensorArray", tf.string: "strings", tf.resource: "a table"}
_deferred = functools.lru_cache(64)(assertions.deferred)


class Request(NamedTuple):
    # True, False or "auto".
    jit_compile: bool | str = False
    # Why "auto" cannot compile the engine, and why the planner would rather it did not.
    obstacle: str | None = None
    objection: str | None = None
    # How the kernel ran whose values this one computes again, if there is one.
    leader: Mode | None = None
    # Whether the caller will carry out the prints that a compiled kernel only notes.
    may_print: bool = False
    # Whether the input USE_XLA says at run time if its unknown shapes are worth compiling for.
    may_decline: bool = False
    # Whether it pays to compile around what XLA cannot take.
    wants_pieces: bool = False
    # Whether a graph could repeat the kernel's work, for inputs that a guard does not pass.
    may_guard: bool = False


@dataclass(frozen=True)
class Decision:
    mode: Mode
    # For `explain`.
    reason: str
    # If XLA is only to be tried, what to do if it turns the kernel down.
    fallback: Mode | None = None
    is_guarded: bool = False


def decide(steps: Sequence[Step], specs: Sequence[tf.TensorSpec], request: Request, device: str) -> Decision:
    """Find the mode of a kernel that runs these steps, and whose inputs have these specs."""
    jit_compile, leader = request.jit_compile, request.leader
    # TensorFlow compiles the gradient of a compiled function, but does not always say so while tracing it.
    if tf_xla.in_xla_context() or leader == Mode.XLA:
        _refuse_uncompilable(steps)
        return Decision(Mode.XLA, "the enclosing function is compiled")
    if jit_compile is False:
        return Decision(Mode.GRAPH, "jit_compile=False")
    if jit_compile is True:
        _refuse_uncompilable(steps)
        if any(spec.dtype == tf.variant for spec in specs):
            raise UnsupportedError(
                "XLA takes a TensorArray only as a loop variable whose element shape is known. Pass it in "
                'loop_vars, close over its stack(), or leave jit_compile at "auto".'
            )
        return Decision(Mode.COMPILED, "jit_compile=True")
    decision = _automatic(steps, specs, request)
    failure = decision.mode != Mode.GRAPH and back_end.failure(device)
    return Decision(Mode.GRAPH, failure) if failure else decision


def _automatic(steps: Sequence[Step], specs: Sequence[tf.TensorSpec], request: Request) -> Decision:
    leader = request.leader
    against = request.obstacle or _against_compiling(steps, specs, request)
    if leader is None or all(obstacles.is_smooth(*found) for found in _interpreted(steps)):
        if against and request.wants_pieces and not request.objection:
            return Decision(Mode.IN_PIECES, against)
        against, otherwise = against or request.objection, Mode.GRAPH
    elif leader == Mode.GRAPH:
        return Decision(Mode.GRAPH, against or "the gradient has to round as the forward pass did")
    else:
        otherwise = Mode.IN_PIECES
    is_guarded = request.may_guard and any(guards.is_needed(step.program) for step in steps)
    if against:
        return Decision(otherwise, against, is_guarded=is_guarded and leader == Mode.COMPILED)
    return Decision(Mode.COMPILED, "it compiles, and keeps its meaning", otherwise, is_guarded)


def problem(function: Any, steps: Sequence[Step]) -> str | None:
    """Try XLA's front end on the whole loop. The body alone would hide shapes that depend on the index."""
    is_open = not are_known(tf.nest.flatten(function.structured_input_signature))
    if not (is_open or any(front_end.needs_trial(_deferred(step.program)) for step in steps)):
        return None
    try:
        program = tf_xla.compiler_ir(function, "hlo", _SAMPLE_LENGTH)
    except (ValueError, tf.errors.OpError) as error:
        missing = re.search(r"on XLA_\w+: (\w+) \(", str(error))
        message = str(error).strip().splitlines()[0][:200]
        return f"XLA has no {missing[1]} op" if missing else f"XLA says: {message}"
    # XLA pads such tensors to a bound, and not every op honours the padding.
    return "a shape in the body depends on the data" if re.search(rb"[\[,]<=\d", program) else None


def _interpreted(steps: Sequence[Step]) -> Iterator[tuple[Node, Program]]:
    """The nodes that are not compiled anyway, each with the program that holds it."""
    programs = [_deferred(step.program) for step in steps]
    for program in programs:
        for node in program.nodes:
            yield node, program
            programs += () if node.flag("_XlaMustCompile") else node.bodies


def _refuse_uncompilable(steps: Sequence[Step]) -> None:
    for node in (node for step in steps for node in step.program.walk()):
        if node.kind is Kind.STORED or node.type in ("PyFuncStateless", "PrintV2"):
            is_python = "PyFunc" in node.type
            what = "Python code (numpy_op or tf.numpy_function)" if is_python else f"a {node.type} op"
            raise UnsupportedError(
                f'The body runs {what}, which XLA cannot compile. Leave jit_compile at "auto", and do not '
                "call the loop from a function with jit_compile=True."
            )


def _against_compiling(steps: Sequence[Step], specs: Sequence[tf.TensorSpec], request: Request) -> str | None:
    if any(s.prints and (not request.may_print or assertions.always_prints(s.program)) for s in steps):
        return "XLA would drop or reject the PrintV2 op"
    nodes = [(node, owner) for node, owner in _interpreted(steps) if node.type != ops.PRINTED]
    for node, _ in nodes:
        if node.kind in (Kind.ONCE, Kind.STORED) and not node.is_own_check:
            return f"XLA would drop or reject the {node.type} op"
        if changes_draw(node):
            return f"XLA would change the numbers that {node.type} draws"
        if node.type.startswith("PyFunc"):
            return "the body runs Python code"
    for node, owner in nodes:
        is_guarded = request.may_guard and guards.covers(node, owner)
        if not is_guarded and (reason := obstacles.obstacle(node, owner)):
            return reason
    # Otherwise they are loopgrad's own: the checkpoints of a forward pass that is a graph.
    taken = {step.specs[slot].dtype for step in steps for slot in step.inputs if slot in step.specs}
    for dtype, name in _UNCOMPILED_INPUTS.items():
        if any(spec.dtype == dtype for spec in specs):
            return f"XLA cannot take {name}" if dtype in taken else "the forward pass is not compiled"
    if any(spec.shape.rank is None for spec in specs):
        return "a rank is unknown"
    if not (request.may_decline or are_known(specs)):
        return "some shapes are unknown, and XLA would compile again for each"
    # XLA needs both branches, and all the steps, to agree on shapes. Trying one set of lengths proves
    # nothing.
    if not are_known(specs):
        for node, owner in nodes:
            shapes = (owner.value_specs[name].shape for name in (*node.inputs, *node.outputs) if name)
            if ops.has(node, ops.BRANCH | ops.LOOP) and not all(shape.is_fully_defined() for shape in shapes):
                return "a conditional or a loop in the body takes an unknown shape"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "a tf.compat.v1 graph gives no way to try it first"
    return None
