"""Bounds how often XLA compiles a loop whose shapes change from call to call.

The first few shapes that a body meets are admitted for good, and all later ones run as a graph.
"""

from collections.abc import Hashable, Sequence

import tensorflow as tf

from loopgrad._base import tf_private
from loopgrad._base.cache import Cache
from loopgrad._base.tensors import after
from loopgrad._ir.step import Step
from loopgrad._planning.target import Target
from loopgrad._tracing.reader import ADMISSION

_admitted_eagerly: Cache[set[Hashable]] = Cache(256, lambda _: None)


def admitted_eagerly(step: Step, variant: Hashable, target: Target) -> bool:
    """An eager call traces the body for its own shapes, so bodies are told apart by their ops alone."""
    known = _admitted_eagerly.get(tuple((node.type, node.name) for node in step.program.walk()), set)
    if len(known) < target.most_compiled_shapes:
        known.add(variant)
    return variant in known


def admitted(step: Step, lengths: Sequence[tf.Tensor], target: Target) -> tf.Tensor:
    """At run time, for the `lengths` that tracing did not know. XLA gets no empty tensor."""
    name, most = f"{ADMISSION}_{step.program.digest}", target.most_compiled_shapes
    factors = [pow(1_000_003, power, 2**61 - 1) for power in range(len(lengths))]

    def look_up(lengths: tf.Tensor) -> tf.Tensor:
        key = tf.reduce_sum(tf.cast(lengths, tf.int64) * tf.constant(factors, tf.int64), keepdims=True)
        table = tf.raw_ops.MutableHashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name=name)
        found = tf.raw_ops.LookupTableFindV2(
            table_handle=table, keys=key, default_value=tf.zeros([], tf.int64)
        )
        has_room = tf.raw_ops.LookupTableSizeV2(table_handle=table) < most
        admit = (tf.reduce_any(found > 0) | has_room) & tf.reduce_all(lengths > 0)
        keys = key[: tf.cast(admit, tf.int32)]
        insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=tf.ones_like(keys))
        return after([insert], admit)

    look_up.__name__ = ADMISSION
    with tf_private.stop_recording(), tf_private.without_op_callbacks():
        function = tf.function(look_up, autograph=False, experimental_attributes={"_noinline": True})
        concrete = function.get_concrete_function(tf.TensorSpec([len(lengths)], tf.int32))
        # Its answer for given lengths never changes. So the call is stateless, and can be vectorized or
        # pruned.
        return tf.ensure_shape(tf_private.call_without_effects(concrete, [tf.stack(lengths)])[0], [])
