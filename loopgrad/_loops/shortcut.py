"""The gradient of a scalar sum, accumulated during the forward pass so that nothing runs twice.

Eagerly, the choice is made at the call, if a tape is watching. In a graph it is made when a tape
asks for the gradient: the forward kernel is then replaced by one that computes both. A function that never
asks, or is differentiated from outside, pays nothing.
"""

import dataclasses
import math
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._errors import LoopgradError
from loopgrad._loops.collectors import Sum
from loopgrad._loops.gradients import gradients_from
from loopgrad._loops.sweep import Sweep
from loopgrad._ops import kernel as kernels
from loopgrad._ops.bind import walking_graph, watched
from loopgrad._tensors import Values, is_inexact
from loopgrad._tracing import derivatives, linearity, replay
from loopgrad._tracing.stateful import Kind
from loopgrad._tracing.step import Step


def run(sweep: Sweep, inputs: Values) -> Values:
    """`sweep(inputs)`, by way of the shortcut where that applies."""
    inputs = sweep.complete(inputs)
    shortcut = _Shortcut(sweep)
    if not shortcut.candidates:
        return sweep(inputs)
    outputs = shortcut.eagerly(inputs) if tf.executing_eagerly() else shortcut.replaceably(inputs)
    return sweep.bind(inputs, outputs, shortcut.backward)


def _narrows(step: Step, dtype: tf.DType) -> bool:
    """Whether the step's gradient computes in a dtype with less range than `dtype`.

    That needs the real cotangent, which carries the loss scale, to stay clear of underflow and overflow.
    """
    dtypes = {spec.dtype for node in step.program.walk() if node.derived for spec in node.specs}
    return any(_range(other) < _range(dtype) for other in dtypes if is_inexact(other))


def _range(dtype: tf.DType) -> int:
    """The greatest binary exponent."""
    return math.frexp(float(dtype.real_dtype.max))[1]


def _is_moderate(cotangent: Any) -> Any:
    """Whether scaling afterwards is as good. It does not undo an overflow or an underflow, nor does 0."""
    return (abs(cotangent) >= 2.0**-24) & (abs(cotangent) <= 2.0**24)


