"""compare measures each function by itself, after a warm-up."""

import itertools
import json
import sys
import types

import numpy as np
import pytest
import tensorflow as tf

from loopgrad._base.errors import LoopgradError
from loopgrad._tools.profiling import compare as compare_module
from loopgrad._tools.profiling.compare import Comparison, compare
from loopgrad._tools.profiling.profile import Profile

MB = 10**6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the high-water mark")
def test_no_tracing_and_no_leftovers_in_the_figures():
    def allocate(size):
        with tf.device("CPU:0"):
            return tf.reduce_max(tf.fill([size // 4], 1.0))

    @tf.function
    def costly_to_trace(size):
        np.ones(200 * MB, np.uint8)
        return allocate(size)

    def leaves_garbage(size):
        cycle = [np.ones(int(size) * 3, np.uint8)]
        cycle.append(cycle)

    fns = {"large": lambda size: allocate(4 * size), "garbage": leaves_garbage, "small": costly_to_trace}
    found = compare(fns, tf.constant(32 * MB), repeats=1)
    peaks = [entry.peak_host_bytes for entry in found.profiles.values()]
    assert peaks == pytest.approx([128 * MB, 96 * MB, 32 * MB], rel=0.1)
    assert found["small"].result == 1


def test_time_is_the_median_of_the_repeats(monkeypatch):
    clock = [0]
    costs = iter([1000, 500, 1, 90, 3])  # The warm-up, the profiled call, and three repeats.
    monkeypatch.setattr(compare_module, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def fn():
        clock[0] += next(costs)

    assert compare({"fn": fn})["fn"].seconds == 3
    assert next(costs, None) is None


def test_no_repeats():
    calls = itertools.count(1)
    assert compare({"fn": lambda: next(calls)}, repeats=0)["fn"].result == 2
    assert next(calls) == 3


def example():
    def entry(seconds, peak, method):
        methods = {"host": method, "GPU:0": "counted"}
        return Profile(None, seconds, peak, {"GPU:0": 2 * peak}, [(0.0, 0), (seconds, peak)], methods)

    return Comparison({"plain": entry(1.0, 800 * MB, "exact"), "<lean>": entry(1.5, 8 * MB, "sampled")})


def test_table():
    lines = [" ".join(line.split()) for line in str(example()).splitlines()]
    assert lines[0] == "function time ratio host peak ratio GPU:0 peak"
    assert lines[2:4] == ["plain 1 s 1x 800 MB 1x 1.6 GB", "<lean> 1.5 s 1.5x 8 MB 0.01x 16 MB"]
    assert {"host peak of '<lean>': sampled.", "GPU:0 peak: counted."} <= set(lines)
    assert "&lt;lean&gt;</td>" in example()._repr_html_()


def test_dict():
    data = json.loads(json.dumps(example().to_dict()))
    assert data["format_version"] == 1
    assert data["profiles"] == {name: entry.to_dict() for name, entry in example().profiles.items()}


def test_plot():
    ax = example().plot(pytest.importorskip("matplotlib.figure").Figure().subplots())
    assert [text.get_text() for text in ax.get_legend().texts] == ["plain: peak 800 MB", "<lean>: peak 8 MB"]


@pytest.mark.parametrize(
    ("fns", "options", "error", "message"),
    [
        ([int], {}, TypeError, "`fns` must map names to functions"),
        ({}, {}, ValueError, "`fns` is empty"),
        ({1: int}, {}, TypeError, "must be strings, got 1"),
        ({"first": pytest.fail, "second": 2}, {}, TypeError, r"fns\['second'\] must be a function, but is 2"),
        ({"first": pytest.fail}, {"repeats": -1}, ValueError, "repeats.*but is -1"),
        ({"first": pytest.fail}, {"repeats": 1.0}, TypeError, "repeats.*but is 1.0"),
    ],
)
def test_bad_arguments_are_refused_before_any_call(fns, options, error, message):
    with pytest.raises(error, match=message) as caught:
        compare(fns, **options)
    assert isinstance(caught.value, LoopgradError)


def test_refused_while_tracing():
    with pytest.raises(NotImplementedError, match=r"compare\(\) was called inside"):
        tf.function(lambda: compare({"fn": pytest.fail}), autograph=False)()
