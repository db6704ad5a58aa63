"""Runs a function of steps as one cached graph function, compiled by XLA where that is right and pays."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._cache import Cache
from loopgrad._lowering.optionals import HeldOptionalError
from loopgrad._ops import compiling
from loopgrad._tensors import Values, after, check, spec_of
from loopgrad._tracing import costs, replay
from loopgrad._tracing.program import spec_key
from loopgrad._tracing.reader import KERNEL_PREFIX, Reader
from loopgrad._tracing.step import Mode, Step

_INVALID = (
    "In the body of a loopgrad loop an index is out of range, an integer is divided by zero or raised to "
    "a negative power, or another check of an op or of a nested loop failed. Pass jit_compile=False to see "
    "which."
)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A traced function. It holds no tensor of any call."""

    function: Any
    slots: tuple[str, ...]
    mode: Mode
    # Why it is compiled or not, for `explain`.
    reason: str

    @property
    def compiled(self) -> bool:
        return self.mode.compiled

    @property
    def enclosed(self) -> bool:
        """Whether it is part of a compiled function, where nothing can raise."""
        return self.mode.xla and not self.mode.compiled

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """For a compiled kernel. Finding out takes as long as compiling it."""
        with tf.init_scope():
            return _tensorflow.scratch_bytes(self.function)

    def content(self) -> object:
        """All that it does, free of the names of its ops."""
        return Reader().whole(self.function.graph).digest, self.slots, self.mode, self.reason

    def unchecked(self, inputs: Values) -> Values:
        """The outputs, with the verdict of the compiled checks among them."""
        in_graph = not (self.mode.xla or tf.executing_eagerly())
        scope = replay.unclustered() if in_graph else contextlib.nullcontext()
        with _tensorflow.stop_recording(), _tensorflow.without_op_callbacks(), scope:
            return dict(self.function(*(inputs[slot] for slot in self.slots)))

    def __call__(self, inputs: Values) -> Values:
        return checked(self.unchecked(inputs))

    def in_place(self, inputs: Values, slots: tuple[str, ...]) -> Values:
        """Call a compiled kernel whose results in `slots` take the memory of its arguments of those names.

        XLA reuses an argument only if it is a variable, and copies it first if anything else still needs it.
        """
        with _tensorflow.stop_recording():
            handles = {slot: _tensorflow.anonymous_variable(inputs[slot]) for slot in slots}
            dtypes = {slot: inputs[slot].dtype for slot in slots}
            rest = {slot: inputs[slot] for slot in self.slots if slot not in slots}

            def overwriting(inputs: Values) -> Values:
                read = {s: tf.raw_ops.ReadVariableOp(resource=h, dtype=dtypes[s]) for s, h in handles.items()}
                outputs = self.unchecked(inputs | read)
                for slot, handle in handles.items():
                    tf.raw_ops.AssignVariableOp(resource=handle, value=outputs.pop(slot))
                return outputs

            overwriting.__name__ = KERNEL_PREFIX + "in_place"
            function = tf.function(overwriting, jit_compile=True, autograph=False)
            # Calling it directly would capture the arguments in an XLA context, which a tf.cond gets wrong.
            return checked(function.get_concrete_function(rest)(rest))


def checked(outputs: Values) -> Values:
    """Raise at run time, outside the compiled part, if a check inside it failed."""
    if replay.VALID not in outputs:
        return outputs
    rest = {slot: value for slot, value in outputs.items() if slot != replay.VALID}
    with _tensorflow.stop_recording(), _tensorflow.without_op_callbacks():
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
    leader: Mode | None = None,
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
      leader: How the kernel ran whose values this one computes again, if there is one.
      name: The function's name in graphs and profiles.
      opaque: Whether to keep the graph optimizer from merging it with its surroundings.
    """
    specs = {slot: spec_of(inputs[slot]) for slot in sorted(inputs)}
    # Once a loop is inlined, the optimizer takes a variable of unknown rank to keep its first one.
    opaque |= any(spec.shape.rank is None for step in steps for spec in step.output_specs.values())
    decision = compiling.decide(steps, specs, jit_compile, runs, obstacle, leader)

    def traced(mode: Mode, reason: str) -> Kernel:
        return Kernel(_traced(emit, specs, mode, name, opaque), tuple(specs), mode, reason)

    def build() -> Kernel:
        # Outside the caller's graph, which the cache must not keep, and with its tapes paused.
        with tf.init_scope(), _tensorflow.without_op_callbacks(), _tensorflow.promotion(False):
            if decision.fallback is None:
                return traced(decision.mode, decision.reason)
            try:
                attempt = traced(decision.mode, decision.reason)
            except HeldOptionalError:
                return traced(decision.fallback, "XLA has no optionals, which a tf.cond in a loop needs")
            problem = compiling.problem(attempt.function)
            return traced(decision.fallback, problem) if problem else attempt

    shapes = tuple((slot, spec_key(spec)) for slot, spec in specs.items())
    device = tf.DeviceSpec.from_string(_tensorflow.current_device()).device_type
    context = name, opaque, device, costs.on_gpu(), tf.compat.v1.executing_eagerly_outside_functions()
    return kernels.get((key, tuple(step.key for step in steps), shapes, decision, context), build)


def _traced(
    emit: Callable[[Values, Mode], Values],
    specs: dict[str, tf.TensorSpec],
    mode: Mode,
    name: str,
    opaque: bool,
) -> Any:
    pending = [emit]  # Emptied below, since `emit` holds the call's tensors.

    def flat(*tensors: tf.Tensor) -> Values:
        with contextlib.nullcontext() if mode.xla else replay.unclustered():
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
