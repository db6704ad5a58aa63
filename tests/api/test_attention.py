"""`attention`, in blocks of three queries and keys, against the dense computation."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from forcing import forced
from harness import MAIN_MODES, MODES, Plain, agrees, assert_close, normal, tangent, taped

import loopgrad

Q, K, V = normal(2, 7, 4, 3), normal(2, 8, 2, 3), normal(2, 8, 2, 5)
SMALL = dict(cpu_side=3, least_patched=0)


@pytest.fixture(autouse=True)
def small_blocks():
    with forced(SMALL):
        yield


def random_mask(*shape):
    return normal(*shape, seed=3) > -0.3


@pytest.mark.quick_cases("True")
@pytest.mark.parametrize("is_causal", [False, True])
def test_it_equals_keras(is_causal):
    q, k, v, bias = (tf.cast(t, tf.float32) for t in (Q, K, K[::-1], normal(4, 7, 8)))
    mask = random_mask(2, 1, 1, 8) & random_mask(2, 1, 7, 1)

    def through(attend):
        return taped(lambda *args: attend(*args, mask, None, is_causal))(q, k, v, bias)

    assert not tf.reduce_all(tf.reduce_any(mask, -1))
    assert_close(through(loopgrad.attention), through(keras.ops.dot_product_attention), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MAIN_MODES, "unknown shapes", "unknown shapes xla", "tape outside xla"])
def test_everything_at_once(mode):
    def program(lib, q, k, v, bias, scale):
        mask = random_mask(2, 1, 7, 8)
        return lib.attention(q, k, v, bias, mask, tf.reshape(scale, []), True, attn_logits_soft_cap=1.5)

    agrees(program, Q, K, V, normal(1, 4, 7, 8), tf.constant(0.7, tf.float64), mode=mode, order=2)


@pytest.mark.quick_cases("9")
@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(seed):
    rng = np.random.default_rng(seed)
    batch, queries, keys, key_heads, group = rng.integers(1, [4, 9, 9, 3, 3]).tolist()
    scores = batch, key_heads * group, queries, keys
    bias, mask = ([n if rng.random() < 0.6 else 1 for n in scores][rng.integers(3) :] for _ in range(2))
    is_causal, side = bool(rng.random() < 0.5), int(rng.choice([2, 3, 5, 12]))
    operands = (
        normal(batch, queries, key_heads * group, 2),
        *(normal(batch, keys, key_heads, n) for n in (2, 3)),
    )
    with forced(SMALL, cpu_side=side):
        agrees(
            lambda lib, *args: lib.attention(*args, random_mask(*mask), is_causal=is_causal),
            *operands,
            normal(*bias),
            mode=["eager", "function", "unknown shapes"][seed % 3],
        )


@pytest.mark.slow
def test_forward_mode_and_one_tensor_as_all_three():
    found, expected = (
        tangent(lambda x, lib=lib: lib.attention(x, x, x), Q, Q[::-1]) for lib in (loopgrad, Plain)
    )
    assert_close(found, expected)


@pytest.mark.slow
def test_huge_logits_and_additive_masks():
    q, k, v = (tf.cast(t, tf.float32) for t in (Q, K, V))
    bias = tf.where(random_mask(7, 8) & (tf.range(7)[:, None] > 0), 0.0, -1e9)
    agrees(lambda lib, *args: lib.attention(*args, bias), q, k, v, tolerance=1e-4)
    agrees(lambda lib, *args: lib.attention(*args, scale=300.0), Q, K, V, tolerance=1e-8)
    hiding = tf.where(tf.range(8) < 5, -np.inf, 0.0)
    agrees(lambda lib, *args: lib.attention(*args, hiding), q, k, v, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision(dtype):
    operands = [tf.cast(t, dtype) for t in (Q, K, V)]
    found = tf.nest.flatten(tf.function(taped(loopgrad.attention))(*operands))
    expected = taped(Plain.attention)(*(tf.cast(t, tf.float64) for t in operands))
    assert {t.dtype for t in found} == {dtype}
    assert_close([tf.cast(t, tf.float64) for t in found], tf.nest.flatten(expected), 3e-2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", [*MAIN_MODES, "tape outside xla"])
def test_dropout_is_the_same_in_both_passes(mode):
    # With these values, the output is the weights.
    q, k, identity = normal(2, 20, 2, 3), normal(2, 8, 2, 3), tf.eye(8, 8, [2, 2], tf.float64)
    v = tf.transpose(identity, [0, 2, 1, 3])
    found = MODES[mode](lambda *args: loopgrad.attention(*args, dropout=0.25), (q, k, v), (), 1)
    stays = tf.cast(found[0] > 0, tf.float64)

    def dense(q, k, values):
        return tf.einsum("btns,bsnh->btnh", Plain.attention(q, k, tf.stop_gradient(v)) * stays / 0.75, values)

    assert 0.68 < tf.reduce_mean(stays) < 0.82 and np.any(stays[0] != stays[1])
    assert np.any(stays[:, :3] != stays[:, 3:6])
    assert_close(found, taped(dense)(q, k, v))


@pytest.mark.slow
def test_each_call_drops_other_weights():
    call = tf.function(lambda: loopgrad.attention(Q, K, V, dropout=0.5))
    assert np.any(call() != call())


@pytest.mark.quick_cases("eager-0")
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("mode", ["eager", "unknown shapes"])
def test_no_examples_or_no_keys(axis, mode):
    q, k, v = (Q[:0], K[:0], V[:0]) if axis == 0 else (Q, K[:, :0], V[:, :0])
    output, _ = MODES[mode](loopgrad.attention, (q, k, v), (), 1)
    assert output.shape == [*q.shape[:3], 5] and not np.any(output)


@pytest.mark.slow
def test_causal_attention_skips_blocks():
    def explained(length, **options):
        x = tf.TensorSpec([1, length, 2, 64])
        with forced():
            return loopgrad.explain(lambda x: loopgrad.attention(x, x, x, **options), x).loops[0]

    full, causal, long = explained(2048), explained(2048, is_causal=True), explained(16384)
    assert (full.steps, causal.steps, causal.body_runs) == (2 * 16, 2 * 10, 2 * 10) and causal.compiled
    assert long.predicted_bytes < 1.1 * full.predicted_bytes < 10**7
    assert explained(2048, memory_limit="1MB").predicted_bytes <= 10**6


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"query": Q[0]}, "query must have shape"),
        ({"value": tf.cast(V, tf.int32)}, "value must hold floats"),
        ({"key": K[:1]}, "batch size of key"),
        ({"key": K[..., :2]}, "head size of key"),
        ({"value": V[:, :5]}, "length of value"),
        ({"query": Q[:, :, :3]}, "heads of key is 2 and must divide"),
        ({"mask": tf.ones([7, 8])}, "mask holds float32"),
        ({"mask": random_mask(2, 8)}, "mask must broadcast"),
        ({"bias": random_mask(7, 8)}, "bias holds bool"),
        ({"bias": normal(1, 1, 1, 7, 8)}, "bias has shape"),
        ({"scale": [1.0, 2.0]}, "scale"),
        ({"is_causal": 1}, "is_causal"),
        ({"dropout": 1.0}, "dropout"),
        ({"attn_logits_soft_cap": 0}, "attn_logits_soft_cap"),
        ({"memory_limit": 10}, "memory_limit"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(loopgrad.LoopgradError, match=words):
        loopgrad.attention(**{"query": Q, "key": K, "value": V} | arguments)


@pytest.mark.slow
def test_unknown_shapes_are_checked_when_it_runs():
    with pytest.raises(tf.errors.InvalidArgumentError, match="length of value"):
        MODES["unknown shapes"](loopgrad.attention, (Q, K, V[:, :5]), (), 1)
    with pytest.raises(tf.errors.InvalidArgumentError, match="bias must broadcast"):
        MODES["unknown shapes"](loopgrad.attention, (Q, K, V, normal(7, 5)), (), 1)


@pytest.mark.quick_cases("eager")
@pytest.mark.parametrize("mode", MAIN_MODES)
def test_a_nan_reaches_the_queries_that_see_it(mode):
    key = tf.tensor_scatter_nd_update(K, [[0, 4, 0, 0]], [np.nan])
    (output,) = MODES[mode](lambda k: loopgrad.attention(Q, k, V, is_causal=True), (key,), (), 0)
    assert np.argwhere(np.isnan(output[..., 0])).tolist() == [[0, t, n] for t in (4, 5, 6) for n in (0, 1)]
