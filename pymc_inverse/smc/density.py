"""Tempered densities, base * ratio^inverse_temperature, evaluated on a population."""

from typing import NamedTuple, Protocol

import numpy as np
from numba import njit


class DensityTerms(NamedTuple):
    """The terms at each particle. `log_ratio` is -inf at zero density or after a failure."""

    log_base: np.ndarray  # the density at inverse temperature 0, such as a prior
    log_ratio: np.ndarray  # the tempered factor, such as a likelihood
    gradient: np.ndarray  # of the tempered log density; it has no columns if unavailable

    def select_rows(self, rows: np.ndarray) -> DensityTerms:
        """Return the terms at `rows`."""
        return DensityTerms(*(part[rows] for part in self))


class TemperedDensity(Protocol):
    """Evaluates particles. `ancestors` holds the index of each one's initial particle."""

    def __call__(
        self, points: np.ndarray, ancestors: np.ndarray, inverse_temperature: float, /
    ) -> DensityTerms:
        """Return the terms at each row."""


class FailureCounter:
    """Counts evaluations and failures, and stores the latest point that failed."""

    def __init__(self) -> None:
        self.n_evals = self.n_failed = 0
        self.failed_point = np.empty(0)

    def record_evaluations(self, points: np.ndarray, failed: np.ndarray) -> None:
        """Count the evaluation of `points`, with the failures marked in `failed`."""
        self.n_evals += len(points)
        if failed.any():
            self.n_failed += int(failed.sum())
            self.failed_point = points[failed.argmax()].copy()

    def mask_failures(self, points: np.ndarray, values: DensityTerms) -> DensityTerms:
        """Count the evaluations, and set the terms of each failure to -inf in place."""
        if _are_finite(values.log_base, values.log_ratio):
            self.n_evals += len(points)
            return values
        with np.errstate(invalid="ignore"):
            total = values.log_base + values.log_ratio
        self.record_evaluations(points, ~(total < np.inf) & (values.log_base != -np.inf))
        is_invalid = ~np.isfinite(total)
        values.log_base[is_invalid] = values.log_ratio[is_invalid] = -np.inf
        return values


@njit(cache=True, fastmath={"reassoc"})
def _are_finite(first: np.ndarray, second: np.ndarray) -> bool:
    total = 0.0
    for i in range(len(first)):
        total += first[i] + second[i]
    return abs(total) < np.inf
