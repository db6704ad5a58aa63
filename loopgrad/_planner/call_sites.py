"""What a call of a loop leaves in its graph, for `explain` and for the budgets of enclosing loops."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import LoopgradError
from loopgrad._base.notes import Note
from loopgrad._base.tensors import Values, among, is_differentiable, is_inexact, spec_of
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_settings, tf_tapes
from loopgrad._engines.loop import Built, Loop
from loopgrad._ir import ops, reads, sizes
from loopgrad._planner import costs
from loopgrad._runtime.bind import watched
from loopgrad._schedules.schedule import MOST_STEPS
from loopgrad._tracing import reader
from loopgrad._tracing.calls import TRACED_CALL
from loopgrad._xla.passes import Mode

_HANDS_ON = "ReadVariableOp", "IdentityN"


def expects_gradient() -> bool:
    """Tell whether anything shows that the ops being made will be differentiated."""
    return tf_tapes.tape_is_active() or context.now().in_body or context.now().for_gradient


class CallSite:
    """A loop, and what it was called with."""

    def __init__(self, loop: Loop, inputs: Values, notes: Sequence[str] = ()) -> None:
        self.loop, self.notes = loop, notes
        self.specs = FrozenDict({slot: spec_of(tensor) for slot, tensor in inputs.items()})
        # Until a tape says otherwise, every input is taken to need a gradient.
        self.wanted = watched(inputs) or frozenset(s for s, t in inputs.items() if is_inexact(t.dtype))
        # How many derivatives the active tapes may take, as far as that can be told.
        self.order = 2 if tf_tapes.may_differentiate_twice(list(inputs.values())) else 1

    @functools.cached_property
    def history(self) -> list[Built]:
        """The kernels of the gradients that were taken, or else of those that would be."""
        taken = self.loop.history
        return taken if any(built.engine.is_backward for built in taken) else self._rehearsed()

    @property
    def unknown_shape(self) -> tf.TensorShape | None:
        """A shape that the memory depends on and that is not known, if there is one."""
        step = self.loop.traced[0].step
        shapes = step.program.shapes(sorted(step.program.named(step.inputs) - reads.tables(step.program)))
        return next((shape for shape in shapes if not shape.is_fully_defined()), None)

    @property
    def uncounted(self) -> str | None:
        """Something in the body whose memory `working_bytes` cannot count, if there is any."""
        operations = self.loop.traced[0].trace.own_operations
        for found in find(operations):
            is_stored = found.is_plain_loop and not (found.is_under_custom_gradient or found.is_vectorized)
            left = LEFT.of(tf_graphs.subgraphs(found.op)[1]) if is_stored else None
            if is_stored and (left is None or left.is_loss):
                return f"what the plain loop at {source.line_of(found.op)} stores. Make it a loopgrad loop"
        for node in self.loop.traced[0].step.logs.values():
            if node.type != ops.KEEP:
                return f"the results of its {node.type} op, which are stored for each step. Make it stateless"
        op = next(_of_unknown_size(operations), None)
        return op and (
            f"the tensor at {source.line_of(op)}, whose shape depends on the data. Give it a fixed shape, as "
            "tf.where with three arguments does in place of tf.boolean_mask"
        )

    @functools.cached_property
    def working_bytes(self) -> int:
        within = find(self.loop.traced[0].trace.graph.get_operations())
        nested = [found.site.working_bytes for found in within if found.site]
        # A graph holds the rows of a stack twice for a moment.
        copies = 1 if all(Mode.XLA in built.kernel.mode for built in self.history) else 2
        return costs.working_bytes(self.history, max(nested, default=0)) + copies * (self.kept_bytes or 0)

    @property
    def kept_bytes(self) -> int | None:
        """What `keep` stores in all, if that is known."""
        step = self.loop.traced[0].step
        keeps = [node for node in step.program.walk() if node.type == ops.KEEP and not node.seeds]
        steps = self.loop.engine.most_steps
        if any(node.kind is ops.Kind.STORED or steps in (None, MOST_STEPS) for node in keeps):
            return None
        return (steps or 0) * sum(sizes.size(node.specs[0]) for node in keeps)

    def _rehearsed(self) -> list[Built]:
        """The loop and its derivatives are traced, and nothing runs."""
        loop = replace(self.loop, history=[])
        slots, wanted, order = loop.traced[0].step.outputs, sorted(self.wanted), self.order

        def function(inputs: Values) -> None:
            def run() -> Sequence[tf.Tensor]:
                return list(among(loop(loop.complete(inputs)).outputs, slots).values())

            for _ in range(order):
                run = functools.partial(_differentiated, run, [inputs[slot] for slot in wanted])
            run()

        tf_functions.traced(function, dict(self.specs))
        return loop.history


class Left(NamedTuple):
    """Why `convert` has left one of TensorFlow's loops as it is."""

    reason: str
    # Whether converting it would have helped.
    is_loss: bool = False
    # Where the loop is.
    line: str = ""


