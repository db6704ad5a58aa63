"""Builds a plan into one cached graph function, and calls it."""

import contextlib
import functools
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace
from typing import Any

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.cache import Cache
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import after, check
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_settings, tf_tapes, tf_xla
from loopgrad._emitting import nodes
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Prints
from loopgrad._emitting.optionals import HeldOptionalError
from loopgrad._ir.step import USE_XLA
from loopgrad._runtime import compiling
from loopgrad._runtime.compiling import Decision
from loopgrad._runtime.donation import Donation
from loopgrad._runtime.plan import Operands, Plan, Results
from loopgrad._tracing.reader import Reader
from loopgrad._xla.passes import Mode

_INVALID = (
    "In the body of a loopgrad loop an index is out of range, an integer is divided by zero or raised to "
    "a negative power, or another check of an op or of a nested loop failed. Pass jit_compile=False to see "
    "which."
)
# On Windows, Ctrl-C cannot interrupt a wait that has no timeout.
_WAITING_SECONDS = 0.1


class Kernel:
    """A plan's traced function. It holds no tensor of any call."""

    def __init__(self, plan: Plan, mode: Mode, reason: str) -> None:
        # The mode is the plan's, or its fallback. The reason for it is for `explain`.
        self.plan, self.mode, self.reason = plan, mode, reason
        xla = Mode.XLA in mode
        self.is_guarded = xla and plan.decision.is_guarded
        wanted = plan.wanted | (Mode.GUARDED if plan.decision.is_guarded else Mode.GRAPH)

        def flat(*tensors: tf.Tensor) -> Results:
            each = iter(tensors)
            operands = Operands._make({slot: next(each) for slot in group} for group in plan.signature)
            with contextlib.nullcontext() if xla else nodes.unclustered():
                return plan.engine.emit(operands, Emitter(mode, plan.target, plan.steps_in_flight, wanted))

        flat.__name__ = Mark.KERNEL.value + re.sub(r"\W", "_", plan.name, flags=re.ASCII)
        specs = (spec for group in plan.signature for spec in group.values())
        is_opaque = plan.opaque and not xla
        with source.short_tracebacks():
            self.function = tf_functions.traced(flat, *specs, xla=mode == Mode.COMPILED, opaque=is_opaque)

    @functools.cached_property
    def scratch_bytes(self) -> int:
        """For a compiled kernel. Finding out takes as long as compiling it."""
        with tf.init_scope():
            return tf_xla.scratch_bytes(self.function)

    def content(self) -> object:
        """All that it does, free of the names of its ops."""
        return Reader().whole(self.function.graph), self.mode, self.reason

    def _arguments(self, operands: Operands) -> Operands:
        return Operands._make({s: x[s] for s in group} for group, x in zip(self.plan.signature, operands))

    @property
    def as_graph(self) -> "Kernel":
        return kernel_for(replace(self.plan, decision=Decision(Mode.GRAPH, self.reason)))

    @functools.cached_property
    def _donation(self) -> Donation:
        return Donation(self._plainly, self.plan.signature, self.mode == Mode.COMPILED)

    def _flat(self, operands: Operands) -> list[tf.Tensor]:
        return [tensor for group in self._arguments(operands) for tensor in group.values()]

    def _plainly(self, operands: Operands) -> Results:
        scope = tf_graphs.unfolded if Mode.XLA in self.mode else nodes.unclustered
        with contextlib.nullcontext() if tf.executing_eagerly() else scope():
            return self.function(*self._flat(operands))

    def _called(self, operands: Operands, in_place: bool) -> Results:
        if tf.executing_eagerly():
            function, arguments = self.function, self._flat(operands)
            if in_place:
                function, arguments = self._donation.eagerly(self._arguments(operands), operands.checkpoints)
            is_long = self.plan.engine.loops and Mode.XLA not in self.mode
            return _interruptibly(function, arguments) if is_long else function(*arguments)
        if in_place and self.mode == Mode.COMPILED:
            return self._donation.in_graph(self._arguments(operands))
        return self._plainly(operands)

    def unchecked(self, operands: Operands, in_place: bool = False) -> Results:
        """Give the results, which say whether the checks in compiled code have passed.

        With `in_place` it writes over the checkpoints that it is given. An eager call empties their dict.
        """
        with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
            if self.mode != Mode.COMPILED:
                return self._called(operands, in_place)
            shapes = (spec.shape for group in self.plan.signature for spec in group.values())
            if USE_XLA not in operands.values or all(shape.is_fully_defined() for shape in shapes):
                return self._asserted(operands, in_place)
            compiled = functools.partial(self._asserted, operands, in_place)
            return tf.cond(operands.values[USE_XLA], compiled, lambda: self._by(self.as_graph, operands))

    def _asserted(self, operands: Operands, in_place: bool) -> Results:
        """After a failed check, a graph repeats the work. For an assertion, it raises with its message."""
        if self.is_guarded:
            return self._guarded(operands)
        asserts = any(step.has_assertions for step in self.plan.engine.steps)
        if not (asserts and self.function.structured_outputs.checks_passed):
            return self._called(operands, in_place)
        results = self._called(operands, in_place=False)

        def repeated() -> tf.Tensor:
            return after(tf.nest.flatten(self.as_graph(operands)), tf.constant(False))

        passed = tf.cond(results.checks_passed[0], lambda: tf.constant(True), repeated)
        return results._replace(checks_passed=(passed,))

    def _guarded(self, operands: Operands) -> Results:
        """Pieces round as compiled code does, so the passes agree even if a guard fails in only one."""

        def repeated() -> Results:
            in_pieces = Decision(Mode.IN_PIECES, self.reason, is_guarded=True)
            return self._by(kernel_for(replace(self.plan, decision=in_pieces)), operands)

        compiled = self._called(operands, in_place=False)
        results = tf.cond(compiled.checks_passed[0], lambda: compiled, repeated)
        if not tf.executing_eagerly():  # A vectorized map would run the graph on no examples, and fail.
            tf_graphs.vectorize_by_loop(results.checks_passed[0].op.inputs[0].op, "it has a guard")
        return results

    def _by(self, graph: "Kernel", operands: Operands) -> Results:
        """Give a graph's results, in the form of the compiled ones."""
        like = self.function.structured_outputs
        passed, prints = [tf.constant(True) for _ in like.checks_passed], [Prints.none() for _ in like.prints]
        return graph(operands)._replace(checks_passed=tuple(passed), prints=tuple(prints))

    def __call__(self, operands: Operands, in_place: bool = False) -> Results:
        return checked(self.unchecked(operands, in_place))


