"""Asks TensorFlow for the shapes and the small values that one op gives, from what is known of its inputs."""

import functools
import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from loopgrad._base.tf_private import tf_settings, tf_tapes, tf_values
from loopgrad._ir import ops

# Integers of up to this many entries are computed.
FOLDED_ENTRIES = 64
# More axes come from a shape whose own length is a symbol.
_MOST_AXES = 32
# An op's type and attributes, and the specs and known entries of its inputs.
Call = tuple[str, tuple[tuple[str, bytes], ...], tuple[tf.TensorSpec, ...], tuple[Any, ...]]


def _made(call: Call, is_wide: bool) -> list[tf.Tensor] | None:
    """Make the op in a graph of its own, unless TensorFlow rejects it. If it `is_wide`, it takes int64."""
    op_type, attrs, specs, values = call
    with tf.Graph().as_default() as graph, tf_tapes.stop_recording(), tf_settings.without_op_callbacks():
        parsed, inputs = {name: tf.compat.v1.AttrValue.FromString(attr) for name, attr in attrs}, []
        arguments = graph.op_def_for_type(op_type).input_arg
        counts = (parsed[each.number_attr].i if each.number_attr else 1 for each in arguments)
        type_attrs = [each.type_attr for each, count in zip(arguments, counts) for _ in range(count)]
        for spec, value, type_attr in itertools.zip_longest(specs, values, type_attrs[: len(specs)]):
            dtype = tf.int64 if is_wide and type_attr and spec.dtype in ops.INDEX else spec.dtype
            if type_attr:
                parsed[type_attr] = tf.compat.v1.AttrValue(type=dtype.as_datatype_enum)
            if value is None:
                inputs.append(tf.compat.v1.placeholder(dtype, spec.shape))
            else:
                array = np.frombuffer(value, spec.dtype.as_numpy_dtype).reshape(spec.shape)
                inputs.append(tf.constant(array.astype(dtype.as_numpy_dtype)))
        if op_type == "Cast" and is_wide and parsed["DstT"].type in ops.INDEX:
            parsed["DstT"].type = tf.int64.as_datatype_enum
        try:
            return graph.create_op(op_type, inputs, attrs=parsed).outputs
        except (ValueError, TypeError, tf.errors.OpError):
            return None


@functools.lru_cache(4096)
def inferred(call: Call, is_wide: bool) -> list[tf.TensorShape] | None:
    return (results := _made(call, is_wide)) and [
        tf.TensorShape(None) if (result.shape.rank or 0) > _MOST_AXES else result.shape for result in results
    ]


@functools.lru_cache(4096)
def evaluated(call: Call, is_wide: bool) -> list[np.ndarray] | None:
    results = _made(call, is_wide)
    if results is None or any((result.shape.num_elements() or 0) > FOLDED_ENTRIES for result in results):
        return None
    values = [tf_values.static_value(result) for result in results]
    is_small = all(value is not None and np.size(value) <= FOLDED_ENTRIES for value in values)
    return [np.asarray(x, t.dtype.as_numpy_dtype) for x, t in zip(values, results)] if is_small else None
