"""A body's graph, kept open so that derivatives can be added to it.

Derivatives are taken in the body's own graph, before anything is made pure. There, custom gradients
find the tensors that they close over, and a gradient uses the very draws and reads of the forward ops.
"""

import contextlib
import contextvars
import copy
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base.cache import Cache, FrozenDict
from loopgrad._base.errors import UnsupportedError, warn
from loopgrad._base.target import Target
from loopgrad._base.tensors import Count, Values, shape_of
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes, tf_values, tf_xla
from loopgrad._emitting import draws, streams
from loopgrad._ir import ops
from loopgrad._ir.keeping import Keeping
from loopgrad._ir.program import Gradient, Program
from loopgrad._ir.step import Step, rows_slot
from loopgrad._tracing import connections, constants, reader, seeded_draws
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.reader import View

# For each output of a step, the inputs to which its cotangent may go.
Sources = FrozenDict[str, frozenset[str]]
_HANDLE = tf.TensorSpec([], tf.resource)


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
        # The body's own ops, without those of its derivatives.
        self.own_operations = graph.get_operations()
        self._original, self._reader = set(self.own_operations), reader.Reader()
        # Only one thread at a time may add to the graph.
        self.lock = threading.RLock()
        self.automatic_seeds = tf_graphs.automatic_seeds(graph)
        weakref.finalize(self, tf_graphs.release_captures, graph)
        program = self._program(view)
        # The body's digest, before any of its constants became an input.
        self.digest = program.digest
        if tf.executing_eagerly() and (changing := constants.changing(program)):
            view.inputs |= {captures.slot(t): graph.get_tensor_by_name(name) for name, t in changing.items()}
            program = self._program(view)
        self._has_custom_gradient = program.has_custom_gradient
        self.body, self.draws = self._reading(program, view, 0), dict(self._reader.draws)

        # Bodies share their derivatives, unless Python code has a say in them.
        is_shared = all(node.gradient is Gradient.BUILT_IN for node in program.walk())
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
            value_spec = tf_values.variable_spec(internal) if internal.dtype == tf.resource else None
            view.inputs[self.captures.slot(external, value_spec)] = internal
        self.captures.adopt(self.graph.variables)
        self.captures.controls |= {id(op): op for op in tf_graphs.outside_controls(self.graph)}

    def _program(self, view: View) -> Program:
        self._add_captures(view)
        return self._reader.read(view, self._original)

    def _reading(self, program: Program, view: View, order: int, description: Any = None) -> Reading:
        captured = (slot for slot in view.inputs if slot in self.captures.externals)
        handles = frozenset(slot for slot in captured if view.inputs[slot].dtype == tf.resource)
        step = Step(program, tuple(view.outputs), handles, order, self._has_custom_gradient)
        found = connections.sources(view.inputs, view.outputs.values())
        sources = FrozenDict({slot: found.get(t.name, frozenset()) for slot, t in view.outputs.items()})
        return Reading(step, sources, description)

    def read(self, view: View, description: Any, order: int) -> Reading:
        return self._reading(self._program(view), view, order, description)

    def extend(self, parent: View, build: Callable[[View], Any]) -> tuple[View, Any]:
        """A copy of `parent` after `build` has changed it. The new ops' effects belong to it."""
        view = View(**{name: copy.copy(value) for name, value in vars(parent).items()})
        while self._to_hide:
            self._reader.hiders.add(constants.hide(self._to_hide.pop(), self._original))
        known = len(self.graph.get_operations())

        def run() -> Any:
            scope = tf_xla.xla_context() if self.xla else contextlib.nullcontext()
            with self.graph.as_default(), scope, tf.name_scope(f"derivative{known}/"):
                description = build(view)
                view.outputs = {slot: tf.identity(tensor) for slot, tensor in view.outputs.items()}
            return description

        if tf_tapes.sees_tangents(self.graph) or any(map(tf_tapes.has_tangent, view.inputs.values())):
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
        if self._has_custom_gradient:
            self._read_later(view, added)
        return view, description

    def _read_later(self, view: View, added: list[tf.Operation]) -> None:
        """Give the gradient's own reads of variables new inputs, since they may have changed by then."""
        captured = {inner.name for _, inner in self.graph.captures}
        variables = filter(self.captures.is_variable, view.inputs)
        slots = {view.inputs[slot].name: slot for slot in variables if view.inputs[slot].name in captured}
        for op in (op for op in added if not ops.has(op, ops.MEASURES)):
            for position, handle in enumerate(op.inputs):
                if handle.name in slots:
                    with self.graph.as_default():
                        later = view.add_input(self.captures.later(slots[handle.name]), _HANDLE)
                    tf_values.copy_handle_data(handle, later)
                    tf_graphs.replace_input(op, position, later)