class _Shortcut:
    def __init__(self, sweep: Sweep) -> None:
        self.sweep = sweep
        specs = sweep.whole.output_specs
        self.candidates = [
            c.slot
            for c in sweep.collectors
            if isinstance(c, Sum) and specs[c.slot].shape == [] and specs[c.slot].dtype.is_floating
        ]
        # The output, the inputs, and the gradients for a cotangent of 1.
        self.saved: tuple[str, frozenset[str], Values] | None = None
        self.socket: tf.Operation | None = None
        self.slots: list[str] = []

    def _fused(self, slot: str, wanted: frozenset[str], inputs: Values) -> tuple[Sweep, Values] | None:
        try:
            fused = self.sweep.pulled(frozenset([slot]), wanted, with_forward=True)
            plain = self.sweep.pulled(frozenset([slot]), wanted) if self._has_custom_gradient else None
        except LoopgradError:
            return None  # Whoever asks for this gradient will get the error then.
        if plain and not all(map(linearity.is_linear, self.sweep.steps, plain.steps)):
            return None
        one = tf.ones([], self.sweep.whole.output_specs[slot].dtype)
        if any(_narrows(step, one.dtype) for step in fused.steps):
            return None
        return fused, fused.complete(inputs | {derivatives.cotangent_slot(self.sweep.whole, slot): one})

    @property
    def _has_custom_gradient(self) -> bool:
        return any(step.gradient is step.gradient.CUSTOM for step in self.sweep.steps)

    def _save(self, slot: str, wanted: frozenset[str], fused: Sweep, outputs: Values) -> Values:
        gradients = {c.slot: outputs[c.slot] for c in fused.collectors if c.like is not None}
        self.saved = slot, wanted, gradients
        return {name: tensor for name, tensor in outputs.items() if name not in gradients}

    def eagerly(self, inputs: Values) -> Values:
        wanted = watched(inputs)
        reached = self.sweep.whole.reached(wanted)
        # Of several scalars, the first is usually the loss.
        slot = next((slot for slot in self.candidates if slot in reached), None)
        found = None if slot is None else self._fused(slot, wanted, inputs)
        if slot is None or found is None:
            return self.sweep.compute(inputs)
        return self._save(slot, wanted, found[0], found[0].compute(found[1]))

    def replaceably(self, inputs: Values) -> Values:
        """The plain results, behind an op whose inputs can be changed later."""
        nodes = (node for step in self.sweep.steps for node in step.program.walk())
        # A kernel with effects would run even if nothing used it, and a session may have run already.
        if (
            not tf.inside_function()
            or self.sweep.strategy
            or any(n.kind in (Kind.ONCE, Kind.STORED) for n in nodes)
        ):
            return self.sweep.compute(inputs)
        outputs = self.sweep.kernel(inputs).unchecked(inputs)
        self.slots = list(outputs)
        with _tensorflow.stop_recording():
            plugged = tf.raw_ops.IdentityN(input=list(outputs.values()))
        self.socket = plugged[0].op
        return kernels.checked(dict(zip(self.slots, plugged)))

    def _replace(self, slot: str, wanted: frozenset[str], inputs: Values) -> None:
        socket, self.socket = self.socket, None
        if socket is None or socket.graph is not tf.compat.v1.get_default_graph():
            return
        if walking_graph.get() or (found := self._fused(slot, wanted, inputs)) is None:
            return
        fused, fused_inputs = found
        if len(fused_inputs) > len(inputs) + 1:
            return  # A custom gradient reads something now that the forward pass must not wait for.
        with tf.control_dependencies(None):
            outputs = fused.kernel(fused_inputs).unchecked(fused_inputs)
            if replay.VALID in self.slots:
                outputs.setdefault(replay.VALID, tf.constant(True))
            else:
                outputs = kernels.checked(outputs)
        outputs = self._save(slot, wanted, fused, outputs)
        for position, name in enumerate(self.slots):
            _tensorflow.replace_input(socket, position, outputs[name])

    def backward(self, inputs: Values, kept: Values, cotangents: Values, wanted: frozenset[str]) -> Values:
        slot = next(iter(cotangents))
        if len(cotangents) == 1 and slot in self.candidates and self.saved is None:
            self._replace(slot, wanted, inputs)
        if (
            len(cotangents) > 1
            or self.saved is None
            or self.saved[:2] != (slot, wanted)
            or _tensorflow.is_vectorizing()
        ):
            return self.sweep.backward(inputs, kept, cotangents, wanted)
        return self._scaled(self.saved[2], inputs, kept, cotangents, wanted)

    def _scaled(
        self, gradients: Values, inputs: Values, kept: Values, cotangents: Values, wanted: frozenset[str]
    ) -> Values:
        ((slot, cotangent),) = cotangents.items()
        pulled = self.sweep.pulled(frozenset([slot]), wanted)
        inputs = pulled.complete(self.sweep.pulled_inputs(inputs, kept, cotangents))

        def scaled() -> Values:
            return {name: tf.stop_gradient(g) * tf.cast(cotangent, g.dtype) for name, g in gradients.items()}

        def recomputed() -> Values:
            # It hardly ever runs, so it counts neither for `explain` nor for a limit.
            options = dataclasses.replace(pulled.options, ledger=pulled.options.ledger[:1])
            return dataclasses.replace(pulled, options=options).compute(inputs)

        with _tensorflow.stop_recording():
            known = _tensorflow.static_value(cotangent)
            if known == 1 and (tf.executing_eagerly() or cotangent.op.type == "Const"):
                results = gradients
            elif known is not None:
                results = scaled() if _is_moderate(float(known)) else recomputed()
            else:
                results = tf.cond(_is_moderate(cotangent), scaled, recomputed)
        # These are the results that the backward sweep would give, so they have its derivatives.
        return gradients_from(pulled.collectors, pulled.bind(inputs, results))
