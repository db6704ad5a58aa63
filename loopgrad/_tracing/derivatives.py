"""Vector-Jacobian and Jacobian-vector products of a step, as steps."""

import os
import traceback
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from loopgrad._base import context, source
from loopgrad._base.errors import LoopgradError, UnsupportedError
from loopgrad._base.tensors import Values, among, dimension, is_differentiable, shape_of
from loopgrad._base.tf_private import tf_graphs, tf_settings
from loopgrad._ir.step import INDEX, ORIGIN, Step, rows_slot
from loopgrad._tracing import absence, connections, own_gradients, patches, reader
from loopgrad._tracing.absence import Presence
from loopgrad._tracing.reader import View
from loopgrad._tracing.trace import TracedStep


class NoGradientError(LoopgradError, LookupError, NotImplementedError):
    """An op on the differentiated path has no gradient."""


@dataclass(frozen=True)
class Given:
    """An output whose cotangent is an input. A subclass may compute it from other inputs."""

    slot: str

    def cotangent(self, step: Step, view: View) -> tf.Tensor:
        return view.add_input(step.cotangent_slot(self.slot), view.outputs[self.slot])


@dataclass(frozen=True)
class Part:
    """An output of a vector-Jacobian product: the gradient of input `source`, or a patch of it."""

    slot: str
    source: str
    # For a patch, the output that has its coordinates, and the axes that they run over.
    coordinates: str = ""
    axes: tuple[int, ...] = ()
    # Whether no two steps touch the same entry.
    disjoint: bool = False


def pull_back(
    traced: TracedStep,
    seeds: Sequence[Given],
    wanted: Collection[str],
    *,
    patched: Collection[str] = (),
    zeros: Collection[str] = (),
    kept: Collection[str] = (),
    with_forward: bool = False,
    sparse: Collection[str] = (),
    presence: Presence | None = None,
) -> tuple[TracedStep, tuple[Part, ...]]:
    """The vector-Jacobian product of a step, and its outputs. An unconnected input has none.

    Args:
      traced: What to differentiate.
      seeds: The outputs that have a cotangent.
      wanted: The inputs whose gradients to return.
      patched: Those of them whose gradient may come as patches.
      zeros: Those that get zeros if they are unconnected.
      kept: Outputs of the step, or ones that the seeds add, which the new step has too.
      with_forward: Whether the new step also has the outputs and the effects of the old.
      sparse: The inputs whose gradient may stay sparse. If the step only gathers rows of one, a further part
        counts how often it gathers each, as the gradient of the input `rows_slot`.
      presence: In which steps each seed has a cotangent, counted from the index ORIGIN. By default, in all.
    """
    step = traced.step
    slots = tuple(sorted(s for s, spec in among(step.specs, wanted).items() if is_differentiable(spec.dtype)))

    def build(view: View) -> tuple[Part, ...]:
        outputs = [view.outputs[seed.slot] for seed in seeds]
        with tf_settings.without_op_callbacks():
            cotangents = [seed.cotangent(step, view) for seed in seeds]
        path = set(reader.ancestors([output.op for output in outputs], {cut.op for cut in view.cuts}))
        reads = {s: patches.accesses(view.inputs[s], path, outputs) if s in patched else [] for s in slots}
        # Cotangents stop at the reads. Whatever reaches an input by another way is a part of its own.
        stops = view.cuts + [read.result for slot in slots for read in reads[slot]]
        sources = [t for slot in slots for t in (view.inputs[slot], *(read.result for read in reads[slot]))]
        flags = _flags(presence, [seed.slot for seed in seeds], view, step.cotangent_slot(ORIGIN))
        found = iter(_gradients(outputs, sources, cotangents, stops, flags))
        if not with_forward:
            view.outputs, view.effective = {s: t for s, t in view.outputs.items() if s in kept}, set()
        parts: list[Part] = []
        for slot in slots:
            whole = next(found)
            read = [(access, _dense(g)) for access, g in zip(reads[slot], found) if g is not None]
            patch_parts = list(_patch_outputs(step, view, slot, read))
            parts += patch_parts
            if whole is not None or slot in zeros:
                parts.append(Part(step.gradient_slot(slot), slot))
                view.outputs[parts[-1].slot] = _or_zeros(_dense(whole), view.inputs[slot])
            if slot in sparse and not isinstance(whole, tf.Tensor) and all(a.is_sparse for a, _ in read):
                parts += _row_counts(step, view, slot, whole, patch_parts)
        return tuple(parts)

    subsets = (frozenset(subset).intersection(slots) for subset in (patched, sparse))
    options = (*subsets, frozenset(zeros), frozenset(kept), with_forward, presence)
    return traced.derive(("pull back", tuple(seeds), slots, options), build)


