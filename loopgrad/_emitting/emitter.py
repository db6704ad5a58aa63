"""What engines write steps with."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from loopgrad._base import tensor_lists
from loopgrad._base.target import Target
from loopgrad._base.tensors import Values
from loopgrad._emitting import draws, nodes, streams
from loopgrad._emitting.frame import Effects, Frame, Handle, Prints
from loopgrad._ir import ops
from loopgrad._ir.step import INDEX, Step, cursor_slot, log_slot
from loopgrad._xla import passes
from loopgrad._xla.passes import Mode


class Emitter:
    """For one kernel. A step is lowered once, however often it is written."""

    def __init__(
        self, mode: Mode, target: Target, steps_in_flight: int = 1, wanted: Mode = Mode.GRAPH
    ) -> None:
        """`mode` says how the kernel runs, and `wanted` asks for further passes."""
        self.mode, self.target, self.xla, self.wanted = mode, target, Mode.XLA in mode, wanted
        self.guarded = self.xla and Mode.GUARDED in wanted
        self.steps_in_flight = 1 if self.xla else steps_in_flight
        self._lowered = functools.cache(passes.lowered)

    def first_effects(self, steps: Sequence[Step], inputs: Values, checked: bool) -> Effects:
        """What `steps` hand from one run to the next, as it is before the first."""
        sites = {site: node for step in steps for site, node in step.logs.items()}
        is_checked = (checked or self.guarded) and self.mode == Mode.COMPILED
        written = ((site, node.log_dtype) for site, node in sites.items() if node.type != ops.RECALL)
        return Effects(
            variables={slot: inputs[slot] for step in steps for slot in step.writes},
            logs={(log_slot(site), dtype.name): tensor_lists.empty(dtype) for site, dtype in written},
            cursors={cursor_slot(site): tf.constant(0) for site in sites},
            checks_passed=(tf.constant(True),) if is_checked else (),
            prints=(Prints.none(),) if is_checked and any(step.prints for step in steps) else (),
        )

    def run(
        self, step: Step, inputs: Values, effects: Effects, mode: Mode = Mode.GRAPH
    ) -> tuple[Values, Effects]:
        """Write the step into the current graph. `mode` adds to the kernel's own."""
        mode |= self.mode | (Mode.CHECKED if effects.checks_passed else Mode.GRAPH)
        program = self._lowered(step.program, mode | self.wanted, self.target)
        keys = {slot: draws.fold(inputs[slot], inputs.get(INDEX, 0), "step") for slot in step.keys}
        keys |= {slot: streams.at(inputs[slot], inputs.get(INDEX, 0)) for slot in step.streams}
        kept = {slot: tf.zeros(spec.shape, spec.dtype) for slot, spec in step.kept.items()}
        frame = Frame(inputs, effects._replace(kept=kept), keys, self.xla)
        arguments = [Handle(slot) if slot in step.handles else inputs.get(slot) for slot in program.labels]
        outputs = nodes.emit(program, arguments, frame)
        frame.update(prints=tuple(each._replace(steps=each.steps + 1) for each in frame.effects.prints))
        results = {slot: value for slot, name, value in zip(step.outputs, program.outputs, outputs) if name}
        return results | frame.effects.kept, frame.effects._replace(kept={})
