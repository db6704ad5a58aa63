"""What a call of a loop leaves in its graph, for `explain` and for the budgets of enclosing loops."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._loops import memory, shortcut
from loopgrad._loops.sweep import Sweep
from loopgrad._ops.bind import watched
from loopgrad._tensors import Values, is_inexact, spec_of
from loopgrad._tracing import reader, stateful


@dataclasses.dataclass(frozen=True)
class Record:
    # A Sweep or a Recurrence.
    loop: Any
    specs: Mapping[str, tf.TensorSpec]
    wanted: frozenset[str]
    order: int
    source: str = ""
    # For each carry whose shape may change, its first shape and its invariant.
    derived_shapes: Mapping[str, tuple[tf.TensorShape, tf.TensorShape]] = dataclasses.field(
        default_factory=dict
    )

    @classmethod
    def of(cls, loop: Any, inputs: Values) -> "Record":
        """Until a tape says otherwise, every input is taken to need a gradient."""
        wanted = watched(inputs) or frozenset(
            slot for slot, tensor in inputs.items() if is_inexact(tensor.dtype)
        )
        return cls(
            loop, {slot: spec_of(tensor) for slot, tensor in inputs.items()}, wanted, memory.order_of(inputs)
        )

    @functools.cached_property
    def ledger(self) -> list[memory.Entry]:
        """The kernels of the gradients that were taken, or else of those that would be."""
        taken = self.loop.options.ledger
        if any(entry.is_backward for entry in taken):
            return taken
        run = shortcut.run if isinstance(self.loop, Sweep) else type(self.loop).__call__
        return memory.rehearse(run, self.loop, self.specs, self.wanted, self.order)

    @property
    def unknown_shape(self) -> tf.TensorShape | None:
        """A shape that the memory depends on and that is not known, if there is one."""
        step = self.loop.steps[0]
        shapes = (spec.shape for slot, spec in step.specs.items() if slot in step.inputs)
        return next((shape for shape in shapes if not shape.is_fully_defined()), None)

    @functools.cached_property
    def working_bytes(self) -> int:
        nested = [record.working_bytes for _, record in walk(self.loop.steps[0].trace.graph) if record]
        return memory.working_bytes(self.ledger, max(nested, default=0))


def leave(loop: Any, inputs: Values, derived_shapes: Any = ()) -> None:
    if tf.executing_eagerly():
        return
    marker = tf.no_op()
    source = stateful.source_line(marker)
    record = dataclasses.replace(Record.of(loop, inputs), source=source, derived_shapes=dict(derived_shapes))
    marker.loopgrad_record = record


def walk(graph: tf.Graph) -> Iterator[tuple[tf.Operation, Record | None]]:
    """The loops that `graph` runs: loopgrad's with their records, and TensorFlow's own without.

    It does not look into the bodies of loopgrad's loops.
    """
    for op in graph.get_operations():
        if hasattr(op, "loopgrad_record"):
            yield op, op.loopgrad_record
        elif hasattr(op, "loopgrad_graph"):
            yield from walk(op.loopgrad_graph)
        elif reader.is_transparent(op):
            if op.type in stateful.LOOPS:
                yield op, None
            for inner in _tensorflow.subgraphs(op):
                yield from walk(inner)