def push_forward(
    traced: TracedStep,
    of: Collection[str],
    varied: Collection[str],
    zeros: Collection[str],
    presence: Presence,
) -> tuple[TracedStep, frozenset[str]]:
    """A step without effects that also takes tangents of the `varied` inputs, and which among `of` get one.

    The vector-Jacobian product is linear in the cotangent, so its own gradient with respect to the
    cotangent is the Jacobian-vector product. The outputs in `zeros` get a tangent even if unconnected.
    `presence` says in which steps each input has a tangent, counted from the index ORIGIN.
    """
    step = traced.step
    slots = tuple(slot for slot in step.specs if slot in varied)

    def build(view: View) -> frozenset[str]:
        outputs = {s: t for s, t in view.outputs.items() if s in of}
        cotangents = [tf.identity(tf.zeros_like(output)) for output in outputs.values()]
        tangents = [view.add_input(step.tangent_slot(slot), view.inputs[slot]) for slot in slots]
        pulled = _gradients([*outputs.values()], [view.inputs[s] for s in slots], cotangents, view.cuts)
        flags = _flags(presence, slots, view, step.tangent_slot(ORIGIN))
        taken = [(_dense(g), t, flag) for g, t, flag in zip(pulled, tangents, flags) if g is not None]
        targets, weights, flags = ([each[i] for each in taken] for i in range(3))
        pushed = map(_dense, _gradients(targets, cotangents, weights, flags=flags))
        moved = {s: _or_zeros(t, outputs[s]) for s, t in zip(outputs, pushed) if t is not None or s in zeros}
        view.outputs |= {step.tangent_slot(slot): tangent for slot, tangent in moved.items()}
        view.effective = set()
        return frozenset(moved)

    derived, moved = traced.derive(("push forward", frozenset(of), slots, frozenset(zeros), presence), build)
    return derived.without_effects(), moved


def _flags(presence: Presence | None, slots: Sequence[str], view: View, origin: str) -> list[absence.Flag]:
    def number() -> tf.Tensor:
        return tf.abs(view.inputs[INDEX] - view.add_input(origin, view.inputs[INDEX]))

    return presence.flags(slots, number) if presence else [None] * len(slots)


def _row_counts(
    step: Step, view: View, slot: str, whole: tf.IndexedSlices | None, patch_parts: Sequence[Part]
) -> Iterator[Part]:
    """Add the outputs that count how often the step gathers each row of an input."""
    shape, source = step.specs[slot].shape, rows_slot(slot)
    if not shape.rank or (whole is None and not patch_parts):
        return
    counts, (name, patch) = view.add_input(source, tf.TensorSpec(shape[:1])), step.count_slots(slot)
    for part in patch_parts:
        view.outputs[patch] = tf.ones([dimension(view.outputs[part.coordinates], 0)])
        yield replace(part, slot=patch, source=source)
    if whole is not None:
        ones = tf.ones_like(whole.indices, counts.dtype)
        rows = tf.IndexedSlices(ones, whole.indices, tf.shape(counts))
        view.outputs[name] = _or_zeros(_dense(rows), counts)
        yield Part(name, source)


def _value_shape(tensor: tf.Tensor) -> object:
    if tensor.dtype != tf.resource:
        return shape_of(tensor)
    return shape_of(tf.raw_ops.ReadVariableOp(resource=tensor, dtype=reader.input_spec(tensor).dtype))


def _or_zeros(gradient: tf.Tensor | None, like: tf.Tensor) -> tf.Tensor:
    spec = reader.input_spec(like)
    if gradient is None:
        return tf.zeros_like(like) if spec.dtype == tf.variant else tf.zeros(_value_shape(like), spec.dtype)
    gradient = tf.identity(gradient)
    gradient.set_shape(spec.shape)
    return gradient


