"""Multivariate polynomials in the monomial basis."""

from itertools import product

import numpy as np
from numba import njit

from pymc_inverse.runtime import numba_cache  # noqa: F401

# Inputs saturate smoothly beyond this many sds, where extrapolation is unreliable.
TRUSTED_RADIUS = 4.0
_WEIGHT_SD = 2.0


def list_exponents(size: int, degree: int) -> np.ndarray:
    """Return the exponents of all monomials up to a degree, lowest first."""
    powers = (p for p in product(range(degree + 1), repeat=size) if sum(p) <= degree)
    return np.array(sorted(powers, key=sum), dtype=np.int64)


@njit(cache=True)
def evaluate_monomials(exponents: np.ndarray, t: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the monomials of the saturated t, and their derivatives as [monomial, coordinate]."""
    values, derivatives = np.ones(len(exponents)), np.ones(exponents.shape)
    powers = np.ones(exponents.max() + 1)
    for j in range(len(t)):
        excess = np.tanh(max(abs(t[j]) - TRUSTED_RADIUS, 0.0))
        bounded = np.sign(t[j]) * (min(abs(t[j]), TRUSTED_RADIUS) + excess)
        for power in range(1, len(powers)):
            powers[power] = powers[power - 1] * bounded
        for row in range(len(exponents)):
            power = exponents[row, j]
            value, derivative = powers[power], power * powers[max(power - 1, 0)] * (1 - excess**2)
            values[row] *= value
            for i in range(len(t)):
                derivatives[row, i] *= derivative if i == j else value
    return values, derivatives


def build_design_matrix(exponents: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the monomials of each row of `points`."""
    return np.array([evaluate_monomials(exponents, t)[0] for t in points.astype(float)])


def fit_polynomials(exponents: np.ndarray, points: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Fit polynomial coefficients by least squares, with Gaussian weights about the origin."""
    weights = np.exp(-(points**2).sum(axis=1, keepdims=True) / (2 * _WEIGHT_SD**2))
    inverse = np.linalg.pinv(weights * build_design_matrix(exponents, points))
    return np.asarray(inverse @ (weights * values))
