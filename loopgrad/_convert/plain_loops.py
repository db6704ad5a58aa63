"""One of TensorFlow's own loops: what can be read off its graphs, and whether it has to stay as it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import are_known, is_differentiable, is_inexact
from loopgrad._base.tf_private import tf_settings, tf_tapes, tf_values
from loopgrad._base.units import format_bytes
from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Program
from loopgrad._planner import call_sites
from loopgrad._planner.call_sites import Left
from loopgrad._tracing import connections, reader, sharing

# By the name scope that each opens.
_MAKERS = {"map": "tf.map_fn", "scan": "tf.scan", "foldl": "tf.foldl", "foldr": "tf.foldr"}
# TensorFlow puts a counter of its own and `maximum_iterations` before the user's loop variables.
FIRST_VARIABLE = 2


@dataclass
class PlainLoop:
    """A `tf.while_loop` that has been traced, and whose op is about to be made."""

    # The loop variables and then the captures, in the order in which both graphs take them.
    inputs: Sequence[tf.Tensor]
    cond: tf.Graph
    body: tf.Graph
    # What the user passed. There is a variable for each tensor.
    variables: list[Any]
    maximum_iterations: Any
    back_prop: bool

    @property
    def positions(self) -> range:
        return range(FIRST_VARIABLE, FIRST_VARIABLE + len(self.variables))

    @property
    def line(self) -> str:
        return source.line_of(self.inputs[0].op)


def maker(op: tf.Operation) -> str:
    """What made a loop, from its op or its counter."""
    if any("keras" in frame.filename and "rnn" in frame.filename for frame in op.traceback or ()):
        return "Keras RNN"
    scopes = op.name.lower().removesuffix("/loop_counter").split("/")[:-1]
    return _MAKERS.get(scopes[-1].rstrip("_0123456789") if scopes else "", "tf.while_loop")


def steps(inputs: Sequence[tf.Tensor], cond: tf.Graph, body: tf.Graph) -> int | None:
    """Bound the steps of a loop that has these inputs and graphs."""
    test, step = (reader.Reader(refuses=False).whole(graph) for graph in (cond, body))

    def known(position: int) -> Any:
        return tf_values.static_value(inputs[position]) if inputs[position].shape == [] else None

    return sizes.most_steps(test, step, known)


# A loop stays if its steps make less than this in all.
CONVERTED_BYTES = 2**18
_ON_VARIABLES = ops.Kind.READ, ops.Kind.WRITE


def why_left(plain: PlainLoop, is_compiled: bool = False) -> Left | None:
    """It changes neither of the loop's graphs."""
    if not (plain.back_prop and _has_derivative(plain, of_constants=True)):
        return Left("It needs no gradient.")
    left = _obstacle(plain, is_compiled)
    # Only `tf.gradients` could ask for that of a constant, so nothing is likely to be lost.
    return left and left._replace(is_loss=left.is_loss and _has_derivative(plain, of_constants=False))


def _obstacle(plain: PlainLoop, is_compiled: bool) -> Left | None:
    try:
        cond = reader.Reader().whole(plain.cond)
        program = reader.Reader().whole(plain.body)
        written = [plain.inputs[position] for position in program.writes]
    except UnsupportedError as error:
        return _if_it_trains(plain, _written_by_own_ops(plain)) or Left(str(error), is_loss=True)
    if left := _if_it_trains(plain, written):
        return left
    if any(plain.inputs[i].dtype == tf.resource for i in plain.positions):
        return Left("It carries a resource.", is_loss=True)
    if plain.body.deferred_external_captures:
        return Left("It closes over a value that is only known at call time.", is_loss=True)
    if any(isinstance(each, tf.TensorArray) and each.dtype == tf.string for each in plain.variables):
        return Left("It carries a TensorArray of strings.", is_loss=True)
    nodes = [*cond.walk(), *program.walk()]
    if any(node.type == "PyFunc" for node in nodes) and any(node.kind in _ON_VARIABLES for node in nodes):
        fix = "If that function is pure, pass it stateful=False."
        return Left(f"It uses variables, which its tf.numpy_function may use too. {fix}", is_loss=True)
    if sharing.doubtful_pairs(written, (tensor for tensor in plain.inputs if tensor.dtype == tf.resource)):
        return Left(sharing.TWO_HANDLES, is_loss=True)
    # These may turn out not to convert when the condition has been tested once.
    may_fail = is_compiled or program.has_custom_gradient or any(node.is_seeded for node in nodes)
    read = {cond.origins.get(node.inputs[0]) for node in cond.nodes if node.kind is ops.Kind.READ}
    may_fail |= not read <= program.writes | cond.writes
    if may_fail and any(node.changes_state for node in cond.nodes):
        reason = "Its condition writes a variable, and it may prove unconvertible once that has happened."
        return Left(reason, is_loss=True)
    count, each = steps(plain.inputs, plain.cond, plain.body), _made_bytes(program)
    if (
        count is not None
        and each is not None
        and count * each < CONVERTED_BYTES
        and not tf_settings.is_vectorizing()
    ):
        return Left(f"It stores {format_bytes(count * each)} at most, which is too little to matter.")
    return None


