"""The loops of five libraries, as they are and under `convert` with default options.

python -m benchmarks.libraries [--small] [NAME ...]

`make bench-libraries` installs them. Each is imported by its own workload, and skipped if it is missing.
"""

import importlib
import importlib.util
import sys
import types
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks import contests
from benchmarks.gradients import Call, gradient_of, normal
from benchmarks.unchanged import traced


def kalman(lib: Any, small: bool) -> Call:
    """TensorFlow Probability's likelihood of linear Gaussian state space models. Each step factorises."""
    tfd = importlib.import_module("tensorflow_probability").distributions
    models, states, observed, steps = (2, 3, 2, 40) if small else (16, 24, 6, 200)
    readout, series = normal(observed, states) / states**0.5, normal(models, steps, observed)

    def loss(transition: tf.Tensor) -> tf.Tensor:
        model = tfd.LinearGaussianStateSpaceModel(
            num_timesteps=steps,
            transition_matrix=tf.linalg.LinearOperatorFullMatrix(transition),
            transition_noise=tfd.MultivariateNormalDiag(scale_diag=tf.fill([states], 0.3)),
            observation_matrix=tf.linalg.LinearOperatorFullMatrix(readout),
            observation_noise=tfd.MultivariateNormalDiag(scale_diag=tf.fill([observed], 0.5)),
            initial_state_prior=tfd.MultivariateNormalDiag(scale_diag=tf.ones([states])),
        )
        return tf.reduce_sum(model.log_prob(series))

    return gradient_of(traced(lib, loss), 0.8 * normal(models, states, states) / states**0.5)


def american_puts(lib: Any, small: bool) -> Call:
    """tf-quant-finance's finite differences for option prices. Each step solves tridiagonal systems."""
    # That module imports names which TensorFlow Probability no longer has.
    sys.modules.setdefault(name := "tf_quant_finance.experimental", types.ModuleType(name))
    pde = importlib.import_module("tf_quant_finance").math.pde
    options, points, steps = (2, 32, 20) if small else (32, 512, 100)
    grid = pde.grids.uniform_grid([1.0], [300.0], [points], dtype=tf.float64)
    payoffs = tf.nn.relu(np.linspace(80, 120, options)[:, None] - grid[0])

    def loss(volatility: tf.Tensor) -> tf.Tensor:
        prices, *_ = pde.fd_solvers.solve_backward(
            start_time=1.0,
            end_time=0.0,
            coord_grid=grid,
            values_grid=payoffs,
            num_steps=steps,
            values_transform_fn=lambda _, spots, values: (spots, tf.maximum(values, payoffs)),
            second_order_coeff_fn=lambda _, spots: [[(volatility * spots[0]) ** 2 / 2]],
            first_order_coeff_fn=lambda _, spots: [0.03 * spots[0]],
            zeroth_order_coeff_fn=lambda *_: tf.constant(-0.03, tf.float64),
            dtype=tf.float64,
        )
        return tf.reduce_sum(prices)

    return gradient_of(traced(lib, loss), tf.constant(np.linspace(0.1, 0.4, options)[:, None]))


def ldpc(lib: Any, small: bool) -> Call:
    """Sionna's belief propagation for a 5G code. Each step gathers messages by ragged indices."""
    codes = importlib.import_module("sionna.phy.fec.ldpc")
    bits, iterations, words = (20, 3, 2) if small else (500, 20, 32)
    encoder = codes.LDPC5GEncoder(bits, 2 * bits)
    decoder = codes.LDPC5GDecoder(encoder, cn_update="boxplus-phi", hard_out=False, num_iter=iterations)

    def loss(ratios: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.nn.softplus(decoder(ratios)))

    return gradient_of(traced(lib, loss), 2 * normal(words, 2 * bits) - 1.5)


def circuit(lib: Any, small: bool) -> Call:
    """TensorCircuit-NG's state vector under layers of gates. Each step takes complex sines and cosines."""
    tc = importlib.import_module("tensorcircuit")
    qubits, layers = (3, 4) if small else (14, 30)
    backend = tc.set_backend("tensorflow")

    def layer(state: tf.Tensor, angles: tf.Tensor) -> tf.Tensor:
        gates = tc.Circuit(qubits, inputs=state)
        for i in range(qubits - 1):
            gates.rzz(i, i + 1, theta=angles[0, i])
        for i in range(qubits):
            gates.rx(i, theta=angles[1, i])
        return gates.state()

    def loss(angles: tf.Tensor) -> tf.Tensor:
        state = backend.scan(layer, angles, tf.fill([2**qubits], np.complex64(2 ** (-qubits / 2))))
        return tf.math.real(tc.Circuit(qubits, inputs=state).expectation_ps(z=[0, 1]))

    return gradient_of(traced(lib, loss), 0.3 * normal(layers, 2, qubits))


def gaussian_processes(lib: Any, small: bool) -> Call:
    """GPflow's bound for outputs that have a kernel each. Each step of a map factorises a large matrix."""
    gpflow = importlib.import_module("gpflow")
    outputs, inducing, rows = (2, 4, 30) if small else (12, 128, 1500)
    x, y = (tf.cast(normal(rows, width), tf.float64) for width in (4, outputs))
    kernels = [gpflow.kernels.SquaredExponential(lengthscales=1 + i / outputs) for i in range(outputs)]
    points = gpflow.inducing_variables.InducingPoints(x[:inducing])
    model = gpflow.models.SVGP(
        gpflow.kernels.SeparateIndependent(kernels),
        gpflow.likelihoods.Gaussian(),
        gpflow.inducing_variables.SharedIndependentInducingVariables(points),
        q_mu=y[:inducing],
        num_latent_gps=outputs,
    )
    bound = traced(lib, lambda: model.elbo((x, y)))

    @tf.function
    def gradient() -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = bound()
        return tf.concat([tf.reshape(g, [-1]) for g in tape.gradient(loss, model.trainable_variables)], 0)

    return gradient


_PACKAGES = {
    kalman: "tensorflow_probability",
    american_puts: "tf_quant_finance",
    ldpc: "sionna",
    circuit: "tensorcircuit",
    gaussian_processes: "gpflow",
}
CONTESTS = {
    case.__name__: contests.pair(case) for case, name in _PACKAGES.items() if importlib.util.find_spec(name)
}

if __name__ == "__main__":
    contests.main(CONTESTS, "libraries", __doc__)
