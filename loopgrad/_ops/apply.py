"""A step run once, as an op that keeps only its inputs. Its gradient is such an op too."""

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._ops import kernel as kernels
from loopgrad._ops.bind import bind
from loopgrad._tensors import Values, is_inexact
from loopgrad._tracing.derivatives import Given, cotangent_slot, pull_back
from loopgrad._tracing.step import Mode, Step, close_state, logs_of, open_state


def compute(step: Step, inputs: Values, name: str, repeats: bool = False) -> Values:
    """The step's outputs and final state. If it `repeats` earlier work, optimizers must not notice."""

    def emit(inputs: Values, mode: Mode) -> Values:
        if repeats and mode.xla:
            inputs = inputs | _behind_barrier({s: t for s, t in inputs.items() if is_inexact(t.dtype)})
        outputs, state = step.run(inputs, open_state([step], inputs, mode, checked=False), mode)
        return outputs if step.order else outputs | close_state(state)

    used = {slot: tensor for slot, tensor in inputs.items() if slot in step.inputs}
    return kernels.kernel(("apply", repeats), emit, used, [step], name=name, opaque=repeats)(used)


def _behind_barrier(values: Values) -> Values:
    # Compiled by itself, since TensorFlow may reuse the enclosing trace outside XLA.
    barrier = tf.function(_tensorflow.optimization_barrier, jit_compile=True, autograph=False)
    return dict(zip(values, barrier(list(values.values())))) if values else {}


def apply(step: Step, inputs: Values, name: str) -> Values:
    def backward(inputs: Values, kept: Values, cotangents: Values, wanted: frozenset[str]) -> Values:
        pulled, parts = pull_back(step, [Given(slot) for slot in sorted(cotangents)], wanted)
        if not parts:
            return {}
        given = {cotangent_slot(step, slot): cotangent for slot, cotangent in cotangents.items()}
        gradients = apply(pulled, inputs | kept | given, name)
        return {part.source: gradients[part.slot] for part in parts}

    inputs = step.complete(inputs)
    outputs = compute(step, inputs, name, repeats=step.order > 0)
    return bind(inputs, outputs, step.outputs, backward, kept=logs_of(outputs), gradient=step.gradient)
