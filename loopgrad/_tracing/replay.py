"""Writes a program into the current graph, with variables as plain tensors and draws from a key."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from loopgrad import _tensorflow
from loopgrad._errors import UnsupportedError
from loopgrad._lowering import checks, extremes, ops, optionals, pieces, regions, repairs, shifts
from loopgrad._lowering.tiles import Tiled
from loopgrad._tensors import CHECK_NAME, Values
from loopgrad._tracing import draws, indexing, variables
from loopgrad._tracing.program import RECALL, Node, Program
from loopgrad._tracing.stateful import BRANCHES, CALLS, LOOPS, Kind

# The state slot that says whether every run-time check of a compiled loop has held so far.
VALID = "valid"
_HANDS_ON = ("Identity", "IdentityN", "NoOp")


def log_slot(site: int) -> str:
    return f"log{site}"


def cursor_slot(site: int) -> str:
    return f"cursor{site}"


def is_own_check(node: Node) -> bool:
    return node.type == "Assert" and node.name.rpartition("/")[2].startswith(CHECK_NAME)


@dataclasses.dataclass(frozen=True)
class Handle:
    """Stands for a resource, whose value (or real handle, if it is no variable) is in a slot."""

    slot: str


@dataclasses.dataclass(frozen=True)
class Frame:
    """What a program sees besides its arguments."""

    fixed: Mapping[str, tf.Tensor]
    # Changed in place as ops write: variables, logs of stored results and their cursors.
    state: Values
    keys: Mapping[str, tf.Tensor]
    xla: bool = False
    # Under XLA, keep the meaning of TensorFlow's own kernels: their draws, errors and NaNs.
    faithful: bool = False
    # Outside XLA, compile what can be compiled.
    in_pieces: bool = False
    # Only the shapes of the results matter, and the loop may have no steps.
    blank: bool = False

    def __getitem__(self, slot: str) -> tf.Tensor:
        return self.state[slot] if slot in self.state else self.fixed[slot]

    def fork(self, **changes: Any) -> "Frame":
        return dataclasses.replace(self, **{"state": dict(self.state), **changes})


Run = Callable[[Frame], Sequence[Any]]


def replay(program: Program, arguments: Sequence[Any], frame: Frame) -> list[Any]:
    values = evaluate(program, arguments, frame)
    return [values[name] for name in program.outputs]


def evaluate(
    program: Program, arguments: Sequence[Any], frame: Frame, given: Mapping[str, tf.Tensor] | None = None
) -> dict[str, Any]:
    """Every value of the program, by name. Those in `given`, by content hash, are not computed."""
    values: dict[str, Any] = {"": None}
    values |= {name: _described(value, name, program) for name, value in zip(program.inputs, arguments)}
    # For each node, what a control dependency on it has to wait for.
    effects: dict[str, Sequence[Any]] = {}
    for node in _lowered(program, frame):
        inputs = [values[name] for name in node.inputs]
        results: Sequence[Any]
        guards = [guard for name in node.controls for guard in effects.get(name, ())]
        with contextlib.ExitStack() as scope:
            if not frame.xla:
                scope.enter_context(unclustered())
            if guards:
                scope.enter_context(tf.control_dependencies(guards))
            if node.device:
                scope.enter_context(tf.device(node.device))
            if given and node.outputs and program.hashes.get(node.outputs[0]) in given:
                results = [given[program.hashes[node.outputs[0]]]]
            elif node.kind is Kind.ONCE and not (is_own_check(node) and VALID in frame.state):
                effects[node.name] = [op := _copy(node, inputs, frame)]
                results = op.outputs
            else:
                results = _emit(node, inputs, frame)
                if guards and node.type in _HANDS_ON and not frame.xla:
                    results = [tf.identity(r) if isinstance(r, tf.Tensor) else r for r in results]
                if not (node.derived or frame.xla):
                    effects[node.name] = [r for r in results if isinstance(r, tf.Tensor)] or guards
        for name, spec, result in zip(node.outputs, node.specs, results):
            if name:
                values[name] = _described(_shaped(result, spec), name, program)
    return values


def unclustered() -> contextlib.AbstractContextManager[Any]:
    """Keeps new ops from auto-clustering, which would compile a draw or a tie in only one pass."""
    return tf.xla.experimental.jit_scope(compile_ops=False)


def _lowered(program: Program, frame: Frame) -> Iterable[Node]:
    if frame.xla:
        return regions.in_tiles(shifts.marked(extremes.pinned(program)))
    return pieces.in_pieces(program) if frame.in_pieces else program.nodes


def _described(value: Any, name: str, program: Program) -> Any:
    """Give back what the body knew about a variant's content."""
    if name in program.handle_data and isinstance(value, tf.Tensor) and not _tensorflow.handle_data(value):
        value = tf.identity(value)
        _tensorflow.set_handle_data(value, program.handle_data[name])
    return value


