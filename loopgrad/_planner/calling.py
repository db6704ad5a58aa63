"""Calls a planned loop, and bounds how often XLA compiles one whose shapes change from call to call.

The first few shapes that a body meets are compiled for, and all later ones run as a graph.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from loopgrad._base.cache import Cache
from loopgrad._base.notes import Mark
from loopgrad._base.tensors import Values, after, are_known
from loopgrad._base.tf_private import tf_functions, tf_graphs, tf_settings, tf_tapes
from loopgrad._engines.loop import Loop
from loopgrad._ir.step import LENGTH, USE_XLA, Step
from loopgrad._planner import choosing
from loopgrad._planner.call_sites import SITE, CallSite
from loopgrad._runtime.plan import commit, host_scope
from loopgrad._xla.passes import Mode

_MOST_COMPILED_SHAPES = 8
# An eager call traces the body for its own shapes, so there bodies are told apart by their ops alone.
_compiled_eagerly: Cache[set[int]] = Cache(256, lambda _: None)


def run(loop: Loop, inputs: Values, notes: Sequence[str] = ()) -> Values:
    """Give the loop's outputs, once it has written its variables. `notes` are for `explain`."""
    inputs, step = loop.complete(inputs | loop.stream_keys(inputs)), loop.traced[0].step
    if not tf.executing_eagerly():
        inputs |= _use_xla(loop, inputs)
        SITE.put(tf.no_op(), CallSite(loop, inputs, notes))
    elif (plan := loop.first_plan(inputs)).decision.fallback is not None:
        known = _compiled_eagerly.get(tuple((node.type, node.name) for node in step.program.walk()), set)
        known.update([hash(plan)] * (len(known) < _MOST_COMPILED_SHAPES))
        if hash(plan) not in known:
            loop.choices = replace(loop.choices, not_compiled="its shapes keep changing")
    with loop.traced[0].captures.waiting(), host_scope(step):
        return commit(loop.traced, inputs, loop(inputs))


def _use_xla(loop: Loop, inputs: Values) -> Values:
    """Make the input USE_XLA, if nothing but unknown lengths stands in the way of compiling."""
    is_open = loop.can_decline and not are_known(inputs.values())
    if not (is_open and choosing.may_choose_at_run_time(loop.options)):
        return {}
    plan = loop.first_plan(inputs | {USE_XLA: tf.TensorSpec([], tf.bool)})
    specs = plan.signature.values.items() if plan.decision.mode == Mode.COMPILED else ()
    lengths = [tf.shape(inputs[s])[i] for s, spec in specs for i, n in enumerate(spec.shape) if n is None]
    # XLA would refuse shapes that do not fit the body, even if that never runs.
    step = loop.traced[0].step
    return {USE_XLA: is_compiled_for(step, lengths) & (inputs.get(LENGTH, 1) > 0)} if lengths else {}


def is_compiled_for(step: Step, lengths: Sequence[tf.Tensor]) -> tf.Tensor:
    """Tell at run time whether to compile for the `lengths` that tracing did not know. None may be 0."""
    name, most = f"{Mark.SHAPES.value}_{step.program.digest}", _MOST_COMPILED_SHAPES
    factors = [pow(1_000_003, power, 2**61 - 1) for power in range(len(lengths))]

    def look_up(lengths: tf.Tensor) -> tf.Tensor:
        key = tf.reduce_sum(tf.cast(lengths, tf.int64) * tf.constant(factors, tf.int64), keepdims=True)
        table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name=name)
        found = tf.raw_ops.LookupTableFindV2(table_handle=table, keys=key, default_value=np.int64(0))
        has_room = tf.raw_ops.LookupTableSizeV2(table_handle=table) < most
        is_compiled = (tf.reduce_any(found > 0) | has_room) & tf.reduce_all(lengths > 0)
        keys = key[: tf.cast(is_compiled, tf.int32)]
        insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=tf.ones_like(keys))
        return after([insert], is_compiled)

    look_up.__name__ = Mark.SHAPES.value
    with tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        concrete = tf_functions.traced(look_up, tf.TensorSpec([len(lengths)], tf.int32), opaque=True)
        # Its answer for given lengths never changes. So the call is stateless, and can be vectorized or
        # pruned.
        return tf.ensure_shape(tf_graphs.call_without_effects(concrete, [tf.stack(lengths)])[0], [])
