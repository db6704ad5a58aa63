"""TensorFlow Probability's loops, unchanged."""

import pytest
import tensorflow as tf
import tensorflow_probability as tfp
from forcing import AS_IF_LARGE, forced
from harness import assert_close, normal, taped
from tensorflow_probability.python.mcmc.internal import leapfrog_integrator

import loopgrad

tfd, OBSERVATIONS = tfp.distributions, normal(9, 2)


def kalman_filter(w):
    noise = tfd.MultivariateNormalDiag(scale_diag=tf.exp(w[0]))
    model = tfd.LinearGaussianStateSpaceModel(9, 0.3 * w, noise, tf.eye(2, dtype=w.dtype), noise, noise)
    return model.log_prob(OBSERVATIONS)


def hidden_markov_model(w):
    model = tfd.HiddenMarkovModel(tfd.Categorical(w[0]), tfd.Categorical(w), tfd.Normal(w[1], 1), num_steps=9)
    return model.log_prob(OBSERVATIONS[:, 0]), model.posterior_marginals(OBSERVATIONS[:, 0]).logits


def leapfrog(w):
    integrator = leapfrog_integrator.SimpleLeapfrogIntegrator(
        lambda x: -tf.reduce_sum(tf.cosh(x * w[0])), step_sizes=[0.1], num_steps=9
    )
    return integrator([w[1]], [OBSERVATIONS[0]])[:2]


@pytest.mark.slow
@pytest.mark.parametrize("fn", [kalman_filter, hidden_markov_model, leapfrog])
def test_values_and_gradients(fn):
    w = normal(2, 2)
    with forced(AS_IF_LARGE):
        function = loopgrad.convert(fn, strict=True)
        # Eagerly, the library's own gradient of posterior_marginals disagrees with finite differences.
        assert_close(taped(function)(w), taped(tf.function(fn))(w), 1e-8)
        loops = loopgrad.explain(function, w).loops
    assert loops and all(any("Converted from" in note for note in loop.notes) for loop in loops)
