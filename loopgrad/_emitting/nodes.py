"""Writes a lowered program into the current graph, node by node."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.notes import Mark
from loopgrad._base.tf_private import tf_graphs, tf_values
from loopgrad._emitting import control_flow, draws, optionals, slices, streams, variables
from loopgrad._emitting.frame import Frame, Handle, shaped
from loopgrad._emitting.loops import computed_once
from loopgrad._ir import ops, sizes
from loopgrad._ir.ops import Kind
from loopgrad._ir.program import Node, Program
from loopgrad._ir.step import cursor_slot, kept_slot, key_slot, log_slot, stream_slot

_HANDS_ON = ("Identity", "IdentityN", "NoOp")
_SCALES = ("Mul", "RealDiv")
# Tells the graph optimizer that it has looked at a product already.
_IN_ITS_ORDER = {"_grappler_ArithmeticOptimizer_MinimizeBroadcasts": tf.compat.v1.AttrValue(b=True)}


def emit(program: Program, arguments: Sequence[Any], frame: Frame) -> list[Any]:
    """The program's outputs. Its effects are left in `frame`."""
    with contextlib.nullcontext() if frame.xla else unclustered():
        return _emit(program, arguments, frame)


def _emit(program: Program, arguments: Sequence[Any], frame: Frame) -> list[Any]:
    values: dict[str, Any] = {"": None}
    values |= {name: _described(value, name, program) for name, value in zip(program.inputs, arguments)}
    # For each node, what a control dependency on it has to wait for.
    awaited: dict[str, Sequence[Any]] = {}
    written: dict[Hashable, Sequence[Any]] = {}
    for node in program.nodes:
        inputs = [values[name] for name in node.inputs]
        guards = [guard for name in node.controls for guard in awaited.get(name, ())]
        with contextlib.ExitStack() as scope:
            if guards:
                scope.enter_context(tf.control_dependencies(guards))
            if node.device:
                scope.enter_context(tf.device(node.device))
            is_noted = node.is_own_check and frame.effects.checks_passed
            is_deferred = is_noted or node.type in (ops.PRINTED, ops.POSITION)
            if node.kind is Kind.ONCE and not is_deferred:
                awaited[node.name] = [op := _copy(node, inputs, frame)]
                results = op.outputs
            else:
                key = None if guards else _key(node, inputs)
                results = written.get(key) or _results(node, inputs, frame)
                written |= {key: results} if key else {}
                if guards and node.type in _HANDS_ON and not frame.xla:
                    results = [tf.identity(r) if isinstance(r, tf.Tensor) else r for r in results]
                if not (node.derived or frame.xla):
                    awaited[node.name] = [r for r in results if isinstance(r, tf.Tensor)] or guards
        for name, spec, result in zip(node.outputs, node.specs, results):
            if name:
                assert name not in values, f"A pass has given two values the name {name}."
                values[name] = _described(shaped(result, spec), name, program)
    return [values[name] for name in program.outputs]


def _key(node: Node, inputs: Sequence[Any]) -> Hashable:
    """Give what equal ops have in common. They are written once, since each costs time in every stage."""
    is_known = node.type == ops.FENCE or ops.facts_of(node.type).dtypes != ops.NONE
    if node.kind is not Kind.PURE or node.bodies or node.type in (ops.KEEP, ops.KEPT) or not is_known:
        return None
    is_plain = all(spec.dtype in ops.PLAIN for spec in node.specs)
    return (node.type, node.device, node.attr_bytes, tuple(map(id, inputs))) if is_plain else None


def unclustered() -> contextlib.AbstractContextManager[Any]:
    """Keeps new ops from auto-clustering, which would compile a draw or a tie in only one pass."""
    return tf.xla.experimental.jit_scope(compile_ops=False)


def _described(value: Any, name: str, program: Program) -> Any:
    """Give back what the body knew about a variant's content."""
    if name in program.handle_data and isinstance(value, tf.Tensor) and not tf_values.handle_data(value):
        value = tf.identity(value)
        tf_values.set_handle_data(value, program.handle_data[name])
    return value


