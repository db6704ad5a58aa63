"""A fixed point as a differentiable op.

If z = f(z, p), the cotangent c of z gives p the gradient f_p'u, where u = c + f_z'u. So u is a fixed point
too, of an affine step, and is an op of this same kind. That gives every order of derivative.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import tensorflow as tf

from loopgrad._base.errors import ConvergenceError
from loopgrad._base.tensors import Values, is_inexact, or_zeros
from loopgrad._base.tf_private import tf_settings, tf_tapes
from loopgrad._engines.fixed_point.iteration import Solver
from loopgrad._engines.fixed_point.linear import LinearSolve, constant_slot
from loopgrad._engines.fixed_point.settling import CONVERGED, COUNT, RESIDUAL
from loopgrad._engines.loop import Built, Loop, Summary
from loopgrad._ir import linearity
from loopgrad._runtime import failures
from loopgrad._runtime.apply import pulled_back
from loopgrad._runtime.bind import bind
from loopgrad._runtime.plan import Operands, Results
from loopgrad._tracing.derivatives import Given, pull_back
from loopgrad._tracing.reader import View

_VALUE_ADVICE = (
    "at its largest. That is the last move, and the error of some entry is not known to be within the "
    "tolerance. Raise maximum_iterations, rtol or atol, damp the body, or start nearer the solution."
)
_GRADIENT_ADVICE = (
    "of the cotangent. Raise maximum_iterations or rtol, see that the loss does not depend on a direction "
    "which the body leaves free, and that no gradient is NaN. If the solution depends on init, use "
    "loopgrad.while_loop. If the loss is stationary in the solution, "
    "as a dual objective is, put tf.stop_gradient on that."
)


@dataclass(eq=False)
class FixedPointOp(Loop):
    solver: Solver
    # What takes over if a linear solve with a small basis fails.
    stronger: LinearSolve | None = None

    @property
    def engine(self) -> Solver:
        return self.solver

    def summary(self, history: Sequence[Built]) -> Summary:
        engines = (built.engine for built in history)
        size = next((engine.basis_size for engine in engines if isinstance(engine, LinearSolve)), None)
        solve = f"; its gradient solves a linear system by GMRES with up to {size} vectors" if size else ""
        most = self.solver.criteria.maximum_iterations
        plan = f"at most {most:,} iterations to near a fixed point, none of them stored{solve}"
        return Summary(plan, None, None)

    def __call__(self, inputs: Values) -> Results:
        carries, step = self.solver.carries, self.solver.step
        with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
            results = self._solved(inputs)
        solution = {slot: results.outputs[slot] for slot in carries}
        message = self._message(results.outputs)
        solution = failures.required(results.outputs[CONVERGED], ConvergenceError, message, solution)
        results = results._replace(outputs=solution)
        return bind(inputs, results, carries, self.backward, kept=carries, gradient=step.gradient)

    def _solved(self, inputs: Values) -> Results:
        operands, stronger = Operands(inputs), self.stronger
        first = self.kernel(self.solver, operands)(operands)
        if stronger is None:
            return first

        is_settled = first.outputs[CONVERGED] | ~tf.math.is_finite(first.outputs[RESIDUAL])

        def again() -> Values:
            return self.uncounted().kernel(stronger, operands)(operands).outputs

        return Results(tf.cond(is_settled, lambda: first.outputs, again))

    def _message(self, outputs: Values) -> list[str | tf.Tensor]:
        name, count, residual = self.options.name, outputs[COUNT], outputs[RESIDUAL]
        if isinstance(self.solver, LinearSolve):
            name, fix = f"The gradient of {name}", _GRADIENT_ADVICE
        else:
            fix = _VALUE_ADVICE
        return [f"{name} has not converged: after", count, "iterations the residual is", residual, fix]

    def backward(self, inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
        (traced,), step = self.traced, self.solver.step
        carries = frozenset(slot for slot in self.solver.carries if is_inexact(step.specs[slot].dtype))
        # Only the carries between `wanted` and the cotangents take part.
        varying = traced.varying(wanted, carries) & carries
        seeds = varying.intersection(cotangents)
        while more := varying & set().union(*(traced.sources[slot] for slot in seeds)) - seeds:
            seeds |= more
        if not seeds:
            return {}
        at_solution = inputs | kept.outputs | kept.logs
        adjoint = self._adjoint(sorted(seeds))
        names = {slot: step.cotangent_slot(slot) for slot in sorted(seeds)}
        constants = {constant_slot(name): or_zeros(cotangents, s, at_solution) for s, name in names.items()}
        solved = adjoint(adjoint.complete(at_solution | constants)).outputs
        totals = {slot: solved[name] for slot, name in names.items()}
        found = pulled_back(traced, at_solution, totals, wanted - carries, self.options.name)
        # The system has a solution only if the loss does not depend on the first iterate. A graph would
        # leave the solve out unless some gradient came from it.
        checked = () if tf.executing_eagerly() else sorted(wanted & seeds)
        return found | {slot: 0 * totals[slot] for slot in checked}

    def _adjoint(self, seeds: list[str]) -> "FixedPointOp":
        step = self.solver.step
        pulled, _ = pull_back(self.traced[0], [Given(slot) for slot in seeds], seeds, zeros=seeds)
        names = tuple(step.cotangent_slot(slot) for slot in seeds)

        def add_constants(view: View) -> None:
            added = (view.add_input(constant_slot(name), step.specs[s]) for s, name in zip(seeds, names))
            gradients = (view.outputs[step.gradient_slot(slot)] for slot in seeds)
            view.outputs = dict(zip(names, map(tf.add, gradients, added)))

        traced, _ = pulled.derive("add constants", add_constants, orders=0)
        small, large = self.choices.basis_sizes or (1, 1)
        is_affine = linearity.is_linear(step, pulled.step)
        solve = functools.partial(LinearSolve, traced.step, names, self.solver.criteria, tuple(seeds))
        first, second = (solve(size, size == large, is_affine) for size in (small, large))
        return replace(self, traced=(traced,), solver=first, stronger=second if large > small else None)
