"""Shares a memory limit among the loops of a function, its slices, and its other ops.

A loop is planned as soon as it is traced, before the rest is known. So the function is first traced apart.
"""

import bisect
import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LimitError, LoopgradError, LoopgradWarning, UnsupportedError
from loopgrad._base.tf_private import tf_functions
from loopgrad._convert import rewriting_scope, split_reports, splitting
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.interception import converting
from loopgrad._convert.recomputing import budgets, gradients
from loopgrad._convert.recomputing.budgets import NEGLIGIBLE
from loopgrad._convert.split_plans import Scope
from loopgrad._planner import limits, splits

# The search for the least limit goes down by the first factor, and ends within the second.
_DESCENT, _PRECISION = 16, 1.1
_MOST_RISES = 8
# The gradient that is taken in the end may have a few scalars more than that of a trial.
_MARGIN = 1.01
# A package that builds on another library adds what keeps a trial from changing that one's Python state.
trial_scopes = list[Callable[[], contextlib.AbstractContextManager[Any]]]()


class _Needs(NamedTuple):
    """What the parts of a gradient hold, in one trace of the function."""

    # A gradient that is taken further in counts as a loop, since it may run beside the others.
    loops: list[int]
    # The other ops, at least and with no limit. The first is None if it is unknown or does not matter.
    least: int | None
    ample: int
    # Whether the limit could change what is split, and how.
    has_slices: bool
    # Whether the function takes a gradient, or one is about to be taken of it.
    is_differentiated: bool

    def limits_slices(self, limit: int) -> bool:
        """Tell whether the slices have to be smaller than they would be with no limit."""
        if self.least is None or not self.has_slices:
            return True
        return self.least + min(sum(self.loops), NEGLIGIBLE * limit) > limit

    def share(self, limit: int) -> int:
        """Give the limit for each loop. The other ops count as one more, but get the least that they need."""
        share = limits.equal_share(limit, self.loops + [self.ample] * (self.ample > NEGLIGIBLE * limit))
        if self.loops and self.has_slices and self.least and self.limits_slices(limit):
            share = limits.equal_share(limit // 3, self.loops)  # The slices take up to half.
        elif self.loops and self.least and self.least > NEGLIGIBLE * limit:
            share = min(share, limits.equal_share(limit - self.least, self.loops))
        return max(share, 1)

    def limit_for(self, share: int, failed: int) -> int:
        """Find the least limit above one that has `failed` which gives each loop this share."""
        most = max(3 * (len(self.loops) + 1) * share + (self.least or 0), failed + 1)
        return bisect.bisect_left(range(most), share, failed + 1, key=self.share)


def shared(
    run: Callable[[Conversion], Any], rehearse: Callable[[], Any], conversion: Conversion, scope: Scope | None
) -> tuple[Conversion, Callable[[], Any]]:
    """Give the conversion for all of a function, and a call of `run` with that for each of its loops.

    With no `scope`, only the loops are converted. If the limit cannot be met, raise with the least that can.
    """
    if (limit := conversion.memory_limit) is None or context.now().is_plain:
        return conversion, functools.partial(run, conversion)
    trials = _Trials(rehearse, conversion, scope, limit)
    needs, (whole, each) = trials.needs, trials.conversions(limit)
    if needs.has_slices and needs.is_differentiated and needs.least and whole.limits_slices:
        trials.descend(needs.least + sum(needs.loops))

    def with_share() -> Any:
        try:
            return run(each)
        except LimitError as error:
            least = needs.limit_for(error.needed, limit)
            if len(needs.loops) > 1 or needs.has_slices:
                least = trials.risen(least)
            if least == error.needed and each.memory_limit == limit:
                raise
            raise trials.refusal(least) from error

    return whole, with_share


class _Trials:
    """Traces a function apart, under one limit or another."""

    def __init__(
        self, call: Callable[[], Any], conversion: Conversion, scope: Scope | None, limit: int
    ) -> None:
        self.call, self.conversion, self.scope, self.limit = call, conversion, scope, limit
        # The warnings of the last trial that has failed. They tell why.
        self._warnings = set[str]()
        whole = replace(conversion, limits_slices=False, is_trial=True, warned=set())
        try:
            self.needs = self._traced(whole, replace(whole, memory_limit=sys.maxsize), is_first=True)
        except (LoopgradError, LoopgradWarning):
            raise
        except Exception as error:
            raise UnsupportedError(
                "To share memory_limit, the function is first traced in a tf.function of its own, and there "
                f"it fails with {type(error).__name__}. Make its variables beforehand, or drop the limit."
                f"\n\n{error}"
            ) from error

    def conversions(self, limit: int, **changes: Any) -> tuple[Conversion, Conversion]:
        whole = replace(self.conversion, memory_limit=limit, **changes)
        return (
            replace(whole, limits_slices=self.needs.limits_slices(limit)),
            replace(whole, memory_limit=self.needs.share(limit)),
        )

    def _traced(self, whole: Conversion, each: Conversion, is_first: bool = False) -> _Needs:
        found = list[_Needs]()

        def rehearsal() -> None:
            with converting(each), contextlib.ExitStack() as scopes:
                for scope in trial_scopes:
                    scopes.enter_context(scope())
                results = self.call()
            found.append(_needs(rewriting_scope.tensors_of(results), whole, self.scope, is_first))

        tf_functions.traced(rehearsal)
        if len(found) > 1 and not tf.distribute.has_strategy():
            # TensorFlow traces again when a function has made variables. Without this one the caller would
            # not, and Python that counts its calls, as tf_keras does for seeds, would give other numbers.
            tf.Variable(False, trainable=False, name="loopgrad_traces_again")
        return found[-1]

    def _shortfall(self, limit: int) -> int | None:
        """Try a limit. If it fails, give the next that may do."""
        noted = set[str]()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", LoopgradWarning)
                needs = self._traced(*self.conversions(limit, is_trial=True, warned=noted))
        except LimitError as error:
            return self.needs.limit_for(error.needed, limit)
        if (needs.least or 0) <= budgets.room(limit, sum(needs.loops)):
            return None
        self._warnings = noted
        return (needs.least or 0) + sum(needs.loops)

    def risen(self, limit: int) -> int:
        """Find the first limit from this one on that does."""
        for _ in range(_MOST_RISES):
            if (needed := self._shortfall(limit)) is None:
                break
            limit = needed
        return limit

    def descend(self, ample: int) -> None:
        """Raise unless smaller slices meet the limit. The search comes down from a limit that needs none.

        So one that is far too low is never tried, which would have everything split.
        """
        high, tried = ample, max(ample // _DESCENT, self.limit)
        while (low := self._shortfall(tried)) is None:
            if tried == self.limit:
                return
            high, tried = tried, max(tried // _DESCENT, self.limit)
        while high > _PRECISION * low + 2:
            needed = self._shortfall(tried := math.isqrt(low * high) + 1)
            low, high = (low, tried) if needed is None else (needed, high)
        for message in sorted(self._warnings):
            self.conversion.warn(message)
        raise self.refusal(self.risen(high) if high == ample and self.needs.loops else high)

    def refusal(self, needed: int) -> LimitError:
        return limits.exceeded(self.limit, "the gradient", needed, " with its loops" * bool(self.needs.loops))


def _needs(outputs: list[tf.Tensor], whole: Conversion, scope: Scope | None, is_first: bool) -> _Needs:
    """Measure the current graph. The first trace plans its gradient only if that decides anything."""
    graph, limit = tf.compat.v1.get_default_graph(), whole.memory_limit or 0
    inner = gradients.inner_bytes(graph)
    is_idle = inner and not (gradients.takes_gradient(graph) or (scope and scope.may_fuse))
    # The gradients of its ops hold as much again.
    ample = 0 if is_idle else 2 * budgets.made_bytes(graph)
    found = _Needs(budgets.loop_bytes(graph) + inner, None, ample, False, False)
    if scope is None:
        return found
    has_slices = splits.least_bytes(limit) < splits.SPLIT_BYTES and splitting.may_split(0, limit)
    own, outputs = len(graph.get_operations()), whole.split(0, outputs, scope)
    has_slices |= any(each.counts for each in split_reports.DONE.of(graph) or ())
    is_differentiated = scope.is_differentiated or gradients.takes_gradient(graph)
    found = found._replace(has_slices=has_slices, is_differentiated=is_differentiated)
    if not is_first or has_slices or (found.loops and found.ample > NEGLIGIBLE * limit):
        measure = functools.partial(gradients.needs, outputs, own, whole.budget(scope), scope.may_fuse)
        if rest := rewriting_scope.attempt(measure, None, "Nothing is measured", lambda _: None):
            return found._replace(least=int(rest[0] * _MARGIN), ample=rest[1])
    return found
