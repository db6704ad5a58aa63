"""Random ops as functions of a seed, so that the backward pass can repeat the forward pass's draws."""

import hashlib
import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

if TYPE_CHECKING:
    from loopgrad._tracing.program import Node

Draw = Callable[..., list[tf.Tensor]]
_PHILOX, _AUTO_SELECT = 1, 3
_SCRAMBLING_KEY = 0x02461E293EC8F720


def key_slot(node: "Node") -> str:
    """The input from which a draw's numbers follow."""
    return f"key{node.seeds or ''}"


def fresh_key(seeds: tuple[int, int] | None) -> tf.Tensor:
    """The one stateful draw that a call makes for its ops with these seeds, or for those with none."""
    first, second = seeds or tf.compat.v1.random.get_seed(None)
    halves = tf.raw_ops.RandomUniformInt(
        shape=[2], minval=tf.int32.min, maxval=tf.int32.max, seed=first, seed2=second
    )
    key = tf.bitcast(halves, tf.int64)
    replica = tf.distribute.get_replica_context()
    # Workers that set the same global seed draw the same key.
    if replica is not None and replica.num_replicas_in_sync > 1:
        key = fold(key, replica.replica_id_in_sync_group, "replica")
    return key


def fold(key: tf.Tensor, counter: Any, place: object) -> tf.Tensor:
    """A different key for each value of `counter`.

    Each place has its own odd 64-bit stride, so the keys of different steps, nested loops and calls
    meet only by chance. Stateless ops scramble their seed, so nearby keys give unrelated numbers.
    """
    digest = hashlib.blake2b(repr(place).encode(), digest_size=8).digest()
    return key + tf.cast(counter, tf.int64) * (int.from_bytes(digest, "little", signed=True) | 1)


def seed(key: tf.Tensor, site: int) -> tf.Tensor:
    """The seed of one op, as the two int32 that XLA wants."""
    return tf.bitcast(fold(key, site, "site"), tf.int32)


