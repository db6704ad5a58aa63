"""profile finds allocations of known size, whichever allocator holds them."""

import json
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from loopgrad._base.errors import LoopgradError
from loopgrad._base.units import format_bytes
from loopgrad._tools.profiling import allocators, host
from loopgrad._tools.profiling.profile import Profile, profile
from loopgrad._tools.tables import Table, format_seconds

MB = 10**6
linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the high-water mark")
gpu = pytest.mark.skipif(not tf.config.list_physical_devices("GPU"), reason="needs a GPU")

# Each allocator is chosen before TensorFlow loads, so each needs a process of its own.
ALLOCATE = """
import gc, json, numpy as np, psutil, tensorflow as tf
from loopgrad._tools.profiling.profile import profile

def eager(n):
    return tf.reduce_sum(tf.fill([n], 1.0))

@tf.function
def pieces(n):
    stored = tf.TensorArray(tf.float32, 32)
    for i in tf.range(32):
        stored = stored.write(i, tf.fill([n // 32], tf.cast(i, tf.float32)))
    return stored.read(3)[0]

def mixed(n):
    kept = np.ones(int(n) // 2, np.float32)
    return eager(n // 2)

functions = {"eager": eager, "graph": tf.function(eager), "pieces": pieces, "mixed": mixed}
for fn in functions.values():
    fn(tf.constant(64))
held = tf.fill([5_000_000], 1.0)
gc.freeze()
rows = []
for size in (32_000_000, 64_000_000, 32_000_000):
    for name, fn in functions.items():
        for _ in range(2):
            found = profile(fn, tf.constant(size // 4))
            rows.append({"name": name, "size": size, "reserved": psutil.Process().memory_info().vms})
            rows[-1].update(found.to_dict())
assert float(tf.reduce_min(held)) == 1.0, "releasing idle pages damaged a live tensor"
print(json.dumps(rows))
"""


@pytest.mark.slow
@linux
@pytest.mark.parametrize(("onednn", "bfc"), [("0", "false"), ("1", "false"), ("0", "true")])
def test_known_allocations_first_and_later(onednn, bfc, tmp_path):
    script = tmp_path / "allocate.py"
    script.write_text(ALLOCATE)
    settings = {
        "TF_ENABLE_ONEDNN_OPTS": onednn,
        "TF_CPU_ALLOCATOR_USE_BFC": bfc,
        "CUDA_VISIBLE_DEVICES": "-1",
    }
    done = subprocess.run([sys.executable, script], env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout.splitlines()[-1])
    assert len(rows) == 24
    for row in rows:
        assert row["peak_host_bytes"] == pytest.approx(row["size"], rel=0.1), row
        assert row["methods"]["host"] == host.EXACT
        if bfc == "true":
            tensors = row["size"] // 2 if row["name"] == "mixed" else row["size"]
            assert tensors <= row["peak_device_bytes"]["CPU:0"] < 2 * tensors  # Whole blocks are counted.
            assert "allocator" in row["methods"]["CPU:0"]
        else:
            assert row["peak_device_bytes"] == {}
    # Releasing a pool's pages must not make it reserve more at every call.
    assert rows[-1]["reserved"] - rows[-9]["reserved"] < 500 * MB


@linux
def test_spike_between_samples_counts(monkeypatch):
    monkeypatch.setattr(host.HostMeter, "_watch", lambda self: None)
    found = profile(lambda n: np.ones(n, np.uint8).size, 64 * MB)
    assert found.result == 64 * MB
    assert found.peak_host_bytes == pytest.approx(64 * MB, rel=0.1)
    assert max(level for _, level in found.timeline) < 8 * MB


def test_mark_that_cannot_be_reset_counts_only_when_it_moves(monkeypatch):
    """The path that macOS and Windows take."""
    monkeypatch.setattr(host, "_reset_mark", lambda: False)
    np.ones(200 * MB, np.uint8)
    with host.HostMeter() as below:
        held = np.ones(64 * MB, np.uint8)
        while max(level for _, level in below.timeline) < 60 * MB and len(below.timeline) < 1000:
            time.sleep(0.002)
        del held
    assert (below.peak, below.method) == (pytest.approx(64 * MB, rel=0.1), host.SAMPLED)

    marks = iter([10**12, 10**12 + 1])
    monkeypatch.setattr(host, "_read_mark", lambda: next(marks))
    with host.HostMeter() as above:
        pass
    assert above.method == host.EXACT and above.peak > 0.9e12


def test_pool_that_cannot_be_released_is_read_instead(monkeypatch):
    def allocate():
        with tf.device("CPU:0"):
            return tf.reduce_sum(tf.fill([16 * MB], 1.0))

    allocate()
    try:
        tf.config.experimental.get_memory_info("CPU:0")
    except ValueError:
        pytest.skip("TensorFlow keeps no pool of CPU memory here")
    monkeypatch.setattr(allocators, "_glibc", lambda: None)
    found = profile(allocate)
    assert 64 * MB <= found.peak_host_bytes < 128 * MB
    assert "pool" in found.methods["host"]


def test_long_timeline_stays_small_and_keeps_its_peak():
    meter = host.HostMeter()
    for i in range(1, 20_000):
        meter._record((float(i), 99 if i == 7777 else 1))
    assert 1000 <= len(meter.timeline) <= 2001
    assert meter.timeline == sorted(meter.timeline) and (7777.0, 99) in meter.timeline


@pytest.mark.slow
def test_cleans_up_when_fn_raises():
    with pytest.raises(ZeroDivisionError):
        profile(lambda: 1 / 0)
    assert "loopgrad-profile" not in [thread.name for thread in threading.enumerate()]
    calls = []
    profile(calls.append, 1)
    assert calls == [1]


def test_profiles_a_v1_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        assert profile(session.run, tf.constant(2.0) * 3).result == 6


def test_misuse_is_refused():
    with pytest.raises(TypeError, match=r"fn must be a function, but is 3\."):
        profile(3)
    with pytest.raises(LoopgradError, match="already running"):
        profile(profile, int)
    with pytest.raises(LoopgradError, match=r"inside a tf\.function"):
        tf.function(lambda: profile(int), autograph=False)()


def example(**devices):
    methods = {"host": host.EXACT, **dict.fromkeys(devices, "counted")}
    return Profile(object(), 0.25, 64 * MB, devices, [(0.0, 0), (0.25, 32 * MB)], methods)


def test_table_and_dict():
    for shown in (str(example()), example()._repr_html_()):
        assert "250 ms" in shown and "64 MB" in shown and "high-water mark" in shown and "No device" in shown
    found = example(**{"GPU:0": 1500 * MB})
    assert str(found).splitlines()[-1].split() == ["GPU:0", "peak", "1.5", "GB", "counted"]
    assert json.loads(json.dumps(found.to_dict())) == {
        "format_version": 1,
        "seconds": 0.25,
        "peak_host_bytes": 64 * MB,
        "peak_device_bytes": {"GPU:0": 1500 * MB},
        "timeline": [[0, 0], [0.25, 32 * MB]],
        "methods": found.methods,
    }


def test_plot():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    assert example().plot(ax) is ax
    assert [list(line.get_ydata()) for line in ax.lines] == [[0, 32], [64, 64]]


def test_plot_without_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install matplotlib"):
        example().plot()


def test_tables_align_and_escape():
    table = Table(["name", "n"], [["<a>", 1], ["b", 200]], align="<>", title="Title", notes=["x & y"])
    assert table.text() == "Title\nname    n\n----  ---\n<a>     1\nb     200\nx & y"
    assert "&lt;a&gt;" in table.html() and "x &amp; y" in table.html()


def test_formats():
    sizes = [None, 0, 999, 999_600, 1_250_000_000, -2000]
    assert list(map(format_bytes, sizes)) == ["unknown", "0 B", "999 B", "1 MB", "1.25 GB", "-2 kB"]
    assert list(map(format_seconds, [0.0125, 0.9999, 1234.0])) == ["12.5 ms", "1 s", "1234 s"]


@gpu
def test_gpu_peak_is_above_the_start_and_forgets_earlier_calls():
    def allocate(size):
        with tf.device("GPU:0"):
            return tf.fill([size // 4], 1.0)

    held = allocate(256 * MB)
    allocate(512 * MB)
    assert 64 * MB <= profile(allocate, 64 * MB).peak_device_bytes["GPU:0"] < 128 * MB
    del held


@gpu
def test_every_gpu_is_reported():
    names = {f"GPU:{i}" for i in range(len(tf.config.list_logical_devices("GPU")))}
    assert names <= set(profile(int).peak_device_bytes)


def test_a_preloaded_allocator_gets_a_caveat(monkeypatch):
    found = profile(lambda: None)
    assert "preloaded" not in str(found)
    monkeypatch.setenv("LD_PRELOAD", "libtcmalloc.so.4")
    assert "preloaded" in str(found)
