"""What a kernel is built from."""

import abc
import dataclasses
from typing import ClassVar

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._base.target import Target
from loopgrad._base.tensors import spec_of, with_length
from loopgrad._emitting.emitter import Emitter
from loopgrad._ir.slots import USE_XLA
from loopgrad._ir.step import Step
from loopgrad._runtime import compiling
from loopgrad._runtime.compiling import Decision, Request
from loopgrad._runtime.operands import Operands, Results


class Engine(abc.ABC):
    """A way of running steps. Each is a frozen dataclass that holds no tensor, so that it can be a key."""

    # Whether it runs its steps many times, and so may take long.
    loops: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def steps(self) -> tuple[Step, ...]: ...

    @property
    def inputs(self) -> frozenset[str]:
        """The slots that it reads, if they are there."""
        return frozenset[str]().union(*(step.inputs for step in self.steps))

    @property
    def any_length(self) -> frozenset[str]:
        """The inputs for all of whose lengths along axis 0 one kernel is to serve."""
        return frozenset()

    @abc.abstractmethod
    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        """Write the computation into the current graph."""


@dataclasses.dataclass(frozen=True)
class Plan:
    """The key of a kernel in the cache, and all that building the kernel reads."""

    engine: Engine
    # The specs of its operands, in frozen dicts.
    signature: Operands
    decision: Decision
    target: Target
    # The function's name in graphs and profiles.
    name: str
    # Whether to keep the graph optimizer from merging it with its surroundings.
    opaque: bool
    # A tf.compat.v1 graph gets other control flow.
    in_v1_graph: bool
    steps_in_flight: int = 1

    @classmethod
    def of(
        cls,
        engine: Engine,
        operands: Operands,
        target: Target,
        request: Request,
        name: str,
        opaque: bool = False,
    ) -> "Plan":
        """Make the plan for a call in the current graph, or for an eager one."""
        values = {slot: spec_of(t) for slot, t in operands.values.items() if slot in engine.inputs}
        for slot in engine.any_length.intersection(values):
            values[slot] = with_length(None, values[slot])
        groups = operands._replace(values=values)
        signature = [FrozenDict({slot: spec_of(group[slot]) for slot in sorted(group)}) for group in groups]
        request = request._replace(may_decline=USE_XLA in operands.values)
        specs = [spec for group in signature for spec in group.values()]
        # Once a loop is inlined, the optimizer takes a variable of unknown rank to keep its first one.
        opaque |= any(spec.shape.rank is None for step in engine.steps for spec in step.output_specs.values())
        decision = compiling.decide(engine.steps, specs, request)
        in_v1_graph = not tf.compat.v1.executing_eagerly_outside_functions()
        return cls(engine, Operands._make(signature), decision, target, name, opaque, in_v1_graph)
