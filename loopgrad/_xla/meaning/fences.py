"""Keeps XLA from merging one floating-point op with the next.

Its simplifier makes `x / (y * z)` of `x / y / z`, and its code generator rounds `a * b + c` only once. Each
such merger can move an overflow, an underflow or an exact cancellation. A fence between the two ops hides the
first from both. tests/lowering/test_arithmetic.py tries the pairs of ops, on TensorFlow 2.18 and 2.22.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import FrozenDict
from loopgrad._base.tensors import is_inexact
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node, Program, constant_node, plain_node

# Ops that only move entries, and across which XLA may still merge two others.
_MOVING = {
    *("BroadcastTo", "Cast", "Conj", "EnsureShape", "ExpandDims", "Identity", "Neg", "PreventGradient"),
    *("Reshape", "ReverseV2", "Slice", "Snapshot", "Split", "SplitV", "Squeeze", "StopGradient"),
    *("StridedSlice", "Tile", "Transpose", "Unpack", ops.KEEP),
}
_SUMS = {"Add", "AddN", "AddV2", "BiasAdd", "Sub"}
_QUOTIENTS = {"Div", "DivNoNan", "Inv", "RealDiv", "Reciprocal", "Xdivy"}
_PRODUCTS = {"Mul", "MulNoNan", "Square"}
# XLA writes each of these with a multiplication last.
_ENDS_IN_PRODUCT = _PRODUCTS | {"Mean", "Pow", "SigmoidGrad", "SquaredDifference", "TanhGrad"}
# It has rules for a product of two results of one of these.
_POWERS = {"Abs", "Exp", "Pow", "Rsqrt", "Sqrt"}
# No rule of a quotient, a power or a root looks into any of these.
_OPAQUE = _SUMS | {"Const", "GatherV2", "Input", "SelectV2", "Sum", ops.BARRIER}
# The values of larger constants are not looked at.
_FEW_ENTRIES = 4096


def fenced(program: Program, given: Mapping[str, Any] | None = None) -> Program:
    """Put a fence wherever XLA might merge two ops. `given` has the inputs whose values XLA knows."""
    return program.rewritten(_Fencing(program, given or {}).rewrite)


class _Fencing:
    def __init__(self, program: Program, given: Mapping[str, Any]) -> None:
        self.program, self.doubled = program, set[str]()
        # The values that XLA knows, each with its value where loopgrad knows that too.
        self.known = dict(given)
        for node in program.nodes:
            is_given = node.type in ("Const", "OnesLike") or ops.has(node, ops.MEASURES | ops.ZERO)
            if is_given or (node.inputs and all(name in self.known for name in node.inputs)):
                is_small = node.type == "Const" and sizes.entries(node.specs[0]) <= _FEW_ENTRIES
                value = self.known[node.inputs[0]] if node.type == "Identity" else None
                value = program.constant(node.outputs[0]) if is_small else value
                self.known |= dict.fromkeys(node.outputs, value)

    def rewrite(self, node: Node) -> list[Node]:
        if node.bodies and not node.is_compiled_call:
            return [replace(node, bodies=tuple(self._within(node, body) for body in node.bodies))]
        # TensorFlow itself adds up the parts of a gradient in no fixed order.
        is_free = node.type not in _RULES or (node.derived and node.type == "AddN")
        if is_free or not is_inexact(self.program.value_specs[node.inputs[0]].dtype):
            return [node]
        if node.type == "Mul" and (sums := self._by_doubling(node)):
            return sums
        needs = _RULES[node.type](self, *node.inputs)
        loose = {name: i for i, name in enumerate(node.inputs) if needs(name) and name not in self.known}
        fences = {name: f"{node.name} fence {i}" for name, i in loose.items()}
        specs = self.program.value_specs
        nodes = [plain_node(new, ops.FENCE, [old], specs[old]) for old, new in fences.items()]
        inputs = [fences.get(name, name) for name in node.inputs]
        if node.type in _QUOTIENTS and len(inputs) == 2 and self._is_inverted(*node.inputs):
            nodes += self._varying_denominator(node, *inputs)
            inputs[1] = nodes[-1].name
        return [*nodes, replace(node, inputs=tuple(inputs))] if nodes else [node]

    def _within(self, node: Node, body: Program) -> Program:
        """Fence a body. XLA may move a constant into a branch or a loop."""
        step = node.bodies[-1]
        pairs = enumerate(zip(body.inputs, node.arguments))
        outputs = step.outputs if ops.has(node, ops.LOOP) else ()
        moving = {i for i, name in enumerate(outputs) if name and step.origins.get(name) != i}
        fixed = (pair for i, pair in pairs if i not in moving)
        known = {inner: self.known[outer] for inner, outer in fixed if outer in self.known}
        return fenced(body, known)

    def _type(self, name: str) -> str:
        """Give the type of the op that computes the entries of a value."""
        maker = self.program.maker(name, _MOVING)
        if maker and maker.type == "ReadVariableOp":  # One that the program writes may hold a product.
            return "Mul" if self.program.origins.get(maker.inputs[0]) in self.program.writes else "Input"
        return "Input" if maker is None else "AddV2" if maker.name in self.doubled else maker.type

    def _has(self, name: str, traits: frozenset[str]) -> bool:
        return bool(ops.facts_of(self._type(name)).traits & traits)

    def _by_doubling(self, node: Node) -> list[Node] | None:
        """Write a product with 2 or 4 as sums, which round and overflow alike, and need no fence."""
        for constant, x in (node.inputs, node.inputs[::-1]):
            value, spec = self.known.get(constant), node.specs[0]
            is_doubling = value is not None and value.ndim == 0 and value in (2, 4) and spec.dtype in ops.FULL
            if is_doubling and self._type(x) not in _ENDS_IN_PRODUCT | _QUOTIENTS:
                self.doubled.add(node.name)
                twice = [plain_node(f"{node.name} twice", "AddV2", [x, x], spec)] * int(value == 4)
                x = twice[0].name if twice else x
                return [*twice, replace(node, type="AddV2", attrs=FrozenDict(), inputs=(x, x))]
        return None

    def _has_constant(self, name: str, types: Collection[str]) -> bool:
        """Tell whether a value varies, and comes from an op of these types that has a constant operand."""
        maker = self.program.maker(name, _MOVING)
        if maker is None or name in self.known or self._type(name) not in types or maker.name in self.doubled:
            return False
        return any(operand in self.known for operand in maker.inputs)

    def _is_scaled(self, name: str) -> bool:
        return self._has_constant(name, {"Mean", "Mul", "MulNoNan", *_QUOTIENTS})

    def _is_doubled(self, name: str) -> bool:
        """Tell whether a value is twice another, as in a square's gradient. That factor may move."""
        maker = self.program.maker(name, _MOVING)
        factors = maker.inputs if maker and maker.type == "Mul" else ()
        return any(np.all(self.known.get(factor) == 2) for factor in factors)

    def _is_broadcast(self, name: str, operands: Sequence[str]) -> bool:
        """Tell whether an op on these operands may repeat the entries of a value."""
        shape = functools.reduce(tf.broadcast_static_shape, self.program.shapes(operands))
        own = self.program.value_specs[name].shape
        if not shape.is_fully_defined() or own.num_elements() != shape.num_elements():
            return True
        maker = self.program.maker(name, _MOVING - {"BroadcastTo", "Tile"})
        return maker is not None and maker.type in ("BroadcastTo", "Fill", "Tile")

    def terms(self, *terms: str) -> Callable[[str], bool]:
        """XLA would fuse a product into the sum, and add the constants of `(x + c) + d` first."""
        shifts = any(name in self.known for name in terms)

        def is_shifted(name: str) -> bool:
            return self._has_constant(name, _SUMS) or self._has(name, ops.RANDOM)

        return lambda x: self._type(x) in _ENDS_IN_PRODUCT or self._is_scaled(x) or (shifts and is_shifted(x))

    def factors(self, *factors: str) -> Callable[[str], bool]:
        """XLA would multiply constants and scalars first, and make `exp(x + y)` of `exp(x) * exp(y)`."""
        makers = set(map(self._type, factors))
        if len(makers) == 1 and makers <= _POWERS:
            return lambda _: True
        joins = any(x in self.known or self._is_broadcast(x, factors) for x in factors)
        joins = joins or all(map(self._is_scaled, factors))
        return lambda x: (
            joins and (self._has(x, ops.PRODUCT) or (self._is_scaled(x) and not self._is_doubled(x)))
        )

    def operands(self, *_: str) -> Callable[[str], bool]:
        """XLA would make one division or power of two, and `abs(x)` of `sqrt(x * x)`."""
        return lambda name: self._type(name) not in _OPAQUE

    def _is_inverted(self, numerator: str, denominator: str) -> bool:
        """Tell whether XLA would multiply by an inexact reciprocal, as for a constant or a broadcast."""
        value, dtype = self.known.get(denominator), self.program.value_specs[denominator].dtype
        if value is not None and dtype.is_floating:
            fractions, exponents = np.frexp(np.abs(np.asarray(value, float)))
            return not np.all((fractions == 0.5) & (np.abs(exponents) < math.frexp(float(dtype.max))[1] - 2))
        return denominator in self.known or self._is_broadcast(denominator, [numerator, denominator])

    def _varying_denominator(self, node: Node, numerator: str, denominator: str) -> list[Node]:
        """Take the numerator where that is NaN. The quotient is too, unless it is defined for zero."""
        name = f"{node.name} denominator"
        nodes = [plain_node(f"{name} nan", "NotEqual", [numerator, numerator], self._like(node.inputs[0]))]
        if node.type == "DivNoNan":
            nodes.append(constant_node(f"{name} zero", np.zeros([], node.specs[0].dtype.as_numpy_dtype)))
            operands = [denominator, f"{name} zero"]
            nodes.append(plain_node(f"{name} nonzero", "NotEqual", operands, self._like(node.inputs[1])))
            operands = [f"{name} nan", f"{name} nonzero"]
            nodes.append(plain_node(f"{name} taken", "LogicalAnd", operands, self._like(node.outputs[0])))
        return [*nodes, plain_node(name, "SelectV2", [nodes[-1].name, numerator, denominator], node.specs[0])]

    def _like(self, name: str) -> tf.TensorSpec:
        return tf.TensorSpec(self.program.value_specs[name].shape, tf.bool)


_RULES: dict[str, Callable[..., Callable[[str], bool]]] = {
    **dict.fromkeys((*_SUMS, "SquaredDifference"), _Fencing.terms),
    **dict.fromkeys(_PRODUCTS, _Fencing.factors),
    **dict.fromkeys((*_QUOTIENTS, "Pow", "Rsqrt", "Sqrt"), _Fencing.operands),
}