def _interruptibly(function: Any, arguments: list[tf.Tensor]) -> Results:
    """Python notices Ctrl-C only in its main thread, and not while that waits for TensorFlow."""
    if threading.current_thread() is not threading.main_thread():
        return function(*arguments)
    manager, device = tf_functions.CancellationManager(), tf_settings.current_device()

    def run() -> Results:
        with tf.device(device):
            return manager.get_cancelable_function(function)(*arguments)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
        try:
            while not wait([future], _WAITING_SECONDS).done:
                pass
            return future.result()
        except KeyboardInterrupt:
            manager.start_cancel()
            raise
        finally:
            del future  # Its exception refers to this frame, and that to the arguments.


def checked(results: Results) -> Results:
    """Raise at run time, outside the compiled part, if a check inside it failed."""
    if not results.checks_passed:
        return results
    with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        return after([check(results.checks_passed[0], _INVALID)], results._replace(checks_passed=()))


kernels: Cache[Kernel] = Cache(128, Kernel.content)


def kernel_for(plan: Plan) -> Kernel:
    return kernels.get(plan, lambda: _built(plan))


def _built(plan: Plan) -> Kernel:
    decision = plan.decision
    # Outside the caller's graph, which the cache must not keep, and with its tapes paused.
    with tf.init_scope(), tf_settings.without_op_callbacks(), tf_settings.promotion(False):
        if decision.fallback is None:
            return Kernel(plan, decision.mode, decision.reason)
        try:
            attempt = Kernel(plan, decision.mode, decision.reason)
        except HeldOptionalError:
            return Kernel(plan, decision.fallback, "XLA has no optionals, which a tf.cond in a loop needs")
        problem = compiling.problem(attempt.function, plan.engine.steps)
        return Kernel(plan, decision.fallback, problem) if problem else attempt
