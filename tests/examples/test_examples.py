"""The examples in the README, the docs, the docstrings and the notebooks all run."""

import doctest
import pathlib
import re
import sys

import nbformat
import numpy as np
import pytest
import tensorflow as tf

import loopgrad
from benchmarks import digits
from loopgrad.__main__ import main

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


def run(cells, name, folder):
    """From a file, where AutoGraph can find the source."""
    script = folder / f"{name}.py"
    script.write_text("\n".join(cells))
    exec(compile(script.read_text(), script, "exec"), {"__name__": name})


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setenv("LOOPGRAD_SMALL", "1")
    yield
    tf.random.set_seed(None)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path):
    run(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE), "page", tmp_path)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*non-interactive")
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert any("image/png" in output.get("data", {}) for cell in cells for output in cell.outputs)
    if any("import transformers" in cell.source for cell in cells):
        pytest.importorskip("transformers")
    run([cell.source for cell in cells], "notebook", tmp_path)


@pytest.mark.slow
def test_docstrings():
    runner, names = doctest.DocTestRunner(), {"loopgrad": loopgrad, "np": np, "tf": tf}
    for name in loopgrad.__all__:
        for test in doctest.DocTestFinder(recurse=False).find(
            getattr(loopgrad, name), name, globs=dict(names)
        ):
            runner.run(test)
    assert runner.tries > 20 and not runner.failures


@pytest.mark.slow
def test_demo(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["loopgrad", "--points", "300"])
    main()
    output = capsys.readouterr().out
    assert "tf.while_loop" in output and float(re.search(r"difference: (\S+)", output)[1]) < 1e-2


@pytest.mark.slow
def test_a_kernel_method_on_the_digits_reaches_the_dense_result():
    dense, looped = (digits.fit(mean, examples=100, updates=15) for mean in digits.MEANS.values())
    assert looped["loss"] == pytest.approx(dense["loss"], rel=1e-7)
    assert looped["held-out accuracy"] == dense["held-out accuracy"] > 0.7


def test_the_reference_has_every_public_name():
    modules = {"keras": loopgrad.keras, "losses": loopgrad.losses}
    names = {
        *loopgrad.__all__,
        *(f"{name}.{each}" for name, module in modules.items() for each in module.__all__),
    }
    listed = re.findall(r"^::: loopgrad\.(.*)", (ROOT / "docs/reference.md").read_text(), re.MULTILINE)
    assert set(listed) == names - modules.keys()
