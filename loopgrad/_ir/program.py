"""A traced graph as plain data: immutable, free of tensors, and identified by its content."""

import enum
import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.notes import Mark
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind


class Gradient(enum.Enum):
    """Where an op's gradient comes from."""

    BUILT_IN = "TensorFlow's registry"
    TRUSTED = "code of loopgrad's or of TensorFlow's that gives the true derivative"
    CUSTOM = "the user's code, which may do anything with the cotangent"
    COMPOSED = "loopgrad's, for ops in which the user's gradients have a part"

    @property
    def is_custom(self) -> bool:
        return self in (Gradient.CUSTOM, Gradient.COMPOSED)


class Cut(NamedTuple):
    """An axis of a tensor that is taken in slices. Its length is 0 if only a run will tell."""

    axis: int
    length: int


@dataclass(frozen=True)
class Split:
    """How a `SPLIT` node runs its bodies: one for a whole slice, and one for a short last slice if any.

    The bodies take the node's inputs, the results that are reduced as far as they have come, and the first
    unit of their slice and its size. Where lengths are unknown there is one body, and the node's last inputs
    are the number of units, the size, and the shape of each result.
    """

    # Each axis that is cut has so many equal units, and a slice has `size` of them. Unknown is 0.
    units: int
    size: int
    # For each input, how it is cut. For each output, how it is joined, or else the reduction that gives it.
    cuts: tuple[Cut | None, ...]
    joins: tuple[Cut | str, ...]
    # Whether the one output is added in place to a last input, which the bodies do not take.
    adds: bool = False
    # How many slices a graph may work on at once. They are added up in order all the same.
    in_flight: int = 1
    # The outputs whose reductions go on from an input, each with that input's position.
    starts: tuple[tuple[int, int], ...] = ()


@dataclass(frozen=True, eq=False)
class Node:
    """One op. Values go by their tensors' names; an input or output that nothing needs is ""."""

    name: str
    type: str
    kind: Kind
    attrs: FrozenDict[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    specs: tuple[tf.TensorSpec, ...]
    device: str = ""
    controls: tuple[str, ...] = ()
    bodies: tuple["Program", ...] = ()
    # Numbers the draws and stored ops of one body, alike in all its derivatives. For a loop that draws, it
    # is the depth.
    site: int = 0
    # For a draw that was given a seed, these take the place of its site. A `POSITION` has its draw's.
    seeds: tuple[int, int] | None = None
    # Whether a draw gives the numbers of the plain loop's op, which it computes from the number of its run.
    is_counted: bool = False
    # The generator that a stateless random op names.
    algorithm: int | None = None
    # Whether a gradient function made the op, and whether its effects have happened already.
    derived: bool = False
    effects_done: bool = False
    gradient: Gradient = Gradient.BUILT_IN
    # The old-style functions that it calls, which a graph must be given before the op.
    functions: tuple[Any, ...] = ()
    # For a call of one of loopgrad's compiled kernels, the function that its body was read from.
    kernel: Any = None
    split: Split | None = None

    @functools.cached_property
    def has_effects(self) -> bool:
        """Whether the op matters even if nothing uses its results."""
        own = self.kind in (Kind.WRITE, Kind.STORED, Kind.KEPT, Kind.ONCE)
        return own or any(node.has_effects for body in self.bodies for node in body.nodes)

    @functools.cached_property
    def changes_state(self) -> bool:
        """Whether it matters even when its effects are done, because later steps see what it leaves."""
        own = self.kind is Kind.WRITE or (self.kind is Kind.STORED and not self.derived)
        return own or any(node.changes_state for body in self.bodies for node in body.nodes)

    @property
    def is_seeded(self) -> bool:
        """Whether it is a random op with a state of its own, which a seed makes repeatable."""
        is_random = self.kind in (Kind.DRAW, Kind.STORED) and "seed2" in self.attrs
        return is_random and bool(self.attrs["seed"].i or self.attrs["seed2"].i)

    @property
    def log_dtype(self) -> tf.DType:
        """The dtype of a stored op's log. Strings hold any results, but a GPU can hold the positions."""
        return tf.int64 if self.seeds else tf.string

    @property
    def is_own_check(self) -> bool:
        return self.type == "Assert" and Mark.CHECK.is_on(self)

    @property
    def is_compiled_call(self) -> bool:
        return self.type in (ops.PIECE, ops.ISOLATED) or self.flag("_XlaMustCompile")

    @property
    def attr_bytes(self) -> tuple[tuple[str, bytes], ...]:
        """The attributes in a form that can be part of a key."""
        return tuple(
            (name, x.SerializeToString(deterministic=True)) for name, x in sorted(self.attrs.items())
        )

    def flag(self, name: str) -> bool:
        return name in self.attrs and self.attrs[name].b

    @property
    def arguments(self) -> tuple[str, ...]:
        """The inputs that go to the bodies."""
        return self.inputs[1:] if ops.has(self, ops.BRANCH) else self.inputs


def plain_node(
    name: str, op_type: str, inputs: Sequence[str], spec: Any, kind: Kind = Kind.PURE, **attrs: Any
) -> Node:
    """Make an op with one output, which has the op's name. TensorFlow infers its dtype attributes."""
    return Node(name, op_type, kind, FrozenDict(attrs), tuple(inputs), (name,), (spec,))


def constant_node(name: str, value: np.ndarray) -> Node:
    tensor, attr = tf.make_tensor_proto(value), tf.compat.v1.AttrValue
    spec = tf.TensorSpec(value.shape, tensor.dtype)
    return plain_node(name, "Const", (), spec, dtype=attr(type=tensor.dtype), value=attr(tensor=tensor))


def cast_node(name: str, operand: str, spec: tf.TensorSpec) -> Node:
    return plain_node(
        name, "Cast", [operand], spec, DstT=tf.compat.v1.AttrValue(type=spec.dtype.as_datatype_enum)
    )


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _hash_attr(attr: Any) -> str:
    return hashlib.blake2b(attr.SerializeToString(deterministic=True), digest_size=16).hexdigest()


def _spec_key(spec: tf.TensorSpec) -> tuple[Any, ...]:
    return spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape.as_list())


