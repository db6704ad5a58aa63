"""`convert` computes huge tensors in slices. The reference is the same function in a `tf.function`."""

import dense
import pytest
import tensorflow as tf
from forcing import forced
from harness import assert_close, taped

import loopgrad

MODES = ("absent", "inside", "outside", "eager", "second", "unknown inside", "unknown outside", "compiled")


def results(wrap, name, mode):
    """Give what two calls of a program and its derivatives return, and the function that was wrapped."""
    fn, shapes = dense.PROGRAMS[name]
    specs = [
        tf.TensorSpec([n or (None if "unknown" in mode else dense.N) for n in s], tf.float64) for s in shapes
    ]
    inner = wrap(taped(fn) if mode in ("inside", "unknown inside", "compiled") else fn)
    outer = (
        taped(inner, order=1 + (mode == "second"))
        if mode in ("outside", "eager", "second", "unknown outside")
        else inner
    )
    if mode != "eager":
        outer = tf.function(
            outer, input_signature=specs, autograph=False, jit_compile=mode == "compiled" or None
        )
    tf.random.set_seed(3)
    try:
        lengths = (dense.N, 7, 1) if "unknown" in mode else (dense.N, dense.N)
        return [outer(*dense.arguments(name, length)) for length in lengths], outer, specs
    finally:
        tf.random.set_seed(None)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", dense.PROGRAMS)
def test_a_split_program_gives_the_plain_results(name, mode):
    expected, *_ = results(tf.function, name, mode)
    with forced("splitting", sliced_bytes=200):
        found, function, specs = results(loopgrad.convert, name, mode)
        report = loopgrad.explain(function, *specs)
    assert_close(found, expected)
    assert any(each.slices for each in report.splits)
