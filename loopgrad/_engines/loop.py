"""What every kind of loop is made of: engines that say what to run, and an op that runs them as planned."""

import abc
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from loopgrad._base.target import Target
from loopgrad._base.tensors import Values, is_inexact
from loopgrad._engines.stores import Pool
from loopgrad._runtime.bind import Backward
from loopgrad._runtime.compiling import Request
from loopgrad._runtime.kernel import Kernel, kernel_for
from loopgrad._runtime.plan import Engine, Operands, Plan, Results
from loopgrad._schedules.schedule import Offload, Schedule
from loopgrad._tracing.trace import TracedStep
from loopgrad._xla.passes import Mode

L = TypeVar("L", bound="Loop")


@dataclass(frozen=True)
class Options:
    """What the user has asked of a loop, and where it is called."""

    name: str
    jit_compile: bool | str
    memory_limit: int | None
    target: Target
    # Whether an unconnected input gets zeros and not None, as it does from TensorFlow's own loops.
    gives_zeros: bool = False
    offload: Offload | None = None


@dataclass(frozen=True)
class Choices:
    """All that the planner has chosen for a loop and its derivatives. What does not apply to it is None."""

    # The machine as its kernels see it. A block that shares the machine with others has one core.
    target: Target
    # Why "auto" does not compile the loop even if it could, and why not its gradient.
    not_compiled: str | None = None
    gradient_not_compiled: str | None = None
    # Whether it compiles around the ops that XLA cannot take, if there are any.
    in_pieces: bool | None = None
    # Whether it compiles the ops that XLA takes only for ordinary inputs, if there are any.
    guarded: bool | None = None
    # How many steps a graph runs at a time, and from how many entries on a gradient is added in patches.
    steps_in_flight: int = 1
    least_patched: int = 0
    # Whether its products keep the digits that TensorFloat-32 would lose.
    precise_products: bool | None = None
    # For independent steps: the slices in a chunk, and in the parts that compiled code takes of it.
    chunk: int | None = None
    part: int | None = None
    # The slices in a compiled block, how many blocks run at a time, and whether the rest is compiled.
    block: int | None = None
    blocks_in_flight: int | None = None
    compiles_short_chunk: bool | None = None
    # For dependent steps: the schedule, and the one for the loop that also carries tangents.
    schedule: Schedule | None = None
    tangent_schedule: Schedule | None = None
    # The values that a segment saves besides its carries, and the list that it shares with the checkpoints.
    saved: frozenset[str] | None = None
    pool: Pool | None = None
    # Whether the backward pass overwrites the checkpoints themselves. Eagerly, it can then run only once.
    in_place: bool | None = None
    # Whether a spare core runs a segment again while the one after it is being differentiated.
    runs_ahead: bool | None = None
    # If compiled steps are taken in pairs, the least size of a carry that has a barrier between the two.
    paired_bytes: int | None = None
    # If compiled loops have counts that XLA can see, the steps in each where the length is not a constant.
    counted_run: int | None = None
    # The vectors that a fixed point's gradient tries first and second, and the side of a block of scores.
    basis_sizes: tuple[int, int] | None = None
    side: int | None = None

    def __str__(self) -> str:
        values = vars(self) | {"target": f"{self.target.device}, {self.target.cores} cores"}
        values["saved"] = self.saved if self.saved is None else f"{len(self.saved)} values"
        return "; ".join(f"{name.replace('_', ' ')}: {x}" for name, x in values.items() if x is not None)


class LoopEngine(Engine):
    """It also says what compiling and the cost model need to know of it."""

    # The number of steps if it is known, or a bound on it if the loop stops by a condition.
    most_steps: Any = None
    is_backward: Any = False
    # What gathers its outputs, and the bytes of the checkpoints that it holds if it runs as a graph.
    gatherers: Any = ()
    stored_bytes: Any = 0
    # Why "auto" must not compile it, and whether it is a block whose caller carries out its prints.
    obstacle: Any = None
    may_print: Any = False
    # Whether a graph gives results of the same form as compiled code, and so can stand in for it.
    has_twin: Any = False


class Built(NamedTuple):
    """A kernel that a loop or one of its derivatives has asked for."""

    kernel: Kernel
    engine: LoopEngine
    # Whether it returns the checkpoints that it was given, and what the caller of a block holds.
    in_place: bool
    held_bytes: int


class Summary(NamedTuple):
    """What `explain` says of a loop. A count that cannot be known while tracing is None."""

    plan: str
    steps: int | None
    backward_runs: int | None
    offloaded_bytes: int | None = 0


@dataclass(eq=False)
class Loop(abc.ABC):
    """One call of a loop, as a differentiable op. Its derivatives share its `history`."""

    # The steps of its engine, with their traces.
    traced: tuple[TracedStep, ...]
    options: Options
    choices: Choices
    history: list[Built] = field(default_factory=list, kw_only=True)

    @property
    @abc.abstractmethod
    def engine(self) -> LoopEngine:
        """That of its forward pass."""

    @abc.abstractmethod
    def __call__(self, inputs: Values) -> Results:
        """Run it on complete inputs, and bind its gradient."""

    @abc.abstractmethod
    def summary(self, history: Sequence[Built]) -> Summary: ...

    def plan(self, engine: LoopEngine, operands: Operands) -> Plan:
        options, choices = self.options, self.choices
        leader = self.history[0].kernel.mode if self.history else None
        objection = choices.not_compiled or (choices.gradient_not_compiled if engine.is_backward else None)
        asked = options.jit_compile, engine.obstacle, objection, leader, engine.may_print
        request = Request(
            *asked, wants_pieces=bool(choices.in_pieces), may_guard=bool(choices.guarded and engine.has_twin)
        )
        plan = Plan.of(engine, operands, choices.target, request, options.name)
        wanted = Mode.PRECISE if choices.precise_products else Mode.GRAPH
        return replace(plan, steps_in_flight=choices.steps_in_flight, wanted=wanted)

    def first_plan(self, inputs: Values) -> Plan:
        return self.plan(self.engine, Operands(inputs))

    @property
    def can_decline(self) -> bool:
        """Tell whether a graph could stand in for its first kernel at run time, with no other change."""
        return True

    def kernel(
        self, engine: LoopEngine, operands: Operands, in_place: bool = False, held_bytes: int = 0
    ) -> Kernel:
        self.history.append(Built(kernel_for(self.plan(engine, operands)), engine, in_place, held_bytes))
        return self.history[-1].kernel

    def uncounted(self: L) -> L:
        """Make a copy for kernels that hardly ever run, and count neither for `explain` nor for a limit."""
        return replace(self, history=self.history[:1])

    def complete(self, inputs: Values) -> Values:
        return functools.reduce(lambda values, traced: traced.complete(values), self.traced, inputs)

    def stream_keys(self, inputs: Values) -> Values:
        """Make the keys of its seeded draws, if it has a plain counterpart whose steps can be counted."""
        return {}

    def with_zeros(self, backward: Backward, carries: Collection[str] = ()) -> Backward:
        """Have `backward` give zeros for unconnected inputs, if the options ask for that."""
        taken = self.traced[0].step.inputs.union(carries)

        def filled(inputs: Values, kept: Results, cotangents: Values, wanted: frozenset[str]) -> Values:
            found = backward(inputs, kept, cotangents, wanted)
            missing = (s for s in sorted(wanted & taken - found.keys()) if is_inexact(inputs[s].dtype))
            return found | {slot: tf.zeros_like(inputs[slot]) for slot in missing}

        return filled if self.options.gives_zeros else backward
