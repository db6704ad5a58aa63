"""Binds computed results and a backward function into one differentiable op."""

import copy
import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.tensors import Values, is_differentiable, shape_of
from loopgrad._base.tf_private import tf_gradients, tf_graphs, tf_settings, tf_tapes, tf_xla
from loopgrad._ir.program import Gradient
from loopgrad._ir.step import rows_slot
from loopgrad._runtime.plan import Results
from loopgrad._tracing import derivatives
from loopgrad._tracing.reader import GradientRule

# backward(inputs, kept, cotangents, wanted) -> gradients. What has no cotangent or gradient is absent.
Backward = Callable[[Values, Results, Values, frozenset[str]], Values]


_LOST_GRADIENT = (
    "a loopgrad op lost its gradient, as happens when a tape stands outside tf.vectorized_map. "
    "Take the gradient inside the vectorized function, or use loopgrad.map_loop."
)


def watched(inputs: Values) -> frozenset[str]:
    """The inputs that an active tape follows."""
    if not tf_tapes.tape_is_active():
        return frozenset()
    return frozenset(s for s, t in inputs.items() if is_differentiable(t.dtype) and tf_tapes.is_watched(t))


def _moving(inputs: Values) -> frozenset[str]:
    """The inputs that an active forward accumulator follows."""
    return frozenset(s for s, t in inputs.items() if is_differentiable(t.dtype) and tf_tapes.has_tangent(t))


def followed(inputs: Values) -> frozenset[str]:
    """Find the inputs whose derivatives may be asked for. In a graph, any may be at a later time."""
    return watched(inputs) | _moving(inputs) if tf.executing_eagerly() else frozenset(inputs)


def may_be_differentiated(inputs: Values) -> bool:
    """False only where that is certain. A graph may be differentiated at any later time."""
    return not tf.executing_eagerly() or bool(followed(inputs))


def bind(
    inputs: Values,
    results: Results,
    differentiable: Collection[str],
    backward: Backward,
    *,
    kept: Collection[str] = (),
    gradient: Gradient = Gradient.CUSTOM,
) -> Results:
    """Make `results` differentiable functions of `inputs`, under every tape and in `tf.gradients`.

    Args:
      inputs: All that the results depend on.
      results: Computed with recording stopped, so that no tape holds their intermediates.
      differentiable: The outputs that have a derivative. The others are constants.
      backward: The vector-Jacobian product. It is differentiated in turn for higher orders.
      kept: The outputs that `backward` needs. It also gets the inputs, the logs and the checkpoints.
      gradient: Whether users' custom gradients have a part in `backward`.
    """
    if not may_be_differentiated(inputs):
        return results
    with tf_settings.without_op_callbacks():
        return _Op(inputs, differentiable, backward, gradient).record(results, kept)


