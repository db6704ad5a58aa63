"""`reduce_loop` and `map_loop`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from loopgrad._api import reductions
from loopgrad._api.options import shared_options
from loopgrad._base.arguments import call_body, checked_count, require_flags
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError, UnsupportedError
from loopgrad._base.tensors import Count, Values, after, as_tensor, check, leaves_with_names, run_along
from loopgrad._base.tf_private import tf_settings, tf_xla
from loopgrad._engines.loop import Choices, Options
from loopgrad._engines.sweep.engine import Sweep
from loopgrad._engines.sweep.fusion import FusingSweepOp
from loopgrad._engines.sweep.op import SweepOp
from loopgrad._ir.step import SIZE, Step
from loopgrad._planner import calling, sweeps
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.over import Over, parse_over
from loopgrad._tracing.trace import TracedStep


@tf_settings.own_code
def reduce_loop(
    body: Callable[[Any], Any],
    over: Any,
    *,
    reduction: Any = "sum",
    chunk_size: int | str | None = None,
    per_chunk: bool = False,
    memory_limit: int | str | None = None,
    jit_compile: bool | str = "auto",
    strategy: tf.distribute.Strategy | None = None,
    name: str | None = None,
) -> Any:
    """Reduce `body`'s results over many slices, in memory that does not grow with their number.

    Examples:
      >>> x = tf.constant([1.0, 2.0, 3.0])
      >>> with tf.GradientTape() as tape:
      ...     tape.watch(x)
      ...     total = loopgrad.reduce_loop(lambda chunk: chunk**2, x, chunk_size=2)
      >>> float(total), tape.gradient(total, x).numpy().tolist()
      (14.0, [2.0, 4.0, 6.0])

    Args:
      body: Takes an index or a slice, and returns any nest of tensors. What it closes over gets gradients.
      over: A count, or a nest of tensors that are sliced together along axis 0.
      reduction: "sum", "mean", "max", "min" or "logsumexp", or a nest of these like the body's result.
      chunk_size: None gives the body one slice. An integer or "auto" gives it up to that many, and it
        returns one result for each along axis 0.
      per_chunk: Whether the body returns its chunk's result already reduced.
      memory_limit: A bound on working memory, in bytes or as text such as "256MB".
      jit_compile: Whether to compile with XLA. "auto" does so where that keeps the meaning and pays.
      strategy: A distribution strategy whose replicas share the slices between them.
      name: The loop's name in graphs and in `explain`.

    Returns:
      The body's result, each leaf reduced as `tf.reduce_*(stacked_results, axis=0)` would.
    """
    options = shared_options("reduce_loop", body, name, jit_compile, memory_limit)
    reductions.validate(reduction)
    require_flags(per_chunk=per_chunk)
    if per_chunk and chunk_size is None:
        raise LoopgradValueError('per_chunk=True needs chunks. Pass chunk_size, as an integer or "auto".')
    _validate_strategy(strategy)
    return _run(_Call(body, parse_over(over), reduction, per_chunk, options, strategy), chunk_size)


@tf_settings.own_code
def map_loop(
    body: Callable[[Any], Any],
    over: Any,
    *,
    chunk_size: int | str | None = None,
    memory_limit: int | str | None = None,
    jit_compile: bool | str = "auto",
    name: str | None = None,
) -> Any:
    """Stack `body`'s results, keeping none of its intermediate tensors for the gradient.

    Examples:
      >>> loopgrad.map_loop(lambda i: i * i, 4).numpy().tolist()
      [0, 1, 4, 9]

    The arguments are those of `reduce_loop`.
    """
    options = shared_options("map_loop", body, name, jit_compile, memory_limit)
    return _run(_Call(body, parse_over(over), reductions.STACK, False, options), chunk_size)


def _validate_strategy(strategy: Any) -> None:
    if strategy is None:
        return
    if not isinstance(strategy, tf.distribute.Strategy):
        raise LoopgradTypeError(f"strategy must be a tf.distribute.Strategy or None, but is {strategy!r}.")
    if tf.distribute.has_strategy() and not tf.distribute.in_cross_replica_context():
        raise LoopgradValueError(
            "strategy= shares one loop between the replicas, so it cannot be used inside strategy.run. "
            "Leave it out there, and each replica runs its own loop."
        )


def _run(call: "_Call", chunk_size: Any) -> Any:
    chunk_size = checked_count("chunk_size", chunk_size, (None, "auto"))
    op = sweeps.planned(call.traced, call.over.inputs, chunk_size, call.options)
    if op.strategy is not None and any(step.writes or step.logs for step in op.sweep.steps):
        raise UnsupportedError(
            "The body changes variables or runs a sampler, a table or Python code, whose order strategy= "
            "cannot keep across replicas. Use tf.random ops for randomness, or call the loop in strategy.run."
        )
    outputs = calling.run(op, call.over.inputs)
    leaves = [leaf and leaf.finish(outputs, call.over.length) for leaf in call.leaves]
    return tf.nest.pack_sequence_as(call.structure, leaves)


@dataclass
class _Call:
    body: Callable[[Any], Any]
    over: Over
    reduction: Any
    per_chunk: bool
    options: Options
    strategy: Any = None
    # The body's result, once it has been traced. A leaf that is None stays None.
    structure: Any = None
    leaves: list[reductions.Leaf | None] = field(default_factory=list)

    def traced(self, chunk: int | None) -> SweepOp:
        """Trace the body for each size of chunk that it will get."""
        length, captures = self.over.static_length, Captures()
        if chunk is not None and length:
            chunk = min(chunk, length)
        whole = self._trace([] if chunk is None else [chunk], captures)
        short = None
        if chunk is not None and chunk > 1 and (length is None or length % chunk):
            leaves, structure = self.leaves, self.structure
            short = self._trace([None if length is None else length % chunk], captures)
            self._require_alike(whole.step, short.step, leaves, structure)
        accumulators = tuple(leaf.accumulator for leaf in self.leaves if leaf)
        sliced, options = frozenset(self.over.tensors), self.options
        sweep = Sweep(whole.step, short.step if short else None, accumulators, sliced, length, chunk)
        traced = (whole, short) if short else (whole,)
        return FusingSweepOp(traced, options, Choices(options.target), sweep, self.strategy)

    def _trace(self, leading: list[int | None], captures: Captures) -> TracedStep:
        def step(values: Values) -> Values:
            size = None if not leading else leading[0] or values[SIZE]
            result = call_body(self.body, "body(x)", self.over.argument(values, size))
            self.structure, self.leaves, outputs = tf.nest.map_structure(lambda _: None, result), [], {}
            named = zip(leaves_with_names(result, "result"), reductions.for_leaves(self.reduction, result))
            for position, ((name, value), reduction) in enumerate(named):
                if value is None:
                    self.leaves.append(None)
                    continue
                tensor = as_tensor(f"The body's {name}", value)
                if size is not None and not self.per_chunk:
                    tensor = _with_chunk_axis(name, tensor, size)
                leaf = reductions.Leaf(f"y{position}", name, reduction, tensor.dtype)
                outputs[leaf.slot] = leaf.term(tensor, size, self.per_chunk)
                self.leaves.append(leaf)
            return outputs

        is_forced = self.options.jit_compile is True
        traced = trace_step(step, self.over.specs(leading), captures, self.body, is_forced)
        if self.strategy is not None:
            return traced.without_keeping("with strategy=")
        return traced if leading else traced.with_plain_draws()

    def _require_alike(self, whole: Step, short: Step, leaves: list[Any], structure: Any) -> None:
        if leaves != self.leaves or structure != self.structure:
            raise LoopgradTypeError(
                "The body returns another structure or dtype for the short last chunk than for a whole one. "
                "Make them the same."
            )
        for leaf in filter(None, leaves):
            first, second = (leaf.final_shape(step.output_specs[leaf.slot].shape) for step in (whole, short))
            if not first.is_compatible_with(second):
                raise LoopgradValueError(
                    f"The body's {leaf.name} has shape {first} for a whole chunk and {second} for the short "
                    "last one, apart from the chunk axis. Only that axis may depend on the chunk's size."
                )


def _with_chunk_axis(name: str, tensor: tf.Tensor, size: Count) -> tf.Tensor:
    """`tensor`, checked to have one result for each slice of the chunk."""
    known = size if isinstance(size, int) else None
    advice = "Return one result per slice along axis 0, or reduce the chunk yourself and pass per_chunk=True."
    rank, leading = tensor.shape.rank, tensor.shape[:1]
    # With an unknown size, a fixed length cannot be the chunk's.
    if rank == 0 or (rank and leading[0] is not None and leading[0] != known):
        slices = f"{known} slices" if known else "unknown size"
        raise LoopgradValueError(
            f"The body's {name} has shape {tensor.shape} for a chunk of {slices}. {advice}"
        )
    if rank and leading[0] is not None:
        return tensor
    fits = check(tf.equal(tf.shape(tensor)[0], size), f"The body's {name} lacks the chunk axis. {advice}")
    tensor = after([fits], tensor)
    if not (rank and known):
        return tensor
    # From a stated shape, the graph optimizer would infer that the check holds. XLA drops the check itself.
    if tf_xla.in_xla_context():
        return tf.ensure_shape(tensor, [known, *tensor.shape[1:]])
    return run_along(tensor, 0, 0, known)
