"""Reads a TensorFlow graph into a `Program`, and refuses the ops that cannot run a second time."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Values, spec_of
from loopgrad._base.tf_private import tf_functions, tf_gradients, tf_graphs, tf_values
from loopgrad._emitting import streams
from loopgrad._ir import keeping, ops
from loopgrad._ir.keeping import Keeping
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Gradient, Node, Program, constant_node
from loopgrad._ir.pruning import pruned
from loopgrad._tracing import seeded_draws

# These describe the op's place in its old graph, or a gradient that has been taken already.
_STALE_ATTRS = {
    *("_class", "_output_shapes", "_gradient_op_type", "_handle_dtypes", "_handle_shapes"),
    *("_read_only_resource_inputs", "_has_manual_control_dependencies", "_collective_manager_ids"),
    *("_XlaCompile", "_XlaScope", "_XlaSeparateCompiledGradients"),
}
_NESTED_ATTRS = ("parallel_iterations", "_XlaMustCompile", "_noinline")
RAW_OPS = frozenset(dir(tf.raw_ops))


def ancestors(roots: Iterable[tf.Operation], stops: set[tf.Operation]) -> list[tf.Operation]:
    """`roots` and all that they need, each after its inputs and otherwise in the order given."""
    order, seen = [], set(stops)
    for root in roots:
        stack = [(root, False)]
        while stack:
            op, ready = stack.pop()
            if ready:
                order.append(op)
            elif op not in seen:
                seen.add(op)
                stack.append((op, True))
                before = [tensor.op for tensor in op.inputs] + _controls(op)
                stack.extend((other, False) for other in reversed(before) if other not in seen)
    return order


def _controls(op: tf.Operation) -> list[tf.Operation]:
    """TensorFlow's own order differs between two traces of one function."""
    return sorted(op.control_inputs, key=lambda other: other.name)


@dataclass(frozen=True, eq=False)
class GradientRule:
    """A gradient function that loopgrad gives an op. Any other is taken to be the user's."""

    function: Callable[..., list[Any]]
    origin: Gradient

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.function(*arguments)


def may_have_effects(op: tf.Operation) -> bool:
    """Whether `op` has to be looked at even if nothing uses its results."""
    holds_others = ops.facts_of(op.type).kind is Kind.NESTED
    return op.op_def.is_stateful or holds_others or op.type.startswith("Fractional") or is_keep(op)


def is_keep(op: tf.Operation | Node) -> bool:
    return op.type == "Identity" and Mark.KEEP.is_on(op)


def gradient_of(op: tf.Operation) -> Gradient:
    if ops.has(op, ops.CALL) and not isinstance(tf_gradients.gradient_rule(op), GradientRule):
        return Gradient.TRUSTED if Mark.KERNEL.is_on(op.get_attr("f")) else Gradient.BUILT_IN
    if (rule := tf_gradients.gradient_rule(op)) is not None:
        return rule.origin if isinstance(rule, GradientRule) else Gradient.CUSTOM
    if "_gradient_op_type" in op.node_def.attr:
        return Gradient.TRUSTED if tf_gradients.has_tensorflows_custom_gradient(op) else Gradient.CUSTOM
    return Gradient.BUILT_IN if op.type in RAW_OPS or op.type.startswith("Xla") else Gradient.CUSTOM


def is_transparent(op: tf.Operation) -> bool:
    """Whether `op` holds other ops, and its gradient is made of theirs."""
    return ops.facts_of(op.type).kind is Kind.NESTED and gradient_of(op) is Gradient.BUILT_IN


@dataclass
class View:
    """A function within a trace's graph."""

    inputs: Values
    outputs: Values
    # The ops that may matter without being needed, and those of them whose effects belong to this view.
    stateful: list[tf.Operation]
    effective: set[tf.Operation]
    keeping: Keeping
    # If its seeded draws are stored ops, the seeds that replace the body's own.
    stored_seeds: seeded_draws.Seeds | None = None

    @property
    def cuts(self) -> list[tf.Tensor]:
        """The inputs that the body computes from others. Cotangents stop at them."""
        return [tensor for tensor in self.inputs.values() if tensor.op.inputs]

    def add_input(self, slot: str, like: tf.Tensor | tf.TensorSpec) -> tf.Tensor:
        if slot not in self.inputs:
            spec = like if isinstance(like, tf.TensorSpec) else input_spec(like)
            self.inputs[slot] = tf.compat.v1.placeholder(spec.dtype, spec.shape)
        return self.inputs[slot]


