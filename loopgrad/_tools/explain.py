"""`explain`: what each loop in a function will cost, without running it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._api.functions import require_function
from loopgrad._base import source, tf_private
from loopgrad._engines import call_sites
from loopgrad._ir import sizes
from loopgrad._lowering.mode import Mode
from loopgrad._planning.units import format_bytes
from loopgrad._tools import tensorflow_loops
from loopgrad._tools.tables import Report, Table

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
    for op, site in call_sites.walk(graph):
        if site is not None:
            yield (loop := _describe(site, source.line_of(op), compiled))
            yield from _loops(site.loop.traced[0].trace.graph, loop.compiled)
        elif (stored := tensorflow_loops.stored(op)) or not tf_private.is_gradient_loop(op):
            yield _describe_plain(op, stored, compiled)


def _describe(site: call_sites.CallSite, line: str, enclosed: bool) -> Loop:
    summary, kernels = site.loop.summary(site.history), [launch.kernel for launch in site.history]
    reasons = dict.fromkeys(kernel.reason for kernel in kernels)
    return Loop(
        name=kernels[0].plan.name,
        source=line,
        steps=summary.steps,
        predicted_bytes=site.working_bytes
        if summary.has_bounded_memory and site.unknown_shape is None
        else None,
        body_runs=summary.backward_runs,
        compiled=enclosed or all(Mode.XLA in kernel.mode for kernel in kernels),
        notes=(f"Plan: {summary.plan}.", f"XLA: {'; '.join(reasons)}.", *site.notes),
    )


def _describe_plain(op: tf.Operation, stored: list[tf.Tensor], enclosed: bool) -> Loop:
    (name, instead), steps = tensorflow_loops.kind(op), tensorflow_loops.steps(op)
    known = all(tensor.shape.is_fully_defined() for tensor in stored)
    each = sum(map(sizes.size, stored))
    total = each * steps if known and steps is not None else None
    notes = [
        f"Its gradient stores {'' if known else 'at least '}{format_bytes(each)} a step, "
        f"{format_bytes(total)} in all.",
        *(
            f"{format_bytes(sizes.size(tensor))} a step: {tensor.dtype.name} {tensor.shape} from "
            + (
                "a loop variable"
                if tensor.op.type == "Placeholder"
                else f"{tensor.op.type} at {source.line_of(tensor.op)}"
            )
            for tensor in stored[:_LARGEST_SHOWN]
        ),
        f"Use {instead}.",
    ]
    return Loop(
        name, source.line_of(op), steps, total, 0, enclosed or tf_private.is_compiled(op), tuple(notes)
    )
