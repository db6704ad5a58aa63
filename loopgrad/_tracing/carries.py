"""The carry of a loop: its leaves as flat tensors, and shape invariants found by tracing to a fixed point."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._base.errors import LoopgradTypeError, LoopgradValueError
from loopgrad._base.tensors import Values, as_tensor, leaves_with_names, spec_of
from loopgrad._base.tf_private import tf_values
from loopgrad._tracing.arrays import ArrayLeaf


@dataclass
class TensorLeaf:
    name: str
    spec: tf.TensorSpec
    # Whether the user gave the shape, and whether to hold it wherever the body merely loses track of it.
    explicit: bool = False
    is_fixed: bool = False
    # What is known of a variant's content. As for tf.while_loop, the body must not change that.
    handle_data: Any = None

    def specs(self) -> list[tf.TensorSpec]:
        return [self.spec]

    def pack(self, tensors: Sequence[tf.Tensor]) -> Any:
        if self.handle_data is not None and tf.is_symbolic_tensor(tensors[0]):
            tf_values.set_handle_data(tensors[0], self.handle_data)
        return tensors[0]

    def unpack(self, value: Any) -> list[tf.Tensor]:
        if isinstance(value, bool | int | float | complex):
            value = tf.convert_to_tensor(value, dtype_hint=self.spec.dtype)
        return [as_tensor(self.name, value)]

    def accept(self, value: Any) -> list[tf.Tensor]:
        """The body's new value for this leaf. The invariant widens until it holds."""
        (tensor,) = self.unpack(value)
        if tensor.dtype != self.spec.dtype:
            raise LoopgradTypeError(
                f"{self.name} enters the body as {self.spec} and leaves it as {spec_of(tensor)}. A carry "
                f"must keep its dtype: start it as {tensor.dtype.name}, or tf.cast the result to "
                f"{self.spec.dtype.name}."
            )
        old, new = self.spec.shape, tensor.shape
        if new.is_subtype_of(old):
            return [tensor]
        if new.is_compatible_with(old) and (new.rank is None or self.explicit or self.is_fixed):
            return [tf.ensure_shape(tensor, old)]
        if self.explicit:
            raise LoopgradValueError(
                f"{self.name} leaves the body with shape {new}, against its shape invariant {old}. "
                "Loosen the invariant, or leave shape_invariants out to have it derived."
            )
        self.spec = tf.TensorSpec(old.most_specific_compatible_shape(new), tensor.dtype)
        return [tensor]


@dataclass
class CompositeLeaf:
    """A ragged or sparse tensor, or an extension type."""

    name: str
    spec: tf.TypeSpec

    def specs(self) -> list[tf.TensorSpec]:
        return tf.nest.flatten(self.spec, expand_composites=True)

    def pack(self, tensors: Sequence[tf.Tensor]) -> Any:
        return tf.nest.pack_sequence_as(self.spec, list(tensors), expand_composites=True)

    def unpack(self, value: Any) -> list[tf.Tensor]:
        return tf.nest.flatten(value, expand_composites=True)

    def accept(self, value: Any) -> list[tf.Tensor]:
        new = tf.type_spec_from_value(value)
        common = self.spec.most_specific_common_supertype([new])
        if common is None:
            raise LoopgradTypeError(
                f"{self.name} enters the body as {self.spec} and leaves it as {new}. A carry must keep "
                "its type."
            )
        self.spec = common
        return self.unpack(value)


def _is_composite(value: Any) -> bool:
    is_dense = isinstance(value, tf.Variable | tf_values.WeakTensor)
    return isinstance(value, tf_values.CompositeTensor) and not is_dense


