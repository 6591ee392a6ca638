"""The directions of a state in which a particle filter's Monte Carlo error persists.

A transition's noise makes a filter forget old errors. Along a direction that it does not reach,
such as a fixed unknown, each resampling adds an error that stays until the data narrow the
posterior. The population must grow with the sum of those errors to keep its accuracy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The sd of the transition's noise along a direction, over the population's sd. Below the first the
# direction counts as fixed, and below the second its errors persist over many updates.
_MAX_FIXED_NOISE, _MAX_SLOW_NOISE = 0.01, 0.25
_MIN_RELATIVE_SD = 1e-5
_EXTRA_PROBE_COUNT = 32


class Persistence(NamedTuple):
    """Directions as rows, in units of `scale`. It is saved in field order."""

    scale: np.ndarray
    fixed: np.ndarray
    slow: np.ndarray
    noisy: np.ndarray
    # By fixed and slow direction: the squared error of the mean in sds, times the particle count.
    errors: np.ndarray

    def project(self, states: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Return the coordinates of `states` along `directions`."""
        return np.asarray(states @ (directions / self.scale).T)

    def measure_shrinkage(self, states: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the weighted variance over the unweighted, by fixed and slow direction."""
        if not np.isfinite(states.sum()):
            is_finite = np.isfinite(states).all(axis=1)
            states, weights = states[is_finite], weights[is_finite]
        values = self.project(states, np.vstack([self.fixed, self.slow]))
        variances = weights @ (values - weights @ values) ** 2
        return np.asarray(variances / (values.var(axis=0) + 1e-300))


def find_persistence(
    states: np.ndarray,
    advance: Callable[[np.ndarray], np.ndarray],
    error: float,
    rng: np.random.Generator,
) -> Persistence:
    """Classify directions by the noise variance of the stochastic transition `advance`.

    The test is numerical because a zero sd or a singular covariance does not show in the graph.
    Each fixed or slow direction starts with `error`.
    """
    states = states[np.isfinite(states).all(axis=1)]
    size, scale = states.shape[1], states.std(axis=0)
    is_constant = scale <= 1e-12 * np.abs(states[0])
    scale[is_constant] = 1.0
    first = second = states[rng.integers(len(states), size=size + _EXTRA_PROBE_COUNT)]
    fixed_count = size + 1
    while True:  # noise reaches some variables only through others, at a later step
        first, second = advance(first), advance(second)
        is_finite = np.isfinite(first + second).all(axis=1)
        first, second = first[is_finite], second[is_finite]
        differences = (first - second) / scale
        variances, axes = np.linalg.eigh(differences.T @ differences / max(2 * len(first), 1))
        previous_count, fixed_count = fixed_count, int(np.sum(variances < _MAX_FIXED_NOISE**2))
        if not 0 < fixed_count < previous_count:
            break
    standardized = np.where(is_constant, 0, (states - states.mean(axis=0)) / scale)
    correlation = standardized.T @ standardized / len(states)
    groups = np.split(axes.T, np.searchsorted(variances, [_MAX_FIXED_NOISE**2, _MAX_SLOW_NOISE**2]))
    fixed, slow, noisy = (_find_varying_axes(group, correlation) for group in groups)
    return Persistence(scale, fixed, slow, noisy, np.full(len(fixed) + len(slow), error))


def _find_varying_axes(directions: np.ndarray, correlation: np.ndarray) -> np.ndarray:
    """Return the principal axes within the span of `directions`, without the constant ones."""
    variances, rotation = np.linalg.eigh(directions @ correlation @ directions.T)
    axes = rotation.T[variances > _MIN_RELATIVE_SD**2] @ directions
    # Rounding must not let a move of a fixed unknown change an integer state.
    return np.where(np.abs(axes) > 1e-10, axes, 0.0)
