"""A plan is frozen all the way down, and equal calls give equal plans."""

import dataclasses
import enum

import pytest
import tensorflow as tf
from forcing import forced
from harness import taped
from programs import ARGUMENTS, PROGRAMS

import loopgrad
from loopgrad._base.cache import FrozenDict
from loopgrad._planner import call_sites
from loopgrad._runtime import kernel

ATOMS = (str, int, float, type(None), enum.Enum, tf.DType, tf.TensorSpec, tf.compat.v1.AttrValue)


def assert_frozen(value):
    if dataclasses.is_dataclass(value):
        assert value.__dataclass_params__.frozen, type(value)
        value = tuple(getattr(value, field.name) for field in dataclasses.fields(value))
    elif isinstance(value, FrozenDict):
        value = tuple(value.items())
    if not isinstance(value, ATOMS):
        assert isinstance(value, tuple | frozenset), type(value)
        for part in value:
            assert_frozen(part)


@pytest.fixture
def plans(monkeypatch):
    found, get = [], kernel.kernels.get
    monkeypatch.setattr(kernel.kernels, "get", lambda plan, build: found.append(plan) or get(plan, build))
    return found


@pytest.mark.quick_cases("keep")
@pytest.mark.parametrize("program", PROGRAMS)
def test_plans_hold_nothing_that_can_change(program, plans):
    for _ in range(2):
        taped(lambda *args: program(loopgrad, *args))(*ARGUMENTS)
    assert plans and plans[: len(plans) // 2] == plans[len(plans) // 2 :]
    assert_frozen(tuple(plans))


def test_a_plan_has_the_facts_of_its_machine(plans):
    def total(x):
        return loopgrad.reduce_loop(tf.sin, x)

    with forced(cores=7):
        total(tf.ones([3]))
    with tf.Graph().as_default(), tf.device("GPU:0"):
        total(tf.ones([3]))
    assert plans[0].target.cores == 7 and plans[-1].target.on_gpu


@pytest.mark.quick_cases("keep")
@pytest.mark.parametrize("program", PROGRAMS)
def test_explain_prints_every_choice_of_one_frozen_value(program):
    call = tf.function(lambda *args: program(loopgrad, *args)).get_concrete_function(*ARGUMENTS)
    printed = str(loopgrad.explain(lambda *args: program(loopgrad, *args), *ARGUMENTS))
    for site in filter(None, (found.site for found in call_sites.find(call.graph.get_operations()))):
        assert_frozen(site.loop.choices)
        chosen = [name for name, value in vars(site.loop.choices).items() if value is not None]
        assert "target" in chosen and all(
            f"{name.replace('_', ' ')}:" in " ".join(printed.split()) for name in chosen
        )
