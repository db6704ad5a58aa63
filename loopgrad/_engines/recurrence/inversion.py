"""The engines for a recurrence that has an inverse, and the check that it has kept to the real carries."""

import functools
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import LoopgradValueError
from loopgrad._base.tensors import Count, Values, among, is_inexact
from loopgrad._emitting.loops import computed_once
from loopgrad._engines.recurrence import drift
from loopgrad._engines.recurrence.engines import BackwardPass, ForwardPass
from loopgrad._engines.recurrence.executor import Adjoint, BackwardGraphExecutor, GraphExecutor, State
from loopgrad._engines.recurrence.recurrence import Inverse
from loopgrad._ir import ops
from loopgrad._ir.step import Step
from loopgrad._runtime import failures
from loopgrad._runtime.plan import Operands, Results

# The backward pass's outputs besides its gradients: each leaf's drift, and what the drift does to a gradient.
_EFFECT = "effect of the drift"


def _drift_slot(slot: str) -> str:
    return f"drift of {slot}"


def _trail_slot(slot: str) -> str:
    return f"trail of {slot}"


def _first_slot(slot: str) -> str:
    return f"first {slot}"


def _last_slot(slot: str) -> str:
    return f"last {slot}"


class _TrailingExecutor(GraphExecutor):
    def _step(self, state: State) -> State:
        trail = drift.extended(state.trail, state.carries, state.position, 1)
        return super()._step(state)._replace(trail=trail)


@dataclass(frozen=True)
class TrailingForwardPass(ForwardPass):
    executor_type = _TrailingExecutor

    def first_state(self, state: State) -> State:
        leaves = self.recurrence.checkpoint_specs if self.checkpointed else ()
        return state._replace(trail=drift.empty({slot: state.carries[slot] for slot in leaves}))

    def layout_of(self, state: State) -> Values:
        return {_trail_slot(slot): trail for slot, trail in state.trail.items()}


class _InvertingExecutor(BackwardGraphExecutor):
    def first(self, layout: Values) -> State:
        return self._state({slot: layout[_first_slot(slot)] for slot in self.recurrence.checkpoint_specs}, 0)

    def last(self, layout: Values, steps: Count) -> State:
        return self._state({s: layout[_last_slot(s)] for s in self.recurrence.checkpoint_specs}, steps)

    def retreat(self, adjoint: Adjoint, state: State) -> tuple[Adjoint, State]:
        assert self.recurrence.inverse
        inverse, earlier = self.recurrence.inverse.step, state._replace(position=state.position - 1)
        given = state.carries
        if self.accumulation.extent.paired_sizes is not None:
            # In a pair XLA would share parts of this step with the next gradient, and hold them meanwhile.
            given = {s: tf.where(state.position < 0, tf.zeros_like(t), t) for s, t in given.items()}
        outputs, _ = self.emitter.run(inverse, self._arguments(inverse, earlier) | given, state.effects)
        handed_on = {slot: inverse.source_of(slot) for slot in state.carries}
        outputs |= {slot: state.carries[source] for slot, source in handed_on.items() if source in given}
        earlier = earlier._replace(carries={slot: outputs[slot] for slot in state.carries})
        trail = drift.extended(adjoint.trail, earlier.carries, earlier.position, -1)
        return adjoint._replace(trail=trail), earlier

    def compare(self, adjoint: Adjoint, found: State, anchor: State) -> Adjoint:
        """A drift that is small beside a leaf's largest values may still matter to the gradient of a step."""
        # What the two runs had in common, XLA would hold for both.
        floats = (s for s, t in adjoint.cotangents.items() if self.emitter.xla and t.dtype.is_floating)
        on_gpu = self.emitter.target.on_gpu
        cotangents = adjoint.cotangents | {s: computed_once(adjoint.cotangents[s], on_gpu) for s in floats}
        # A start at exactly zero is often a start on a kink, which the slightest drift would leave.
        starts = anchor.carries.items()
        probe = {s: tf.where(tf.equal(t, tf.zeros_like(t)), t, found.carries[s]) for s, t in starts}
        values = self._arguments(self.pulled, found) | probe | cotangents
        strayed, _ = self.emitter.run(self.pulled, values, found.effects)
        adjoint, gradients = self.reverse_step_and_outputs(adjoint, anchor)
        errors = {_drift_slot(s): drift.distance(found.carries[s], t) for s, t in anchor.carries.items()}
        errors |= {f"size of {slot}": drift.size(tensor) for slot, tensor in anchor.carries.items()}
        for slot in filter(adjoint.errors.__contains__, gradients):
            errors[slot] = drift.distance(strayed[slot], gradients[slot])
            errors[f"size of {slot}"] = drift.size(gradients[slot])
        return adjoint._replace(errors={s: tf.maximum(old, errors[s]) for s, old in adjoint.errors.items()})


