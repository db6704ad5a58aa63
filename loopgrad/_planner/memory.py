"""The cost model: how much working memory a loop and its gradient take.

XLA says exactly what a compiled kernel needs, and the others are estimated from their steps. Inputs, outputs
and their gradients do not count.
"""

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._engines.accumulators.basic import Extent
from loopgrad._engines.loop import Built
from loopgrad._ir import sizes
from loopgrad._schedules.schedule import MOST_STEPS
from loopgrad._xla.mode import Mode


def working_bytes(history: Sequence[Built], nested_bytes: int = 0) -> int:
    # A forward kernel needs less than the backward one, so it is not compiled just to be measured.
    largest = [built for built in history if built.engine.is_backward] or history
    scratch = {id(built.kernel): _scratch_bytes(built, nested_bytes) for built in largest}.values()
    # A sweep's kernels of different orders need only its inputs, so a graph runs them side by side.
    together = max if any(built.engine.stored_bytes for built in history) else sum
    returned = (built.kernel.function.structured_outputs for built in history if not built.in_place)
    held = max(built.held_bytes for built in history)
    return (
        held
        + sum(sizes.size(t) for results in returned for t in results.checkpoints.values())
        + together(scratch)
    )


def _scratch_bytes(built: Built, nested_bytes: int) -> int:
    kernel, engine = built.kernel, built.engine
    outputs = kernel.function.structured_outputs.outputs
    results = [(a, outputs.get(a.slot, outputs.get(a.source))) for a in engine.gatherers]
    if kernel.mode == Mode.COMPILED:
        with contextlib.suppress(ValueError, tf.errors.OpError):  # A shape may rest on an input's value.
            return kernel.scratch_bytes + sum(a.rearranged_bytes(t) for a, t in results if a.slot in outputs)
    extent = Extent(0, MOST_STEPS if engine.most_steps is None else engine.most_steps)
    programs = [step.program for step in kernel.plan.engine.steps]
    step = max(map(sizes.peak_bytes, programs)) * kernel.plan.steps_in_flight
    return step + nested_bytes + engine.stored_bytes + sum(a.scratch_bytes(t, extent) for a, t in results)
