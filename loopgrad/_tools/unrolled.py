"""Finds the Python loops that tracing has unrolled, by the lines that made very many ops."""

import collections
from collections.abc import Iterator

import tensorflow as tf

from loopgrad._base import source
from loopgrad._base.tf_private import tf_graphs
from loopgrad._tracing import reader

_MANY_OPS = 1000
# Finding an op's line is slow, so only a sample is looked at. A prime stride meets all the ops of a body.
_STRIDE = 13
# Outside a loop, a call stack makes only a few ops.
_REPEATS = 50


def notes(graph: tf.Graph) -> Iterator[str]:
    operations = graph.get_operations()
    if len(operations) >= _MANY_OPS:
        places = collections.Counter(
            (source.line_of(op), tuple((frame.filename, frame.lineno) for frame in op.traceback or ()))
            for op in operations[::_STRIDE]
        )
        (line, _), count = places.most_common(1)[0]
        if count * _STRIDE >= _REPEATS:
            yield (
                f"A Python loop around {line} seems to have been unrolled: its function has "
                f"{len(operations):,} ops. Such a loop cannot be converted. Write `for i in tf.range(n)`, "
                "with a tf.TensorArray in place of a list, or use loopgrad.scan."
            )
    for op in filter(reader.is_transparent, operations):
        for inner in tf_graphs.subgraphs(op):
            yield from notes(inner)
