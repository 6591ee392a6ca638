"""Train the inverse model that comes with `pymc_inverse.wind`. It needs JAX.

    python examples/wind/train_network.py pymc_inverse/wind/network.npz

The training cells are all simulated:

- Each component of the wind is normal with mean 0 and sd 9 m/s.
- The geometry is that of a random cell of ERS or ASCAT. All its incidences move by up to 1.5°, the
  outer ones by up to 1.5° more, and each outer beam's azimuth has an error of sd 1°.
- The backscatter is CMOD5.N's, with the noise of the default `ForwardLikelihood` at a Kp of 2%.

One network is trained for each number of components. The smallest within 0.03 nats a cell of the
best on held-out cells is kept.
"""

import sys
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax.example_libraries.optimizers import adam, clip_grads

from pymc_inverse import wind
from pymc_inverse.wind.network import N_FEATURES, N_OUTPUTS, compute_features, predict_components

TRAINING_SD, KP = 9.0, 0.02
HIDDEN, SIZES = (48, 48), (1, 2, 3, 4, 6, 8, 12)
N_TRAINING, N_HELD_OUT, BATCH, N_STEPS = 1_000_000, 200_000, 256, 40_000


def simulate_cells(count, rng):
    swaths = [wind.simulate(instrument=name, rows=1, random_seed=0) for name in ("ers", "ascat")]
    geometries = np.concatenate([swath["incidence"].values[0, :21] for swath in swaths])
    incidence = rng.choice(geometries, count) + rng.uniform(-1.5, 1.5, (count, 1))
    incidence += rng.uniform(-1.5, 1.5, (count, 1)) * [1, 0, 1]
    azimuth = [-45, 0, 45] + rng.normal(size=(count, 3)) * [1, 0, 1]
    x, y = winds = rng.normal(0, TRAINING_SD, (2, count))
    phi = np.degrees(np.arctan2(x, y))[:, None] - azimuth
    sigma0, noise = wind.cmod5n(np.hypot(x, y)[:, None], phi, incidence), wind.ForwardLikelihood()
    scale = np.hypot(np.hypot(KP, noise.model_error) * sigma0, noise.floor)
    sigma0 += scale * rng.standard_t(noise.degrees, sigma0.shape)
    return jnp.asarray(compute_features(sigma0, incidence)), jnp.asarray(winds.T)


def compute_mean_log_density(layers, inputs, winds):
    log_weight, x, y, xx, xy, yy = predict_components(jnp, layers, inputs, TRAINING_SD)
    dx, dy = winds[:, :1] - x, winds[:, 1:] - y
    log_amplitude = log_weight + jnp.log(xx * yy - xy**2) / 2 - np.log(2 * np.pi)
    forms = xx * dx**2 + 2 * xy * dx * dy + yy * dy**2
    return jax.nn.logsumexp(log_amplitude - forms / 2, axis=1).mean()


def initialize_layers(n_components, rng):
    """Start with broad components evenly spaced in direction."""
    sizes = (N_FEATURES, *HIDDEN)
    layers = [(rng.normal(0, a**-0.5, (a, b)), np.zeros(b)) for a, b in pairwise(sizes)]
    bias = np.zeros((N_OUTPUTS, n_components))
    bias[2] = 2 * np.pi * (np.arange(n_components) + 0.5) / n_components
    return [*layers, (rng.normal(0, 0.01, (sizes[-1], bias.size)), bias.ravel())]


def train_network(n_components, inputs, winds, rng):
    initialize, update, get_layers = adam(lambda step: 2e-3 * (1 + jnp.cos(np.pi * step / N_STEPS)))

    def take_step(step, state):
        first = step * BATCH % (len(inputs) - BATCH)
        batch = [jax.lax.dynamic_slice_in_dim(part, first, BATCH) for part in (inputs, winds)]
        gradient = jax.grad(lambda layers: -compute_mean_log_density(layers, *batch))(
            get_layers(state)
        )
        return update(step, clip_grads(gradient, 5.0), state)

    layers = jax.tree.map(jnp.asarray, initialize_layers(n_components, rng))
    return get_layers(jax.lax.fori_loop(0, N_STEPS, take_step, initialize(layers)))


if __name__ == "__main__":
    [_, path], rng = sys.argv, np.random.default_rng(1)
    training, held_out = simulate_cells(N_TRAINING, rng), simulate_cells(N_HELD_OUT, rng)
    networks, scores = [], []
    for size in SIZES:
        networks.append(train_network(size, *training, rng))
        scores.append(float(compute_mean_log_density(networks[-1], *held_out)))
        print(f"{size:2} components: held-out log p(v | s) = {scores[-1]:.3f}", flush=True)
    chosen = networks[np.argmax(np.array(scores) > np.nanmax(scores) - 0.03)]
    layers = tuple((np.asarray(matrix), np.asarray(bias)) for matrix, bias in chosen)
    wind.Network(layers, TRAINING_SD, np.column_stack([SIZES, scores])).save(path)
