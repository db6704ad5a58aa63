"""`python -m loopgrad check`."""

import inspect
import sys
from dataclasses import replace

import pytest
import tensorflow as tf

import loopgrad
from loopgrad.__main__ import main
from loopgrad._base.target import Target
from loopgrad._tools.selfcheck import cases
from loopgrad.keras import _selfcheck


@pytest.fixture(autouse=True)
def command(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["loopgrad", "check"])
    yield
    tf.random.set_seed(None)


@pytest.mark.slow
def test_everything_agrees(capsys):
    main()
    output = capsys.readouterr().out
    names = {name for name in loopgrad.__all__ if inspect.isfunction(getattr(loopgrad, name))}
    names -= {"check_gradients", "compare", "explain", "profile"}
    assert all(name in output for name in (*names, *loopgrad.keras.__all__, tf.__version__))
    assert output.count(" ok ") == len(cases.CASES | _selfcheck.CASES)


def test_a_device_that_rounds_products_is_checked_both_ways(monkeypatch, capsys):
    is_enabled, seen, current = tf.config.experimental.tensor_float_32_execution_enabled, [], Target.current
    monkeypatch.setattr(Target, "current", lambda: replace(current(), rounds_products=is_enabled()))
    monkeypatch.setattr(cases, "CASES", {"product": lambda ours: seen.append(is_enabled()) or tf.matmul})
    monkeypatch.setattr(_selfcheck, "CASES", {})
    main()
    assert seen == [False, False, True, True] and is_enabled()
    assert "CPU:0, with TensorFloat-32" in capsys.readouterr().out


@pytest.mark.quick_cases("<lambda>-RAISED")
@pytest.mark.parametrize(
    ("fault", "word"), [(lambda y: y + 0.1 * (y - tf.stop_gradient(y)), "WRONG"), (lambda y: y[99], "RAISED")]
)
def test_a_fault_is_a_failure(fault, word, monkeypatch, capsys):
    monkeypatch.setattr(cases, "CASES", {"faulty": lambda ours: lambda x, w: fault(x @ w) if ours else x @ w})
    monkeypatch.setattr(_selfcheck, "CASES", {})
    with pytest.raises(SystemExit, match="1"):
        main()
    assert word in capsys.readouterr().out
