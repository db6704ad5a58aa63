"""The generator behind TensorFlow's random ops, at any counters and in both directions.

Philox makes 128 random bits from a 128-bit counter and a 64-bit key, in ten rounds that can each be undone
(Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011). TensorFlow's ops give only the bits of
consecutive counters. Here a word is an int64 that holds 32 bits.
"""

from typing import Any

import tensorflow as tf

# The number by which stateless ops name it.
ALGORITHM = 1
WORD = 2**32 - 1
_MULTIPLIERS, _KEY_INCREMENTS, _ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


def _upper(number: Any) -> Any:
    return (tf.bitwise.right_shift(number, 32) if tf.is_tensor(number) else number >> 32) & WORD


def _round_key(key: Any, number: int) -> list[Any]:
    return [(half + number * step) & WORD for half, step in zip((key & WORD, _upper(key)), _KEY_INCREMENTS)]


def words(key: tf.Tensor, lower: tf.Tensor, upper: tf.Tensor) -> list[tf.Tensor]:
    """Compute the four words of each counter, which is given as its two int64 halves."""
    state = [lower & WORD, _upper(lower), upper & WORD, _upper(upper)]
    for number in range(_ROUNDS):
        first, second = (word * multiplier for word, multiplier in zip(state[::2], _MULTIPLIERS))
        keys = _round_key(key, number)
        uppers = _upper(second) ^ state[1] ^ keys[0], _upper(first) ^ state[3] ^ keys[1]
        state = [uppers[0], second & WORD, uppers[1], first & WORD]
    return state


def counters(bits: tf.Tensor, keys: list[int]) -> tf.Tensor:
    """Find the counters that gave these bits. Each is a row of two int64, and has its own key."""
    inverses = tf.constant([pow(multiplier, -1, 2**32) for multiplier in _MULTIPLIERS[::-1]], tf.int64)
    multipliers = tf.constant(_MULTIPLIERS[::-1], tf.int64)
    # The words 0 and 2 of the state, and the words 1 and 3.
    even, odd = bits & WORD, _upper(bits)
    for number in reversed(range(_ROUNDS)):
        factors, key = odd * inverses & WORD, tf.constant([_round_key(k, number) for k in keys], tf.int64)
        even, odd = tf.reverse(factors, [1]), even ^ _upper(factors * multipliers) ^ key
    return even | tf.bitwise.left_shift(odd, 32)
