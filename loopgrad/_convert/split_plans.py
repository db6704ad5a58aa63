"""Plans the splits of a graph, once its shapes, draws and softmaxes no longer need large tensors whole."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base import philox, source
from loopgrad._base.tensors import Values, among
from loopgrad._base.tf_private import tf_graphs, tf_xla
from loopgrad._convert import exact_shapes, softmaxes, split_reports
from loopgrad._convert.split_reports import Done
from loopgrad._convert.traced_ops import TracedOps, is_pure
from loopgrad._emitting import streams
from loopgrad._engines.loop import Options
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node, Program
from loopgrad._planner import splits
from loopgrad._planner.splits import Planner, Splitting
from loopgrad._tracing import reader
from loopgrad._transforms import windows


class Scope(NamedTuple):
    """What the graph is that is to be split."""

    # Whether its results are likely to be differentiated, and whether that is so certain that the gradient of
    # a scalar one is taken along with its value.
    is_differentiated: bool
    may_fuse: bool = False
    # Whether it is the step of a loop. A choice at run time would keep that loop from being compiled.
    is_step: bool = False
    # Judges the graph once it has been traced.
    is_wanted: Callable[[tf.Graph], bool] = lambda _: True
    # Whether it is a function that the converted one calls.
    is_nested: bool = False


class Plan(NamedTuple):
    traced: TracedOps
    # The program as it was planned for, and with its loops.
    program: Program
    looped: Program
    splittings: list[Splitting]
    left: list[Done]
    # The largest tensor that stays whole, or the most that a loop holds.
    most_bytes: int
    # The random ops that have been replaced.
    draws: tuple[tf.Operation, ...] = ()

    @property
    def large(self) -> set[str]:
        """The values that will not exist whole."""
        return {name for each in self.splittings for name in each.large}


def planned(start: int, outputs: list[tf.Tensor], options: Options, scope: Scope) -> Plan:
    """Plan for the ops from position `start` on. The graph stays rewired only as far as that plan needs."""
    traced = TracedOps(start, outputs)
    rewired = _Rewiring(traced, _stand_ins(traced))
    plan = _planned(rewired.read(start), options, scope)
    # A softmax needs its classes whole, which may leave no axis to cut.
    is_stuck = plan.left or any(each.is_coarse for each in plan.splittings)
    settled = {name for each in plan.splittings if not each.is_coarse for name in each.large}
    if is_stuck and (steps := softmaxes.in_steps(plan.traced, _large(plan.traced) - settled)):
        first = _Rewiring(plan.traced, steps)
        second = _Rewiring(stepwise := first.read(start), _stand_ins(stepwise))
        other = _planned(second.read(start), options, scope)
        if other.splittings and 2 * other.most_bytes < plan.most_bytes:
            plan = other
        else:
            second.undo()
            first.undo()
    if not plan.splittings:
        rewired.undo()
        return plan._replace(traced=traced)
    replaced = (traced.tensors[name].op for name in rewired.replaced)
    return plan._replace(draws=tuple(op for op in replaced if not is_pure(op)))


def _planned(traced: TracedOps, options: Options, scope: Scope) -> Plan:
    sample, in_xla = traced.sample, tf_xla.in_xla_context()

    def with_window(node: Node) -> list[Node]:
        is_exact = node.name not in sample.inexact
        return (is_exact and windows.window(node, sample.program, may_draw=not in_xla)) or [node]

    program = sample.program.rewritten(with_window)
    whole = sample.inexact | (_of_counted_length(traced.program) if in_xla else set())
    planner = Planner(options, sample.symbols, whole, scope.is_differentiated, scope.is_step, in_xla)
    looped, splittings = planner.plan(program)
    left = program.specs_of(among(planner.left, program.value_specs))
    most = max([0, *map(sizes.size, left), *(each.held_bytes for each in splittings)])
    return Plan(traced, program, looped, splittings, split_reports.of_left(traced, planner), most)


def _of_counted_length(program: Program) -> set[str]:
    """Name the ops whose lengths may depend on the data. XLA cannot compile a loop over those."""
    later = program.after(
        name for node in program.nodes if node.type in ops.COUNTING for name in node.outputs
    )
    unknown = {name for name in later if not program.value_specs[name].shape.is_fully_defined()}
    return {node.name for node in program.nodes if not unknown.isdisjoint((*node.inputs, *node.outputs))}


class _Rewiring:
    """Gives some ops other inputs, for as long as it is not undone."""

    def __init__(self, traced: TracedOps, replaced: Values) -> None:
        self.traced, self.replaced = traced, replaced
        self.outputs = [replaced.get(tensor.name, tensor) for tensor in traced.outputs]
        operations = (op for tensor in among(traced.tensors, replaced).values() for op in tensor.consumers())
        inputs = ((op, i, tensor) for op in dict.fromkeys(operations) for i, tensor in enumerate(op.inputs))
        self._edges = [edge for edge in inputs if edge[2].name in replaced]
        for op, position, tensor in self._edges:
            tf_graphs.replace_input(op, position, replaced[tensor.name])

    def read(self, start: int) -> TracedOps:
        return TracedOps(start, self.outputs) if self.replaced else self.traced

    def undo(self) -> None:
        for edge in self._edges:
            tf_graphs.replace_input(*edge)


def _large(traced: TracedOps) -> set[str]:
    sampled = traced.sample.program
    return {
        name
        for name in sampled.producers
        if splits.is_large(sampled.value_specs[name], traced.sample.symbols)
    }


def _replaceable_draws(traced: TracedOps, large: set[str]) -> list[Node]:
    """List the large uniform draws that no gradient can refer to other than as the input of an op.

    A custom gradient may close over any earlier tensor, and that of a conditional remembers its inputs.
    """
    draws = [n for n in traced.program.nodes if n.type == "RandomUniform" and n.outputs[0] in large]
    operations = tf.compat.v1.get_default_graph().get_operations() if draws else []
    last = max((i for i, op in enumerate(operations) if _has_custom_gradient(op)), default=0)
    earlier = set(operations[:last])
    tensors = ((node, traced.tensors[node.outputs[0]]) for node in draws)
    return [node for node, t in tensors if t.op not in earlier and all(map(is_pure, t.consumers()))]


def _has_custom_gradient(op: tf.Operation) -> bool:
    graphs = tf_graphs.subgraphs(op) if reader.is_transparent(op) else ()
    nested = (inner for graph in graphs for inner in graph.get_operations())
    return reader.gradient_of(op).is_custom or any(map(_has_custom_gradient, nested))


def _stand_ins(traced: TracedOps) -> Values:
    """Make the tensors that replace the shapes of what may be split, and its draws."""
    large = _large(traced)
    replaced = exact_shapes.measured(traced, traced.program.after(large))
    for node in (
        () if tf_xla.in_xla_context() else _replaceable_draws(traced, large)
    ):  # XLA has its own generator.
        old = traced.tensors[node.outputs[0]]
        shape = replaced.get(node.inputs[0], old.op.inputs[0])
        with tf.device(node.device) if node.device else contextlib.nullcontext():
            entries = old.shape.num_elements() or tf.reduce_prod(tf.cast(shape, tf.int64))
            key, counter = streams.reserved((node.attrs["seed"].i, node.attrs["seed2"].i), entries)
            options = {"key": key, "counter": counter, "alg": philox.ALGORITHM, "dtype": old.dtype}
            replaced[old.name] = new = tf.raw_ops.StatelessRandomUniformV2(shape=shape, **options)
        new.set_shape(old.shape)
        source.COPY_OF.put(new.op, source.COPY_OF.of(old.op) or old.op)
    return replaced
