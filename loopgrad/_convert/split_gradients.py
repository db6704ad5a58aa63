"""Differentiates a loop over slices, by way of a copy of the ops that it replaces."""

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import Values, among, is_inexact
from loopgrad._base.tf_private import tf_xla
from loopgrad._convert.copying import Definition
from loopgrad._convert.split_plans import Plan
from loopgrad._engines.loop import Options
from loopgrad._engines.sweep.fusion import exponent_range, rescaled
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Gradient
from loopgrad._planner import splits
from loopgrad._runtime.bind import bind
from loopgrad._runtime.plan import Results
from loopgrad._tracing import reader

# Splits the ops of the current graph from some position on, and gives a nest of their results as it is then.
SplitAgain = Callable[[int, Any, Options], Any]


def _dense_if_it_will_be(gradient: Any, source: tf.Tensor) -> Any:
    """The gradient of a product would make a sparse one dense. Before the split, its values can be sliced."""
    is_product = ops.has(source.op, ops.MULTILINEAR) and reader.gradient_of(source.op) is Gradient.BUILT_IN
    return tf.convert_to_tensor(gradient) if is_product and gradient is not None else gradient


@dataclass(frozen=True)
class Pullback:
    """Takes the gradient of some ops, and splits them together with it."""

    definition: Definition
    # The values to which a gradient may have to go on.
    varying: set[str]
    options: Options
    split: SplitAgain

    def __call__(self, inputs: Values, cotangents: Values, wanted: Collection[str]) -> Values:
        given = {name: tf.identity(tensor) for name, tensor in inputs.items()}
        sources, seeds = (
            among(given, self.varying.intersection(wanted)),
            list(map(tf.identity, cotangents.values())),
        )
        if not sources:
            return {}
        start = len(tf.compat.v1.get_default_graph().get_operations())
        values = self.definition.copied(given)
        gradients = tf.gradients([values[name] for name in cotangents], list(sources.values()), seeds)
        gradients = map(_dense_if_it_will_be, gradients, map(self.definition.inputs.get, sources))
        return self.split(
            start, {name: g for name, g in zip(sources, gradients) if g is not None}, self.options
        )

    def bound(self, inputs: Values, results: Values, backward: Callable[..., Values] | None = None) -> Values:
        """Give the results of the ops this gradient, or a `backward` that is the same."""
        # TensorFlow compiles the gradient of a compiled function, but does not say so while tracing it.
        scope = tf_xla.xla_context if tf_xla.in_xla_context() else contextlib.nullcontext

        def pull(inputs: Values, _: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
            with scope():
                return (backward or self)(inputs, cotangents, wanted)

        is_custom = any(reader.gradient_of(op).is_custom for op, _ in self.definition.operations)
        origin = Gradient.COMPOSED if is_custom else Gradient.TRUSTED
        taken = among(inputs, self.definition.inputs)
        return bind(
            taken, Results(results), list(among(results, self.varying)), pull, gradient=origin
        ).outputs


@dataclass
class Fusion:
    """The gradient of a scalar result for a cotangent of 1, taken in the loops that compute its value."""

    value: str
    pullback: Pullback
    # The inputs whose gradients are taken so, and the tensors that `bound` takes.
    fused: list[str]
    needed: list[tf.Tensor]

    @classmethod
    def of(cls, plan: Plan, options: Options, split: SplitAgain) -> "Fusion | None":
        """Add that gradient to the graph, if a result has one that only needs to be scaled later."""
        traced, program, specs = plan.traced, plan.traced.program, plan.program.value_specs
        later = program.after(plan.large)
        results = (name for name in program.outputs if name in later and name in traced.varying)
        value = next(
            (x for x in results if traced.tensors[x].shape == [] and specs[x].dtype.is_floating), None
        )
        if value is None:
            return None
        inside = later & program.before([value])
        nodes = [node for node in program.nodes if not inside.isdisjoint(node.outputs)]
        # A narrower dtype needs the real cotangent, which carries the loss scale.
        touched = program.specs_of(name for node in nodes for name in (*node.inputs, *node.outputs))
        dtypes = {spec.dtype for spec in touched if is_inexact(spec.dtype)}
        narrows = min(map(exponent_range, dtypes)) < exponent_range(tf.float32)
        narrows |= min(map(exponent_range, dtypes)) < exponent_range(specs[value].dtype)
        if narrows or any(node.kind is not ops.Kind.PURE or node.gradient.is_custom for node in nodes):
            return None
        definition = traced.definition([value], inside)
        # The gradient of an input that is as large as the tensors is computed only if it is needed.
        most = min(sizes.size(specs[each.largest]) for each in plan.splittings)
        small = (name for name in definition.inputs if splits.SPLIT_GAIN * sizes.size(specs[name]) <= most)
        sources = {name: traced.tensors[name] for name in small if name in traced.varying}
        stops = list(definition.inputs.values())
        try:
            gradients = tf.gradients(traced.tensors[value], list(sources.values()), stop_gradients=stops)
        except LookupError:  # Whoever asks for this gradient will get the error then.
            return None
        gradients = map(_dense_if_it_will_be, gradients, sources.values())
        dense = {name: each for name, each in zip(sources, gradients) if isinstance(each, tf.Tensor)}
        needed = [traced.tensors[value], *stops, *dense.values()]
        return (
            cls(value, Pullback(definition, traced.varying, options, split), list(dense), needed)
            if dense
            else None
        )

    def bound(self, tensors: list[tf.Tensor]) -> tf.Tensor:
        """Give the value its gradient. The `tensors` are what has become of the `needed` ones."""
        names, options = self.pullback.definition.inputs, self.pullback.options
        saved = dict(zip(self.fused, tensors[1 + len(names) :]))
        # It is seldom needed, and trying XLA on it would add a third to the first call.
        unfused = replace(self.pullback, options=replace(options, jit_compile=options.jit_compile is True))

        def backward(inputs: Values, cotangents: Values, wanted: frozenset[str]) -> Values:
            cotangent = tf.reshape(cotangents[self.value], [])
            # A conditional that is differentiated keeps all that its own ops make, even the unused ones.
            opaque = {"autograph": False, "experimental_attributes": {"_noinline": True}}
            anew = tf.function(lambda *given: unfused(given[0], given[1], self.fused), **opaque)
            scaled = rescaled(saved, cotangent, lambda: anew(inputs, cotangents))
            return self.pullback(inputs, cotangents, wanted.difference(self.fused)) | scaled

        return self.pullback.bound(dict(zip(names, tensors[1:])), {self.value: tensors[0]}, backward)[
            self.value
        ]
