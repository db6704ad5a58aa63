"""A traced graph as plain data: immutable, free of tensors, and identified by its content."""

import dataclasses
import enum
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._errors import UnsupportedError
from loopgrad._tracing.stateful import BRANCHES, CALLS, INCREMENTS, LOOPS, PASS_THROUGH, Kind

# Stands for a stored op on a second run: it reads the first run's results back.
RECALL = "Recall"


class Gradient(enum.Enum):
    """Where an op's gradient comes from."""

    BUILT_IN = "TensorFlow's registry"
    LOOPGRAD = "a loopgrad op that holds only built-in gradients"
    CUSTOM = "the user's code, which may do anything with the cotangent"


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One op. Values go by their tensors' names; an input or output that nothing needs is ""."""

    name: str
    type: str
    kind: Kind
    attrs: Mapping[str, Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    specs: tuple[tf.TensorSpec, ...]
    device: str = ""
    controls: tuple[str, ...] = ()
    bodies: tuple["Program", ...] = ()
    # Numbers the draws and stored ops of one body, alike in all its derivatives. For a loop that draws, it
    # is the depth.
    site: int = 0
    # For a draw that was given a seed, these take the place of its site.
    seeds: tuple[int, int] | None = None
    # The generator that a stateless random op names.
    algorithm: int | None = None
    # Whether a gradient function made the op, and whether its effects have happened already.
    derived: bool = False
    muted: bool = False
    gradient: Gradient = Gradient.BUILT_IN
    # The old-style functions that it calls, which a graph must be given before the op.
    functions: tuple[Any, ...] = ()

    @functools.cached_property
    def acts(self) -> bool:
        """Whether the op matters even if nothing uses its results."""
        own = self.kind in (Kind.WRITE, Kind.STORED, Kind.ONCE)
        return own or any(node.acts for body in self.bodies for node in body.nodes)

    @functools.cached_property
    def advances(self) -> bool:
        """Whether it matters even when muted, because later steps see the state that it leaves."""
        own = self.kind is Kind.WRITE or (self.kind is Kind.STORED and not self.derived)
        return own or any(node.advances for body in self.bodies for node in body.nodes)

    def flag(self, name: str) -> bool:
        return name in self.attrs and self.attrs[name].b

    @property
    def arguments(self) -> tuple[str, ...]:
        """The inputs that go to the bodies."""
        return self.inputs[1:] if self.type in BRANCHES else self.inputs


def _hash(*parts: object) -> str:
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).hexdigest()


def _hash_attr(attr: Any) -> str:
    return hashlib.blake2b(attr.SerializeToString(deterministic=True), digest_size=16).hexdigest()


