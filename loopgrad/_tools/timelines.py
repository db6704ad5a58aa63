"""Predicts the memory of a gradient over its course, as TensorFlow takes it and under `convert`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._api.convert import convert
from loopgrad._base import context
from loopgrad._base.errors import LoopgradValueError
from loopgrad._base.tensors import is_differentiable
from loopgrad._base.units import format_bytes
from loopgrad._convert import interception
from loopgrad._convert.recomputing import gradients
from loopgrad._convert.recomputing.joint_ops import JointOps
from loopgrad._schedules.recomputing.run import Run
from loopgrad._tools.profiling.profile import new_axes

# Gives the bytes that a loop holds for its gradient, or 0 for any other op.
LoopBytes = Callable[[tf.Operation], int]


def draw(fn: Callable[..., Any], args: Sequence[Any], loop_bytes: LoopBytes, ax: Any) -> Any:
    """Draw both timelines against the share of the ops that have run."""
    ax = new_axes() if ax is None else ax
    for label, is_plain in ("as it is", True), ("converted", False):
        # A function that converts nothing by itself is drawn as `convert` would have it.
        schedules = _schedules(fn, args, is_plain) or _schedules(convert(fn), args, is_plain)
        if not (schedules and all(joint.is_known for joint, _ in schedules)):
            raise LoopgradValueError(
                "plot() needs a function that has a gradient, and arguments whose shapes are known."
            )
        levels = max((_levels(*each, loop_bytes) for each in schedules), key=np.max)
        legend = f"{label}: peak {format_bytes(int(levels.max()))}"
        ax.plot(np.linspace(0, 100, len(levels)), levels / 1e6, label=legend)
    ax.set(xlabel="ops that have run (%)", ylabel="predicted memory, with the results (MB)", xlim=(0, 100))
    ax.legend()
    return ax


def _schedules(fn: Callable[..., Any], args: Sequence[Any], is_plain: bool) -> list[tuple[JointOps, Run]]:
    """Trace `fn` anew, with the gradient of its results unless it takes one itself."""
    found = list[tuple[JointOps, Run]]()
    drawing = context.Drawing(is_plain, found)

    def call(*args: Any) -> None:
        results = fn(*args)
        graph = tf.compat.v1.get_default_graph()
        if not (found or gradients.takes_gradient(graph)):
            _differentiate(graph, args, results)

    with interception.hooked(), context.changed(for_gradient=True, drawing=drawing):
        tf.function(call).get_concrete_function(*args)
    schedules, found[:] = list(found), []  # The keys of the traces hold the list.
    return schedules


@tf.autograph.experimental.do_not_convert
def _differentiate(graph: tf.Graph, args: Any, results: Any) -> None:
    outputs = [x for x in tf.nest.flatten(results) if tf.is_symbolic_tensor(x) and is_differentiable(x.dtype)]
    if outputs:
        tf.gradients(
            outputs, [*graph.internal_captures, *filter(tf.is_symbolic_tensor, tf.nest.flatten(args))]
        )


def _levels(joint: JointOps, run: Run, loop_bytes: LoopBytes) -> np.ndarray:
    """Give the bytes that are held while each op runs. A loop's count until its results are last used."""
    levels = np.array(run.memory, float)
    for position, op in enumerate(run.ops):
        if not op.is_backward and (held := loop_bytes(joint.operations[op.number])):
            last = max(run.last_uses[run.buffers[value]] for value in op.outputs)
            levels[position : last + 1] += held
    return levels