class Reader:
    """Reads views of one body's graph, and numbers its sites alike in all of them."""

    def __init__(self, refuses: bool = True) -> None:
        # Whether an op that cannot be replayed raises.
        self._refuses = refuses
        self._sites: dict[Hashable, int] = {}
        self._nodes: dict[tf.Operation, Node] = {}
        # The ops that only hide a constant from gradient functions. A program has the constant itself.
        self.hiders: set[tf.Operation] = set()
        # The random ops that were given no seed, by their sites.
        self.draws: dict[int, tf.Operation] = {}

    def read(self, view: View, original: set[tf.Operation]) -> Program:
        """Read a view. The `original` ops are those of the body, and all others are derivatives."""
        nodes = []
        inputs, outputs, seeds = view.inputs, list(view.outputs.values()), view.stored_seeds
        stops = {tensor.op for tensor in inputs.values()} | self.hiders
        order = ancestors([*view.stateful, *(tensor.op for tensor in outputs)], stops)
        for op in order:
            # Differentiating changes an op that holds others, so only the rest can be remembered.
            node = self._nodes.get(op) or self._node(op, (), op not in original, True)
            if not node.bodies:
                self._nodes[op] = node
            for part in [node] if seeds is None else seeded_draws.stored(node, self._site, seeds):
                is_done = part.has_effects and op not in view.effective
                nodes.append(replace(part, effects_done=True) if is_done else part)
        program = keeping.placed(_program(nodes, order, inputs, outputs), view.keeping)
        return pruned(program, range(len(outputs)))

    def _site(self, place: Hashable) -> int:
        return self._sites.setdefault(place, len(self._sites) + 1)

    def single(self, op: tf.Operation) -> Node:
        """Read an op that holds no others."""
        return self._node(op, (), False, True)

    def whole(self, graph: tf.Graph) -> Program:
        """A function's graph, with all its ops."""
        return self._subprogram(graph, (), False, True)

    def _subprogram(self, graph: tf.Graph, path: tuple[str, ...], derived: bool, runs_once: bool) -> Program:
        # Operations come in the order in which they were written, which is the order of their effects.
        order = ancestors(graph.get_operations(), {tensor.op for tensor in graph.inputs})
        nodes = [self._node(op, path, derived, runs_once) for op in order]
        return _program(nodes, order, {str(i): t for i, t in enumerate(graph.inputs)}, graph.outputs)

    def _node(self, op: tf.Operation, path: tuple[str, ...], derived: bool, runs_once: bool) -> Node:
        if op.type == "PartitionedCall" and Mark.SHAPES.is_on(op.get_attr("f")):  # A nested loop is a graph.
            return replace(constant_node(op.outputs[0].name, np.array(False)), name=op.name)
        kind = accepted_kind(op) if self._refuses else ops.kind_of(op.type, op.op_def.is_stateful)
        path, attrs = (*path, op.name), op.node_def.attr
        if is_keep(op) and not derived:
            kind = Kind.KEPT
        if kind is Kind.WRITE and derived:
            raise refusal(
                op,
                "changes a variable inside a gradient function, which loopgrad cannot keep in order. "
                "If tf.recompute_grad put it there, remove that: loopgrad recomputes the body already.",
            )
        bodies: tuple[Program, ...] = ()
        functions: tuple[Any, ...] = ()
        if kind is Kind.NESTED:
            graphs = tf_graphs.subgraphs(op)
            runs_once &= ops.has(op, ops.CALL) and not _must_compile(op)
            paths = ((*path, str(i)) for i in range(len(graphs)))
            bodies = tuple(self._subprogram(*each, derived, runs_once) for each in zip(graphs, paths))
            kept = {name: attrs[name] for name in _NESTED_ATTRS if name in attrs}
        else:
            kept = {name: attr for name, attr in attrs.items() if name not in _STALE_ATTRS}
            functions = _old_style_functions(op, kept) if self._refuses else ()
        seeds, site = _given_seeds(op) if kind is Kind.DRAW else None, 0
        if kind in (Kind.STORED, Kind.KEPT) or (kind is Kind.DRAW and not seeds):
            site = self._site(_stream(op, path))
            if kind is Kind.DRAW:
                self.draws.setdefault(site, op)
        elif ops.has(op, ops.LOOP) and any(n.kind is Kind.DRAW for body in bodies for n in body.walk()):
            site = len(path)
        op_type = "Identity" if op.type == "PlaceholderWithDefault" else op.type
        return Node(
            name=op.name,
            type=ops.KEEP if kind is Kind.KEPT else op_type,
            kind=kind,
            attrs=FrozenDict(kept),
            inputs=tuple((t.op.inputs[0] if t.op in self.hiders else t).name for t in op.inputs),
            outputs=tuple(tensor.name for tensor in op.outputs),
            specs=tuple(spec_of(tensor) for tensor in op.outputs),
            device=op.device,
            controls=tuple(other.name for other in _controls(op)),
            bodies=bodies,
            site=site,
            seeds=seeds,
            # Ops that were given one seed draw alike, wherever they stand.
            is_counted=_can_be_counted(op) and bool(seeds or (runs_once and not derived)),
            algorithm=_algorithm(op),
            derived=derived,
            gradient=gradient_of(op),
            functions=functions,
            kernel=tf_graphs.called_function(op) if _calls_compiled_kernel(op) else None,
        )


