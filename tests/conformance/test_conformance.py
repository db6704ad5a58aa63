"""Every differentiable public function, in every execution mode, to second order."""

import contextlib
import inspect

import programs
import pytest
from forcing import AS_IF_LARGE, forced
from harness import MAIN_MODES, MODES, agrees
from programs import ARGUMENTS, PROGRAMS, numpy_op

import loopgrad
from loopgrad._base import context

# These report on functions and are not differentiated. Each has a test file of its own.
REPORTS = {"check_gradients", "compare", "explain", "profile"}
SETTINGS = "default", "strict"
BY_ENGINE = {
    "sweep": (programs.reduce_loop, programs.scalar_sum, programs.map_loop),
    "recurrence": (programs.scan, programs.while_loop, programs.convert, programs.keep, programs.inverse),
    "fixed point": (programs.fixed_point,),
    "attention": (programs.attention,),
    "single call": (programs.recompute, programs.defun, programs.override_gradients),
}


def covering_set():
    """Yield each mode on each engine, whose programs take turns, and a second derivative of each program."""
    for shift, group in enumerate(BY_ENGINE.values()):
        for k, mode in enumerate(MODES):
            yield group[k % len(group)], mode, "default" if (k + shift) % 4 else "strict", 1
    for k, program in enumerate(PROGRAMS):
        yield program, MAIN_MODES[k % len(MAIN_MODES)], "default", 2


@pytest.fixture
def setting(request):
    """When strict, each cache hit is built again and compared, and small tensors take the fast paths."""
    with contextlib.ExitStack() as settings:
        if request.param == "strict":
            settings.enter_context(context.changed(verifies_caches=True))
            settings.enter_context(forced(AS_IF_LARGE))
        yield request.param


@pytest.mark.parametrize(("program", "mode", "setting", "order"), list(covering_set()), indirect=["setting"])
def test_a_covering_set(program, mode, setting, order):
    agrees(program, *ARGUMENTS, mode=mode, order=order)


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("setting", SETTINGS, indirect=True)
def test_values_and_two_derivatives(program, mode, setting):
    # Random programs take second derivatives under the strict setting in the other modes.
    agrees(program, *ARGUMENTS, mode=mode, order=2 if setting == "default" or mode in MAIN_MODES else 1)


@pytest.mark.quick_cases("strict-function")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("setting", SETTINGS, indirect=True)
def test_numpy_op_has_one_derivative_outside_xla(mode, setting):
    refused = (
        pytest.raises(loopgrad.LoopgradError, match="XLA") if "xla" in mode else contextlib.nullcontext()
    )
    with refused:
        agrees(numpy_op, *ARGUMENTS, mode=mode)


def test_every_public_function_is_here():
    functions = {name for name in loopgrad.__all__ if inspect.isfunction(getattr(loopgrad, name))}
    assert functions - REPORTS <= {program.__name__ for program in [*PROGRAMS, numpy_op]}
    assert {program for group in BY_ENGINE.values() for program in group} == set(PROGRAMS)
