"""The gradient of a scalar sum, accumulated during the forward pass so that nothing runs twice.

Eagerly, the choice is made at the call, if a tape is watching. In a graph it is made when a tape
asks for the gradient: the forward kernel is then replaced by one that computes both. A function that never
asks, or is differentiated from outside, pays nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LoopgradError
from loopgrad._base.tensors import Values, is_inexact
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes, tf_values
from loopgrad._engines.accumulators.gradients import gradients_from
from loopgrad._engines.sweep.op import SweepOp
from loopgrad._ir import linearity
from loopgrad._ir.ops import Kind
from loopgrad._ir.step import Step
from loopgrad._runtime.bind import watched
from loopgrad._runtime.kernel import checked
from loopgrad._runtime.plan import Results

_LEAST_FACTOR = 2.0**-24


class FusingSweepOp(SweepOp):
    """The op that `reduce_loop` and `map_loop` call. Its derivatives are plain sweeps."""

    def __call__(self, inputs: Values) -> Results:
        fusion = _Fusion(self)
        if not fusion.candidates:
            return super().__call__(inputs)
        results = fusion.eagerly(inputs) if tf.executing_eagerly() else fusion.replaceably(inputs)
        return self.bind(inputs, results, fusion.backward)


def _narrows(step: Step, dtype: tf.DType) -> bool:
    """Whether the step's gradient computes in a dtype with less range than `dtype`.

    That needs the real cotangent, which carries the loss scale, to stay clear of underflow and overflow.
    """
    dtypes = {spec.dtype for node in step.program.walk() if node.derived for spec in node.specs}
    return any(exponent_range(other) < exponent_range(dtype) for other in dtypes if is_inexact(other))


def exponent_range(dtype: tf.DType) -> int:
    """The greatest binary exponent."""
    return math.frexp(float(dtype.real_dtype.max))[1]


def rescaled(gradients: Values, factor: tf.Tensor, recomputed: Callable[[], Values]) -> Values:
    """Give the gradients for `factor` times their cotangent. They are scaled where that is as good.

    Scaling up cannot undo an underflow, nor scaling down an overflow.
    """

    def scaled() -> Values:
        return {s: g * tf.cast(factor, g.dtype) for s, g in gradients.items()}

    known = tf_values.static_value(factor)
    if known is not None and abs(known) == 1:
        return gradients if known == 1 and (tf.executing_eagerly() or factor.op.type == "Const") else scaled()
    if known is not None and not _LEAST_FACTOR <= abs(float(known)) <= 1:
        return recomputed()
    # A sum is finite only if all its terms are, and needs no tensor of their size.
    finite = (tf.math.is_finite(tf.abs(tf.reduce_sum(gradient))) for gradient in gradients.values())
    holds = tf.reduce_all([tf.abs(factor) >= _LEAST_FACTOR, tf.abs(factor) <= 1, *finite])
    return tf.cond(holds, scaled, recomputed)


class _Saved(NamedTuple):
    """The gradients of the `wanted` inputs, for the fusion's cotangent of the output `slot`."""

    slot: str
    wanted: frozenset[str]
    gradients: Values


