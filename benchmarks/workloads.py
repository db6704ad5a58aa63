"""The workloads' sizes and seeded NumPy inputs, which every framework shares."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

SIZES = ("smoke", "full", "x10")

Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Problem:
    """One workload at one size."""

    params: Arrays  # differentiated
    data: Arrays = field(default_factory=dict)  # not differentiated
    constants: dict[str, int] = field(default_factory=dict)
    direction: Arrays | None = None  # if given, the call is a Hessian-vector product along it


@dataclass(frozen=True)
class Workload:
    name: str
    loop: Literal["reduce", "scan"]
    make: Callable[..., Problem]
    smoke: dict[str, int]
    full: dict[str, int]
    order: int = 1
    # A variant is for loopgrad alone. It is checked against the baseline of the workload it
    # varies, whose results `align` puts in the variant's layout.
    variant_of: str | None = None
    align: Callable[[np.ndarray], np.ndarray] = np.asarray

    def problem(self, size: str) -> Problem:
        dimensions = dict(self.smoke if size == "smoke" else self.full)
        if size == "x10":
            dimensions["length"] *= 10
        rng = np.random.default_rng(0)
        problem = self.make(rng, **dimensions)
        if self.order == 1:
            return problem
        direction = {name: rng.standard_normal(p.shape, p.dtype) for name, p in problem.params.items()}
        return replace(problem, direction=direction)


def _normal(rng: np.random.Generator, *shape: int, scale: float = 1.0) -> np.ndarray:
    return scale * rng.standard_normal(shape, np.float32)


def _energy(rng: np.random.Generator, length: int, columns: int, chunk_size: int) -> Problem:
    # Every point meets the first `columns` points, so a chunk costs the same at any length.
    constants = {"columns": columns, "chunk_size": chunk_size}
    return Problem({"points": _normal(rng, length, 3)}, constants=constants)


def _xent(rng: np.random.Generator, length: int, width: int, classes: int, chunk_size: int) -> Problem:
    params = {
        "hidden": _normal(rng, length, width),
        "kernel": _normal(rng, width, classes, scale=width**-0.5),
    }
    return Problem(
        params, {"labels": rng.integers(classes, size=length, dtype=np.int32)}, {"chunk_size": chunk_size}
    )


def _lstm(rng: np.random.Generator, length: int, batch: int, features: int, units: int) -> Problem:
    # Gates are ordered input, forget, cell, output. Forget biases that spread the units' memories
    # over the whole sequence keep the gradient from vanishing before it reaches the first steps.
    forget = np.log(rng.uniform(1, length, units))
    bias = np.concatenate([-forget, forget, np.zeros(2 * units)]).astype(np.float32)
    kernel = _normal(rng, features + units, 4 * units, scale=(features + units) ** -0.5)
    data = {"inputs": _normal(rng, length, batch, features), "state": np.zeros((batch, units), np.float32)}
    return Problem({"kernel": kernel, "bias": bias}, data)


def _wave(rng: np.random.Generator, length: int, side: int) -> Problem:
    # In cells a step. Leapfrog in two dimensions is stable below 1 / sqrt(2).
    velocity = 0.5 + 0.05 * np.tanh(_normal(rng, side, side))
    return Problem({"velocity": velocity}, {"field": _normal(rng, side, side, scale=0.1)}, {"steps": length})


def _tiny(rng: np.random.Generator, length: int) -> Problem:
    return Problem(
        {"weights": _normal(rng, 16, 16, scale=0.25)}, {"state": _normal(rng, 4, 16)}, {"steps": length}
    )


def _columns(rng: np.random.Generator, length: int, rows: int) -> Problem:
    return Problem({"x": _normal(rng, rows, length), "y": _normal(rng, rows, length)})


def _columns_over(rng: np.random.Generator, length: int, rows: int) -> Problem:
    return Problem({name: p.T.copy() for name, p in _columns(rng, length, rows).params.items()})


def _conv(rng: np.random.Generator, length: int, batch: int, side: int, channels: int) -> Problem:
    kernel = _normal(rng, 3, 3, channels, channels, scale=(9 * channels) ** -0.5)
    return Problem(
        {"kernel": kernel}, {"state": _normal(rng, batch, side, side, channels)}, {"steps": length}
    )


def _likelihood(rng: np.random.Generator, length: int, components: int, chunk_size: int) -> Problem:
    logits, means, log_scales = rng.standard_normal((3, components))
    params = {"logits": logits, "means": means, "log_scales": 0.2 * log_scales}
    return Problem(params, {"events": rng.standard_normal(length)}, {"chunk_size": chunk_size})


# `length` is the extent of the loop, and all that "x10" multiplies.
_PLAIN = (
    Workload(
        "energy", "reduce", _energy,
        smoke=dict(length=32, columns=32, chunk_size=8),
        full=dict(length=8192, columns=8192, chunk_size=128),
    ),
    Workload(
        "xent", "reduce", _xent,
        smoke=dict(length=32, width=4, classes=16, chunk_size=8),
        full=dict(length=8192, width=256, classes=16384, chunk_size=256),
    ),
    Workload(
        "lstm", "scan", _lstm,
        smoke=dict(length=24, batch=2, features=3, units=4),
        full=dict(length=1024, batch=64, features=32, units=256),
    ),
    Workload("wave", "scan", _wave, smoke=dict(length=24, side=8), full=dict(length=2048, side=256)),
    Workload("tiny", "scan", _tiny, smoke=dict(length=80), full=dict(length=65536)),
    Workload("columns", "reduce", _columns, smoke=dict(length=6, rows=8), full=dict(length=2048, rows=2048)),
    Workload(
        "conv", "scan", _conv,
        smoke=dict(length=24, batch=2, side=4, channels=3),
        full=dict(length=256, batch=8, side=32, channels=16),
    ),
    Workload(
        "likelihood", "reduce", _likelihood, order=2,
        smoke=dict(length=64, components=3, chunk_size=16),
        full=dict(length=64 * 65536, components=20, chunk_size=65536),
    ),
)  # fmt: skip

WORKLOADS = {workload.name: workload for workload in _PLAIN}
WORKLOADS["columns_over"] = replace(
    WORKLOADS["columns"], name="columns_over", make=_columns_over, variant_of="columns", align=np.transpose
)
WORKLOADS["wave_hvp"] = replace(WORKLOADS["wave"], name="wave_hvp", order=2, variant_of="wave")
