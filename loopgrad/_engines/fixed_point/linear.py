"""The engine for a step that is affine in its carries, as the step of a fixed point's gradient is."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Values, at_least_single, epsilon, largest, shape_of
from loopgrad._emitting.emitter import Emitter
from loopgrad._engines.fixed_point.iteration import Solver
from loopgrad._engines.fixed_point.settling import CONVERGED, COUNT, RESIDUAL
from loopgrad._engines.fixed_point.system import System
from loopgrad._runtime import failures
from loopgrad._runtime.plan import Operands, Results
from loopgrad._transforms import saving


def constant_slot(slot: str) -> str:
    """The input that the step adds to this carry. The engine takes no first value of the carry itself."""
    return f"{slot} constant"


class _Vectors:
    """Makes one real vector of tensors like these, and back. A complex entry is two real ones."""

    def __init__(self, like: Values) -> None:
        self.like = like
        self.dtype = max((at_least_single(t.dtype).real_dtype for t in like.values()), key=lambda d: d.size)

    def joined(self, values: Values) -> tf.Tensor:
        parts = [part for slot in self.like for part in self._parts(values[slot])]
        return tf.concat([tf.reshape(tf.cast(part, self.dtype), [-1]) for part in parts], 0)

    def split(self, vector: tf.Tensor) -> Values:
        shapes = [shape_of(t) for t in self.like.values() for _ in range(1 + t.dtype.is_complex)]
        counts = tf.stack([tf.reduce_prod(tf.cast(shape, tf.int32)) for shape in shapes])
        parts = iter(map(tf.reshape, tf.split(vector, counts, num=len(shapes)), shapes))
        are_complex = (like.dtype.is_complex for like in self.like.values())
        numbers = (tf.complex(next(parts), next(parts)) if pair else next(parts) for pair in are_complex)
        return {slot: tf.cast(next(numbers), like.dtype) for slot, like in self.like.items()}

    def magnitudes(self, values: Values) -> tf.Tensor:
        """For each entry, that of the number which it is a part of, or 0 if that is not finite."""
        sizes = {slot: tf.abs(tensor) for slot, tensor in values.items()}
        sizes |= {slot: tf.complex(t, t) for slot, t in sizes.items() if values[slot].dtype.is_complex}
        joined = self.joined(sizes)
        return tf.where(tf.math.is_finite(joined), joined, tf.zeros_like(joined))

    @staticmethod
    def _parts(tensor: tf.Tensor) -> list[tf.Tensor]:
        return [tf.math.real(tensor), tf.math.imag(tensor)] if tensor.dtype.is_complex else [tensor]


@dataclass(frozen=True)
class LinearSolve(Solver):
    # For each carry, the input with the solution whose cotangent it is.
    solutions: tuple[str, ...]
    basis_size: int
    # Whether no solve with a larger basis can follow.
    is_last: bool
    # Whether the step is sure to be affine. With a custom gradient it may not be.
    is_affine: bool

    @property
    def inputs(self) -> frozenset[str]:
        return super().inputs.difference(self.carries).union(self.solutions)

    is_backward = True
    stored_bytes = property(lambda self: (self.basis_size + 6) * self.carry_bytes)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        inputs, constants = operands.values, [constant_slot(slot) for slot in self.carries]
        vectors = _Vectors({slot: inputs[name] for slot, name in zip(self.carries, constants)})
        # What does not depend on the carries, such as all the forward ops, runs once.
        fixed, moving = saving.hoisted(self.step, {*self.carries, *constants})
        effects = emitter.first_effects(self.steps, inputs, True)
        hoisted, after_fixed = emitter.run(fixed, inputs, effects)
        given = vectors.joined(vectors.like)
        if given.shape == [0]:
            figures = {CONVERGED: True, RESIDUAL: tf.zeros([], tf.float64), COUNT: 0}
            return Results(vectors.like | tf.nest.map_structure(tf.convert_to_tensor, figures))
        # All is scaled to a cotangent of about 1, so that a tiny one loses nothing.
        scale = tf.cast(largest(given), vectors.dtype)
        scale = tf.where((scale > 0) & tf.math.is_finite(scale), scale, tf.ones_like(scale))
        constant = given / scale
        unit = tf.ones_like(scale) if self.is_affine else scale

        def mapped(added: tf.Tensor, vector: tf.Tensor, checks_passed: Any) -> tuple[tf.Tensor, Any]:
            values = vectors.split(vector * unit)
            values |= {constant_slot(slot): tensor for slot, tensor in vectors.split(added * unit).items()}
            before = effects._replace(checks_passed=checks_passed)
            outputs, after = emitter.run(moving, inputs | hoisted | values, before)
            return tf.ensure_shape(vectors.joined(outputs), constant.shape) / unit, after.checks_passed

        # The narrowest dtype that the step computes in sets the floor.
        dtype = max((t.dtype for t in vectors.like.values()), key=epsilon)
        sizes = vectors.magnitudes({slot: inputs[name] for slot, name in zip(self.carries, self.solutions)})
        system = System(mapped, constant, sizes, dtype, self.criteria, self.basis_size)
        end = system.solved(after_fixed.checks_passed)
        converged = system.has_converged(end, scale, self.is_last)
        outputs = failures.nan_unless(converged, vectors.split(end.solution * scale))
        residual = tf.cast(end.error, tf.float64)
        outputs |= {CONVERGED: converged, RESIDUAL: residual, COUNT: end.count}
        return Results(outputs, checks_passed=end.checks_passed)
