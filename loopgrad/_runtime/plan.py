"""What a kernel is built from, and what it takes and gives."""

import abc
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import tensorflow as tf

from loopgrad._base import context, tensor_lists
from loopgrad._base.cache import FrozenDict
from loopgrad._base.target import Target
from loopgrad._base.tensors import NO_VALUES, Values, spec_of, with_length
from loopgrad._base.tf_private import tf_xla
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.frame import Effects, Prints
from loopgrad._ir.step import USE_XLA, Step
from loopgrad._runtime import compiling
from loopgrad._runtime.compiling import Decision, Request
from loopgrad._tracing.trace import TracedStep
from loopgrad._xla.passes import Mode


class Operands(NamedTuple):
    """What a kernel takes: tensors by slot, or in a plan their specs."""

    values: Values
    # For a backward pass, the forward pass's checkpoints, and the schedule's record of where they are.
    checkpoints: Values = NO_VALUES
    layout: Values = NO_VALUES


class Results(NamedTuple):
    """What a kernel gives."""

    outputs: Values
    # The new values of the variables that were written, and the results of the stored ops.
    variables: Values = NO_VALUES
    logs: Values = NO_VALUES
    checkpoints: Values = NO_VALUES
    layout: Values = NO_VALUES
    # Whether the checks in compiled code have held. It is empty if there are none, or they have been acted
    # on.
    checks_passed: tuple[tf.Tensor, ...] = ()
    prints: tuple[Prints, ...] = ()

    @classmethod
    def of(cls, outputs: Values, effects: Effects, **rest: Any) -> "Results":
        logs = {slot: tensor_lists.stack(log, dtype) for (slot, dtype), log in effects.logs.items()}
        results = cls(outputs, effects.variables, logs, **rest)
        return results._replace(checks_passed=effects.checks_passed, prints=effects.prints)


def commit(traced: Sequence[TracedStep], inputs: Values, results: Results) -> Values:
    """Write the variables among the `results` of these steps, and return the outputs."""
    steps = [each.step for each in traced]
    overwritten = {step.program.labels[i] for step in steps for i in step.program.overwrites}
    increased = {slot: inputs[slot] for step in steps for slot in step.writes if slot not in overwritten}
    replaced = {step.program.labels[i] for step in steps for i in step.program.replaces}
    edited = {} if tf_xla.in_xla_context() else {slot: inputs[slot] for slot in overwritten - replaced}
    captures, is_nested = traced[0].captures, context.now().in_body
    return captures.commit(results.variables, increased, edited, results.outputs, is_nested)


HOST = "/device:CPU:0"


def host_scope(step: Step) -> contextlib.AbstractContextManager[Any]:
    """Keep a step on the host if it has a log. TensorFlow cannot copy a list of strings to a GPU."""
    return tf.device(HOST) if step.logs and Target.current().on_gpu else contextlib.nullcontext()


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


@dataclass(frozen=True)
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
    # The passes that the planner asks for, besides those that the decision implies.
    wanted: Mode = Mode.GRAPH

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
        decision = compiling.decide(engine.steps, specs, request, target.device)
        in_v1_graph = not tf.compat.v1.executing_eagerly_outside_functions()
        return cls(engine, Operands._make(signature), decision, target, name, opaque, in_v1_graph)