def spec_key(spec: tf.TensorSpec) -> tuple[Any, ...]:
    return spec.dtype.name, None if spec.shape.rank is None else tuple(spec.shape.as_list())


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """Nodes in an order that they may run in. `labels` name the inputs independently of the graph."""

    nodes: tuple[Node, ...]
    inputs: tuple[str, ...]
    labels: tuple[str, ...]
    specs: tuple[tf.TensorSpec, ...]
    outputs: tuple[str, ...]
    # What shape inference knew of the content of variant values, by their names.
    handle_data: Mapping[str, Any] = dataclasses.field(default_factory=dict)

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
    def origins(self) -> dict[str, int]:
        """For each value that is only an input handed on, that input's position."""
        origins = {name: position for position, name in enumerate(self.inputs)}
        for node in self.nodes:
            for index, name in enumerate(node.outputs):
                source = _handed_on(node, index) if name else None
                if source is not None and source in origins:
                    origins[name] = origins[source]
        return origins

    @functools.cached_property
    def writes(self) -> frozenset[int]:
        """The positions of the inputs that are variables which the program changes."""
        return self._written(lambda node: True, lambda body: body.writes)

    @functools.cached_property
    def overwrites(self) -> frozenset[int]:
        """Those of them that it does not merely add to, or subtract from."""
        return self._written(lambda node: node.type not in INCREMENTS, lambda body: body.overwrites)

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
        hashes |= {
            name: _hash(label, spec_key(spec), known.get(name))
            for name, label, spec in zip(self.inputs, self.labels, self.specs)
        }
        history = ""
        for node in self.nodes:
            attrs = (
                [] if node.name in ignored else [(k, _hash_attr(v)) for k, v in sorted(node.attrs.items())]
            )
            own = _hash(
                node.type,
                attrs,
                [hashes[name] for name in node.inputs],
                [body.digest for body in node.bodies],
                [spec_key(spec) for spec in node.specs],
                [known.get(name) for name in node.outputs],
                [_hash_attr(function.definition) for function in node.functions],
                node.algorithm,
                (
                    node.site,
                    node.seeds,
                    node.device,
                    node.gradient.name,
                    node.derived and node.kind is Kind.STORED,
                ),
                # A read depends on the writes before it.
                history if node.kind is not Kind.PURE else "",
                len(hashes) if node.name in ignored else 0,
            )
            history = own if node.acts else history
            hashes[node.name] = own
            hashes |= {name: f"{own}:{index}" for index, name in enumerate(node.outputs) if name}
        return hashes

    @functools.cached_property
    def hashes(self) -> dict[str, str]:
        return self.content()

    def summary(self, hashes: Mapping[str, str]) -> str:
        """A hash of the whole. It has what only orders the ops too, and the inputs that nothing uses."""
        nodes = [
            (hashes[node.name], [hashes[name] for name in node.controls if name in hashes])
            for node in self.nodes
        ]
        return _hash(nodes, *([hashes[name] for name in names] for names in (self.inputs, self.outputs)))

    @functools.cached_property
    def digest(self) -> str:
        return self.summary(self.hashes)

    def pruned(self, needed: Iterable[int], mute: bool = False) -> "Program":
        """Only what the outputs at `needed` and the effects take. `mute` drops the effects too.

        Differentiating a conditional or a loop adds outputs to it for good, so this has to reach inside.
        """
        outputs = _only(self.outputs, set(needed))
        live, kept = set(outputs), []
        for node in reversed(self.nodes):
            muted = mute or node.muted
            wanted = {index for index, name in enumerate(node.outputs) if name and name in live}
            if wanted or (node.advances if muted else node.acts or node.name in live):
                node = _pruned_nested(node, wanted, muted) if node.bodies else _muted(node) if muted else node
                if node.type == "IdentityN":
                    node = dataclasses.replace(node, inputs=_only(node.inputs, wanted))
                # What it waits for may stand for assertions, as a `tf.group` of them does.
                live.update(node.inputs, () if muted or node.derived else node.controls)
                kept.append(node)
        return dataclasses.replace(self, nodes=tuple(reversed(kept)), outputs=outputs)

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

    def has(self, gradient: Gradient) -> bool:
        return any(node.gradient is gradient for node in self.walk())

    def uses(self, position: int) -> bool:
        return self.inputs[position] in self.used


def _only(names: Sequence[str], kept: set[int]) -> tuple[str, ...]:
    return tuple(name if index in kept else "" for index, name in enumerate(names))


def _handed_on(node: Node, index: int) -> str | None:
    """The input that output `index` merely repeats, if any."""
    if node.type in ("Identity", "IdentityN") and node.gradient is Gradient.BUILT_IN:
        return node.inputs[index]
    bodies = node.bodies[1:] if node.type in LOOPS else node.bodies
    positions = {body.origins.get(body.outputs[index]) for body in bodies}
    position = positions.pop() if len(positions) == 1 else None
    if position is None or (node.type in LOOPS and position != index):
        return None
    return node.arguments[position]


def _muted(node: Node) -> Node:
    if node.type in PASS_THROUGH:
        return dataclasses.replace(node, type="Identity", kind=Kind.PURE, attrs={}, inputs=node.inputs[:1])
    if node.kind is Kind.STORED and node.derived:
        raise UnsupportedError(
            f"A custom gradient in the body runs the stateful op {node.type}, so it cannot be differentiated "
            "again. Make the op stateless (tf.numpy_function takes stateful=False)."
        )
    if node.kind is Kind.STORED:
        return dataclasses.replace(node, type=RECALL, attrs={}, inputs=())
    return node


def _pruned_nested(node: Node, wanted: set[int], muted: bool) -> Node:
    def used_by(bodies: Sequence[Program]) -> set[int]:
        return {i for i in range(len(node.arguments)) if any(body.uses(i) for body in bodies)}

    if node.type in LOOPS:
        cond = node.bodies[0].pruned([0], muted)
        used = wanted | used_by([cond])
        while not (more := used_by([body := node.bodies[1].pruned(used, muted)])) <= used:
            used |= more
        bodies, wanted = (cond, body), used
    else:
        bodies = tuple(body.pruned(wanted, muted) for body in node.bodies)  # type: ignore[assignment]
        used = used_by(bodies)
    selector = () if node.type in CALLS | LOOPS else node.inputs[:1]
    return dataclasses.replace(
        node,
        bodies=bodies,
        inputs=selector + _only(node.arguments, used),
        outputs=_only(node.outputs, wanted),
    )
