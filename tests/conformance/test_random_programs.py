"""A few of the random programs of tests/fuzz, and that a fault in one is noticed. `make fuzz` runs more."""

import os
import time

import pytest
import tensorflow as tf
from fuzz import runner, workers
from fuzz.generator import calls_for

import loopgrad
from loopgrad._base.cache import Cache
from loopgrad._base.tensors import is_differentiable
from loopgrad._engines.sweep import op as sweep_op
from loopgrad._tracing import constants, trace
from loopgrad._tracing.derivatives import pull_back


def has_surrogate_in_scan(program, *_):
    return program.loop == "scan" and any(step.op == "spike" for step in program.steps)


def has_second_derivative_of_bias(program, *_):
    last = program.steps[-1]
    is_bias = last.op == "add" and program.outputs == (last.name,) and program.watched == last.operands[1:]
    return is_bias and program.loop == "reduce_loop" and program.as_if_large and program.order == 2


def has_another_cast_index(*calls):
    return calls[0].position != calls[-1].position


# Each of these gave a wrong gradient, in a way that is too rare for the first few seeds to be sure to meet.
PINNED = {
    102: has_surrogate_in_scan,
    217: has_another_cast_index,
    1797: has_second_derivative_of_bias,
    1841: has_second_derivative_of_bias,
}
# No steps under XLA, forward mode through arrays and an inner loop, and the second derivative of a solve.
CRASHED = (461, 661, 865, 1139)
# Forward mode through a tf.function, a constant index under recompute, loops in a row, and an empty chunk.
CRASHED += (1547, 1533, 1440, 1952)
# A second derivative read a kept value that the loop with tangents did not.
CRASHED += (1907,)
# XLA took a loop of one pair of steps for a loop of none.
MISCOUNTED = (424,)


@pytest.mark.quick_cases(*map(str, (4, 13, 14, 21, 28, *PINNED, *MISCOUNTED)))
@pytest.mark.parametrize("seed", [*range(40), *PINNED, *CRASHED, *MISCOUNTED])
def test_random_program(seed):
    outcome = runner.run(seed)
    assert outcome.verdict in ("passed", "refused"), runner.report(seed, outcome)


@pytest.mark.parametrize("seed", PINNED)
def test_pinned_seed_keeps_its_meaning(seed):
    assert PINNED[seed](*calls_for(seed)), "The generator has changed. Pin another seed of this kind."


def _reached_by_forward_ops(traced, slots):
    step = traced.step
    names = {name for name, slot in zip(step.program.inputs, step.program.labels) if slot in slots}
    for node in step.program.nodes:
        if names.intersection(node.inputs):
            names.update(
                name for name, spec in zip(node.outputs, node.specs) if is_differentiable(spec.dtype)
            )
    return frozenset(slot for slot, name in zip(step.outputs, step.program.outputs) if name and name in names)


def _pull_back_missing_outputs(traced, seeds, wanted, **options):
    """An input that may be patched, and that the step hands on as an output, gets only its patches."""
    pulled, parts = pull_back(traced, seeds, wanted, **options)
    missed = {traced.step.source_of(seed.slot) for seed in seeds}.intersection(options.get("patched", ()))
    return pulled, tuple(part for part in parts if part.axes or part.source not in missed)


UNDONE = {
    102: (trace.TracedStep, "reached", _reached_by_forward_ops),
    1797: (sweep_op, "pull_back", _pull_back_missing_outputs),
    217: (constants, "data", lambda inputs: []),
}


@pytest.mark.slow
@pytest.mark.parametrize("seed", UNDONE)
def test_a_pinned_seed_fails_without_its_safeguard(seed, monkeypatch):
    monkeypatch.setattr(trace, "shared_derivatives", Cache(256, trace.Reading.comparable))
    monkeypatch.setattr(*UNDONE[seed])
    outcome = runner.run(seed)
    assert outcome.verdict == "failed" and ("wrong result" in outcome.detail or "Stale" in outcome.detail)


def _without_gradient(results):
    return tf.nest.map_structure(tf.stop_gradient, results)


def _slightly_off(results):
    return tf.nest.map_structure(lambda y: y + 1e-6, results)


def _crashing(_):
    raise KeyError("slot")


def _refusing(_):
    raise loopgrad.LoopgradError("No page announces this.")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (_without_gradient, "None, expected"),
        (_slightly_off, "value 0"),
        (_crashing, "raw crash"),
        (_refusing, "undocumented refusal"),
    ],
)
def test_a_fault_fails(monkeypatch, fault, words):
    scan = loopgrad.scan
    monkeypatch.setattr(loopgrad, "scan", lambda *args, **options: fault(scan(*args, **options)))
    outcome = runner.run(102)
    assert outcome.verdict == "failed" and words in outcome.detail


@pytest.mark.slow
def test_a_process_that_dies_fails_its_seed_and_the_rest_go_on():
    results = list(workers.results([3, 4], processes=1, timeout=120, run=os._exit))
    assert [(result.seed, result.outcome.verdict) for result in results] == [
        (3, "failed"),
        (4, "failed"),
    ]
    assert "exit code 4" in results[1].outcome.detail


@pytest.mark.slow
def test_a_seed_that_hangs_fails():
    (result,) = workers.results([600], processes=1, timeout=1, run=time.sleep)
    assert result.outcome == runner.Outcome("failed", "no result after 1 s")