def _shaped(value: Any, spec: tf.TensorSpec) -> Any:
    """Give back what the body knew about a shape, through `set_shape` for one."""
    if (
        isinstance(value, tf.Tensor)
        and value.dtype != tf.variant
        and not value.shape.is_subtype_of(spec.shape)
    ):
        value = tf.identity(value)  # The same tensor may stand elsewhere, where the claim does not hold.
        if value.shape.is_compatible_with(spec.shape):
            value.set_shape(spec.shape)
    return value


def _emit(node: Node, inputs: list[Any], frame: Frame) -> Sequence[Any]:
    if node.type in _HANDS_ON:
        return inputs
    if isinstance(node, Tiled):
        inner = frame.fork(state={})
        return node.emit(inputs, lambda body, arguments: replay(body, arguments, inner))
    if node.type == pieces.PIECE:
        return _in_function(functools.partial(replay, node.bodies[0], inputs), frame, True, faithful=True)
    if node.type in CALLS:
        return _call(node, inputs, frame)
    if node.type in BRANCHES:
        return _branch(node, inputs, frame)
    if node.type in LOOPS:
        return _loop(node, inputs, frame)
    if frame.xla and (unwrapped := optionals.emit(node, inputs)) is not None:
        return unwrapped
    if node.kind is Kind.STORED:
        return _stored(node, inputs, frame)
    if node.kind is Kind.ONCE:
        frame.state[VALID] &= inputs[0]
        return []
    if frame.faithful and (same_draw := draws.portable(node)):
        _check(node, inputs, frame)
        return same_draw(node, *([_seed(node, frame)] if node.kind is Kind.DRAW else []), *inputs)
    if frame.xla and draws.is_random(node):
        # tape.jacobian and tf.vectorized_map rewrite a compiled function into a plain one. A compiled call
        # inside it stays as it is, and so keeps XLA's numbers.
        return _in_function(functools.partial(_simple, node, inputs), frame, compiled=True)
    return _simple(node, inputs, frame)


def _seed(node: Node, frame: Frame) -> tf.Tensor:
    return draws.seed(frame.keys[draws.key_slot(node)], node.site)


def _check(node: Node, inputs: list[Any], frame: Frame) -> None:
    if VALID in frame.state and frame.faithful:
        for condition in checks.conditions(node, inputs):
            frame.state[VALID] &= condition


def _simple(node: Node, inputs: list[Any], frame: Frame) -> Sequence[Any]:
    """An op with no effect but on a variable."""
    if node.kind is Kind.DRAW:
        return draws.TWINS[node.type](node, _seed(node, frame), *inputs)
    handle = inputs[0] if node.kind in (Kind.READ, Kind.WRITE) else None
    if handle is not None:
        inputs = [frame[_static(handle).slot], *inputs[1:]]
    _check(node, inputs, frame)
    if frame.blank and inputs:
        for axis, _, _ in indexing.lookups(node.type, node.attrs, inputs):
            inputs[0] = indexing.nonempty(inputs[0], axis)
    if frame.faithful and (repaired := repairs.repaired(node, inputs)):
        return repaired
    if frame.xla and (lowered := ops.for_xla(node, inputs)):
        return lowered
    if handle is None:
        return _copy(node, inputs, frame).outputs
    if node.kind is Kind.READ:
        return variables.READS[node.type](node, *inputs)
    value, *results = variables.WRITES[node.type](node, *inputs)
    frame.state[handle.slot] = value
    return results


