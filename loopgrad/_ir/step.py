"""The pure step: a body, or a derivative of one, as a function of tensors by slot.

A slot is a name. Slots only have to differ: nothing reads a meaning from one.
"""

import functools
import itertools
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import tensorflow as tf

from loopgrad._ir import keeping, ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Gradient, Node, Program
from loopgrad._ir.pruning import pruned

# The position of the step's first slice.
INDEX = "index"
# A loop's length, and its short chunk's size, where they are not known while tracing.
LENGTH, SIZE = "length", "size"
# The number of the replica that runs a share of the steps.
REPLICA = "replica"
# The index of a segment's first step, and that of a loop's last.
FIRST, LAST = "first", "last"
# The index of the step at which a pass of derivatives starts.
ORIGIN = "origin"
# Whether the shapes of this call are among the few that the loop is compiled for.
USE_XLA = "use XLA"
# Whether a `while_loop` takes another step.
CONDITION = "condition"


def key_slot(seeds: tuple[int, int] | None) -> str:
    """The call's random key for the ops that were given these seeds, or none."""
    return f"key{seeds or ''}"


def stream_slot(seeds: tuple[int, int] | None, site: int) -> str:
    """Name the key of the counted draws that were given these seeds, or of the one at this site."""
    return f"stream{seeds or site}"


def rows_slot(slot: str) -> str:
    """Name the vector whose gradient counts how often the steps gather each row of an input."""
    return f"{slot} rows"


def later_slot(slot: str) -> str:
    """Name a variable's value at the time of the gradient, which is what a custom gradient reads."""
    return f"{slot} later"


def log_slot(site: int) -> str:
    """The results that a stored op has had."""
    return f"log{site}"


def kept_slot(site: int, spec: tf.TensorSpec) -> str:
    """What `keep` was given there. A short chunk's may have another shape."""
    return f"kept{site} {spec.dtype.name}{spec.shape.as_list()}"


def cursor_slot(site: int) -> str:
    """How many of them lie before this step."""
    return f"cursor{site}"


@dataclass(frozen=True)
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
        return {s: self.program.value_specs[n] for s, n in zip(self.outputs, self.program.outputs) if n}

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
        return frozenset(s for name, s in zip(self.program.inputs, self.program.labels) if name in needed)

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
        may_fail = (ops.has(n, ops.LOOP) or (n.derived and n.kind is Kind.ONCE) for n in self.program.walk())
        return self.from_custom_gradient or any(may_fail)

    @functools.cached_property
    def has_assertions(self) -> bool:
        types = ("Assert", "CheckNumerics")
        return any(node.type in types and not node.is_own_check for node in self.program.walk())

    @functools.cached_property
    def prints(self) -> bool:
        return any(node.type == "PrintV2" for node in self.program.walk())

    @functools.cached_property
    def minds_order(self) -> bool:
        """Whether two runs must not overlap, since they may show their order, or run Python code."""
        return any(n.kind in (Kind.STORED, Kind.ONCE) or "PyFunc" in n.type for n in self.program.walk())

    def trimmed(self, kept: Collection[str]) -> "Step":
        """Without the unread inputs, other than `kept`. Their shapes then tell no steps apart."""
        program = self.program
        used = [program.uses(i) or slot in kept for i, slot in enumerate(program.labels)]
        columns = program.inputs, program.labels, program.specs
        inputs, labels, specs = (tuple(itertools.compress(each, used)) for each in columns)
        return replace(self, program=replace(program, inputs=inputs, labels=labels, specs=specs))

    def source_of(self, output: str) -> str | None:
        """The input that this output merely hands on, if there is one."""
        position = self.program.origins.get(self.program.outputs[self.outputs.index(output)])
        return None if position is None else self.program.labels[position]

    def without_effects(self, outputs: Iterable[str] | None = None) -> "Step":
        """The step for a second run: no effects, stored results read back, and only these outputs."""
        kept = set(self.outputs if outputs is None else outputs)
        positions = [i for i, slot in enumerate(self.outputs) if slot in kept]
        return replace(self, program=pruned(self.program, positions, drop_effects=True))

    def pruned(self) -> "Step":
        """Without the ops that nothing needs."""
        return replace(self, program=pruned(self.program, range(len(self.outputs)), drop_effects=False))

    def without_keeping(self) -> "Step":
        """For a first run that no other will follow."""
        return replace(self, program=keeping.placed(self.program, keeping.Keeping.NONE))

    def cotangent_slot(self, slot: str) -> str:
        """Name the input in which its vector-Jacobian product takes the cotangent of output `slot`."""
        return f"d{self.order}:{slot}"

    def gradient_slot(self, slot: str) -> str:
        """Name the output in which that product gives the gradient of input `slot`."""
        return f"g{self.order}:{slot}"

    def tangent_slot(self, slot: str) -> str:
        """Name the input or output of its Jacobian-vector product that has the tangent of `slot`."""
        return f"t{self.order}:{slot}"

    def count_slots(self, slot: str) -> tuple[str, str]:
        """Name the outputs that count the rows gathered from input `slot`, as a whole and as a patch."""
        return f"n{self.order}:{slot}", f"n{self.order}:{slot}[0]"
