"""Binds computed results and a backward function into one differentiable op."""

import contextvars
import copy
import threading
from collections.abc import Callable, Collection
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._tensors import Values, is_differentiable
from loopgrad._tracing import derivatives
from loopgrad._tracing.program import Gradient

# backward(inputs, outputs, cotangents, wanted) -> gradients. What has no cotangent or gradient is absent.
Backward = Callable[[Values, Values, Values, frozenset[str]], Values]

# Whether it is `tf.gradients` that asks for a gradient. The graph must not change under its walk.
walking_graph = contextvars.ContextVar("walking_graph", default=False)

_LOST_GRADIENT = (
    "a loopgrad op lost its gradient, as happens when a tape stands outside tf.vectorized_map. "
    "Take the gradient inside the vectorized function, or use loopgrad.map_loop."
)


def watched(inputs: Values) -> frozenset[str]:
    """The inputs that an active tape follows."""
    if not _tensorflow.tape_is_active():
        return frozenset()
    return frozenset(s for s, t in inputs.items() if is_differentiable(t.dtype) and _tensorflow.is_watched(t))


def _moving(inputs: Values) -> frozenset[str]:
    """The inputs that an active forward accumulator follows."""
    return frozenset(
        s for s, t in inputs.items() if is_differentiable(t.dtype) and _tensorflow.has_tangent(t)
    )


def may_be_differentiated(inputs: Values) -> bool:
    """False only where that is certain. A graph may be differentiated at any later time."""
    return not tf.executing_eagerly() or bool(watched(inputs) or _moving(inputs))


def bind(
    inputs: Values,
    outputs: Values,
    differentiable: Collection[str],
    backward: Backward,
    *,
    kept: Collection[str] = (),
    gradient: Gradient = Gradient.CUSTOM,
) -> Values:
    """Make `outputs` differentiable functions of `inputs`, under every tape and in `tf.gradients`.

    Args:
      inputs: All that the outputs depend on.
      outputs: The results, computed with recording stopped, so that no tape holds their intermediates.
      differentiable: The outputs that have a derivative. The others are constants.
      backward: The vector-Jacobian product. It is differentiated in turn for higher orders.
      kept: The outputs that `backward` needs. Nothing else is kept for it, apart from the inputs.
      gradient: Whether users' custom gradients have a part in `backward`.
    """
    if not may_be_differentiated(inputs):
        return outputs
    with _tensorflow.without_op_callbacks():
        return _Op(inputs, differentiable, backward, gradient).record(outputs, kept)


