"""The pure step: a body, or a derivative of one, as a function from tensors to tensors."""

import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterable

import tensorflow as tf

from loopgrad._ir import keeping, ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Gradient, Node, Program
from loopgrad._ir.pruning import pruned
from loopgrad._ir.slots import kept_slot, key_slot, log_slot, stream_slot


@dataclasses.dataclass(frozen=True)
class Step:
    """A program with a slot for each input and output. Equal bodies give equal steps, and hold no tensor."""

    program: Program
    outputs: tuple[str, ...]
    # The inputs that the program takes as resources.
    handles: frozenset[str]
    # How many derivatives lie between the body and this step, and whether the body has a custom gradient.
    order: int
    from_custom_gradient: bool

    @functools.cached_property
    def specs(self) -> dict[str, tf.TensorSpec]:
        return dict(zip(self.program.labels, self.program.specs))

    @functools.cached_property
    def output_specs(self) -> dict[str, tf.TensorSpec]:
        return {
            s: self.program.value_specs[name] for s, name in zip(self.outputs, self.program.outputs) if name
        }

    @functools.cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(self.program.labels[position] for position in sorted(self.program.writes))

    @functools.cached_property
    def logs(self) -> dict[int, Node]:
        """The stored ops by their sites. Those whose results this step reads back have the type RECALL."""
        stored = (node for node in self.program.walk() if node.kind is Kind.STORED and not node.derived)
        return {node.site: node for node in stored}

    @functools.cached_property
    def kept(self) -> dict[str, tf.TensorSpec]:
        """What it gives besides its outputs, to be stacked for later runs."""
        return {kept_slot(n.site, n.specs[0]): n.specs[0] for n in self.program.walk() if n.kind is Kind.KEPT}

    @functools.cached_property
    def recalled(self) -> dict[str, tf.TensorSpec]:
        """What it takes from such stacks."""
        return {kept_slot(n.site, n.specs[0]): n.specs[0] for n in self.program.walk() if n.type == ops.KEPT}

    @property
    def result_specs(self) -> dict[str, tf.TensorSpec]:
        return self.output_specs | self.kept

    @functools.cached_property
    def inputs(self) -> frozenset[str]:
        """The slots that it reads."""
        slots = {label for i, label in enumerate(self.program.labels) if self.program.uses(i)}
        slots |= {log_slot(site) for site, node in self.logs.items() if node.type == ops.RECALL}
        return frozenset(slots).union(self.keys, self.streams, self.recalled)

    @functools.cached_property
    def valued_inputs(self) -> frozenset[str]:
        """The slots of which it needs more than the shape."""
        needed = set(self.program.outputs)
        for node in reversed(self.program.nodes):
            cannot_fail = ops.has(node, ops.ELEMENTWISE) and node.specs[0].dtype in ops.INEXACT
            if not (ops.has(node, ops.MEASURES) or (cannot_fail and needed.isdisjoint(node.outputs))):
                needed.update(node.inputs)
        return frozenset(
            slot for name, slot in zip(self.program.inputs, self.program.labels) if name in needed
        )

    @functools.cached_property
    def keys(self) -> dict[str, tuple[int, int] | None]:
        """The slots of its random keys, each with the seeds that its ops were given."""
        draws = (node for node in self.program.walk() if node.kind is Kind.DRAW and not node.is_counted)
        return {key_slot(node.seeds): node.seeds for node in draws}

    @functools.cached_property
    def streams(self) -> dict[str, Node]:
        """The slots of the keys of its counted draws, each with one of those draws."""
        return {stream_slot(node.seeds, node.site): node for node in self.program.walk() if node.is_counted}

    @functools.cached_property
    def gradient(self) -> Gradient:
        """What an op that runs this step should say of its own gradient."""
        if any(node.derived and node.gradient is Gradient.CUSTOM for node in self.program.walk()):
            return Gradient.CUSTOM
        return Gradient.COMPOSED if self.program.has_custom_gradient else Gradient.TRUSTED

    @functools.cached_property
    def has_own_checks(self) -> bool:
        """Whether a derivative may fail where the body did not, or would loop for ever where that fails."""
        return self.from_custom_gradient or any(
            ops.has(node, ops.LOOP) or (node.derived and node.kind is Kind.ONCE)
            for node in self.program.walk()
        )

    @functools.cached_property
    def has_assertions(self) -> bool:
        types = ("Assert", "CheckNumerics")
        return any(node.type in types and not node.is_own_check for node in self.program.walk())

    @functools.cached_property
    def prints(self) -> bool:
        return any(node.type == "PrintV2" for node in self.program.walk())

    def trimmed(self, kept: Collection[str]) -> "Step":
        """Without the unread inputs, other than `kept`. Their shapes then tell no steps apart."""
        program = self.program
        used = [program.uses(i) or slot in kept for i, slot in enumerate(program.labels)]
        inputs, labels, specs = (
            tuple(itertools.compress(each, used)) for each in (program.inputs, program.labels, program.specs)
        )
        return dataclasses.replace(
            self, program=dataclasses.replace(program, inputs=inputs, labels=labels, specs=specs)
        )

    def source_of(self, output: str) -> str | None:
        """The input that this output merely hands on, if there is one."""
        position = self.program.origins.get(self.program.outputs[self.outputs.index(output)])
        return None if position is None else self.program.labels[position]

    def without_effects(self, outputs: Iterable[str] | None = None) -> "Step":
        """The step for a second run: no effects, stored results read back, and only these outputs."""
        kept = set(self.outputs if outputs is None else outputs)
        positions = [i for i, slot in enumerate(self.outputs) if slot in kept]
        return dataclasses.replace(self, program=pruned(self.program, positions, drop_effects=True))

    def pruned(self) -> "Step":
        """Without the ops that nothing needs."""
        return dataclasses.replace(
            self, program=pruned(self.program, range(len(self.outputs)), drop_effects=False)
        )

    def without_keeping(self) -> "Step":
        """For a first run that no other will follow."""
        return dataclasses.replace(self, program=keeping.placed(self.program, keeping.Keeping.NONE))


def cotangent_slot(step: Step, slot: str) -> str:
    """Where the vector-Jacobian product of `step` takes the cotangent of output `slot`."""
    return f"d{step.order}:{slot}"


def gradient_slot(step: Step, slot: str) -> str:
    """Where that product returns the gradient of input `slot`."""
    return f"g{step.order}:{slot}"


def tangent_slot(step: Step, slot: str) -> str:
    """Where the Jacobian-vector product of `step` takes or returns the tangent of `slot`."""
    return f"t{step.order}:{slot}"


def count_slots(step: Step, slot: str) -> tuple[str, str]:
    """Name the outputs that count the rows gathered from input `slot`, as a whole and as a patch."""
    return f"n{step.order}:{slot}", f"n{step.order}:{slot}[0]"
