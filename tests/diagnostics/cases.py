"""Problems whose posteriors are known in closed form or by quadrature."""

import numpy as np
import pymc as pm
import xarray as xr

import pymc_inverse as pmi
from tests.support import compute_linear_posterior


def make_result(chains=4, **variables):
    """Wrap draws, given as rows, as a result."""
    arrays = {}
    for name, rows in variables.items():
        rows = np.reshape(rows, (chains, -1, *np.shape(rows)[1:]))
        dims = ("chain", "draw", *(f"{name}_dim_{k}" for k in range(rows.ndim - 2)))
        arrays[name] = xr.DataArray(rows, dims=dims)
    return xr.DataTree.from_dict({"posterior": xr.Dataset(arrays)})


def compute_gaussian_hellinger(first, second):
    (m1, c1), (m2, c2) = first, second
    log_dets = [np.linalg.slogdet(c)[1] for c in (c1, c2, (c1 + c2) / 2)]
    distance = (m1 - m2) @ np.linalg.solve((c1 + c2) / 2, m1 - m2)
    return np.sqrt(1 - np.exp((log_dets[0] + log_dets[1]) / 4 - log_dets[2] / 2 - distance / 8))


class LinearCase:
    """A field on an uneven grid, with a prior mean, observed at six blurred samples."""

    x = np.linspace(0, 1, 20) ** 1.5 * 10
    prior_mean = 1 + x / 10
    prior_cov = (
        4 * (1 + 3**0.5 * abs(x[:, None] - x) / 2) * np.exp(-(3**0.5) * abs(x[:, None] - x) / 2)
    )

    def __init__(self, noise=0.3, width=1.0, black_box=False):
        make_blur = lambda width: (
            np.exp(-0.5 * ((np.linspace(1, 7, 6)[:, None] - self.x) / width) ** 2) / 4
        )
        self.matrix, self.noise = make_blur(width), noise
        self.data = make_blur(1.0) @ (2 + np.sin(self.x)) + np.random.default_rng(0).normal(
            0, 0.3, 6
        )
        self.mean, self.cov = compute_linear_posterior(
            self.prior_mean, self.prior_cov, self.matrix, noise, self.data
        )
        self.kernel = self.cov @ self.matrix.T @ self.matrix / noise**2
        with pm.Model(coords={"x": self.x}, model=None) as self.model:
            u = pm.MvNormal("u", self.prior_mean, self.prior_cov, dims="x")
            solver = pmi.ForwardModel(lambda u: self.matrix @ u, shape=(6,))
            pm.Normal(
                "y",
                solver(u) if black_box else self.matrix @ u,
                np.full(6, noise),
                observed=self.data,
            )

    def draw_result(self, count=4000, seed=0, shrink=1.0):
        rows = np.random.default_rng(seed).multivariate_normal(
            self.mean, shrink**2 * self.cov, count
        )
        return make_result(u=rows)


class QuadratureCase:
    """Two standard normal unknowns and two data from a black box, solved on a fine grid."""

    axis = np.linspace(-6, 6, 801)
    grid = np.stack(np.meshgrid(axis, axis, indexing="ij")).reshape(2, -1)

    def __init__(self, forward, data, noise):
        self.forward, self.solve_count = forward, 0
        residuals = (np.array(data)[:, None] - forward(self.grid)) / noise
        self.log_likelihood = np.nan_to_num(-0.5 * (residuals**2).sum(axis=0), nan=-np.inf)
        self.prior = self.normalize(-0.5 * (self.grid**2).sum(axis=0))
        self.mass = self.normalize(np.log(self.prior) + self.log_likelihood)
        self.mean = self.grid @ self.mass
        self.cov = np.cov(self.grid, aweights=self.mass, ddof=0)

        def count_and_solve(u):
            self.solve_count += 1
            return forward(u)

        with pm.Model(model=None) as self.model:
            predicted = pmi.ForwardModel(count_and_solve, shape=(2,))(pm.Normal("u", 0, 1, shape=2))
            pm.Normal("y", predicted / np.full(2, noise), 1, observed=np.array(data) / noise)

    @staticmethod
    def normalize(log_mass):
        return np.exp(log_mass - log_mass.max()) / np.exp(log_mass - log_mass.max()).sum()

    def compute_distance(self, mass):
        return np.sqrt(1 - np.sqrt(self.mass * mass).sum())

    def discretize_gaussian(self, mean, cov):
        offsets = self.grid - mean[:, None]
        return self.normalize(-0.5 * (offsets * np.linalg.solve(cov, offsets)).sum(axis=0))

    def draw_rows(self, count=4000, seed=0, mask=1.0):
        rng, mass = np.random.default_rng(seed), self.mass * mask
        cells = rng.choice(len(mass), count, p=mass / mass.sum())
        return self.grid.T[cells] + 0.015 * rng.uniform(-0.5, 0.5, (count, 2))

    def draw_result(self, *args, **kwargs):
        return make_result(u=self.draw_rows(*args, **kwargs))


def make_banana_case(noise=0.4):
    return QuadratureCase(lambda u: np.array([u[1] + u[0] ** 2, 0.3 * u[0]]), [0.4, 0.3], noise)


def make_saturating_case(noise=0.3):
    return QuadratureCase(
        lambda u: np.array([np.exp(u[0] + 0.5 * u[1]), np.tanh(u[1])]), [0.5, 0.7], noise
    )


def make_bimodal_case():
    return QuadratureCase(lambda u: np.array([u[0] ** 2, u[1] + 0.05 * u[0]]), [2.0, 0.5], 0.1)
