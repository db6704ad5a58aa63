"""What a call of a loop leaves in its graph, for `explain` and for the budgets of enclosing loops."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import source, tf_private
from loopgrad._base.errors import LoopgradError
from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Values, is_differentiable, is_inexact, spec_of
from loopgrad._engines import memory
from loopgrad._engines.loop import Launch, Launcher, Loop, is_outermost_and_auto
from loopgrad._ir import ops, sizes
from loopgrad._ir.slots import ADMITTED, LENGTH
from loopgrad._ir.step import Step
from loopgrad._lowering.mode import Mode
from loopgrad._planning.schedule import MOST_STEPS
from loopgrad._runtime import admission, placement
from loopgrad._runtime.bind import watched
from loopgrad._runtime.operands import commit
from loopgrad._tracing import reader
from loopgrad._tracing.body import in_body

# Whether the graph is traced for its gradient although no tape may be active, as by `explain` and `convert`.
for_gradient = contextvars.ContextVar("for_gradient", default=False)


def expects_gradient() -> bool:
    """Tell whether anything shows that the ops being made will be differentiated."""
    return tf_private.tape_is_active() or in_body.get() or for_gradient.get()


class CallSite:
    """A loop, and what it was called with."""

    def __init__(self, loop: Loop, inputs: Values, notes: Sequence[str] = ()) -> None:
        self.loop, self.notes = loop, notes
        self.specs = FrozenDict({slot: spec_of(tensor) for slot, tensor in inputs.items()})
        # Until a tape says otherwise, every input is taken to need a gradient.
        self.wanted = watched(inputs) or frozenset(s for s, t in inputs.items() if is_inexact(t.dtype))
        # How many derivatives the active tapes may take, as far as that can be told.
        self.order = 2 if tf_private.may_differentiate_twice(list(inputs.values())) else 1

    @functools.cached_property
    def history(self) -> list[Launch]:
        """The kernels of the gradients that were taken, or else of those that would be."""
        taken = self.loop.launcher.history
        return taken if any(launch.workload.is_backward for launch in taken) else self._rehearsed()

    @property
    def unknown_shape(self) -> tf.TensorShape | None:
        """A shape that the memory depends on and that is not known, if there is one."""
        step = self.loop.traced[0].step
        inputs = zip(step.program.inputs, step.specs.items())
        shapes = (
            spec.shape for name, (slot, spec) in inputs if slot in step.inputs and not _is_table(step, name)
        )
        return next((shape for shape in shapes if not shape.is_fully_defined()), None)

    @property
    def uncounted(self) -> str | None:
        """Something in the body whose memory `working_bytes` cannot count, if there is any."""
        operations = self.loop.traced[0].trace.own_operations
        for found in find(operations):
            is_stored = found.is_plain_loop and not (found.is_under_custom_gradient or found.is_vectorized)
            left = getattr(tf_private.subgraphs(found.op)[1], "loopgrad_left", None) if is_stored else None
            if is_stored and (left is None or left.is_loss):
                return f"what the plain loop at {source.line_of(found.op)} stores. Make it a loopgrad loop"
        for node in self.loop.traced[0].step.logs.values():
            if node.type not in (ops.KEEP, ops.POSITION):
                return f"the results of its {node.type} op, which are stored for each step. Make it stateless"
        op = next(_of_unknown_size(operations), None)
        return op and (
            f"the tensor at {source.line_of(op)}, whose shape depends on the data. Give it a fixed shape, as "
            "tf.where with three arguments does in place of tf.boolean_mask"
        )

    @functools.cached_property
    def working_bytes(self) -> int:
        nested = [
            found.site.working_bytes
            for found in find(self.loop.traced[0].trace.graph.get_operations())
            if found.site
        ]
        # A graph holds the rows of a stack twice for a moment.
        copies = 1 if all(Mode.XLA in launch.kernel.mode for launch in self.history) else 2
        return memory.working_bytes(self.history, max(nested, default=0)) + copies * (self.kept_bytes or 0)

    @property
    def kept_bytes(self) -> int | None:
        """What `keep` stores in all, if that is known."""
        step = self.loop.traced[0].step
        if any(node.type == ops.KEEP and node.kind is ops.Kind.STORED for node in step.program.walk()):
            return None
        steps = self.loop.engine.workload(self.loop.launcher.options.target).steps
        if step.kept and steps in (None, MOST_STEPS):
            return None
        return (steps or 0) * sum(map(sizes.size, step.kept.values()))

    def _rehearsed(self) -> list[Launch]:
        """The loop and its derivatives are traced, and nothing runs."""
        loop = dataclasses.replace(self.loop, launcher=Launcher(self.loop.launcher.options))
        slots, wanted, order = loop.traced[0].step.outputs, sorted(self.wanted), self.order

        def function(inputs: Values) -> None:
            def run() -> Sequence[tf.Tensor]:
                return [
                    tensor for slot, tensor in loop(loop.complete(inputs)).outputs.items() if slot in slots
                ]

            for _ in range(order):
                run = functools.partial(_differentiated, run, [inputs[slot] for slot in wanted])
            run()

        tf.function(function, autograph=False).get_concrete_function(dict(self.specs))
        return loop.launcher.history


def _of_unknown_size(operations: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """Yield the ops that make numbers of a shape which is not known while tracing."""
    for op in operations:
        if reader.is_transparent(op):
            for graph in tf_private.subgraphs(op):
                yield from _of_unknown_size(graph.get_operations())
        elif op.inputs and not (
            ops.has(op, ops.ALIASES | ops.CALL) or op.type in ("ReadVariableOp", "IdentityN")
        ):
            yield from (op for t in op.outputs if is_inexact(t.dtype) and not t.shape.is_fully_defined())


def _is_table(step: Step, name: str) -> bool:
    """Whether the step only takes parts of a known shape from this input."""
    readers = [node for node in step.program.nodes if name in node.inputs and not ops.has(node, ops.MEASURES)]
    return (
        name not in step.program.outputs
        and bool(readers)
        and all(
            ops.has(node, ops.INDEXES)
            and name not in node.inputs[1:]
            and node.specs[0].shape.is_fully_defined()
            for node in readers
        )
    )


def _differentiated(run: Callable[[], Sequence[tf.Tensor]], sources: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([source for source in sources if source.dtype != tf.variant])
        targets = [target for target in run() if target is not None and is_differentiable(target.dtype)]
    units = [tf.zeros_like(t) if t.dtype == tf.variant else tf.ones_like(t) for t in targets]
    try:
        return tape.gradient(targets, sources, units) if targets else []
    except LoopgradError:  # Nobody may ever ask for this derivative.
        return []


def run(loop: Loop, inputs: Values, notes: Sequence[str] = ()) -> Values:
    """The loop's outputs, once it has written its variables. `notes` are for `explain`."""
    inputs = loop.complete(inputs | loop.stream_keys(inputs))
    if not tf.executing_eagerly():
        inputs |= _admission(loop, inputs)
        tf.no_op().loopgrad_site = CallSite(loop, inputs, notes)
    with loop.traced[0].captures.waiting(), placement.scope_for(loop.traced[0].step):
        return commit(loop.traced, inputs, loop(inputs))


