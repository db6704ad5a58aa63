"""The pure step: a traced body, or a derivative of one, as a function from tensors to tensors."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from loopgrad._cache import Cache
from loopgrad._tensors import Values
from loopgrad._tracing import draws, replay
from loopgrad._tracing.program import RECALL, Gradient, Program
from loopgrad._tracing.stateful import LOOPS, Kind

if TYPE_CHECKING:
    from loopgrad._tracing.trace import Trace, View

# The slot of the position of the step's first slice.
INDEX = "index"

# The slots of a step's outputs, each with the inputs to which its cotangent may go.
Sources = Mapping[str, frozenset[str]]
# A derivative's program and outputs, and its maker's notes on them.
Derived = tuple[Program, Sources, Any]


def derivative_cache(size: int) -> Cache[Derived]:
    return Cache(size, lambda derived: (_comparable(derived[0]), *derived[1:]))


def _comparable(program: Program) -> object:
    """What two derivatives under one key have in common.

    TensorFlow adds outputs to a function that it differentiates, and passes zeros for them the next time.
    So where that has happened, only the constants tell whether a value was folded in.
    """
    if not any(node.derived and node.bodies for node in program.nodes):
        return program.digest
    values = (tf.make_ndarray(n.attrs["value"].tensor) for n in program.walk() if n.type == "Const")
    return {(value.dtype, value.shape, value.tobytes()) for value in values if value.any()}


derivatives = derivative_cache(256)


@dataclasses.dataclass(frozen=True)
class Mode:
    """How the graph that steps are written into will run."""

    # loopgrad compiles it, and so answers for its draws and its run-time checks.
    compiled: bool = False
    # XLA runs it, on loopgrad's account or on that of an enclosing function.
    xla: bool = False
    # It runs as a graph, but repeats what a compiled one computed, so its ops are compiled in pieces.
    in_pieces: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A program, and the way back to the graph that it came from, where its derivatives are taken.

    Steps with the same program are equal, whichever call traced them.
    """

    program: Program
    sources: Sources
    trace: "Trace"
    # Builds the step's ops in the trace's graph, the first time that a derivative is not cached.
    view: Callable[[], "View"]
    # How the step came from the body, and how many derivatives that took.
    lineage: tuple[Hashable, ...] = ()
    order: int = 0

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(self.sources)

    def reached(self, slots: Iterable[str]) -> frozenset[str]:
        """The outputs that may have a derivative with respect to these inputs."""
        slots = frozenset(slots)
        return frozenset(slot for slot in self.output_specs if self.sources[slot] & slots)

    @property
    def key(self) -> Hashable:
        return self.program.digest, self.outputs

    @functools.cached_property
    def specs(self) -> dict[str, tf.TensorSpec]:
        return dict(zip(self.program.labels, self.program.specs))

    @functools.cached_property
    def output_specs(self) -> dict[str, tf.TensorSpec]:
        return {
            s: self.program.value_specs[name] for s, name in zip(self.outputs, self.program.outputs) if name
        }

    @functools.cached_property
    def writes(self) -> tuple[str, ...]:
        return tuple(self.program.labels[position] for position in sorted(self.program.writes))

    @functools.cached_property
    def logs(self) -> dict[int, bool]:
        """The sites of the stored ops, and whether this step reads their results back."""
        stored = (node for node in self.program.walk() if node.kind is Kind.STORED and not node.derived)
        return {node.site: node.type == RECALL for node in stored}

    @functools.cached_property
    def inputs(self) -> frozenset[str]:
        """The slots that `run` reads."""
        slots = {label for i, label in enumerate(self.program.labels) if self.program.uses(i)}
        slots |= {replay.log_slot(site) for site, recalled in self.logs.items() if recalled}
        return frozenset(slots).union(self.keys)

    @functools.cached_property
    def keys(self) -> dict[str, tuple[int, int] | None]:
        """The slots of its random keys, each with the seeds that its ops were given."""
        return {draws.key_slot(node): node.seeds for node in self.program.walk() if node.kind is Kind.DRAW}

    def quiet(self, outputs: Iterable[str] | None = None) -> "Step":
        """The step for a second run: no effects, stored results read back, and only these outputs."""
        kept = set(self.outputs if outputs is None else outputs)
        positions = [i for i, slot in enumerate(self.outputs) if slot in kept]
        return dataclasses.replace(self, program=self.program.pruned(positions, mute=True))

    @functools.cached_property
    def gradient(self) -> Gradient:
        """What an op that runs this step should say of its own gradient."""
        return Gradient.CUSTOM if self.program.has(Gradient.CUSTOM) else Gradient.LOOPGRAD

    @functools.cached_property
    def has_own_checks(self) -> bool:
        """Whether a derivative may fail where the body did not, or would loop for ever where that fails."""
        return self.trace.has_custom_gradient or any(
            node.type in LOOPS or (node.derived and replay.is_own_check(node)) for node in self.program.walk()
        )

    def complete(self, values: Values) -> Values:
        """`values` with whatever else the step needs from outside, read or drawn now."""
        captures = self.trace.captures
        missing = {s: captures.read(s) for s in self.specs if s in captures.externals and s not in values}
        missing |= {slot: draws.fresh_key(seeds) for slot, seeds in self.keys.items() if slot not in values}
        return values | missing

    def evaluate(
        self, values: Values, state: Values, mode: Mode, given: Values | None = None, blank: bool = False
    ) -> tuple[dict[str, Any], Values]:
        """Write the step into the current graph. Returns all its values by name, and the new state."""
        keys = {slot: draws.fold(values[slot], values.get(INDEX, 0), "step") for slot in self.keys}
        frame = replay.Frame(values, dict(state), keys, mode.xla, mode.compiled, mode.in_pieces, blank)
        arguments = [
            replay.Handle(slot) if slot in self.trace.handles else values.get(slot) for slot in self.specs
        ]
        return replay.evaluate(self.program, arguments, frame, given), frame.state

    def results(self, evaluated: Mapping[str, Any]) -> Values:
        return {slot: evaluated[name] for slot, name in zip(self.outputs, self.program.outputs) if name}

    def run(self, values: Values, state: Values, mode: Mode, **options: Any) -> tuple[Values, Values]:
        evaluated, state = self.evaluate(values, state, mode, **options)
        return self.results(evaluated), state

    def derive(self, how: Any, build: Callable[["View"], Any]) -> tuple["Step", Any]:
        """The step that `build` makes of a copy of this one's view, and what `build` returned.

        `how` says in full what `build` does, so that an equal body's result can be used again.
        """
        lineage = (*self.lineage, how)
        built = functools.cache(lambda: self.trace.extend(self.view(), build))

        def read() -> Derived:
            view, notes = built()
            return self.trace.read(view), view.sources(), notes

        identity = self.trace.identity
        cache = self.trace.derivatives if identity is None else derivatives
        program, sources, notes = cache.get((identity, lineage), read)
        return Step(program, sources, self.trace, lambda: built()[0], lineage, self.order + 1), notes


