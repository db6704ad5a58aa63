"""A loop of dependent steps, and what can be read off it."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import Values, among
from loopgrad._engines.accumulators.basic import Accumulator, RunningSum, Stack
from loopgrad._engines.stores import Pool
from loopgrad._ir import ops, sizes
from loopgrad._ir.step import CONDITION, Step, cursor_slot
from loopgrad._schedules.schedule import Schedule
from loopgrad._transforms import saving


class Inverse(NamedTuple):
    """A step from the carries after a step to those before it, and what users call each of those."""

    step: Step
    names: FrozenDict[str, str]


class SegmentPlan(NamedTuple):
    """How a segment is run again and then differentiated."""

    # The plain step, which also returns the `products`, and the gradient's step, which takes them.
    recording: Step
    pulled: Step
    products: tuple[str, ...]
    # What is held of each step.
    specs: dict[str, tf.TensorSpec]
    # Whether a state is saved as soon as it is made, which takes room for one more. XLA would otherwise copy
    # it, to save it while the next step overwrites it.
    saves_ahead: bool


@dataclass(frozen=True)
class Recurrence:
    """A step whose outputs named in `carries` are the next step's inputs of the same names."""

    step: Step
    carries: tuple[str, ...]
    # The outputs that are stacked over the steps, and those that are added up.
    stacked: tuple[str, ...]
    sums: tuple[RunningSum, ...]
    sliced: frozenset[str]
    # None where the input LENGTH has it. If the step has the output CONDITION, it is only a bound.
    length: int | None
    reverse: bool
    # Carries that are only written, and so stay out of checkpoints; and of those, the lists that grow.
    unstored: frozenset[str]
    growing: FrozenDict[str, tf.DType]
    # Whether a carry's shape may change from step to step.
    changes_shape: bool
    # For one block of a loop, the most steps. Its slices and stacks have that many rows, in the steps'
    # order.
    block: int | None = None
    # The lists that come and go, and are stored, as dense tensors, which is how XLA can take them.
    dense: FrozenDict[str, tf.TensorSpec] = field(default_factory=FrozenDict)
    inverse: Inverse | None = None
    # As in `Choices`.
    saved: frozenset[str] = frozenset()
    pool: Pool | None = None
    paired_bytes: int | None = None
    counted_run: int | None = None
    runs_ahead: bool = False

    def for_block(self, rows: int) -> "Recurrence":
        step = self.step.trimmed((*self.carries, *self.step.writes))
        return replace(self, step=step, length=None, block=rows, runs_ahead=False)

    def with_lists(self, values: Values) -> Values:
        """A kernel's inputs as the step takes them."""
        names = {**self.dense, **{self.step.cotangent_slot(slot): spec for slot, spec in self.dense.items()}}
        return values | {s: tensor_lists.unstack(values[s], names[s].shape[1:]) for s in among(names, values)}

    def without_lists(self, values: Values) -> Values:
        """Its outputs as it returns them."""
        specs = [(s, x) for s, x in self.dense.items() if s in values and values[s].dtype == tf.variant]
        return values | {s: tensor_lists.stack(values[s], x.dtype, x.shape[1:], x.shape[0]) for s, x in specs}

    @property
    def stacks(self) -> tuple[str, ...]:
        """All that the forward pass stacks. What `keep` was given is sliced again by each later pass."""
        return *self.stacked, *self.step.kept

    @property
    def slices(self) -> frozenset[str]:
        return self.sliced.union(self.step.kept, self.step.recalled)

    @property
    def accumulators(self) -> tuple[Accumulator, ...]:
        return *map(Stack, self.stacks), *self.sums

    @property
    def summed(self) -> tuple[str, ...]:
        return tuple(each.slot for each in self.sums)

    @property
    def per_step(self) -> frozenset[str]:
        """The inputs of the backward pass that are sliced."""
        return self.slices | {self.step.cotangent_slot(slot) for slot in self.stacked}

    @property
    def stops(self) -> bool:
        return CONDITION in self.step.output_specs

    @functools.cached_property
    def carry_specs(self) -> dict[str, tf.TensorSpec]:
        """Those of the carries and of their cotangents, as a kernel takes them."""
        specs = {slot: self.dense.get(slot, self.step.specs[slot]) for slot in self.carries}
        return specs | {self.step.cotangent_slot(slot): spec for slot, spec in specs.items()}

    @functools.cached_property
    def checkpoint_specs(self) -> FrozenDict[str, tf.TensorSpec]:
        """What a checkpoint holds. Of a list that grows, it holds only the length."""
        stored = [slot for slot in self.carries if slot not in self.unstored]
        counters = [*self.growing, *map(cursor_slot, self.step.logs)]
        specs = {slot: self.dense.get(slot, self.step.specs[slot]) for slot in (*stored, *self.step.writes)}
        return FrozenDict(specs | dict.fromkeys(counters, tf.TensorSpec([], tf.int32)))

    @functools.cached_property
    def plain(self) -> Step:
        """The step for recomputing carries."""
        return self.step.without_effects(self.checkpoint_specs)

    @functools.cached_property
    def memoryless(self) -> frozenset[str]:
        """The plain tensors among the carries whose next values depend on no carry."""
        program, specs = self.plain.program, self.step.specs
        carried = program.after(program.named(self.carries))
        carries = () if self.changes_shape else self.carries
        outputs = among(dict(zip(self.plain.outputs, program.outputs)), carries)
        fresh = (slot for slot, name in outputs.items() if name and name not in carried)
        return frozenset(slot for slot in fresh if specs[slot].dtype in ops.PLAIN)

    @property
    def carry_bytes(self) -> int:
        return sizes.total(self.checkpoint_specs.values())

    def unread(self, pulled: Step, xla: bool = False) -> set[str]:
        """The stored carries that the step's gradient does not look at, such as those that are only added.

        Under `xla` shapes cannot change, so the initial carry can stand in for one that is only measured.
        """
        stored = set(self.carries) - self.unstored
        if xla:
            return stored - pulled.valued_inputs
        return {slot for slot in stored - pulled.inputs if self.step.specs[slot].shape.is_fully_defined()}

    @property
    def saved_specs(self) -> dict[str, tf.TensorSpec]:
        """Describe the values that a segment may save besides its carries, by their names in `plain`."""
        program = self.plain.program
        return {n: program.value_specs[n] for n in program.producers if program.hashes[n] in self.saved}

    @property
    def paired_sizes(self) -> range | None:
        """If compiled steps are taken in pairs, give the sizes of the tensors that have a barrier between."""
        largest = max((sizes.size(self.step.specs[slot]) for slot in self.carries), default=0)
        return None if self.paired_bytes is None else range(self.paired_bytes, largest + 1)

    def segment_plan(self, pulled: Step, schedule: Schedule, xla: bool) -> SegmentPlan:
        plain, again = self.plain, set(pulled.program.hashes.values())
        names = [n for n in self.saved_specs if schedule.with_products and plain.program.hashes[n] in again]
        names = [saving.activated(name, plain.program, pulled.program) for name in names]
        recording, taking = saving.saved(plain, pulled, names)
        products = {slot: spec for slot, spec in recording.output_specs.items() if slot not in plain.outputs}
        # Steps are taken from the states of a segment that does not fit whole.
        is_whole = schedule.period == schedule.segment
        unread = self.unread(pulled, xla and self.block is not None) if is_whole else ()
        read = {slot: spec for slot, spec in self.checkpoint_specs.items() if slot not in unread}
        ahead = xla and not products and self.paired_bytes is not None
        return SegmentPlan(recording, taking, tuple(products), read | products, ahead)