def _static(handle: Any) -> Handle:
    if not isinstance(handle, Handle):
        raise UnsupportedError(
            "The body picks a variable's handle at run time. Pick between the variables' values instead."
        )
    return handle


def _copy(node: Node, inputs: Sequence[Any], frame: Frame) -> tf.Operation:
    tensors = [frame[value.slot] if isinstance(value, Handle) else value for value in inputs]
    if any(isinstance(old, Handle) and new.dtype != tf.resource for old, new in zip(inputs, tensors)):
        raise UnsupportedError(
            f"The body gives a variable's handle to {node.type}. Give it the value instead."
        )
    graph = tf.compat.v1.get_default_graph()
    for function in node.functions:
        function.add_to_graph(graph)
    return graph.create_op(
        node.type,
        tensors,
        [spec.dtype for spec in node.specs],
        attrs=dict(node.attrs),
        name=CHECK_NAME if is_own_check(node) else "call" if node.functions else node.type,
    )


def _stored(node: Node, inputs: Sequence[Any], frame: Frame) -> Sequence[tf.Tensor]:
    """Run the op and log its results, or read them back. As strings, one log takes any shapes."""
    if node.derived:
        return _copy(node, inputs, frame).outputs
    log, cursor = log_slot(node.site), cursor_slot(node.site)
    position = frame.state[cursor]
    frame.state[cursor] = position + len(node.specs)
    if node.type == RECALL:
        return [tf.io.parse_tensor(frame[log][position + i], spec.dtype) for i, spec in enumerate(node.specs)]
    results = _copy(node, inputs, frame).outputs
    for result in results:
        entry = tf.io.serialize_tensor(result)
        frame.state[log] = tf.raw_ops.TensorListPushBack(input_handle=frame.state[log], tensor=entry)
    return results


def _tensors(results: Sequence[Any]) -> dict[int, Any]:
    return {i: r for i, r in enumerate(results) if isinstance(r, tf.Tensor) or optionals.is_optional(r)}


def _enclosed(run: Run, frame: Frame, results: list[Any]) -> tuple[Any, ...]:
    """The inside of a function or a branch. Handles cannot leave it, so they go to `results`."""
    inner = frame.fork()
    results[:] = run(inner)
    # Control flow needs at least one result.
    return _tensors(results), inner.state, tf.constant(0)


def _merged(results: list[Any], returned: tuple[Any, ...], frame: Frame) -> list[Any]:
    tensors, state, _ = returned
    frame.state.update(state)
    return [tensors.get(i, result) for i, result in enumerate(results)]


def _call(node: Node, inputs: list[Any], frame: Frame) -> Sequence[Any]:
    run, compiled = functools.partial(replay, node.bodies[0], inputs), node.flag("_XlaMustCompile")
    return _in_function(run, frame, compiled) if compiled or node.flag("_noinline") else run(frame)


def _in_function(run: Run, frame: Frame, compiled: bool, faithful: bool = False) -> list[Any]:
    """Run in a function that is compiled, or else one that the optimizer will not inline."""
    inner = frame
    if compiled:
        # It cannot take the logs, and has no use for them.
        state = {slot: value for slot, value in frame.state.items() if value.dtype != tf.variant}
        inner = frame.fork(state=state, xla=True, faithful=faithful)
    results: list[Any] = []
    function = tf.function(
        lambda: _enclosed(run, inner, results),
        autograph=False,
        jit_compile=compiled or None,
        experimental_attributes=None if compiled else {"_noinline": True},
    )
    return _merged(results, function.get_concrete_function()(), frame)