@dataclass(frozen=True)
class InvertingPass(BackwardPass):
    executor_type = _InvertingExecutor

    @property
    def _inverse(self) -> Inverse:
        assert self.recurrence.inverse
        return self.recurrence.inverse

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.pulled, self._inverse.step

    @property
    def _probed(self) -> dict[str, str | None]:
        """The step's gradients, each with the input that it belongs to, unless that is a carry."""
        sources: dict[str, Any] = {self.recurrence.step.gradient_slot(s): None for s in self._inverse.names}
        sources |= {accumulator.slot: accumulator.source for accumulator in self.accumulators}
        specs = self.pulled.output_specs
        return among(sources, [slot for slot, spec in specs.items() if is_inexact(spec.dtype)])

    @property
    def _apart(self) -> list[str]:
        """The inexact leaves if the inverse treats each of their positions by itself, and otherwise none."""
        step = self._inverse.step
        specs = {s: spec for s, spec in self.recurrence.checkpoint_specs.items() if is_inexact(spec.dtype)}
        carried = step.program.after(step.program.named(specs), ops.MEASURES)
        users = (node for node in step.program.nodes if not carried.isdisjoint(node.inputs))
        if not all(ops.has(n, ops.ELEMENTWISE | ops.MEASURES) or n.type == "IdentityN" for n in users):
            return []
        shapes = [spec.shape for spec in specs.values()]
        return list(specs) if all(s.is_fully_defined() and s == shapes[0] for s in shapes) else []

    def operands(self, inputs: Values, forward: Results) -> Operands:
        ends = {_first_slot(slot): inputs[slot] for slot in self._inverse.names}
        ends |= {_last_slot(slot): forward.outputs[slot] for slot in self._inverse.names}
        return Operands(inputs, forward.checkpoints, forward.layout | ends)

    def first_adjoint(self, adjoint: Adjoint, operands: Operands) -> Adjoint:
        leaves = list(self._inverse.names)
        names = [*map(_drift_slot, leaves), *self._probed]
        names += [f"size of {slot}" for slot in (*leaves, *self._probed)]
        trail = {slot: operands.layout[_trail_slot(slot)] for slot in leaves}
        return adjoint._replace(trail=trail, errors=dict.fromkeys(names, tf.zeros([], tf.float64)))

    def finished(self, gradients: Values, adjoint: Adjoint, operands: Operands, length: Count) -> Values:
        errors, layout, found = adjoint.errors, operands.layout, {}
        root = tf.sqrt(tf.cast(tf.maximum(length, 1), tf.float64))

        def measures(slot: str) -> list[tf.Tensor]:
            return [layout[name(slot)] for name in (_trail_slot, _first_slot, _last_slot)]

        neighbours = [tensor for slot in self._apart for tensor in measures(slot)]
        for slot in self._inverse.names:
            remainder = adjoint.trail[slot]
            if not is_inexact(remainder.dtype):
                differs = tf.minimum(drift.greatest(remainder), 1)
                found[_drift_slot(slot)] = tf.maximum(errors[_drift_slot(slot)], differs)
                continue
            trail = {name: layout[_trail_slot(name)] for name in (slot, drift.UNIT)}
            first, last = layout[_first_slot(slot)], layout[_last_slot(slot)]
            scale = drift.scale(trail, slot, first, last, errors[f"size of {slot}"], root)
            error = tf.maximum(errors[_drift_slot(slot)], drift.greatest(remainder) / (2 * root))
            small = drift.of_small_entries(remainder, root, measures(slot), neighbours)
            found[_drift_slot(slot)] = tf.maximum(drift.relative(error, scale), small)
        effects = [tf.zeros([], tf.float64)]
        carried = [errors[f"size of {slot}"] for slot, source in self._probed.items() if source is None]
        for slot, source in self._probed.items():
            beside = carried if source is None else [drift.size(gradients[source])]
            size = functools.reduce(tf.maximum, beside, errors[f"size of {slot}"])
            effects.append(drift.relative(errors[slot], size))
        found[_EFFECT] = functools.reduce(tf.maximum, effects)
        holds = tf.reduce_all([found[name] <= most for name, most in self._tolerances.items()])
        return failures.nan_unless(holds, gradients) | found

    @property
    def _tolerances(self) -> dict[str, float]:
        specs = self.recurrence.checkpoint_specs
        leaves = {_drift_slot(slot): drift.tolerance(specs[slot].dtype) for slot in self._inverse.names}
        gradients = (drift.tolerance(self.pulled.output_specs[slot].dtype) for slot in self._probed)
        return leaves | {_EFFECT: 10 * max([0, *leaves.values(), *gradients])}

    def checked(self, results: Results) -> Values:
        """The gradients among the results of its kernel. They raise if the drift is too large."""
        outputs, tolerances = results.outputs, self._tolerances
        gradients = {slot: tensor for slot, tensor in outputs.items() if slot not in tolerances}
        fix = (
            "If inverse is right, rounding has grown: pass an integer checkpoints for more anchors, use a "
            "wider dtype, or leave inverse out."
        )
        for slot, name in self._inverse.names.items():
            found, most = outputs[_drift_slot(slot)], tolerances[_drift_slot(slot)]
            bound = f"of its range, and the gradient can bear {most:g}."
            bearable = bound if most else "or more, and has to be exact."
            fault = f"inverse does not undo the body: run backwards, {name} has a drift of"
            message = [fault, found, bearable, fix]
            gradients = failures.required(found <= most, LoopgradValueError, message, gradients)
        names = ", ".join(self._inverse.names.values())
        fault = f"inverse does not undo the body: the drift of {names} changes the gradient of a step by"
        message = [fault, outputs[_EFFECT], "of its size.", fix]
        holds = outputs[_EFFECT] <= tolerances[_EFFECT]
        return failures.required(holds, LoopgradValueError, message, gradients)
