"""What every kind of loop is made of: engines that say what to run, and an op that runs them."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from loopgrad._base.tensors import Values
from loopgrad._engines.accumulators.basic import Accumulator
from loopgrad._planning.target import Target
from loopgrad._runtime.compiling import Request
from loopgrad._runtime.kernel import Kernel, kernel_for
from loopgrad._runtime.operands import Operands, Results
from loopgrad._runtime.plan import Engine, Plan
from loopgrad._tracing.trace import TracedStep


@dataclasses.dataclass(frozen=True)
class Options:
    name: str
    jit_compile: bool | str
    memory_limit: int | None
    target: Target


class Workload(NamedTuple):
    """What compiling and the cost model need to know of a loop's engine."""

    accumulators: tuple[Accumulator, ...]
    # The number of steps if it is known, or a bound on it if the loop `stops` by a condition.
    steps: int | None
    is_backward: bool
    # Why "auto" must not compile it, if it knows of a reason.
    obstacle: str | None
    stops: bool = False
    # The checkpoints that it holds if it runs as a graph.
    stored_bytes: int = 0


class LoopEngine(Engine):
    @abc.abstractmethod
    def workload(self, target: Target) -> Workload: ...


class Launch(NamedTuple):
    kernel: Kernel
    workload: Workload
    # Whether the checkpoints that it returns are those that it was given.
    in_place: bool


@dataclasses.dataclass(eq=False)
class Launcher:
    """Gets the kernels for one call and its derivatives, and remembers them."""

    options: Options
    history: list[Launch] = dataclasses.field(default_factory=list)

    def kernel(self, engine: LoopEngine, operands: Operands, in_place: bool = False) -> Kernel:
        options = self.options
        workload = engine.workload(options.target)
        request = Request(
            options.jit_compile,
            runs=None if workload.stops or options.memory_limit else workload.steps,
            obstacle=workload.obstacle,
            leader=self.history[0].kernel.mode if self.history else None,
        )
        kernel = kernel_for(Plan.of(engine, operands, options.target, request, options.name))
        self.history.append(Launch(kernel, workload, in_place))
        return kernel


class Summary(NamedTuple):
    """For `explain`. A count that cannot be known while tracing is None."""

    plan: str
    steps: int | None
    backward_runs: int | None
    has_bounded_memory: bool = True


@dataclasses.dataclass(eq=False)
class Loop(abc.ABC):
    """One call of a loop, as a differentiable op."""

    # The steps of its engine, with their traces.
    traced: tuple[TracedStep, ...]
    launcher: Launcher

    def complete(self, inputs: Values) -> Values:
        return functools.reduce(lambda values, traced: traced.complete(values), self.traced, inputs)

    @abc.abstractmethod
    def __call__(self, inputs: Values) -> Results:
        """Run it on complete inputs, and bind its gradient."""

    @property
    @abc.abstractmethod
    def engine(self) -> LoopEngine:
        """That of its forward pass."""

    @abc.abstractmethod
    def summary(self, history: Sequence[Launch]) -> Summary: ...
