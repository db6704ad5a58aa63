"""Gives the small batches of a Keras 3 model a step of their own, which is neither split nor recomputed.

With a new length in each batch Keras traces the step for any length. Splitting such a step takes many times
as long as tracing it, which a batch that holds little would not repay.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from loopgrad._base import context
from loopgrad._base.tensors import are_known
from loopgrad._base.tf_private import tf_graphs
from loopgrad._convert.conversion import Conversion
from loopgrad._convert.recomputing import gradients
from loopgrad._ir import ops, sizes
from loopgrad.keras._stock import runs_stock_methods

_SMALL_BATCH_BYTES = 2**27


class TrainFunction:
    """Stands for a model's `train_function`, and picks one of two for each batch."""

    def __init__(self, converted: Callable[..., Any], for_small: Callable[..., Any]) -> None:
        self._converted = converted
        self._for_small = tf.function(lambda data: for_small(iter([data])), autograph=False)
        # The specs of the first batch, those that cover the small ones too, and the bytes of the first.
        self._first: Any = None
        self._general: Any = None
        self._bytes: float | None = None
        self.is_small = False

    def __call__(self, iterator: Iterator[Any]) -> Any:
        data = next(iterator)
        specs = keras.tree.map_structure(_spec_of, data)
        self._first = self._first or specs
        self.is_small = specs != self._first and self._bound(specs) < _SMALL_BATCH_BYTES
        with context.changed(keras_batches=self):
            if not self.is_small:
                return self._converted(iter([data]))
            # Keras's function would be traced for this batch's lengths before it is traced for any.
            self._general = keras.tree.map_structure(_covering, self._general or self._first, specs)
            return self._for_small.get_concrete_function(self._general)(data)

    def _bound(self, specs: Any) -> float:
        """Bound what a batch holds. That may grow as the square of each length."""
        try:
            keras.tree.map_structure(_covering, self._first, specs)
        except (TypeError, ValueError):
            return math.inf
        pairs = zip(keras.tree.flatten(specs), keras.tree.flatten(self._first))
        shapes = (zip(new.shape, old.shape) for new, old in pairs if new is not None)
        growths = (math.prod(max(new / (old or 1), 1) for new, old in lengths) for lengths in shapes)
        return (self._bytes or math.inf) * max([1, *growths]) ** 2

    def measure(self, graph: tf.Graph) -> None:
        """Read the first trace of the step."""
        if self._bytes is None:
            waiting = gradients.waiting(graph)
            is_certain = waiting and are_known(waiting) and not _has_hidden_parts(graph)
            self._bytes = sizes.total(waiting) if is_certain else math.inf


def _spec_of(leaf: Any) -> Any:
    """Give the spec of a dense array, and the type of anything else."""
    if isinstance(leaf, tf.Tensor | np.ndarray):
        return tf.TensorSpec(leaf.shape, leaf.dtype)
    return None if leaf is None else type(leaf)


def _covering(first: Any, second: Any) -> tf.TensorSpec | None:
    """Give the spec that leaves open the lengths in which two specs differ."""
    if first is None and second is None:
        return None
    are_alike = all(isinstance(x, tf.TensorSpec) for x in (first, second)) and first.dtype == second.dtype
    if not (are_alike and first.shape.rank == second.shape.rank):
        raise TypeError(f"{first} and {second} differ in more than their lengths.")
    return first.most_specific_common_supertype([second])


def _has_hidden_parts(graph: tf.Graph) -> bool:
    """Tell whether a step has a stateful draw, whose numbers depend on the trace, or a nested gradient."""
    for op in graph.get_operations():
        nested = tf_graphs.subgraphs(op) if ops.has(op, ops.CALL | ops.BRANCH | ops.LOOP) else ()
        is_draw = "seed2" in op.node_def.attr
        if is_draw or any(gradients.takes_gradient(x) or _has_hidden_parts(x) for x in nested):
            return True
    return False


def make_train_function(
    conversion: Conversion, model: Any, plain: Callable[..., Any], force: bool = False
) -> Any:
    """Make two functions where `plain` would make one, unless the user counts on the saving."""
    is_wanted = force or model.train_function is None
    is_wanted &= runs_stock_methods(model, ["make_train_function"], keras.Model)
    is_wanted &= not (conversion.strict or conversion.memory_limit)
    is_distributed = (
        tf.distribute.has_strategy() or model.distribute_strategy is not tf.distribute.get_strategy()
    )
    if is_wanted and model.steps_per_execution == 1 and not (model.run_eagerly or is_distributed):
        plain(force=True)
        first = model.train_function
        plain(force=True)
        model.train_function = TrainFunction(first, model.train_function)
        return None
    return plain(force)
