"""Adds a large matrix product to a sum one panel at a time, so that the product never exists whole.

The gradient of a large weight matrix is such a product at every step. A GPU's library adds it in place.
"""

from typing import Any

import tensorflow as tf

from loopgrad._base.tensors import run_along
from loopgrad._ir import sizes
from loopgrad._planning.budget import dividing
from loopgrad._planning.target import Target


def added_in_panels(total: tf.Tensor, term: tf.Tensor, target: Target) -> tf.Tensor | None:
    """`total + term`, if `term` has just been written as a large product, or as a sum that holds one."""
    shape = total.shape
    if shape.rank != 2 or not shape.is_fully_defined() or shape != term.shape or target.on_gpu:
        return None
    if sizes.size(total) < target.paneled_caches * target.cached_bytes:
        return None
    op = term.op
    while op.type in ("Identity", "Cast", "Reshape") and op.inputs[0].shape == shape:
        # Only a cast that loses nothing may be done later.
        before, after = op.inputs[0].dtype, op.outputs[0].dtype
        if before != after and not (before.is_floating and after.is_floating and before.size < after.size):
            return None
        op = op.inputs[0].op
    if op.type == "AddN":
        for part in op.inputs:
            panels = added_in_panels(total, part, target)
            total = total + tf.cast(part, total.dtype) if panels is None else panels
        return total
    return _add_product(total, op, target) if op.type == "MatMul" else None


def _add_product(total: tf.Tensor, product: tf.Operation, target: Target) -> tf.Tensor:
    (height, width), factors = total.shape, list(product.inputs)
    flips = [product.get_attr("transpose_a"), product.get_attr("transpose_b")]

    def panel(side: int, start: Any, size: int) -> tf.Tensor:
        """Some rows (side 0) or columns (side 1) of the product."""
        part = run_along(factors[side], side ^ flips[side], start, size)
        return tf.cast(tf.matmul(*([factors[0], part] if side else [part, factors[1]]), *flips), total.dtype)

    def repeat(count: int, add: Any, total: tf.Tensor) -> tf.Tensor:
        return tf.while_loop(
            lambda i, _: i < count, lambda i, t: (i + 1, add(i, t)), (0, total), parallel_iterations=1
        )[1]

    entries, narrowest = target.cached_bytes // total.dtype.size, target.narrowest_panel
    # Scatters update whole rows, so panels of columns need each row to fold into equal pieces.
    if width > height and (columns := dividing(width, max(entries // height, narrowest))):
        count = width // columns

        def add_columns(i: tf.Tensor, pieces: tf.Tensor) -> tf.Tensor:
            rows = tf.range(height)[:, None] * count + i
            return tf.tensor_scatter_nd_add(pieces, rows, panel(1, i * columns, columns))

        return tf.reshape(repeat(count, add_columns, tf.reshape(total, [-1, columns])), total.shape)

    rows = max(entries // width, narrowest)

    def add_rows(i: Any, total: tf.Tensor, size: int = rows) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(total, tf.range(size)[:, None] + i * rows, panel(0, i * rows, size))

    count, rest = divmod(height, rows)
    total = repeat(count, add_rows, total) if count else total
    return add_rows(count, total, rest) if rest else total
