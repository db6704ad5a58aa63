"""Runs one of TensorFlow's loops as loopgrad's, from the graphs that TensorFlow has traced.

So the user's functions are called once, and by TensorFlow's rules, just as they would be without loopgrad.
"""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from loopgrad._base.errors import UnsupportedError
from loopgrad._base.tensors import is_differentiable
from loopgrad._base.tf_private import tf_graphs, tf_tapes, tf_values, tf_xla
from loopgrad._convert.plain_loops import PlainLoop
from loopgrad._engines.loop import Options
from loopgrad._ir import linearity
from loopgrad._ir.step import CONDITION, INDEX
from loopgrad._planner.carried import Carried, carries_of, is_compiled
from loopgrad._planner.limits import UnknownShapeError
from loopgrad._planner.recognition import Scan
from loopgrad._tracing import reader, seeded_draws
from loopgrad._tracing.arrays import ArrayLeaf
from loopgrad._tracing.body import step_of
from loopgrad._tracing.captures import Captures
from loopgrad._tracing.derivatives import Given, NoGradientError, pull_back
from loopgrad._tracing.over import Over, bound_on_steps
from loopgrad._tracing.trace import TracedStep


def adopted(plain: PlainLoop, options: Options, checkpoints: int | str) -> tuple[list[tf.Tensor], bool]:
    """What the loop's op would give, and whether it keeps any limit.

    After this, TensorFlow cannot use the loop's graphs, even if it raises.
    """
    slots = {f"c{i}": position for i, position in enumerate(plain.positions)}
    # The body's own shapes and contents, which later ops count on.
    like = {slot: (plain.body.inputs[i].shape, plain.body.outputs[i]) for slot, i in slots.items()}
    loop = _carried(plain, slots, options)
    recognition = loop.recognised(_condition(plain, plain.inputs))
    scan = recognition.scan()
    _refuse_other_numbers(plain, scan)
    _refuse_what_would_fail_later(loop, scan)
    try:
        outputs = loop.run(scan, checkpoints)
    except UnknownShapeError:
        loop.options = replace(options, memory_limit=None)
        outputs = loop.run(scan, checkpoints)
    final, results = recognition.final(outputs), list(plain.inputs)
    for slot, position in slots.items():
        shape, output = like[slot]
        results[position] = tf.identity(final[slot])
        results[position].set_shape(shape)
        tf_values.copy_handle_data(output, results[position])
    return results, loop.options is options


def _carried(plain: PlainLoop, slots: dict[str, int], options: Options) -> Carried:
    traced, over = _step(plain, slots, options), Over(bound_on_steps(plain.maximum_iterations))
    variables, initial = zip(slots, plain.variables), {slot: plain.inputs[i] for slot, i in slots.items()}
    arrays = {s: ArrayLeaf("A loop variable", v) for s, v in variables if isinstance(v, tf.TensorArray)}
    carries, unstored = carries_of(traced, slots, arrays)
    specs = traced.step.specs
    shapes = {f"Loop variable {i}": (initial[s].shape, specs[s].shape) for i, s in enumerate(slots)}
    changed = {name: (old, new) for name, (old, new) in shapes.items() if not new.is_subtype_of(old)}
    scan = Scan(traced, initial | over.inputs, over.length, carries)
    return Carried(scan, options, arrays, unstored, changed, notes=(f"Converted from {options.name}.",))


def _step(plain: PlainLoop, slots: dict[str, int], options: Options) -> TracedStep:
    """The body, followed by the condition for the next step."""
    graph = plain.body
    inputs, outputs = ({s: tensors[i] for s, i in slots.items()} for tensors in (graph.inputs, graph.outputs))
    with graph.as_default():
        outputs[CONDITION] = _condition(plain, graph.outputs)
        inputs[INDEX] = tf.compat.v1.placeholder(tf.int32, [])
        # Such as the stride of a `for` over `tf.range`, which has to be known for the steps to be counted.
        for outer, inner in graph.captures:
            is_number = outer.dtype.is_integer and outer.shape.rank == 0 and tf.is_symbolic_tensor(outer)
            if is_number and (known := tf.get_static_value(outer)) is not None:
                tf_graphs.reroute(inner, tf.constant(known, outer.dtype))
    graph.inputs, graph.outputs = [*inputs.values(), *graph.internal_captures], list(outputs.values())
    return step_of(graph, inputs, outputs, Captures(), options.jit_compile is True)


