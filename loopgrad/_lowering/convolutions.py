"""The gradients of a 2-D convolution, as convolutions.

XLA's CPU backend has a fast kernel for one order of axes. It rearranges a gradient's operands into that
order only outside loops, and inside them falls back on code that is ten times slower.
"""

import math

import tensorflow as tf

from loopgrad._tracing import costs
from loopgrad._tracing.program import Node, Program

# With more pairs of channels than this the products dominate, and TensorFlow's own kernel is faster at them.
_MOST_PAIRS = 128 * 128
# For each result pixel and tap of the kernel, XLA is this much slower, however few the channels. A graph
# takes longer to start each convolution.
_SECONDS_PER_TAP, _SECONDS_TO_START = 8e-9, 6e-5


def slow_one(program: Program) -> str | None:
    """The type of a convolution in the program that makes XLA slower than a graph, if there is one."""
    losses = [(_seconds_lost(node, owner), node.type) for node, owner in program.walk_with_owners()]
    return max(losses)[1] if sum(seconds for seconds, _ in losses) > 0 else None


def _seconds_lost(node: Node, program: Program) -> float:
    """About how much longer the op takes under XLA. It is negative for all but convolutions."""
    if not node.type.startswith("Conv2D"):
        return math.inf if "Conv" in node.type and "Convert" not in node.type else -costs.op_seconds(node)
    given = [program.value_specs[name] for name in node.inputs]
    image = node.specs[0] if node.type.endswith("Input") else given[0]
    kernel = node.specs[0] if node.type.endswith("Filter") else given[1]
    result = node.specs[0] if node.type == "Conv2D" else given[2]
    # The fast kernel has no double precision.
    is_fast = _is_plain(node, image.shape, kernel.shape) and image.dtype != tf.float64
    if not is_fast or kernel.shape[2:].num_elements() > _MOST_PAIRS:
        return math.inf
    taps = (result.shape[:3].num_elements() or 0) * kernel.shape[:2].num_elements()
    return _SECONDS_PER_TAP * taps - _SECONDS_TO_START - costs.op_seconds(node)


def _is_plain(node: Node, image: tf.TensorShape, kernel: tf.TensorShape) -> bool:
    """Whether it is ungrouped, with channels last, and not both strided and dilated."""
    known = image.num_elements() and kernel.num_elements()
    steps = zip(node.attrs["strides"].list.i, node.attrs["dilations"].list.i)
    channels_last = node.attrs["data_format"].s == b"NHWC"
    return bool(known) and channels_last and image[3] == kernel[2] and all(1 in pair for pair in steps)


class _Geometry:
    """Each list has the height's value and the width's."""

    def __init__(
        self, node: Node, image: tf.TensorShape, kernel: tf.TensorShape, result: tf.TensorShape
    ) -> None:
        def pair(name: str) -> list[int]:
            return list(node.attrs[name].list.i[1:3])

        self.strides, self.dilations = pair("strides"), pair("dilations")
        # How far the kernel reaches beyond its first entry, and how far it moves.
        self.reach = [(size - 1) * dilation for size, dilation in zip(kernel[:2], self.dilations)]
        self.travel = [(size - 1) * stride for size, stride in zip(result[1:3], self.strides)]
        # The padding in all. It is negative where the kernel never gets to the last entries.
        totals = [
            travel + reach + 1 - size for travel, reach, size in zip(self.travel, self.reach, image[1:3])
        ]
        padding = node.attrs["padding"].s
        if padding == b"EXPLICIT":
            self.before = list(node.attrs["explicit_paddings"].list.i[2:6:2])
        else:
            self.before = [max(total, 0) // 2 if padding == b"SAME" else 0 for total in totals]
        self.after = [total - before for total, before in zip(totals, self.before)]


def _geometry(node: Node, *shapes: tf.TensorShape) -> _Geometry | None:
    image, kernel, result = shapes
    rewritten = _is_plain(node, image, kernel) and result.num_elements() and not costs.on_gpu()
    return _Geometry(node, *shapes) if rewritten else None


def _convolved(
    image: tf.Tensor, kernel: tf.Tensor, before: list[int], after: list[int], **steps: list[int]
) -> tf.Tensor:
    """A convolution whose padding may be negative."""
    rows, columns = (
        slice(max(-b, 0), size + min(a, 0)) for b, a, size in zip(before, after, image.shape[1:3])
    )
    pads = [0, 0, *(max(pad, 0) for pair in zip(before, after) for pad in pair), 0, 0]
    strides, dilations = ([1, *steps.get(name, [1, 1]), 1] for name in ("strides", "dilations"))
    return tf.raw_ops.Conv2D(
        input=image[:, rows, columns],
        filter=kernel,
        strides=strides,
        padding="EXPLICIT",
        explicit_paddings=pads,
        dilations=dilations,
    )


def image_gradient(
    node: Node, _: tf.Tensor, kernel: tf.Tensor, cotangent: tf.Tensor
) -> list[tf.Tensor] | None:
    """The pixels within one stride each see their own taps of the kernel, and come out as channels."""
    shape = node.specs[0].shape
    if (geometry := _geometry(node, shape, kernel.shape, cotangent.shape)) is None:
        return None
    taps, counts, before, after, crop = [], [], [], [], [slice(None)]
    for axis, (stride, padding) in enumerate(zip(geometry.strides, geometry.before)):
        skipped, offset = divmod(padding, stride)
        taps.append(-(-kernel.shape[axis] // stride))
        counts.append(-(-(offset + shape[axis + 1]) // stride))
        before.append((taps[-1] - 1) * geometry.dilations[axis] - skipped)
        after.append(counts[-1] + skipped - cotangent.shape[axis + 1])
        crop.append(slice(offset, offset + shape[axis + 1]))
    (down, across), (height, width, ins, outs) = geometry.strides, kernel.shape
    kernel = tf.pad(kernel, [[0, taps[0] * down - height], [0, taps[1] * across - width], [0, 0], [0, 0]])
    kernel = tf.reshape(kernel, [taps[0], down, taps[1], across, ins, outs])[::-1, :, ::-1]
    kernel = tf.reshape(tf.transpose(kernel, [0, 2, 5, 1, 3, 4]), [*taps, outs, -1])
    found = _convolved(cotangent, kernel, before, after, dilations=geometry.dilations)
    found = tf.transpose(tf.reshape(found, [-1, *counts, down, across, ins]), [0, 1, 3, 2, 4, 5])
    return [tf.reshape(found, [-1, counts[0] * down, counts[1] * across, ins])[tuple(crop)]]


def kernel_gradient(
    node: Node, image: tf.Tensor, _: tf.Tensor, cotangent: tf.Tensor
) -> list[tf.Tensor] | None:
    """The batch and the channels change places, and so do the strides and the dilations."""
    if (geometry := _geometry(node, image.shape, node.specs[0].shape, cotangent.shape)) is None:
        return None
    found = _convolved(
        tf.transpose(image, [3, 1, 2, 0]),
        tf.transpose(cotangent, [1, 2, 0, 3]),
        geometry.before,
        geometry.after,
        strides=geometry.dilations,
        dilations=geometry.strides,
    )
    return [tf.transpose(found, [1, 2, 0, 3])]
