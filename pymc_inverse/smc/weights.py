"""Importance weights: normalization, diagnostics and resampling."""

import math
from functools import cached_property

import numpy as np
from numba import njit

# Beyond this Pareto k, estimates converge too slowly to be of use (Vehtari and others 2024).
MAX_PARETO_K = 0.7
MIN_ESS = 25


class Weights:
    """Importance weights, from unnormalized log weights. A log weight may be -inf.

    Attributes
    ----------
    normalized : ndarray
        The weights over their sum; all zero if that is zero.
    ess : float
        Kish's effective sample size.
    log_mean : float
        The log of the mean weight, zeros included.
    """

    def __init__(self, log: np.ndarray) -> None:
        self.log = log
        largest = log.max()
        if largest == -np.inf:
            self.normalized, self.ess, self.log_mean = np.zeros(len(log)), 0.0, -np.inf
            return
        self.normalized = log - largest
        np.exp(self.normalized, out=self.normalized)
        total, self.ess = _normalize_weights(self.normalized)
        self.log_mean = float(largest + math.log(total / len(log)))

    @property
    def log_mean_error(self) -> float:
        """The standard error of `log_mean`, for independent draws."""
        count = len(self.log)
        return math.sqrt(max(count / self.ess - 1, 0) / max(count - 1, 1)) if self.ess else np.inf

    @property
    def has_collapsed(self) -> bool:
        """Whether the ESS is under `MIN_ESS`, or Pareto k is over `MAX_PARETO_K`."""
        # Pareto k is uninformative when the weights are nearly uniform.
        is_uneven = self.ess < np.isfinite(self.log).sum() / 2
        return self.ess < MIN_ESS or bool(is_uneven and self.pareto_k > MAX_PARETO_K)

    def resample(self, rng: np.random.Generator, count: int | None = None) -> np.ndarray:
        """Return row indices in ascending order, by systematic resampling (Kitagawa 1996)."""
        return _resample_systematic(self.normalized, rng.random(), count or len(self.log))

    @cached_property
    def pareto_k(self) -> float:
        """The shape of the weights' upper tail: -inf if it is flat, inf if it is too short."""
        from arviz_stats.base import array_stats  # slow to import

        log = self.log[self.normalized > 0]
        if len(log) < MIN_ESS:
            return np.inf
        # A fit to weights that differ only by rounding, or that share one top value, is noise.
        if log.max() - np.sort(log)[-5] < 1e-6:
            return -np.inf
        with np.errstate(all="ignore"):
            _, shape = array_stats.psislw(-log)  # it takes log likelihoods, and negates them
        if not np.isfinite(shape):
            return -np.inf if self.ess > len(log) / 4 else np.inf
        return float(shape)


@njit(cache=True, fastmath={"contract", "reassoc"})
def _normalize_weights(weights: np.ndarray) -> tuple[float, float]:
    """Divide by the sum in place; return that sum and the effective sample size."""
    total, squares = 0.0, 0.0
    for i in range(len(weights)):
        total += weights[i]
        squares += weights[i] ** 2
    factor = 1 / total
    for i in range(len(weights)):
        weights[i] *= factor
    return total, total**2 / squares


@njit(cache=True)
def _resample_systematic(weights: np.ndarray, offset: float, count: int) -> np.ndarray:
    # A cumulative sum over the last copy of each row avoids branch mispredictions.
    last = len(weights) - 1
    while last and weights[last] == 0:
        last -= 1
    rows = np.zeros(count + 1, np.int64)
    cumulative = offset
    for i in range(last):
        cumulative += count * weights[i]
        rows[min(int(cumulative), count)] += 1
    for i in range(1, count):
        rows[i] += rows[i - 1]
    return rows[:count]
