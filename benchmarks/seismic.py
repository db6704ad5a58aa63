"""The seismic simulation of `unchanged.py`, beside Deepwave, which is written by hand in C for this one job.

python -m benchmarks.seismic [--small]
"""

from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import loopgrad
from benchmarks import contests, unchanged
from benchmarks.contests import Contender, Contest, Prepared


def in_tensorflow(is_converted: bool, steps: int, side: int) -> Prepared:
    return Prepared(unchanged.seismic_of(loopgrad if is_converted else tf, steps, side))


def in_deepwave(steps: int, side: int) -> Prepared:
    """The same grid, stencil and steps. Its border is a perfectly matched layer, which costs more."""
    import deepwave
    import torch

    border = side // 10
    inner, row = side - 2 * border, side // 8 - border
    # A little slower, so that Deepwave does not split the steps.
    speeds = 0.37 + 0.01 * np.random.default_rng(0).standard_normal((inner, inner), np.float32)
    velocity, frequency = torch.tensor(speeds, requires_grad=True), 75 / (np.pi * steps)
    options = {
        "source_amplitudes": deepwave.wavelets.ricker(frequency, steps, 1.0, steps / 25)[None, None],
        "source_locations": torch.tensor([[[row, inner // 2]]]),
        "receiver_locations": torch.tensor([[[row, column] for column in range(0, inner, 2)]]),
        "accuracy": 2,
        "pml_width": border,
        "pml_freq": frequency,
    }

    def gradient() -> Any:
        traces = deepwave.scalar(velocity, 1.0, 1.0, **options)[-1]
        return torch.autograd.grad(traces.square().sum(), velocity)

    return Prepared(gradient)


CONTESTS = {
    "seismic": Contest(
        {
            "As it is": Contender(partial(in_tensorflow, False)),
            "Under convert": Contender(partial(in_tensorflow, True)),
            "Deepwave": Contender(in_deepwave, "deepwave", is_compared=False),
        },
        {"steps": 1500, "side": 192},
        {"steps": 12, "side": 16},
    )
}

if __name__ == "__main__":
    contests.main(CONTESTS, "seismic", __doc__)