def _calls_compiled_kernel(op: tf.Operation) -> bool:
    return ops.has(op, ops.CALL) and gradient_of(op) is Gradient.TRUSTED and _must_compile(op)


def _must_compile(op: tf.Operation) -> bool:
    return "_XlaMustCompile" in op.node_def.attr and op.get_attr("_XlaMustCompile")


def _old_style_functions(op: tf.Operation, attrs: Mapping[str, Any]) -> tuple[Any, ...]:
    """The `Defun`s that `op` runs. They are carried along whole, so they must have no effects."""
    names = tf_graphs.function_names(attrs)
    functions = [tf_graphs.old_style_function(name, op.graph) for name in names]
    if any(function is None or function.definition.signature.is_stateful for function in functions):
        raise refusal(op, "runs a function that loopgrad cannot see into. Move it out.")
    called = None if op.type in RAW_OPS else tf_graphs.old_style_function(op.type, op.graph)
    return (*functions, called) if called else tuple(functions)


def _can_be_counted(op: tf.Operation) -> bool:
    is_seeded = op.type in streams.TYPES and bool(op.get_attr("seed") or op.get_attr("seed2"))
    return is_seeded and op.outputs[0].shape.is_fully_defined()


def _given_seeds(op: tf.Operation) -> tuple[int, int] | None:
    """The seeds of a random op that was given a `seed=`. All ops that have them draw alike."""
    seeds = op.get_attr("seed"), op.get_attr("seed2")
    # Under a global seed, each function numbers its other ops from 0. A loaded one does not say how far.
    is_loaded = not op.traceback
    count = len(op.graph.get_operations()) if is_loaded else tf_graphs.automatic_seeds(op.graph)
    count *= not (Mark.COUNTER.is_on(op) or tf_graphs.GIVEN_SEED.of(op))
    # TensorFlow turns the seeds (0, 0) into (0, 2^31 - 1).
    is_given = seeds[0] == tf_graphs.DEFAULT_GRAPH_SEED or not 0 <= seeds[1] % tf.int32.max < count
    return seeds if is_given and seeds != (0, 0) else None


def _stream(op: tf.Operation, path: tuple[str, ...]) -> Hashable:
    """Names a site. A given seed that looks like an automatic one is shared within its function."""
    is_seeded = ops.facts_of(op.type).kind is Kind.DRAW and (op.get_attr("seed") or op.get_attr("seed2"))
    return (path[:-1], op.get_attr("seed2")) if is_seeded else path


def _algorithm(op: tf.Operation) -> int | None:
    if op.type not in ("StatelessRandomUniformV2", "StatelessRandomNormalV2"):
        return None
    value = tf.get_static_value(op.inputs[3])
    return None if value is None else int(value)


def _program(
    nodes: list[Node], order: list[tf.Operation], inputs: Values, outputs: Sequence[tf.Tensor]
) -> Program:
    tensors = [*inputs.values(), *(tensor for op in order for tensor in op.outputs)]
    return Program(
        nodes=tuple(nodes),
        inputs=tuple(tensor.name for tensor in inputs.values()),
        labels=tuple(inputs),
        specs=tuple(input_spec(tensor) for tensor in inputs.values()),
        outputs=tuple(tensor.name for tensor in outputs),
        handle_data=FrozenDict({t.name: data for t in tensors if (data := tf_values.handle_data(t))}),
    )


def input_spec(tensor: tf.Tensor) -> tf.TensorSpec:
    """A variable's handle stands for its value."""
    return (tensor.dtype == tf.resource and tf_values.variable_spec(tensor)) or spec_of(tensor)


_WAYS_OUT = {
    ("EagerPyFunc",): "Use tf.numpy_function, or loopgrad.numpy_op if it needs a gradient.",
    ("Iterator", "Queue", "Dataset", "Reader"): "Read the data before the loop and pass it as `over`.",
    ("Collective", "Nccl"): "Combine the replicas' results after the loop.",
    ("Apply",): "Apply the optimizer after the loop, or write the update with assign and assign_add.",
    ("VarHandleOp", "HashTable"): "Create it before the loop and close over it.",
}


def accepted_kind(op: tf.Operation) -> Kind:
    """The kind of `op`. Raises if it cannot be replayed."""
    is_plain_cudnn = op.type.startswith("CudnnRNN") and op.get_attr("dropout") == 0
    if is_plain_cudnn or tf_functions.PythonKernel.runs_in(op):
        return Kind.PURE
    kind = ops.kind_of(op.type, op.op_def.is_stateful)
    if kind is Kind.REFUSED:
        ways = (way for words, way in _WAYS_OUT.items() if any(word in op.type for word in words))
        way_out = next(ways, "Run it before or after the loop, and pass its result in.")
        raise refusal(op, f"has an effect that cannot be replayed in the backward pass. {way_out}")
    return kind


def refusal(op: tf.Operation, why: str) -> UnsupportedError:
    return UnsupportedError(f"The {op.type} op at {source.line_of(op)} {why}")
