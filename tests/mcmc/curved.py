"""Curved densities with exact draws, and a transport map whose formula is written out."""

import numpy as np
from scipy import stats

from pymc_inverse.mcmc.transport.triangular import Marginal, TransportMap

BANANA_SD, FUNNEL_SIZE = 0.02, 5

TRANSPORT = TransportMap(
    order=np.array([2, 0, 1]),
    linear=np.array([[0, 0, 0], [0.3, 0, 0], [-0.2, 0.4, 0]]),
    marginals=np.array(
        [
            Marginal(0.2, 1.1, -2, 2, -1, 1, 0.1, 1.2, 0.3, 1.5),
            Marginal(0.5, 0.9, -2, 3, -0.3, 0.3),
            Marginal(-0.4, 0.8, -2, 2, -1, 1, -0.1, 0.9, -0.2),
        ]
    ),
    term_starts=np.array([0, 0, 1, 3, 4, 6, 7]),
    operands=np.array([[0, 0], [1, 1], [5, 1], [0, 1], [1, 2], [8, 2], [2, 2]]),
    coefficients=np.array([-0.1, 0.2, -0.05, 0.25, 0.15, 0.03, -0.08]),
)


def saturate(value, lower, upper):
    bound = lower if value.real < lower else upper if value.real > upper else value
    return bound + (value - bound) / np.sqrt(1 + (value - bound) ** 2)


def transform_white(w):
    """Apply `TRANSPORT` to a real or complex vector."""
    u0 = w[0] + (w[0] - 1.5 * np.sign(w[0].real)) ** 3 * (abs(w[0].real) > 1.5)
    y0 = np.exp(-0.1) * (0.1 + np.sinh(1.2 * np.arcsinh(u0) + 0.3))
    v0 = saturate(y0, -2, 2)
    y1 = 0.3 * y0 + 0.2 * v0**2 - 0.05 * v0**3 + np.exp(saturate(0.25 * v0, -0.3, 0.3)) * w[1]
    v1 = saturate(y1, -2, 3)
    noise = np.sinh(0.9 * np.arcsinh(w[2]) - 0.2) - 0.1
    mean = -0.2 * y0 + 0.4 * y1 + 0.15 * v0 * v1 + 0.03 * v0 * v1**2
    y2 = mean + np.exp(saturate(-0.08 * v1**2, -1, 1)) * noise
    return np.array([0.5 + 0.9 * y1, -0.4 + 0.8 * y2, 0.2 + 1.1 * y0])


def compute_jacobian(w):
    """Return the Jacobian of `transform_white` to rounding error, by complex steps."""
    return np.array([transform_white(w + offset).imag for offset in 1e-20j * np.eye(3)]).T / 1e-20


def draw_banana(rng, count):
    first = rng.normal(size=count)
    return np.column_stack([first, first**2 + BANANA_SD * rng.normal(size=count)])


def compute_log_banana(x):
    return stats.norm.logpdf(x[..., 0]) + stats.norm.logpdf(x[..., 1], x[..., 0] ** 2, BANANA_SD)


def draw_funnel(rng, count):
    """Draw from Neal's funnel: v ~ N(0, 3²), and the other values have the variance exp(v)."""
    v = 3 * rng.normal(size=(count, 1))
    return np.hstack([v, np.exp(v / 2) * rng.normal(size=(count, FUNNEL_SIZE - 1))])


def compute_log_funnel(x):
    conditional = stats.norm.logpdf(x[..., 1:], 0, np.exp(x[..., :1] / 2))
    return stats.norm.logpdf(x[..., 0], 0, 3) + conditional.sum(axis=-1)
