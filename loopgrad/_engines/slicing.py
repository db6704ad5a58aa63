"""What one step sees of a loop's inputs, and the shapes of what it gives."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Count, Values, nonempty, prepend, run_along, shape_of
from loopgrad._base.tf_private import tf_xla
from loopgrad._emitting.emitter import Emitter
from loopgrad._engines.accumulators.basic import Accumulator
from loopgrad._ir.step import INDEX, SIZE, Step
from loopgrad._xla.passes import Mode


def step_inputs(
    inputs: Values, sliced: Collection[str], index: tf.Tensor, size: Count | None = None
) -> Values:
    """`inputs` as one step sees them: slice `index`, or the chunk of `size` slices that starts there."""

    def cut(tensor: tf.Tensor) -> tf.Tensor:
        # XLA would reject a slice longer than the tensor, even in a loop that never runs.
        if size is None:
            return tensor[index] if tensor.shape[:1].is_fully_defined() else tf.gather(tensor, index)
        if not tensor.shape.is_fully_defined():
            chunk = tf.gather(tensor, index + tf.range(size))
            # From a tensor with no rows, XLA gathers a single one.
            is_xla = tf_xla.in_xla_context()
            return tf.broadcast_to(chunk, prepend(size, shape_of(tensor)[1:])) if is_xla else chunk
        return run_along(tensor, 0, index, size)

    values = inputs | {slot: cut(inputs[slot]) for slot in sliced if slot in inputs} | {INDEX: index}
    return values if size is None else values | {SIZE: tf.convert_to_tensor(size)}


def known_shapes(specs: Mapping[str, tf.TensorSpec]) -> dict[str, Any]:
    return {s: spec.shape.as_list() if spec.shape.is_fully_defined() else None for s, spec in specs.items()}


def result_shapes(
    step: Step,
    accumulators: Sequence[Accumulator],
    inputs: Values,
    sliced: Collection[str],
    size: Count | None,
    emitter: Emitter,
) -> dict[str, Any]:
    """The shape of one step's result for each accumulator.

    What the trace does not say is found by a trial run, of which XLA keeps nothing but the shapes. It
    has no effects, so a step whose results come from a stored op can have none, and gives None.
    """
    shapes: dict[str, Any] = {}
    for accumulator in accumulators:
        if accumulator.source:
            whole = shape_of(inputs[accumulator.source])
            shapes[accumulator.slot] = whole[1:] if accumulator.stacks and size is None else whole
        elif (shape := step.result_specs[accumulator.slot].shape).is_fully_defined():
            shapes[accumulator.slot] = shape.as_list()
    unknown = [accumulator.slot for accumulator in accumulators if accumulator.slot not in shapes]
    if not unknown:
        return shapes
    trial = step.without_keeping().without_effects(unknown)
    if trial.logs:
        return shapes | dict.fromkeys(unknown)
    padded = inputs | {slot: nonempty(inputs[slot], 0) for slot in sliced if slot in inputs}
    effects = emitter.first_effects([trial], inputs, checked=False)
    recalled = {slot: tf.zeros(spec.shape, spec.dtype) for slot, spec in trial.recalled.items()}
    values = step_inputs(padded, sliced, tf.constant(0), size) | recalled
    outputs, _ = emitter.run(trial, values, effects, Mode.TRIAL)
    return shapes | {slot: shape_of(outputs[slot]) for slot in unknown}
