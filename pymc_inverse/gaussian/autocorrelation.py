"""Autocorrelation and ESS estimates for the short series available during tuning."""

import numpy as np
from numba import njit

from pymc_inverse.runtime import numba_cache  # noqa: F401


def estimate_autocorrelation(series: np.ndarray, lag: int = 1) -> np.ndarray:
    """Return each column's autocorrelation at `lag`; 1 for a constant column."""
    return _estimate_autocorrelation(np.ascontiguousarray(series, dtype=float), lag)


@njit(cache=True, error_model="numpy")
def _estimate_autocorrelation(series: np.ndarray, lag: int) -> np.ndarray:
    length, size = series.shape
    sums, squares, square_jumps = np.zeros(size), np.zeros(size), np.zeros(size)
    for row in range(length):
        for i in range(size):
            offset = series[row, i] - series[0, i]
            sums[i] += offset
            squares[i] += offset**2
        for i in range(size if row >= lag else 0):
            square_jumps[i] += (series[row, i] - series[row - lag, i]) ** 2
    correlations = np.ones(size)
    for i in range(size):
        if square_jumps[i] != 0:
            variance = squares[i] / length - (sums[i] / length) ** 2
            correlation = 1 - square_jumps[i] / (length - lag) / (2 * variance)
            # Bias correction: a short series of a slowly mixing chain underestimates the variance.
            correlations[i] = min(correlation + (1 + 3 * correlation) / length, 1.0)
    return correlations


def estimate_ess(series: np.ndarray) -> np.ndarray:
    """Return each column's effective sample size under an AR(1) model."""
    correlation = np.maximum(estimate_autocorrelation(series), 0)
    return np.maximum(len(series) * (1 - correlation) / (1 + correlation), 1e-3)


def estimate_max_autocorrelation(series: np.ndarray) -> float:
    """Return the per-lag decay factor of the autocorrelation of the slowest-mixing columns.

    The maximum of many noisy estimates is biased upward, so each half of the series selects the
    columns and the other half estimates them. Longer lags count where they exceed their standard
    error, as when a fast component masks a slow one.
    """
    count, rates = 1 + min(series.shape[1] // 20, 3), [0.0]
    for lag in (lag for lag in (1, 2, 4) if lag == 1 or len(series) >= 15 * lag):
        first, second = (estimate_autocorrelation(half, lag) for half in np.array_split(series, 2))
        selected = [a[np.argsort(b)[-count:]] for a, b in ((first, second), (second, first))]
        noise = 0 if lag == 1 else 2.5 / np.sqrt(len(series))
        rates.append(max(np.mean(selected) - noise, 0) ** (1 / lag))
    return float(max(rates))
