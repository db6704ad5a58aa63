"""What splitting and recomputing share: they replace the tensors in a nest, and may fail without harm."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.errors import LoopgradError, LoopgradWarning
from loopgrad._base.tensors import map_tensors
from loopgrad._base.tf_private import tf_settings, tf_tapes, tf_values

T = TypeVar("T")


@context.changed(is_rewriting=True)
def attempt(rewrite: Callable[[], T], otherwise: T, outcome: str, warn: Callable[[str], None]) -> T:
    """Rewrite the current graph. No step of that changes what it computes, so it may stop halfway."""
    try:
        with tf_tapes.stop_recording(), tf_settings.without_op_callbacks(), tf_settings.promotion(False):
            return rewrite()
    except (LoopgradError, LoopgradWarning):  # The user's own options cannot be met.
        raise
    except Exception as error:
        warn(f"{outcome}, since rewriting its graph has failed: {error!r}")
        return otherwise


def replaced(results: Any, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> Any:
    """Give a nest with the `new` tensors in place of the `old` ones."""
    changed = {id(before): after for before, after in zip(old, new) if before is not after}
    return map_tensors(lambda tensor: changed.get(id(tensor), tensor), results) if changed else results


def tensors_of(results: Any) -> list[tf.Tensor]:
    """List the tensors of the current graph in a nest."""
    leaves = (x for x in tf.nest.flatten(results) if not isinstance(x, tf.Variable))
    parts = tf.nest.flatten(
        [x.flow if isinstance(x, tf.TensorArray) else x for x in leaves], expand_composites=True
    )
    return [t for t in parts if tf.is_symbolic_tensor(t) and t.graph is tf.compat.v1.get_default_graph()]


def with_tensors(results: Any) -> Any:
    """Convert the objects in a nest that TensorFlow would convert. They may hold tensors of the graph."""

    def is_opaque(leaf: Any) -> bool:
        known = tf.Tensor, tf.Variable, tf.TensorArray, tf.Operation, tf_values.CompositeTensor
        return hasattr(leaf, "__dict__") and not isinstance(leaf, known)

    def converted(leaf: Any) -> Any:
        with contextlib.suppress(TypeError, ValueError):
            return tf.convert_to_tensor(leaf) if is_opaque(leaf) else leaf
        return leaf

    return (
        tf.nest.map_structure(converted, results)
        if any(map(is_opaque, tf.nest.flatten(results)))
        else results
    )
