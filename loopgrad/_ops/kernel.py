"""Runs a function of steps as one cached graph function, compiled by XLA where that is right and pays."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow, _thresholds
from loopgrad._cache import Cache
from loopgrad._errors import UnsupportedError
from loopgrad._lowering import convolutions, meaning
from loopgrad._tensors import Values, after, check, spec_of
from loopgrad._tracing import costs, draws, replay
from loopgrad._tracing.program import Node, Program, spec_key
from loopgrad._tracing.reader import KERNEL_PREFIX, Reader
from loopgrad._tracing.stateful import Kind
from loopgrad._tracing.step import Mode, Step

_INVALID = (
    "An index in the body of a loopgrad loop is out of range, or a check of a loop nested in it failed. "
    "Pass jit_compile=False to see which."
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A traced function. It holds no tensor of any call."""

    function: Any
    slots: tuple[str, ...]
    compiled: bool
    # Why it is compiled or not, for `explain`.
    reason: str
    # Whether XLA runs it, if only as part of an enclosing function.
    xla: bool = False

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """For a compiled kernel. Finding out takes as long as compiling it."""
        with tf.init_scope():
            return _tensorflow.scratch_bytes(self.function)

    def content(self) -> object:
        """All that it does, free of the names of its ops."""
        return Reader().whole(self.function.graph).digest, self.slots, self.compiled, self.reason

    def unchecked(self, inputs: Values) -> Values:
        """The outputs, with the verdict of the compiled checks among them."""
        with _tensorflow.stop_recording():
            return dict(self.function(*(inputs[slot] for slot in self.slots)))

    def __call__(self, inputs: Values) -> Values:
        return checked(self.unchecked(inputs))

    def in_place(self, inputs: Values, slots: tuple[str, ...]) -> Values:
        """Call a compiled kernel whose results in `slots` take the memory of its arguments of those names.

        XLA reuses an argument only if it is a variable, and copies it first if anything else still needs it.
        """
        with _tensorflow.stop_recording():
            handles = {slot: _tensorflow.anonymous_variable(inputs[slot]) for slot in slots}

            def overwriting() -> Values:
                read = {
                    s: tf.raw_ops.ReadVariableOp(resource=h, dtype=inputs[s].dtype)
                    for s, h in handles.items()
                }
                outputs = self.unchecked(inputs | read)
                for slot, handle in handles.items():
                    tf.raw_ops.AssignVariableOp(resource=handle, value=outputs.pop(slot))
                return outputs

            overwriting.__name__ = KERNEL_PREFIX + "in_place"
            return checked(tf.function(overwriting, jit_compile=True, autograph=False)())


def checked(outputs: Values) -> Values:
    """Raise at run time, outside the compiled part, if a check inside it failed."""
    if replay.VALID not in outputs:
        return outputs
    rest = {slot: value for slot, value in outputs.items() if slot != replay.VALID}
    with _tensorflow.stop_recording():
        return after([check(outputs[replay.VALID], _INVALID)], rest)


kernels: Cache[Kernel] = Cache(128, Kernel.content)