class _Fusion:
    def __init__(self, op: SweepOp) -> None:
        self.op, self.sweep, specs = op, op.sweep, op.sweep.whole.output_specs
        sums = (accumulator.slot for accumulator in op.sweep.accumulators if accumulator.sums)
        self.candidates = [slot for slot in sums if specs[slot].shape == [] and specs[slot].dtype.is_floating]
        self.is_custom = any(step.gradient.is_custom for step in op.sweep.steps)
        self.saved: _Saved | None = None
        # What the fused sweep takes for the cotangent, unless the real one is known by then.
        self.cotangent = 1.0
        # In a graph, the plain results as they leave an op whose inputs can still be changed.
        self.replaceable: Results | None = None

    def _fused(self, slot: str, wanted: frozenset[str], inputs: Values) -> tuple[SweepOp, Values] | None:
        try:
            fused = self.op.gradient_op(frozenset([slot]), wanted, with_forward=True)
            plain = self.op.gradient_op(frozenset([slot]), wanted) if self.is_custom else None
        except LoopgradError:
            return None  # Whoever asks for this gradient will get the error then.
        if plain and not all(map(linearity.is_linear, self.sweep.steps, plain.sweep.steps)):
            return None
        given = tf.constant(self.cotangent, self.sweep.whole.output_specs[slot].dtype)
        if any(_narrows(step, given.dtype) for step in fused.sweep.steps):
            return None
        return fused, fused.complete(inputs | {self.sweep.whole.cotangent_slot(slot): given})

    def _save(self, slot: str, wanted: frozenset[str], fused: SweepOp, results: Results) -> Results:
        gradients = {a.slot: results.outputs[a.slot] for a in fused.sweep.accumulators if a.source}
        self.saved = _Saved(slot, wanted, gradients)
        return results._replace(outputs={s: t for s, t in results.outputs.items() if s not in gradients})

    def eagerly(self, inputs: Values) -> Results:
        wanted = watched(inputs)
        reached = self.op.traced[0].reached(wanted)
        # Of several scalars, the first is usually the loss.
        slot = next((slot for slot in self.candidates if slot in reached), None)
        # A custom gradient may read what changes before the tape asks for it.
        found = None if slot is None or self.is_custom else self._fused(slot, wanted, inputs)
        if slot is None or found is None:
            return self.op.compute(inputs)
        return self._save(slot, wanted, found[0], found[0].compute(found[1]))

    def replaceably(self, inputs: Values) -> Results:
        kinds = {node.kind for step in self.sweep.steps for node in step.program.walk()}
        # A kernel with effects would run even if nothing used it, and a session may have run already.
        if not tf.inside_function() or self.op.strategy or kinds & {Kind.ONCE, Kind.STORED}:
            return self.op.compute(inputs)
        results = self.op.unchecked(inputs)
        with tf_tapes.stop_recording():
            handed_on = tf.raw_ops.IdentityN(input=tf.nest.flatten(results))
        self.replaceable = tf.nest.pack_sequence_as(results, handed_on)
        return checked(self.replaceable)

    def _replace(self, slot: str, wanted: frozenset[str], inputs: Values) -> None:
        plain, self.replaceable = self.replaceable, None
        if plain is None or plain.outputs[slot].graph is not tf.compat.v1.get_default_graph():
            return
        if context.now().walking_graph or (found := self._fused(slot, wanted, inputs)) is None:
            return
        fused, fused_inputs = found
        if any(slot in fused.traced[0].captures.externals for slot in fused_inputs.keys() - inputs.keys()):
            return  # A custom gradient reads something now that the forward pass must not wait for.
        with tf.control_dependencies(None):
            results = fused.unchecked(fused_inputs)
            if plain.checks_passed:
                results = results._replace(checks_passed=results.checks_passed or (tf.constant(True),))
            else:
                results = checked(results)
        results = self._save(slot, wanted, fused, results)
        for old, new in zip(tf.nest.flatten(plain), tf.nest.flatten(results), strict=True):
            tf_graphs.replace_input(old.op, old.value_index, new)

    def backward(self, inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
        slot = next(iter(cotangents))
        if len(cotangents) == 1 and slot in self.candidates and self.saved is None:
            known = tf_values.static_value(cotangents[slot])
            self.cotangent = float(known) if known is not None and 0 < abs(known) < math.inf else 1.0
            self._replace(slot, wanted, inputs)
        saved = self.saved if len(cotangents) == 1 and not tf_settings.is_vectorizing() else None
        if saved is None or (saved.slot, saved.wanted) != (slot, wanted):
            return self.op.backward(inputs, kept, cotangents, wanted)
        return self._scaled(saved, self.op.pulled_inputs(inputs, kept, cotangents), cotangents[slot])

    def _scaled(self, saved: _Saved, inputs: Values, cotangent: tf.Tensor) -> Values:
        pulled = self.op.gradient_op(frozenset([saved.slot]), saved.wanted)
        inputs = pulled.complete(inputs)

        def recomputed() -> Values:
            return pulled.uncounted().compute(inputs).outputs

        with tf_tapes.stop_recording():
            factor = cotangent if self.cotangent == 1 else cotangent / self.cotangent
            outputs = rescaled(tf.nest.map_structure(tf.stop_gradient, saved.gradients), factor, recomputed)
        # These are the results that the backward sweep would give, so they have its derivatives.
        bound = pulled.bind(inputs, Results(outputs), pulled.backward)
        return gradients_from(pulled.sweep.accumulators, bound.outputs)
