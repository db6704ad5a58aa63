"""The gradients of max-pooling, with the winners that TensorFlow's kernels pick.

XLA's first gradient picks others next to a NaN, and its second compares values by their first 16 bits.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from loopgrad._ir.program import Node
from loopgrad._transforms.rewriting import Rewritten
from loopgrad._xla.meaning import obstacles


class _Windows:
    def __init__(self, node: Node, image: tf.TensorShape, result: tf.TensorShape) -> None:
        self.sizes, self.strides = (list(node.attrs[name].list.i[1:3]) for name in ("ksize", "strides"))
        self.spans = [(count - 1) * stride + 1 for count, stride in zip(result[1:3], self.strides)]
        totals = [max(span + n - 1 - side, 0) for span, n, side in zip(self.spans, self.sizes, image[1:3])]
        self.pads = [[0, 0], *([total // 2, total - total // 2] for total in totals), [0, 0]]
        self.inside = np.pad(np.ones([1, *image[1:3], 1], bool), self.pads)

    def taps(self) -> Iterator[tuple[slice, ...]]:
        """For each entry of the window in turn, its places in the padded image."""
        for starts in itertools.product(*map(range, self.sizes)):
            cuts = zip(starts, self.spans, self.strides)
            yield slice(None), *(slice(start, start + span, stride) for start, span, stride in cuts)


def _windows(node: Node, image: tf.Tensor, result: tf.Tensor) -> _Windows | None:
    known = image.shape.num_elements() and result.shape.num_elements()
    return _Windows(node, image.shape, result.shape) if known and not obstacles.odd_window(node) else None


def gradient(node: Node, image: tf.Tensor, result: tf.Tensor, cotangent: tf.Tensor) -> Rewritten:
    """A window's first entry wins until a later one is greater."""
    if (windows := _windows(node, image, result)) is None:
        return None
    padded, seen = tf.pad(image, windows.pads), np.array(False)
    best, winner = tf.zeros_like(cotangent), tf.zeros(result.shape, tf.int32)
    for number, tap in enumerate(windows.taps()):
        wins = tf.logical_and(windows.inside[tap], tf.logical_or(~seen, best < padded[tap]))
        best, winner = tf.where(wins, padded[tap], best), tf.where(wins, np.int32(number), winner)
        seen = seen | windows.inside[tap]
    parts = [
        tf.raw_ops.StridedSliceGrad(
            shape=padded.shape.as_list(),
            begin=[0, rows.start, columns.start],
            end=[image.shape[0], rows.stop, columns.stop],
            strides=[1, rows.step, columns.step],
            dy=tf.where(tf.equal(winner, tf.constant(number, tf.int32)), cotangent, tf.zeros_like(cotangent)),
        )
        for number, (_, rows, columns) in enumerate(windows.taps())
    ]
    return [tf.slice(tf.add_n(parts), [before for before, _ in windows.pads], image.shape)]


def tangent(node: Node, image: tf.Tensor, result: tf.Tensor, change: tf.Tensor) -> Rewritten:
    """A window's first entry that equals its result wins."""
    if (windows := _windows(node, image, result)) is None:
        return None
    padded, change, found = tf.pad(image, windows.pads), tf.pad(change, windows.pads), tf.zeros_like(result)
    for tap in reversed(list(windows.taps())):
        wins = tf.logical_and(windows.inside[tap], tf.equal(padded[tap], result))
        found = tf.where(wins, change[tap], found)
    return [found]
