"""What a kernel takes and gives."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.target import Target
from loopgrad._base.tensors import NO_VALUES, Values
from loopgrad._base.tf_private import tf_xla
from loopgrad._emitting.frame import Effects, Prints
from loopgrad._ir.step import Step
from loopgrad._tracing.trace import TracedStep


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
    def of(cls, outputs: Values, effects: Effects, **rest: Values) -> "Results":
        logs = {
            slot: tf.raw_ops.TensorListStack(input_handle=log, element_shape=-1, element_dtype=dtype)
            for (slot, dtype), log in effects.logs.items()
        }
        return cls(
            outputs,
            effects.variables,
            logs,
            checks_passed=effects.checks_passed,
            prints=effects.prints,
            **rest,
        )


def commit(traced: Sequence[TracedStep], inputs: Values, results: Results) -> Values:
    """Write the variables among the `results` of these steps, and return the outputs."""
    steps = [each.step for each in traced]
    overwritten = {step.program.labels[i] for step in steps for i in step.program.overwrites}
    increased = {slot: inputs[slot] for step in steps for slot in step.writes if slot not in overwritten}
    replaced = {step.program.labels[i] for step in steps for i in step.program.replaces}
    edited = {} if tf_xla.in_xla_context() else {slot: inputs[slot] for slot in overwritten - replaced}
    return traced[0].captures.commit(
        results.variables, increased, edited, results.outputs, context.now().in_body
    )


HOST = "/device:CPU:0"


def host_scope(step: Step) -> contextlib.AbstractContextManager[Any]:
    """Keep a step on the host if it has a log. That is a list of strings, which TensorFlow cannot copy to a GPU."""
    return tf.device(HOST) if step.logs and Target.current().on_gpu else contextlib.nullcontext()
