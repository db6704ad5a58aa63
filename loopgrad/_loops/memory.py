"""The cost model: how much working memory a loop and its gradient take.

A loop's ledger lists the kernels that it has run. XLA says exactly what a compiled one needs, and the
others are estimated from their steps. Inputs, outputs and their gradients do not count.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._errors import LoopgradError
from loopgrad._loops.collectors import Collector, Extent
from loopgrad._ops.kernel import Kernel
from loopgrad._tensors import Values, is_differentiable
from loopgrad._tracing import costs
from loopgrad._tracing.program import Program

SAVED = "saved "


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A kernel that a loop has run."""

    kernel: Kernel
    programs: Sequence[Program]
    collectors: Sequence[Collector]
    steps: int | None
    is_backward: bool
    # The checkpoints that it holds if it runs as a graph.
    stored_bytes: int = 0
    # Whether the checkpoints that it returns are those that it was given.
    in_place: bool = False

    @functools.cached_property
    def results(self) -> dict[str, int]:
        return {slot: costs.size(tensor) for slot, tensor in self.kernel.function.structured_outputs.items()}

    @property
    def saved_bytes(self) -> int:
        """The checkpoints among its results."""
        return sum(
            size for slot, size in self.results.items() if slot.startswith(SAVED) and not self.in_place
        )

    def scratch_bytes(self, nested_bytes: int) -> int:
        outputs = self.kernel.function.structured_outputs
        extent = Extent(0, tf.TensorSpec([]) if self.steps is None else self.steps)
        results = [(c, outputs.get(c.slot, outputs.get(c.like))) for c in self.collectors]
        if self.kernel.compiled:
            with contextlib.suppress(ValueError, tf.errors.OpError):  # A shape may rest on an input's value.
                return self.kernel.scratch_bytes + sum(
                    c.rearranged_bytes(t) for c, t in results if c.slot in outputs
                )
        step = max(costs.peak_bytes(program) for program in self.programs)
        return step + nested_bytes + self.stored_bytes + sum(c.scratch_bytes(t, extent) for c, t in results)


def working_bytes(ledger: Sequence[Entry], nested_bytes: int = 0) -> int:
    # A forward kernel needs less than the backward one, so it is not compiled just to be measured.
    largest = [entry for entry in ledger if entry.is_backward] or ledger
    scratch = {id(entry.kernel): entry.scratch_bytes(nested_bytes) for entry in largest}.values()
    # A sweep's kernels of different orders need only its inputs, so a graph runs them side by side.
    together = max if any(entry.stored_bytes for entry in ledger) else sum
    return sum(entry.saved_bytes for entry in ledger) + together(scratch)


def rehearse(
    run_loop: Callable[[Any, Values], Values],
    loop: Any,
    specs: Mapping[str, tf.TensorSpec],
    wanted: Collection[str],
    order: int,
) -> list[Entry]:
    """The ledger of `loop` after `order` derivatives. They are traced, and nothing runs."""
    ledger: list[Entry] = []
    loop = dataclasses.replace(loop, options=dataclasses.replace(loop.options, ledger=ledger))

    def differentiated(run: Callable[[], Sequence[tf.Tensor]], inputs: Values) -> Sequence[tf.Tensor]:
        sources = [inputs[slot] for slot in sorted(wanted)]
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch([source for source in sources if source.dtype != tf.variant])
            targets = [target for target in run() if target is not None and is_differentiable(target.dtype)]
        try:
            return tape.gradient(targets, sources, [_unit(t) for t in targets]) if targets else []
        except LoopgradError:  # Nobody may ever ask for this derivative.
            return []

    def function(inputs: Values) -> None:
        def run() -> Sequence[tf.Tensor]:
            return [
                tensor for slot, tensor in run_loop(loop, inputs).items() if slot in loop.steps[0].outputs
            ]

        for _ in range(order):
            run = functools.partial(differentiated, run, inputs)
        run()

    tf.function(function, autograph=False).get_concrete_function(dict(specs))
    return ledger


def _unit(target: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(target) if target.dtype == tf.variant else tf.ones_like(target)


def order_of(inputs: Values) -> int:
    """How many derivatives the active tapes may take, as far as that can be told."""
    return 2 if _tensorflow.may_differentiate_twice(list(inputs.values())) else 1