def _constant(tensor: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(tensor) if is_differentiable(tensor.dtype) else tensor


def _parsed(encoded: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.io.parse_tensor(encoded, tf.variant), [])


def _sparse(gradient: tf.Tensor, counts: tf.Tensor) -> tf.IndexedSlices:
    """Take the rows that have been gathered. An optimizer leaves the others alone."""
    shape, is_taken = tf.stack(shape_of(gradient)), tf.not_equal(counts, 0)
    if tf_xla.in_xla_context() or context.now().in_body or context.now().varying:
        # XLA needs a fixed shape. The other rows are zeros, and may be added to any row that was taken.
        first = tf.argmax(tf.concat([is_taken, [False]], 0), output_type=tf.int32)
        return tf.IndexedSlices(gradient, tf.where(is_taken, tf.range(tf.size(counts)), first), shape)
    rows = tf.cast(tf.where(is_taken)[:, 0], tf.int32)
    return tf.IndexedSlices(tf.gather(gradient, rows), rows, shape)


class _Op:
    def __init__(
        self, inputs: Values, results: Collection[str], backward: Backward, gradient: Gradient
    ) -> None:
        if not tf.executing_eagerly():
            # The backward function closes over these, so they must be tensors of this very graph.
            inputs = {slot: tf.identity(t) for slot, t in inputs.items() if t.dtype != tf.resource}
        self.inputs, self.results, self.backward, self.gradient = inputs, list(results), backward, gradient
        self.sources = [slot for slot, tensor in inputs.items() if is_differentiable(tensor.dtype)]
        self.watched, self.moving = watched(inputs), _moving(inputs)
        self.device = tf_settings.current_device()
        self.kept = Results({})
        self.encoded: dict[int, tf.Tensor] = {}
        self.like: list[tf.Tensor] = []
        self.arrived: set[tuple[int, str]] = set()

    def record(self, computed: Results, kept: Collection[str]) -> Results:
        def with_outputs(results: list[tf.Tensor]) -> Results:
            outputs = constants.outputs | dict(zip(self.results, results))
            self.kept = constants._replace(outputs={slot: outputs[slot] for slot in kept}, variables={})
            return constants._replace(outputs=outputs)

        self.results = [slot for slot in self.results if is_differentiable(computed.outputs[slot].dtype)]
        sources = [self.inputs[slot] for slot in self.sources]
        with tf_tapes.stop_recording():
            constants = tf.nest.map_structure(_constant, computed)
            if not self.results or not sources:
                return constants
            results = [constants.outputs[slot] for slot in self.results]
            if not tf.executing_eagerly():
                results = self._graph_op([computed.outputs[slot] for slot in self.results], sources)
        # Forward mode needs cotangents of the results' shapes, and calls the backward function right away.
        self.like = results if self.moving else []
        bound = with_outputs(results)
        tf_tapes.record_operation("Loopgrad", results, sources, self._for_tape, self._tangents)
        if len(results) > 1:
            bound = with_outputs([self._gate(slot, result) for slot, result in zip(self.results, results)])
        if not tf.executing_eagerly() and not tf_xla.in_xla_context():
            # Nothing but an exported gradient uses these, so otherwise they never run.
            lists = (t for t in tf.nest.flatten((self.inputs, self.kept)) if t.dtype == tf.variant)
            with tf_tapes.stop_recording():
                self.encoded = {id(tensor): tf.io.serialize_tensor(tensor) for tensor in lists}
        return bound

    def _graph_op(self, results: list[tf.Tensor], sources: list[tf.Tensor]) -> list[tf.Tensor]:
        """The op whose gradient `tf.gradients`, enclosing functions and SavedModel will call."""

        @tf_settings.own_code
        def rule(op: tf.Operation | None, *cotangents: Any) -> list[Any]:
            # Export passes no op, and keeps one gradient function for whatever is asked of it later.
            this = self._exported() if op is None else self
            wanted = derivatives.varying_among({slot: self.inputs[slot] for slot in self.sources})
            with context.changed(walking_graph=True):
                wanted = frozenset(self.sources) if wanted is None else wanted
                found = this.gradients(this.given(cotangents), wanted)
            return [None] * len(results) + found

        guard = functools.partial(tf.raw_ops.PreventGradient, message=_LOST_GRADIENT)
        results = [t if t.dtype == tf.variant else guard(input=t) for t in results]
        with tf_gradients.exported_gradient("IdentityN", GradientRule(rule, self.gradient), "Loopgrad"):
            joined = tf.identity_n(results + sources)
        tf_graphs.vectorize_as_identity(joined[0].op)
        return joined[: len(results)]

    def _mapped(self, change: Callable[[tf.Tensor], tf.Tensor]) -> "_Op":
        op = copy.copy(self)
        op.inputs, op.kept = tf.nest.map_structure(change, (self.inputs, self.kept))
        return op

    def _exported(self) -> "_Op":
        """A copy for SavedModel, whose gradient functions can capture strings but not lists."""
        return self._mapped(lambda t: _parsed(self.encoded[id(t)]) if id(t) in self.encoded else t)

    def _gate(self, slot: str, result: tf.Tensor) -> tf.Tensor:
        """Notes that a real cotangent came this way.

        TensorFlow fills in zeros for the others. Pulled back, those would cost time, turn an unused
        result's infinite slope into NaN, and give zeros to inputs that should get None.
        """

        def note(*arguments: Any) -> list[Any]:
            self.arrived.add((threading.get_ident(), slot))
            return [arguments[-1]]

        with tf_tapes.stop_recording():
            # The gradient of a tf.while_loop reads past an Identity, so a second one would miss the gate.
            in_loop = tf_graphs.in_control_flow()
            gated = tf.raw_ops.IdentityN(input=[result])[0] if in_loop else tf.raw_ops.Identity(input=result)
        if not tf.executing_eagerly():
            tf_gradients.set_gradient_rule(gated.op, GradientRule(note, Gradient.TRUSTED))
        tf_tapes.record_operation("LoopgradResult", [gated], [result], note, lambda tangent: [tangent])
        return gated

    def given(self, cotangents: tuple[Any, ...]) -> Values:
        thread = threading.get_ident()
        real = {slot for slot in self.results if (thread, slot) in self.arrived}
        self.arrived -= {(thread, slot) for slot in real}
        if not real:  # There is one result, or the graph was loaded without its gates.
            real = set(self.results)
        pairs = zip(self.results, cotangents)
        return {slot: tf.convert_to_tensor(c) for slot, c in pairs if c is not None and slot in real}

    def gradients(self, cotangents: Values, wanted: frozenset[str], sparse: bool = True) -> list[Any]:
        # Where the forward pass ran, since another device's kernels may draw, round or pick signs otherwise.
        with tf.device(None), tf.device(self.device), tf_settings.promotion(False):
            found = self.backward(self.inputs, self.kept, cotangents, wanted) if cotangents and wanted else {}
            if sparse and not tf_settings.is_vectorizing():
                found |= {s: _sparse(found[s], found[rows_slot(s)]) for s in found if rows_slot(s) in found}
        return [found.get(slot) if slot in wanted else None for slot in self.sources]

    def _for_tape(self, *cotangents: Any) -> list[Any]:
        return self.gradients(self.given(cotangents), self.watched)

    def _tangents(self, *tangents: tf.Tensor) -> list[tf.Tensor]:
        """Forward mode: the gradient of the backward function with respect to its cotangents."""
        # Copies, since a constant zero may be shared.
        cotangents = [tf.identity(tf.zeros_like(result)) for result in self.like]
        # A tape works here only if the accumulator is told that it is idle. These copies are made before
        # that, so it has no tangents for them, and does not come back here.
        op = self._mapped(tf.identity)
        tangents = tuple(map(tf.identity, tangents))
        with tf_tapes.idle_accumulators():
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(cotangents)
                gradients = op.gradients(dict(zip(self.results, cotangents)), self.moving, sparse=False)
            pairs = [pair for pair in zip(gradients, tangents) if pair[0] is not None]
            if not pairs:
                return cotangents
            targets, weights = zip(*pairs)
            return tape.gradient(list(targets), cotangents, list(weights), unconnected_gradients="zero")