def _condition(plain: PlainLoop, arguments: Sequence[tf.Tensor]) -> tf.Tensor:
    """Copy the ops of the user's condition into the current graph."""
    cond, graph = plain.cond, tf.compat.v1.get_default_graph()
    result = cond.outputs[0]
    if plain.maximum_iterations is not None:
        while result.op.type != "LogicalAnd":
            result = result.op.inputs[0]
        result = result.op.inputs[1]
    copies = {old.name: new for old, new in zip(cond.inputs, arguments)}
    roots = [*filter(reader.may_have_effects, cond.get_operations()), result.op]
    with tf_tapes.stop_recording():
        for op in reader.ancestors(roots, {tensor.op for tensor in cond.inputs}):
            tf_graphs.copy_functions(op, graph)
            attrs = {name: attr for name, attr in op.node_def.attr.items() if name != "_class"}
            copy = graph.create_op(op.type, [copies[t.name] for t in op.inputs], attrs=attrs, name=op.type)
            for old, new in zip(op.outputs, copy.outputs):
                new.set_shape(old.shape)
                tf_values.copy_handle_data(old, new)
                copies[old.name] = new
        return tf.reshape(tf.cast(copies[result.name], tf.bool), [])


def _refuse_other_numbers(plain: PlainLoop, scan: Scan) -> None:
    """Raise if a seeded op would not draw what it draws in the plain loop. XLA ignores seeds anyway."""
    is_counted = CONDITION not in scan.traced.step.output_specs
    found = list(seeded_draws.seeded(scan.traced.with_plain_draws(is_counted).step.program, is_counted))
    # The first test of the condition is an op of its own, with a state of its own.
    found += [(node, False) for node in reader.Reader().whole(plain.cond).walk() if node.is_seeded]
    for node, is_plain in () if tf_xla.in_xla_context() else found:
        if not is_plain:
            raise UnsupportedError(
                f"Its seeded {node.type} op would draw other numbers. Draw from a tf.random.Generator "
                "instead, or with a stateless op."
            )


def _refuse_what_would_fail_later(loop: Carried, scan: Scan) -> None:
    """Once the gradient is taken or XLA compiles, it is too late to leave the loop as it was."""
    step = scan.traced.step
    lists = {slot for slot in scan.carries if step.specs[slot].dtype == tf.variant}
    if is_compiled(loop.options) and (loop.changed_shapes or lists.difference(loop.dense_lists(scan))):
        raise UnsupportedError(
            "Under XLA, loop variables must keep their shapes, and a TensorArray must have a known size, "
            "and be small if it is both read and written."
        )
    if not step.from_custom_gradient:
        return
    seeds = [Given(slot) for slot, spec in sorted(step.output_specs.items()) if is_differentiable(spec.dtype)]
    try:
        pulled, _ = pull_back(scan.traced, seeds, step.specs)
    except NoGradientError:  # Nor has the plain loop one.
        return
    is_drawing = any(node.derived and node.is_seeded for node in pulled.step.program.walk())
    if is_drawing and not tf_xla.in_xla_context():
        raise UnsupportedError(
            "A custom gradient in it has a seeded random op, which would draw other numbers."
        )
    inputs = [*scan.inputs.values(), *scan.traced.captures.externals.values()]
    if tf_tapes.may_differentiate_twice(inputs) and not linearity.is_linear(step, pulled.step):
        raise UnsupportedError(
            "It may be differentiated twice, and has a custom gradient that may not be linear."
        )