def _branch(node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    selector, *arguments = inputs
    results: list[list[Any]] = [[] for _ in node.bodies]
    branches = [
        functools.partial(_enclosed, functools.partial(replay, body, arguments), frame, found)
        for body, found in zip(node.bodies, results)
    ]
    if frame.xla and any(name and s.dtype == tf.variant for name, s in zip(node.outputs, node.specs)):
        branches = _with_equal_optionals(branches)
    if node.type.endswith("Case"):
        returned = tf.switch_case(selector, branches)
    else:
        returned = tf.cond(selector, *branches)
    handles = [{value if isinstance(value, Handle) else None for value in found} for found in zip(*results)]
    agreed = [found.pop() if len(found) == 1 else None for found in handles]
    return _merged(agreed, returned, frame)


def _with_equal_optionals(branches: list[Any]) -> list[Any]:
    """Each branch is traced ahead, since it has to return what the others put in their optionals too."""
    functions = [tf.function(branch, autograph=False).get_concrete_function() for branch in branches]
    alternatives = [function.structured_outputs[0] for function in functions]

    def run(function: Any) -> tuple[Any, ...]:
        results, *rest = function()
        return {
            i: optionals.filled(r, [other[i] for other in alternatives]) for i, r in results.items()
        }, *rest

    return [functools.partial(run, function) for function in functions]


def _loop(node: Node, inputs: list[Any], frame: Frame) -> list[Any]:
    cond, body = node.bodies
    moving = [i for i, name in enumerate(body.outputs) if name and body.origins.get(name) != i]
    if any(optionals.is_optional(inputs[i]) for i in moving):
        raise optionals.HeldOptionalError.of(node.type)

    def run(
        program: Program, turn: tf.Tensor, values: Sequence[Any], state: Values
    ) -> tuple[list[Any], Values]:
        arguments = list(inputs)
        for i, value in zip(moving, values):
            arguments[i] = value
        keys = {slot: draws.fold(key, turn, node.site) for slot, key in frame.keys.items() if node.site}
        inner = frame.fork(state=dict(state), keys=keys)
        return replay(program, arguments, inner), inner.state

    def proceed(turn: tf.Tensor, values: Sequence[Any], state: Values) -> tuple[Any, ...]:
        (go,), state = run(cond, turn, values, state)
        # After a failed check, such as that of an index which XLA has clamped, it might never end.
        go = tf.reshape(go, []) & state[VALID] if VALID in state else tf.reshape(go, [])
        return turn, go, list(values), state

    # A condition with effects runs at the end of the body, where they can be carried on.
    carried = any(
        inner.acts or (VALID in frame.state and checks.may_fail(inner, owner))
        for inner, owner in cond.walk_with_owners()
    )

    def step(turn: tf.Tensor, go: tf.Tensor, values: Sequence[Any], state: Values) -> tuple[Any, ...]:
        results, state = run(body, turn, values, state)
        values = [_shaped(results[i], body.specs[i]) for i in moving]
        return proceed(turn + 1, values, state) if carried else (turn + 1, go, values, state)

    start = (tf.constant(0), [_shaped(inputs[i], body.specs[i]) for i in moving], frame.state)
    scalar = tf.TensorShape([])
    _, _, values, state = tf.while_loop(
        lambda turn, go, values, state: go if carried else proceed(turn, values, state)[1],
        step,
        proceed(*start) if carried else (start[0], tf.constant(True), *start[1:]),
        shape_invariants=(
            scalar,
            scalar,
            [body.specs[i].shape for i in moving],
            {slot: value.shape for slot, value in frame.state.items()},
        ),
        parallel_iterations=node.attrs["parallel_iterations"].i,
    )
    frame.state.update(state)
    final = dict(zip(moving, values))
    return [final.get(i, value) for i, value in enumerate(inputs)]