def cannot_be_vectorized(plain: PlainLoop) -> bool:
    """Tell whether the loop reads a list of floats, as `tf.scan` does, for which TensorFlow has no such rule.

    One that draws or writes is left all the same, since loopgrad's loop would give other numbers.
    """
    captures = plain.body.inputs[FIRST_VARIABLE + len(plain.variables) :]
    reads = (op for tensor in captures for op in tensor.consumers() if op.type == "TensorListGetItem")
    operations = (op for graph in call_sites.graphs_of(plain.body) for op in graph.get_operations())
    kinds = {ops.kind_of(op.type, op.op_def.is_stateful) for op in operations}
    is_pure = kinds <= {ops.Kind.PURE, ops.Kind.NESTED, ops.Kind.READ, ops.Kind.ONCE}
    return is_pure and any(is_inexact(op.outputs[0].dtype) for op in reads)


def _has_derivative(plain: PlainLoop, of_constants: bool) -> bool:
    """Tell whether a result depends on anything that a tape might watch, or else on a constant."""
    outer = tf.compat.v1.get_default_graph()
    captured = {id(tensor) for tensor in getattr(outer, "inputs", ())}

    def may_vary(tensor: tf.Tensor) -> bool:
        literals = ("TensorListReserve",) if of_constants else ("TensorListReserve", "Const")
        is_literal = tf.is_symbolic_tensor(tensor) and tensor.op.type in literals
        return not is_literal or id(tensor) in captured or tf_tapes.is_watched(tensor)

    pairs = zip(plain.inputs, plain.body.inputs)
    varying = (inner for tensor, inner in pairs if may_vary(tensor))
    inputs = {inner.name: inner for inner in varying if is_differentiable(reader.input_spec(inner).dtype)}
    outputs = [plain.body.outputs[i] for i in plain.positions]
    reached = connections.sources(inputs, outputs)
    return any(output.name in reached for output in outputs)


def _written_by_own_ops(plain: PlainLoop) -> list[tf.Tensor]:
    """For a body that cannot be read whole: the handles that it writes or hands to a function."""

    def may_write(op: tf.Operation) -> bool:
        return ops.facts_of(op.type).kind in (ops.Kind.WRITE, ops.Kind.NESTED) or "Apply" in op.type

    return [t for t, inner in zip(plain.inputs, plain.body.inputs) if any(map(may_write, inner.consumers()))]


def _if_it_trains(plain: PlainLoop, written: list[tf.Tensor]) -> Left | None:
    """Converting a training loop would store the model's weights many times over."""
    variables = (variable for variable in plain.body.variables if variable.trainable)
    trainable = {id(part.handle) for v in variables for part in getattr(v, "values", [v])}
    if tf_tapes.tape_is_active() or trainable.isdisjoint(map(id, written)):
        return None
    return Left("It updates trainable variables under no tape, and so needs no gradient.")


def _made_bytes(program: Program) -> int | None:
    """The size of all that a step makes, if that is known."""
    specs = [spec for n in program.walk() for spec in n.specs if n.type not in ("Const", "ReadVariableOp")]
    has_loop = any(ops.has(node, ops.LOOP) or node.is_compiled_call for node in program.walk())
    is_known = not has_loop and are_known(specs)
    return sizes.total(specs) if is_known else None
