"""Rewires a graph that is being traced, so that its huge tensors are computed in slices.

The ops that made them stay in the graph, where nothing needs them any more. They define each loop's gradient:
it copies them, differentiates the copy, and splits the result in turn.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.notes import Note
from loopgrad._base.tensors import Values, among, are_known, is_inexact, spec_of
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_tapes, tf_values, tf_xla
from loopgrad._convert import copying, exact_shapes, softmaxes
from loopgrad._convert.copying import Definition
from loopgrad._convert.slice_calls import SliceCall, Worth
from loopgrad._convert.traced_ops import TracedOps, is_pure
from loopgrad._emitting import philox, streams
from loopgrad._engines.loop import Options
from loopgrad._engines.sweep.fusion import exponent_range, is_moderate
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Gradient, Program
from loopgrad._planner import splits
from loopgrad._planner.splits import Planner, Splitting
from loopgrad._runtime.bind import Backward, bind
from loopgrad._runtime.plan import Results
from loopgrad._tracing import reader
from loopgrad._transforms import windows
from loopgrad._xla.passes import Mode


class Done(NamedTuple):
    """What has become of some large tensors, for `explain`."""

    # The largest of them, and where it is made.
    spec: tf.TensorSpec
    line: str
    # What they would hold, if that is known.
    whole_bytes: int | None
    # If they are split: what is held then, the slices of each loop, and whether XLA runs those.
    held_bytes: int | None = None
    counts: tuple[int | None, ...] = ()
    is_compiled: bool = False
    # If they stay whole, why.
    reason: str | None = None


# On a graph.
DONE = Note[list[Done]]()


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


class _Plan(NamedTuple):
    traced: TracedOps
    # The program as it was planned for, and with its loops.
    program: Program
    looped: Program
    splittings: list[Splitting]
    left: list[Done]
    # Whether no fine enough cut was found for some tensor, and the most that any tensors hold.
    is_stuck: bool
    most_bytes: int


class _Rewiring:
    """Gives some ops other inputs, for as long as it is not undone."""

    def __init__(self, traced: TracedOps, outputs: list[tf.Tensor], replaced: Values) -> None:
        self.traced, self.replaced = traced, replaced
        self.outputs = [replaced.get(tensor.name, tensor) for tensor in outputs]
        # The new ops may take the old tensors too.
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


def _may_hold(least: int, operations: Sequence[tf.Operation], given: Sequence[tf.Tensor] = ()) -> bool:
    """Tell quickly whether the large tensors that these ops make, or are given, may have so many bytes."""
    makers = (
        op for op in operations if op.inputs and op.type not in ops.VIEWS and op.type != "ReadVariableOp"
    )
    made = [tensor for op in makers for tensor in op.outputs if tensor.dtype in ops.PLAIN]
    made += [tensor for tensor in given if tensor.dtype in ops.PLAIN]
    if any(not t.shape.is_fully_defined() and t.shape.rank not in (0, 1) for t in made):
        return True
    return sum(size for size in map(sizes.size, made) if size >= splits.SLICED_BYTES) >= least


def is_worth_inlining(graph: tf.Graph) -> bool:
    """Tell whether a function may make or take a part of what its caller would split."""
    calls = (op for op in graph.get_operations() if ops.has(op, ops.CALL))
    nested = (inner for op in calls for inner in tf_graphs.subgraphs(op))
    return _may_hold(splits.SPLIT_BYTES // 16, graph.get_operations(), graph.inputs) or any(
        map(is_worth_inlining, nested)
    )


def split(start: int, results: Any, options: Callable[[], Options], scope: Scope) -> tuple[Any, list[Done]]:
    """Split the ops of the current graph from position `start` on. Give the nest `results` as it is then."""
    graph, outputs = tf.compat.v1.get_default_graph(), _tensors_of(results)
    if not _may_hold(splits.SPLIT_BYTES, graph.get_operations()[start:]) or not scope.is_wanted(graph):
        return results, []
    with tf_tapes.stop_recording(), tf_settings.without_op_callbacks(), tf_settings.promotion(False):
        found, done = _Splitter(start, options(), scope).run(outputs)
    DONE.put(graph, [*(DONE.of(graph) or []), *done])
    changed = {old.ref(): new for old, new in zip(outputs, found) if old is not new}
    return (_mapped(lambda tensor: changed.get(tensor.ref(), tensor), results) if changed else results), done


def _mapped(change: Any, results: Any) -> Any:
    def leaf(value: Any) -> Any:
        is_own = tf.is_symbolic_tensor(value) and value.graph is tf.compat.v1.get_default_graph()
        return change(value) if is_own else value

    def within(value: Any) -> Any:
        is_composite = isinstance(value, tf_values.CompositeTensor) and not isinstance(value, tf.Variable)
        return tf.nest.map_structure(leaf, value, expand_composites=True) if is_composite else leaf(value)

    return tf.nest.map_structure(within, results)


def _tensors_of(results: Any) -> list[tf.Tensor]:
    leaves = (x for x in tf.nest.flatten(results) if not isinstance(x, tf.Variable))
    parts = tf.nest.flatten(
        [x.flow if isinstance(x, tf.TensorArray) else x for x in leaves], expand_composites=True
    )
    return [t for t in parts if tf.is_symbolic_tensor(t) and t.graph is tf.compat.v1.get_default_graph()]


@dataclass
class _Splitter:
    start: int
    options: Options
    scope: Scope

    def run(self, outputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[Done]]:
        plan, outputs = self._plan(outputs)
        if fusion := self.scope.may_fuse and _Fusion.of(plan, self.options):
            joint, everything = self._plan([*outputs, *fusion.needed])
            if joint.splittings:
                everything, done = self._commit(joint, everything)
                value = fusion.bound(everything[len(outputs) :])
                return [
                    value if old.name == fusion.value else new for old, new in zip(outputs, everything)
                ], done
        return self._commit(plan, outputs)

    def _plan(self, outputs: list[tf.Tensor]) -> tuple[_Plan, list[tf.Tensor]]:
        """Plan for the graph, and leave it rewired as far as that plan needs it to be."""
        traced = TracedOps(self.start, outputs)
        rewired = _Rewiring(traced, outputs, _stand_ins(traced))
        plan, rewirings = self._planned(rewired.read(self.start)), [rewired]
        # A softmax needs its classes whole, which may leave no axis to cut.
        if plan.is_stuck and (steps := softmaxes.in_steps(plan.traced, _large(plan.traced))):
            first = _Rewiring(plan.traced, rewired.outputs, steps)
            second = _Rewiring(traced := first.read(self.start), first.outputs, _stand_ins(traced))
            other = self._planned(second.read(self.start))
            if other.splittings and 2 * other.most_bytes < plan.most_bytes:
                plan, rewirings = other, [rewired, first, second]
            else:
                second.undo()
                first.undo()
        if not plan.splittings:
            rewired.undo()
            return plan, outputs
        for draw in (rewired.traced.tensors[name].op for name in rewired.replaced):
            if not is_pure(draw):  # It may run although nothing needs it.
                tf_graphs.replace_input(draw, 0, tf.zeros_like(draw.inputs[0]))
        return plan, rewirings[-1].outputs

    def _planned(self, traced: TracedOps) -> _Plan:
        sample, in_xla = traced.sample, tf_xla.in_xla_context()
        exact = sample.program
        program = exact.rewritten(
            lambda n: (n.name not in sample.inexact and windows.window(n, exact, not in_xla)) or [n]
        )
        facts = (
            self.options.target,
            sample.symbols,
            sample.inexact,
            self.scope.is_differentiated,
            self.scope.is_step,
        )
        planner = Planner(*facts, self.options.memory_limit, in_xla, bool(self.options.jit_compile))
        looped, splittings = planner.plan(program)
        left = {
            name: sizes.size(program.value_specs[name]) for name in among(planner.left, program.value_specs)
        }
        most = max([0, *left.values(), *(each.held_bytes for each in splittings)])
        described = _left(traced, planner)
        is_stuck = bool(described) or any(each.is_coarse for each in splittings)
        return _Plan(traced, program, looped, splittings, described, is_stuck, most)

    def _commit(self, plan: _Plan, outputs: list[tf.Tensor]) -> tuple[list[tf.Tensor], list[Done]]:
        traced, current = plan.traced, dict(plan.traced.tensors)
        loops = {loop.nodes[0]: (loop, each) for each in plan.splittings for loop in each.loops}
        calls: dict[str, list[SliceCall]] = {each.largest: [] for each in plan.splittings}
        for loop, splitting in (loops[node] for node in plan.looped.nodes if node in loops):
            calls[splitting.largest].append(
                call := SliceCall(loop, plan.program, traced.sample, self.options)
            )
            for name, tensor in self._bound(plan, call, splitting, current).items():
                tf_graphs.reroute(current[name], tensor)
                current[name] = tensor
        # What only waited for one of the old ops would make it run.
        later = traced.program.after(name for each in plan.splittings for name in each.large)
        for op in traced.operations:
            kept = [
                x
                for x in op.control_inputs
                if not (is_pure(x) and later.intersection(t.name for t in x.outputs))
            ]
            if len(kept) < len(op.control_inputs):
                tf_graphs.set_controls(op, kept)
        done = [_describe(traced, each, calls[each.largest]) for each in plan.splittings]
        return [current.get(tensor.name, tensor) for tensor in outputs], done + plan.left

    def _bound(self, plan: _Plan, call: SliceCall, splitting: Splitting, current: Values) -> Values:
        """Call a loop, and give it the gradient of the ops that it replaces."""
        traced, loop, program = plan.traced, call.loop, plan.traced.program
        # Its gradient computes the large tensors again, and so must find their maxima again too.
        selected = program.after(name for node in loop.selections for name in node.outputs)
        again = {name for name in selected if program.producers[name].kind is ops.Kind.PURE}
        sliced = {name for each in plan.splittings for name in each.large}
        definition = traced.definition(loop.results, loop.values | again | sliced)
        largest = sizes.size(plan.program.value_specs[splitting.largest])
        worth = Worth(largest, splits.SPLIT_BYTES * largest // splitting.whole_bytes)
        inputs = {name: current[name] for name in (*definition.inputs, *call.arguments)}
        device = program.producers[loop.results[0]].device
        with tf.device(device) if device else contextlib.nullcontext():
            results = dict(zip(loop.results, call(definition, inputs, worth)))
            for name, result in results.items():
                result.set_shape(current[name].shape)
            backward = _where_it_is_now(
                functools.partial(_backward, definition, traced.varying, self.options)
            )
            is_custom = any(reader.gradient_of(op).is_custom for op, _ in definition.operations)
            origin = Gradient.COMPOSED if is_custom else Gradient.TRUSTED
            differentiable = [name for name in results if name in traced.varying]
            return bind(
                among(inputs, definition.inputs), Results(results), differentiable, backward, gradient=origin
            ).outputs


def _large(traced: TracedOps) -> set[str]:
    sampled = traced.sample.program
    return {
        name
        for name in sampled.producers
        if splits.is_large(sampled.value_specs[name], traced.sample.symbols)
    }


def _stand_ins(traced: TracedOps) -> Values:
    """Make the tensors that replace the shapes of what may be split, and its draws."""
    large = _large(traced)
    replaced = exact_shapes.measured(traced, traced.program.after(large))
    draws = (
        node for node in traced.program.nodes if node.type == "RandomUniform" and node.outputs[0] in large
    )
    for node in () if tf_xla.in_xla_context() else draws:  # XLA has a generator of its own.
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


def _where_it_is_now(backward: Backward) -> Backward:
    """TensorFlow compiles the gradient of a compiled function, but does not say so while tracing it."""
    return tf_xla.xla_context()(backward) if tf_xla.in_xla_context() else backward


def _backward(
    definition: Definition,
    varying: set[str],
    options: Options,
    inputs: Values,
    _: Results,
    cotangents: Values,
    wanted: frozenset[str],
) -> Values:
    return _pulled(definition, inputs, cotangents, sorted(wanted & varying), options)


def _pulled(
    definition: Definition, inputs: Values, cotangents: Values, wanted: list[str], options: Options
) -> Values:
    """Differentiate a copy of the ops, and split them together with their gradient."""
    given = {name: tf.identity(tensor) for name, tensor in (inputs | cotangents).items() if name in inputs}
    seeds = [tf.identity(tensor) for tensor in cotangents.values()]
    start = len(tf.compat.v1.get_default_graph().get_operations())
    values, sources = definition.copied(given), [given[name] for name in wanted]
    gradients = tf.gradients([values[name] for name in cotangents], sources, seeds) if sources else []
    found = {name: gradient for name, gradient in zip(wanted, gradients) if gradient is not None}
    with tf_tapes.stop_recording():
        outputs = _tensors_of(found)
        new, _ = _Splitter(start, options, Scope(is_differentiated=True)).run(outputs)
    changed = {old.ref(): tensor for old, tensor in zip(outputs, new)}
    return _mapped(lambda tensor: changed[tensor.ref()], found)


@dataclass
class _Fusion:
    """The gradient of a scalar result for a cotangent of 1, taken in the loops that compute its value."""

    value: str
    definition: Definition
    options: Options
    varying: set[str]
    # The inputs whose gradients are taken so, and the tensors that `bound` takes.
    fused: list[str]
    needed: list[tf.Tensor]

    @classmethod
    def of(cls, plan: _Plan, options: Options) -> "_Fusion | None":
        traced, program = plan.traced, plan.traced.program
        later = program.after(name for each in plan.splittings for name in each.large)
        specs = (
            (name, program.value_specs[name]) for name in program.outputs if name in later & traced.varying
        )
        value = next((name for name, spec in specs if spec.shape == [] and spec.dtype.is_floating), None)
        if value is None:
            return None
        inside = later & program.before([value])
        nodes = [node for node in program.nodes if not inside.isdisjoint(node.outputs)]
        # A narrower dtype needs the real cotangent, which carries the loss scale.
        dtypes = {spec.dtype for node in nodes for spec in node.specs if is_inexact(spec.dtype)}
        narrows = min(map(exponent_range, dtypes)) < exponent_range(program.value_specs[value].dtype)
        if narrows or any(node.kind is not ops.Kind.PURE or node.gradient.is_custom for node in nodes):
            return None
        definition = traced.definition([value], inside)
        # The gradient of an input that is as large as the tensors is computed only if it is needed.
        specs = plan.program.value_specs
        most = min(sizes.size(specs[each.largest]) for each in plan.splittings)
        small = (name for name in definition.inputs if splits.SPLIT_GAIN * sizes.size(specs[name]) <= most)
        sources = {name: traced.tensors[name] for name in small if name in traced.varying}
        stops = list(definition.inputs.values())
        try:
            gradients = tf.gradients(traced.tensors[value], list(sources.values()), stop_gradients=stops)
        except LookupError:  # Whoever asks for this gradient will get the error then.
            return None
        dense = {name: each for name, each in zip(sources, gradients) if isinstance(each, tf.Tensor)}
        needed = [traced.tensors[value], *stops, *dense.values()]
        return cls(value, definition, options, traced.varying, list(dense), needed) if dense else None

    def bound(self, tensors: list[tf.Tensor]) -> tf.Tensor:
        """Give the value its gradient. The `tensors` are what has become of the `needed` ones."""
        count = len(self.definition.inputs)
        inputs, saved = dict(zip(self.definition.inputs, tensors[1:])), tensors[1 + count :]

        def backward(inputs: Values, _: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
            def anew(inputs: Values, cotangents: Values) -> list[tf.Tensor]:
                # It is seldom needed, and trying XLA on it would add a third to the first call.
                options = replace(self.options, jit_compile=self.options.jit_compile is True)
                found = _pulled(self.definition, inputs, cotangents, self.fused, options)
                return [found[name] for name in self.fused]

            cotangent = tf.reshape(cotangents[self.value], [])
            # A conditional that is differentiated keeps all that its own ops make, even the unused ones.
            function = tf.function(anew, autograph=False, experimental_attributes={"_noinline": True})
            scaled = tf.cond(
                is_moderate(cotangent),
                lambda: [cotangent * t for t in saved],
                lambda: function(inputs, cotangents),
            )
            rest = sorted((wanted & self.varying).difference(self.fused))
            others = _pulled(self.definition, inputs, cotangents, rest, self.options) if rest else {}
            return others | dict(zip(self.fused, scaled))

        results = bind(
            inputs,
            Results({self.value: tensors[0]}),
            [self.value],
            _where_it_is_now(backward),
            gradient=Gradient.TRUSTED,
        )
        return results.outputs[self.value]


def _describe(traced: TracedOps, splitting: Splitting, calls: list[SliceCall]) -> Done:
    tensor = traced.tensors[splitting.largest]
    is_known = all(loop.count for loop in splitting.loops)
    figures = (splitting.whole_bytes, splitting.held_bytes) if is_known else (None, None)
    is_compiled = all(Mode.XLA in kernel.mode for call in calls for kernel in call.kernels)
    counts = tuple(loop.count for loop in splitting.loops)
    return Done(spec_of(tensor), source.line_of(tensor.op), *figures, counts, is_compiled)


def _left(traced: TracedOps, planner: Planner) -> list[Done]:
    """Describe the tensors that stay whole although they are far larger than what goes in and comes out."""
    program, specs = traced.program, traced.sample.program.value_specs
    border = max((sizes.size(specs[name]) for name in (*program.inputs, *program.outputs)), default=0)
    operations, found = {op.name: op for op in traced.operations}, {}
    for name, (node, why) in among(planner.left, traced.tensors).items():
        tensor, size = traced.tensors[name], sizes.size(specs[name])
        is_known = are_known([tensor])
        if (
            traced.sample.is_folded(name)
            or size < splits.SPLIT_GAIN * border
            or (is_known and size < splits.SPLIT_BYTES // 4)
        ):
            continue
        op = node and operations.get(node.name)
        # loopgrad's own loops are explained apart.
        if node is None or (
            op and reader.gradient_of(op) is not Gradient.TRUSTED and copying.can_be_copied(op)
        ):
            line = source.line_of(tensor.op)
            reason = f"The {op.type} op at {source.line_of(op)} {why}." if op else f"{why}."
            found.setdefault(
                (line, reason), Done(spec_of(tensor), line, size if is_known else None, reason=reason)
            )
    return list(found.values())
