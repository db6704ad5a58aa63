"""Checkpoints on the host and in files."""

import errno
import functools
import gc
import logging
import os
import shutil
import stat
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from forcing import AS_IF_LARGE, forced
from harness import (
    Plain,
    agrees,
    assert_close,
    eventually,
    gradient,
    normal,
    started,
    tangent,
    taped,
)

import loopgrad
from loopgrad._runtime.offloading import files


@pytest.fixture(autouse=True)
def short_segments():
    """Transfers cost nothing, unless a test says otherwise."""
    with forced(AS_IF_LARGE, seconds_per_transfer=0):
        yield


def scan(lib, xs, w, **options):
    def step(h, x):
        h = tf.sin(h * w + x)
        return h, h * x

    return lib.scan(step, w, xs, **options)


def until(lib, xs, w, **options):
    def body(i, h):
        return i + 1, tf.sin(h * w + xs[0])

    return lib.while_loop(lambda i, _: i * i < 50, body, (0, w), **options)[1]


ARGS = normal(7, 2), normal(2)


def recorded(directory, **options):
    """A persistent tape, and a loss that it has recorded."""
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(ARGS[1])
        return tape, tf.reduce_sum(scan(loopgrad, *ARGS, offload=directory, checkpoints=3, **options)[0])


def files_in(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "mode", "order", "options"),
    [
        (scan, "eager persistent", 2, {}),
        (scan, "function", 2, {"reverse": True, "checkpoints": 4}),
        (scan, "tape outside", 2, {"jit_compile": False}),
        (scan, "unknown shapes", 1, {}),
        (scan, "v1 graph", 1, {}),
        (scan, "in while", 1, {"jit_compile": True}),
        (scan, "in loopgrad", 1, {"offload": "host"}),
        (until, "eager", 2, {"jit_compile": False, "offload": "host"}),
        (until, "function", 2, {"checkpoints": "all"}),
        (until, "in cond", 1, {"checkpoints": 1}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_derivatives(program, mode, order, options, tmp_path):
    agrees(functools.partial(program, **{"offload": tmp_path} | options), *ARGS, mode=mode, order=order)
    gc.collect()
    assert eventually(lambda: not list(tmp_path.iterdir()))


@pytest.mark.slow
@pytest.mark.parametrize("jit_compile", ["auto", False])
@pytest.mark.parametrize("program", [scan, until])
def test_slow_transfers_give_longer_binomial_segments(program, jit_compile, tmp_path):
    program = functools.partial(program, offload=tmp_path, checkpoints=3, jit_compile=jit_compile)
    with forced(AS_IF_LARGE, seconds_per_transfer=2e-4):
        agrees(program, normal(17, 2), ARGS[1], mode="function", order=2)
        (loop,) = loopgrad.explain(functools.partial(program, loopgrad), *ARGS).loops
    assert "each binomial with 2" in loop.notes[0] and loop.compiled == (jit_compile == "auto")


@pytest.mark.slow
def test_forward_mode_and_jacobians(tmp_path):
    def run(lib, w):
        return scan(lib, ARGS[0], w, offload=tmp_path)[0]

    def jacobian(lib):
        with tf.GradientTape() as tape:
            tape.watch(ARGS[1])
            result = run(lib, ARGS[1])
        return tape.jacobian(result, ARGS[1])

    assert_close(*(tangent(functools.partial(run, lib), ARGS[1]) for lib in (loopgrad, Plain)))
    assert_close(jacobian(loopgrad), jacobian(Plain))


def test_no_steps(tmp_path):
    run = taped(lambda xs, w: scan(loopgrad, xs, w, offload=tmp_path)[0])
    function = tf.function(
        run, input_signature=[tf.TensorSpec([None, 2], tf.float64), tf.TensorSpec([2], tf.float64)]
    )
    expected = taped(lambda _, w: w)(*ARGS)[1][1]
    for call in run, function:
        assert_close(call(normal(0, 2), ARGS[1])[1][1], expected)


@pytest.mark.slow
def test_any_carry_loses_no_bits(tmp_path):
    count = tf.Variable(0.0)
    others = [tf.constant([1.5, -0.0], dtype) for dtype in (tf.bfloat16, tf.float16, tf.complex128)]

    def run(x, **options):
        def body(i, x, flag, text, growing, rows, *others):
            count.assign_add(1.0)
            scale = sum(tf.cast(tf.abs(t[0]), x.dtype) for t in others) + tf.cast(
                tf.strings.length(text), x.dtype
            )
            x = tf.sin(
                tf.where(flag, x, -x) * scale
                + tf.reduce_sum(growing)
                + rows.read(i)
                + tf.cast(count, x.dtype)
            )
            return (
                i + 1,
                x,
                ~flag,
                text + "a",
                tf.concat([growing, x], 0),
                rows.write(i + 1, x),
                *(t + t for t in others),
            )

        count.assign(0.0)
        rows = tf.TensorArray(x.dtype, 1, dynamic_size=True, clear_after_read=False).write(0, x)
        start = 0, x, True, "", tf.zeros([0], x.dtype), rows, *others
        return loopgrad.while_loop(lambda i, *_: i < 5, body, start, **options)[1]

    found, expected = (gradient(functools.partial(run, offload=place), ARGS[1]) for place in (tmp_path, None))
    assert np.array_equal(found, expected)


@pytest.mark.slow
def test_a_file_may_pass_two_gigabytes(tmp_path):
    tensor = tf.tile(tf.range(2**20 + 1, dtype=tf.int64), [2**8])
    file = files.File.written(str(tmp_path / "large"), [tensor])
    try:
        assert os.path.getsize(file.path) > 2**31 and tf.reduce_all(file.read()[0] == tensor)
    finally:
        os.remove(file.path)


def test_files_are_private_and_last_as_long_as_the_tape(tmp_path):
    tape, loss = recorded(tmp_path)
    (folder,) = tmp_path.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700 and len(files_in(folder)) == 4
    assert_close(tape.gradient(loss, ARGS[1]), tape.gradient(loss, ARGS[1]), 0)
    del tape
    assert not folder.exists()


def test_a_function_leaves_no_files_and_writes_none_without_a_gradient(tmp_path, caplog):
    def run(xs, w):
        return scan(loopgrad, xs, w, offload=tmp_path, checkpoints=3)

    with caplog.at_level(logging.INFO, "loopgrad"):
        run(*ARGS), tf.function(run)(*ARGS)
        assert not caplog.messages
        tf.function(taped(run))(*ARGS)
    assert eventually(lambda: not list(tmp_path.iterdir()))
    progress = [message.partition(" in ")[0] for message in caplog.messages]
    assert progress == [
        f"{verb} checkpoint {i} of 4"
        for verb, order in (("Storing", "1234"), ("Loading", "4321"))
        for i in order
    ]


def test_files_go_after_an_error_in_the_body(tmp_path):
    def step(h, i):
        tf.debugging.assert_less(i, 5, "Too far.")
        return tf.sin(h), None

    with pytest.raises(tf.errors.InvalidArgumentError, match="Too far"):
        gradient(lambda w: loopgrad.scan(step, w, 9, offload=tmp_path)[0], ARGS[1])
    assert eventually(lambda: not files_in(tmp_path))


@pytest.mark.slow
def test_files_go_after_a_jacobian(tmp_path):
    def jacobian():
        with tf.GradientTape() as tape:
            tape.watch(ARGS[1])
            result = loopgrad.scan(lambda h, _: (tf.sin(h), None), ARGS[1], 9, offload=tmp_path)[0]
        assert eventually(lambda: files_in(tmp_path))
        return tape.jacobian(result, ARGS[1])

    gc.disable()
    try:
        jacobian()
        assert eventually(lambda: not files_in(tmp_path))
    finally:
        gc.enable()


def test_threads_share_a_directory(tmp_path):
    function = tf.function(taped(functools.partial(scan, loopgrad, offload=tmp_path)))
    inputs = [(normal(7, 2, seed=seed), ARGS[1]) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda args: function(*args), inputs))
    assert_close(found, [taped(functools.partial(scan, Plain))(*args) for args in inputs])


def test_two_loops_from_one_carry_keep_their_own_checkpoints(tmp_path):
    def both(lib, xs, w):
        return [lib.scan(lambda h, _, f=f: (f(h), None), w, 7, offload=tmp_path)[0] for f in (tf.sin, tf.cos)]

    agrees(both, *ARGS, mode="function")


def swapped(path):
    path.write_bytes(files_in(path.parent)[2].read_bytes())


DAMAGE = {
    "No such file": os.remove,
    "It has 8 bytes": lambda path: os.truncate(path, 8),
    "It has 17 bytes": lambda path: os.truncate(path, 17),
    "altered": swapped,
}


@pytest.mark.quick_cases("altered")
@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_file_is_an_error_that_names_it(words, tmp_path):
    tape, loss = recorded(tmp_path)
    DAMAGE[words](path := files_in(tmp_path)[1])
    with pytest.raises(tf.errors.OpError, match=f"{path}: .*{words}"):
        tape.gradient(loss, ARGS[1])
    assert eventually(lambda: not list(tmp_path.iterdir()))


def test_a_full_disk_is_an_error_that_names_the_file(tmp_path, monkeypatch):
    def full(path, mode):
        if os.path.basename(path).startswith("3"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open(path, mode)

    monkeypatch.setattr(files, "open", full, raising=False)
    with pytest.raises(tf.errors.OpError, match=f"cannot write the checkpoint {tmp_path}.*No space"):
        recorded(tmp_path)
    assert eventually(lambda: not list(tmp_path.iterdir()))


def test_an_unusable_directory_is_refused_before_any_work(tmp_path, monkeypatch):
    runs = tf.Variable(0)

    def run(place, length=7):
        step = lambda h, _: (tf.sin(h) + tf.cast(runs.assign_add(1), h.dtype), None)  # noqa: E731
        return gradient(lambda w: loopgrad.scan(step, w, length, offload=place, checkpoints=3)[0], ARGS[1])

    (tmp_path / "file").touch()
    for place in tmp_path / "missing", tmp_path / "file", "Host", "":
        with pytest.raises(ValueError, match="offload must be"):
            run(place)
    with pytest.raises(TypeError, match="offload must be"):
        run(True)
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=70)
    )
    with pytest.raises(loopgrad.LoopgradError, match=f"need 80 B, but {tmp_path} has 70 B"):
        run(tmp_path)
    with pytest.raises(tf.errors.OpError, match=f"need 80 B, but {tmp_path} has 70 B"):
        tf.function(run)(tmp_path.as_posix(), tf.constant(7))
    assert runs == 0


