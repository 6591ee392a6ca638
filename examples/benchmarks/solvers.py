"""Black-box solvers in NumPy and SciPy alone, each with a standard normal prior and simulated data.

CUQIpy and tinyDA cannot share an environment with PyMC, so both environments import this file.
"""

import numpy as np
from scipy.linalg import solveh_banded


class Solver:
    """Counts its solves."""

    size: int
    noise: float
    solves = 0

    def __call__(self, u):
        self.solves += 1
        return self.solve(np.asarray(u))

    def simulate_data(self):
        rng = np.random.default_rng(1)
        exact = self.solve(rng.standard_normal(self.size))
        return exact + self.noise * rng.standard_normal(exact.shape)


class Darcy1D(Solver):
    """Steady flow with a source through exp(a cosine series), observed at 15 points."""

    def __init__(self, size, noise):
        self.size, self.noise = size, noise
        self.x = (np.arange(256) + 0.5) / 256
        wavenumbers = np.arange(size)
        self.basis = np.cos(np.pi * wavenumbers * self.x[:, None]) / (1 + (wavenumbers / 2) ** 2)

    def solve(self, u):
        resistance = np.exp(-(self.basis @ u))
        unweighted, weighted = np.cumsum(resistance), np.cumsum(4 * self.x * resistance)
        return (((256 + weighted[-1]) / unweighted[-1] * unweighted - weighted) / 256)[15:-1:16]


class Darcy2D(Solver):
    """Flow from left to right through exp(8 x 8 cosines) on a square grid, observed at 49 nodes."""

    size, noise = 64, 0.04

    def __init__(self, nodes):
        self.nodes = nodes
        wavenumbers = np.arange(8)
        self.basis = np.cos(np.pi * wavenumbers * np.linspace(0, 1, nodes)[:, None])
        self.sds = 1.5 / (1 + (wavenumbers[:, None] ** 2 + wavenumbers**2) / 2)
        self.widths = np.ones(nodes)
        self.widths[[0, -1]] = 0.5

    def solve(self, u):
        n, stride = self.nodes, self.nodes // 8
        resistance = np.exp(-self.basis @ (self.sds * u.reshape(8, 8)) @ self.basis.T)
        along = 2 * self.widths / (resistance[1:] + resistance[:-1])
        across = np.zeros((n - 2, n))
        across[:, :-1] = 2 / (resistance[1:-1, 1:] + resistance[1:-1, :-1])
        bands = np.zeros((n + 1, n * (n - 2)), order="F")
        bands[0] = (along[1:] + along[:-1] + across).ravel()
        bands[0, 1:] += across.ravel()[:-1]
        bands[1], bands[n, :-n] = -across.ravel(), -along[1:-1].ravel()
        inflow = np.zeros(n * (n - 2))
        inflow[:n] = along[0]
        inner = solveh_banded(bands, inflow, overwrite_ab=True, lower=True, check_finite=False)
        return inner.reshape(n - 2, n)[stride - 1 :: stride, stride:-1:stride].ravel()


SOLVERS = {
    "darcy-8": lambda: Darcy1D(8, 0.02),
    "darcy-256-weak": lambda: Darcy1D(256, 0.05),
    "darcy-256-sharp": lambda: Darcy1D(256, 0.01),
    "darcy-65x65": lambda: Darcy2D(65),
}
