"""What tapes and forward accumulators follow, and how an op is recorded on them."""

import contextlib
import gc
import inspect
import traceback
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tf_private import tf_settings
from loopgrad._base.tf_private.names import private

record = private(
    "eager.record", "record_operation stop_recording should_record_backprop could_possibly_record"
)
forwardprop_util = private("eager.forwardprop_util", "pack_tangents push_forwardprop_state")
imperative_grad = private("eager.imperative_grad", "imperative_grad.sources")
func_graph = private("framework.func_graph", "func_graph_from_py_func FuncGraph.external_captures")
gradients_util = private(
    "ops.gradients_util", "PossibleTapeGradientTypes POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER"
)
GradientTape = private("eager.backprop", "GradientTape._recording").GradientTape
private(
    "eager.forwardprop",
    "ForwardAccumulator._watch ForwardAccumulator._pop_accumulator ForwardAccumulator._push_accumulator",
)

# tf.custom_gradient cannot hide its inside from a tape, tell which inputs are watched, or take part in
# forward mode inside a graph. These are the calls that it is made of.
record_operation = record.record_operation

stop_recording = record.stop_recording

idle_accumulators = forwardprop_util.push_forwardprop_state

tape_is_active = record.could_possibly_record


# What traces a function, and what takes a tape's gradient. While it converts, loopgrad replaces the names.
_TRACER, _TAPE_WALKER = func_graph.func_graph_from_py_func.__code__, imperative_grad.imperative_grad


def is_watched(tensor: tf.Tensor) -> bool:
    """Whether an active tape follows `tensor`."""
    return bool(record.should_record_backprop([tensor]))


def is_recording_tape(value: Any) -> bool:
    """Tell whether `value` is a tape whose `with` block is running."""
    return issubclass(type(value), GradientTape) and value._recording


def collect_after_jacobian() -> None:
    """If a tape's Jacobian has led to this call, collect garbage when it returns.

    TensorFlow leaves the function that it makes for it in a cycle, with all the tensors that this captured.
    """
    for method in GradientTape.jacobian, GradientTape.batch_jacobian:
        if (frame := tf_settings.frame_of(method)) is not None:
            weakref.finalize(frame.f_locals.setdefault("loopgrad_witness", lambda: None), gc.collect)


def has_tape_within_function() -> bool:
    """Whether the function that is being traced holds a tape itself. One outside it watches variables too."""
    return has_tape_within(_TRACER)


def has_tape_within(caller: Any) -> bool:
    """Tell whether a function holds a tape that the code object `caller` has led to."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code is caller:
            break
        if any(issubclass(type(value), tf.GradientTape) for value in frame.f_locals.values()):
            return True
    return False


def asked_for() -> Sequence[tf.Tensor] | None:
    """The sources of the `tape.gradient` call that is running, if one is.

    A tape does not tell backward functions, so this looks at the call itself.
    """
    frame = tf_settings.frame_of(_TAPE_WALKER)
    return frame and frame.f_locals["sources"]


def has_tangent(tensor: tf.Tensor) -> bool:
    """Whether an active `ForwardAccumulator` follows `tensor`."""
    return bool(forwardprop_util.pack_tangents([tensor]).tangents)


def sees_tangents(graph: tf.Graph) -> bool:
    """Whether an accumulator follows something that a function closes over."""
    return tape_is_active() and any(map(has_tangent, (*graph.inputs, *graph.external_captures)))


def active_accumulators() -> list[Any]:
    """This thread's, from the outermost on. It is slow, since TensorFlow has no list of them to ask for."""
    found = [thing for thing in gc.get_objects() if issubclass(type(thing), tf.autodiff.ForwardAccumulator)]
    with tf.init_scope():
        probe, marks = tf.constant(np.zeros(1)), [tf.constant(np.zeros(1)) for _ in found]
        for accumulator, mark in zip(found, marks):
            accumulator._watch(probe, mark)
    by_mark = dict(zip(map(id, marks), found))
    return [by_mark[id(mark)] for mark in reversed(forwardprop_util.pack_tangents([probe]).tangents)]


@contextlib.contextmanager
def paused(accumulators: Sequence[Any]) -> Iterator[None]:
    """`stop_recording` would also stop the tapes that are opened in the block."""
    for accumulator in reversed(accumulators):
        accumulator._pop_accumulator()
    try:
        yield
    finally:
        for accumulator in accumulators:
            accumulator._push_accumulator()


def may_differentiate_twice(tensors: list[tf.Tensor]) -> bool:
    """Whether two tapes, or a persistent one, follow any of `tensors`."""
    kind = gradients_util.PossibleTapeGradientTypes(tensors)
    return kind == gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER
