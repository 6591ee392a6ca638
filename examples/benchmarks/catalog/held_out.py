"""Four inverse problems with simulated data. Do not tune or profile any sampler on them.

Each `compute_*` takes NumPy or `pytensor.tensor` as `library`, so one formula both simulates the
data and builds the graph.
"""

from types import ModuleType

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from catalog.posterior import Posterior

type Tensor = np.ndarray | pt.TensorVariable

DATA_SEED = 1


def build_earthquake() -> Posterior:
    """Locate an earthquake from P arrivals at 12 stations, with unknown velocity and noise level.

    The source is outside the network, so its distance, depth and origin time form a curved ridge.
    Lengths are in km and times in seconds.
    """
    rng = np.random.default_rng(DATA_SEED)
    stations = rng.uniform(-15, 15, (12, 2))

    def compute_arrivals(
        epicentre: Tensor, depth: Tensor, origin_time: Tensor, velocity: Tensor, library: ModuleType
    ) -> Tensor:
        squared_offsets = ((stations - epicentre) ** 2).sum(axis=1)
        return origin_time + library.sqrt(squared_offsets + depth**2) / velocity

    observed = rng.normal(compute_arrivals(np.array([32.0, 18.0]), 12.0, 0.0, 5.8, np), 0.05)
    with pm.Model(model=None) as model:
        epicentre = pm.Normal("epicentre", 0, 50, shape=2)
        depth = pm.HalfNormal("depth", 20)
        origin_time = pm.Normal("origin_time", 0, 10)
        velocity = pm.LogNormal("velocity", np.log(6), 0.1)
        arrivals = compute_arrivals(epicentre, depth, origin_time, velocity, pt)
        pm.Normal("y", arrivals, pm.HalfNormal("sigma", 0.2), observed=observed)
    return Posterior(model, {"epicentre": stations[observed.argmin()], "velocity": 6.0})


def build_reflectance() -> Posterior:
    """Fit six Lorentz oscillators and the noise level to a crystal's infrared reflectance.

    Wavenumbers and damping constants are in 1/cm, and the light is at normal incidence.
    """
    rng = np.random.default_rng(DATA_SEED)
    wavenumbers = np.linspace(250, 1400, 300)[:, None]
    log_medians = np.log([[390, 450, 700, 800, 1070, 1160], np.full(6, 0.3), np.full(6, 20.0)])
    log_sds = np.array([[0.02], [0.7], [0.4]])

    def compute_reflectance(oscillators: Tensor, background: Tensor, library: ModuleType) -> Tensor:
        centre, strength, damping = oscillators[0], oscillators[1], oscillators[2]
        detuning, loss = centre**2 - wavenumbers**2, damping * wavenumbers
        weight = strength * centre**2 / (detuning**2 + loss**2)
        real = background + (weight * detuning).sum(axis=1)
        modulus = library.sqrt(real**2 + (weight * loss).sum(axis=1) ** 2)
        twice_index = library.sqrt(2 * (modulus + real))
        return (modulus + 1 - twice_index) / (modulus + 1 + twice_index)

    observed = rng.normal(compute_reflectance(rng.lognormal(log_medians, log_sds), 2.4, np), 0.01)
    with pm.Model(model=None) as model:
        oscillators = pm.LogNormal("oscillators", log_medians, log_sds)
        background = pm.LogNormal("background_permittivity", np.log(2.5), 0.2)
        reflectance = compute_reflectance(oscillators, background, pt)
        pm.Normal("y", reflectance, pm.HalfNormal("sigma", 0.05), observed=observed)
    return Posterior(model, {"oscillators": np.exp(log_medians), "background_permittivity": 2.5})


def build_release_history() -> Posterior:
    """Recover a pollutant's release history from its plume in an aquifer, sampled at 30 wells.

    Transport is 1-D advection and dispersion, with unit velocity and dispersion coefficient. The
    log concentration at the source is an Ornstein-Uhlenbeck process whose sd is a hyperparameter.
    """
    rng = np.random.default_rng(DATA_SEED)
    size, time_step, correlation_time, noise = 100, 3.0, 60.0, 0.02
    ages = time_step * (np.arange(size) + 0.5)
    distances = np.linspace(20, 260, 30)[:, None]
    kernel = time_step * distances / np.sqrt(4 * np.pi * ages**3)
    kernel *= np.exp(-((distances - ages) ** 2) / (4 * ages))
    factor = np.linalg.cholesky(np.exp(-np.abs(ages[:, None] - ages) / correlation_time))

    def compute_concentrations(white: Tensor, sd: Tensor, library: ModuleType) -> Tensor:
        return kernel @ library.exp(sd * (factor @ white))

    observed = rng.normal(compute_concentrations(rng.standard_normal(size), 0.8, np), noise)
    with pm.Model(model=None) as model:
        white, sd = pm.Normal("white", shape=size), pm.HalfNormal("sd", 1)
        pm.Normal("y", compute_concentrations(white, sd, pt), noise, observed=observed)
    return Posterior(model, {"white": np.zeros(size)})


def build_lensing() -> Posterior:
    """Map a log-normal convergence field on 32 x 32 pixels from the reduced shear of galaxies.

    The lensing potential is zero on the boundary, so a sine transform solves its Poisson equation.
    """
    rng = np.random.default_rng(DATA_SEED)
    size, noise = 32, 0.02
    wavenumbers = np.arange(1, size + 1)
    angles = np.pi * wavenumbers[:, None] * wavenumbers / (size + 1)
    sines, cosines = np.sqrt(2 / (size + 1)) * np.array([np.sin(angles), np.cos(angles)])
    kx, ky = np.meshgrid(wavenumbers, wavenumbers, indexing="ij")
    squared_norms = kx**2 + ky**2
    sds = 1 / (1 + squared_norms / 25)
    sds *= 0.7 / np.sqrt(np.mean(sds**2))

    def compute_reduced_shear(white: Tensor, library: ModuleType) -> Tensor:
        convergence = 0.04 * library.expm1(sines @ (sds * white) @ sines)
        spectrum = sines @ convergence @ sines / squared_norms
        plus = sines @ ((kx**2 - ky**2) * spectrum) @ sines
        cross = cosines @ (-2 * kx * ky * spectrum) @ cosines
        return library.stack([plus, cross]) / (1 - convergence)

    observed = rng.normal(compute_reduced_shear(rng.standard_normal((size, size)), np), noise)
    with pm.Model(model=None) as model:
        white = pm.Normal("white", shape=(size, size))
        pm.Normal("y", compute_reduced_shear(white, pt), noise, observed=observed)
    return Posterior(model, {"white": np.zeros((size, size))})


BUILDERS = {
    "earthquake-6": build_earthquake,
    "reflectance-20": build_reflectance,
    "release-history-101": build_release_history,
    "lensing-1024": build_lensing,
}
