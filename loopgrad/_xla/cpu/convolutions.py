"""The gradients of a 2-D convolution, as convolutions.

XLA's CPU backend has a fast kernel for one order of axes. It rearranges a gradient's operands into that
order only outside loops, and inside them falls back on code that is ten times slower.
"""

from typing import Any

import tensorflow as tf

from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, rewritten


def as_convolutions(program: Program) -> Program:
    rules: dict[str, Any] = {"Conv2DBackpropInput": _image_gradient, "Conv2DBackpropFilter": _kernel_gradient}
    return rewritten(program, lambda node: rules.get(node.type))


class Geometry:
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
        totals = [far + reach + 1 - size for far, reach, size in zip(self.travel, self.reach, image[1:3])]
        padding = node.attrs["padding"].s
        if padding == b"EXPLICIT":
            self.before = list(node.attrs["explicit_paddings"].list.i[2:6:2])
        else:
            self.before = [max(total, 0) // 2 if padding == b"SAME" else 0 for total in totals]
        self.after = [total - before for total, before in zip(totals, self.before)]


def _geometry(node: Node, *shapes: tf.TensorShape) -> Geometry | None:
    image, kernel, result = shapes
    applies = is_plain_convolution(node, image, kernel) and result.num_elements()
    return Geometry(node, *shapes) if applies else None


def _convolved(
    image: tf.Tensor, kernel: tf.Tensor, before: list[int], after: list[int], **steps: list[int]
) -> tf.Tensor:
    """A convolution whose padding may be negative."""
    rows, columns = (slice(max(-b, 0), n + min(a, 0)) for b, a, n in zip(before, after, image.shape[1:3]))
    pads = [0, 0, *(max(pad, 0) for pair in zip(before, after) for pad in pair), 0, 0]
    strides, dilations = ([1, *steps.get(name, [1, 1]), 1] for name in ("strides", "dilations"))
    options = {"strides": strides, "dilations": dilations, "padding": "EXPLICIT", "explicit_paddings": pads}
    return tf.raw_ops.Conv2D(input=image[:, rows, columns], filter=kernel, **options)


def _image_gradient(node: Node, _: tf.Tensor, kernel: tf.Tensor, cotangent: tf.Tensor) -> Rewritten:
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

    def of_pixel(row: int, column: int) -> tf.Tensor:
        """Convolve with this pixel's taps alone. A tap of zero would spread a NaN of the cotangent."""
        if row >= height or column >= width:
            return tf.zeros([shape[0], *counts, ins], kernel.dtype)
        own = tf.transpose(kernel[row::down, column::across][::-1, ::-1], [0, 1, 3, 2])
        fewer = [pad - (most - count) for pad, most, count in zip(before, taps, own.shape)]
        return _convolved(cotangent, own, fewer, after, dilations=geometry.dilations)

    if height % down or width % across:
        found = tf.concat([of_pixel(row, column) for row in range(down) for column in range(across)], -1)
    else:
        kernel = tf.reshape(kernel, [taps[0], down, taps[1], across, ins, outs])[::-1, :, ::-1]
        kernel = tf.reshape(tf.transpose(kernel, [0, 2, 5, 1, 3, 4]), [*taps, outs, -1])
        found = _convolved(cotangent, kernel, before, after, dilations=geometry.dilations)
    found = tf.transpose(tf.reshape(found, [-1, *counts, down, across, ins]), [0, 1, 3, 2, 4, 5])
    return [tf.reshape(found, [-1, counts[0] * down, counts[1] * across, ins])[tuple(crop)]]


def _kernel_gradient(node: Node, image: tf.Tensor, _: tf.Tensor, cotangent: tf.Tensor) -> Rewritten:
    """The batch and the channels change places, and so do the strides and the dilations."""
    if (geometry := _geometry(node, image.shape, node.specs[0].shape, cotangent.shape)) is None:
        return None
    image, cotangent = tf.transpose(image, [3, 1, 2, 0]), tf.transpose(cotangent, [1, 2, 0, 3])
    steps = {"strides": geometry.dilations, "dilations": geometry.strides}
    found = _convolved(image, cotangent, geometry.before, geometry.after, **steps)
    return [tf.transpose(found, [1, 2, 0, 3])]


def is_plain_convolution(node: Node, image: tf.TensorShape, kernel: tf.TensorShape) -> bool:
    """Whether it is ungrouped, with channels last, and not both strided and dilated."""
    known = image.num_elements() and kernel.num_elements()
    steps = zip(node.attrs["strides"].list.i, node.attrs["dilations"].list.i)
    channels_last = node.attrs["data_format"].s == b"NHWC"
    return bool(known) and channels_last and image[3] == kernel[2] and all(1 in pair for pair in steps)