def _results(node: Node, inputs: list[Any], frame: Frame) -> Sequence[Any]:
    if node.type in _HANDS_ON:
        return inputs
    if node.split:
        return slices.emit(node, node.split, inputs, frame, emit)
    if ops.has(node, ops.BRANCH):
        return control_flow.branch(node, inputs, frame, emit)
    if ops.has(node, ops.LOOP):
        return control_flow.loop(node, inputs, frame, emit)
    if node.bodies:
        return control_flow.call(node, inputs, frame, emit)
    if frame.xla and (unwrapped := optionals.emit(node, inputs)) is not None:
        return unwrapped
    if node.kind is Kind.STORED and not node.derived:
        return _stored(node, inputs, frame)
    if node.kind is Kind.KEPT:
        slot = kept_slot(node.site, node.specs[0])
        frame.update(kept=frame.effects.kept | {slot: shaped(inputs[0], node.specs[0])})
        return inputs
    if node.type == ops.KEPT:
        return [frame[kept_slot(node.site, node.specs[0])]]
    if node.type == ops.POSITION:
        return streams.next_counter(node, *inputs)
    if node.type == ops.PRINTED:
        frame.update(prints=(frame.effects.prints[0].noted(),))
        return []
    if node.kind is Kind.ONCE:
        frame.update(checks_passed=(frame.effects.checks_passed[0] & inputs[0],))
        return []
    if node.type == ops.KERNEL:  # XLA drops what no result needs.
        given = zip(inputs, node.kernel.graph.inputs)
        arguments = [tf.zeros(like.shape, like.dtype) if t is None else t for t, like in given]
        return tf_graphs.call_again(node.kernel, arguments)
    if node.type == ops.BARRIER:
        return [computed_once(inputs[0], node.flag("is_native"))]
    if node.type == ops.FENCE:  # XLA fuses this selection with its neighbours, but cannot see through it.
        nan = tf.constant(np.array(math.nan, inputs[0].dtype.as_numpy_dtype))
        return [tf.where(tf.not_equal(inputs[0], inputs[0]), nan, inputs[0])]
    return _simple(node, inputs, frame)


def _simple(node: Node, inputs: list[Any], frame: Frame) -> Sequence[Any]:
    """An op that holds no others. A draw is a function of a seed, and a variable is its value."""
    if node.type == ops.WINDOW:
        return streams.drawn_window(node, *inputs)
    if node.type == ops.DRAW_AT:
        return streams.drawn_at(node, *inputs)
    if node.is_counted:
        entries = node.attrs["entries"].i if node.type == ops.SEED else sizes.entries(node.specs[0])
        start = streams.position(frame.keys[stream_slot(node.seeds, node.site)], entries)
        return start if node.type == ops.SEED else streams.drawn(node, start, *inputs)
    if node.kind is Kind.DRAW:
        seed = draws.seed(frame.keys[key_slot(node.seeds)], node.site)
        return [seed] if node.type == ops.SEED else draws.TWINS[node.type](node, seed, *inputs)
    if node.kind is Kind.READ:
        return variables.READS[node.type](node, _value(inputs[0], frame), *inputs[1:])
    if node.kind is Kind.WRITE:
        value, *results = variables.WRITES[node.type](node, _value(inputs[0], frame), *inputs[1:])
        frame.update(variables=frame.effects.variables | {inputs[0].slot: value})
        return results
    return _copy(node, inputs, frame).outputs


def _value(variable: Handle | tf.Tensor | None, frame: Frame) -> tf.Tensor:
    """A pass may have put the value in place of the handle already."""
    if isinstance(variable, Handle):
        return frame[variable.slot]
    if variable is None or variable.dtype == tf.resource:
        raise UnsupportedError(
            "The body picks a variable's handle at run time. Pick between the variables' values instead."
        )
    return variable


def _copy(node: Node, inputs: Sequence[Any], frame: Frame) -> tf.Operation:
    tensors = [frame[value.slot] if isinstance(value, Handle) else value for value in inputs]
    if any(isinstance(old, Handle) and new.dtype != tf.resource for old, new in zip(inputs, tensors)):
        raise UnsupportedError(
            f"The body gives a variable's handle to {node.type}. Give it the value instead."
        )
    graph = tf.compat.v1.get_default_graph()
    for function in node.functions:
        function.add_to_graph(graph)
    name = Mark.CHECK.value if node.is_own_check else "call" if node.functions else node.type
    dtypes = [spec.dtype for spec in node.specs]
    attrs = dict(node.attrs)
    if node.type in _SCALES and not frame.xla:
        # The graph optimizer would multiply constants and scalars first, which may overflow. It does not move
        # a constant that waits for the other operand.
        attrs |= _IN_ITS_ORDER
        if scaled := [tensor for tensor in tensors if tensor.op.type in _SCALES]:
            with tf.control_dependencies(scaled):
                tensors = [tf.identity(t) if t.op.type == "Const" else t for t in tensors]
    return tf_graphs.create_op(graph, node.type, tensors, dtypes=dtypes, attrs=attrs, name=name)


def _stored(node: Node, inputs: Sequence[Any], frame: Frame) -> Sequence[tf.Tensor]:
    """Run the op and log its results, or read them back. As strings, one log takes any shapes."""
    log, cursor, is_text = log_slot(node.site), cursor_slot(node.site), node.log_dtype == tf.string
    position = frame.effects.cursors[cursor]
    frame.update(cursors=frame.effects.cursors | {cursor: position + len(node.specs)})
    if node.type == ops.RECALL:
        found = [frame[log][position + i] for i in range(len(node.specs))]
        return [tf.io.parse_tensor(t, spec.dtype) for t, spec in zip(found, node.specs)] if is_text else found
    results = list(inputs if node.type == ops.KEEP else _copy(node, inputs, frame).outputs)
    entries = frame.effects.logs[log, node.log_dtype.name]
    for result in results:
        entry = tf.io.serialize_tensor(result) if is_text else result
        entries = tf.raw_ops.TensorListPushBack(input_handle=entries, tensor=entry)
    frame.update(logs=frame.effects.logs | {(log, node.log_dtype.name): entries})
    return results
