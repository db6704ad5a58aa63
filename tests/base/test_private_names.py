"""What importing checks, and what it leaves alone."""

import ast
import importlib
import inspect
import pathlib
import re
import subprocess
import sys

import pytest

import loopgrad
from loopgrad._base.tf_private import names

SUBJECTS = sorted(pathlib.Path(names.__file__).parent.glob("tf_*.py"))


@pytest.mark.parametrize("name", ["never_heard_of", "Graph._never_heard_of", "Never._heard_of"])
def test_a_moved_private_name_is_reported(name):
    with pytest.raises(loopgrad.LoopgradError, match=rf"moved \(framework.ops.{name}\).*2.18"):
        names.private("framework.ops", f"Graph._get_function Operation._gradient_function {name}")
    with pytest.raises(loopgrad.LoopgradError, match=r"moved \(framework.never\)"):
        names.private("framework.never", name)


@pytest.mark.parametrize("path", SUBJECTS, ids=lambda path: path.stem)
def test_every_private_name_that_is_used_is_checked(path):
    module, tree = importlib.import_module(f"{names.__package__}.{path.stem}"), ast.parse(path.read_text())
    everything = {part for each in names.declared.values() for name in each for part in name.split(".")}
    # Those of loopgrad's own class and of Python's named tuples.
    everything |= {"_vectorized", "_replace"}
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Attribute)):
        owner = getattr(module, getattr(node.value, "id", ""), None)
        if inspect.ismodule(owner) and owner.__name__.startswith("tensorflow."):
            declared = names.declared[owner.__name__.removeprefix("tensorflow.python.")]
            assert node.attr in {name.partition(".")[0] for name in declared}
        elif node.attr.startswith("_") and not node.attr.startswith("__"):
            assert node.attr in everything
    assert not re.search(r"^(from|import) tensorflow\.", path.read_text(), re.MULTILINE)


@pytest.mark.slow
def test_importing_changes_no_setting():
    script = """
import os, tensorflow as tf
def settings():
    return (dict(os.environ), tf.config.optimizer.get_jit(), tf.config.optimizer.get_experimental_options(),
            tf.config.functions_run_eagerly(), tf.config.get_soft_device_placement(), tf.executing_eagerly())
before = settings()
import loopgrad
assert settings() == before
tf.config.threading.set_intra_op_parallelism_threads(1)  # Raises once the runtime has started.
"""
    subprocess.run([sys.executable, "-c", script], check=True)
