"""`explain`: what each loop in a function will cost, without running it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._loops import records
from loopgrad._loops.over import MOST_STEPS
from loopgrad._loops.sweep import Sweep
from loopgrad._ops.calls import require_function
from loopgrad._profiling import plain
from loopgrad._tables import Report, Table, format_bytes
from loopgrad._tracing import costs, stateful

_LARGEST_SHOWN = 3


@dataclasses.dataclass(frozen=True)
class Loop:
    """One loop. A figure that cannot be known while tracing is None.

    Attributes:
      name: The `name` argument, or else the function that made the loop.
      source: The file and line of the call.
      steps: How often the forward pass runs the body.
      predicted_bytes: The working memory of the loop and its gradient, as `memory_limit` counts it.
      body_runs: How often the backward pass runs the body.
      compiled: Whether XLA runs it.
      notes: The plan, or what is stored and what to use instead.
    """

    name: str
    source: str
    steps: int | None
    predicted_bytes: int | None
    body_runs: int | None
    compiled: bool
    notes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation(Report):
    """The loops of a function, in the order of their calls."""

    loops: list[Loop]

    def _tables(self) -> Sequence[Table]:
        def count(value: int | None) -> str:
            return "unknown" if value is None else f"{value:,}"

        rows = [
            (
                i,
                loop.name,
                loop.source,
                count(loop.steps),
                format_bytes(loop.predicted_bytes),
                count(loop.body_runs),
            )
            + ("yes" if loop.compiled else "no",)
            for i, loop in enumerate(self.loops, 1)
        ]
        notes = [f"{i}: {note}" for i, loop in enumerate(self.loops, 1) for note in loop.notes]
        columns = ("", "loop", "source", "steps", "predicted memory", "backward body runs", "XLA")
        return [Table(columns, rows, "><<>>><", notes=notes or ["The function has no loops."])]


def explain(fn: Callable[..., Any], *args: Any) -> Explanation:
    """Trace `fn(*args)` and describe every loop in it, TensorFlow's own too. The graph does not run.

    >>> report = loopgrad.explain(lambda x: loopgrad.reduce_loop(tf.sin, x, chunk_size=10), tf.ones([100]))
    >>> report.loops[0].steps
    10

    `fn` need not take the gradient. If it does not, every floating-point input of a loop is taken to need
    one. An argument may be a `tf.TensorSpec`.
    """
    require_function("fn", fn)

    def call(*args: Any) -> None:
        fn(*args)

    return Explanation(list(_loops(tf.function(call).get_concrete_function(*args).graph)))


def _loops(graph: tf.Graph, compiled: bool = False) -> Iterator[Loop]:
    for op, record in records.walk(graph):
        if record is not None:
            yield (loop := _describe(record, compiled))
            yield from _loops(record.loop.steps[0].trace.graph, loop.compiled)
        elif (stored := plain.stored(op)) or not _tensorflow.is_gradient_loop(op):
            yield _describe_plain(op, stored, compiled)


def _describe(record: records.Record, enclosed: bool) -> Loop:
    loop, ledger = record.loop, record.ledger
    steps = loop.length
    if isinstance(loop, Sweep):
        steps = steps and -(-steps // (loop.chunk or 1))
        fused = any(entry.is_backward and loop.collectors[0] in entry.collectors for entry in ledger)
        runs = 0 if fused else steps
        plan = "one slice a step" if loop.chunk is None else f"chunks of {loop.chunk:,}"
        plan += (
            ", gradient accumulated in the forward pass" if fused else ", each recomputed for the gradient"
        )
    else:
        plan = str(loop.schedule) + (
            f", at most {steps:,} steps" if loop.stops and steps != MOST_STEPS else ""
        )
        steps = None if loop.stops else steps
        runs = steps and loop.schedule.body_runs(steps)
    known = record.unknown_shape is None and (isinstance(loop, Sweep) or loop.schedule.stored is not None)
    reasons = dict.fromkeys(entry.kernel.reason for entry in ledger)
    notes = [f"Plan: {plan}.", f"XLA: {'; '.join(reasons)}."]
    notes += [
        f"{name} changes shape from {initial}; its derived invariant is {invariant}."
        for name, (initial, invariant) in record.derived_shapes.items()
    ]
    compiled = enclosed or all(entry.kernel.mode.xla for entry in ledger)
    return Loop(
        loop.options.name,
        record.source,
        steps,
        record.working_bytes if known else None,
        runs,
        compiled,
        tuple(notes),
    )


def _describe_plain(op: tf.Operation, stored: list[tf.Tensor], enclosed: bool) -> Loop:
    (name, instead), steps = plain.kind(op), plain.steps(op)
    known = all(tensor.shape.is_fully_defined() for tensor in stored)
    each = sum(map(costs.size, stored))
    total = each * steps if known and steps is not None else None
    notes = [
        f"Its gradient stores {'' if known else 'at least '}{format_bytes(each)} a step, "
        f"{format_bytes(total)} in all.",
        *(
            f"{format_bytes(costs.size(tensor))} a step: {tensor.dtype.name} {tensor.shape} from "
            + (
                "a loop variable"
                if tensor.op.type == "Placeholder"
                else f"{tensor.op.type} at {stateful.source_line(tensor.op)}"
            )
            for tensor in stored[:_LARGEST_SHOWN]
        ),
        f"Use {instead}.",
    ]
    return Loop(
        name, stateful.source_line(op), steps, total, 0, enclosed or _tensorflow.is_compiled(op), tuple(notes)
    )
