"""Builds a plan into one cached graph function, and calls it."""

import contextlib
import functools
import re

import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._base.cache import Cache
from loopgrad._base.tensors import after, check
from loopgrad._emitting import nodes
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.optionals import HeldOptionalError
from loopgrad._lowering.mode import Mode
from loopgrad._runtime import compiling
from loopgrad._runtime.operands import Operands, Results
from loopgrad._runtime.plan import Plan
from loopgrad._tracing.reader import KERNEL_PREFIX, Reader

_INVALID = (
    "In the body of a loopgrad loop an index is out of range, an integer is divided by zero or raised to "
    "a negative power, or another check of an op or of a nested loop failed. Pass jit_compile=False to see "
    "which."
)


class Kernel:
    """A plan's traced function. It holds no tensor of any call."""

    def __init__(self, plan: Plan, mode: Mode, reason: str) -> None:
        # The mode is the plan's, or its fallback. The reason for it is for `explain`.
        self.plan, self.mode, self.reason = plan, mode, reason
        xla = Mode.XLA in mode

        def flat(*tensors: tf.Tensor) -> Results:
            each = iter(tensors)
            operands = Operands._make({slot: next(each) for slot in group} for group in plan.signature)
            with contextlib.nullcontext() if xla else nodes.unclustered():
                return plan.engine.emit(operands, Emitter(mode, plan.target))

        flat.__name__ = KERNEL_PREFIX + re.sub(r"\W", "_", plan.name, flags=re.ASCII)
        self.function = tf.function(
            flat,
            autograph=False,
            jit_compile=mode == Mode.COMPILED or None,
            experimental_attributes={"_noinline": True} if plan.opaque and not xla else None,
        ).get_concrete_function(*(spec for group in plan.signature for spec in group.values()))

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """For a compiled kernel. Finding out takes as long as compiling it."""
        with tf.init_scope():
            return tf_private.scratch_bytes(self.function)

    def content(self) -> object:
        """All that it does, free of the names of its ops."""
        return Reader().whole(self.function.graph), self.mode, self.reason

    def _arguments(self, operands: Operands) -> Operands:
        return Operands._make(
            {s: given[s] for s in group} for group, given in zip(self.plan.signature, operands)
        )

    def unchecked(self, operands: Operands) -> Results:
        """The results, with the verdict of the compiled checks among them."""
        in_graph = not (Mode.XLA in self.mode or tf.executing_eagerly())
        scope = nodes.unclustered() if in_graph else contextlib.nullcontext()
        with tf_private.stop_recording(), tf_private.without_op_callbacks(), scope:
            return self.function(*(t for group in self._arguments(operands) for t in group.values()))

    def __call__(self, operands: Operands) -> Results:
        return checked(self.unchecked(operands))

    def in_place(self, operands: Operands) -> Results:
        """Call a compiled kernel so that the checkpoints it returns take the memory of those it is given.

        XLA reuses an argument only if it is a variable, and copies it first if anything else still needs it.
        """
        with tf_private.stop_recording():
            handles = {slot: tf_private.anonymous_variable(t) for slot, t in operands.checkpoints.items()}
            dtypes = {slot: tensor.dtype for slot, tensor in operands.checkpoints.items()}
            rest = self._arguments(operands)._replace(checkpoints={})

            def overwriting(rest: Operands) -> Results:
                read = {s: tf.raw_ops.ReadVariableOp(resource=h, dtype=dtypes[s]) for s, h in handles.items()}
                results = self.unchecked(rest._replace(checkpoints=read))
                for slot, handle in handles.items():
                    tf.raw_ops.AssignVariableOp(resource=handle, value=results.checkpoints[slot])
                return results._replace(checkpoints={})

            overwriting.__name__ = KERNEL_PREFIX + "in_place"
            function = tf.function(overwriting, jit_compile=True, autograph=False)
            # Calling it directly would capture the arguments in an XLA context, which a tf.cond gets wrong.
            return checked(function.get_concrete_function(rest)(rest))


def checked(results: Results) -> Results:
    """Raise at run time, outside the compiled part, if a check inside it failed."""
    if not results.verdict:
        return results
    with tf_private.stop_recording(), tf_private.without_op_callbacks():
        return after([check(results.verdict[0], _INVALID)], results._replace(verdict=()))


kernels: Cache[Kernel] = Cache(128, Kernel.content)


def kernel_for(plan: Plan) -> Kernel:
    return kernels.get(plan, lambda: _built(plan))


def _built(plan: Plan) -> Kernel:
    decision = plan.decision
    # Outside the caller's graph, which the cache must not keep, and with its tapes paused.
    with tf.init_scope(), tf_private.without_op_callbacks(), tf_private.promotion(False):
        if decision.fallback is None:
            return Kernel(plan, decision.mode, decision.reason)
        try:
            attempt = Kernel(plan, decision.mode, decision.reason)
        except HeldOptionalError:
            return Kernel(plan, decision.fallback, "XLA has no optionals, which a tf.cond in a loop needs")
        problem = compiling.problem(attempt.function)
        return Kernel(plan, decision.fallback, problem) if problem else attempt
