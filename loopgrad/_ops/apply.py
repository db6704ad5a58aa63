"""A step run once, as an op that keeps only its inputs. Its gradient is such an op too."""

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._ops import kernel as kernels
from loopgrad._ops.bind import bind
from loopgrad._tensors import Values, is_inexact
from loopgrad._tracing.derivatives import Given, cotangent_slot, pull_back
from loopgrad._tracing.step import Mode, Step, close_state, commit, logs_of, open_state


def compute(step: Step, inputs: Values, name: str, repeats: bool = False) -> Values:
    """The step's outputs and final state. If it `repeats` earlier work, optimizers must not notice."""

    leader = Mode(xla=True) if step.trace.xla else None

    def emit(inputs: Values, mode: Mode) -> Values:
        if repeats and mode.xla:
            inputs = inputs | _behind_barrier({s: t for s, t in inputs.items() if is_inexact(t.dtype)})
        outputs, state = step.run(inputs, open_state([step], inputs, mode, checked=False), mode)
        return outputs if step.order else outputs | close_state(state)

    used = {slot: tensor for slot, tensor in inputs.items() if slot in step.inputs}
    key = "apply", repeats, step.order == 0
    with step.trace.captures.waiting():
        return kernels.kernel(key, emit, used, [step], leader=leader, name=name, opaque=repeats)(used)


def _behind_barrier(values: Values) -> Values:
    # Compiled by itself, since TensorFlow may reuse the enclosing trace outside XLA.
    barrier = tf.function(_tensorflow.optimization_barrier, jit_compile=True, autograph=False)
    return dict(zip(values, barrier(list(values.values())))) if values else {}


def apply_and_commit(step: Step, inputs: Values, name: str) -> Values:
    """The outputs of `apply`, once the variables that the step writes have been written."""
    inputs = step.complete(inputs)
    return commit([step], inputs, apply(step, inputs, name))


def pulled_back(step: Step, inputs: Values, cotangents: Values, wanted: frozenset[str], name: str) -> Values:
    """The gradients of the `wanted` inputs, by running the step again."""
    pulled, parts = pull_back(step, [Given(slot) for slot in sorted(cotangents)], wanted)
    if not parts:
        return {}
    given = {cotangent_slot(step, slot): cotangent for slot, cotangent in cotangents.items()}
    gradients = apply(pulled, inputs | given, name)
    return {part.source: gradients[part.slot] for part in parts}


def apply(step: Step, inputs: Values, name: str) -> Values:
    def backward(inputs: Values, kept: Values, cotangents: Values, wanted: frozenset[str]) -> Values:
        return pulled_back(step, inputs | kept, cotangents, wanted, name)

    inputs = step.complete(inputs)
    outputs = compute(step, inputs, name, repeats=step.order > 0)
    return bind(inputs, outputs, step.outputs, backward, kept=logs_of(outputs), gradient=step.gradient)