def _admission(loop: Loop, inputs: Values) -> Values:
    """The input ADMITTED, if nothing but unknown lengths stands in the way of compiling."""
    options = loop.launcher.options
    if not is_outermost_and_auto(options) or all(t.shape.is_fully_defined() for t in inputs.values()):
        return {}
    plan = loop.first_plan(inputs | {ADMITTED: tf.TensorSpec([], tf.bool)})
    if plan is None or plan.decision.mode != Mode.COMPILED:
        return {}
    specs = plan.signature.values.items()
    lengths = [
        tf.shape(inputs[slot])[axis] for slot, spec in specs for axis, n in enumerate(spec.shape) if n is None
    ]
    if not lengths:
        return {}
    # XLA would refuse shapes that do not fit the body, even if that never runs.
    return {
        ADMITTED: admission.admitted(loop.traced[0].step, lengths, options.target)
        & (inputs.get(LENGTH, 1) > 0)
    }


class Found(NamedTuple):
    """A loop, or a call of `recompute` or its like."""

    op: tf.Operation
    # The calls and the control flow that it stands in, from the outermost on.
    callers: tuple[tf.Operation, ...]

    @property
    def site(self) -> CallSite | None:
        return getattr(self.op, "loopgrad_site", None)

    @property
    def is_plain_loop(self) -> bool:
        return ops.has(self.op, ops.LOOP)

    @property
    def is_vectorized(self) -> bool:
        """If so, it may be a copy of one of loopgrad's own loops."""
        return any(map(tf_private.was_vectorizing, (self.op, *self.callers)))

    @property
    def is_under_custom_gradient(self) -> bool:
        """If so, nothing differentiates its own ops."""
        around = (self.op, *self.callers)
        is_in_defun = any(getattr(op, "loopgrad_call", "") == "defun" for op in around)
        return is_in_defun or any(map(tf_private.was_under_custom_gradient, around))


def find(operations: Iterable[tf.Operation], callers: tuple[tf.Operation, ...] = ()) -> Iterator[Found]:
    """The loops that these ops run, TensorFlow's own too. It does not look into the bodies of loopgrad's."""
    for op in operations:
        is_transparent = reader.is_transparent(op)
        if (
            hasattr(op, "loopgrad_site")
            or hasattr(op, "loopgrad_call")
            or (is_transparent and ops.has(op, ops.LOOP))
        ):
            yield Found(op, callers)
        inner = [op.loopgrad_graph] if hasattr(op, "loopgrad_call") else []
        for graph in tf_private.subgraphs(op) if is_transparent else inner:
            yield from find(graph.get_operations(), (*callers, op))
