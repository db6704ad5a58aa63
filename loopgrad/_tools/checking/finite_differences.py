"""Finite differences along one random direction, at a ladder of step sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.errors import LoopgradValueError
from loopgrad._tools.checking.inputs import Function, Input


def widened(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def joined(tensors: Sequence[Any]) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(widened(tensor).ravel() for tensor in tensors)])


def random_like(rng: np.random.Generator, shape: Sequence[int], dtype: tf.DType) -> np.ndarray:
    """Entries of size about 1, with none so small that its element would go unchecked."""
    size = rng.uniform(0.5, 1.5, shape)
    phase = np.exp(2j * np.pi * rng.random(shape)) if dtype.is_complex else rng.choice([-1.0, 1.0], shape)
    return np.asarray(size * phase)


@dataclass(frozen=True)
class _Difference:
    """A central difference, and what the gradient says it should be."""

    step: float
    found: float
    claimed: float
    scale: float  # The derivative's size, which a direction that happens to cancel does not hide.
    bend: float  # The size of the second difference: over a tiny step, rounding noise.

    @property
    def error(self) -> float:
        return self.claimed - self.found


class Line:
    """The function along one random direction in one input."""

    def __init__(
        self,
        function: Function,
        inputs: list[Input],
        index: int,
        results: list[tf.Tensor],
        cotangents: list[tf.Tensor],
        gradient: tf.Tensor | None,
        rng: np.random.Generator,
    ) -> None:
        self._function, self._inputs, self._index = function, inputs, index
        self._entry = inputs[index]
        self._point = widened(self._entry.value)
        self._direction = random_like(rng, self._point.shape, self._entry.source.dtype)
        self._results, self._cotangent = joined(results), joined(cotangents)
        self._connected = gradient is not None
        self._gradient = np.zeros_like(self._point) if gradient is None else widened(gradient)

    def judge(self, eps: float, rtol: float, atol: float | None) -> tuple[float | None, float, float, str]:
        """The derivative by the gradient and by finite differences, the tolerance, and the verdict."""
        finite = np.abs(self._point[np.isfinite(self._point)])
        size = float(np.sqrt(np.mean(finite**2))) if finite.any() else 1.0
        # eps^(1/3) balances truncation against rounding where the function varies on the input's own
        # scale. Not all do, so there is a ladder of steps, which for a tiny input reaches unit scale.
        top = 2 + min(20, max(0, round(-math.log(size, 4))))
        steps = [size * eps ** (1 / 3) * 4.0**k for k in sorted(range(-7, top + 1), key=abs)]
        ladder = []
        for step in steps:
            d = self._difference(step) if 2 * eps * size < step < 0.5 * max(size, 1.0) else None
            if d is None:
                continue
            if not math.isfinite(d.claimed):
                return d.claimed, d.found, 0.0, "MISMATCH"
            # Two zeros prove nothing yet: the step may have been lost to rounding.
            if d.claimed and abs(d.error) <= rtol * d.scale:
                return d.claimed, d.found, rtol * d.scale + (atol or 0.0), "ok"
            ladder.append(d)
        if len(ladder) < 2:
            raise LoopgradValueError(
                f"`fn` fails, changes shape or is not finite for values of `{self._entry.name}` next to the "
                "one given. Check it further inside its domain."
            )
        return self._weigh(sorted(ladder, key=lambda d: d.step), eps, size, rtol, atol)

    def _weigh(
        self, ladder: list[_Difference], eps: float, size: float, rtol: float, atol: float | None
    ) -> tuple[float | None, float, float, str]:
        """No step agreed outright. Decide whether the gradient or the finite differences are to blame."""
        bends = [d.bend for d in ladder[:3] if d.step < size * eps**0.5]
        noise = max([eps * float(np.linalg.norm(self._cotangent * self._results)), *bends])
        # A step is in doubt by its rounding noise, by how far it is from the next smaller one, and by
        # the kinks it crosses. Each of those adds bend / (2 step), but bends can cancel, so look at two.
        doubts = []
        for d, smaller, larger in zip(ladder, [ladder[1], *ladder], [*ladder[1:], ladder[-1]]):
            kinks = max(d.bend / d.step, larger.bend / larger.step / 2)
            doubts.append((2 * noise / d.step + 2 * abs(d.error - smaller.error) + kinks, d))
        refuting = [(doubt, d) for doubt, d in doubts if abs(d.error) > doubt + rtol * d.scale]
        doubt, d = min(refuting or doubts, key=lambda pair: pair[0])
        tolerance = rtol * d.scale + (doubt if atol is None else atol)
        if abs(d.error) > tolerance:
            verdict = "MISMATCH"
        elif atol is not None or doubt <= 0.1 * d.scale or not any(other.scale for other in ladder):
            verdict = "ok"
        else:
            verdict = "zero within noise" if abs(d.claimed) <= 0.1 * doubt else "inconclusive"
        return d.claimed if self._connected else None, d.found, tolerance, verdict

    def _difference(self, step: float) -> _Difference | None:
        dtype = self._entry.value.dtype
        with np.errstate(all="ignore"):
            ends = [np.asarray(self._point + h * self._direction).astype(dtype) for h in (step, -step)]
            # The direction that is left after rounding to the input's dtype.
            direction = np.nan_to_num((widened(ends[0]) - widened(ends[1])) / (2 * step), posinf=0, neginf=0)
            terms = (self._gradient.conj() * direction).real
        above, below = map(self._evaluate, ends)
        if above is None or below is None:
            return None
        found, claimed = float(np.vdot(self._cotangent, above - below).real) / (2 * step), float(terms.sum())
        scale = max(abs(found), abs(claimed), float(np.linalg.norm(np.ravel(terms))))
        bend = float(np.linalg.norm(self._cotangent * (above - 2 * self._results + below)))
        return _Difference(step, found, claimed, scale, bend)

    def _evaluate(self, value: np.ndarray) -> np.ndarray | None:
        """The results with this input set to `value`, or `None` if that is outside the domain."""
        entry, values = self._entry, [entry.source for entry in self._inputs]
        try:
            if entry.is_variable:
                entry.source.assign(value)
            else:
                values[self._index] = tf.constant(value)
            results = joined(self._function(values))
        except tf.errors.InvalidArgumentError:
            return None
        finally:
            if entry.is_variable:
                entry.source.assign(entry.value)
        return results if results.shape == self._results.shape and np.isfinite(results).all() else None