def open_state(steps: Sequence[Step], values: Values, mode: Mode, checked: bool) -> Values:
    """What `steps` hand from one run to the next, as it is before the first."""
    state = {slot: values[slot] for step in steps for slot in step.writes}
    for step in steps:
        for site, recalled in step.logs.items():
            state[replay.cursor_slot(site)] = tf.constant(0)
            if not recalled:
                state[replay.log_slot(site)] = tf.raw_ops.EmptyTensorList(
                    element_shape=tf.constant([], tf.int32), max_num_elements=-1, element_dtype=tf.string
                )
    if checked and mode.compiled:
        state[replay.VALID] = tf.constant(True)
    return state


def close_state(state: Values) -> Values:
    """The final state as results of an op: variables' values, logs as vectors, and the checks' verdict."""
    return {
        slot: tf.raw_ops.TensorListStack(input_handle=value, element_shape=-1, element_dtype=tf.string)
        if slot.startswith("log")
        else value
        for slot, value in state.items()
        if not slot.startswith("cursor")
    }


def commit(steps: Sequence[Step], inputs: Values, outputs: Values) -> Values:
    """Write the variables among the `outputs` of an op that ran these steps, and return the rest."""
    overwritten = {step.program.labels[i] for step in steps for i in step.program.overwrites}
    increased = {slot: inputs[slot] for step in steps for slot in step.writes if slot not in overwritten}
    return steps[0].trace.captures.commit(outputs, increased)


def logs_of(outputs: Values) -> Values:
    return {slot: value for slot, value in outputs.items() if slot.startswith("log")}
