"""Tells whether a step's gradient is linear in its cotangent.

A true gradient always is, but a custom one need not be: gradient clipping is the usual example. The
forward-pass gradient and the second derivative of a scan both rest on linearity.
"""

import enum
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._base.tensors import is_differentiable, is_inexact
from loopgrad._ir import ops
from loopgrad._ir.program import Gradient, Node, Program
from loopgrad._ir.step import Step


class Degree(enum.Flag):
    """The kinds of term in a value, as a function of the cotangent."""

    ZERO = 0
    CONSTANT = 1
    LINEAR = 2
    OTHER = 4


def is_linear(step: Step, pulled: Step) -> bool:
    """Whether `pulled`, the vector-Jacobian product of `step`, is sure to be linear in its cotangents."""
    if not step.program.has_custom_gradient:
        return True
    cotangents = {step.cotangent_slot(slot) for slot in step.outputs}
    degrees = [Degree.LINEAR if slot in cotangents else Degree.CONSTANT for slot in pulled.specs]
    gradients = {slot for slot, spec in pulled.output_specs.items() if is_differentiable(spec.dtype)}
    gradients -= {name for slot in step.specs for name in step.count_slots(slot)}
    results = zip(pulled.outputs, _degrees(pulled.program, degrees))
    return all(degree in Degree.LINEAR for slot, degree in results if slot in gradients)


def _degrees(program: Program, inputs: Sequence[Degree]) -> list[Degree]:
    degrees = {"": Degree.ZERO, **dict(zip(program.inputs, inputs))}
    for node in program.nodes:
        found = [degrees[name] for name in node.inputs]
        if node.derived and node.gradient is Gradient.CUSTOM and any(map(_moves, found)):
            # Its own derivative is the user's to say, and need not be its transpose.
            results = [Degree.OTHER] * len(node.outputs)
        elif node.bodies:
            results = _nested(node, found)
        elif node.type in ("IdentityN", "XlaOptimizationBarrier"):
            results = found
        else:
            results = [_degree(node, found, program)] * len(node.outputs)
        degrees |= {name: degree for name, degree in zip(node.outputs, results) if name}
    return [degrees[name] for name in program.outputs]


def _moves(degree: Degree) -> bool:
    return degree not in Degree.CONSTANT


def _union(degrees: Sequence[Degree]) -> Degree:
    union = Degree.ZERO
    for degree in degrees:
        union |= degree
    return union


def _nested(node: Node, inputs: list[Degree]) -> list[Degree]:
    if ops.has(node, ops.LOOP):
        while (grown := [a | b for a, b in zip(inputs, _degrees(node.bodies[1], inputs))]) != inputs:
            inputs = grown
        selector, results = _degrees(node.bodies[0], inputs)[0], inputs
    else:
        selector, inputs = (inputs[0], inputs[1:]) if ops.has(node, ops.BRANCH) else (Degree.ZERO, inputs)
        results = [_union(found) for found in zip(*(_degrees(body, inputs) for body in node.bodies))]
    return [Degree.OTHER] * len(node.outputs) if _moves(selector) else results


def _degree(node: Node, inputs: list[Degree], program: Program) -> Degree:
    if ops.has(node, ops.ZERO) or (node.type == "Const" and _is_zero(node)):
        return Degree.ZERO
    if ops.has(node, ops.MEASURES):
        return Degree.CONSTANT
    dtypes = [program.value_specs[name].dtype for name in node.inputs]
    exact = [dtype.is_integer or dtype.is_bool for dtype in dtypes]
    moving = [position for position, degree in enumerate(inputs) if _moves(degree)]
    if any(exact[position] for position in moving):
        return Degree.OTHER
    if ops.has(node, ops.ADDITIVE) and not all(exact):
        return _union([degree for degree, is_exact in zip(inputs, exact) if not is_exact])
    if not moving:
        return Degree.CONSTANT
    keeps_degree = ops.has(node, ops.MULTILINEAR) or ops.facts_of(node.type).linear_in == moving[0]
    if len(moving) == 1 and keeps_degree:
        return inputs[moving[0]]
    return Degree.OTHER


def _is_zero(node: Node) -> bool:
    dtype = node.specs[0].dtype
    return is_inexact(dtype) and not tf.make_ndarray(node.attrs["value"].tensor).any()
