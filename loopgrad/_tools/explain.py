"""`explain`: what each loop in a function will cost, without running it."""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.arguments import require_function
from loopgrad._base.tensors import are_known
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_xla
from loopgrad._base.units import format_bytes
from loopgrad._convert import cudnn, interception, plain_loops, rewriting_scope, split_reports
from loopgrad._convert.recomputing import gradients
from loopgrad._convert.recomputing.reports import Recomputation
from loopgrad._engines.loop import Summary
from loopgrad._ir import sizes
from loopgrad._planner import call_sites
from loopgrad._planner.call_sites import LEFT
from loopgrad._tools import tensorflow_loops, timelines
from loopgrad._tools.tables import Report, Table
from loopgrad._tracing.calls import TRACED_CALL
from loopgrad._xla.passes import Mode

_LARGEST_SHOWN = 3
_INSTEAD_OF_CUDNN = (
    "convert takes the loop under strict=True, or if cuDNN needs over a tenth of memory_limit."
)


@dataclass(frozen=True)
class Loop:
    """One loop. A figure that cannot be known while tracing is None.

    Attributes:
      name: The `name` argument, or else the function that made the loop.
      source: The file and line of the call.
      steps: How often the forward pass runs the body.
      predicted_bytes: The working memory of the loop and its gradient, as `memory_limit` counts it.
      body_runs: How often the backward pass runs the body.
      compiled: Whether XLA runs it.
      notes: The plan, or what is stored and what to use instead. They say what `convert` did with it.
      offloaded_bytes: The checkpoints on the host or in files. Each is written once and read once.
      kept_bytes: What `keep` stores. It is part of `predicted_bytes`.
    """

    name: str
    source: str
    steps: int | None
    predicted_bytes: int | None
    body_runs: int | None
    compiled: bool
    notes: tuple[str, ...]
    offloaded_bytes: int | None = 0
    kept_bytes: int | None = 0


@dataclass(frozen=True)
class Split:
    """Tensors that are far larger than what goes in and comes out. An unknown figure is None.

    Attributes:
      source: The file and line that make the largest of them.
      shape: The shape of that one.
      whole_bytes: What they hold if they are computed whole.
      predicted_bytes: What is held in their place: a slice, and the results of a loop.
      slices: How many slices each loop takes. There are no loops if they stay whole.
      compiled: Whether XLA runs the loops.
      reason: Why they stay whole, or None if they do not.
    """

    source: str
    shape: tf.TensorShape
    whole_bytes: int | None
    predicted_bytes: int | None
    slices: tuple[int | None, ...]
    compiled: bool
    reason: str | None


@dataclass(frozen=True, repr=False)
class Explanation(Report):
    """A function's loops in the order of their calls, its huge tensors, and what its gradient recomputes."""

    loops: list[Loop]
    notes: tuple[str, ...] = ()
    splits: Sequence[Split] = ()
    recomputations: Sequence[Recomputation] = ()
    _draw: Callable[[Any], Any] = field(default=lambda ax: ax, compare=False)

    def plot(self, ax: Any = None) -> Any:
        """Draw the predicted memory over the course of the gradient, as it is and converted.

        It traces the function again, draws on the matplotlib axes `ax` or on new ones, and returns the axes.
        """
        return self._draw(ax)

    def _tables(self) -> Sequence[Table]:
        tables = [self._split_table()] if self.splits else []
        tables += map(_stretch_table, self.recomputations)
        return [*tables, self._loop_table()] if self.loops or self.notes or not tables else tables

    def _split_table(self) -> Table:
        rows = []
        for i, each in enumerate(self.splits, 1):
            slices = " + ".join("unknown" if n is None else f"{n:,}" for n in each.slices) or "none"
            figures = format_bytes(each.whole_bytes), slices, format_bytes(each.predicted_bytes)
            rows.append((i, each.shape, each.source, *figures, "yes" if each.compiled else "no"))
        notes = [
            f"{i}: It stays whole. {each.reason}" for i, each in enumerate(self.splits, 1) if each.reason
        ]
        columns = ("", "largest tensor", "source", "whole", "slices", "predicted memory", "XLA")
        return Table(columns, rows, "><<>>><", notes=notes)

    def _loop_table(self) -> Table:
        def count(value: int | None) -> str:
            return "unknown" if value is None else f"{value:,}"

        rows = []
        for i, loop in enumerate(self.loops, 1):
            figures = count(loop.steps), format_bytes(loop.predicted_bytes), count(loop.body_runs)
            rows.append((i, loop.name, loop.source, *figures, "yes" if loop.compiled else "no"))
        notes = [f"{i}: {note}" for i, loop in enumerate(self.loops, 1) for note in loop.notes]
        columns = ("", "loop", "source", "steps", "predicted memory", "backward body runs", "XLA")
        notes = notes or ["The function has no loops."]
        return Table(columns, rows, "><<>>><", notes=[*notes, *self.notes])


