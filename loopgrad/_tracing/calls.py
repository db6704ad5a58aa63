"""A call of a user's function, split into the tensors that are traced and the Python values that are not."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from loopgrad._base.arguments import positional_names, signature_of
from loopgrad._base.cache import Cache, by_value_or_identity
from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.notes import Note
from loopgrad._base.tensors import Values, leaves_with_names, spec_of
from loopgrad._base.tf_private import tf_graphs, tf_settings, tf_values, tf_xla
from loopgrad._tracing.attachments import Attachments, copy_attributes
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.escapes import Escape
from loopgrad._tracing.stages import with_cuts
from loopgrad._tracing.trace import TracedStep


class TracedCall(NamedTuple):
    """Lets `explain` find a call of `recompute` or its like, and the loops in it."""

    kind: str
    graph: tf.Graph


TRACED_CALL = Note[TracedCall]()


@dataclass(frozen=True)
class Leaf:
    """A slot for a tensor, None for a Python value, or one of either for each part of a composite tensor."""

    slots: tuple[str | None, ...]
    composite: tf.TypeSpec | None


class Packed:
    """A nest whose tensors have slots. Its other leaves pass by the trace."""

    def __init__(self, nest: Any, prefix: str, read_variables: bool = True) -> None:
        def prepared(leaf: Any) -> Any:
            is_array = isinstance(leaf, np.ndarray) and leaf.dtype != object
            is_read = read_variables and (is_variable(leaf) or isinstance(leaf, tf_values.WeakTensor))
            return tf.convert_to_tensor(leaf) if is_array or is_read else leaf

        nest = tf.nest.map_structure(prepared, nest)
        leaves = tf.nest.flatten(nest, expand_composites=True)
        self._slots = [f"{prefix}{i}" if isinstance(x, tf.Tensor) else None for i, x in enumerate(leaves)]
        self.tensors = {slot: leaf for slot, leaf in zip(self._slots, leaves) if slot}
        self.others = [None if slot else leaf for slot, leaf in zip(self._slots, leaves)]
        self.structure = tf.nest.map_structure(_outline, nest)
        self.attachments = Attachments()
        # For a result, the slots and names of the attributes that the function clears on its arguments.
        self.cleared: list[tuple[str, str]] = []
        # For a result, the slots that repeat a tensor, each with the result or argument that has it first.
        self.repeats: dict[str, str] = {}

    def slots_by_leaf(self) -> Any:
        """The nest with a `Leaf` in place of each of its own."""
        slots = iter(self._slots)

        def leaf(spec: Any) -> Leaf:
            return Leaf(tuple(next(slots) for _ in tf.nest.flatten(spec, expand_composites=True)), spec)

        return tf.nest.map_structure(leaf, self.structure)

    def pack(self, values: Values, others: bool = True) -> Any:
        """The nest with these tensors. A missing one is None, as are the other leaves unless `others`."""
        rest = self.others if others else [None] * len(self._slots)
        values = self.attachments.restored(values)
        leaves = [values.get(slot) if slot else other for slot, other in zip(self._slots, rest)]
        return tf.nest.pack_sequence_as(self.structure, leaves, expand_composites=True)


def _outline(leaf: Any) -> Any:
    is_composite = isinstance(leaf, tf_values.CompositeTensor) and not is_variable(leaf)
    return tf.type_spec_from_value(leaf) if is_composite else None


def is_variable(value: Any) -> bool:
    return isinstance(value, tf.Variable) or (hasattr(value, "__tf_tensor__") and hasattr(value, "assign"))


class Call:
    """The arguments of one call, with `input_signature` applied.

    If the gradient is `hand_written`, variables are read, and nothing that needs one passes by the result.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Any, kwargs: Any, input_signature: Any, hand_written: bool
    ) -> None:
        self.fn, self.hand_written, self._has_signature = fn, hand_written, input_signature is not None
        signature = signature_of(fn)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise LoopgradTypeError(f"{getattr(fn, '__name__', fn)}{signature}: {error}.") from None
        given = set(bound.arguments)
        bound.apply_defaults()
        if "name" not in given and bound.arguments.get("name", "") is None:
            # As TensorFlow's own ops have it, and no argument of the computation.
            del bound.arguments["name"]
        args, self.keywords = list(bound.args), list(bound.kwargs)
        self.names = positional_names(signature, len(args)) + self.keywords
        # The arguments up to the last that the caller gave.
        defaulted = signature.parameters.keys() - given
        self.given = max((i + 1 for i, name in enumerate(self.names) if name not in defaulted), default=0)
        values = [*args, *bound.kwargs.values()]
        declared: dict[int, tf.TensorSpec] = {}
        # A method's `self` is not part of its signature.
        first = int(input_signature is not None and self.names[:1] == ["self"])
        if input_signature is not None and len(values) < first + len(input_signature):
            raise LoopgradValueError(
                f"input_signature has {len(input_signature)} entries, but the call has only "
                f"{self.names[first:]}."
            )
        for position, specs in enumerate(input_signature or (), first):
            values[position] = _fitted(self.names[position], values[position], specs, declared)
        self.arguments = Packed(tuple(values), "x", read_variables=hand_written)
        self.specs = {s: declared.get(id(t), spec_of(t)) for s, t in self.arguments.tensors.items()}

    def with_attachments(self) -> "Call":
        """Count what is attached to the arguments among them, for a function that will be traced."""
        arguments = self.arguments
        arguments.tensors = arguments.attachments.taken(arguments.tensors, not self.hand_written)
        self.specs = {slot: self.specs.get(slot, spec_of(t)) for slot, t in arguments.tensors.items()}
        return self

    def returned(self, result: Packed, outputs: Values) -> Any:
        """Make the function's result of the step's outputs, and clear what it cleared on its arguments."""
        for slot, name in result.cleared:
            setattr(self.arguments.tensors[slot], name, None)
        tensors = self.arguments.tensors | outputs
        return result.pack(outputs | {slot: tensors[first] for slot, first in result.repeats.items()})

    def without_tensors(self) -> "Call":
        """A copy that describes the call, and keeps none of its tensors alive."""
        call = copy.copy(self)
        call.arguments = copy.copy(self.arguments)
        call.arguments.tensors = dict.fromkeys(self.arguments.tensors)
        return call

    def invoke(self, fn: Callable[..., Any], values: tuple[Any, ...]) -> Any:
        split = len(values) - len(self.keywords)
        return fn(*values[:split], **dict(zip(self.keywords, values[split:])))

    def trace(self, kind: str, fn: Callable[..., Any] | None = None) -> tuple[TracedStep, Packed]:
        """The step that calls the function, and the structure of its result. `kind` names the caller."""
        results: list[Packed] = []

        def step(values: Values) -> Values:
            for slot, tensor in self.arguments.tensors.items():
                if tensor.dtype == tf.variant:
                    tf_values.copy_handle_data(tensor, values[slot])
            function = fn or tf_settings.users_code(self.fn)
            with tf_graphs.noting_given_seeds(tf.compat.v1.get_default_graph()):
                results[:] = [result := Packed(self.invoke(function, self.arguments.pack(values)), "y")]
            result.cleared = self.arguments.attachments.removed_from(values)
            outputs = result.attachments.taken(result.tensors, not self.hand_written)
            if self.hand_written:
                return outputs
            outputs = result.attachments.before_sought_ops(outputs)
            firsts = {id(tensor): slot for slot, tensor in reversed((values | outputs).items())}
            result.repeats = {s: firsts[id(t)] for s, t in outputs.items() if firsts[id(t)] != s}
            return with_cuts({slot: tensor for slot, tensor in outputs.items() if slot not in result.repeats})

        def take_list(escape: Escape) -> Values | None:
            # A trace that is used again would add to a list that the function's own Python empties first.
            is_possible = not (self.hand_written or self._has_signature)
            return results[0].attachments.take_list(escape) if is_possible else None

        body = (self.fn, self.arguments.others)
        traced = trace_step(step, self.specs, Captures(), body, as_outputs=take_list)
        if not tf.executing_eagerly():
            TRACED_CALL.put(tf.no_op(), TracedCall(kind, traced.trace.graph))
        return traced, results[0]


