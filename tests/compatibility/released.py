"""What a release offers and writes. Running this file records it, in a folder that the tests then read.

    git worktree add ../release COMMIT
    PYTHONPATH=../release .venv/bin/python tests/compatibility/released.py tests/compatibility/COMMIT

A recorded folder is never written again.
"""

import dataclasses
import inspect
import json
import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf

import loopgrad

SEQUENCES = np.linspace(-1, 1, 2 * 6 * 3, dtype=np.float32).reshape(2, 6, 3)
ROWS = np.cos(np.arange(14.0)).reshape(7, 2)
EXPORTED = ("fixed", "any_length")
_FOREIGN_BASES = ("Exception", "AssertionError", "Layer", "RNN", "Wrapper")


def _parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name, "default": None if p.default is p.empty else repr(p.default)}
        for p in inspect.signature(function).parameters.values()
    ]


def _members(cls):
    """The fields, methods and bases by which programs use a class."""
    own = [base for base in cls.__mro__ if base.__module__.startswith("loopgrad")]
    names = {name for base in own for name in vars(base) if not name.startswith("_")}
    names |= {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    bases = {base.__name__ for base in cls.__mro__} & {*loopgrad.__all__, *_FOREIGN_BASES}
    return sorted(names | {f"subclass of {name}" for name in bases})


def interface():
    """The parameters of each public function and method, and the members of each public class."""
    public = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (loopgrad, loopgrad.keras, loopgrad.losses)
        for name in module.__all__
    }
    # These have no public name, but programs are handed them.
    report = loopgrad.check_gradients(tf.sin, tf.constant(1.0, tf.float64))
    (loop,) = loopgrad.explain(lambda x: loopgrad.reduce_loop(tf.sin, x), tf.ones([3])).loops
    public |= {"check_gradients()": type(report), "check_gradients().checks": type(report.checks[0])}
    public |= {"explain().loops": type(loop)}
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    functions = {name: value for name, value in public.items() if inspect.isfunction(value)}
    for name, cls in classes.items():
        members = ((member, getattr(cls, member, None)) for member in ("__init__", *_members(cls)))
        functions |= {f"{name}.{member}": value for member, value in members if inspect.isfunction(value)}
    return {
        "functions": {name: _parameters(function) for name, function in functions.items()},
        "classes": {name: _members(cls) for name, cls in classes.items()},
    }


def keras_model():
    block = keras.Sequential([keras.layers.Dense(4, activation="tanh"), keras.layers.Dense(2)])
    return keras.Sequential(
        [
            keras.Input(SEQUENCES.shape[1:]),
            loopgrad.keras.RNN(keras.layers.LSTMCell(3), return_sequences=True, checkpoints=2),
            loopgrad.keras.RNN(keras.layers.GRUCell(2), go_backwards=True, memory_limit="64MB"),
            loopgrad.keras.Recompute(block),
        ]
    )


def _module():
    module = tf.Module()
    module.w = tf.Variable([[0.5, -0.25], [0.125, 0.75]], dtype=tf.float64)

    def loss(x):
        last, ys = loopgrad.scan(lambda h, row: (tf.tanh(tf.linalg.matvec(module.w, h) + row), h), x[0], x)
        _, h = loopgrad.while_loop(lambda i, _: i < 5, lambda i, h: (i + 1, tf.sin(h @ module.w)), (0, ys))
        mapped = loopgrad.map_loop(loopgrad.recompute(lambda row: tf.cos(row * last)), h)
        return loopgrad.reduce_loop(lambda rows: tf.reduce_sum(rows**2, 1), mapped, chunk_size=3)

    for name, length in zip(EXPORTED, (len(ROWS), None)):
        setattr(module, name, tf.function(loss, input_signature=[tf.TensorSpec([length, 2], tf.float64)]))
    return module


def value_and_gradients(function, x, variables):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
        loss = tf.reduce_sum(tf.sin(y))
    return [t.numpy().tolist() for t in (y, *tape.gradient(loss, [x, *variables]))]


def reports():
    fns = {"sum": tf.reduce_sum, "mean": tf.reduce_mean}
    return {
        "profile": loopgrad.profile(tf.reduce_sum, ROWS).to_dict(),
        "comparison": loopgrad.compare(fns, ROWS).to_dict(),
    }


def record(folder):
    folder.mkdir()
    keras.utils.set_random_seed(0)
    model, module = keras_model(), _module()
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.saved_model.save(module, str(folder / "saved_model"))
    results = {name: value_and_gradients(getattr(module, name), ROWS, [module.w]) for name in EXPORTED}
    results["keras"] = value_and_gradients(model, SEQUENCES, model.trainable_weights)
    for name, content in {"interface": interface(), "results": results, **reports()}.items():
        (folder / f"{name}.json").write_text(json.dumps(content) + "\n")


if __name__ == "__main__":
    record(pathlib.Path(sys.argv[1]))