def _stretch_table(plan: Recomputation) -> Table:
    rows = []
    for i, each in enumerate(plan.stretches, 1):
        figures = format_bytes(each.dropped_bytes), format_bytes(each.kept_bytes)
        rows.append((i, each.source, each.last_source, "cheap ops" if each.only_cheap else "all", *figures))
    held = f"{format_bytes(plan.predicted_bytes)} in place of {format_bytes(plan.plain_bytes)}"
    summary = f"The gradient holds {held}, and recomputes {plan.extra_passes:.0%} of the forward pass."
    summary += f" It offloads {format_bytes(plan.offloaded_bytes)}." * bool(plan.offloaded_bytes)
    columns = ("", "from", "to", "runs again", "dropped", "kept") if rows else ()
    return Table(columns, rows, "><<<>>", notes=[summary, *plan.notes])


def explain(fn: Callable[..., Any], *args: Any) -> Explanation:
    """Trace `fn(*args)` and describe its loops, and what `convert` splits and recomputes. Nothing runs.

    Examples:
      >>> report = loopgrad.explain(lambda x: loopgrad.reduce_loop(tf.sin, x, chunk_size=10), tf.ones([100]))
      >>> report.loops[0].steps
      10

    `fn` need not take the gradient. If it does not, every floating-point input of a loop is taken to need
    one. An argument may be a `tf.TensorSpec`.
    """
    require_function("fn", fn)

    tensors_of = tf_settings.without_autograph(rewriting_scope.tensors_of)

    def call(*args: Any) -> list[tf.Tensor]:
        return tensors_of(fn(*args))  # A converted model in it is rewritten as far as these need it.

    with context.changed(for_gradient=True), interception.hooked():
        graph = tf.function(call).get_concrete_function(*args).graph
    notes = *_recomputed(graph), *tensorflow_loops.unrolled(graph), *_swapped_for_cudnn(graph)
    loops = [*_loops(graph.get_operations()), *_on_cudnn(graph)]
    splits = [each for inner in call_sites.graphs_of(graph) for each in _splits(inner)]
    plans = list(filter(None, map(gradients.predicted, call_sites.graphs_of(graph))))
    return Explanation(loops, notes, splits, plans, functools.partial(timelines.draw, fn, args, _loop_bytes))


def _loop_bytes(op: tf.Operation) -> int:
    return sum(loop.predicted_bytes or 0 for loop in _loops([op], is_shallow=True))


def _splits(graph: tf.Graph) -> Iterator[Split]:
    for each in split_reports.DONE.of(graph) or ():
        held = each.whole_bytes if each.reason else each.held_bytes
        yield Split(
            each.line, each.spec.shape, each.whole_bytes, held, each.counts, each.is_compiled, each.reason
        )


def _loops(
    operations: Sequence[tf.Operation], compiled: bool = False, is_shallow: bool = False
) -> Iterator[Loop]:
    for found in call_sites.find(operations):
        if found.site is not None:
            yield (loop := _describe(found.site, source.line_of(found.op), compiled))
            body = found.site.loop.traced[0].trace.graph
            yield from () if is_shallow else _loops(body.get_operations(), loop.compiled)
        elif found.is_plain_loop:
            stored = [] if found.is_under_custom_gradient else tensorflow_loops.stored(found.op)
            if stored or not tf_graphs.is_gradient_loop(found.op):
                yield _describe_plain(found, stored, compiled)


def _on_cudnn(graph: tf.Graph) -> Iterator[Loop]:
    for op in (op for inner in call_sites.graphs_of(graph) for op in inner.get_operations()):
        if op.type == "CudnnRNNV3" and (kind := op.get_attr("rnn_mode").decode()) in ("lstm", "gru"):
            sequences, state = op.inputs[:2]
            needed = cudnn.stored_bytes(kind, sequences, state.shape[-1])
            steps = sequences.shape[0 if op.get_attr("time_major") else 1]
            notes = "cuDNN runs it, and stores all its steps. The memory is an estimate.", _INSTEAD_OF_CUDNN
            yield Loop(f"cuDNN {kind.upper()}", source.line_of(op), steps, needed, 0, False, notes)