def checked_signature(input_signature: Any) -> Any:
    is_sequence = isinstance(input_signature, list | tuple)
    are_specs = all(isinstance(spec, tf.TensorSpec) for spec in tf.nest.flatten(input_signature))
    if input_signature is not None and not (is_sequence and are_specs):
        raise LoopgradTypeError(
            f"input_signature is {input_signature!r}. Give a list with a tf.TensorSpec, or a nest of them, "
            "for each argument."
        )
    return input_signature


def _fitted(name: str, value: Any, specs: Any, declared: dict[int, tf.TensorSpec]) -> Any:
    """`value` as tensors that fit `specs`, which are noted in `declared`."""
    try:
        leaves = tf_values.flatten_up_to(specs, value, check_types=False)
    except (TypeError, ValueError):
        raise LoopgradTypeError(f"{name} lacks the structure of its input_signature, {specs}.") from None
    tensors = []
    for (place, spec), leaf in zip(leaves_with_names(specs, name), leaves):
        tensor = tf.convert_to_tensor(leaf, dtype_hint=spec.dtype)
        if not spec.is_compatible_with(tensor):
            error = LoopgradValueError if tensor.dtype == spec.dtype else LoopgradTypeError
            raise error(f"{place} is {spec_of(tensor)}, but input_signature says {spec}. Change one to fit.")
        # A tensor of its own, since one may be passed twice under different specs.
        tensors.append(tf.ensure_shape(tensor, spec.shape))
        copy_attributes(leaf, tensors[-1])
        declared[id(tensors[-1])] = tf.TensorSpec(spec.shape, spec.dtype)
    return tf.nest.pack_sequence_as(specs, tensors)


class Tracer:
    """Traces each call, or, given an `input_signature`, only the first that has its Python values."""

    def __init__(self, fn: Callable[..., Any], input_signature: Any, kind: str, hand_written: bool) -> None:
        self.fn, self.kind, self.hand_written = fn, kind, hand_written
        self.input_signature = checked_signature(input_signature)
        self._traces: Cache[tuple[TracedStep, Packed, Any]] = Cache(16, lambda entry: entry[0].trace.digest)

    def __call__(self, args: Any, kwargs: Any) -> tuple[Call, TracedStep, Packed]:
        call = Call(self.fn, args, kwargs, self.input_signature, self.hand_written).with_attachments()
        if self.input_signature is None:
            return call, *call.trace(self.kind)
        replica = tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None
        others = [*call.arguments.others, replica]
        contents = [tf_values.handle_data(tensor) for tensor in call.arguments.tensors.values()]
        xla = tf_xla.in_xla_context()
        outline = repr((call.specs, contents, call.keywords, call.arguments.structure, xla))
        traced, result, _ = self._traces.get(
            (outline, *map(by_value_or_identity, others)),
            # While `others` live, no other object has their identity.
            lambda: (*call.trace(self.kind), others),
            # What closes over a graph's tensors is of no use in another graph.
            keep=lambda entry: not entry[0].captures.is_symbolic,
        )
        return call, traced, result