def twin(op_type: str, *names: str, dtype: str = "dtype") -> Draw:
    """A draw by the stateless op `op_type`, whose inputs other than the seed are `names`."""

    def draw(node: "Node", seed: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
        options = {dtype: node.specs[0].dtype} if dtype else {}
        return [getattr(tf.raw_ops, op_type)(seed=seed, **dict(zip(names, inputs)), **options)]

    return draw


def _per_parameter(draw: Draw) -> Draw:
    """The stateful gamma and Poisson ops leave the parameter's shape out of `shape`."""
    return lambda node, seed, shape, parameter: draw(
        node, seed, tf.concat([shape, tf.shape(parameter, shape.dtype)], 0), parameter
    )


def _truncated(node: "Node", seed: tf.Tensor, shape: tf.Tensor, *parameters: tf.Tensor) -> list[tf.Tensor]:
    """The stateful op has its batch of parameters on the first axis, the stateless one on the last."""
    names = ("means", "stddevs", "minvals", "maxvals")
    draw = twin("StatelessParameterizedTruncatedNormal", "shape", *names, dtype="")
    return [tf.transpose(draw(node, seed, tf.reverse(shape, [0]), *parameters)[0])]


def _shuffle(node: "Node", seed: tf.Tensor, value: tf.Tensor) -> list[tf.Tensor]:
    """By sorting, because XLA has no StatelessShuffle."""
    if value.shape.rank == 0:
        return [value]
    ranks = tf.random.stateless_uniform(tf.shape(value)[:1], seed, 0, 2**53, tf.int64, alg="philox")
    return [tf.gather(value, tf.argsort(tf.cast(ranks, tf.float64)))]


def _bounding_box(node: "Node", seed: tf.Tensor, *inputs: tf.Tensor) -> list[tf.Tensor]:
    attrs = node.attrs
    return list(
        tf.raw_ops.StatelessSampleDistortedBoundingBox(
            image_size=inputs[0],
            bounding_boxes=inputs[1],
            min_object_covered=inputs[2] if len(inputs) > 2 else attrs["min_object_covered"].f,
            seed=seed,
            aspect_ratio_range=list(attrs["aspect_ratio_range"].list.f),
            area_range=list(attrs["area_range"].list.f),
            max_attempts=attrs["max_attempts"].i,
            use_image_if_no_bounding_boxes=attrs["use_image_if_no_bounding_boxes"].b,
        )
    )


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


# XLA and TensorFlow's own kernels get the same Philox bits from a seed, but make different floats of
# them. What follows makes the kernels' floats under XLA, so that compiling does not change a draw.


def _uniform(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Random mantissa bits under the exponent of 1, less 1."""
    options = {"key": key, "counter": counter, "alg": _PHILOX, "dtype": tf.uint32}
    if dtype == tf.float32:
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(shape=shape, **options)
        return tf.bitcast(bits & 0x7FFFFF | 0x3F800000, dtype) - 1
    pairs = tf.raw_ops.StatelessRandomUniformFullIntV2(shape=[tf.reduce_prod(shape), 2], **options)
    high, low = tf.unstack(tf.cast(pairs, tf.int64), 2, axis=1)
    bits = tf.bitwise.left_shift(high & 0xFFFFF | 0x3FF00000, 32) | low
    return tf.reshape(tf.bitcast(bits, dtype) - 1, shape)


def _normal(shape: tf.Tensor, key: tf.Tensor, counter: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """The Box-Muller transform of consecutive pairs."""
    size = tf.reduce_prod(shape)
    first, second = tf.unstack(_uniform(tf.stack([(size + 1) // 2, 2]), key, counter, dtype), 2, axis=1)
    radius, angle = tf.sqrt(-2 * tf.math.log(tf.maximum(first, 1e-7))), 2 * math.pi * second
    pairs = tf.stack([tf.sin(angle) * radius, tf.cos(angle) * radius], 1)
    return tf.reshape(tf.reshape(pairs, [-1])[:size], shape)


def _key_and_counter(node: "Node", seed: tf.Tensor) -> list[tf.Tensor]:
    """TensorFlow's kernels scramble a seed by using it as Philox's counter under a fixed key."""
    mixed = tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=[2],
        key=tf.constant([_SCRAMBLING_KEY], tf.uint64),
        counter=tf.bitcast(tf.cast(seed, tf.int64), tf.uint64),
        alg=_PHILOX,
        dtype=tf.uint64,
    )
    return [mixed[:1], tf.stack([tf.constant(0, tf.uint64), mixed[1]])]


def _from_key(make: Callable[..., tf.Tensor]) -> Draw:
    return lambda node, shape, key, counter, _: [make(shape, key, counter, node.specs[0].dtype)]


def _from_seed(make: Callable[..., tf.Tensor]) -> Draw:
    return lambda node, seed, shape: [make(shape, *_key_and_counter(node, seed), node.specs[0].dtype)]


def _integers(node: "Node", seed: tf.Tensor, shape: tf.Tensor, *bounds: tf.Tensor) -> list[tf.Tensor]:
    key, counter = _key_and_counter(node, seed)
    options = {"key": key, "counter": counter, "alg": _PHILOX, "minval": bounds[0], "maxval": bounds[1]}
    return [tf.raw_ops.StatelessRandomUniformIntV2(shape=shape, **options)]


_PORTABLE: dict[str, Any] = {
    "RandomUniform": _from_seed(_uniform),
    "RandomStandardNormal": _from_seed(_normal),
    "RandomUniformInt": _integers,
    "StatelessRandomGetKeyCounter": _key_and_counter,
    "StatelessRandomUniformV2": _from_key(_uniform),
    "StatelessRandomNormalV2": _from_key(_normal),
}


def is_random(node: "Node") -> bool:
    """Whether XLA's version of this op gives other numbers than TensorFlow's."""
    stateless = re.match("Stateless(Random|Truncated|Parameterized|Multinomial|Shuffle|Sample)", node.type)
    on_generator = node.type.startswith("Stateful") and node.type != "StatefulPartitionedCall"
    integers = node.type in ("StatelessRandomUniformIntV2", "StatelessRandomUniformFullIntV2")
    return bool(stateless or on_generator or node.type in TWINS) and not integers


def portable(node: "Node") -> Draw | None:
    """A version of this op that draws the same numbers under XLA as outside it, if there is one."""
    if node.type not in _PORTABLE or node.specs[0].dtype in (tf.float16, tf.bfloat16):
        return None
    if node.type.endswith("V2") and node.algorithm not in (_PHILOX, _AUTO_SELECT):
        return None
    return _PORTABLE[node.type]
