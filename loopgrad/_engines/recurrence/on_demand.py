"""Spares a compiled loop its checkpoints in a function whose gradient nobody has asked for.

TensorFlow prunes the unused checkpoints of a graph, but not those of a compiled call. So where no tape is
active, the call runs a kernel that stores none. It is pointed at the real kernel when a gradient is asked
for, and TensorFlow then makes a new version of the function for that gradient.
"""

import copy
from dataclasses import replace

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Values
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_settings, tf_tapes
from loopgrad._ir.step import USE_XLA
from loopgrad._runtime.bind import Backward
from loopgrad._runtime.kernel import Kernel, kernel_for
from loopgrad._runtime.plan import Operands, Results
from loopgrad._xla.passes import Mode


def run_forward(kernel: Kernel, inputs: Values, backward: Backward) -> tuple[Results, Backward]:
    """Call the kernel of a forward pass, and give the backward function that goes with its results."""
    like = kernel.function.structured_outputs
    is_first_order = not kernel.plan.engine.steps[0].order
    is_plain_call = kernel.mode == Mode.COMPILED and USE_XLA not in inputs and is_first_order
    lean = _without_checkpoints(kernel) if is_plain_call and like.checkpoints and _is_unwatched() else None
    results = (lean or kernel)(Operands(inputs))
    if lean is None:
        return results, backward
    call = next(iter(results.checkpoints.values())).op
    while call.type == "Identity":
        call = call.inputs[0].op

    def storing(inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
        tf_graphs.redirect(call, kernel.function)
        # An export may hold the function as it was first made.
        found = kernel(Operands(inputs)) if tf_settings.is_exporting() else kept
        with tf_tapes.stop_recording():
            stored, shapes = (found.checkpoints, found.layout), (like.checkpoints, like.layout)
            checkpoints, layout = tf.nest.map_structure(
                lambda t, x: tf.ensure_shape(t, x.shape), stored, shapes
            )
        return backward(inputs, kept._replace(checkpoints=checkpoints, layout=layout), cotangents, wanted)

    return results, storing


def _is_unwatched() -> bool:
    is_nested = context.now().in_body or tf_graphs.in_control_flow()
    is_used_again = is_nested or tf_settings.is_exporting() or tf_settings.is_vectorizing()
    return tf.inside_function() and not (is_used_again or tf_tapes.tape_is_active())


def _without_checkpoints(kernel: Kernel) -> Kernel | None:
    """Make a kernel of the same signature, which gives empty tensors of unknown shape for what it stores."""
    engine = replace(kernel.plan.engine, checkpointed=False)  # type: ignore[type-var]
    plain, like = (kernel_for(replace(kernel.plan, engine=engine)), kernel.function.structured_outputs)
    if plain.mode != kernel.mode:
        return None

    def function(*arguments: tf.Tensor) -> Results:
        checkpoints, layout = tf.nest.map_structure(
            lambda tensor: tf.compat.v1.placeholder_with_default(tf.zeros([0], tensor.dtype), None),
            (like.checkpoints, like.layout),
        )
        return plain.function(*arguments)._replace(checkpoints=checkpoints, layout=layout)

    function.__name__ = f"{Mark.KERNEL.value}without_checkpoints"
    lean = copy.copy(kernel)
    with tf.init_scope():
        specs = tf.nest.flatten(kernel.function.structured_input_signature)
        lean.function = tf_functions.traced(function, *specs, xla=True)
    return lean