class Carry:
    """A nest of tensors, TensorArrays, composite tensors and Nones, under the slots c0, c1 and so on."""

    def __init__(self, initial: Any, root: str, invariants: Any = None) -> None:
        self.structure, self.root = tf.nest.map_structure(lambda _: None, initial), root
        self.leaves: list[Any] = []
        self.values: list[Any] = []
        for (name, value), invariant in zip(leaves_with_names(initial, root), self._each(invariants)):
            leaf: Any = None
            if isinstance(value, tf.TensorArray):
                leaf = ArrayLeaf(name, value)
            elif _is_composite(value):
                leaf = CompositeLeaf(name, tf.type_spec_from_value(value))
            elif value is not None:
                value = as_tensor(name, value)
                leaf = _tensor_leaf(name, value, invariant)
            self.leaves.append(leaf)
            self.values.append(value)

    def _each(self, invariants: Any) -> list[Any]:
        if invariants is None:
            return [None] * len(tf.nest.flatten(self.structure))
        try:
            return tf_values.flatten_up_to(self.structure, invariants, check_types=False)
        except (TypeError, ValueError) as error:
            raise LoopgradValueError(
                f"shape_invariants is {invariants!r}, which lacks the structure of {self.root}. "
                "Give it that structure, or leave it out to have the shapes derived."
            ) from error

    def slots(self, leaf: Any) -> list[str]:
        position = next(i for i, other in enumerate(self.leaves) if other is leaf)
        return [f"c{position}" + (f".{part}" if part else "") for part in range(len(leaf.specs()))]

    def _flat(self, parts: Any) -> dict[str, Any]:
        """`parts(leaf, position)` for each leaf, by slot."""
        present = [(leaf, i) for i, leaf in enumerate(self.leaves) if leaf is not None]
        return {slot: part for leaf, i in present for slot, part in zip(self.slots(leaf), parts(leaf, i))}

    def specs(self) -> dict[str, tf.TensorSpec]:
        return self._flat(lambda leaf, _: leaf.specs())

    def initial(self) -> Values:
        return self._flat(lambda leaf, i: leaf.unpack(self.values[i]))

    def pack(self, values: Values) -> Any:
        leaves = [leaf and leaf.pack([values[slot] for slot in self.slots(leaf)]) for leaf in self.leaves]
        return tf.nest.pack_sequence_as(self.structure, leaves)

    def accept(self, result: Any) -> Values:
        """The carry that the body returned, as flat tensors."""
        old = [leaf.name for leaf in self.leaves if leaf]
        new = {name: value for name, value in leaves_with_names(result, self.root) if value is not None}
        if _places(self.structure, self.leaves) != _places(result, tf.nest.flatten(result)):
            specs = tf.nest.pack_sequence_as(self.structure, [leaf and leaf.spec for leaf in self.leaves])
            found = tf.nest.map_structure(lambda x: spec_of(x) if tf.is_tensor(x) else x, result)
            differing = ", ".join(sorted(set(old).symmetric_difference(new))) or self.root
            raise LoopgradTypeError(
                f"The carry's structure changes at {differing}: it enters the body as {specs} and leaves "
                f"it as {found}. Return the structure that {self.root} has."
            )
        values = tf.nest.flatten(result)
        return self._flat(lambda leaf, i: leaf.accept(values[i]))

    def changed_shapes(self) -> dict[str, tuple[tf.TensorShape, tf.TensorShape]]:
        """The initial shape and the invariant of each tensor whose shape may change."""
        tensors = ((x, t.shape) for x, t in zip(self.leaves, self.values) if isinstance(x, TensorLeaf))
        changed = ((leaf, first) for leaf, first in tensors if not leaf.spec.shape.is_subtype_of(first))
        return {leaf.name: (first, leaf.spec.shape) for leaf, first in changed}

    def fix_shapes(self) -> None:
        """Start again, and take an unknown length to mean that the body lost a shape, not changed it."""
        for leaf, value in zip(self.leaves, self.values):
            if isinstance(leaf, TensorLeaf) and not leaf.explicit:
                leaf.spec, leaf.is_fixed = spec_of(value), True


def _places(nest: Any, leaves: Sequence[Any]) -> Any:
    """An outline of `nest` in which lists and tuples, named or not, look alike."""

    def outline(node: Any) -> Any:
        if isinstance(node, list | tuple):
            return [outline(item) for item in node]
        if isinstance(node, dict):
            return {key: outline(item) for key, item in node.items()}
        return tf.nest.flatten(node) if tf.nest.is_nested(node) else node

    return outline(tf.nest.pack_sequence_as(nest, [leaf is None for leaf in leaves]))


def _tensor_leaf(name: str, tensor: tf.Tensor, invariant: Any) -> TensorLeaf:
    if invariant is None:
        return TensorLeaf(name, spec_of(tensor), handle_data=tf_values.handle_data(tensor))
    shape = tf.TensorShape(invariant.shape if isinstance(invariant, tf.TensorSpec) else invariant)
    if not shape.is_compatible_with(tensor.shape):
        raise LoopgradValueError(
            f"{name} has shape {tensor.shape}, against its shape invariant {shape}. Loosen the invariant, "
            "or leave shape_invariants out to have it derived."
        )
    return TensorLeaf(name, tf.TensorSpec(shape, tensor.dtype), explicit=True)