SITE = Note[CallSite]()
# On the body of such a loop, or on the call of a function that holds it.
LEFT = Note[Left]()


def _of_unknown_size(operations: Iterable[tf.Operation]) -> Iterator[tf.Operation]:
    """Yield the ops that make numbers of a shape which is not known while tracing."""
    for op in operations:
        if reader.is_transparent(op):
            for graph in tf_graphs.subgraphs(op):
                yield from _of_unknown_size(graph.get_operations())
        elif op.inputs and not (ops.has(op, ops.ALIASES | ops.CALL) or op.type in _HANDS_ON):
            yield from (op for t in op.outputs if is_inexact(t.dtype) and not t.shape.is_fully_defined())


def _differentiated(run: Callable[[], Sequence[tf.Tensor]], sources: list[tf.Tensor]) -> Sequence[tf.Tensor]:
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch([source for source in sources if source.dtype != tf.variant])
        targets = [target for target in run() if target is not None and is_differentiable(target.dtype)]
    units = [tf.zeros_like(t) if t.dtype == tf.variant else tf.ones_like(t) for t in targets]
    try:
        return tape.gradient(targets, sources, units) if targets else []
    except LoopgradError:  # Nobody may ever ask for this derivative.
        return []


class Found(NamedTuple):
    """A loop, or a call of `recompute` or its like."""

    op: tf.Operation
    # The calls and the control flow that it stands in, from the outermost on.
    callers: tuple[tf.Operation, ...]

    @property
    def site(self) -> CallSite | None:
        return SITE.of(self.op)

    @property
    def is_plain_loop(self) -> bool:
        return ops.has(self.op, ops.LOOP)

    @property
    def is_vectorized(self) -> bool:
        """If so, it may be a copy of one of loopgrad's own loops."""
        return any(map(tf_settings.was_vectorizing, (self.op, *self.callers)))

    @property
    def is_under_custom_gradient(self) -> bool:
        """If so, nothing differentiates its own ops."""
        around = (self.op, *self.callers)
        is_in_defun = any(call and call.kind == "defun" for call in map(TRACED_CALL.of, around))
        return is_in_defun or any(map(tf_settings.was_under_custom_gradient, around))


def find(operations: Iterable[tf.Operation], callers: tuple[tf.Operation, ...] = ()) -> Iterator[Found]:
    """The loops that these ops run, TensorFlow's own too. It does not look into the bodies of loopgrad's."""
    for op in operations:
        is_transparent, call = reader.is_transparent(op), TRACED_CALL.of(op)
        if SITE.of(op) or call or (is_transparent and ops.has(op, ops.LOOP)):
            yield Found(op, callers)
        inner = [call.graph] if call else []
        for graph in tf_graphs.subgraphs(op) if is_transparent else inner:
            yield from find(graph.get_operations(), (*callers, op))


def graphs_of(graph: tf.Graph) -> Iterator[tf.Graph]:
    """Yield a graph and all those that it runs."""
    yield graph
    for op in graph.get_operations():
        site, call = SITE.of(op), TRACED_CALL.of(op)
        bodies = [site.loop.traced[0].trace.graph] if site else [call.graph] if call else []
        for inner in tf_graphs.subgraphs(op) if reader.is_transparent(op) else bodies:
            yield from graphs_of(inner)


def is_left(found: Found) -> bool:
    """Tell whether a loop is one of TensorFlow's that stores much for a gradient."""
    if not found.is_plain_loop or tf_graphs.is_gradient_loop(found.op):
        return False
    body = tf_graphs.subgraphs(found.op)[1]
    left = LEFT.of(body)
    return left.is_loss if left else any(op.type == "TensorListPushBack" for op in body.get_operations())
