"""A step run once, as an op that keeps only its inputs. Its gradient is such an op too."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from loopgrad._base.target import Target
from loopgrad._base.tensors import Values, among, is_inexact
from loopgrad._emitting.emitter import Emitter
from loopgrad._emitting.loops import computed_together
from loopgrad._ir import ops
from loopgrad._ir.program import Program
from loopgrad._ir.step import Step
from loopgrad._runtime.bind import bind, followed, may_be_differentiated
from loopgrad._runtime.compiling import Request
from loopgrad._runtime.kernel import kernel_for
from loopgrad._runtime.plan import Engine, Operands, Plan, Results, commit, host_scope
from loopgrad._tracing.constants import FEW_ENTRIES
from loopgrad._tracing.derivatives import Given, pull_back
from loopgrad._tracing.stages import Stage, earlier_slot, stages
from loopgrad._tracing.trace import TracedStep
from loopgrad._xla.passes import Mode


@dataclass(frozen=True)
class Application(Engine):
    step: Step
    loops = False

    @property
    def repeats(self) -> bool:
        """Whether it repeats earlier work, which optimizers must not notice."""
        return self.step.order > 0

    @property
    def steps(self) -> tuple[Step, ...]:
        return (self.step,)

    def emit(self, operands: Operands, emitter: Emitter) -> Results:
        inputs = operands.values
        if self.repeats and emitter.xla:
            positions = _positions(self.step.program)
            if hidden := {s: t for s, t in inputs.items() if is_inexact(t.dtype) and s not in positions}:
                inputs = inputs | dict(zip(hidden, computed_together([*hidden.values()], is_native=True)))
        outputs, effects = emitter.run(self.step, inputs, emitter.first_effects(self.steps, inputs, False))
        return Results(outputs) if self.repeats else Results.of(outputs, effects)


def _positions(program: Program) -> set[str]:
    """The small inputs that may make an index. XLA aborts on a constant index from behind a barrier."""
    counts = (n for n in program.nodes if n.bodies or any(spec.dtype.is_integer for spec in n.specs))
    needed = program.before((name for node in counts for name in node.outputs), ops.MEASURES)
    inputs = zip(program.inputs, program.labels, program.specs)
    small = ((n, s) for n, s, spec in inputs if 0 < (spec.shape.num_elements() or 0) <= FEW_ENTRIES)
    return {slot for name, slot in small if name in needed}


def compute(traced: TracedStep, inputs: Values, name: str) -> Results:
    """The step's results, with no gradient."""
    engine, operands = Application(traced.step), Operands(inputs)
    request = Request(leader=Mode.XLA if traced.trace.xla else None)
    with traced.captures.waiting(), host_scope(traced.step):
        plan = Plan.of(engine, operands, Target.current(), request, name, engine.repeats)
        return kernel_for(plan)(operands)


def with_plain_draws(traced: TracedStep, inputs: Values) -> tuple[TracedStep, Values]:
    """Have a function that runs once draw what it would in the caller's graph. The keys join its inputs."""
    storing = traced.with_plain_draws(in_callers_graph=True)
    return storing, (inputs | traced.stream_keys()) if storing is traced else inputs


def apply(traced: TracedStep, inputs: Values, name: str) -> Values:
    """The step's differentiable outputs, once the variables that it writes have been written."""

    def backward(
        stage: Stage, inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]
    ) -> Values:
        known = {earlier_slot(slot) if slot in stage.cut else slot: t for slot, t in kept.outputs.items()}
        inputs = inputs | kept.logs | known
        return pulled_back(stage.traced, inputs, cotangents, wanted, name, stage.reading_its_result)

    if not traced.step.order:
        traced, inputs = with_plain_draws(traced, inputs)
    step, outputs, inputs = traced.step, Values(), traced.complete(inputs)
    with host_scope(step):
        results = compute(traced, inputs, name)
        for stage in stages(traced) if may_be_differentiated(inputs) else ():
            taken = among({earlier_slot(slot): t for slot, t in outputs.items()}, stage.traced.step.specs)
            own, pull = stage.traced.step.outputs, functools.partial(backward, stage)
            # A tape does not follow a result that depends on nothing which it watches.
            reached = stage.traced.reached(followed(inputs | taken))
            slots, kept = [slot for slot in own if slot in reached], [*step.kept, *stage.cut]
            bound = bind(inputs | taken, results, slots, pull, kept=kept, gradient=step.gradient)
            outputs |= {slot: bound.outputs[slot] for slot in own}
    return commit([traced], inputs, results._replace(outputs=results.outputs | outputs))


def pulled_back(
    traced: TracedStep,
    inputs: Values,
    cotangents: Values,
    wanted: frozenset[str],
    name: str,
    adapt: Callable[[TracedStep], TracedStep] = lambda pulled: pulled,
) -> Values:
    """The gradients of the `wanted` inputs, by running the step again."""
    pulled, parts = pull_back(traced, [Given(slot) for slot in sorted(cotangents)], wanted, sparse=wanted)
    if not parts:
        return {}
    given = {traced.step.cotangent_slot(slot): cotangent for slot, cotangent in cotangents.items()}
    gradients = apply(adapt(pulled), inputs | given, name)
    return {part.source: gradients[part.slot] for part in parts}