def kernel(
    key: Any,
    emit: Callable[[Values, Mode], Values],
    inputs: Values,
    steps: Sequence[Step],
    *,
    jit_compile: bool | str = False,
    runs: int | None = 1,
    obstacle: str | None = None,
    name: str = "loopgrad",
    opaque: bool = False,
) -> Kernel:
    """The kernel that computes `emit(inputs)`.

    Args:
      key: With `steps` and the inputs' specs, all that decides what `emit` writes.
      emit: Writes the computation into the current graph.
      inputs: The tensors that it will be called with.
      steps: The steps that `emit` runs.
      jit_compile: True, False or "auto".
      runs: About how often the steps run, if that is known.
      obstacle: A reason of the caller's why "auto" must not compile.
      name: The function's name in graphs and profiles.
      opaque: Whether to keep the graph optimizer from merging it with its surroundings.
    """
    specs = {slot: spec_of(inputs[slot]) for slot in sorted(inputs)}
    # Once a loop is inlined, the optimizer takes a variable of unknown rank to keep its first one.
    opaque |= any(spec.shape.rank is None for step in steps for spec in step.output_specs.values())
    enclosed = _tensorflow.in_xla_context()
    if jit_compile is True or enclosed:
        _refuse_uncompilable(steps)
    if jit_compile is True and not enclosed and any(spec.dtype == tf.variant for spec in specs.values()):
        raise UnsupportedError(
            "XLA takes a TensorArray only as a loop variable whose element shape is known. Pass it in "
            'loop_vars, close over its stack(), or leave jit_compile at "auto".'
        )
    if enclosed:
        attempt, reason = False, "the enclosing function is compiled"
    elif jit_compile == "auto":
        against = obstacle or _against_compiling(steps, specs, runs)
        attempt, reason = not against, against or "it compiles, and keeps its meaning"
    else:
        attempt, reason = bool(jit_compile), f"jit_compile={jit_compile}"

    def build() -> Kernel:
        # Outside the caller's graph, which the cache must not keep, and with its tapes paused.
        with tf.init_scope():
            function = _traced(emit, specs, Mode(attempt, attempt or enclosed), name, opaque)
            if attempt and jit_compile == "auto" and (problem := _problem_compiling(function)):
                return Kernel(_traced(emit, specs, Mode(), name, opaque), tuple(specs), False, problem)
            return Kernel(function, tuple(specs), attempt, reason, attempt or enclosed)

    shapes = tuple((slot, spec_key(spec)) for slot, spec in specs.items())
    context = (attempt, reason, enclosed, name, tf.compat.v1.executing_eagerly_outside_functions())
    return kernels.get((key, tuple(step.key for step in steps), shapes, context), build)


def _traced(
    emit: Callable[[Values, Mode], Values],
    specs: dict[str, tf.TensorSpec],
    mode: Mode,
    name: str,
    opaque: bool,
) -> Any:
    pending = [emit]  # Emptied below, since `emit` holds the call's tensors.

    def flat(*tensors: tf.Tensor) -> Values:
        return pending[0](dict(zip(specs, tensors)), mode)

    flat.__name__ = KERNEL_PREFIX + re.sub(r"\W", "_", name, flags=re.ASCII)
    function = tf.function(
        flat,
        autograph=False,
        jit_compile=mode.compiled or None,
        experimental_attributes={"_noinline": True} if opaque and not mode.xla else None,
    ).get_concrete_function(*specs.values())
    pending.clear()
    return function


def _problem_compiling(function: Any) -> str | None:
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


def _interpreted(program: Program) -> Iterator[tuple[Node, Program]]:
    """The nodes that are not compiled anyway, each with the program that holds it."""
    for node in program.nodes:
        yield node, program
        if not node.flag("_XlaMustCompile"):
            for body in node.bodies:
                yield from _interpreted(body)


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


def _against_compiling(
    steps: Sequence[Step], specs: dict[str, tf.TensorSpec], runs: int | None
) -> str | None:
    for node, owner in (found for step in steps for found in _interpreted(step.program)):
        if node.kind in (Kind.ONCE, Kind.STORED) and not replay.is_own_check(node):
            return f"XLA would drop or reject the {node.type} op"
        if draws.is_random(node) and not draws.portable(node):
            return f"XLA would change the numbers that {node.type} draws"
        if node.type.startswith("PyFunc"):
            return "the body runs Python code"
        if reason := meaning.obstacle(node, owner):
            return reason
    if any(spec.dtype in (tf.variant, tf.string, tf.resource) for spec in specs.values()):
        return "XLA takes no TensorArrays, strings or tables"
    if not all(spec.shape.is_fully_defined() for spec in specs.values()):
        return "some shapes are unknown, and XLA would compile again for each"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "a tf.compat.v1 graph gives no way to try it first"
    seconds = math.inf if runs is None else runs * max(costs.graph_seconds(step.program) for step in steps)
    if tf.executing_eagerly() and seconds < _thresholds.current().seconds_worth_compiling:
        return "the loop is too short to repay compiling"
    slow = None if costs.on_gpu() else convolutions.slow_one(steps[0].program)
    return slow and f"XLA is slower at this {slow} on a CPU"
