"""Gives a program known shapes, with a symbol for each unknown length, and makes constants of its shapes.

Unknown lengths that meet in an op are taken to be equal, and none is taken to be 0 or 1. That is a guess. But
each op that stays pure has the shapes that are found here whenever its inputs do. So code that is derived
from the result is right once a run has checked the shapes of its inputs.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import are_known
from loopgrad._ir import ops
from loopgrad._ir.axes import axes_of
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program, constant_node
from loopgrad._ir.symbols import Symbols
from loopgrad._transforms import inference
from loopgrad._transforms.inference import FOLDED_ENTRIES

Shape = tuple[int, ...] | None

# These are exact on symbols in any operand, and these in the first.
_ON_ANY = {
    *(
        "Abs",
        "BroadcastArgs",
        "BroadcastGradientArgs",
        "Cast",
        "ConcatV2",
        "DynamicStitch",
        "Identity",
        "Mul",
    ),
    *("OnesLike", "Pack", "Select", "SelectV2", "ZerosLike"),
}
_ON_FIRST = {
    "ExpandDims",
    "GatherV2",
    "Prod",
    "Reshape",
    "Slice",
    "Squeeze",
    "StridedSlice",
    "Transpose",
    "Unpack",
}
# An axis that these need whole keeps its length.
KEEP_SHAPES = {
    *("Cholesky", "Cumprod", "Cumsum", "FFT", "FFT2D", "IFFT", "IFFT2D", "LogSoftmax", "MatrixBandPart"),
    *("MatrixSetDiagV3", "ReverseV2", "Roll", "Select", "Softmax", "SoftmaxCrossEntropyWithLogits"),
    *("SparseSoftmaxCrossEntropyWithLogits", "EnsureShape"),
}
# The lengths of their results are those of their inputs or entries of an operand, or else products of those.
_MULTIPLY = {
    *("BroadcastTo", "ExpandDims", "Fill", "GatherNd", "GatherV2", "OneHot", "RandomUniform", "Reshape"),
    *("ScatterNd", "Squeeze", "StatelessRandomUniformV2", "Tile", "UnsortedSegmentSum", "Pack"),
}


class Sample:
    """The shapes and small integers of a program."""

    def __init__(self, source: Program) -> None:
        self.source = source
        # A product of symbols may be an int64 here, although the program has an int32.
        self._values: dict[str, np.ndarray] = {}
        self._shapes: dict[str, Shape] = {}
        # The integers whose values rest on no guess, and the scalars that have a symbol.
        self.certain, self.scalars = set[str](), dict[str, int]()
        # The least of two lengths, by the names of those. A vectorized product asks whether it is 1.
        self._minima: dict[str, tuple[str, ...]] = {}
        self._inexact, self._fresh = set[Node](), dict[Any, int]()
        constants: list[Any] = [
            source.constant(n.outputs[0]) for n in source.nodes if n.type == "Const" and _is_small(n)
        ]
        lengths = (n for spec in source.value_specs.values() if spec.shape.rank for n in spec.shape if n)
        self.symbols = Symbols([*lengths, *(int(n) for value in constants for n in np.ravel(value))])
        for name, spec in zip(source.inputs, source.specs):
            self._shapes[name] = self._completed(spec.shape, None, False)
        for node in source.nodes:
            self._visit(node)

    @functools.cached_property
    def program(self) -> Program:
        """The program with those shapes. A constant that rests on a guess waits for what it came from."""

        def rewrite(node: Node) -> list[Node]:
            if node.type != "Const" and node.outputs and all(name in self._values for name in node.outputs):
                makers = (self.source.producers.get(name) for name in node.inputs)
                waits = () if node.outputs[0] in self.certain else tuple(n.name for n in makers if n)
                constants = [constant_node(name, self._values[name]) for name in node.outputs]
                names = [node.name, *node.outputs[1:]]
                return [replace(each, name=name, controls=waits) for each, name in zip(constants, names)]
            node = replace(node, specs=tuple(map(self._spec, node.outputs)))
            is_idle = node.type == "Sum" and self._shapes[node.inputs[1]] == (0,)
            if is_idle or (node.type == "EnsureShape" and node.specs[0] == self._spec(node.inputs[0])):
                return [replace(node, type="Identity", attrs=FrozenDict(), inputs=node.inputs[:1])]
            return [replace(node, attrs=FrozenDict()) if node.type == "Reshape" else node]

        return replace(self.source.rewritten(rewrite), specs=tuple(map(self._spec, self.source.inputs)))

    @functools.cached_property
    def inexact(self) -> set[str]:
        """The names of the ops whose shapes do not follow from those of their inputs."""
        wide = {name for name, x in self._values.items() if x.dtype != self._spec(name).dtype.as_numpy_dtype}
        takers = (node for node in self.source.nodes if not wide.isdisjoint(node.inputs))
        others = (node for node in takers if node.type not in ("Reshape", "UnsortedSegmentSum"))
        return {node.name for node in (*self._inexact, *others)}

    @functools.cached_property
    def of_guessed_rank(self) -> set[str]:
        """The values whose number of axes may be another at run time."""
        found = set[str]()
        for node in self.source.nodes:
            has_open_axes = ops.has(node, ops.REDUCES) and node.inputs[1] not in self.certain
            is_guess = node in self._inexact or (has_open_axes and not node.flag("keep_dims"))
            if is_guess or not found.isdisjoint(node.inputs):
                found.update(name for name, spec in zip(node.outputs, node.specs) if spec.shape.rank is None)
        return found

    def narrow_numbers(self, names: Iterable[str]) -> set[int]:
        """Collect the entries of these values that have to fit an int32 at run time."""
        values = (self._values[x] for x in names if x in self._values and self._spec(x).dtype == tf.int32)
        return {int(number) for value in values for number in value.flat if self.symbols.within(number)}

    def above_one(self, names: Iterable[str]) -> set[int]:
        """Collect the lengths that these values have taken to be more than 1."""
        operands = (self._values[x] for name in names for x in self._minima.get(name, ()))
        return {int(number) for number in operands if self.symbols.within(number)}

    def is_folded(self, name: str) -> bool:
        return name in self._values or name in self._minima

    def _spec(self, name: str) -> tf.TensorSpec:
        return tf.TensorSpec(self._shapes[name], self.source.value_specs[name].dtype)

    def _visit(self, node: Node) -> None:
        if self.symbols.primes:
            self._unify_inputs(node)
        # Floats are computed only from constants. XLA picks its code by them, as for the power 2.
        is_constant = _is_small(node, ops.FULL) and self.certain.issuperset(node.inputs)
        values = self._folded(node) if node.kind is Kind.PURE and (is_constant or _is_small(node)) else None
        if values is not None:
            self._values |= dict(zip(node.outputs, values))
            self._shapes |= {name: value.shape for name, value in zip(node.outputs, values)}
            is_measure = ops.has(node, ops.MEASURES)
            is_known = are_known(self.source.specs_of(node.inputs))
            if is_known if is_measure else self.certain.issuperset(node.inputs):
                self.certain.update(node.outputs)
            return
        if are_known((*node.specs, *self.source.specs_of(node.inputs))):
            self._shapes |= {name: tuple(spec.shape) for name, spec in zip(node.outputs, node.specs)}
            return
        if node.type == "Where" and (mask := self._shapes[node.inputs[0]]):  # Most entries may be chosen.
            self._shapes[node.outputs[0]] = self.symbols.new(near=math.prod(mask)), len(mask)
            self._inexact.add(node)
            return
        found = (
            None
            if node.kind is Kind.NESTED or not node.inputs
            else inference.inferred(self._key(node), bool(self.symbols.primes))
        )
        is_exact = found is not None and self._is_exact(node, found)
        for name, spec, shape in zip(node.outputs, node.specs, found or [None] * len(node.outputs)):
            self._shapes[name] = self._completed(spec.shape, shape, is_exact)
        if not is_exact:
            self._inexact.add(node)

    def _completed(self, known: tf.TensorShape, found: tf.TensorShape | None, is_exact: bool) -> Shape:
        """Fill in the unknown lengths. Where `found` is only a guess, equal guesses get equal symbols."""
        if known.rank is None and (found is None or found.rank is None):
            return None
        found = known if found is None or found.rank is None else found

        def length(given: int | None, guess: int | None) -> int:
            if given is not None or guess is None:
                return self.symbols.new() if given is None else given
            if is_exact or self.symbols.within(guess):
                return guess
            return self._fresh.setdefault(guess, self._fresh.get(guess) or self.symbols.new())

        return tuple(map(length, known if known.rank is not None else [None] * found.rank, found))

    def _key(self, node: Node) -> inference.Call:
        values = (self._values.get(name) for name in node.inputs)
        given = tuple(None if value is None else value.tobytes() for value in values)
        dtypes = (getattr(self._values.get(name), "dtype", self._spec(name).dtype) for name in node.inputs)
        specs = tuple(tf.TensorSpec(self._shapes[name], dtype) for name, dtype in zip(node.inputs, dtypes))
        return node.type, node.attr_bytes, specs, given

    def _alone(self, node: Node, results: Any) -> Program:
        """Make a program of one node, whose results have these shapes."""
        constants = [constant_node(name, self._values[name]) for name in node.inputs if name in self._values]
        specs = tuple(tf.TensorSpec(shape, spec.dtype) for shape, spec in zip(results, node.specs))
        return Program.of(
            [*constants, replace(node, specs=specs)], node.inputs, map(self._spec, node.inputs), ()
        )

    def _is_exact(self, node: Node, found: list[tf.TensorShape]) -> bool:
        if not all(shape.is_fully_defined() for shape in found):
            return False
        # Without its axes, it also drops an unknown length that turns out to be 1.
        is_open = node.type == "Squeeze" and not node.attrs["squeeze_dims"].list.i
        if is_open and not are_known(self.source.specs_of(node.inputs)):
            return False
        operands = [*(self._shapes[name] or () for name in node.inputs), *map(self._values.get, node.inputs)]
        if not any(self.symbols.within(each) for each in operands if each is not None):
            self.symbols.avoid(length for shape in found for length in shape)
            return not any(self.symbols.within(list(shape)) for shape in found)
        if node.type in KEEP_SHAPES | _MULTIPLY | {"IdentityN"} or ops.has(
            node, ops.ELEMENTWISE | ops.REDUCES
        ):
            return True
        if node.type in ("MatrixDiagV3", "MatrixDiagPartV3"):
            sides = (found[0] if node.type == "MatrixDiagV3" else self._spec(node.inputs[0]).shape)[-2:]
            return sides[0] == sides[1] and np.array_equal(self._values.get(node.inputs[1], 1), 0)
        program = self._alone(node, found)
        if (axes := axes_of(program.nodes[-1], program)) is None:
            return False
        # Then no unknown length is cut, padded or added to.
        shapes = [*program.shapes(node.inputs), *found]
        pairs = (
            pair
            for labels, shape in zip((*axes.inputs, *axes.outputs), shapes)
            for pair in zip(labels, shape)
        )
        values = (self._values.get(name, ()) for i, name in enumerate(node.inputs) if i != axes.shape)
        is_whole = any(label is None and self.symbols.within(length) for label, length in pairs)
        return not (is_whole or any(map(self.symbols.within, values)))

    def _unify_inputs(self, node: Node) -> None:
        """Take the lengths to be equal that the op needs to be, unless one of them is 1."""
        shapes = [self._shapes[name] for name in node.inputs]
        if any(shape is None for shape in shapes):
            return
        if node.type == "Reshape" and np.all((wanted := self._values.get(node.inputs[1], np.array(0))) > 0):
            self._unify(math.prod(shapes[0] or ()), math.prod(wanted.tolist()))
        if node.type in ("BroadcastArgs", "BroadcastGradientArgs", "BroadcastTo"):
            first = 1 if node.type == "BroadcastTo" else 0

            def lengths() -> list[Any]:
                values = (self._values.get(name, np.zeros(0)).tolist() for name in node.inputs[first:])
                return [*(self._shapes[name] for name in node.inputs[:first]), *values]

            labels: Any = [range(-len(each), 0) for each in lengths()]
        else:

            def lengths() -> list[Any]:
                return [self._shapes[name] for name in node.inputs]

            rank = max((len(each) for each in lengths()), default=0)
            results = [[None] * rank if spec.shape.rank is None else spec.shape for spec in node.specs]
            is_plain = ops.has(node, ops.ELEMENTWISE) or node.type in KEEP_SHAPES - {"Select"}
            is_paired = len(shapes) > 1 and not ops.has(node, ops.RESHAPES | ops.REDUCES | ops.INDEXES)
            if node.type == "SoftmaxCrossEntropyWithLogits" or node.type == "GatherV2":
                batch = 2 if node.type != "GatherV2" else max(node.attrs["batch_dims"].i, 0)
                labels = [range(batch)] * 2
            elif is_paired and (is_plain or all(spec.shape.rank is not None for spec in node.specs)):
                program = self._alone(node, results)
                labels = axes.inputs if (axes := axes_of(program.nodes[-1], program)) else ()
            else:
                return
        places: dict[Any, tuple[int, int]] = {}
        for i, each in enumerate(labels):
            for axis, label in enumerate(each):
                if label is not None and lengths()[i][axis] != 1:
                    j, other = places.setdefault(label, (i, axis))
                    self._unify(lengths()[i][axis], lengths()[j][other])

    def _unify(self, first: int, second: int) -> None:
        common = math.gcd(first, second) or 1
        pair = first // common, second // common
        for prime, number in pair, pair[::-1]:
            if prime in self.symbols.primes and number > 1:
                self._replace(prime, number)
                return

    def _replace(self, prime: int, number: int) -> None:
        def replaced(old: int) -> int:
            return replaced(old // prime) * number if old and old % prime == 0 else old

        self._shapes = {name: shape and tuple(map(replaced, shape)) for name, shape in self._shapes.items()}
        self.scalars = {name: replaced(old) for name, old in self.scalars.items()}
        self._fresh = {guess: replaced(old) for guess, old in self._fresh.items()}
        for name in [x for x in self._values.keys() - self.certain if self._values[x].dtype.kind == "i"]:
            old = self._values[name]
            new = np.array([replaced(int(n)) for n in old.flat], np.int64).reshape(old.shape)
            self._values[name] = _narrowed(new, self._spec(name).dtype)

    def _folded(self, node: Node) -> list[np.ndarray] | None:
        if node.type == "Const":
            return [np.asarray(self.source.constant(node.outputs[0]))]
        if node.type in ops.SHAPES:
            if any(self._shapes[name] is None for name in node.inputs):
                return None
            measure: Any = {"Rank": len, "Size": math.prod}.get(node.type, list)
            return self._fitting([measure(self._shapes[name]) for name in node.inputs], node)
        if (
            node.type == "Pack"
            and node.specs[0].dtype in ops.INDEX
            and all(self._shapes[name] == () for name in node.inputs)
        ):
            for name in (n for n in node.inputs if n not in self._values and n not in self.scalars):
                self.scalars[name] = self.symbols.new()
            return self._fitting(
                [[self._values.get(name, self.scalars.get(name)) for name in node.inputs]], node
            )
        if node.type == "Equal" and node.inputs[0] in self._minima and self._values.get(node.inputs[1]) == 1:
            return [np.array(any(self._values[name] == 1 for name in self._minima[node.inputs[0]]))]
        if not node.inputs or any(name not in self._values for name in node.inputs):
            return None
        given = [self._values[name] for name in node.inputs]
        symbolic = [bool(self.symbols.within(value)) for value in given]
        if node.type == "Minimum" and any(symbolic) and all(x.ndim == 0 and x > 0 for x in given):
            self._minima[node.outputs[0]] = node.inputs
        if any(symbolic) and not self._is_exact_on_symbols(node, given, symbolic):
            return None
        if node.type == "BroadcastGradientArgs":
            found = _summed_axes(*given)
        else:
            found = inference.evaluated(self._key(node), any(symbolic))
        if found is None or (not any(symbolic) and any(map(self.symbols.within, found))):
            return None
        integers = (n for value in found if value.dtype.kind == "i" for n in value.flat)
        self.symbols.avoid(self.symbols.factors(n)[0] for n in integers)
        return [_narrowed(value, spec.dtype) for value, spec in zip(found, node.specs)]

    def _fitting(self, values: list[Any], node: Node) -> list[np.ndarray] | None:
        """Make arrays of lengths. One without symbols that overflows is left to do so at run time."""
        if any(np.any(np.abs(np.array(value, float)) >= 2.0**62) for value in values):
            return None
        found = [_narrowed(np.array(value, np.int64), spec.dtype) for value, spec in zip(values, node.specs)]
        fits = (
            x.dtype == spec.dtype.as_numpy_dtype or self.symbols.within(x)
            for x, spec in zip(found, node.specs)
        )
        return found if all(fits) else None

    def _is_exact_on_symbols(self, node: Node, given: list[np.ndarray], symbolic: list[bool]) -> bool:
        if node.type in ("Cast", "Mul", "Prod"):
            wide = [np.abs(value.astype(float)) for value in given]
            greatest = (
                np.prod(np.maximum(wide[0], 1)) if node.type == "Prod" else np.max(math.prod(wide), initial=0)
            )
            if node.specs[0].dtype == tf.bool or greatest >= 2.0**62:
                return False
        if node.type == "Max":  # Of the lengths of the tensors that a vectorized map is given.
            for number in given[0].flat:
                self._unify(int(number), int(given[0].max()))
            return len(set(self._values[node.inputs[0]].flat) - {1}) == 1
        if node.type in ("Maximum", "Minimum") and np.array_equal(given[0], given[1]):
            return True
        if node.type == "Min" and len(set(given[0].flat)) == 1:
            return True
        if node.type == "Sub":
            pairs = zip(*(value.flat for value in np.broadcast_arrays(given[0], given[1])))
            return not symbolic[1] and not any(
                second and self.symbols.within(first) for first, second in pairs
            )
        if node.type == "FloorDiv":
            return bool(np.all(given[1] > 0) and np.all(given[0] % given[1] == 0))
        if node.type in ("Less", "Maximum"):  # No length is less than 1.
            is_bound = np.all(given[1] <= 1) and np.all(given[0] > -self.symbols.primes[0])
            return bool(is_bound and not symbolic[1])
        if node.type in ("Fill", "Split"):
            return not symbolic[0]
        return node.type in _ON_ANY or (node.type in _ON_FIRST and not any(symbolic[1:]))


def _is_small(node: Node, dtypes: frozenset[tf.DType] = ops.INDEX | ops.BOOL) -> bool:
    """Tell whether an op's results may be shapes, axes or what they are computed from."""
    is_small = all((spec.shape.num_elements() or 0) <= FOLDED_ENTRIES for spec in node.specs)
    return bool(node.specs) and is_small and all(spec.dtype in dtypes for spec in node.specs)


def _summed_axes(*shapes: np.ndarray) -> list[np.ndarray] | None:
    """Compute `BroadcastGradientArgs`, which TensorFlow does not do while tracing."""
    first, second = (
        np.pad(shape, (max(map(len, shapes)) - len(shape), 0), constant_values=1) for shape in shapes
    )
    if np.any((first != second) & (first != 1) & (second != 1)):
        return None
    return [
        np.flatnonzero((x == 1) & (not np.array_equal(shapes[0], shapes[1]))).astype(x.dtype)
        for x in (first, second)
    ]


def _narrowed(value: np.ndarray, dtype: tf.DType) -> np.ndarray:
    """Give an array its dtype, if it fits."""
    return (
        value.astype(dtype.as_numpy_dtype)
        if dtype != tf.int32 or np.all(np.abs(value) <= dtype.max)
        else value
    )