@pytest.mark.parametrize(
    "wrap",
    [functools.partial(tf.function, jit_compile=True), lambda f: lambda w: tf.vectorized_map(f, w[None])],
)
def test_xla_and_vectorizing_are_refused_by_name(wrap):
    with pytest.raises(loopgrad.LoopgradError, match="offload"):
        wrap(lambda w: scan(loopgrad, ARGS[0], w, offload="host"))(ARGS[1])


@pytest.mark.slow
def test_export_refuses_a_directory_and_keeps_host_checkpoints_on_the_device(tmp_path):
    def module(offload):
        module = tf.Module()
        module.f = tf.function(lambda w: scan(loopgrad, ARGS[0], w, offload=offload)[0])
        module.f(ARGS[1])
        return module

    options = tf.saved_model.SaveOptions(experimental_custom_gradients=True)
    with pytest.raises(loopgrad.LoopgradError, match=r"SavedModel.*without offload"):
        tf.saved_model.save(module(tmp_path), tmp_path / "refused")
    with pytest.raises(ValueError, match=r"SavedModel.*without offload"):
        earlier = module("host").f.get_concrete_function(ARGS[1])
        tf.saved_model.save(
            tf.Module(),
            tmp_path / "refused",
            tf.function(earlier, input_signature=[tf.TensorSpec([2], tf.float64)]),
        )
    with pytest.warns(loopgrad.LoopgradWarning, match="SavedModel"):
        tf.saved_model.save(module("host"), tmp_path / "saved", options=options)
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert_close(gradient(loaded.f, ARGS[1]), gradient(lambda w: scan(Plain, ARGS[0], w)[0], ARGS[1]))


