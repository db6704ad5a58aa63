"""Cuts a function at each result that it also computes others from, such as features beside their score.

The results of one op are independent to a tape, which would find no gradient of the score with respect to the
features. So each stage becomes an op of its own, and takes the earlier results as inputs.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Values, is_inexact
from loopgrad._base.tf_private import tf_graphs
from loopgrad._tracing import reader
from loopgrad._tracing.reader import View
from loopgrad._tracing.trace import TracedStep


def with_cuts(results: Values) -> Values:
    """Put a marked op between each of these results of the function being traced and all that uses it."""
    graph, results = tf.compat.v1.get_default_graph(), dict(results)
    for place, (slot, tensor) in enumerate(results.items()):
        is_made_here = tf.is_symbolic_tensor(tensor) and tensor.graph is graph and tensor.op.inputs
        is_differentiable = is_made_here and is_inexact(tensor.dtype)
        if is_differentiable and len(results) > 1 and tensor.consumers():
            results[slot] = tf.identity(tensor, f"{Mark.CUT.value}_{place}_")
            tf_graphs.reroute(tensor, results[slot])
    return results


def earlier_slot(slot: str) -> str:
    """Name the input under which a later stage takes this result."""
    return f"{slot} earlier"


def _cuts(view: View) -> Values:
    """Find the cut behind each result that has one, in the order in which they are computed."""
    found: dict[tf.Operation, str] = {}
    for place, (slot, tensor) in enumerate(view.outputs.items()):
        while tensor.op.type == "Identity" and f"{Mark.CUT.value}_{place}_" not in tensor.op.name:
            tensor = tensor.op.inputs[0]
        if tensor.op.type == "Identity":
            found[tensor.op] = slot
    return {found[op]: _input_for(op) for op in reader.ancestors(found, set()) if op in found}


def _input_for(cut: tf.Operation) -> tf.Tensor:
    """Pick the result itself, which gradient functions read, unless its op has to run for other reasons."""
    maker = cut.inputs[0].op
    return cut.outputs[0] if len(maker.outputs) > 1 or reader.may_have_effects(maker) else cut.inputs[0]


def _taking(cuts: Values, view: View) -> None:
    view.inputs |= {earlier_slot(slot): tensor for slot, tensor in cuts.items()}


class Stage(NamedTuple):
    traced: TracedStep
    # The result at which it ends, if others are computed from that.
    cut: Values

    def reading_its_result(self, pulled: TracedStep) -> TracedStep:
        """Have its gradient take that result as an input, so that a second derivative passes through it."""
        taking = functools.partial(_taking, self.cut)
        return pulled.derive(("taking", *self.cut), taking, orders=0)[0] if self.cut else pulled


def stages(traced: TracedStep) -> Iterator[Stage]:
    """Yield steps that share out the results among them. Each may take those of the ones before it."""
    cuts = {} if traced.step.order else _cuts(traced.view())

    def build(earlier: tuple[str, ...], own: tuple[str, ...], view: View) -> None:
        _taking({slot: cuts[slot] for slot in earlier}, view)
        view.outputs = {slot: view.outputs[slot] for slot in own}

    groups = [*((slot,) for slot in cuts), tuple(slot for slot in traced.step.outputs if slot not in cuts)]
    for number, own in enumerate(filter(None, groups)):
        how = tuple(cuts)[:number], own
        if own == traced.step.outputs:
            yield Stage(traced, {})
        else:
            stage, _ = traced.derive(("stage", how), functools.partial(build, *how), orders=0)
            yield Stage(stage, {slot: cuts[slot] for slot in own if slot in cuts})
