"""Traces the `inverse` argument, and has each of its random ops draw what the body's counterpart drew."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.cache import FrozenDict
from loopgrad._base.errors import LoopgradError, LoopgradValueError, UnsupportedError
from loopgrad._base.tensors import Values
from loopgrad._engines.loop import Options
from loopgrad._engines.recurrence.recurrence import Inverse, Recurrence
from loopgrad._ir import ops
from loopgrad._ir.keeping import Keeping
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._tracing.body import trace_step
from loopgrad._tracing.carries import Carry, TensorLeaf
from loopgrad._tracing.trace import TracedStep


class TracedInverse(NamedTuple):
    traced: TracedStep
    # What users call each slot of the carry.
    names: dict[str, str]
    # The slots that the body does not hand back as they are.
    changed: frozenset[str]

    def of(self, recurrence: Recurrence) -> Inverse:
        """For the carries that this loop would otherwise store."""
        names = FrozenDict({slot: self.names[slot] for slot in recurrence.checkpoint_specs})
        step = self.traced.step.without_effects(names)
        arrays = [slot for slot in names if slot in recurrence.dense or slot in recurrence.growing]
        for slot in (*arrays, *(s for s in names if recurrence.checkpoint_specs[s].dtype not in ops.PLAIN)):
            raise UnsupportedError(
                f"inverse cannot be checked on {names[slot]}, which is no tensor of numbers. A TensorArray "
                "may only be read, or else written once a step at the loop's counter. Leave inverse out."
            )
        for slot in sorted(step.inputs.intersection(self.changed).difference(names)):
            raise UnsupportedError(
                f"inverse reads {self.names[slot]}, which the body only writes, and which is not there in "
                "the backward pass. Put what it needs in another loop variable."
            )
        return Inverse(step, names)


def traced_inverse(
    call: Callable[[Values], Any], inverse: Any, carry: Carry, body: TracedStep, options: Options
) -> TracedInverse:
    """`call` calls the user's `inverse` on the tensors of a step."""
    if options.offload:
        raise LoopgradValueError(
            "With an inverse there are no checkpoints to offload. Pass only one of the two."
        )
    for name, (initial, _) in carry.changed_shapes().items():
        raise UnsupportedError(
            f"inverse needs a carry that keeps its shapes, but {name} changes from {initial}."
        )
    _refuse_state("The body", body)

    def step(values: Values) -> Values:
        result, own = call(values), copy.copy(carry)
        own.leaves = [copy.copy(leaf) for leaf in carry.leaves]
        for leaf in own.leaves:
            if isinstance(leaf, TensorLeaf):
                leaf.explicit, leaf.is_fixed = False, True
        try:
            outputs = own.accept(result)
        except LoopgradError as error:
            raise type(error)(str(error).replace("the body", "inverse")) from None
        for leaf, old in zip(own.leaves, carry.leaves):
            if leaf and leaf.specs() != old.specs():
                raise LoopgradValueError(
                    f"inverse returns {leaf.name} with shape {outputs[own.slots(leaf)[0]].shape}, but it has "
                    f"shape {old.specs()[0].shape}. Return the carry as it was before the step."
                )
        return outputs

    specs = {slot: spec for slot, spec in body.step.specs.items() if slot not in body.captures.externals}
    traced = trace_step(step, specs, body.captures, inverse, options.jit_compile is True, Keeping.NONE)
    _refuse_state("inverse", traced)
    program = matched(traced, body)
    names = {slot: leaf.name for leaf in carry.leaves if leaf for slot in carry.slots(leaf)}
    changed = frozenset(slot for slot in names if body.step.source_of(slot) != slot)
    return TracedInverse(replace(traced, step=replace(traced.step, program=program)), names, changed)


def _refuse_state(who: str, traced: TracedStep) -> None:
    for slot in traced.step.writes:
        name = traced.captures.name(slot)
        raise UnsupportedError(
            f"{who} writes {name}, which inverse cannot undo. Put the value in the carry, draw with "
            "tf.random in place of a generator or a Keras Dropout layer, or leave inverse out."
        )
    for node in traced.step.program.walk():
        if node.kind is ops.Kind.STORED:
            raise UnsupportedError(
                f"{who} runs a {node.type} op, whose results are stored for each step and cannot be had "
                "backwards. Pass them in with over, or leave inverse out."
            )


def matched(inverse: TracedStep, body: TracedStep) -> Program:
    """The inverse's program, with the body's sites.

    An inverse calls a shared function's draws in reverse, so order decides only among those that look alike.
    """
    pending, free = _draws(inverse), _draws(body)
    shared = {source.line_of(op) for op in pending.values()} & {source.line_of(op) for op in free.values()}

    def line(op: tf.Operation) -> str | None:
        return source.line_of(op) if source.line_of(op) in shared else None

    looks: list[Callable[[tf.Operation], Hashable]] = [
        lambda op: (line(op), _nearest_closure(op)) if line(op) else op,
        lambda op: line(op) or op,
        lambda op: None,
    ]
    sites = {}
    for look in looks:
        for site, op in list(pending.items()):
            alike = (s for s, other in free.items() if _kind(other) == _kind(op) and look(other) == look(op))
            if (found := next(alike, None)) is not None:
                sites[site] = found
                del pending[site], free[found]
    for op in pending.values():
        raise UnsupportedError(
            f"inverse draws at {source.line_of(op)}, but the body has no further {op.type} op of that shape. "
            "Make the same draws in both."
        )
    counted = {node.site for node in body.step.streams.values()}
    return _with_sites(inverse.step.program, sites, counted)


def _draws(traced: TracedStep) -> dict[int, tf.Operation]:
    """Also those that nothing uses, which may be there to keep the order. One with a seed needs no match."""
    return dict(sorted(traced.trace.draws.items()))


def _kind(op: tf.Operation) -> Hashable:
    return op.type, tf.TensorSpec(op.outputs[0].shape, op.outputs[0].dtype)


def _nearest_closure(draw: tf.Operation) -> int | None:
    """The identity of the closure that is fewest ops away, such as a layer's kernel."""
    closures = {inner.op: id(outer) for outer, inner in draw.graph.captures}
    reached = [draw]
    for op in reached:
        if op in closures:
            return closures[op]
        near = [t.op for t in op.inputs] + [other for t in op.outputs for other in t.consumers()]
        reached += [other for other in dict.fromkeys(near) if other not in reached]
    return None


def _with_sites(program: Program, sites: dict[int, int], counted: set[int]) -> Program:
    def rewrite(node: Node) -> list[Node]:
        if node.kind is Kind.DRAW and node.site in sites:
            return [replace(node, site=sites[node.site], is_counted=sites[node.site] in counted)]
        return [replace(node, bodies=tuple(_with_sites(b, sites, counted) for b in node.bodies))]

    return program.rewritten(rewrite)
