"""Inverse problems on simulated data.

Each returns a PyMC model whose unknown is ``u``. The data were simulated from ``truth``, which is
in the model as `pm.Data` and so appears in a result's ``constant_data``.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_inverse import ops
from pymc_inverse.priors import GaussianField
from pymc_inverse.runtime.validation import check_allocation, check_count, check_positive

type _Forward = Callable[[TensorVariable], TensorVariable]


def deconvolution(size: int = 128, noise: float = 0.02, seed: int = 0) -> pm.Model:
    """Recover a signal from 64 noisy samples of its blur. Linear and Gaussian."""
    x = _make_axis(size)
    with pm.Model() as model:
        u = GaussianField("u", x, pm.gp.cov.Matern32(1, 0.1), dims="x")
        _add_observations(_make_blur(x), u, _simulate_curve(x, seed), noise, seed)
    return model


def tomography(size: int = 32, noise: float = 0.02, seed: int = 0) -> pm.Model:
    """Recover a `size` by `size` image from 24 rays at each of 8 angles. Linear and Gaussian."""
    grid = (_make_axis(size, 2),) * 2
    beams = ops.parallel_beams(grid, np.linspace(0, np.pi, 8, endpoint=False), detectors=24)
    with pm.Model() as model:
        u = GaussianField("u", grid, pm.gp.cov.Matern32(2, 0.15), dims=("x", "y"))
        truth = _simulate_surface(grid, seed)
        _add_observations(lambda u: ops.ray_transform(u, grid, *beams), u, truth, noise, seed)
    return model


def darcy_1d(size: int = 1024, noise: float = 0.05, seed: int = 0) -> pm.Model:
    """Recover a log permeability from 15 pressures in steady flow. Nonlinear."""
    x = _make_axis(size)
    with pm.Model() as model:
        u = GaussianField("u", x, pm.gp.cov.Matern32(1, 0.2), dims="x")
        _add_observations(_make_darcy_model(x), u, _simulate_curve(x, seed), noise, seed)
    return model


def darcy_2d(size: int = 33, noise: float = 0.01, seed: int = 0) -> pm.Model:
    """Recover a `size` by `size` log permeability from 25 pressures. Nonlinear."""
    grid = (_make_axis(size, 2),) * 2
    wells = np.stack(np.meshgrid(*[np.arange(1, 6) / 6] * 2), axis=-1).reshape(-1, 2)

    def predict_pressures(u: TensorVariable) -> TensorVariable:
        pressure = ops.darcy(pt.exp(u), grid, boundary={"left": 1, "right": 0})
        return ops.observe(pressure, grid, wells)

    with pm.Model() as model:
        u = GaussianField("u", grid, pm.gp.cov.Matern52(2, 0.25), dims=("x", "y"))
        _add_observations(predict_pressures, u, _simulate_surface(grid, seed), noise, seed)
    return model


def photon_counts(size: int = 256, brightness: float = 20.0, seed: int = 0) -> pm.Model:
    """Recover a log intensity from 64 Poisson counts of its blur. Nonlinear, with count data."""
    x = _make_axis(size)
    check_positive("brightness", brightness)
    truth, blur = _simulate_curve(x, seed), _make_blur(x)
    counts = np.random.default_rng(seed).poisson(_evaluate_graph(brightness * blur(pt.exp(truth))))
    with pm.Model() as model:
        u = GaussianField("u", x, pm.gp.cov.Matern32(1, 0.1), dims="x")
        pm.Data("truth", truth, dims="x")
        pm.Poisson("data", brightness * blur(pt.exp(u)), observed=counts)
    return model


def hierarchical(size: int = 256, noise: float = 0.02, seed: int = 0) -> pm.Model:
    """Solve the `deconvolution` with an unknown ``noise`` level and field ``amplitude``."""
    x = _make_axis(size)
    with pm.Model() as model:
        amplitude, noise_sd = pm.HalfNormal("amplitude", 2), pm.HalfNormal("noise", 0.5)
        u = GaussianField("u", x, amplitude**2 * pm.gp.cov.Matern32(1, 0.1), dims="x")
        _add_observations(_make_blur(x), u, _simulate_curve(x, seed), noise, seed, noise_sd)
    return model


def sparse_spikes(size: int = 128, noise: float = 0.02, seed: int = 0) -> pm.Model:
    """Recover a few spikes from their blur, under independent Laplace priors."""
    x, rng = _make_axis(size), np.random.default_rng(seed)
    truth = np.zeros(size)
    truth[rng.choice(size, min(size, 6), replace=False)] = rng.normal(0, 3, min(size, 6))
    with pm.Model(coords={"x": x}) as model:
        _add_observations(_make_blur(x), pm.Laplace("u", 0, 0.3, dims="x"), truth, noise, seed)
    return model


def two_modes(size: int = 20, weight: float = 0.3) -> pm.Model:
    """Build a mixture of two narrow Gaussians, with the mass `weight` where ``u.sum() < 0``."""
    check_count("size", size)
    check_allocation(f"Two modes of `size` {size:,}", 8 * int(size) ** 2)
    check_positive("weight", weight, maximum=1)
    modes = [(-2.0, 0.4), (1.0, 0.5)]
    components = [pm.MvNormal.dist(np.full(size, mu), sd**2 * np.eye(size)) for mu, sd in modes]
    with pm.Model() as model:
        u = pm.Normal("u", 0, 3, shape=size)
        density = pm.logp(pm.Mixture.dist([weight, 1 - weight], components), u)
        pm.Potential("mixture", density + pt.sum(u**2) / 18)  # the second term cancels the prior
    return model


def _make_axis(size: int, n_axes: int = 1) -> np.ndarray:
    check_count("size", size, minimum=3)
    check_allocation(f"A problem of `size` {size:,}", 200 * int(size) ** n_axes)
    return np.linspace(0, 1, size)


def _add_observations(
    forward: _Forward,
    u: TensorVariable,
    truth: np.ndarray,
    noise: float,
    seed: int,
    noise_sd: TensorVariable | None = None,
) -> None:
    check_positive("noise", noise)
    exact = _evaluate_graph(forward(pt.as_tensor(truth)))
    data = exact + noise * np.random.default_rng(seed).standard_normal(exact.shape)
    pm.Data("truth", truth, dims=pm.modelcontext(None).named_vars_to_dims["u"])
    pm.Normal("data", forward(u), noise if noise_sd is None else noise_sd, observed=data)


def _evaluate_graph(graph: TensorVariable) -> np.ndarray:
    return np.asarray(graph.eval(mode="FAST_COMPILE"))


def _make_blur(x: np.ndarray) -> _Forward:
    weights = np.exp(-0.5 * ((np.linspace(0, 1, 64)[:, None] - x) / 0.025) ** 2)
    weights /= weights.sum(axis=1, keepdims=True)
    return lambda u: ops.matvec(weights, u)


def _make_darcy_model(x: np.ndarray) -> _Forward:
    wells, boundary = np.arange(1, 16) / 16, {"left": 0, "right": 1}
    return lambda u: ops.observe(ops.darcy(pt.exp(u), x, source=4.0, boundary=boundary), x, wells)


def _simulate_curve(x: np.ndarray, seed: int) -> np.ndarray:
    """Return a smooth function that does not depend on the grid."""
    wavenumbers, rng = np.arange(1, 9)[:, None], np.random.default_rng([seed, 1])
    phases = rng.uniform(0, 2 * np.pi, wavenumbers.shape)
    return np.asarray((np.sin(np.pi * 1.5 * wavenumbers * x + phases) / wavenumbers).sum(axis=0))


def _simulate_surface(grid: tuple[np.ndarray, ...], seed: int) -> np.ndarray:
    return np.outer(_simulate_curve(grid[0] / 2, seed), _simulate_curve(grid[1] / 2, seed + 1))