@pytest.mark.slow
def test_explain_and_a_limit_count_only_what_stays(tmp_path):
    def run(**options):
        with forced():
            loop = lambda u: loopgrad.scan(lambda u, _: (tf.sin(u), None), u, 4096, **options)  # noqa: E731
            return loopgrad.explain(loop, tf.TensorSpec([500, 500])).loops[0]

    default, offloaded, limited = run(), run(offload=tmp_path), run(offload="host", memory_limit="12MB")
    assert offloaded.compiled and offloaded.body_runs == default.body_runs
    assert offloaded.predicted_bytes < default.predicted_bytes / 5 and limited.predicted_bytes <= 12e6
    assert (default.offloaded_bytes, offloaded.offloaded_bytes) == (0, 256e6)
    assert (
        f"Offloaded: 256 MB in files under {tmp_path}. Traffic: 256 MB written and 256 MB read."
        in offloaded.notes
    )


@pytest.mark.slow
def test_convert(tmp_path, caplog):
    def looped(xs, w):
        return tf.scan(lambda h, x: tf.sin(h * w + x), xs, w)

    with caplog.at_level(logging.INFO, "loopgrad"):
        found = taped(loopgrad.convert(looped, offload=tmp_path, strict=True))(*ARGS)
    assert_close(found, taped(looped)(*ARGS))
    assert any(message.startswith("Loading") for message in caplog.messages)
    with pytest.raises(loopgrad.LoopgradError, match="offload cannot work inside"):
        tf.function(loopgrad.convert(looped, offload="host"), jit_compile=True)(*ARGS)


