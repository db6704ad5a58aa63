"""Writes calls, conditionals and loops, through which the effects of their ops travel as tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from loopgrad._base.cache import Cache
from loopgrad._base.tf_private import tf_functions, tf_graphs
from loopgrad._emitting import draws, optionals
from loopgrad._emitting.frame import Effects, Emit, Frame, Handle, shaped
from loopgrad._emitting.loops import repeated
from loopgrad._ir import ops
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program

Run = Callable[[Frame], Sequence[Any]]
_pieces: Cache[Any] = Cache(256, lambda function: function.structured_input_signature)


def _tensors(results: Sequence[Any]) -> dict[int, Any]:
    return {i: r for i, r in enumerate(results) if isinstance(r, tf.Tensor) or optionals.is_optional(r)}


def _enclosed(run: Run, frame: Frame, results: list[Any]) -> tuple[Any, ...]:
    """The inside of a function or a branch. Handles cannot leave it, so they go to `results`."""
    inner = frame.fork()
    results[:] = run(inner)
    # Control flow needs at least one result.
    return _tensors(results), inner.effects, tf.constant(0)


def _merged(results: list[Any], returned: tuple[Any, ...], frame: Frame) -> list[Any]:
    tensors, frame.effects, _ = returned
    return [tensors.get(i, result) for i, result in enumerate(results)]


def call(node: Node, inputs: list[Any], frame: Frame, emit: Emit) -> Sequence[Any]:
    """Write the body in line, unless its function is compiled or must not be inlined."""
    run, compiled = functools.partial(emit, node.bodies[0], inputs), node.is_compiled_call
    if not (compiled or node.flag("_noinline")):
        return run(frame)
    if node.type == ops.PIECE and _is_pure(body := node.bodies[0], inputs):
        with tf_graphs.unfolded():
            return _pieces.get(body.by_position, lambda: _compiled(body, emit))(*inputs)
    # A compiled one cannot take the logs, and has no use for them.
    logs = frame.effects.logs
    inner = frame.fork(effects=frame.effects._replace(logs={}), xla=True) if compiled else frame
    results: list[Any] = []
    concrete = tf_functions.traced(lambda: _enclosed(run, inner, results), xla=compiled, opaque=not compiled)
    with tf_graphs.unfolded():
        results = _merged(results, concrete(), frame)
    frame.update(logs=logs | frame.effects.logs)
    return results


def _is_pure(body: Program, inputs: list[Any]) -> bool:
    has_effects = any(
        node.kind not in (Kind.PURE, Kind.NESTED) or node.type == ops.KEPT for node in body.walk()
    )
    return not has_effects and all(isinstance(value, tf.Tensor) for value in inputs)


def _compiled(body: Program, emit: Emit) -> Any:
    """Make the function of a piece. All the passes that have it share that, and so compile it once."""

    def piece(*arguments: tf.Tensor) -> list[Any]:
        return emit(body, arguments, Frame({}, Effects({}, {}, {}), {}, xla=True))

    with tf.init_scope():
        return tf_functions.traced(piece, *body.specs, xla=True)


def branch(node: Node, inputs: list[Any], frame: Frame, emit: Emit) -> list[Any]:
    selector, *arguments = inputs
    results: list[list[Any]] = [[] for _ in node.bodies]
    runs = (functools.partial(emit, body, arguments) for body in node.bodies)
    branches = [functools.partial(_enclosed, run, frame, found) for run, found in zip(runs, results)]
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
    functions = [tf_functions.traced(branch) for branch in branches]
    alternatives = [function.structured_outputs[0] for function in functions]

    def run(function: Any) -> tuple[Any, ...]:
        results, *rest = function()
        filled = {i: optionals.filled(r, [other[i] for other in alternatives]) for i, r in results.items()}
        return filled, *rest

    return [functools.partial(run, function) for function in functions]


def loop(node: Node, inputs: list[Any], frame: Frame, emit: Emit) -> list[Any]:
    cond, body = node.bodies
    moving = [i for i, name in enumerate(body.outputs) if name and body.origins.get(name) != i]
    if any(optionals.is_optional(inputs[i]) for i in moving):
        raise optionals.HeldOptionalError.of(node.type)

    def run(
        program: Program, turn: tf.Tensor, values: Sequence[Any], effects: Effects
    ) -> tuple[list[Any], Effects]:
        arguments = list(inputs)
        for i, value in zip(moving, values):
            arguments[i] = value
        keys = {slot: draws.fold(key, turn, node.site) for slot, key in frame.keys.items() if node.site}
        inner = frame.fork(effects=effects, keys=keys)
        return emit(program, arguments, inner), inner.effects

    def proceed(turn: tf.Tensor, values: Sequence[Any], effects: Effects) -> tuple[Any, ...]:
        (go,), effects = run(cond, turn, values, effects)
        return turn, effects.while_valid(tf.reshape(go, [])), list(values), effects

    # A condition with effects runs at the end of the body, where they can be carried on.
    carried = any(inner.has_effects for inner in cond.nodes)

    def step(turn: tf.Tensor, go: tf.Tensor, values: Sequence[Any], effects: Effects) -> tuple[Any, ...]:
        results, effects = run(body, turn, values, effects)
        values = [shaped(results[i], body.specs[i]) for i in moving]
        return proceed(turn + 1, values, effects) if carried else (turn + 1, go, values, effects)

    start = (tf.constant(0), [shaped(inputs[i], body.specs[i]) for i in moving], frame.effects)
    shapes = [body.specs[i].shape for i in moving], tf.nest.map_structure(lambda t: t.shape, frame.effects)
    _, _, values, effects = repeated(
        lambda turn, go, values, effects: go if carried else proceed(turn, values, effects)[1],
        step,
        proceed(*start) if carried else (start[0], tf.constant(True), *start[1:]),
        (tf.TensorShape([]), tf.TensorShape([]), *shapes),
        1 if any(n.kind is Kind.STORED for n in body.walk()) else node.attrs["parallel_iterations"].i,
    )
    frame.effects = effects
    final = dict(zip(moving, values))
    return [final.get(i, value) for i, value in enumerate(inputs)]
