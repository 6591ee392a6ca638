"""Held-out problems, each with a standard normal prior and simulated data.

Nothing was tuned on `Lidar`; the others were also used for profiling and tuning. `solve` takes
NumPy or `pytensor.tensor`, so one formula is both a black box and a graph.
"""

import numpy as np
from solvers import Solver


def build_cosine_basis(size, points, decay):
    """Return the modes of a field of about unit variance on [0, 1], as columns."""
    x, wavenumbers = (np.arange(points) + 0.5) / points, np.arange(size)
    sds = (1 + (wavenumbers / 3) ** 2) ** -decay
    return np.cos(np.pi * wavenumbers * x[:, None]) * sds / np.sqrt((sds**2).sum() / 2)


class Kinetics(Solver):
    """The log concentration of a drug after an oral dose, in a two-compartment model."""

    size, noise, coarse = 5, 0.08, False
    times = np.geomspace(0.25, 48, 12)

    def solve(self, u, lib=np):
        p = lib.exp(np.log([8.0, 2.0, 0.4, 0.05, 4.0]) + np.array([0.7, 0.7, 0.4, 0.4, 0.4]) * u)
        uptake = p[4] * self.times
        absorbed = lib.tanh(0.7 * uptake) if self.coarse else 1 - lib.exp(-uptake)
        fast, slow = (p[k] * lib.exp(-p[k + 2] * self.times) for k in range(2))
        return lib.log(absorbed * (fast + slow))


class Gravity(Solver):
    """The gravity anomaly at 24 stations above a valley of unknown depth, filled with sediment."""

    coarse = False

    def __init__(self, size, noise=0.004):
        self.size, self.noise, points = size, noise, max(size, 64)
        self.modes = 0.5 * build_cosine_basis(size, points, 0.75)
        self.squares = ((np.arange(points) + 0.5) / points - np.linspace(0, 1, 24)[:, None]) ** 2

    def solve(self, u, lib=np):
        indices = slice(2, None, 4) if self.coarse else slice(None)
        depth = 0.1 * lib.exp(self.modes[indices] @ u)
        return lib.log1p(depth**2 / (self.squares[:, indices] + 1e-3)).mean(axis=1)


class Sounder(Solver):
    """Infrared brightness in 20 channels, from profiles of temperature and of an absorber."""

    noise = 0.01

    def __init__(self, size):
        self.size, levels = size, max(size // 2, 48)
        self.modes = build_cosine_basis(size // 2, levels, 1.0)
        self.depth = (np.arange(levels) + 0.5) / levels
        self.strengths = np.geomspace(0.5, 60, 20)[:, None] / levels

    def solve(self, u, lib=np):
        half = self.size // 2
        temperature = 220 + 70 * self.depth + 5 * (self.modes @ u[:half])
        absorber = self.depth * lib.exp(0.5 * (self.modes @ u[half:]))
        transmittance = lib.exp(-self.strengths * lib.cumsum(absorber))
        source = 1 / lib.expm1(1400 / temperature)
        return lib.log(source[0] + transmittance[:, :-1] @ (source[1:] - source[:-1]))


class Scattering(Solver):
    """The autocorrelation of light that particles of a positive distribution of sizes scatter."""

    size, noise = 64, 0.005
    modes = build_cosine_basis(64, 128, 1.0)
    decays = np.exp(-np.geomspace(0.01, 100, 40)[:, None] * np.geomspace(0.05, 20, 128)) / 128

    def solve(self, u, lib=np):
        return (self.decays @ lib.exp(0.7 * (self.modes @ u))) ** 2


class Lidar(Solver):
    """The return in 64 range gates from an aerosol that both scatters and attenuates the beam."""

    size, noise = 512, 0.03
    modes = build_cosine_basis(512, 512, 0.6)

    def solve(self, u, lib=np):
        extinction = lib.exp(0.5 * (self.modes @ u))
        signal = extinction * lib.exp(-lib.cumsum(extinction) / 256)
        return signal.reshape((64, 8)).mean(axis=1)


FRESH_SOLVERS = {
    "kinetics-5": Kinetics,
    "gravity-16": lambda: Gravity(16),
    "sounder-32": lambda: Sounder(32),
    "gravity-256": lambda: Gravity(256),
    "gravity-256-sharp": lambda: Gravity(256, noise=0.0004),
    "sounder-256": lambda: Sounder(256),
    "scattering-64": Scattering,
    "lidar-512": Lidar,
}