@pytest.mark.slow
def test_keras_layers_train_to_the_stock_weights(tmp_path, caplog):
    x, y = (np.float32(normal(4, *shape)) for shape in ((9, 2), (3,)))

    def trained(make, convert=lambda model: model):
        keras.utils.set_random_seed(0)
        model = convert(keras.Sequential([keras.Input([None, 2]), make(keras.layers.GRUCell(3))]))
        model.compile("sgd", "mse")
        caplog.clear()
        with caplog.at_level(logging.INFO, "loopgrad"):
            model.fit(x, y, verbose=0, shuffle=False)
        return model, any(message.startswith("Loading") for message in caplog.messages)

    stock, _ = trained(keras.layers.RNN)
    own = trained(functools.partial(loopgrad.keras.RNN, offload=tmp_path))
    for model, has_offloaded in (
        own,
        trained(keras.layers.RNN, functools.partial(loopgrad.keras.convert, offload="host")),
    ):
        assert has_offloaded
        assert_close(model.get_weights(), stock.get_weights(), 1e-5)
    own[0].save(tmp_path / "model.keras")
    assert keras.saving.load_model(tmp_path / "model.keras").layers[0].offload == str(tmp_path)


@pytest.mark.slow
def test_host_checkpoints_leave_the_loops_device():
    with started("engines/offload_devices.py", "") as process:
        assert process.communicate(timeout=600)[0].endswith("Passed.\n")


def test_a_call_with_no_gradient_needs_no_room(tmp_path):
    def huge(u):
        return loopgrad.scan(lambda h, _: (tf.sin(h), None), u, 10**9, offload=tmp_path)[0]

    assert tf.function(huge).get_concrete_function(tf.TensorSpec([2000, 2000])).output_shapes == [2000, 2000]


def test_the_folder_goes_without_a_warning(tmp_path):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gradient(lambda w: scan(loopgrad, ARGS[0], w, offload=tmp_path)[0], ARGS[1])
        assert eventually(lambda: not any(tmp_path.iterdir()))
    assert not [each for each in caught if each.category is ResourceWarning]


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one(tmp_path):
    with started("engines/offload_thread.py", tmp_path) as process:
        output, _ = process.communicate(timeout=200)
    assert "slope 10" in output and "ResourceWarning" not in output, output
    assert not any(tmp_path.iterdir())
