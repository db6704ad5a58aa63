"""`python -m loopgrad run` runs a script as Python would, with its gradients converted."""

import os
import pathlib
import re
import subprocess
import sys

import pytest

import loopgrad

pytestmark = pytest.mark.slow
SCRIPT = """
import os, sys
os.environ["TF_USE_LEGACY_KERAS"] = "1"
import numpy as np, tensorflow as tf
import beside
os.chdir(os.sep)

@tf.function
def forces(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        energy = tf.reduce_sum(tf.exp(-tf.reduce_sum((x[:, None] - x) ** 2, -1)))
    return tape.gradient(energy, x)

@tf.function
def no_gradient(x):
    return tf.foldl(lambda h, _: tf.sin(h), tf.zeros([999]), x)

x = tf.random.stateless_normal([2000, 3], [0, 0])
dropped = tf.function(tf.keras.layers.Dropout(0.5, seed=1))
dropped(x, training=True)

@tf.function
def kept(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = dropped(x, training=True)
    if y[0, 0] < 99:
        x = tape.gradient(y, x)
    return tf.reduce_sum(x * tf.range(3.0))

assert any(op.type == "StatelessWhile" for op in no_gradient.get_concrete_function(x).graph.get_operations())
tf.keras.utils.set_random_seed(0)
model = tf.keras.Sequential([tf.keras.Input([300, 3]), tf.keras.layers.SimpleRNN(64)])
model.compile("sgd", "mse")
losses = model.fit(np.ones([8, 300, 3]), np.ones([8, 64]), epochs=2, verbose=0).history["loss"]
print(__name__, __file__, __package__, sys.argv, "keras" in sys.modules)
print(float(tf.norm(forces(x))), float(kept(x)), *losses)
sys.exit(3)
"""


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(loopgrad.__file__).parents[1])}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)


def test_a_script_gets_its_arguments_and_gives_its_numbers_and_status(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "beside.py").touch()
    (tmp_path / "code" / "train.py").write_text(SCRIPT)
    arguments = "code/train.py", "-m", "--memory-limit", "x", "--", "-h"
    plain = python(tmp_path, *arguments)
    converted = python(tmp_path, "-m", "loopgrad", "run", "--memory-limit", "50MB", *arguments)
    assert plain.returncode == converted.returncode == 3, converted.stderr
    (names, numbers), (plain_names, expected) = (each.stdout.splitlines() for each in (converted, plain))
    assert names == plain_names and names.endswith("False")
    assert list(map(float, numbers.split())) == pytest.approx(list(map(float, expected.split())), rel=1e-4)
    assert re.search(r"forces +train.py:\d+ +0 +0 +1 ", converted.stderr)
    assert (
        re.search(r"train_function +\S+ +1 +0 ", converted.stderr) and "no_gradient" not in converted.stderr
    )


def test_a_module_runs_pytest(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import keras, loopgrad\ndef test(): assert loopgrad.keras.RNN\ndef test_not(): 1 / 0"
    )
    done = python(tmp_path, "-m", "loopgrad", "run", "-m", "pytest", "-q", "--", "test_some.py")
    assert done.returncode == 1 and "1 failed, 1 passed" in done.stdout
    assert "no tf.function has taken a gradient" in done.stderr


def test_an_error_has_the_traceback_of_the_script(tmp_path):
    (tmp_path / "fails.py").write_text("raise KeyError(7)")
    done = python(tmp_path, "-m", "loopgrad", "run", "fails.py")
    assert done.returncode == 1 and done.stderr.endswith("KeyError: 7\n") and "launcher" not in done.stderr


def test_keras_3_is_imported_only_when_it_is_used(tmp_path):
    lines = [
        "import os, sys; os.environ['TF_USE_LEGACY_KERAS'] = '1'",
        "import loopgrad, tf_keras",
        "layer = loopgrad.keras.convert(loopgrad.keras.Recompute(tf_keras.layers.Dense(2)))",
        "assert isinstance(layer, tf_keras.layers.Layer) and 'keras' not in sys.modules",
        "import keras",
        "assert keras.saving.get_registered_object('loopgrad>RNN') is loopgrad.keras.RNN",
    ]
    done = python(tmp_path, "-c", "\n".join(lines))
    assert not done.returncode, done.stderr


RUN_WITH_LIMIT = "-m", "loopgrad", "run", "--memory-limit", "50MB"
UNTAPED = """
import keras, numpy as np, tensorflow as tf, loopgrad
from loopgrad.keras import _rnn

made = []

@tf.function
def walked(x):
    made[:] = made or [tf.Variable(tf.reduce_mean(x))]
    y = tf.foldl(lambda h, _: tf.sin(h) * made[0], tf.zeros([999]), x)
    return tf.gradients(y, x)[0] + 1

def slope(y, x):
    return tf.gradients(y, x)

tf.function(lambda x: slope(tf.foldl(lambda h, _: tf.sin(h), tf.zeros([999]), x), x))(tf.ones([1000]))
scans, run = [], _rnn.Steps.run
_rnn.Steps.run = lambda *args: scans.append(1) or run(*args)
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input([40, 3]), keras.layers.SimpleRNN(64)])
model.compile("sgd", "mse", run_eagerly=True)
losses = model.fit(np.ones([8, 40, 3]), np.ones([8, 64]), epochs=2, verbose=0).history["loss"]
x = tf.linspace(0.9, 1.2, 1000)
print(len(scans), float(tf.norm(walked(x))), float(tf.norm(walked(x))), *losses)
"""


def test_an_eager_fit_and_a_loop_under_tf_gradients_are_converted(tmp_path):
    (tmp_path / "train.py").write_text(UNTAPED)
    plain, converted = (python(tmp_path, *how, "train.py") for how in ((), RUN_WITH_LIMIT))
    assert not converted.returncode, converted.stderr
    (warning,) = re.findall("LoopgradWarning: .*", converted.stderr)
    assert re.search(r"does not bound the loop at \S*train.py:16", warning)
    (scans, *numbers), (_, *expected) = (list(map(float, x.stdout.split())) for x in (converted, plain))
    assert scans == 2 and numbers == pytest.approx(expected, rel=1e-4)
    assert re.search(r"walked +train.py:\d+ +1 +0 ", converted.stderr)
