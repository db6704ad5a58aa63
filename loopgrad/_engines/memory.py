"""The cost model: how much working memory a loop and its gradient take.

XLA says exactly what a compiled kernel needs, and the others are estimated from their steps. Inputs, outputs
and their gradients do not count.
"""

import contextlib
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._engines.accumulators.basic import Extent
from loopgrad._engines.loop import Launch
from loopgrad._ir import sizes
from loopgrad._lowering.mode import Mode
from loopgrad._planning import costs
from loopgrad._planning.schedule import MOST_STEPS


def working_bytes(history: Sequence[Launch], nested_bytes: int = 0) -> int:
    # A forward kernel needs less than the backward one, so it is not compiled just to be measured.
    largest = [launch for launch in history if launch.workload.is_backward] or history
    scratch = {id(launch.kernel): _scratch_bytes(launch, nested_bytes) for launch in largest}.values()
    # A sweep's kernels of different orders need only its inputs, so a graph runs them side by side.
    together = max if any(launch.workload.stored_bytes for launch in history) else sum
    returned = (launch.kernel.function.structured_outputs for launch in history if not launch.in_place)
    held = max(launch.held_bytes for launch in history)
    return (
        held
        + sum(sizes.size(t) for results in returned for t in results.checkpoints.values())
        + together(scratch)
    )


def _scratch_bytes(launch: Launch, nested_bytes: int) -> int:
    kernel, workload = launch.kernel, launch.workload
    outputs = kernel.function.structured_outputs.outputs
    results = [(a, outputs.get(a.slot, outputs.get(a.source))) for a in workload.accumulators]
    if kernel.mode == Mode.COMPILED:
        with contextlib.suppress(ValueError, tf.errors.OpError):  # A shape may rest on an input's value.
            return kernel.scratch_bytes + sum(a.rearranged_bytes(t) for a, t in results if a.slot in outputs)
    extent = Extent(0, MOST_STEPS if workload.steps is None else workload.steps, kernel.plan.target)
    programs = [step.program for step in kernel.plan.engine.steps]
    step = max(map(sizes.peak_bytes, programs)) * costs.steps_in_flight(programs, kernel.plan.target)
    return step + nested_bytes + workload.stored_bytes + sum(a.scratch_bytes(t, extent) for a, t in results)