def _patch_outputs(
    step: Step, view: View, slot: str, reads: list[tuple[patches.Access, tf.Tensor]]
) -> Iterator[Part]:
    """One patch for each set of axes along which the step reads the input."""
    for axes in dict.fromkeys(access.axes for access, _ in reads):
        group = [(access, gradient) for access, gradient in reads if access.axes == axes]
        shape = _value_shape(view.inputs[slot])
        coordinates, updates = zip(*(access.patch(shape, gradient) for access, gradient in group))  # type: ignore[arg-type]
        index = view.inputs.get(INDEX)
        disjoint = len(group) == 1 and any(picker is index for picker in group[0][0].pickers)
        name = f"{step.gradient_slot(slot)}{list(axes)}"
        part = Part(name, slot, f"{name} coordinates", axes, disjoint)
        view.outputs |= {part.slot: tf.concat(updates, 0), part.coordinates: tf.concat(coordinates, 0)}
        yield part


def _gradients(
    outputs: Sequence[tf.Tensor],
    sources: Sequence[tf.Tensor],
    cotangents: Sequence[tf.Tensor],
    stops: Sequence[tf.Tensor] = (),
    flags: Sequence[absence.Flag] = (),
) -> list[tf.Tensor | tf.IndexedSlices | None]:
    if not outputs or not sources:
        return [None] * len(sources)
    varying = connections.between(sources, outputs)
    before = reader.ancestors([output.op for output in outputs], set())
    path = _with_nested([op for op in before if any(tensor.name in varying for tensor in op.inputs)])
    own_gradients.attach(path)
    graph, has_custom = outputs[0].graph, any(reader.gradient_of(op).is_custom for op in path)
    known = len(graph.get_operations())
    try:
        with context.changed(varying=(graph, varying)), tf_settings.promotion(has_custom):
            gradients = tf.gradients([*outputs], [*sources], [*cotangents], stop_gradients=[*stops])
    except LookupError as error:
        raise _named(error, path) from None
    except AssertionError as error:
        if os.path.basename(traceback.extract_tb(error.__traceback__)[-1].filename) != "cond_v2.py":
            raise
        raise UnsupportedError(
            "TensorFlow cannot differentiate a tf.cond in the body, because a gradient function in a branch, "
            "such as that of tanh in float64, closes over a tensor from outside the body. Pass that tensor "
            "through tf.identity inside the branch."
        ) from error
    if not (any(flags) or any(map(absence.is_gate, path))):
        return gradients
    named = {cotangent.name: flag for cotangent, flag in zip(cotangents, flags or [None] * len(cotangents))}
    return absence.gated(graph.get_operations()[known:], named, gradients, has_custom)


def _dense(gradient: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices):
        return gradient
    if gradient.indices.shape.rank != 1 or gradient.indices.shape[0] is not None:
        return tf.convert_to_tensor(gradient)
    # They may come from a conditional. The graph optimizer then folds one branch's length into the
    # derivative of TensorFlow's own conversion.
    shape = tf.cast(gradient.dense_shape, gradient.indices.dtype)
    return tf.scatter_nd(gradient.indices[:, None], gradient.values, shape)


def _with_nested(path: list[tf.Operation]) -> list[tf.Operation]:
    for op in path:
        if reader.is_transparent(op):
            path += [inner for graph in tf_graphs.subgraphs(op) for inner in graph.get_operations()]
    return path


def _named(error: LookupError, path: Sequence[tf.Operation]) -> LookupError:
    for op in path:
        if f"'{op.name}' (op type: {op.type})" in str(error):
            return NoGradientError(
                f"The {op.type} op at {source.line_of(op)} has no gradient, and lies on the "
                "differentiated path. Give it one with loopgrad.defun or loopgrad.override_gradients, "
                "or put tf.stop_gradient around its result."
            )
    return error


def varying_among(inputs: Values) -> frozenset[str] | None:
    """Which inputs of an op within a body need a gradient, if that body is being differentiated now."""
    current = context.now().varying
    if current is None or any(tensor.graph is not current[0] for tensor in inputs.values()):
        return None
    return frozenset(slot for slot, tensor in inputs.items() if tensor.name in current[1])
