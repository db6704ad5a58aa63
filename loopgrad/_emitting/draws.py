"""Random ops as functions of a seed, so that the backward pass can repeat the forward pass's draws."""

import hashlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from loopgrad._ir.program import Node

Draw = Callable[..., list[tf.Tensor]]


def fresh_key(seeds: tuple[int, int] | None) -> tf.Tensor:
    """The one stateful draw that a call makes for its ops with these seeds, or for those with none."""
    first, second = seeds or tf.compat.v1.random.get_seed(None)
    bounds = {"minval": tf.int32.min, "maxval": tf.int32.max}
    halves = tf.raw_ops.RandomUniformInt(shape=[2], seed=first, seed2=second, **bounds)
    key = tf.bitcast(halves, tf.int64)
    replica = tf.distribute.get_replica_context()
    # Workers that set the same global seed draw the same key.
    if replica is not None and replica.num_replicas_in_sync > 1:
        key = fold(key, replica.replica_id_in_sync_group, "replica")
    return key


def fold(key: tf.Tensor, counter: Any, purpose: object) -> tf.Tensor:
    """A different key for each value of `counter`.

    Each purpose has its own odd 64-bit stride, so the keys of different steps, nested loops and calls
    meet only by chance. Stateless ops scramble their seed, so nearby keys give unrelated numbers.
    """
    digest = hashlib.blake2b(repr(purpose).encode(), digest_size=8).digest()
    return key + tf.cast(counter, tf.int64) * (int.from_bytes(digest, "little", signed=True) | 1)


def seed(key: tf.Tensor, site: int) -> tf.Tensor:
    """The seed of one op, as the two int32 that XLA wants."""
    return tf.bitcast(fold(key, site, "site"), tf.int32)


def twin(op_type: str, *names: str, dtype: str = "dtype") -> Draw:
    """A draw by the stateless op `op_type`, whose inputs other than the seed are `names`."""

    def draw(node: Node, seed: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        options = {dtype: node.specs[0].dtype} if dtype else {}
        return [getattr(tf.raw_ops, op_type)(seed=seed, **dict(zip(names, inputs)), **options)]

    return draw


def _per_parameter(draw: Draw) -> Draw:
    """The stateful gamma and Poisson ops leave the parameter's shape out of `shape`."""
    return lambda node, seed, shape, p: draw(node, seed, tf.concat([shape, tf.shape(p, shape.dtype)], 0), p)


def _truncated(node: Node, seed: tf.Tensor, shape: tf.Tensor, *parameters: tf.Tensor) -> list[tf.Tensor]:
    """The stateful op has its batch of parameters on the first axis, the stateless one on the last."""
    names = ("means", "stddevs", "minvals", "maxvals")
    draw = twin("StatelessParameterizedTruncatedNormal", "shape", *names, dtype="")
    return [tf.transpose(draw(node, seed, tf.reverse(shape, [0]), *parameters)[0])]


def _shuffle(node: Node, seed: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
    """By sorting, because XLA has no StatelessShuffle."""
    if value.shape.rank == 0:
        return [value]
    ranks = tf.random.stateless_uniform(tf.shape(value)[:1], seed, 0, 2**53, tf.int64, alg="philox")
    return [tf.gather(value, tf.argsort(tf.cast(ranks, tf.float64)))]


def _bounding_box(node: Node, seed: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
    attrs = node.attrs
    covered = inputs[2] if len(inputs) > 2 else attrs["min_object_covered"].f
    options = {name: list(attrs[name].list.f) for name in ("aspect_ratio_range", "area_range")}
    options |= {"image_size": inputs[0], "bounding_boxes": inputs[1], "max_attempts": attrs["max_attempts"].i}
    options["use_image_if_no_bounding_boxes"] = attrs["use_image_if_no_bounding_boxes"].b
    return tf.raw_ops.StatelessSampleDistortedBoundingBox(min_object_covered=covered, seed=seed, **options)


_poisson = _per_parameter(twin("StatelessRandomPoisson", "shape", "lam"))

# Each takes the node, a seed and the op's inputs.
TWINS: dict[str, Draw] = {
    "RandomUniform": twin("StatelessRandomUniform", "shape"),
    "RandomUniformInt": twin("StatelessRandomUniformInt", "shape", "minval", "maxval", dtype=""),
    "RandomStandardNormal": twin("StatelessRandomNormal", "shape"),
    "TruncatedNormal": twin("StatelessTruncatedNormal", "shape"),
    "ParameterizedTruncatedNormal": _truncated,
    "RandomGamma": _per_parameter(twin("StatelessRandomGammaV2", "shape", "alpha", dtype="")),
    "RandomPoisson": _poisson,
    "RandomPoissonV2": _poisson,
    "Multinomial": twin("StatelessMultinomial", "logits", "num_samples", dtype="output_dtype"),
    "RandomShuffle": _shuffle,
    "SampleDistortedBoundingBox": _bounding_box,
    "SampleDistortedBoundingBoxV2": _bounding_box,
}
