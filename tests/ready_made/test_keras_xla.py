"""The tests of `keras.convert` once more, as on a GPU: planned for one, and with the whole step under XLA."""

import dataclasses
import functools

import forcing
import keras
import pytest
import test_keras_convert as recurrent
import test_keras_step as step
import tf_keras
from forcing import AS_IF_LARGE, forced
from harness import assert_close
from test_keras_step import (  # noqa: F401
    rewritten,
    test_a_decorated_step_is_converted_and_a_loop_with_no_gradient_is_left_quietly,
    test_a_train_step_of_the_users_that_calls_the_parts,
    test_fit_splits_the_logits_and_recomputes,
    test_metrics_of_the_logits_leave_them_in_slices,
    test_new_lengths_are_split_only_once_they_hold_much,
    test_recompute_takes_the_layers_of_tf_keras,
    test_the_limit_is_for_the_whole_step,
    test_the_options_of_training,
)

import loopgrad

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::loopgrad.LoopgradWarning")]


@pytest.fixture(autouse=True)
def under_xla(monkeypatch):
    def compile_with_xla(plain, model, *args, **options):
        plain(model, *args, **options | {"jit_compile": True})
        assert model.jit_compile

    for model in keras.Model, tf_keras.Model:
        method = functools.partialmethod(functools.partial(compile_with_xla, model.compile))
        monkeypatch.setattr(model, "compile", method)
    # XLA ignores the seeds of the stateful draws that tf_keras makes by default.
    monkeypatch.setattr(tf_keras.src.backend, "_USE_GENERATOR_FOR_RNG", True)
    on_cpu = forcing._current
    monkeypatch.setattr(forcing, "_current", lambda: dataclasses.replace(on_cpu(), device="GPU"))


@pytest.mark.parametrize("name", recurrent.RECURRENT)
def test_recurrent_layers(name):
    with forced(AS_IF_LARGE):
        found = recurrent.fitted(loopgrad.keras.convert(recurrent.built(name)))
    assert_close(found, recurrent.fitted(recurrent.built(name)), 3e-3 if name == "mixed precision" else 1e-5)


@pytest.mark.parametrize("options", [{"strict": True}, {"checkpoints": 2}, {"memory_limit": "1MB"}], ids=str)
def test_the_options_of_convert(options):
    with forced("converting"):
        found = recurrent.fitted(loopgrad.keras.convert(recurrent.built("LSTM"), **options))
    assert_close(found, recurrent.fitted(recurrent.built("LSTM")), 1e-5)


def test_evaluate_and_predict():
    def results(convert):
        model = convert(step.compiled(keras, step.language_model(keras)))
        return model.evaluate(step.TOKENS, step.TOKENS, verbose=0), model.predict(step.TOKENS, verbose=0)

    step.agrees(results)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.filterwarnings("ignore:Model doesn't support")
def test_offloading_turns_off_the_xla_that_keras_picks(when, monkeypatch):
    monkeypatch.undo()
    monkeypatch.setattr(keras.Model, "_resolve_auto_jit_compile", lambda model: model.supports_jit)
    model, stock = recurrent.built("GRU"), recurrent.built("GRU")
    with forced("converting"):
        if when == "before":
            loopgrad.keras.convert(model, offload="host")
        for each in model, stock:
            each.compile("sgd", "mse")
        if when == "after":
            loopgrad.keras.convert(model, offload="host")
        assert stock.jit_compile and not model.jit_compile
        assert_close(*(each.train_on_batch(recurrent.X, recurrent.Y) for each in (model, stock)), 1e-5)