@dataclass(frozen=True, eq=False)
class Program:
    """Nodes in an order that they may run in. `labels` name the inputs independently of the graph."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    specs: tuple[tf.TensorSpec, ...]
    outputs: tuple[str, ...]
    # What shape inference knew of the content of variant values, by their names.
    handle_data: FrozenDict[str, Any] = field(default_factory=FrozenDict)

    @classmethod
    def of(
        cls, nodes: Iterable[Node], inputs: Sequence[str], specs: Any, outputs: Iterable[str]
    ) -> "Program":
        """Make a program whose inputs have their names as labels."""
        return cls(tuple(nodes), tuple(inputs), tuple(inputs), tuple(specs), tuple(outputs))

    def taking(self, names: Iterable[str], labels: Iterable[str], specs: Iterable[Any]) -> "Program":
        """Add inputs to the program."""
        new = replace(self, inputs=(*self.inputs, *names), labels=(*self.labels, *labels))
        return replace(new, specs=(*self.specs, *specs))

    def holder(self, op_type: str, inputs: Iterable[str], outputs: Sequence[str], bodies: Any) -> Node:
        """Make a node that computes some of the program's values by running `bodies`."""
        values = tuple(inputs), tuple(outputs), self.specs_of(outputs)
        return Node(f"{outputs[:1]} {op_type}", op_type, Kind.NESTED, FrozenDict(), *values, bodies=bodies)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def rewritten(self, rewrite: Callable[[Node], Iterable[Node]]) -> "Program":
        """The program with `rewrite(node)` in place of each of its own nodes."""
        nodes = tuple(new for node in self.nodes for new in rewrite(node))
        return self if nodes == self.nodes else replace(self, nodes=nodes)

    def walk(self) -> Iterator[Node]:
        """Every node, nested ones included."""
        return (node for node, _ in self.walk_with_owners())

    def walk_with_owners(self) -> Iterator[tuple[Node, "Program"]]:
        """Every node with the program that holds it, in which its inputs' names have their meaning."""
        for node in self.nodes:
            yield node, self
            for body in node.bodies:
                yield from body.walk_with_owners()

    @functools.cached_property
    def used(self) -> frozenset[str]:
        return frozenset(self.outputs).union(*(node.inputs for node in self.nodes)) - {""}

    @functools.cached_property
    def producers(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs if name}

    @functools.cached_property
    def value_specs(self) -> dict[str, tf.TensorSpec]:
        made = {name: spec for node in self.nodes for name, spec in zip(node.outputs, node.specs)}
        return made | dict(zip(self.inputs, self.specs))

    @functools.cached_property
    def _sources(self) -> dict[str, str]:
        sources: dict[str, str] = {}
        for node in self.nodes:
            for index, name in enumerate(node.outputs):
                if name and (source := _handed_on(node, index, self)):
                    sources[name] = sources.get(source, source)
        return sources

    def source(self, name: str, through: Collection[str] = ()) -> str:
        """Find the first name of a value that is handed on with its gradient, or `through` such ops."""
        name = self._sources.get(name, name)
        while (node := self.producers.get(name)) is not None and node.type in through:
            name = node.inputs[node.outputs.index(name) if node.type == "IdentityN" else node.type == "Split"]
            name = self._sources.get(name, name)
        return name

    def maker(self, name: str, through: Collection[str] = ()) -> Node | None:
        """Find the node that computes the `source` of a value. An input has none."""
        return self.producers.get(self.source(name, through))

    @functools.cached_property
    def origins(self) -> dict[str, int]:
        """For each value that is only an input handed on, that input's position."""
        inputs = {name: position for position, name in enumerate(self.inputs)}
        return inputs | {name: inputs[source] for name, source in self._sources.items() if source in inputs}

    def named(self, labels: Collection[str]) -> set[str]:
        """Give the names of the inputs that have these labels."""
        return {name for name, label in zip(self.inputs, self.labels) if label in labels}

    def after(self, names: Iterable[str], stop: frozenset[str] = frozenset()) -> set[str]:
        """Find these values and all that are computed from them, except by ops with the traits `stop`."""
        found = set(names)
        for node in self.nodes:
            if not (found.isdisjoint(node.inputs) or ops.has(node, stop)):
                found.update(filter(None, node.outputs))
        return found

    def before(self, names: Iterable[str], stop: frozenset[str] = frozenset()) -> set[str]:
        """Find these values and all that they are computed from, except by ops with the traits `stop`."""
        found = set(names) - {""}
        for node in reversed(self.nodes):
            if not (found.isdisjoint(node.outputs) or ops.has(node, stop)):
                found.update(filter(None, node.inputs))
        return found

    def specs_of(self, names: Iterable[str]) -> tuple[tf.TensorSpec, ...]:
        return tuple(self.value_specs[name] for name in names)

    def shapes(self, names: Iterable[str]) -> list[tf.TensorShape]:
        return [self.value_specs[name].shape for name in names]

    @functools.cached_property
    def writes(self) -> frozenset[int]:
        """The positions of the inputs that are variables which the program changes."""
        return self._written(lambda node: True, lambda body: body.writes)

    @functools.cached_property
    def overwrites(self) -> frozenset[int]:
        """Those of them that it does not merely add to, or subtract from."""
        return self._written(lambda node: not ops.has(node, ops.INCREMENTS), lambda body: body.overwrites)

    @functools.cached_property
    def replaces(self) -> frozenset[int]:
        """Find those that it writes as a whole, and not only in some rows or entries."""
        partial = "ResourceScatter", "ResourceStridedSlice"
        return self._written(lambda node: not node.type.startswith(partial), lambda body: body.replaces)

    def _written(
        self, counts: Callable[[Node], bool], within: Callable[["Program"], frozenset[int]]
    ) -> frozenset[int]:
        handles = [node.inputs[0] for node in self.nodes if node.kind is Kind.WRITE and counts(node)]
        handles += [node.arguments[i] for node in self.nodes for body in node.bodies for i in within(body)]
        if not all(handle in self.origins for handle in handles):
            raise UnsupportedError(
                "The body picks at run time which variable to write. Write to each in its own tf.cond branch."
            )
        return frozenset(self.origins[handle] for handle in handles)

    def content(self, ignored: frozenset[str] = frozenset()) -> dict[str, str]:
        """A hash of how each value is computed, which no op name enters, nor the `ignored` constants."""
        hashes = {"": ""}
        known = {name: _hash_attr(data) for name, data in self.handle_data.items()}
        for name, label, spec in zip(self.inputs, self.labels, self.specs):
            hashes[name] = _hash(label, _spec_key(spec), known.get(name))
        history = ""
        for node in self.nodes:
            attrs = [(k, _hash_attr(v)) for k, v in sorted(node.attrs.items()) if node.name not in ignored]
            own = _hash(
                node.type,
                attrs,
                [hashes[name] for name in node.inputs],
                [(body.by_position if node.split else body).digest for body in node.bodies],
                [_spec_key(spec) for spec in node.specs],
                [known.get(name) for name in node.outputs],
                [_hash_attr(function.definition) for function in node.functions],
                (node.algorithm, node.site, node.seeds, node.is_counted, node.split),
                (node.device, node.gradient.name, node.derived and node.kind is Kind.STORED),
                # A read depends on the writes before it.
                history if node.kind is not Kind.PURE else "",
                len(hashes) if node.name in ignored else 0,
            )
            history = own if node.has_effects else history
            hashes[node.name] = own
            hashes |= {name: f"{own}:{index}" for index, name in enumerate(node.outputs) if name}
        return hashes

    @functools.cached_property
    def by_position(self) -> "Program":
        """The program with numbers for labels. Equal layers then share the kernel of their slices."""
        return replace(self, labels=tuple(map(str, range(len(self.inputs)))))

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        return self.content()

    def summary(self, hashes: Mapping[str, str]) -> str:
        """A hash of the whole. It has what only orders the ops too, and the inputs that nothing uses."""
        controls = ([hashes[name] for name in node.controls if name in hashes] for node in self.nodes)
        nodes = [(hashes[n.name], n.derived, n.is_own_check, each) for n, each in zip(self.nodes, controls)]
        return _hash(nodes, *([hashes[name] for name in names] for names in (self.inputs, self.outputs)))

    @functools.cached_property
    def digest(self) -> str:
        return self.summary(self.hashes)

    def constant(self, name: str) -> np.ndarray | None:
        """The value of a constant or of a range of constants, which is the same for every call."""
        node = self.producers.get(name)
        if node is None or node.type not in ("Const", "Identity", "Range"):
            return None
        if node.type == "Const":
            return tf.make_ndarray(node.attrs["value"].tensor)
        values: list[Any] = [self.constant(operand) for operand in node.inputs]
        if any(value is None for value in values):
            return None
        return np.arange(*values, dtype=values[0].dtype) if node.type == "Range" else values[0]

    @functools.cached_property
    def has_custom_gradient(self) -> bool:
        return any(node.gradient.is_custom for node in self.walk())

    def uses(self, position: int) -> bool:
        return self.inputs[position] in self.used


def _handed_on(node: Node, index: int, program: Program) -> str | None:
    """The input that output `index` merely repeats, if any."""
    is_scalar = node.type == "Reshape" and node.specs[0].shape == program.shapes(node.inputs)[0] == []
    if (is_scalar or node.type in ("Identity", "IdentityN")) and node.gradient is Gradient.BUILT_IN:
        return node.inputs[index]
    if node.split:
        return None
    bodies = node.bodies[1:] if ops.has(node, ops.LOOP) else node.bodies
    positions = {body.origins.get(body.outputs[index]) for body in bodies}
    position = positions.pop() if len(positions) == 1 else None
    if position is None or (ops.has(node, ops.LOOP) and position != index):
        return None
    return node.arguments[position]