@dataclass(eq=False)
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
        return replace(self, step=self.step.without_effects(outputs))

    def without_keeping(self, why: str) -> "TracedStep":
        """The step whose derivatives compute again what `keep` was given, which warns if that is any."""
        if not self.step.kept:
            return self
        warn_of_not_keeping(why)
        return self.derive("without keeping", lambda view: setattr(view, "keeping", Keeping.NONE), 0)[0]

    def with_plain_draws(self, is_counted: bool = True, in_callers_graph: bool = False) -> "TracedStep":
        """Make a step that draws the plain program's numbers. It stores seeded draws only if it has to.

        Args:
          is_counted: Whether the number of steps is known when the loop starts.
          in_callers_graph: Whether the plain program's ops stand in the caller's graph, and take its seeds.
        """
        found = list(seeded_draws.seeded(self.step.program, is_counted))
        # XLA ignores seeds, and a vectorized op draws for all the examples at once.
        if all(is_plain for _, is_plain in found) or self.trace.xla or tf_settings.is_vectorizing():
            return self
        # A log of results would move the whole step to the host, whose kernels draw other numbers.
        if Target.current().on_gpu and not all(node.type in streams.TYPES for node, _ in found):
            return self
        seeds = self._seeds_of_caller() if in_callers_graph else ()
        return self.derive(("storing draws", seeds), lambda view: setattr(view, "stored_seeds", seeds), 0)[0]

    def _seeds_of_caller(self) -> seeded_draws.Seeds:
        """Take the seeds that TensorFlow would have handed to the body's ops in the current graph."""
        return tuple(tf.compat.v1.random.get_seed(None) for _ in range(self.trace.automatic_seeds))

    def stream_keys(self, steps: Count | None = None, reverse: bool = False) -> Values:
        """Make the keys with which a loop of so many `steps` draws the plain loop's numbers.

        Without `steps` it is for a function that runs once, whose ops would have stood in the caller's own
        graph. They then get the seeds that TensorFlow would have handed to them there.
        """
        step = self.step
        handed_out = self._seeds_of_caller() if steps is None else ()
        # XLA ignores seeds, and a vectorized op draws for all the examples at once.
        if not step.streams or tf_xla.in_xla_context() or tf_settings.is_vectorizing():
            return {}
        seeds = {slot: (n.attrs["seed"].i, n.attrs["seed2"].i) for slot, n in step.streams.items()}
        top = step.program.nodes
        found = {s: seeded_draws.callers_seeds(n, handed_out, n not in top) for s, n in step.streams.items()}
        own = frozenset(slot for slot, pair in found.items() if pair)
        seeds |= {slot: pair for slot, pair in found.items() if pair}
        with tf_tapes.stop_recording():
            return streams.keys(seeds, own, 1 if steps is None else steps, reverse)

    def complete(self, values: Values) -> Values:
        """`values` with whatever else the step needs from outside, read or drawn now."""
        step, captures = self.step, self.captures
        # A function would keep an unused list for its gradient, and XLA cannot hand one on.
        used = step.inputs.union(*self.sources.values())
        slots = (slot for slot, spec in step.specs.items() if spec.dtype != tf.variant or slot in used)
        missing = {s: captures.read(s) for s in slots if s in captures.externals and s not in values}
        missing |= {slot: draws.fresh_key(seeds) for slot, seeds in step.keys.items() if slot not in values}
        uncounted = {slot: node for slot, node in step.streams.items() if slot not in values}
        missing |= {slot: streams.unrelated_key(node.seeds, node.site) for slot, node in uncounted.items()}
        values = values | missing
        counted = (slot for slot in values if rows_slot(slot) in step.specs and rows_slot(slot) not in values)
        return values | {rows_slot(slot): tf.zeros(shape_of(values[slot])[:1]) for slot in counted}

    def derive(
        self, how: Hashable, build: Callable[[View], Any], orders: int = 1
    ) -> tuple["TracedStep", Any]:
        """The step that `build` makes of a copy of this one's view, and what `build` returned.

        `how` says in full what `build` does, so that an equal body's result can be used again. `orders` is
        the number of derivatives that it takes.
        """
        trace, lineage, order = self.trace, (*self.lineage, how), self.step.order + orders
        built = functools.cache(lambda: trace.extend(self.view(), build))
        with trace.lock:
            found = trace.derivatives.get((trace.identity, lineage), lambda: trace.read(*built(), order))
        return TracedStep(found.step, found.sources, trace, lambda: built()[0], lineage), found.description


def warn_of_not_keeping(why: str) -> None:
    warn(f"loopgrad.keep has no effect {why}, so its tensors are computed again.")
