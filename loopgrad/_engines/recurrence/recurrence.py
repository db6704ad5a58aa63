"""A loop of dependent steps, and what can be read off it."""

import dataclasses
import functools

import tensorflow as tf

from loopgrad._base.frozen import FrozenDict
from loopgrad._ir import sizes
from loopgrad._ir.slots import CONDITION, cursor_slot
from loopgrad._ir.step import Step
from loopgrad._planning import costs
from loopgrad._planning.target import Target


@dataclasses.dataclass(frozen=True)
class Recurrence:
    """A step whose outputs named in `carries` are the next step's inputs of the same names."""

    step: Step
    carries: tuple[str, ...]
    stacked: tuple[str, ...]
    sliced: frozenset[str]
    # None where the input LENGTH has it. If the step has the output CONDITION, it is only a bound.
    length: int | None
    reverse: bool
    # Carries that are only written, and so stay out of checkpoints; and of those, the lists that grow.
    unstored: frozenset[str]
    growing: FrozenDict[str, tf.DType]
    # Whether a carry's shape may change from step to step.
    changes_shape: bool

    @property
    def stops(self) -> bool:
        return CONDITION in self.step.output_specs

    @functools.cached_property
    def checkpoint_specs(self) -> FrozenDict[str, tf.TensorSpec]:
        """What a checkpoint holds. Of a list that grows, it holds only the length."""
        stored = [slot for slot in self.carries if slot not in self.unstored]
        counters = [*self.growing, *map(cursor_slot, self.step.logs)]
        specs = {slot: self.step.specs[slot] for slot in (*stored, *self.step.writes)}
        return FrozenDict(specs | dict.fromkeys(counters, tf.TensorSpec([], tf.int32)))

    @functools.cached_property
    def plain(self) -> Step:
        """The step for recomputing carries."""
        return self.step.without_effects(self.checkpoint_specs)

    @property
    def carry_bytes(self) -> int:
        return sum(map(sizes.size, self.checkpoint_specs.values()))

    def product_bytes(self, target: Target) -> int:
        return sum(sizes.size(node.specs[0]) for node in costs.kept_products(self.plain.program, target))

    def unread(self, pulled: Step) -> set[str]:
        """The stored carries that the step's gradient does not look at, such as those that are only added."""
        stored = set(self.carries) - self.unstored - pulled.inputs
        return {slot for slot in stored if self.step.specs[slot].shape.is_fully_defined()}

    def shifts(self, target: Target) -> bool:
        """Whether the step keeps each large carry for one more step under another name, as leapfrog does."""
        large = [
            slot for slot in self.carries if sizes.size(self.step.specs[slot]) >= target.paired_carry_bytes
        ]
        kept = {source for slot in large if (source := self.step.source_of(slot))}
        return bool(kept) and not self.stops and kept == {s for s in large if self.step.source_of(s) is None}