def _parsed(encoded: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(tf.io.parse_tensor(encoded, tf.variant), [])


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
        self.device = _tensorflow.current_device()
        self.kept: Values = {}
        self.encoded: dict[int, tf.Tensor] = {}
        self.like: list[tf.Tensor] = []
        self.arrived: set[tuple[int, str]] = set()

    def record(self, outputs: Values, kept: Collection[str]) -> Values:
        self.results = [slot for slot in self.results if is_differentiable(outputs[slot].dtype)]
        sources = [self.inputs[slot] for slot in self.sources]
        with _tensorflow.stop_recording():
            bound = {s: tf.stop_gradient(t) if is_differentiable(t.dtype) else t for s, t in outputs.items()}
            if not self.results or not sources:
                return bound
            results = [bound[slot] for slot in self.results]
            if not tf.executing_eagerly():
                results = self._graph_op([outputs[slot] for slot in self.results], sources)
        # Forward mode needs cotangents of the results' shapes.
        self.like = results if self.moving else []
        self.kept |= {slot: bound[slot] for slot in kept} | {
            s: t for s, t in zip(self.results, results) if s in kept
        }
        _tensorflow.record_operation("Loopgrad", results, sources, self._for_tape, self._tangents)
        if len(results) > 1:
            results = [self._gate(slot, result) for slot, result in zip(self.results, results)]
        self.kept |= {slot: result for slot, result in zip(self.results, results) if slot in kept}
        if not tf.executing_eagerly() and not _tensorflow.in_xla_context():
            # Nothing but an exported gradient uses these, so otherwise they never run.
            lists = (t for t in (*self.inputs.values(), *self.kept.values()) if t.dtype == tf.variant)
            with _tensorflow.stop_recording():
                self.encoded = {id(tensor): tf.io.serialize_tensor(tensor) for tensor in lists}
        return bound | dict(zip(self.results, results))

    def _graph_op(self, results: list[tf.Tensor], sources: list[tf.Tensor]) -> list[tf.Tensor]:
        """The op whose gradient `tf.gradients`, enclosing functions and SavedModel will call."""

        def rule(op: tf.Operation | None, *cotangents: Any) -> list[Any]:
            # Export passes no op, and keeps one gradient function for whatever is asked of it later.
            this = self._exported() if op is None else self
            wanted = derivatives.varying_among({slot: self.inputs[slot] for slot in self.sources})
            token = walking_graph.set(True)
            try:
                found = this._gradients(
                    this._given(cotangents), frozenset(self.sources) if wanted is None else wanted
                )
            finally:
                walking_graph.reset(token)
            return [None] * len(results) + found

        rule.gradient = self.gradient  # type: ignore[attr-defined]
        results = [
            t if t.dtype == tf.variant else tf.raw_ops.PreventGradient(input=t, message=_LOST_GRADIENT)
            for t in results
        ]
        with _tensorflow.exported_gradient("IdentityN", rule, "Loopgrad"):
            return tf.identity_n(results + sources)[: len(results)]

    def _exported(self) -> "_Op":
        """A copy for SavedModel, whose gradient functions can capture strings but not lists."""
        exported = copy.copy(self)
        exported.inputs, exported.kept = (
            {s: _parsed(self.encoded[id(t)]) if id(t) in self.encoded else t for s, t in values.items()}
            for values in (self.inputs, self.kept)
        )
        return exported

    def _gate(self, slot: str, result: tf.Tensor) -> tf.Tensor:
        """Notes that a real cotangent came this way.

        TensorFlow fills in zeros for the others. Pulled back, those would cost time, turn an unused
        result's infinite slope into NaN, and give zeros to inputs that should get None.
        """

        def note(*arguments: Any) -> list[Any]:
            self.arrived.add((threading.get_ident(), slot))
            return [arguments[-1]]

        note.gradient = Gradient.LOOPGRAD  # type: ignore[attr-defined]
        with _tensorflow.stop_recording():
            gated = tf.raw_ops.Identity(input=result)
        if not tf.executing_eagerly():
            _tensorflow.set_gradient_rule(gated.op, note)
        _tensorflow.record_operation("LoopgradResult", [gated], [result], note, lambda tangent: [tangent])
        return gated

    def _given(self, cotangents: tuple[Any, ...]) -> Values:
        thread = threading.get_ident()
        real = {slot for slot in self.results if (thread, slot) in self.arrived}
        self.arrived -= {(thread, slot) for slot in real}
        if not real:  # There is one result, or the graph was loaded without its gates.
            real = set(self.results)
        pairs = zip(self.results, cotangents)
        return {slot: tf.convert_to_tensor(c) for slot, c in pairs if c is not None and slot in real}

    def _gradients(self, cotangents: Values, wanted: frozenset[str]) -> list[Any]:
        # Where the forward pass ran, since another device's kernels may draw, round or pick signs otherwise.
        with tf.device(None), tf.device(self.device), _tensorflow.promotion(False):
            found = self.backward(self.inputs, self.kept, cotangents, wanted) if cotangents and wanted else {}
        return [found.get(slot) if slot in wanted else None for slot in self.sources]

    def _for_tape(self, *cotangents: Any) -> list[Any]:
        return self._gradients(self._given(cotangents), self.watched)

    def _tangents(self, *tangents: tf.Tensor) -> list[tf.Tensor]:
        """Forward mode: the gradient of the backward function with respect to its cotangents."""
        # Copies, since a constant zero may be shared.
        cotangents = [tf.identity(tf.zeros_like(result)) for result in self.like]
        # A tape works here only if the accumulator is told that it is idle. These copies are made before
        # that, so it has no tangents for them, and does not come back here.
        op = copy.copy(self)
        op.inputs, op.kept = (
            {s: tf.identity(t) for s, t in values.items()} for values in (self.inputs, self.kept)
        )
        tangents = tuple(map(tf.identity, tangents))
        with _tensorflow.idle_accumulators():
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(cotangents)
                gradients = op._gradients(dict(zip(self.results, cotangents)), self.moving)
            pairs = [
                (gradient, tangent) for gradient, tangent in zip(gradients, tangents) if gradient is not None
            ]
            if not pairs:
                return cotangents
            targets, weights = zip(*pairs)
            return tape.gradient(list(targets), cotangents, list(weights), unconnected_gradients="zero")
