"""Runs a program that is one loop over slices."""

from dataclasses import dataclass

from loopgrad._emitting.emitter import Emitter
from loopgrad._ir.step import Step
from loopgrad._runtime.plan import Engine, Operands, Results


@dataclass(frozen=True)
class Slices(Engine):
    step: Step

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.step,)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        effects = emitter.first_effects(self.steps, operands.values, checked=True)
        return Results.of(*emitter.run(self.step, operands.values, effects))