def _swapped_for_cudnn(graph: tf.Graph) -> Iterator[str]:
    for line in (line for inner in call_sites.graphs_of(graph) for line in cudnn.REGISTERED.of(inner) or ()):
        yield f"On a GPU, cuDNN replaces the loop at {line}, and stores all its steps. {_INSTEAD_OF_CUDNN}"


def _recomputed(graph: tf.Graph) -> Iterator[str]:
    calls = (found.op for found in call_sites.find(graph.get_operations()))
    recomputed = (op for op in calls if (call := TRACED_CALL.of(op)) and call.kind == "recompute")
    lines = collections.Counter(map(source.line_of, recomputed))
    for line, count in lines.items():
        yield (
            f"recompute at {line} ({count} call{'s' * (count > 1)}) keeps only its inputs, and runs again "
            "for the gradient. A plain loop in it still stores all its steps then."
        )


def _describe(site: call_sites.CallSite, line: str, enclosed: bool) -> Loop:
    summary, kernels = site.loop.summary(site.history), [built.kernel for built in site.history]
    schedule = site.loop.choices.schedule
    reasons = dict.fromkeys(x.reason + ". The rest is compiled" * (x.mode == Mode.IN_PIECES) for x in kernels)
    is_bounded = not (schedule and schedule.stored is None) and site.kept_bytes is not None
    predicted = site.working_bytes if is_bounded and site.unknown_shape is None else None
    compiled = enclosed or all(Mode.XLA in kernel.mode for kernel in kernels)
    notes = f"Plan: {summary.plan}.", f"XLA: {'; '.join(reasons)}.", *_sizes(site, summary), *site.notes
    figures = summary.steps, predicted, summary.backward_runs
    loop = Loop(kernels[0].plan.name, line, *figures, compiled, (*notes, f"Choices: {site.loop.choices}."))
    return replace(loop, offloaded_bytes=summary.offloaded_bytes, kept_bytes=site.kept_bytes)


def _sizes(site: call_sites.CallSite, summary: Summary) -> Iterator[str]:
    offload = site.loop.choices.schedule and site.loop.choices.schedule.offload
    if site.unknown_shape is not None and (peak := sizes.peak(site.loop.traced[0].step.program)):
        yield f"A step holds about {peak}, where each n is a length that is unknown while tracing."
    if offload and summary.offloaded_bytes is None:
        yield f"Offloaded: a checkpoint a segment {offload}, each written once and read once."
    elif offload:
        size = format_bytes(summary.offloaded_bytes)
        yield f"Offloaded: {size} {offload}. Traffic: {size} written and {size} read."
    if site.kept_bytes != 0:
        yield f"Kept by loopgrad.keep: {format_bytes(site.kept_bytes)}."


def _advice(found: call_sites.Found, name: str) -> str:
    for holder in (tf_graphs.subgraphs(found.op)[1], *found.callers):
        if left := LEFT.of(holder):
            return f"Left by convert. {left.reason}"
    if found.is_under_custom_gradient:
        return "It is under a custom gradient, so there is nothing to gain."
    convert = "loopgrad.keras.convert" if name == "Keras RNN" else "loopgrad.convert"
    return f"Use {convert}, which needs no other change, or {tensorflow_loops.INSTEAD[name]}."


def _describe_plain(found: call_sites.Found, stored: list[tf.Tensor], enclosed: bool) -> Loop:
    op = found.op
    name = "gradient of a loop" if tf_graphs.is_gradient_loop(op) else plain_loops.maker(op)
    steps = plain_loops.steps(op.inputs, *tf_graphs.subgraphs(op))
    known = are_known(stored)
    each = sizes.total(stored)
    total = each * steps if known and steps is not None else None
    a_step = f"{'' if known else 'at least '}{format_bytes(each)} a step"
    notes = [f"Its gradient stores {a_step}, {format_bytes(total)} in all."]
    for t in stored[:_LARGEST_SHOWN]:
        maker = "a loop variable" if t.op.type == "Placeholder" else f"{t.op.type} at {source.line_of(t.op)}"
        notes.append(f"{format_bytes(sizes.size(t))} a step: {t.dtype.name} {t.shape} from {maker}")
    notes.append(_advice(found, name))
    return Loop(name, source.line_of(op), steps, total, 0, enclosed or tf_xla.is_compiled(op), tuple(notes))
