"""A body's graph, kept open so that derivatives can be added to it.

Derivatives are taken in the body's own graph, before anything is made pure. There, custom gradients
find the tensors that they close over, and a gradient uses the very draws and reads of the forward ops.
"""

import contextlib
import contextvars
import dataclasses
import functools
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._base.cache import Cache
from loopgrad._base.errors import LoopgradWarning, UnsupportedError
from loopgrad._base.frozen import FrozenDict
from loopgrad._base.tensors import Values
from loopgrad._emitting import draws
from loopgrad._ir.keeping import Keeping
from loopgrad._ir.program import Gradient, Program
from loopgrad._ir.step import Step
from loopgrad._tracing import connections, constants, reader
from loopgrad._tracing.captures import Captures

# For each output of a step, the inputs to which its cotangent may go.
Sources = FrozenDict[str, frozenset[str]]


@dataclasses.dataclass
class View:
    """A function within a trace's graph."""

    inputs: Values
    outputs: Values
    # The ops that may matter without being needed, and those of them whose effects belong to this view.
    stateful: list[tf.Operation]
    effective: set[tf.Operation]
    keeping: Keeping

    def sources(self) -> Sources:
        found = connections.sources(self.inputs, self.outputs.values())
        return FrozenDict({slot: found.get(t.name, frozenset()) for slot, t in self.outputs.items()})

    @property
    def cuts(self) -> list[tf.Tensor]:
        """The inputs that the body computes from others. Cotangents stop at them."""
        return [tensor for tensor in self.inputs.values() if tensor.op.inputs]

    def add_input(self, slot: str, like: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
        if slot not in self.inputs:
            spec = like if isinstance(like, tf.TensorSpec) else reader.input_spec(like)
            self.inputs[slot] = tf.compat.v1.placeholder(spec.dtype, spec.shape)
        return self.inputs[slot]


class Reading(NamedTuple):
    """All that is learnt from a view. It holds no tensor."""

    step: Step
    sources: Sources
    # For a derivative, what its maker says of its outputs.
    description: Any = None

    def comparable(self) -> object:
        """What two derivatives under one key have in common.

        TensorFlow adds outputs to a function that it differentiates, and passes zeros for them the next
        time. So where that has happened, only the constants tell whether a value was folded in.
        """
        program = self.step.program
        if not any(node.derived and node.bodies for node in program.nodes):
            return self
        values = (tf.make_ndarray(n.attrs["value"].tensor) for n in program.walk() if n.type == "Const")
        return {(value.dtype, value.shape, value.tobytes()) for value in values if value.any()}, *self[1:]


shared_derivatives = Cache(256, Reading.comparable)


class Trace:
    """A body's graph, and what it closes over. With `xla`, it and its derivatives are traced for XLA."""

    def __init__(self, graph: tf.Graph, view: View, captures: Captures, xla: bool) -> None:
        self.graph, self.captures, self.xla = graph, captures, xla
        self._original, self._reader = set(graph.get_operations()), reader.Reader()
        weakref.finalize(self, tf_private.release_captures, graph)
        program = self._program(view)
        # The body's digest, before any of its constants became an input.
        self.digest = program.digest
        if tf.executing_eagerly() and (changing := constants.changing(program)):
            view.inputs |= {captures.slot(t): graph.get_tensor_by_name(name) for name, t in changing.items()}
            program = self._program(view)
        self._has_custom_gradient = program.has(Gradient.CUSTOM)
        self.body, self.draws = self._reading(program, view, 0), dict(self._reader.draws)

        # Bodies share their derivatives, unless Python code has a say in them.
        is_shared = not (self._has_custom_gradient or program.has(Gradient.TRUSTED))
        self.derivatives = shared_derivatives if is_shared else Cache(64, Reading.comparable)
        self.identity = is_shared and (self.body, constants.visible(graph, view.inputs.values()), xla)
        # The constants whose values are no part of the identity, until they are hidden from gradients.
        self._to_hide = constants.data(view.inputs.values()) if is_shared else []
        # For a `defun`, the trace of its backward function.
        self.backward: Cache[TracedStep] = Cache(1, lambda traced: traced.step)

    def _add_captures(self, view: View) -> None:
        """A custom gradient may close over tensors that the forward ops never used."""
        if self.graph.deferred_external_captures:
            raise UnsupportedError(
                "The body closes over a value that is only known at call time, as a parameter server's "
                "variables are. Read it before the loop and close over the tensor."
            )
        for external, internal in self.graph.captures:
            value_spec = tf_private.variable_spec(internal) if internal.dtype == tf.resource else None
            view.inputs[self.captures.slot(external, value_spec)] = internal
        self.captures.adopt(self.graph.variables)
        self.captures.controls |= {id(op): op for op in tf_private.outside_controls(self.graph)}

    def _program(self, view: View) -> Program:
        self._add_captures(view)
        outputs = list(view.outputs.values())
        return self._reader.read(
            view.inputs, outputs, view.stateful, view.effective, self._original, view.keeping
        )

    def _reading(self, program: Program, view: View, order: int, description: Any = None) -> Reading:
        captured = (slot for slot in view.inputs if slot in self.captures.externals)
        handles = frozenset(slot for slot in captured if view.inputs[slot].dtype == tf.resource)
        step = Step(program, tuple(view.outputs), handles, order, self._has_custom_gradient)
        return Reading(step, view.sources(), description)

    def read(self, view: View, description: Any, order: int) -> Reading:
        return self._reading(self._program(view), view, order, description)

    def extend(self, parent: View, build: Callable[[View], Any]) -> tuple[View, Any]:
        """A copy of `parent` after `build` has changed it. The new ops' effects belong to it."""
        view = View(
            dict(parent.inputs),
            dict(parent.outputs),
            list(parent.stateful),
            set(parent.effective),
            parent.keeping,
        )
        while self._to_hide:
            self._reader.hiders.add(constants.hide(self._to_hide.pop(), self._original))
        known = len(self.graph.get_operations())

        def run() -> Any:
            context = tf_private.xla_context() if self.xla else contextlib.nullcontext()
            with self.graph.as_default(), context, tf.name_scope(f"derivative{known}/"):
                description = build(view)
                view.outputs = {slot: tf.identity(tensor) for slot, tensor in view.outputs.items()}
            return description

        if tf_private.sees_tangents(self.graph) or any(map(tf_private.has_tangent, view.inputs.values())):
            # Forward accumulators would follow the new ops, and nested ones crash on some. They belong to
            # their thread. Stopping them here would stop a custom gradient's own tape too.
            with ThreadPoolExecutor(1) as pool:
                description = pool.submit(contextvars.copy_context().run, run).result()
        else:
            description = run()
        added = [op for op in self.graph.get_operations()[known:] if reader.may_have_effects(op)]
        view.stateful += added
        view.effective |= set(added)
        self._add_captures(view)
        return view, description


@dataclasses.dataclass(eq=False)
class TracedStep:
    """A step, and the way back to the call that it came from: for its derivatives and its closures."""

    step: Step
    sources: Sources
    trace: Trace
    # Builds the step's ops in the trace's graph, the first time that a derivative is not cached.
    view: Callable[[], View]
    # How the step came from the body.
    lineage: tuple[Hashable, ...] = ()

    @property
    def captures(self) -> Captures:
        return self.trace.captures

    def reached(self, slots: Iterable[str]) -> frozenset[str]:
        """The outputs that may have a derivative with respect to these inputs."""
        slots = frozenset(slots)
        return frozenset(slot for slot in self.step.output_specs if self.sources[slot] & slots)

    def varying(self, slots: frozenset[str], carries: Iterable[str]) -> frozenset[str]:
        """`slots`, and the `carries` that come to depend on them as the step is repeated."""
        while not (more := self.reached(slots).intersection(carries)) <= slots:
            slots |= more
        return slots

    def without_effects(self, outputs: Iterable[str] | None = None) -> "TracedStep":
        return dataclasses.replace(self, step=self.step.without_effects(outputs))

    def without_keeping(self, why: str) -> "TracedStep":
        """The step whose derivatives compute again what `keep` was given, which warns if that is any."""
        if not self.step.kept:
            return self
        warn_of_not_keeping(why)
        return self.derive("without keeping", lambda view: setattr(view, "keeping", Keeping.NONE), orders=0)[
            0
        ]

    def complete(self, values: Values) -> Values:
        """`values` with whatever else the step needs from outside, read or drawn now."""
        step, captures = self.step, self.captures
        # A function would keep an unused list for its gradient, and XLA cannot hand one on.
        used = step.inputs.union(*self.sources.values())
        slots = (slot for slot, spec in step.specs.items() if spec.dtype != tf.variant or slot in used)
        missing = {s: captures.read(s) for s in slots if s in captures.externals and s not in values}
        missing |= {slot: draws.fresh_key(seeds) for slot, seeds in step.keys.items() if slot not in values}
        return values | missing

    def derive(
        self, how: Hashable, build: Callable[[View], Any], orders: int = 1
    ) -> tuple["TracedStep", Any]:
        """The step that `build` makes of a copy of this one's view, and what `build` returned.

        `how` says in full what `build` does, so that an equal body's result can be used again. `orders` is
        the number of derivatives that it takes.
        """
        trace, lineage, order = self.trace, (*self.lineage, how), self.step.order + orders
        built = functools.cache(lambda: trace.extend(self.view(), build))
        found = trace.derivatives.get((trace.identity, lineage), lambda: trace.read(*built(), order))
        return TracedStep(found.step, found.sources, trace, lambda: built()[0], lineage), found.description


def warn_of_not_keeping(why: str) -> None:
    warnings.warn(
        f"loopgrad.keep has no effect {why}, so its tensors are computed again.",
        LoopgradWarning,
        stacklevel=1,
    )
