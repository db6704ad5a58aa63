"""A convolution of one channel, and its gradients, as sums of shifted images.

The convolution libraries work along the channels. A sum fuses with the rest of the step, and is vectorized.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from loopgrad._ir import ops, sizes
from loopgrad._ir.program import Node, Program
from loopgrad._transforms.rewriting import Rewritten, rewritten
from loopgrad._xla.cpu.convolutions import Geometry, is_plain_convolution

# With more, the sum is slower than the convolution, and takes ten times as long to compile.
_MOST_TAPS = 16
_TYPES = "Conv2D", "Conv2DBackpropInput", "Conv2DBackpropFilter"


def unrolled(program: Program) -> Program:
    rules: dict[str, Any] = dict(zip(_TYPES, (_result, _image_gradient, _kernel_gradient)))
    return rewritten(program, lambda node: rules[node.type] if is_stencil(node, program) else None)


def _taps(node: Node, *shapes: tf.TensorShape) -> Iterator[tuple[int, int]]:
    """For each entry of the kernel, how far down and across it looks from a pixel of the result."""
    geometry = Geometry(node, *shapes)
    axes = zip(shapes[1][:2], geometry.dilations, geometry.before)
    return itertools.product(*([i * step - before for i in range(size)] for size, step, before in axes))


def _shifted(images: tf.Tensor, offsets: tuple[int, int], like: tf.TensorShape) -> tf.Tensor:
    """Each pixel is the one that lies at `offsets` from it, or zero. The channel axis is left out."""
    images, cuts, pads = tf.squeeze(images, -1), [slice(None)], [[0, 0]]
    for offset, size, length in zip(offsets, images.shape[1:], like[1:3]):
        start, stop = max(offset, 0), min(offset + length, size)
        if start >= stop:
            return tf.zeros(like[:3], images.dtype)
        cuts.append(slice(start, stop))
        pads.append([start - offset, offset + length - stop])
    return tf.pad(images[tuple(cuts)], pads)


def _weighted(kernel: tf.Tensor, parts: list[tf.Tensor]) -> list[tf.Tensor]:
    terms = map(operator.mul, tf.unstack(tf.reshape(kernel, [-1]), len(parts)), parts)
    return [functools.reduce(operator.add, terms)[..., None]]


def _result(node: Node, image: tf.Tensor, kernel: tf.Tensor) -> Rewritten:
    shape = node.specs[0].shape
    taps = _taps(node, image.shape, kernel.shape, shape)
    return _weighted(kernel, [_shifted(image, tap, shape) for tap in taps])


def _image_gradient(node: Node, _: tf.Tensor, kernel: tf.Tensor, cotangent: tf.Tensor) -> Rewritten:
    shape = node.specs[0].shape
    taps = _taps(node, shape, kernel.shape, cotangent.shape)
    return _weighted(kernel, [_shifted(cotangent, (-down, -across), shape) for down, across in taps])


def _kernel_gradient(node: Node, image: tf.Tensor, _: tf.Tensor, cotangent: tf.Tensor) -> Rewritten:
    shape = node.specs[0].shape
    taps = _taps(node, image.shape, shape, cotangent.shape)
    sums = [tf.reduce_sum(_shifted(image, tap, cotangent.shape) * cotangent[..., 0]) for tap in taps]
    return [tf.reshape(tf.stack(sums), shape)]


def is_stencil(node: Node, program: Program) -> bool:
    """Whether it is a convolution of one channel into one, or a gradient of that, with few taps."""
    if node.type not in _TYPES:
        return False
    image, kernel, result = sizes.convolved(node, program)
    is_plain = is_plain_convolution(node, image.shape, kernel.shape) and bool(result.shape.num_elements())
    is_small = is_plain and kernel.shape[2:] == [1, 1] and kernel.shape.num_elements() <= _MOST_TAPS
    return is_small and image.dtype in ops.FULL and set(node.attrs["strides"].list.i) == {1}
