"""The options of a conversion, and what it does to a graph whose trace has ended."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import UnsupportedError, warn
from loopgrad._base.target import Target
from loopgrad._base.tf_private import tf_functions, tf_xla
from loopgrad._base.units import format_bytes
from loopgrad._convert import rewriting_scope, split_reports, splitting
from loopgrad._convert.recomputing import budgets, gradients
from loopgrad._convert.recomputing.budgets import Budget
from loopgrad._convert.split_plans import Scope
from loopgrad._engines.loop import Options
from loopgrad._planner.call_sites import Left
from loopgrad._schedules.schedule import Offload

# Under `strict=True`, a tensor of this size that stays whole raises.
_STRICT_BYTES = 2**25


@dataclass(frozen=True)
class Conversion:
    """How to convert. It is part of the key of each `tf.function` trace that is made under it."""

    checkpoints: int | str
    # For the whole gradient. While the function is traced, it is the share of each loop.
    memory_limit: int | None
    offload: Offload | None
    jit_compile: bool | str
    strict: bool
    # Whether huge tensors are split too, and stretches recomputed.
    splits: bool = False
    # Whether only what is traced under a tape is converted.
    needs_tape: bool = False
    # Whether the limit is the whole function's even while it is traced. A loop gets half of what is left.
    is_unshared: bool = False
    # Whether the limit is to make slices smaller, and more tensors worth splitting.
    limits_slices: bool = True
    # Whether the trace only serves to try a limit. Its warnings are then noted, and not given.
    is_trial: bool = False
    # The limit as the user gave it, before it was shared.
    given_limit: int | None = None
    # The warnings that have been given. A function may be traced many times.
    warned: set[str] = field(default_factory=set, compare=False)

    def report(self, left: Left) -> None:
        message = f"The loop at {left.line} cannot be converted, and stays as it is. {left.reason}"
        if left.is_loss:
            self.warn(message, message.replace(", and stays as it is", "", 1))

    def rewritten(self, call: Callable[[], Any], scope: Scope) -> Any:
        """Trace `call()` as all of the current graph, split its huge tensors, and plan its gradient."""
        graph = tf.compat.v1.get_default_graph()
        start = len(graph.get_operations())
        results = call()
        return self.rewrite(start, results, scope) if scope.is_wanted(graph) else results

    def rewrite(self, start: int, results: Any, scope: Scope) -> Any:
        """Do the same for a graph whose ops from position `start` on have been traced already."""
        if tf_functions.will_be_discarded():
            return results
        graph, results = tf.compat.v1.get_default_graph(), rewriting_scope.with_tensors(results)
        outputs, own = rewriting_scope.tensors_of(results), len(graph.get_operations())
        found = self.split(start, outputs, scope)
        made = (tensor for op in graph.get_operations() for tensor in op.outputs)
        if (gradients.takes_gradient(graph) or not scope.is_step) and (
            self.memory_limit or budgets.may_hold(made)
        ):
            recompute = functools.partial(gradients.recompute, found, own, self.budget(scope), scope.is_step)
            outcome = f"The gradient in {graph.name} keeps all its tensors"
            found = rewriting_scope.attempt(recompute, found, outcome, self.warn)
        return rewriting_scope.replaced(results, outputs, found)

    def budget(self, scope: Scope) -> Budget:
        place = Target.current(), tf_xla.in_xla_context(), scope.is_nested, self.strict
        return Budget(self.memory_limit, self.offload, *place, self.warn)

    def split(self, start: int, outputs: list[tf.Tensor], scope: Scope) -> list[tf.Tensor]:
        """Split the current graph from position `start` on. Give the `outputs` as they are then."""
        limit = self.memory_limit if self.limits_slices else None
        if context.now().is_plain or not splitting.may_split(start, limit):
            return outputs
        options = Options("slices", self.jit_compile, limit, Target.current())
        found, done = splitting.split(start, outputs, options, scope, self.warn)
        split_reports.note(done)
        for each in done if self.strict or self.memory_limit else ():
            if each.reason and (each.whole_bytes or 0) >= (self.memory_limit or _STRICT_BYTES):
                size = format_bytes(each.whole_bytes)
                self.warn(f"The tensor of {size} at {each.line} cannot be computed in slices. {each.reason}")
        return found

    def warn(self, message: str, if_strict: str = "") -> None:
        if self.is_trial:
            self.warned.add(message)
        elif self.strict:
            raise UnsupportedError(if_strict or message)
        elif message not in self.warned:
            self.warned.add(message)
            warn(message)
