"""Bridge sampling, and the Hellinger distance, from the pooled draws of two densities."""

import numpy as np
from scipy import optimize, special


def compute_hellinger(first: np.ndarray, second: np.ndarray) -> float:
    """Return the Hellinger distance between two sets of normalized weights on the same points."""
    return float(np.sqrt(min(0.5 * ((np.sqrt(first) - np.sqrt(second)) ** 2).sum(), 1.0)))


def estimate_log_mass_ratio(log_p: np.ndarray, log_q: np.ndarray, n_first: int) -> float:
    """Return the log ratio of two densities' integrals, by the optimal bridge.

    Both are given at every point. The first `n_first` points are drawn from the first density, and
    the rest from the second.

    References
    ----------
    Meng and Wong (1996), "Simulating ratios of normalizing constants via a simple identity",
    Statistica Sinica 6.
    """
    log_odds = log_p - log_q + np.log(n_first / (len(log_p) - n_first))
    finite = log_odds[np.isfinite(log_odds)]
    if not len(finite):
        return 0.0

    def compute_residual(log_ratio: float) -> float:
        """Return the expected count of draws from the first density minus the actual count."""
        misassigned = special.expit(log_odds[n_first:] - log_ratio).sum()
        return float(misassigned - special.expit(log_ratio - log_odds[:n_first]).sum())

    low, high = finite.min() - 40, finite.max() + 40
    if compute_residual(low) <= 0 or compute_residual(high) >= 0:  # the supports are disjoint
        return float(low if compute_residual(low) <= 0 else high)
    return float(optimize.brentq(compute_residual, low, high, xtol=1e-10, maxiter=1000))


def compute_pooled_log_density(log_p: np.ndarray, log_q: np.ndarray, n_first: int) -> np.ndarray:
    """Return the pooled points' log density, from two densities that have equal integrals."""
    fraction = n_first / len(log_p)
    return np.logaddexp(np.log(fraction) + log_p, np.log1p(-fraction) + log_q)
